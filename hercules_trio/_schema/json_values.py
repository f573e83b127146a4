"""Converts a call's validated arguments to JSON, which is what policies and approvers see.

`as_json` reads an object's fields directly. The type's own serializer is not used, because it may
omit defaults, exclude a field or format a value differently from how the tool will receive it.

A paused run saves that JSON. When the run resumes, perhaps days later and with new code, the
arguments are validated again, and generated values such as ids and timestamps come out differently.
`_run/approval.py` uses the `with_saved_` functions to put the saved values back.

Throughout this module, `written` is the JSON that the model wrote for the value being converted.
"""

import copy
import dataclasses
import datetime
import decimal
import enum
import functools
import math
import uuid
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from itertools import repeat
from typing import Any

import msgspec

from .._util.json_shape import is_same_json, sorted_json
from .._util.text import encodable

# The value of `written` where the model wrote nothing.
_ABSENT: Any = object()
_KNOWN_TO_MSGSPEC = (datetime.date, datetime.time, datetime.timedelta, uuid.UUID, decimal.Decimal)
# The classes in these modules are fully described by their `str`.
_STRING_MODULES = ("pathlib", "ipaddress", "fractions", "pydantic.networks", "pydantic_core")


def as_json(value: Any, written: Any = _ABSENT) -> Any:
    """Convert a validated value to JSON data.

    An object that cannot be converted is represented by what the model wrote for it. If the object
    is a default, such as a client or a `SecretStr`, it is omitted from its parent object, or is
    replaced with the name of its class in a list.
    """
    cls: type = type(value)
    if value is None or cls is int or cls is bool or (cls is str and value.isascii()):
        return value
    if cls is dict or _attributes_of(cls) is not None:
        return _object_as_json(value, written)
    if isinstance(value, enum.Enum):
        return as_json(value.value)
    if isinstance(value, int):
        return value
    if isinstance(value, str):
        return encodable(str.__str__(value))
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, _KNOWN_TO_MSGSPEC):
        return msgspec.to_builtins(value)
    if isinstance(value, (list, tuple, deque)):
        is_aligned = isinstance(written, list) and len(written) == len(value)
        return list(map(as_json, value, written) if is_aligned else map(as_json, value))
    if isinstance(value, set | frozenset):
        return sorted(map(as_json, value), key=sorted_json)
    if isinstance(value, Mapping):
        return _object_as_json(value, written)
    if cls.__module__.startswith(_STRING_MODULES):
        return encodable(str(value))
    return _placeholder(value) if written is _ABSENT else written


def members_of(value: Any) -> dict[str, Any] | None:
    """Return the contents of a mapping or of an object with fields, keyed as they are in JSON."""
    cls: type = type(value)
    if (names := _attributes_of(cls)) is None:
        if not isinstance(value, Mapping):
            return None
        return {_as_key(key): item for key, item in value.items() if item is not msgspec.UNSET}
    members = {}
    if isinstance(value, msgspec.Struct) and (tag_field := value.__struct_config__.tag_field):
        members[tag_field] = value.__struct_config__.tag
    for key, name in names.items():
        if (item := getattr(value, name, msgspec.UNSET)) is not msgspec.UNSET:
            members[key] = item
    extras = getattr(value, "__pydantic_extra__", None)
    return members | (members_of(extras) or {}) if extras else members


def pydantic_keys(name: str, field: Any) -> list[str]:
    """Return the JSON keys that can set a pydantic field. The first is the key in the schema."""
    aliases = getattr(field.validation_alias, "choices", [field.validation_alias])
    return [*(alias for alias in aliases if isinstance(alias, str)), name]


def has_unseen_default(values: Any, written: Any, approved: Any) -> bool:
    """Whether `values` has a default that differs from the `approved` values that a person saw.

    A default is a value whose key is missing from `written`.
    """
    if isinstance(values, list) and isinstance(written, list):
        items = [*approved, *[None] * len(values)] if isinstance(approved, list) else repeat(None)
        return any(map(has_unseen_default, values, written, items))
    if not (isinstance(values, dict) and isinstance(written, dict)):
        return False
    seen = approved if isinstance(approved, dict) else {}
    return any(
        has_unseen_default(value, written[key], seen.get(key))
        if key in written
        else not is_same_json(value, seen.get(key))
        for key, value in values.items()
    )


def with_saved_defaults(written: Any, fresh: Any, saved: Any) -> Any:
    """Add to `written` the `saved` value of each default that is different in `fresh`.

    The values that the model wrote are kept. Their saved counterparts have been validated already,
    and a validator that converts a value must not be applied to its own result.
    """
    if all(isinstance(it, dict) for it in (written, fresh, saved)):
        changed = (key for key in saved if not is_same_json(saved[key], fresh.get(key)))
        return dict(written) | {
            key: with_saved_defaults(written.get(key), fresh.get(key), saved[key])
            for key in changed
        }
    if all(isinstance(it, list) and len(it) == len(saved) for it in (saved, written, fresh)):
        return list(map(with_saved_defaults, written, fresh, saved))
    return saved if written is None else written


def with_saved_generated_fields(value: Any, written: Any, saved: Any) -> Any:
    """Copy a validated value, with the `saved` value in each field that its class generates.

    Such a field, a timestamp that `__post_init__` sets for example, cannot be restored by passing
    it as an argument.
    """
    if is_same_json(as_json(value, written), saved):
        return value
    if type(value) is list and all(isinstance(it, list) for it in (written, saved)):
        if len(value) == len(written) == len(saved):
            return list(map(with_saved_generated_fields, value, written, saved))
        return value
    if not isinstance(saved, dict):
        with suppress(msgspec.ValidationError, TypeError):
            return msgspec.convert(saved, type(value)) if written is _ABSENT else value
        return value
    given = written if isinstance(written, dict) else {}

    def restore(key: str, item: Any) -> Any:
        if key not in saved:
            return item
        return with_saved_generated_fields(item, given.get(key, _ABSENT), saved[key])

    if type(value) is dict:
        return {key: restore(_as_key(key), item) for key, item in value.items()}
    cls: type = type(value)
    if not (names := _attributes_of(cls)):
        return value
    result = copy.copy(value)
    for key, name in names.items():
        force_setattr(result, name, restore(key, getattr(value, name)))
    return result


def force_setattr(instance: Any, name: str, value: Any) -> None:
    """Set a field, even if the instance is frozen."""
    if isinstance(instance, msgspec.Struct):
        msgspec.structs.force_setattr(instance, name, value)
    else:
        object.__setattr__(instance, name, value)


def _object_as_json(value: Any, written: Any) -> Any:
    if getattr(value, "__pydantic_root_model__", False):
        return as_json(value.root, written)
    members = members_of(value) or {}
    if isinstance(value, msgspec.Struct) and value.__struct_config__.array_like:
        return as_json(list(members.values()), written)
    given = written if isinstance(written, dict) else {}
    result = {}
    for key, item in members.items():
        converted = as_json(item, given.get(key, _ABSENT))
        # Omit a default that can only be shown as the name of its class. An approver who corrected
        # another field would send that name back as the value.
        if key in given or converted != _placeholder(item):
            result[key] = converted
    # A dataclass does not store an `InitVar`, so use what the model wrote.
    for key in getattr(value, "__dataclass_fields__", ()):
        if key in given and key not in members:
            result[key] = given[key]
    return result


def _placeholder(value: Any) -> str:
    return f"<{type(value).__name__}>"


@functools.lru_cache(maxsize=1024)
def _attributes_of(cls: Any) -> dict[str, str] | None:
    """Map the JSON keys of a class to its attributes, or return `None` if it has no fields."""
    if issubclass(cls, enum.Enum):
        return None
    if issubclass(cls, msgspec.Struct):
        return dict(zip(cls.__struct_encode_fields__, cls.__struct_fields__, strict=True))
    if (fields := getattr(cls, "__pydantic_fields__", None)) is not None:
        return {pydantic_keys(name, it)[0]: name for name, it in fields.items() if not it.init_var}
    if dataclasses.is_dataclass(cls):
        return {field.name: field.name for field in dataclasses.fields(cls)}
    if (fields := getattr(cls, "__attrs_attrs__", None)) is not None:
        return {field.name: field.name for field in fields}
    return None


def _as_key(key: Any) -> str:
    converted = as_json(key, str(key) if isinstance(key, bytes) else _ABSENT)
    return converted if isinstance(converted, str) else sorted_json(converted).decode()
