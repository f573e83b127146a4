"""Waits for the fleet to be done with a run.

Temporal tells of that soonest. The store is the record, and is asked as well, so that the wait
outlasts an outage of either and ends even if no worker ever comes.
"""

from contextlib import suppress
from functools import partial

import trio
from msgspec import Struct, field

from .._data.errors import FleetError, StoreError
from .._data.log import logger
from .._data.nursery import open_plain_nursery
from .._durable.saved import Saved, peek
from .._fleet.engine import Engine
from .._fleet.ticket import Ticket
from .._store import rules
from .._store.database import Database
from .._store.session import Session

POLL_SECONDS = 1.0
# How long a run may be without a worker before the caller is told.
_UNTAKEN_SECONDS = 3.0
# How long a run may be refused while other runs are taken, since those who suit it may be busy.
_REFUSED_SECONDS = 60.0


class Vigil(Struct):
    session: Session
    engine: Engine
    ticket: Ticket
    _news: trio.Event = field(default_factory=trio.Event)
    # When the run was found to be queued, and the task that looks for refusals while it is.
    _queueing: tuple[float, trio.CancelScope] | None = None

    async def keep(self) -> Saved:
        """Gives the run once it is at rest. Raises `FleetError` if workers refuse it."""
        async with open_plain_nursery() as nursery:
            nursery.start_soon(self._listen)
            try:
                return await self._watch(nursery)
            finally:
                nursery.cancel_scope.cancel()

    async def _watch(self, nursery: trio.Nursery) -> Saved:
        has_failed = False
        while True:
            try:
                found = await self.session.ask(partial(_look, self.ticket), writes=False)
            except rules.Damaged:
                raise
            except StoreError as error:
                if not has_failed:
                    logger.warning("still waiting for the run %r: %s", self.ticket.run_id, error)
                found, has_failed = None, True
            if found not in (None, "queued"):
                self.engine.outlook.served_at = trio.current_time()
            if isinstance(found, Saved):
                return found
            self._note(nursery, is_queued=found == "queued")
            with trio.move_on_after(POLL_SECONDS):
                await self._news.wait()
                self._news = trio.Event()

    async def _listen(self) -> None:
        while True:
            try:
                await self.engine.wait_until_closed(self.ticket)
                self._news.set()
                # This task is cancelled by then, unless the run is queued and Temporal lacks it.
                await trio.sleep(POLL_SECONDS)
                await self.engine.hand_over(self.ticket, is_newly_queued=False)
            except FleetError as error:
                logger.info("%s", error)
                await trio.sleep(POLL_SECONDS)

    def _note(self, nursery: trio.Nursery, *, is_queued: bool) -> None:
        if self._queueing is None:
            if is_queued:
                self._queueing = trio.current_time(), trio.CancelScope()
                nursery.start_soon(self._report_refusal, *self._queueing)
            return
        since, scope = self._queueing
        if not is_queued:
            self._queueing = None
            scope.cancel()
        elif trio.current_time() - since >= _UNTAKEN_SECONDS and not self.engine.outlook.has_warned:
            self.engine.outlook.has_warned = True
            logger.warning(
                "no worker has the run %r yet, so it waits: all are busy, or none that suits it is "
                "on the task queue %r; `hercules-trio worker` starts one",
                self.ticket.run_id,
                self.engine.settings.task_queue,
            )

    async def _report_refusal(self, since: float, scope: trio.CancelScope) -> None:
        """Raises `FleetError` for a refusal, or if Temporal has never been reached."""
        with scope:
            cause = await self.engine.refusal(self.ticket)
            while (
                self.engine.outlook.served_at > since
                and trio.current_time() < since + _REFUSED_SECONDS
            ):
                cause = await self.engine.refusal(self.ticket)
            # Whoever is given an error does not expect the run to start by itself later.
            await self.engine.take_back(self.ticket, cause)
            with suppress(StoreError):
                if await self.session.ask(partial(_look, self.ticket), writes=False) != "queued":
                    # A worker took it just then, and `_listen` gives it a workflow again.
                    return
            raise FleetError(
                f"a worker refused the run {self.ticket.run_id!r}: {cause}. It is saved: "
                "resume it once one suits it, or cancel it"
            )


def _look(ticket: Ticket, database: Database) -> Saved | rules.RunStatus | None:
    """The run if it is at rest, or else its status."""
    row = database.row(ticket.run_id)
    if row is None or Ticket.of(row.run_id, row.key) != ticket:
        raise rules.unknown(ticket.run_id)
    status = rules.status_of(database, row)
    return status if status in ("running", "queued") else peek(database, ticket.run_id)
