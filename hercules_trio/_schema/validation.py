"""Validates a value against a JSON Schema, in a way that `paced` can suspend and cancel.

The jsonschema package decides what is valid. Because it is written in Python, this module can
extend it in two ways. It calls `checkpoint` before each subschema, and it replaces the keywords
that would take quadratic or exponential time on ordinary schemas. In particular, every regular
expression goes to `patterns`, because a match in `re` cannot be interrupted.
"""

import json
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from functools import cache, cached_property
from typing import Any

import attrs
import jsonschema
import msgspec
import referencing
from jsonschema import ValidationError
from jsonschema.exceptions import best_match

from .._util.pacing import checkpoint, expect_long
from .._util.text import one_line
from .patterns import matches

# Above these sizes, the library can run for milliseconds between two checkpoints.
_SMALL_SCHEMA_BYTES = 32 * 1024
_SMALL_VALUE_BYTES = 2 * 1024

_REFERENCE_KEYWORDS = ("$ref", "$dynamicRef", "$recursiveRef")
_ERROR_FIELDS = ("message", "validator", "validator_value", "instance", "schema")

_Errors = Iterable[ValidationError]
# The library calls a keyword's function with the validator, the keyword's value, the value that is
# being validated and the schema that has the keyword.
_Keyword = Callable[..., _Errors]

# The result of following each reference during one validation, or `None` if caching is off. The key
# is the ids of the schema and the value. An entry holds the value too, so that its id stays unique.
_reference_cache: ContextVar[dict[tuple[int, int], tuple[Any, ValidationError | None]] | None] = (
    ContextVar("hercules_trio.reference_cache")
)
# While `unevaluatedProperties` runs: the object that it is checking, and the substitute patterns
# that each `_PatternProperties` has made for that object.
_unevaluated: ContextVar[tuple[Any, dict[int, list[str]]] | None] = ContextVar(
    "hercules_trio.unevaluated", default=None
)


class Checker:
    """A callable that returns the error in a value, or `None`. It never fetches a `$ref`."""

    def __init__(self, encoded: bytes, checks_dates: bool) -> None:
        self._encoded = encoded
        self._formats = jsonschema.FormatChecker(["date"]) if checks_dates else None
        # The target of a dynamic reference depends on the path to it, so results cannot be cached.
        self._is_dynamic = b'"$dynamicRef"' in encoded or b'"$recursiveRef"' in encoded

    def __call__(self, value: Any) -> str | None:
        token = _reference_cache.set(None if self._is_dynamic else {})
        try:
            if len(self._encoded) > _SMALL_SCHEMA_BYTES or _is_large(value):
                expect_long()
            error = best_match(self._validator.iter_errors(value))
        except Exception as failure:
            return f"the schema cannot be applied: {one_line(str(failure), 500)}"
        finally:
            _reference_cache.reset(token)
        return f"{one_line(error.message, 500)} - at `{error.json_path}`" if error else None

    @cached_property
    def _validator(self) -> Any:
        schema = json.loads(self._encoded, object_hook=_wrap_pattern_properties)
        # The library's default registry would download remote references.
        settings = {"registry": referencing.Registry(), "format_checker": self._formats}
        return _interruptible(validator_class(schema))(schema, **settings)


def validator_class(schema: dict[str, Any]) -> Any:
    """Return jsonschema's validator class for the draft that `schema` names, or for the latest."""
    return jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)


def _is_large(value: Any) -> bool:
    try:
        return len(msgspec.json.encode(value)) > _SMALL_VALUE_BYTES
    except UnicodeEncodeError:
        return True


@cache
def _interruptible(base: Any) -> Any:
    """Extend a draft's validator class with checkpoints and with the keywords in this module."""
    builtin = base.VALIDATORS
    keywords = {
        **{name: _cached(builtin[name]) for name in _REFERENCE_KEYWORDS if name in builtin},
        "additionalProperties": _additional_properties(builtin["additionalProperties"]),
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "uniqueItems": _unique_items,
    }
    if "unevaluatedProperties" in builtin:
        keywords["unevaluatedProperties"] = _unevaluated_properties(
            builtin["unevaluatedProperties"]
        )
    extended = jsonschema.validators.extend(base, keywords)  # type: ignore[no-untyped-call]
    builtin_evolve = extended.evolve

    def evolve(validator: Any, **changes: Any) -> Any:
        """The library calls this to get the validator for each subschema."""
        checkpoint()
        child = builtin_evolve(validator, **changes)
        if type(child) is extended:
            return child
        # The subschema has its own `$schema`, so the library chose that draft's unextended class.
        other: Any = type(child)
        settings = {it.alias: getattr(child, it.name) for it in attrs.fields(other) if it.init}
        return _interruptible(other)(**settings)

    extended.evolve = evolve
    return extended


def _cached(builtin: _Keyword) -> _Keyword:
    """Make a reference keyword validate each value once, and keep only the most relevant error.

    Otherwise every branch of a recursive `oneOf` would validate everything below it and keep all
    the errors, which takes exponential time and memory.
    """

    def keyword(validator: Any, target: str, value: Any, schema: Any) -> _Errors:
        if (results := _reference_cache.get()) is None:
            results = {}
        if (key := (id(schema), id(value))) not in results:
            results[key] = value, best_match([*builtin(validator, target, value, schema)])
        if (error := results[key][1]) is None:
            return ()
        # The library extends an error's path in place as it passes it up, so return a copy.
        fields = {name: getattr(error, name) for name in _ERROR_FIELDS}
        return [ValidationError(path=error.absolute_path, **fields)]

    return keyword


def _unique_items(validator: Any, is_required: bool, value: Any, schema: Any) -> _Errors:
    """`uniqueItems` in linear time. The library compares each object with every other object."""
    if is_required and isinstance(value, list) and len(set(map(_hashable, value))) < len(value):
        yield ValidationError(f"{value!r} has non-unique elements")


def _hashable(value: Any) -> Hashable:
    """Return a key with JSON Schema's idea of equality, in which 1 equals 1.0 but not `true`."""
    checkpoint()
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    # Numbers are hashed as text, because it is easy to choose many numbers whose hashes collide.
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> _Errors:
    if isinstance(value, str) and not matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, by_pattern: Any, value: Any, schema: Any) -> _Errors:
    for pattern, subschema in by_pattern.items():
        for key in value if isinstance(value, dict) else ():
            if matches(pattern, key):
                yield from validator.descend(value[key], subschema, path=key, schema_path=pattern)


def _additional_properties(builtin: _Keyword) -> _Keyword:
    """The library would match `patternProperties` with `re`, so find the additional keys for it."""

    def keyword(validator: Any, subschema: Any, value: Any, schema: Any) -> _Errors:
        if not (isinstance(value, dict) and (by_pattern := schema.get("patternProperties"))):
            return builtin(validator, subschema, value, schema)
        patterns, named = list(by_pattern.keys()), schema.get("properties", {})
        extra = [key for key in value if key not in named and not _matches_any(key, patterns)]
        if extra and subschema is False:
            return [ValidationError(f"{extra[0]!r} does not match any of the regexes: {patterns}")]
        return builtin(validator, subschema, {key: value[key] for key in extra}, {})

    return keyword


def _matches_any(key: str, patterns: Iterable[str]) -> bool:
    return any(matches(pattern, key) for pattern in patterns)


def _unevaluated_properties(builtin: _Keyword) -> _Keyword:
    """Tell every `_PatternProperties` which object the library is checking."""

    def keyword(validator: Any, subschema: Any, value: Any, schema: Any) -> _Errors:
        token = _unevaluated.set((value, {}))
        try:
            return list(builtin(validator, subschema, value, schema))
        finally:
            _unevaluated.reset(token)

    return keyword


class _PatternProperties(dict[str, Any]):
    """The value of a `patternProperties` keyword, which keeps its patterns away from `re`.

    To apply `unevaluatedProperties`, the library iterates over this dict and passes each pattern to
    `re`, in code that cannot be overridden. During that keyword, iteration therefore yields one
    harmless substitute: a pattern that lists, literally, the keys that match the real patterns.
    """

    def __iter__(self) -> Iterator[str]:
        if (current := _unevaluated.get()) is None:
            return super().__iter__()
        checkpoint()
        value, substitutes = current
        if id(self) not in substitutes:
            keys = [re.escape(key) for key in value if _matches_any(key, self.keys())]
            substitutes[id(self)] = [rf"\A(?:{'|'.join(keys)})\Z"] if keys else []
        return iter(substitutes[id(self)])


def _wrap_pattern_properties(schema: dict[str, Any]) -> dict[str, Any]:
    if isinstance(by_pattern := schema.get("patternProperties"), dict):
        schema["patternProperties"] = _PatternProperties(by_pattern)
    return schema
