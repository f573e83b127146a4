"""The calls that wait for room under one cap."""

import trio


class Line:
    """Enter it to wait for the front. Only the call there is woken, so a release costs little."""

    def __init__(self) -> None:
        self._front = trio.StrictFIFOLock()
        self._changed = trio.Event()

    def __len__(self) -> int:
        return self._front.locked() + self._front.statistics().tasks_waiting

    async def __aenter__(self) -> None:
        await self._front.acquire()

    async def __aexit__(self, *_: object) -> None:
        self._front.release()

    def next_change(self) -> trio.Event:
        """For the call at the front. Take it before looking for room, so that none is missed."""
        self._changed = trio.Event()
        return self._changed

    def tell_of_change(self) -> None:
        self._changed.set()
