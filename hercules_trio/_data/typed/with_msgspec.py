"""Msgspec's own schemas and validation, with paths and untagged unions added."""

import inspect
import typing
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Any

import msgspec
from msgspec.structs import asdict

from .form import Form, OneOf, Parameter, Schema, written_out

Rewrite = Callable[[Any], Any]

_OF_A_UNION = ("If a type union", "Type unions may not")


def of_type(kind: Any) -> Form:
    return _with_unions(lambda rewrite: _form_of(rewrite(kind)))


def of_parameters(parameters: Sequence[Parameter]) -> Form:
    def make(rewrite: Rewrite) -> Form:
        fields = [_field_of(it._replace(hint=rewrite(it.hint))) for it in parameters]
        struct = msgspec.defstruct("_Arguments", fields, kw_only=True, forbid_unknown_fields=True)
        return _form_of(struct)

    schema, decode = _with_unions(make)
    return Form(schema, lambda data: asdict(decode(data)))


def _with_unions(make: Callable[[Rewrite], Form]) -> Form:
    """Make the form of the types as they are, or else with the unions that msgspec refuses."""
    try:
        return make(lambda hint: hint)
    except TypeError as error:
        if not str(error).startswith(_OF_A_UNION):
            raise
    from .unions import HOW_TO_TAG, with_choices

    try:
        return make(lambda hint: with_choices(hint, _decoder_of))
    except TypeError as error:
        if not str(error).startswith(_OF_A_UNION):
            raise
        raise TypeError(f"{error}. If its members are classes, {HOW_TO_TAG}") from None


def _form_of(kind: Any) -> Form:
    decode, definitions = _decoder_of(kind), dict[str, Schema]()
    (root,) = _schemas_of([kind], definitions)
    return Form(written_out(root, definitions), decode)


def _field_of(parameter: Parameter) -> tuple[Any, ...]:
    name, hint, default = parameter
    if default is inspect.Parameter.empty:
        return name, hint
    if default is None:
        return name, typing.Optional[hint], None  # noqa: UP045
    if isinstance(default, str | int | float):
        return name, hint, default
    return name, hint, msgspec.field(default_factory=lambda: default)


def _schemas_of(kinds: Sequence[Any], definitions: dict[str, Schema]) -> tuple[Schema, ...]:
    def of_custom(kind: type) -> Schema:
        if issubclass(kind, PurePath):
            return {"type": "string"}
        if isinstance(kind, OneOf):
            return {"anyOf": list(_schemas_of(kind.members, definitions))}
        raise NotImplementedError

    schemas, named = msgspec.json.schema_components(kinds, schema_hook=of_custom)
    for name, definition in named.items():
        if definitions.setdefault(name, definition) != definition:
            raise TypeError(f"two classes are named {name}; rename one")
    return schemas


def _decoder_of(kind: Any) -> Callable[[bytes | str], Any]:
    return msgspec.json.Decoder(kind, dec_hook=_as_custom).decode


def _as_custom(kind: type, value: Any) -> Any:
    if isinstance(kind, OneOf):
        return kind.pick(value)
    if not isinstance(value, str):
        raise TypeError(f"Expected `str`, got `{type(value).__name__}`")
    return kind(value)
