"""Keeps the model calls of any number of processes within the caps of their accounts.

A call's cost is unknown until it ends. So the call first *reserves* the most that it can cost, in
all its accounts and in one transaction. That reservation is called a *hold*. When the call ends,
the hold is *settled*, which replaces it with the real cost. The arithmetic of what fits is in
`_limits/room.py`, which the limits of a single run use too.

A hold counts against the cap from the moment that it is written, so nobody has to clean up after a
crash. While the claim on its run is live, the hold will probably be settled for less, and a call
that does not fit waits for that. A hold whose owner has died counts as spent, because the provider
may have billed it, and no call waits for it.

`AccountQueue` runs in Trio's thread. Each function that takes a `Database` runs in a transaction.
"""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

import trio
from msgspec.structs import asdict, replace

from .._limits.budget import ConcurrencySlot, WaitQueue
from .._limits.room import (
    Allocation,
    Contention,
    Headroom,
    allocate,
    has_room_for_all,
    updated_typical_output,
    with_starting_cap,
)
from .._types.account import Account, Spent, check_period
from .._types.details import AccountInfo
from .._util.errors import ConfigError
from .._util.log import logger
from .database import AccountPeriod, Claim, Database, HoldId, KnownAccount, Totals
from .ownership import is_in_use

# A waiting call has to poll, because it gets no notice when another process settles a hold or
# dies, or when a new period begins.
POLL_SECONDS = 0.05

# How many accounts' periods an open store remembers.
_REMEMBERED_ACCOUNTS = 1000

_PERIOD_FORMATS = {None: "", "month": "%Y-%m", "day": "%Y-%m-%d", "hour": "%Y-%m-%dT%H"}


class ReservationOutcome(NamedTuple):
    """The result of one attempt to reserve."""

    # What was reserved, which may be fewer output tokens than were wanted. `None` is a refusal.
    granted: Allocation | None
    # The account that lowered the output tokens or had no room, if any did.
    account: str | None
    # Whether the missing room is held by calls in flight, and so may become free.
    is_worth_waiting: bool = False
    # What the account has left, for a refusal that is not worth waiting on.
    left: Headroom | None = None


class AccountQueue:
    """Reserves and settles for the model calls of one open store, and queues those that must wait.

    Waiting calls start in order within a process, and in no particular order between processes.

    Args:
        write: Runs a function in a write transaction, and returns its result.
        write_eventually: Does the same in the background, and retries until it succeeds.
    """

    def __init__(
        self,
        write: Callable[[Callable[[Database], ReservationOutcome]], Awaitable[ReservationOutcome]],
        write_eventually: Callable[[Callable[[Database], None]], None],
    ) -> None:
        self._write, self._write_eventually = write, write_eventually
        self._numbers = itertools.count(1)
        # Both are keyed by account name, and have an entry only while a call wants room there.
        self._waiting: Counter[str] = Counter()
        self._queues: WeakValueDictionary[str, WaitQueue] = WeakValueDictionary()
        # The periods of the accounts that were most recently reserved in, by name, oldest first.
        self._periods: OrderedDict[str, str | None] = OrderedDict()

    def are_periods_known(self, accounts: Sequence[Account]) -> bool:
        """Whether the store is known to count these accounts by these periods.

        An account's period never changes, so there is then no need to `look_up` the accounts.
        """
        return all(self._periods.get(it.name, "unknown") == it.period for it in accounts)

    def new_hold(self, claim: Claim) -> HoldId:
        return HoldId(claim, next(self._numbers))

    async def reserve(
        self,
        hold: HoldId,
        accounts: Sequence[Account],
        wanted: Allocation,
        slot: ConcurrencySlot,
        *,
        on_wait: Callable[[], None],
    ) -> ReservationOutcome:
        """Reserve for one call, and wait for room for as long as that is worthwhile.

        Unless this returns a refusal, the caller must settle the hold. That includes the case where
        this raises or is cancelled, since the transaction may have been committed anyway.

        `slot` is one of the model's `max_concurrency` slots. A crash spends every hold, so a call
        reserves only while it has a slot and could start at once. An agent thus has at most
        `max_concurrency` holds. A call that must wait for room frees its slot, which a call under
        other accounts could use. `on_wait` is called before any wait for a slot or for room.
        """
        names = [account.name for account in accounts]

        async def attempt() -> ReservationOutcome:
            await slot.take()
            waiting = {name: self._waiting[name] for name in names}
            work = partial(reserve, hold=hold, accounts=accounts, wanted=wanted, waiting=waiting)
            outcome = await self._write(work)
            if outcome.granted is None:
                slot.free()
            else:
                self._remember(accounts)
            if outcome.is_worth_waiting:
                on_wait()
            return outcome

        if slot.would_wait():
            on_wait()
        # Count the call only once it has a slot. A call that is still waiting for its model must
        # not make the other calls' shares smaller.
        await slot.take()
        self._waiting.update(names)
        try:
            # Do not overtake calls that are already queued for one of these accounts.
            busy = next((name for name in names if self._queues.get(name)), None)
            if busy is not None:
                slot.free()
                on_wait()
            outcome = await (attempt() if busy is None else self._wait_for(busy, attempt))
            while outcome.is_worth_waiting and outcome.account is not None:
                outcome = await self._wait_for(outcome.account, attempt)
            return outcome
        finally:
            for name in names:
                self._waiting[name] -= 1
                if not self._waiting[name]:
                    del self._waiting[name]

    def settle(
        self, hold: HoldId, accounts: Sequence[Account], amount: Spent, output_tokens: int | None
    ) -> None:
        """Settle in the background. Writes are ordered, so the calls that this wakes see it."""
        work = partial(settle, hold=hold, amount=amount, output_tokens=output_tokens)
        self._write_eventually(work)
        for account in accounts:
            if queue := self._queues.get(account.name):
                queue.notify()

    def _remember(self, accounts: Sequence[Account]) -> None:
        for account in accounts:
            self._periods[account.name] = account.period
            self._periods.move_to_end(account.name)
        while len(self._periods) > _REMEMBERED_ACCOUNTS:
            self._periods.popitem(last=False)

    async def _wait_for(
        self, name: str, attempt: Callable[[], Awaitable[ReservationOutcome]]
    ) -> ReservationOutcome:
        """Queue for one account, and keep trying until that account no longer blocks the call."""
        queue = self._queues.setdefault(name, WaitQueue())
        async with queue:
            while True:
                released = queue.next_change()
                outcome = await attempt()
                if not outcome.is_worth_waiting or outcome.account != name:
                    return outcome
                with trio.move_on_after(POLL_SECONDS):
                    await released.wait()


def reserve(
    database: Database,
    hold: HoldId,
    accounts: Sequence[Account],
    wanted: Allocation,
    *,
    waiting: Mapping[str, int],
) -> ReservationOutcome:
    """Reserve the most that a call can cost in all its accounts, or in none of them.

    Each account may lower the call's output tokens. `waiting` is how many calls of this process
    want room in each account.
    """
    tables, now = database.account_tables, database.now()
    narrowed_by = busy = None
    periods = {account.name: _period_at(account, now) for account in accounts}
    for account, known in zip(accounts, look_up(database, accounts), strict=True):
        usual = known.usual if known else None
        if known is None or known.account != account:
            tables.save(KnownAccount(account, usual))
        period = periods[account.name]
        caps = account.max_total_tokens, account.max_cost_usd
        totals, waiters = tables.totals(period), waiting[account.name]
        unspent = Headroom.under(*caps, totals.settled)
        wanted = with_starting_cap(wanted, unspent, totals.held)
        # Finding out which holds are live gets slower with each call in flight. It can be skipped
        # if there is plenty of room beside all the holds.
        if has_room_for_all(wanted, unspent.less(totals.held), waiters):
            continue
        used, in_flight, calls = _spent_and_in_flight(database, period, totals, now)
        left = Headroom.under(*caps, used)
        fitted = allocate(wanted, left, in_flight, Contention(waiters, calls, usual))
        if isinstance(fitted, str):
            return ReservationOutcome(None, account.name, left=left)
        if fitted is None:
            # Check the other accounts before waiting, in case one of them refuses outright.
            busy = busy or account.name
        elif fitted != wanted:
            wanted = replace(fitted, narrowed_by=None if fitted.is_share else "account_exhausted")
            narrowed_by = account.name
    if busy is not None:
        return ReservationOutcome(None, busy, is_worth_waiting=True)
    for account in accounts:
        tables.hold(hold, periods[account.name], wanted.at_most())
    return ReservationOutcome(wanted, narrowed_by)


def settle(database: Database, hold: HoldId, amount: Spent, output_tokens: int | None) -> None:
    """Charge `amount` in place of a hold. `output_tokens` is the length of the reply, if any."""
    tables = database.account_tables
    for name in tables.settle(hold, amount):
        if output_tokens is not None and (known := tables.known(name)):
            tables.save(
                KnownAccount(known.account, updated_typical_output(known.usual, output_tokens))
            )


def spent(database: Database, account: Account) -> Spent:
    """What the account has spent in its current period, without the calls in flight."""
    look_up(database, [account])
    now = database.now()
    period = _period_at(account, now)
    return _spent_and_in_flight(database, period, database.account_tables.totals(period), now)[0]


def listed(
    database: Database, configured: Sequence[Account], *, after: str, limit: int
) -> list[AccountInfo]:
    """One page of the accounts that the store has seen and the configured ones, whose caps win."""
    saved = database.account_tables.all_known(after=after, limit=limit)
    known = {account.name: account for account, _ in saved}
    later = sorted((it for it in configured if it.name > after), key=lambda it: it.name)
    names = sorted({*known, *(it.name for it in later)})[:limit]
    for account in later:
        try:
            check_period(account, known.get(account.name))
            known[account.name] = account
        except ConfigError as error:
            logger.warning("%s", error)
    page = [known[name] for name in names]
    return [AccountInfo(**asdict(it), **asdict(spent(database, it))) for it in page]


def look_up(database: Database, accounts: Sequence[Account]) -> list[KnownAccount | None]:
    """Return the stored accounts. Raises `ConfigError` if one is stored with another period."""
    found = [database.account_tables.known(account.name) for account in accounts]
    for account, known in zip(accounts, found, strict=True):
        check_period(account, known.account if known else None)
    return found


def _spent_and_in_flight(
    database: Database, period: AccountPeriod, totals: Totals, now: float
) -> tuple[Spent, Spent, int]:
    """Return what is spent, including dead holds, and then the sum and number of live holds."""
    holders = database.account_tables.holders(period)
    live = [holder for holder in holders if is_in_use(holder.run, now)]
    in_flight = Spent(sum(h.held.total_tokens for h in live), sum(h.held.cost_usd for h in live))
    calls = sum(holder.calls for holder in live)
    settled, held = totals
    # No hold is dead. Subtracting the costs would leave a rounding error.
    if held.total_tokens == in_flight.total_tokens:
        return settled, in_flight, calls
    with_dead_holds = Spent(
        settled.total_tokens + held.total_tokens - in_flight.total_tokens,
        settled.cost_usd + max(0.0, held.cost_usd - in_flight.cost_usd),
    )
    return with_dead_holds, in_flight, calls


def _period_at(account: Account, now: float) -> AccountPeriod:
    label = datetime.fromtimestamp(now, UTC).strftime(_PERIOD_FORMATS[account.period])
    return AccountPeriod(account.name, label)
