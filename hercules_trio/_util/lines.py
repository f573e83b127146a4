"""Splits a stream of bytes into lines, however the bytes are divided into chunks.

The readers of server-sent events, of MCP servers' output and of `serve`'s input all use this.
"""

import sys


class LineBuffer:
    """Holds the unfinished last line of a stream until the chunk that ends it arrives.

    A peer may never end its line, so the buffer stops growing once it holds more than
    `max_bytes`. Such a line comes out with its end missing, but still longer than `max_bytes`,
    so the caller can tell that it was too long.
    """

    def __init__(self, max_bytes: int = sys.maxsize) -> None:
        self._max_bytes = max_bytes
        self._unfinished = bytearray()

    @property
    def is_overflowing(self) -> bool:
        """Whether the unfinished line is too long already."""
        return len(self._unfinished) > self._max_bytes

    def feed(self, chunk: bytes) -> list[bytes]:
        """The lines that `chunk` completes, without their line feeds."""
        lines = chunk.split(b"\n")
        rest = lines.pop()
        if lines and self._unfinished:
            self._keep(lines[0])
            lines[0], self._unfinished = bytes(self._unfinished), bytearray()
        if rest:
            self._keep(rest)
        return lines

    def _keep(self, data: bytes) -> None:
        if not self.is_overflowing:
            self._unfinished += data
