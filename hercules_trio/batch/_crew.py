"""Runs the rows that are waiting, a few at a time."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import trio
from msgspec import Struct, field
from msgspec.structs import replace

from .._agent.arguments import MAX_TEXT_CHARS
from .._data.errors import ConfigError, FleetError, RunInUse, StoreError
from .._data.log import logger
from .._data.nursery import open_plain_nursery
from .._data.result import Result
from .._durable.saved import in_the_fleet
from .._durable.store import Store
from .._store.session import Session
from ._brake import Brake
from ._door import Door
from ._orders import Orders
from ._outcome import Outcome
from ._report import BatchReport
from ._row import Row
from ._sheet import Entry, Sheet, Turn

_IN_USE_SECONDS = 0.5
_PAUSED_IN_REPORT = 3


class Crew(Struct, kw_only=True):
    """A row is handed to the agent only when it can start, so its clock never runs in a queue."""

    orders: Orders
    # Only a batch that has accounts needs one. A fleet sends none of the events that it goes by.
    door: Door | None
    store: Store
    session: Session
    has_fleet: bool
    sheet: Sheet
    brake: Brake
    concurrency: int
    tell: Callable[[BatchReport], object]
    _in_flight: dict[int, Entry] = field(default_factory=dict)

    async def work(self) -> None:
        """Cancelling this interrupts the rows in flight."""
        turns = (Turn.UNDER_WAY, Turn.FIRST, Turn.LAST)
        waiting = ((turn, entry) for turn in turns for entry in self.sheet.waiting(turn))
        self.tell(report := self.sheet.report())
        try:
            async with open_plain_nursery() as nursery:
                for _ in range(min(self.concurrency, report.left)):
                    nursery.start_soon(self._take_rows, waiting)
        except BaseException:
            self.brake.pull("cancelled")
            raise

    async def last_report(self) -> BatchReport:
        # A request that was cancelled from outside gave no result, but the store has one.
        with suppress(StoreError):
            for entry in list(self._in_flight.values()):
                if (result := await self._saved(entry)) is not None:
                    self._settle(entry, Outcome.of(result))
        return replace(
            self.sheet.report(),
            paused=self.sheet.paused(_PAUSED_IN_REPORT),
            stopped_by=self.brake.reason,
            error=self.brake.error,
        )

    async def _saved(self, entry: Entry) -> Result[Any] | None:
        try:
            result = await self.store.result(entry.run_id)
            if result.stop_reason == "answered":
                # Only the agent can give the typed answer, and for this it calls no model.
                return await self.orders.ask(entry.row, entry.run_id, None)
        except StoreError:
            raise
        except RunInUse:
            return await self._in_the_fleet(entry)
        except ConfigError:
            return None
        return result

    async def _in_the_fleet(self, entry: Entry) -> Result[Any] | None:
        return await self.session.ask(partial(in_the_fleet, run_id=entry.run_id), writes=False)

    async def _take_rows(self, waiting: Iterator[tuple[Turn, Entry]]) -> None:
        for turn, entry in waiting:
            await trio.lowlevel.checkpoint()
            self._in_flight[entry.position] = entry
            try:
                result = await self._result(entry)
            except ConfigError as error:
                if isinstance(error, FleetError) or not _could_be_to_blame(entry.row):
                    raise
                self._settle(entry, Outcome(str(error)))
            else:
                if result is None:
                    del self._in_flight[entry.position]
                    return
                self.brake.judge(result, failed_before=turn == Turn.LAST)
                self._settle(entry, Outcome.of(result))

    async def _result(self, entry: Entry) -> Result[Any] | None:
        """`None` if the batch stopped while the row waited."""
        has_waited = has_retried = False
        while True:
            try:
                async with self.door.entered() if self.door else nullcontext() as listener:
                    if self.brake.reason is not None:
                        return None
                    result = await self.orders.ask(entry.row, entry.run_id, listener)
            except RunInUse:
                # Someone is deciding on it, or a dead owner's lease has yet to run out.
                if not has_waited:
                    logger.warning("waiting for line %d, whose run is in use", entry.row.line)
                has_waited = True
                await trio.sleep(_IN_USE_SECONDS)
                with suppress(StoreError):
                    if self.has_fleet and await self._in_the_fleet(entry):
                        await self.orders.agent.wait_for(entry.run_id)
                continue
            # Crashes used up its retries, which is no fault of the row's. They now start afresh.
            if has_retried or not (result.error and result.error.kind == "lost"):
                return result
            has_retried = True

    def _settle(self, entry: Entry, outcome: Outcome) -> None:
        del self._in_flight[entry.position]
        self.sheet.settle(entry, outcome)
        self.tell(self.sheet.report())


def _could_be_to_blame(row: Row) -> bool:
    """A refusal of a row that asks nothing special would be the same for every row."""
    settings = row.instructions, row.skill, row.options, row.output_schema
    given = row.history, row.attachments, *settings
    return any(it is not None for it in given) or len(row.text or "") > MAX_TEXT_CHARS
