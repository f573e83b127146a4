"""Keeps the number of runs in this process within `max_in_flight`, even in a burst."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from ._access import too_busy
from ._stored import AsyncAgent

# How long a request waits to learn whether there is a place for it. Saving a burst of a thousand
# runs takes several seconds. A server that is known to be full refuses at once.
_DOUBT_SECONDS = 10.0
_POLL_SECONDS = 0.005


class Places:
    """The agent counts a run from when it begins, and this counts it until then.

    While a run is being saved it is in both counts, so their sum may be too high. Near the limit, a
    request therefore waits for those that are ahead of it.
    """

    def __init__(self, agent: AsyncAgent, most: int) -> None:
        self._agent, self._most = agent, most
        self._starting = 0
        self._queue = anyio.Lock(fast_acquire=True)

    @asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        """Hold a place while the block begins or resumes a run, or else refuse with a 429."""
        await self._wait_for_room()
        self._starting += 1
        try:
            yield
        finally:
            self._starting -= 1

    async def _wait_for_room(self) -> None:
        with anyio.move_on_after(_DOUBT_SECONDS):
            async with self._queue:
                while max(running := self._agent.requests_in_flight, self._starting) < self._most:
                    if running + self._starting < self._most:
                        return
                    await anyio.sleep(_POLL_SECONDS)
        raise too_busy(f"{self._most} requests in flight")
