"""What kind of terminal there is, if any, and answers that are typed at it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any

import trio

from .._data.safe_prints import SafePrints
from ._keyboard import KEYBOARD

_USUAL_MODES = (
    b"\x18"  # End any sequence that is still open.
    b"\x1b7\x1b[r\x1b8"  # Scroll the whole screen, and keep the cursor where it is.
    b"\x1b[0m\x1b(B\x0f"  # Plain text, in the usual character set.
    b"\x1b[?7h\x1b[?25h"  # Wrap long lines, and show the cursor.
)


def can_draw() -> bool:
    return os.isatty(2) and os.environ.get("TERM") != "dumb"


def can_ask() -> bool:
    """Whether a person will see a question. A job in the background would be stopped for asking."""
    if not (os.isatty(0) and os.isatty(2)):
        return False
    if sys.platform != "win32":
        with suppress(OSError):
            return os.tcgetpgrp(0) == os.getpgrp()
    return True


def size() -> os.terminal_size:
    """Of the terminal on standard error. Some report no size at all."""
    with suppress(OSError):
        if all(found := os.get_terminal_size(2)):
            return found
    return os.terminal_size((80, 24))


def put_right() -> None:
    """Undo what a program that a tool started may have left set, and what a live display has."""
    KEYBOARD.restore_modes()
    if can_draw():
        with suppress(OSError):
            os.write(2, _USUAL_MODES)


@contextmanager
def without_display() -> Iterator[None]:
    """While a request runs with no live display: tools may read, and print only plain text."""
    safe: Any = SafePrints(sys.stderr) if os.isatty(2) else sys.stderr
    with KEYBOARD.lent(), redirect_stdout(safe), redirect_stderr(safe):
        yield


def forget_typed_ahead() -> None:
    """What was typed before a question was shown is no answer to it."""
    if sys.platform == "win32":
        import msvcrt

        while msvcrt.kbhit():
            msvcrt.getwch()
    else:
        import termios

        with suppress(termios.error):
            termios.tcflush(0, termios.TCIFLUSH)


async def read_answer() -> str | None:
    """A line that was ended by Enter, or `None` for Ctrl-D."""
    line = b""
    while not line.endswith(b"\n"):
        try:
            # A thread that was left reading would take the next line, so none starts early.
            if sys.platform != "win32":
                await trio.lowlevel.wait_readable(0)
            more = await trio.to_thread.run_sync(os.read, 0, 4096, abandon_on_cancel=True)
        except OSError:
            return None
        if not more:
            return None
        line += more
    return line.decode(errors="replace").strip()
