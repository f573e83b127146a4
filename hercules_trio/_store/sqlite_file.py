"""The tables of an SQLite store, and the connection that opens, migrates and locks its file.

`sqlite.py` runs its statements through a `Connection`. Any number of processes may share the file.
Other code in the process may also read the file (see `sqlite_locks.py`), and the process may fork
(see `Connection`).
"""

import os
import re
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from .._types.errors import StoreError
from .database import APPLICATION_ID, MIGRATION_SECONDS, TIMEOUT_SECONDS, check_format
from .sqlite_locks import Locks, StoreFileError

MEMORY = ":memory:"

_OF_A_CHAT = f"GLOB 'chat-{'[0-9a-f]' * 16}'"
_ENDING = re.compile(rb'\[0,\["RunEnded",\{"time":[^,]+,"reason":"(\w+)"')
_COST = re.compile(rb'"cost_usd":(?:null|([0-9]+(?:\.[0-9]+)?(?:e-?[0-9]+)?)),"max_depth"')

# Each entry has the statements that upgrade a store by one format version, and opening a store runs
# the entries that it lacks. Never edit an entry that has been released: add a new one instead.
# `database.py` explains the columns.
MIGRATIONS: list[list[str]] = [
    [
        """CREATE TABLE runs (
            number INTEGER PRIMARY KEY AUTOINCREMENT,
            run_id TEXT NOT NULL UNIQUE,
            key TEXT NOT NULL,
            after TEXT,
            rest TEXT NOT NULL DEFAULT 'new',
            created_at REAL NOT NULL,
            updated_at REAL NOT NULL,
            summary BLOB NOT NULL DEFAULT x'',
            batches INTEGER NOT NULL DEFAULT 0,
            seconds REAL NOT NULL DEFAULT 0,
            owner TEXT,
            seen_at REAL NOT NULL,
            claim INTEGER NOT NULL,
            owners_clock REAL
        )""",
        "CREATE INDEX runs_by_rest ON runs (rest)",
        "CREATE INDEX runs_by_owner ON runs (owner) WHERE owner IS NOT NULL",
        "CREATE INDEX runs_by_after ON runs (after) WHERE after IS NOT NULL",
        """CREATE TABLE batches (
            run INTEGER NOT NULL,
            position INTEGER NOT NULL,
            data BLOB NOT NULL,
            checksum INTEGER NOT NULL,
            PRIMARY KEY (run, position)
        )""",
        """CREATE TABLE accounts (
            name TEXT PRIMARY KEY,
            max_cost_usd REAL,
            max_total_tokens INTEGER,
            period TEXT,
            usual REAL
        ) WITHOUT ROWID""",
        """CREATE TABLE spending (
            account TEXT NOT NULL,
            period TEXT NOT NULL,
            tokens INTEGER NOT NULL DEFAULT 0,
            cost REAL NOT NULL DEFAULT 0,
            held_tokens INTEGER NOT NULL,
            held_cost REAL NOT NULL,
            PRIMARY KEY (account, period)
        ) WITHOUT ROWID""",
        """CREATE TABLE holds (
            owner TEXT NOT NULL,
            number INTEGER NOT NULL,
            account TEXT NOT NULL,
            period TEXT NOT NULL,
            run_id TEXT NOT NULL,
            claim INTEGER NOT NULL,
            tokens INTEGER NOT NULL,
            cost REAL NOT NULL,
            PRIMARY KEY (owner, number, account)
        ) WITHOUT ROWID""",
        "CREATE INDEX holds_by_page ON holds (account, period)",
    ],
    [
        "CREATE TABLE files (digest TEXT PRIMARY KEY, data BLOB NOT NULL)",
        """CREATE TABLE file_uses (
            run INTEGER NOT NULL,
            digest TEXT NOT NULL,
            PRIMARY KEY (run, digest)
        ) WITHOUT ROWID""",
        "CREATE INDEX file_uses_by_digest ON file_uses (digest)",
    ],
    # No table changes. This version keeps out the releases that have no fleet, which would resume a
    # queued run themselves, or report it as damaged.
    [],
    [
        "ALTER TABLE runs ADD COLUMN conversation TEXT",
        "ALTER TABLE runs ADD COLUMN metadata BLOB NOT NULL DEFAULT x''",
        "ALTER TABLE runs ADD COLUMN stop_reason TEXT",
        "ALTER TABLE runs ADD COLUMN inbox INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE runs ADD COLUMN revision INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE runs ADD COLUMN watchers INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE runs ADD COLUMN draft BLOB",
        "CREATE INDEX runs_by_conversation ON runs (conversation) WHERE conversation IS NOT NULL",
        """CREATE TABLE tags (
            tag BLOB NOT NULL,
            run INTEGER NOT NULL,
            PRIMARY KEY (tag, run)
        ) WITHOUT ROWID""",
        "CREATE INDEX tags_by_run ON tags (run)",
        """CREATE TABLE inbox (
            run INTEGER NOT NULL,
            position INTEGER NOT NULL,
            data BLOB NOT NULL,
            checksum INTEGER NOT NULL,
            PRIMARY KEY (run, position)
        )""",
        """CREATE TRIGGER remove_with_run AFTER DELETE ON runs BEGIN
            DELETE FROM tags WHERE run = old.number;
            DELETE FROM inbox WHERE run = old.number;
        END""",
        # A run's stop reason is in its last record, unless it crashed. A finished run whose ending
        # is not final was cancelled afterwards.
        """UPDATE runs SET stop_reason = CASE WHEN rest IN ('paused', 'queued') THEN rest
        ELSE coalesce((
            SELECT reason_in_last_record(data, rest = 'finished') FROM batches
            WHERE run = number AND position = runs.batches - 1
        ), 'cancelled') END WHERE batches > 0""",
        # The turns of each `chat` become a conversation, named after its first turn. A turn that
        # follows one which already had a next turn began a branch, and so a new conversation.
        f"""CREATE TEMP TABLE turns AS WITH RECURSIVE turn (number, run_id, conversation) AS (
            SELECT number, run_id, run_id FROM runs AS own WHERE run_id {_OF_A_CHAT} AND (
                coalesce(after, '') NOT {_OF_A_CHAT} OR number > (
                    SELECT min(number) FROM runs WHERE after = own.after AND +run_id {_OF_A_CHAT}
                )
            )
            UNION ALL
            SELECT next.number, next.run_id, turn.conversation FROM turn JOIN runs AS next
            ON next.number = (
                SELECT min(number) FROM runs WHERE after = turn.run_id AND +run_id {_OF_A_CHAT}
            ) AND next.number > turn.number
        ) SELECT number, conversation FROM turn""",
        "CREATE INDEX temp.turns_by_number ON turns (number)",
        """UPDATE runs
        SET conversation = (SELECT conversation FROM turns WHERE number = runs.number)
        WHERE number IN (SELECT number FROM turns)""",
        "DROP TABLE turns",
    ],
    [
        "ALTER TABLE runs ADD COLUMN cost_usd REAL NOT NULL DEFAULT -1",
        "UPDATE runs SET cost_usd = cost_in(summary) WHERE cost_in(summary) >= 0",
        "CREATE INDEX runs_by_cost_usd ON runs (cost_usd)",
        "CREATE INDEX runs_by_created_at ON runs (created_at)",
        "CREATE INDEX runs_by_stop_reason ON runs (stop_reason)",
        "CREATE INDEX runs_by_rest_and_cost ON runs (rest, cost_usd)",
        "CREATE INDEX runs_by_stop_reason_and_cost ON runs (stop_reason, cost_usd)",
        "ALTER TABLE runs ADD COLUMN is_partial INTEGER NOT NULL DEFAULT 0",
        """CREATE INDEX incomplete_runs ON runs (number)
        WHERE (stop_reason NOT IN ('answered', 'paused', 'queued') OR is_partial)""",
        """CREATE INDEX incomplete_runs_and_cost ON runs (cost_usd)
        WHERE (stop_reason NOT IN ('answered', 'paused', 'queued') OR is_partial)""",
        "CREATE TABLE secret (value TEXT NOT NULL)",
        "INSERT INTO secret VALUES (lower(hex(randomblob(32))))",
    ],
]

_LAST_WITHOUT_SECURE_DELETE = 3
# How long closing waits for other processes that are connecting or closing.
_CLOSING_SECONDS = 0.5
# How long one attempt to erase the log waits for readers. Writers wait meanwhile.
_ERASING_MILLISECONDS = 50
# VACUUM blocks all writers. On a larger store, it could take long enough to fail their requests.
_LARGEST_VACUUM_BYTES = 128 * 2**20
_BYTES_IN_USE = (
    "SELECT (page_count - freelist_count) * page_size"
    " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
)

# Every connection to a file, and those that are disconnected for the fork in progress.
_connections: set["Connection"] = set()
_suspended: list["Connection"] = []
# Held across a fork, so that no new connection opens in the meantime.
_forking = threading.RLock()


class Connection:
    """A connection to a file or to memory.

    If opening fails, it raises `StoreError`, `OSError` or `sqlite3.Error`, and changes no data.
    `on_migration` is called if opening has to wait for a migration, its own or another's.

    SQLite keeps a file's locks and its shared memory in state that belongs to the process. A
    forked child would inherit that state without the locks, and its own connections would then
    corrupt the store. So every connection to a file is closed before a fork, and the parent's
    next transaction opens it again. A fork waits for any transaction that is in progress.
    """

    def __init__(self, path: str, on_migration: Callable[[], None] = lambda: None) -> None:
        self._name = path
        self._path = path if path == MEMORY else os.path.realpath(path)
        self._sqlite: sqlite3.Connection | None = None
        # This is `None` for a database in memory, and after `close`.
        self._locks: Locks | None = None
        # Held while SQLite is in use, so that a fork can wait for it.
        self.busy = threading.RLock()
        self._must_vacuum = self._must_erase_log = False
        # Whether SQLite is set to flush each commit, as it is on a new connection.
        self._is_flushing = True
        if path == MEMORY:
            self._sqlite = _open(path)
            return
        _check_is_usable(self._path)
        with _forking:
            self._locks = Locks(self._path)
            _connections.add(self)
        try:
            with self.file() as file:
                # The header has the version. Asking SQLite would have to wait for the migration.
                version = int.from_bytes(file.read(64)[60:])
                if is_old := 0 < version < len(MIGRATIONS):
                    on_migration()
                self._connect(self._locks, MIGRATION_SECONDS if is_old else TIMEOUT_SECONDS)
        except BaseException:
            self.close()
            raise

    def execute(self, query: str, values: Sequence[Any] | dict[str, Any] = ()) -> sqlite3.Cursor:
        assert self._sqlite is not None, "a statement runs within a transaction"
        return self._sqlite.execute(query, values)

    @contextmanager
    def transaction(self, *, writes: bool, flush: bool) -> Iterator[None]:
        locks = self._locks
        try:
            if locks and writes:
                locks.begin_writing(TIMEOUT_SECONDS)
            with self.busy:
                try:
                    with self._begin(writes=writes, flush=flush) as sqlite:
                        # A newer release may have migrated the store since it was opened.
                        [(version,)] = sqlite.execute("PRAGMA user_version")
                        check_format(version, len(MIGRATIONS))
                        yield
                    if locks:
                        locks.check_files_exist()
                    if writes and self._must_erase_log:
                        # The transaction is committed, so a full disk must not make it fail.
                        with suppress(sqlite3.OperationalError):
                            self._compact()
                finally:
                    if locks:
                        locks.end_transaction()
        except (sqlite3.Error, OSError, StoreFileError) as error:
            verb = "write to" if writes else "read"
            raise StoreError(f"cannot {verb} the store {self._name}: {cause_of(error)}") from None

    def compact_after_commit(self) -> None:
        """After the current transaction, give the unused space of a small file back."""
        self._must_vacuum = self._must_erase_log = True

    @contextmanager
    def file(self) -> Iterator[BinaryIO]:
        """The database file itself. Opening and closing it again would drop SQLite's locks."""
        with self.busy:
            if self._locks is None:
                raise StoreError("it has been closed")
            with open(self._locks.descriptor(), "r+b", buffering=0, closefd=False) as file:
                yield file

    def edit_file(self, edit: Callable[[BinaryIO], None]) -> bool:
        """Empty the log, and call `edit` while the file is whole and nobody else can write to it.

        If a reader still needs the log, this does neither and returns `False`.
        """
        with self.transaction(writes=True, flush=True):
            # A checkpoint cannot be part of a transaction. Our own lock on writing stays held.
            self.execute("COMMIT")
            if not self._erase_log(_ERASING_MILLISECONDS):
                return False
            self.execute("BEGIN IMMEDIATE")
            # Another program, which knows nothing of that lock, may have written in between.
            if os.path.getsize(f"{self._path}-wal"):
                return False
            with self.file() as file:
                edit(file)
                os.fsync(file.fileno())
            # A commit makes other connections drop their cached pages, which would undo the edit.
            self.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
        return True

    def close(self) -> None:
        with self.busy:
            self.disconnect()
            locks, self._locks = self._locks, None
            _connections.discard(self)
            if locks:
                locks.close()

    def disconnect(self) -> None:
        """Close SQLite's connection. The next transaction opens it again."""
        sqlite, self._sqlite = self._sqlite, None
        if sqlite is None:
            return
        if self._locks is None:
            return sqlite.close()
        try:
            with self._locks.connecting(_CLOSING_SECONDS):
                self._locks.mark_disconnected()
                sqlite.close()
        except StoreFileError:
            # Another process is stuck while connecting. Close while still marked as connected, so
            # that SQLite does not delete the log that the other process is opening.
            sqlite.close()
            self._locks.mark_disconnected()

    def _begin(self, *, writes: bool, flush: bool) -> sqlite3.Connection:
        """Begin a transaction. As a context manager, the result commits it or rolls it back."""
        if self._sqlite is None and self._locks:
            self._connect(self._locks, TIMEOUT_SECONDS)
        if (sqlite := self._sqlite) is None:
            raise StoreError("it has been closed")
        if self._locks and not writes:
            self._locks.begin_reading(TIMEOUT_SECONDS)
        if writes and flush != self._is_flushing:
            # With a write-ahead log, NORMAL cannot corrupt the file. The log is written in order,
            # so flushing a later commit flushes this one too.
            sqlite.execute(f"PRAGMA synchronous = {'FULL' if flush else 'NORMAL'}")
            self._is_flushing = flush
        sqlite.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
        return sqlite

    def _connect(self, locks: Locks, seconds: float) -> None:
        locks.check_files_exist()
        with locks.connecting(seconds):
            sqlite = _open(self._path)
            try:
                locks.mark_connected(TIMEOUT_SECONDS)
            except BaseException:
                locks.mark_disconnected()
                sqlite.close()
                raise
            self._sqlite, self._is_flushing = sqlite, True

    def _compact(self) -> None:
        """If a reader still needs the log, the next write tries again to empty it."""
        must_vacuum, self._must_vacuum = self._must_vacuum, False
        if must_vacuum and self.execute(_BYTES_IN_USE).fetchone()[0] <= _LARGEST_VACUUM_BYTES:
            self.execute("VACUUM")
        self._must_erase_log = not self._erase_log(_ERASING_MILLISECONDS if must_vacuum else 0)

    def _erase_log(self, milliseconds: int) -> bool:
        """Move the log into the file, and return `False` if readers prevent that for this long."""
        self.execute(f"PRAGMA busy_timeout = {milliseconds}")
        try:
            [(is_busy, _, _)] = self.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        finally:
            self.execute(f"PRAGMA busy_timeout = {TIMEOUT_SECONDS * 1000:.0f}")
        return not is_busy


def cause_of(error: Exception) -> object:
    return error.strerror if isinstance(error, OSError) else error


def _before_fork() -> None:
    _forking.acquire()
    for connection in list(_connections):
        connection.busy.acquire()
        _suspended.append(connection)
        connection.disconnect()


def _after_fork(*, in_child: bool) -> None:
    while _suspended:
        connection = _suspended.pop()
        if in_child:
            # The child's descriptor would keep the parent's locks alive after the parent's death.
            connection.close()
        connection.busy.release()
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(in_child=False),
        after_in_child=lambda: _after_fork(in_child=True),
    )


def _check_is_usable(path: str) -> None:
    if os.path.exists(path) and not os.path.isfile(path):
        raise StoreError("it is not a file")
    # SQLite would create a read-only log beside the file, which would fail writes even after the
    # file was made writable.
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise StoreError("it is read-only")


def _open(path: str) -> sqlite3.Connection:
    # Check that the file is ours with a read-only connection first. A writable connection would
    # merge the log into the file when it closed, and so would change another program's database.
    if path != MEMORY and os.path.exists(f"{path}-wal"):
        uri = f"{Path(path).as_uri()}?mode=ro"
        with closing(sqlite3.connect(uri, timeout=TIMEOUT_SECONDS, uri=True)) as reader:
            _version(reader, path)
    connection = sqlite3.connect(
        path, timeout=TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
    )
    try:
        # Some builds of SQLite leave deleted text in the file unless they are told not to.
        connection.execute("PRAGMA secure_delete = ON")
        if _version(connection, path) < len(MIGRATIONS):
            _migrate(connection, path)
        _enable_write_ahead_log(connection)
        connection.execute("PRAGMA synchronous = FULL")
        # The first read creates the log and its index, which `Locks.mark_connected` needs.
        _version(connection, path)
    except BaseException:
        connection.close()
        raise
    return connection


def _version(connection: sqlite3.Connection, path: str) -> int:
    """The store's format version, which is 0 for an empty file."""
    application, version, tables, pages = connection.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master), page_count"
        " FROM pragma_application_id, pragma_user_version, pragma_page_count"
    ).fetchone()
    # SQLite reads a file of one byte as an empty database.
    is_stray_byte = not pages and path != MEMORY and os.path.getsize(path) == 1
    if application != APPLICATION_ID and (application or version or tables or is_stray_byte):
        raise StoreError("it is not a store of runs")
    check_format(version, len(MIGRATIONS))
    return int(version)


def _migrate(connection: sqlite3.Connection, path: str) -> None:
    # Some builds of SQLite default to auto-vacuum, which `sqlite_scrub.py` cannot work with.
    connection.execute("PRAGMA auto_vacuum = NONE")
    connection.execute("BEGIN IMMEDIATE")
    # Another process may have migrated the store while this one waited for the lock.
    version = _version(connection, path)
    if version == 0 and path != MEMORY:
        os.chmod(path, 0o600)
    connection.create_function("reason_in_last_record", 2, _reason_in_last_record)
    connection.create_function("cost_in", 1, _cost_in)
    for statements in MIGRATIONS[version:]:
        for statement in statements:
            connection.execute(statement)
    connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
    connection.execute("COMMIT")
    # Earlier releases did not ask for secure deletion, and may have left copies of rows where
    # scrubbing does not look. The store is usable even if the disk has no room for this.
    if 0 < version <= _LAST_WITHOUT_SECURE_DELETE:
        with suppress(sqlite3.OperationalError):
            connection.execute("VACUUM")
    # This brings the version in the file's header up to date.
    connection.execute("PRAGMA wal_checkpoint(PASSIVE)")


def _reason_in_last_record(batch: object, must_be_final: bool) -> str | None:
    record = batch.rpartition(b"\n")[2] if isinstance(batch, bytes) else b""
    found = _ENDING.match(record)
    is_valid = not must_be_final or b'"is_final":true' in record
    return found[1].decode() if found and is_valid else None


def _cost_in(summary: object) -> float | None:
    found = _COST.search(summary) if isinstance(summary, bytes) else None
    return float(found[1]) if found and found[1] else None


def _enable_write_ahead_log(connection: sqlite3.Connection) -> None:
    """With a write-ahead log, readers never wait, and a commit needs only one flush to disk.

    SQLite does not wait for its lock when it switches to this mode, so the retries are made here.
    """
    give_up_at = time.monotonic() + TIMEOUT_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > give_up_at:
                raise
        time.sleep(0.005)
