"""What each provider refuses, and how to tell from its words. No I/O.

The codecs ask only whether a feature is refused. A rule says so in advance, by the host or the
model's name, or else the server's first refusal does, and the request is sent again without it.
"""

import re
from collections.abc import Collection
from typing import Literal, NamedTuple

Feature = Literal[
    # Fields of the body.
    "max_tokens",
    "max_completion_tokens",
    "stream_options",
    "response_format",
    "tool_choice",
    "include",
    "text",
    # Things inside the messages.
    "cache_control",
    "reasoning",
    "user after tool",
    "long ids",
    "unsigned calls",
    "calls without reasoning",
]


class _Rule(NamedTuple):
    feature: Feature
    # Each of these three is a pattern, searched for without regard to case.
    host: str = ""
    model: str = ""
    refusal: str = ""
    is_field: bool = False


_OPENAI = r"(api\.openai\.com|\.azure\.com)$"
_UNKNOWN = "(unknown|unrecognized|unsupported)"
_FORMAT = "response.format|text.format|json.schema|grammar"
_ROLE_ORDER = "expected last role|role .user. after role .tool|roles must alternate"

_RULES = (
    # OpenAI's reasoning models refuse the older name of the cap, and many servers know only that.
    _Rule("max_tokens", _OPENAI, "", f"max_completion_tokens|{_UNKNOWN}.*max_tokens", True),
    _Rule("max_completion_tokens", refusal=f"{_UNKNOWN}.*max_completion_tokens", is_field=True),
    _Rule("stream_options", refusal="stream_options|include_usage", is_field=True),
    _Rule("response_format", refusal=_FORMAT, is_field=True),
    _Rule("text", refusal=f"{_FORMAT}|{_UNKNOWN}.*`text`", is_field=True),
    _Rule("tool_choice", refusal="tool_choice", is_field=True),
    # OpenAI's models that do not reason refuse to be asked for their reasoning.
    _Rule("include", refusal=r"encrypted content is not supp|[`'\"]include\b", is_field=True),
    _Rule("cache_control", refusal="cache_control"),
    # Some servers want this field of a message back, and some refuse their own.
    _Rule("reasoning", refusal=r"messages.{0,80}[.'\"`]reasoning\b|field.{1,3}reasoning\b"),
    _Rule("user after tool", "mistral", "stral", _ROLE_ORDER),
    # Mistral's models take ids of exactly nine letters and digits.
    _Rule("long ids", "mistral", "stral", "tool call id.{0,120}length of 9"),
    _Rule("unsigned calls", r"googleapis\.com$"),
    _Rule("calls without reasoning", r"deepseek\.com$"),
)


def _says(pattern: str, text: str) -> bool:
    return bool(pattern and re.search(pattern, text, re.IGNORECASE))


def refused_by(host: str, model: str) -> frozenset[Feature]:
    """What is known before the first call."""
    return frozenset(r.feature for r in _RULES if _says(r.host, host) or _says(r.model, model))


def features_blamed(refusal: str, fields_sent: Collection[str]) -> list[Feature]:
    return [
        rule.feature
        for rule in _RULES
        if _says(rule.refusal, refusal) and (rule.feature in fields_sent or not rule.is_field)
    ]


def calls_tools_under_a_format(host: str) -> bool:
    """Most servers hold the whole reply to a format, which leaves no way to call a tool."""
    return _says(_OPENAI, host)


def blames_old_reasoning(refusal: str) -> bool:
    """Reasoning is signed for one conversation and one account, and is refused elsewhere."""
    return _says(
        r"invalid .?(signature|data).? in .?(redacted_)?thinking"
        r"|encrypted content.{0,200}could not be|invalid_encrypted_content"
        r"|of type .reasoning. was provided without|item with id .rs_",
        refusal,
    )


def blames_media(refusal: str, status: int | None) -> bool:
    """Whether the failure of a request that has pictures or PDFs may be about those."""
    if status == 500:
        # From llama.cpp and Ollama.
        return _says(r"image input|mmproj|content(\[\]\.| part )type|(decode|load) image", refusal)
    return status in (400, 404, 415, 422) and _says(
        r"(\b|_)(images?|vision|multi.?modal|media|pdf|documents?|files?)(\b|_)"
        r"|content\b.{0,60}\b(string|array|part)|content.{0,3}type|invalid message format",
        refusal,
    )


def blames_documents(refusal: str) -> bool:
    return _says(r"(\b|_)(pdf|documents?|files?)(\b|_)|content.{0,12}type|message format", refusal)


def blames_their_number(refusal: str) -> bool:
    return _says(r"(too many|number of|(at most|up to|of|than) \d+) (image|file|document)", refusal)


def blames_a_size(refusal: str) -> bool:
    return _says(r"exceed|too (large|big)|dimension|maximum", refusal)


def takes_media_in_outputs(host: str) -> bool:
    """Other servers of the Responses API may refuse a tool's picture there, or drop it unsaid."""
    return _says(_OPENAI, host)


def least_image_bound(model: str) -> int:
    """This model counts a picture as some 33 times the usual tokens, and at most as this many."""
    return 48_200 if _says("gpt-4o-mini", model) else 0


def points_to_responses(refusal: str) -> bool:
    return _says("v1/responses|tools .{0,200}not supported .{0,200}v1/chat/completions", refusal)


def blames_a_tiny_cap(refusal: str) -> bool:
    """OpenAI's Responses API takes no cap below 16, and Anthropic's none within its thinking."""
    return _says(
        "max_output_tokens.{0,80}below minimum|max_tokens.{0,40}greater than.{0,20}budget_tokens",
        refusal,
    )


class SmallerCap(NamedTuple):
    tokens: int
    # Whether it is the model's maximum, which holds for every later request too.
    is_lasting: bool


# Below this, halving again is not worth another request: it is the input that does not fit.
_LEAST_GUESS = 32
_N = r"`?(\d{1,9})\b"
_ABOUT_THE_CAP = r"max_\w*tokens|output tokens|(in|for) the (completion|output)"
_MAXIMUM = (
    rf"at most {_N} (?:completion|output)|> {_N}, which is the maximum"
    rf"|less than or equal to {_N}|range of max_tokens is \[1, {_N}"
)
_WINDOW = rf"context length (?:is|of) {_N}|must be <= {_N}|\+ \d+ > {_N}"
# A server that stops counting says "at least", which tells nothing of the room.
_INPUT = (
    rf"request has {_N} input|{_N} in the messages, \d+ in the comp|Given: {_N} `inputs`"
    rf"|{_N} tokens from the input|limit: {_N} \+"
)


def smaller_cap(refusal: str, sent: int) -> SmallerCap | None:
    """A cap to try where `sent` was too large for the model, or for what its window has left."""
    if not _says(_ABOUT_THE_CAP, refusal) or _says("budget_tokens|minimum", refusal):
        return None
    if 0 < (maximum := _number(_MAXIMUM, refusal)) < sent:
        return SmallerCap(maximum, True)
    if not _says(rf"\b{sent}\b", refusal):
        return None
    window, used = _number(_WINDOW, refusal), _number(_INPUT, refusal)
    if window and used and window - used < sent:
        return SmallerCap(window - used, False) if window > used else None
    return SmallerCap(sent // 2, False) if sent // 2 >= _LEAST_GUESS else None


def _number(pattern: str, text: str) -> int:
    found = re.search(pattern, text, re.IGNORECASE)
    return int(found[found.lastindex or 0]) if found else 0
