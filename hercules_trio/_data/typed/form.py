"""The one seam between types and JSON, whichever library is behind it."""

from collections.abc import Callable
from typing import Any, NamedTuple

Schema = dict[str, Any]


class Unenforceable(TypeError):
    """The type has a JSON form, but not all that it says could be checked."""


class Form(NamedTuple):
    """`decode` takes JSON, and raises `ValueError` or `msgspec.DecodeError` if it does not fit."""

    schema: Schema
    decode: Callable[[bytes | str], Any]


class Parameter(NamedTuple):
    """`default` is `inspect.Parameter.empty` where there is none."""

    name: str
    hint: Any
    default: Any


class OneOf(type):
    """A class that stands for any one of several types, and that msgspec hands to a hook."""

    members: list[Any]

    def __instancecheck__(cls, instance: object) -> bool:
        """Msgspec checks that the hook gives an instance, and `pick` gives one of a member."""
        return True

    def pick(cls, value: Any) -> Any:
        raise NotImplementedError


def written_out(root: Schema, definitions: dict[str, Schema]) -> Schema:
    """`root` without references, since some providers take none. A recursive type keeps its own."""
    recursive = False
    on_a_cycle = {name for name in definitions if name in _reachable_from(name, definitions)}

    def expand(node: Any, within: tuple[str, ...]) -> Any:
        nonlocal recursive
        if isinstance(node, list):
            return [expand(item, within) for item in node]
        if not isinstance(node, dict):
            return node
        rest = {key: expand(value, within) for key, value in node.items()}
        if isinstance(node.get("anyOf") or node.get("oneOf"), list) and "discriminator" in node:
            return _without_discriminator(rest)
        if (name := _target_of(node)) not in definitions:
            return rest
        # Writing out every way round a cycle would take exponential room.
        if name in on_a_cycle and not on_a_cycle.isdisjoint(within):
            recursive = True
            return rest
        del rest["$ref"]
        definition = {key: value for key, value in definitions[name].items() if key != "title"}
        return {**expand(definition, (*within, name)), **rest}

    schema: Schema = expand(root, ())
    return {**schema, "$defs": definitions} if recursive else schema


def _reachable_from(name: str, definitions: dict[str, Schema]) -> set[str]:
    found: set[str] = set()
    waiting: list[Any] = [definitions[name]]
    while waiting:
        node = waiting.pop()
        if isinstance(node, list):
            waiting += node
        elif isinstance(node, dict):
            waiting += node.values()
            if (target := _target_of(node)) in definitions and target not in found:
                found.add(target)
                waiting.append(definitions[target])
    return found


def _target_of(node: Schema) -> str:
    reference = node.get("$ref")
    return reference.rpartition("/")[2] if isinstance(reference, str) else ""


def _without_discriminator(union: Schema) -> Schema:
    """A discriminator points into `$defs`. Each branch's own tag says as much, once required."""
    tag = union.pop("discriminator").get("propertyName")
    branches = union.pop("oneOf", None) or union["anyOf"]
    for branch in branches:
        if tag in branch.get("properties", ()) and tag not in branch.get("required", ()):
            branch["required"] = [tag, *branch.get("required", ())]
    return {**union, "anyOf": branches}
