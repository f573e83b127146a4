"""The regular expressions of JSON Schema, which are ECMAScript's.

Many schemas are written for Python's `re`, so a pattern that `re` can read keeps that meaning. The
rest, such as those with `\\p{L}`, go to an ECMAScript engine.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import Any

from .text import encodable

_ESCAPE = re.compile(r"\\([pP][A-Z]|.)")


def is_pythons(pattern: str) -> bool:
    try:
        re.compile(pattern)
    except (re.error, OverflowError):
        return False
    return True


@lru_cache(maxsize=256)
def searcher(pattern: str) -> Callable[[str], object]:
    """A function that finds `pattern` in a text. Raises `ValueError` if it is no pattern."""
    if is_pythons(pattern):
        return re.compile(pattern).search
    from regress import Regex, RegressError

    # Unicode mode is strict, and refuses the needless escapes that many schemas have.
    readings = [(_ESCAPE.sub(_for_unicode_mode, pattern), "u")]
    # The other mode is lenient, and would read an escape that it does not know as the letter.
    if not any(e.isalpha() and e not in "bBcdDfknrsStuvwWx" for e in _ESCAPE.findall(pattern)):
        readings.append((pattern, ""))
    for source, flags in readings:
        with suppress(RegressError):
            return partial(_find, Regex(source, flags).find)
    raise ValueError(f"{pattern!r} is not a regular expression")


def _find(find: Callable[[str], object], text: str) -> object:
    return find(encodable(text))


def _for_unicode_mode(found: re.Match[str]) -> str:
    """Servers in Go and Rust also write `\\pL`, `\\A` and `\\z`."""
    escaped = found[1]
    if len(escaped) == 2:
        return f"\\{escaped[0]}{{{escaped[1]}}}"
    if escaped.isalnum():
        return {"A": "^", "z": "$", "Z": "$"}.get(escaped, found[0])
    return f"\\u{{{ord(escaped):x}}}"


@cache
def with_patterns(kind: Any) -> tuple[Any, Any]:
    """A jsonschema validator class that reads both kinds, and a format checker for its schemas."""
    import jsonschema

    def pattern(validator: Any, source: str, value: Any, schema: Any) -> Iterator[Exception]:
        if isinstance(value, str) and not searcher(source)(value):
            yield jsonschema.ValidationError(f"{value!r} does not match {source!r}")

    def pattern_properties(validator: Any, by_pattern: Any, value: Any, schema: Any) -> Any:
        literal = _by_name(by_pattern, value)
        return kind.VALIDATORS["patternProperties"](validator, literal, value, schema)

    def additional_properties(validator: Any, others: Any, value: Any, schema: Any) -> Any:
        if "patternProperties" in schema:
            schema = {**schema, "patternProperties": _by_name(schema["patternProperties"], value)}
        return kind.VALIDATORS["additionalProperties"](validator, others, value, schema)

    formats = jsonschema.FormatChecker(())
    formats.checkers = dict(kind.FORMAT_CHECKER.checkers)
    formats.checks("regex", ValueError)(lambda it: not isinstance(it, str) or bool(searcher(it)))
    keywords = {
        "pattern": pattern,
        "patternProperties": pattern_properties,
        "additionalProperties": additional_properties,
    }
    return jsonschema.validators.extend(kind, keywords), formats  # type: ignore[no-untyped-call]


def _by_name(by_pattern: dict[str, Any], value: Any) -> dict[str, Any]:
    """Each pattern that `re` cannot read, as one that lists the keys of `value` that it matches."""
    readable = {}
    for number, (source, schema) in enumerate(by_pattern.items()):
        if not is_pythons(source):
            names = filter(searcher(source), value if isinstance(value, dict) else ())
            # The comment keeps apart two patterns that match the same keys.
            source = rf"^(?#{number})(?:{'|'.join(map(re.escape, names)) or '(?!)'})\Z"
        readable[source] = schema
    return readable
