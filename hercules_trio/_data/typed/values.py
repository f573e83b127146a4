"""Pydantic's objects as plain data, written by their own serializers."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from ..errors import ToolError

_SCALARS = frozenset({str, int, float, bool, type(None)})


def is_pydantic(value: Any) -> bool:
    return hasattr(type(value), "__pydantic_serializer__")


def plain(value: Any, fallback: Callable[[Any], Any] = str) -> Any:
    """`value`, with the models in it, and in its lists and dicts, under their aliases.

    Aliases are the names that a schema shows, so a model can send back what it has read.
    """

    def write(model: Any) -> Any:
        serializer = type(model).__pydantic_serializer__
        return serializer.to_python(model, mode="json", by_alias=True, fallback=fallback)

    return _with_models(value, write) if "pydantic" in sys.modules else value


def as_arguments(value: Any) -> Any:
    """`value` with its models as a model would write them, or `ToolError` if that loses data."""
    try:
        return _with_models(value, _as_argument) if "pydantic" in sys.modules else value
    except RecursionError:
        raise ToolError("bad arguments: they nest too deeply") from None


def _with_models(value: Any, write: Callable[[Any], Any]) -> Any:
    """An encoder's hook is not enough, since msgspec would write their dataclasses by itself."""
    kind = type(value)
    if kind in (list, tuple) and not _SCALARS.issuperset(map(type, value)):
        return kind(_with_models(item, write) for item in value)
    if kind is dict and not _SCALARS.issuperset(map(type, value.values())):
        return {key: _with_models(item, write) for key, item in value.items()}
    return write(value) if is_pydantic(value) else value


def _as_argument(value: Any) -> Any:
    kind = type(value)
    with suppress(ValueError):
        written = kind.__pydantic_serializer__.to_json(value, by_alias=True, round_trip=True)
        if kind.__pydantic_validator__.validate_json(written) == value:
            return msgspec.json.decode(written)
    raise ToolError(
        f"bad arguments: this {kind.__name__} does not read back from its JSON, "
        "as one with a secret or an excluded field does not: pass a dict"
    )
