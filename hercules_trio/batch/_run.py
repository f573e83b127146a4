"""`run_batch`, which makes one attempt at a batch, from reading its input to writing its output.

It is the package's entry point, for programs and for the `batch` command. The package's docstring
lists the steps that it goes through.
"""

import os
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import trio
from msgspec.structs import replace

from .._agent.agent import Agent, inspect_agent
from .._agent.runtime import MAX_CONCURRENCY, AgentInspection
from .._limits.context import DepsT
from .._output import OutputFormat, output_format
from .._store.store import StoreInspection
from .._types.labels import checked_metadata
from .._types.limits import BoundedExecutionOptions, check_amount, check_count, check_options
from .._util.errors import ConfigError
from .._util.log import logger
from .._util.text import encodable
from ..events import Listener
from ._callers import for_any_agent
from ._input import Input
from ._output import Layout, would_lose_data, write_output
from ._output_file import OutputFile, output_path
from ._plan import Plan, find_ids
from ._row_table import BatchReport, RowTable
from ._score import ANSWER, Scorer
from ._workers import CircuitBreaker, Workers

DEFAULT_CONCURRENCY = 8


@for_any_agent
async def run_batch(
    agent: Agent[DepsT],
    source: str | os.PathLike[str],
    out: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    prompt: str | None = None,
    output_type: Any = None,
    options: BoundedExecutionOptions | None = None,
    concurrency: int | None = None,
    total_cost_usd: float | None = None,
    restart: bool = False,
    keep_answers: bool = False,
    encoding: str | None = None,
    sheet: str | None = None,
    skill: str | None = None,
    limit: int | None = None,
    retry_failed: bool = False,
    expect: Mapping[str, str] | None = None,
    deps: DepsT | None = None,
    metadata: Mapping[str, str] | None = None,
    on_event: Listener | None = None,
    on_progress: Callable[[BatchReport], object] | None = None,
) -> BatchReport:
    """Run a request for each row of `source`, and write one record per row to `out`.

    Calling this again with the same `out` continues the batch. The agent needs a store, and is
    opened only if a row has to run. `output_type`, `options`, `deps`, `metadata` and `on_event` are
    passed to `Agent.handle` for each row.

    Await it, under Trio or asyncio, unless the agent is a `sync.Agent`. The callbacks run where
    the caller does.

    Cancelling this interrupts the rows in flight. `out` is still written, and `on_progress` gets
    the final report, before `trio.Cancelled` propagates. If the batch stops while it is reading
    the input or opening the agent, `out` is left unchanged.

    Args:
        source: A workbook, a CSV or JSON lines file, or `"-"` for standard input.
        out: The output file, or several, of which the first identifies the batch. An `.xlsx`,
            `.csv` or `.tsv` name gives a table, and other names give JSON lines.
        prompt: A template such as `"Classify: {text}"`. Without a template, each row must be a
            whole request.
        concurrency: How many rows run at once. The default is the model's `max_concurrency`, or 8.
        total_cost_usd: A cap on the cost of all attempts together. It stays in force until a
            later call gives another cap.
        restart: Run every row again, even if an earlier attempt answered it.
        keep_answers: Continue even if the model, the instructions or the hooks have changed since
            earlier rows ran.
        encoding: The encoding of `source`. UTF-8, UTF-16 and UTF-32 are detected without it.
        sheet: The workbook's sheet. The default is the only one that has the prompt's columns.
        skill: A skill for every row that names none.
        limit: Run and write only this many rows, from the first.
        retry_failed: Run the rows that have finished without a complete answer again. A row that
            may have had an effect continues from its transcript.
        expect: Scores the answers. It maps each field of the typed answer, or `"answer"`, to the
            column that has the right values.
        on_progress: A synchronous function that gets a report before the first row, after each
            row, and at the end.

    Raises:
        ConfigError: The arguments or the input are invalid, or `out` cannot be written.
        RunInUse: Another batch is writing `out`.
    """
    inspection = inspect_agent(agent)
    if (store := inspection.store) is None:
        raise ConfigError("a batch needs a store, as in Agent(..., store=Store('runs.db'))")
    if restart and keep_answers:
        raise ConfigError("--restart runs every row again, so it takes no --keep-answers")
    _check_limits(inspection, options, total_cost_usd)
    metadata = None if metadata is None else checked_metadata(metadata) or None
    if limit is not None:
        check_count("limit", limit, least=1)
    if skill:
        inspection.skills.choose(skill, None)
    targets = _targets(out, source)
    concurrency = _concurrency(inspection, concurrency)
    output = None if output_type is None else output_format(output_type)
    schema, expect = output.schema if output else None, _checked_expect(expect, prompt, output)
    read = partial(
        Input,
        os.fspath(source),
        prompt=prompt and encodable(prompt),
        encoding=encoding,
        sheet=sheet,
        labels=expect.values(),
    )
    on_progress = on_progress or (lambda report: None)

    async with AsyncExitStack() as stack:
        stack.enter_context(_explaining_a_full_disk())
        files = [stack.enter_context(closing(OutputFile(target))) for target in targets]
        table = stack.enter_context(closing(RowTable()))
        with await trio.to_thread.run_sync(read, abandon_on_cancel=True) as rows:
            scorer = Scorer.checked(expect, rows.columns, schema) if expect else None
            layouts = [Layout(suffix, rows.columns, schema, scorer) for suffix in targets.values()]
            for layout in layouts:
                layout.check_fits(min(rows.count, limit or rows.count))
            await stack.enter_async_context(store)
            session = StoreInspection(store).session()
            find = partial(find_ids, out=next(iter(targets)), restart=restart)
            plan = Plan(
                inspection,
                session,
                table,
                await session.transact(find, writes=False),
                output,
                metadata=metadata,
                skill=skill,
                retries_failed=retry_failed,
            )
            await plan.add_rows(rows, limit)
        if scorer and not await trio.to_thread.run_sync(_has_labels, scorer, table):
            raise ConfigError("--expect: no row to be run has a value in the expected columns")
        if not keep_answers:
            plan.check_agent_is_unchanged()

        workers = Workers(
            agent=agent,
            store=store,
            table=table,
            concurrency=concurrency,
            breaker=CircuitBreaker(concurrency),
            on_progress=on_progress,
            accounts=await plan.accounts(total_cost_usd),
            options=options,
            output_type=output_type,
            deps=deps,
            metadata=metadata,
            on_event=on_event,
        )
        if table.report().left:
            await stack.enter_async_context(agent)
        if not plan.has_finished_rows:
            # The store has none of the old output's answers, so that file may be their only copy.
            for file in files:
                await trio.to_thread.run_sync(file.back_up)
        await plan.cancel_obsolete_runs()
        try:
            await workers.run()
        finally:
            with trio.CancelScope(shield=True):
                report = await workers.final_report()
                score = (
                    await trio.to_thread.run_sync(scorer.score, table.outcomes())
                    if scorer
                    else None
                )
                report = replace(report, left_out=rows.count - report.rows, score=score)
                for file, layout in zip(files, layouts, strict=True):
                    write = partial(write_output, table, layout, report.stopped_by or "cancelled")
                    needs_backup = partial(would_lose_data, layout=layout)
                    await trio.to_thread.run_sync(file.replace, write, needs_backup)
            on_progress(report)
    return report


def _targets(
    out: str | os.PathLike[str] | Sequence[str | os.PathLike[str]], source: str | os.PathLike[str]
) -> dict[Path, str]:
    """The resolved path of each output, with the suffix that says its format."""
    names = [out] if isinstance(out, str | os.PathLike) else list(out)
    targets = {output_path(name, source): Path(name).suffix for name in names}
    if not targets or len(targets) < len(names):
        raise ConfigError("a batch needs at least one output, and takes each file only once")
    return targets


def _checked_expect(
    expect: Mapping[str, str] | None, prompt: str | None, output: OutputFormat | None
) -> dict[str, str]:
    pairs = expect.items() if isinstance(expect, Mapping) else [(None, None)] * (expect is not None)
    if not all(isinstance(name, str) and name for pair in pairs for name in pair):
        raise ConfigError('expect maps fields to columns, as in {"sentiment": "label"}')
    # Without a template, each row may have a schema of its own.
    if prompt is not None and output is None and (fields := set(expect or ()) - {ANSWER}):
        raise ConfigError(
            f"--expect: without --schema the answer has no field {min(fields)[:80]!r}; "
            f"to compare all of its text, write {ANSWER}=COLUMN"
        )
    return dict(expect or {})


def _has_labels(scorer: Scorer, table: RowTable) -> bool:
    return any(scorer.labels_of(source) for source, _, _ in table.outcomes())


def _check_limits(
    inspection: AgentInspection,
    options: BoundedExecutionOptions | None,
    total_cost_usd: float | None,
) -> None:
    """Refuse bad limits now, since `handle` would refuse them for every row."""
    check_options(options)
    if total_cost_usd is not None:
        check_amount("total_cost_usd", total_cost_usd)
    if total_cost_usd is not None or (options and options.max_cost_usd is not None):
        inspection.require_prices()


def _concurrency(inspection: AgentInspection, asked: int | None) -> int:
    """Choose how many rows run at once.

    Rows beyond the model's `max_concurrency` would spend their timeouts waiting for the model.
    """
    model, most = inspection.models[0], inspection.calls_at_once()
    if asked is None:
        return min(most or DEFAULT_CONCURRENCY, MAX_CONCURRENCY)
    check_count("concurrency", asked, least=1, most=MAX_CONCURRENCY)
    if inspection.fleet is not None:
        # Time in a fleet's queue does not count against a timeout, and each of the fleet's
        # workers has its own model.
        return asked
    if most and asked > most:
        logger.warning("%s takes %d at once, so the concurrency is not %d", model.name, most, asked)
    return min(asked, most or asked)


@contextmanager
def _explaining_a_full_disk() -> Iterator[None]:
    """The store raises `StoreError`, so a bare SQLite error comes from the `RowTable`."""
    try:
        yield
    except sqlite3.Error as error:
        raise ConfigError(
            f"cannot keep the batch's rows in a temporary file: {error}; "
            "make room, or name another folder in TMPDIR, and the batch goes on"
        ) from None
