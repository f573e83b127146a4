"""One async function, run in the Trio thread for a caller outside it."""

from collections.abc import Awaitable, Callable
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar, cast

import trio

from .trio_thread import trio_thread

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")

# The loop that the current request was made from. Every task and thread of a request inherits it.
callers_loop: "ContextVar[AbstractEventLoop | None]" = ContextVar(
    "hercules_trio.callers_loop", default=None
)


def never() -> bool:
    return False


class Caller(Protocol):
    """The asyncio loop or the plain thread that one errand is for."""

    def context(self) -> Context:
        """A copy of the caller's context variables."""

    def post(self, callback: Callable[[], object]) -> None:
        """From the Trio thread: have the caller call this, in the order of posting."""

    def finish(self) -> None:
        """From the Trio thread: the errand is over, and nothing more will be posted."""


class Errand(Generic[T]):
    def __init__(self, function: Callable[[], Awaitable[T]], caller: Caller) -> None:
        self._function, self._caller = function, caller
        self.has_started = False
        self._scope = trio.CancelScope()
        self._value: T | None = None
        self._error: BaseException | None = None

    def start(self) -> None:
        trio_thread.spawn(self._run, self._caller.context(), then=self._caller.finish)
        self.has_started = True

    def cancel(self) -> None:
        """Cancel it from outside. It then has no outcome."""
        trio_thread.post(self._scope.cancel)

    def outcome(self) -> T:
        """Its value, once it is over. An exception is raised once."""
        if (error := self._error) is None:
            return cast(T, self._value)
        self._error = None
        try:
            raise error
        finally:
            # The traceback refers to this frame, so keeping the name would make a cycle.
            del error

    async def _run(self) -> None:
        try:
            with self._scope:
                self._value = await self._function()
        except BaseException as error:
            self._error = error
