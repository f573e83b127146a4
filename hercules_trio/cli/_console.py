"""Writes to standard output and standard error, and defines the exit statuses.

Standard output carries only what the command was asked for, and is written through `Output`. Notes,
errors and logs go to standard error. Much of that text comes from a model or a tool, so known
secrets are masked in it, and control characters are escaped before a terminal can act on them.
"""

import contextlib
import enum
import logging
import os
import re
import sys
import traceback
from pathlib import Path

import msgspec

from .._util.errors import ConfigError, leaves
from .._util.log import make_safe
from .._util.secrets import redact
from .._util.text import counted, one_line, printable
from ..events import Compacted, Event, RunFinished, RunStarted, StepFinished, StepStarted


class Status(enum.IntEnum):
    """The exit statuses. A timeout is 124, as in `timeout`, and an interrupt 130, as in a shell."""

    ANSWERED = 0
    FAILED = 1
    USAGE = 2
    LIMIT = 3
    PAUSED = 4
    IN_USE = 5
    BLOCKED = 6
    TIMEOUT = 124
    INTERRUPTED = 130


class Output:
    """Reserves standard output for the command's result.

    Creating it redirects descriptor 1 to standard error, so that a tool or a library that prints
    cannot corrupt the result.
    """

    def __init__(self) -> None:
        try:
            self.descriptor = os.dup(1)
        except OSError:
            raise ConfigError("standard output is closed") from None
        sys.stdout.flush()
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        self.is_terminal = os.isatty(self.descriptor)

    def text(self, text: str) -> None:
        """Write text and a line end. Control characters are escaped only for a terminal."""
        self.write((printable(text) if self.is_terminal else text).removesuffix("\n") + "\n")

    def json(self, encoded: bytes) -> None:
        self.write(json_line(encoded))

    def write(self, text: str) -> None:
        try:
            with open(self.descriptor, "wb", closefd=False) as stream:
                stream.write(text.encode(errors="replace"))
        except BrokenPipeError:
            pass  # The reader has closed the pipe early, as `head` does.
        except OSError as error:
            raise ConfigError(f"cannot write the output: {error.strerror}") from None


def json_line(encoded: bytes) -> str:
    """Escape the characters that JSON allows, but that terminals act on or readers split at."""
    risky = "[\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]"
    return re.sub(risky, lambda match: f"\\u{ord(match[0]):04x}", encoded.decode()) + "\n"


def say(line: str) -> None:
    """Write one line to standard error, truncated if it is very long."""
    say_in_full(one_line(redact(line), 2000))


def say_in_full(text: str) -> None:
    """Write text to standard error, keeping its spacing and its full length."""
    prompt(text + "\n")


def prompt(text: str) -> None:
    """Like `say_in_full`, but without a line end."""
    with contextlib.suppress(OSError):
        print(printable(redact(text)), end="", file=sys.stderr, flush=True)


def keep_standard_streams_open() -> None:
    """Point standard input and standard error at the null device if they are closed.

    Otherwise the next file to be opened would get that descriptor, and be used as the stream.
    """
    for descriptor in (0, 2):
        try:
            os.fstat(descriptor)
        except OSError:
            if (null := os.open(os.devnull, os.O_RDWR)) != descriptor:
                os.dup2(null, descriptor)
                os.close(null)
            os.set_inheritable(descriptor, True)
    if sys.stderr is None:
        sys.stderr = open(2, "w", closefd=False)  # noqa: SIM115


def log_to_stderr(*, verbose: bool) -> None:
    logging.getLogger().addHandler(_LogHandler(tracebacks=verbose))
    logging.getLogger("hercules_trio").setLevel(logging.INFO if verbose else logging.WARNING)


class _LogHandler(logging.Handler):
    """Logs to whatever `sys.stderr` is at the time, because a live display replaces it."""

    def __init__(self, tracebacks: bool) -> None:
        super().__init__()
        self._tracebacks = tracebacks
        self.addFilter(make_safe)

    def emit(self, record: logging.LogRecord) -> None:
        line = f"{record.levelname.lower()}: {record.getMessage()}"
        error = record.exc_info[1] if record.exc_info else None
        if error and not self._tracebacks:
            cause = leaves(error)[0]
            frames = traceback.extract_tb(cause.__traceback__)
            where = (
                f"{Path(frames[-1].filename).name}, line {frames[-1].lineno}; " if frames else ""
            )
            # A hook's exception may quote the very text that the hook is there to remove.
            message = "" if hasattr(record, "may_quote_unchecked_text") else f": {cause}"
            line += f": {type(cause).__name__}{message} ({where}--verbose shows more)"
        say(line)
        if error and self._tracebacks:
            with contextlib.suppress(OSError):
                print(record.exc_text, file=sys.stderr, flush=True)


class StepLog:
    """The listener behind `--verbose`, which writes a plain line for each finished step."""

    def __init__(self, *, is_resumed: bool) -> None:
        self._is_resumed = is_resumed
        self._titles: dict[int | None, str] = {}
        self._limits = ""

    def __call__(self, event: Event) -> None:
        if isinstance(event, RunStarted) and event.parent_run is None:
            limits = event.limits
            self._limits = (
                f"{limits.timeout_seconds:g} s and {counted(limits.max_iterations, 'round')}"
            )
            if self._is_resumed:
                self._write(event, "resumed")
        elif isinstance(event, StepStarted):
            self._titles[event.step] = title_of(event)
        elif isinstance(event, StepFinished):
            line = self._titles.pop(event.step)
            if event.outcome != "ok":
                line += f" [{event.outcome}]"
            if event.kind == "tool":
                line += f" -> {one_line(event.output, 120)}"
            self._write(event, line)
        elif isinstance(event, Compacted):
            self._write(event, describe_compaction(event))
        elif isinstance(event, RunFinished) and event.step is None:
            rounds = counted(event.usage.iterations, "round")
            self._write(
                event, f"{event.stop_reason} after {rounds}; the limits were {self._limits}"
            )

    def _write(self, event: Event, line: str) -> None:
        with contextlib.suppress(OSError):
            print(f"{event.time:7.2f} s  {'  ' * event.depth}{line}", file=sys.stderr, flush=True)


def title_of(event: StepStarted) -> str:
    """Return a step's kind, name and arguments, as one line that is safe for a terminal."""
    arguments = msgspec.json.encode(event.call.arguments, enc_hook=str) if event.call else b""
    kind = "summary by" if event.is_summary else event.kind
    return one_line(redact(f"{kind} {event.name} {arguments.decode()}"), 120)


def describe_compaction(done: Compacted) -> str:
    how = "summarized" if done.method == "summarize" else "trimmed"
    return f"context {how}: {done.tokens_before:,} to {done.tokens_after:,} tokens"
