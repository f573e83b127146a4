"""Splits a server-sent event stream into events, however its bytes arrive."""

from typing import NamedTuple

import msgspec

from .._data.lines import LineBuffer


class ServerEvent(NamedTuple):
    name: bytes
    data: bytes


class EventParser:
    def __init__(self) -> None:
        self._buffer = LineBuffer()
        self._after_cr = False
        self._name = b""
        # The lines of data so far, each with its line feed.
        self._data = bytearray()
        self._is_one_line = False
        # Whether each line has turned out to be an event, until the next blank one.
        self._is_unspaced = False

    def feed(self, chunk: bytes) -> list[ServerEvent]:
        """The events that `chunk` completes."""
        if not chunk:
            return []
        # The format ends a line with CR, LF or CRLF, and a chunk may end in the middle of a CRLF.
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        events = []
        for line in self._buffer.feed(chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")):
            if not line:
                if self._data:
                    events.append(self._event())
                self._name, self._is_unspaced = b"", False
                continue
            field, _, value = line.partition(b":")
            # Some servers put no blank line between events, which would all pile up as one.
            if self._is_one_line and (field == b"data" or (field == b"event" and self._name)):
                self._is_one_line = False
                if self._is_unspaced or _is_an_object(self._data):
                    self._is_unspaced = True
                    events.append(self._event())
            if field == b"data":
                self._is_one_line = not self._data
                self._data += value.removeprefix(b" ")
                self._data += b"\n"
            elif field == b"event":
                self._name = value.strip()
            elif field == b"error":
                # The format has no such field, but llama.cpp has reported failures this way.
                events.append(ServerEvent(field, value))
        return events

    def close(self) -> list[ServerEvent]:
        """The last event, which some servers end with no blank line."""
        self._after_cr = False
        return self.feed(b"\n\n")

    def _event(self) -> ServerEvent:
        data, self._data, self._is_one_line = self._data, bytearray(), False
        del data[-1]
        return ServerEvent(self._name, bytes(data))


def _is_an_object(data: bytearray) -> bool:
    """This checks the syntax, and builds nothing."""
    try:
        return data.startswith(b"{") and bool(msgspec.json.decode(data, type=msgspec.Raw))
    except (msgspec.DecodeError, RecursionError):
        return False
