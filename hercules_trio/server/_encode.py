"""Turns the server's messages into lines, whatever a model or a tool has put in them."""

import re
from typing import Any

import msgspec
from msgspec import Struct

from .._data.json_shape import MAX_DEPTH
from .._data.result import Result
from .._data.text import encodable
from ._protocol import ResultHead

_encode = msgspec.json.Encoder(enc_hook=str).encode
# JSON allows these raw, but terminals obey some of them and line readers split at others.
_RISKY = re.compile(rb"\x7f|\xc2[\x80-\x9f]|\xe2\x80[\xa8-\xae]|\xe2\x81[\xa6-\xa9]")


def encode(message: Struct) -> bytes:
    return as_line(_json(message))


def encode_result(head: ResultHead, result: Result[Any]) -> bytes:
    """One object with the fields of both."""
    return as_line(b"%b,%b" % (_json(head)[:-1], _json(result)[1:]))


def as_line(json: bytes) -> bytes:
    if any(first in json for first in b"\x7f\xc2\xe2"):
        json = _RISKY.sub(lambda found: b"\\u%04x" % ord(found[0].decode()), json)
    return json + b"\n"


def _json(value: object) -> bytes:
    try:
        return _encode(value)
    except Exception:
        return _encode(_tamed(value, MAX_DEPTH // 2))


def _tamed(value: object, levels: int) -> object:
    """A copy that has a JSON form: no lone surrogate, no cycle and no key that is not text."""
    if isinstance(value, str):
        return encodable(value)
    if isinstance(value, Struct | dict | list | tuple) and not levels:
        return "[nested too deeply]"
    if isinstance(value, Struct):
        config = value.__struct_config__
        tag = {config.tag_field: config.tag} if config.tag_field else {}
        value = tag | msgspec.structs.asdict(value)
    if isinstance(value, dict):
        return {encodable(str(key)): _tamed(item, levels - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_tamed(item, levels - 1) for item in value]
    try:
        return msgspec.Raw(_encode(value))
    except Exception:
        return f"[{type(value).__name__}]"
