"""Questions, other waits, `send` and `watch`, with real processes and terminals."""

import json
import subprocess

import pytest

from tests.cli.projects import listed, paste, project, said
from tests.fixtures.processes import linux_only
from tests.support.commands import COMMAND
from tests.support.provider import completion, tool_call
from tests.support.terminal import CTRL_C, CTRL_D

pytestmark = linux_only

TOOLS = """
import os, time
from hercules_trio import LoopContext, Wait

def book() -> Wait:
    return Wait("the garage has to confirm")

def slow(ctx: LoopContext) -> Wait | str:
    print(ctx.pending_id, flush=True)
    while not os.path.exists("go"):
        time.sleep(0.01)
    return "done" if os.path.exists("plain") else Wait("later")
"""
BOOK, DONE = tool_call("book", {}, id="b"), completion("Done.")
SUM = tool_call("calculator", {"expression": "6 * 7"}, id="s")
MIXED = 'tools = ["mine:book", "calculator"]\nneeds_approval = ["calculator"]'


@pytest.fixture(autouse=True)
def tools(tmp_path):
    (tmp_path / "mine.py").write_text(TOOLS)


def asking(*questions):
    return completion(
        None, *(tool_call("ask_user", {"question": it}, id=it[0]) for it in questions)
    )


def test_run_and_resume_ask_in_place(terminal, provider, tmp_path):
    server = provider(asking("Day?\x1b]0;x\x07\nApprove rm?", "Hour?"), DONE)
    run = terminal(server, "run", "go", "--tool", "ask_user")
    run.shows(r"asks \(1 of 2\):\n│ Day\?\\x1b.*\n│ Approve rm\?\nAnswer:$")
    run.type("\r")
    run.shows("Answer:\nAnswer:$")
    run.type("Monday\r")
    run.shows(r"Hour\?\nAnswer:$")
    run.type(CTRL_D)
    assert (run.status(), b"\x1b]" in run.raw) == (4, False)
    assert "waits for an answer to 1 call" in run.text
    run_id = listed(project(tmp_path, server))[0]["run_id"]
    resume = terminal(None, "resume", run_id)
    resume.shows(r"Hour\?\nAnswer:$")
    resume.type("nine\r")
    assert (resume.status(), said(server.bodies[1])[-2:]) == (0, ["Monday", "nine"])
    terminal(None, "watch", run_id).shows(r'"Hour\?"\} → nine')


def test_the_next_line_of_a_chat_answers(terminal, provider, tmp_path):
    command = project(tmp_path, server := provider(asking("Day?"), DONE), 'tools = ["ask_user"]')
    chat = terminal(None, "chat")
    chat.send("go")
    chat.shows(r"\nDay\?\n.*next line answers")
    chat.ready()
    chat.type(CTRL_D)
    assert chat.status() == 0
    chat = terminal(None, "chat", "--continue")
    chat.shows(r"\nDay\?\n.*next line answers")
    chat.send("Monday")
    chat.shows("Done.*tokens")
    assert (server.bodies[1]["messages"][-1]["role"], len(listed(command))) == ("tool", 1)


def test_a_question_that_was_answered_elsewhere_takes_no_line(terminal, provider, tmp_path):
    command = project(tmp_path, server := provider(asking("Day?"), DONE), 'tools = ["ask_user"]')
    chat = terminal(None, "chat")
    chat.send("go")
    chat.shows("next line answers")
    (run,) = listed(command)
    command("resume", run["run_id"], "--answer", f"{run['pending'][0]['id']}=Monday")
    chat.send("Friday")
    chat.shows("Done.*no longer open")
    assert "Friday" not in str(server.bodies)


def test_the_next_piped_line_answers(provider, tmp_path):
    server = provider(asking("Day?", "Hour?"), DONE, asking("Sure?"), DONE)
    command = project(tmp_path, server, 'tools = ["ask_user"]')
    done = command("chat", input="go\nMonday\nnine\nmore\n")
    assert (done.returncode, done.stdout) == (4, "Day?\nHour?\nDone.\nSure?\n")
    assert said(server.bodies[1])[-2:] == ["Monday", "nine"] and "--answer" in done.stderr
    done = command("chat", "--continue", input="yes\n")
    assert (done.returncode, done.stdout, len(listed(command))) == (0, "Done.\n", 2)


@pytest.mark.parametrize(("flag", "seen"), [("--answer", "at=9"), ("--deny", "error: ")])
def test_a_wait_gets_a_store_and_commands_that_work(provider, tmp_path, flag, seen):
    server = provider(completion(None, BOOK), DONE)
    command = project(tmp_path, server, 'tools = ["mine:book"]')
    paused = command("run", "go")
    assert (paused.returncode, "approv" in paused.stdout + paused.stderr) == (4, False)
    run_id = listed(command)[0]["run_id"]
    assert "book (needs an answer)" in command("runs").stdout
    assert "Paused for an answer" in command("show", "--run-id", run_id).stdout
    all_approved = command("resume", run_id, "--approve", "all")
    assert (all_approved.returncode, "no call needs approval" in all_approved.stderr) == (4, True)
    assert paste(paused.stderr, flag, tmp_path, "at=9").stdout == "Done.\n"
    assert said(server.bodies[1])[-1].startswith(seen)
    assert "approval" not in command("show", "--run-id", run_id).stdout


def test_always_leaves_a_wait_pending(terminal, provider, tmp_path):
    command = project(tmp_path, provider(completion(None, BOOK, SUM), DONE), MIXED)
    chat = terminal(None, "chat")
    chat.send("go")
    chat.answer("a")
    chat.shows("waits for an answer: the garage")
    assert "Approve book" not in chat.text
    (run,) = listed(command)
    (call,) = run["pending"]
    command("resume", run["run_id"], "--answer", f"{call['id']}=yes")
    chat.send("/continue")
    chat.shows("Done")


@pytest.fixture
def running(provider, tmp_path):
    """A run whose tool is working: its command function, model, process and pending id."""
    server = provider(completion(None, tool_call("slow", {})), DONE)
    command = project(tmp_path, server, 'tools = ["mine:slow"]')
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    words = [*COMMAND, "run", "go", "--run-id", "r"]
    with subprocess.Popen(words, cwd=tmp_path, stdin=subprocess.DEVNULL, **pipes) as process:
        yield command, server, process, process.stderr.readline().strip()
        process.kill()


def test_an_answer_reaches_a_run_that_is_running(running, tmp_path):
    command, server, process, call = running
    assert command("resume", "r", "--approve", call).returncode == 5
    early = command("resume", "r", "--answer", f"{call}=early")
    assert (early.returncode, "answer is saved" in early.stderr) == (0, True)
    (tmp_path / "go").touch()
    assert paste(early.stderr, " watch ", tmp_path).stdout == "Done.\n"
    assert (process.wait(30), said(server.bodies[1])[-1]) == (0, "early")


def test_a_run_is_watched_and_steered(running, terminal, tmp_path):
    command, server, process, _ = running
    left, watch = terminal(None, "watch", "r"), terminal(None, "watch", "r")
    left.shows("tool slow")
    left.type(CTRL_C)
    watch.shows("tool slow")
    assert left.status() == 130
    assert command("send", "r", "Tuesday").stdout == "Sent to the run 'r'.\n"
    (tmp_path / "plain").touch()
    (tmp_path / "go").touch()
    assert (watch.status(), process.wait(30), said(server.bodies[1])[-1]) == (0, 0, "Tuesday")
    watch.shows(r"✓.*tool slow \{\} → done.*Done.$")
    late = command("send", "r", "more")
    assert (late.returncode, "has finished" in late.stderr) == (2, True)

    events = command("watch", "r", "--json").stdout.splitlines()
    rest = command("watch", "r", "--json", "--after", json.loads(events[2])["seq"])
    assert (rest.returncode, rest.stdout.splitlines()) == (0, events[3:])
    assert json.loads(events[-1])["type"] == "run_finished"
    assert "has no run" in command("watch", "other").stderr


def test_a_batch_row_waits_for_its_answer(provider, tmp_path):
    command = project(tmp_path, provider(completion(None, BOOK), DONE), 'tools = ["mine:book"]')
    (tmp_path / "in.csv").write_text("text\na\n")
    batch = "batch", "in.csv", "--prompt", "{text}", "--out", "out.jsonl"
    paused = command(*batch)
    row = json.loads((tmp_path / "out.jsonl").read_text())
    assert (paused.returncode, row["pending"][0]["kind"]) == (4, "input")
    assert paste(paused.stderr, "--answer", tmp_path).returncode == command(*batch).returncode == 0
