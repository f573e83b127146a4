"""Implements `Store.delete`: stops the runs that a caller selects, and then erases them.

A large selection takes many transactions, so that live requests are not held up. All of it is
checked before anything is changed, and a call that is interrupted can simply be repeated.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import TypeVar

import trio

from .._util.errors import ConfigError
from . import ownership
from .database import Database, Row, RunFilter
from .session import StoreSession

T = TypeVar("T")

_RUNS_AT_ONCE = 200
# How long a live run gets to stop and report `cancelled`. After that it is erased all the same, and
# its owner stops with `store_error` at its next write or heartbeat.
_STOPPING_SECONDS = 3.0

# Yields the selected rows that were created before the given one, the latest first.
_Selection = Callable[[Row | None, Database], Iterator[Row]]


async def delete(session: StoreSession, run_id: str | None, matching: RunFilter) -> int:
    """Erase the runs that have this id, if one is given, and match. Return how many there were."""

    async def transact(work: Callable[[Database], T], *, writes: bool) -> T:
        # The store's thread would join the work of concurrent calls into one long transaction.
        async with session.deleting:
            return await session.transact(work, writes=writes)

    selected = partial(_selected, run_id, matching)
    numbers: set[int] = set()
    unfinished: list[Row] = []
    before = None
    while page := await transact(partial(_check, selected, before, numbers), writes=False):
        unfinished += (row for row, must_stop in page if must_stop)
        before = page[-1][0]
    for start in range(0, len(unfinished), _RUNS_AT_ONCE):
        some = unfinished[start : start + _RUNS_AT_ONCE]
        await transact(partial(_cancel, some), writes=True)
        for row in some:
            session.notify_cancelled(row.run_id)
    with trio.move_on_after(_STOPPING_SECONDS):
        for row in unfinished:
            await session.wait_until_stopped(row.run_id)

    total, is_done = 0, False
    while not is_done:
        removed, is_done = await transact(partial(_remove_some, selected), writes=True)
        total += removed
    return total


def _selected(
    run_id: str | None, matching: RunFilter, before: Row | None, database: Database
) -> Iterator[Row]:
    if run_id is not None:
        if before is None and (row := database.row(run_id)):
            yield row
        return
    while rows := database.rows(
        None, owned=False, before=before, limit=_RUNS_AT_ONCE, matching=matching
    ):
        yield from rows
        if len(rows) < _RUNS_AT_ONCE:
            return
        before = rows[-1]


def _check(
    selected: _Selection, before: Row | None, numbers: set[int], database: Database
) -> list[tuple[Row, bool]]:
    """Refuse to take away the history of a run that stays. `numbers` has the runs checked so far.

    Return the next page of runs, each with whether it has to be stopped.
    """
    page = []
    for row in islice(selected(before, database), _RUNS_AT_ONCE):
        _check_none_needs(database, row, numbers)
        numbers.add(row.number)
        page.append((row, ownership.status_of(database, row) not in (None, "finished")))
    return page


def _check_none_needs(database: Database, row: Row, going: set[int]) -> list[Row]:
    """Check the runs that continue `row`. Return the rows that never became runs."""
    later = list(_selected(None, RunFilter(after=row.run_id), None, database))
    empty = [it for it in later if it.number not in going]
    if kept := next((it for it in empty if ownership.status_of(database, it)), None):
        raise ConfigError(
            f"the run {row.run_id!r} cannot be deleted, because the run {kept.run_id!r} continues "
            "it and would stay: delete that one first"
        )
    return empty


def _cancel(rows: list[Row], database: Database) -> None:
    for seen in rows:
        row = database.row(seen.run_id)
        if row and row.number == seen.number and ownership.status_of(database, row):
            ownership.cancel(database, row.run_id)


def _remove_some(selected: _Selection, database: Database) -> tuple[int, bool]:
    """Remove the latest of the selected runs. Return how many, and whether none is left."""
    rows = list(islice(selected(None, database), _RUNS_AT_ONCE))
    # Someone may have continued one of them since the first check.
    numbers = {row.number for row in rows}
    empty = [it for row in rows for it in _check_none_needs(database, row, numbers)]
    count = sum(ownership.status_of(database, row) is not None for row in rows)
    for row in (*empty, *rows):
        database.remove_unless_needed(row)
    return count, len(rows) < _RUNS_AT_ONCE
