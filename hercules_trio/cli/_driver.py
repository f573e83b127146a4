"""Runs a command's work with an open agent, signal handling and tracing.

`run`, `resume`, `chat` and `worker` each create a `Driver` and call `drive`. Inside it, `run` and
`resume` call `request`, which shows progress, prompts for decisions and reports the result.
"""

import argparse
import os
import sys
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import trio
from msgspec.structs import replace

from .._agent.agent import Agent, inspect_agent
from .._run.events import combine_listeners
from .._tool.tool import Decision
from .._types.errors import RunInUse
from .._types.result import Result
from .._util.errors import ConfigError
from .._util.text import SAFE_PRINTS_VARIABLE
from ..events import Listener
from ._approval import Approvals, is_for_the_user, local_user
from ._console import Output, Status, StepLog, say
from ._report import advise, note_changes, note_ignored_limits, report, report_detached
from ._signals import on_interrupt
from ._terminal import KEYBOARD, can_ask, can_draw, without_display
from ._tracing import tracing_from_environment

# The stop reasons after which a stored run can be resumed without a decision.
_INTERRUPTIONS = ("cancelled", "model_error", "store_error", "account_exhausted")


class _Start(Protocol):
    """Starts or resumes a request, with the given listener."""

    def __call__(self, *, on_event: Listener | None) -> Awaitable[Result[Any]]: ...


class Driver:
    """Holds the agent of one command, and the state that its requests share.

    `saves_runs` is false if the agent has only an in-memory store, which exists so that a run can
    pause for a prompt. With `is_worker`, a signal sets `interrupted` but cancels no run, because a
    worker drains its runs itself.
    """

    def __init__(
        self,
        agent: Agent[Any],
        arguments: argparse.Namespace,
        output: Output,
        *,
        saves_runs: bool = True,
        is_worker: bool = False,
    ) -> None:
        self.agent = agent
        self.inspection = inspect_agent(agent)
        self.approvals = Approvals(self.inspection.tool_names)
        self.interrupted = trio.Event()
        self.tracing: Listener | None = None
        # The listener of `--events`, which `run` and `resume` set.
        self.events: Listener | None = None
        # Whether `request` has had a result, so that any later error comes from resuming it.
        self.has_begun = False
        self.arguments = arguments
        self._output = output
        self._saves_runs = saves_runs
        self._is_worker = is_worker

    @property
    def is_interrupted(self) -> bool:
        return self.interrupted.is_set()

    def drive(self, work: Callable[[], Awaitable[int]]) -> int:
        """Run Trio, call `work` while the agent is open, and return its exit status."""
        if os.isatty(2):
            # This makes process tools escape control characters in what they print.
            os.environ[SAFE_PRINTS_VARIABLE] = "1"
        with tracing_from_environment() as self.tracing:
            return trio.run(self._drive, work)

    async def _drive(self, work: Callable[[], Awaitable[int]]) -> int:
        starting = trio.CancelScope()

        def interrupt() -> None:
            self.interrupted.set()
            starting.cancel()
            if not self._is_worker:
                self.inspection.interrupt()

        with on_interrupt(interrupt, exits_afterwards=self._is_worker):
            # This is not `async with`, because a signal must cancel the opening but not the work.
            with starting:
                await self.agent.__aenter__()
            try:
                if not self.is_interrupted:
                    # `work` prints its result here, since closing the agent can take a while.
                    with KEYBOARD.installed():
                        return await work()
            finally:
                # Leave the modes alone in a pipeline, where a pager may have set its own.
                if self._output.is_terminal:
                    KEYBOARD.restore_modes()
                if not starting.cancelled_caught:
                    await self.agent.__aexit__(None, None, None)
            say("interrupted before the request began")
            return Status.INTERRUPTED

    async def request(
        self,
        start: _Start,
        earlier: Result[Any] | None,
        *,
        schema: dict[str, Any] | None = None,
        has_answers: bool = False,
    ) -> int:
        """Make one request, report it and return the exit status.

        `earlier` is the result so far, if the run is already in the store. With `has_answers`,
        `start` may only leave its answers for another process that has the run.
        """
        if earlier is not None:
            note_ignored_limits(earlier, self.arguments)

        async def resume_paused(paused: Result[Any], decisions: dict[str, Decision]) -> Result[Any]:
            resume = partial(
                self.agent.resume,
                paused.run_id or "",
                decisions,
                decided_by=local_user(),
                output_type=schema,
            )
            return await self._with_progress(resume, paused)

        result = await self._with_progress(start, earlier)
        self.has_begun = True
        if self.arguments.detach and result.stop_reason != "store_error":
            return report_detached(result, self.arguments, self._output)
        result = await self.approvals.ask_and_resume(result, resume_paused, self.interrupted)
        if not self._saves_runs:
            result = replace(result, run_id=None)
            if result.pending:
                say("note: nothing was saved, so this run cannot go on; --run-id saves a run")
        is_delivered = has_answers and result.stop_reason == "queued" and not self.is_interrupted
        if is_delivered:
            say("note: the answer is saved, and the run reads it when its tool returns")
        try:
            status = report(result, self.arguments, self._output, is_typed=schema is not None)
        finally:
            # Even if the result could not be written, the user must learn how to go on.
            in_fleet = self.inspection.fleet is not None
            await self.note_changes()
            advise(result, self.arguments, was_signalled=self.is_interrupted, in_fleet=in_fleet)
        if is_delivered:
            return Status.ANSWERED
        return Status.INTERRUPTED if result.pending and self.is_interrupted else status

    async def note_changes(self, *, even_none: bool = True, is_quiet: bool = False) -> None:
        """List the files that have changed in the agent's workspace, if it has one here."""
        for toolset in self.inspection.toolsets if self.inspection.fleet is None else ():
            if (find := getattr(toolset, "changes", None)) is not None:
                try:
                    changes = await trio.to_thread.run_sync(find)
                    if (changes or even_none) and not is_quiet:
                        note_changes(changes)
                except ConfigError as error:
                    say(f"warning: the files that changed cannot be listed: {error}")

    async def _with_progress(self, start: _Start, earlier: Result[Any] | None) -> Result[Any]:
        """Call `start` with progress and tracing. A run in a fleet sends this process no events."""
        if self.inspection.fleet is not None:
            try:
                return await start(on_event=None)
            except RunInUse as error:
                if error.status == "paused":
                    raise
                message = f"{error}; `resume ID --wait` waits for it"
                raise RunInUse(message, error.run_id, error.status) from None
        with self._progress(earlier) as progress:
            return await start(on_event=combine_listeners(progress, self.tracing, self.events))

    @contextmanager
    def _progress(self, earlier: Result[Any] | None) -> Iterator[Listener | None]:
        arguments = self.arguments
        if can_draw() and not arguments.no_progress:
            from ._display import live_progress

            with live_progress(sys.stderr, earlier) as progress:
                yield progress
        else:
            with without_display():
                yield StepLog(is_resumed=earlier is not None) if arguments.verbose else None


def may_call_model(earlier: Result[Any] | None, decided: Collection[str] = ()) -> bool:
    """Whether continuing from `earlier` is likely to call the model.

    If it is not, a local model need not be started. `decided` are the calls that have a decision.
    """
    if earlier is None or earlier.stop_reason in _INTERRUPTIONS:
        return True
    return any(it.id in decided or (is_for_the_user(it) and can_ask()) for it in earlier.pending)
