"""The rules for claiming, cancelling, listing and pruning runs.

Only one process may execute a run at a time, and another must be able to take over if it dies.
Two separate mechanisms provide that:

- A *lease* decides when a takeover is allowed. The owner renews it with heartbeats, and is presumed
  dead once they stop (`is_in_use`). That can be wrong, since the owner may only be frozen.
- A *claim* makes the takeover safe. Every write carries its `Claim`, and the database refuses all
  but the run's latest. An owner that was wrongly presumed dead therefore corrupts nothing: its next
  write fails, and it stops.

Each function that takes a `Database` runs inside one transaction, in the store's thread.
"""

import os
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from .._types.details import RunStatus
from .._types.errors import RunInUse
from .._util.errors import ConfigError
from .database import (
    ANY_RUN,
    Claim,
    Damaged,
    Database,
    Position,
    Row,
    RunFilter,
    StoredStatus,
    tags_of_labels,
)

# An owner that has not renewed its lease for this long is presumed dead.
LEASE_SECONDS = 10.0
# Pruning examines this many runs in each transaction, so that it blocks no live run for long.
_PRUNED_AT_ONCE = 200

# The claims of this process whose requests have not returned. If a claim cannot be released, as on
# a full disk, this shows that the claim is dead even though its process is alive.
_active_claims: set[Claim] = set()


def status_of(database: Database, row: Row) -> RunStatus | None:
    """The status that users see, or `None` if the run's owner died before it saved anything."""
    if is_in_use(row, database.now()):
        return "running"
    if not (row.batches or row.summary):
        return None
    if row.stored_status == "new":
        raise damaged(row.run_id, "it has records, and is marked as having none")
    return row.stored_status


def find(database: Database, run_id: str, *, even_queued: bool = False) -> Row | None:
    """Return the run's row, if the run exists.

    Raises `RunInUse` if the run has a live owner, or if it is queued and `even_queued` is false.
    """
    row = database.row(run_id)
    status = status_of(database, row) if row else None
    if status == "running" or (status == "queued" and not even_queued):
        raise run_in_use(run_id, status)
    return row if status else None


def take(database: Database, claim: Claim, seen: Row, labels: Sequence[str] = ()) -> bool:
    """Claim an existing run. Returns `False` if it has changed since the caller read `seen`."""
    if not _is_unchanged(database, seen):
        return False
    database.take(claim)
    add_labels(database, claim, labels)
    return True


def add_labels(database: Database, claim: Claim, labels: Sequence[str]) -> None:
    if labels:
        database.add_tags(claim.run_id, tags_of_labels(labels))


def create(
    database: Database,
    claim: Claim,
    key: str,
    after: Row | None,
    *,
    metadata: Mapping[str, str] | None = None,
    labels: Sequence[str] = (),
    conversation: str | None = None,
    latest: Row | None = None,
) -> bool:
    """Create and claim a run, and finish the run that it continues, so that no call runs twice.

    `latest` is what the caller has seen as the last run of `conversation`. That is usually `after`,
    and is finished too. Returns `False` if someone has taken the id, added to the conversation, or
    changed one of those runs since the caller looked.
    """
    if find(database, claim.run_id, even_queued=True):
        return False
    empty: list[Row] = []
    if conversation is not None:
        present, empty = latest_in(database, conversation)
        if (present and present.number) != (latest and latest.number):
            return False
    earlier = {row.number: row for row in (after, latest) if row}.values()
    if not all(_is_unchanged(database, row) for row in earlier):
        return False
    # Even a finished run may have a frozen owner, which must not add records when it wakes up. One
    # that has saved nothing yet would fork the conversation.
    for row in earlier:
        if row.stored_status != "finished" or row.owner:
            database.finish(row.run_id, disown=True)
    for row in empty:
        database.remove_unless_needed(row)
    database.create(claim, key, after.run_id if after else None, conversation, metadata)
    add_labels(database, claim, labels)
    return True


def latest_in(database: Database, conversation: str) -> tuple[Row | None, list[Row]]:
    """The last run of a conversation, and any later rows whose owners died with nothing saved."""
    empty: list[Row] = []
    matching, before = RunFilter(conversation), None
    while rows := database.rows(None, owned=False, before=before, limit=1, matching=matching):
        if status_of(database, rows[0]):
            return rows[0], empty
        empty, before = [*empty, *rows], rows[0]
    return None, empty


def _is_unchanged(database: Database, seen: Row) -> bool:
    row = find(database, seen.run_id, even_queued=True)
    return (
        row is not None
        and row.number == seen.number
        and row.batches == seen.batches
        and row.inbox == seen.inbox
        and row.stored_status == seen.stored_status
    )


def cancel(database: Database, run_id: str) -> RunStatus:
    """Mark a run as finished, and return its previous status.

    This adds no record. A live owner sees the mark at its next write or heartbeat, then stops and
    saves an ending. For any other run, `saved.py` derives the ending when the run is read.
    """
    row = database.row(run_id)
    status = status_of(database, row) if row else None
    if status is None:
        raise unknown_run(run_id)
    if status != "finished":
        database.finish(run_id, disown=status != "running")
    return status


def list_runs(
    database: Database,
    wanted: RunStatus | None,
    *,
    before: Row | Position | None,
    limit: int,
    matching: RunFilter = ANY_RUN,
) -> list[tuple[Row, RunStatus]]:
    """Return one page of the runs that have the `wanted` status, in the order of `matching`."""
    stored: StoredStatus | None = None if wanted == "running" else wanted
    found: list[tuple[Row, RunStatus]] = []
    # SQL cannot tell a dead owner from a live one. Some rows are therefore filtered out here, and
    # filling a page may take several queries.
    while len(found) < limit and (
        rows := database.rows(
            stored, owned=wanted == "running", before=before, limit=limit, matching=matching
        )
    ):
        for row in rows:
            status = status_of(database, row)
            # A run that is running has not stopped, whatever reason it would have after a crash.
            is_too_early = status == "running" and (matching.stop_reason or matching.is_incomplete)
            if status and wanted in (None, status) and not is_too_early:
                found.append((row, status))
        if len(rows) < limit:
            break
        before = rows[-1]
    return found[:limit]


def prune_some(database: Database, *, seconds: float, before: Row | None) -> tuple[int, Row | None]:
    """Remove some of the runs that finished at least `seconds` ago.

    Returns how many were removed, and `before` for the next call, which is `None` at the end. Later
    runs are removed first, because removing one may free the earlier run that it continues.
    """
    rows = database.rows("finished", owned=False, before=before, limit=_PRUNED_AT_ONCE)
    now = database.now()
    old = [row for row in rows if row.updated_at <= now - seconds and not is_in_use(row, now)]
    return sum(map(database.remove_unless_needed, old)), rows[-1] if rows else None


def new_owner() -> str:
    """Return a unique name for an owner, from which `is_in_use` can tell its process."""
    return f"{os.urandom(8).hex()} {os.getpid()} {_machine()}"


@contextmanager
def holding(claim: Claim) -> Iterator[None]:
    """Within this block, the rest of this process treats `claim` as live."""
    _active_claims.add(claim)
    try:
        yield
    finally:
        _active_claims.remove(claim)


def is_in_use(row: Row, now: float) -> bool:
    """Whether the run has an owner that appears to be alive.

    On the same machine, a dead process is detected at once, without waiting for its lease.
    """
    if row.owner is None:
        return False
    _, pid, machine = row.owner.split(" ", 2)
    is_local = machine == _machine()
    if is_local and int(pid) == os.getpid():
        return Claim(row.run_id, row.owner, row.claim) in _active_claims
    return now - row.seen_at <= LEASE_SECONDS and not (is_local and _has_died(int(pid)))


@cache
def _machine() -> str:
    """A string that two processes share only if they see the same process ids."""
    parts = [socket.gethostname()]
    # Containers may share a host name but not their processes, and ids start again after a reboot.
    with suppress(OSError):
        parts.append(os.readlink("/proc/self/ns/pid"))
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text("ascii").strip())
    return " ".join(parts)


def _has_died(pid: int) -> bool:
    """Whether a process is certainly dead. If in doubt, or if its id is reused, leases decide."""
    if sys.platform == "win32":
        return False
    try:
        os.kill(pid, 0)
        # A killed process keeps its id, as a zombie, until its parent waits for it.
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z")
    except OSError as error:
        return isinstance(error, ProcessLookupError)


def unknown_run(run_id: str) -> ConfigError:
    return ConfigError(f"the store has no run {run_id!r}")


def run_in_use(run_id: str, status: RunStatus) -> RunInUse:
    how = "in use" if status == "running" else "in use, queued for the fleet"
    return RunInUse(
        f"the run {run_id!r} is {how}: wait for it to stop, or cancel it", run_id, status
    )


def damaged(run_id: str, how: object) -> Damaged:
    return Damaged(f"the stored run {run_id!r} is damaged: {how}")
