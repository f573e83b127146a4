"""Pydantic's objects as plain data, written by their own serializers.

An encoder's hook is not enough for that, since msgspec would write their dataclasses by itself,
excluded fields and all.
"""

import copy
import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import Any

import msgspec

from ..errors import ToolError
from ..log import logger
from .parts import is_field, members_of, notes_on

Write = Callable[[Any, Any], Any]

_SEQUENCES = (list, tuple, set, frozenset, deque)
_WRITING = ("exclude", "exclude_if", "serialization_alias")


def plain(value: Any, fallback: Callable[[Any], Any]) -> Any:
    def of_foreign(inside: Any) -> Any:
        if isinstance(inside, msgspec.Struct):
            return msgspec.to_builtins(plain(inside, fallback), enc_hook=fallback)
        return fallback(inside)

    def write(model: Any, serializer: Any) -> Any:
        # A class may hide a field in a `model_dump` of its own.
        dump = getattr(type(model), "model_dump", None)
        if dump is not None and not dump.__module__.startswith("pydantic."):
            return model.model_dump()
        with suppress(ValueError):
            return serializer.to_python(model, mode="json", by_alias=True, fallback=of_foreign)
        try:
            # Msgspec can write more, such as bytes that are no text.
            return serializer.to_python(model, by_alias=True)
        except ValueError as error:
            # The tool has acted, so its call must not fail.
            logger.warning("a %s cannot be written as JSON: %s", type(model).__name__, error)
            return f"[a {type(model).__name__} that cannot be written as JSON]"

    return _rewritten(value, write, ()) if _holds_models(value) else value


def as_arguments(value: Any) -> Any:
    return _rewritten(value, _as_argument, ()) if _holds_models(value) else value


def _holds_models(value: Any) -> bool:
    """It goes a level and a class at a time, so that a large value with none costs little."""
    level, seen = [value], set[int]()
    # A class that cannot be hashed is none of pydantic's.
    with suppress(TypeError):
        while level:
            kinds = set(map(type, level))
            if any(_serializer_of(kind) is not None for kind in kinds):
                return True
            below: list[Any] = []
            for kind in kinds:
                if (inside := _reader_of(kind)) is not None:
                    new = {id(it): it for it in level if type(it) is kind and id(it) not in seen}
                    seen.update(new)
                    below += chain.from_iterable(map(inside, new.values()))
            level = below
    return False


def _rewritten(value: Any, write: Write, within: tuple[int, ...]) -> Any:
    kind: Any = type(value)
    if (serializer := _serializer_of(kind)) is not None:
        return write(value, serializer)
    if (inside := _reader_of(kind)) is None:
        return value
    if id(value) in within:
        return "[circular]"
    within = (*within, id(value))
    old = list(inside(value))
    new = [_rewritten(item, write, within) for item in old]
    if all(one is other for one, other in zip(old, new, strict=True)):
        return value
    if issubclass(kind, dict):
        return dict(zip(dict.keys(value), new, strict=True))
    if issubclass(kind, _SEQUENCES):
        return new
    twin = copy.copy(value)
    put = msgspec.structs.force_setattr if isinstance(twin, msgspec.Struct) else object.__setattr__
    for name, before, after in zip(_fields_of(kind), old, new, strict=True):
        if after is not before:
            put(twin, name, after)
    return twin


@lru_cache(maxsize=1024)
def _reader_of(kind: type) -> Callable[[Any], Iterable[Any]] | None:
    """How to get the values inside one of this class, if msgspec would write those."""
    if issubclass(kind, dict):
        return dict.values
    if issubclass(kind, _SEQUENCES):
        return iter
    names = _fields_of(kind)
    return (lambda value: [getattr(value, name, None) for name in names]) if names else None


def _fields_of(kind: Any) -> tuple[str, ...]:
    if issubclass(kind, msgspec.Struct):
        return tuple(kind.__struct_fields__)
    is_dataclass = hasattr(kind, "__dataclass_fields__")
    return tuple(field.name for field in dataclasses.fields(kind)) if is_dataclass else ()


@lru_cache(maxsize=1024)
def _serializer_of(kind: type) -> Any:
    if (own := getattr(kind, "__pydantic_serializer__", None)) is not None:
        return own
    if dataclasses.is_dataclass(kind):
        notes = (note for member in members_of(kind) for note in notes_on(member) if is_field(note))
        if any(getattr(note, setting, None) for note in notes for setting in _WRITING):
            # In a list, because a dataclass by itself takes no configuration from outside.
            lenient = {"arbitrary_types_allowed": True}
            return _OfOne(sys.modules["pydantic"].TypeAdapter(list[kind], config=lenient))  # type: ignore[valid-type]
    return None


class _OfOne:
    """The serializer of one item, from the adapter for a list of them."""

    def __init__(self, adapter: Any) -> None:
        self._serializer = adapter.serializer

    def to_python(self, value: Any, **settings: Any) -> Any:
        return self._serializer.to_python([value], **settings)[0]


def _as_argument(value: Any, serializer: Any) -> Any:
    kind = type(value)
    for by_alias in (True, False):
        with suppress(TypeError, ValueError):
            written = serializer.to_python(value, mode="json", by_alias=by_alias, round_trip=True)
            adapter = sys.modules["pydantic"].TypeAdapter(kind)
            if adapter.validate_json(msgspec.json.encode(written)) == value:
                return written
    raise ToolError(
        f"bad arguments: this {kind.__name__} does not read back from its JSON, "
        "as one with a secret or an excluded field does not: pass a dict"
    )
