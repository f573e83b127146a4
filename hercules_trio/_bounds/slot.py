"""One call's place among the few that its model takes at once."""

import trio


class Slot:
    """Taking it twice, or freeing it twice, is the same as once. With no gate, it never waits."""

    def __init__(self, gate: trio.Semaphore | None) -> None:
        self._gate = gate
        self._is_taken = False

    async def take(self) -> None:
        if self._gate is not None and not self._is_taken:
            await self._gate.acquire()
            self._is_taken = True

    def free(self) -> None:
        if self._gate is not None and self._is_taken:
            self._is_taken = False
            self._gate.release()
