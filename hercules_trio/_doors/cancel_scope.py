"""`CancelScope`: what a caller outside Trio gives as a request's `cancel_scope`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio

from .._bridge.trio_thread import trio_thread


class CancelScope:
    """Give it to one request or to several. Cancelling it ends each with `cancelled`.

    It stands in for `trio.CancelScope`, which only Trio's own thread may cancel.
    """

    def __init__(self) -> None:
        self.cancel_called = False
        self._linked: set[trio.CancelScope] = set()

    def cancel(self) -> None:
        """Any thread or signal handler may call this, even before the request has begun."""
        self.cancel_called = True
        trio_thread.post(self._pass_on)

    @contextmanager
    def link(self) -> Iterator[trio.CancelScope]:
        """For the agent, in the Trio thread: an unentered scope that is cancelled with this one."""
        scope = trio.CancelScope()
        self._linked.add(scope)
        if self.cancel_called:
            scope.cancel()
        try:
            yield scope
        finally:
            self._linked.discard(scope)

    def for_each_request(self, act: Callable[[trio.CancelScope], None]) -> None:
        """For the agent, in the Trio thread: call `act` with each scope that `link` has given."""
        for scope in self._linked:
            act(scope)

    def _pass_on(self) -> None:
        self.for_each_request(trio.CancelScope.cancel)
