"""`Poller`: tells tasks when a run has changed, whichever process changed it.

The store is all that processes share, so it has to be polled. One task does that for all the
waiters of an open store, with one query for the `revision` of their runs. A waiter that is woken
reads the run for itself.

An owner that dies changes nothing in the store. So each poll also looks at one run of each owner,
and wakes that owner's waiters if the run is no longer in use.

A run of this process needs no query. The same task checks its waiters' conditions in memory, which
is how they get the text that its model is writing. Passing on each delta would cost far more.
"""

import contextvars
import itertools
from collections.abc import Awaitable, Callable
from functools import partial

import trio
from msgspec import Struct, field

from .._types.errors import StoreError
from .database import Database, Row
from .ownership import is_in_use

# An owner saves a draft with each heartbeat. That interval and this one add up to a watcher's lag.
POLL_SECONDS = 0.1
# How many times in that interval the conditions in memory are checked.
_CHECKS_A_POLL = 2


class _Waiter(Struct, eq=False):
    # The row as the waiter last read it, and its owner if that was alive.
    row: Row
    owner: str | None = None
    # If it has this, the store is not polled for it.
    condition: Callable[[], bool] | None = None
    woken: trio.Event = field(default_factory=trio.Event)


class Poller:
    """Its task runs only while there are waiters.

    Args:
        read: Runs a function in a transaction that reads.
    """

    def __init__(
        self,
        read: Callable[[Callable[[Database], list[_Waiter]]], Awaitable[list[_Waiter]]],
    ) -> None:
        self._read = read
        self._waiters: dict[str, dict[_Waiter, None]] = {}
        self._scope: trio.CancelScope | None = None
        self._polls = itertools.count()

    async def wait_for_change(self, row: Row, *, is_running: bool) -> None:
        """Wait until the run may differ from `row`, or the store has failed or closed."""
        await self._wait(_Waiter(row, row.owner if is_running else None))

    async def wait_until(self, row: Row, condition: Callable[[], bool]) -> None:
        """Wait until `condition` holds or `wake` is called, for a run that this process owns."""
        await self._wait(_Waiter(row, condition=condition))

    async def _wait(self, waiter: _Waiter) -> None:
        of_run = self._waiters.setdefault(waiter.row.run_id, {})
        of_run[waiter] = None
        if self._scope is None:
            self._scope = trio.CancelScope()
            trio.lowlevel.spawn_system_task(self._poll, self._scope, context=contextvars.Context())
        try:
            await waiter.woken.wait()
        finally:
            del of_run[waiter]
            if not of_run:
                del self._waiters[waiter.row.run_id]

    def wake(self, run_id: str) -> None:
        """This process has just changed the run, so its waiters need not wait for a poll."""
        for waiter in self._waiters.get(run_id, ()):
            waiter.woken.set()

    def close(self) -> None:
        if self._scope is not None:
            self._scope.cancel()
        for run_id in self._waiters:
            self.wake(run_id)

    async def _poll(self, scope: trio.CancelScope) -> None:
        with scope:
            for check in itertools.count(1):
                await trio.sleep(POLL_SECONDS / _CHECKS_A_POLL)
                if not self._waiters:
                    break
                waiters = [waiter for of_run in self._waiters.values() for waiter in of_run]
                for waiter in waiters:
                    if waiter.condition is not None and waiter.condition():
                        waiter.woken.set()
                if check % _CHECKS_A_POLL == 0:
                    await self._poll_store([it for it in waiters if it.condition is None])
        self._scope = None

    async def _poll_store(self, waiters: list[_Waiter]) -> None:
        if not waiters:
            return
        try:
            changed = await self._read(partial(_changed, waiters, next(self._polls)))
        except StoreError:
            # Each of them now meets the failure for itself, if it lasts.
            changed = waiters
        for waiter in changed:
            waiter.woken.set()


def _changed(waiters: list[_Waiter], poll: int, database: Database) -> list[_Waiter]:
    revisions = database.revisions([waiter.row.number for waiter in waiters])
    changed: list[_Waiter] = []
    by_owner: dict[str, list[_Waiter]] = {}
    for waiter in waiters:
        if revisions.get(waiter.row.number) != waiter.row.revision:
            changed.append(waiter)
        elif waiter.owner is not None:
            by_owner.setdefault(waiter.owner, []).append(waiter)
    for group in by_owner.values():
        # The run differs from poll to poll, because a live owner may have failed to release one.
        row = database.row(group[poll % len(group)].row.run_id)
        if row is None or not is_in_use(row, database.now()):
            changed += group
    return changed
