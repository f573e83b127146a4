"""The `batch` command: runs one stored request for each row of a file.

`hercules_trio.batch.run_batch` does the work. This module builds the agent, shows progress, and
ends with the counts, advice on how to continue, and the exit status.
"""

import argparse
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import get_args

import trio
from msgspec.structs import replace

from .._agent.agent import inspect_agent
from .._run.result import setting_behind
from .._types.errors import RunInUse
from .._types.limits import StopReason, check_amount, check_count
from .._util.errors import ConfigError
from .._util.text import counted, one_line
from ..batch import BatchReport, Score, run_batch
from ..batch._row_table import INCOMPLETE, REFUSED
from ..config._build import build_agent
from ..config._file import Configuration
from ..config._store import build_store
from ._console import Status, log_to_stderr, say
from ._flags import (
    LIMIT_FLAGS,
    check_overwrites_no_input,
    configuration_from,
    has_fleet,
    metadata_from,
    options_from,
    read_schema,
)
from ._imports import preload_mcp, restore_import_path
from ._report import advise
from ._saved_flags import notes_to_save
from ._signals import on_interrupt
from ._stores import find_run
from ._terminal import can_draw
from ._tracing import tracing_from_environment

# Without a terminal, the time between progress lines doubles from the first value to the second.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30.0
_STATUS_OF_STOP = {
    "cancelled": Status.INTERRUPTED,
    "model_error": Status.FAILED,
    "store_error": Status.FAILED,
}


def main(arguments: argparse.Namespace) -> int:
    log_to_stderr(verbose=arguments.verbose)
    if arguments.concurrency is not None:
        check_count("--concurrency", arguments.concurrency, least=1)
    if arguments.total_cost_usd is not None:
        check_amount("--total-cost-usd", arguments.total_cost_usd)
    if arguments.limit is not None:
        check_count("--limit", arguments.limit, least=1)
    expect = _expectations(arguments)
    metadata = metadata_from("--metadata", arguments.metadata)
    configuration = configuration_from(arguments)
    for out in arguments.out:
        check_overwrites_no_input(out, arguments, configuration)
    schema = None if arguments.schema is None else read_schema(Path(arguments.schema))
    in_fleet = has_fleet(configuration, arguments)
    preload_mcp(configuration)
    restore_import_path(configuration)
    agent = build_agent(
        configuration,
        store=build_store(configuration),
        starts_model=not in_fleet,
        joins_fleet=in_fleet,
    )
    inspect_agent(agent).notes = notes_to_save(arguments)
    progress = _Progress()
    display = nullcontext() if arguments.no_progress else _showing(progress)
    with tracing_from_environment() as tracing, display:
        batch = lambda: run_batch(  # noqa: E731
            agent,
            arguments.input,
            arguments.out,
            prompt=arguments.prompt,
            output_type=schema,
            options=options_from(arguments),
            concurrency=arguments.concurrency,
            total_cost_usd=arguments.total_cost_usd,
            restart=arguments.restart,
            keep_answers=arguments.keep_answers,
            encoding=arguments.encoding,
            sheet=arguments.sheet,
            skill=arguments.skill,
            limit=arguments.limit,
            retry_failed=arguments.retry_failed,
            expect=expect,
            metadata=metadata,
            on_event=None if in_fleet else tracing,
            on_progress=progress.update,
        )
        trio.run(_until_interrupted, batch)
    if progress.report is None:
        say("interrupted before any row began")
        return Status.INTERRUPTED
    return _summarize(progress.report, arguments, configuration)


def _expectations(arguments: argparse.Namespace) -> dict[str, str]:
    """Read `--expect`, and check `--min-score` with it."""
    expect: dict[str, str] = {}
    for given in arguments.expect:
        field, _, column = (part.strip() for part in given.partition("="))
        if not (field and column) or field in expect:
            raise ConfigError(
                "--expect takes FIELD=COLUMN, as in sentiment=label, and each field only once, "
                f"not {one_line(given, 80)!r}"
            )
        expect[field] = column
    if arguments.min_score is not None and not (expect and 0 <= arguments.min_score <= 1):
        raise ConfigError("--min-score takes a fraction from 0 to 1, and needs --expect")
    return expect


async def _until_interrupted(batch: Callable[[], Awaitable[object]]) -> None:
    with trio.CancelScope() as scope, on_interrupt(scope.cancel):
        await batch()


class _Progress:
    """Holds the latest report. Another thread draws it, so a slow terminal delays no row."""

    def __init__(self) -> None:
        self.report: BatchReport | None = None
        # When the first row began, and how many rows were left at that time.
        self._began = 0.0, 0

    def update(self, report: BatchReport) -> None:
        if self.report is None:
            self._began = time.monotonic(), report.left
        self.report = report

    def line(self) -> str:
        if (report := self.report) is None:
            return ""
        done = report.rows - report.left
        parts = [f"{done:,}/{report.rows:,} rows", _spending(report)]
        began_at, left_then = self._began
        # Estimate only from rows that ran now. Rows from an earlier attempt would look instant.
        if ran := left_then - report.left:
            seconds = (time.monotonic() - began_at) / ran * report.left
            parts.append(f"about {_duration(seconds)} left")
        return ", ".join(parts)


def _spending(report: BatchReport) -> str:
    tokens, cost = f"{report.total_tokens:,} tokens", report.cost_usd
    return tokens if cost is None else f"${cost:,.{2 if cost >= 1 else 4}f}, {tokens}"


def _duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{minutes} min" if minutes < 100 else f"{minutes // 60} h {minutes % 60} min"


def _showing(progress: _Progress) -> AbstractContextManager[None]:
    """Show progress on one live line of a terminal, or else as occasional plain lines."""
    if can_draw():
        from ._display import live_line

        return live_line(sys.stderr, progress.line)
    return _logging(progress)


@contextmanager
def _logging(progress: _Progress) -> Iterator[None]:
    ended = threading.Event()

    def log() -> None:
        pause = _FIRST_PAUSE_SECONDS
        while not ended.wait(pause):
            if line := progress.line():
                say(line)
                pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)

    thread = threading.Thread(target=log, name="hercules-trio progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(_FIRST_PAUSE_SECONDS)


def _summarize(
    report: BatchReport, arguments: argparse.Namespace, configuration: Configuration
) -> int:
    """Print the closing notes and counts, and return the exit status."""
    # With either of these flags, the same command would pay for finished rows once more.
    paying = {"--restart": arguments.restart, "--retry-failed": arguments.retry_failed}
    flags = " and ".join(flag for flag, is_given in paying.items() if is_given)
    again = f"run the same command again{f', without {flags}' if flags else ''}"
    outputs = " and ".join(arguments.out)
    if report.paused:
        _explain_pauses(report, arguments, configuration)
        say(f"Once they are decided or answered, {again}, to bring {outputs} up to date.")
    for line in _notes(report, arguments, configuration, again):
        say(line)
    counts = sorted(report.counts.items(), key=lambda item: (-item[1], item[0]))
    counts += [("not started", report.not_started)] if report.not_started else []
    listed = ", ".join(f"{count} {reason}" for reason, count in counts)
    say(f"Wrote {counted(report.rows, 'row')} to {outputs}: {listed}; {_spending(report)}.")
    if report.left_out:
        say(_after_a_pilot(report, flags))
    status = _status(report)
    if (score := report.score) is not None:
        for line in _score_lines(score, report.rows):
            say(line)
        if arguments.min_score is not None and score.fraction < arguments.min_score:
            say(f"The score is below --min-score {arguments.min_score:g}.")
            return Status.LIMIT if status in (Status.ANSWERED, Status.PAUSED) else status
    return status


def _after_a_pilot(report: BatchReport, other_flags: str) -> str:
    flags = " and ".join(filter(None, ("--limit", other_flags)))
    text = f"Leave out {flags} to add the other {report.left_out:,}, and pay only for those"
    if not (ran := report.rows - report.not_started - report.counts.get(REFUSED, 0)):
        return f"{text}."
    scale, cost = report.left_out / ran, report.cost_usd
    tokens = round(report.total_tokens * scale)
    likely = replace(report, total_tokens=tokens, cost_usd=cost and cost * scale)
    return f"{text}: at this rate, {_spending(likely)}."


def _score_lines(score: Score, rows: int) -> Iterator[str]:
    if not score.scored:
        yield "Score: no row with a label has finished."
        return
    others = f" {rows - score.scored:,} more have no label, or have not finished."
    yield (
        f"Score: {score.correct:,} of {score.scored:,} correct, {score.fraction:.1%} "
        f"(95% interval {score.low:.1%} to {score.high:.1%}).{others * (rows > score.scored)}"
    )
    if score.mistakes:
        yield "The commonest mistakes:"
    for it in score.mistakes:
        yield f"{counted(it.count, 'row')}: {it.field} should be {it.expected!r}, not {it.given!r}"


def _status(report: BatchReport) -> int:
    answered, paused = (report.counts.get(reason, 0) for reason in ("answered", "paused"))
    if answered == report.rows:
        return Status.ANSWERED
    usual = Status.PAUSED if answered + paused == report.rows else Status.LIMIT
    return _STATUS_OF_STOP.get(report.stopped_by or "", usual)


def _notes(
    report: BatchReport, arguments: argparse.Namespace, configuration: Configuration, again: str
) -> list[str]:
    """Explain the rows that are not complete. `again` is the phrase for repeating the command."""
    counts, notes = report.counts, []
    if REFUSED in counts:
        notes.append(f"note: {counted(counts[REFUSED], 'row')} could not run; `error` says why")
    if INCOMPLETE in counts:
        rows = counted(counts[INCOMPLETE], "row")
        why = "when a limit ran out, or from a prompt that was cut"
        notes.append(f"note: {rows} had to be answered {why}; `complete` says which")
    settings = (setting_behind(it) for it in get_args(StopReason) if it in report.exhausted)
    if flags := [LIMIT_FLAGS[name][0] for name in settings if name in LIMIT_FLAGS]:
        notes.append(
            f"note: a row that reached a limit is finished; {' or '.join(flags)} allows more, "
            "and --retry-failed runs only such rows again"
        )
    if "timeout" in counts:
        notes[-1] += ". But one that timed out with nothing from the model runs again next time"
    if "blocked" in counts:
        rows = counted(counts["blocked"], "row")
        notes.append(
            f"note: a hook blocked {rows}; `detail` says why, and editing a row runs it again"
        )
    if "queued" in counts:
        notes.append("note: rows that are queued go on in the fleet; `cancel RUN_ID` ends one")
    if report.error is not None:
        notes += [f"error: {report.error}", f"The batch stopped. Once that is put right, {again}."]
    elif report.stopped_by == "account_exhausted":
        notes.append(_account_advice(configuration, again))
    elif report.stopped_by == "cancelled":
        notes.append(f"The batch was interrupted. To go on, {again}.")
    elif "model_error" in counts:
        notes.append(f"To retry the rows with a model_error, {again}.")
    return notes


def _account_advice(configuration: Configuration, again: str) -> str:
    if configuration.tables.accounts:
        return (
            "An account has too little left for the next call, and `hercules-trio accounts` shows "
            f"which. Raise its cap or --total-cost-usd, or wait for its next period, and {again}."
        )
    return (
        "The total has too little left for the most that the next call could cost. "
        f"To go on, {again}, with a higher --total-cost-usd."
    )


def _explain_pauses(
    report: BatchReport, arguments: argparse.Namespace, configuration: Configuration
) -> None:
    """Print the pending calls of the paused rows, with the commands that decide them."""
    for run_id in report.paused:
        # Another process may already be resuming this run.
        with suppress(RunInUse, ConfigError):
            if saved := find_run(configuration, run_id):
                advise(saved.result(), arguments, was_signalled=False)
    if more := report.counts["paused"] - len(report.paused):
        say(f"{more} more wait too: `hercules-trio runs --status paused` lists them all.")
