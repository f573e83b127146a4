"""Puts one watched database under every process's `Store`, with that process's latency.

`Disk` sees each transaction as it happens, and so knows the true order of what the processes do.
`SlowExecutor` delays a job on its way there and again on its way back, which leaves room for
another process to act between a commit and the moment when its owner hears of it.
"""

from collections import deque
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import trio

from hercules_trio._run import records
from hercules_trio._store.encoding import ENTRY_DECODER
from hercules_trio._store.lease import Lease
from hercules_trio._store.ownership import new_owner
from hercules_trio._store.sqlite import SQLite
from hercules_trio._store.thread import InlineExecutor
from hercules_trio._types.errors import StoreError
from tests.simulation.conversations import check_store
from tests.simulation.conversations.world import PROCESS, WORLD
from tests.simulation.stored.disk import Clock


class Disk(SQLite):
    """The database. It keeps each `Turn` up to date with what has been saved."""

    def __init__(self, world):
        super().__init__(":memory:")
        self.world = world

    def create(self, claim, key, after, conversation=None, metadata=None):
        check_store.turn_is_created(self.world, self.world.turns[claim.run_id], after)
        super().create(claim, key, after, conversation, metadata)
        self._note_claim(claim)

    def take(self, claim):
        super().take(claim)
        self._note_claim(claim)

    def _note_claim(self, claim):
        turn = self.world.turns[claim.run_id]
        # A process that has drained gives a new claim up at once, and its release may be late.
        is_given_up = turn.is_running() and turn.owner.drain_seconds is not None
        is_given_up = is_given_up and (turn.saved_at or 0) < turn.claimed_at
        is_free = is_given_up or not turn.is_running()
        self.world.expect(is_free, "a run was taken from a live owner", turn)
        turn.owner, turn.claimed_at = self.world.owners[claim.owner], Clock.time()
        turn.claims += 1
        for call in turn.calls:
            call.was_answered_at_claim = call.is_answer_saved
        self.world.note("  claimed", turn, "in", turn.owner)
        self.world.notify()

    def release(self, claim):
        row = self.row(claim.run_id)
        super().release(claim)
        if row and (row.owner, row.claim) == (claim.owner, claim.number):
            self.world.turns[claim.run_id].owner = None
            self.world.notify()

    def finish(self, run_id, *, disown):
        turn = self.world.turns[run_id]
        if not turn.is_finished():
            check_store.turn_is_cancelled(self.world, turn)
            turn.is_cancelled = True
        super().finish(run_id, disown=disown)
        self.world.notify()

    def append(self, claim, batches, progress):
        world, turn, row = self.world, self.world.turns[claim.run_id], self.row(claim.run_id)
        if (signals := super().append(claim, batches, progress)) is None:
            return None
        if turn.status is None:
            world.saved_turns.append(turn)
        for batch in batches:
            world.expect_no_secret(batch.data, "a record")
            if batch.position >= row.batches:
                for entry in ENTRY_DECODER.decode_lines(batch.data):
                    self._read(turn, *entry)
        turn.status, turn.stop_reason = progress.stored_status, progress.stop_reason
        turn.saved_at = Clock.time()
        if turn.status == "paused":
            check_store.pause_is_saved(world, turn, progress.summary)
        world.notify()
        return signals

    def _read(self, turn, number, record):
        self.world.note("  saved", turn, number, type(record).__name__)
        turn.saved[type(record)] += number == 0
        match record:
            case records.ModelCalled() if number == 0:
                turn.due = turn.inbox.copy()
                turn.is_denial_due = turn.has_denial_in_inbox or turn.has_denial_below
                turn.model_step = record.step
            case records.WorkEnded(waiting=records.Waiting(id=pending_id)):
                self._call(turn, pending_id).is_wait_saved = True
            case records.CallAnswered():
                self._call(turn, record.id).is_answer_saved = True
            case records.RunEnded() if number == 0:
                turn.ending = None
            case records.RunEnded() if record.ending.reason == "blocked":
                turn.has_denial_below = True

    def _call(self, turn, pending_id):
        return next(call for call in turn.calls if call.pending_id == pending_id)

    def add_to_inbox(self, row, item):
        super().add_to_inbox(row, item)
        world, turn = self.world, self.world.turns[row.run_id]
        world.expect_no_secret(item.data, "an inbox")
        _, record = ENTRY_DECODER.decode(item.data)
        world.note("  inbox of", turn, "gets", type(record).__name__)
        match record:
            case records.MessageArrived():
                check_store.message_is_added(world, turn, record.text)
            case records.Blocked():
                turn.has_denial_in_inbox = True
            case records.CallAnswered():
                check_store.answer_is_added(world, self._call(turn, record.id))

    def save_draft(self, claim, draft):
        self.world.expect_no_secret(draft, "a draft")
        super().save_draft(claim, draft)


class SlowExecutor:
    """Stands in for `DatabaseThread`. Once its process is dead, no job reaches the database."""

    def __init__(self, database):
        self._direct, self._process = InlineExecutor(database), PROCESS.get()
        self._queue = deque()

    def submit(self, job):
        self._later(self._run, job)

    def stalled_for(self):
        return 0

    async def close(self):
        await trio.sleep(2 * (self._process.latency or 0))

    def _run(self, job):
        on_done, job.on_done = job.on_done, lambda job: None
        if not self._process.is_dead:
            self._direct.submit(job)
            if job.writes:
                self._process.tick("write")
        job.on_done = on_done
        self._later(self._report, job)

    def _report(self, job):
        if self._process.is_dead:
            job.error = StoreError("the process has crashed")
        job.on_done(job)

    def _later(self, function, job):
        if self._process.latency is None:
            return function(job)
        self._queue.append((Clock.time() + self._process.latency, function, job))
        if len(self._queue) == 1:
            self._process.world.spawn(self._serve)

    async def _serve(self):
        while self._queue:
            due, function, job = self._queue[0]
            await trio.sleep_until(due)
            function(job)
            self._queue.popleft()


class WatchedLease(Lease):
    """Tells its process of each record that the runtime hands over, before that is saved."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._process = WORLD.get().owners[self.claim.owner]
        self._process.leases.append(self)
        self._process.has_leases.set()

    def add(self, record):
        count = len(self._unsent)
        super().add(record)
        if len(self._unsent) > count and not self._process.is_dead:
            self._process.on_record(self.claim.run_id, *ENTRY_DECODER.decode(record))

    def clear_callbacks(self):
        super().clear_callbacks()
        self._process.leases.remove(self)

    def save_some(self):
        """Save a random number of the buffered records, so that a crash can follow any of them."""
        world = self._process.world
        lines = [line for line in self._unsent if not line.startswith(b'[0,["RunEnded"')]
        count = world.dice.pick((len(lines), world.dice.pick(range(len(lines) + 1))))
        if count and self._get_progress:
            unsent, self._unsent = self._unsent, lines[:count]
            self._seal_batch()
            self._unsent = unsent
            with world.disk.transaction(writes=True):
                self._append_work(self._get_progress())(world.disk)
            self._in_flight.pop()


class _BackgroundLogger:
    """A request in the background has no caller, so it can only log what went wrong."""

    @staticmethod
    def error(*words, exc_info=None):
        WORLD.get().expect(PROCESS.get().is_dead, "a background request failed", words, exc_info)

    warning = error


def _new_owner():
    """A dead owner on this machine is noticed at once, and one elsewhere when its lease expires."""
    process = PROCESS.get()
    name = f"{process.number} 1 elsewhere" if process.is_elsewhere else new_owner()
    process.world.owners[name] = process
    return name


_STAND_INS = {
    "_store.store.SQLite": lambda path, on_migration: WORLD.get().disk,
    "_store.session.InlineExecutor": SlowExecutor,
    "_store.session.Lease": WatchedLease,
    "_store.session.new_owner": _new_owner,
    "_agent.background.logger": _BackgroundLogger,
    "_store.sqlite.time": Clock,
    "_store.decisions.time": Clock,
    "_store.conversations.time": Clock,
    "_run.approval.time": Clock,
    "_run.user_code.time": Clock,
}


@contextmanager
def simulated_store():
    with ExitStack() as stack:
        for name, stand_in in _STAND_INS.items():
            stack.enter_context(patch(f"hercules_trio.{name}", stand_in))
        yield
