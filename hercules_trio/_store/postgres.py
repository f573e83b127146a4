"""The SQL of a store in PostgreSQL, as implementations of `Database` and `AccountTables`.

Those protocols document the methods. `postgres_connection.py` has the tables and the connection.

A write transaction locks each run's row as it reads it, so writes to different runs are concurrent.
Creating a run, using an account, saving a file and pruning also take one store-wide lock. A
typical run with accounts takes that lock nine times. Large data is uploaded before any lock is
taken, so that a slow network blocks no other process.
"""

import hashlib
import time
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import msgspec

from .._types.account import Spent
from .database import (
    ALL_BATCHES,
    ANY_RUN,
    INCOMPLETE,
    ROW_COLUMNS,
    AccountPeriod,
    Batch,
    Claim,
    Holder,
    HoldId,
    KnownAccount,
    Position,
    Progress,
    Row,
    RunFilter,
    Signals,
    StoredStatus,
    Totals,
    tags_of,
)
from .postgres_connection import Connection

_ROWS = f"SELECT {', '.join(ROW_COLUMNS)} FROM hercules_runs"
# Matches a run only if the claim is its latest. This is what fences out a replaced owner.
_CLAIMED = "run_id = %s AND owner = %s AND claim = %s"
# Updates the row and inserts the batches in one round trip. A batch's data is either in a large
# object or inline (see `Connection.parameters_for`).
_APPEND = f"""
    WITH run AS (
        UPDATE hercules_runs SET batches = %s, summary = %s, seconds = %s, owners_clock = %s,
            updated_at = %s, seen_at = %s, rest = CASE rest WHEN 'finished' THEN rest ELSE %s END,
            stop_reason = CASE WHEN rest = 'finished' AND %s THEN 'cancelled' ELSE %s END,
            cost_usd = %s, is_partial = %s, draft = NULL, revision = revision + 1
        WHERE {_CLAIMED} RETURNING number, rest, inbox, watchers
    ), saved AS (
        INSERT INTO hercules_batches
        SELECT number, position, coalesce(lo_get(object), data), checksum
        FROM run, unnest(%s::integer[], %s::oid[], %b::bytea[], %s::bigint[])
            AS batch (position, object, data, checksum)
        ON CONFLICT DO NOTHING
    )
    TABLE run
"""

_ACCOUNTS = "SELECT name, max_cost_usd, max_total_tokens, period, usual FROM hercules_accounts"
_PERIOD = "account = %s AND period = %s"
_TOTALS = f"SELECT tokens, cost, held_tokens, held_cost FROM hercules_spending WHERE {_PERIOD}"
_HOLDERS = f"""
    SELECT DISTINCT ON (owner)
        count(*) OVER by_owner, (sum(tokens) OVER by_owner)::bigint, sum(cost) OVER by_owner,
        {", ".join(f"run.{name}" for name in ROW_COLUMNS)}
    FROM hercules_holds JOIN hercules_runs AS run USING (run_id, owner, claim) WHERE {_PERIOD}
    WINDOW by_owner AS (PARTITION BY owner) ORDER BY owner, seen_at DESC
"""
_HOLD = """
    WITH hold AS (
        INSERT INTO hercules_holds
            (run_id, owner, claim, number, name, account, period, tokens, cost)
        VALUES (%s, %s, %s, %s, %s, %s, %s, %s, %s) RETURNING account, period, tokens, cost
    )
    INSERT INTO hercules_spending AS total (account, period, held_tokens, held_cost) TABLE hold
    ON CONFLICT (account, period) DO UPDATE SET
        held_tokens = total.held_tokens + excluded.held_tokens,
        held_cost = total.held_cost + excluded.held_cost
"""
# Settling the last hold resets `held_cost` to 0, which clears any rounding error.
_SETTLE = """
    WITH hold AS (DELETE FROM hercules_holds WHERE owner = %s AND number = %s RETURNING *)
    UPDATE hercules_spending AS total SET tokens = total.tokens + %s, cost = total.cost + %s,
        held_tokens = held_tokens - hold.tokens,
        held_cost = CASE held_tokens WHEN hold.tokens THEN 0 ELSE held_cost - hold.cost END
    FROM hold WHERE (total.account, total.period) = (hold.account, hold.period) RETURNING hold.name
"""


class Postgres:
    """A `Database` on a server. `name` is the URL without its password, for use in messages."""

    def __init__(
        self, url: str, name: str, on_migration: Callable[[], None] = lambda: None
    ) -> None:
        self._connection = Connection(url, name, on_migration)
        self._run = self._connection.run
        self.account_tables = PostgresAccountTables(self._connection)

    def transaction(self, *, writes: bool, flush: bool = True) -> AbstractContextManager[None]:
        """Every commit is flushed, because a server can crash while its clients carry on."""
        return self._connection.transaction(writes=writes)

    def report_progress_to(self, on_progress: Callable[[], None]) -> None:
        self._connection.on_progress = on_progress

    def upload(self, batches: Sequence[Batch]) -> None:
        for batch in batches:
            self._connection.upload(batch.data)
            for digest, content in batch.files:
                if not self._has_file(digest):
                    self._connection.upload(content)

    def close(self) -> None:
        self._connection.close()

    def now(self) -> float:
        return self._connection.now()

    def secret(self) -> str:
        return str(self._run("SELECT secret FROM hercules_format")[0][0])

    def row(self, run_id: str) -> Row | None:
        found = self._select_rows("run_id = %s", run_id)
        if not found and self._connection.is_writing:
            # A missing row cannot be locked, and another process may be creating it.
            self._connection.lock_shared_data()
            found = self._select_rows("run_id = %s", run_id)
        return found[0] if found else None

    def latest(self, prefix: str) -> Row | None:
        # Without "+ 0", the planner would scan all the runs in descending order of number.
        # "~" sorts after every letter, digit and hyphen.
        number = "SELECT max(number + 0) FROM hercules_runs WHERE run_id > %s AND run_id < %s"
        return next(iter(self._select_rows(f"number = ({number})", prefix, f"{prefix}~")), None)

    def batches(self, row: Row, start: int = 0, stop: int = ALL_BATCHES) -> list[Batch]:
        query = (
            "SELECT position AS key, data, checksum AS more FROM hercules_batches"
            " WHERE run = %s AND position >= %s AND position < %s"
        )
        found = self._connection.download(query, (row.number, start, stop))
        return [Batch(*columns) for columns in found]

    def file(self, digest: str) -> bytes | None:
        query = "SELECT 0 AS key, data, 0 AS more FROM hercules_files WHERE digest = %s"
        found = self._connection.download(query, (digest,))
        return found[0][1] if found else None

    def rows(
        self,
        status: StoredStatus | None,
        *,
        owned: bool,
        before: Row | Position | None,
        limit: int,
        matching: RunFilter = ANY_RUN,
    ) -> list[Row]:
        # Pruning will need this lock, and taking it after the row locks could cause a deadlock. It
        # also keeps other processes from adding a run to the conversation that is being read.
        self._connection.lock_shared_data()
        # If its statistics are stale, the planner may begin with a tag that every run has. So it is
        # offered only the rarest, and the others are in a form that it can only check row by row.
        tags = self._rarest_first(matching.tags())
        # Interrupted runs are rarer than the tags by which servers keep asking for them.
        first = 0 if status == "interrupted" else 1
        has_tag = "(SELECT true FROM hercules_tags WHERE tag = %s AND run = number)"
        tests: list[tuple[str, object]] = [
            ("rest = %s", status),
            ("conversation = %s", matching.conversation),
            ("stop_reason = %s", matching.stop_reason),
            ("created_at >= %s", matching.since),
            ("created_at < %s", matching.until),
            ("after = %s", matching.after),
            *(
                ("number IN (SELECT run FROM hercules_tags WHERE tag = %s)", it)
                for it in tags[:first]
            ),
            *((has_tag, tag) for tag in tags[first:]),
        ]
        given = [(test, value) for test, value in tests if value is not None]
        where = " AND ".join(["owner IS NOT NULL" if owned else "true", *(it for it, _ in given)])
        values = [value for _, value in given]
        where += f" AND {INCOMPLETE}" if matching.is_incomplete else ""
        order = list(dict.fromkeys([matching.sort_column(), "number"]))
        if before is not None:
            where += f" AND ({', '.join(order)}) < ({', '.join(['%s'] * len(order))})"
            values += [getattr(before, column) for column in order]
        query = f"{where} ORDER BY {' DESC, '.join(order)} DESC LIMIT %s"
        return self._select_rows(query, *values, limit)

    def _rarest_first(self, tags: list[bytes]) -> list[bytes]:
        """The rarer a tag, the further back one has to go to find 100 runs that have it.

        With "<=", the index is always used.
        """
        if len(tags) < 2:
            return tags
        found = self._run(
            "SELECT wanted FROM unnest(%b::bytea[]) AS wanted ORDER BY ("
            " SELECT CASE tag WHEN wanted THEN run END FROM hercules_tags WHERE tag <= wanted"
            " ORDER BY tag DESC, hercules_tags.run DESC OFFSET 100 LIMIT 1"
            ") NULLS FIRST",
            (tags,),
        )
        return [tag for (tag,) in found]

    def revisions(self, numbers: Sequence[int]) -> dict[int, int]:
        # The driver is slow at converting each item of an array, and each row, so both go as text.
        [(found,)] = self._run(
            "SELECT json_object_agg(number, revision)::text FROM hercules_runs"
            " WHERE number = ANY (%s::bigint[])",
            (f"{{{','.join(map(str, numbers))}}}",),
        )
        return msgspec.json.decode(found or "{}", type=dict[int, int])

    def create(
        self,
        claim: Claim,
        key: str,
        after: str | None,
        conversation: str | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        self._run("DELETE FROM hercules_runs WHERE run_id = %s AND batches = 0", (claim.run_id,))
        encoded = msgspec.json.encode(metadata) if metadata else b""
        [(number,)] = self._run(
            "INSERT INTO hercules_runs (run_id, owner, claim, key, after, conversation, metadata,"
            " created_at, updated_at, seen_at) VALUES (%s, %s, %s, %s, %s, %s, %s, %s, %s, %s)"
            " RETURNING number",
            (*claim, key, after, conversation, encoded, *[self.now()] * 3),
        )
        if tags := tags_of(metadata):
            self._run("INSERT INTO hercules_tags SELECT unnest(%b::bytea[]), %s", (tags, number))

    def add_tags(self, run_id: str, tags: list[bytes]) -> None:
        self._run(
            "INSERT INTO hercules_tags SELECT unnest(%b::bytea[]), number FROM hercules_runs"
            " WHERE run_id = %s ON CONFLICT DO NOTHING",
            (tags, run_id),
        )

    def take(self, claim: Claim) -> None:
        self._run(
            "UPDATE hercules_runs SET owner = %s, claim = %s, seen_at = %s, owners_clock = NULL,"
            " revision = revision + 1 WHERE run_id = %s",
            (claim.owner, claim.number, self.now(), claim.run_id),
        )

    def append(self, claim: Claim, batches: Sequence[Batch], progress: Progress) -> Signals | None:
        rows = [
            (batch.position, *self._connection.parameters_for(batch.data), batch.checksum)
            for batch in batches
        ]
        columns = zip(*rows, strict=True)
        if files := [file for batch in batches for file in batch.files]:
            # Pruning must not remove a file that this run is about to share.
            self._connection.lock_shared_data()
        now, count = self.now(), batches[-1].position + 1
        changes = count, progress.summary, progress.seconds, time.monotonic(), now, now
        status = progress.stored_status, progress.stored_status != "finished", progress.stop_reason
        outcome = progress.cost_usd, progress.is_partial
        found = self._run(_APPEND, (*changes, *status, *outcome, *claim, *map(list, columns)))
        if not found:
            return None
        [(number, *signals)] = found
        for digest, content in files:
            if not self._has_file(digest):
                self._run(
                    "INSERT INTO hercules_files VALUES (%s, coalesce(lo_get(%s::oid), %b))",
                    (digest, *self._connection.parameters_for(content)),
                )
            query = "INSERT INTO hercules_file_uses VALUES (%s, %s) ON CONFLICT DO NOTHING"
            self._run(query, (number, digest))
        return Signals(*signals)

    def release(self, claim: Claim) -> None:
        self._run(
            f"WITH gone AS (DELETE FROM hercules_runs WHERE {_CLAIMED} AND batches = 0)"
            " UPDATE hercules_runs SET owner = NULL, revision = revision + 1"
            f" WHERE {_CLAIMED} AND batches > 0",
            (*claim, *claim),
        )

    def finish(self, run_id: str, *, disown: bool) -> None:
        self._run(
            "UPDATE hercules_runs SET rest = 'finished', updated_at = %s, revision = revision + 1,"
            " stop_reason = CASE rest WHEN 'finished' THEN stop_reason ELSE 'cancelled' END,"
            " owner = CASE WHEN %s THEN NULL ELSE owner END WHERE run_id = %s",
            (self.now(), disown, run_id),
        )

    def renew(self, owner: str, live: Container[Claim]) -> dict[Claim, Signals]:
        columns = "number, run_id, claim, rest, inbox, watchers"
        found = self._run(f"SELECT {columns} FROM hercules_runs WHERE owner = %s", (owner,))
        owned = {
            Claim(run_id, owner, claim): (number, Signals(*signals))
            for number, run_id, claim, *signals in found
        }
        # `SQLite.renew` explains `owners_clock`.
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
        return {claim: signals for claim, (_, signals) in owned.items()}

    def add_to_inbox(self, row: Row, item: Batch) -> None:
        self._run(
            "WITH run AS (UPDATE hercules_runs SET inbox = inbox + 1 WHERE number = %s RETURNING *)"
            " INSERT INTO hercules_inbox SELECT number, %s, coalesce(lo_get(%s::oid), %b), %s"
            " FROM run",
            (row.number, item.position, *self._connection.parameters_for(item.data), item.checksum),
        )

    def inbox(self, run_id: str, start: int) -> list[Batch]:
        query = (
            "SELECT position AS key, data, checksum AS more"
            " FROM hercules_inbox JOIN hercules_runs ON run = number"
            " WHERE run_id = %s AND position >= %s"
        )
        return [Batch(*found) for found in self._connection.download(query, (run_id, start))]

    def count_watchers(self, number: int, change: int) -> None:
        query = "UPDATE hercules_runs SET watchers = greatest(0, watchers + %s) WHERE number = %s"
        self._run(query, (change, number))

    def save_draft(self, claim: Claim, draft: bytes) -> None:
        self._run(
            "UPDATE hercules_runs SET draft = coalesce(lo_get(%s::oid), %b),"
            f" revision = revision + 1 WHERE {_CLAIMED}",
            (*self._connection.parameters_for(draft), *claim),
        )

    def draft(self, row: Row) -> bytes | None:
        found = self._run("SELECT draft FROM hercules_runs WHERE number = %s", (row.number,))
        return found[0][0] if found else None

    def remove_unless_needed(self, row: Row) -> bool:
        self._connection.lock_shared_data()
        if self._run("SELECT 1 FROM hercules_runs WHERE after = %s LIMIT 1", (row.run_id,)):
            return False
        self._run(
            "WITH uses AS (DELETE FROM hercules_file_uses WHERE run = %(run)s RETURNING digest),"
            " batches AS (DELETE FROM hercules_batches WHERE run = %(run)s),"
            " runs AS (DELETE FROM hercules_runs WHERE number = %(run)s),"
            " holds AS (UPDATE hercules_holds SET run_id = '' WHERE run_id = %(id)s)"
            " DELETE FROM hercules_files AS file WHERE digest IN (TABLE uses) AND NOT EXISTS"
            " (SELECT FROM hercules_file_uses WHERE digest = file.digest AND run != %(run)s)",
            {"run": row.number, "id": row.run_id},
        )
        return True

    def compact(self) -> None:
        """The server reuses the space after a vacuum of its own."""

    def _has_file(self, digest: str) -> bool:
        return bool(self._run("SELECT 1 FROM hercules_files WHERE digest = %s", (digest,)))

    def _select_rows(self, where: str, *values: object) -> list[Row]:
        lock = " FOR UPDATE" if self._connection.is_writing else ""
        return [Row(*found) for found in self._run(f"{_ROWS} WHERE {where}{lock}", values)]


class PostgresAccountTables:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def known(self, name: str) -> KnownAccount | None:
        found = self._run(f"{_ACCOUNTS} WHERE account = %s", _account_key(name))
        return KnownAccount.from_columns(found[0]) if found else None

    def all_known(self, *, after: str, limit: int) -> list[KnownAccount]:
        found = self._run(f"{_ACCOUNTS} WHERE name > %s ORDER BY name LIMIT %s", after, limit)
        return list(map(KnownAccount.from_columns, found))

    def save(self, known: KnownAccount) -> None:
        self._run(
            "INSERT INTO hercules_accounts VALUES (%s, %s, %s, %s, %s, %s)"
            " ON CONFLICT (account) DO UPDATE SET period = excluded.period, usual = excluded.usual,"
            " max_cost_usd = excluded.max_cost_usd, max_total_tokens = excluded.max_total_tokens",
            _account_key(known.account.name),
            *known.columns(),
        )

    def totals(self, period: AccountPeriod) -> Totals:
        rows = self._run(_TOTALS, _account_key(period.account), period.period)
        found = rows[0] if rows else (0, 0.0, 0, 0.0)
        return Totals(Spent(*found[:2]), Spent(*found[2:]))

    def holders(self, period: AccountPeriod) -> list[Holder]:
        found = self._run(_HOLDERS, _account_key(period.account), period.period)
        return [
            Holder(Row(*run), calls, Spent(tokens, cost)) for calls, tokens, cost, *run in found
        ]

    def hold(self, hold: HoldId, period: AccountPeriod, amount: Spent) -> None:
        where = period.account, _account_key(period.account), period.period
        values = *hold.claim, hold.number, *where, amount.total_tokens, amount.cost_usd
        self._run(_HOLD, *values)

    def settle(self, hold: HoldId, amount: Spent) -> list[str]:
        values = hold.claim.owner, hold.number, amount.total_tokens, amount.cost_usd
        return [name for (name,) in self._run(_SETTLE, *values)]

    def _run(self, query: str, *values: object) -> list[tuple[Any, ...]]:
        self._connection.lock_shared_data()
        return self._connection.run(query, values)


def _account_key(name: str) -> bytes:
    """Accounts are keyed by a digest, because a name can be too long for an index."""
    return hashlib.sha256(name.encode()).digest()
