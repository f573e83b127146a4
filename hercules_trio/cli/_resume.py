"""Go on with a stored run, after a pause or an interruption.

The run goes on in the folder where it began, with its own configuration and limits.
Flags for the model and tools are as `run` had them, unless they are given. With no
decision, a paused run asks on a terminal, and elsewhere prints its pending calls again.

exit status: as for run

examples:
  hercules-trio resume ticket-7 --approve all
  hercules-trio resume ticket-7 --deny 1-3fa9c2 --reason "Too much."
  hercules-trio resume --all
"""

import argparse
from functools import partial

import trio

from .._data.errors import ConfigError
from .._data.result import PendingCall
from .._tool.policy import Decision, Deny
from ._console import Output, log_to_stderr, say
from ._driver import Driver, may_call_the_model
from ._flags import add_agent_flags, configuration_from, has_fleet
from ._outputs import check_replaces_nothing
from ._report import add_report_flags, check_report_flags
from ._resume_all import resume_all
from ._resume_one import agent_for, resume
from ._stores import existing_store, store_to_list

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
    add("--wait", action="store_true", help="wait for a run that the fleet has, and decide nothing")
    add_report_flags(parser)
    add_agent_flags(parser, shows_limits=False)


def main(arguments: argparse.Namespace) -> int:
    log_to_stderr(verbose=arguments.verbose)
    asked = _decisions_asked(arguments)
    if arguments.all and (arguments.run_id is not None or asked or arguments.save is not None):
        raise ConfigError("--all takes no run id, --approve, --deny or --save")
    if arguments.wait and (arguments.all or asked or arguments.detach):
        raise ConfigError("--wait takes no --all, --approve, --deny or --detach")
    if not arguments.all and arguments.run_id is None:
        raise ConfigError("give the id of a run, or --all; `hercules-trio runs` lists them")
    check_report_flags(arguments)
    output, configuration = Output(), configuration_from(arguments)
    check_replaces_nothing(arguments.save, arguments, configuration)
    in_fleet = has_fleet(configuration, arguments)

    if arguments.all:
        store = store_to_list(configuration, must_exist=arguments.store is not None)
        return resume_all(store, configuration, arguments, output)

    store = existing_store(configuration)
    saved = trio.run(store.peek if in_fleet else store.saved, arguments.run_id)
    earlier = saved.result()
    decisions = _for_pending(asked, earlier.pending)
    may_act = saved.row.rest != "finished"
    if asked.get(_ALL) is True and not may_act:
        # The agent refuses these, so that nobody takes a cancelled call for approved.
        questions = saved.tree.questions.items()
        decisions = {name: True for name, it in questions if it.decided is None} | decisions
    if asked and not decisions:
        say("note: no call is pending, so nothing was decided")
    is_needed = may_act and may_call_the_model(earlier, decisions)
    notes = saved.request().notes
    with agent_for(notes, store, arguments, may_act=may_act, starts_model=is_needed) as agent:
        return Driver(agent, arguments, output).drive(
            partial(resume, saved, decisions, only_waits=arguments.wait)
        )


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
