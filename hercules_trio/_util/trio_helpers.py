"""Additions to Trio, which the rest of the package uses.

`open_plain_nursery` is a nursery that raises no exception groups, `PerRun` holds a separate value
for each `trio.run`, and `send_all` writes to a plain socket.
"""

import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Generic, TypeVar

import trio

from .errors import main_error

T = TypeVar("T")


@asynccontextmanager
async def open_plain_nursery() -> AsyncIterator[trio.Nursery]:
    """Open a nursery for background tasks that the caller should not have to know about.

    Trio wraps whatever leaves a nursery in a group, which a caller's `except ConfigError` would
    miss. It also cancels the tasks, which may still have output to deliver. In this nursery,
    an `Exception` from the block waits until the tasks have ended, and is then raised as it is.
    The block must therefore tell its tasks to end in a `finally` clause.

    A cancellation, or a failure in one of the tasks, cancels everything as in any nursery.
    """
    failure: BaseException | None = None
    try:
        async with trio.open_nursery() as nursery:
            try:
                yield nursery
            except Exception as error:
                failure = error
    except BaseExceptionGroup as group:
        failure = main_error(group)
    if failure is not None:
        try:
            raise failure
        finally:
            # The traceback refers to this frame, so keeping the name would make a cycle.
            del failure


async def send_all(channel: socket.socket, data: bytes) -> None:
    """Write to a socket that does not block. This is a checkpoint only if it has to wait."""
    unsent = memoryview(data)
    while True:
        with suppress(BlockingIOError):
            unsent = unsent[channel.send(unsent) :]
        if not unsent:
            return
        await trio.lowlevel.wait_writable(channel)


class PerRun(Generic[T]):
    """A value that is made on first use in each `trio.run`.

    A lock or a limiter belongs to one run, so a global one has to be wrapped in this.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._made = trio.lowlevel.RunVar[T | None]("hercules_trio", default=None)

    def get(self) -> T:
        if (made := self._made.get()) is None:
            self._made.set(made := self._make())
        return made
