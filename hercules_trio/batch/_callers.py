"""Lets `run_batch`, which is written for Trio, be called from asyncio and from plain code.

It then runs in the thread that the asyncio and synchronous agents share, and its callbacks are
passed back to the caller.
"""

import functools
from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, cast, overload

import trio

from .. import sync
from .._agent.agent import Agent
from .._portal.agent import BridgedAgent, core_of, relay_for
from .._util.errors import ConfigError
from .._util.trio_thread import Caller, ThreadCaller
from ._row_table import BatchReport

if TYPE_CHECKING:
    from .. import aio

P = ParamSpec("P")


class RunBatchFunction(Protocol[P]):
    @overload
    def __call__(
        self, agent: sync.Agent[Any], *args: P.args, **kwargs: P.kwargs
    ) -> BatchReport: ...
    @overload
    def __call__(
        self, agent: "Agent[Any] | aio.Agent[Any]", *args: P.args, **kwargs: P.kwargs
    ) -> Coroutine[Any, Any, BatchReport]: ...


def for_any_agent(
    on_trio: Callable[Concatenate[Agent[Any], P], Awaitable[BatchReport]],
) -> RunBatchFunction[P]:
    def bridged(
        caller: Caller, agent: Any, args: Any, kwargs: Any
    ) -> Callable[[], Awaitable[BatchReport]]:
        callbacks: dict[str, Any] = {"on_event": relay_for(caller, kwargs.get("on_event"))}
        if on_progress := kwargs.get("on_progress"):
            callbacks["on_progress"] = lambda it: caller.post(functools.partial(on_progress, it))
        return functools.partial(on_trio, core_of(agent), *args, **kwargs | callbacks)

    async def awaited(agent: Any, args: Any, kwargs: Any) -> BatchReport:
        if isinstance(agent, Agent) and trio.lowlevel.in_trio_run():
            return await on_trio(agent, *args, **kwargs)
        if trio.lowlevel.in_trio_run() or not isinstance(agent, Agent | BridgedAgent):
            raise ConfigError(
                "run_batch takes a hercules_trio.Agent under Trio, an aio.Agent under asyncio, "
                "or a sync.Agent in plain code"
            )
        from .._util.asyncio_caller import LoopCaller

        caller = LoopCaller()
        return await caller.run(bridged(caller, agent, args, kwargs))

    @functools.wraps(on_trio)
    def run(agent: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(agent, sync.Agent) or trio.lowlevel.in_trio_run():
            return awaited(agent, args, kwargs)
        caller = ThreadCaller()
        return caller.run(bridged(caller, agent, args, kwargs))

    return cast(RunBatchFunction[P], run)
