"""Runs one of the user's asyncio functions on the caller's loop, as part of a step under Trio."""

import asyncio
import contextvars
import inspect
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import trio

from .._bounds.place import current_place
from .._bridge.errand import callers_loop
from .._data.errors import ToolError
from .._data.log import logger

# A loop refers to its tasks only weakly, and nobody else waits for an abandoned one.
_running: set[asyncio.Task[None]] = set()


async def on_loop(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` there, and await what it gives if that can be awaited.

    A cancellation is passed on. A task that outlasts the grace is reported as abandoned. Only
    a stream's call of `handle` is in no step, and that is waited for as any request is.
    """
    loop, place = callers_loop.get(), current_place()
    if loop is None:
        raise ToolError(
            f"{name} belongs to an asyncio agent, and this request has no asyncio loop: "
            "make the outermost agent a hercules_trio.aio.Agent too"
        )
    job = _Job(name, lambda: function(*args, **kwargs))
    try:
        loop.call_soon_threadsafe(job.start, contextvars.copy_context())
    except RuntimeError:
        raise ToolError(f"{name} was not run: the caller's asyncio loop has closed") from None
    try:
        await job.ended.wait()
    except BaseException:
        if not job.call_off():
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(job.cancel)
            deadline = place.scope.grace_deadline() if place else math.inf
            with trio.CancelScope(deadline=deadline, shield=True):
                await job.ended.wait()
            if place and not job.finished.is_set():
                place.abandon(name, job.finished)
        raise
    return job.outcome()


class _Job:
    """One asyncio task. `start` and `cancel` are for its loop, and the rest for the Trio thread."""

    def __init__(self, name: str, function: Callable[[], Any]) -> None:
        self.finished = threading.Event()
        self.ended = trio.Event()
        self._name, self._function = name, function
        self._token = trio.lowlevel.current_trio_token()
        # Whoever takes this first decides whether the function runs at all, since a busy loop may
        # get to it only after the deadline.
        self._claim = threading.Lock()
        self._task: asyncio.Task[None] | None = None
        self._value: Any = None
        self._error: BaseException | None = None
        self._is_awaited = True

    def start(self, context: contextvars.Context) -> None:
        loop = asyncio.get_running_loop()
        self._task = loop.create_task(self._run(), name=self._name, context=context)
        _running.add(self._task)
        self._task.add_done_callback(self._report)

    def cancel(self) -> None:
        self._is_awaited = False
        if self._task is not None:
            self._task.cancel()

    def call_off(self) -> bool:
        """Keep the function from starting, if it has not yet. Gives whether that was in time."""
        return self._claim.acquire(blocking=False)

    def outcome(self) -> Any:
        error, self._error = self._error, None
        if error is None:
            return self._value
        try:
            raise error
        finally:
            del error

    async def _run(self) -> None:
        if not self._claim.acquire(blocking=False):
            return
        try:
            value = self._function()
            self._value = await value if inspect.isawaitable(value) else value
        # A `SystemExit` that left the task would stop the caller's whole loop.
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            self._error = error

    def _report(self, task: asyncio.Task[None]) -> None:
        _running.discard(task)
        self._task = None
        if task.cancelled():
            self._error = asyncio.CancelledError()
        elif self._error is None:
            self._error = task.exception()
        if not self._is_awaited:
            error, self._error = self._error, None
            if error is not None and not isinstance(error, asyncio.CancelledError | ToolError):
                logger.error("%s raised an exception once cancelled", self._name, exc_info=error)
        self.finished.set()
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self.ended.set)
