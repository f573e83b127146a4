"""Looks through a type for what only one library understands.

Each library passes over the other's constraints without a word, and a limit that is dropped lets a
wrong call run. So a type goes whole to the one that knows all of it, or else is refused.
"""

import dataclasses
import sys
import types
import typing
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec

_HOOK = "__get_pydantic_core_schema__"
_BOUNDS = ("gt", "ge", "lt", "le", "multiple_of")
_LENGTHS = ("min_length", "max_length")
# Pydantic accepts these, and then fails on every value.
_MISFITS: dict[Any, tuple[str, ...]] = {
    **dict.fromkeys((int, float, bool), (*_LENGTHS, "pattern")),
    **dict.fromkeys((str, bytes), _BOUNDS),
    **dict.fromkeys((list, dict), (*_BOUNDS, "pattern")),
}


class Unenforceable(TypeError):
    """The type has a JSON form, but not all that it says could be checked."""


def needs_pydantic(hint: Any, default: Any = None, *, name: str = "it") -> bool:
    if "annotated_types" not in sys.modules and "pydantic" not in sys.modules:
        return False
    parts = list(_parts_of(_with_default(hint, default), set()))
    theirs = next((part for part in parts if _is_pydantics(part)), None)
    if theirs is None:
        return False
    if old := next((part for part in parts if _is_from(part, "pydantic.v1")), None):
        raise Unenforceable(f"{name} has {_named(old)} of pydantic 1, and only pydantic 2 is read")
    if "pydantic" not in sys.modules:
        raise Unenforceable(f"{name} has {_named(theirs)}: import pydantic, or use msgspec.Meta")
    for part in parts:
        if _is_msgspecs(part):
            raise Unenforceable(
                f"{name} has both {_named(theirs)}, for pydantic, and {_named(part)}, for msgspec: "
                "write it for one of the two"
            )
        if misfit := _misfit_in(part):
            raise Unenforceable(f"{name} has {misfit}")
    return True


def is_field(value: Any) -> bool:
    """Whether a default is a `Field(...)`, and so no value."""
    return not isinstance(value, type) and any(
        kind.__name__ == "FieldInfo" and kind.__module__.startswith("pydantic.")
        for kind in type(value).__mro__
    )


def notes_on(hint: Any) -> list[Any]:
    """What `Annotated` says of a type, with each `Field` taken apart."""
    notes = list(typing.get_args(hint)[1:]) if typing.get_origin(hint) is Annotated else []
    inner = (getattr(note, "metadata", ()) for note in notes if is_field(note))
    return notes + [note for metadata in inner for note in metadata]


def _with_default(hint: Any, default: Any) -> Any:
    return Annotated[hint, default] if is_field(default) else hint


def _parts_of(hint: Any, seen: set[int]) -> Iterator[Any]:
    """The type, its notes, and those of every type that it is made of."""
    yield hint
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        yield from notes_on(hint)
        inner = [arguments[0]]
    elif origin is not None:
        inner = [] if origin is Literal else [origin, *arguments]
    elif id(hint) in seen:
        return
    else:
        seen.add(id(hint))
        inner = _members_of(hint)
    for member in inner:
        yield from _parts_of(member, seen)


def _members_of(hint: Any) -> list[Any]:
    if not isinstance(hint, type):
        # A `NewType`, the alias of a `type` statement, or a type variable.
        names = "__supertype__", "__value__", "__bound__"
        return [found for name in names if (found := getattr(hint, name, None)) is not None]
    if isinstance(fields := getattr(hint, "__pydantic_fields__", None), dict):
        return [field.rebuild_annotation() for field in fields.values()]
    if hasattr(hint, _HOOK) and not issubclass(hint, msgspec.Struct):
        return []
    try:
        hints = typing.get_type_hints(hint, include_extras=True)
    except Exception:
        # Whichever library gets the type will name what cannot be resolved.
        return []
    return [_with_default(member, _default_of(hint, name)) for name, member in hints.items()]


def _default_of(kind: type, name: str) -> Any:
    if dataclasses.is_dataclass(kind):
        return getattr(kind.__dataclass_fields__.get(name), "default", None)
    if issubclass(kind, msgspec.Struct):
        return next((f.default for f in msgspec.structs.fields(kind) if f.name == name), None)
    return vars(kind).get("_field_defaults", {}).get(name)


def _is_from(part: Any, package: str) -> bool:
    kinds = _class_of(part).__mro__
    return any(f"{kind.__module__}.".startswith(f"{package}.") for kind in kinds)


def _is_pydantics(part: Any) -> bool:
    if typing.get_origin(part) is not None or _is_msgspecs(part):
        return False
    if _is_from(part, "annotated_types"):
        return type(part).__name__ not in ("DocInfo", "Doc", "Unit")
    return (
        _is_from(part, "pydantic")
        or _is_from(part, "pydantic_core")
        or hasattr(part, "__pydantic_core_schema__")
        or ("pydantic" in sys.modules and hasattr(part, _HOOK))
    )


def _is_msgspecs(part: Any) -> bool:
    return isinstance(part, msgspec.Meta) or (
        isinstance(part, type) and issubclass(part, msgspec.Struct)
    )


def _misfit_in(hint: Any) -> str | None:
    notes = [note for note in notes_on(hint) if _is_pydantics(note)]
    if any(type(note).__name__ == "Timezone" for note in notes):
        return "Timezone, which pydantic passes over: use AwareDatetime or NaiveDatetime"
    # A validator may turn the value into one of another type.
    if not notes or any(hasattr(note, "func") for note in notes):
        return None
    base = typing.get_args(hint)[0]
    if typing.get_origin(base) in (typing.Union, types.UnionType):
        others = [member for member in typing.get_args(base) if member is not types.NoneType]
        base = others[0] if len(others) == 1 else None
    base = typing.get_origin(base) or base
    for limit in _MISFITS.get(base, ()) if isinstance(base, type) else ():
        if any(getattr(note, limit, None) is not None for note in notes):
            return f"the constraint {limit}, which does not apply to {base.__name__}"
    return None


def _named(part: Any) -> str:
    return "a Field" if is_field(part) else _class_of(part).__name__


def _class_of(part: Any) -> type:
    return part if isinstance(part, type) else type(part)
