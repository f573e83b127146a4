"""Tells a reply that is a call from an answer, where a server's tool parser is off."""

import re
from collections.abc import Collection
from itertools import islice, pairwise
from typing import NamedTuple

from ..messages import ToolCall
from .json_calls import (
    MAX_CALLS,
    MAX_SEARCHED_CHARS,
    MAX_VALUES,
    TOO_MANY_CALLS,
    TOO_MANY_VALUES,
    call_with,
    parse_calls,
)
from .pythonic import pythonic_calls
from .repair import Names
from .tagged import Block, blocks_in

_MISTRAL = "[TOOL_CALLS]"
_MARKER = re.compile(r"\[TOOL_CALLS\]|<\|python_tag\|>")
_NAME_THEN_ARGUMENTS = re.compile(r"\[TOOL_CALLS\]([\w-]++)\[ARGS\]")
_UNCLEAR = (
    "it is unclear which of these calls you meant; end your reply with those that you mean, "
    "each on lines of its own, with no words between them"
)


class Written(NamedTuple):
    """The calls in a reply's text, and what the model said around them."""

    calls: tuple[ToolCall, ...]
    prose: str = ""


def calls_in_text(text: str, tools: Collection[str], *, repair: bool) -> Written | None:
    """The calls that a reply makes, or `None` for an answer, even one that quotes a call.

    Without `repair`, only the forms that are JSON are read.
    """
    if "{" not in text and "<" not in text and "[" not in text:
        return None
    text = text.strip()
    # A model that was shown no tools is writing about the markup, and not in it.
    repair = repair and bool(tools)
    is_searched = len(text) <= MAX_SEARCHED_CHARS
    blocks = blocks_in(text) if is_searched and "<" in text else []
    if blocks := [block for block in blocks if block.is_plain or repair]:
        return _tagged(text, blocks)
    if not text.startswith(("{", "[", "`", "<|")):
        return None
    if is_searched and _NAME_THEN_ARGUMENTS.match(text):
        return Written(_named_first(text))
    # These forms have no tags, so only the name of a tool tells them from data.
    body = text[marker.end() :] if (marker := _MARKER.match(text)) else text
    calls = parse_calls(body) or (pythonic_calls(body) if repair else ())
    names = Names(tools)
    is_known = all(call.name in tools or (repair and names.fitting(call.name)) for call in calls)
    return Written(calls) if calls and is_known else None


def _named_first(text: str) -> tuple[ToolCall, ...]:
    """Calls as Mistral writes them, each up to the next marker."""
    openings = list(islice(_NAME_THEN_ARGUMENTS.finditer(text), MAX_CALLS + 1))
    if len(openings) > MAX_CALLS:
        return (ToolCall("", openings[0][1], {}, TOO_MANY_CALLS),)
    if sum(map(text.count, ",[{")) > MAX_VALUES:
        return (ToolCall("", openings[0][1], {}, TOO_MANY_VALUES),)
    ended = text + _MISTRAL
    return tuple(
        call_with("", found[1], text[found.end() : ended.index(_MISTRAL, found.end())])
        for found in openings
    )


def _tagged(text: str, blocks: list[Block]) -> Written | None:
    apart = [block for block in blocks if block.is_apart]
    # Models that write `<tool_call>` first sometimes go on to imagine the tool's result.
    opens_the_reply = apart and apart[0].start == 0 and apart[0].is_plain
    if not apart or (apart[-1].end < len(text) and not opens_the_reply):
        return None
    calls = tuple(call for block in blocks for call in block.calls)
    has_words_between = any(text[a.end : b.start].strip() for a, b in pairwise(blocks))
    if len(apart) < len(blocks) or (has_words_between and not all(b.is_plain for b in blocks)):
        calls = tuple(ToolCall(call.id, call.name, {}, _UNCLEAR) for call in calls)
    prose = text[: blocks[0].start].strip()
    # What Harmony puts before a call is its reasoning.
    return Written(calls, "" if prose.startswith("<|") else prose)
