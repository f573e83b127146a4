"""`Watch`: follows a stored run, and gives its events as they are saved.

It reads the batches that it has not seen, and the draft of the text that is being written.
`_run/replay.py` turns those into numbered events. A watch has no task of its own: it reads only
when its caller wants an event that it does not have yet, so a slow caller holds nothing up.

If this process owns the run, a watch that keeps up takes the text and each saved batch from the
run's `Lease`. It then reads the store only when it begins and when the run stops.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import msgspec
import trio

from .._run.records import Entry, RunEnded
from .._run.replay import EventReplay
from .._types.details import RunStatus
from ..events import Event
from . import inbox
from .database import Database, Row
from .lease import Draft, Lease
from .ownership import status_of
from .saved import checking_fit, entries_in, missing_ending, read_entries
from .session import StoreSession

# How long after a crash or a deploy a watch waits for another process to resume the run.
RESUME_SECONDS = 60.0

_read_draft = msgspec.json.Decoder(Draft).decode


class _Update(NamedTuple):
    row: Row
    status: RunStatus | None
    entries: list[Entry]
    # The inbox is read only once the run has finished, when some of it may be left unread for good.
    inbox: list[inbox.Item]
    draft: Draft | None
    # Seconds since its last owner was seen.
    idle: float


class Watch:
    """What `Agent.watch` gives. Iterate over it for the events.

    Waiting for an event can be cancelled, and no event is lost.
    """

    def __init__(self, session: StoreSession, row: Row, after: int, *, follow: bool) -> None:
        self._session, self._run_id, self._number = session, row.run_id, row.number
        self._replay = EventReplay(row.run_id, after)
        self.events = self._replay.events
        # The run as it was last read, and when to stop waiting for it to change.
        self._last: _Update | None = None
        self._give_up_at = math.inf
        # The lease of this process that had the run when the store was last read.
        self._lease = self._live_lease(row)
        self._is_over = False
        self._reading = trio.Lock()
        self._follows = follow
        # A watch is counted among the run's watchers from its first wait until it is closed. One
        # whose opening was cancelled is never closed, and so must not have been counted.
        self._row, self._is_counted = row, False

    def close(self) -> None:
        was_counted, self._is_counted, self._is_over = self._is_counted, False, True
        if was_counted:
            row = self._last.row if self._last else self._row
            self._session.count_watcher(row, -1, is_finished=row.stored_status == "finished")

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        await self.wait()
        if not self.events:
            raise StopAsyncIteration
        return self.events.popleft()

    async def wait(self, offer_text: Callable[[], object] = lambda: None) -> None:
        """Wait until `events` has one, or until there will be no more.

        `offer_text` is called when text has been added from memory. If it empties `events`, the
        wait goes on, which saves waking this task for each piece. It must not raise.
        """
        is_open = self._follows and not self._is_over and self._row.stored_status != "finished"
        if is_open and not self._is_counted:
            self._is_counted = True
            self._session.count_watcher(self._row, 1, is_finished=False)
        async with self._reading:
            while not (self.events or self._is_over):
                if not await self._wait_for_news(offer_text):
                    await self._read_store()

    async def _wait_for_news(self, offer_text: Callable[[], object]) -> bool:
        """Wait until the run may have changed. Return whether the news was taken from memory."""
        last, lease, poller = self._last, self._lease, self._session.poller
        if last is None:
            return False
        if lease is None:
            with trio.move_on_at(self._give_up_at):
                await poller.wait_for_change(last.row, is_running=last.status == "running")
            return False
        if lease.is_at(last.row):
            take_text = partial(self._take_text, lease, last.row, offer_text)
            await poller.wait_until(last.row, take_text)
            if not self.events:
                # The lease has woken this task, perhaps for the first text of a reply.
                take_text()
            return True
        if batch := lease.only_batch_since(last.row):
            row = last.row._replace(batches=last.row.batches + 1)
            self._apply(last._replace(row=row, entries=entries_in(batch, row), draft=lease.draft()))
        return batch is not None

    def _take_text(self, lease: Lease, row: Row, offer_text: Callable[[], object]) -> bool:
        """Add the text that a run of this process has written, and say whether there is news."""
        if not lease.is_at(row):
            return True
        if draft := lease.draft():
            self._replay.add_draft(*draft)
        if self.events:
            offer_text()
        return bool(self.events)

    def _live_lease(self, row: Row) -> Lease | None:
        lease = self._session.lease_of(row)
        return lease if lease and lease.is_live() else None

    async def _read_store(self) -> None:
        before = self._lease if self._lease and self._lease.is_live() else None
        update = await self._session.transact(self._read, writes=False)
        if update is None:
            self._is_over = True
            return
        self._lease = self._live_lease(update.row) if update.status == "running" else None
        if self._lease is not None:
            update = update._replace(draft=self._lease.draft())
        elif before is not None and not before.is_live():
            # The run has stopped during the reading, so the next one must not wait for a poll.
            self._lease = before
        with checking_fit(update.row):
            self._apply(update)
        self._is_over |= not self._follows

    def _read(self, database: Database) -> _Update | None:
        """Return `None` if the run has been deleted."""
        row = database.row(self._run_id)
        if row is None or row.number != self._number:
            return None
        start = self._last.row.batches if self._last else 0
        entries: list[Entry] = []
        if row.batches > start:
            entries = read_entries(database, row, self._session.transcripts, start=start)
        status = status_of(database, row)
        draft = database.draft(row) if status == "running" else None
        return _Update(
            row,
            status,
            entries,
            inbox.read_all(database, row) if row.stored_status == "finished" else [],
            _read_draft(draft) if draft else None,
            idle=database.now() - max(row.updated_at, row.seen_at),
        )

    def _apply(self, update: _Update) -> None:
        replay, tree = self._replay, self._replay.tree
        for entry in update.entries:
            number, record = entry
            if number == 0 and isinstance(record, RunEnded) and record.ending.is_final:
                self._add_unread(update)
            replay.add(entry)
        # The records are not needed again, and may hold large attachments.
        self._last, self._give_up_at = update._replace(entries=[]), math.inf
        if update.draft is not None:
            replay.add_draft(*update.draft)
        if update.status != "running":
            replay.withdraw_draft()

        if update.status == "finished":
            self._add_unread(update)
            for entry in missing_ending(update.row, tree):
                replay.add(entry)
        if update.status == "interrupted" and update.row.stop_reason == "cancelled":
            self._give_up_at = trio.current_time() + RESUME_SECONDS - update.idle
            self._is_over = update.idle >= RESUME_SECONDS
        else:
            self._is_over = update.status not in ("running", "queued")

    def _add_unread(self, update: _Update) -> None:
        for item in update.inbox[self._replay.tree.inbox_read :]:
            self._replay.add(item)
