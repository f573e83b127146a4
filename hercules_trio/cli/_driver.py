"""Opens an agent for `run` or `resume`, and sees its requests through signals to their reports."""

import argparse
import os
import sys
from collections.abc import Awaitable, Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import trio
from msgspec import UNSET

from .._agent.agent import InspectableAgent
from .._data.result import Result
from .._run.audience import together
from ..events import Listener
from ._advice import advise
from ._console import Output, Status, say
from ._export import tracing_from_environment
from ._report import note_ignored_limits, report
from ._signals import on_interrupt
from ._step_log import StepLog

_INTERRUPTIONS = ("cancelled", "model_error", "store_error", "account_exhausted")


class _Start(Protocol):
    def __call__(self, *, on_event: Listener | None) -> Awaitable[Result[Any]]: ...


def may_call_the_model(earlier: Result[Any] | None, decided: Collection[str] = ()) -> bool:
    """Whether going on from `earlier` is likely to, and so is worth starting a local model for."""
    if earlier is None or earlier.stop_reason in _INTERRUPTIONS:
        return True
    return any(call.id in decided for call in earlier.pending)


class Driver:
    def __init__(
        self, agent: InspectableAgent, arguments: argparse.Namespace, output: Output
    ) -> None:
        self.agent = agent
        self.is_interrupted = False
        self._arguments = arguments
        self._output = output
        self._tracing: Listener | None = None

    def drive(self, work: Callable[["Driver"], Awaitable[int]]) -> int:
        """Call `work` while the agent is open, and give its exit status."""
        with tracing_from_environment() as self._tracing:
            return trio.run(self._drive, work)

    async def _drive(self, work: Callable[["Driver"], Awaitable[int]]) -> int:
        starting = trio.CancelScope()

        def interrupt() -> None:
            self.is_interrupted = True
            starting.cancel()
            self.agent.interrupt()

        with on_interrupt(interrupt):
            with starting:
                await self.agent.__aenter__()
            try:
                if not self.is_interrupted:
                    # Closing the agent can take a while, so the user gets the answer first.
                    return await work(self)
            finally:
                if not starting.cancelled_caught:
                    await self.agent.__aexit__(None, None, None)
            say("interrupted before the request began")
            return Status.INTERRUPTED

    async def request(
        self, start: _Start, earlier: Result[Any] | None, forced_skill: str | None = None
    ) -> int:
        """Make one request and report it. `earlier` is what the store already has of it."""
        if earlier is not None:
            note_ignored_limits(earlier, self._arguments)
        with self._progress(earlier) as progress:
            result = await start(on_event=together(progress, self._tracing))
        # A stored run has its skill, but does not say whether that was forced.
        is_known = earlier is None or forced_skill == result.skill
        try:
            return report(
                result, forced_skill if is_known else UNSET, self._arguments, self._output
            )
        finally:
            # Even if the result could not be written, the user must learn how to go on.
            advise(result, self._arguments, was_signalled=self.is_interrupted)

    def _progress(self, earlier: Result[Any] | None) -> AbstractContextManager[Listener | None]:
        arguments = self._arguments
        if os.isatty(2) and os.environ.get("TERM") != "dumb" and not arguments.no_progress:
            from ._live import live_progress

            return live_progress(sys.stderr, earlier)
        return nullcontext(StepLog(is_resumed=earlier is not None) if arguments.verbose else None)
