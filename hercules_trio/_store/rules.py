"""Who may have a run, and what the others see of it. Each function is one transaction's work."""

import os
import zlib
from typing import Literal, NamedTuple

from .._data.errors import ConfigError, RunInUse, StoreError
from .database import Claim, Database, Rest, Row
from .owner import is_in_use

RunStatus = Literal["running", "paused", "interrupted", "finished"]

# Pruning takes this many runs at a time, so that it keeps no live run waiting for long.
_PRUNED_AT_ONCE = 200


class Stored(NamedTuple):
    row: Row
    # Its records, one to a line.
    data: bytes


def unknown(run_id: str) -> ConfigError:
    return ConfigError(f"the store has no run {run_id!r}")


def in_use(run_id: str) -> RunInUse:
    return RunInUse(f"the run {run_id!r} is in use: wait for it to stop, or cancel it")


def status_of(database: Database, row: Row, me: str) -> RunStatus | None:
    """`None` is for a row whose owner died before it had saved anything."""
    if is_in_use(row, me, database.now()):
        return "running"
    return None if row.rest == "new" or not row.batches else row.rest


def find(database: Database, run_id: str, me: str) -> Row | None:
    """The run, if there is one. Raises `RunInUse` if it has a live owner."""
    row = database.row(run_id)
    status = status_of(database, row, me) if row else None
    if status == "running":
        raise in_use(run_id)
    return row if status else None


def take(database: Database, claim: Claim) -> Row:
    """Own the run, unless it is finished. Gives its row as it was."""
    if (row := find(database, claim.run_id, claim.owner)) is None:
        raise unknown(claim.run_id)
    if row.rest != "finished":
        database.take(claim)
    return row


def take_or_create(
    database: Database, claim: Claim, after: str | None, *, needs_after: bool
) -> Row:
    """As `take`, but an absent run is created, and the run that it comes `after` is finished."""
    if find(database, claim.run_id, claim.owner):
        return take(database, claim)
    earlier = None if after is None else find(database, after, claim.owner)
    if after is not None and earlier is None and needs_after:
        raise unknown(after)
    if earlier is not None and earlier.rest != "finished":
        database.finish(earlier.run_id, disown=True)
    database.create(claim, os.urandom(16).hex(), earlier.run_id if earlier else None)
    row = database.row(claim.run_id)
    assert row is not None
    return row


def cancel(database: Database, run_id: str, me: str) -> RunStatus:
    """Finish a run, and give the status that it had. A live owner finds out, and stops."""
    row = database.row(run_id)
    status = status_of(database, row, me) if row else None
    if status is None:
        raise unknown(run_id)
    if status != "finished":
        database.finish(run_id, disown=status != "running")
    return status


def lineage(database: Database, run_id: str) -> list[Stored]:
    """The runs that this one goes on from, the first of them first, and then itself."""
    found: list[Stored] = []
    wanted: str | None = run_id
    while wanted is not None:
        row = database.row(wanted)
        if row is None and not found:
            raise unknown(run_id)
        if row is None or (found and row.number >= found[-1].row.number):
            raise damaged(run_id, "a run that it goes on from is missing")
        batches = database.batches(row)
        if [batch.position for batch in batches] != list(range(row.batches)):
            raise damaged(wanted, "some of its records are missing")
        if any(not isinstance(b.data, bytes) or zlib.crc32(b.data) != b.checksum for b in batches):
            raise damaged(wanted, "its records fail their checksum")
        found.append(Stored(row, b"\n".join(batch.data for batch in batches)))
        wanted = row.after
    return found[::-1]


def damaged(run_id: str, how: object) -> StoreError:
    return StoreError(f"the stored run {run_id!r} is damaged: {how}")


def listed(
    database: Database, wanted: RunStatus | None, me: str, *, before: int | None, limit: int
) -> list[tuple[Row, RunStatus]]:
    rest: Rest | None = None if wanted == "running" else wanted
    found: list[tuple[Row, RunStatus]] = []
    # Only here can a dead owner be told from a live one, so a page may have to be topped up.
    while len(found) < limit and (
        rows := database.page(rest, owned=wanted == "running", before=before, limit=limit)
    ):
        for row in rows:
            if (status := status_of(database, row, me)) and wanted in (None, status):
                found.append((row, status))
        before = rows[-1].number
    return found[:limit]


def prune_some(
    database: Database, me: str, *, seconds: float, before: int | None
) -> tuple[int, int | None]:
    """Gives how many runs went, and where to go on, if anywhere.

    The latest go first, since a run is needed only by later ones.
    """
    rows = database.page("finished", owned=False, before=before, limit=_PRUNED_AT_ONCE)
    now = database.now()
    old = [row for row in rows if row.updated_at <= now - seconds and not is_in_use(row, me, now)]
    return sum(map(database.remove_unless_needed, old)), rows[-1].number if rows else None
