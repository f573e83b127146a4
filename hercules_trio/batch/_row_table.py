"""The rows of one attempt and their outcomes, in a temporary SQLite database.

`Plan` fills the table, `Workers` updates it, and the output is written from it. The table is on
disk so that memory does not grow with the input. Everything in it can be rebuilt from the input and
the store, so a crash loses nothing.
"""

import sqlite3
from collections import Counter
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from .._schema.types import dump_models
from .._store.encoding import as_stored
from .._types.limits import StopReason
from .._types.result import NO_USAGE, PendingCall, Result, Usage, total_tokens
from ._rows import BadRow, Row, Source

# The two keys of `BatchReport.counts` that are not stop reasons. A row is refused if it cannot be
# read or started. It is incomplete if the model answered only because a limit had run out.
REFUSED = "error"
INCOMPLETE = "incomplete"

_NULL = Raw(b"null")
# `turn` holds a `Priority`. The transaction is never committed, since the database is thrown away.
_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE seen (digest TEXT PRIMARY KEY, times INTEGER) WITHOUT ROWID;
    CREATE TABLE rows (position INTEGER PRIMARY KEY, row BLOB);
    CREATE TABLE runs (
        position INTEGER PRIMARY KEY, run_id TEXT UNIQUE, turn INTEGER, after TEXT, stop TEXT,
        outcome BLOB
    );
    CREATE TABLE left_out (run_id TEXT PRIMARY KEY) WITHOUT ROWID;
    BEGIN;
"""


class Mistake(Struct, frozen=True):
    """In `count` rows, `field` should have been `expected` and was `given`. Both are shortened."""

    field: str
    expected: str
    given: str
    count: int


class Score(Struct, frozen=True):
    """How many of the `scored` rows are `correct`, and the five commonest mistakes.

    `low` and `high` bound the fraction that is correct, with 95% confidence.
    """

    correct: int
    scored: int
    low: float
    high: float
    mistakes: tuple[Mistake, ...]

    @property
    def fraction(self) -> float:
        """It is 0 if no row has been scored."""
        return self.correct / self.scored if self.scored else 0.0


class BatchReport(Struct, frozen=True, kw_only=True):
    """The state of a batch, including the rows that earlier attempts finished.

    Args:
        rows: The number of rows in the input, or within the `limit`.
        counts: The number of rows for each stop reason. Rows that were answered after a limit ran
            out are under `"incomplete"`, and rows that cannot be run are under `"error"`.
        not_started: The number of rows that have no run yet. These are not in `counts`.
        left: The number of rows that this attempt is running, or has yet to start or resume.
        cost_usd: What the rows have cost, or `None` if no price is known.
        total_tokens: The tokens that the rows have used.
        exhausted: The limits that any row reached.
        paused: The run ids of the first three paused rows. Only the final report has them.
        stopped_by: Why the batch stopped early, if it did: `cancelled`, `account_exhausted`,
            `model_error` or `store_error`.
        error: The error message behind `stopped_by`, if there is one.
        left_out: The number of rows beyond the `limit`.
        score: With `expect`, the score. Only the final report has it.
    """

    rows: int
    counts: dict[str, int]
    not_started: int
    left: int
    cost_usd: float | None
    total_tokens: int
    exhausted: tuple[StopReason, ...] = ()
    paused: tuple[str, ...] = ()
    stopped_by: StopReason | None = None
    error: str | None = None
    left_out: int = 0
    score: Score | None = None


class Outcome(Struct, frozen=True):
    """The fields of a row's `Result` that the output and the report need, with `output` as JSON.

    A row that cannot be run has no `stop_reason`, and its `answer` is the error message.
    """

    answer: str
    stop_reason: StopReason | None = None
    output: Raw = _NULL
    usage: Usage = NO_USAGE
    pending: list[PendingCall] = []
    complete: bool = False
    detail: str = ""
    exhausted: list[StopReason] = []

    @classmethod
    def of(cls, result: Result[Any]) -> "Outcome":
        fields = {name: getattr(result, name) for name in cls.__struct_fields__}
        # Values that have no JSON form, such as paths, are written as strings.
        fields["output"] = Raw(msgspec.json.encode(dump_models(result.output), enc_hook=str))
        return cls(**fields)

    def counts_as(self) -> str:
        """Return the row's key in `BatchReport.counts`."""
        if self.stop_reason == "answered" and not self.complete:
            return INCOMPLETE
        return self.stop_reason or REFUSED


class Priority(IntEnum):
    """When a row runs in this attempt."""

    # The row is finished, or cannot be run.
    SKIP = 0
    # An earlier attempt left the row queued in a fleet. Such rows go first, because they already
    # count towards the concurrency.
    IN_FLEET = 1
    NORMAL = 2
    # The row failed before, or is in use. Such rows go last, so that they cannot block the others.
    RETRY = 3


class Entry(NamedTuple):
    """A row that has to run, with its position in the table."""

    position: int
    run_id: str
    row: Row
    # The earlier run of the row whose transcript this run continues, if there is one.
    after: str | None


_encode = msgspec.json.Encoder().encode
_decode_row = msgspec.json.Decoder(Row).decode
_decode_source = msgspec.json.Decoder(Source).decode
# This is not strict, because a user's own model may report its token counts as floats.
_decode_outcome = msgspec.json.Decoder(Outcome, strict=False).decode


class RowTable:
    """Holds the rows, and keeps the running totals for `report`.

    Any thread may use it, but only one at a time. A full disk raises `sqlite3.Error`.
    """

    def __init__(self) -> None:
        # Given no name, SQLite makes a private file that is removed even if the process is killed.
        self._connection = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._connection.executescript(_TABLES)
        self._execute = self._connection.execute
        self._rows = self._left = self._tokens = 0
        self._cost: float | None = None
        self._counts: Counter[str] = Counter()
        self._exhausted: Counter[StopReason] = Counter()

    def close(self) -> None:
        self._connection.close()

    def count_occurrence(self, digest: str) -> int:
        """Count one more row with this digest, and return how many there have been."""
        self._execute(
            "INSERT INTO seen VALUES (?, 1) ON CONFLICT (digest) DO UPDATE SET times = times + 1",
            (digest,),
        )
        [(times,)] = self._execute("SELECT times FROM seen WHERE digest = ?", (digest,))
        return int(times)

    def add(
        self,
        row: Row | BadRow,
        run_id: str | None,
        priority: Priority,
        outcome: Outcome | None,
        after: str | None = None,
    ) -> None:
        """Add the input's next row, with its outcome from earlier attempts."""
        self._rows += 1
        self._left += priority != Priority.SKIP
        self._execute("INSERT INTO rows VALUES (?, ?)", (self._rows, _encode(row)))
        self._execute(
            "INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?)",
            (self._rows, run_id, priority, after, *self._count_and_encode(outcome)),
        )

    def leave_out(self, run_id: str) -> None:
        """Note the run of a row beyond the limit, which the batch still wants."""
        self._execute("INSERT OR IGNORE INTO left_out VALUES (?)", (run_id,))

    def add_usage(self, usage: Usage, sign: int = +1) -> None:
        """Add to the totals. `Plan` calls this for each run that a later run has superseded."""
        self._tokens += sign * total_tokens(usage)
        if (cost := usage.cost_usd) is not None:
            self._cost = (self._cost or 0.0) + sign * cost

    def has_run(self, run_id: str) -> bool:
        query = "SELECT 1 FROM runs WHERE run_id = ? UNION SELECT 1 FROM left_out WHERE run_id = ?"
        return bool(self._execute(query, (run_id, run_id)).fetchone())

    def entries(self, priority: Priority) -> Iterator[Entry]:
        """Yield the rows of one priority in order. The table may be updated between them."""
        query = (
            "SELECT position, run_id, row, after FROM runs JOIN rows USING (position)"
            " WHERE position > ? AND turn = ? ORDER BY position LIMIT 1"
        )
        position = 0
        while found := self._execute(query, (position, priority)).fetchone():
            position, run_id, row, after = found
            yield Entry(position, run_id, _decode_row(row), after)

    def set_outcome(self, entry: Entry, outcome: Outcome) -> None:
        """Record a row's outcome in this attempt."""
        query = "SELECT outcome FROM runs WHERE position = ?"
        [(earlier,)] = self._execute(query, (entry.position,))
        if earlier is not None:
            # The usage of a resumed run includes what the run had used before.
            self._count(_decode_outcome(earlier), -1)
        self._left -= 1
        self._execute(
            "UPDATE runs SET stop = ?, outcome = ? WHERE position = ?",
            (*self._count_and_encode(outcome), entry.position),
        )

    def outcomes(self) -> Iterator[tuple[Source, str, Outcome | None]]:
        """Yield every row in input order, with its run id, and its outcome if it has started."""
        for row, run_id, outcome in self._execute(
            "SELECT row, run_id, outcome FROM runs JOIN rows USING (position) ORDER BY position"
        ):
            yield _decode_source(row), run_id, outcome and _decode_outcome(outcome)

    def paused_run_ids(self, limit: int) -> tuple[str, ...]:
        query = "SELECT run_id FROM runs WHERE stop = 'paused' ORDER BY position LIMIT ?"
        found = self._execute(query, (limit,)) if self._counts["paused"] else ()
        return tuple(run_id for (run_id,) in found)

    def report(self) -> BatchReport:
        # A unary plus drops the entries of a `Counter` that have fallen back to zero.
        return BatchReport(
            rows=self._rows,
            counts=dict(+self._counts),
            not_started=self._rows - self._counts.total(),
            left=self._left,
            exhausted=tuple(+self._exhausted),
            cost_usd=self._cost,
            total_tokens=self._tokens,
        )

    def _count_and_encode(self, outcome: Outcome | None) -> tuple[str | None, bytes | None]:
        """Add `outcome` to the totals, and return the columns `stop` and `outcome`."""
        if outcome is None:
            return None, None
        self._count(outcome, +1)
        # API keys are masked as the store masks them, so that every attempt writes the same output.
        return outcome.stop_reason, as_stored(outcome)

    def _count(self, outcome: Outcome, sign: int) -> None:
        self._counts[outcome.counts_as()] += sign
        for limit in outcome.exhausted:
            self._exhausted[limit] += sign
        self.add_usage(outcome.usage, sign)
