"""The HTTP APIs that are built in."""

from ._anthropic_request import AnthropicCodec
from ._http import HTTPModel
from ._openai_request import OpenAICodec


class OpenAIModel(HTTPModel):
    """Any server that speaks OpenAI's Chat Completions API."""

    provider = "openai"
    _codec_type = OpenAICodec
    _default_url = "https://api.openai.com/v1"
    _default_key_env = "OPENAI_API_KEY"


class AnthropicModel(HTTPModel):
    """Any server that speaks the Anthropic Messages API. Prompts are marked for caching."""

    provider = "anthropic"
    _codec_type = AnthropicCodec
    _default_url = "https://api.anthropic.com/v1"
    _default_key_env = "ANTHROPIC_API_KEY"
