"""Turns Ctrl-C and SIGTERM into an orderly stop, so that a command can still report and clean up.

These are plain Python signal handlers. Trio's signal receiver would not run while a tool blocks the
event loop, which is when the user most needs Ctrl-C to work.
"""

import atexit
import os
import signal
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import trio

from .._util.trio_helpers import open_plain_nursery
from ._console import Status
from ._terminal import KEYBOARD, reset_terminal

T = TypeVar("T")

# A wrapper such as `timeout` forwards a Ctrl-C that the terminal has also delivered. Signals that
# come this close together count as one.
_DUPLICATE_SECONDS = 0.2
# How long an exit may still take after a late SIGTERM.
_EXIT_SECONDS = 5


@contextmanager
def on_interrupt(
    stop: Callable[[], object],
    numbers: Iterable[int] = (signal.SIGINT, signal.SIGTERM),
    *,
    exits_afterwards: bool = False,
) -> Iterator[None]:
    """Call `stop` in Trio's thread at the first signal. A second Ctrl-C ends the process at once.

    The previous handlers are restored at the end. With `exits_afterwards`, SIGTERM is instead left
    with a handler that lets the process finish exiting, and so keep its exit status.
    """
    token = trio.lowlevel.current_trio_token()

    def stop_soon() -> None:
        KEYBOARD.stop_reads()
        token.run_sync_soon(stop)

    handle = interrupt_handler(stop_soon, trio.lowlevel.current_clock().current_time)
    afterwards = {number: signal.signal(number, handle) for number in numbers}
    if exits_afterwards:
        afterwards[signal.SIGTERM] = _on_late_sigterm
    try:
        yield
    finally:
        for number, handler in afterwards.items():
            signal.signal(number, handler)


def interrupt_handler(
    stop: Callable[[], object], now: Callable[[], float]
) -> Callable[[int, object], None]:
    """Make a handler that calls `stop` at the first signal, and exits at a second Ctrl-C."""
    first_at: float | None = None

    def handle(number: int, frame: object) -> None:
        nonlocal first_at
        if first_at is None:
            first_at = now()
            stop()
        elif number == signal.SIGINT and now() - first_at > _DUPLICATE_SECONDS:
            reset_terminal()
            os._exit(Status.INTERRUPTED)

    return handle


def _on_late_sigterm(number: int, frame: object) -> None:
    """Let the exit continue, but have SIGALRM kill the process if the exit hangs.

    The watchdog in `__init__.py` bounds only the wait for threads, and not the exit handlers.
    """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.alarm(_EXIT_SECONDS)


def ignore_sigterm_in_teardown() -> None:
    """Cover the last part of the exit, which `_on_late_sigterm` cannot.

    After the exit handlers, the interpreter resets Python signal handlers to the default and then
    destroys its modules. Only `SIG_IGN` survives that. Call this before importing the user's code,
    so that it takes effect after the user's exit handlers have run.
    """

    @atexit.register
    def ignore() -> None:
        # The watchdog runs the exit handlers in its own thread, where this call is not allowed.
        with suppress(ValueError):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)


@contextmanager
def ignoring_ctrl_c() -> Iterator[None]:
    """Ignore Ctrl-C with a handler. Programs that tools start would inherit `SIG_IGN`."""
    previous = signal.signal(signal.SIGINT, lambda number, frame: None)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


async def unless_stopped(work: Callable[[], Awaitable[T]], *stops: trio.Event) -> T | None:
    """Return the result of `work`, or cancel it and return `None` once any of `stops` is set."""
    if any(stop.is_set() for stop in stops):
        return None
    value = None
    async with open_plain_nursery() as nursery:

        async def watch(stop: trio.Event) -> None:
            await stop.wait()
            nursery.cancel_scope.cancel()

        for stop in stops:
            nursery.start_soon(watch, stop)
        try:
            value = await work()
        finally:
            nursery.cancel_scope.cancel()
    return value
