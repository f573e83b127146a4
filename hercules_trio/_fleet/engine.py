"""Temporal as Trio's tasks see it."""

import contextvars
import math
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import trio
from msgspec import Struct

from .._data.errors import FleetError
from .._data.nursery import open_plain_nursery
from .asyncio_thread import AsyncioThread, into_trio, outcome_of
from .settings import Settings
from .ticket import STOPPED, Ticket, Verdict

if TYPE_CHECKING:
    from .client import Temporal

# How long a worker that stops waits for Temporal to hear of it.
_FAREWELL_SECONDS = 3.0


class Outlook(Struct):
    """What those who wait for a fleet have learnt of its workers."""

    # When one was last seen to have a run, on Trio's clock.
    served_at: float = -math.inf
    has_warned: bool = False


class Engine:
    """A fleet while it is open. Each method can be cancelled."""

    def __init__(self, settings: Settings, thread: AsyncioThread) -> None:
        self.settings = settings
        self.outlook = Outlook()
        self._thread = thread
        self._connecting: Future[Temporal] | None = None

    async def connect(self) -> "Temporal":
        """All who ask at once share one attempt, and after a failure the next one tries again."""
        attempt = self._connecting
        if attempt is None or (attempt.done() and attempt.exception()):
            attempt = self._connecting = self._thread.start(_connect(self.settings))
        return attempt.result() if attempt.done() else await outcome_of(attempt)

    async def hand_over(self, ticket: Ticket, *, is_newly_queued: bool) -> bool:
        temporal = await self.connect()
        return await self._thread.run(temporal.hand_over(ticket, is_newly_queued=is_newly_queued))

    async def wait_until_closed(self, ticket: Ticket) -> None:
        await self._thread.run((await self.connect()).wait_until_closed(ticket))

    async def refusal(self, ticket: Ticket) -> str:
        return await self._thread.run((await self.connect()).refusal(ticket))

    async def take_back(self, ticket: Ticket, reason: str) -> None:
        await self._thread.run((await self.connect()).take_back(ticket, reason))

    async def serve(
        self, take_up: Callable[[Ticket], Awaitable[Verdict]], concurrency: int
    ) -> None:
        """Call `take_up` in a task for each ticket that comes, until this is cancelled.

        It then takes no more, and cancels those tasks. Their tickets go to other workers.
        """
        temporal = await self.connect()
        from .poller import Poller

        post, context, is_taking = into_trio(), contextvars.copy_context(), True

        async def work_on(ticket: Ticket, answer: Future[Verdict]) -> None:
            verdict = STOPPED
            try:
                verdict = await take_up(ticket)
            finally:
                answer.set_result(verdict)

        def receive(ticket: Ticket, answer: Future[Verdict]) -> None:
            if is_taking:
                context.run(nursery.start_soon, work_on, ticket, answer)
            else:
                answer.set_result(STOPPED)

        def offer(ticket: Ticket) -> Future[Verdict]:
            answer: Future[Verdict] = Future()
            post(partial(receive, ticket, answer))
            return answer

        poller = Poller(temporal, concurrency, offer)
        polling = self._thread.start(poller.poll())
        try:
            async with open_plain_nursery() as nursery:
                try:
                    await outcome_of(polling)
                finally:
                    is_taking = False
                    self._thread.start(poller.stop())
                    nursery.cancel_scope.cancel()
        finally:
            with trio.move_on_after(_FAREWELL_SECONDS, shield=True), suppress(FleetError):
                await outcome_of(polling)


async def _connect(settings: Settings) -> "Temporal":
    """The import takes a second, and so is made in the asyncio thread."""
    try:
        from .client import Temporal
    except ImportError:
        raise FleetError(
            'a fleet needs the extra `temporal`: in a clone, pip install ".[temporal]"'
        ) from None
    return await Temporal.connect(settings)
