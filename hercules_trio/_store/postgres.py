"""The store's SQL, for PostgreSQL."""

import time
from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager
from typing import cast

from .database import Batch, Claim, Progress, Rest, Row
from .postgres_books import PostgresBooks
from .postgres_link import Link

_ROWS = f"SELECT {', '.join(Row._fields)} FROM hercules_runs"
_CLAIMED = "run_id = %s AND owner = %s AND claim = %s"
_APPEND = f"""
    WITH run AS (
        UPDATE hercules_runs SET batches = %s, summary = %s, seconds = %s, owners_clock = %s,
            updated_at = %s, seen_at = %s, rest = CASE rest WHEN 'finished' THEN rest ELSE %s END
        WHERE {_CLAIMED} RETURNING number, rest
    ), saved AS (
        INSERT INTO hercules_batches
        SELECT number, position, coalesce(lo_get(object), data), checksum
        FROM run, unnest(%s::integer[], %s::oid[], %b::bytea[], %s::bigint[])
            AS batch (position, object, data, checksum)
        ON CONFLICT DO NOTHING
    )
    SELECT number, rest FROM run
"""


class Postgres:
    """A `Database` on a server. Writes to different runs do not wait for each other."""

    def __init__(self, url: str, name: str) -> None:
        self._link = Link(url, name)
        self._run = self._link.run
        self.books = PostgresBooks(self._link)

    def transaction(self, *, writes: bool) -> AbstractContextManager[None]:
        return self._link.transaction(writes=writes)

    def report_progress_to(self, on_progress: Callable[[], None]) -> None:
        self._link.on_progress = on_progress

    def upload(self, batches: Sequence[Batch]) -> None:
        for batch in batches:
            self._link.upload(batch.data)
            for digest, content in batch.files:
                if not self._has_file(digest):
                    self._link.upload(content)

    def close(self) -> None:
        self._link.close()

    def now(self) -> float:
        return self._link.now()

    def row(self, run_id: str) -> Row | None:
        found = self._rows("run_id = %s", run_id)
        if not found and self._link.is_writing:
            # A row that is absent cannot be locked, and someone may be making it.
            self._link.lock_what_is_shared()
            found = self._rows("run_id = %s", run_id)
        return found[0] if found else None

    def latest(self, prefix: str) -> Row | None:
        # The addition keeps the planner from walking down all the runs by their numbers.
        number = "SELECT max(number + 0) FROM hercules_runs WHERE run_id > %s AND run_id < %s"
        return next(iter(self._rows(f"number = ({number})", prefix, f"{prefix}~")), None)

    def batches(self, row: Row) -> list[Batch]:
        query = (
            "SELECT position AS key, data, checksum AS more FROM hercules_batches WHERE run = %s"
        )
        return [Batch(*found) for found in self._link.download(query, (row.number,))]

    def file(self, digest: str) -> bytes | None:
        query = "SELECT 0 AS key, data, 0 AS more FROM hercules_files WHERE digest = %s"
        found = self._link.download(query, (digest,))
        return found[0][1] if found else None

    def page(self, rest: Rest | None, *, owned: bool, before: int | None, limit: int) -> list[Row]:
        # Pruning will need it, and to take it after the rows would invite a deadlock.
        self._link.lock_what_is_shared()
        tests = {"number < %s": before, "rest = %s": rest}
        given = {test: value for test, value in tests.items() if value is not None}
        where = " AND ".join(["owner IS NOT NULL" if owned else "true", *given])
        return self._rows(f"{where} ORDER BY number DESC LIMIT %s", *given.values(), limit)

    def create(self, claim: Claim, key: str, after: str | None) -> None:
        self._run("DELETE FROM hercules_runs WHERE run_id = %s AND batches = 0", (claim.run_id,))
        self._run(
            "INSERT INTO hercules_runs"
            " (run_id, owner, claim, key, after, created_at, updated_at, seen_at)"
            " VALUES (%s, %s, %s, %s, %s, %s, %s, %s)",
            (*claim, key, after, *[self.now()] * 3),
        )

    def take(self, claim: Claim) -> None:
        self._run(
            "UPDATE hercules_runs SET owner = %s, claim = %s, seen_at = %s, owners_clock = NULL"
            " WHERE run_id = %s",
            (claim.owner, claim.number, self.now(), claim.run_id),
        )

    def append(self, claim: Claim, batches: Sequence[Batch], progress: Progress) -> Rest | None:
        columns = zip(
            *((it.position, *self._link.parameters_for(it.data), it.checksum) for it in batches),
            strict=True,
        )
        if files := [file for batch in batches for file in batch.files]:
            # Pruning must not remove a file that this run is about to share.
            self._link.lock_what_is_shared()
        now, count = self.now(), batches[-1].position + 1
        changes = count, progress.summary, progress.seconds, time.monotonic(), now, now
        found = self._run(_APPEND, (*changes, progress.rest, *claim, *map(list, columns)))
        if not found:
            return None
        [(number, rest)] = found
        for digest, content in files:
            if not self._has_file(digest):
                self._run(
                    "INSERT INTO hercules_files VALUES (%s, coalesce(lo_get(%s::oid), %b))",
                    (digest, *self._link.parameters_for(content)),
                )
            query = "INSERT INTO hercules_file_uses VALUES (%s, %s) ON CONFLICT DO NOTHING"
            self._run(query, (number, digest))
        return cast(Rest, rest)

    def release(self, claim: Claim) -> None:
        self._run(
            f"WITH gone AS (DELETE FROM hercules_runs WHERE {_CLAIMED} AND batches = 0)"
            f" UPDATE hercules_runs SET owner = NULL WHERE {_CLAIMED} AND batches > 0",
            (*claim, *claim),
        )

    def finish(self, run_id: str, *, disown: bool) -> None:
        self._run(
            "UPDATE hercules_runs SET rest = 'finished', updated_at = %s,"
            " owner = CASE WHEN %s THEN NULL ELSE owner END WHERE run_id = %s",
            (self.now(), disown, run_id),
        )

    def beat(self, owner: str, live: Container[Claim]) -> dict[Claim, Rest]:
        query = "SELECT number, run_id, claim, rest FROM hercules_runs WHERE owner = %s"
        owned = {
            Claim(run_id, owner, claim): (number, rest)
            for number, run_id, claim, rest in self._run(query, (owner,))
        }
        # As in SQLite, running time is on the owner's own clock, and counts from its first batch.
        self._run(
            "UPDATE hercules_runs SET seen_at = %(now)s,"
            " seconds = seconds + coalesce(%(clock)s - owners_clock, 0),"
            " owners_clock = CASE WHEN owners_clock IS NOT NULL THEN %(clock)s END"
            " WHERE owner = %(owner)s AND number = ANY (%(numbers)s::bigint[])",
            {
                "now": self.now(),
                "clock": time.monotonic(),
                "owner": owner,
                "numbers": [number for claim, (number, _) in owned.items() if claim in live],
            },
        )
        return {claim: rest for claim, (_, rest) in owned.items()}

    def remove_unless_needed(self, row: Row) -> bool:
        self._link.lock_what_is_shared()
        if self._run("SELECT 1 FROM hercules_runs WHERE after = %s LIMIT 1", (row.run_id,)):
            return False
        self._run(
            "WITH uses AS (DELETE FROM hercules_file_uses WHERE run = %(run)s RETURNING digest),"
            " batches AS (DELETE FROM hercules_batches WHERE run = %(run)s),"
            " runs AS (DELETE FROM hercules_runs WHERE number = %(run)s)"
            " DELETE FROM hercules_files AS file WHERE digest IN (TABLE uses) AND NOT EXISTS"
            " (SELECT FROM hercules_file_uses WHERE digest = file.digest AND run != %(run)s)",
            {"run": row.number},
        )
        return True

    def scrub(self) -> None:
        """The server's files are its own: it reuses the space when it vacuums."""

    def _has_file(self, digest: str) -> bool:
        return bool(self._run("SELECT 1 FROM hercules_files WHERE digest = %s", (digest,)))

    def _rows(self, where: str, *values: object) -> list[Row]:
        lock = " FOR UPDATE" if self._link.is_writing else ""
        return [Row(*found) for found in self._run(f"{_ROWS} WHERE {where}{lock}", values)]
