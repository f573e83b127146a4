"""Conversations, waits, steering, watching and draining, in server processes that share a store."""

import contextlib
import json
import subprocess
import time

import jsonschema
import pytest

from tests.fixtures.processes import linux_only
from tests.support.commands import COMMAND
from tests.support.provider import HANG, completion, tool_call
from tests.support.serve_client import SCHEMA, SERVER_LINE

pytestmark = linux_only

CLIENT_LINE = jsonschema.Draft202012Validator(
    {"$defs": SCHEMA["$defs"], "$ref": "#/$defs/ClientLine"}
)
TOOLS = '''
import os, trio
from hercules_trio import LoopContext, Wait

async def work(ctx: LoopContext) -> str:
    """Note the call, and last until told to end."""
    with open("new", "w") as notes:
        notes.write(ctx.pending_id)
    os.rename("new", "started")
    while os.path.exists("hold"):
        await trio.sleep(0.01)
    return "worked"

async def book(ctx: LoopContext) -> Wait:
    """Do the same, and then wait."""
    await work(ctx)
    return Wait("the garage has to confirm")
'''


def obey(body):
    """Call the tool that the last message names, hang, or else list what the model was told."""
    said = [it["content"] for it in body["messages"] if it["role"] in ("user", "tool")]
    if said[-1].startswith("call "):
        return completion(None, tool_call(said[-1].split()[1], {}))
    told = "|".join(text.partition("\n\n")[0] for text in said)
    return HANG if said[-1] == "hang" else completion(told)


class Server:
    def __init__(self, process):
        self.process = process

    def send(self, *lines):
        for line in lines:
            CLIENT_LINE.validate(line := {"id": 1, **line})
            self.process.stdin.write(json.dumps(line) + "\n")
        self.process.stdin.flush()

    def read(self):
        SERVER_LINE.validate(line := json.loads(self.process.stdout.readline()))
        return line

    def ask(self, **line):
        self.send(line)
        return self.read()

    def watch(self, **fields):
        self.send({"type": "watch", **fields})
        events = []
        while (line := self.read())["type"] == "event":
            events.append(line["event"])
        return events, line

    def run_ids(self, **filters):
        return [run["run_id"] for run in self.ask(type="list_runs", **filters)["runs"]]

    def rest(self, status):
        """The last line for each id, once the server has exited."""
        lines = {line["id"]: line for line in map(json.loads, self.process.stdout)}
        assert (self.process.wait(30), self.process.stderr.read()) == (status, "")
        return lines


@pytest.fixture
def model(provider):
    return provider(obey)


@pytest.fixture
def serve(model, tmp_path):
    (tmp_path / "garage.py").write_text(TOOLS)
    (tmp_path / "hercules.toml").write_text("[serve]\ndrain_seconds = 60")
    command = [*COMMAND, "serve", "--base-url", model.url, "--model", "m", "--store", "runs.db"]
    command += "--tool", "garage:work", "--tool", "garage:book"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)

    def start(*flags):
        process = subprocess.Popen([*command, *flags], cwd=tmp_path, text=True, **pipes)
        stack.enter_context(process)
        stack.callback(process.kill)
        return Server(process)

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def held(tmp_path):
    """Keeps tools from returning until `release`."""

    class Held:
        def call_id(self):
            deadline = time.monotonic() + 30
            while not (tmp_path / "started").exists():
                assert time.monotonic() < deadline
                time.sleep(0.01)
            return (tmp_path / "started").read_text()

        def release(self):
            (tmp_path / "hold").unlink()

    (tmp_path / "hold").touch()
    return Held()


def wait_until_stopping(server):
    while server.ask(id="probe", type="resume", run_id="none")["type"] == "error":
        time.sleep(0.01)


def test_conversations_are_continued_listed_and_deleted(serve):
    first, second = serve(), serve()
    first.ask(input="a", run_id="a", conversation="c", metadata={"user": "u"})
    assert second.ask(input="b", run_id="b", conversation="c")["answer"] == "a|b"
    first.ask(input="hang", run_id="other", options={"timeout_seconds": 0.2})
    refusal = first.ask(input="x", conversation="c", metadata={"user": "v"})
    assert refusal["code"] == "cannot_start" and "run_id" not in refusal

    _, b, _ = first.ask(type="list_runs")["runs"]
    assert (b["conversation"], b["metadata"], b["stop_reason"]) == ("c", {"user": "u"}, "answered")
    assert first.run_ids(where={"user": "u"}) == first.run_ids(conversation="c") == ["b", "a"]
    assert first.run_ids(stop_reason="timeout") == first.run_ids(limit=1) == ["other"]
    assert first.run_ids(since=b["created_at"]) == ["other", "b"]
    assert (first.run_ids(before="b"), first.run_ids(status="paused")) == (["a"], [])
    for line, cause in [
        ({"type": "list_runs", "status": "pased"}, "did you mean 'paused'"),
        ({"type": "list_runs", "limit": 0}, "limit"),
        ({"type": "delete"}, "either"),
        ({"type": "delete", "where": {}}, "every run"),
        ({"type": "delete", "run_id": "a"}, "continues"),
        ({"type": "watch", "run_id": "none"}, "no run"),
        ({"type": "watch", "run_id": "a", "after": -1}, "after"),
        ({"type": "send", "run_id": "a", "input": " "}, "blank"),
    ]:
        error = first.ask(**line)
        assert error["code"] == "cannot_start" and cause in error["message"]
    assert second.ask(type="delete", where={"user": "u"})["count"] == 2
    assert first.run_ids() == ["other"]


def test_allowed_tools_narrow_what_the_model_is_offered(serve, model):
    server = serve()
    for names in (["book"], []):
        server.ask(input="a", allowed_tools=names)
        assert [it["function"]["name"] for it in model.bodies[-1].get("tools", [])] == names
    assert "did you mean 'book'" in server.ask(input="a", allowed_tools=["bok"])["message"]


def test_any_value_answers_a_wait_and_a_paused_turn_is_named(serve):
    first, second = serve(), serve()
    for number, (value, text) in enumerate([("9:00", "9:00"), ({"deny": 1}, '{"deny":1}')]):
        paused = first.ask(input="call book", conversation=str(number))
        (pending,), run_id = paused["pending"], paused["run_id"]
        assert (pending["kind"], pending["reason"]) == ("input", "the garage has to confirm")
        error = second.ask(input="b", conversation=str(number))
        assert (error["code"], error["run_id"], error["status"]) == ("run_in_use", run_id, "paused")
        decisions = {pending["id"]: {"answer": value}}
        result = second.ask(type="resume", run_id=run_id, decisions=decisions)
        assert result["answer"] == f"call book|{text}"
    for value in (None, False, "", 0):
        paused = first.ask(input="call book")
        decisions = {paused["pending"][0]["id"]: {"answer": value}}
        result = second.ask(type="resume", run_id=paused["run_id"], decisions=decisions)
        assert result["stop_reason"] == "answered" and "is_error" not in result["messages"][2]


def test_a_corrected_argument_may_be_named_answer(serve):
    server, tools = serve(), [{"name": "grade", "needs_approval": True, "parameters": {}}]
    tools[0]["parameters"] = {"type": "object", "properties": {"answer": {"type": "integer"}}}
    (pending,) = server.ask(input="call grade", run_id="r", tools=tools)["pending"]
    decisions = {pending["id"]: {"arguments": {"answer": 4}, "answer": None, "deny": None}}
    asked = server.ask(type="resume", run_id="r", decisions=decisions, tools=tools)
    assert (pending["kind"], asked["arguments"]) == ("approval", {"answer": 4})


@pytest.mark.parametrize("wait", [True, False])
def test_an_answer_for_a_running_run_is_kept(serve, held, wait):
    first, second = serve(), serve()
    first.send({"input": "call book", "run_id": "r"})
    decisions = {held.call_id(): {"answer": "early"}}
    error = second.ask(type="resume", run_id="r")
    assert (error["run_id"], error["status"]) == ("r", "running")
    result = second.ask(type="resume", run_id="r", decisions=decisions, wait=wait)
    assert result["stop_reason"] == "queued"
    # The run is not this server's, so it does not keep it from exiting.
    second.process.stdin.close()
    assert second.rest(0) == {}
    held.release()
    assert first.read()["answer"] == "call book|early"


def test_a_run_in_the_background_is_steered_and_watched_from_another_server(serve, held):
    first, second = serve("--max-in-flight", "1"), serve()
    assert first.ask(input="call work", run_id="r", wait=False)["stop_reason"] == "queued"
    held.call_id()
    first.send(*({"type": "send", "id": n, "run_id": "r", "input": str(n)} for n in range(9)))
    assert [first.read()["accepted"] for _ in range(9)] == [True] * 9
    assert second.ask(type="send", run_id="r", input="9")["accepted"]
    first.process.stdin.close()

    seen = [second.ask(type="watch", run_id="r")["event"]]
    second.send({"type": "cancel"})
    while (line := second.read())["type"] == "event":
        seen.append(line["event"])
    assert line["code"] == "cancelled"
    held.release()
    later, end = second.watch(run_id="r", after=seen[-1]["seq"])
    assert (end["type"], end["seq"]) == ("watch_ended", later[-1]["seq"])
    whole, _ = second.watch(run_id="r")
    assert [it["seq"] for it in seen + later] == [it["seq"] for it in whole]
    answer = second.ask(type="wait_for", run_id="r")["answer"]
    assert answer == "call work|worked|0|1|2|3|4|5|6|7|8|9"
    assert second.ask(type="send", run_id="r", input="late")["accepted"] is False
    assert first.rest(0) == {}


@pytest.mark.parametrize("wait", [True, False])
def test_a_request_and_its_watch_can_be_piped_in_together(serve, wait):
    server = serve()
    server.send(
        {"input": "a", "run_id": "r", "wait": wait},
        {"type": "watch", "id": 2, "run_id": "r"},
        {"type": "wait_for", "id": 3, "run_id": "r"},
    )
    server.process.stdin.close()
    lines = server.rest(0)
    assert (lines[2]["type"], lines[3]["answer"]) == ("watch_ended", "a")


@pytest.mark.parametrize("wait", [True, False])
def test_a_signal_lets_a_tool_finish_and_ends_the_watches(serve, held, model, wait):
    first = serve()
    first.send({"input": "call work", "run_id": "r", "wait": wait})
    assert wait or first.read()["stop_reason"] == "queued"
    held.call_id()
    first.process.terminate()
    wait_until_stopping(first)
    first.send({"type": "wait_for", "id": 3, "run_id": "r"})
    assert first.ask(type="watch", id=2, run_id="r")["type"] == "event"
    held.release()
    lines = first.rest(130)
    assert (lines[2]["code"], lines[3]["stop_reason"]) == ("cancelled", "cancelled")
    assert not wait or lines[1]["stop_reason"] == "cancelled"

    second = serve()
    assert (second.run_ids(status="interrupted"), len(model.bodies)) == (["r"], 1)
    assert second.ask(type="resume", run_id="r")["answer"] == "call work|worked"


def test_the_client_can_still_answer_its_tool_after_a_signal(serve):
    first, tools = serve(), [{"name": "pay"}]
    asked = first.ask(input="call pay", run_id="r", tools=tools)
    first.process.terminate()
    wait_until_stopping(first)
    result = first.ask(type="tool_result", call_id=asked["call_id"], output="paid")
    assert (result["stop_reason"], first.rest(130)) == ("cancelled", {})
    assert serve().ask(type="resume", run_id="r", tools=tools)["answer"] == "call pay|paid"
