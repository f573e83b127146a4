"""Go on with a stored run, after a pause or an interruption.

Give it the flags for the model and tools that `run` had. The run keeps its
saved limits. With no decision, a paused run prints its pending calls again.

exit status: as for run

examples:
  hercules-trio resume ticket-7 --approve all
  hercules-trio resume ticket-7 --deny 1-3fa9c2 --reason "Too much."
  hercules-trio resume --all
"""

import argparse
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING, Any

import trio

from .._data.errors import ConfigError, RunInUse
from .._data.result import PendingCall, Result
from .._tool.policy import Decision, Deny
from ..config._build import build_agent
from ._console import Output, Status, log_to_stderr, say
from ._driver import Driver, may_call_the_model
from ._flags import add_agent_flags, configuration_from
from ._report import add_report_flags, check_report_flags
from ._stores import existing_store, pages_of, store_to_list

if TYPE_CHECKING:
    from .._durable.store import Store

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
        if not (run_ids := trio.run(_interrupted, store, configuration.tables.agent.name)):
            say("note: this agent has no interrupted run")
            return Status.ANSWERED
        agent = build_agent(configuration, store=store)
        return Driver(agent, arguments, output).drive(partial(_resume_each, store, run_ids))

    store = existing_store(configuration)
    earlier = trio.run(store.result, arguments.run_id)
    decisions = _for_pending(asked, earlier.pending)
    is_needed = may_call_the_model(earlier, decisions)
    agent = build_agent(configuration, store=store, starts_model=is_needed)
    return Driver(agent, arguments, output).drive(partial(_resume, earlier, decisions))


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


async def _resume(earlier: Result[Any], decisions: Mapping[str, Decision], driver: Driver) -> int:
    # A forgotten flag must not spend an approval on a call that can only fail.
    known = driver.agent.inventory.tool_names()
    for call in earlier.pending:
        if decisions.get(call.id) is True and call.name not in known:
            raise ConfigError(
                f"this agent has no tool {call.name!r} to run the call {call.id} with; "
                "give the --config and --tool that the run began with, or deny the call"
            )
    assert earlier.run_id is not None
    return await driver.request(partial(driver.agent.resume, earlier.run_id, decisions), earlier)


async def _interrupted(store: "Store", agent_name: str) -> list[str]:
    """The oldest first."""
    async with store, aclosing(pages_of(store, "interrupted")) as pages:
        found = [run.run_id async for page in pages for run in page if run.agent == agent_name]
    return found[::-1]


async def _resume_each(store: "Store", run_ids: Sequence[str], driver: Driver) -> int:
    """One that fails keeps no other from going on. The first failure gives the status."""
    statuses: list[int] = []
    for run_id in run_ids:
        say(f"resuming {run_id!r}")
        try:
            earlier = await store.result(run_id)
            if not driver.is_interrupted:
                statuses.append(await _resume(earlier, {}, driver))
        except RunInUse:
            say(f"note: another process has taken up {run_id!r}")
        except ConfigError as error:
            say(f"error: {error}")
            statuses.append(Status.USAGE)
        if driver.is_interrupted:
            return Status.INTERRUPTED
    failures = [status for status in statuses if status not in (Status.ANSWERED, Status.PAUSED)]
    return failures[0] if failures else max(statuses, default=Status.ANSWERED)
