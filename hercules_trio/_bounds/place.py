"""Where in a request the current task is, so that a nested `handle` can join that request."""

from __future__ import annotations

import threading
from contextvars import ContextVar, Token
from types import TracebackType
from typing import Any, Protocol

from msgspec import Struct

from .._data.errors import ToolError
from .budget import Budget
from .call_key import CallKey
from .scope import BlockScope, Scope


class Host(Protocol):
    """What the code in a place may ask of the run, or the root, that the place belongs to."""

    budget: Budget
    deps: Any

    def max_iterations(self) -> int: ...

    def iterations_left(self) -> int: ...

    def reach(self, depth: int) -> None:
        """Note that work has gone this deep."""

    def abandon(self, name: str, finished: threading.Event) -> None:
        """Note that a tool's thread was left running."""

    async def call_tool(self, under: Place, name: str, arguments: dict[str, Any]) -> Any: ...


class RootHost(Struct, eq=False):
    """The host of a `LoopContext.initial` root, which has a budget but no tools and no result."""

    budget: Budget
    deps: Any = None

    def max_iterations(self) -> int:
        return self.budget.limits.max_iterations

    def iterations_left(self) -> int:
        return self.max_iterations()

    def reach(self, depth: int) -> None:
        pass

    def abandon(self, name: str, finished: threading.Event) -> None:
        pass

    async def call_tool(self, under: Place, name: str, arguments: dict[str, Any]) -> Any:
        raise outside_a_call(name)


def outside_a_call(name: str) -> ToolError:
    return ToolError(f"{name} was not run: call_tool works only during a tool call")


class Place(Struct, eq=False):
    """A scope, and the run and step that it belongs to. Entering it makes it the current place."""

    scope: Scope
    host: Host
    step: int | None = None
    call_id: str | None = None
    # What `with_max_iterations` gives each run that starts here.
    given_iterations: int | None = None
    key: CallKey | None = None
    # For a block, the place that it was derived from.
    around: Place | None = None
    # If its step has ended with the user's code still running, the event for that code's end.
    abandoned_until: threading.Event | None = None
    # What its tool had found, for the observation if the step is interrupted.
    findings: str = ""
    _token: Token[Place | None] | None = None

    def abandon(self, name: str, finished: threading.Event) -> None:
        self.abandoned_until = finished
        self.host.abandon(name, finished)

    def derive(self) -> tuple[Place, BlockScope]:
        """A new block that is not yet entered, with its scope for the caller to narrow.

        It goes under the innermost place that is entered below this one. A tool can therefore
        keep using the `ctx` that it was given inside its own `with` blocks.
        """
        entered = current_place()
        above = entered if entered and entered.scope.descends_from(self.scope) else self
        scope = above.scope.for_block()
        block = Place(
            scope,
            above.host,
            step=above.step,
            call_id=above.call_id,
            given_iterations=above.given_iterations,
            key=above.key,
            around=above if above.scope.was_entered else above.around,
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
        self.make_former()
        return self.scope.exit(kind, error, traceback)

    def make_current(self) -> None:
        self._token = _current.set(self)

    def make_former(self) -> None:
        assert self._token is not None
        _current.reset(self._token)


_current: ContextVar[Place | None] = ContextVar("hercules_trio.place", default=None)


def current_place() -> Place | None:
    """The innermost place that is still open, or `None` once its step has ended.

    A task keeps the context variables that it was started with, and may outlive those places.
    """
    place = _current.get()
    while place is not None and place.scope.has_ended():
        place = place.around
    return place


def is_left_behind() -> bool:
    """Whether the current code belongs to a step whose abandoned work is still running."""
    place = _current.get()
    while place is not None:
        if place.abandoned_until is not None:
            return not place.abandoned_until.is_set()
        place = place.around
    return False


def forget_place() -> None:
    """Put the current task outside every request."""
    _current.set(None)
