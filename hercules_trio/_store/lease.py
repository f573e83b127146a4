"""`Lease`: how one request writes to its run, and learns what others have done to that run.

It groups the request's records into batches. The reply to each write, and to each heartbeat of the
session, says whether the run has been cancelled or taken over, whether something has been sent to
its inbox, and whether anyone is watching it.
"""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

import trio

from .._run.journal import UnreadInbox
from .database import Batch, Claim, Database, Progress, Row, Signals, StoredStatus
from .encoding import as_stored
from .thread import (
    MIN_WAIT_SECONDS,
    NO_ANSWER,
    DatabaseExecutor,
    Done,
    Job,
    Waiter,
    is_stalled,
)

_TAKEN_OVER = "another owner has taken the run over, or it has been deleted"
# A watcher reads a larger batch from the store, so that no run keeps much in memory twice.
_MOST_KEPT_BYTES = 2**14

# The step of a model call that has not ended, and the text that it has written.
Draft = tuple[int, str]


class _Reply(NamedTuple):
    """What a write has found."""

    # This is `None` if the claim has been replaced.
    signals: Signals | None
    # The items of the inbox that the lease did not have when the write was submitted.
    inbox: list[Batch]
    # Whether `release` has written nothing, because of those items.
    is_refused: bool = False


class Lease:
    """One request's claim on its run, and the records that are on their way to the database.

    One batch is in flight at a time. Records that are added meanwhile form the next batch.
    `on_change` is called with the run's id after each write, and when a reply's text begins.
    """

    def __init__(
        self,
        executor: DatabaseExecutor,
        waiter: Waiter,
        claim: Claim,
        on_change: Callable[[str], None],
    ) -> None:
        self.claim = claim
        # Why the run can no longer be saved, if it cannot.
        self.failure: str | None = None
        # Whether someone has cancelled the run in the store.
        self.is_cancelled = False
        # The items of the inbox that the request has yet to take, and the position of the next.
        self.inbox: deque[Batch] = deque()
        self._inbox_count = 0
        self._executor, self._waiter, self._on_change = executor, waiter, on_change
        self._may_be_claimed = self._is_held = self._is_released = False
        self._on_stop: Callable[[], None] = lambda: None
        self._get_progress: Callable[[], Progress] | None = None
        self._get_draft: Callable[[], Draft | None] | None = None
        self._saved_draft: Draft | None = None
        # Creates the run's row if it is missing. It is set until the first batch has been saved.
        self._create_row: Callable[[Database], object] | None = None
        self._unsent: list[bytes] = []
        self._unsent_files: dict[str, bytes] = {}
        # Batches that have been sent and are not known to be on disk. There is at most one, until
        # `release` adds the last.
        self._in_flight: list[Batch] = []
        # How many of the run's batches are on disk, and how many the request has asked to save.
        self._saved_count = self._wanted_count = 0
        # The batch that was saved last, which a watcher in this process need not read back.
        self._last_saved: Batch | None = None
        # Wakes `save`. It is replaced after each batch that is saved.
        self._changed = Done()

    def expect_claim(self) -> None:
        """Call this before claiming the run, so that it is released even if the reply is lost."""
        self._may_be_claimed = True

    def expect_no_claim(self) -> None:
        """Call this if the claim has certainly not been made, so that nothing has to be written."""
        self._may_be_claimed = False

    def hold(self, row: Row | None = None) -> None:
        """Call this once the claim is granted, with the row that was read unless the run is new."""
        self._is_held = True
        if row is not None:
            self._saved_count = self._wanted_count = row.batches
            self._inbox_count = row.inbox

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
        self,
        on_stop: Callable[[], None],
        get_progress: Callable[[], Progress],
        get_draft: Callable[[], Draft | None],
    ) -> None:
        """`on_stop` is called on a failure or a cancellation, and `get_progress` for each batch.

        `get_draft` returns the text that the model is writing, if any.
        """
        self._on_stop, self._get_progress, self._get_draft = on_stop, get_progress, get_draft
        if self.failure or self.is_cancelled:
            on_stop()

    def clear_callbacks(self) -> None:
        """The callbacks refer to this lease, and that cycle would keep the transcript in memory."""
        self._on_stop, self._get_progress, self._get_draft = lambda: None, None, None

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

    def on_heartbeat(self, signals: Signals | None, own_watchers: int) -> None:
        """`own_watchers` is the number of the run's watchers that read `draft` from memory."""
        self.update_status(signals and signals.stored_status)
        if signals is not None and signals.watchers > own_watchers:
            self._save_draft()
        if signals is not None and signals.inbox > self._inbox_count:
            self.fetch_inbox()

    def fetch_inbox(self) -> None:
        """Get new items now. Otherwise the next save gets them, and its step has to be redone."""

        def on_done(job: Job) -> None:
            if job.error is None and not self._is_released:
                self._receive(job.value)

        run_id, start = self.claim.run_id, self._inbox_count
        if self._is_held:
            self._executor.submit(
                Job(work=lambda it: it.inbox(run_id, start), writes=False, on_done=on_done)
            )

    def is_live(self) -> bool:
        """Whether this request is still running the run, as far as it knows."""
        return not (self._is_released or self.is_cancelled or self.failure)

    def is_at(self, row: Row) -> bool:
        """Whether this request is running the run, and has saved nothing since `row` was read."""
        return self.is_live() and self._saved_count <= row.batches

    def only_batch_since(self, row: Row) -> Batch | None:
        """The batch that is all the news since `row` was read, if it is still in memory."""
        batch = self._last_saved
        return batch if batch and batch.position == row.batches and self.is_live() else None

    def draft(self) -> Draft | None:
        return self._get_draft() if self._get_draft and not self._is_released else None

    def wake_watchers(self) -> None:
        self._on_change(self.claim.run_id)

    def _save_draft(self) -> None:
        """Save the unfinished text for watchers. The records will have it, so it may be lost."""
        if (text := self.draft()) and text != self._saved_draft:
            self._saved_draft, claim, draft = text, self.claim, as_stored(text)
            job = Job(
                work=lambda database: database.save_draft(claim, draft),
                writes=True,
                flush=False,
                on_done=lambda job: None,
            )
            self._executor.submit(job)

    def is_saving(self) -> bool:
        return bool(self._in_flight)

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

    async def release(
        self, progress: Progress | None, *, by: float, unless_unread: bool = False
    ) -> str | None:
        """Release the run, and return the failure, if any.

        With `progress`, the remaining records are saved in the same transaction. That includes a
        batch that failed earlier.

        This waits until the deadline `by`. Even if it is cancelled or late, it waits for
        `MIN_WAIT_SECONDS`, unless the store has stalled already. The write is retried for as long
        as the store is open, so a busy store may commit it after the request has returned.

        With `unless_unread`, this raises `UnreadInbox` if the inbox has items that the request has
        not taken. Nothing is then written, and the last record, which ends the run, is dropped.
        """
        if self._is_released or not (self._is_held or self._may_be_claimed):
            return self.failure
        unless_unread &= not (self._in_flight or self.failure or self.is_cancelled)
        if unless_unread and self.inbox:
            self._unsent.pop()
            raise UnreadInbox
        was_stalled, unsent = self.is_stalled(), (self._unsent, self._unsent_files)
        if self._unsent:
            self._seal_batch()
        self._is_released, done = True, Done()
        self._changed.set()
        append = self._append_work(progress) if progress and self._in_flight else None
        job = self._submit_release(append, done, may_refuse=unless_unread)
        if not self._is_held:
            return self.failure
        try:
            if not was_stalled:
                with trio.move_on_after(MIN_WAIT_SECONDS, shield=True):
                    await self._waiter.sleep(done)
            if not done.is_set and trio.current_time() < by:
                await self._waiter.wait(done, by=by)
            if done.is_set and job.error is None and job.value.is_refused:
                (self._unsent, self._unsent_files), self._in_flight = unsent, []
                self._unsent.pop()
                self._is_released, self._changed = False, Done()
                self._receive(job.value.inbox)
                raise UnreadInbox
        finally:
            # The request has stopped waiting, so it could not carry on after a refusal.
            is_settled = done.is_set and (job.error or not job.value.is_refused)
            if unless_unread and self._is_released and not is_settled:
                self._submit_release(append, Done(), may_refuse=False)
        if not done.is_set:
            # The request is out of time. If the store is merely busy, it will still make the write,
            # so we report no failure. Nor do we if the run was cancelled in the store, since the
            # row then says how the run ended, however slow the store is now.
            has_hung = is_stalled(self._executor) and not self.is_cancelled
            return self.failure or (NO_ANSWER if has_hung else None)
        if job.error is not None:
            return str(job.error)
        signals, inbox, _ = job.value
        self._receive(inbox)
        is_finished = signals is not None and signals.stored_status == "finished"
        if progress and is_finished and progress.stored_status != "finished":
            self._note_cancellation()
        return _TAKEN_OVER if append and signals is None else None

    def _submit_release(
        self, append: Callable[[Database], _Reply] | None, done: Done, *, may_refuse: bool
    ) -> Job:
        claim, count = self.claim, self._inbox_count

        def release(database: Database) -> _Reply:
            nonlocal may_refuse
            # Only the first attempt may refuse, because nobody waits for a retry.
            row, may_refuse = database.row(claim.run_id) if may_refuse else None, False
            is_ours = row is not None and (row.owner, row.claim) == (claim.owner, claim.number)
            if row and is_ours and row.inbox > count and row.stored_status != "finished":
                return _Reply(None, database.inbox(claim.run_id, count), is_refused=True)
            reply = append(database) if append else _Reply(None, [])
            database.release(claim)
            return reply

        def on_done(job: Job) -> None:
            done.set()
            self._on_change(claim.run_id)

        batches = self._in_flight.copy() if append else []
        job = Job(
            work=release, writes=True, batches=batches, on_done=on_done, retry_until_done=True
        )
        self._executor.submit(job)
        return job

    def _receive(self, items: list[Batch]) -> None:
        """Several jobs may have fetched the same items, so each is taken only at its position."""
        for item in items:
            if item.position == self._inbox_count:
                self.inbox.append(item)
                self._inbox_count += 1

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

    def _append_work(self, progress: Progress) -> Callable[[Database], _Reply]:
        """Return a function that saves the batches in flight, and is safe to run more than once."""
        # The function runs in the store's thread, so it must not read this lease's fields.
        claim, batches, create_row = self.claim, self._in_flight.copy(), self._create_row
        count = self._inbox_count

        def append(database: Database) -> _Reply:
            if create_row is not None:
                create_row(database)
            signals = database.append(claim, batches, progress)
            has_more = signals is not None and signals.inbox > count
            return _Reply(signals, database.inbox(claim.run_id, count) if has_more else [])

        return append

    def _on_saved(self, job: Job) -> None:
        if self._is_released:
            return
        if job.error is not None:
            self.fail(str(job.error))
            return
        self._create_row = None
        signals, inbox, _ = job.value
        self.update_status(signals and signals.stored_status)
        if inbox:
            self._receive(inbox)
        self.wake_watchers()
        batch = self._in_flight[0]
        self._last_saved = None if batch.files or len(batch.data) > _MOST_KEPT_BYTES else batch
        self._saved_count, self._in_flight = self._saved_count + 1, []
        changed, self._changed = self._changed, Done()
        changed.set()
        if self._saved_count < self._wanted_count and self.failure is None:
            self._send_batch()
