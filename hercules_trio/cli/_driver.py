"""Opens an agent for a command, and sees its requests through signals to their reports."""

import argparse
import os
import sys
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import trio
from msgspec.structs import replace

from .._agent.agent import InspectableAgent
from .._data import safe_prints
from .._data.errors import RunInUse
from .._data.result import Result
from .._run.audience import together
from .._tool.policy import Decision
from ..events import Listener
from ._advice import advise
from ._approval import Approvals
from ._console import Output, Status, say
from ._export import tracing_from_environment
from ._keyboard import KEYBOARD
from ._report import note_ignored_limits, report, report_detached
from ._signals import on_interrupt
from ._step_log import StepLog
from ._terminal import can_ask, can_draw, without_display

_INTERRUPTIONS = ("cancelled", "model_error", "store_error", "account_exhausted")


class _Start(Protocol):
    def __call__(self, *, on_event: Listener | None) -> Awaitable[Result[Any]]: ...


def may_call_the_model(earlier: Result[Any] | None, decided: Collection[str] = ()) -> bool:
    """Whether going on from `earlier` is likely to, and so is worth starting a local model for."""
    if earlier is None or earlier.stop_reason in _INTERRUPTIONS:
        return True
    return any(call.id in decided or can_ask() for call in earlier.pending)


class Driver:
    """`saves_runs` is false if the agent's store only lets a run pause for a question.

    Without `interrupts_requests`, a signal only sets `interrupted`.
    """

    def __init__(
        self,
        agent: InspectableAgent,
        arguments: argparse.Namespace,
        output: Output,
        *,
        saves_runs: bool = True,
        interrupts_requests: bool = True,
    ) -> None:
        self.agent = agent
        self.approvals = Approvals(agent.inventory.tool_names)
        self.interrupted = trio.Event()
        self.tracing: Listener | None = None
        self.arguments = arguments
        self._output = output
        self._saves_runs = saves_runs
        self._interrupts_requests = interrupts_requests

    @property
    def is_interrupted(self) -> bool:
        return self.interrupted.is_set()

    def drive(self, work: Callable[["Driver"], Awaitable[int]]) -> int:
        """Call `work` while the agent is open, and give its exit status."""
        if os.isatty(2):
            os.environ[safe_prints.VARIABLE] = "1"
        with tracing_from_environment() as self.tracing:
            return trio.run(self._drive, work)

    async def _drive(self, work: Callable[["Driver"], Awaitable[int]]) -> int:
        starting = trio.CancelScope()

        def interrupt() -> None:
            self.interrupted.set()
            starting.cancel()
            if self._interrupts_requests:
                self.agent.interrupt()

        with on_interrupt(interrupt):
            with starting:
                await self.agent.__aenter__()
            try:
                if not self.is_interrupted:
                    # Closing the agent can take a while, so the user gets the answer first.
                    with KEYBOARD.installed():
                        return await work(self)
            finally:
                # In a pipeline, a pager may have set modes of its own.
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
    ) -> int:
        """Make one request and report it. `earlier` is what the store already has of it."""
        if earlier is not None:
            note_ignored_limits(earlier, self.arguments)

        async def go_on(paused: Result[Any], decisions: dict[str, Decision]) -> Result[Any]:
            resume = partial(self.agent.resume, paused.run_id or "", decisions, output_type=schema)
            return await self._shown(resume, paused)

        result = await self._shown(start, earlier)
        if self.arguments.detach and result.stop_reason != "store_error":
            return report_detached(result, self.arguments, self._output)
        result = await self.approvals.see_through(result, go_on, self.interrupted)
        if not self._saves_runs:
            result = replace(result, run_id=None)
            if result.pending:
                say("note: nothing was saved, so this run cannot go on; --run-id saves a run")
        try:
            status = report(result, self.arguments, self._output, is_typed=schema is not None)
        finally:
            # Even if the result could not be written, the user must learn how to go on.
            advise(result, self.arguments, was_signalled=self.is_interrupted)
        return Status.INTERRUPTED if result.pending and self.is_interrupted else status

    async def _shown(self, start: _Start, earlier: Result[Any] | None) -> Result[Any]:
        if self.agent.inventory.engine is not None:
            try:
                return await start(on_event=None)
            except RunInUse as error:
                raise RunInUse(f"{error}; `resume ID --wait` waits for it") from None
        with self._progress(earlier) as progress:
            return await start(on_event=together(progress, self.tracing))

    @contextmanager
    def _progress(self, earlier: Result[Any] | None) -> Iterator[Listener | None]:
        arguments = self.arguments
        if can_draw() and not arguments.no_progress:
            from ._live import live_progress

            with live_progress(sys.stderr, earlier) as progress:
                yield progress
        else:
            with without_display():
                yield StepLog(is_resumed=earlier is not None) if arguments.verbose else None
