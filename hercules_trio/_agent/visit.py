"""Reads a stored run, checks a call against it, claims it and sets it going."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from .._bounds.run_scope import RunScope
from .._bounds.scope import NEVER
from .._data.errors import ConfigError, StoreError
from .._data.history import valid_history
from .._data.messages import UserMessage
from .._data.result import Result
from .._data.secrets import redact
from .._durable.decisions import check_against_earlier, records_of
from .._durable.lease_keeper import LeaseKeeper
from .._durable.saved import Saved, load
from .._durable.store import check_run_id
from .._run.journal import Journal, new_key
from .._run.records.of_runs import Restarted
from .._run.restart import closing_of_lost_steps
from .._run.setup import Setup
from .._run.state import Decided, RunState, TreeState
from .._store import ledger, rules
from .._store.database import Database
from .._store.lease import Lease
from .._store.session import Session
from .runner import Order, Runner

T = TypeVar("T")


class Visit(Struct, eq=False):
    """One call of `handle` or `resume`, from before it owns its run until it has let go.

    The run is read and checked before it is claimed, so a refusal changes nothing. `begin` and
    `go_on` give `None` if someone changed it in between, and it must then be read again.
    """

    runner: Runner
    session: Session
    order: Order
    # The setup of the request, were it a new one.
    setup: Setup
    lease: Lease
    # Never entered. It stands for the run until that has a scope, and knows when to stop waiting.
    waiting: RunScope

    async def load(self, run_id: str) -> Saved | None:
        return await self._ask(partial(load, run_id=run_id), writes=False, by=self.waiting.deadline)

    async def check_accounts(self) -> None:
        """Refuse a period that the store does not have for that name, before anything is saved."""
        if accounts := self.setup.accounts:
            look_up = partial(ledger.look_up, accounts=accounts)
            await self._ask(look_up, writes=False, by=self.waiting.deadline)

    async def result_of_failure(self, error: StoreError) -> Result[Any]:
        """A run that saves nothing and stops at once gives the caller a result like any other."""
        self.lease.fail(str(error))
        return await self._run_anew(self.order, self.setup, key="")

    async def begin_uncontested(self) -> Result[Any]:
        claim, key = self.lease.claim, new_key()
        self.lease.hold_unasked(lambda database: database.create(claim, key, None))
        return await self._run_anew(self.order, self.setup, key=key)

    async def begin(self, after: Result[Any] | str | None) -> Result[Any] | None:
        order, setup, key, earlier_id = self.order, self.setup, new_key(), id_of(after)
        follows = None if earlier_id is None else await self.load(earlier_id)
        if follows is None and isinstance(after, str):
            raise rules.unknown(after)
        earlier = follows.result() if follows else None
        # A result carries its messages, so it serves even if this store does not have its run.
        if earlier and isinstance(after, Result) and not _are_of_one_run(after, earlier):
            follows = None
        if follows and earlier:
            if follows.row.rest != "finished":
                self._check_is_ours(follows)
            skill = earlier.skill if order.skill is None and order.text is None else order.skill
            history = valid_history(earlier.messages)
            order = replace(order, history=history, last_view=earlier.view, skill=skill)
            setup = self.runner.setup_for(order, None)
        create = partial(
            rules.create, claim=self.lease.claim, key=key, after=follows and follows.row
        )
        if not await self._claim(create, batches=0, by=self.waiting.deadline):
            return None
        return await self._run_anew(order, setup, key=key, refers_to_history=follows is not None)

    async def go_on(self, saved: Saved, decisions: Mapping[str, Decided]) -> Result[Any] | None:
        tree, order, inventory = saved.tree, self.order, self.runner.inventory
        root = tree.runs[0]
        self._check_is_ours(saved)
        check_against_earlier(decisions, tree)
        if saved.row.rest == "finished":
            return saved.result(self._output_of(root))
        decided = records_of(
            decisions,
            tree,
            pause_timeout_seconds=self.setup.config.pause_timeout_seconds,
            tool_at=partial(inventory.tool_at, extra=order.tools),
        )
        if saved.row.rest == "paused" and not decided and not self.waiting.is_called_off():
            return saved.result()
        order = _without_accounts_of_sub_agents(order, tree)
        setup = self.runner.setup_for(order, root)
        take = partial(rules.take, claim=self.lease.claim, seen=saved.row)
        origin = self.waiting.start - saved.time()
        try:
            by = origin + setup.limits.timeout_seconds
            if not await self._claim(take, batches=saved.row.batches, by=by):
                return None
        except StoreError as error:
            # The run then stops at once, and its result has all that it had done before.
            self.lease.fail(str(error))
            decided = []
        keeper = LeaseKeeper(self.lease, self.session.teller, tree, key=saved.row.key)
        journal = Journal(tree, keeper, origin)
        journal.commit(root, Restarted(saved.time(), saved.waited))
        for number, record in closing_of_lost_steps(tree) + decided:
            journal.commit(tree.runs[number], record)
        return await self._run(order, setup, journal, root)

    async def _claim(self, work: Callable[[Database], bool], *, batches: int, by: float) -> bool:
        self.lease.expect_claim()
        if is_granted := await self._ask(work, writes=True, by=by):
            self.lease.hold(batches)
        return is_granted

    async def _run_anew(
        self, order: Order, setup: Setup, *, key: str, refers_to_history: bool = False
    ) -> Result[Any]:
        tree = TreeState()
        keeper = LeaseKeeper(
            self.lease, self.session.teller, tree, key=key, refers_to_history=refers_to_history
        )
        return await self._run(order, setup, Journal(tree, keeper, self.waiting.start), None)

    async def _run(
        self, order: Order, setup: Setup, journal: Journal, earlier: RunState | None
    ) -> Result[Any]:
        run = self.runner.start(order, setup, journal, earlier)
        if self.waiting.stopped_at != NEVER:
            run.scope.cancel(self.waiting.stopped_at)
        return await self.runner.execute(run, order.listener)

    async def _ask(self, work: Callable[[Database], T], *, writes: bool, by: float) -> T:
        def is_stopped() -> bool:
            return self.waiting.is_called_off() or self.waiting.stopped_at != NEVER

        return await self.session.ask(work, writes=writes, by=by, is_stopped=is_stopped)

    def _check_is_ours(self, saved: Saved) -> None:
        its, ours = saved.tree.runs[0].request.agent, self.runner.inventory.name
        if its != ours:
            raise ConfigError(
                f"the run {saved.row.run_id!r} is of the agent {its!r}, and this one is {ours!r}"
            )

    def _output_of(self, root: RunState) -> Any:
        ending, output = root.ending, self.order.output
        if output is None or ending is None or ending.reason != "answered":
            return None
        try:
            return output.read(ending.answer)
        except ValueError as error:
            raise ConfigError(
                f"the run's saved answer is not of that output_type: {error}"
            ) from None


@asynccontextmanager
async def open_visit(
    runner: Runner, session: Session, order: Order, *, run_id: str
) -> AsyncIterator[Visit]:
    check_run_id(run_id)
    # This finds the caller's mistakes before anything in the store has changed.
    setup = runner.setup_for(order, None)
    waiting = RunScope.under(
        order.parent.scope if order.parent else None,
        setup.limits,
        began_at=None,
        grace_seconds=setup.config.grace_seconds,
        is_nested=False,
        callers_scope=order.cancel_scope,
    )
    runner.live.add(waiting)
    try:
        async with session.lease(run_id) as lease:
            yield Visit(runner, session, order, setup, lease, waiting=waiting)
    finally:
        runner.live.remove(waiting)


def _without_accounts_of_sub_agents(order: Order, tree: TreeState) -> Order:
    """To lift a cap that only a sub-agent has is not to charge the whole request to it."""
    own, *below = ({account.name for account in run.request.accounts} for run in tree.runs)
    only_lifted = (set().union(*below) - own) & {account.name for account in order.lifted}
    return replace(order, accounts=tuple(a for a in order.accounts if a.name not in only_lifted))


def id_of(after: Result[Any] | str | None) -> str | None:
    return after.run_id if isinstance(after, Result) else after


def _are_of_one_run(given: Result[Any], stored: Result[Any]) -> bool:
    """An id may have been used again, after pruning or in another store.

    Either result may be from later in the run, so only what both have is compared.
    """
    asked, saved = (
        [redact(message.content) for message in result.messages if isinstance(message, UserMessage)]
        for result in (given, stored)
    )
    return all(one == other for one, other in zip(asked, saved, strict=False)) and all(
        one.start == other.start for one, other in zip(given.steps, stored.steps, strict=False)
    )
