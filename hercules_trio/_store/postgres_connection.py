"""The tables of a PostgreSQL store, and its one connection to the server.

`postgres.py` runs its statements through a `Connection`, which has to cope with several things that
a local file does not do:

- The server may restart. The next transaction then reconnects, and a write that was cut off before
  its commit raises `RolledBack`, so that `thread.py` repeats it.
- A client may freeze while it holds locks. The server aborts its write after `FROZEN_SECONDS`.
- A pooler such as PgBouncer may share the connection, so no state outlasts a transaction.
- The clients' clocks may differ, so leases and account periods use the server's clock.

Any number of processes may create or migrate the tables at once.
"""

import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict

from .._types.errors import StoreError
from .._util.secrets import redact
from .._util.text import one_line
from .database import APPLICATION_ID, MIGRATION_SECONDS, TIMEOUT_SECONDS, RolledBack, check_format

T = TypeVar("T")

_OF_A_CHAT = "~ '^chat-[0-9a-f]{16}$'"

# Each entry has the statements that upgrade a store by one format version, and opening a store runs
# the entries that it lacks. Never edit an entry that has been released: add a new one instead.
# `database.py` explains the columns.
MIGRATIONS: list[list[str]] = [
    [
        "CREATE TABLE hercules_format (version integer NOT NULL)",
        "INSERT INTO hercules_format VALUES (0)",
        # The fill factor lets a heartbeat update a row within its page, and touch no index.
        """CREATE TABLE hercules_runs (
            number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
            run_id text COLLATE "C" NOT NULL UNIQUE,
            key text NOT NULL,
            after text COLLATE "C",
            rest text NOT NULL DEFAULT 'new',
            created_at float8 NOT NULL,
            updated_at float8 NOT NULL,
            summary bytea NOT NULL DEFAULT '',
            batches integer NOT NULL DEFAULT 0,
            seconds float8 NOT NULL DEFAULT 0,
            owner text,
            seen_at float8 NOT NULL,
            claim bigint NOT NULL,
            owners_clock float8
        ) WITH (fillfactor = 70)""",
        "CREATE INDEX ON hercules_runs (rest, number)",
        "CREATE INDEX ON hercules_runs (owner) WHERE owner IS NOT NULL",
        "CREATE INDEX ON hercules_runs (after) WHERE after IS NOT NULL",
        """CREATE TABLE hercules_batches (
            run bigint NOT NULL,
            position integer NOT NULL,
            data bytea NOT NULL,
            checksum bigint NOT NULL,
            PRIMARY KEY (run, position)
        )""",
        "CREATE TABLE hercules_files (digest text PRIMARY KEY, data bytea NOT NULL)",
        """CREATE TABLE hercules_file_uses (
            run bigint NOT NULL,
            digest text NOT NULL,
            PRIMARY KEY (run, digest)
        )""",
        "CREATE INDEX ON hercules_file_uses (digest)",
        """CREATE TABLE hercules_accounts (
            account bytea PRIMARY KEY,
            name text COLLATE "C" NOT NULL,
            max_cost_usd float8,
            max_total_tokens bigint,
            period text,
            usual float8
        )""",
        """CREATE TABLE hercules_spending (
            account bytea NOT NULL,
            period text NOT NULL,
            tokens bigint NOT NULL DEFAULT 0,
            cost float8 NOT NULL DEFAULT 0,
            held_tokens bigint NOT NULL,
            held_cost float8 NOT NULL,
            PRIMARY KEY (account, period)
        )""",
        """CREATE TABLE hercules_holds (
            owner text NOT NULL,
            number bigint NOT NULL,
            account bytea NOT NULL,
            name text NOT NULL,
            period text NOT NULL,
            run_id text COLLATE "C" NOT NULL,
            claim bigint NOT NULL,
            tokens bigint NOT NULL,
            cost float8 NOT NULL,
            PRIMARY KEY (owner, number, account)
        )""",
        "CREATE INDEX ON hercules_holds (account, period)",
    ],
    [
        """ALTER TABLE hercules_runs
            ADD conversation text COLLATE "C",
            ADD metadata bytea NOT NULL DEFAULT '',
            ADD stop_reason text,
            ADD inbox integer NOT NULL DEFAULT 0,
            ADD revision bigint NOT NULL DEFAULT 0,
            ADD watchers integer NOT NULL DEFAULT 0,
            ADD draft bytea""",
        """CREATE TABLE hercules_tags (
            tag bytea NOT NULL,
            run bigint NOT NULL REFERENCES hercules_runs ON DELETE CASCADE,
            PRIMARY KEY (tag, run)
        )""",
        "CREATE INDEX ON hercules_tags (run)",
        """CREATE TABLE hercules_inbox (
            run bigint NOT NULL REFERENCES hercules_runs ON DELETE CASCADE,
            position integer NOT NULL,
            data bytea NOT NULL,
            checksum bigint NOT NULL,
            PRIMARY KEY (run, position)
        )""",
        "CREATE INDEX ON hercules_runs (conversation, number) WHERE conversation IS NOT NULL",
        # `sqlite_file.py` explains the remaining statements.
        """UPDATE hercules_runs SET stop_reason = CASE WHEN rest IN ('paused', 'queued') THEN rest
        ELSE coalesce((
            SELECT split_part(split_part(record, '"reason":"', 2), '"', 1) FROM (
                SELECT reverse(split_part(reverse(encode(data, 'escape')), chr(10), 1)) AS record
                FROM hercules_batches WHERE run = number AND position = batches - 1 OFFSET 0
            ) AS last
            WHERE starts_with(record, '[0,["RunEnded",')
                AND (rest != 'finished' OR strpos(record, '"is_final":true') > 0)
        ), 'cancelled') END WHERE batches > 0""",
        f"""WITH RECURSIVE turn (number, run_id, conversation) AS (
            SELECT number, run_id, run_id FROM hercules_runs AS own WHERE run_id {_OF_A_CHAT} AND (
                NOT coalesce(after, '') {_OF_A_CHAT} OR number > (
                    SELECT min(number + 0) FROM hercules_runs
                    WHERE after = own.after AND run_id {_OF_A_CHAT}
                )
            )
            UNION ALL
            SELECT next.number, next.run_id, turn.conversation FROM turn, LATERAL (
                SELECT number, run_id FROM hercules_runs
                WHERE after = turn.run_id AND run_id {_OF_A_CHAT} ORDER BY number + 0 LIMIT 1
            ) AS next WHERE next.number > turn.number
        )
        UPDATE hercules_runs AS run SET conversation = turn.conversation
        FROM turn WHERE turn.number = run.number""",
    ],
    [
        "ALTER TABLE hercules_runs ADD cost_usd float8 NOT NULL DEFAULT -1",
        """UPDATE hercules_runs SET cost_usd = coalesce(nullif((regexp_match(
            encode(summary, 'escape'),
            '"cost_usd":(null|[0-9]+(?:[.][0-9]+)?(?:e-?[0-9]+)?),"max_depth"'
        ))[1], 'null')::float8, -1)""",
        "CREATE INDEX ON hercules_runs (cost_usd, number)",
        "CREATE INDEX ON hercules_runs (created_at, number)",
        "CREATE INDEX ON hercules_runs (stop_reason, number)",
        "CREATE INDEX ON hercules_runs (rest, cost_usd, number)",
        "CREATE INDEX ON hercules_runs (stop_reason, cost_usd, number)",
        "ALTER TABLE hercules_runs ADD is_partial boolean NOT NULL DEFAULT false",
        """CREATE INDEX ON hercules_runs (number)
        WHERE (stop_reason NOT IN ('answered', 'paused', 'queued') OR is_partial)""",
        """CREATE INDEX ON hercules_runs (cost_usd, number)
        WHERE (stop_reason NOT IN ('answered', 'paused', 'queued') OR is_partial)""",
        """ALTER TABLE hercules_format
            ADD secret text NOT NULL DEFAULT gen_random_uuid()::text || gen_random_uuid()::text""",
    ],
]


# The server aborts a write whose client has been idle for this long, which frees its locks.
FROZEN_SECONDS = 2
# Large data is sent in pieces, so that a slow network does not look like a frozen client.
PIECE_BYTES = 256 * 1024

# The URL may override these. Without the timeouts, a network that drops packets would block the
# store's thread for a quarter of an hour.
_DEFAULTS = {
    "application_name": "hercules-trio",
    "connect_timeout": 4,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "tcp_user_timeout": 10_000,
}
# These settings are local to the transaction, so they do not leak to a pooler's other clients.
_BEGIN_WRITING = (
    "BEGIN ISOLATION LEVEL READ COMMITTED;"
    f" SET LOCAL idle_in_transaction_session_timeout = '{FROZEN_SECONDS}s';"
    f" SET LOCAL lock_timeout = '{TIMEOUT_SECONDS:g}s';"
    # The idle timeout does not cover a client that froze halfway through sending or reading.
    # `transaction_timeout` exists only from PostgreSQL 17 on.
    " SET LOCAL tcp_user_timeout = '10s';"
    " SELECT set_config('transaction_timeout', '60s', true)"
    " WHERE current_setting('transaction_timeout', true) IS NOT NULL;"
    # A step starts once its record is committed, so a commit must really be on disk.
    " SELECT set_config('synchronous_commit', 'on', true)"
    " WHERE current_setting('synchronous_commit') = 'off'"
)
_BEGIN_READING = (
    "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;"
    f" SET LOCAL lock_timeout = '{TIMEOUT_SECONDS:g}s'"
)
_ALLOW_FOR_MIGRATION = (
    f"SET LOCAL statement_timeout = '{MIGRATION_SECONDS:g}s';"
    " SELECT set_config('transaction_timeout', '0', true)"
    " WHERE current_setting('transaction_timeout', true) IS NOT NULL"
)
_READ_VERSION_AND_TIME = (
    "SELECT version, extract(epoch FROM clock_timestamp())::float8 FROM hercules_format"
)


class Connection:
    """Connects and migrates on creation. `name` is the URL without its password, for messages.

    `on_migration` is called if opening has to wait for a migration, its own or another's.
    """

    def __init__(self, url: str, name: str, on_migration: Callable[[], None]) -> None:
        self._name = name
        try:
            self._settings: dict[str, Any] = _DEFAULTS | conninfo_to_dict(url)
        except (psycopg.Error, UnicodeError):
            # libpq's own message would quote the URL, including its password.
            raise StoreError(
                f"cannot open the store {name}: its URL has an unknown setting or a bad escape; "
                "in a password, write % as %25 and a space as %20"
            ) from None
        # Prepare no statements. They stay on the server's connection, which a pooler may swap.
        self._settings.update(client_encoding="UTF8", autocommit=True, prepare_threshold=None)
        self.on_progress: Callable[[], None] = lambda: None
        # The ids of this transaction's large objects, keyed by their data.
        self._uploaded: dict[bytes, int] = {}
        self.is_writing = self._has_shared_lock = self._is_closed = False
        # The database's Unix time minus this process's monotonic time.
        self._clock_offset = 0.0
        try:
            self._connect()
            try:
                # Use two transactions. Reading the version takes a lock that another process's
                # migration waits for, so keeping it while waiting to migrate could deadlock.
                if not self._in_setup_transaction(partial(_is_up_to_date, on_migration)):
                    self._in_setup_transaction(partial(_migrate, on_migration))
            except BaseException:
                self.close()
                raise
        except (psycopg.Error, StoreError) as error:
            raise StoreError(f"cannot open the store {name}: {_cause(error)}") from None

    def close(self) -> None:
        self._is_closed = True
        self._disconnect()

    def now(self) -> float:
        """The database's time, estimated from a reading at the start of the transaction."""
        return time.monotonic() + self._clock_offset

    def run(
        self, query: str, values: Sequence[object] | Mapping[str, object] = ()
    ) -> list[tuple[Any, ...]]:
        cursor = self._connection.execute(query, values, binary=True)
        return cursor.fetchall() if cursor.rownumber is not None else []

    def upload(self, data: bytes) -> None:
        """If the data is large, put it in a large object that lasts for this transaction."""
        if len(data) > PIECE_BYTES and data not in self._uploaded:
            [(oid,)] = self.run("SELECT lo_create(0)")
            for start in range(0, len(data), PIECE_BYTES):
                piece = data[start : start + PIECE_BYTES]
                self.run("SELECT FROM lo_put(%s::oid, %s, %b)", (oid, start, piece))
                self.on_progress()
            self._uploaded[data] = oid

    def parameters_for(self, data: bytes) -> tuple[int | None, bytes]:
        """Return two parameters such that the SQL `coalesce(lo_get(first), second)` is `data`."""
        self.upload(data)
        return (self._uploaded[data], b"") if len(data) > PIECE_BYTES else (None, data)

    def download(self, query: str, values: Sequence[object]) -> list[tuple[Any, ...]]:
        """Run a query with large results, and report progress while they arrive in pieces.

        The query's columns must be named `key`, `data` and `more`. Rows are sorted by `key`.
        """
        # Appending '' makes the server decompress the data once, and not again for each piece.
        in_pieces = (
            f"SELECT key, more, substring(whole, start, {PIECE_BYTES})"
            f" FROM (SELECT key, more, data || '' AS whole FROM ({query}) AS found"
            " ORDER BY key OFFSET 0) AS unpacked,"
            f" generate_series(1, greatest(length(whole), 1), {PIECE_BYTES}) AS start"
            " ORDER BY key, start"
        )
        pieces: dict[tuple[Any, Any], list[bytes]] = {}
        for key, more, piece in self._connection.cursor().stream(in_pieces, values, binary=True):
            pieces.setdefault((key, more), []).append(piece)
            self.on_progress()
        return [(key, b"".join(data), more) for (key, more), data in pieces.items()]

    def lock_shared_data(self) -> None:
        """In a write, lock the data that belongs to no single run: accounts, files and unused ids.

        There is one lock for all of it. A transaction does the jobs of many runs in any order, so
        with a lock for each account, two processes would often deadlock.
        """
        if self.is_writing and not self._has_shared_lock:
            key = "'hercules_format'::regclass::oid::integer"
            self.run(f"SELECT 1 FROM pg_advisory_xact_lock({APPLICATION_ID}, {key})")
            self._has_shared_lock = True

    @contextmanager
    def transaction(self, *, writes: bool) -> Iterator[None]:
        self.is_writing, self._has_shared_lock = writes, False
        # Only a failure between BEGIN and COMMIT is worth a retry. Beginning makes its own retries,
        # and a COMMIT whose answer was lost may have succeeded.
        can_retry = False
        try:
            self._reconnect_and_begin()
            can_retry = True
            yield
            for oid in self._uploaded.values():
                self.run("SELECT lo_unlink(%s::oid)", (oid,))
            can_retry = False
            self._connection.execute("COMMIT")
        except BaseException as error:
            was_lost = self._connection.closed
            with suppress(psycopg.Error):
                self._connection.rollback()
            if not isinstance(error, psycopg.Error):
                raise
            is_transient = was_lost or isinstance(error, psycopg.errors.DeadlockDetected)
            was_frozen = isinstance(error, psycopg.errors.IdleInTransactionSessionTimeout)
            kind = RolledBack if was_frozen or (is_transient and can_retry) else StoreError
            verb = "write to" if writes else "read"
            raise kind(f"cannot {verb} the store {self._name}: {_cause(error)}") from None
        finally:
            self._uploaded.clear()

    def _in_setup_transaction(self, work: Callable[[psycopg.Connection[Any]], T]) -> T:
        """Unlike `transaction`, this works before the tables exist."""
        self._connection.execute(_BEGIN_WRITING)
        value = work(self._connection)
        self._connection.execute("COMMIT")
        return value

    def _reconnect_and_begin(self) -> None:
        give_up_at = time.monotonic() + TIMEOUT_SECONDS
        while True:
            try:
                if self._connection.closed and not self._is_closed:
                    self._disconnect()
                    self._connect()
                return self._begin()
            except psycopg.Error:
                if self._is_closed or not self._connection.closed or time.monotonic() > give_up_at:
                    raise
            time.sleep(0.1)

    def _begin(self) -> None:
        begin = _BEGIN_WRITING if self.is_writing else _BEGIN_READING
        cursor = self._connection.execute(f"{begin}; {_READ_VERSION_AND_TIME}")
        while cursor.nextset():
            pass
        [(version, now)] = cursor.fetchall()
        self._clock_offset = now - time.monotonic()
        # A newer release may have migrated the store since it was opened.
        check_format(version, len(MIGRATIONS))

    def _connect(self) -> None:
        self._connection: psycopg.Connection[Any] = psycopg.connect(**self._settings)
        # If the task that was opening the store has been cancelled, nobody will call `close`.
        self._disconnect = weakref.finalize(self, self._connection.close)
        self._disconnect.atexit = False


def _is_up_to_date(on_migration: Callable[[], None], connection: psycopg.Connection[Any]) -> bool:
    """Raises `StoreError` for a database that this release cannot use."""
    encoding = connection.info.parameter_status("server_encoding")
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise StoreError(f"its encoding is {encoding}, and a store needs UTF8")
    _lock_format(connection, "pg_advisory_xact_lock_shared", on_migration)
    return _version(connection) == len(MIGRATIONS)


def _lock_format(
    connection: psycopg.Connection[Any], function: str, on_migration: Callable[[], None]
) -> None:
    """Take the advisory lock that a migration holds, and wait for as long as one may take."""
    key = f"({APPLICATION_ID}, 0)"
    [(is_taken,)] = connection.execute(f"SELECT {function.replace('pg_', 'pg_try_')}{key}")
    if not is_taken:
        on_migration()
        connection.execute(_ALLOW_FOR_MIGRATION)
        connection.execute(
            f"SET LOCAL lock_timeout = 0; SELECT {function}{key};"
            f" SET LOCAL lock_timeout = '{TIMEOUT_SECONDS:g}s'"
        )


def _migrate(on_migration: Callable[[], None], connection: psycopg.Connection[Any]) -> None:
    _lock_format(connection, "pg_advisory_xact_lock", on_migration)
    # Another process may have migrated the store while this one waited for the lock.
    if (version := _version(connection)) == len(MIGRATIONS):
        return
    if version:
        on_migration()
        connection.execute(_ALLOW_FOR_MIGRATION)
        # Every transaction reads this table first, so none can run during the migration.
        connection.execute("LOCK TABLE hercules_format")
    for statements in MIGRATIONS[version:]:
        for statement in statements:
            connection.execute(statement)
    connection.execute("UPDATE hercules_format SET version = %s", (len(MIGRATIONS),))


def _version(connection: psycopg.Connection[Any]) -> int:
    """The store's format version, which is 0 if it has no tables yet."""
    # `to_regclass` uses a cache, and would miss a table that another process has just created.
    found = connection.execute(
        "SELECT FROM pg_tables"
        " WHERE tablename = 'hercules_format' AND schemaname = ANY (current_schemas(false))"
    )
    if not found.rowcount:
        return 0
    [(version,)] = connection.execute("SELECT max(version) FROM hercules_format")
    if not isinstance(version, int):
        raise StoreError("it is not a store of runs")
    check_format(version, len(MIGRATIONS))
    return version


def _cause(error: Exception) -> str:
    return one_line(redact(str(error).partition("\n")[0]), 500)
