"""`serve` as a process: its descriptors, signals and exits."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from tests.fixtures.processes import alive, linux_only
from tests.support.commands import COMMAND, command_line
from tests.support.paths import ROOT
from tests.support.provider import HANG, completion, failure, tool_call

pytestmark = linux_only


def obey(body):
    """Hang if the prompt is "hang", call the tool that it names, or else echo it."""
    last = body["messages"][-1]
    text = last["content"]
    if last["role"] == "tool":
        return completion(text.partition("\n\n")[0])
    if text.startswith("call "):
        return completion(None, tool_call(*text.split(" ", 2)[1:]))
    return HANG if text == "hang" else completion(text)


def request(id, text, **options):
    return json.dumps({"id": id, "input": text, "options": options}).encode() + b"\n"


def by_id(output):
    lines = [json.loads(line) for line in output.splitlines()]
    found = {line["id"]: line for line in lines}
    assert len(found) == len(lines)
    return found


@pytest.fixture
def model(provider):
    return provider(obey)


@pytest.fixture
def serve(model, tmp_path):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)

    def start(*flags, shell=None, **streams):
        command = [*COMMAND, "serve", "--base-url", model.url, "--model", "m", *flags]
        if shell:
            command = ["sh", "-c", shell, "sh", *command]
        process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, **pipes | streams))
        stack.callback(process.kill)
        return process

    with contextlib.ExitStack() as stack:
        yield start


def send(process, data):
    process.stdin.write(data)
    process.stdin.flush()


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_files_work_as_people_save_them(serve, tmp_path):
    (tmp_path / "hercules.toml").write_text(
        "[serve]\nmax_line_bytes = 100_000\n[serve.ceiling]\nmax_tool_calls = 2"
    )
    lines = [
        b"\xef\xbb\xbf" + request(1, "é\u2028😀", max_tool_calls=9).replace(b"\n", b"\r\n"),
        b"\r\n  \n\xff\n",
        request(2, "x" * 200_000),
        request(3, "y" * 90_000),
        request(4, "hang").strip(),
    ]
    (tmp_path / "in").write_bytes(b"".join(lines))
    process = serve("--timeout", "1", shell='exec "$@" <in >out')
    assert process.wait(30) == 0
    found = by_id((tmp_path / "out").read_text(encoding="utf-8"))
    assert (found[1]["answer"], found[1]["limits"]["max_tool_calls"]) == ("é\u2028😀", 2)
    assert (found[None]["code"], found[None]["line"]) == ("invalid_utf8", 4)
    assert (found[2]["code"], len(found[3]["answer"])) == ("line_too_long", 90_000)
    assert found[4]["stop_reason"] == "timeout"


def test_a_terminal_works_and_stays_blocking(serve):
    ours, theirs = os.openpty()
    with open(ours, "r+b", buffering=0) as terminal, open(theirs, "rb") as shared:
        process = serve(stdin=shared, stdout=shared)
        terminal.write(request(1, "hi"))
        result = json.loads(next(line for line in terminal if b'"result"' in line))
        assert os.get_blocking(theirs)
        terminal.write(b"\x04")
        assert (process.wait(30), result["answer"]) == (0, "hi")


def test_non_blocking_pipes_and_a_closed_standard_error_work(serve):
    (source, to_server), (from_server, sink) = os.pipe(), os.pipe()
    os.set_blocking(source, False)
    os.set_blocking(sink, False)
    process = serve(shell='exec "$@" 2>&-', stdin=source, stdout=sink)
    os.close(source)
    os.close(sink)
    with open(from_server, "rb") as output:
        with open(to_server, "wb") as input:
            input.write(request(1, "x" * 300_000) + request(2, "hang", timeout_seconds=0.1))
        assert len(by_id(output.read())[1]["answer"]) == 300_000
    assert process.wait(30) == 0


NOISY = '''
import os, subprocess, sys

print("at import", sys.stdin.read())

def noisy() -> str:
    """Print in every way, and read the input."""
    print("by print")
    os.write(1, b"by descriptor\\n")
    child = subprocess.run("echo by a child; cat", shell=True)
    return f"read {sys.stdin.read()!r} \\ud800"

async def flood() -> str:
    """Print more than a pipe holds."""
    for _ in range(100):
        print("x" * 100_000)
    return "flooded"
'''


def test_tools_can_neither_write_nor_read_the_protocol(serve, tmp_path):
    (tmp_path / "noise.py").write_text(NOISY)
    process = serve("--tool", "noise:noisy")
    send(process, request(1, "call noisy {}"))
    assert json.loads(process.stdout.readline())["answer"] == "read '' \ufffd"
    output, log = process.communicate(request(2, "more"), timeout=30)
    assert by_id(output)[2]["answer"] == "more"
    for way in (b"at import", b"by print", b"by descriptor", b"by a child"):
        assert way in log


def test_an_unread_standard_error_stalls_nothing(serve, tmp_path):
    (tmp_path / "noise.py").write_text(NOISY)
    process = serve("--tool", "noise:flood")
    send(process, request(1, "call flood {}"))
    assert json.loads(process.stdout.readline())["answer"] == "flooded"
    send(process, request(2, "hang", timeout_seconds=0.1))
    process.stdin.close()
    assert process.wait(30) == 0
    assert json.loads(process.stdout.read())["stop_reason"] == "timeout"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_cancels_every_request_and_cleans_up(serve, tmp_path, number):
    process = serve("--tool", "shell", "--max-in-flight", "2", "--drain-seconds", "0.2")
    shell = 'call shell {"command": "echo $$ >new; mv new pid; exec sleep 60"}'
    send(process, request(0, shell) + b"".join(request(id, "hang") for id in range(1, 500)))
    wait_for((tmp_path / "pid").exists)
    process.send_signal(number)
    found = by_id(process.stdout.read())
    assert [found[id]["stop_reason"] for id in range(500)] == ["cancelled"] * 500
    assert (process.wait(30), process.stderr.read()) == (130, b"")
    assert not alive([int((tmp_path / "pid").read_text())])


def test_a_signal_ends_a_server_whose_output_is_not_read(serve, model):
    process = serve()
    send(process, request(1, "x" * 300_000))
    process.stdin.close()
    assert process.stdout.read(1) == b"{"
    process.terminate()
    assert process.wait(30) == 130


def test_a_signal_while_tools_are_imported_is_no_crash(serve, tmp_path):
    (tmp_path / "slow.py").write_text("import time\nopen('here', 'w').close()\ntime.sleep(60)")
    process = serve("--tool", "slow:tool")
    wait_for((tmp_path / "here").exists)
    process.terminate()
    assert (*process.communicate(timeout=30), process.returncode) == (b"", b"interrupted\n", 130)


def test_a_closed_output_stops_the_work_quietly(serve, model):
    process = serve("--drain-seconds", "0")
    send(process, request(1, "hang"))
    assert model.asked.wait(30)
    process.stdout.close()
    assert (process.wait(30), process.stderr.read()) == (0, b"")
    assert model.hung_up.wait(30)


def test_an_output_that_fails_is_reported(serve):
    process = serve(shell='exec "$@" >/dev/full')
    send(process, request(1, "hi"))
    assert process.wait(30) == 2
    assert b"cannot write the output: No space left" in process.stderr.read()


def test_a_low_limit_on_open_files_loses_no_request(serve):
    process = serve(shell='ulimit -S -n 20; ulimit -H -n 100; exec "$@"')
    hanging = b"".join(request(id, "hang", timeout_seconds=0.3) for id in range(110))
    output, log = process.communicate(hanging, timeout=30)
    results = by_id(output).values()
    assert [[step["outcome"] for step in r["steps"]] for r in results] == [["timeout"]] * 110
    assert b"only 100 files may be open" in log


def test_a_key_never_reaches_the_output(provider, tmp_path):
    key = "sk-0123456789abcdef"
    server = provider(failure(401, f"bad key {key}"))
    flags = "--base-url", server.url, "--model", "m", "--api-key-env", "KEY", "-v"
    lines = json.dumps({"id": 1, "input": "a", "events": True}) + f'\n{{"id": 2, "{key}": 1}}'
    done = command_line("serve", *flags, cwd=tmp_path, input=lines, env=os.environ | {"KEY": key})
    assert '"model_error"' in done.stdout and key not in done.stdout + done.stderr


@pytest.mark.parametrize(("flag", "value"), [("--max-in-flight", "0"), ("--drain-seconds", "nan")])
def test_bad_usage_is_refused_on_standard_error(serve, flag, value):
    process = serve(flag, value)
    output, log = process.communicate(timeout=30)
    assert (process.returncode, output) == (2, b"")
    assert log.startswith(f"error: {flag} must be".encode())


@pytest.mark.skipif(not shutil.which("node"), reason="the example client needs Node.js")
def test_the_node_example(model, tmp_path):
    example = ROOT / "examples" / "client.mjs"
    prompt = 'call order_status {"order": 1042}'
    done = subprocess.run(
        ["node", example, prompt, "--base-url", model.url, "--model", "m"],
        cwd=tmp_path,
        env=os.environ | {"PYTHON": sys.executable},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (done.returncode, done.stdout) == (0, "shipped on Monday\n"), done.stderr
