"""Gives a type, a function's parameters or a value to the library that knows all of it.

What concerns pydantic is imported only once the user has imported that.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from . import with_msgspec
from .form import Form, Parameter

_encode = msgspec.json.Encoder().encode


def form_of(kind: Any) -> Form:
    """Raises `TypeError` or `NameError` for a type that has no JSON form."""
    if not _needs_pydantic(kind):
        return with_msgspec.of_type(kind)
    from . import with_pydantic

    return with_pydantic.of_type(kind)


def form_of_parameters(parameters: Sequence[Parameter]) -> Form:
    """Its `decode` gives keyword arguments. Each parameter may be of either library."""
    theirs = [p for p in parameters if _needs_pydantic(p.hint, p.default, name=p.name)]
    names = {parameter.name for parameter in theirs}
    ordinary = with_msgspec.of_parameters([p for p in parameters if p.name not in names])
    if not theirs:
        return ordinary
    from . import with_pydantic

    checked = with_pydantic.of_parameters(theirs)
    # An alias takes its parameter's place.
    keys = iter(checked.schema["properties"])
    order = [next(keys, "") if p.name in names else p.name for p in parameters]
    return _joined(ordinary, checked, order)


def plain(value: Any, fallback: Callable[[Any], Any] = str) -> Any:
    """`value`, with the models in it as data, under their aliases. Itself, if it holds none."""
    if "pydantic" not in sys.modules:
        return value
    from . import values

    return values.plain(value, fallback)


def as_arguments(value: Any) -> Any:
    """`value` with its models as a model would write them, or `ToolError` if that loses data."""
    if "pydantic" not in sys.modules:
        return value
    from . import values

    return values.as_arguments(value)


def _needs_pydantic(hint: Any, default: Any = None, *, name: str = "it") -> bool:
    if "annotated_types" not in sys.modules and "pydantic" not in sys.modules:
        return False
    from .survey import needs_pydantic

    return needs_pydantic(hint, default, name=name)


def _joined(ordinary: Form, checked: Form, order: list[str]) -> Form:
    own, others = ordinary.schema["properties"], checked.schema["properties"]
    if shared := own.keys() & others.keys():
        raise TypeError(f"two parameters go by the name {min(shared)}")
    required = {*ordinary.schema.get("required", ()), *checked.schema.get("required", ())}
    schema = ordinary.schema | {
        "properties": {key: own.get(key, others.get(key)) for key in order if key},
        "required": [key for key in order if key in required],
    }
    ours, theirs = ordinary.schema.get("$defs", {}), checked.schema.get("$defs", {})
    if clash := next((name for name in ours if theirs.get(name, ours[name]) != ours[name]), None):
        raise TypeError(f"two classes are named {clash}; rename one")
    if ours or theirs:
        schema["$defs"] = ours | theirs

    def decode(data: bytes | str) -> dict[str, Any]:
        given = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
        first = ordinary.decode(_encode({key: given[key] for key in given if key in own}))
        rest = checked.decode(_encode({key: given[key] for key in given if key not in own}))
        return {**first, **rest}

    return Form(schema, decode)
