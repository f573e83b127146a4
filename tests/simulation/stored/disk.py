"""Makes the in-memory database under the real `Store` slow, faulty, or cut off by a crash.

`simulated_store` patches these classes into the package. `WatchedLease` sees each record when the
runtime hands it over, `FaultyExecutor` delays or fails the transactions, and `Disk` sees which
records were really saved.
"""

import zlib
from collections import deque
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import trio

from hercules_trio._run import records
from hercules_trio._run.journal import Journal
from hercules_trio._run.state import TreeState
from hercules_trio._store.database import Batch, Progress
from hercules_trio._store.encoding import ENTRY_DECODER
from hercules_trio._store.session import Lease
from hercules_trio._store.sqlite import SQLite
from hercules_trio._store.thread import HEARTBEAT_SECONDS, InlineExecutor
from hercules_trio._types.errors import StoreError
from tests.simulation.stored import watched_accounts
from tests.simulation.stored.world import IS_NEIGHBOUR, WORLD, number_in, number_of


class Clock:
    """Stands in for the module `time`, so that heartbeats and expiry are on the virtual clock."""

    behind = 0

    @classmethod
    def time(cls):
        return trio.current_time() - cls.behind

    monotonic = time


class Disk(SQLite):
    """The database. It notes which steps are saved as begun, and which outcomes are saved."""

    def __init__(self, path):
        super().__init__(path)
        self.world = WORLD.get()
        self.tree, self.batch_count, self.written_at = TreeState(), 0, 0
        self.finished, self.records_of_process = set(), 0

    def append(self, claim, batches, progress):
        rest = super().append(claim, batches, progress)
        for batch in batches if rest and not IS_NEIGHBOUR.get() else ():
            if batch.position == self.batch_count:
                self.batch_count, self.written_at = self.batch_count + 1, Clock.time()
                for entry in ENTRY_DECODER.decode_lines(batch.data):
                    self.world.note("  saved", entry[0], type(entry[1]).__name__)
                    self._read(*entry)
                    records.fold([entry], onto=self.tree)
                    self.records_of_process += 1
        return rest

    def _read(self, number, record):
        if isinstance(record, records.RunBegan | records.RunResumed):
            run = record if isinstance(record, records.RunBegan) else self.tree.runs[number]
            begun = self.world.tasks[number_of(run.request.text)]
            begun.saved_accounts = begun.accounts
        if isinstance(record, records.RunBegan | records.RunForgotten):
            return
        run, saved_starts = self.tree.runs[number], self.world.process.saved_starts
        task = number_of(run.request.text)
        match record:
            case records.ModelCalled():
                saved_starts["model", task] += 1
            case records.WorkBegan(kind="handler"):
                saved_starts["handler", task] += 1
            case records.WorkBegan(slot=None):
                saved_starts[record.kind, number_in(record.direct_call.arguments)] += 1
            case records.WorkBegan():
                saved_starts[record.kind, (task, run.round[record.slot].request.id)] += 1
            case records.ModelReplied(message=message):
                self.finished.add(message.content)
            case records.ModelFailed():
                self.finished.add(record.written)
            case records.HandlerAnswered():
                self.finished.add(record.text)
            case records.Flagged():
                self.finished.add("flag")
            case records.WorkEnded(outcome="ok" | "error" | "overran"):
                if call := self.tree.open_steps[record.step].call:
                    self.finished.add((task, call.request.id))

    def fail(self, process):
        """Record that the process can no longer write, and save its last heartbeat.

        A store in memory has no heartbeats, so this writes the last one that a file would have had.
        """
        if process.broke_at > Clock.time():
            process.broke_at = Clock.time()
            Clock.behind = Clock.time() % HEARTBEAT_SECONDS
            try:
                if process.claim and Clock.time() > self.written_at:
                    with self.transaction(writes=True):
                        self.renew(process.claim.owner, [process.claim])
            finally:
                Clock.behind = 0

    def crash(self, process):
        """Save a random number of the records that were still queued, as one last batch."""
        self.fail(process)
        lines = process.records[self.records_of_process :]
        # The run's end is saved only together with its new status.
        if lines and _ends_the_run(lines[-1]):
            lines.pop()
        count = self.world.dice.pick((len(lines), self.world.dice.pick(range(len(lines) + 1))))
        row = self.row(self.world.run_id)
        if count and row and not process.store_fault:
            data = b"\n".join(lines[:count])
            with self.transaction(writes=True):
                batch = Batch(row.batches, data, zlib.crc32(data))
                self.append(
                    process.claim, [batch], Progress("interrupted", row.summary, row.seconds)
                )


class FaultyExecutor:
    """Stands in for `DatabaseThread`. It runs jobs in order, with the planned delay and faults."""

    def __init__(self, database):
        self._direct, self._process, self._queue = (
            InlineExecutor(database),
            WORLD.get().process,
            deque(),
        )
        self._hung_at = None

    def submit(self, job):
        if self._process is None:
            self._direct.submit(job)
        elif self._process.latency is None:
            self._do(job)
        else:
            self._queue.append((Clock.time() + self._process.latency, job))
            if len(self._queue) == 1:
                self._process.nursery.start_soon(self._serve)

    def stalled_for(self):
        return 0 if self._hung_at is None else Clock.time() - self._hung_at

    async def close(self):
        await self._direct.close()

    async def _serve(self):
        # As in `DatabaseThread`, a job takes no longer because others are queued before it.
        while self._queue:
            due, job = self._queue[0]
            await trio.sleep_until(due)
            self._do(job)
            self._queue.popleft()

    def _do(self, job):
        process, on_done = self._process, job.on_done
        fault = "fails" if process.is_dead else process.store_fault
        if fault == "hangs":
            # As in `DatabaseThread`, the stall is measured from when the job started.
            if self._hung_at is None:
                self._hung_at = Clock.time() - (process.latency or 0)
            return
        # The real store retries a settlement until it succeeds, so one failure cannot lose it.
        is_retried = fault == "fails once" and watched_accounts.is_settlement(job)
        if fault in (None, "fails once, after writing") or is_retried:
            job.on_done = lambda job: None
            self._direct.submit(job)
            process.tick("job")
        if fault or process.is_dead:
            job.error = StoreError("the disk is full")
        if fault and fault != "fails":
            process.store_fault = None
        on_done(job)


class WatchedLease(Lease):
    """Keeps each record that the runtime hands to the store, whether or not it gets saved."""

    def add(self, record):
        super().add(record)
        process = WORLD.get().process
        # The runtime adds the run's last record again after it has been saved. Count it once.
        if process.records and _ends_the_run(process.records[-1]):
            return
        process.records.append(record)
        process.claim, process.last_record_at = self.claim, trio.current_time()
        process.world.run_id = self.claim.run_id
        process.tick("record")


def _ends_the_run(record):
    return record.startswith(b'[0,["RunEnded"')


def _disk(path, on_migration):
    """Return the one database that all the processes of a case share."""
    world = WORLD.get()
    world.disk = world.disk or Disk(path)
    return world.disk


def _unless_neighbour(stand_in, real):
    """Return a factory that builds `real` for the neighbour, and `stand_in` for other processes."""
    return lambda *arguments: (real if IS_NEIGHBOUR.get() else stand_in)(*arguments)


def _journal(tree, *arguments, **settings):
    if not IS_NEIGHBOUR.get():
        WORLD.get().process.tree = tree
    return Journal(tree, *arguments, **settings)


_STAND_INS = {
    "_store.store.SQLite": _disk,
    "_store.session.InlineExecutor": _unless_neighbour(FaultyExecutor, InlineExecutor),
    "_store.session.Lease": _unless_neighbour(WatchedLease, Lease),
    "_agent.stored.Journal": _journal,
    "_store.sqlite.time": Clock,
    "_store.decisions.time": Clock,
    "_run.approval.time": Clock,
    **watched_accounts.STAND_INS,
}


@contextmanager
def simulated_store():
    with ExitStack() as stack:
        for name, stand_in in _STAND_INS.items():
            stack.enter_context(patch(f"hercules_trio.{name}", stand_in))
        yield
