"""Takes tickets from Temporal, and keeps it told that they are being worked on."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker

from .._data.errors import FleetError
from .client import Temporal, cause_of
from .ticket import Ticket, Verdict
from .workflow import ACTIVITY, RunWorkflow

_HEARTBEAT = timedelta(seconds=1)
# Each poll that a frozen worker has open swallows one attempt, and delays its run by the timeout.
_POLLS = PollerBehaviorSimpleMaximum(2)
# A run is offered again quickly at first, and then slowly. Even one that was refused is, for about
# a day, since another worker may suit it.
_QUICK_ATTEMPTS, _MOST_ATTEMPTS = 40, 20_000
_QUICKLY, _SLOWLY = timedelta(seconds=0.5), timedelta(seconds=4)


class Poller:
    """Its coroutines run in the asyncio thread, and so does `offer`, which must not wait."""

    def __init__(
        self, temporal: Temporal, concurrency: int, offer: Callable[[Ticket], Future[Verdict]]
    ) -> None:
        self._temporal, self._concurrency, self._offer = temporal, concurrency, offer
        self._is_stopping = asyncio.Event()

    async def poll(self) -> None:
        """Returns after `stop`, once Temporal has the verdict on each ticket."""
        worker = Worker(
            self._temporal.client,
            task_queue=self._temporal.settings.task_queue,
            workflows=[RunWorkflow],
            activities=[self._take_up],
            max_concurrent_activities=self._concurrency,
            # A cached workflow's next task would wait for its worker, even if that had died.
            max_cached_workflows=0,
            max_heartbeat_throttle_interval=_HEARTBEAT,
            workflow_task_poller_behavior=_POLLS,
            activity_task_poller_behavior=_POLLS,
            # Else a workflow that has waited 2 s for the interpreter is taken for deadlocked.
            debug_mode=True,
        )
        try:
            async with worker:
                await self._is_stopping.wait()
        except RuntimeError as error:
            address = self._temporal.settings.address
            cause = cause_of(error.__cause__ or error)
            raise FleetError(f"Temporal at {address} turned the worker away: {cause}") from None

    async def stop(self) -> None:
        self._is_stopping.set()

    @activity.defn(name=ACTIVITY)
    async def _take_up(self, ticket: Ticket) -> None:
        taken = asyncio.wrap_future(self._offer(ticket))
        while not taken.done():
            # Temporal cancels an attempt that it has given up on, as after its own restart. Only
            # the store says who has a run, and to stop here would cut off its calls for nothing.
            with suppress(asyncio.CancelledError):
                await asyncio.wait([taken], timeout=_HEARTBEAT.total_seconds())
            if not taken.done():
                activity.heartbeat()
        if (verdict := taken.result()).kind != "done":
            is_refused, attempt = verdict.kind == "refused", activity.info().attempt
            raise ApplicationError(
                verdict.cause,
                type=verdict.kind,
                non_retryable=is_refused and attempt > _MOST_ATTEMPTS,
                next_retry_delay=_QUICKLY if attempt < _QUICK_ATTEMPTS else _SLOWLY,
                category=ApplicationErrorCategory.BENIGN,
            )
