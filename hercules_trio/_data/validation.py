"""Applies a JSON Schema to a value, in a way that `paced` can suspend and stop.

The jsonschema package gives the verdicts. This adds a breath before each subschema, and replaces
the keywords that would otherwise take quadratic or exponential time on ordinary schemas.
"""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from functools import cache, cached_property
from typing import Any

import attrs
import jsonschema
import msgspec
import referencing
import referencing.jsonschema
from jsonschema import ValidationError
from jsonschema.exceptions import best_match

from .pacing import breathe, expect_long
from .patterns import matches
from .text import one_line

# Beyond these sizes, the library can be busy for milliseconds between two breaths.
_SMALL_SCHEMA_BYTES = 32 * 1024
_SMALL_VALUE_BYTES = 2 * 1024

_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_OF_A_FAULT = ("message", "validator", "validator_value", "instance", "schema")

Errors = Iterable[ValidationError]
# By the ids of a schema with a `$ref` and of a value: that value, and its fault under the `$ref`.
Verdicts = dict[tuple[int, int], tuple[Any, ValidationError | None]]

_verdicts: ContextVar[Verdicts | None] = ContextVar("hercules_trio.verdicts")


def draft_of(schema: dict[str, Any]) -> Any:
    """The library's validator class for the draft that `schema` names, or else for the latest."""
    return jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)


class Checker:
    """Says what is wrong with a value, if anything. It never fetches a `$ref`."""

    def __init__(self, encoded: bytes) -> None:
        self._encoded = encoded
        # What such a reference means depends on the way to it, so no verdict can be used again.
        self._is_dynamic = b'"$dynamicRef"' in encoded or b'"$recursiveRef"' in encoded
        self._needs_keys_listed = (
            b'"unevaluatedProperties"' in encoded and b'"patternProperties"' in encoded
        )

    def __call__(self, value: Any) -> str | None:
        token = _verdicts.set(None if self._is_dynamic else {})
        try:
            if len(self._encoded) > _SMALL_SCHEMA_BYTES or _is_large(value):
                expect_long()
            error = best_match(self._validator_for(value).iter_errors(value))
        except Exception as failure:
            return f"the schema cannot be applied: {one_line(str(failure), 500)}"
        finally:
            _verdicts.reset(token)
        return f"{one_line(error.message, 500)} - at `{error.json_path}`" if error else None

    def _validator_for(self, value: Any) -> Any:
        if not self._needs_keys_listed:
            return self._usual_validator
        schema = msgspec.json.decode(self._encoded)
        _list_keys(schema, set(_keys_in(value)))
        return _validator_of(schema)

    @cached_property
    def _usual_validator(self) -> Any:
        return _validator_of(msgspec.json.decode(self._encoded))


def _is_large(value: Any) -> bool:
    return len(msgspec.json.encode(value)) > _SMALL_VALUE_BYTES


def _validator_of(schema: dict[str, Any]) -> Any:
    return _with_breaths(draft_of(schema))(schema, registry=referencing.Registry())


@cache
def _with_breaths(draft: Any) -> Any:
    keywords = {
        **{it: _remembering(draft.VALIDATORS[it]) for it in _REFERENCES if it in draft.VALIDATORS},
        "additionalProperties": _with_patterns(draft.VALIDATORS["additionalProperties"]),
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "uniqueItems": _unique_items,
    }
    kind = jsonschema.validators.extend(draft, keywords)  # type: ignore[no-untyped-call]
    plain_evolve = kind.evolve

    def evolve(validator: Any, **changes: Any) -> Any:
        """The library calls this to enter each subschema."""
        breathe()
        made = plain_evolve(validator, **changes)
        if type(made) is kind:
            return made
        # A subschema that names its draft has been given that draft's plain validator.
        other: Any = type(made)
        given = {it.alias: getattr(made, it.name) for it in attrs.fields(other) if it.init}
        return _with_breaths(other)(**given)

    kind.evolve = evolve
    return kind


def _remembering(plain: Callable[..., Errors]) -> Callable[..., Errors]:
    """Each branch of a recursive `oneOf` would check all that is below it, and keep every fault."""

    def reference(validator: Any, target: str, value: Any, schema: Any) -> Errors:
        if (verdicts := _verdicts.get()) is None:
            verdicts = {}
        if (key := (id(schema), id(value))) not in verdicts:
            verdicts[key] = value, best_match(plain(validator, target, value, schema))
        if (fault := verdicts[key][1]) is None:
            return ()
        # The library adds to an error's path as it passes it up, so each use needs its own.
        kept = {name: getattr(fault, name) for name in _OF_A_FAULT}
        return [ValidationError(path=fault.absolute_path, **kept)]

    return reference


def _unique_items(validator: Any, is_wanted: bool, value: Any, schema: Any) -> Errors:
    """The library compares each object with every other."""
    if is_wanted and isinstance(value, list) and len(set(map(_hashable, value))) < len(value):
        yield ValidationError(f"{value!r} has non-unique elements")


def _hashable(value: Any) -> Hashable:
    """Equal where JSON Schema says so: 1 is 1.0, and is not `true`."""
    breathe()
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    # Numbers go as text too, since it is easy to choose many whose hashes collide.
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Errors:
    if isinstance(value, str) and not matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, by_pattern: Any, value: Any, schema: Any) -> Errors:
    for pattern, subschema in by_pattern.items():
        for key in value if isinstance(value, dict) else ():
            if _fits(key, pattern):
                yield from validator.descend(value[key], subschema, path=key, schema_path=pattern)


def _with_patterns(plain: Callable[..., Errors]) -> Callable[..., Errors]:
    def additional_properties(validator: Any, others: Any, value: Any, schema: Any) -> Errors:
        if isinstance(value, dict) and (patterns := schema.get("patternProperties")):
            value = {key: value[key] for key in value if not any(_fits(key, p) for p in patterns)}
            schema = {"properties": schema.get("properties", {})}
        return plain(validator, others, value, schema)

    return additional_properties


class _Listed(str):
    """A pattern that names the keys that it matches, and that `re` can therefore be given."""

    keys: set[str]


def _fits(key: str, pattern: str) -> bool:
    return key in pattern.keys if isinstance(pattern, _Listed) else matches(pattern, key)


def _list_keys(schema: dict[str, Any], keys: set[str]) -> None:
    """For `unevaluatedProperties`, the library matches keys by itself, with no limit on time."""
    latest = referencing.jsonschema.DRAFT202012
    waiting = [referencing.Resource.from_contents(schema, default_specification=latest)]
    while waiting:
        waiting += (part := waiting.pop()).subresources()
        if isinstance(part.contents, dict) and (given := part.contents.get("patternProperties")):
            part.contents["patternProperties"] = {
                _listed(number, {key for key in keys if matches(pattern, key)}): subschema
                for number, (pattern, subschema) in enumerate(given.items())
            }


def _listed(number: int, keys: set[str]) -> _Listed:
    # The comment keeps apart two patterns that match the same keys.
    listed = _Listed(rf"^(?#{number})(?:{'|'.join(map(re.escape, keys)) or '(?!)'})\Z")
    listed.keys = keys
    return listed


def _keys_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _keys_in(item)
