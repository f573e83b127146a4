"""`Agent.stream`: a request's events as an async iterable.

The request runs in a task of its own, with a listener that puts its events in a buffer. The buffer
never blocks, because a slow reader must not make the request miss its deadline.

A stream is a context manager and not an async generator. The request's task needs a nursery, and a
generator must not yield inside one. `_portal/agent.py` reuses the buffer for the other two agents.
"""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Generic, Self

import trio
from msgspec.structs import replace

from .._types.result import OutputT, Result
from .._util.errors import is_interruption
from .._util.trio_helpers import open_plain_nursery
from ..events import Event, Listener, TextDelta, TextWithdrawn

# Once this many events are waiting, each step's further text is merged into one `TextDelta`.
_MERGE_THRESHOLD = 64

NOT_ENDED = "the request has not ended: read the events to their end first"


@asynccontextmanager
async def open_stream(
    handle: Callable[[StreamListener[OutputT], trio.CancelScope], Awaitable[Result[OutputT]]],
    on_event: Listener | None,
) -> AsyncIterator[EventStream[OutputT]]:
    """Run `handle` while the block runs. Leaving cancels it, and waits for its clean-up."""
    listener: StreamListener[OutputT] = StreamListener(on_event)
    scope = trio.CancelScope()

    async def run() -> None:
        try:
            listener.end(await handle(listener, scope))
        except trio.Cancelled:
            if listener.interrupted is not None:
                listener.end(listener.interrupted)
            raise

    async with open_plain_nursery() as nursery:
        nursery.start_soon(run)
        # Wait for the first event, so that a request that cannot start raises here.
        await listener.wait()
        try:
            yield EventStream(listener, scope)
        except BaseException as error:
            # Cancelling `scope` finishes a stored run for good. After a signal or an outer
            # cancellation the run should stay resumable, so we leave the nursery to cancel it.
            if not is_interruption(error):
                scope.cancel()
            raise
        scope.cancel()


class EventStream(Generic[OutputT]):
    """What `Agent.stream` returns. Iterate over it for the events.

    Waiting for an event can be cancelled, and no event is lost.
    """

    def __init__(self, listener: StreamListener[OutputT], scope: trio.CancelScope) -> None:
        self._listener = listener
        self._scope = scope

    @property
    def result(self) -> Result[OutputT]:
        """The result, once the events have ended or the block is left, even by a cancellation.

        Reading it any earlier raises `RuntimeError`.
        """
        if self._listener.result is None:
            raise RuntimeError(NOT_ENDED)
        return self._listener.result

    def cancel(self) -> None:
        """Stop the request. Its remaining events still arrive, and its result says `cancelled`."""
        self._scope.cancel()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        listener = self._listener
        if listener.buffer.has_any() or listener.result is not None:
            await trio.lowlevel.checkpoint()
        await listener.wait()
        if (event := listener.buffer.take()) is None:
            raise StopAsyncIteration
        return event


class ResultListener(Generic[OutputT]):
    """A listener that also receives the result of a run that is cancelled from outside.

    `handle` then raises `trio.Cancelled` and returns nothing, but a stream must still have a
    result. `AgentRuntime.execute` puts it in `interrupted`.
    """

    interrupted: Result[OutputT] | None = None


class StreamListener(ResultListener[OutputT]):
    """The listener behind a stream. It buffers events, and passes them to the user's `on_event`."""

    def __init__(self, on_event: Listener | None) -> None:
        self.result: Result[OutputT] | None = None
        self.buffer = EventBuffer()
        self._on_event = on_event
        self._readers = trio.lowlevel.ParkingLot()

    def __call__(self, event: Event) -> None:
        self.buffer.add(event)
        self._readers.unpark()
        if self._on_event is not None:
            self._on_event(event)

    def end(self, result: Result[OutputT]) -> None:
        self.result = result
        self._readers.unpark_all()

    async def wait(self) -> None:
        """Wait until the buffer has an event, or the request has ended."""
        while not self.buffer.has_any() and self.result is None:
            await self._readers.park()


class EventBuffer:
    """The events that have not been read yet.

    It has no fixed capacity, but the request's limits bound its size. A step has only a few events
    apart from its text deltas, and those are merged when the reader falls behind.
    """

    def __init__(self) -> None:
        self._waiting: deque[Event] = deque()
        # For each run and step whose deltas are being merged: the delta in `_waiting` that collects
        # them, and the text to append when it is taken.
        self._merged: dict[tuple[int, int | None], tuple[TextDelta, bytearray]] = {}

    def add(self, event: Event) -> None:
        if not self._merge(event):
            self._waiting.append(event)

    def has_any(self) -> bool:
        return bool(self._waiting)

    def take(self) -> Event | None:
        """Remove and return the oldest event, or return `None` if there is none."""
        event = self._waiting.popleft() if self._waiting else None
        if isinstance(event, TextDelta):
            key = event.run, event.step
            if key in self._merged and self._merged[key][0] is event:
                return replace(event, text=event.text + self._merged.pop(key)[1].decode())
        return event

    def _merge(self, event: Event) -> bool:
        """Try to add a delta's text to a delta that is already waiting. Return whether it did."""
        if isinstance(event, TextWithdrawn):
            # The merged text is no longer wanted, and later text must come after the withdrawal.
            self._merged.pop((event.run, event.step), None)
        elif isinstance(event, TextDelta):
            key = event.run, event.step
            if merged := self._merged.get(key):
                merged[1].extend(event.text.encode())
                return True
            if len(self._waiting) >= _MERGE_THRESHOLD:
                self._merged[key] = event, bytearray()
        return False
