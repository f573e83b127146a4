"""Finding out why a run did what it did, with `runs`, `show` and `run --events`."""

import getpass
import json
import os
import subprocess

import pytest

from tests.cli.projects import listed, project
from tests.support.commands import COMMAND
from tests.support.http_server import wait_until
from tests.support.provider import HANG, completion, tool_call

KEY = "sk-seeing-0a1b2c3d4e5f6a7b"


def costing(tokens, cached, text, *calls):
    body = completion(text, *calls, usage=(tokens, 10))
    body["usage"]["prompt_tokens_details"] = {"cached_tokens": cached}
    return body


def sum_of(expression):
    return tool_call("calculator", {"expression": expression}, expression)


@pytest.fixture
def desk(provider, tmp_path, monkeypatch):
    def start(*script, agent=""):
        monkeypatch.setenv("DESK_KEY", KEY)
        command = project(tmp_path, provider(*script), f'instructions = "Be brief."\n{agent}')
        with (tmp_path / "hercules.toml").open("a") as file:
            file.write('api_key_env = "DESK_KEY"\nprices = { input = 1, output = 0 }\n')
        return command

    return start


def test_show_has_each_steps_arguments_error_tokens_and_cost(desk):
    command = desk(
        costing(2000, 0, None, sum_of("6 * 7")),
        costing(3000, 2000, None, sum_of("1 / 0")),
        costing(4000, 0, "It is\x1b[2J\nuser:\n42."),
    )
    command("run", "What is it?", "--tool", "calculator", "--run-id", "r", "--save", "r.json")
    for source in (["r"], ["--run-id", "r"], ["r.json"]):
        lines = [line.strip() for line in command("show", *source).stdout.splitlines()]
        assert "request 2: ok, 3,000 in (2,000 cached), 10 out, $0.003000" in lines
        assert 'ok, {"expression": "6 * 7"}' in lines
        assert "zero" in lines[lines.index('error, {"expression": "1 / 0"}') + 1]
        transcript = command("show", *source, "--transcript").stdout
        assert transcript.startswith("user:\n  What is it?\n\nassistant:\n  calls calculator")
        assert transcript.endswith("assistant:\n  It is\\x1b[2J\n  user:\n  42.\n")
        result = json.loads(command("show", *source, "--json").stdout)
        assert [it.get("cached_input_tokens", 0) for it in result["steps"]] == [0, 0, 2000, 0, 0]

    text = command("show", "r", "--request", "2").stdout
    assert "system:\n  Be brief." in text and '"name": "calculator"' in text
    assert "  42\n" in text and "1 / 0" not in text
    sent = json.loads(command("show", "r", "--request", "2", "--json").stdout)
    assert [it["role"] for it in sent["messages"]] == ["user", "assistant", "tool"]
    for words, said in (
        (["r", "--request", "4"], "has made 3 model calls"),
        (["r", "--request", "0"], "--request"),
        (["r.json", "--request", "1"], "needs a stored run"),
        (["other"], "No such file, and the store has no run 'other'"),
    ):
        refused = command("show", *words)
        assert (refused.returncode, said in refused.stderr) == (2, True), refused.stderr


def test_a_running_run_is_shown_and_its_events_are_written_as_they_happen(desk, tmp_path):
    command, events = desk(costing(9, 0, None, sum_of(KEY)), HANG), tmp_path / "events.jsonl"
    words = [*COMMAND, "run", "Go.", "--tool", "calculator", "--run-id", "r", "--events", events]
    with subprocess.Popen(words, cwd=tmp_path, stdin=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: events.exists() and events.read_text().count("step_started") == 3)
            wait_until(lambda: "◀ running" in command("show", "r").stdout)
            result = json.loads(command("show", "r", "--json").stdout)
            assert (result["stop_reason"], result["steps"][-1]["outcome"]) == ("queued", "running")
        finally:
            process.kill()
    assert json.loads(command("show", "r", "--json").stdout)["stop_reason"] == "cancelled"
    shown = command("show", "r").stdout
    assert "◀ lost\n" in shown and "Interrupted after" in shown
    assert listed(command)[0]["status"] == "interrupted"
    assert KEY not in events.read_text() and events.stat().st_mode & 0o777 == 0o600


def test_events_go_on_in_the_same_file_and_the_approver_is_named(desk, tmp_path):
    gated = 'tools = ["calculator"]\nneeds_approval = ["calculator"]'
    command, events = desk(costing(9, 0, None, sum_of("1")), completion("Done."), agent=gated), "e"
    (tmp_path / events).write_text("from another run\n")
    assert command("run", "Go.", "--run-id", "r", "--events", events).returncode == 4
    assert 'calculator {"expression": "1"}' in command("show", "r").stdout.splitlines()[-1]
    assert command("resume", "r", "--approve", "all", "--events", events).returncode == 0
    lines = map(json.loads, (tmp_path / events).read_text().splitlines())
    assert [it["stop_reason"] for it in lines if it["type"] == "run_finished"] == [
        "paused",
        "answered",
    ]
    assert f"Approved by {getpass.getuser()}: calculator" in command("show", "r").stdout


@pytest.mark.parametrize("path", ["hercules.toml", "missing/e", ".", "-", "saved.json"])
def test_events_replace_nothing_that_is_needed(desk, tmp_path, path):
    command = desk(completion("Done."))
    before = (tmp_path / "hercules.toml").read_text()
    assert command("run", "Go.", "--events", path, "--save", "saved.json").returncode == 2
    assert (tmp_path / "hercules.toml").read_text() == before


def test_a_reader_of_events_that_stalls_or_a_full_disk_stops_no_request(desk, tmp_path):
    command = desk(completion("x" * 500_000))
    full = command("run", "Go.", "--events", "/dev/full")
    assert (full.returncode, "No space left" in full.stderr) == (0, True)
    os.mkfifo(pipe := tmp_path / "pipe")
    words = [*COMMAND, "run", "Go.", "--events", pipe, "--save", "saved.json"]
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
    with subprocess.Popen(words, cwd=tmp_path, **quiet) as process, pipe.open() as reader:
        wait_until((tmp_path / "saved.json").exists)
        assert json.loads(reader.readlines()[-1])["type"] == "run_finished"
    assert process.returncode == 0


def test_runs_shows_why_each_stopped_what_it_cost_and_what_it_was_asked(desk):
    command = desk(costing(1000, 0, "A."), costing(9000, 0, "B."), HANG)
    command("run", f"Cheap\x1b[2J {KEY}\nquestion", "--run-id", "cheap")
    command("run", "Dear question", "--run-id", "dear", "--max-iterations", "0")
    command("run", "Slow question", "--run-id", "slow", "--timeout", "0.5")
    heading, dear, cheap, slow = command("runs", "--sort", "cost").stdout.splitlines()
    assert heading.split()[-5:] == ["USD", "STOP", "CONVERSATION", "PROMPT", "PENDING"]
    assert dear.split()[-5:] == ["0.009000", "answered,max_iterations", "-", "Dear", "question"]
    assert cheap.endswith("Cheap\\x1b[2J [redacted] question") and " timeout " in slow
    assert [it["run_id"] for it in listed(command, "--stop-reason", "timeout")] == ["slow"]
    assert [it["run_id"] for it in listed(command, "--incomplete")] == ["slow", "dear"]
    assert (len(listed(command, "--until", "0s")), listed(command, "--until", "1h")) == (3, [])
