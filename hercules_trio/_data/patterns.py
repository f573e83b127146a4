"""The regular expressions of JSON Schema, matched in bounded time.

They are ECMAScript's in name, but many are written for Python, Go or Rust. The `regex` package
reads nearly all of those, with the lookaheads and back references that a linear-time engine would
refuse. Unlike `re`, it takes a time limit, and lets other threads run while it matches.
"""

import re
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING

from .pacing import IN_PLACE_SECONDS, breathe, expect_long
from .text import one_line

if TYPE_CHECKING:
    import regex

MAX_PATTERN_CHARS = 100_000
# The engine writes a counted repeat out in full, so `((a{999}){999}){999}` would fill the memory.
MAX_REPEATED_ITEMS = 20_000
MAX_MATCH_SECONDS = 1.0
# Compiling takes some ten microseconds for each character.
QUICK_PATTERN_CHARS = 1_000

_ESCAPE = r"\\[pPN]\{[A-Za-z^][\w =^.&-]*+\}|\\u\{[0-9A-Fa-f]{1,6}\}|\\k<\w++>|\\c[A-Za-z]|\\."
_CLASS = r"\[\^?+\]?+(?:[^\]\\]|\\.)*+\]|\[\^?\]|\[.*+"
_COUNT = r"\{(?=[0-9,])(?P<least>[0-9]*+)(?:,[0-9]*+)?\}"
_COMMENT = r"\(\?#[^)]*+\)?"
_ITEM = re.compile(f"(?P<comment>{_COMMENT})|{_ESCAPE}|{_CLASS}|{_COUNT}|.", re.DOTALL)
_VERBOSE_ITEM = re.compile(_ITEM.pattern.replace(_COMMENT, _COMMENT + r"|\s|#[^\n]*+"), re.DOTALL)
_IS_VERBOSE = re.compile(r"\(\?[a-wyz]*+x[a-z]*+\)")
_IN_A_CLASS = re.compile(rf"{_ESCAPE}|\[", re.DOTALL)


class PatternError(ValueError):
    pass


def is_pythons(pattern: str) -> bool:
    try:
        re.compile(pattern)
    except (re.error, OverflowError):
        return False
    return True


def matches(pattern: str, text: str) -> bool:
    """Whether `pattern` is found in `text`. Raises `PatternError` if that cannot be told."""
    breathe()
    search = compiled(pattern).search
    with suppress(TimeoutError):
        return search(text, concurrent=False, timeout=IN_PLACE_SECONDS) is not None
    expect_long()
    try:
        return search(text, concurrent=True, timeout=MAX_MATCH_SECONDS) is not None
    except TimeoutError:
        problem = f"takes over {MAX_MATCH_SECONDS:g} s on {one_line(text, 80)!r}"
        raise PatternError(f"the pattern {one_line(pattern, 80)!r} {problem}") from None


@lru_cache(maxsize=128)
def compiled(pattern: str) -> "regex.Pattern[str]":
    """Raises `PatternError` if it is no pattern, or too large a one."""
    import regex

    shown = repr(one_line(pattern, 80))
    if len(pattern) > MAX_PATTERN_CHARS:
        raise PatternError(f"the pattern {shown} has more than {MAX_PATTERN_CHARS} characters")
    if len(pattern) > QUICK_PATTERN_CHARS:
        expect_long()
    reader = _VERBOSE_ITEM if _IS_VERBOSE.match(pattern) else _ITEM
    items = [item for item in reader.finditer(pattern) if not item["comment"]]
    if _size_written_out(items) > len(items) + MAX_REPEATED_ITEMS:
        raise PatternError(f"the pattern {shown} repeats more than {MAX_REPEATED_ITEMS} items")
    try:
        return regex.compile("".join(map(_respelt, items)), cache_pattern=False)
    except (regex.error, ValueError, OverflowError, RecursionError):
        raise PatternError(f"{shown} is not a 'regex'") from None


def _respelt(item: re.Match[str]) -> str:
    """What only ECMAScript has is translated, and what only `regex` has is made literal.

    So the engine finds no groups and repeats but those that `_size_written_out` has seen.
    """
    text = item[0]
    if text in ("[]", "[^]"):
        return "(?!)" if text == "[]" else r"[\s\S]"
    if len(text) == 1:
        return f"\\{text}" if text in "{#[" or text.isspace() else text
    if text[0] == "[":
        return "[" + _IN_A_CLASS.sub(_respelt, text[1:])
    if text.startswith("\\k<"):
        return f"(?P={text[3:-1]})"
    if text.startswith("\\u{"):
        return f"\\U{int(text[3:-1], 16):08x}"
    return f"\\x{ord(text[2]) % 32:02x}" if len(text) == 3 and text[:2] == "\\c" else text


def _size_written_out(items: list[re.Match[str]]) -> int:
    """How many items there are once each repeat is replaced by the copies that it needs."""
    # The size so far of each group that is open, and that of the item that a repeat would apply to.
    open_groups, last = [0], 0
    for item in items:
        if item[0] == "(":
            open_groups.append(0)
            continue
        if (least := "1" if item[0] == "+" else item["least"]) is not None:
            added = min(last * int(least.lstrip("0")[:9] or 0), 2**40)
            last += added
        elif item[0] == ")" and len(open_groups) > 1:
            added = last = open_groups.pop()
        else:
            added = last = 1
        open_groups[-1] += added
    return sum(open_groups)
