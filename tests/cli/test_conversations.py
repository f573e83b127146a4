"""Conversations, metadata, `runs` and `delete`, and chats that earlier releases stored."""

import shlex
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
import trio

from hercules_trio import Agent, Store
from hercules_trio.testing import ScriptedModel
from tests.cli.projects import listed, paste, project, said
from tests.fixtures.processes import linux_only
from tests.support.commands import COMMAND
from tests.support.provider import HANG, completion, tool_call

pytestmark = linux_only

SUM = completion(None, tool_call("calculator", {"expression": "6 * 7"}))


def test_turns_are_stored_found_and_deleted(provider, tmp_path):
    command = project(tmp_path, server := provider(completion("One."), completion("Two.")))
    command("run", "marmalade", "--conversation", "c", "--metadata", "user=a=b")
    command("run", "more", "--conversation", "c", "--allowed-tools", "")
    command("run", "other", "--conversation", "d", "--metadata", "user=z", "--max-total-tokens", 0)
    assert said(server.bodies[1]) == ["marmalade", "One.", "more"]
    assert ["tools" in body for body in server.bodies] == [True, False]
    changed = command("run", "x", "--conversation", "c", "--metadata", "user=z")
    assert (changed.returncode, "another value" in changed.stderr) == (2, True)

    second, first = listed(command, "--where", "user=a=b", "--since", "1h")
    assert (second["conversation"], second["metadata"]) == ("c", {"user": "a=b"})
    assert len(listed(command, "--stop-reason", "max_total_tokens", "--conversation", "d")) == 1
    assert listed(command, "--since", "2999-01-01") == []
    assert command("runs").stdout.splitlines()[1].split()[-3:] == ["max_total_tokens", "d", "other"]

    assert "continues it" in command("delete", first["run_id"]).stderr
    assert command("delete", "--where", "user=a=b").stdout == "Deleted 2 runs.\n"
    assert not any(b"marmalade" in it.read_bytes() for it in (tmp_path / ".hercules").iterdir())
    assert command("delete", "--conversation", "d", "--json").stdout == '{"deleted":1}\n'
    assert command("delete", "gone").stdout == "Deleted 0 runs.\n"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run a --metadata private", "--metadata takes KEY=VALUE"),
        ("run a --metadata k=1 --metadata k=private", "two values for 'k'"),
        ("run a --conversation ''", "a conversation's id"),
        ("run a --allowed-tools calculater", "did you mean 'calculator'"),
        ("delete", "give either"),
        ("delete r --where a=b", "give either"),
        ("delete r", "there is no store"),
        ("runs --prune 0 --where a=b", "--prune takes no --where"),
        ("runs --since 3", "--since takes"),
        ("runs --stop-reason block", "did you mean 'blocked'"),
        ("resume r --answer private", "--answer takes CALL=TEXT"),
        ("resume r --answer c=1 --deny c", "given to --answer"),
        ("send r two words", "quote the text"),
        ("watch r --after 1", "--after goes with --json"),
    ],
)
def test_a_mistake_is_named(provider, tmp_path, line, cause):
    done = project(tmp_path, server := provider())(*shlex.split(line))
    assert (done.returncode, server.bodies) == (2, [])
    assert cause in done.stderr and "private" not in done.stderr


def test_a_busy_conversation_says_what_to_type(provider, tmp_path):
    server = provider(SUM, completion("42."), HANG)
    command = project(tmp_path, server, 'needs_approval = ["calculator"]')
    assert command("run", "a", "--conversation", "c").returncode == 4
    busy = command("run", "b", "--conversation", "c")
    assert (busy.returncode, "is paused" in busy.stderr) == (5, True)
    assert paste(busy.stderr, "--approve", tmp_path).stdout == "42.\n"

    server.asked.clear()
    with subprocess.Popen([*COMMAND, "run", "b", "--conversation", "c"], cwd=tmp_path) as running:
        assert server.asked.wait(30)
        busy = command("run", "c", "--conversation", "c")
        assert paste(busy.stderr, " cancel ", tmp_path).returncode == 0
    assert (busy.returncode, " watch " in busy.stderr, running.returncode) == (5, True, 130)


async def add_turn(folder, conversation):
    store = Store(folder / ".hercules/runs.db")
    async with Agent(ScriptedModel(["Program."]), store=store) as agent:
        await agent.handle("p", conversation=conversation)


def test_a_chat_notices_what_others_add_and_delete(terminal, provider, tmp_path):
    server = provider(*map(completion, ["One.", "Two.", "Three.", "Four.", "Five."]))
    command = project(tmp_path, server)
    chat = terminal(None, "chat", "--metadata", "user=u")
    chat.send("a")
    chat.shows("One.*tokens")
    name = listed(command)[0]["run_id"]
    command("run", "b", "--conversation", name)
    trio.run(add_turn, tmp_path, name)
    chat.send("c")
    chat.shows("> b.*Two.*> p.*Program.*another program has added 2 turns")
    chat.send("c")
    chat.shows("Three.*tokens")
    trio.run(add_turn, tmp_path, name)
    command("chat", "--continue", input="d\n")
    assert said(server.bodies[-1])[::2] == ["a", "b", "p", "c", "p", "d"]

    assert command("delete", "--where", "user=u").stdout == "Deleted 6 runs.\n"
    chat.send("e")
    chat.shows("has been deleted")
    chat.send("e")
    chat.shows("Five")
    assert said(server.bodies[-1]) == ["e"]


def test_a_message_that_the_store_did_not_take_is_not_lost(terminal, provider, tmp_path):
    project(tmp_path, server := provider(completion("One."), completion("Two.")))
    chat = terminal(None, "chat", "--timeout", 3)
    chat.send("a")
    chat.shows("One.*tokens")
    with closing(sqlite3.connect(tmp_path / ".hercules/runs.db")) as database:
        database.execute("BEGIN IMMEDIATE")
        chat.send("b")
        chat.shows("the store failed.*tokens")
    chat.send("/continue")
    chat.shows("Two")
    assert said(server.bodies[-1]) == ["a", "One.", "b"]


def test_a_chat_joins_a_conversation_or_branches_from_it(provider, tmp_path):
    command = project(tmp_path, server := provider(completion("Yes.")))
    flags = "--conversation", "c", "--metadata", "user=u", "--allowed-tools", ""
    command("run", "a", "--run-id", "r", *flags)
    command("chat", "--continue", "r", input="b\n")
    assert "branch" in command("chat", "--continue", "r", input="x\ny\n").stderr
    assert said(server.bodies[-1])[::2] == ["a", "x", "y"]
    y, x, b, _ = runs = listed(command, "--where", "user=u")
    assert (y["conversation"], b["conversation"]) == (x["run_id"], "c")
    assert all(run["run_id"].startswith("chat-") for run in runs[:3])
    assert not any("tools" in body for body in server.bodies)


@pytest.mark.parametrize("version", [2, 3])
def test_a_chat_in_an_old_store_goes_on(provider, tmp_path, version):
    """The first `chat` wrote the store of version 2, and release 154ec69 that of version 3.

    One chat has the turns "a", "b" with a refused attachment, and "c". A later chat has "x", and
    then "sum", which waits for approval.
    """
    (tmp_path / ".hercules").mkdir()
    with closing(sqlite3.connect(tmp_path / ".hercules/runs.db")) as database:
        database.executescript(Path(__file__).with_name(f"chats_{version}.sql").read_text("utf-8"))
    command = project(tmp_path, server := provider(completion("New.")))
    assert command("chat", "--continue", input="y\n").stdout == "New.\n"
    sent = said(server.bodies[-1])
    assert (sent[:3], sent[-1]) == (["x", "Other.", "sum"], "y")
    y, paused, x, c, _, a = listed(command)
    assert (y["conversation"], paused["stop_reason"]) == (x["run_id"], "cancelled")

    assert "branch" not in command("chat", "--continue", c["run_id"], input="d\n").stderr
    assert said(server.bodies[-1]) == ["a", "One.", "c", "Two.", "d"]
    assert "branch" in command("chat", "--continue", a["run_id"], input="e\n").stderr
    assert said(server.bodies[-1]) == ["a", "One.", "e"]
