"""Makes empty stores for the sections that measure SQLite, and PostgreSQL if it is installed."""

import importlib.util
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from examples.fleet.servers import PostgreSQL, ServerError, find

from .roster import BenchmarkError

# Makes an empty store with this name, and returns its path or URL.
NewStore = Callable[[str], str]


@contextmanager
def databases() -> Iterator[dict[str, NewStore]]:
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        found: dict[str, NewStore] = {"SQLite": lambda name: f"{folder}/{name}.db"}
        if _has_postgres():
            import psycopg

            try:
                server = stack.enter_context(PostgreSQL())
            except ServerError as error:
                raise BenchmarkError(str(error)) from None

            def new_database(name: str) -> str:
                with psycopg.connect(server.url(), autocommit=True) as connection:
                    connection.execute(f"CREATE DATABASE {name}")
                return server.url(name)

            found["PostgreSQL"] = new_database
        yield found


def _has_postgres() -> bool:
    try:
        find("initdb")
    except ServerError:
        return False
    return importlib.util.find_spec("psycopg") is not None
