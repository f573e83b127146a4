"""Opens an SQLite file as a store: made private, recognised, and brought up to this format."""

import os
import sqlite3
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

from .._data.errors import StoreError
from .database import APPLICATION_ID, PATIENCE_SECONDS, check_format

MEMORY = ":memory:"

# The statements that lead to each format version from the one before. Released ones never change.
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
    # No table changes. Earlier releases would take a queued run for their own, or for damaged.
    [],
]

# Closing any descriptor of a file drops the whole process's locks on it, so no thread may connect
# while another is creating the file.
_creating = threading.Lock()


def connect(path: str) -> sqlite3.Connection:
    """Raises `StoreError`, `OSError` or SQLite's own error, and then has changed nothing."""
    if path != MEMORY:
        _prepare(path)
    connection = sqlite3.connect(
        path, timeout=PATIENCE_SECONDS, isolation_level=None, check_same_thread=False
    )
    try:
        if _version(connection, path) < len(MIGRATIONS):
            _migrate(connection, path)
        _keep_a_log(connection)
        connection.execute("PRAGMA synchronous = FULL")
    except BaseException:
        connection.close()
        raise
    return connection


def _prepare(path: str) -> None:
    """Create the file if it is absent, and refuse one that connecting would harm."""
    target = Path(os.path.realpath(path))
    with _creating, suppress(FileExistsError):
        os.close(os.open(target, os.O_CREAT | os.O_EXCL, 0o600))
    if not target.is_file():
        raise StoreError("it is not a file")
    # SQLite would leave a read-only log beside it, which fails every write from then on.
    if not os.access(target, os.W_OK):
        raise StoreError("it is read-only")
    # A connection that can write would, on closing, fold the log into a file that is not ours.
    if os.path.exists(f"{target}-wal"):
        uri = f"{target.as_uri()}?mode=ro"
        with closing(sqlite3.connect(uri, timeout=PATIENCE_SECONDS, uri=True)) as reader:
            _version(reader, path)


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
    check_version(version)
    return int(version)


def check_version(version: int) -> None:
    check_format(version, len(MIGRATIONS))


def _migrate(connection: sqlite3.Connection, path: str) -> None:
    connection.execute("BEGIN IMMEDIATE")
    # Another process may have done it while this one waited for the lock.
    version = _version(connection, path)
    if version == 0 and path != MEMORY:
        os.chmod(path, 0o600)
    for statements in MIGRATIONS[version:]:
        for statement in statements:
            connection.execute(statement)
    connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
    connection.execute("COMMIT")


def _keep_a_log(connection: sqlite3.Connection) -> None:
    """With a write-ahead log, readers wait for nobody and a commit takes one flush of the disk.

    SQLite does not wait for its lock when it changes to one, so the waiting is done here.
    """
    give_up_at = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > give_up_at:
                raise
        time.sleep(0.005)
