"""Cuts a stream of bytes into lines, in bounded memory."""

from typing import NamedTuple

_BOM = b"\xef\xbb\xbf"
# Enough of a refused line to find an id at its start.
_HEAD_BYTES = 8192


class Line(NamedTuple):
    """`number` counts from 1, blank lines included. A line that is too long keeps only its head."""

    number: int
    data: bytes
    too_long: bool = False


class LineSplitter:
    """Drops blank lines, line ends and byte-order marks, none of which count towards the limit.

    A mark may start any line, since that is what joining files leaves.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._number = 0
        self._pending = bytearray()
        self._overflowed = False

    def feed(self, chunk: bytes) -> list[Line]:
        """The lines that `chunk` completes. An empty chunk is the end of the input."""
        *ended, rest = chunk.split(b"\n") if chunk else (b"", b"")
        lines = []
        for data in ended:
            self._number += 1
            if self._pending:
                self._keep(data)
                data, self._pending = bytes(self._pending), bytearray()
            data = data.removeprefix(_BOM).removesuffix(b"\r")
            if self._overflowed or len(data) > self._max_bytes:
                lines.append(Line(self._number, data[:_HEAD_BYTES], too_long=True))
            elif data and not data.isspace():
                lines.append(Line(self._number, data))
            self._overflowed = False
        self._keep(rest)
        return lines

    def _keep(self, data: bytes) -> None:
        if not self._overflowed:
            self._pending += data
            if len(self._pending) > max(self._max_bytes, _HEAD_BYTES) + len(_BOM + b"\r"):
                self._pending, self._overflowed = self._pending[:_HEAD_BYTES], True
