"""`hooks` and `deps_from` in the configuration, through each command that builds an agent."""

import asyncio
import json
import sys

import pytest

from hercules_trio import aio
from hercules_trio.config import load_agent
from tests.cli.projects import listed, paste, project, said
from tests.fixtures.processes import linux_only
from tests.support.provider import completion, failure, tool_call
from tests.support.terminal import UP

pytestmark = linux_only

CODE = """
import os, re
from hercules_trio import Deny, Hooks, LoopContext

def mask(text, ctx):
    if "forbidden" in text:
        return Deny("not here")
    if "crash" in text:
        raise ValueError(text)
    return re.sub("4111-1111", lambda _: f"[card {os.urandom(4).hex()}]", text)

hooks = Hooks(on_input=mask, on_observation=mask, on_reply=mask)

async def customer(metadata):
    return f"customer {metadata['user']}"

def who(ctx: LoopContext) -> str:
    return ctx.deps
"""
CARD = "4111-1111"
HOOKED = 'hooks = "guard:hooks"\ntools = ["ask_user"]'
WITH_DEPS = 'deps_from = "guard:customer"\ntools = ["guard:who"]'
WHO, DONE = completion(None, tool_call("who", {})), completion("Done.")
BATCH = "batch", "in.csv", "--prompt", "{text}", "--out", "out.jsonl", "--concurrency", 1


@pytest.fixture(autouse=True)
def code(tmp_path):
    (tmp_path / "guard.py").write_text(CODE)


def test_no_command_prints_or_saves_unhooked_text(provider, tmp_path):
    question = completion(None, tool_call("ask_user", {"question": "Card?"}))
    command = project(tmp_path, server := provider(question, completion(f"Is {CARD}.")), HOOKED)
    done = [command("run", CARD, "--run-id", "r", "--save", "a.json", "-v")]
    done.append(command("send", "r", f"also {CARD}"))
    done.append(paste(done[0].stderr, "--answer", tmp_path, CARD))
    done += [command("watch", "r", "--json"), command("run", f"crash {CARD}", "--save", "b.json")]
    assert [it.returncode for it in done] == [4, 0, 0, 0, 6]
    files = [*tmp_path.glob("*.json"), *(tmp_path / ".hercules").iterdir()]
    assert not any(CARD.encode() in file.read_bytes() for file in files)
    assert CARD not in str([(it.stdout, it.stderr) for it in done]) + str(server.bodies)
    assert str(said(server.bodies[1])).count("[card") == 3


def test_blocked_is_reported(provider, tmp_path):
    question = completion(None, tool_call("ask_user", {"question": "Card?"}))
    command = project(tmp_path, provider(DONE, question), HOOKED)
    blocked = command("run", "forbidden", "--run-id", "r")
    assert (blocked.returncode, "not here" in blocked.stderr) == (6, True)
    assert "Blocked by a hook" in command("show", "--run-id", "r").stdout
    assert len(listed(command, "--stop-reason", "blocked")) == 1
    chat = command("chat", input="forbidden\nfine\n")
    assert (chat.returncode, chat.stdout.endswith("Done.\n")) == (6, True)
    command("run", "go", "--run-id", "s")
    assert command("send", "s", "forbidden").returncode == 6


def test_the_editors_history_has_only_hooked_text(terminal, provider, tmp_path):
    project(tmp_path, provider(DONE), HOOKED)
    chat = terminal(None, "chat")
    chat.send(f"pay {CARD}")
    chat.shows("Done.*tokens")
    chat.send("forbidden")
    chat.shows("not here.*tokens")
    chat.ready()
    chat.type(UP)
    chat.shows(r"> pay \[card \w+\]$")


def test_a_batch_goes_on_although_its_hook_gives_another_text(provider, tmp_path):
    server = provider(DONE, failure(500, "down"), DONE)
    command = project(tmp_path, server, HOOKED)
    (tmp_path / "in.csv").write_text(f"text\na {CARD}\nb {CARD}\nforbidden\n")
    assert "1 model_error" in command(*BATCH).stderr
    again = command(*BATCH)
    assert (again.returncode, "2 answered, 1 blocked" in again.stderr) == (3, True)
    assert (len(server.bodies), said(server.bodies[1])) == (3, said(server.bodies[2]))
    assert CARD not in (tmp_path / "out.jsonl").read_text()


def test_a_batch_keeps_no_answers_from_before_a_hook(provider, tmp_path):
    (tmp_path / "in.csv").write_text("text\na\n")
    project(tmp_path, server := provider(completion(CARD)))(*BATCH)
    assert "hooks have changed" in project(tmp_path, server, HOOKED)(*BATCH).stderr


def test_deps_come_from_the_metadata_in_each_command(provider, tmp_path):
    server = provider(failure(500, "down"), WHO, DONE, WHO, DONE)
    command = project(tmp_path, server, WITH_DEPS)
    assert "deps_from: guard:customer" in command("check").stdout
    assert "deps_from raised KeyError" in command("run", "go").stderr
    assert command("run", "go", "--run-id", "r", "--metadata", "user=7").returncode == 1
    assert command("resume", "--all").stdout == "Done.\n"
    (tmp_path / "in.csv").write_text("text\na\n")
    assert command(*BATCH, "--metadata", "user=8").returncode == 0
    assert [said(body)[-1] for body in server.bodies[2::2]] == ["customer 7", "customer 8"]
    command(*BATCH, "--metadata", "user=9")
    row = json.loads((tmp_path / "out.jsonl").read_text())
    assert row["run_id"] == listed(command, "--where", "user=9")[0]["run_id"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('hooks = "guard:mask"', "must be a Hooks"),
        ('deps_from = "guard:hooks"', "is not a function"),
        ('on_input = "guard:mask"', "did you mean 'hooks'"),
    ],
)
def test_check_names_a_mistake(provider, tmp_path, line, cause):
    done = project(tmp_path, provider(), line)("check")
    assert (done.returncode, cause in done.stderr) == (2, True)


def test_an_asyncio_agent_gets_both(provider, tmp_path, monkeypatch, request):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    request.addfinalizer(lambda: sys.modules.pop("guard", None))
    project(tmp_path, server := provider(WHO, DONE), f'{WITH_DEPS}\nhooks = "guard:hooks"')

    async def ask():
        async with load_agent(tmp_path / "hercules.toml", into=aio.Agent) as agent:
            await agent.handle(CARD, metadata={"user": "7"})

    asyncio.run(ask())
    sent = said(server.bodies[1])
    assert (sent[0][:5], sent[-1]) == ("[card", "customer 7")
