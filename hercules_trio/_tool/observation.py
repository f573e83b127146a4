"""Turns a tool's return value or exception into an observation, the text that the model reads.

`_run/user_code.py` calls `observed` for a value and `as_tool_error` for an exception. It then masks
secrets in the text and truncates it.
"""

import re
from collections.abc import Iterable
from enum import Enum
from itertools import islice
from typing import Any

import msgspec
import trio

from .._schema.types import dump_models
from .._types.attachment import Attachment, checked_attachments, label_of
from .._types.errors import ToolCrash, ToolError, wrong_loop_hint
from .._util.errors import is_failure, leaves
from .._util.log import logger
from .._util.text import encodable

_MAX_ITEMS = 100_000
# Matches the data of an `Attachment` inside another value, once that is encoded as JSON. The data
# would otherwise reach the model and the logs as base64.
_NESTED_ATTACHMENT = re.compile(r'(?<=\{"data":")[A-Za-z0-9+/=]{32,}+(?=","media_type":")')
_NOT_SHOWN = "[not shown: an Attachment must be returned alone or in a list]"


class Observed(msgspec.Struct):
    """A tool's value, with the observation that has already been made from it.

    A tool that runs on an asyncio loop is rendered on that loop, because its value may change later
    or be unsafe to read from another thread.
    """

    value: Any
    text: str
    attachments: tuple[Attachment, ...]


def observed(value: Any) -> tuple[str, tuple[Attachment, ...]]:
    """Return a tool's value as text, and its attachments if it is or lists an `Attachment`."""
    # Fast paths for the most common values.
    if type(value) is str:
        return encodable(value), ()
    if type(value) is int and value.bit_length() < 64:
        return str(value), ()
    if not isinstance(value, (Attachment, list, tuple)):
        return render(value), ()
    items = (value,) if isinstance(value, Attachment) else value
    if not any(issubclass(kind, Attachment) for kind in set(map(type, items))):
        return render(value), ()
    attachments = checked_attachments(item for item in items if isinstance(item, Attachment))
    text = "\n".join(render(item) for item in items if not isinstance(item, Attachment))
    return text or "\n".join(f"[attached: {label_of(item)}]" for item in attachments), attachments


def render(value: Any) -> str:
    """Return text as it is, and any other value as JSON, or with `str` if it has no JSON form."""
    if isinstance(value, str):
        return encodable(str.__str__(value))
    if isinstance(value, float):
        return float.__repr__(value)
    if isinstance(value, (bytes, bytearray)):
        return value.decode(errors="replace")
    # Convert pydantic models first, because the `str` of a model shows even its excluded fields. A
    # model that cannot be serialized, such as one that contains itself, is only named.
    value = dump_models(value, _fallback)
    try:
        text = _encode(value).decode()
    except (msgspec.EncodeError, TypeError, ValueError, RecursionError):
        return encodable(str(value))
    return _NESTED_ATTACHMENT.sub(_NOT_SHOWN, text) if '","media_type":"' in text else text


def is_rendered_as_json(value: Any) -> bool:
    """Whether `render` tries to give JSON, which would otherwise look just like a text of JSON."""
    return not isinstance(value, (str, bytes, bytearray))


def bounded_list(items: Iterable[Any]) -> list[Any]:
    """Read a lazy value into a list. It may be endless, so a long one is cut short with a note."""
    found = list(islice(items, _MAX_ITEMS + 1))
    return found if len(found) <= _MAX_ITEMS else [*found[:-1], "[and more]"]


def _fallback(value: Any) -> Any:
    """Convert a value that msgspec cannot encode, without importing the library that it is from."""
    if (written := dump_models(value, _fallback)) is not value:
        return written
    if callable(dump := getattr(value, "model_dump", None)):
        return dump()
    # Polars and Arrow tables. Iterating over a table would give its columns without their names.
    if callable(rows := getattr(value, "to_dicts", None) or getattr(value, "to_pylist", None)):
        return rows()
    if hasattr(value, "keys") and hasattr(value, "__getitem__"):
        return dump_models(_labelled_items(value), _fallback)
    if callable(items := getattr(value, "tolist", None)):
        return items()
    return (
        dump_models(bounded_list(value), _fallback) if isinstance(value, Iterable) else str(value)
    )


_encode = msgspec.json.Encoder(enc_hook=_fallback, decimal_format="number").encode


def _labelled_items(value: Any) -> Any:
    """Convert a mapping, or a pandas Series or DataFrame.

    Labels need not be strings or distinct. If they repeat, the result is a list of pairs.
    """
    labels = list(value.keys())
    if hasattr(value, "tolist"):
        items = value.tolist()
        # An index that only numbers the rows adds no information.
        if type(value.keys()).__name__ == "RangeIndex" and labels == list(range(len(labels))):
            return items
    elif hasattr(value, "items"):
        items = [item for _, item in value.items()]
    else:
        items = [value[label] for label in labels]
    names = [_label_text(label) for label in labels]
    pairs = list(zip(names, items, strict=True))
    return dict(pairs) if len(set(names)) == len(names) else pairs


def _label_text(label: Any) -> str:
    if isinstance(label, tuple):
        return ", ".join(map(_label_text, label))
    return str(label.value if isinstance(label, Enum) else label)


def as_tool_error(error: BaseException, source: str, expose: bool) -> ToolError:
    """Convert an exception from user code into the error that the model may read.

    A `ToolError` is meant for the model and keeps its message. Any other exception is logged in
    full, and the model learns only its type unless `expose` is true. `source` names the code that
    failed, as in "tool search".

    A cancellation or an interrupt is raised again, even from inside an exception group.
    """
    found = leaves(error)
    failures = [leaf for leaf in found if is_failure(leaf) or isinstance(leaf, SystemExit)]
    if not all(isinstance(failure, ToolError) for failure in failures):
        logger.error("%s raised an exception", source, exc_info=error)
    if interrupts := [leaf for leaf in found if leaf not in failures]:
        # An interrupt such as `KeyboardInterrupt` takes precedence over a cancellation.
        raise next(
            (leaf for leaf in interrupts if not isinstance(leaf, trio.Cancelled)), interrupts[0]
        )
    if isinstance(error, ToolError):
        return error
    described = ToolError("; ".join(_describe(failure, source, expose) for failure in failures))
    described.__cause__ = error
    return described


def _describe(error: BaseException, source: str, expose: bool) -> str:
    if isinstance(error, ToolError):
        return str(error)
    crash = error if isinstance(error, ToolCrash) else None
    kind = crash.type_name if crash else type(error).__name__
    text = f"{source} failed with {kind}"
    # Using asyncio under Trio, or the reverse, gives obscure errors, so explain those.
    if kind in ("RuntimeError", "TypeError") and (
        advice := wrong_loop_hint(kind, crash.message if crash else str(error))
    ):
        logger.error("%s: %s", text, advice)
        return f"{text}: {advice}"
    return f"{text}: {crash.message if crash else error}" if expose else text
