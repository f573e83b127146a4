"""Keeps rows from queueing for room in an account while their clocks run."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from .._bounds.line import Line
from ..events import Event, Listener, StepStarted

# A call that asks alone is given all the room, and the rows would then run one at a time.
_FEWEST = 2


class Door:
    """Lets a row in only while few of those inside have yet to take their first step.

    An account that is nearly spent has room for only a few calls at once. Those who wait are kept
    to half of those who work, so each waits for a call or two, and the rest wait out here.
    """

    def __init__(self) -> None:
        self._line = Line()
        self._waiting = self._working = 0

    @asynccontextmanager
    async def entered(self) -> AsyncIterator[Listener]:
        """Gives the listener for the row's request."""
        async with self._line:
            while self._waiting >= max(_FEWEST, self._working // 2):
                await self._line.next_change().wait()
            self._waiting += 1
        is_working = False

        def hear(event: Event) -> None:
            nonlocal is_working
            if not is_working and isinstance(event, StepStarted):
                is_working = True
                self._change(waiting=-1, working=+1)

        try:
            yield hear
        finally:
            self._change(waiting=0 if is_working else -1, working=-1 if is_working else 0)

    def _change(self, *, waiting: int, working: int) -> None:
        self._waiting += waiting
        self._working += working
        self._line.tell_of_change()
