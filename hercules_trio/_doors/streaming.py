"""A streamed request as its caller outside Trio sees it."""

from collections.abc import Awaitable, Callable
from typing import Any, Generic

from .._agent.stream import NOT_ENDED, Backlog
from .._bridge.errand import Caller, Errand
from .._data.errors import is_interruption
from .._data.result import OutputT, Result
from ..events import Listener
from .cancel_scope import CancelScope
from .relay import Relay

Handle = Callable[[Relay, CancelScope], Awaitable[Result[Any]]]


class Streaming(Generic[OutputT]):
    """It holds nothing of the task or the thread that began it, so any other may end it."""

    def __init__(self, handle: Handle, caller: Caller, listener: Listener | None) -> None:
        self.backlog = Backlog()
        self._handle = handle
        self._relay, self._scope = Relay(caller, listener, self.backlog), CancelScope()
        self._result: Result[OutputT] | None = None
        self.errand = Errand(self._run, caller)

    def result(self) -> Result[OutputT]:
        if (result := self._result or self._relay.interrupted) is None:
            raise RuntimeError(NOT_ENDED)
        return result

    def cancel(self) -> None:
        self._scope.cancel()

    def leave(self, error: BaseException | None) -> None:
        """A signal or an outer cancellation leaves a stored run open. All else finishes it."""
        if error is not None and is_interruption(error):
            self.errand.cancel()
        else:
            self.cancel()

    async def _run(self) -> None:
        self._result = await self._handle(self._relay, self._scope)
