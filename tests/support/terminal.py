"""Runs the command line on a real pseudo-terminal, with an emulator that shows what a user sees.

Tests of `chat` and of approval prompts start it through the `terminal` fixture.
"""

import fcntl
import os
import re
import select
import struct
import subprocess
import sys
import termios
import time

import pyte

from tests.support.commands import COMMAND

CTRL_C, CTRL_D, UP = "\x03", "\x04", "\x1b[A"
# Makes the pseudo-terminal the controlling terminal, so that Ctrl-C sends a signal as in a shell.
_ADOPT = (
    "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); "
    "os.execv(sys.argv[1], sys.argv[1:])"
)


class Terminal:
    def __init__(self, *arguments, cwd, columns=80, rows=24, stdout=None):
        self.master, self.slave = os.openpty()
        fcntl.ioctl(self.slave, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))
        self.screen = pyte.HistoryScreen(columns, rows, history=10_000)
        self.screen.write_process_input = self.type
        self._stream = pyte.ByteStream(self.screen)
        self.raw = b""
        environment = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")}
        self.process = subprocess.Popen(
            [sys.executable, "-S", "-c", _ADOPT, *COMMAND, *map(str, arguments)],
            cwd=cwd,
            env=environment | {"TERM": "xterm"},
            stdin=self.slave,
            stdout=stdout or self.slave,
            stderr=self.slave,
            start_new_session=True,
        )

    @property
    def text(self):
        """The screen, and all that has scrolled off it."""
        columns = range(self.screen.columns)
        gone = ("".join(row[x].data for x in columns) for row in self.screen.history.top)
        return "\n".join(row.rstrip() for row in (*gone, *self.screen.display)).rstrip()

    def type(self, keys):
        os.write(self.master, keys.encode())

    def shows(self, pattern):
        """Wait until the text on the terminal matches `pattern`."""
        self._until(lambda: re.search(pattern, self.text, re.DOTALL), pattern)

    def ready(self):
        """Wait for an empty prompt of `chat`."""
        self.shows(r"\n>$")
        self._until(lambda: not self.has_echo, "the line editor")

    def send(self, line):
        self.ready()
        self.type(line)
        self.shows(re.escape(line.split()[-1][-8:]) + "$")
        self.type("\r")

    def answer(self, line):
        self.shows(r"Approve \w+\?$")
        self.type(line + "\r")
        self.shows(rf"\? ?{re.escape(line)}\n")

    @property
    def has_echo(self):
        return bool(termios.tcgetattr(self.slave)[3] & termios.ECHO)

    def status(self):
        self._until(lambda: self.process.poll() is not None, "its exit")
        while self._read():
            pass
        return self.process.returncode

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.master)
        os.close(self.slave)

    def _until(self, condition, what):
        deadline = time.monotonic() + 30
        while self._read() or not condition():
            assert time.monotonic() < deadline, f"waited in vain for {what}:\n{self.text}"

    def _read(self):
        if not select.select([self.master], [], [], 0.02)[0]:
            return False
        self.raw += (data := os.read(self.master, 65536))
        self._stream.feed(data)
        return True
