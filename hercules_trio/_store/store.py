"""The public `Store`: opens a database, and lists, reads, cancels and deletes its runs.

An agent keeps its store open, and reaches it through the `StoreSession` that `attach` provides. The
commands and `batch` need a little more than the public methods, and use `StoreInspection`.
"""

import os
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal, TypeVar, get_args

import msgspec
import trio

from .._resource import Resource
from .._tool.tool import Owner
from .._types.account import Account, Spent
from .._types.details import AccountInfo, Prompt, RunDetails, RunInfo, RunStatus
from .._types.errors import StoreError
from .._types.labels import check_conversation, check_run_id, checked_labels, checked_metadata
from .._types.limits import StopReason, check_amount, check_count
from .._types.result import NO_USAGE, Result
from .._util.errors import ConfigError, install_advice, suggest
from .._util.log import logger
from .._util.secrets import redact, redact_json
from .._util.text import one_line
from . import accounts, deletion, ownership
from .conversations import sandbox_of
from .database import (
    ANY_RUN,
    MIGRATION_SECONDS,
    Damaged,
    Database,
    Position,
    Row,
    RunFilter,
    metadata_in,
    sort_cost,
)
from .encoding import Summary, from_stored, start_of_prompt
from .postgres_url import conceal, is_postgres
from .saved import SavedRun, load, peek, queued_result, read_request
from .session import StoreSession
from .sqlite import SQLite
from .sqlite_file import MEMORY
from .sqlite_scrub import Scrubber
from .thread import MAX_STALL_SECONDS, NO_ANSWER

T = TypeVar("T")

LARGEST_PAGE = 100_000
EVERYTHING = slice(None)

RunOrder = Literal["time", "cost"]

_read_summary = msgspec.json.Decoder(Summary, strict=False).decode
# Listed for a run that has an owner but no records yet, or whose summary is damaged.
_EMPTY_SUMMARY = Summary("", NO_USAGE, [])


class Store(Resource):
    """Saves runs, so that they can pause for approval and resume after a crash.

    A store opens with its agent, in `async with`, or otherwise for each call of a method. If it
    cannot be opened, read or written, it raises `ConfigError`. During a request, such a failure
    stops the request with `store_error` instead.

    Args:
        url: The path of an SQLite file, which is created if necessary, or a `postgresql://` URL.
            `":memory:"` keeps runs for as long as this object lives.
    """

    def __init__(self, url: str | os.PathLike[str]) -> None:
        path = os.fspath(url) if isinstance(url, str | os.PathLike) else None
        # Its argument is called if connecting has to wait for a migration.
        self._connect: Callable[[Callable[[], None]], Database]
        if isinstance(path, str) and is_postgres(path):
            self._name = conceal(path)
            self._connect = partial(_postgres, path, self._name)
        elif isinstance(path, str) and path.strip() and "://" not in path and "\0" not in path:
            self._name = path if path == MEMORY else os.path.abspath(os.path.expanduser(path))
            self._connect = partial(SQLite, self._name)
        else:
            # The message leaves out the value, since a URL may contain a password.
            raise ConfigError(
                f'a store is the path of an SQLite file, a postgresql:// URL or "{MEMORY}"'
            )
        # A database in memory is kept between sessions, since closing it would lose its runs.
        self._memory: Database | None = None
        self._session: StoreSession | None = None
        self._scrubber: Scrubber | None = None

    def __repr__(self) -> str:
        return f"Store({self._name!r})"

    @property
    def url(self) -> str:
        """The absolute path of the store's file, or its URL without the password."""
        return self._name

    async def runs(
        self,
        status: RunStatus | None = None,
        *,
        limit: int = 1000,
        before: RunInfo | None = None,
        where: Mapping[str, str] | None = None,
        conversation: str | None = None,
        stop_reason: StopReason | None = None,
        since: float | datetime | None = None,
        until: float | datetime | None = None,
        label: str | None = None,
        incomplete: bool = False,
        sort: RunOrder = "time",
    ) -> list[RunInfo]:
        """List one page of the runs that match all the given filters, by default newest first.

        Args:
            status: List only the runs that are `running`, `queued`, `paused`, `interrupted` or
                `finished`.
            limit: The size of a page, up to 100,000.
            before: The last run of the previous page.
            where: Pairs that a run's metadata must have.
            conversation: List only the runs of this conversation.
            stop_reason: List only the runs that have stopped for this reason.
            since: List only the runs that were created at or after this `datetime` or Unix time.
            until: List only the runs that were created before this.
            label: List only the runs that have this among their `labels`.
            incomplete: List only the runs that have stopped without a complete answer, for any
                reason but a pause.
            sort: `"cost"` lists the dearest first, and those whose cost is unknown last.
        """
        if status is not None and status not in get_args(RunStatus):
            hint = suggest(str(status), get_args(RunStatus))
            raise ConfigError(f"there is no status {str(status)[:80]!r}{hint}")
        check_count("limit", limit, least=1, most=LARGEST_PAGE)
        if before is not None and not isinstance(before, RunInfo):
            raise ConfigError("before must be the last RunInfo of the page before")
        if sort not in get_args(RunOrder):
            raise ConfigError(f'runs are sorted by "time" or "cost", not {str(sort)[:80]!r}')
        start = None
        if before is not None:
            start = Position(before.number, before.created_at, sort_cost(before.usage.cost_usd))
        if label is not None:
            checked_labels([label])
        matching = _filter(conversation, where, stop_reason)._replace(
            since=_unix_time("since", since),
            until=_unix_time("until", until),
            label=label,
            is_incomplete=bool(incomplete),
            is_by_cost=sort == "cost",
        )

        def page(database: Database) -> list[RunInfo]:
            found = ownership.list_runs(
                database, status, before=start, limit=limit, matching=matching
            )
            return [_run_info(database, row, row_status) for row, row_status in found]

        return await self._transact(page, writes=False)

    async def info(self, run_id: str) -> RunInfo:
        """Return what `runs` would list for one run, which may be running."""
        check_run_id(run_id)

        def read(database: Database) -> RunInfo:
            row = database.row(run_id)
            if row is None or (status := ownership.status_of(database, row)) is None:
                raise ownership.unknown_run(run_id)
            return _run_info(database, row, status)

        return await self._transact(read, writes=False)

    async def result(self, run_id: str) -> Result[Any]:
        """Return a run's result so far. Raises `RunInUse` if the run is running or queued.

        The result's `output` is `None`, because types are not stored. To get it, pass the
        `output_type` to `Agent.resume`.
        """
        return (await self._saved(run_id)).result()

    async def details(
        self,
        run_id: str,
        *,
        steps: slice = EVERYTHING,
        messages: slice = EVERYTHING,
        decisions: slice = EVERYTHING,
    ) -> RunDetails:
        """Describe what a run has done so far, even if it is running. This changes nothing.

        Args:
            run_id: The `Result.run_id` of the run.
            steps: The part of its steps to return, such as `slice(-100, None)` for the last 100.
            messages: The part of its transcript to return.
            decisions: The part of its decided calls to return.
        """
        _check_slices(steps, messages, decisions)

        def read(session: StoreSession, database: Database, row: Row) -> RunDetails:
            info = _run_info(database, row, ownership.status_of(database, row) or "interrupted")
            replay = session.replays.replay_of(database, row)
            return replay.details(database, row, info, (steps, messages, decisions))

        return await self._read_run(run_id, read)

    async def prompt(self, run_id: str, number: int, *, messages: slice = EVERYTHING) -> Prompt:
        """Return what one model call of a run was sent.

        Args:
            run_id: The `Result.run_id` of the run.
            number: Which of the model calls in `Result.steps`, counted from 1.
            messages: The part of its messages to return.
        """
        check_count("the number of a model call", number, least=1)
        _check_slices(messages)

        def read(session: StoreSession, database: Database, row: Row) -> Prompt:
            return session.replays.replay_of(database, row).prompt(database, row, number, messages)

        return await self._read_run(run_id, read)

    async def cancel(self, run_id: str) -> RunStatus:
        """End a run permanently, and return its previous status. A live run stops within 2 s."""
        check_run_id(run_id)
        status = await self._transact(partial(ownership.cancel, run_id=run_id), writes=True)
        if self._session is not None:
            self._session.notify_cancelled(run_id)
        return status

    async def prune(self, older_than_seconds: float) -> int:
        """Delete the runs that finished at least that long ago, and return how many there were.

        A run is kept for as long as a remaining run continues it with `after`.
        """
        check_amount("older_than_seconds", older_than_seconds)
        total, before = 0, None
        async with self:
            while True:
                work = partial(ownership.prune_some, seconds=older_than_seconds, before=before)
                removed, before = await self._transact(work, writes=True)
                total += removed
                if before is None:
                    break
            if total:
                await self._transact(lambda database: database.compact(), writes=True)
                try:
                    await self._erase_traces()
                except StoreError as error:
                    # Pruning is for space, so this does not fail it.
                    logger.warning("%s", error)
        return total

    async def delete(
        self,
        run_id: str | None = None,
        *,
        conversation: str | None = None,
        where: Mapping[str, str] | None = None,
    ) -> int:
        """Stop and erase runs, with the attachments that no other run has. Return how many.

        If a run that would stay continues one of them, this raises `ConfigError` and changes
        nothing. It also raises that if copies may remain in SQLite's files, as when another
        program keeps reading them. Repeat the call then. What accounts have spent stays.

        Args:
            run_id: Delete this one run. It cannot be combined with the other two.
            conversation: Delete the runs of this conversation.
            where: Delete the runs whose metadata has all these pairs. It must not be empty.
        """
        matching = _filter(conversation, where)
        if where is not None and not where:
            raise ConfigError("where is empty, and would delete every run")
        if (run_id is None) == (matching == ANY_RUN):
            raise ConfigError("delete takes either a run id, or a conversation or where")
        if run_id is not None:
            check_run_id(run_id)
        async with self:
            total = await deletion.delete(self._current_session(), run_id, matching)
            # An earlier call may have been interrupted just before this, so it is always done.
            await self._erase_traces()
        return total

    async def spent(self, account: Account) -> Spent:
        """Return what an account has spent in its current period, excluding calls in flight."""
        if not isinstance(account, Account):
            raise ConfigError("spent takes an Account")
        return await self._transact(partial(accounts.spent, account=account), writes=False)

    async def accounts(
        self, configured: Iterable[Account] = (), *, after: str = "", limit: int = 1000
    ) -> list[AccountInfo]:
        """List one page of the accounts that model calls have used, in the order of their names.

        Args:
            configured: Accounts to list even if they are unused. Their caps replace the saved ones.
            after: The name of the last account of the previous page.
            limit: The size of a page, up to 100,000.
        """
        check_count("limit", limit, least=1, most=LARGEST_PAGE)
        given = list(configured)
        if not (isinstance(after, str) and after.isprintable()):
            raise ConfigError("after must be the name of an account")
        if not all(isinstance(it, Account) for it in given):
            raise ConfigError("configured must be a list of accounts")
        page = partial(accounts.listed, configured=given, after=after, limit=limit)
        return await self._transact(page, writes=False)

    async def secret(self) -> str:
        """Return a random text that was made with the store, and that all its processes share.

        The console encrypts its cookies with this, so that they are valid on every replica.
        """
        return await self._transact(lambda database: database.secret(), writes=False)

    def attach(self, owner: Owner) -> Callable[[], StoreSession]:
        """Keep the store open with an agent, which calls this. Returns a getter of its session."""
        owner.hold(self)
        return self._current_session

    async def _saved(self, run_id: str, read: Callable[..., SavedRun | None] = load) -> SavedRun:
        check_run_id(run_id)
        if (saved := await self._transact(partial(read, run_id=run_id), writes=False)) is None:
            raise ownership.unknown_run(run_id)
        return saved

    async def _read_run(self, run_id: str, read: Callable[[StoreSession, Database, Row], T]) -> T:
        check_run_id(run_id)
        async with self:
            session = self._current_session()
            return await session.read_run(run_id, partial(read, session))

    async def _erase_traces(self) -> None:
        """Remove the copies of deleted runs that are in memory and in the database's files."""
        await self._transact(self._current_session().forget_removed, writes=False)
        if self._scrubber is not None:
            await self._scrubber.scrub()

    def _current_session(self) -> StoreSession:
        assert self._session is not None, "the store is used only while it is open"
        return self._session

    async def _transact(self, work: Callable[[Database], T], *, writes: bool) -> T:
        async with self:
            return await self._current_session().transact(work, writes=writes)

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[None]:
        database = (
            self._memory_database() if self._name == MEMORY else await self._connect_in_thread()
        )
        session = self._session = StoreSession(database, is_in_memory=self._name == MEMORY)
        if not (session.is_in_memory or is_postgres(self._name)):
            self._scrubber = Scrubber(self._name)
        try:
            yield
        finally:
            self._session = None
            await session.close()

    def _memory_database(self) -> Database:
        if self._memory is None:
            self._memory = self._connect(lambda: None)
        return self._memory

    async def _connect_in_thread(self) -> Database:
        token = trio.lowlevel.current_trio_token()

        def extend() -> None:
            scope.relative_deadline = MIGRATION_SECONDS

        def on_migration() -> None:
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(extend)

        with trio.move_on_after(MAX_STALL_SECONDS) as scope:
            connect = partial(self._connect, on_migration)
            return await trio.to_thread.run_sync(connect, abandon_on_cancel=True)
        raise StoreError(f"cannot open the store {self._name}: {NO_ANSWER}")


class StoreInspection:
    """The access to a store that the commands and `batch` need beyond its public methods."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def session(self) -> StoreSession:
        """The session of an open store, through which the caller can run its own transactions."""
        return self._store._current_session()

    async def saved(self, run_id: str) -> SavedRun:
        """Load a run. Raises `RunInUse` if it is running or queued."""
        return await self._store._saved(run_id)

    async def peek(self, run_id: str) -> SavedRun:
        """Load as much of a run as has been saved, even if it is in use."""
        return await self._store._saved(run_id, peek)

    async def sandbox_of(self, run_id: str) -> str | None:
        """The sandboxed workspace of a run's conversation, if the store has such a run."""
        read = partial(sandbox_of, run_id=run_id, known_without=deque[str]())
        return await self._store._transact(read, writes=False)

    async def result_so_far(self, run_id: str) -> Result[Any]:
        """A run's result. If the run is in use, its stop reason is `queued`."""

        def read(session: StoreSession, database: Database, row: Row) -> Result[Any]:
            saved = peek(database, run_id)
            assert saved is not None
            if ownership.status_of(database, row) != "running":
                return saved.result()
            saved.tree.time = max(saved.tree.time, row.seconds)
            for opened in saved.tree.open_steps.values():
                opened.step.end = saved.tree.time
            return queued_result(saved.tree, run_id)

        return await self._store._read_run(run_id, read)


def _postgres(url: str, name: str, on_migration: Callable[[], None]) -> Database:
    """Import the optional driver only when a PostgreSQL store is opened."""
    try:
        from .postgres import Postgres
    except ImportError:
        raise StoreError(
            f"a PostgreSQL store needs the extra `postgres`: {install_advice('postgres')}"
        ) from None
    return Postgres(url, name, on_migration)


def _filter(
    conversation: str | None, where: Mapping[str, str] | None, stop_reason: StopReason | None = None
) -> RunFilter:
    if conversation is not None:
        check_conversation(conversation)
    if stop_reason is not None and stop_reason not in get_args(StopReason):
        hint = suggest(str(stop_reason), get_args(StopReason))
        raise ConfigError(f"there is no stop reason {str(stop_reason)[:80]!r}{hint}")
    metadata = None if where is None else checked_metadata(where, "where")
    return RunFilter(conversation, metadata, stop_reason)


def _check_slices(*parts: slice) -> None:
    try:
        for part in parts:
            part.indices(0)
    except (AttributeError, TypeError, ValueError):
        raise ConfigError("a part of a run is given as a slice, such as slice(-10, None)") from None


def _unix_time(name: str, given: float | datetime | None) -> float | None:
    if isinstance(given, datetime):
        # Local time is not defined as far as `datetime.min` and `datetime.max`.
        return (given if 1970 < given.year < 3000 else given.replace(tzinfo=UTC)).timestamp()
    if given is not None:
        check_amount(name, given)
    return given


def _run_info(database: Database, row: Row, status: RunStatus) -> RunInfo:
    summary, metadata = _EMPTY_SUMMARY, {}
    try:
        metadata = metadata_in(row)
        if row.summary:
            summary = _read_summary(from_stored(row.summary, row.key))
    except (msgspec.DecodeError, UnicodeError, TypeError, Damaged) as error:
        # The run's records may be intact, and the other runs must still be listed.
        logger.warning("the listing of the run %r is damaged: %s", row.run_id, error)
    prompt = summary.prompt
    if prompt is None and row.batches:
        # An older release wrote the summary. Reading the run itself will report any damage.
        with suppress(Damaged):
            prompt = start_of_prompt(read_request(database, row))
    return RunInfo(
        run_id=row.run_id,
        status=status,
        agent=summary.agent,
        created_at=row.created_at,
        updated_at=row.updated_at,
        usage=summary.usage,
        pending=summary.pending if status in ("paused", "interrupted") else [],
        number=row.number,
        stop_reason=None if status == "running" else row.stop_reason,
        conversation=row.conversation,
        metadata=redact_json(metadata),
        watchers=0 if status == "finished" else row.watchers,
        prompt=one_line(redact(prompt or "")),
        complete=status != "running" and row.stop_reason == "answered" and not row.is_partial,
        exhausted=() if status == "running" else summary.exhausted,
    )
