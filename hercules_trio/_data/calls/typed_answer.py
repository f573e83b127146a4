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


def readings(text: str, among_prose: bool, is_accepted: bool = False) -> Iterator[str]:
    """What may be the JSON: all of `text`, its one fence, or a value that ends it after a colon.

    A value anywhere else may be an example or a quotation. An answer that `is_accepted` is in a
    store, where an earlier release may have taken the last of its fences, or its only value.
    """
    yield unfenced(text)
    # Searching holds the event loop. No model's cap on output allows a longer answer.
    if len(text) > MAX_SEARCHED_CHARS:
        return
    if not text.lstrip().startswith(("{", "[", '"')):
        fences = list(islice(_fenced(text), MAX_VALUES))
        yield from fences[-1:] if is_accepted or text.count("```") == 2 else ()
    if among_prose and (found := _only_value(text)) and not _NO_DATA.fullmatch(text[found]):
        is_announced = text[: found.start].rstrip().rstrip("*_").endswith((":", "\uff1a"))
        if is_accepted or (is_announced and text[found.stop :].strip() in ("", ".")):
            yield text[found]


def _fenced(text: str) -> Iterator[str]:
    end = 0
    while (start := _FENCE_START.search(text, end)) and (end := text.find("```", start.end())) >= 0:
        yield text[start.end() : end].lstrip()
        end += len("```")


def _only_value(text: str) -> slice | None:
    """Where the one outermost object or array is, even a broken one. Words in brackets are none."""
    if not (opening := _VALUE_START.search(text)):
        return None
    depth, end = 0, len(text)
    for found in islice(_TO_A_BRACKET.finditer(text, opening.start()), MAX_VALUES):
        depth += 1 if found.lastgroup == "opening" else -1
        if depth == 0:
            end = found.end()
            break
    return None if _VALUE_START.search(text, end) else slice(opening.start(), end)
