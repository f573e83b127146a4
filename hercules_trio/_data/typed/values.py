"""Pydantic's objects as plain data, written by their own serializers."""

import copy
import dataclasses
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec

from ..errors import ToolError
from .parts import is_field, members_of, notes_on

_SCALARS = frozenset({str, int, float, bool, type(None)})


def plain(value: Any, fallback: Callable[[Any], Any] = str) -> Any:
    """`value`, with the models in it as data, under their aliases. Itself, if it holds none."""

    def write(model: Any, serializer: Any) -> Any:
        # A class may hide a field in a `model_dump` of its own.
        dump = getattr(type(model), "model_dump", None)
        if dump is not None and not dump.__module__.startswith("pydantic."):
            return model.model_dump()
        try:
            return serializer.to_python(model, mode="json", by_alias=True, fallback=fallback)
        except ValueError:
            # Such as for bytes that are no text, which msgspec can write.
            return serializer.to_python(model, by_alias=True)

    with suppress(RecursionError):
        return _with_models(value, write) if "pydantic" in sys.modules else value
    return value


def as_arguments(value: Any) -> Any:
    """`value` with its models as a model would write them, or `ToolError` if that loses data."""
    with suppress(RecursionError):
        return _with_models(value, _as_argument) if "pydantic" in sys.modules else value
    return value


def _with_models(value: Any, write: Callable[[Any, Any], Any]) -> Any:
    """An encoder's hook is not enough, since msgspec would write their dataclasses by itself."""
    kind: Any = type(value)
    if kind in _SCALARS:
        return value
    if isinstance(value, dict):
        changed = _changed(value, write)
        return {**value, **changed} if changed else value
    if isinstance(value, list | tuple | set | frozenset | deque):
        if _SCALARS.issuperset(map(type, value)):
            return value
        changed = _changed(items := dict(enumerate(value)), write)
        return list((items | changed).values()) if changed else value
    if (serializer := _serializer_of(kind)) is not None:
        return write(value, serializer)
    names = getattr(kind, "__struct_fields__", None) or getattr(kind, "__dataclass_fields__", ())
    if not (changed := _changed({name: getattr(value, name, None) for name in names}, write)):
        return value
    twin = copy.copy(value)
    put = msgspec.structs.force_setattr if isinstance(twin, msgspec.Struct) else object.__setattr__
    for name, item in changed.items():
        put(twin, name, item)
    return twin


def _changed(items: dict[Any, Any], write: Callable[[Any, Any], Any]) -> dict[Any, Any]:
    if _SCALARS.issuperset(map(type, items.values())):
        return {}
    return {key: new for key, old in items.items() if (new := _with_models(old, write)) is not old}


@lru_cache(maxsize=1024)
def _serializer_of(kind: type) -> Any:
    if (own := getattr(kind, "__pydantic_serializer__", None)) is not None:
        return own
    if dataclasses.is_dataclass(kind):
        notes = (note for member in members_of(kind) for note in notes_on(member))
        if any(is_field(note) and (note.exclude or note.serialization_alias) for note in notes):
            return sys.modules["pydantic"].TypeAdapter(kind).serializer
    return None


def _as_argument(value: Any, serializer: Any) -> Any:
    kind = type(value)
    with suppress(ValueError):
        written = serializer.to_json(value, by_alias=True, round_trip=True)
        if sys.modules["pydantic"].TypeAdapter(kind).validate_json(written) == value:
            return msgspec.json.decode(written)
    raise ToolError(
        f"bad arguments: this {kind.__name__} does not read back from its JSON, "
        "as one with a secret or an excluded field does not: pass a dict"
    )
