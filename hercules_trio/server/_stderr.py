"""A standard error that never makes its writer wait.

Many clients open a pipe for it and never read it. Once that is full, an ordinary log line or a
tool's `print` would stop the event loop, and every deadline with it.
"""

import atexit
import contextlib
import io
import os
import queue
import sys
import threading
from typing import Any

from ._stdio import write_some

_BACKLOG_BYTES = 4 * 2**20
# What Python spends on each piece that waits.
_PIECE_BYTES = 48
_EXIT_SECONDS = 0.5


class _Relay(io.RawIOBase):
    """Takes no lock, since signal handlers and finalizers write here too."""

    name = "<stderr>"

    def __init__(self) -> None:
        self._pieces: queue.SimpleQueue[bytes | threading.Event] = queue.SimpleQueue()
        self._accepted = self._passed_on = self._dropped = 0
        self._process = os.getpid()
        threading.Thread(target=self._pass_on, name="stderr", daemon=True).start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 2

    def isatty(self) -> bool:
        return os.isatty(2)

    def write(self, data: Any) -> int:
        piece = bytes(data)
        if os.getpid() != self._process:
            # A forked child has no thread to pass it on.
            _write(piece)
        elif self._accepted - self._passed_on >= _BACKLOG_BYTES:
            self._dropped += len(piece)
        else:
            self._accepted += len(piece) + _PIECE_BYTES
            self._pieces.put(piece)
        return len(piece)

    def wait(self) -> None:
        done = threading.Event()
        self._pieces.put(done)
        done.wait(_EXIT_SECONDS)

    def _pass_on(self) -> None:
        reported = 0
        while True:
            taken = [self._pieces.get()]
            taken += [self._pieces.get() for _ in range(self._pieces.qsize())]
            pieces = [piece for piece in taken if isinstance(piece, bytes)]
            _write(batch := b"".join(pieces))
            self._passed_on += len(batch) + _PIECE_BYTES * len(pieces)
            if lost := self._dropped - reported:
                reported += lost
                _write(b"\nwarning: standard error was not read; %d bytes were dropped\n" % lost)
            for item in taken:
                if isinstance(item, threading.Event):
                    item.set()


def _write(data: bytes) -> None:
    rest = memoryview(data)
    with contextlib.suppress(OSError):
        while rest:
            rest = rest[write_some(2, rest) :]


def unblock_stderr() -> None:
    """Replace `sys.stderr` for good. Descriptor 2 must be open."""
    relay: Any = _Relay()
    sys.stderr = io.TextIOWrapper(relay, "utf-8", "backslashreplace", write_through=True)
    atexit.register(relay.wait)
