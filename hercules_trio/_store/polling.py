"""`Poller`: tells tasks when a run has changed, whichever process changed it.

The store is all that processes share, so it has to be polled. One task does that for all the
waiters of an open store, with one query for the `revision` of their runs. A waiter that is woken
reads the run for itself.

An owner that dies changes nothing in the store. So each poll also looks at one run of each owner,
and wakes that owner's waiters if the run is no longer in use.
"""

import contextvars
import itertools
from collections.abc import Awaitable, Callable
from functools import partial

import trio
from msgspec import Struct, field

from .._types.errors import StoreError
from .database import Database, Row
from .lease import Draft
from .ownership import is_in_use

# An owner saves a draft with each heartbeat. That interval and this one add up to a watcher's lag.
POLL_SECONDS = 0.1


class _Waiter(Struct, eq=False):
    # The row as the waiter last read it, and its owner if that was alive.
    row: Row
    owner: str | None
    # The unfinished text that it has seen.
    draft: Draft | None
    woken: trio.Event = field(default_factory=trio.Event)


class Poller:
    """Its task runs only while there are waiters.

    Args:
        read: Runs a function in a transaction that reads.
        before_poll: Called before each poll.
    """

    def __init__(
        self,
        read: Callable[[Callable[[Database], list[_Waiter]]], Awaitable[list[_Waiter]]],
        before_poll: Callable[[], None],
    ) -> None:
        self._read, self._before_poll = read, before_poll
        self._waiters: dict[str, dict[_Waiter, None]] = {}
        self._scope: trio.CancelScope | None = None
        self._polls = itertools.count()

    async def wait_for_change(
        self, row: Row, *, is_running: bool, draft: Draft | None = None
    ) -> None:
        """Wait until the run may differ from `row`, or the store has failed or closed."""
        waiter = _Waiter(row, row.owner if is_running else None, draft)
        of_run = self._waiters.setdefault(row.run_id, {})
        of_run[waiter] = None
        if self._scope is None:
            self._scope = trio.CancelScope()
            trio.lowlevel.spawn_system_task(self._poll, self._scope, context=contextvars.Context())
        try:
            await waiter.woken.wait()
        finally:
            del of_run[waiter]
            if not of_run:
                del self._waiters[row.run_id]

    def wake_for_draft(self, run_id: str, draft: Draft | None) -> None:
        """Wake the waiters that have not seen the text that a run of this process is writing."""
        for waiter in self._waiters.get(run_id, ()) if draft else ():
            if waiter.draft != draft:
                waiter.woken.set()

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
            await trio.sleep(POLL_SECONDS)
            while self._waiters:
                self._before_poll()
                waiters = [waiter for of_run in self._waiters.values() for waiter in of_run]
                try:
                    changed = await self._read(partial(_changed, waiters, next(self._polls)))
                except StoreError:
                    # Each of them now meets the failure for itself, if it lasts.
                    changed = waiters
                for waiter in changed:
                    waiter.woken.set()
                await trio.sleep(POLL_SECONDS)
        self._scope = None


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
