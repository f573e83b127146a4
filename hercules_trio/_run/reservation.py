"""Sets a model call's tokens and cost aside before the call is made.

A call reserves the most that it can cost, in every limit above its run and then in its accounts.
Each of those may lower the call's cap on output to what it has left. Afterwards the real bill
replaces the reservation. That is how concurrent calls stay within a shared limit.

`billing.py` works out what a call can cost. Only a metered run uses this module.
"""

from collections.abc import Callable

import trio
from msgspec import Struct, field
from msgspec.structs import astuple, replace

from .._limits.budget import Budget, ConcurrencySlot
from .._limits.room import Allocation, Headroom
from .._model import ModelRequest
from .._types.account import Spent
from .._util.log import logger
from .._util.secrets import redact
from .._util.text import one_line
from .context import NoRoom, RunContext, Stop
from .journal import AccountHold, Journal

# We ask the provider to count a prompt if that is likely to allow this many times the output.
_WORTH_A_COUNT = 1.25
_COUNT_SECONDS = 10.0
# A gateway may ignore a request for the usual service tier. We take that risk only if the cap on
# output would otherwise be below this.
_TINY_CAP = 256


class Reservation(Struct, eq=False):
    """What one call has set aside. Call `settle` or `release` exactly once."""

    _journal: Journal
    granted: Allocation
    # The account that lowered the cap on output, if one did.
    account: str | None = None
    # Whether it covers only the usual prices, so that the call must not use a costlier tier.
    needs_usual_tier: bool = False
    _budgets: list[tuple[Budget, Spent]] = field(default_factory=list)
    _hold: AccountHold | None = None

    async def acquire(self, run: RunContext) -> None:
        """Reserve in the run's budget, then in its ancestors, and last in the accounts.

        A call waits only for calls that have got further in that order, so there is no deadlock.
        """
        for node in run.budget.capped_budgets():
            granted = await node.hold(self.granted, self._journal, on_wait=self._journal.save_soon)
            if isinstance(granted, str):
                raise NoRoom(granted, node.left(), f"it has {shortfall(self.granted, node.left())}")
            self.granted = granted
            self._budgets.append((node, granted.at_most()))
        if accounts := run.setup.accounts:
            holder = self._journal.writer or run.setup.playback
            assert holder is not None
            self._hold = holder.hold_in(accounts, ConcurrencySlot(run.model().gate))
            self.granted, self.account = await self._hold.reserve(self.granted)

    def settle(self, billed: Spent, output_tokens: int | None) -> None:
        """Charge `billed` in place of what was set aside.

        `output_tokens` is how long the reply was or would have been, if there was a reply.
        """
        for node, held in self._budgets:
            node.settle(self._journal, held, billed, output_tokens)
        if self._hold is not None:
            self._hold.settle(billed, output_tokens)

    def release(self) -> None:
        self.settle(Spent(), None)


async def reserve(
    run: RunContext,
    wanted: Allocation,
    estimate: Callable[[], int],
    request: Callable[[], ModelRequest],
) -> Reservation:
    """Reserve `wanted` for a call of the run's current model, or raise `Stop` if it cannot fit.

    `wanted` is pessimistic in two ways, and each is relaxed only where room is short. Its input is
    a bound, which the provider's count of `request` can replace. Its prices may be those of a
    costlier service tier, which the call can be told to avoid.
    """
    entry, prompt = run.model(), _Prompt(estimate, request)
    try:
        held = await _reserve_or_count(run, wanted, prompt)
    except NoRoom:
        if not entry.is_tier_guessed():
            raise
    else:
        is_worth_the_risk = entry.obeys_tiers or held.granted.output_tokens < _TINY_CAP
        if not (held.granted.narrowed_by and is_worth_the_risk and entry.is_tier_guessed()):
            return held
        held.release()
    held = await _reserve_or_count(run, replace(wanted, prices=entry.prices), prompt)
    held.needs_usual_tier = True
    return held


class _Prompt(Struct, eq=False):
    """Measures a prompt lazily, and has the provider count it at most once."""

    estimate: Callable[[], int]
    request: Callable[[], ModelRequest]
    was_asked: bool = False
    count: int | None = None


async def _reserve_or_count(run: RunContext, wanted: Allocation, prompt: _Prompt) -> Reservation:
    async def counted(left: Headroom, granted: int) -> Allocation | None:
        """Return `wanted` with the provider's count, if that is likely to make a difference."""
        likely, _ = left.for_output(replace(wanted, input_tokens=prompt.estimate()))
        can_count = hasattr(run.model().model, "count_tokens")
        is_worth_it = likely > _WORTH_A_COUNT * granted and can_count
        if is_worth_it and not prompt.was_asked:
            prompt.was_asked, prompt.count = True, await _count(run, prompt.request())
        return replace(wanted, input_tokens=prompt.count) if is_worth_it and prompt.count else None

    run.memory.was_counted, exact = False, None
    try:
        held = await _acquire(run, wanted)
    except NoRoom as lack:
        if (exact := await counted(lack.left, wanted.truncated_at)) is None:
            raise
    else:
        if not held.granted.narrowed_by:
            return held
        try:
            left = Headroom(*astuple(held.granted.at_most()))
            exact = await counted(left, held.granted.output_tokens)
        except BaseException:
            held.release()
            raise
        if exact is None and not run.scope.interruption():
            return held
        held.release()
    run.memory.was_counted = True
    return await _acquire(run, exact or wanted)


async def _count(run: RunContext, request: ModelRequest) -> int | None:
    """Have the provider count a prompt. Return `None` if that fails or is slow."""
    scope, entry = run.scope, run.model()
    run.journal.save_soon()
    with trio.move_on_after(min(_COUNT_SECONDS, (scope.deadline - scope.now()) / 2)):
        try:
            count = await entry.model.count_tokens(request)  # type: ignore[attr-defined]
        except Exception as error:
            cause = one_line(redact(str(error)), 1000)
            logger.warning("%s could not count a prompt for a tight cap: %s", entry.name, cause)
        else:
            return count if isinstance(count, int) and count > 0 else None
    return None


async def _acquire(run: RunContext, wanted: Allocation) -> Reservation:
    """Make one reservation. If that fails in any way, nothing stays reserved."""
    reservation = Reservation(run.journal, wanted)
    try:
        await reservation.acquire(run)
        await run.checkpoint()
    except BaseException as error:
        reservation.release()
        if isinstance(error, Stop):
            # A cancellation must win over a lack of room. Otherwise a cancelled sub-agent would
            # return a result, and would not be continued when the request is resumed.
            await run.checkpoint()
        raise
    return reservation


def shortfall(wanted: Allocation, left: Headroom) -> str:
    """Describe why a call does not fit. It reserves far more than it is likely to use."""
    least = replace(wanted, output_tokens=wanted.truncated_at + 1).at_most()
    if left.for_output(wanted)[1] == "max_total_tokens":
        has, needs = f"{max(0, left.tokens):,.0f} tokens", f"{least.total_tokens:,}"
    else:
        has, needs = f"${max(0, left.cost):,.4f}", f"${least.cost_usd:,.4f}"
    needs += " or more"
    if wanted.uncapped_tokens:
        needs += (
            f", with {wanted.uncapped_tokens:,} tokens for reasoning that this model does not cap"
        )
    return f"{has}, and the next model call must reserve {needs}"
