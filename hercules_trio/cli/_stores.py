"""Finds and reads the configured store, for commands that must not create one by accident.

Importing this module imports sqlite3, so `run` imports it only when it has a stored run to read.
"""

from collections.abc import AsyncGenerator
from functools import partial
from typing import Any

import trio

from .._agent.resumable import sandbox_is_missing
from .._store.saved import SavedRun
from .._store.store import Store, StoreInspection
from .._types.details import RunInfo
from .._types.errors import StoreError
from .._types.labels import check_run_id
from .._util.errors import ConfigError
from ..config._file import Configuration
from ..config._store import build_store, is_store_missing, store_url
from ._console import say


def existing_store(configuration: Configuration) -> Store:
    """Return the configured store, or raise `ConfigError` if opening it would create it."""
    if is_store_missing(configuration):
        raise ConfigError(
            f"there is no store at {store_url(configuration)}; name one with --store or --config"
        )
    return build_store(configuration)


def store_to_list(configuration: Configuration, *, must_exist: bool) -> Store:
    """Like `existing_store`, but a missing store reads as empty unless `must_exist` is set."""
    if must_exist or not is_store_missing(configuration):
        return existing_store(configuration)
    say(f"note: there is no store at {store_url(configuration)} yet")
    return Store(":memory:")


async def read_run(store: Store, run_id: str, *, even_in_use: bool = False) -> SavedRun:
    """Read a stored run. A run that is in use raises `RunInUse`, unless `even_in_use` is set."""
    inspection = StoreInspection(store)
    return await (inspection.peek(run_id) if even_in_use else inspection.saved(run_id))


def find_run(
    configuration: Configuration, run_id: str, *, even_in_use: bool = False
) -> SavedRun | None:
    """Like `read_run`, but synchronous, and returns `None` if the store or the run is missing."""
    check_run_id(run_id)
    if is_store_missing(configuration):
        return None
    store = build_store(configuration)
    try:
        return trio.run(partial(read_run, store, run_id, even_in_use=even_in_use))
    except StoreError:
        raise
    except ConfigError:
        return None


def check_keeps_sandbox(configuration: Configuration, run_id: str) -> None:
    """Refuse a plain shell after a run that had a sandbox, as the agent does for `after`."""
    if run_id.isprintable() and not is_store_missing(configuration):
        inspection = StoreInspection(build_store(configuration))
        if workspace := trio.run(inspection.sandbox_of, run_id):
            raise sandbox_is_missing(run_id, workspace)


async def pages_of(
    store: Store, status: Any, **filters: Any
) -> AsyncGenerator[list[RunInfo], None]:
    """Yield each page that `Store.runs` gives for these arguments, the latest first."""
    last = None
    while page := await store.runs(status, before=last, **filters):
        yield page
        last = page[-1]
