"""Takes an open store's model calls to their accounts, and keeps those that wait in order."""

import itertools
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from weakref import WeakValueDictionary

import trio

from .._bounds.line import Line
from .._bounds.room import Ask
from .._bounds.slot import Slot
from .._data.account import Account, Spent
from . import ledger
from .database import Claim, Database, HoldId
from .ledger import Verdict

# Nothing tells of a release in another process, of its death or of a period's turn.
POLL_SECONDS = 0.05


class Teller:
    """`write` does work in a transaction. `owe` does so unwatched, and until it succeeds."""

    def __init__(
        self,
        write: Callable[[Callable[[Database], Verdict]], Awaitable[Verdict]],
        owe: Callable[[Callable[[Database], None]], None],
    ) -> None:
        self._write, self._owe = write, owe
        self._numbers = itertools.count(1)
        # Both are by an account's name, and have it only while some call wants room in it.
        self._wanting: Counter[str] = Counter()
        self._lines: WeakValueDictionary[str, Line] = WeakValueDictionary()

    def new_hold(self, claim: Claim) -> HoldId:
        return HoldId(claim, next(self._numbers))

    async def reserve(
        self, hold: HoldId, accounts: Sequence[Account], ask: Ask, slot: Slot
    ) -> Verdict:
        """Wait while it is worth it. Unless this gives a refusal, the hold must be settled.

        A crash spends what is reserved, so a call tries only while it has its model's `slot`.
        It waits for room without that, since a call under other accounts could use it.
        """
        names = [account.name for account in accounts]

        async def attempt() -> Verdict:
            await slot.take()
            waiting = {name: self._wanting[name] for name in names}
            work = partial(ledger.reserve, hold=hold, accounts=accounts, ask=ask, waiting=waiting)
            verdict = await self._write(work)
            if verdict.ask is None:
                slot.free()
            return verdict

        # A call that only waits for its model must not make the others' shares smaller.
        await slot.take()
        self._wanting.update(names)
        try:
            busy = next((name for name in names if self._lines.get(name)), None)
            if busy is not None:
                slot.free()
            verdict = await (attempt() if busy is None else self._wait_for(busy, attempt))
            while verdict.is_worth_waiting and verdict.account is not None:
                verdict = await self._wait_for(verdict.account, attempt)
            return verdict
        finally:
            for name in names:
                self._wanting[name] -= 1
                if not self._wanting[name]:
                    del self._wanting[name]

    def settle(
        self, hold: HoldId, accounts: Sequence[Account], amount: Spent, output_tokens: int | None
    ) -> None:
        self._owe(partial(ledger.settle, hold=hold, amount=amount, output_tokens=output_tokens))
        for account in accounts:
            if line := self._lines.get(account.name):
                line.tell_of_change()

    async def _wait_for(self, name: str, attempt: Callable[[], Awaitable[Verdict]]) -> Verdict:
        """Stand in one account's line, until that account is no longer what keeps the call."""
        line = self._lines.setdefault(name, Line())
        async with line:
            while True:
                released = line.next_change()
                verdict = await attempt()
                if not verdict.is_worth_waiting or verdict.account != name:
                    return verdict
                with trio.move_on_after(POLL_SECONDS):
                    await released.wait()
