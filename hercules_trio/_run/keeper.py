"""What the loop needs of whatever saves a request's records."""

from typing import Protocol

from .._bounds.room import Ask
from .._bounds.scope import Scope
from .._bounds.slot import Slot
from .._data.account import Account, Spent
from .records import Entry
from .records.of_runs import RunEnded


class AccountHold(Protocol):
    """One model call's reservation in all its accounts."""

    async def reserve(self, ask: Ask) -> tuple[Ask, str | None]:
        """Gives what was set aside, and the account that narrowed it, if one did.

        It waits while calls in flight hold what is missing. `Stop` says that the call cannot fit,
        or that the store has failed.
        """

    def settle(self, amount: Spent, output_tokens: int | None) -> None:
        """Charge `amount` in place of whatever was reserved. It is saved before any later entry."""


class Keeper(Protocol):
    run_id: str

    def key(self) -> str:
        """A random text that is the same in all the request's lives."""

    def failure(self) -> str | None:
        """What is wrong with the store, if it has failed or is stalling."""

    def watch(self, scope: Scope) -> None:
        """Cancel `scope` if saving fails, or if someone cancels the run in the store."""

    def hold_in(self, accounts: tuple[Account, ...], slot: Slot) -> AccountHold:
        """The hold has `slot` for as long as it has anything reserved."""

    def keep(self, entry: Entry) -> None:
        """Take an entry, to be saved by the next of the three calls below."""

    def save_soon(self) -> None: ...

    async def save(self) -> bool:
        """Wait until all the entries so far are on disk. Gives `False` if that failed."""

    async def finish(self, ended: RunEnded, *, by: float) -> str | None:
        """Save the request's last record, and let go of the run. Gives the failure, if any.

        It waits a moment even under a cancellation or past `by`, and takes no entry afterwards.
        """
