"""An open store, and the leases through which its requests write to their runs.

`Store` makes a `StoreSession` each time that it opens. The session is one owner in the sense of
`ownership.py`. It has the thread that runs its transactions, and it renews the leases on all its
runs. Each stored request gets a `Lease`, which groups the request's records into batches, and tells
the request if the run has been cancelled or taken over.
"""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar, cast

import trio

from .._types.errors import StoreError
from .accounts import AccountQueue
from .database import Batch, Claim, Database, Progress, StoredStatus
from .inbox import Inbox
from .ownership import holding, new_owner
from .thread import (
    MIN_WAIT_SECONDS,
    NO_ANSWER,
    DatabaseExecutor,
    DatabaseThread,
    Done,
    InlineExecutor,
    Job,
    Waiter,
    is_stalled,
)
from .transcripts import TranscriptCache

T = TypeVar("T")

# How long closing waits for unfinished writes. The thread continues with them afterwards.
_CLOSING_SECONDS = 1.0

_TAKEN_OVER = "another owner has taken the run over"


class StoreSession:
    """A store while it is open. It belongs to one Trio run."""

    def __init__(self, database: Database, *, is_in_memory: bool) -> None:
        self.is_in_memory = is_in_memory
        # Use this only inside a transaction.
        self.transcripts = TranscriptCache()
        self._is_closed = False
        self._owner = new_owner()
        self._claim_numbers = itertools.count(1)
        self._leases: dict[Claim, Lease] = {}
        inbox = None if is_in_memory else _new_inbox(database)
        self._executor: DatabaseExecutor = (
            DatabaseThread(database, self._heartbeat, inbox) if inbox else InlineExecutor(database)
        )
        self._waiter = Waiter(self._executor, inbox)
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
        self, work: Callable[[Database], object], *, is_urgent: bool = True
    ) -> None:
        """Run `work` in the background, and retry it for as long as the store is open."""
        job = Job(
            work=work,
            writes=True,
            on_done=lambda job: None,
            retry_until_done=True,
            is_urgent=is_urgent,
        )
        self._executor.submit(job)

    @asynccontextmanager
    async def lease(self, run_id: str) -> AsyncIterator[Lease]:
        """Yield a lease that has not claimed its run yet. Leaving the block releases the run."""
        claim = Claim(run_id, self._owner, next(self._claim_numbers))
        lease = self._leases[claim] = Lease(self._executor, self._waiter, claim)
        with holding(claim):
            try:
                yield lease
            finally:
                del self._leases[claim]
                await lease.release(None, by=0.0)
                lease.clear_callbacks()

    def notify_cancelled(self, run_id: str) -> None:
        """If this session has the cancelled run, stop it now and not at the next heartbeat."""
        for claim, lease in self._leases.items():
            if claim.run_id == run_id:
                lease.update_status("finished")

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
                lease.update_status(job.value.get(claim))


class Lease:
    """One request's claim on its run, and the records that are on their way to the database.

    One batch is in flight at a time. Records that are added meanwhile form the next batch.
    """

    def __init__(self, executor: DatabaseExecutor, waiter: Waiter, claim: Claim) -> None:
        self.claim = claim
        # Why the run can no longer be saved, if it cannot.
        self.failure: str | None = None
        # Whether someone has cancelled the run in the store.
        self.is_cancelled = False
        self._executor, self._waiter = executor, waiter
        self._may_be_claimed = self._is_held = self._is_released = False
        self._on_stop: Callable[[], None] = lambda: None
        self._get_progress: Callable[[], Progress] | None = None
        # Creates the run's row if it is missing. It is set until the first batch has been saved.
        self._create_row: Callable[[Database], object] | None = None
        self._unsent: list[bytes] = []
        self._unsent_files: dict[str, bytes] = {}
        # Batches that have been sent and are not known to be on disk. There is at most one, until
        # `release` adds the last.
        self._in_flight: list[Batch] = []
        # How many of the run's batches are on disk, and how many the request has asked to save.
        self._saved_count = self._wanted_count = 0
        # Wakes `save`. It is replaced after each batch that is saved.
        self._changed = Done()

    def expect_claim(self) -> None:
        """Call this before claiming the run, so that it is released even if the reply is lost."""
        self._may_be_claimed = True

    def expect_no_claim(self) -> None:
        """Call this if the claim has certainly not been made, so that nothing has to be written."""
        self._may_be_claimed = False

    def hold(self, batches: int) -> None:
        """Call this once the claim is granted, with the number of batches that the run has."""
        self._is_held, self._saved_count, self._wanted_count = True, batches, batches

    def claim_with_first_batch(self, create_row: Callable[[Database], object]) -> None:
        """Create the run's row together with its first batch, which takes one commit fewer.

        This is only for a run with a newly generated id, which nobody else can be claiming.
        """
        run_id = self.claim.run_id
        self._is_held = True
        self._create_row = lambda database: database.row(run_id) or create_row(database)

    def claim_with_next_write(self) -> None:
        """After `claim_with_first_batch`, create the row with the store's next write of any kind.

        This is for a write that needs the row and may come before the first batch.
        """

        def on_done(job: Job) -> None:
            if job.error is not None and not self._is_released:
                self.fail(str(job.error))

        if create := self._create_row:
            job = Job(work=create, writes=True, flush=False, is_urgent=False, on_done=on_done)
            self._executor.submit(job)

    def set_callbacks(
        self, on_stop: Callable[[], None], get_progress: Callable[[], Progress]
    ) -> None:
        """`on_stop` is called on a failure or a cancellation, and `get_progress` for each batch."""
        self._on_stop, self._get_progress = on_stop, get_progress
        if self.failure or self.is_cancelled:
            on_stop()

    def clear_callbacks(self) -> None:
        """The callbacks refer to this lease, and that cycle would keep the transcript in memory."""
        self._on_stop, self._get_progress = lambda: None, None

    def fail(self, why: str) -> None:
        """Stop the request because the store has failed. Only the first reason is kept."""
        if self.failure is None:
            self.failure = why
            self._on_stop()
            self._changed.set()

    def is_stalled(self) -> bool:
        """Whether a batch is waiting for a database that is making no progress."""
        return bool(self._in_flight) and is_stalled(self._executor)

    def update_status(self, status: StoredStatus | None) -> None:
        """React to the run's status in the store. `None` means that the claim has been replaced."""
        if not self._is_held or self._create_row or self._is_released:
            return
        if status is None:
            self.fail(_TAKEN_OVER)
        elif status == "finished":
            self._note_cancellation()

    def add(self, record: bytes) -> None:
        """Buffer an encoded record for the next batch."""
        if self._is_held and not self._is_released:
            self._unsent.append(record)

    def add_files(self, files: Mapping[str, bytes]) -> None:
        """Buffer the attachments that the next record refers to, by digest."""
        self._unsent_files |= files

    def save_soon(self) -> None:
        """Start saving the buffered records, or do so as soon as the batch in flight is saved."""
        if self._unsent and self.failure is None:
            self._wanted_count = self._saved_count + len(self._in_flight) + 1
            if not self._in_flight:
                self._send_batch()

    async def save(self) -> bool:
        """Wait until all the records so far are on disk. Returns `False` if that has failed."""
        self.save_soon()
        wanted = self._wanted_count
        while self._saved_count < wanted and self.failure is None and not self._is_released:
            await self._waiter.wait(changed := self._changed)
            if not changed.is_set:
                self.fail(NO_ANSWER)
        return self.failure is None and not self._is_released

    async def release(self, progress: Progress | None, *, by: float) -> str | None:
        """Release the run, and return the failure, if any.

        With `progress`, the remaining records are saved in the same transaction. That includes a
        batch that failed earlier.

        This waits until the deadline `by`. Even if it is cancelled or late, it waits for
        `MIN_WAIT_SECONDS`, unless the store has stalled already. The write is retried for as long
        as the store is open, so a busy store may commit it after the request has returned.
        """
        if self._is_released or not (self._is_held or self._may_be_claimed):
            return self.failure
        was_stalled = self.is_stalled()
        if self._unsent:
            self._seal_batch()
        self._is_released, done = True, Done()
        self._changed.set()
        append = self._append_work(progress) if progress and self._in_flight else None
        job = Job(
            work=partial(_append_and_release, self.claim, append),
            writes=True,
            batches=self._in_flight.copy() if append else [],
            on_done=done.set,
            retry_until_done=True,
        )
        self._executor.submit(job)
        if not self._is_held:
            return self.failure
        if not was_stalled:
            with trio.move_on_after(MIN_WAIT_SECONDS, shield=True):
                await self._waiter.sleep(done)
        if not done.is_set and trio.current_time() < by:
            await self._waiter.wait(done, by=by)
        if not done.is_set:
            # The request is out of time. If the store is merely busy, it will still make the write,
            # so we report no failure. Nor do we if the run was cancelled in the store, since the
            # row then says how the run ended, however slow the store is now.
            has_hung = is_stalled(self._executor) and not self.is_cancelled
            return self.failure or (NO_ANSWER if has_hung else None)
        if job.error is not None:
            return str(job.error)
        if progress and job.value == "finished" and progress.stored_status != "finished":
            self._note_cancellation()
        return _TAKEN_OVER if append and job.value is None else None

    def _note_cancellation(self) -> None:
        if not self.is_cancelled:
            self.is_cancelled = True
            self._on_stop()

    def _seal_batch(self) -> None:
        """Move the buffered records and attachments into a new batch in flight."""
        data, self._unsent = b"\n".join(self._unsent), []
        files, self._unsent_files = tuple(self._unsent_files.items()), {}
        position = self._saved_count + len(self._in_flight)
        self._in_flight.append(Batch(position, data, zlib.crc32(data), files))

    def _send_batch(self) -> None:
        assert self._get_progress is not None
        self._seal_batch()
        work = self._append_work(self._get_progress())
        batches = self._in_flight.copy()
        self._executor.submit(Job(work=work, writes=True, batches=batches, on_done=self._on_saved))

    def _append_work(self, progress: Progress) -> Callable[[Database], StoredStatus | None]:
        """Return a function that saves the batches in flight, and is safe to run more than once."""
        # The function runs in the store's thread, so it must not read this lease's fields.
        claim, batches, create_row = self.claim, self._in_flight.copy(), self._create_row

        def append(database: Database) -> StoredStatus | None:
            if create_row is not None:
                create_row(database)
            return database.append(claim, batches, progress)

        return append

    def _on_saved(self, job: Job) -> None:
        if self._is_released:
            return
        if job.error is not None:
            self.fail(str(job.error))
            return
        self._create_row = None
        self.update_status(job.value)
        self._saved_count, self._in_flight = self._saved_count + 1, []
        changed, self._changed = self._changed, Done()
        changed.set()
        if self._saved_count < self._wanted_count and self.failure is None:
            self._send_batch()


def _new_inbox(database: Database) -> Inbox:
    try:
        return Inbox()
    except OSError as error:
        database.close()
        raise StoreError(f"cannot open the store: {error.strerror}") from None


def _append_and_release(
    claim: Claim, append: Callable[[Database], StoredStatus | None] | None, database: Database
) -> StoredStatus | None:
    status = append(database) if append else None
    database.release(claim)
    return status
