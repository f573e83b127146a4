"""Knows which values are keys, so that they stay out of output and out of child processes."""

import re
from collections.abc import Mapping
from urllib.parse import quote

MASK = "[redacted]"

# Local servers take words such as "ollama" as a key. Masking those would garble answers.
_SHORTEST_SECRET = 10
_KEY_VARIABLE = re.compile(
    r".*_API_?KEY|API_KEY|ANTHROPIC_AUTH_TOKEN|AZURE_OPENAI_(KEY|AD_TOKEN)|OPENAI_(ADMIN_)?KEY"
    r"|HF_TOKEN|HUGGING_?FACE_HUB_TOKEN|AWS_BEARER_TOKEN_BEDROCK|REPLICATE_API_TOKEN|YC_IAM_TOKEN",
    re.IGNORECASE,
)

_values: list[str] = []
_variables: set[str] = set()


def remember(value: str, variable: str | None = None) -> None:
    """Treat `value`, and the environment variable that it came from, as secret from now on."""
    if variable:
        _variables.add(variable)
    if len(value) >= _SHORTEST_SECRET and value not in _values:
        # As it is, and as a URL or JSON may spell it.
        forms = {value, quote(value, safe="", errors="replace"), value.replace("/", "\\/")}
        _values[:] = sorted({*_values, *forms}, key=len, reverse=True)


def redact(text: str) -> str:
    for value in _values:
        text = text.replace(value, MASK)
    return text


def unfinished_secret(text: str) -> int:
    """How many characters at the end of streamed `text` may be the start of a secret."""
    longest = 0
    for value in _values:
        start = text.find(value[0], max(0, len(text) - len(value) + 1))
        while start >= 0 and not value.startswith(text[start:]):
            start = text.find(value[0], start + 1)
        if start >= 0:
            longest = max(longest, len(text) - start)
    return longest


def without_secrets(environ: Mapping[str, str]) -> dict[str, str]:
    """A copy of `environ` without provider keys."""
    return {
        name: value
        for name, value in environ.items()
        if name not in _variables and not _KEY_VARIABLE.fullmatch(name) and redact(value) == value
    }
