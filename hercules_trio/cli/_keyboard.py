"""Standard input as tools and policies see it, while a command also reads the terminal itself.

A thread that was left behind in `input` would take keys that are meant for the next prompt. So the
keyboard is only lent to a request, and a read gives up when its call or the loan ends.
"""

import io
import os
import select
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import trio

if sys.platform != "win32":
    import termios

_POLL_SECONDS = 0.05

GiveWay = Callable[[], AbstractContextManager[object]]


class Keyboard(io.RawIOBase):
    def __init__(self) -> None:
        # For as long as it is lent: what makes room for a question.
        self._give_way: GiveWay | None = None
        self._modes: list[Any] | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        before = sys.stdin
        if os.isatty(0) and sys.platform != "win32":
            sys.stdin = io.TextIOWrapper(io.BufferedReader(self), before.encoding, before.errors)
            self._modes = termios.tcgetattr(0)
        try:
            yield
        finally:
            sys.stdin = before

    @contextmanager
    def lent(self, give_way: GiveWay = nullcontext) -> Iterator[None]:
        self._give_way = give_way
        try:
            yield
        finally:
            self.take_back()

    def take_back(self) -> None:
        """A signal's handler may call this, which frees a policy that blocks the event loop."""
        self._give_way = None

    def restore_modes(self) -> None:
        """A program that was killed, or a `getpass` that was left, may have turned echo off."""
        if self._modes is not None:
            # A job in the background would be stopped for trying.
            with suppress(OSError, termios.error):
                if os.tcgetpgrp(0) == os.getpgrp():
                    termios.tcsetattr(0, termios.TCSANOW, self._modes)

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        if (give_way := self._give_way) is not None:
            with give_way():
                while self._give_way is give_way and not _is_abandoned():
                    if select.select([0], [], [], _POLL_SECONDS)[0] and self._give_way is give_way:
                        return os.readv(0, [buffer])
        # An empty read would pass for an answer, which to "Delete? [Y/n]" is yes.
        raise EOFError("the call was stopped while it waited for an answer")

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 0

    def isatty(self) -> bool:
        return True

    def close(self) -> None:
        """It outlives the wrappers that are put around it."""


def _is_abandoned() -> bool:
    try:
        trio.from_thread.check_cancelled()
    except trio.Cancelled:
        return True
    except RuntimeError:
        pass  # It is no thread of Trio's.
    return False


KEYBOARD = Keyboard()
