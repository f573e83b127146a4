"""The SQL of a store in SQLite, as implementations of `Database` and `AccountTables`.

Those protocols document the methods. `sqlite_file.py` has the tables and the connection. A write
transaction locks the whole file, so the statements here need no locks of their own.
"""

import math
import sqlite3
import time
import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import msgspec

from .._types.account import Spent
from .._types.errors import StoreError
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
from .sqlite_file import Connection, cause_of

_ROWS = f"SELECT {', '.join(ROW_COLUMNS)} FROM runs"
# Matches a run only if the claim is its latest. This is what fences out a replaced owner.
_CLAIMED = "run_id = ? AND owner = ? AND claim = ?"
# The columns that `append` may change and that have an index.
_INDEXED = ("rest", "stop_reason", "cost_usd", "is_partial")
# Sorting this many rows takes about as long as going through the runs for a page of them.
_FEW = 1000

_ACCOUNTS = "SELECT name, max_cost_usd, max_total_tokens, period, usual FROM accounts"
_PERIOD = "account = ? AND period = ?"
_HOLD = "owner = ? AND number = ?"
_RUN_COLUMNS = ", ".join(f"runs.{name}" for name in ROW_COLUMNS)


class SQLite:
    """A `Database` in a file, or in memory."""

    def __init__(self, path: str, on_migration: Callable[[], None] = lambda: None) -> None:
        try:
            self._connection = Connection(path, on_migration)
        except (sqlite3.Error, OSError, StoreError) as error:
            raise StoreError(f"cannot open the store {path}: {cause_of(error)}") from None
        self._run = self._connection.execute
        self.account_tables = SQLiteAccountTables(self._connection)
        # If the task that was opening the store has been cancelled, nobody will call `close`.
        weakref.finalize(self, self._connection.close).atexit = False

    def transaction(self, *, writes: bool, flush: bool = True) -> AbstractContextManager[None]:
        return self._connection.transaction(writes=writes, flush=flush)

    def report_progress_to(self, on_progress: Callable[[], None]) -> None:
        """A local file has no long transfers."""

    def upload(self, batches: Sequence[Batch]) -> None:
        """A local file needs no upload, so `append` writes the data directly."""

    def close(self) -> None:
        self._connection.close()

    def now(self) -> float:
        return time.time()

    def secret(self) -> str:
        return str(self._run("SELECT value FROM secret").fetchone()[0])

    def row(self, run_id: str) -> Row | None:
        found = self._run(f"{_ROWS} WHERE run_id = ?", (run_id,)).fetchone()
        return Row(*found) if found else None

    def latest(self, prefix: str) -> Row | None:
        # "~" sorts after every letter, digit and hyphen.
        number = "SELECT max(number) FROM runs WHERE run_id > ? AND run_id < ?"
        found = self._run(f"{_ROWS} WHERE number = ({number})", (prefix, f"{prefix}~")).fetchone()
        return Row(*found) if found else None

    def batches(self, row: Row, start: int = 0, stop: int = ALL_BATCHES) -> list[Batch]:
        query = (
            "SELECT position, data, checksum FROM batches"
            " WHERE run = ? AND position >= ? AND position < ? ORDER BY position"
        )
        return [Batch(*found) for found in self._run(query, (row.number, start, stop))]

    def file(self, digest: str) -> bytes | None:
        found = self._run("SELECT data FROM files WHERE digest = ?", (digest,)).fetchone()
        return found[0] if found else None

    def rows(
        self,
        status: StoredStatus | None,
        *,
        owned: bool,
        before: Row | Position | None,
        limit: int,
        matching: RunFilter = ANY_RUN,
    ) -> list[Row]:
        column, conditions = matching.sort_column(), _conditions(status, matching)
        first = self._start_with(conditions, column, owned=owned)
        # Without statistics SQLite would often choose the index on the status, which most runs
        # share. So it is told which index to use, and CROSS JOIN makes it begin with the tags.
        source, number = "runs NOT INDEXED", "number"
        if first is None and column != "number":
            source = f"runs INDEXED BY runs_by_{column}"
        elif first is not None and first.index_name is None:
            source, number = "tags AS first CROSS JOIN runs ON number = first.run", "first.run"
            conditions[conditions.index(first)] = first._replace(test="first.tag = ?")
        elif first is not None:
            source = f"runs INDEXED BY {first.index_name}"
        tests = [it.test for it in conditions]
        values = [value for it in conditions for value in it.values]
        if owned:
            source = "runs INDEXED BY runs_by_owner"
            tests.append("owner IS NOT NULL")
        order = [number] if column == "number" else [column, number]
        if before is not None:
            tests.append(f"({', '.join(order)}) < ({', '.join('?' * len(order))})")
            values += [getattr(before, column), before.number][: len(order)]
        found = self._run(
            f"SELECT {_RUN_COLUMNS} FROM {source} WHERE {' AND '.join(tests) or 'true'}"
            f" ORDER BY {' DESC, '.join(order)} DESC LIMIT ?",
            (*values, limit),
        )
        return [Row(*columns) for columns in found]

    def _start_with(
        self, conditions: list["_Condition"], column: str, *, owned: bool
    ) -> "_Condition | None":
        """Choose the condition whose index finds the rows, or `None` to go through them in order.

        An index that is in another order has to be read to its end, and so is used only for a
        condition that few runs meet.
        """
        if owned or not conditions:
            return None
        first = conditions[0]
        if first.is_narrow or (len(conditions) == 1 and first.order == column):
            return first
        measures = {it: self._commonness(it) for it in conditions}
        usable = (it for it, (count, _) in measures.items() if count < _FEW or it.order == column)
        return min(usable, key=measures.__getitem__, default=None)

    def _commonness(self, condition: "_Condition") -> tuple[int, int]:
        """Tell a rare condition, such as a user, from a common one without counting all their runs.

        Of two that many runs meet, the rarer is the one for which we have to go further back.
        """
        query = "SELECT run FROM tags WHERE tag = ? ORDER BY run DESC"
        if condition.index_name is not None:
            query = (
                f"SELECT number AS run FROM runs INDEXED BY {condition.index_name}"
                f" WHERE {condition.test} ORDER BY {condition.order} DESC"
            )
        counting = f"SELECT count(*), coalesce(min(run), 0) FROM ({query} LIMIT {_FEW})"
        count, earliest = self._run(counting, condition.values).fetchone()
        return count, earliest

    def revisions(self, numbers: Sequence[int]) -> dict[int, int]:
        listed = ", ".join(f"{number:d}" for number in numbers)
        return dict(self._run(f"SELECT number, revision FROM runs WHERE number IN ({listed})"))

    def create(
        self,
        claim: Claim,
        key: str,
        after: str | None,
        conversation: str | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        self._run("DELETE FROM runs WHERE run_id = ? AND batches = 0", (claim.run_id,))
        now, encoded = self.now(), msgspec.json.encode(metadata) if metadata else b""
        number = self._run(
            "INSERT INTO runs (run_id, owner, claim, key, after, conversation, metadata,"
            " created_at, updated_at, seen_at) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (*claim, key, after, conversation, encoded, now, now, now),
        ).lastrowid
        for tag in tags_of(metadata):
            self._run("INSERT INTO tags VALUES (?, ?)", (tag, number))

    def add_tags(self, run_id: str, tags: list[bytes]) -> None:
        query = "INSERT OR IGNORE INTO tags SELECT ?, number FROM runs WHERE run_id = ?"
        for tag in tags:
            self._run(query, (tag, run_id))

    def take(self, claim: Claim) -> None:
        self._run(
            "UPDATE runs SET owner = ?, claim = ?, seen_at = ?, owners_clock = NULL,"
            " revision = revision + 1 WHERE run_id = ?",
            (claim.owner, claim.number, self.now(), claim.run_id),
        )

    def append(self, claim: Claim, batches: Sequence[Batch], progress: Progress) -> Signals | None:
        query = f"SELECT number, inbox, watchers, {', '.join(_INDEXED)} FROM runs WHERE {_CLAIMED}"
        if (found := self._run(query, claim).fetchone()) is None:
            return None
        number, inbox, watchers, *previous = found
        for position, records, checksum, files in batches:
            self._run(
                "INSERT OR IGNORE INTO batches VALUES (?, ?, ?, ?)",
                (number, position, records, checksum),
            )
            for digest, data in files:
                self._run("INSERT OR IGNORE INTO files VALUES (?, ?)", (digest, data))
                self._run("INSERT OR IGNORE INTO file_uses VALUES (?, ?)", (number, digest))
        now, count = self.now(), batches[-1].position + 1
        status: StoredStatus = "finished" if previous[0] == "finished" else progress.stored_status
        reason = progress.stop_reason if status == progress.stored_status else "cancelled"
        # Setting a column to the same value would rewrite a page of its index in every commit.
        wanted = status, reason, progress.cost_usd, progress.is_partial
        indexed = zip(_INDEXED, wanted, previous, strict=True)
        changes = {column: value for column, value, before in indexed if value != before}
        values = count, progress.summary, progress.seconds, time.monotonic(), now, now
        self._run(
            "UPDATE runs SET batches = ?, summary = ?, seconds = ?, owners_clock = ?,"
            f" updated_at = ?, seen_at = ?, {''.join(f'{name} = ?, ' for name in changes)}"
            " draft = NULL, revision = revision + 1 WHERE number = ?",
            (*values, *changes.values(), number),
        )
        return Signals(status, inbox, watchers)

    def release(self, claim: Claim) -> None:
        changes = "owner = NULL, revision = revision + 1"
        query = f"UPDATE runs SET {changes} WHERE {_CLAIMED} AND batches > 0"
        if not self._run(query, claim).rowcount:
            self._run(f"DELETE FROM runs WHERE {_CLAIMED}", claim)

    def finish(self, run_id: str, *, disown: bool) -> None:
        self._run(
            "UPDATE runs SET rest = 'finished', updated_at = ?, revision = revision + 1,"
            " stop_reason = CASE rest WHEN 'finished' THEN stop_reason ELSE 'cancelled' END,"
            " owner = CASE WHEN ? THEN NULL ELSE owner END WHERE run_id = ?",
            (self.now(), disown, run_id),
        )

    def renew(self, owner: str, live: Container[Claim]) -> dict[Claim, Signals]:
        query = "SELECT run_id, claim, rest, inbox, watchers FROM runs WHERE owner = ?"
        owned = {
            Claim(run_id, owner, number): Signals(status, inbox, watchers)
            for run_id, number, status, inbox, watchers in self._run(query, (owner,))
        }
        stale = ", ".join(f"{claim.number:d}" for claim in owned if claim not in live)
        # Running time is measured on the owner's monotonic clock, because the time of day can jump.
        # `owners_clock` is that clock's reading when `seconds` was last updated. It is NULL until
        # the owner's first batch, which sets `seconds` to the time that the run has used so far.
        self._run(
            "UPDATE runs SET seen_at = :now,"
            " seconds = seconds + coalesce(:clock - owners_clock, 0),"
            " owners_clock = CASE WHEN owners_clock IS NOT NULL THEN :clock END"
            f" WHERE owner = :owner AND claim NOT IN ({stale})",
            {"now": self.now(), "clock": time.monotonic(), "owner": owner},
        )
        return owned

    def add_to_inbox(self, row: Row, item: Batch) -> None:
        self._run("INSERT INTO inbox VALUES (?, ?, ?, ?)", (row.number, *item[:3]))
        self._run("UPDATE runs SET inbox = inbox + 1 WHERE number = ?", (row.number,))

    def inbox(self, run_id: str, start: int) -> list[Batch]:
        found = self._run(
            "SELECT position, data, checksum FROM inbox JOIN runs ON run = number"
            " WHERE run_id = ? AND position >= ? ORDER BY position",
            (run_id, start),
        )
        return [Batch(*columns) for columns in found]

    def count_watchers(self, number: int, change: int) -> None:
        self._run(
            "UPDATE runs SET watchers = max(0, watchers + ?) WHERE number = ?", (change, number)
        )

    def save_draft(self, claim: Claim, draft: bytes) -> None:
        query = f"UPDATE runs SET draft = ?, revision = revision + 1 WHERE {_CLAIMED}"
        self._run(query, (draft, *claim))

    def draft(self, row: Row) -> bytes | None:
        found = self._run("SELECT draft FROM runs WHERE number = ?", (row.number,)).fetchone()
        return found[0] if found else None

    def remove_unless_needed(self, row: Row) -> bool:
        if self._run("SELECT 1 FROM runs WHERE after = ? LIMIT 1", (row.run_id,)).fetchone():
            return False
        self._run(
            "DELETE FROM files WHERE digest IN (SELECT digest FROM file_uses WHERE run = :run)"
            " AND NOT EXISTS (SELECT 1 FROM file_uses WHERE digest = files.digest AND run != :run)",
            {"run": row.number},
        )
        self._run("DELETE FROM file_uses WHERE run = ?", (row.number,))
        self._run("DELETE FROM batches WHERE run = ?", (row.number,))
        self._run("DELETE FROM runs WHERE number = ?", (row.number,))
        # A hold is money that may have been spent, so it stays. An id may name a person.
        self._run("UPDATE holds SET run_id = '' WHERE run_id = ?", (row.run_id,))
        return True

    def compact(self) -> None:
        self._connection.compact_after_commit()


class _Condition(NamedTuple):
    """One part of a listing's WHERE clause."""

    test: str
    values: tuple[object, ...]
    # The index that finds its runs, or `None` for the table of tags, and the order that this gives.
    index_name: str | None
    order: str = "number"
    # Whether few runs are known to meet it, so that its index is the best without any counting.
    is_narrow: bool = False


def _conditions(status: StoredStatus | None, matching: RunFilter) -> list[_Condition]:
    """The conditions of a listing, with any narrow ones first."""
    found = [
        _Condition(f"{column} = ?", (value,), f"runs_by_{column}", is_narrow=True)
        for column, value in (("after", matching.after), ("conversation", matching.conversation))
        if value is not None
    ]
    suffix, order = ("_and_cost", "cost_usd") if matching.is_by_cost else ("", "number")
    found += [
        _Condition(f"{column} = ?", (value,), f"runs_by_{column}{suffix}", order)
        for column, value in (("rest", status), ("stop_reason", matching.stop_reason))
        if value is not None
    ]
    if matching.is_incomplete:
        found.append(_Condition(INCOMPLETE, (), f"incomplete_runs{suffix}", order))
    has_tag = "EXISTS (SELECT 1 FROM tags WHERE tag = ? AND run = number)"
    found += [_Condition(has_tag, (tag,), None) for tag in matching.tags()]
    if matching.since is not None or matching.until is not None:
        times = matching.since or 0.0, math.inf if matching.until is None else matching.until
        in_range = "created_at >= ? AND created_at < ?"
        found.append(_Condition(in_range, times, "runs_by_created_at", "created_at"))
    return found


class SQLiteAccountTables:
    def __init__(self, connection: Connection) -> None:
        self._run = connection.execute

    def known(self, name: str) -> KnownAccount | None:
        return next(iter(self._known(f"{_ACCOUNTS} WHERE name = ?", name)), None)

    def all_known(self, *, after: str, limit: int) -> list[KnownAccount]:
        return self._known(f"{_ACCOUNTS} WHERE name > ? ORDER BY name LIMIT ?", after, limit)

    def save(self, known: KnownAccount) -> None:
        self._run("INSERT OR REPLACE INTO accounts VALUES (?, ?, ?, ?, ?)", known.columns())

    def totals(self, period: AccountPeriod) -> Totals:
        query = f"SELECT tokens, cost, held_tokens, held_cost FROM spending WHERE {_PERIOD}"
        found = self._run(query, period).fetchone() or (0, 0.0, 0, 0.0)
        return Totals(Spent(*found[:2]), Spent(*found[2:]))

    def holders(self, period: AccountPeriod) -> list[Holder]:
        # With `max` in the query, SQLite takes the bare columns from the row with the maximum.
        found = self._run(
            f"SELECT count(*), sum(tokens), sum(cost), max(seen_at), {_RUN_COLUMNS}"
            f" FROM holds JOIN runs USING (run_id, owner, claim) WHERE {_PERIOD} GROUP BY owner",
            period,
        )
        return [
            Holder(Row(*run), calls, Spent(tokens, cost)) for calls, tokens, cost, _, *run in found
        ]

    def hold(self, hold: HoldId, period: AccountPeriod, amount: Spent) -> None:
        values = (*period, amount.total_tokens, amount.cost_usd)
        self._run(
            "INSERT INTO holds (run_id, owner, claim, number, account, period, tokens, cost)"
            " VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (*hold.claim, hold.number, *values),
        )
        self._run(
            "INSERT INTO spending (account, period, held_tokens, held_cost) VALUES (?, ?, ?, ?)"
            " ON CONFLICT (account, period) DO UPDATE SET"
            " held_tokens = held_tokens + excluded.held_tokens,"
            " held_cost = held_cost + excluded.held_cost",
            values,
        )

    def settle(self, hold: HoldId, amount: Spent) -> list[str]:
        key = hold.claim.owner, hold.number
        query = f"SELECT tokens, cost, account, period FROM holds WHERE {_HOLD}"
        found = self._run(query, key).fetchall()
        self._run(f"DELETE FROM holds WHERE {_HOLD}", key)
        for tokens, cost, *period in found:
            # Settling the last hold resets `held_cost` to 0, which clears any rounding error.
            self._run(
                "UPDATE spending SET tokens = tokens + ?, cost = cost + ?,"
                " held_tokens = held_tokens - ?,"
                " held_cost = CASE held_tokens WHEN ? THEN 0 ELSE held_cost - ? END"
                f" WHERE {_PERIOD}",
                (amount.total_tokens, amount.cost_usd, tokens, tokens, cost, *period),
            )
        return [account for _, _, account, _ in found]

    def _known(self, query: str, *values: object) -> list[KnownAccount]:
        return [KnownAccount.from_columns(found) for found in self._run(query, values)]
