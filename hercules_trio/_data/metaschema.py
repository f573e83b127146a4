"""Checks that a JSON Schema keeps the rules of its draft.

This runs in constructors, where nothing can be awaited, so it uses jsonschema-rs: that takes
milliseconds where jsonschema takes seconds. Values do not go to it, since it cannot be stopped.
"""

from typing import Any

import jsonschema_rs
import msgspec

from .patterns import check_patterns
from .schema_parts import subschemas
from .text import one_line

# Telling that a schema is wrong is quick. Telling why can take seconds, unless the part is small.
_EXPLAINED_BYTES = 2048
_TYPES = "array, boolean, integer, null, number, object and string"


class _UniqueItems:
    """The library's own compares every very large integer with every other."""

    def __init__(self, schema: Any, is_wanted: Any, path: Any) -> None:
        pass

    def validate(self, instance: Any) -> None:
        if isinstance(instance, list) and len(set(map(repr, instance))) < len(instance):
            raise ValueError("it has an item twice")


def check_schema(schema: dict[str, Any], metaschema: dict[str, Any]) -> None:
    """Raises `ValueError`, which says what is wrong and where."""
    # The library has no draft 3. A fault in such a schema shows when the schema is applied.
    if "draft-03" in metaschema["$schema"]:
        return
    patterns: dict[str, bool] = {}
    formats = dict.fromkeys(("uri", "uri-reference"), lambda _: True)
    formats["regex"] = lambda pattern: patterns.setdefault(pattern, True)
    rules = jsonschema_rs.validator_for(
        metaschema, validate_formats=True, formats=formats, keywords={"uniqueItems": _UniqueItems}
    )
    if not rules.is_valid(schema):
        raise ValueError(_fault_in(schema, rules))
    check_patterns(patterns)


def _fault_in(schema: dict[str, Any], rules: jsonschema_rs.Validator) -> str:
    path = ["$"]
    while wrong := next((it for it in subschemas(schema) if not rules.is_valid(it[1])), None):
        path.append(wrong[0])
        schema = wrong[1]
    small = {k: v for k, v in schema.items() if len(msgspec.json.encode(v)) <= _EXPLAINED_BYTES}
    try:
        rules.validate(small)
    except jsonschema_rs.ValidationError as error:
        problem, inside = one_line(error.message, 120), list(map(str, error.instance_path))
        if inside[-1:] == ["type"]:
            problem = f"the type {one_line(repr(error.instance), 40)} is not one of {_TYPES}"
    else:
        large = [key for key in schema if key not in small]
        problem = "its value is not valid"
        inside = [key for key in large if not rules.is_valid({key: schema[key]})][:1]
    return f"{problem} - at `{'.'.join(path + inside)}`"
