"""Turns a client's line into a message, or into the reason why it is none."""

import re
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from .._data.account import Account
from .._data.attachment import Attachment
from .._data.errors import suggest
from .._data.json_shape import excess
from .._data.limits import BoundedExecutionOptions
from ._framing import Line
from ._protocol import (
    MAX_ID_CHARS,
    Cancel,
    ClientLine,
    DetailedDecision,
    ErrorCode,
    Id,
    Request,
    Resume,
    ToolDeclaration,
    ToolResult,
)


class Refusal(NamedTuple):
    code: ErrorCode
    message: str
    id: Id | None = None


class _Envelope(Struct):
    """Decoding this checks the syntax of a whole line, and builds nothing else of it."""

    id: Raw = Raw()
    type: Raw = Raw(b"null")


_KINDS: dict[str, type[ClientLine]] = {
    "request": Request,
    "resume": Resume,
    "cancel": Cancel,
    "tool_result": ToolResult,
}
_DECODERS = {name: msgspec.json.Decoder(kind) for name, kind in _KINDS.items()}
_envelope = msgspec.json.Decoder(_Envelope).decode
_id = msgspec.json.Decoder[Id](Id).decode
_type = msgspec.json.Decoder[str | None](str | None).decode

_STRING = rb'"(?:[^"\\]|\\.)*+"'
_PLAIN_MEMBER = rb"\s*%b\s*:\s*(?:%b|[\w.+-]+)\s*," % (_STRING, _STRING)
_LEADING_ID = re.compile(
    rb'\s*\{(?:%b)*?\s*"id"\s*:\s*(-?\d+|%b)\s*[,}]' % (_PLAIN_MEMBER, _STRING)
)
_SURROGATES = re.compile(rb"\\(?:\\|ud[89ab]\w\w\\ud[c-f]\w\w|(ud[89a-f][0-9a-f]{2}))", re.I)
_UNKNOWN_KEY = re.compile(r"Object contains unknown field `(.*?)`(?: - at `\$\.(\w+).*`)?", re.S)
# The start or the end of an array or an object that was printed over several lines.
_FRAGMENT = re.compile(rb"\s*+(?:\[\s*+(?:\{|$)|\{\s*+$|[\]}])")
_SYNONYMS = {"prompt": "input", "text": "input", "messages": "history", "stream": "events"}


def decode(line: Line, max_bytes: int) -> ClientLine | Refusal:
    """Never raises, whatever the line holds."""
    data = line.data
    if line.too_long:
        return Refusal("line_too_long", too_long(max_bytes), leading_id(data))
    if problem := _encoding_problem(data):
        return Refusal("invalid_utf8", problem, leading_id(data))
    if problem := excess(data):
        return Refusal("too_complex", f"the line {problem}", leading_id(data))
    message = _decode_json(data)
    if isinstance(message, Refusal) and message.code == "invalid_json":
        mended = without_half_pairs(data)
        if mended != data:
            again = _decode_json(mended)
            # A client would not know an id that was changed.
            return message if "\ufffd" in str(again.id) else again
    return message


def too_long(max_bytes: int) -> str:
    return f"the line is longer than max_line_bytes ({max_bytes})"


def leading_id(data: bytes) -> Id | None:
    """The id of a line that cannot be decoded whole, if only short, plain values precede it."""
    found = _LEADING_ID.match(data[: 8 * MAX_ID_CHARS])
    return _read_id(found[1]) if found else None


def without_half_pairs(data: bytes) -> bytes:
    """JavaScript writes half of a surrogate pair where a string was cut in the middle of one."""
    # In place, since `re.sub` would hold an object for each of up to millions of escapes.
    mended = bytearray(data)
    for found in _SURROGATES.finditer(data):
        if found[1]:
            mended[found.start() : found.end()] = rb"\ufffd"
    return bytes(mended)


def _encoding_problem(data: bytes) -> str | None:
    if data.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0" in data[:2]:
        return "the line looks like UTF-16; send UTF-8"
    try:
        data.isascii() or data.decode()
    except UnicodeDecodeError as error:
        return f"the line is not UTF-8: {error.reason} (byte {error.start})"
    return None


def _decode_json(data: bytes) -> ClientLine | Refusal:
    try:
        try:
            envelope = _envelope(data)
        except msgspec.ValidationError:
            msgspec.json.decode(data, type=Raw)
            return Refusal("invalid_message", 'a line is an object, like {"id": 1, "input": "Hi"}')
    except msgspec.DecodeError as error:
        cause = str(error).removeprefix("JSON is malformed: ").replace("Input data", "it")
        cause = "it is part of one over several lines" if _FRAGMENT.match(data) else cause
        problem = f"the line is not one JSON value: {cause}. Send one object a line, in no array"
        return Refusal("invalid_json", problem)
    if (request_id := _read_id(envelope.id)) is None:
        wanted = f"an integer or a string, of at most {MAX_ID_CHARS} characters"
        return Refusal("invalid_message", f"the line needs an `id`: {wanted}")
    try:
        name = _type(envelope.type)
    except msgspec.DecodeError:
        return Refusal("invalid_message", "`type` must be a string", request_id)
    name = "request" if name is None else name
    if name not in _KINDS:
        problem = f"unknown type {name[:80]!r}{suggest(name, _KINDS)}"
        return Refusal("invalid_message", problem, request_id)
    try:
        return _DECODERS[name].decode(data)
    except msgspec.DecodeError as error:
        return Refusal("invalid_message", _explained(str(error), _KINDS[name]), request_id)


def _read_id(raw: Raw | bytes) -> Id | None:
    try:
        found = _id(raw)
    except (msgspec.DecodeError, UnicodeError):
        return None
    return None if isinstance(found, int) and len(raw) > MAX_ID_CHARS else found


def _explained(problem: str, kind: type[Struct]) -> str:
    """msgspec's words, with what an unknown key may have meant."""
    if not (found := _UNKNOWN_KEY.fullmatch(problem)):
        return problem.replace("`$.", "`")
    key, within = found[1][:80], found[2]
    homes: dict[Any, Any] = {
        None: kind,
        "options": BoundedExecutionOptions,
        "tools": ToolDeclaration,
        "accounts": Account,
        "attachments": Attachment,
        "decisions": DetailedDecision,
    }
    if within not in homes:
        return problem.replace("`$.", "`")
    hint = suggest(_SYNONYMS.get(key, key), homes[within].__struct_fields__)
    if homes[within] is Request and key in BoundedExecutionOptions.__struct_fields__:
        hint = "; it belongs in `options`"
    elif homes[within] is Request and key in Resume.__struct_fields__:
        hint = '; it needs "type": "resume"'
    elif homes[within] is Resume and key in Request.__struct_fields__:
        hint = "; a run keeps what its request gave"
    return f"unknown key {key!r}{f' in `{within}`' if within else ''}{hint}"
