"""Adapts a tool's JSON Schema to what providers accept. Calls are checked against the original.

One schema that a provider dislikes makes it refuse every request, whichever tool is wanted.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Raw

from .._data.patterns import is_pythons
from .._data.schema import referred_to

_Schema = dict[str, Any]

_NOT_AT_THE_ROOT = ("anyOf", "oneOf", "allOf", "enum", "const", "not", "$ref")
_HOLD_SCHEMAS = (
    *("items", "prefixItems", "additionalItems", "contains", "additionalProperties"),
    *("anyOf", "oneOf", "allOf", "not", "if", "then", "else"),
)
_NAME_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")

_INTO_A_BRANCH = re.compile(rb'("\$ref":"#/)(?=(?:any|one|all)Of/)')

_encode = msgspec.json.Encoder().encode


def for_providers(schema: _Schema) -> Raw:
    return _adapted(_encode(schema))


@lru_cache(maxsize=1024)
def _adapted(original: bytes) -> Raw:
    schema = msgspec.json.decode(original)
    try:
        for part in _parts_of(schema):
            _give_items(part)
            _put_pattern_in_words(part)
        return Raw(_encode(_as_one_object(schema)))
    except (TypeError, AttributeError, ValueError, RecursionError):
        # Nothing checks the schema of a user's own `Tool`. The provider will name its fault.
        return Raw(original)


def _parts_of(schema: Any) -> Iterator[_Schema]:
    """The schemas within `schema`, and then itself."""
    if isinstance(schema, list):
        for item in schema:
            yield from _parts_of(item)
    if not isinstance(schema, dict):
        return
    for keyword in _HOLD_SCHEMAS:
        yield from _parts_of(schema.get(keyword))
    for keyword in _NAME_SCHEMAS:
        yield from _parts_of(list(schema.get(keyword, {}).values()))
    yield schema


def _put_pattern_in_words(schema: _Schema) -> None:
    """A server that checks schemas with Python's `re` would refuse the whole request for it."""
    if isinstance(pattern := schema.get("pattern"), str) and not is_pythons(pattern):
        rule = f"It must match the regular expression {schema.pop('pattern')}"
        schema["description"] = f"{schema.get('description', '')} {rule}".lstrip()


def _give_items(schema: _Schema) -> None:
    kind, items = schema.get("type"), schema.get("items")
    if "array" in (kind if isinstance(kind, list) else [kind]) and not isinstance(items, dict):
        if isinstance(items, list):  # Before 2020, a tuple was written this way.
            schema["prefixItems"] = items
        if items is False:
            schema.setdefault("maxItems", len(schema.get("prefixItems", ())))
        schema["items"] = {}


def _as_one_object(schema: _Schema) -> _Schema:
    """An object with the properties of every branch. What that loses is told in words."""
    sent = {key: value for key, value in schema.items() if key not in _NOT_AT_THE_ROOT}
    sent["type"] = "object"
    sent.setdefault("properties", {})
    if lost := {key: schema[key] for key in _NOT_AT_THE_ROOT if key in schema}:
        choices, required = _members(schema, schema, {})
        sent["properties"] = {
            name: found[0] if len(found) == 1 else {"anyOf": found}
            for name, found in choices.items()
        }
        sent["required"] = [name for name in choices if name in required]
        rule = f"The arguments must also satisfy this JSON Schema: {_encode(lost).decode()}"
        sent["description"] = f"{schema.get('description', '')} {rule}".lstrip()
        if _INTO_A_BRANCH.search(_encode(sent)):
            sent["$defs"] = {**schema.get("$defs", {}), "branches": lost}
            sent = msgspec.json.decode(_INTO_A_BRANCH.sub(rb"\1$defs/branches/", _encode(sent)))
    return sent


_Members = tuple[dict[str, list[Any]], set[str]]


def _members(schema: Any, root: _Schema, seen: dict[int, _Members]) -> _Members:
    """The schemas that each property may have, and the names that every branch requires."""
    if not isinstance(schema, dict):
        return {}, set()
    if id(schema) in seen:
        return seen[id(schema)]
    choices = {name: [inner] for name, inner in schema.get("properties", {}).items()}
    required = set(schema.get("required", ()))
    seen[id(schema)] = choices, required
    groups = [[part] for part in schema.get("allOf", ())]
    groups += [schema[keyword] for keyword in ("anyOf", "oneOf") if schema.get(keyword)]
    if "$ref" in schema:
        groups.append([referred_to(schema["$ref"], root)])
    for group in groups:
        branches = [_members(branch, root, seen) for branch in group]
        required |= set.intersection(*(names for _, names in branches))
        for branch, _ in branches:
            for name, found in list(branch.items()):
                known = choices.setdefault(name, [])
                known += [inner for inner in found if inner not in known]
    return choices, required
