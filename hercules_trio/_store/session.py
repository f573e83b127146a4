"""A store while it is open: one owner, one lane, and the leases that it holds."""

import itertools
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar, cast

import trio

from .._data.errors import StoreError
from .database import Claim, Database
from .lane import DirectLane, Job, Lane, ThreadLane
from .lease import Lease
from .owner import holding, new_owner
from .patience import MOMENT_SECONDS, SILENT, wait_for
from .teller import Teller

T = TypeVar("T")

_CLOSING_SECONDS = 1.0


class Session:
    def __init__(self, database: Database, *, is_in_memory: bool) -> None:
        self.is_in_memory = is_in_memory
        self._is_closed = False
        self._owner = new_owner()
        self._numbers = itertools.count(1)
        self._leases: dict[Claim, Lease] = {}
        self._lane: Lane = (
            DirectLane(database) if is_in_memory else ThreadLane(database, self._heartbeat)
        )
        self.teller = Teller(partial(self.ask, writes=True), self.owe)

    async def close(self) -> None:
        self._is_closed = True
        with trio.move_on_after(_CLOSING_SECONDS, shield=True):
            await self._lane.close()

    async def ask(
        self,
        work: Callable[[Database], T],
        *,
        writes: bool,
        by: float = math.inf,
        is_stopped: Callable[[], bool] = lambda: False,
    ) -> T:
        """Do `work` in a transaction. A store that fails or is silent raises `StoreError`.

        So does one that has not answered `by` then or when it `is_stopped`, after a moment's wait.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._is_closed:
            raise StoreError("the store has been closed")
        done, by = trio.Event(), max(by, trio.current_time() + MOMENT_SECONDS)
        job = Job(work=work, writes=writes, on_done=lambda job: done.set())
        self._lane.submit(job)
        try:
            await wait_for(done, self._lane, by=by, is_stopped=is_stopped)
        finally:
            job.is_wanted = False
        if not done.is_set():
            raise StoreError(SILENT)
        if job.error is not None:
            raise job.error
        return cast(T, job.value)

    @asynccontextmanager
    async def lease(self, run_id: str) -> AsyncIterator[Lease]:
        """A lease whose claim is still to be made. However the block ends, the run is let go."""
        claim = Claim(run_id, self._owner, next(self._numbers))
        lease = self._leases[claim] = Lease(self._lane, claim)
        with holding(claim):
            try:
                yield lease
            finally:
                del self._leases[claim]
                await lease.release(None, by=0.0)
                lease.stop_reporting()

    def tell_of_cancellation(self, run_id: str) -> None:
        """A run of this session need not wait for the next heartbeat to hear of it."""
        for claim, lease in self._leases.items():
            if claim.run_id == run_id:
                lease.hear("finished")

    def owe(self, work: Callable[[Database], object]) -> None:
        """Do `work` unwatched, trying for as long as the store is open."""
        self._lane.submit(Job(work=work, writes=True, on_done=lambda job: None, is_owed=True))

    def _heartbeat(self) -> Job | None:
        """The lane's thread calls this."""
        # A run that could not be let go of is left out, so that its lease and its clock run down.
        if not (live := self._leases.copy()):
            return None
        return Job(
            work=lambda database: database.beat(self._owner, live), writes=True, on_done=self._heard
        )

    def _heard(self, beat: Job) -> None:
        # A run that cannot save finds that out at its next step, so a failed beat stops none.
        if beat.error is None:
            for claim, lease in self._leases.items():
                lease.hear(beat.value.get(claim))
