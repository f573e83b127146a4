"""Wraps the tools, policies, hooks and handlers of an `aio.Agent`, for the core to call.

The user's async functions use asyncio, and objects such as connections that belong to their own
event loop. They cannot run in the Trio thread. `on_loop` runs each as a task on the loop that made
the request, while its step waits under Trio and passes any cancellation on.
"""

import asyncio
import contextvars
import copy
import inspect
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import trio
from msgspec import Struct
from msgspec.structs import replace

from .._limits.context import LoopContext, current_context
from .._model import ToolSpec
from .._skills import Skill
from .._tool.decorator import tool_from
from .._tool.function import FunctionTool, ThreadTool, is_async
from .._tool.observation import Observed, observed
from .._tool.process import ProcessTool
from .._tool.tool import Owner, Tool, Toolset
from .._types.errors import ToolError
from .._util.asyncio_caller import mailbox_of
from .._util.log import logger
from .._util.trio_thread import callers_loop

# An event loop keeps only weak references to its tasks, and nothing else holds an abandoned task.
_running: set[asyncio.Task[None]] = set()

_PACKAGE_PREFIX = f"{__name__.partition('.')[0]}."


def tool_for_asyncio(given: Tool | Toolset | Callable[..., Any]) -> Tool | Toolset:
    """Adapt a tool to where its code has to run. Built-in tools use Trio, and stay as they are."""
    if isinstance(given, Toolset):
        return given
    tool = tool_from(given)
    if isinstance(tool, ProcessTool):
        return tool.under_asyncio()
    if isinstance(tool, ThreadTool):
        adapted = copy.copy(tool)
        adapted.function = partial(_in_thread, tool.name, tool.function)
        return adapted
    code = tool.function if isinstance(tool, FunctionTool) else tool.invoke
    is_built_in = (getattr(code, "__module__", None) or "").startswith(_PACKAGE_PREFIX)
    return tool if is_built_in else _LoopTool(tool)


def skill_for_asyncio(skill: Skill) -> Skill:
    if skill.handler is None:
        return skill
    runner = on_loop if is_async(skill.handler) else _in_thread
    return replace(skill, handler=partial(runner, skill.name, skill.handler))


class LoopCallback(Struct, frozen=True):
    """Runs a policy, a hook or `deps_from` on the caller's loop.

    Two wrappers of the same function are equal, so one that nested agents share is called only
    once.
    """

    name: str
    function: Callable[..., Any]

    async def __call__(self, *arguments: Any) -> Any:
        return await on_loop(self.name, self.function, *arguments)


class _LoopTool(Tool):
    """Invokes a tool on the caller's loop. Everything else is passed straight to that tool."""

    def __init__(self, inner: Tool) -> None:
        super().__init__(
            inner.name,
            inner.description,
            inner.parameters,
            timeout_seconds=inner.timeout_seconds,
            sequential=inner.sequential,
            polling=inner.polling,
            needs_approval=inner.needs_approval,
            repeatable=inner.repeatable,
        )
        self._inner, self.resumable, self.waits = inner, inner.resumable, inner.waits

    def spec(self) -> ToolSpec:
        return self._inner.spec()

    def result_schema(self) -> dict[str, Any] | None:
        return self._inner.result_schema()

    def attach(self, owner: Owner) -> Tool:
        attached = self._inner.attach(owner)
        return self if attached is self._inner else _LoopTool(attached)

    def bind(self, arguments: dict[str, Any]) -> Any:
        return self._inner.bind(arguments)

    def bound_as_json(self, bound: Any, arguments: dict[str, Any]) -> dict[str, Any]:
        return self._inner.bound_as_json(bound, arguments)

    def runs_as(self) -> str:
        return self._inner.runs_as()

    async def invoke(self, bound: Any, ctx: LoopContext) -> Any:
        return await on_loop(self.name, self._invoke_on_loop, bound, ctx)

    async def _invoke_on_loop(self, bound: Any, ctx: LoopContext) -> Observed:
        value = await self._inner.invoke(bound, ctx)
        # Convert the value to text here. It may be bound to this loop, or another task may change
        # it.
        return Observed(value, *observed(value))


def _in_thread(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a synchronous function, in the worker thread that the core has given it.

    A synchronous decorator can hide an async function. The result is then an awaitable, which has
    to be awaited on the caller's loop and not under Trio.
    """
    value = function(*args, **kwargs)
    return on_loop(name, lambda: value) if inspect.isawaitable(value) else value


async def on_loop(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Under Trio, call `function` on the caller's asyncio loop, and await its result there.

    A cancellation is passed on to the asyncio task, which has until the grace deadline to end.
    After that it is reported as abandoned. A stream's call of an overridden `handle` is the one use
    outside a step. It is awaited for as long as it takes, since the request bounds its own
    clean-up.
    """
    loop, call_context = callers_loop.get(), current_context()
    if loop is None:
        raise ToolError(
            f"{name} belongs to an asyncio agent, and this request has no asyncio loop: "
            "make the outermost agent a hercules_trio.aio.Agent too"
        )
    if loop.is_closed():
        raise ToolError(f"{name} was not run: the caller's asyncio loop has closed")
    # The mailbox also carries the events, so a listener hears of a call before that call starts.
    task, mailbox = _LoopTask(name, lambda: function(*args, **kwargs)), mailbox_of(loop)
    mailbox.post(contextvars.copy_context().run, task.start)
    try:
        await task.ended.wait()
    except BaseException:
        if not task.prevent_start():
            mailbox.post(_LoopTask.cancel, task)
            deadline = call_context.scope.grace_deadline() if call_context else math.inf
            with trio.CancelScope(deadline=deadline, shield=True):
                await task.ended.wait()
            if call_context and not task.finished.is_set():
                call_context.abandon(name, task.finished)
        raise
    return task.outcome()


class _LoopTask:
    """An asyncio task that a Trio task waits for.

    The Trio thread calls `prevent_start` and `outcome`. The other methods run on the asyncio loop.
    """

    def __init__(self, name: str, function: Callable[[], Any]) -> None:
        # Both are set when the task is done. `finished` can be read from any thread, even after the
        # Trio run has ended, and `ended` can be awaited.
        self.finished = threading.Event()
        self.ended = trio.Event()
        self._name, self._function = name, function
        self._token = trio.lowlevel.current_trio_token()
        # A busy loop may reach the task only after its deadline, and the function must not start
        # then. `_run` and `prevent_start` race for this lock, and the winner decides.
        self._start_lock = threading.Lock()
        self._task: asyncio.Task[None] | None = None
        self._value: Any = None
        self._error: BaseException | None = None
        self._is_awaited = True

    def start(self) -> None:
        """Create the task. It, the loop's task factory and `_on_done` see the current context."""
        self._task = asyncio.create_task(self._run(), name=self._name)
        _running.add(self._task)
        self._task.add_done_callback(self._on_done)

    def cancel(self) -> None:
        self._is_awaited = False
        if self._task is not None:
            self._task.cancel()

    def prevent_start(self) -> bool:
        """Keep the function from ever starting. Return `False` if it has already started."""
        return self._start_lock.acquire(blocking=False)

    def outcome(self) -> Any:
        """Return the function's value, or raise its exception."""
        error, self._error = self._error, None
        if error is None:
            return self._value
        try:
            raise error
        finally:
            # The traceback refers to this frame, so the local variable would make a reference
            # cycle.
            del error

    async def _run(self) -> None:
        if not self._start_lock.acquire(blocking=False):
            return
        try:
            value = self._function()
            self._value = await value if inspect.isawaitable(value) else value
        # A `SystemExit` that escaped from the task would stop the caller's whole loop.
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            self._error = error

    def _on_done(self, task: asyncio.Task[None]) -> None:
        _running.discard(task)
        self._task = None
        if task.cancelled():
            self._error = asyncio.CancelledError()
        elif self._error is None:
            self._error = task.exception()
        # Nobody will read the outcome of a cancelled task, so log an unexpected exception.
        if not self._is_awaited:
            error, self._error = self._error, None
            if error is not None and not isinstance(error, asyncio.CancelledError | ToolError):
                logger.error("%s raised an exception once cancelled", self._name, exc_info=error)
        self.finished.set()
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self.ended.set)
