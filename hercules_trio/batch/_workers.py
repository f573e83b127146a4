"""Runs the rows that `Plan` left to run, a fixed number at a time.

A row's timeout starts when the row is passed to `Agent.handle`, so rows wait here until they can
make progress. `CircuitBreaker` stops the batch when further rows would only fail, and `AccountGate`
holds rows back when an account has room for only a few calls.
"""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import trio
from msgspec import Struct, field
from msgspec.structs import replace

from .._agent.agent import Agent, inspect_agent
from .._agent.arguments import MAX_TEXT_CHARS
from .._limits.budget import WaitQueue
from .._run.events import combine_listeners
from .._store.saved import result_if_queued
from .._store.store import Store, StoreInspection
from .._types.account import Account
from .._types.errors import FleetError, RunInUse, StoreError
from .._types.limits import BoundedExecutionOptions, StopReason, lower_of
from .._types.messages import with_notes_marked
from .._types.result import ErrorInfo, Result
from .._util.errors import ConfigError
from .._util.log import logger
from .._util.trio_helpers import open_plain_nursery
from ..events import Event, Listener, StepStarted
from ..models._rules import meaning_of
from ._row_table import BatchReport, Entry, Outcome, Priority, RowTable
from ._rows import Row

_IN_USE_RETRY_SECONDS = 0.5
_PAUSED_IN_REPORT = 3

# Kinds of error that concern one row, and say nothing about the next.
_ROW_ERRORS = ("context_overflow", "refused", "empty_reply", "bad_tool_call", "lost")
# Kinds of error that every row would get: a rejected key, no credit, or an unknown model or URL.
_FATAL_ERRORS = ("auth", "quota", "not_found")
# The batch stops after this many consecutive failures, plus its concurrency.
_EXTRA_FAILURES = 10
# `AccountGate` always lets this many rows wait for an account. A call with no competitor reserves
# all that the account has left, so with a single waiting row the rows would run one at a time.
_MIN_WAITING = 2


class Workers(Struct, kw_only=True):
    """A pool of tasks that take rows from the table, run them, and record their outcomes."""

    agent: Agent[Any]
    store: Store
    table: RowTable
    concurrency: int
    breaker: "CircuitBreaker"
    on_progress: Callable[[BatchReport], object]
    # The arguments of `handle` that all rows share.
    accounts: tuple[Account, ...]
    options: BoundedExecutionOptions | None
    output_type: Any
    deps: Any
    metadata: dict[str, str] | None
    on_event: Listener | None

    _gate: "AccountGate | None" = None
    _in_flight: dict[int, Entry] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # The gate needs events, which a fleet does not send. In a fleet, a row that waits for an
        # account therefore uses up its timeout.
        inspection = inspect_agent(self.agent)
        if (self.accounts or inspection.accounts) and inspection.fleet is None:
            self._gate = AccountGate()

    async def run(self) -> None:
        """Run rows until none are left or the breaker trips. Cancellation interrupts the rows."""
        order = (Priority.IN_FLEET, Priority.NORMAL, Priority.RETRY)
        queue = ((priority, entry) for priority in order for entry in self.table.entries(priority))
        self.on_progress(report := self.table.report())
        try:
            async with open_plain_nursery() as nursery:
                for _ in range(min(self.concurrency, report.left)):
                    nursery.start_soon(self._worker, queue)
        except BaseException:
            self.breaker.trip("cancelled")
            raise

    async def final_report(self) -> BatchReport:
        """Record the rows that were interrupted, and report. Call this after `run` has ended."""
        # A `handle` that was cancelled returned no result, but the store has one.
        with suppress(StoreError):
            for entry in list(self._in_flight.values()):
                if (result := await self._saved_result(entry)) is not None:
                    self._record(entry, Outcome.of(result))
        return replace(
            self.table.report(),
            paused=self.table.paused_run_ids(_PAUSED_IN_REPORT),
            stopped_by=self.breaker.reason,
            error=self.breaker.error,
        )

    async def _worker(self, queue: Iterator[tuple[Priority, Entry]]) -> None:
        for priority, entry in queue:
            await trio.lowlevel.checkpoint()
            self._in_flight[entry.position] = entry
            try:
                result = await self._run_row(entry)
            except ConfigError as error:
                if isinstance(error, FleetError) or not (entry.after or _may_be_invalid(entry.row)):
                    raise
                self._record(entry, Outcome(str(error)))
            else:
                if result is None:
                    del self._in_flight[entry.position]
                    return
                self.breaker.observe(result, is_retry=priority == Priority.RETRY)
                self._record(entry, Outcome.of(result))

    async def _run_row(self, entry: Entry) -> Result[Any] | None:
        """Return the row's result, or `None` if the batch stopped before the row could start."""
        has_waited = has_retried = False
        while True:
            try:
                async with self._gate.admit() if self._gate else nullcontext() as listener:
                    if self.breaker.reason is not None:
                        return None
                    result = await self._handle(entry, listener)
            except RunInUse:
                # Another process is resuming the run, or the lease of a dead owner has not expired.
                if not has_waited:
                    logger.warning("waiting for line %d, whose run is in use", entry.row.line)
                has_waited = True
                await trio.sleep(_IN_USE_RETRY_SECONDS)
                with suppress(StoreError):
                    if inspect_agent(self.agent).fleet and await self._result_in_fleet(entry):
                        await self.agent.wait_for(entry.run_id)
                continue
            # "lost" means that crashes used up the run's retries, which is not the row's fault.
            # Resuming the run once more gives it a fresh set of retries.
            if has_retried or not (result.error and result.error.kind == "lost"):
                return result
            has_retried = True

    async def _handle(self, entry: Entry, listener: Listener | None) -> Result[Any]:
        row = entry.row
        shared: dict[str, Any] = {
            "deps": self.deps,
            "on_event": combine_listeners(listener, self.on_event),
            "accounts": self.accounts,
            "output_type": self.output_type if row.output_schema is None else row.output_schema,
        }
        # `handle` would pass the text through `on_input` again, and refuse the id if the hook gave
        # another text this time. The id is a digest of the row, so the run is known to be its own.
        if inspect_agent(self.agent).preview().has_hook("on_input") and await self._has_run(entry):
            return await self.agent.resume(entry.run_id, **shared)
        if entry.after is not None:
            # The earlier run's transcript has the request.
            row, shared["after"] = (
                replace(row, text=None, history=None, attachments=None),
                entry.after,
            )
        return await self.agent.handle(
            row.text,
            lower_of(self.options, row.options),
            history=with_notes_marked(row.history or ()),
            skill=row.skill,
            instructions=row.instructions,
            detached=True,
            run_id=entry.run_id,
            attachments=row.attachments or (),
            metadata=self.metadata,
            **shared,
        )

    async def _has_run(self, entry: Entry) -> bool:
        try:
            await self.store.info(entry.run_id)
        except ConfigError:
            # If the store has failed, `handle` will report that in its result.
            return False
        return True

    async def _saved_result(self, entry: Entry) -> Result[Any] | None:
        try:
            result = await self.store.result(entry.run_id)
            if result.stop_reason == "answered":
                # Only the agent can rebuild the typed answer. It calls no model for a finished run.
                return await self._handle(entry, None)
        except StoreError:
            raise
        except RunInUse:
            return await self._result_in_fleet(entry)
        except ConfigError:
            # The row was interrupted before its run was saved.
            return None
        return result

    async def _result_in_fleet(self, entry: Entry) -> Result[Any] | None:
        session = StoreInspection(self.store).session()
        return await session.transact(partial(result_if_queued, run_id=entry.run_id), writes=False)

    def _record(self, entry: Entry, outcome: Outcome) -> None:
        del self._in_flight[entry.position]
        self.table.set_outcome(entry, outcome)
        self.on_progress(self.table.report())


class CircuitBreaker:
    """Decides when a batch must start no more rows. It keeps the first reason that it is given."""

    def __init__(self, concurrency: int) -> None:
        self.reason: StopReason | None = None
        self.error: str | None = None
        # A failure and an answer take different amounts of time, so rows that are far apart in the
        # file can fail one after another. The threshold therefore grows with the concurrency.
        self._max_failures = concurrency + _EXTRA_FAILURES
        self._failures = 0

    def trip(self, reason: StopReason, error: str | None = None) -> None:
        if self.reason is None:
            self.reason, self.error = reason, error

    def observe(self, result: Result[Any], *, is_retry: bool) -> None:
        reason, error = result.stop_reason, result.error
        if reason == "account_exhausted":
            self.trip(reason)
        elif got_no_reply(result):
            # We assume that the server is hanging, no matter who set the timeout, and even if the
            # row spent the time waiting for an account.
            self._count_failure("the model sent nothing before the timeout", is_retry)
        elif error is None or _concerns_one_row(error):
            self._failures = 0
        elif reason == "store_error" or error.kind in _FATAL_ERRORS:
            self.trip(reason, error.message)
        else:
            self._count_failure(error.message, is_retry)

    def _count_failure(self, message: str, is_retry: bool) -> None:
        # Retried rows all run together at the end, so a series of failures among them is no sign
        # of an outage.
        self._failures += not is_retry
        if self._failures >= self._max_failures:
            self.trip("model_error", f"{self._failures} rows failed in a row: {message}")


class AccountGate:
    """Keeps rows from using up their timeouts in the queue for an account.

    An account that is nearly spent has room for only a few calls at once. An admitted row counts as
    waiting until its first step starts, and as working from then on. The gate keeps the waiting
    rows to half the number of working rows, so that each waits for only a call or two.
    """

    def __init__(self) -> None:
        self._queue = WaitQueue()
        self._waiting = self._working = 0

    @asynccontextmanager
    async def admit(self) -> AsyncIterator[Listener]:
        """Wait until a row may start, and yield the listener that its request must be given."""
        async with self._queue:
            while self._waiting >= max(_MIN_WAITING, self._working // 2):
                await self._queue.next_change().wait()
            self._waiting += 1
        is_working = False

        def on_event(event: Event) -> None:
            nonlocal is_working
            if not is_working and isinstance(event, StepStarted):
                is_working = True
                self._change(waiting=-1, working=+1)

        try:
            yield on_event
        finally:
            self._change(waiting=0 if is_working else -1, working=-1 if is_working else 0)

    def _change(self, *, waiting: int, working: int) -> None:
        self._waiting += waiting
        self._working += working
        self._queue.notify()


def got_no_reply(result: Result[Any]) -> bool:
    """Whether a row timed out having only waited for the model. It is then safe to run again."""
    only_waited = all(step.kind == "model" and step.outcome != "ok" for step in result.steps)
    return result.stop_reason == "timeout" and only_waited and not result.usage.output_tokens


def _concerns_one_row(error: ErrorInfo) -> bool:
    # A user's own model may report the 403 of a content filter as a rejected key.
    is_filtered = error.status == 403 and meaning_of(error.message, 403).kind == "refused"
    return error.kind in _ROW_ERRORS or error.status == 413 or is_filtered


def _may_be_invalid(row: Row) -> bool:
    """Whether something in the row could make `handle` raise `ConfigError`.

    If the row is only a text of ordinary length, every other row would get the same error.
    """
    settings = row.instructions, row.skill, row.options, row.output_schema
    given = row.history, row.attachments, *settings
    return any(value is not None for value in given) or len(row.text or "") > MAX_TEXT_CHARS
