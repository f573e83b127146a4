import json
import os
import signal
import subprocess
import sys

import pytest

from tests.support.commands import COMMAND, command_line
from tests.support.provider import HANG, completion, failure, tool_call

SUM = completion(None, tool_call("calculator", {"expression": "6 * 7"}))


@pytest.fixture
def run(tmp_path):
    def run(server, *arguments, **settings):
        model = ("--base-url", server.url, "--model", "m")
        return command_line("run", *arguments, *model, cwd=tmp_path, **settings)

    return run


def test_it_prints_the_answer_alone(provider, run):
    server = provider(SUM, completion("Сорок два."))
    done = run(server, "-", input="6 × 7?", env={**os.environ, "LC_ALL": "C"})
    assert (done.returncode, done.stdout, done.stderr) == (0, "Сорок два.\n", "")
    assert server.bodies[0]["messages"][-1]["content"] == "6 × 7?"
    assert [tool["function"]["name"] for tool in server.bodies[0]["tools"]] == ["calculator"]


def test_a_file_that_a_tool_left_open_is_flushed_though_the_mcp_sdk_is_frozen(
    provider, run, tmp_path
):
    pytest.importorskip("mcp")
    (tmp_path / "servers.json").write_text('{"mcpServers": {}}')
    (tmp_path / "diary.py").write_text(
        "file = open('diary.txt', 'w')\n"
        "async def note(text: str) -> int:\n"
        "    'Note it.'\n"
        "    return file.write(text)\n"
    )
    server = provider(completion(None, tool_call("note", {"text": "kept"})), completion("Done."))
    done = run(server, "go", "--tool", "diary:note", "--mcp-config", "servers.json")
    assert (done.returncode, (tmp_path / "diary.txt").read_text()) == (0, "kept")


@pytest.mark.parametrize(
    ("script", "flags", "status", "reason", "note"),
    [
        ([SUM, completion("42")], ["--max-iterations", 1], 3, "answered", "--max-iterations"),
        ([SUM], ["--max-tool-calls", 1], 3, "max_tool_calls", "--max-tool-calls"),
        ([HANG], ["--timeout", 0.2], 124, "timeout", "model m — wall-clock timeout reached"),
        ([failure(401, "Bad key")], [], 1, "model_error", "Bad key"),
    ],
)
def test_exit_statuses(provider, run, script, flags, status, reason, note):
    done = run(provider(*script), "go", "--json", *flags)
    assert (done.returncode, json.loads(done.stdout)["stop_reason"]) == (status, reason)
    assert note in done.stderr


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ([], "required"),
        (["run"], "give a prompt"),
        (["run", "x", "--timeout", "0"], "--timeout must be"),
        (["run", "x", "--max-iterations", "many"], "--max-iterations"),
        (["run", "x", "--config", "absent.toml"], "absent.toml"),
        (["run", "x", "--tool", "calculater"], "did you mean 'calculator'"),
        (["run", "x", "--tool", "absent:f"], "No module named 'absent'"),
        (
            ["run", "x", "--max-cost-usd", "1", "--base-url", "http://localhost:1", "--model", "m"],
            "needs prices",
        ),
        (["run", "x", "--api", "openai"], "--model"),
        (["run", "x", "--base-url", "localhost:1", "--model", "m"], "http or https"),
        (["run", "x", "--model", "absent.gguf"], "absent.gguf|extra"),
        (["run", "x", "--save", "absent/out.json"], "cannot save"),
        (["run", "x", "--save", ""], "cannot save"),
        (["run", "x", "--save", "x" * 300], "too long|cannot save"),
        (["run", "x", "--tool", "builtins:max"], "no signature"),
        (["run", "x", "--api-key", "sk-private"], "unknown flag --api-key (see"),
    ],
)
def test_a_mistake_is_one_line(tmp_path, arguments, why):
    done = command_line(*arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert any(part in done.stderr for part in why.split("|"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_still_gives_the_result(provider, tmp_path, number):
    server = provider(SUM, lambda body: process.send_signal(number) or HANG)
    arguments = ["run", "go", "--base-url", server.url, "--model", "m"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, *arguments], cwd=tmp_path, **pipes) as process:
        output, notes = process.communicate(timeout=60)
    assert (process.returncode, output) == (130, b"Stopped because the request was cancelled.\n")
    assert b"cancelled. 1 tool call finished: calculator gave 42" in notes


def test_the_file_is_found_from_its_folder_and_flags_win(provider, tmp_path):
    calls = tool_call("stuck", {}), tool_call("read_file", {"path": "note.txt"}, "c2")
    server = provider(completion(None, *calls))
    folder = tmp_path / "проект"
    folder.mkdir()
    (folder / "note.txt").write_text("from the folder")
    (folder / "mine.py").write_text(
        "import concurrent.futures, time\n"
        "print('noise at import')\n"
        "def stuck():\n"
        "    print('noise from a tool')\n"
        "    concurrent.futures.ThreadPoolExecutor().submit(time.sleep, 600).result()\n"
    )
    (folder / "agent.toml").write_text(
        '[agent]\ninstructions = "Be kind."\ntools = ["mine:stuck"]\n'
        "max_wall_clock_timeout_seconds = 600\n"
        f'[model]\napi = "openai"\nname = "from-file"\nbase_url = "{server.url}"\n'
    )
    flags = ["--timeout", 0.7, "--model", "from-flag", "--tool", "read_file", "--json"]
    done = command_line("run", "go", "--config", "проект/agent.toml", *flags, cwd=tmp_path)
    result = json.loads(done.stdout)
    assert (done.returncode, result["abandoned"]) == (124, ["stuck"])
    assert result["messages"][-1]["content"] == "from the folder"
    assert server.bodies[0]["model"] == "from-flag"
    assert server.bodies[0]["messages"][0]["content"].startswith("Be kind.")


def test_a_saved_result_is_continued(provider, run, tmp_path):
    server = provider(SUM, SUM, completion("42"))
    assert run(server, "6 * 7?", "--max-iterations", 1, "--save", "s.json").returncode == 3
    assert run(server, "--history", "s.json", "--save", "s.json").stdout == "42\n"
    roles = [
        message["role"] for message in json.loads((tmp_path / "s.json").read_text())["messages"]
    ]
    assert roles == ["user", "assistant", "tool", "assistant", "tool", "assistant"]


def test_verbose_shows_each_step(provider, run):
    done = run(provider(SUM, completion("42")), "go", "--verbose")
    assert 'tool calculator {"expression":"6 * 7"} -> 42' in done.stderr


def test_closed_input_and_error_streams_do_no_harm(provider, tmp_path):
    model = ["--base-url", provider(completion("42")).url, "--model", "m"]
    command = ["sh", "-c", '"$@" <&- 2>&-', "sh", *COMMAND, "run", "go", *model]
    assert subprocess.check_output(command, cwd=tmp_path) == b"42\n"


@pytest.mark.parametrize(("closing", "stream"), [("<&-", "input"), (">&-", "output")])
def test_serve_names_a_closed_stream(provider, tmp_path, closing, stream):
    model = ["--base-url", provider().url, "--model", "m"]
    command = ["sh", "-c", f'"$@" {closing}', "sh", *COMMAND, "serve", *model]
    done = subprocess.run(command, cwd=tmp_path, input="", capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (2, f"error: standard {stream} is closed\n")


def test_a_sub_agent_that_ran_out_of_rounds_leaves_the_job_incomplete(provider, run):
    task = completion(None, tool_call("delegate", {"task": "Five steps."}))
    steps = [completion(None, tool_call("calculator", {"expression": f"{n}+1"})) for n in range(3)]
    server = provider(task, *steps, completion("3 of 5 done."), completion("Done."))
    done = run(server, "go", "--tool", "delegate", "--tool", "calculator")
    assert (done.returncode, done.stdout) == (3, "Done.\n")
    assert "note: the run in delegate ran out of max_iterations" in done.stderr


def test_a_command_imports_no_library_that_only_another_command_needs():
    modules = "hercules_trio.cli._run, hercules_trio.cli._check, hercules_trio.cli._worker"
    script = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "hercules_trio.cli._driver" in loaded
    heavy = {"rich", "sqlite3", "csv", "asyncio", "prompt_toolkit", "opentelemetry", "temporalio"}
    assert heavy.isdisjoint(loaded)
