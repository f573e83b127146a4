"""Splits a server-sent event stream into events, however its bytes arrive."""

from typing import NamedTuple


class ServerEvent(NamedTuple):
    name: bytes
    data: bytes


class EventParser:
    def __init__(self) -> None:
        self._unfinished: list[bytes] = []
        self._after_cr = False
        self._name = b""
        self._data: list[bytes] = []

    def feed(self, chunk: bytes) -> list[ServerEvent]:
        """The events that `chunk` completes."""
        if not chunk:
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        # Unlike text, bytes split only at CR, LF and CRLF, which is what the format asks for.
        lines = chunk.splitlines()
        tail = lines.pop() if lines and not chunk.endswith((b"\n", b"\r")) else None
        if lines and self._unfinished:
            lines[0] = b"".join((*self._unfinished, lines[0]))
            self._unfinished = []
        if tail:
            self._unfinished.append(tail)
        events = []
        for line in lines:
            if line:
                field, _, value = line.partition(b":")
                if field == b"data":
                    self._data.append(value.removeprefix(b" "))
                elif field == b"event":
                    self._name = value.strip()
                elif field == b"error":
                    # No part of the format, but llama.cpp has reported failures this way.
                    events.append(ServerEvent(field, value))
                continue
            if self._data:
                events.append(ServerEvent(self._name, b"\n".join(self._data)))
            self._name, self._data = b"", []
        return events

    def close(self) -> list[ServerEvent]:
        """The last event, which some servers end with no blank line."""
        self._after_cr = False
        return self.feed(b"\n\n")
