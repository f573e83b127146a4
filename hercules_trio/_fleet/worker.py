"""The worker's side of a fleet, which is what `Agent.work` runs.

For each task from Temporal, the worker loads the run, checks that its agent can run it, and resumes
it like any other stored run. A worker that is shutting down stops each run between two steps if it
can, and leaves the run queued for another worker.
"""

import math
import os
import socket
from functools import partial
from typing import Any

import trio
from msgspec import Struct
from msgspec.structs import replace

from .._agent.arguments import Arguments
from .._agent.runtime import MAX_CONCURRENCY, WORKER_CONCURRENCY, AgentRuntime
from .._agent.stored import LocalRequest, open_request
from .._run.draining import POLL_SECONDS, stop_if_idle
from .._store.database import Damaged
from .._store.saved import SavedRun
from .._store.session import StoreSession
from .._types.errors import RunInUse, StoreError
from .._types.limits import check_amount, check_count
from .._types.result import Result
from .._util.errors import ConfigError
from .._util.log import logger
from .._util.secrets import redact
from .._util.trio_helpers import open_plain_nursery
from .values import STOPPED, RunTask, TaskOutcome


async def work(
    runtime: AgentRuntime, arguments: Arguments, *, concurrency: int | None, drain_seconds: float
) -> None:
    """Run tasks until cancelled. `arguments` has the `deps` and listener for every run."""
    connection, session = runtime.fleet_and_store()
    if concurrency is None:
        most = runtime.calls_at_once()
        concurrency = min(most or WORKER_CONCURRENCY, WORKER_CONCURRENCY)
    check_count("concurrency", concurrency, least=1, most=MAX_CONCURRENCY)
    check_amount("drain_seconds", drain_seconds)
    with runtime.until_closing(arguments, is_worker=True) as closing, closing:
        worker = Worker(runtime, session, arguments, drain_seconds)
        await connection.serve(worker.run_task, concurrency)


class Worker(Struct):
    """Resumes the runs that Temporal offers, and reports the outcome of each attempt."""

    runtime: AgentRuntime
    session: StoreSession
    arguments: Arguments
    drain_seconds: float

    async def run_task(self, task: RunTask) -> TaskOutcome:
        """If cancelled, this stops the run between two steps, or else after `drain_seconds`."""
        await trio.lowlevel.checkpoint()
        # The shield keeps a cancellation from cutting off the calls that are in flight.
        attempt, ended, outcome = trio.CancelScope(shield=True), trio.Event(), STOPPED
        async with open_plain_nursery() as nursery:
            nursery.start_soon(self._drain_when_cancelled, task.run_id, attempt, ended)
            try:
                with attempt:
                    outcome = await self._attempt(task)
            finally:
                ended.set()
        return outcome

    async def _drain_when_cancelled(
        self, run_id: str, attempt: trio.CancelScope, ended: trio.Event
    ) -> None:
        try:
            await ended.wait()
        finally:
            # `Agent.drain` has a deadline of its own.
            seconds = math.inf if self.runtime.is_draining else self.drain_seconds
            with trio.move_on_after(seconds, shield=True):
                while (run := self.runtime.live_request(run_id)) and not ended.is_set():
                    stop_if_idle(run)
                    await trio.sleep(POLL_SECONDS)
            if (
                not ended.is_set()
                and (run := self.runtime.live_request(run_id))
                and not stop_if_idle(run)
            ):
                logger.warning("the run %r is handed on with a call cut off", run_id)
            attempt.cancel()

    async def _attempt(self, task: RunTask) -> TaskOutcome:
        run_id = task.run_id
        try:
            if (result := await self._resume(task, self.arguments)) is None:
                return TaskOutcome("done")
            logger.info("the run %r stopped: %s", run_id, result.stop_reason)
            if result.stop_reason == "store_error" and result.error:
                raise StoreError(result.error.message)
            # A request that is out of time returns without waiting for its last write. This read
            # comes after that write, and so shows whether the run still needs a worker.
            row = await self.session.transact(lambda database: database.row(run_id), writes=False)
            return STOPPED if row and row.stored_status == "queued" else TaskOutcome("done")
        except RunInUse as error:
            # The run's previous owner is still alive, or its lease has not expired yet.
            return TaskOutcome("again", str(error))
        except ConfigError as error:
            if isinstance(error, StoreError) and not isinstance(error, Damaged):
                logger.warning("the run %r must wait: %s", run_id, error)
                return TaskOutcome("again", redact(str(error)))
            logger.warning("the run %r is refused: %s", run_id, error)
            worker = f"process {os.getpid()} on {socket.gethostname()}"
            return TaskOutcome("refused", redact(f"{error} ({worker})"))

    async def _resume(self, task: RunTask, arguments: Arguments) -> Result[Any] | None:
        """Resume the run, or return `None` if it is no longer queued.

        That happens if Temporal repeats a task, or if this worker was frozen after receiving one.
        """
        kind = partial(LocalRequest, is_in_fleet=True)
        async with open_request(self.runtime, arguments, task.run_id, kind) as stored:
            while True:
                saved = await stored.load_saved_run()
                if saved is None or RunTask.of(saved.row.run_id, saved.row.key) != task:
                    raise ConfigError(
                        f"the worker has another store, {stored.setup.store}, "
                        "or the run has been deleted"
                    )
                if saved.row.stored_status != "queued":
                    return None
                self._check_can_run(saved)
                await stored.check_accounts()
                tree = saved.tree
                stored.arguments = replace(
                    arguments, accounts=tree.callers_accounts, lifted=tree.lifted
                )
                # `None` means that the run changed before it could be claimed, so load it again.
                if (result := await stored.resume(saved, {})) is not None:
                    return result

    def _check_can_run(self, saved: SavedRun) -> None:
        """Raise `ConfigError` if this worker's agent differs from the caller's too much."""
        runtime, request = self.runtime, saved.request()
        if request.agent != redact(runtime.name):
            raise ConfigError(
                f"the worker has another agent, {runtime.name!r} and not {request.agent!r}"
            )
        # An approval must not be used up on a call that can only fail.
        if lacking := saved.tools_approved(()) - runtime.tool_names():
            raise ConfigError(f"the worker has another agent, without the tool {min(lacking)!r}")
        gated = runtime.gated_names() | request.needs_approval
        if ungated := (saved.tree.callers_gated - gated) & runtime.tool_names():
            raise ConfigError(f"the worker has another agent, which runs {min(ungated)!r} unasked")
        # The text of a request passes its hook in the caller, before it is stored.
        is_unchecked = request.text is not None and "on_input" not in request.hooks
        if is_unchecked and not saved.tree.runs[0].steps and runtime.preview().has_hook("on_input"):
            raise ConfigError("the worker has the hook on_input, which the caller's agent lacks")
        if runtime.check_flags is not None:
            runtime.check_flags(request)
