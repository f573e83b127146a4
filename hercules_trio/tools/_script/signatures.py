"""Writes tools as Python functions, from the JSON Schemas of their parameters and results.

The model also has each tool's own description and schema, so a signature is kept short. An object
is written as a dict with its keys, because that is what a script gets.
"""

import json
import keyword
import re
from collections.abc import Iterable, Sequence
from typing import Any

from ..._schema.references import resolve_pointer
from ..._tool.tool import Tool
from ..._util.text import one_line

_SIMPLE_TYPES = {
    "string": "str",
    "integer": "int",
    "number": "float",
    "boolean": "bool",
    "null": "None",
}
# A type is written with fewer levels until it has at most this many characters.
_LONGEST_TYPE = 600
_MOST_LEVELS = 6


def python_names(names: Iterable[str]) -> dict[str, str]:
    """Map each name of a tool or a parameter to a distinct identifier. A valid one is kept."""
    found = {it: it for it in names}
    taken = set(found)
    # The order of the tools may change before a script is resumed, and these names must not.
    for name in sorted(found):
        if not name.isidentifier() or keyword.iskeyword(name):
            new = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
            while new in taken or keyword.iskeyword(new):
                new += "_"
            taken.add(new)
            found[name] = new
    return found


def signatures_of(tools: Sequence[Tool]) -> str:
    names = python_names(tool.name for tool in tools)
    return "\n".join(_signature(names[tool.name], tool) for tool in tools)


def _signature(name: str, tool: Tool) -> str:
    schema, parameters = tool.parameters, []
    members = schema.get("properties") or {}
    for key, parameter in python_names(members).items():
        default = "" if key in (schema.get("required") or ()) else " = ..."
        parameters.append(f"{parameter}: {_short_type(members[key], schema)}{default}")
    listed = ", ".join(["*", *parameters]) if parameters else ""
    result = tool.result_schema() or {}
    comment = f"  # {one_line(str(result['$comment']))}" if "$comment" in result else ""
    return f"async def {name}({listed}) -> {_short_type(result, result)}{comment}"


def _short_type(schema: Any, root: dict[str, Any]) -> str:
    text = "Any"
    for levels in range(1, _MOST_LEVELS + 1):
        try:
            longer = _TypeWriter(root).type_of(schema, levels)
        except (_SignatureTooLong, AttributeError, TypeError):
            # A server's schema of a result has not been checked, and may be anything.
            break
        if len(longer) > _LONGEST_TYPE:
            break
        text = longer
    return text


class _SignatureTooLong(Exception):
    pass


class _TypeWriter:
    """Writes one type. It counts its work, since references can make a small schema huge."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._root, self._steps_left = root, _LONGEST_TYPE // 3

    def type_of(self, schema: Any, levels: int) -> str:
        self._steps_left -= 1
        if self._steps_left < 0:
            raise _SignatureTooLong
        if not isinstance(schema, dict):
            return "Any"
        if "$ref" in schema:
            return self.type_of(resolve_pointer(schema["$ref"], self._root), levels)
        if "enum" in schema and len(values := repr(list(schema["enum"]))) <= _LONGEST_TYPE // 3:
            return f"Literal{values}"
        kind = schema.get("type")
        if isinstance(kind, list):
            options = [schema | {"type": it} for it in kind]
        else:
            options = schema.get("anyOf") or schema.get("oneOf") or []
        if options and not isinstance(kind, str):
            return " | ".join(dict.fromkeys(self.type_of(it, levels) for it in options))
        if kind == "array":
            return (
                f"list[{self.type_of(schema.get('items'), levels - 1)}]" if levels > 1 else "list"
            )
        if kind == "object":
            return self._object(schema, levels - 1) if levels > 1 else "dict"
        return _SIMPLE_TYPES.get(kind or "", "Any")

    def _object(self, schema: dict[str, Any], levels: int) -> str:
        if members := schema.get("properties"):
            pairs = (
                f"{json.dumps(key)}: {self.type_of(it, levels)}" for key, it in members.items()
            )
            return "{" + ", ".join(pairs) + "}"
        values = self.type_of(schema.get("additionalProperties"), levels)
        return "dict" if values == "Any" else f"dict[str, {values}]"
