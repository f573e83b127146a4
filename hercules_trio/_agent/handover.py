"""A visit that saves a run for the fleet, where another would set it going."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, TypeVar

import trio

from .._data.errors import ConfigError, StoreError
from .._data.result import Result
from .._durable.decisions import check_against_earlier
from .._durable.lease_keeper import LeaseKeeper
from .._durable.saved import Saved
from .._fleet.engine import Engine
from .._fleet.ticket import Ticket
from .._run.journal import Journal
from .._run.records.of_runs import Queued, RunBegan
from .._run.setup import Setup
from .._run.state import Decided, RunState, TreeState
from .._store.database import Database
from .._store.rules import in_use
from .runner import Order
from .visit import Visit, check_is_of

T = TypeVar("T")


class InQueue(NamedTuple):
    ticket: Ticket
    tree: TreeState
    # If it is not, whoever queued the run may have died before telling Temporal.
    is_new: bool


class Handover(Visit[InQueue], kw_only=True):
    takes_queued: ClassVar[bool] = True

    engine: Engine

    async def go_on(
        self, saved: Saved, decisions: Mapping[str, Decided]
    ) -> Result[Any] | InQueue | None:
        row, tree = saved.row, saved.tree
        if row.rest == "queued":
            check_is_of(saved, self.runner.inventory.name)
            check_against_earlier(decisions, tree)
            is_undecided = any(tree.questions[name].decided is None for name in decisions)
            if is_undecided or any(cap not in tree.lifted for cap in self.order.lifted):
                raise in_use(row.run_id, "queued")
            return InQueue(Ticket.of(row.run_id, row.key), tree, is_new=False)
        if row.rest != "finished" and (own := saved.request().own_tools):
            raise ConfigError(
                f"the run has tools of its own, such as {own[0]}, which no worker has"
            )
        return await super().go_on(saved, decisions)

    def _check_can_go_on(self, saved: Saved, decisions: Mapping[str, Decided]) -> None:
        """The worker that takes the run checks this, with its own deps and keys."""

    async def _claim(self, work: Callable[[Database], bool], *, batches: int, by: float) -> bool:
        # Nothing is saved if Temporal is out of reach from the start.
        await self.engine.connect()
        return await super()._claim(work, batches=batches, by=by)

    async def _ask(self, work: Callable[[Database], T], *, writes: bool, by: float) -> T:
        """The run's clock has not started, so its timeout is no bound here."""
        return await super()._ask(work, writes=writes, by=math.inf)

    async def _set_going(
        self, order: Order, setup: Setup, journal: Journal, earlier: RunState | None
    ) -> InQueue:
        root = earlier or journal.begin(
            RunBegan(
                time=0.0,
                request=self.runner.request_for(order, setup),
                outer=None,
                step=None,
                depth=0,
                max_depth=setup.limits.max_recursion_depth,
            ),
            listener=None,
        )
        # `setup` also has the accounts that the run had before, which a worker's may replace.
        accounts = self.runner.setup_for(order, None).accounts
        gated = frozenset(self.runner.inventory.gated_names())
        queued = Queued(setup.limits, setup.needs_approval, accounts, order.lifted, gated)
        journal.commit(root, queued)
        keeper = journal.keeper
        assert isinstance(keeper, LeaseKeeper)
        # The write would land even so, and nobody would hand the run over. Patience bounds this.
        with trio.CancelScope(shield=True):
            failure = await keeper.leave_queued()
        if failure:
            raise StoreError(failure)
        return InQueue(Ticket.of(keeper.run_id, keeper.key()), journal.tree, is_new=True)
