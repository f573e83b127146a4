"""Hold a conversation, with the limits applied to each turn.

Ctrl-C stops a turn, Ctrl-D leaves, and /help lists the commands. With piped input
it reads a turn a line.

exit status: 0 left, 2 bad usage or configuration, 5 the conversation is in use,
130 interrupted; with piped input also 1 if the last turn had a model or store
error, and 4 if a turn paused for approval

examples:
  hercules-trio chat --tool read_file --mcp-config .cursor/mcp.json
  hercules-trio chat --continue
"""

import argparse

import trio

from ..config._build import build_agent
from ..config._store import build_store, is_absent
from ._console import Output, log_to_stderr, say
from ._driver import Driver
from ._flags import add_agent_flags, configuration_from
from ._remembered import to_remember, with_remembered
from ._saved import Conversation
from ._stores import existing_store
from ._terminal import can_ask


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--continue",
        dest="follows",
        nargs="?",
        const=True,
        metavar="ID",
        help="pick up the last conversation, or go on from any stored run, with its flags",
    )
    add("--skill", metavar="NAME", help="force a skill for every turn")
    add("--drop-skill", action="store_true", help="do not keep the skill that was forced before")
    add("--no-progress", action="store_true", help="print plain lines, even on a terminal")
    add_agent_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    from ._chat_past import NO_PAST, read_past
    from ._chat_session import Session

    log_to_stderr(verbose=arguments.verbose)
    output, configuration = Output(), configuration_from(arguments)
    store, follows, past = build_store(configuration), arguments.follows, NO_PAST
    if isinstance(follows, str) or (follows and arguments.store):
        store = existing_store(configuration)
    if not is_absent(configuration) and (follows or can_ask()):
        past = trio.run(read_past, store, configuration.tables.agent.name, follows)
    if follows and past.notes is None:
        say("note: there is no conversation to continue, so this is a new one")
    elif follows:
        arguments = with_remembered(arguments, past.notes)
        configuration = configuration_from(arguments)
    if past.last and past.last.pending and not can_ask():
        say(f"note: {past.last.run_id} waits for approval, and a new message cancels it")
    agent = build_agent(configuration, store=store)
    skills = agent.inventory.skills
    if past.last and arguments.skill is None and not arguments.drop_skill:
        arguments.skill = Conversation.of_run(past.last, past.notes or {}).skill_in_force(
            "", skills
        )
    agent.save_with_runs(to_remember(arguments) | {"skill": arguments.skill})
    # This finds a wrong name before the model has taken its time to start.
    skills.choose(arguments.skill, "")
    session = Session(Driver(agent, arguments, output), arguments, output, past)
    return session.hold()
