"""Finds and reads the requests that `replay` is to ask again.

All of them are read before any is replayed, so that a bad id costs no model call.
"""

import argparse
import os
import sys
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import trio

from .._agent.identity import are_from_same_run
from .._agent.saved_request import SavedRequest, saved_request
from .._run.state import Request
from .._store.database import Damaged
from .._store.ownership import unknown_run
from .._store.saved import load, peek
from .._store.store import Store, StoreInspection
from .._types.details import RunInfo
from .._types.errors import RunInUse, StoreError
from .._types.labels import check_run_id
from .._types.limits import check_count
from .._types.result import Result
from .._util.errors import ConfigError
from .._util.text import counted, one_line
from ..config._file import Configuration
from ..config._store import is_store_missing
from ._console import say
from ._store_commands import filters_from
from ._stores import existing_store, pages_of


class Source(NamedTuple):
    # The id of the run, or the path of the file.
    name: str
    saved: SavedRequest
    # The flags and the folder that a stored run began with. A file has none.
    notes: dict[str, Any]


class _ListedRun(msgspec.Struct):
    run_id: str


def read_sources(
    arguments: argparse.Namespace, configuration: Configuration
) -> tuple[list[Source], Store | None]:
    """Return the requests that the command names, and the store if there is one."""
    filters = filters_from(arguments)
    if bool(arguments.sources) == (bool(filters) or arguments.last is not None):
        raise ConfigError(
            "give either the ids of runs, or flags that choose them, such as --last 50"
        )
    if arguments.last is not None:
        check_count("--last", arguments.last, least=1)
    # Each name, with its result if it is a file.
    named: dict[str, Result[Any] | None] = {}
    for name in arguments.sources:
        if name == "-":
            named |= dict.fromkeys(_piped_ids())
        elif os.path.exists(name) and not os.path.isdir(name):
            from ._show import read_result

            named[name] = read_result(Path(name))
        else:
            named[name] = None
    if named and all(named.values()) and is_store_missing(configuration):
        return [_source(name, result, None) for name, result in named.items() if result], None
    store = existing_store(configuration)

    async def read() -> list[Source]:
        async with store:
            if arguments.sources:
                return [await _read(store, name, result) for name, result in named.items()]
            agent = configuration.tables.agent.name
            return await _read_chosen(store, await _choose(store, filters, arguments.last, agent))

    if not (sources := trio.run(read)):
        raise ConfigError(
            f"there is no run of the agent {configuration.tables.agent.name!r} to replay; "
            "`hercules-trio runs` lists the runs"
        )
    return sources, store


def _piped_ids() -> list[str]:
    data = sys.stdin.buffer.read() if sys.stdin else b""
    try:
        lines = [line for line in data.decode("utf-8-sig").splitlines() if line.strip()]
        return [
            msgspec.json.decode(line, type=_ListedRun).run_id if line.startswith('{"') else line
            for line in lines
        ]
    except (UnicodeError, msgspec.DecodeError, RecursionError):
        raise ConfigError("standard input must have one id a line, or `runs --json`") from None


async def _choose(
    store: Store, filters: dict[str, Any], last: int | None, agent: str
) -> list[RunInfo]:
    """The agent's runs that match, oldest first. A run outside a conversation counts as one."""
    chosen: dict[str, RunInfo] = {}
    conversations: set[tuple[str | None, str | None]] = set()
    async with aclosing(pages_of(store, None, **filters)) as pages:
        async for page in pages:
            for run in page:
                key = run.conversation, None if run.conversation else run.run_id
                has_room = last is None or len(conversations) < last or key in conversations
                if has_room and run.agent == agent and run.status not in ("running", "queued"):
                    chosen[run.run_id] = run
                    conversations.add(key)
            if len(conversations) == last:
                break
    # Their earlier turns may be on pages that were not read.
    for conversation, _ in conversations if len(conversations) == last else ():
        if conversation is not None:
            of_one = filters | {"conversation": conversation}
            async with aclosing(pages_of(store, "finished", **of_one)) as pages:
                async for page in pages:
                    chosen |= {run.run_id: run for run in page if run.agent == agent}
    return sorted(chosen.values(), key=lambda run: run.number)


async def _read_chosen(store: Store, runs: list[RunInfo]) -> list[Source]:
    """A run that nobody has named is left out if it cannot be replayed."""
    sources, problems = [], []
    for run in runs:
        try:
            sources.append(await _read(store, run.run_id, None))
        except (ConfigError, RunInUse) as error:
            if isinstance(error, StoreError) and not isinstance(error, Damaged):
                raise
            problems.append(error)
    if problems:
        say(f"note: left out {counted(len(problems), 'run')}, such as {problems[0]}")
    return sources


async def _read(store: Store, name: str, result: Result[Any] | None) -> Source:
    """Read the stored run `name`, or if `result` is from a file, what the store knows of that."""
    session = StoreInspection(store).session()
    if result is not None:
        run_id = result.run_id or ""
        read = partial(peek, run_id=run_id if run_id.isprintable() else "")
        run = await session.transact(read, writes=False)
        is_same = run is not None and are_from_same_run(result, run.result())
        return _source(name, result, run.request() if run and is_same else None)
    check_run_id(name)
    # With the cache, each turn of a conversation does not replay all the turns before it.
    read = partial(load, run_id=name, transcripts=session.transcripts)
    if (run := await session.transact(read, writes=False)) is None:
        raise unknown_run(name)
    return _source(name, run.result(), run.request())._replace(notes=run.request().notes or {})


def _source(name: str, result: Result[Any], stored: Request | None) -> Source:
    try:
        return Source(name, saved_request(result, stored), {})
    except ConfigError as error:
        raise ConfigError(f"{one_line(name)}: {error}") from None
