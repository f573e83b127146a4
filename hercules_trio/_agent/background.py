"""Requests that outlive the call that made them: `wait=False`, `wait_for` and `resume_all`.

Such a request is an ordinary stored request in a task of its own. There is no queue in memory and
no table of results. The store has the run before the caller is told that it was accepted, and
whoever wants the result reads it from there. Closing the agent interrupts it like any other.
"""

import contextvars
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

import trio

from .._limits.context import clear_context
from .._run.journal import Journal, RunWriter
from .._store.ownership import unknown_run
from .._store.saved import SavedRun, load, peek, queued_result
from .._store.session import StoreSession
from .._types.errors import RunInUse
from .._types.labels import check_run_id
from .._types.result import Result
from .._util.errors import ConfigError
from .._util.log import logger
from .._util.secrets import redact
from .arguments import Arguments
from .resumable import check_same_agent
from .runtime import AgentRuntime
from .stored import OnStart, saved_output

# How long `wait_for` waits for a run that its own agent is stopping as it closes.
_CLOSING_SECONDS = 1.0


async def in_background(
    arguments: Arguments, request: Callable[[OnStart], Awaitable[Result[Any]]]
) -> Result[Any]:
    """Start `request`, and return a `queued` result once its run is saved.

    A request that does not get that far gives its own result or exception. Cancelling this call
    cancels the request only if its run has not begun.
    """
    if arguments.parent is not None:
        raise ConfigError(
            "a request in the background would escape the limits of the call or the LoopContext "
            "that it is made in: pass detached=True"
        )
    task = _Task(request)
    context = contextvars.copy_context()
    context.run(clear_context)
    trio.lowlevel.spawn_system_task(task.run, context=context)
    return await task.first_result()


class _Task:
    def __init__(self, request: Callable[[OnStart], Awaitable[Result[Any]]]) -> None:
        self._request = request
        self._scope = trio.CancelScope()
        self._started, self._ended = trio.Event(), trio.Event()
        self._queued: tuple[RunWriter, Result[Any]] | None = None
        self._outcome: Result[Any] | BaseException | None = None

    async def run(self) -> None:
        try:
            with self._scope:
                self._outcome = await self._request(self._on_start)
        except trio.Cancelled:
            raise
        except BaseException as error:
            # An exception that left a system task would end the program.
            self._outcome = error
            if self._queued is not None:
                logger.error("a request in the background failed", exc_info=error)
        finally:
            self._started.set()
            self._ended.set()

    async def first_result(self) -> Result[Any]:
        try:
            await self._started.wait()
        finally:
            if self._queued is None:
                self._scope.cancel()
        if self._queued is not None:
            writer, queued = self._queued
            if await writer.save():
                return queued
            # Either the store has failed, or the run is already ending.
            await self._ended.wait()
            if isinstance(self._outcome, Result) and self._outcome.stop_reason != "store_error":
                return queued
        if isinstance(self._outcome, Result):
            return self._outcome
        raise self._outcome or RuntimeError("Trio is shutting down")

    def _on_start(self, journal: Journal) -> None:
        assert journal.writer is not None
        self._queued = journal.writer, queued_result(journal.tree, journal.writer.run_id)
        self._started.set()


async def wait_for(runtime: AgentRuntime, arguments: Arguments, run_id: str) -> Result[Any]:
    """Implement `Agent.wait_for`, for an agent without a fleet."""
    session = runtime.session_for("wait_for")
    check_run_id(run_id)
    with runtime.until_closing(arguments) as closing:
        await session.wait_until_saved(run_id)
        saved = await read_run(session, run_id)
        check_same_agent(saved.row.run_id, saved.request(), runtime.name)
        with closing:
            # Another process may resume the run between the wait and the read.
            while (result := await _result_unless_in_use(session, run_id, arguments)) is None:
                await session.wait_until_stopped(run_id)
            return result
        # The agent is closing. If the run is its own, that has interrupted the run as well.
        with trio.move_on_after(_CLOSING_SECONDS if runtime.live_request(run_id) else 0):
            await session.wait_until_stopped(run_id)
        result = await _result_unless_in_use(session, run_id, arguments)
        return result or queued_result(saved.tree, run_id)


async def _result_unless_in_use(
    session: StoreSession, run_id: str, arguments: Arguments
) -> Result[Any] | None:
    try:
        saved = await read_run(session, run_id, load)
    except RunInUse:
        return None
    return saved.result(await saved_output(saved.tree.runs[0], arguments.output))


async def read_run(
    session: StoreSession, run_id: str, read: Callable[..., SavedRun | None] = peek
) -> SavedRun:
    work = partial(read, run_id=run_id, transcripts=session.transcripts)
    if (saved := await session.transact(work, writes=False)) is None:
        raise unknown_run(run_id)
    return saved


async def resume_all(
    runtime: AgentRuntime,
    where: Mapping[str, str] | None,
    resume: Callable[[str], Awaitable[Result[Any]]],
) -> list[str]:
    """Implement `Agent.resume_all`. `resume` continues one run in the background."""
    runtime.session_for("resume_all")
    assert runtime.store is not None
    found: list[str] = []
    before = None
    # After any other stop, a caller has been told of a failure and may have asked again. And if the
    # cause lasts, the run would be resumed for ever.
    cut_off = partial(runtime.store.runs, "interrupted", stop_reason="cancelled")
    while page := await cut_off(where=where, before=before):
        found += (run.run_id for run in page if run.agent == redact(runtime.name))
        before = page[-1]
    resumed = []
    for run_id in reversed(found):
        if runtime.is_draining:
            break
        try:
            result = await resume(run_id)
        except RunInUse:
            continue
        except ConfigError as error:
            if run_id not in runtime.refused_runs:
                runtime.refused_runs.add(run_id)
                logger.warning("the run %r is not resumed: %s", run_id, error)
            continue
        if result.stop_reason == "queued":
            resumed.append(run_id)
    return resumed
