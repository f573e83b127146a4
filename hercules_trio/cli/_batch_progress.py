"""Shows how far a batch has got: on one live line of a terminal, or else now and then."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from ..batch import BatchReport
from ._console import say

# In a log, the time between lines doubles from the first of these to the second.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30.0


class Meter:
    """Reports only replace its state. A thread draws it, so a slow terminal delays no row."""

    def __init__(self) -> None:
        self.report: BatchReport | None = None
        # When the first row began, and how many were left then.
        self._began = 0.0, 0

    def note(self, report: BatchReport) -> None:
        if self.report is None:
            self._began = time.monotonic(), report.left
        self.report = report

    def line(self) -> str:
        if (report := self.report) is None:
            return ""
        done = report.rows - report.left
        parts = [f"{done:,}/{report.rows:,} rows", spend_of(report)]
        began_at, left_then = self._began
        # Rows that earlier attempts finished took no time now, and would flatter the estimate.
        if ran := left_then - report.left:
            seconds = (time.monotonic() - began_at) / ran * report.left
            parts.append(f"about {_duration(seconds)} left")
        return ", ".join(parts)


def spend_of(report: BatchReport) -> str:
    tokens, cost = f"{report.total_tokens:,} tokens", report.cost_usd
    return tokens if cost is None else f"${cost:,.{2 if cost >= 1 else 4}f}, {tokens}"


def _duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{minutes} min" if minutes < 100 else f"{minutes // 60} h {minutes % 60} min"


def showing(meter: Meter, *, is_wanted: bool) -> AbstractContextManager[None]:
    if not is_wanted:
        return nullcontext()
    if os.isatty(2) and os.environ.get("TERM") != "dumb":
        from ._display import live_line

        return live_line(sys.stderr, meter.line)
    return _logging(meter)


@contextmanager
def _logging(meter: Meter) -> Iterator[None]:
    ended = threading.Event()

    def log() -> None:
        pause = _FIRST_PAUSE_SECONDS
        while not ended.wait(pause):
            if line := meter.line():
                say(line)
                pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)

    thread = threading.Thread(target=log, name="hercules-trio progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(_FIRST_PAUSE_SECONDS)
