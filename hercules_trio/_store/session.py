"""An open store, which its requests and watchers share.

`Store` makes a `StoreSession` each time that it opens. The session is one owner in the sense of
`ownership.py`. It has the thread that runs its transactions, it gives each stored request a
`Lease`, and it renews all those leases with one heartbeat.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar, cast

import trio

from .._types.details import RunStatus
from .._types.errors import StoreError
from .accounts import AccountQueue
from .database import Claim, Database, Row
from .details import ReplayCache
from .lease import Lease
from .ownership import holding, new_owner, status_of, unknown_run
from .polling import Poller
from .reports import Reports
from .thread import (
    MIN_WAIT_SECONDS,
    NO_ANSWER,
    DatabaseExecutor,
    DatabaseThread,
    Done,
    InlineExecutor,
    Job,
    Waiter,
)
from .transcripts import MAX_TRANSCRIPTS, TranscriptCache

T = TypeVar("T")

# How long closing waits for unfinished writes. The thread continues with them afterwards.
_CLOSING_SECONDS = 1.0
# How often to look for the first records of a run that is just starting.
_STARTING_SECONDS = 0.02


class StoreSession:
    """A store while it is open. It belongs to one Trio run."""

    def __init__(self, database: Database, *, is_in_memory: bool) -> None:
        self.is_in_memory = is_in_memory
        # Use these three only inside a transaction.
        self.transcripts = TranscriptCache()
        self.replays = ReplayCache(self.transcripts)
        self.runs_without_sandbox = deque[str](maxlen=MAX_TRANSCRIPTS)
        # Calls of `Store.delete` hold this for each of their transactions.
        self.deleting = trio.Lock()
        self._is_closed = False
        self._owner = new_owner()
        self._claim_numbers = itertools.count(1)
        self._leases: dict[Claim, Lease] = {}
        self._leases_by_run: dict[str, list[Lease]] = {}
        # How many of this session's watches follow each run.
        self._watchers = Counter[str]()
        reports = None if is_in_memory else _new_reports(database)
        self._executor: DatabaseExecutor = (
            DatabaseThread(database, self._heartbeat, reports)
            if reports
            else InlineExecutor(database)
        )
        self._waiter = Waiter(self._executor, reports)
        self.poller = Poller(partial(self.transact, writes=False))
        # A reservation needs no flush of its own, because the record that starts its model call is
        # flushed before the call is made. A settlement need not wake the thread, because its run
        # saves records straight afterwards. Failing that, the next heartbeat commits it.
        self.account_queue = AccountQueue(
            partial(self.transact, writes=True, flush=False),
            partial(self.write_eventually, is_urgent=False),
        )

    async def close(self) -> None:
        self._is_closed = True
        self._waiter.close()
        self.poller.close()
        with trio.move_on_after(_CLOSING_SECONDS, shield=True):
            await self._executor.close()

    async def transact(
        self,
        work: Callable[[Database], T],
        *,
        writes: bool,
        otherwise: Callable[[Database], T] | None = None,
        flush: bool = True,
        by: float = math.inf,
        is_stopped: Callable[[], bool] = lambda: False,
    ) -> T:
        """Run `work` in a transaction, and return its result. `Job` explains the options.

        Raises `StoreError` if the store fails or hangs, or has not answered when the deadline `by`
        passes or `is_stopped` returns true. The store always gets `MIN_WAIT_SECONDS`. After such an
        error or a cancellation, work that had already started may still be committed.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._is_closed:
            raise StoreError("the store has been closed")
        done, by = Done(), max(by, trio.current_time() + MIN_WAIT_SECONDS)
        job = Job(work=work, writes=writes, otherwise=otherwise, flush=flush, on_done=done.set)
        self._executor.submit(job)
        try:
            await self._waiter.wait(done, by=by, is_stopped=is_stopped)
        finally:
            job.is_wanted = False
        if not done.is_set:
            raise StoreError(NO_ANSWER)
        if job.error is not None:
            raise job.error
        return cast(T, job.value)

    def write_eventually(
        self, work: Callable[[Database], object], *, is_urgent: bool = True, flush: bool = True
    ) -> None:
        """Run `work` in the background, and retry it for as long as the store is open."""
        job = Job(
            work=work,
            writes=True,
            on_done=lambda job: None,
            retry_until_done=True,
            is_urgent=is_urgent,
            flush=flush,
        )
        self._executor.submit(job)

    @asynccontextmanager
    async def lease(self, run_id: str) -> AsyncIterator[Lease]:
        """Yield a lease that has not claimed its run yet. Leaving the block releases the run."""
        claim = Claim(run_id, self._owner, next(self._claim_numbers))
        lease = self._leases[claim] = Lease(self._executor, self._waiter, claim, self.poller.wake)
        (of_run := self._leases_by_run.setdefault(run_id, [])).append(lease)
        with holding(claim):
            try:
                yield lease
            finally:
                del self._leases[claim]
                of_run.remove(lease)
                if not of_run:
                    del self._leases_by_run[run_id]
                await lease.release(None, by=0.0)
                lease.clear_callbacks()

    def notify_cancelled(self, run_id: str) -> None:
        """If this session has the cancelled run, stop it now and not at the next heartbeat."""
        for lease in self._leases_on(run_id):
            lease.update_status("finished")
        self.poller.wake(run_id)

    def notify_sent(self, run_id: str) -> None:
        """Do the same for a run that has just had something added to its inbox."""
        for lease in self._leases_on(run_id):
            lease.fetch_inbox()

    async def wait_until_saved(self, run_id: str) -> Row:
        """Return a run's row, or raise `ConfigError` if the store has no such run.

        A listener, or a caller who chose the id, can know of a run before its first records are
        saved. This then waits for them.
        """
        while True:
            is_starting = run_id in self._leases_by_run
            row, status = await self.transact(partial(_row_and_status, run_id), writes=False)
            if row is not None and row.batches:
                return row
            if not (is_starting or status == "running"):
                raise unknown_run(run_id)
            await trio.sleep(_STARTING_SECONDS)

    async def read_run(self, run_id: str, read: Callable[[Database, Row], T]) -> T:
        """Call `read` in a transaction, with the row of a run that has saved some records."""

        def work(database: Database) -> tuple[T] | None:
            row = database.row(run_id)
            return (read(database, row),) if row and row.batches else None

        while (found := await self.transact(work, writes=False)) is None:
            await self.wait_until_saved(run_id)
        return found[0]

    def forget_removed(self, database: Database) -> None:
        """Drop from memory the text of runs that have been deleted."""
        self.transcripts.forget_removed(database)
        self.replays.clear()

    async def wait_until_stopped(self, run_id: str) -> None:
        """Wait until a run is neither running nor queued, or has gone."""
        while True:
            row, status = await self.transact(partial(_row_and_status, run_id), writes=False)
            if row is None or status not in ("running", "queued"):
                return
            await self.poller.wait_for_change(row, is_running=status == "running")

    def _leases_on(self, run_id: str) -> list[Lease]:
        return list(self._leases_by_run.get(run_id, ()))

    def count_watcher(self, row: Row, change: int, *, is_finished: bool) -> None:
        """Add or remove a watch. The count in the store is not kept up once a run has finished."""
        self._watchers[row.run_id] += change
        if not self._watchers[row.run_id]:
            del self._watchers[row.run_id]
        if not (is_finished or self._is_closed):
            # If this session has the run, the count can wait for its next write or heartbeat.
            self.write_eventually(
                lambda database: database.count_watchers(row.number, change),
                is_urgent=self.lease_of(row) is None,
                flush=False,
            )

    def lease_of(self, row: Row) -> Lease | None:
        """The lease of the request that had the run when `row` was read, if it is one of ours."""
        return self._leases.get(Claim(row.run_id, row.owner or "", row.claim))

    def _heartbeat(self) -> Job | None:
        """Return a job that renews the session's leases. This is called in the store's thread."""
        # A request that has returned is left out even if its run could not be released. The lease
        # on that run then expires, and its running time stops growing.
        if not (live := self._leases.copy()):
            return None
        return Job(
            work=lambda database: database.renew(self._owner, live),
            writes=True,
            on_done=self._on_renewed,
        )

    def _on_renewed(self, job: Job) -> None:
        # A failed heartbeat stops no run. A run that cannot save finds that out at its next step.
        if job.error is None:
            for claim, lease in self._leases.items():
                lease.on_heartbeat(job.value.get(claim), self._watchers[claim.run_id])


def _new_reports(database: Database) -> Reports:
    try:
        return Reports()
    except OSError as error:
        database.close()
        raise StoreError(f"cannot open the store: {error.strerror}") from None


def _row_and_status(run_id: str, database: Database) -> tuple[Row | None, RunStatus | None]:
    row = database.row(run_id)
    return row, status_of(database, row) if row else None
