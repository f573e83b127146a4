"""Matches the rows of a batch with the runs in the store, before any row runs.

A row's run id is `batch-FILE-GENERATION-ROW-OCCURRENCE`:

- FILE is a digest of the output's path.
- GENERATION starts at 1, and each `--restart` adds one.
- ROW is a digest of the row's request. Editing a row changes its id, but moving it does not.
- OCCURRENCE numbers the rows that have the same digest, from 1.

A finished run cannot be reopened, so a row that needs another run adds `.2`, `.3` and so on. These
ids are a stored format: if they changed, every unfinished batch would be paid for again.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import trio
from msgspec import Struct
from msgspec.structs import replace

from .._agent.runtime import AgentInspection
from .._output import OutputFormat, output_format
from .._run.hooks import names_of
from .._store import ownership
from .._store.database import Database
from .._store.saved import SavedRun, load, result_if_queued, was_withdrawn, withdraw
from .._store.session import StoreSession
from .._types.account import Account
from .._types.details import RunStatus
from .._types.errors import RunInUse, StoreError
from .._types.messages import without_marks
from .._types.result import NO_USAGE, Result, Usage
from .._util.errors import ConfigError
from .._util.log import logger
from .._util.secrets import redact
from .._util.text import counted
from ._input import Input
from ._jsonl import model_mismatch
from ._row_table import REFUSED, Outcome, Priority, RowTable
from ._rows import BadRow, Row
from ._workers import got_no_reply

# Rows are read and looked up this many at a time, or fewer if they are long.
_CHUNK_ROWS = 100
_CHUNK_CHARS = 2**20
_UNFINISHED: tuple[RunStatus, ...] = ("running", "queued", "paused", "interrupted")

# Rows, each with the id of its first run.
_Chunk = list[tuple[Row | BadRow, str]]

_encode_sorted = msgspec.json.Encoder(order="sorted").encode


class _Found(Struct):
    """The id of a row's current run, when the row should run, and its outcome so far."""

    run_id: str
    priority: Priority = Priority.NORMAL
    outcome: Outcome | None = None
    # The earlier run whose transcript the current run continues.
    after: str | None = None
    # What the row's earlier runs have used.
    replaced_usage: list[Usage] = []


class BatchIds(NamedTuple):
    """How one batch is identified in the store."""

    # The name of the account that holds `total_cost_usd`.
    account: str
    # `batch-FILE-`, which the run ids of all generations share.
    prefix: str
    generation: int
    # Whether the store has a run of this generation, and whether it has a run of any generation.
    has_current_runs: bool
    has_any_runs: bool


class Plan:
    """Fills the `RowTable` with the input's rows and the results of earlier attempts.

    `output` is the format of the batch's typed answers, if it has one. `metadata` is given to
    every row, and `skill` to each that names none. With `retries_failed`, a row whose run has
    finished without a complete answer gets another run.
    """

    def __init__(
        self,
        inspection: AgentInspection,
        session: StoreSession,
        table: RowTable,
        ids: BatchIds,
        output: OutputFormat | None,
        *,
        metadata: dict[str, str] | None,
        skill: str | None,
        retries_failed: bool,
    ) -> None:
        self._skill, self._retries_failed = skill, retries_failed
        self.has_finished_rows = False
        self._inspection = inspection
        self._session = session
        self._table = table
        self._ids = ids
        self._output = output
        self._metadata = metadata
        self._hooks = set(names_of(inspection.preview().hooks))
        # What the rows cost in attempts that had no total, and so were not charged to its account.
        self._uncharged_usd = 0.0
        self._rows_with_other_model = 0
        self._rows_with_other_instructions = 0
        self._rows_without_hooks = 0
        self._rows_not_retried = 0

    async def add_rows(self, rows: Input, limit: int | None) -> None:
        """Add the first `limit` rows. The runs of later rows are only kept from being cancelled."""
        model, first_mismatch, added = self._inspection.models[0], None, 0
        wanted = min(rows.count, limit or rows.count)
        remaining = iter(rows) if self._ids.has_current_runs else islice(rows, wanted)
        while chunk := await trio.to_thread.run_sync(self._next_chunk, remaining):
            if self._ids.has_current_runs:
                all_found = await self._session.transact(
                    partial(self._look_up, chunk), writes=False
                )
            else:
                all_found = [_Found(run_id) for _, run_id in chunk]
            for (row, _), found in zip(chunk, all_found, strict=True):
                if (added := added + 1) > wanted:
                    self._table.leave_out(found.run_id)
                    continue
                for usage in found.replaced_usage:
                    self._table.add_usage(usage)
                if isinstance(row, BadRow):
                    self._table.add(row, None, Priority.SKIP, Outcome(row.error))
                elif found.outcome is None and (mismatch := model_mismatch(row, model)):
                    self._table.add(row, found.run_id, Priority.SKIP, Outcome(mismatch))
                    first_mismatch = first_mismatch or f"line {row.line}: {mismatch}"
                else:
                    self._table.add(row, found.run_id, found.priority, found.outcome, found.after)
        if self._rows_not_retried:
            logger.warning(
                "%s will not run again, because a skill's handler may have acted; "
                "editing a row runs it again",
                counted(self._rows_not_retried, "incomplete row"),
            )
        if first_mismatch and self._table.report().counts.get(REFUSED) == wanted:
            raise ConfigError(f"no row can be run; {first_mismatch}")

    def check_agent_is_unchanged(self) -> None:
        """Refuse to mix new answers with answers from another model, instructions or hooks."""
        for count, what in (
            (self._rows_with_other_model, "model or its settings have"),
            (self._rows_with_other_instructions, "instructions have"),
            (self._rows_without_hooks, "hooks have"),
        ):
            if count:
                raise ConfigError(
                    f"the {what} changed since {counted(count, 'row')} ran: --restart runs every "
                    "row again, and --keep-answers keeps what was answered then"
                )

    async def accounts(self, total_cost_usd: float | None) -> tuple[Account, ...]:
        """Return the account that caps the whole batch, if there is a cap.

        A total that is added late is reduced by what the rows have already cost. That includes
        only the runs that `add_rows` found, so not those from before an edit or a restart.
        """
        name = self._ids.account
        if total_cost_usd is not None:
            return (Account(name, max_cost_usd=max(0.0, total_cost_usd - self._uncharged_usd)),)
        # Forgetting the flag must not lift a cap on spending. Resumed runs would keep their
        # account in any case.
        known = await self._session.transact(
            lambda database: database.account_tables.known(name), writes=False
        )
        if known is None or known.account.max_cost_usd is None:
            return ()
        logger.warning(
            "the batch keeps its total of $%g, until --total-cost-usd gives another",
            known.account.max_cost_usd + self._uncharged_usd,
        )
        return (known.account,)

    async def cancel_obsolete_runs(self) -> None:
        """Cancel the unfinished runs of rows that were edited, removed or restarted.

        Otherwise someone could approve or resume a request that the batch no longer makes.
        """
        if not self._ids.has_any_runs:
            return
        for status in _UNFINISHED:
            list_runs = partial(ownership.list_runs, wanted=status, limit=_CHUNK_ROWS)
            before = None
            while page := await self._session.transact(
                partial(list_runs, before=before), writes=False
            ):
                ours = (run.run_id for run, _ in page if run.run_id.startswith(self._ids.prefix))
                if obsolete := [run_id for run_id in ours if not self._table.has_run(run_id)]:
                    await self._session.transact(partial(_cancel, obsolete), writes=True)
                before = page[-1][0]

    def _next_chunk(self, rows: Iterator[Row | BadRow]) -> _Chunk:
        chunk: _Chunk = []
        chars = 0
        for row in rows:
            if self._skill and isinstance(row, Row) and row.skill is None:
                row = replace(row, skill=self._skill)
            chunk.append((row, self._first_run_id(row) if isinstance(row, Row) else ""))
            chars += sum(map(len, row.columns.values()))
            if len(chunk) == _CHUNK_ROWS or chars > _CHUNK_CHARS:
                break
        return chunk

    def _first_run_id(self, row: Row) -> str:
        digest = _row_digest(row, self._output.schema if self._output else None, self._metadata)
        occurrence = self._table.count_occurrence(digest)
        return f"{self._ids.prefix}{self._ids.generation}-{digest}-{occurrence}"

    def _look_up(self, chunk: _Chunk, database: Database) -> list[_Found]:
        return [
            self._find(database, row, run_id) if isinstance(row, Row) else _Found(run_id)
            for row, run_id in chunk
        ]

    def _find(self, database: Database, row: Row, run_id: str) -> _Found:
        """Follow the row's runs to the latest, and decide whether it needs another."""
        found, replaced = _Found(run_id), None
        try:
            saved = load(database, run_id)
            while saved is not None and saved.row.stored_status == "finished":
                result = saved.result()
                # A run was withdrawn if its row was edited or removed, and has been changed back.
                is_no_answer = got_no_reply(result) or was_withdrawn(saved)
                if result.complete:
                    break
                found.run_id = _next_run_id(saved.row.run_id)
                is_wanted = is_no_answer or self._retries_failed
                # No transcript says what a skill's handler has done, so it would do it again.
                is_unsafe = saved.tree.runs[0].handler_has_started and saved.tree.may_have_acted
                if not ((is_wanted and not is_unsafe) or database.row(found.run_id)):
                    self._rows_not_retried += is_wanted
                    found.run_id = saved.row.run_id
                    break
                found.replaced_usage.append(result.usage)
                self._count_uncharged(saved, result.usage)
                if got_no_reply(result):
                    found.priority = Priority.RETRY
                replaced = None if is_no_answer else Outcome.of(self._typed(result, row))
                # Starting afresh could repeat what this run, or one that it continues, has done.
                has_acted = saved.tree.may_have_acted or saved.row.after is not None
                found.after = saved.row.run_id if has_acted else None
                if (later := database.row(found.run_id)) is not None:
                    found.after = later.after
                saved = later and load(database, found.run_id)
        except RunInUse:
            return _in_use(database, found)
        except StoreError as damage:
            # This means that one run is damaged. A failure of the database itself only becomes a
            # `StoreError` outside the transaction.
            return replace(found, priority=Priority.SKIP, outcome=Outcome(str(damage)))
        if saved is None:
            # If the batch stops before the new run starts, the output keeps the earlier result.
            self.has_finished_rows |= replaced is not None
            return replace(found, outcome=replaced and replace(replaced, usage=NO_USAGE))
        result = self._typed(
            result if saved.row.stored_status == "finished" else saved.result(), row
        )
        self._compare_agent(saved, result, row)
        self._count_uncharged(saved, result.usage)
        if saved.row.stored_status == "finished":
            self.has_finished_rows, found.priority = True, Priority.SKIP
        elif result.stop_reason == "model_error":
            found.priority = Priority.RETRY
        return replace(found, outcome=Outcome.of(result))

    def _count_uncharged(self, saved: SavedRun, usage: Usage) -> None:
        if all(account.name != self._ids.account for account in saved.request().accounts):
            self._uncharged_usd += usage.cost_usd or 0.0

    def _typed(self, result: Result[Any], row: Row) -> Result[Any]:
        """Return a saved result, with its `output` parsed from the text of the answer."""
        if result.stop_reason == "answered":
            own = row.output_schema
            # The type's validators may have become stricter. The row then keeps only its text.
            with suppress(ValueError):
                if output := self._output if own is None else output_format(own):
                    return replace(result, output=output.read(result.answer, is_accepted=True))
        return result

    def _compare_agent(self, saved: SavedRun, result: Result[Any], row: Row) -> None:
        """Count the row if it has a reply from another model, other instructions or fewer hooks."""
        replied = [
            step.name
            for step in result.steps
            if step.kind == "model" and step.parent is None and step.outcome == "ok"
        ]
        if not replied:
            return
        request, agent = saved.request(), self._inspection
        # Runs in older stores have no checksum of their settings.
        has_other_settings = request.settings_checksum is not None and (
            request.settings_checksum != agent.settings_checksum
            or model_mismatch(row, agent.models[0]) is not None
        )
        if has_other_settings or all(replied[-1] != model.name for model in agent.models):
            self._rows_with_other_model += 1
        if request.instructions_checksum != agent.instructions_checksum:
            self._rows_with_other_instructions += 1
        # The output would otherwise get text that the agent's hooks have never seen.
        if not self._hooks.issubset(request.hooks):
            self._rows_without_hooks += 1


def find_ids(database: Database, out: Path, *, restart: bool) -> BatchIds:
    """Identify the batch that writes `out`.

    The generation is read from the id of the batch's latest run. A restart therefore takes effect
    for all rows at once, when its first run is saved.
    """
    prefix = f"batch-{hashlib.sha256(os.fsencode(out)).hexdigest()[:16]}-"
    account = redact(f"batch:{out}")
    account = account if account.isprintable() else ascii(account)
    latest = database.latest(prefix)
    number = latest.run_id.removeprefix(prefix).partition("-")[0] if latest else ""
    if not number.isdecimal():
        return BatchIds(account, prefix, 1, has_current_runs=False, has_any_runs=False)
    generation = int(number) + restart
    return BatchIds(account, prefix, generation, has_current_runs=not restart, has_any_runs=True)


def _row_digest(row: Row, schema: dict[str, Any] | None, metadata: dict[str, str] | None) -> str:
    """Digest the row's request. `schema` and `metadata` are those of the whole batch."""
    request = {
        "id": str(row.id) if row.has_own_id else None,
        "text": row.text,
        "attachments": row.attachments or None,
        "history": row.history and list(map(without_marks, row.history)),
        "instructions": row.instructions,
        "skill": row.skill,
        "options": row.options,
        "schema": schema if row.output_schema is None else row.output_schema,
        "metadata": metadata,
    }
    # Unset fields are left out, so that adding a field here does not change the ids of old rows.
    given = {name: value for name, value in request.items() if value is not None}
    return hashlib.sha256(_encode_sorted(given)).hexdigest()[:24]


def _next_run_id(run_id: str) -> str:
    """Turn `…-1` into `…-1.2`, and `…-1.2` into `…-1.3`."""
    first, _, number = run_id.partition(".")
    return f"{first}.{int(number or 1) + 1}"


def _in_use(database: Database, found: _Found) -> _Found:
    """Plan a row whose run is queued in a fleet, or is owned by another process."""
    try:
        so_far = result_if_queued(database, found.run_id)
    except StoreError as damage:
        return replace(found, priority=Priority.SKIP, outcome=Outcome(str(damage)))
    if so_far is None:
        return replace(found, priority=Priority.RETRY)
    return replace(found, priority=Priority.IN_FLEET, outcome=Outcome.of(so_far))


def _cancel(run_ids: list[str], database: Database) -> None:
    for run_id in run_ids:
        try:
            withdraw(database, run_id)
        except (RunInUse, StoreError):
            # No record can be added to a running or damaged run, so it is only marked as finished.
            with suppress(ConfigError):
                ownership.cancel(database, run_id)
