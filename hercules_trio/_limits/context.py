"""Tells user code, and the requests that it starts, where in a request they are running.

A `CallContext` is a position in a request: a cancel scope, with the run and the step that it
belongs to. The runtime enters one around each call of user code, and keeps the current one in a
context variable. That is how a tool's call of `handle` joins the outer request without being passed
anything: it finds `current_context()`, and takes children of that scope and that budget.

`LoopContext` is the public view of a `CallContext`, and has no state of its own.
"""

from __future__ import annotations

import copy
import sys
import threading
import weakref
from contextlib import suppress
from contextvars import ContextVar, Token
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self, TypeVar

import trio
from msgspec import Struct
from msgspec.structs import replace

from .._types.errors import ToolError
from .._types.limits import AgentConfig, BoundedExecutionOptions, check_limit, limits_of, overridden
from .._util.trio_thread import CLOCK, trio_thread
from .budget import Budget
from .scope import NEVER, BlockScope, Scope

_current: ContextVar[CallContext | None] = ContextVar("hercules_trio.call_context", default=None)

if TYPE_CHECKING:
    import typing_extensions

    DepsT = typing_extensions.TypeVar("DepsT", default=Any)
else:
    DepsT = TypeVar("DepsT")


class LoopContext(Generic[DepsT]):
    """What a tool, a policy or a handler may know and do about its request.

    Annotate a tool's parameter with this type to receive it. Its properties can be read from a
    tool's thread.
    """

    # This must not be a msgspec struct, or a tool that returned its `ctx` would have the whole run
    # encoded as JSON and sent to the model.
    __slots__ = ("_context", "_outside")

    def __init__(self, context: CallContext) -> None:
        self._context = context
        self._outside: OutsideBlock | None = None

    def __copy__(self) -> LoopContext[DepsT]:
        return LoopContext(replace(self._context, scope=copy.copy(self._context.scope)))

    def __repr__(self) -> str:
        return f"<LoopContext at depth {self.recursion_depth}, call {self.call_id}>"

    @classmethod
    def initial(
        cls, config: AgentConfig | None = None, options: BoundedExecutionOptions | None = None
    ) -> LoopContext[Any]:
        """Make a root, to enter with `with`. Requests inside it share its budget and deadline."""
        config = config or AgentConfig()
        limits = overridden(limits_of(config), options)
        scope = BlockScope.root(limits, config.grace_seconds)
        return LoopContext(CallContext(scope, RootHost(Budget.shared(limits))))

    @property
    def max_iterations(self) -> int:
        """The limit on rounds of tool calls that is in force here."""
        given = self._context.given_iterations
        return self._context.host.max_iterations() if given is None else given

    @property
    def wall_clock_timeout(self) -> float:
        """The innermost timeout that has been set, in seconds."""
        return self._context.scope.timeout

    @property
    def start_time(self) -> float:
        """When `wall_clock_timeout` began to count, on Trio's clock."""
        return self._context.scope.start

    @property
    def elapsed(self) -> float:
        """Seconds since `start_time`."""
        return self._context.scope.now() - self.start_time

    @property
    def recursion_depth(self) -> int:
        """How deeply this work is nested. The request is at 0."""
        return self._context.scope.depth

    @property
    def max_recursion_depth(self) -> int:
        """The deepest level that work may reach from here."""
        return self._context.scope.max_depth

    @property
    def is_recursion_exceeded(self) -> bool:
        """Whether one more level would be refused."""
        return self.recursion_depth >= self.max_recursion_depth

    @property
    def is_wall_clock_expired(self) -> bool:
        """Whether the deadline has passed. The answer stops changing once the context is left."""
        scope = self._context.scope
        return min(scope.now(), scope.ended_at) >= scope.deadline

    @property
    def cancellation_requested(self) -> bool:
        """Whether the request has been told to stop. Long work in a thread should poll this."""
        scope = self._context.scope
        return scope.is_flagged() or scope.stop.stopped_at != NEVER

    @property
    def call_id(self) -> str | None:
        """The id of this tool call, or `None` outside one."""
        return self._context.call_id

    @property
    def idempotency_key(self) -> str:
        """A UUID that is unique to this call, and that stays the same if the call is repeated.

        Pass it to a service that does its work only once for each key.
        """
        if self._context.key is None:
            raise RuntimeError("only the context of a call has an idempotency_key")
        return self._context.key.text()

    @property
    def deps(self) -> DepsT:
        """The object that the caller gave to `handle`."""
        deps: DepsT = self._context.host.deps
        return deps

    @property
    def metadata(self) -> dict[str, str]:
        """A copy of the request's metadata, including what it inherits from its conversation."""
        return self._context.host.metadata()

    @property
    def run_id(self) -> str | None:
        """The id that the whole request is stored under, or `None` without a store."""
        return self._context.host.run_id()

    @property
    def pending_id(self) -> str:
        """The id that this call will have in `Result.pending` if its tool returns `Wait`.

        It can be answered at once, and stays the same if the call is repeated. Where the call could
        not wait, this raises `ToolError`, so that the tool stops before it has promised anything.
        """
        return self._context.host.pending_id(self._context)

    @property
    def remaining_seconds(self) -> float:
        """The seconds until this work is stopped, by whichever deadline comes first."""
        return self._context.scope.remaining_seconds()

    @property
    def remaining_iterations(self) -> int:
        """How many rounds of tool calls are left."""
        given = self._context.given_iterations
        return self._context.host.iterations_left() if given is None else given

    @property
    def remaining_tool_calls(self) -> int:
        """How many tool calls are left, under every limit above this work."""
        return self._context.host.budget.calls_left()

    @property
    def remaining_tokens(self) -> int | None:
        """The tokens that are left, or `None` without a limit. Accounts are not counted."""
        return self._context.host.budget.tokens_left()

    @property
    def remaining_cost_usd(self) -> float | None:
        """The dollars that are left, or `None` without a limit. Accounts are not counted."""
        return self._context.host.budget.cost_left()

    def request_cancellation(self) -> None:
        """Ask the whole request to stop. Running tools finish, and nothing new starts."""
        self._context.scope.flag()

    async def call_tool(self, name: str, /, **arguments: Any) -> Any:
        """Run a tool one level deeper, and return its value or raise `ToolError`.

        The call counts against the request's limits. Cancelling the caller cancels the tool.
        """
        block, _ = self._context.derive()
        return await block.host.call_tool(block, name, arguments)

    def with_max_iterations(self, n: int) -> LoopContext[DepsT]:
        """Derive a context in which each nested run gets `n` rounds of tool calls."""
        check_limit("max_iterations", n)
        block, _ = self._context.derive()
        block.given_iterations = n
        return LoopContext(block)

    def with_timeout(self, seconds: float) -> LoopContext[DepsT]:
        """Derive a context whose block is cancelled `seconds` after entry, with no exception."""
        check_limit("timeout_seconds", seconds)
        block, scope = self._context.derive()
        scope.limit_time(seconds)
        return LoopContext(block)

    def tick_recursion(self) -> LoopContext[DepsT]:
        """Derive a context one level down, or raise `ToolError` if that is too deep."""
        block, scope = self._context.derive()
        scope.descend()
        return LoopContext(block)

    def __enter__(self) -> Self:
        context = self._context
        if context.scope.was_entered:
            raise RuntimeError("a LoopContext is entered once; derive a child with a with_ method")
        if trio.lowlevel.in_trio_run():
            context.host.note_depth(context.scope.depth)
            context.__enter__()
        else:
            self._outside = OutsideBlock(context)
            self._outside.enter()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if self._outside is not None:
            return self._outside.leave(error)
        return self._context.__exit__(kind, error, traceback)


class CallContext(Struct, eq=False):
    """A position in a request. Entering it enters its scope, and makes it the current context.

    It stands either for a step, such as a tool call, or for a `with` block of a `LoopContext`.
    """

    scope: Scope
    host: Host
    step: int | None = None
    call_id: str | None = None
    # The `max_iterations` for each run that starts here, if `with_max_iterations` has set that.
    given_iterations: int | None = None
    key: CallKey | None = None
    # For a block, the nearest context around it that was entered. A step has none.
    derived_from: CallContext | None = None
    # If the step had to abandon its thread or its asyncio task, an event for when that ends.
    abandoned_until: threading.Event | None = None
    # A tool may keep its partial output here. The model is shown it if the step is interrupted.
    findings: str = ""
    _token: Token[CallContext | None] | None = None

    def abandon(self, name: str, finished: threading.Event) -> None:
        """Record that this step's code could not be stopped. `finished` is set when it ends."""
        self.abandoned_until = finished
        self.host.abandon(name, finished)

    def derive(self) -> tuple[CallContext, BlockScope]:
        """Make the context for a new `with` block. The caller may narrow the scope before entry.

        If the task is already in a block below this context, the new block goes inside that block.
        A tool can therefore nest `with ctx.with_timeout(...)` blocks, always using the `ctx` that
        it was given.
        """
        entered = current_context()
        parent = entered if entered and entered.scope.descends_from(self.scope) else self
        scope = parent.scope.for_block()
        block = CallContext(
            scope,
            parent.host,
            step=parent.step,
            call_id=parent.call_id,
            given_iterations=parent.given_iterations,
            key=parent.key,
            derived_from=parent if parent.scope.was_entered else parent.derived_from,
        )
        return block, scope

    def __enter__(self) -> None:
        self.scope.enter()
        self.make_current()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        self.restore_previous()
        return self.scope.exit(kind, error, traceback)

    def make_current(self) -> None:
        self._token = _current.set(self)

    def restore_previous(self) -> None:
        assert self._token is not None
        _current.reset(self._token)


def current_context() -> CallContext | None:
    """The innermost context that is still open, or `None` outside a request.

    A task keeps the context variables that it was started with, and may outlive the contexts in
    them. It then falls back from an ended block to the enclosing context, and from an ended step to
    `None`.
    """
    context = _current.get()
    while context is not None and context.scope.has_ended():
        context = context.derived_from
    return context


def is_in_abandoned_call() -> bool:
    """Whether the calling code belongs to a step that has ended and left its work running."""
    context = _current.get()
    while context is not None:
        if context.abandoned_until is not None:
            return not context.abandoned_until.is_set()
        context = context.derived_from
    return False


def clear_context() -> None:
    """Put the current task outside every request."""
    _current.set(None)


class CallKey(Struct, eq=False, gc=False):
    """The source of a call's `idempotency_key`.

    `path` is built only from things that are the same when a call is repeated after a crash. It
    starts with the request's random key, so no two requests have a path in common.
    """

    path: str
    # How many times this call has used `ctx.call_tool`, for each tool.
    _counts: dict[str, int] | None = None

    def next_below(self, tool: str) -> CallKey:
        """The key for the next call of `tool` that this call makes with `ctx.call_tool`."""
        counts = self._counts = self._counts or {}
        counts[tool] = counts.get(tool, 0) + 1
        return CallKey(f"{self.path}\n{tool}\n{counts[tool]}")

    def text(self) -> str:
        """The key as a UUID, since some services accept no other form."""
        import uuid

        return str(uuid.uuid5(uuid.NAMESPACE_OID, self.path))


class Host(Protocol):
    """What a context needs from the run that it belongs to.

    `RunContext` implements this. It is a protocol because this package cannot import `_run`.
    """

    budget: Budget
    deps: Any

    def max_iterations(self) -> int: ...

    def iterations_left(self) -> int: ...

    def metadata(self) -> dict[str, str]: ...

    def run_id(self) -> str | None: ...

    def pending_id(self, context: CallContext) -> str: ...

    def note_depth(self, depth: int) -> None:
        """Record that work has reached this depth, for `Usage.max_depth`."""

    def abandon(self, name: str, finished: threading.Event) -> None:
        """Record that a tool's code was left running, for `Result.abandoned`."""

    async def call_tool(self, under: CallContext, name: str, arguments: dict[str, Any]) -> Any: ...


class RootHost(Struct, eq=False):
    """The host of a `LoopContext.initial` root, which has a budget but no tools and no result."""

    budget: Budget
    deps: Any = None

    def max_iterations(self) -> int:
        return self.budget.limits.max_iterations

    def iterations_left(self) -> int:
        return self.max_iterations()

    def metadata(self) -> dict[str, str]:
        return {}

    def run_id(self) -> str | None:
        return None

    def pending_id(self, context: CallContext) -> str:
        raise ToolError("only a tool call has a pending_id")

    def note_depth(self, depth: int) -> None:
        pass

    def abandon(self, name: str, finished: threading.Event) -> None:
        pass

    async def call_tool(self, under: CallContext, name: str, arguments: dict[str, Any]) -> Any:
        raise outside_a_call(name)


def outside_a_call(name: str) -> ToolError:
    return ToolError(f"{name} was not run: call_tool works only during a tool call")


class OutsideBlock:
    """The `with` block of a `LoopContext` in an asyncio task or a plain thread.

    Requests that are made inside the block get its limits, as they would under Trio. The block's
    own deadline also cancels an asyncio task, in the way that `asyncio.timeout` does. Nothing can
    interrupt a plain thread.

    The shared Trio thread uses `time.monotonic` as its clock (`CLOCK`). Any thread can read that,
    so entering a block never waits for the Trio thread.
    """

    def __init__(self, context: CallContext) -> None:
        scope = context.scope
        assert isinstance(scope, BlockScope), "every other scope is entered by the runtime"
        if scope.parent is not None and scope.parent.now != CLOCK.current_time:
            raise RuntimeError("the context of a Trio agent's request is entered only under Trio")
        self._context, self._scope = context, scope
        self._timer: Any = None
        # The task, once the deadline has cancelled it, and how many cancellations it had on entry.
        # The count tells our own cancellation from one that came from outside.
        self._cancelled_task: Any = None
        self._cancellations_before = 0

    def enter(self) -> None:
        scope = self._scope
        scope.enter_outside_trio(CLOCK.current_time)
        self._context.make_current()
        trio_thread.post(self._report_depth)
        # An inherited deadline needs no timer here, because its own scope cancels the whole call.
        has_own_deadline = scope.deadline < (scope.parent.deadline if scope.parent else NEVER)
        if has_own_deadline and (task := _asyncio_task()) is not None:
            self._cancellations_before = task.cancelling()
            # The block may be in an async generator. A task refers to the generator that it ran, so
            # a strong reference to the task would keep that generator from ever being collected and
            # closed.
            cancel = partial(self._cancel_task, weakref.ref(task))
            self._timer = task.get_loop().call_later(scope.remaining_seconds(), cancel)

    def leave(self, error: BaseException | None) -> bool:
        """End the block. Return whether `error` is its own cancellation, which is suppressed."""
        scope = self._scope
        trio_thread.post(partial(scope.cancel, scope.end_outside_trio()))
        if self._timer is not None:
            self._timer.cancel()
        # Another task may close the generator that the block is in. The context variable was never
        # set in that task, and resetting it raises `ValueError`.
        with suppress(ValueError):
            self._context.restore_previous()
        if (
            self._cancelled_task is None
            or self._cancelled_task.uncancel() > self._cancellations_before
        ):
            return False
        return isinstance(error, sys.modules["asyncio"].CancelledError)

    def _cancel_task(self, reference: weakref.ref[Any]) -> None:
        if (task := reference()) is not None and task.cancel():
            self._cancelled_task = task

    def _report_depth(self) -> None:
        """In the Trio thread, tell the run how deep this block is, unless its step has ended."""
        step = self._scope.parent
        while isinstance(step, BlockScope):
            step = step.parent
        if step is not None and not step.has_ended():
            self._context.host.note_depth(self._scope.depth)


def _asyncio_task() -> Any:
    try:
        return sys.modules["asyncio"].current_task()
    except (KeyError, RuntimeError):
        return None
