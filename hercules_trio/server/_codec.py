"""Converts between bytes and the messages in `_protocol.py`. It does no I/O.

`LineSplitter` cuts the input into lines. `decode` turns a line into a message, or into a `Refusal`
that explains what is wrong with it. `encode` turns a message into a line. None of them raises,
whatever a client, a model or a tool has written. `batch` uses the same code for its JSON lines.
"""

import re
from typing import Any, NamedTuple, get_args

import msgspec
from msgspec import UNSET, Raw, Struct

from .._types.account import Account
from .._types.attachment import Attachment
from .._types.errors import RunInUse
from .._types.limits import BoundedExecutionOptions
from .._types.result import Result
from .._util.errors import suggest
from .._util.json_shape import MAX_DEPTH, exceeded_limit
from .._util.lines import LineBuffer
from .._util.secrets import redact
from .._util.text import encodable, one_line
from ._protocol import (
    MAX_ID_CHARS,
    ClientLine,
    DetailedDecision,
    ErrorCode,
    ErrorLine,
    Id,
    Request,
    ResultHead,
    Resume,
    ToolDeclaration,
)

_BOM = b"\xef\xbb\xbf"
# How much of the start of a line is searched for an id, if the line cannot be decoded.
_HEAD_BYTES = 8 * MAX_ID_CHARS

_TYPES: dict[str, type[ClientLine]] = {
    kind.__struct_config__.tag or "request": kind for kind in get_args(ClientLine)
}
# What other APIs call the fields of a request. These are used only for hints.
_SYNONYMS = {"prompt": "input", "text": "input", "messages": "history", "stream": "events"}

_STRING = rb'"(?:[^"\\]|\\.)*+"'
_PLAIN_MEMBER = rb"\s*%b\s*:\s*(?:%b|[\w.+-]+)\s*," % (_STRING, _STRING)
_LEADING_ID = re.compile(
    rb'\s*\{(?:%b)*?\s*"id"\s*:\s*(-?\d+|%b)\s*[,}]' % (_PLAIN_MEMBER, _STRING)
)
# Skips escaped backslashes and whole surrogate pairs, and captures a lone surrogate.
_SURROGATES = re.compile(rb"\\(?:\\|ud[89ab]\w\w\\ud[c-f]\w\w|(ud[89a-f][0-9a-f]{2}))", re.I)
_UNKNOWN_KEY = re.compile(r"Object contains unknown field `(.*?)`(?: - at `\$\.(\w+).*`)?", re.S)
# The start or the end of an array or an object that was printed over several lines.
_FRAGMENT = re.compile(rb"\s*+(?:\[\s*+(?:\{|$)|\{\s*+$|[\]}])")
# Control characters, line separators and bidirectional controls that JSON allows unescaped.
_UNSAFE = re.compile(rb"\x7f|\xc2[\x80-\x9f]|\xe2\x80[\xa8-\xae]|\xe2\x81[\xa6-\xa9]")

_DECODERS = {name: msgspec.json.Decoder(kind) for name, kind in _TYPES.items()}
_decode_id = msgspec.json.Decoder[Id](Id).decode
_decode_type = msgspec.json.Decoder[str | None](str | None).decode
_encode = msgspec.json.Encoder(enc_hook=str).encode


class InputLine(NamedTuple):
    """`number` counts from 1, including blank lines. A line that is too long keeps its start."""

    number: int
    data: bytes
    too_long: bool = False


class Refusal(NamedTuple):
    """Why a line was rejected, with its id if that could be read."""

    code: ErrorCode
    message: str
    id: Id | None = None


class _Envelope(Struct):
    """Decoding this checks the syntax of a whole line, without building the line's values."""

    id: Raw = Raw()
    type: Raw = Raw(b"null")


_decode_envelope = msgspec.json.Decoder(_Envelope).decode


class LineSplitter:
    """Splits a stream into numbered lines, without holding an overlong line in memory.

    Blank lines, line endings and byte-order marks are dropped, and do not count towards the limit.
    A byte-order mark may start any line, as it does when files are concatenated.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._number = 0
        self._buffer = LineBuffer(max(max_bytes, _HEAD_BYTES) + len(_BOM + b"\r"))

    def feed(self, chunk: bytes) -> list[InputLine]:
        """Return the lines that `chunk` completes. An empty chunk completes the last line."""
        lines = []
        for raw in self._buffer.feed(chunk or b"\n"):
            self._number += 1
            data = raw.removeprefix(_BOM).removesuffix(b"\r")
            if len(data) > self._max_bytes:
                lines.append(InputLine(self._number, data[:_HEAD_BYTES], too_long=True))
            elif data and not data.isspace():
                lines.append(InputLine(self._number, data))
        return lines


def decode(line: InputLine, max_bytes: int) -> ClientLine | Refusal:
    """Decode one line. `max_bytes` is used only in the message for a line that is too long."""
    data = line.data
    if line.too_long:
        return Refusal("line_too_long", too_long_message(max_bytes), leading_id(data))
    if problem := _encoding_problem(data):
        return Refusal("invalid_utf8", problem, leading_id(data))
    if problem := exceeded_limit(data):
        return Refusal("too_complex", f"the line {problem}", leading_id(data))
    message = _decode_json(data)
    if isinstance(message, Refusal) and message.code == "invalid_json":
        repaired = repair_surrogates(data)
        if repaired != data:
            again = _decode_json(repaired)
            # If the repair changed the id, the client could not match the reply to its request.
            return message if "\ufffd" in str(again.id) else again
    return message


def too_long_message(max_bytes: int) -> str:
    return f"the line is longer than max_line_bytes ({max_bytes})"


def leading_id(data: bytes) -> Id | None:
    """Find the id of a line that cannot be decoded, if only short scalar values precede it."""
    found = _LEADING_ID.match(data[:_HEAD_BYTES])
    return _read_id(found[1]) if found else None


def repair_surrogates(data: bytes) -> bytes:
    """Replace each escaped lone surrogate with U+FFFD, since msgspec rejects them.

    JavaScript writes a lone surrogate when a string was cut in the middle of a surrogate pair.
    """
    # This edits in place, because `re.sub` would hold an object for each of millions of escapes.
    repaired = bytearray(data)
    for found in _SURROGATES.finditer(data):
        if found[1]:
            repaired[found.start() : found.end()] = rb"\ufffd"
    return bytes(repaired)


def json_problem(error: msgspec.DecodeError) -> str:
    """Reword a syntax error to follow "the line is not one JSON value: "."""
    return str(error).removeprefix("JSON is malformed: ").replace("Input data", "it")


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
            envelope = _decode_envelope(data)
        except msgspec.ValidationError:
            # The line is not an object. If it is not even JSON, report that instead.
            msgspec.json.decode(data, type=Raw)
            return Refusal("invalid_message", 'a line is an object, like {"id": 1, "input": "Hi"}')
    except msgspec.DecodeError as error:
        is_fragment = _FRAGMENT.match(data)
        cause = "it is part of one over several lines" if is_fragment else json_problem(error)
        problem = f"the line is not one JSON value: {cause}. Send one object a line, in no array"
        return Refusal("invalid_json", problem)
    if (request_id := _read_id(envelope.id)) is None:
        wanted = f"an integer or a string, of at most {MAX_ID_CHARS} characters"
        return Refusal("invalid_message", f"the line needs an `id`: {wanted}")
    try:
        name = _decode_type(envelope.type)
    except msgspec.DecodeError:
        return Refusal("invalid_message", "`type` must be a string", request_id)
    name = "request" if name is None else name
    if name not in _TYPES:
        problem = f"unknown type {name[:80]!r}{suggest(name, _TYPES)}"
        return Refusal("invalid_message", problem, request_id)
    try:
        return _DECODERS[name].decode(data)
    except msgspec.DecodeError as error:
        return Refusal("invalid_message", _explain(str(error), _TYPES[name]), request_id)


def _read_id(raw: Raw | bytes) -> Id | None:
    try:
        found = _decode_id(raw)
    except (msgspec.DecodeError, UnicodeError):
        return None
    return None if isinstance(found, int) and len(raw) > MAX_ID_CHARS else found


def _explain(problem: str, kind: type[Struct]) -> str:
    """Tidy msgspec's error message, and add a hint if it is about an unknown key."""
    if not (found := _UNKNOWN_KEY.fullmatch(problem)):
        return problem.replace("`$.", "`")
    key, within = found[1][:80], found[2]
    structs: dict[Any, Any] = {
        None: kind,
        "options": BoundedExecutionOptions,
        "tools": ToolDeclaration,
        "accounts": Account,
        "attachments": Attachment,
        "decisions": DetailedDecision,
    }
    if within not in structs:
        return problem.replace("`$.", "`")
    hint = suggest(_SYNONYMS.get(key, key), structs[within].__struct_fields__)
    if structs[within] is Request and key in BoundedExecutionOptions.__struct_fields__:
        hint = "; it belongs in `options`"
    elif structs[within] is Request and key in Resume.__struct_fields__:
        hint = '; it needs "type": "resume"'
    elif structs[within] is Resume and key in Request.__struct_fields__:
        hint = "; a run keeps what its request gave"
    return f"unknown key {key!r}{f' in `{within}`' if within else ''}{hint}"


def encode(message: Struct) -> bytes:
    return as_line(_json(message))


def encode_error(number: int, refusal: Refusal, in_use: RunInUse | None = None) -> bytes:
    """Encode the `error` for the input line with this number."""
    message = one_line(redact(refusal.message), 1000)
    run_id, status = (in_use.run_id or UNSET, in_use.status or UNSET) if in_use else (UNSET, UNSET)
    return encode(
        ErrorLine(refusal.id, refusal.code, message, number, run_id=run_id, status=status)
    )


def encode_result(head: ResultHead, result: Result[Any]) -> bytes:
    """Encode a single object that has the fields of both arguments."""
    return as_line(b"%b,%b" % (_json(head)[:-1], _json(result)[1:]))


def as_line(json: bytes) -> bytes:
    """Add a newline, and escape the characters that terminals obey or line readers split at."""
    # Looking for their first bytes is much faster than running the pattern.
    if any(first in json for first in b"\x7f\xc2\xe2"):
        json = _UNSAFE.sub(lambda found: b"\\u%04x" % ord(found[0].decode()), json)
    return json + b"\n"


def _json(value: object) -> bytes:
    try:
        return _encode(value)
    except Exception:
        return _encode(_sanitize(value, MAX_DEPTH // 2))


def _sanitize(value: object, levels: int) -> object:
    """Return a copy that can be encoded, with no lone surrogates, cycles or non-string keys."""
    if isinstance(value, str):
        return encodable(value)
    if isinstance(value, Struct | dict | list | tuple) and not levels:
        return "[nested too deeply]"
    if isinstance(value, Struct):
        config = value.__struct_config__
        tag = {config.tag_field: config.tag} if config.tag_field else {}
        value = tag | msgspec.structs.asdict(value)
    if isinstance(value, dict):
        return {encodable(str(key)): _sanitize(item, levels - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_sanitize(item, levels - 1) for item in value]
    try:
        return Raw(_encode(value))
    except Exception:
        return f"[{type(value).__name__}]"
