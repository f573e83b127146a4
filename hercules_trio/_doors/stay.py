"""One `with` block of an agent, held open in the Trio thread."""

from contextlib import AbstractAsyncContextManager

import trio

from .._bridge.errand import Caller, Errand


class Stay:
    """Its errand lasts as long as the block, and so keeps the thread alive between requests."""

    def __init__(self, agent: AbstractAsyncContextManager[object], caller: Caller) -> None:
        self._agent, self._caller = agent, caller
        self._has_begun = False
        self._leaving, self._left = trio.Event(), trio.Event()
        self.errand = Errand(self._hold, caller)

    def has_begun(self) -> bool:
        return self._has_begun

    async def leave(self, error: object) -> None:
        """Under Trio: close the agent. A failure of that does not replace the block's `error`."""
        self._leaving.set()
        with trio.CancelScope(shield=True):
            await self._left.wait()
        if error is None:
            self.errand.outcome()

    async def _hold(self) -> None:
        try:
            async with self._agent:
                self._caller.post(self._begin)
                await self._leaving.wait()
        finally:
            self._left.set()

    def _begin(self) -> None:
        self._has_begun = True
