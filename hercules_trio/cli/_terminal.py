"""What kind of terminal there is, if any, and answers that are typed at it."""

import os
import sys
from contextlib import suppress

import trio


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
