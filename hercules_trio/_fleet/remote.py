"""The caller's side of a fleet: `handle`, `resume` and `wait_for` for an agent that has one.

`FleetRequest` takes a call through three stages:

1. Save. `_QueuedRequest` checks and claims the run as any stored request does. Then, in place of
   running it, it commits `Queued` and releases the run.
2. Submit. Temporal starts a workflow, which offers the run to workers. If the caller dies before
   this, the run stays queued until a repeated call or a waiting caller submits it.
3. Wait. `_Waiter` waits until the run pauses, is interrupted or finishes. The result is then read
   from the store.
"""

import math
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import trio
from msgspec import Struct, field
from msgspec.structs import replace

from .._agent.arguments import Arguments, split_tools
from .._agent.resumable import check_same_agent
from .._agent.runtime import AgentRuntime
from .._agent.stored import (
    StoredRequest,
    begin_or_resume,
    new_run_id,
    open_request,
    resume_with_decisions,
    saved_output,
)
from .._limits.scope import process_limits
from .._run.context import Setup
from .._run.journal import Journal
from .._run.records import Queued, RunBegan
from .._run.state import Decided, RunState, TreeState
from .._store import ownership
from .._store.database import Damaged, Database, Row
from .._store.decisions import check_against_earlier, undecided
from .._store.saved import SavedRun, peek, queued_result
from .._store.session import StoreSession
from .._store.transcripts import TranscriptCache
from .._store.writer import StoreWriter
from .._types.details import RunStatus
from .._types.errors import FleetError, StoreError
from .._types.labels import check_run_id
from .._types.result import Result
from .._util.errors import ConfigError
from .._util.log import logger
from .._util.trio_helpers import open_plain_nursery
from .fleet import FleetConnection
from .values import RunTask

T = TypeVar("T")

# How often a waiting caller reads the store.
POLL_SECONDS = 1.0
# How long a run may wait for a worker before the caller is warned.
_WARN_AFTER_SECONDS = 3.0
# How long to tolerate refusals of a run while other runs are being taken. The workers that could
# run it may only be busy.
_REFUSED_SECONDS = 60.0
# How long a cancelled caller still tries to submit the run that it has saved. After that, the run
# is left saved but not submitted.
_LATE_SUBMIT_SECONDS = 2.0


class _QueuedRun(NamedTuple):
    """A run that is saved as queued, and may still have to be submitted."""

    task: RunTask
    tree: TreeState
    # Whether this call queued it. If not, the process that did may have died before submitting it.
    is_new: bool


# Checks a call against the store, and either queues its run or returns a result at once.
_Save = Callable[["_QueuedRequest"], Awaitable[Result[Any] | _QueuedRun]]


class FleetRequest(Struct, frozen=True):
    """One call of `handle`, `resume` or `wait_for`.

    Only the caller's `cancel_scope` cancels the run. Any other cancellation, or the closing of the
    agent, ends the call and leaves the run going.
    """

    runtime: AgentRuntime
    connection: FleetConnection
    session: StoreSession
    arguments: Arguments

    async def handle(self) -> Result[Any]:
        run_id = self.arguments.run_id
        return await self._run(new_run_id() if run_id is None else run_id, begin_or_resume)

    async def resume(self, run_id: str, decisions: Mapping[str, Decided]) -> Result[Any]:
        return await self._run(run_id, partial(resume_with_decisions, decisions=decisions))

    async def wait_for(self, run_id: str) -> Result[Any]:
        check_run_id(run_id)
        with self.runtime.until_closing(self.arguments) as closing:
            saved = await self._peek(run_id, by=math.inf)
            check_same_agent(saved.row.run_id, saved.request(), self.runtime.name)
            with closing:
                return await self._wait(RunTask.of(run_id, saved.row.key))
            # The agent is closing, and has cancelled the wait.
            return await self._result_on_closing(run_id, saved.tree)

    async def _run(self, run_id: str, save: _Save) -> Result[Any]:
        _check_can_send(self.arguments)
        with self.runtime.until_closing(self.arguments) as closing:
            queued = await self._save(run_id, save)
            if isinstance(queued, Result) and queued.stop_reason == "store_error":
                # Retry once, since a restart of the database may have cut off a transaction.
                queued = await self._save(run_id, save)
            if isinstance(queued, Result):
                # Nothing was queued. If the run is paused, the caller may still want it cancelled.
                if queued.pending and self._is_scope_cancelled() and await self._cancel(run_id):
                    return await self._result(await self._peek(run_id, by=math.inf))
                return queued
            with closing:
                return await self._submit_and_wait(queued)
            # The agent is closing, and has cancelled the wait.
            return await self._result_on_closing(run_id, queued.tree)

    async def _submit_and_wait(self, queued: _QueuedRun) -> Result[Any]:
        run_id = queued.task.run_id
        try:
            with self.arguments.cancel_scope or nullcontext():
                await self._submit(queued)
                if self.arguments.wait:
                    return await self._wait(queued.task)
                return queued_result(queued.tree, run_id)
        finally:
            is_cancelled = self._is_scope_cancelled() and await self._cancel(run_id)
        if is_cancelled:
            return await self._wait(queued.task)
        return queued_result(queued.tree, run_id)

    async def _cancel(self, run_id: str) -> bool:
        """Cancel the run in the store. If that fails, retry in the background and return `False`.

        This is shielded. It cannot hang, because waiting for a hung store times out.
        """
        cancel = partial(ownership.cancel, run_id=run_id)
        try:
            with trio.CancelScope(shield=True):
                await self.session.transact(cancel, writes=True)
        except StoreError as error:
            logger.warning("the run %r is not cancelled yet: %s", run_id, error)
            self.session.write_eventually(cancel)
            return False
        return True

    async def _save(self, run_id: str, save: _Save) -> Result[Any] | _QueuedRun:
        # The caller's scope can be entered only once, and `_submit_and_wait` needs it.
        arguments = replace(self.arguments, cancel_scope=None)
        kind = partial(_QueuedRequest, connection=self.connection, is_in_fleet=True)
        async with open_request(self.runtime, arguments, run_id, kind) as stored:
            return await save(stored)

    async def _submit(self, queued: _QueuedRun) -> None:
        submit = partial(self.connection.submit, queued.task, is_newly_queued=queued.is_new)
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            if not await submit():
                raise ownership.run_in_use(queued.task.run_id, "queued")
        except trio.Cancelled:
            # The run is saved and is meant to go on, but workers see only submitted runs.
            if not self._is_scope_cancelled():
                with trio.move_on_after(_LATE_SUBMIT_SECONDS, shield=True), suppress(FleetError):
                    await submit()
            raise

    async def _wait(self, task: RunTask) -> Result[Any]:
        return await self._result(await _Waiter(self.session, self.connection, task).wait())

    def _is_scope_cancelled(self) -> bool:
        return self.arguments.cancel_scope is not None and self.arguments.cancel_scope.cancel_called

    async def _result_on_closing(self, run_id: str, known: TreeState) -> Result[Any]:
        """Read the latest result if the store answers promptly, and otherwise use `known`."""
        try:
            return await self._result(await self._peek(run_id, by=0.0))
        except StoreError:
            return queued_result(known, run_id)

    async def _peek(self, run_id: str, *, by: float) -> SavedRun:
        read = partial(peek, run_id=run_id, transcripts=self.session.transcripts)
        saved = await self.session.transact(read, writes=False, by=by)
        if saved is None:
            raise ownership.unknown_run(run_id)
        return saved

    async def _result(self, saved: SavedRun) -> Result[Any]:
        return saved.result(await saved_output(saved.tree.runs[0], self.arguments.output))


class _QueuedRequest(StoredRequest[_QueuedRun], kw_only=True):
    """A stored request that queues its run for a worker, in place of running it."""

    connection: FleetConnection

    async def resume(
        self, saved: SavedRun, decisions: Mapping[str, Decided]
    ) -> Result[Any] | _QueuedRun | None:
        row, tree = saved.row, saved.tree
        if row.stored_status == "queued":
            # Repeating the call that queued the run is fine. New decisions or caps are refused,
            # because a worker may have the run, and they would be lost.
            check_same_agent(saved.row.run_id, saved.request(), self.runtime.name)
            check_against_earlier(decisions, tree, row.key)
            is_undecided = undecided(decisions, tree)
            if is_undecided or any(cap not in tree.lifted for cap in self.arguments.lifted):
                raise ownership.run_in_use(row.run_id, "queued")
            return _QueuedRun(RunTask.of(row.run_id, row.key), tree, is_new=False)
        if row.stored_status != "finished" and (own := saved.request().own_tools):
            raise ConfigError(
                f"the run has tools of its own, such as {own[0]}, which no worker has"
            )
        return await super().resume(saved, decisions)

    def _check_can_resume(self, saved: SavedRun, decisions: Mapping[str, Decided]) -> None:
        """Skip this check. The worker makes it, with its own deps and API keys."""

    async def _with_deps(self, saved: SavedRun) -> Arguments:
        return self.arguments

    async def _claim(
        self, work: Callable[[Database], bool], *, seen: Row | None, by: float
    ) -> bool:
        # Connect first, so that nothing is saved if Temporal is down.
        await self.connection.connect()
        return await super()._claim(work, seen=seen, by=by)

    async def _ask(self, work: Callable[[Database], T], *, by: float, **options: Any) -> T:
        """Ignore the deadline, because the run's timeout starts only once a worker has it."""
        return await super()._ask(work, by=math.inf, **options)

    async def _launch(
        self, arguments: Arguments, setup: Setup, journal: Journal, earlier: RunState | None
    ) -> _QueuedRun:
        root = earlier or journal.begin(
            RunBegan(
                time=0.0,
                request=self.runtime.request_for(arguments, setup),
                outer=None,
                step=None,
                depth=0,
                max_depth=setup.limits.max_recursion_depth,
            ),
            listener=None,
        )
        # Record only the accounts that this caller names. `setup` also has the run's saved
        # accounts, whose caps the worker is allowed to replace with its own.
        accounts = self.runtime.setup_for(arguments).accounts
        gated = frozenset(self.runtime.gated_names())
        queued = Queued(setup.limits, setup.needs_approval, accounts, arguments.lifted, gated)
        journal.commit(root, queued)
        writer = journal.writer
        assert isinstance(writer, StoreWriter)
        # A cancellation would not stop the write, and the run would be queued but never submitted.
        # The shield cannot hang, because waiting for a hung store times out.
        with trio.CancelScope(shield=True):
            failure = await writer.release_as_queued()
        if failure:
            raise StoreError(failure)
        return _QueuedRun(RunTask.of(writer.run_id, writer.key()), journal.tree, is_new=True)


class _Waiter(Struct):
    """Waits until a run is neither queued nor running.

    The closing of its workflow is the quickest sign of that, but only the store knows for certain.
    This watches both, so the wait survives an outage of either, and it ends when a run is cancelled
    even if there are no workers.
    """

    session: StoreSession
    connection: FleetConnection
    task: RunTask
    _workflow_closed: trio.Event = field(default_factory=trio.Event)
    # While the run has no worker: since when, and the scope of the task that watches for refusals.
    _queued_wait: tuple[float, trio.CancelScope] | None = None

    async def wait(self) -> SavedRun:
        """Return the run once it has stopped. Raises `FleetError` if workers refuse it."""
        async with open_plain_nursery() as nursery:
            nursery.start_soon(self._watch_workflow)
            try:
                return await self._poll_store(nursery)
            finally:
                nursery.cancel_scope.cancel()

    async def _poll_store(self, nursery: trio.Nursery) -> SavedRun:
        has_failed = False
        while True:
            try:
                found = await self._check_store()
            except Damaged:
                raise
            except StoreError as error:
                if not has_failed:
                    logger.warning("still waiting for the run %r: %s", self.task.run_id, error)
                found, has_failed = None, True
            if found not in (None, "queued"):
                self.connection.worker_seen_at = trio.current_time()
            if isinstance(found, SavedRun):
                return found
            self._track_queueing(nursery, is_queued=found == "queued")
            with trio.move_on_after(POLL_SECONDS):
                await self._workflow_closed.wait()
                self._workflow_closed = trio.Event()

    async def _check_store(self) -> SavedRun | RunStatus | None:
        return await self.session.transact(
            partial(_check_run, self.task, self.session.transcripts), writes=False
        )

    async def _watch_workflow(self) -> None:
        """Wake `_poll_store` when the workflow closes, and resubmit a run that has none."""
        while True:
            try:
                await self.connection.wait_until_closed(self.task)
                self._workflow_closed.set()
                # If the run has stopped, the wait ends during this sleep. Otherwise the run is
                # queued but has no workflow, as after Temporal has lost its data.
                await trio.sleep(POLL_SECONDS)
                await self.connection.submit(self.task, is_newly_queued=False)
            except FleetError as error:
                logger.info("%s", error)
                await trio.sleep(POLL_SECONDS)

    def _track_queueing(self, nursery: trio.Nursery, *, is_queued: bool) -> None:
        """While the run has no worker, watch for refusals, and warn if the wait gets long."""
        if self._queued_wait is None:
            if is_queued:
                self._queued_wait = trio.current_time(), trio.CancelScope()
                nursery.start_soon(self._report_refusal, *self._queued_wait)
            return
        since, scope = self._queued_wait
        if not is_queued:
            self._queued_wait = None
            scope.cancel()
            return
        is_overdue = trio.current_time() - since >= _WARN_AFTER_SECONDS
        if is_overdue and not self.connection.has_warned_of_no_worker:
            self.connection.has_warned_of_no_worker = True
            logger.warning(
                "no worker has the run %r yet, so it waits: all are busy, or none that suits it is "
                "on the task queue %r; `hercules-trio worker` starts one",
                self.task.run_id,
                self.connection.settings.task_queue,
            )

    async def _report_refusal(self, since: float, scope: trio.CancelScope) -> None:
        """Raise `FleetError` if workers keep refusing the run, or Temporal was never reached."""
        with scope:
            cause = await self.connection.wait_for_refusal(self.task)
            while (
                self.connection.worker_seen_at > since
                and trio.current_time() < since + _REFUSED_SECONDS
            ):
                cause = await self.connection.wait_for_refusal(self.task)
            # A caller that gets an error does not expect the run to start by itself later.
            await self.connection.terminate(self.task, cause)
            with suppress(StoreError):
                if await self._check_store() != "queued":
                    # A worker has just taken the run. `_watch_workflow` gives it a new workflow.
                    return
            raise FleetError(
                f"a worker refused the run {self.task.run_id!r}: {cause}. It is saved: "
                "resume it once one suits it, or cancel it"
            )


def _check_run(
    task: RunTask, transcripts: TranscriptCache, database: Database
) -> SavedRun | RunStatus | None:
    """Return the status of a run that is queued or running, and otherwise load the run."""
    row = database.row(task.run_id)
    if row is None or RunTask.of(row.run_id, row.key) != task:
        raise ownership.unknown_run(task.run_id)
    status = ownership.status_of(database, row)
    return status if status in ("running", "queued") else peek(database, task.run_id, transcripts)


def _check_can_send(arguments: Arguments) -> None:
    """Refuse arguments that exist only in this process, and so cannot reach a worker."""
    for is_given, what, remedy in (
        (arguments.deps is not None, "deps", "a worker makes its own, with deps_from or --deps"),
        (
            split_tools(arguments.tools)[0],
            "a request's own tools",
            "give them to the workers' agent",
        ),
        (arguments.on_event, "events", "use watch, or work(on_event=) in a worker"),
        (arguments.parent, "the limits of a LoopContext", "use accounts, or pass detached=True"),
        (process_limits(), "the limits of the agent above this process", "run without the fleet"),
    ):
        if is_given:
            raise ConfigError(f"{what} cannot travel between an agent and its fleet: {remedy}")
