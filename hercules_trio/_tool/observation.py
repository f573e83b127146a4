"""Puts a tool's value or failure into words for the model."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec
import trio

from .._data.attachment import Attachment, checked_attachments, label_of
from .._data.errors import ToolCrash, ToolError, is_failure, leaves
from .._data.lazy import listed
from .._data.log import logger
from .._data.text import encodable
from .._data.typed.forms import plain
from .._data.wrong_loop import wrong_loop

# An attachment inside some other value, which would reach the model and the logs in base64.
_NESTED = re.compile(r'(?<=\{"data":")[A-Za-z0-9+/=]{32,}+(?=","media_type":")')
_NOT_SHOWN = "[not shown: an Attachment must be returned alone or in a list]"


class Observed(msgspec.Struct):
    """A value that was put into words where it was made, since it may change or belong there."""

    value: Any
    text: str
    attachments: tuple[Attachment, ...]


def observed(value: Any) -> tuple[str, tuple[Attachment, ...]]:
    """A tool's value as text, and the attachments that it is or lists."""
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
    said = "\n".join(render(item) for item in items if not isinstance(item, Attachment))
    return said or "\n".join(f"[attached: {label_of(item)}]" for item in attachments), attachments


def _fallback(value: Any) -> Any:
    if (written := plain(value, _fallback)) is not value:
        return written
    dump = getattr(value, "model_dump", None) or getattr(value, "tolist", None)
    if callable(dump):
        return dump()
    if hasattr(value, "keys") and hasattr(value, "__getitem__"):
        return plain(dict(value), _fallback)
    return plain(listed(value), _fallback) if isinstance(value, Iterable) else str(value)


_encode = msgspec.json.Encoder(enc_hook=_fallback, decimal_format="number").encode


def render(value: Any) -> str:
    """Text stays as it is, and everything else becomes JSON where it can."""
    if isinstance(value, str):
        return encodable(str.__str__(value))
    if isinstance(value, float):
        return float.__repr__(value)
    if isinstance(value, (bytes, bytearray)):
        return value.decode(errors="replace")
    # First, since the `str` of a model shows the fields that it excludes.
    value = plain(value, _fallback)
    try:
        text = _encode(value).decode()
    except (msgspec.EncodeError, TypeError, ValueError, RecursionError):
        return encodable(str(value))
    return _NESTED.sub(_NOT_SHOWN, text) if '","media_type":"' in text else text


def as_tool_error(error: BaseException, source: str, expose: bool) -> ToolError:
    """What the model may learn of an exception. All but a `ToolError` is logged in full.

    Raises what must not be absorbed: a cancellation or an interrupt.
    """
    found = leaves(error)
    failures = [leaf for leaf in found if is_failure(leaf) or isinstance(leaf, SystemExit)]
    if not all(isinstance(failure, ToolError) for failure in failures):
        logger.error("%s raised an exception", source, exc_info=error)
    if passing := [leaf for leaf in found if leaf not in failures]:
        raise next((leaf for leaf in passing if not isinstance(leaf, trio.Cancelled)), passing[0])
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
    if kind in ("RuntimeError", "TypeError") and (
        advice := wrong_loop(kind, crash.message if crash else str(error))
    ):
        logger.error("%s: %s", text, advice)
        return f"{text}: {advice}"
    return f"{text}: {crash.message if crash else error}" if expose else text
