"""Pydantic's own schemas and validation. This is imported only once the user has imported it."""

import inspect
import types
import typing
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Strict, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticOmit, SchemaError, ValidationError

from ..text import one_line
from .form import Form, Parameter, Unenforceable, written_out
from .parts import choices_in, is_field, notes_on, with_default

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
    except PydanticOmit:
        raise TypeError("SkipJsonSchema would hide it from the model; use ctx.deps") from None
    except (TypeError, NameError, SchemaError, RuntimeError, ValueError) as error:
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
    name, hint, default = parameter
    notes = notes_on(with_default(hint, default))
    aliases = [note.validation_alias for note in notes if is_field(note) and note.validation_alias]
    if not all(isinstance(alias, str) for alias in aliases):
        raise Unenforceable(f"{name} has an alias that a schema cannot show: give it one name")
    # Adding a limit to a number must not make `true` or "1_000" pass for one.
    if _is_scalar(hint) and not any(hasattr(n, "func") or hasattr(n, "strict") for n in notes):
        hint = Annotated[hint, Strict()]
    # Pydantic reads an alias only from the outermost type.
    if default is None and not aliases and types.NoneType not in choices_in(hint):
        return typing.Optional[hint]  # noqa: UP045
    return hint


def _is_scalar(hint: Any) -> bool:
    others = [member for member in choices_in(hint) if member is not types.NoneType]
    if len(others) != 1 or any(hasattr(note, "func") for note in notes_on(hint)):
        return False
    return hint in (int, float, bool) if others[0] is hint else _is_scalar(others[0])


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
