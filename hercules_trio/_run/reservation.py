"""Sets a model call's tokens and cost aside under every cap above it, and charges them later."""

from msgspec import Struct, field
from msgspec.structs import replace

from .._bounds.budget import Budget
from .._bounds.room import Ask
from .._bounds.slot import Slot
from .._data.account import Account, Spent
from .journal import Journal
from .keeper import AccountHold
from .stop import Stop


class Reservation(Struct, eq=False):
    """It goes up the tree, from the run's own budget to the accounts.

    A call waits only for those that have got further up, so no two can wait for each other.
    However that ends, call `settle` or `give_back` once.
    """

    _journal: Journal
    # What has been granted so far.
    ask: Ask
    # The account that narrowed it, if one did.
    account: str | None = None
    _budgets: list[tuple[Budget, Spent]] = field(default_factory=list)
    _hold: AccountHold | None = None

    async def make(self, budget: Budget) -> None:
        """Raises `Stop` if the call cannot fit."""
        for node in budget.with_caps():
            granted = await node.hold(self.ask, self._journal, on_wait=self._journal.save_soon)
            if isinstance(granted, str):
                raise Stop(granted)
            self.ask = granted
            self._budgets.append((node, granted.at_most()))

    async def make_in(self, accounts: tuple[Account, ...], slot: Slot, *, input_bound: int) -> None:
        """An account must never be overshot, so it takes a bound where a budget takes a guess."""
        assert self._journal.keeper is not None
        self._hold = self._journal.keeper.hold_in(accounts, slot)
        bounded = replace(self.ask, input_tokens=input_bound)
        self.ask, self.account = await self._hold.reserve(bounded)

    def settle(self, counted: Spent, *, billed: Spent | None, output_tokens: int | None) -> None:
        """Budgets are charged what was `counted`, estimates and all.

        Accounts are charged what was `billed`. Where that is not known, they keep the reservation.
        `output_tokens` is how long the reply was or would have been, if there was one.
        """
        for node, held in self._budgets:
            node.settle(self._journal, held, counted, output_tokens)
        if self._hold is not None:
            most = self.ask.at_most()
            billed = billed or Spent(
                max(most.total_tokens, counted.total_tokens), max(most.cost_usd, counted.cost_usd)
            )
            self._hold.settle(billed, output_tokens)

    def give_back(self) -> None:
        self.settle(Spent(), billed=Spent(), output_tokens=None)
