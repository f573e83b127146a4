"""A batch's rows and what has come of them, on disk so that memory does not grow with the file."""

import sqlite3
from collections import Counter
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import msgspec

from .._data.limits import StopReason
from .._data.result import Usage, total_tokens
from ._names import Names
from ._outcome import Outcome, decode_outcome
from ._report import BatchReport
from ._row import BadRow, Row, Source

_encode = msgspec.json.Encoder().encode
_decode_row = msgspec.json.Decoder(Row).decode
_decode_source = msgspec.json.Decoder(Source).decode

_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE seen (digest TEXT PRIMARY KEY, times INTEGER) WITHOUT ROWID;
    CREATE TABLE rows (position INTEGER PRIMARY KEY, row BLOB);
    CREATE TABLE runs (
        position INTEGER PRIMARY KEY, run_id TEXT UNIQUE, turn INTEGER, stop TEXT, outcome BLOB
    );
    BEGIN;
"""


class Turn(IntEnum):
    """When a row runs. Those that failed before go last, so that they can never block the rest."""

    NEVER = 0
    # A fleet is already running it, so it must have a place before any other row starts.
    UNDER_WAY = 1
    FIRST = 2
    LAST = 3


class Entry(NamedTuple):
    position: int
    run_id: str
    row: Row


class Sheet:
    """Scratch space for one attempt. The store stays the only record, and a kill loses nothing.

    Any one thread at a time may use it. A full disk raises `sqlite3.Error`.
    """

    def __init__(self) -> None:
        # With no name, SQLite makes a private file that not even a kill leaves behind.
        self._connection = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._connection.executescript(_TABLES)
        self._run = self._connection.execute
        self._rows = self._left = self._tokens = 0
        self._cost: float | None = None
        self._counts: Counter[str] = Counter()
        self._exhausted: Counter[StopReason] = Counter()

    def close(self) -> None:
        self._connection.close()

    def next_run_id(self, names: Names, digest: str) -> str:
        self._run(
            "INSERT INTO seen VALUES (?, 1) ON CONFLICT (digest) DO UPDATE SET times = times + 1",
            (digest,),
        )
        [(times,)] = self._run("SELECT times FROM seen WHERE digest = ?", (digest,))
        return names.run_id(digest, times)

    def add(
        self, row: Row | BadRow, run_id: str | None, turn: Turn, outcome: Outcome | None
    ) -> None:
        """Add the next row, with what earlier attempts made of it."""
        self._rows += 1
        self._left += turn != Turn.NEVER
        self._run("INSERT INTO rows VALUES (?, ?)", (self._rows, _encode(row)))
        self._run(
            "INSERT INTO runs VALUES (?, ?, ?, ?, ?)",
            (self._rows, run_id, turn, *self._counted(outcome)),
        )

    def add_usage(self, usage: Usage) -> None:
        """Of a run that its row has left behind for a new one."""
        self._count_usage(usage, +1)

    def has(self, run_id: str) -> bool:
        return bool(self._run("SELECT 1 FROM runs WHERE run_id = ?", (run_id,)).fetchone())

    def waiting(self, turn: Turn) -> Iterator[Entry]:
        """The rows of that turn, in order. It holds no cursor open between them."""
        query = (
            "SELECT position, run_id, row FROM runs JOIN rows USING (position)"
            " WHERE position > ? AND turn = ? ORDER BY position LIMIT 1"
        )
        position = 0
        while found := self._run(query, (position, turn)).fetchone():
            position, run_id, row = found
            yield Entry(position, run_id, _decode_row(row))

    def settle(self, entry: Entry, outcome: Outcome) -> None:
        """A row has had its turn. Its run's usage includes that of any earlier outcome."""
        [(earlier,)] = self._run("SELECT outcome FROM runs WHERE position = ?", (entry.position,))
        if earlier is not None:
            self._count(decode_outcome(earlier), -1)
        self._left -= 1
        self._run(
            "UPDATE runs SET stop = ?, outcome = ? WHERE position = ?",
            (*self._counted(outcome), entry.position),
        )

    def outcomes(self) -> Iterator[tuple[Source, str, Outcome | None]]:
        """Every row in input order, with its run id, and its outcome if it has started."""
        for row, run_id, outcome in self._run(
            "SELECT row, run_id, outcome FROM runs JOIN rows USING (position) ORDER BY position"
        ):
            yield _decode_source(row), run_id, outcome and decode_outcome(outcome)

    def paused(self, limit: int) -> tuple[str, ...]:
        query = "SELECT run_id FROM runs WHERE stop = 'paused' ORDER BY position LIMIT ?"
        found = self._run(query, (limit,)) if self._counts["paused"] else ()
        return tuple(run_id for (run_id,) in found)

    def report(self) -> BatchReport:
        return BatchReport(
            rows=self._rows,
            counts=dict(+self._counts),
            not_started=self._rows - self._counts.total(),
            left=self._left,
            exhausted=tuple(+self._exhausted),
            cost_usd=self._cost,
            total_tokens=self._tokens,
        )

    def _counted(self, outcome: Outcome | None) -> tuple[str | None, bytes | None]:
        """Add `outcome` to the totals, and give its columns."""
        if outcome is None:
            return None, None
        self._count(outcome, +1)
        return outcome.stop_reason, outcome.encoded()

    def _count(self, outcome: Outcome, sign: int) -> None:
        self._counts[outcome.counts_as()] += sign
        for limit in outcome.exhausted:
            self._exhausted[limit] += sign
        self._count_usage(outcome.usage, sign)

    def _count_usage(self, usage: Usage, sign: int) -> None:
        self._tokens += sign * total_tokens(usage)
        if (cost := usage.cost_usd) is not None:
            self._cost = (self._cost or 0.0) + sign * cost
