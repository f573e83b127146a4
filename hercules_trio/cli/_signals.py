"""Turns Ctrl-C and SIGTERM into an orderly stop."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio

from ._console import Status


@contextmanager
def on_interrupt(stop: Callable[[], object]) -> Iterator[None]:
    """Call `stop` in Trio's thread at the first signal. A second Ctrl-C ends the process at once.

    A plain handler, unlike Trio's receiver, still runs while a tool holds the event loop.
    """
    token = trio.lowlevel.current_trio_token()
    first_at: list[float] = []
    now = trio.lowlevel.current_clock().current_time

    def handle(number: int, frame: object) -> None:
        if not first_at:
            first_at.append(now())
            token.run_sync_soon(stop)
        # A wrapper such as `timeout` passes on a signal that the terminal has also delivered.
        elif number == signal.SIGINT and now() - first_at[0] > 0.2:
            os._exit(Status.INTERRUPTED)

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
