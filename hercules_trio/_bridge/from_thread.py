"""How plain code waits for an errand."""

import contextvars
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from .errand import Errand, never
from .trio_thread import trio_thread

T = TypeVar("T")

# A Ctrl-C that lands just before a wait begins does not end it, and is raised only after it.
_LONGEST_WAIT_SECONDS = 0.1


def _refuse_the_trio_thread() -> None:
    if trio_thread.is_current():
        raise RuntimeError(
            "this would block the thread that runs every request: call it from a plain function, "
            "which has a thread of its own, and not from an async one"
        )


def _nothing() -> None:
    """Posted only to wake whoever waits."""


class ThreadCaller:
    """What is posted to it is called by the thread that waits on it."""

    def __init__(self) -> None:
        _refuse_the_trio_thread()
        # Unlike a lock or a condition, this queue is left whole by a Ctrl-C at any point.
        self._posted: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._is_over = False

    def context(self) -> contextvars.Context:
        return contextvars.copy_context()

    def post(self, callback: Callable[[], object]) -> None:
        self._posted.put(callback)

    def finish(self) -> None:
        self._is_over = True
        self._posted.put(_nothing)

    def wait(self, until: Callable[[], object] = never) -> None:
        """Wait until the errand is over, or until what was posted makes `until` true."""
        # A generator that is closed as Python exits would wait for a thread that has been stopped.
        while not sys.is_finalizing():
            was_over = self._is_over
            with suppress(Empty):
                for _ in range(self._posted.qsize()):
                    self._posted.get_nowait()()
            if was_over:
                # Another thread may be waiting too.
                self._posted.put(_nothing)
                return trio_thread.see_off()
            if until():
                return
            if not self._is_over:
                # The garbage collector can close a stream in any thread.
                _refuse_the_trio_thread()
                with suppress(Empty):
                    self._posted.get(timeout=_LONGEST_WAIT_SECONDS)()

    def attend(self, errand: Errand[Any], until: Callable[[], object] = never) -> None:
        """Start the errand and `wait`, passing a Ctrl-C on. A second does not wait for clean-up."""
        try:
            errand.start()
            self.wait(until)
        except BaseException:
            errand.cancel()
            if errand.has_started:
                self.wait()
            raise

    def run(self, function: Callable[[], Awaitable[T]]) -> T:
        """Call a Trio function. Ctrl-C cancels it, and is raised after its clean-up."""
        errand = Errand(function, self)
        self.attend(errand)
        return errand.outcome()
