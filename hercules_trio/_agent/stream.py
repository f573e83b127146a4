"""A request's events as an async iterable: a listener with a buffer that never makes it wait."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Generic, Self

import trio
from msgspec.structs import replace

from .._data.errors import main_error
from .._data.result import OutputT, Result
from ..events import Event, Listener, TextDelta, TextWithdrawn

# A reader that is this far behind gets each step's waiting text as one event.
_BEHIND = 64


class EventStream(Generic[OutputT]):
    """Iterate over it for the events. Waiting for one can be cancelled, and loses none.

    What waits to be read is bounded by the request's limits: a few events for each step, and
    the text that the request holds anyway.
    """

    def __init__(self) -> None:
        self._scope = trio.CancelScope()
        self._waiting: deque[Event] = deque()
        # By run and step: a delta that is waiting, and the text that has been added to it.
        self._merged: dict[tuple[int, int | None], tuple[TextDelta, bytearray]] = {}
        self._readers = trio.lowlevel.ParkingLot()
        self._result: Result[OutputT] | None = None
        self._is_over = False

    @property
    def result(self) -> Result[OutputT]:
        """There once the events have ended, or the block is left."""
        if self._result is None:
            raise RuntimeError("the request has not ended: read the events to their end first")
        return self._result

    def cancel(self) -> None:
        """Stop the request. Its last events still come, and its result says `cancelled`."""
        self._scope.cancel()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        await trio.lowlevel.checkpoint()
        while not self._waiting:
            if self._is_over:
                raise StopAsyncIteration
            await self._readers.park()
        event = self._waiting.popleft()
        if isinstance(event, TextDelta):
            key = event.run, event.step
            if key in self._merged and self._merged[key][0] is event:
                return replace(event, text=event.text + self._merged.pop(key)[1].decode())
        return event

    def _hear(self, event: Event) -> None:
        if isinstance(event, TextDelta | TextWithdrawn):
            key = event.run, event.step
            if merged := self._merged.get(key):
                if isinstance(event, TextDelta):
                    merged[1].extend(event.text.encode())
                    return
                del self._merged[key]
            elif isinstance(event, TextDelta) and len(self._waiting) >= _BEHIND:
                self._merged[key] = event, bytearray()
        self._waiting.append(event)
        self._readers.unpark()


@asynccontextmanager
async def open_stream(
    handle: Callable[[Listener, trio.CancelScope], Awaitable[Result[OutputT]]],
) -> AsyncIterator[EventStream[OutputT]]:
    """Run `handle` beside the block. Leaving the block cancels it, and waits for its clean-up."""
    stream: EventStream[OutputT] = EventStream()

    async def run() -> None:
        stream._result = await handle(stream._hear, stream._scope)
        stream._is_over = True
        stream._readers.unpark_all()

    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run)
            # Wait for the first event, so that a request that cannot start raises here.
            await stream._readers.park()
            try:
                yield stream
            except Exception as error:
                # Raised outside the nursery, so that the request ends with a result.
                failure: Exception | None = error
            else:
                failure = None
            stream.cancel()
    except BaseExceptionGroup as group:
        raise main_error(group) from None
    if failure is not None:
        raise failure
