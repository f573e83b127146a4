"""A store's tables in PostgreSQL, which any number of processes may create or migrate at once."""

from typing import Any

from psycopg import Connection

from .._data.errors import StoreError
from .database import APPLICATION_ID, check_format

# The statements that lead to each format version from the one before. Released ones never change.
# An account is found by a digest of its name, since a name can be too long for an index.
MIGRATIONS: list[list[str]] = [
    [
        "CREATE TABLE hercules_format (version integer NOT NULL)",
        "INSERT INTO hercules_format VALUES (0)",
        # The spare room lets a heartbeat rewrite a row within its page, and touch no index.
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
]


def is_up_to_date(connection: Connection[Any]) -> bool:
    """Raises `StoreError` for a database that this release cannot use."""
    encoding = connection.info.parameter_status("server_encoding")
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise StoreError(f"its encoding is {encoding}, and a store needs UTF8")
    return _version(connection) == len(MIGRATIONS)


def migrate(connection: Connection[Any]) -> None:
    connection.execute("SELECT pg_advisory_xact_lock(%s, 0)", (APPLICATION_ID,))
    # Another process may have done it while this one waited for the lock.
    if (version := _version(connection)) == len(MIGRATIONS):
        return
    if version:
        # Every transaction reads this table first, so none runs beside a migration.
        connection.execute("LOCK TABLE hercules_format")
    for statements in MIGRATIONS[version:]:
        for statement in statements:
            connection.execute(statement)
    connection.execute("UPDATE hercules_format SET version = %s", (len(MIGRATIONS),))


def check_version(version: int) -> None:
    check_format(version, len(MIGRATIONS))


def _version(connection: Connection[Any]) -> int:
    """The store's format version, which is 0 where it has no tables yet."""
    # `to_regclass` would answer from a cache, which does not know what a rival has just made.
    found = connection.execute(
        "SELECT FROM pg_tables"
        " WHERE tablename = 'hercules_format' AND schemaname = ANY (current_schemas(false))"
    )
    if not found.rowcount:
        return 0
    [(version,)] = connection.execute("SELECT max(version) FROM hercules_format")
    if not isinstance(version, int):
        raise StoreError("it is not a store of runs")
    check_version(version)
    return version
