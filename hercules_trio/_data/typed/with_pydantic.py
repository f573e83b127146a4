"""Pydantic's own schemas and validation. This is imported only once the user has imported it."""

import inspect
import types
import typing
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import PydanticUndefinedAnnotation, PydanticUserError, Strict, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import SchemaError, ValidationError

from ..text import one_line
from .form import Form, Parameter, written_out
from .survey import is_field, notes_on

_SHOWN_ERRORS = 5
_PLAINER = {
    "missing_keyword_only_argument": "Field required",
    "unexpected_keyword_argument": "Unknown field",
}


class _ForModels(GenerateJsonSchema):
    """A title only repeats its name, and a default with no JSON form is simply left out."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def of_type(kind: Any) -> Form:
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(kind)
        schema = adapter.json_schema(schema_generator=_ForModels)
    except (PydanticUserError, PydanticUndefinedAnnotation, SchemaError, RuntimeError) as error:
        raise TypeError(one_line(str(error).partition("\n\n")[0], 500)) from None

    def decode(data: bytes | str) -> Any:
        try:
            return adapter.validate_json(data)
        except ValidationError as error:
            raise ValueError(_described(error)) from None

    definitions = schema.pop("$defs", {})
    schema.pop("title", None)
    return Form(written_out(schema, definitions), decode)


def of_parameters(parameters: Sequence[Parameter]) -> Form:
    """Pydantic reads a function as `validate_call` does, so it is shown one with just these."""

    def arguments(**given: Any) -> dict[str, Any]:
        return given

    keyword = inspect.Parameter.KEYWORD_ONLY
    arguments.__annotations__ = {parameter.name: _hint_of(parameter) for parameter in parameters}
    arguments.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            inspect.Parameter(name, keyword, default=default, annotation=hint)
            for name, hint, default in parameters
        ]
    )
    return of_type(arguments)


def _hint_of(parameter: Parameter) -> Any:
    _, hint, default = parameter
    notes = notes_on(hint) + notes_on(Annotated[hint, default] if is_field(default) else hint)
    # Adding a limit to a number must not make `true` or "1_000" pass for one.
    if _is_scalar(hint) and not any(hasattr(n, "func") or hasattr(n, "strict") for n in notes):
        hint = Annotated[hint, Strict()]
    return typing.Optional[hint] if default is None else hint  # noqa: UP045


def _is_scalar(hint: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return _is_scalar(arguments[0]) and not any(hasattr(n, "func") for n in arguments[1:])
    if origin in (typing.Union, types.UnionType):
        others = [member for member in arguments if member is not types.NoneType]
        return len(others) == 1 and _is_scalar(others[0])
    return hint in (int, float, bool)


def _described(error: ValidationError) -> str:
    """In msgspec's manner, and without the values, which the model has just written."""
    faults = error.errors(include_url=False, include_input=False)
    lines = []
    for fault in faults[:_SHOWN_ERRORS]:
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in fault["loc"])
        message = one_line(_PLAINER.get(fault["type"], fault["msg"]), 500)
        lines.append(f"{message} - at `${one_line(path, 200)}`" if path else message)
    if len(faults) > _SHOWN_ERRORS:
        lines.append(f"and {len(faults) - _SHOWN_ERRORS} more")
    return "; ".join(lines)
