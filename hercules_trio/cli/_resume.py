"""The `resume` command: continues one stored run, or with `--all` every interrupted run.

It reads a run before it builds the agent, because the run's saved flags and folder decide which
agent to build (see `_saved_flags.py`).
"""

import argparse
from collections.abc import Iterator, Mapping
from contextlib import aclosing, contextmanager
from functools import partial
from typing import Any

import msgspec
import trio

from .._agent.agent import Agent
from .._agent.resumable import check_saved_limits
from .._store.saved import SavedRun
from .._store.store import Store
from .._tool.tool import Answer, Decision, Deny
from .._types.details import RunInfo
from .._types.errors import RunInUse
from .._types.result import PendingCall, Result
from .._util.errors import ConfigError
from .._util.text import encodable
from ..config._build import build_agent
from ..config._file import Configuration
from ..events import Listener
from ._approval import local_user
from ._console import Output, Status, log_to_stderr, say
from ._driver import Driver, may_call_model
from ._events_file import events_file
from ._flags import check_overwrites_no_input, configuration_from, has_fleet, pairs_from
from ._imports import preload_mcp, restore_import_path
from ._report import check_report_flags
from ._saved_flags import note_flags_the_fleet_ignores, restore_flags
from ._stores import existing_store, pages_of, read_run, store_to_list

# The word that stands for every pending call in `--approve` and `--deny`.
_ALL = "all"


def main(arguments: argparse.Namespace) -> int:
    log_to_stderr(verbose=arguments.verbose)
    asked = _decisions_asked(arguments)
    if arguments.all and (arguments.run_id is not None or asked or arguments.save is not None):
        raise ConfigError("--all takes no run id, --approve, --answer, --deny or --save")
    if arguments.wait and (arguments.all or asked or arguments.detach):
        raise ConfigError("--wait takes no --all, --approve, --answer, --deny or --detach")
    if not arguments.all and arguments.run_id is None:
        raise ConfigError("give the id of a run, or --all; `hercules-trio runs` lists them")
    check_report_flags(arguments)
    output, configuration = Output(), configuration_from(arguments)
    for out in (arguments.save, arguments.events):
        check_overwrites_no_input(out, arguments, configuration)
    in_fleet = has_fleet(configuration, arguments)

    if arguments.all:
        store = store_to_list(configuration, must_exist=arguments.store is not None)
        return _resume_all(store, configuration, arguments, output)

    store = existing_store(configuration)
    saved, is_in_use = trio.run(_read, store, arguments.run_id, asked, in_fleet)
    preload_mcp(configuration)
    earlier = saved.result()
    decisions = _for_pending(asked, earlier.pending)
    may_act = saved.row.stored_status != "finished"
    if asked.get(_ALL) is True and not may_act:
        # The run is finished, so no call is pending. Pass on the calls that were never decided, so
        # that the agent refuses them and the user does not believe that they were approved.
        approvals = saved.tree.approvals.items()
        missed = (name for name, it in approvals if it.decided is None and it.kind == "approval")
        decisions = dict.fromkeys(missed, True) | decisions
    if asked and not decisions:
        what = "needs approval" if earlier.pending else "is pending"
        say(f"note: no call {what}, so nothing was decided")
    needs_model = may_act and not is_in_use and may_call_model(earlier, decisions)
    notes = saved.request().notes
    with (
        _agent_for(notes, store, arguments, may_act=may_act, starts_model=needs_model) as agent,
        events_file(arguments.events, appends=True) as events,
    ):
        driver = Driver(agent, arguments, output)
        driver.events = events
        return driver.drive(partial(_resume, saved, decisions, driver, only_waits=arguments.wait))


async def _read(
    store: Store, run_id: str, asked: Mapping[str, Decision], in_fleet: bool
) -> tuple[SavedRun, bool]:
    """Read the run, and say whether another process has it. It can still be given answers then."""
    async with store:
        try:
            return await read_run(store, run_id, even_in_use=in_fleet), False
        except RunInUse:
            if not asked or _ALL in asked or True in asked.values():
                raise
        return await read_run(store, run_id, even_in_use=True), True


def _decisions_asked(arguments: argparse.Namespace) -> dict[str, Decision]:
    """Turn `--approve`, `--answer`, `--deny` and `--reason` into decisions by call id or `all`."""
    denied, reasons = arguments.deny, arguments.reason
    if reasons and not (denied and len(reasons) in (1, len(denied))):
        raise ConfigError("--reason goes with --deny: give one for all denials, or one for each")
    if both := set(arguments.approve) & set(denied):
        raise ConfigError(f"{min(both)[:80]!r} is given to both --approve and --deny")
    asked: dict[str, Decision] = dict.fromkeys(arguments.approve, True)
    for index, name in enumerate(denied):
        asked[name] = Deny(reasons[index % len(reasons)]) if reasons else False
    for name, text in pairs_from("--answer", arguments.answer, "CALL=TEXT").items():
        if name == _ALL:
            raise ConfigError("--answer takes the id of one call, and not all; `runs` lists them")
        if name in asked:
            raise ConfigError(f"{name[:80]!r} is given to --answer, and to --approve or --deny")
        if encodable(text) != text:
            raise ConfigError(f"the answer to {name[:80]!r} is not UTF-8")
        asked[name] = Answer(text)
    return asked


def _for_pending(asked: dict[str, Decision], pending: list[PendingCall]) -> dict[str, Decision]:
    """Expand `all` to the pending calls. A call that is named keeps its own decision.

    A call that waits for an answer can be denied, but there is nothing in it to approve.
    """
    named = {name: decision for name, decision in asked.items() if name != _ALL}
    meant = (call for call in pending if call.kind == "approval" or asked.get(_ALL) is not True)
    return {call.id: asked[_ALL] for call in meant if _ALL in asked} | named


@contextmanager
def _agent_for(
    notes: dict[str, Any] | None,
    store: Store,
    arguments: argparse.Namespace,
    *,
    may_act: bool,
    starts_model: bool,
) -> Iterator[Agent[Any]]:
    """Yield the agent that a run was started with, and work in the run's folder meanwhile."""
    with restore_flags(arguments, notes, may_act=may_act) as restored:
        configuration = configuration_from(restored)
        check_overwrites_no_input(restored.save, restored, configuration)
        in_fleet = has_fleet(configuration, arguments)
        if in_fleet:
            note_flags_the_fleet_ignores(restored, notes)
        restore_import_path(configuration)
        yield build_agent(
            configuration,
            store=store,
            starts_model=starts_model and not in_fleet,
            joins_fleet=in_fleet,
        )


async def _resume(
    saved: SavedRun, decisions: Mapping[str, Decision], driver: Driver, *, only_waits: bool = False
) -> int:
    # Without its tool, an approved call could only fail, and the approval would be wasted.
    known = driver.inspection.tool_names()
    approving = {name for name, decision in decisions.items() if decision is True}
    if missing := saved.tools_approved(approving) - known:
        raise ConfigError(
            f"this agent has no tool {min(missing)!r} for an approved call; give its --config, "
            "--tool or --mcp-config, resume the run where it began, deny the call, or cancel it"
        )
    schema = saved.request().output_schema
    agent, run_id, flags = driver.agent, saved.row.run_id, driver.arguments
    setup = driver.inspection.preview()
    check_saved_limits(saved, setup.limits, setup.store or "", flags.workspace)

    async def start(*, on_event: Listener | None) -> Result[Any]:
        if only_waits:
            return await agent.wait_for(run_id, output_type=schema)
        return await agent.resume(
            run_id,
            decisions,
            decided_by=local_user(),
            output_type=schema,
            on_event=on_event,
            wait=not flags.detach,
        )

    has_answers = bool(decisions) and not approving
    return await driver.request(start, saved.result(), schema=schema, has_answers=has_answers)


def _resume_all(
    store: Store,
    configuration: Configuration,
    arguments: argparse.Namespace,
    output: Output,
) -> int:
    """Resume each interrupted run. A failure stops no other run, and the first sets the status."""
    statuses: list[int] = []
    groups = trio.run(_find_interrupted, store, configuration, statuses)
    if not groups and not statuses:
        say("note: this agent has no interrupted run")
    for encoded, run_ids in groups.items():
        notes = msgspec.json.decode(encoded)
        with (
            _collecting_errors(statuses),
            _agent_for(notes, store, arguments, may_act=True, starts_model=True) as agent,
            events_file(arguments.events, appends=True) as events,
        ):
            driver = Driver(agent, arguments, output)
            driver.events = events
            driver.drive(partial(_resume_each, store, run_ids, statuses, driver))
            if driver.is_interrupted:
                return Status.INTERRUPTED
    failures = [status for status in statuses if status not in (Status.ANSWERED, Status.PAUSED)]
    return failures[0] if failures else max(statuses, default=Status.ANSWERED)


async def _find_interrupted(
    store: Store, configuration: Configuration, statuses: list[int]
) -> dict[bytes, list[str]]:
    """Return the run ids, oldest first, grouped by their encoded notes. A group shares an agent."""
    groups: dict[bytes, list[str]] = {}
    found: list[RunInfo] = []
    # The process that queued a run may have died before it submitted the run to Temporal.
    wanted = ["interrupted", "queued"] if configuration.tables.temporal else ["interrupted"]
    makes_deps = configuration.tables.temporal or configuration.tables.agent.deps_from
    async with store:
        for status in wanted:
            async with aclosing(pages_of(store, status)) as pages:
                found += [run async for page in pages for run in page]
        ours = [run for run in found if run.agent == configuration.tables.agent.name]
        for run_id in [run.run_id for run in sorted(ours, key=lambda run: run.number)]:
            with _collecting_errors(statuses):
                request = (await read_run(store, run_id, even_in_use=True)).request()
                if request.own_tools or (request.has_deps and not makes_deps):
                    what = "tools of its own" if request.own_tools else "deps"
                    say(f"note: {run_id!r} is left for the program that gave it {what}")
                else:
                    groups.setdefault(msgspec.json.encode(request.notes), []).append(run_id)
    return groups


async def _resume_each(
    store: Store, run_ids: list[str], statuses: list[int], driver: Driver
) -> int:
    in_fleet = driver.inspection.fleet is not None
    is_submitted = in_fleet and not driver.arguments.detach
    if is_submitted:
        run_ids = await _submit_all(run_ids, statuses, driver)
    for run_id in run_ids:
        with _collecting_errors(statuses):
            saved = await read_run(store, run_id, even_in_use=in_fleet)
            if driver.is_interrupted:
                return Status.INTERRUPTED
            say(f"resuming {run_id!r}")
            statuses.append(await _resume(saved, {}, driver, only_waits=is_submitted))
    return Status.ANSWERED


async def _submit_all(run_ids: list[str], statuses: list[int], driver: Driver) -> list[str]:
    """Submit all the runs to the fleet before waiting for any. Return the ids that it accepted."""
    accepted = []
    for run_id in run_ids:
        if not driver.is_interrupted:
            with _collecting_errors(statuses):
                await driver.agent.resume(run_id, wait=False)
                accepted.append(run_id)
    return accepted


@contextmanager
def _collecting_errors(statuses: list[int]) -> Iterator[None]:
    """Report a problem with one run, and carry on. A run that is in use is not a failure."""
    try:
        yield
    except RunInUse as error:
        say(f"note: skipped, since {error}")
    except ConfigError as error:
        say(f"error: {error}")
        statuses.append(Status.USAGE)
