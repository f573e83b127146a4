"""Keeps the blocking code of a `sync.Agent` program from stalling requests.

All requests share the Trio thread, so nothing may block it. The core already runs synchronous tools
and handlers in worker threads. This module does the same for policies, hooks and `deps_from`, and
for a subclass's own `handle`.
"""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import trio

from .._agent.runtime import MAX_CONCURRENCY
from .._limits.context import current_context
from .._tool.function import DEFAULT_THREADS
from .._tool.threads import Threads
from .._types.result import Result
from .._util.trio_helpers import open_plain_nursery
from .._util.trio_thread import ThreadCaller, callers_loop
from .agent import CancelScope


def joining_caller(*, detached: bool = False) -> ThreadCaller:
    """Make a `ThreadCaller` for work that joins the current request, if there is one.

    Raises `RuntimeError` if this thread is running the asyncio loop that the request's tools need.
    Blocking that loop could deadlock the request.
    """
    if (loop := callers_loop.get()) is not None and current_context() and not detached:
        try:
            running = sys.modules["asyncio"].get_running_loop()
        except RuntimeError:
            running = None
        if running is loop:
            raise RuntimeError(
                "this would block the asyncio loop that the request needs: in an async function, "
                "await ctx.call_tool or an aio.Agent"
            )
    return ThreadCaller()


class ThreadCallback:
    """Runs a synchronous policy, hook or `deps_from` in a worker thread.

    Two wrappers of the same function are equal, so one that nested agents share is called only
    once.
    """

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.function = function
        # A policy that calls a tool keeps its thread while it is asked about that call too. A
        # single pool of threads could then fill up and deadlock, so each depth has its own.
        self._threads = defaultdict[int, Threads](partial(Threads, name, DEFAULT_THREADS))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ThreadCallback) and other.function == self.function

    async def __call__(self, *arguments: Any) -> Any:
        context = current_context()
        assert context is not None, "the core calls these within a context"
        value = await self._threads[context.scope.depth].run(partial(self.function, *arguments))
        return await value if inspect.isawaitable(value) else value


class BlockingOverride:
    """Lets the core call a subclass's blocking `handle`, by running it in a thread.

    `interrupt` stops the request that has a given `cancel_scope`, and leaves a stored run
    resumable.
    """

    def __init__(
        self,
        name: str,
        handle: Callable[..., Result[Any]],
        interrupt: Callable[[trio.CancelScope], object],
    ) -> None:
        self._handle, self._interrupt = handle, interrupt
        # The pool is in effect unlimited. The request's limits already bound the number of calls,
        # and a nested call must not wait for a thread that its own caller holds.
        self._threads = Threads(name, MAX_CONCURRENCY)

    async def __call__(self, *arguments: Any, **settings: Any) -> Result[Any]:
        call = partial(self._handle, *arguments, **settings)
        if (scope := settings.get("cancel_scope")) is None:
            # A sub-agent's run joins the current step, and so is cancelled with it.
            return cast(Result[Any], await self._threads.run(call))
        # A stream's request is in no step, so a cancellation has to be forwarded. The call has a
        # limiter of its own, because it would hold a token of Trio's default limiter for the whole
        # request.
        async with open_plain_nursery() as nursery:
            nursery.start_soon(self._forward_cancellation, scope, ended := trio.Event())
            try:
                result = await trio.to_thread.run_sync(call, limiter=trio.CapacityLimiter(1))
            finally:
                ended.set()
        return result

    async def _forward_cancellation(self, scope: CancelScope, ended: trio.Event) -> None:
        """If this task is cancelled, as it is by Ctrl-C in a stream, interrupt the request.

        The thread may not have started the request yet, so keep trying until the thread has ended.
        """
        try:
            await ended.wait()
        finally:
            while not ended.is_set():
                scope.for_each_request(self._interrupt)
                with trio.move_on_after(0.01, shield=True):
                    await ended.wait()
