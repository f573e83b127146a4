"""Resuming runs in a new server process that uses the same store."""

import contextlib
import json
import signal
import subprocess

import pytest
import trio

from hercules_trio import Store
from tests.fixtures.processes import linux_only
from tests.support.commands import COMMAND
from tests.support.provider import completion, tool_call

pytestmark = linux_only

PAY = {"name": "pay"}


def pay_once(body):
    last = body["messages"][-1]
    if last["role"] == "tool":
        return completion(last["content"].partition("\n\n")[0])
    return completion(None, tool_call("pay", '{"euros": 5}'))


@pytest.fixture
def serve(provider, tmp_path):
    flags = "--base-url", provider(pay_once).url, "--model", "m", "--store", "runs.db"
    flags += "--drain-seconds", "0.2"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)

    def start():
        process = subprocess.Popen([*COMMAND, "serve", *flags], cwd=tmp_path, text=True, **pipes)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    with contextlib.ExitStack() as stack:
        yield start


def ask(process, **line):
    print(json.dumps({"id": 1, **line}), file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def pay(process, asked):
    return ask(process, type="tool_result", call_id=asked["call_id"], output="paid")


def test_a_run_pauses_in_one_server_and_is_approved_in_another(serve):
    first, second, tools = serve(), serve(), [PAY | {"needs_approval": True}]
    paused = ask(first, input="Refund it.", tools=tools)
    (pending,) = paused["pending"]
    assert (pending["name"], pending["arguments"]) == ("pay", {"euros": 5})

    approval = {"run_id": paused["run_id"], "decisions": {pending["id"]: True}, "tools": tools}
    asked = ask(second, type="resume", **approval)
    assert ask(first, type="resume", **approval)["code"] == "run_in_use"
    result = pay(second, asked)
    assert (result["answer"], result["usage"]["model_calls"]) == ("paid", 2)
    assert ask(first, type="resume", **approval)["messages"] == result["messages"]
    for process in (first, second):
        assert (*process.communicate(timeout=30), process.returncode) == ("", "", 0)


def test_after_a_kill_only_a_repeatable_call_is_sent_again(serve):
    first = serve()
    once = {"id": 1, "input": "Refund it.", "run_id": "once", "tools": [PAY]}
    again = {
        "id": 1,
        "input": "Refund it.",
        "run_id": "again",
        "tools": [PAY | {"repeatable": True}],
    }
    ask(first, **once | {"id": 2})
    cut_off = ask(first, **again)
    first.kill()
    first.wait(30)

    second = serve()
    result = ask(second, **once)
    assert "outcome unknown" in result["answer"] and result["breaks"][0]["reason"] == "crash"
    asked = ask(second, **again)
    assert asked["idempotency_key"] == cut_off["idempotency_key"]
    result = pay(second, asked)
    assert (result["answer"], result["usage"]["tool_calls"]) == ("paid", 2)


@pytest.mark.parametrize("ending", ["signal", "closed output", "both closed"])
def test_a_shutdown_leaves_the_run_interrupted(serve, tmp_path, ending):
    process = serve()
    ask(process, input="Refund it.", run_id="r", tools=[PAY])
    if ending == "signal":
        process.send_signal(signal.SIGTERM)
        _, result = map(json.loads, process.stdout)
        assert (result["stop_reason"], result["run_id"]) == ("cancelled", "r")
    else:
        if ending == "both closed":
            process.stdin.close()
        process.stdout.close()
    assert (process.wait(30), process.stderr.read()) == (130 if ending == "signal" else 0, "")
    (run,) = trio.run(Store(tmp_path / "runs.db").runs)
    assert (run.status, run.usage.model_calls) == ("interrupted", 1)
