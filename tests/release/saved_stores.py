"""Stores, batches and cassettes that the release saves, and the tests that they go on whole.

The release check uses this file as it does `saved_files.py`.
"""

import csv
import json
import shutil
from contextlib import closing
from pathlib import Path

import msgspec
import pytest
import trio
from provider import HANG, Provider, completion, failure, tool_call
from samples import picture
from support import add, command_line, nap, observations
from test_saved_files import assert_whole

from hercules_trio import Agent, ModelReply, Skill, Store, tool
from hercules_trio import BoundedExecutionOptions as Options
from hercules_trio.testing import Cassette, ScriptedModel, call

FOLDER = Path(__file__).parent.parent / "stored"
PAY = completion(None, tool_call("pay", {"order": 7}))
TOOLS = """
def pay(order: int, euros: int = 500) -> str:
    "Pay for an order."
    with open("paid", "a") as file:
        file.write(f"{order}:{euros} ")
    return "paid"
"""
CONFIGURATION = """
[agent]
tools = ["mine:pay"]
needs_approval = ["pay"]
mcp_config = "servers.json"
[model]
max_retries = 0
"""
# For each batch: its input, its flags, and what the model replies to its rows.
BATCHES = {
    "labels.csv": (
        "id,text\n007,good\n008,Müller\n009,pay\n010,down\n",
        ["--prompt", "Label: {text}", "--schema", "schema.json"],
        [completion('{"n": 1}'), completion('I say {"n": 2} today.'), PAY, failure(500, "down")],
    ),
    "lines.jsonl": (
        json.dumps(
            {
                "custom_id": "a",
                "body": {
                    "model": "another",
                    "temperature": 0,
                    "messages": [
                        {"role": "system", "content": "Be brief."},
                        {"role": "user", "content": "Hi."},
                    ],
                },
            }
        ),
        [],
        [completion("Hello.")],
    ),
}


def command(*words, replies=(HANG,), cwd=FOLDER, **settings):
    """Gives the finished process, and what the model was sent."""
    with closing(Provider(*replies)) as server:
        flags = "--base-url", server.url, "--model", "m"
        return command_line(*words, *flags, cwd=cwd, **settings), server.bodies


def batch(name, replies):
    words = "batch", f"in-{name}", "--out", name, "--concurrency", 1, *BATCHES[name][1]
    return command(*words, replies=replies)


def library_agent(store, naps):
    @tool(repeatable=True)
    async def rest() -> str:
        """Rest."""
        return await nap(naps)

    def step(request):
        last = request.messages[-1].content
        if last in ("rest", "refund"):
            return call("rest") if last == "rest" else call("add", a=1, b=2)
        return ModelReply(f"Seen {last}.")

    skills = [Skill("closed", allowed_tools=[], offered=False)]
    model = ScriptedModel([step])
    return Agent(model, [add, rest], store=store, needs_approval=["add"], skills=skills)


async def save_library_runs():
    async with library_agent(store := Store(FOLDER / "library.db"), naps=600) as agent:
        await agent.handle("this", run_id="picture", attachments=[picture()], instructions="Look.")
        await agent.handle("refund", run_id="paused", after="picture")
        await agent.handle("this", run_id="forced", skill="closed")
        await agent.handle("rest", Options(timeout_seconds=0.5), run_id="timeout")
        with trio.move_on_after(0.5):
            await agent.handle("rest", run_id="interrupted")
        return {run.run_id: await store.result(run.run_id) for run in await store.runs()}


async def with_cassette(model):
    """Its prompts have a sub-agent's stop, a repaired call and the schemas of tools."""
    helper = Agent(ScriptedModel([call("add", a=1, b=2)]), [add], name="helper")
    tools = [add, helper.as_tool(options=Options(max_iterations=1))]
    async with Agent(Cassette(FOLDER / "cassette.json", model), tools) as it:
        return await it.handle("go")


def save():
    FOLDER.mkdir()
    for name, text in {
        "mine.py": TOOLS,
        "hercules.toml": CONFIGURATION,
        "servers.json": '{"mcpServers": {"off": {"disabled": true}}}',
        "schema.json": '{"type": "object", "required": ["n"]}',
        **{f"in-{name}": text for name, (text, _, _) in BATCHES.items()},
    }.items():
        (FOLDER / name).write_text(text, "utf-8")
    done, _ = command("run", "Pay.", "--run-id", "r", "--mcp-config", "servers.json", replies=[PAY])
    assert done.returncode == 4, done.stderr
    assert command("chat", input="One.\n", replies=[completion("Two.")])[0].returncode == 0
    for name, (_, _, replies) in BATCHES.items():
        done, sent = batch(name, replies)
        assert len(sent) >= len(replies), done.stderr
    (FOLDER / "results.json").write_bytes(msgspec.json.encode(trio.run(save_library_runs)))
    script = [[call("helper", task="Add."), call("add", a="1", b=2)], "Recorded."]
    assert trio.run(with_cassette, ScriptedModel(script)).complete


@pytest.fixture
def store(tmp_path):
    return Store(shutil.copy(FOLDER / "library.db", tmp_path))


async def test_each_stored_result_is_whole(store):
    for run_id, saved in json.loads((FOLDER / "results.json").read_bytes()).items():
        result = await store.result(run_id)
        assert (result.detail or result.answer) == saved.pop("answer")
        assert bool(result.detail) == (result.stop_reason != "answered")
        assert_whole(result, saved)


async def test_stored_runs_go_on(store):
    async with library_agent(store, naps=0) as agent:
        again = await agent.handle(
            "this", run_id="picture", attachments=[picture()], instructions="Look."
        )
        assert again == await store.result("picture")
        [pending] = (await agent.handle("refund", run_id="paused", after="picture")).pending
        approved = await agent.resume("paused", {pending.id: True})
        assert (approved.answer, approved.messages[0].attachments) == ("Seen 3.", (picture(),))
        assert observations(await agent.resume("interrupted")) == ["rested"]
        assert (await agent.handle("refund", after="forced")).skill == "closed"


def test_the_commands_go_on_and_pay_for_no_row_again():
    """One test, since they share a store and a folder."""
    done, _ = command("resume", "r", "--approve", "all", replies=[completion("Paid.")])
    assert (done.returncode, (FOLDER / "paid").read_text()) == (0, "7:500 "), done.stderr

    done, [body] = command("chat", "--continue", input="Three.\n", replies=[completion("Four.")])
    assert [message["content"] for message in body["messages"][1:]] == ["One.", "Two.", "Three."]

    done, sent = batch("lines.jsonl", [HANG])
    assert (done.returncode, sent) == (0, []), done.stderr
    assert json.loads((FOLDER / "lines.jsonl").read_bytes())["answer"] == "Hello."

    done, [body] = batch("labels.csv", [completion('{"n": 4}')])
    assert (done.returncode, body["messages"][-1]["content"]) == (4, "Label: down")
    with (FOLDER / "labels.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [(row["stop_reason"], row["n"]) for row in csv.DictReader(file)]
    assert rows == [("answered", "1"), ("answered", "2"), ("paused", ""), ("answered", "4")]
    assert list(FOLDER.glob("*.1.*")) == []


async def test_a_cassette_replays():
    assert (await with_cassette(ScriptedModel(["Not recorded."]))).answer == "Recorded."


if __name__ == "__main__":
    save()
