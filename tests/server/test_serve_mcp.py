"""`serve --mcp`, with the official SDK's client."""

import json
import os
import subprocess
import sys
import time

import pytest
import trio

from hercules_trio import Store
from hercules_trio.testing import call
from tests.fixtures.processes import linux_only
from tests.support.agents import agent_of
from tests.support.commands import COMMAND
from tests.support.provider import HANG, completion, tool_call

mcp = pytest.importorskip("mcp")


def command(server, *flags):
    return [*COMMAND, "serve", "--mcp", "--base-url", server.url, "--model", "m", *flags]


def started_by(command, folder):
    """The SDK passes on few variables unless told to, and `PYTHONPATH` is not among them."""
    program, *arguments = command
    return mcp.StdioServerParameters(
        command=program, args=arguments, cwd=folder, env=dict(os.environ)
    )


async def call_and_cancel(client, tool, server):
    server.asked.clear()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(client.call_tool, tool, {"task": "wait"})
        assert await trio.to_thread.run_sync(server.asked.wait, 30)
        nursery.cancel_scope.cancel()
    assert await trio.to_thread.run_sync(server.hung_up.wait, 30)


async def test_an_mcp_client_calls_the_agent_with_progress_and_cancellation(provider, tmp_path):
    (tmp_path / "hercules.toml").write_text('[agent]\nname = "maths"\nmax_tool_iterations = 1')
    sum = completion(None, tool_call("calculator", {"expression": "6 * 7"}))
    server = provider(sum, completion("It is 42."), HANG, sum)
    parameters = started_by(command(server), tmp_path)
    progress = []

    async def note(done, total, message):
        progress.append((done, message))

    with trio.fail_after(60), (tmp_path / "log").open("w") as log:
        async with mcp.Client(mcp.stdio_client(parameters, errlog=log)) as client:
            (tool,) = (await client.list_tools()).tools
            assert (tool.name, tool.input_schema["required"]) == ("maths", ["task"])

            reply = await client.call_tool("maths", {"task": "6 * 7?"}, progress_callback=note)
            assert (reply.content[0].text, reply.is_error) == ("It is 42.", False)
            assert reply.structured_content["usage"]["tool_calls"] == 1

            await call_and_cancel(client, "maths", server)

            reply = await client.call_tool("maths", {"task": "for ever"})
            assert reply.is_error and reply.structured_content["stop_reason"] == "max_iterations"
            reply = await client.call_tool("maths", {"question": "?"})
            assert reply.is_error and "`task`" in reply.content[0].text
            with pytest.raises(mcp.MCPError, match="did you mean 'maths'"):
                await client.call_tool("math", {"task": "?"})
    assert sorted(progress) == [(1, "model m"), (2, "tool calculator"), (3, "model m")]
    assert (tmp_path / "log").read_text() == ""


async def test_a_pause_is_reported_and_a_cancelled_call_is_finished(provider, tmp_path):
    (tmp_path / "hercules.toml").write_text('[agent]\nneeds_approval = ["calculator"]')
    server = provider(completion(None, tool_call("calculator", {"expression": "6 * 7"})), HANG)
    parameters = started_by(command(server, "--store", "runs.db"), tmp_path)

    with trio.fail_after(60), (tmp_path / "log").open("w") as log:
        async with mcp.Client(mcp.stdio_client(parameters, errlog=log)) as client:
            reply = await client.call_tool("agent", {"task": "6 * 7?"})
            (tool,) = (await client.list_tools()).tools
            assert list(tool.input_schema["properties"]) == ["task"]

            await call_and_cancel(client, "agent", server)
    cancelled, paused = await Store(tmp_path / "runs.db").runs()
    assert (cancelled.status, paused.status) == ("finished", "paused")
    reported, text = reply.structured_content, reply.content[0].text
    assert (reply.is_error, reported["run_id"]) == (True, paused.run_id)
    assert [call["id"] for call in reported["pending"]] == [paused.pending[0].id]
    assert paused.run_id in text and f'{paused.pending[0].id}: calculator {{"expression"' in text
    assert (tmp_path / "log").read_text() == ""


@linux_only
@pytest.mark.parametrize(("ending", "status"), [("signal", 130), ("end of input", 0)])
def test_stopping_answers_the_calls_that_are_open(provider, tmp_path, ending, status):
    server = provider(HANG)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    flags = "--max-line-bytes", "1000", "--max-in-flight", "1", "--store", "runs.db"
    flags += "--drain-seconds", "0.2"
    with subprocess.Popen(command(server, *flags), cwd=tmp_path, text=True, **pipes) as process:

        def send(method, params, **id):
            line = {"jsonrpc": "2.0", **id, "method": method, "params": params}
            print(json.dumps(line), file=process.stdin, flush=True)

        try:
            hello = {"capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
            send("initialize", {"protocolVersion": "2025-06-18", **hello}, id=0)
            assert "result" in json.loads(process.stdout.readline())
            send("notifications/initialized", {})
            for id, task in enumerate(["runs", "queues", "x" * 2000], 1):
                send("tools/call", {"name": "agent", "arguments": {"task": task}}, id=id)
            refusal = json.loads(process.stdout.readline())
            assert refusal["id"] == 3 and "max_line_bytes" in refusal["error"]["message"]
            assert server.asked.wait(30)
            process.terminate() if ending == "signal" else process.stdin.close()
            assert process.wait(30) == status
        finally:
            process.kill()
        replies = [json.loads(line) for line in process.stdout]
        assert sorted(reply["id"] for reply in replies) == [1, 2]
        assert all("cancelled" in json.dumps(reply["result"]) for reply in replies)
        assert process.stderr.read() == ""
    assert [run.status for run in trio.run(Store(tmp_path / "runs.db").runs)] == ["interrupted"]


async def test_a_configured_account_caps_the_calls_together(provider, tmp_path):
    (tmp_path / "hercules.toml").write_text(
        "[accounts.job]\nmax_cost_usd = 0.01\n"
        "[model]\nprices = { input = 0, output = 100 }\nmax_output_tokens = 100"
    )
    server = provider(completion("done", usage=(10, 100)))

    with trio.fail_after(60), (tmp_path / "log").open("w") as log:
        transport = mcp.stdio_client(started_by(command(server), tmp_path), errlog=log)
        async with mcp.Client(transport) as client:
            replies = [await client.call_tool("agent", {"task": "go"}) for _ in range(2)]
    endings = [(reply.structured_content["stop_reason"], reply.is_error) for reply in replies]
    assert endings == [("answered", False), ("account_exhausted", True)]
    assert len(server.bodies) == 1


async def test_progress_goes_on_through_a_long_step(autojump_clock):
    from hercules_trio.server._mcp import Progress

    sent = []

    async def send(number, message):
        sent.append((trio.current_time(), number, message))

    progress = Progress(send)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(progress.report)
        await trio.sleep(4)
        await agent_of([call("nap", seconds=10), "done"]).handle("go", on_event=progress)
        progress.close()
    times, numbers, messages = zip(*sent, strict=True)
    assert times == (3, 4, 4, 7, 10, 13, 14)
    assert list(numbers) == sorted(set(numbers))
    assert (messages[0], messages[5]) == ("waiting to start", "tool nap")


async def test_the_description_can_be_set(provider, tmp_path):
    (tmp_path / "hercules.toml").write_text('[serve]\ndescription = "Does sums."')
    for flags, description in ((), "Does sums."), (("--description", "Adds."), "Adds."):
        parameters = started_by(command(provider(), *flags), tmp_path)
        with trio.fail_after(60), (tmp_path / "log").open("w") as log:
            async with mcp.Client(mcp.stdio_client(parameters, errlog=log)) as client:
                assert (await client.list_tools()).tools[0].description == description


GUARDED = """
import sys
from hercules_trio import Agent, Deny, Hooks, Store
from hercules_trio.cli import _serve, main
from hercules_trio.testing import ScriptedModel, call
from hercules_trio.tools import ask_user, calculator

def reply(request):
    if request.messages[-1].content == "pause":
        return [call("ask_user", question="Which?"), call("calculator", expression="1")]
    return "a secret"

def refusing(word):
    return lambda text, ctx: Deny("against the rules") if word in text else text

_serve.build_agent = lambda *ignored: Agent(
    ScriptedModel([reply]),
    [ask_user, calculator],
    needs_approval=["calculator"],
    store=Store("runs.db"),
    hooks=Hooks(on_input=refusing("rude"), on_reply=refusing("secret")),
)
sys.exit(main())
"""


async def test_a_wait_and_a_block_are_reported_as_what_they_are(tmp_path):
    parameters = started_by([sys.executable, "-c", GUARDED, "serve", "--mcp"], tmp_path)
    with trio.fail_after(60), (tmp_path / "log").open("w") as log:
        async with mcp.Client(mcp.stdio_client(parameters, errlog=log)) as client:
            paused, *blocked = [
                await client.call_tool("agent", {"task": task}) for task in ("pause", "rude", "hi")
            ]
    kinds = {call["kind"]: call["id"] for call in paused.structured_content["pending"]}
    text = paused.content[0].text
    assert paused.is_error and f"person's decision:\n- {kinds['approval']}: calculator" in text
    assert f"wait for an answer:\n- {kinds['input']}: ask_user" in text and "(Which?)" in text
    for reply in blocked:
        assert (reply.is_error, reply.structured_content["stop_reason"]) == (True, "blocked")
        assert "blocked: against the rules" in reply.content[0].text
        assert "secret" not in reply.model_dump_json()


@linux_only
@pytest.mark.parametrize("is_patient", [True, False], ids=["patient", "impatient"])
def test_the_end_of_input_lets_a_tool_finish_unless_a_signal_follows(
    provider, tmp_path, is_patient
):
    script = "touch started; while [ ! -e go ]; do sleep 0.05; done"
    server = provider(completion(None, tool_call("shell", {"command": script})))
    flags = "--tool", "shell", "--store", "runs.db", "--drain-seconds", "600"
    hello = {"capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    lines = [
        {"id": 0, "method": "initialize", "params": {"protocolVersion": "2025-06-18", **hello}},
        {"method": "notifications/initialized"},
        {"id": 1, "method": "tools/call", "params": {"name": "agent", "arguments": {"task": "a"}}},
    ]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(command(server, *flags), cwd=tmp_path, text=True, **pipes) as process:
        try:
            for line in lines:
                print(json.dumps({"jsonrpc": "2.0", **line}), file=process.stdin, flush=True)
            deadline = time.monotonic() + 30
            while not (tmp_path / "started").exists():
                assert time.monotonic() < deadline
                time.sleep(0.01)
            process.stdin.close()
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(1)
            (tmp_path / "go").touch() if is_patient else process.terminate()
            assert process.wait(20) == (0 if is_patient else 130)
        finally:
            process.kill()
    store = Store(tmp_path / "runs.db")
    (run,) = trio.run(store.runs, "interrupted")
    outcomes = [step.outcome for step in trio.run(store.result, run.run_id).steps]
    assert outcomes == ["ok", "ok" if is_patient else "cancelled"]
