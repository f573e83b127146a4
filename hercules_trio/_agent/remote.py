"""`handle` and `resume` for an agent with a fleet: save the run, hand it over, and wait."""

import math
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import trio
from msgspec import Struct
from msgspec.structs import replace

from .._bounds.inherited import process_limits
from .._data.errors import ConfigError, FleetError, StoreError
from .._data.log import logger
from .._data.result import Result
from .._durable.decisions import read_decisions
from .._durable.saved import Saved, peek, queued_result
from .._durable.store import check_run_id
from .._fleet.engine import Engine
from .._fleet.ticket import Ticket
from .._run.state import TreeState
from .._store import rules
from .._store.session import Session
from .._tool.policy import Decision
from .handover import Handover, InQueue
from .runner import Order, Runner
from .stored import begin_or_go_on, go_on_with, new_run_id
from .vigil import Vigil
from .visit import check_is_of, open_visit, output_of

# Long enough to hand a run over, after the caller has been stopped.
_LAST_WORD_SECONDS = 2.0


class Remote(Struct, frozen=True):
    """One call. Whatever stops it leaves the run going, except the caller's `cancel_scope`."""

    runner: Runner
    engine: Engine
    session: Session
    order: Order

    async def handle(
        self, *, run_id: str | None, after: Result[Any] | str | None, wait: bool
    ) -> Result[Any]:
        run_id = new_run_id() if run_id is None else run_id
        return await self._send(run_id, partial(begin_or_go_on, after=after), wait=wait)

    async def resume(
        self, run_id: str, decisions: Mapping[str, Decision] | None, *, wait: bool
    ) -> Result[Any]:
        go_on = partial(go_on_with, decisions=read_decisions(decisions))
        return await self._send(run_id, go_on, wait=wait)

    async def wait_for(self, run_id: str) -> Result[Any]:
        check_run_id(run_id)
        with self.runner.until_closing(self.order) as closing:
            saved = await self._peek(run_id, by=math.inf)
            check_is_of(saved, self.runner.inventory.name)
            with closing:
                return await self._wait(Ticket.of(run_id, saved.row.key))
            return await self._parting_result(run_id, saved.tree)

    async def _send(
        self,
        run_id: str,
        save: Callable[[Handover], Awaitable[Result[Any] | InQueue]],
        *,
        wait: bool,
    ) -> Result[Any]:
        _check_can_travel(self.order)
        with self.runner.until_closing(self.order) as closing:
            queued = await self._save(run_id, save)
            if isinstance(queued, Result) and queued.stop_reason == "store_error":
                # A restart of the database may have cut one transaction off.
                queued = await self._save(run_id, save)
            if isinstance(queued, Result):
                if queued.pending and self._is_called_off() and await self._cancel(run_id):
                    return await self._result(await self._peek(run_id, by=math.inf))
                return queued
            with closing:
                return await self._see_through(queued, wait=wait)
            return await self._parting_result(run_id, queued.tree)

    async def _see_through(self, queued: InQueue, *, wait: bool) -> Result[Any]:
        run_id = queued.ticket.run_id
        try:
            with self.order.cancel_scope or nullcontext():
                await self._hand_over(queued)
                if wait:
                    return await self._wait(queued.ticket)
                return queued_result(queued.tree, run_id)
        finally:
            is_cancelled = self._is_called_off() and await self._cancel(run_id)
        if is_cancelled:
            return await self._wait(queued.ticket)
        return queued_result(queued.tree, run_id)

    async def _cancel(self, run_id: str) -> bool:
        """Says whether that has been done. It is shielded, and the store's patience bounds it."""
        cancel = partial(rules.cancel, run_id=run_id)
        try:
            with trio.CancelScope(shield=True):
                await self.session.ask(cancel, writes=True)
        except StoreError as error:
            logger.warning("the run %r is not cancelled yet: %s", run_id, error)
            self.session.owe(cancel)
            return False
        return True

    async def _save(
        self, run_id: str, save: Callable[[Handover], Awaitable[Result[Any] | InQueue]]
    ) -> Result[Any] | InQueue:
        # The caller's scope can be entered only once, and the wait needs it.
        order = replace(self.order, cancel_scope=None)
        kind = partial(Handover, engine=self.engine)
        async with open_visit(self.runner, self.session, order, run_id=run_id, kind=kind) as visit:
            return await save(visit)

    async def _hand_over(self, queued: InQueue) -> None:
        hand_over = partial(self.engine.hand_over, queued.ticket, is_newly_queued=queued.is_new)
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            if not await hand_over():
                raise rules.in_use(queued.ticket.run_id, "queued")
        except trio.Cancelled:
            if not self._is_called_off():
                with trio.move_on_after(_LAST_WORD_SECONDS, shield=True), suppress(FleetError):
                    await hand_over()
            raise

    async def _wait(self, ticket: Ticket) -> Result[Any]:
        return await self._result(await Vigil(self.session, self.engine, ticket).keep())

    def _is_called_off(self) -> bool:
        return self.order.cancel_scope is not None and self.order.cancel_scope.cancel_called

    async def _parting_result(self, run_id: str, known: TreeState) -> Result[Any]:
        """The agent is closing, so a store that does not answer at once is not waited for."""
        try:
            return await self._result(await self._peek(run_id, by=0.0))
        except StoreError:
            return queued_result(known, run_id)

    async def _peek(self, run_id: str, *, by: float) -> Saved:
        saved = await self.session.ask(partial(peek, run_id=run_id), writes=False, by=by)
        if saved is None:
            raise rules.unknown(run_id)
        return saved

    async def _result(self, saved: Saved) -> Result[Any]:
        return saved.result(await output_of(saved.tree.runs[0], self.order.output))


def _check_can_travel(order: Order) -> None:
    for is_given, what, remedy in (
        (order.deps is not None, "deps", "a worker makes its own, with work(deps=) or --deps"),
        (order.tools, "a request's own tools", "give them to the workers' agent"),
        (order.listener, "events", "a worker hears them, with work(on_event=)"),
        (order.parent, "the limits of a LoopContext", "use accounts, or pass detached=True"),
        (process_limits(), "the limits of the agent above this process", "run without the fleet"),
    ):
        if is_given:
            raise ConfigError(f"{what} cannot travel between an agent and its fleet: {remedy}")
