"""Finds the JSON in an answer that has words or a code fence around it."""

import re
from collections.abc import Iterator
from itertools import islice

from .json_calls import MAX_SEARCHED_CHARS, MAX_VALUES, unfenced

_FENCE_START = re.compile(r"```(?:json|JSON)?[^\S\n]*+\n")
_VALUE_START = re.compile(r"""\{\s*+(?:["'}]|\w++\s*+:)|\[\s*+(?:["'{\[\]\d-]|true|false|null)""")
# All up to the next bracket that is in no string. The strings are passed over inside the engine.
_TO_A_BRACKET = re.compile(
    r'(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+"?)*+(?:(?P<opening>[\[{])|(?P<closing>[\]}])|\Z)',
    re.DOTALL,
)
# A footnote or a check box.
_NO_DATA = re.compile(r"\[(?: |\d{1,3})\]")


def readings(text: str, among_prose: bool) -> Iterator[str]:
    """What may be the JSON: all of `text`, its last fence, or its only object or array."""
    yield unfenced(text)
    # Searching holds the event loop. No model's cap on output allows a longer answer.
    if len(text) > MAX_SEARCHED_CHARS:
        return
    if not text.lstrip().startswith(("{", "[", '"')):
        yield from list(islice(_fenced(text), MAX_VALUES))[-1:]
    if among_prose and (value := _only_value(text)) and not _NO_DATA.fullmatch(value):
        yield value


def _fenced(text: str) -> Iterator[str]:
    end = 0
    while (start := _FENCE_START.search(text, end)) and (end := text.find("```", start.end())) >= 0:
        yield text[start.end() : end].lstrip()
        end += len("```")


def _only_value(text: str) -> str | None:
    """The one outermost object or array, even if it is broken. Words in brackets are neither."""
    if not (opening := _VALUE_START.search(text)):
        return None
    depth, end = 0, len(text)
    for found in islice(_TO_A_BRACKET.finditer(text, opening.start()), MAX_VALUES):
        depth += 1 if found.lastgroup == "opening" else -1
        if depth == 0:
            end = found.end()
            break
    return None if _VALUE_START.search(text, end) else text[opening.start() : end]
