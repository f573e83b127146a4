"""Runs a store's transactions in a thread, so that the event loop never waits for the database.

An open store has one `DatabaseThread`. It does all the writes that are waiting in one transaction,
so concurrent requests share their commits. It also sends the heartbeats that renew the store's
leases and record its runs' running time.

A job's SQL costs little. Most of its cost is in switching between Trio's thread and this one, and
in flushing the commit to disk. A `Job` can avoid a switch with `is_urgent` or `otherwise`, and the
flush with `flush`. While many requests are using the store, the thread also waits a moment before
each transaction, so that more of them share it.

A call into the database cannot be cancelled, and may hang on a lock, a disk or a network. A task
therefore waits for its job with `Waiter`, which gives up if the thread stops making progress.
"""

import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import trio
from msgspec import Struct
from msgspec.structs import replace

from .._types.errors import RunInUse, StoreError
from .._util.errors import ConfigError
from .._util.log import logger
from .database import TIMEOUT_SECONDS, Batch, Database, RolledBack
from .reports import Reports

HEARTBEAT_SECONDS = 0.25
# A healthy store answers within this time, so even a request that has been stopped waits this long.
MIN_WAIT_SECONDS = 0.5
# A database that makes no progress for this long counts as hung. The extra second lets its own
# timeout come first, because that error says more.
MAX_STALL_SECONDS = TIMEOUT_SECONDS + 1
# How often `Waiter` wakes the waits that have no timeout yet. It must be below `MIN_WAIT_SECONDS`.
_WAKING_SECONDS = 0.25
# The store counts as busy for `_BUSY_ROUNDS` rounds after one with `_BUSY_JOBS` jobs, which a lone
# request never has. Each round then begins with this wait.
_BUSY_JOBS, _BUSY_ROUNDS, _COMMIT_DELAY_SECONDS = 4, 4, 0.001
# The interval between retries of a job that has `retry_until_done`.
_RETRY_SECONDS = 1.0
# How many times in all a write is tried if the database keeps rolling it back.
_MAX_ATTEMPTS = 3

NO_ANSWER = "the store did not answer in time: it may be locked, or its disk or server may hang"


class Job(Struct, eq=False, kw_only=True):
    """A function to run in a transaction, and then its `value` or `error`.

    `work` may refuse by raising `ConfigError` or `RunInUse`, but only before it has written
    anything, because the transaction is shared with other jobs and is still committed.
    """

    work: Callable[[Database], Any]
    writes: bool
    # Called in Trio's thread, after the transaction has ended.
    on_done: Callable[["Job"], None]
    # The batches that `work` will append, so that they can be uploaded before any lock is taken.
    batches: Sequence[Batch] = ()
    # For a read, what to write if `work` finds nothing and returns `None`. The write is a second
    # transaction, which runs with no return to Trio's thread in between, and gives the `value`.
    otherwise: Callable[[Database], Any] | None = None
    # Whether its commit must be on disk before it is reported. See `Database.transaction`.
    flush: bool = True
    # Whether to wake the thread. If not, the job waits for the next urgent job or heartbeat.
    is_urgent: bool = True
    # Whether to keep retrying for as long as the store is open. Only the first attempt is reported.
    retry_until_done: bool = False
    # A task that stops waiting clears this, so that the work is not done long afterwards.
    is_wanted: bool = True
    value: Any = None
    error: Exception | None = None

    def become_write(self) -> bool:
        """If the read found nothing, turn this job into its `otherwise` write and return `True`."""
        if self.otherwise is None or self.value is not None or self.error or not self.is_wanted:
            return False
        self.work, self.writes, self.otherwise = self.otherwise, True, None
        return True


class DatabaseExecutor(Protocol):
    """Runs jobs. Jobs that write are run in the order in which they were submitted."""

    def submit(self, job: Job) -> None: ...

    def stalled_for(self) -> float:
        """Seconds spent on work without progress. A long queue that keeps moving is not a stall."""

    async def close(self) -> None: ...


class DatabaseThread:
    """The executor for a file or a server. Its thread owns the connection, and closes it.

    The thread calls `heartbeat` at regular intervals, and runs the job that it returns. That does
    not involve Trio, so a process keeps its runs even while a tool blocks the event loop.
    """

    def __init__(
        self, database: Database, heartbeat: Callable[[], Job | None], reports: Reports
    ) -> None:
        self._database, self._reports = database, reports
        self._heartbeat = heartbeat
        self._jobs: deque[Job] = deque()
        # Each item wakes the thread, and `True` tells it to end.
        self._wake_ups: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._closed = trio.Event()
        self._to_retry: list[Job] = []
        self._next_retry = 0.0
        # When the database last made progress, or was given work after being idle. `None` if idle.
        self._progress_at: float | None = None
        database.report_progress_to(self._note_progress)
        # It is a daemon, because a disk that hangs must not keep the process from exiting.
        threading.Thread(target=self._serve, name="hercules-trio store", daemon=True).start()

    def submit(self, job: Job) -> None:
        self._jobs.append(job)
        if job.is_urgent:
            self._wake_ups.put(False)

    def stalled_for(self) -> float:
        progress_at = self._progress_at
        return 0.0 if progress_at is None else time.monotonic() - progress_at

    async def close(self) -> None:
        """Wait for the thread to finish its jobs. If this is cancelled, the thread carries on."""
        self._wake_ups.put(True)
        await self._closed.wait()

    def _serve(self) -> None:
        next_heartbeat, is_closing = time.monotonic() + HEARTBEAT_SECONDS, False
        busy_rounds = 0
        try:
            while not is_closing:
                is_closing = self._sleep(until=next_heartbeat, is_busy=busy_rounds > 0)
                jobs = [self._jobs.popleft() for _ in range(len(self._jobs))]
                busy_rounds = _BUSY_ROUNDS if len(jobs) >= _BUSY_JOBS else busy_rounds - 1
                if time.monotonic() >= next_heartbeat:
                    next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS
                    if heartbeat := self._heartbeat():
                        jobs.append(heartbeat)
                # Also retry before any read. The reader may be about to resume a run, and should
                # find all the records that the run has made.
                if self._to_retry and (
                    time.monotonic() >= self._next_retry or not all(job.writes for job in jobs)
                ):
                    self._retry_failed_jobs()
                self._run_jobs(jobs)
            self._retry_failed_jobs()
        finally:
            self._database.close()
            self._reports.close(then=self._closed.set)

    def _sleep(self, *, until: float, is_busy: bool) -> bool:
        """Wait to be woken, and return whether the store is closing."""
        try:
            is_closing = self._wake_ups.get(timeout=max(0.0, until - time.monotonic()))
        except queue.Empty:
            return False
        if is_busy:
            time.sleep(_COMMIT_DELAY_SECONDS)
        while not self._wake_ups.empty():
            is_closing |= self._wake_ups.get()
        return is_closing

    def _retry_failed_jobs(self) -> None:
        """Retry each job on its own, so that one too large for the disk blocks no other."""
        while self._to_retry:
            job = self._to_retry.pop(0)
            self._run_timed([job], writes=True)
            if job.error:
                self._to_retry.append(job)
                break
        self._next_retry = time.monotonic() + _RETRY_SECONDS

    def _run_jobs(self, jobs: list[Job]) -> None:
        """Run all the writes in one transaction, and then each read in its own.

        The reads that come before a write only look one run up, and so share a transaction too.
        """
        if writing := [job for job in jobs if job.writes]:
            self._run_timed(writing, writes=True)
            for job in writing:
                if job.error and job.retry_until_done:
                    # Retry a copy, since Trio's thread has yet to read this job's error.
                    if not self._to_retry:
                        self._next_retry = time.monotonic() + _RETRY_SECONDS
                    self._to_retry.append(replace(job, error=None))
            self._reports.put(partial(_report, writing))
        if len(writing) == len(jobs):
            return
        next_writes, lookups = [], [job for job in jobs if job.otherwise is not None]
        if is_shared := len(lookups) > 1:
            self._run_timed(lookups, writes=False)
        for job in [job for job in jobs if not job.writes]:
            # One damaged run fails the whole of a shared transaction.
            if not (is_shared and job.otherwise) or isinstance(job.error, StoreError):
                self._run_timed([job], writes=False)
            if job.become_write():
                next_writes.append(job)
            else:
                self._reports.put(partial(_report, [job]))
        self._run_jobs(next_writes)

    def _run_timed(self, jobs: list[Job], *, writes: bool) -> None:
        """Run a transaction, and keep track of time for `stalled_for`."""
        began = time.monotonic()
        self._progress_at = self._progress_at or began
        is_done = _transact(self._database, jobs, writes=writes, on_progress=self._note_progress)
        # A quick failure shows that the database responds. A failure after a long wait for a lock
        # does not, so the stall continues into the next transaction.
        if is_done or time.monotonic() - began < HEARTBEAT_SECONDS:
            self._progress_at = None

    def _note_progress(self) -> None:
        self._progress_at = time.monotonic()


class InlineExecutor(Struct):
    """The executor for a database in memory, which never waits for a disk or a lock.

    It uses no thread, because Trio's virtual clock would jump ahead while a task waited for one.
    """

    _database: Database

    def submit(self, job: Job) -> None:
        _transact(self._database, [job], writes=job.writes)
        if job.become_write():
            _transact(self._database, [job], writes=True)
        job.on_done(job)

    def stalled_for(self) -> float:
        return 0.0

    async def close(self) -> None:
        await trio.lowlevel.checkpoint()


def is_stalled(executor: DatabaseExecutor) -> bool:
    """Whether the database is taking unusually long. It may yet recover."""
    return executor.stalled_for() > MIN_WAIT_SECONDS / 2


class Done:
    """Like `trio.Event`, except that its waiters can also be woken without setting it."""

    __slots__ = ("is_set", "reports", "woken")

    def __init__(self) -> None:
        self.is_set, self.woken = False, trio.Event()
        # Set while a waiter is in `Reports.listen`, where setting `woken` would not wake it.
        self.reports: Reports | None = None

    def set(self, job: Job | None = None) -> None:
        self.is_set = True
        self._notify()

    def wake(self) -> None:
        if not self.is_set:
            self._notify()
            self.woken = trio.Event()

    def _notify(self) -> None:
        self.woken.set()
        if self.reports is not None:
            self.reports.interrupt()


class Waiter:
    """Waits for the jobs of one executor, and gives up on those that take too long.

    Nearly every job is done within milliseconds, and setting up a Trio timeout for each is costly.
    So a wait begins without one. One background task, `_wake_later`, wakes all such waits within
    `_WAKING_SECONDS`. Only those whose jobs are still not done then set a timeout.
    """

    def __init__(self, executor: DatabaseExecutor, reports: Reports | None) -> None:
        self._executor, self._reports = executor, reports
        # The waits that `_wake_later` is going to wake, and its cancel scope while it is running.
        self._recent: list[Done] = []
        self._waking: trio.CancelScope | None = None

    async def wait(
        self, done: Done, *, by: float = math.inf, is_stopped: Callable[[], bool] = lambda: False
    ) -> None:
        """Wait until `done` is set, the deadline `by` passes, the database hangs or `is_stopped()`.

        `is_stopped` is polled. The caller's `cancel_scope` cannot be used instead, because a scope
        can be entered only once, and the run needs it.
        """
        if done.is_set:
            return await trio.lowlevel.checkpoint()
        since = trio.current_time()
        if by > since + _WAKING_SECONDS:
            self._recent.append(done)
            if self._waking is None:
                self._waking = trio.CancelScope()
                trio.lowlevel.spawn_system_task(self._wake_later, self._waking)
            await self.sleep(done)
        check_at = since + MIN_WAIT_SECONDS
        while not done.is_set:
            with trio.move_on_at(min(by, check_at)):
                await done.woken.wait()
            now = trio.current_time()
            if done.is_set or now >= by or is_stopped():
                return
            if min(now - since, self._executor.stalled_for()) > MAX_STALL_SECONDS:
                return
            # Poll a merely busy store slowly, or thousands of tasks would starve its thread.
            check_at = now + MIN_WAIT_SECONDS * (1 / 2 if is_stalled(self._executor) else 4)

    async def sleep(self, done: Done) -> None:
        """Wait until `done` is set or woken, however long that takes."""
        woken, reports = done.woken, self._reports
        if reports is not None and reports.needs_a_listener() and not woken.is_set():
            done.reports = reports
            try:
                while reports.needs_a_listener():
                    await reports.listen()
                    if woken.is_set():
                        return
            finally:
                done.reports = None
        await woken.wait()

    def close(self) -> None:
        """End `_wake_later` now. The waits that it wakes carry on with a timeout."""
        if self._waking is not None:
            self._waking.cancel()

    async def _wake_later(self, scope: trio.CancelScope) -> None:
        with scope:
            await trio.sleep(_WAKING_SECONDS)
        recent, self._recent, self._waking = self._recent, [], None
        for done in recent:
            done.wake()


def _transact(
    database: Database,
    jobs: Sequence[Job],
    *,
    writes: bool,
    on_progress: Callable[[], None] = lambda: None,
    attempts: int = _MAX_ATTEMPTS,
) -> bool:
    """Run jobs in one transaction, and set their outcomes. Returns whether it was committed."""
    batches: list[Batch] = []
    flush = False
    for job in jobs:
        batches += job.batches
        flush |= job.flush
    try:
        with database.transaction(writes=writes, flush=flush):
            database.upload(batches)
            for job in jobs:
                try:
                    job.error, job.value = None, job.work(database) if job.is_wanted else None
                except StoreError:
                    # This is a subclass of `ConfigError`, but it fails the whole transaction.
                    raise
                except (ConfigError, RunInUse) as refusal:
                    job.error = refusal
                on_progress()
    except Exception as error:
        # Reads are not retried, because a job that reads may count what it finds as it goes.
        if isinstance(error, RolledBack) and writes and attempts > 1:
            retry = partial(
                _transact, database, writes=True, on_progress=on_progress, attempts=attempts - 1
            )
            return _retry_one_by_one(jobs, retry)
        if not isinstance(error, StoreError):
            logger.info("the store failed", exc_info=error)
            error = StoreError(f"the store may be damaged: {type(error).__name__}: {error}")
        for job in jobs:
            job.error = error
        return False
    return True


def _retry_one_by_one(jobs: Sequence[Job], retry: Callable[[Sequence[Job]], bool]) -> bool:
    """Retry each job in a transaction of its own, and stop at the first that fails.

    In one transaction the jobs lock many runs in no fixed order, and could deadlock again.
    """
    for index, job in enumerate(jobs):
        if not retry([job]):
            for later in jobs[index:]:
                later.error = job.error
            return False
    return True


def _report(jobs: list[Job]) -> None:
    for job in jobs:
        job.on_done(job)
