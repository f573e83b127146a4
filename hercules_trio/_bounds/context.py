"""`LoopContext`: the view that tools, policies and handlers have of their scope and budget."""

from __future__ import annotations

import copy
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import trio
from msgspec.structs import replace

from .._data.limits import AgentConfig, BoundedExecutionOptions, check_limit, limits_of, overridden
from .budget import Budget
from .place import Place, RootHost
from .scope import NEVER, BlockScope

if TYPE_CHECKING:
    import typing_extensions

    from .outside import OutsideBlock

    DepsT = typing_extensions.TypeVar("DepsT", default=Any)
else:
    DepsT = TypeVar("DepsT")


class LoopContext(Generic[DepsT]):
    """What a tool, a policy or a handler may know and do about its request.

    Annotate a tool's parameter with this type to receive it. Its properties can be read from a
    tool's thread.
    """

    # This is no struct, because a tool that returned one would have its whole run sent as JSON.
    __slots__ = ("_outside", "_place")

    def __init__(self, place: Place) -> None:
        self._place = place
        self._outside: OutsideBlock | None = None

    def __copy__(self) -> LoopContext[DepsT]:
        return LoopContext(replace(self._place, scope=copy.copy(self._place.scope)))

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
        return LoopContext(Place(scope, RootHost(Budget.shared(limits))))

    @property
    def max_iterations(self) -> int:
        """The limit on rounds of tool calls that is in force here."""
        given = self._place.given_iterations
        return self._place.host.max_iterations() if given is None else given

    @property
    def wall_clock_timeout(self) -> float:
        """The nearest timeout that was asked for, in seconds."""
        return self._place.scope.timeout

    @property
    def start_time(self) -> float:
        """When `wall_clock_timeout` began to count, on Trio's clock."""
        return self._place.scope.start

    @property
    def elapsed(self) -> float:
        """Seconds since `start_time`."""
        return self._place.scope.now() - self.start_time

    @property
    def recursion_depth(self) -> int:
        """How deeply this work is nested. The request is at 0."""
        return self._place.scope.depth

    @property
    def max_recursion_depth(self) -> int:
        """The deepest level that work may reach from here."""
        return self._place.scope.max_depth

    @property
    def is_recursion_exceeded(self) -> bool:
        """Whether one more level would be refused."""
        return self.recursion_depth >= self.max_recursion_depth

    @property
    def is_wall_clock_expired(self) -> bool:
        """Whether the time ran out. Leaving the context settles the answer."""
        scope = self._place.scope
        return min(scope.now(), scope.ended_at) >= scope.deadline

    @property
    def cancellation_requested(self) -> bool:
        """Whether the request was flagged or stopped. Long work in a thread should poll this."""
        scope = self._place.scope
        return scope.is_flagged() or scope.stop.stopped_at != NEVER

    @property
    def call_id(self) -> str | None:
        """The id of this tool call, or `None` outside one."""
        return self._place.call_id

    @property
    def idempotency_key(self) -> str:
        """A UUID that no other call has, and that this call has again if it is repeated.

        Give it to a service that does the work once for each key.
        """
        if self._place.key is None:
            raise RuntimeError("only the context of a call has an idempotency_key")
        return self._place.key.text()

    @property
    def deps(self) -> DepsT:
        """The object that the caller gave to `handle`."""
        deps: DepsT = self._place.host.deps
        return deps

    @property
    def remaining_seconds(self) -> float:
        """Until this work is stopped, by whichever deadline comes first."""
        return self._place.scope.remaining_seconds()

    @property
    def remaining_iterations(self) -> int:
        """How many rounds of tool calls are left."""
        given = self._place.given_iterations
        return self._place.host.iterations_left() if given is None else given

    @property
    def remaining_tool_calls(self) -> int:
        """How many tool calls are left, under every limit above this work."""
        return self._place.host.budget.calls_left()

    @property
    def remaining_tokens(self) -> int | None:
        """The tokens that are left, or `None` without a limit. Accounts are not counted."""
        return self._place.host.budget.tokens_left()

    @property
    def remaining_cost_usd(self) -> float | None:
        """The dollars that are left, or `None` without a limit. Accounts are not counted."""
        return self._place.host.budget.cost_left()

    def request_cancellation(self) -> None:
        """Flag the whole request: running tools finish, and nothing new starts."""
        self._place.scope.flag()

    async def call_tool(self, name: str, /, **arguments: Any) -> Any:
        """Run a tool one level deeper, charged, and give its value or raise `ToolError`.

        Cancelling the caller cancels the tool.
        """
        block, _ = self._place.derive()
        return await block.host.call_tool(block, name, arguments)

    def with_max_iterations(self, n: int) -> LoopContext[DepsT]:
        """Derive a context in which each nested run gets `n` rounds of tool calls."""
        check_limit("max_iterations", n)
        block, _ = self._place.derive()
        block.given_iterations = n
        return LoopContext(block)

    def with_timeout(self, seconds: float) -> LoopContext[DepsT]:
        """Derive a context whose block is left quietly `seconds` after it is entered."""
        check_limit("timeout_seconds", seconds)
        block, scope = self._place.derive()
        scope.limit_time(seconds)
        return LoopContext(block)

    def tick_recursion(self) -> LoopContext[DepsT]:
        """Derive a context one level down, or raise `ToolError` if that is too deep."""
        block, scope = self._place.derive()
        scope.descend()
        return LoopContext(block)

    def __enter__(self) -> Self:
        place = self._place
        if place.scope.was_entered:
            raise RuntimeError("a LoopContext is entered once; derive a child with a with_ method")
        if trio.lowlevel.in_trio_run():
            place.host.reach(place.scope.depth)
            place.__enter__()
        else:
            from .outside import OutsideBlock

            self._outside = OutsideBlock(place)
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
        return self._place.__exit__(kind, error, traceback)
