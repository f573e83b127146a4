"""Gives a type, or a function's parameters, to the library that enforces all that they say."""

from collections.abc import Sequence
from typing import Any

import msgspec

from . import with_msgspec
from .form import Form, Parameter
from .survey import needs_pydantic

_encode = msgspec.json.Encoder().encode


def form_of(kind: Any) -> Form:
    """Raises `TypeError` or `NameError` for a type that has no JSON form."""
    if not needs_pydantic(kind):
        return with_msgspec.of_type(kind)
    from . import with_pydantic

    return with_pydantic.of_type(kind)


def form_of_parameters(parameters: Sequence[Parameter]) -> Form:
    """Its `decode` gives keyword arguments. Each parameter may be of either library."""
    theirs = [p for p in parameters if needs_pydantic(p.hint, p.default, name=p.name)]
    names = {parameter.name for parameter in theirs}
    plain = with_msgspec.of_parameters([p for p in parameters if p.name not in names])
    if not theirs:
        return plain
    from . import with_pydantic

    checked = with_pydantic.of_parameters(theirs)
    # An alias takes its parameter's place.
    keys = iter(checked.schema["properties"])
    order = [next(keys, "") if p.name in names else p.name for p in parameters]
    return _joined(plain, checked, order)


def _joined(plain: Form, checked: Form, order: list[str]) -> Form:
    own, others = plain.schema["properties"], checked.schema["properties"]
    if shared := own.keys() & others.keys():
        raise TypeError(f"two parameters go by the name {min(shared)}")
    required = {*plain.schema.get("required", ()), *checked.schema.get("required", ())}
    schema = plain.schema | {
        "properties": {key: own.get(key, others.get(key)) for key in order if key},
        "required": [key for key in order if key in required],
    }
    ours, theirs = plain.schema.get("$defs", {}), checked.schema.get("$defs", {})
    if clash := next((name for name in ours if theirs.get(name, ours[name]) != ours[name]), None):
        raise TypeError(f"two classes are named {clash}; rename one")
    if ours or theirs:
        schema["$defs"] = ours | theirs

    def decode(data: bytes | str) -> dict[str, Any]:
        given = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
        first = plain.decode(_encode({key: given[key] for key in given if key in own}))
        rest = checked.decode(_encode({key: given[key] for key in given if key not in own}))
        return {**first, **rest}

    return Form(schema, decode)
