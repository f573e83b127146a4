"""Msgspec's own schemas and validation, with paths and untagged unions added."""

import inspect
import typing
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Any

import msgspec
from msgspec.structs import asdict

from .form import Form, Parameter, Schema, written_out
from .unions import HOW_TO_TAG, Choice, with_choices


def of_type(kind: Any) -> Form:
    kind = with_choices(kind, _decoder_of)
    definitions: dict[str, Schema] = {}
    try:
        (root,) = _schemas_of([kind], definitions)
        return Form(written_out(root, definitions), _decoder_of(kind))
    except TypeError as error:
        if not str(error).startswith(("If a type union", "Type unions may not")):
            raise
        raise TypeError(f"{error}. If its members are classes, {HOW_TO_TAG}") from None


def of_parameters(parameters: Sequence[Parameter]) -> Form:
    fields = [_field_of(parameter) for parameter in parameters]
    struct = msgspec.defstruct("_Arguments", fields, kw_only=True, forbid_unknown_fields=True)
    schema, decode = of_type(struct)
    return Form(schema, lambda data: asdict(decode(data)))


def _field_of(parameter: Parameter) -> tuple[Any, ...]:
    name, hint, default = parameter
    hint = with_choices(hint, _decoder_of)
    if default is inspect.Parameter.empty:
        return name, hint
    if default is None:
        return name, typing.Optional[hint], None  # noqa: UP045
    if isinstance(default, str | int | float):
        return name, hint, default
    return name, hint, msgspec.field(default_factory=lambda: default)


def _schemas_of(kinds: Sequence[Any], definitions: dict[str, Schema]) -> tuple[Schema, ...]:
    def of_custom(kind: type) -> Schema:
        if isinstance(kind, Choice):
            return {"anyOf": list(_schemas_of(kind.members, definitions))}
        if issubclass(kind, PurePath):
            return {"type": "string"}
        raise NotImplementedError

    schemas, named = msgspec.json.schema_components(kinds, schema_hook=of_custom)
    for name, definition in named.items():
        if definitions.setdefault(name, definition) != definition:
            raise TypeError(f"two classes are named {name}; rename one")
    return schemas


def _decoder_of(kind: Any) -> Callable[[bytes | str], Any]:
    return msgspec.json.Decoder(kind, dec_hook=_as_custom).decode


def _as_custom(kind: type, value: Any) -> Any:
    if isinstance(kind, Choice):
        return kind.pick(value)
    if not isinstance(value, str):
        raise TypeError(f"Expected `str`, got `{type(value).__name__}`")
    return kind(value)
