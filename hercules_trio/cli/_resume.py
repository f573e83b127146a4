"""Go on with a stored run, after a pause or an interruption.

Flags for the model and tools are as `run` had them, unless they are given. The run
keeps its saved limits. With no decision, a paused run asks on a terminal, and
elsewhere prints its pending calls again.

exit status: as for run

examples:
  hercules-trio resume ticket-7 --approve all
  hercules-trio resume ticket-7 --deny 1-3fa9c2 --reason "Too much."
  hercules-trio resume --all
"""

import argparse
from collections.abc import Iterator, Mapping
from contextlib import aclosing, contextmanager
from functools import partial
from typing import TYPE_CHECKING

import msgspec
import trio

from .._data.errors import ConfigError, RunInUse
from .._data.result import PendingCall
from .._tool.policy import Decision, Deny
from ..config._build import build_agent
from ._console import Output, Status, log_to_stderr, say
from ._driver import Driver, may_call_the_model
from ._flags import add_agent_flags, configuration_from
from ._remembered import with_remembered
from ._report import add_report_flags, check_report_flags
from ._stores import existing_store, pages_of, store_to_list

if TYPE_CHECKING:
    from .._durable.saved import Saved
    from .._durable.store import InspectableStore

_ALL = "all"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run_id", nargs="?", metavar="ID")
    for flag, metavar, meaning in (
        ("--approve", "CALL", "let a pending call run; all is every call that is pending now"),
        ("--deny", "CALL", "refuse a pending call, or all"),
        ("--reason", "TEXT", "what the model is told: one for all denials, or one for each"),
    ):
        add(flag, action="append", default=[], metavar=metavar, help=meaning)
    add("--all", action="store_true", help="go on with every interrupted run of this agent")
    add_report_flags(parser)
    add_agent_flags(parser, shows_limits=False)


def main(arguments: argparse.Namespace) -> int:
    log_to_stderr(verbose=arguments.verbose)
    asked = _decisions_asked(arguments)
    if arguments.all and (arguments.run_id is not None or asked or arguments.save is not None):
        raise ConfigError("--all takes no run id, --approve, --deny or --save")
    if not arguments.all and arguments.run_id is None:
        raise ConfigError("give the id of a run, or --all; `hercules-trio runs` lists them")
    check_report_flags(arguments)
    output, configuration = Output(), configuration_from(arguments)

    if arguments.all:
        store = store_to_list(configuration, must_exist=arguments.store is not None)
        return _resume_all(store, configuration.tables.agent.name, arguments, output)

    store = existing_store(configuration)
    saved = trio.run(store.saved, arguments.run_id)
    earlier = saved.result()
    decisions = _for_pending(asked, earlier.pending)
    if asked and not decisions:
        say("note: no call is pending, so nothing was decided")
    configuration = configuration_from(with_remembered(arguments, saved.request().notes))
    is_needed = saved.row.rest != "finished" and may_call_the_model(earlier, decisions)
    agent = build_agent(configuration, store=store, starts_model=is_needed)
    return Driver(agent, arguments, output).drive(partial(_resume, saved, decisions))


def _decisions_asked(arguments: argparse.Namespace) -> dict[str, Decision]:
    denied, reasons = arguments.deny, arguments.reason
    if reasons and not (denied and len(reasons) in (1, len(denied))):
        raise ConfigError("--reason goes with --deny: give one for all denials, or one for each")
    if both := set(arguments.approve) & set(denied):
        raise ConfigError(f"{min(both)[:80]!r} is given to both --approve and --deny")
    asked: dict[str, Decision] = dict.fromkeys(arguments.approve, True)
    for index, name in enumerate(denied):
        asked[name] = Deny(reasons[index % len(reasons)]) if reasons else False
    return asked


def _for_pending(asked: dict[str, Decision], pending: list[PendingCall]) -> dict[str, Decision]:
    """`all` becomes the calls that are pending, except those with a decision of their own."""
    named = {name: decision for name, decision in asked.items() if name != _ALL}
    return {call.id: asked[_ALL] for call in pending if _ALL in asked} | named


async def _resume(saved: "Saved", decisions: Mapping[str, Decision], driver: Driver) -> int:
    # An approval must not be spent on a call that can only fail.
    known = driver.agent.inventory.tool_names()
    approving = {name for name, decision in decisions.items() if decision is True}
    if lacking := saved.tools_approved(approving) - known:
        raise ConfigError(
            f"this agent has no tool {min(lacking)!r} for an approved call; give its --config, "
            "--tool or --mcp-config, resume the run where it began, deny the call, or cancel it"
        )
    schema = saved.request().output_schema
    start = partial(driver.agent.resume, saved.row.run_id, decisions, output_type=schema)
    return await driver.request(start, saved.result(), schema=schema)


def _resume_all(
    store: "InspectableStore", agent_name: str, arguments: argparse.Namespace, output: Output
) -> int:
    """One that fails keeps no other from going on. The first failure gives the status."""
    statuses: list[int] = []
    groups = trio.run(_interrupted, store, agent_name, statuses)
    if not groups and not statuses:
        say("note: this agent has no interrupted run")
    for notes, run_ids in groups.items():
        with _reporting_to(statuses):
            flags = with_remembered(arguments, msgspec.json.decode(notes))
            driver = Driver(build_agent(configuration_from(flags), store=store), arguments, output)
            driver.drive(partial(_resume_each, store, run_ids, statuses))
            if driver.is_interrupted:
                return Status.INTERRUPTED
    failures = [status for status in statuses if status not in (Status.ANSWERED, Status.PAUSED)]
    return failures[0] if failures else max(statuses, default=Status.ANSWERED)


async def _interrupted(
    store: "InspectableStore", agent_name: str, statuses: list[int]
) -> dict[bytes, list[str]]:
    """The ids, the oldest first, by the flags that the runs remember. Those share an agent."""
    groups: dict[bytes, list[str]] = {}
    async with store, aclosing(pages_of(store, "interrupted")) as pages:
        found = [run.run_id async for page in pages for run in page if run.agent == agent_name]
        for run_id in reversed(found):
            with _reporting_to(statuses):
                request = (await store.saved(run_id)).request()
                if request.own_tools:
                    say(f"note: {run_id!r} is left for the program that gave it tools of its own")
                else:
                    groups.setdefault(msgspec.json.encode(request.notes), []).append(run_id)
    return groups


async def _resume_each(
    store: "InspectableStore", run_ids: list[str], statuses: list[int], driver: Driver
) -> int:
    for run_id in run_ids:
        with _reporting_to(statuses):
            saved = await store.saved(run_id)
            if driver.is_interrupted:
                return Status.INTERRUPTED
            say(f"resuming {run_id!r}")
            statuses.append(await _resume(saved, {}, driver))
    return Status.ANSWERED


@contextmanager
def _reporting_to(statuses: list[int]) -> Iterator[None]:
    try:
        yield
    except RunInUse as error:
        say(f"note: skipped, since {error}")
    except ConfigError as error:
        say(f"error: {error}")
        statuses.append(Status.USAGE)
