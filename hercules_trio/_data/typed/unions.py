"""Unions of structs or dataclasses that have no tags, which msgspec refuses by itself."""

import dataclasses
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import msgspec

from .form import OneOf
from .parts import choices_in

HOW_TO_TAG = "tag them: make each a msgspec.Struct with tag=True"

Decode = Callable[[bytes], Any]


class Choice(OneOf):
    """Stands for such a union."""

    decoders: list[Decode]

    def pick(cls, value: Any) -> Any:
        """`value` as the one member that it fits, of those that know the most of its keys."""
        data, fitting, problems = msgspec.json.encode(value), [], []
        known = [_keys_known(member, value) for member in cls.members]
        if isinstance(value, dict) and value and not max(known):
            raise ValueError("No member of the union has any of its keys")
        for member, decode, count in zip(cls.members, cls.decoders, known, strict=True):
            if count < max(known):
                continue
            try:
                fitting.append((member, decode(data)))
            except msgspec.ValidationError as error:
                problems.append(f"as {_name_of(member)}: {error}")
        if len(fitting) == 1:
            return fitting[0][1]
        if not fitting:
            raise ValueError(f"It fits no member of the union ({'; '.join(problems)})")
        names = " and ".join(_name_of(member) for member, _ in fitting)
        raise ValueError(f"It fits {names} alike; to tell them apart, {HOW_TO_TAG}")


def with_choices(hint: Any, decoder_of: Callable[[Any], Decode]) -> Any:
    """`hint`, with a `Choice` for each such union in it. It does not look inside classes."""
    origin, given = typing.get_origin(hint), typing.get_args(hint)
    if origin is None:
        # The alias of a `type` statement.
        alias_of = getattr(hint, "__value__", None)
        return _choice(typing.get_args(alias_of), decoder_of) if _is_untagged(alias_of) else hint
    if _is_untagged(hint):
        return _choice(given, decoder_of)
    inner = tuple(with_choices(argument, decoder_of) for argument in given)
    if all(new is old for new, old in zip(inner, given, strict=True)):
        return hint
    if origin is Annotated:
        return Annotated[inner]
    return (typing.Union if origin is types.UnionType else origin)[inner]


def _choice(given: tuple[Any, ...], decoder_of: Callable[[Any], Decode]) -> Choice:
    members = [with_choices(member, decoder_of) for member in given]
    return Choice("Choice", (), {"members": members, "decoders": list(map(decoder_of, members))})


def _is_untagged(hint: Any) -> bool:
    if typing.get_origin(hint) not in (typing.Union, types.UnionType):
        return False
    records = [member for member in typing.get_args(hint) if _keys_of(member) is not None]
    kinds = (choices_in(record)[0] for record in records)
    tags = (getattr(getattr(kind, "__struct_config__", None), "tag", None) for kind in kinds)
    return len(records) > 1 and None in tags


def _keys_of(hint: Any) -> set[str] | None:
    """The keys of a class whose JSON form is an object."""
    if typing.get_origin(hint) is Annotated:
        return _keys_of(typing.get_args(hint)[0])
    kind = typing.get_origin(hint) or hint
    if not isinstance(kind, type):
        return None
    if issubclass(kind, msgspec.Struct):
        tag = kind.__struct_config__.tag_field
        return {*kind.__struct_encode_fields__, *([tag] if tag else ())}
    if dataclasses.is_dataclass(kind):
        return {field.name for field in dataclasses.fields(kind)}
    return set(kind.__annotations__) if hasattr(kind, "__required_keys__") else None


def _keys_known(member: Any, value: Any) -> int:
    if not isinstance(value, dict):
        return 0
    if (keys := _keys_of(member)) is not None:
        return len(keys & value.keys())
    kind = typing.get_origin(member) or member
    return len(value) if isinstance(kind, type) and issubclass(kind, Mapping) else 0


def _name_of(member: Any) -> str:
    return getattr(member, "__name__", None) or str(member)
