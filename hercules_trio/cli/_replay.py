"""The `replay` command: asks saved requests again, and prints what changed.

It reads every run and builds every agent before it calls a model. `_replay_sources.py` finds the
runs, and `_replay_report.py` compares them with their replays.

`resume` builds the agent that a run began with. Here that would undo the change that is being
checked, so a saved flag is used only where today's flags and configuration say nothing.
"""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import asdict

from .._agent.agent import Agent, inspect_agent
from .._agent.replay import replay_saved
from .._agent.runtime import MAX_CONCURRENCY
from .._run.events import combine_listeners
from .._run.relocation import PROGRAM_FOLDER
from .._store.store import Store
from .._types.limits import BoundedExecutionOptions, check_count
from .._types.messages import last_request
from .._util.errors import ConfigError
from .._util.text import counted, one_line
from .._util.trio_helpers import open_plain_nursery
from ..config._build import build_agent
from ..config._file import Configuration
from ._console import Output, Status, StepLog, log_to_stderr, say
from ._driver import Driver
from ._flags import (
    add_model_flags,
    configuration_from,
    flag_for,
    options_from,
    store_configuration_from,
)
from ._imports import preload_mcp, restore_import_path
from ._replay_report import ReplayComparison, compare, lines_of, summary_of
from ._replay_sources import Source, read_sources
from ._saved_flags import restore_flags

_CONCURRENCY = 8
# No more replays are started after this many in a row have ended in a model or store error.
_MOST_FAILURES = 10
# The saved notes that say where a run's configuration is.
_LOCATION = ("folder", PROGRAM_FOLDER, "config", "no_config")


def main(arguments: argparse.Namespace) -> int:
    log_to_stderr(verbose=arguments.verbose)
    if arguments.concurrency is not None:
        check_count("--concurrency", arguments.concurrency, least=1, most=MAX_CONCURRENCY)
    output, here = Output(), configuration_from(arguments)
    sources, store = read_sources(arguments, here)
    preload_mcp(here)

    _note_other_configurations(sources, arguments, here)
    groups: dict[bytes, list[Source]] = {}
    for source in sources:
        notes = _notes_to_consider(source.notes, arguments, here)
        groups.setdefault(msgspec.json.encode(notes, order="sorted"), []).append(source)
    agents = []
    for encoded, group in groups.items():
        notes = _without_replaced_flags(msgspec.json.decode(encoded), arguments, len(group))
        with _restored(arguments, notes) as configuration:
            agents.append((_agent_for(group, configuration, store), notes, group))

    replays = _Replays(arguments, output)
    for agent, notes, group in agents:
        if not replays.is_stopped:
            with _restored(arguments, notes):
                driver = Driver(agent, arguments, output)
                if driver.drive(partial(replays.run, driver, group)) or driver.is_interrupted:
                    replays.stop(Status.INTERRUPTED)
    (say if arguments.json else output.text)(summary_of(replays.done, len(sources)))
    return replays.status()


def _note_other_configurations(
    sources: list[Source], arguments: argparse.Namespace, here: Configuration
) -> None:
    if here.path is not None and arguments.config is None:
        others = {it.notes.get("config") for it in sources} - {None, str(here.path.absolute())}
        if others:
            say(f"note: using {here.path}, though some runs began with {min(map(str, others))}")


def _notes_to_consider(
    notes: dict[str, Any], arguments: argparse.Namespace, here: Configuration
) -> dict[str, Any]:
    """A configuration in this folder may hold the change, so it wins over the run's own."""
    is_chosen = here.path is not None or arguments.no_config
    # A result has the limits and the skill of its request.
    unused = ("limits", "skill", *(_LOCATION if is_chosen else ()))
    return {name: value for name, value in notes.items() if name not in unused}


def _without_replaced_flags(
    notes: dict[str, Any], arguments: argparse.Namespace, runs: int
) -> dict[str, Any]:
    """Drop the saved instructions and model if the configuration has its own, and say so."""
    if arguments.workspace is not None:
        return notes
    location = {name: notes[name] for name in _LOCATION if name in notes}
    with restore_flags(arguments, location, may_act=False) as flags:
        configuration = store_configuration_from(flags)
        path = configuration.path and configuration.path.absolute()
    add_model_flags(parser := argparse.ArgumentParser())
    model, of_model = configuration.tables.model, list(vars(parser.parse_args([])))
    replaced = ["instructions"] if configuration.tables.agent.instructions else []
    replaced += of_model if model.api or model.base_url or model.name else []
    saved = [it for it in ("instructions", *of_model) if it in notes]
    not_given = [it for it in saved if getattr(arguments, it) is None]
    for names, what in (
        ([it for it in not_given if it in replaced], "the configuration is used in place of the"),
        ([it for it in not_given if it not in replaced], "using the"),
    ):
        if names:
            listed = ", ".join(map(flag_for, names))
            say(f"note: {what} {listed} that {counted(runs, 'run')} began with")
    if location and path:
        say(f"note: using {path}, which {counted(runs, 'run')} began with")
    return {name: value for name, value in notes.items() if name not in replaced}


@contextmanager
def _restored(arguments: argparse.Namespace, notes: dict[str, Any]) -> Iterator[Configuration]:
    """Work in the folder that `notes` name, and yield the configuration with their flags."""
    # With `--workspace` no saved flag is used, and a run that needs one is refused.
    may_act = arguments.workspace is not None
    with restore_flags(arguments, notes, may_act=may_act) as flags:
        yield configuration_from(flags)


def _agent_for(
    group: list[Source], configuration: Configuration, store: Store | None
) -> Agent[Any]:
    restore_import_path(configuration)
    # Only accounts need a store here, so a replay of files creates none for anything else.
    if store is None and not configuration.tables.accounts:
        store = Store(":memory:")
    agent = build_agent(configuration, store=store)
    for source in group:
        try:
            inspect_agent(agent).skills.choose(source.saved.result.forced_skill, "")
        except ConfigError as error:
            raise ConfigError(f"{one_line(source.name)}: {error}") from None
    return agent


class _Replays:
    """Runs the replays, prints each in its turn, and works out the exit status."""

    def __init__(self, arguments: argparse.Namespace, output: Output) -> None:
        self.done: list[ReplayComparison] = []
        self.is_stopped = False
        self._arguments, self._output = arguments, output
        self._statuses: set[Status] = set()
        self._failures_in_a_row = 0

    def stop(self, status: Status) -> None:
        self.is_stopped = True
        self._statuses.add(status)

    def status(self) -> Status:
        counts = {"any": ("answer", "calls", "stop_reason"), "calls": ("calls", "stop_reason")}
        wanted = counts.get(self._arguments.fail_on_change, ())
        if any(what in wanted for it in self.done for what in it.changed):
            self._statuses.add(Status.LIMIT)
        worst_first = Status.INTERRUPTED, Status.USAGE, Status.FAILED, Status.LIMIT
        return next((it for it in worst_first if it in self._statuses), Status.ANSWERED)

    async def run(self, driver: Driver, group: list[Source]) -> int:
        waiting, printed = enumerate(group), 0
        finished: dict[int, ReplayComparison | None] = {}

        async def work() -> None:
            nonlocal printed
            for index, source in waiting:
                if self.is_stopped or driver.is_interrupted:
                    return
                finished[index] = await self._replay(driver, source)
                while printed in finished:
                    if comparison := finished.pop(printed):
                        self._print(comparison, group[printed])
                    printed += 1

        # Replays beyond what the model takes would spend their timeouts waiting for it.
        most = driver.inspection.calls_at_once()
        wanted = self._arguments.concurrency or most or _CONCURRENCY
        async with open_plain_nursery() as nursery:
            for _ in range(min(wanted, most or wanted, len(group))):
                nursery.start_soon(work)
        return Status.ANSWERED

    async def _replay(self, driver: Driver, source: Source) -> ReplayComparison | None:
        arguments, options = self._arguments, options_from(self._arguments)
        log = StepLog(is_resumed=False) if arguments.verbose else None
        keywords: dict[str, Any] = {"on_event": combine_listeners(log, driver.tracing)}
        if arguments.workspace is not None:
            # The store may have come with the workspace, so its limits can only lower ours.
            limits = driver.inspection.preview(options).limits
            keywords["ceiling"] = BoundedExecutionOptions(**asdict(limits))
        try:
            replayed = await replay_saved(driver.agent, source.saved, options, keywords)
        except ConfigError as error:
            say(f"error: {source.name}: {error}")
            self._statuses.add(Status.USAGE)
            return None
        reason = replayed.result.stop_reason
        has_failed = reason in ("model_error", "store_error")
        self._failures_in_a_row = self._failures_in_a_row + 1 if has_failed else 0
        if has_failed:
            self._statuses.add(Status.FAILED)
        if self._failures_in_a_row >= _MOST_FAILURES:
            self.stop(Status.FAILED)
        elif reason == "account_exhausted":
            self.stop(Status.LIMIT)
        return compare(source.name, source.saved.result, replayed)

    def _print(self, comparison: ReplayComparison, source: Source) -> None:
        self.done.append(comparison)
        if self._arguments.json:
            self._output.json(comparison.as_json())
        else:
            asked = source.saved.asked
            request = asked.content if asked else last_request(source.saved.history)
            self._output.text("\n".join(lines_of(comparison, request)))
