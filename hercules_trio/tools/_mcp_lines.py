"""Turns what a stdio server prints into messages. No flawed reply leaves its call waiting."""

import json
import logging
import re
from contextlib import suppress

import msgspec
from mcp import types

from .._data.json_shape import MAX_VALUES, has_more_values
from .._data.lines import LineBuffer
from .._data.log import logger
from .._data.secrets import redact
from .._data.text import encodable, one_line
from ._mcp_link import MAX_MESSAGE_BYTES

# Past this, a line is taken never to end.
_MOST_SKIPPED_BYTES = 16 * MAX_MESSAGE_BYTES
_END_BYTES = 256
# Some SDKs write a reply's id before its result, and others after it.
_VERSION = rb'"jsonrpc"\s*:\s*"2\.0"'
_ID = rb'"id"\s*:\s*"?(\d{1,18})"?'
_ID_FIRST = re.compile(rb"\s*\{\s*(?:%b\s*,\s*)?%b\s*," % (_VERSION, _ID))
_ID_LAST = re.compile(rb",\s*%b\s*(?:,\s*%b\s*)?\}\s*$" % (_ID, _VERSION))
_NO_REPLY = re.compile(rb'\s*(?:[^\s{]|\{[^{\[]*"method"\s*:)')

TOO_LARGE = f"a message of more than {MAX_MESSAGE_BYTES >> 20} MiB"
_TOO_COMPLEX = f"a message of more than {MAX_VALUES} JSON values"


class Unmatched(Exception):
    """A reply is too large to read, and does not show which call it answers."""


class MessageReader:
    def __init__(self) -> None:
        self._buffer = LineBuffer(MAX_MESSAGE_BYTES)
        # The last bytes of the stream, since the buffer drops the end of a line that is too long.
        self._tail = b""
        self._skipped = 0

    def feed(self, chunk: bytes) -> list[types.JSONRPCMessage]:
        """The messages that `chunk` completes. It must be shorter than the limit on a message."""
        messages: list[types.JSONRPCMessage | None] = []
        for line in self._buffer.feed(chunk):
            if len(line) > MAX_MESSAGE_BYTES:
                tail = self._tail + chunk[: chunk.index(b"\n")]
                messages.append(_in_place_of(line[:_END_BYTES], tail[-_END_BYTES:]))
            # One chunk can hold thousands of other lines, and failing to decode each is slow.
            elif b'"jsonrpc"' in line:
                messages.append(_parse(line))
            elif line:
                _pass_over(line)
        self._tail = (self._tail + chunk[-_END_BYTES:])[-_END_BYTES:]
        self._skipped = self._skipped + len(chunk) if self._buffer.is_overflowing else 0
        if self._skipped > _MOST_SKIPPED_BYTES:
            raise Unmatched
        return [message for message in messages if message is not None]


def _in_place_of(head: bytes, tail: bytes) -> types.JSONRPCError | None:
    """An error for the one call that an oversized line answers."""
    logger.warning("an MCP server sent %s, which is skipped", TOO_LARGE)
    if _NO_REPLY.match(head):
        return None
    if not (found := _ID_FIRST.match(head) or _ID_LAST.search(tail)):
        raise Unmatched
    error = types.ErrorData(code=types.INTERNAL_ERROR, message=f"it sent {TOO_LARGE}")
    return types.JSONRPCError(jsonrpc="2.0", id=int(found[1]), error=error)


class _Head(msgspec.Struct):
    """Decoding this builds nothing else of a message."""

    id: int | str
    method: None = None


def _refusal_of(line: bytes) -> types.JSONRPCError | None:
    """An error for the call that a line of too many values answers, if it answers one."""
    logger.warning("an MCP server sent %s, which is skipped", _TOO_COMPLEX)
    try:
        head = msgspec.json.decode(line, type=_Head)
    except (ValueError, RecursionError):
        return None
    error = types.ErrorData(code=types.INTERNAL_ERROR, message=f"it sent {_TOO_COMPLEX}")
    return types.JSONRPCError(jsonrpc="2.0", id=head.id, error=error)


def _parse(line: bytes) -> types.JSONRPCMessage | None:
    """Read one line. A banner is skipped."""
    if has_more_values(line, MAX_VALUES):
        return _refusal_of(line)
    read = types.jsonrpc_message_adapter.validate_json
    with suppress(ValueError):
        return read(line, by_name=False)
    try:
        loose = json.loads(line.decode(errors="replace"))
        with suppress(ValueError):
            return read(encodable(json.dumps(loose, ensure_ascii=False)), by_name=False)
        if "jsonrpc" in loose and "method" not in loose:
            error = types.ErrorData(code=types.PARSE_ERROR, message="its response is malformed")
            return types.JSONRPCError(jsonrpc="2.0", id=loose["id"], error=error)
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    _pass_over(line)
    return None


def _pass_over(line: bytes) -> None:
    if logger.isEnabledFor(logging.DEBUG):
        shown = one_line(redact(line.decode(errors="replace")))
        logger.debug("An MCP server printed a line that is no message: %s", shown)
