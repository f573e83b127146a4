"""The interface between the store and its database, and the values that cross it.

All SQL is behind `Database`, which `sqlite.py` and `postgres.py` implement. The rules about who may
do what are above it, in `ownership.py` and `accounts.py`, so they are written only once.
`tests/store/test_database.py` and `test_account_tables.py` check every implementation.
"""

import hashlib
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, Protocol

import msgspec

from .._types.account import Account, Spent
from .._types.errors import StoreError
from .._types.limits import StopReason

# How long a database waits for a lock, or tries to reconnect, before the transaction fails.
TIMEOUT_SECONDS = 5.0
# The same while a store is being migrated, which takes longer the more runs it has.
MIGRATION_SECONDS = 1800.0
# "HTRI" in ASCII. It distinguishes our files and locks from those of other programs.
APPLICATION_ID = 0x48545249
# A position that is beyond any run's last batch.
ALL_BATCHES = 2**31 - 1

# The status that a run has when it has no live owner. "running" is never stored, because a process
# that crashes could not take it back. A row that is being run says "interrupted" instead, or
# "queued" in a fleet, so the row is already correct if its owner dies. `ownership.status_of`
# derives "running" from the owner. A "new" run has no records yet, and counts as absent.
StoredStatus = Literal["new", "queued", "paused", "interrupted", "finished"]

# A run whose cost is unknown sorts below one that was free.
_UNKNOWN_COST = -1.0

_read_metadata = msgspec.json.Decoder(dict[str, str]).decode


class RolledBack(StoreError):
    """A transaction failed and certainly changed nothing, and a retry is likely to succeed."""


class Damaged(StoreError):
    """One run's data is corrupt. Unlike other failures of a store, retrying will not help."""


class Row(NamedTuple):
    """One run's row. Its timestamps are Unix times on the database's clock."""

    # Later runs have higher numbers, and no number is used twice.
    number: int
    run_id: str
    # A random string that identifies the request, even if its id is later used for another.
    key: str
    # The id of the run whose conversation this run continues.
    after: str | None
    stored_status: StoredStatus
    created_at: float
    # When records were last added, or when the run was finished.
    updated_at: float
    # An encoded `Summary`, so that listing runs does not read their records.
    summary: bytes
    # How many batches of records have been saved.
    batches: int
    # The running time that the run is known to have used. Heartbeats add to it.
    seconds: float
    owner: str | None
    # The `number` of the latest `Claim`.
    claim: int
    # When the owner last wrote to the run or renewed its lease.
    seen_at: float
    conversation: str | None
    # The run's metadata as a JSON object, or nothing if it has none. See `metadata_in`.
    metadata: bytes
    # The stop reason that the run has when it has no live owner, like `stored_status`.
    stop_reason: StopReason | None
    # How many items have ever been sent to its inbox.
    inbox: int
    # This goes up with every change that a watcher needs to know of. A heartbeat is no such change.
    revision: int
    # How many watches are following it. One whose process has died is never taken off.
    watchers: int
    # The cost in its summary, as `sort_cost` gives it.
    cost_usd: float
    # Whether it was answered, but is not `Result.complete`. It is false in older stores.
    is_partial: bool


# The columns that make up a `Row`, in order. The column of `stored_status` is named "rest".
ROW_COLUMNS = tuple("rest" if name == "stored_status" else name for name in Row._fields)
# The test of `RunFilter.is_incomplete`. Both databases have indexes on exactly this expression.
INCOMPLETE = "(stop_reason NOT IN ('answered', 'paused', 'queued') OR is_partial)"


class Claim(NamedTuple):
    """One period of owning a run, used as a fencing token.

    Every write to a run carries a claim, and the database refuses all claims but the latest.
    """

    run_id: str
    owner: str
    # Distinguishes the claims of one owner, which may take the same run several times.
    number: int


class Progress(NamedTuple):
    """The fields of a run's row that are updated together with each batch."""

    stored_status: StoredStatus
    summary: bytes
    seconds: float
    stop_reason: StopReason | None = None
    cost_usd: float = _UNKNOWN_COST
    is_partial: bool = False


class Signals(NamedTuple):
    """What other processes may have done to a run. Its owner learns this from each write."""

    # "finished" means that the run has been cancelled, unless the owner has just finished it.
    stored_status: StoredStatus
    inbox: int
    watchers: int


class RunFilter(NamedTuple):
    """Selects the runs that match all of the fields that are set, and says how they are sorted."""

    conversation: str | None = None
    metadata: Mapping[str, str] | None = None
    stop_reason: StopReason | None = None
    # The earliest `created_at`.
    since: float | None = None
    # The id of the run that they continue.
    after: str | None = None
    label: str | None = None
    # The `created_at` that they come before.
    until: float | None = None
    is_by_cost: bool = False
    is_incomplete: bool = False

    def sort_column(self) -> Literal["number", "created_at", "cost_usd"]:
        """Rows come in descending order of this column, and then of their numbers.

        Numbers and times have the same order, unless the clock has been set back. But with a range
        of times, only the index on the time finds a page without reading the rows around it.
        """
        if self.is_by_cost:
            return "cost_usd"
        return "number" if self.since is None and self.until is None else "created_at"

    def tags(self) -> list[bytes]:
        return tags_of(self.metadata) + tags_of_labels([self.label] if self.label else ())


ANY_RUN = RunFilter()


class Position(NamedTuple):
    """A row's place in a listing, whichever column that is sorted by. A `Row` serves as well."""

    number: int
    created_at: float
    cost_usd: float


class Batch(NamedTuple):
    """Records that are saved together. `encoding.py` describes the format of `data`."""

    # A run's batches are numbered from 0.
    position: int
    data: bytes
    # The CRC-32 of `data`.
    checksum: int
    # The digest and data of each attachment that the records refer to. `Database.batches` leaves
    # this empty, and `Database.file` reads an attachment back.
    files: tuple[tuple[str, bytes], ...] = ()


class KnownAccount(NamedTuple):
    """An account, with the caps that it had when it was last used."""

    account: Account
    # A moving average of the output tokens of its replies, or `None` before the first reply.
    usual: float | None

    @classmethod
    def from_columns(cls, columns: Sequence[Any]) -> "KnownAccount":
        name, cost, tokens, period, usual = columns
        return cls(Account(name, max_cost_usd=cost, max_total_tokens=tokens, period=period), usual)

    def columns(self) -> tuple[object, ...]:
        account, usual = self
        return account.name, account.max_cost_usd, account.max_total_tokens, account.period, usual


class AccountPeriod(NamedTuple):
    """One period of one account, such as "2030-01-31". It is "" if the account never resets."""

    account: str
    period: str


class Totals(NamedTuple):
    """What has been charged to an account in one period."""

    settled: Spent
    # All the holds that have not been settled, including those of owners that have died.
    held: Spent


class HoldId(NamedTuple):
    """Identifies a hold, which is what one model call has reserved in all its accounts."""

    claim: Claim
    number: int


class Holder(NamedTuple):
    """The sum of one owner's holds, for the runs on which it still has the latest claim."""

    # The most recently renewed of those runs, which shows whether the owner is alive.
    run: Row
    calls: int
    held: Spent


class AccountTables(Protocol):
    """The tables of accounts, for use inside a transaction of their `Database`.

    In a write transaction, no other connection can change an account that `known` has looked up.
    """

    def known(self, name: str) -> KnownAccount | None: ...

    def all_known(self, *, after: str, limit: int) -> list[KnownAccount]:
        """Return the first accounts whose names sort after `after`, by their code points."""

    def save(self, known: KnownAccount) -> None:
        """Insert or replace an account."""

    def totals(self, period: AccountPeriod) -> Totals: ...

    def holders(self, period: AccountPeriod) -> list[Holder]: ...

    def hold(self, hold: HoldId, period: AccountPeriod, amount: Spent) -> None:
        """Reserve `amount` in one account."""

    def settle(self, hold: HoldId, amount: Spent) -> list[str]:
        """Charge `amount` in place of the hold in each of its accounts, and return their names.

        Settling a hold again changes nothing, so it is safe to retry.
        """


class Database(Protocol):
    """A connection to a store. Every failure is a `StoreError`.

    One thread at a time uses it, and reads and writes only inside `transaction`.
    """

    @property
    def account_tables(self) -> AccountTables: ...

    def transaction(self, *, writes: bool, flush: bool = True) -> AbstractContextManager[None]:
        """An atomic transaction, which is on disk by the time that the block ends.

        If it `writes`, no other connection can change a row that the transaction has read.

        If `flush` is false, the commit may stay in the system's cache until a later commit is
        flushed. Other connections still see it at once, and it survives a crash of this process.
        Only a crash of the whole machine, such as a loss of power, can undo it.
        """

    def report_progress_to(self, on_progress: Callable[[], None]) -> None:
        """Have `on_progress` called during long transfers, so that they do not look like a hang."""

    def upload(self, batches: Sequence[Batch]) -> None:
        """Send large data ahead of `append`, so that no lock is held during the transfer."""

    def close(self) -> None: ...

    def now(self) -> float:
        """The Unix time on the database's clock, which all the store's processes share."""

    def secret(self) -> str:
        """The random text that was made with the store."""

    def row(self, run_id: str) -> Row | None: ...

    def latest(self, prefix: str) -> Row | None:
        """The latest row whose id is `prefix` followed by ASCII letters, digits or hyphens."""

    def batches(self, row: Row, start: int = 0, stop: int = ALL_BATCHES) -> list[Batch]:
        """The run's batches from the position `start` to before `stop`, in order."""

    def file(self, digest: str) -> bytes | None:
        """An attachment or a prompt. It is stored once, and kept while any run refers to it."""

    def rows(
        self,
        status: StoredStatus | None,
        *,
        owned: bool,
        before: Row | Position | None,
        limit: int,
        matching: RunFilter = ANY_RUN,
    ) -> list[Row]:
        """The rows that are listed next after `before`. `owned` selects those with an owner."""

    def revisions(self, numbers: Sequence[int]) -> dict[int, int]:
        """The `revision` of each of these runs that still exists."""

    def create(
        self,
        claim: Claim,
        key: str,
        after: str | None,
        conversation: str | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        """Add a "new" row that `claim` owns. It replaces any other "new" row with that id."""

    def add_tags(self, run_id: str, tags: list[bytes]) -> None:
        """Index a run by more tags, which it may have already."""

    def take(self, claim: Claim) -> None:
        """Make `claim` the run's latest claim, whoever owns the run now."""

    def append(self, claim: Claim, batches: Sequence[Batch], progress: Progress) -> Signals | None:
        """Save batches, discard the draft, and return the run's signals afterwards.

        If the claim is not the run's latest, save nothing and return `None`. Batches that are
        already saved are skipped, so it is safe to retry. A finished run stays finished, which is
        how its owner can learn that it was cancelled.
        """

    def release(self, claim: Claim) -> None:
        """Clear the run's owner, if the claim is its latest. A "new" row is removed."""

    def finish(self, run_id: str, *, disown: bool) -> None:
        """Mark the run as finished. With `disown`, its owner's later writes are refused."""

    def renew(self, owner: str, live: Container[Claim]) -> dict[Claim, Signals]:
        """Renew the leases on those of `owner`'s runs that are `live`, and add to their `seconds`.

        Returns the signals of every run that `owner` has, live or not.
        """

    def add_to_inbox(self, row: Row, item: Batch) -> None:
        """Add the next item. The caller has read the run's row in this transaction."""

    def inbox(self, run_id: str, start: int) -> list[Batch]:
        """The items of a run's inbox from the position `start`, in order."""

    def count_watchers(self, number: int, change: int) -> None:
        """Change the run's `watchers`, which tells its owner whether to save drafts."""

    def save_draft(self, claim: Claim, draft: bytes) -> None:
        """Replace the text that the run's model is writing, if the claim is its latest."""

    def draft(self, row: Row) -> bytes | None: ...

    def remove_unless_needed(self, row: Row) -> bool:
        """Remove a run and its data, unless another run continues it. Returns whether it did."""

    def compact(self) -> None:
        """After this transaction, give back the space of removed runs, if that is quick."""


def metadata_in(row: Row) -> dict[str, str]:
    try:
        return _read_metadata(row.metadata) if row.metadata else {}
    except (msgspec.DecodeError, UnicodeError, TypeError):
        raise Damaged(
            f"the stored run {row.run_id!r} is damaged: its metadata cannot be read"
        ) from None


def sort_cost(cost_usd: float | None) -> float:
    """The value by which a run is sorted. A database cannot compare `NULL` or a NaN."""
    return float(cost_usd) if cost_usd is not None and 0 <= cost_usd < math.inf else _UNKNOWN_COST


def tags_of(metadata: Mapping[str, str] | None) -> list[bytes]:
    """A digest of each pair. Runs are indexed by these, since a pair can be too long for that."""
    pairs = (metadata or {}).items()
    return [hashlib.sha256(msgspec.json.encode(pair)).digest()[:16] for pair in pairs]


def tags_of_labels(labels: Iterable[str]) -> list[bytes]:
    """A label is indexed as the value of the empty key, which no metadata can have."""
    return [tag for label in labels for tag in tags_of({"": label})]


def check_format(version: int, latest: int) -> None:
    """Refuse a store that a newer release has written."""
    if version > latest:
        raise StoreError(
            f"the store has format version {version}, and this release reads up to {latest}; "
            "upgrade hercules-trio"
        )
