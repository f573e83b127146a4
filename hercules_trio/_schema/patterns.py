"""Matches the regular expressions of JSON Schemas in bounded time and memory.

The specification says that patterns are ECMAScript, but many are written for Python, Go or Rust.
The `regex` package reads nearly all of them, including the lookaheads and backreferences that a
linear-time engine would refuse. Unlike `re`, it takes a timeout and can release the GIL.

Each pattern is split into tokens and translated for `regex`, so that it has ECMAScript's meaning:
`$` does not match before a final newline, and digits and word characters are ASCII. A pattern with
an anchor or an inline flag that ECMAScript lacks was written for another engine, so it keeps the
`regex` meaning of word characters and of `.`.
"""

import re
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from .._util.pacing import checkpoint, uninterruptible
from .._util.text import one_line

if TYPE_CHECKING:
    import regex

MAX_PATTERN_CHARS = 100_000
# `regex` expands a counted repeat in full, so `((a{999}){999}){999}` would exhaust the memory.
MAX_REPEATED_ITEMS = 20_000
MAX_MATCH_SECONDS = 1.0
# A match may block the event loop for this long. A slower match starts again without the GIL.
_QUICK_MATCH_SECONDS = 0.0005
# Compiling one character of a pattern takes about ten microseconds, as long as this many of the
# items that expanding a repeat produces.
_ITEMS_PER_CHAR = 40
# The most characters of patterns to compile on the event loop, which is blocked meanwhile.
_QUICK_CHARS = 1_000

# The tokenizer. A token is a comment, an escape, a character class, a count or one character.
_SURROGATES = r"\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})"
_ESCAPE = (
    rf"{_SURROGATES}|\\[pPN]\{{[A-Za-z^][\w =^.&-]*+\}}|\\u\{{[0-9A-Fa-f]{{1,6}}\}}"
    r"|\\k<\w++>|\\c[A-Za-z]|\\."
)
_CLASS = r"\[\^?+\]?+(?:[^\]\\]|\\.)*+\]|\[\^?\]|\[.*+"
_COUNT = r"\{(?=[0-9,])(?P<minimum>[0-9]*+)(?:,[0-9]*+)?\}"
_COMMENT = r"\(\?#[^)]*+\)?"
_TOKEN = re.compile(f"(?P<comment>{_COMMENT})|{_ESCAPE}|{_CLASS}|{_COUNT}|.", re.DOTALL)
_VERBOSE_TOKEN = re.compile(_TOKEN.pattern.replace(_COMMENT, _COMMENT + r"|\s|#[^\n]*+"), re.DOTALL)
_SURROGATE_PAIR = re.compile(_SURROGATES)
# The members of a character class that may need translating.
_CLASS_MEMBER = re.compile(rf"{_ESCAPE}|\[|-(?=\\[wdWD])", re.DOTALL)

# Syntax that shows which engine, and which mode, a pattern was written for.
_VERBOSE_FLAG = re.compile(r"\(\?[a-wyz]*+x[a-z]*+[):]")
_MULTILINE_FLAG = re.compile(r"\(\?[a-ln-z]*+m")
_NEVER_IN_PYTHON = re.compile(
    r"\\[pPkc]|\\u\{|\(\?<\w|\[\^?\](?![^\]]*+\])"
    r"|\[(?:[^\]\\]|\\.)*?(?:\\[pPc]|\\u\{|\\[wds]-[^\]]|(?i:\\ud[c-f]..-\\ud[89ab]))"
)
# Python, Go, Java and Rust have these anchors and flags.
_NEVER_IN_ECMASCRIPT = re.compile(r"\\[AzZ]|\(\?[a-zA-Z-]++[):]")

# How `regex` spells what these tokens, and these members of a class, mean in ECMAScript.
_EMPTY_CLASSES = {"[]": "(?!)", "[^]": r"[\s\S]"}
_ECMASCRIPT_TOKENS = {"$": r"\Z", ".": r"[^\n\r\u2028\u2029]"}
_ECMASCRIPT_TOKENS |= {f"\\{letter}": f"(?a:\\{letter})" for letter in "dDwWbB"}
_ECMASCRIPT_MEMBERS = {r"\d": "[:posix_digit:]", r"\w": "A-Za-z_[:posix_digit:]", "-": r"\-"}
_ECMASCRIPT_MEMBERS |= {r"\D": r"\x00-/:-\U0010ffff", r"\W": r"\x00-/:-@\[-\^`\{-\U0010ffff"}


class PatternError(ValueError):
    """A pattern is invalid, too large or too slow."""


def matches(pattern: str, text: str) -> bool:
    """Whether `pattern` occurs in `text`. Raises `PatternError` if that cannot be determined."""
    checkpoint()
    search = compile_pattern(pattern).search
    with suppress(TimeoutError):
        return search(text, concurrent=False, timeout=_QUICK_MATCH_SECONDS) is not None
    try:
        with uninterruptible():
            return search(text, concurrent=True, timeout=MAX_MATCH_SECONDS) is not None
    except TimeoutError:
        problem = f"takes over {MAX_MATCH_SECONDS:g} s on {one_line(text, 80)!r}"
        raise PatternError(f"the pattern {one_line(pattern, 80)!r} {problem}") from None


def check_patterns(patterns: Iterable[str]) -> None:
    """Compile a schema's patterns, and raise `PatternError` for an invalid or oversized pattern.

    This blocks the event loop, so it compiles only as many patterns as fit in `_QUICK_CHARS`. An
    error in any other pattern is noticed when that pattern is first applied.
    """
    budget = _QUICK_CHARS
    for pattern in patterns:
        if (cost := len(pattern) + 10) <= budget:
            compile_pattern(pattern)
            budget -= cost + _expanded_size(_tokenize(pattern)) // _ITEMS_PER_CHAR


def compiles_with_re(pattern: str) -> bool:
    """Whether Python's own `re` module accepts `pattern`."""
    try:
        # Even a short pattern can take a second to compile, if it has wide ranges of letters.
        with uninterruptible():
            re.compile(pattern)
    except (re.error, OverflowError):
        return False
    return True


@lru_cache(maxsize=128)
def compile_pattern(pattern: str) -> "regex.Pattern[str]":
    import regex

    quoted = repr(one_line(pattern, 80))
    if len(pattern) > MAX_PATTERN_CHARS:
        raise PatternError(f"the pattern {quoted} has more than {MAX_PATTERN_CHARS} characters")
    with uninterruptible() if len(pattern) > _QUICK_CHARS else nullcontext():
        tokens = _tokenize(pattern)
        if _expanded_size(tokens) > len(tokens) + MAX_REPEATED_ITEMS:
            raise PatternError(f"the pattern {quoted} repeats more than {MAX_REPEATED_ITEMS} items")
        dialect = _dialect_of(tokens)
        source = "".join(_translate(token[0], dialect) for token in tokens)
        try:
            return regex.compile(source, cache_pattern=False)
        except (regex.error, ValueError, OverflowError, RecursionError) as error:
            # The position refers to the translated pattern, which the user has never seen.
            reason = str(error).partition(" at position")[0]
            raise PatternError(f"the pattern {quoted} is not a 'regex': {reason}") from None


def _tokenize(pattern: str) -> list[re.Match[str]]:
    tokenizer = _VERBOSE_TOKEN if _VERBOSE_FLAG.match(pattern) else _TOKEN
    return [token for token in tokenizer.finditer(pattern) if not token["comment"]]


def _expanded_size(tokens: list[re.Match[str]]) -> int:
    """Count the items in a pattern once `regex` has replaced each repeat with copies."""
    # The size so far of each open group, and the size of the item that a repeat would apply to.
    open_groups, last = [0], 0
    for token in tokens:
        if token[0] == "(":
            open_groups.append(0)
            continue
        if (minimum := "1" if token[0] == "+" else token["minimum"]) is not None:
            added = min(last * int(minimum.lstrip("0")[:9] or 0), 2**40)
            last += added
        elif token[0] == ")" and len(open_groups) > 1:
            added = last = open_groups.pop()
        else:
            added = last = 1
        open_groups[-1] += added
    return sum(open_groups)


class _Dialect(NamedTuple):
    """The replacements for a pattern's tokens, and for the members of its character classes."""

    tokens: dict[str, str]
    members: dict[str, str]
    # In a Python class, a surrogate pair is two members, which may end one range and begin another.
    splits_surrogates: bool = False


_NO_REPLACEMENTS = _Dialect({}, {})


def _dialect_of(tokens: list[re.Match[str]]) -> _Dialect:
    def has(syntax: re.Pattern[str]) -> bool:
        return any(syntax.match(token.string, token.start()) for token in tokens)

    replacements, members = _ECMASCRIPT_TOKENS, _ECMASCRIPT_MEMBERS
    if has(_NEVER_IN_ECMASCRIPT):
        # Digits are ASCII in every dialect, and `$` is the very end unless the mode is multiline.
        kept = (r"\d", r"\D") if has(_MULTILINE_FLAG) else (r"\d", r"\D", "$")
        replacements = {token: replacements[token] for token in kept}
        members = {member: members[member] for member in (r"\d", r"\D")}
    return _Dialect(replacements, members, splits_surrogates=not has(_NEVER_IN_PYTHON))


def _translate(token: str, dialect: _Dialect) -> str:
    """Rewrite syntax that only ECMAScript has, and escape syntax that only `regex` has.

    The escaping ensures that `regex` sees no group or repeat that `_expanded_size` has not counted.
    """
    if token in dialect.tokens:
        return dialect.tokens[token]
    if token in _EMPTY_CLASSES:
        return _EMPTY_CLASSES[token]
    if len(token) == 1:
        return f"\\{token}" if token in "{#[" or token.isspace() else token
    if token[0] == "[":
        return "[" + _CLASS_MEMBER.sub(lambda it: _translate_member(it[0], dialect), token[1:])
    if token.startswith("\\k<"):
        return f"(?P={token[3:-1]})"
    if token.startswith("\\u{"):
        return f"\\U{int(token[3:-1], 16):08x}"
    if _SURROGATE_PAIR.fullmatch(token):
        return bytes.fromhex(token.replace("\\u", "")).decode("utf-16-be")
    return f"\\x{ord(token[2]) % 32:02x}" if len(token) == 3 and token[:2] == "\\c" else token


def _translate_member(member: str, dialect: _Dialect) -> str:
    if member in dialect.members:
        return dialect.members[member]
    if dialect.splits_surrogates and _SURROGATE_PAIR.fullmatch(member):
        return member
    return _translate(member, _NO_REPLACEMENTS)
