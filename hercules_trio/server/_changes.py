"""Waiting for a condition that synchronous code changes."""

from collections.abc import Callable

import trio


class Changes:
    """`trio.Condition` without its lock, which an event listener could not wait for."""

    def __init__(self) -> None:
        self._waiting = trio.lowlevel.ParkingLot()

    def notify(self) -> None:
        if self._waiting:
            self._waiting.unpark_all()

    async def until(self, condition: Callable[[], object]) -> None:
        """It is a checkpoint only if it has to wait."""
        while not condition():
            await self._waiting.park()
