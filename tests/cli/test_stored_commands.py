"""`run --run-id`, `resume`, `runs` and `cancel`, each in a process of its own."""

import json
import shutil
import signal
import subprocess
from contextlib import asynccontextmanager, contextmanager

import pytest
import trio

from hercules_trio import Agent, Store, tool
from hercules_trio.batch import run_batch
from hercules_trio.config._build import on_demand
from hercules_trio.models import LocalModel
from hercules_trio.testing import ScriptedModel, call
from tests.support.agents import add, hang
from tests.support.commands import COMMAND, command_line
from tests.support.paths import ROOT
from tests.support.provider import HANG, completion, failure, tool_call

TOOLS = """\
from hercules_trio import tool

@tool(needs_approval=True)
def pay(to: str) -> str:
    with open("paid", "a") as file:
        file.write(to + "\\n")
    return "paid"
"""
DONE = completion("done")
SUM = completion(None, tool_call("calculator", {"expression": "6 * 7"}))


def paying(*names):
    return completion(None, *(tool_call("pay", {"to": n}, f"c{i}") for i, n in enumerate(names)))


@pytest.fixture
def cli(tmp_path):
    return lambda *arguments: command_line(*arguments, cwd=tmp_path)


@pytest.fixture
def desk(provider, tmp_path):
    def start(*script, tools='"calculator", "mine:pay"'):
        server = provider(*script)
        (tmp_path / "mine.py").write_text(TOOLS)
        (tmp_path / "hercules.toml").write_text(
            f'[agent]\ntools = [{tools}]\n[model]\nname = "m"\nbase_url = "{server.url}"\n'
        )
        return server

    return start


def paste(done, folder, which=-1):
    """Run one of the suggested commands in a shell."""
    command = [line for line in done.stderr.splitlines() if " resume " in line][which]
    return subprocess.run(
        ["bash", "-c", command], cwd=folder, capture_output=True, text=True, timeout=60
    )


def listed(cli, *flags):
    runs = map(json.loads, cli("runs", "--json", *flags).stdout.splitlines())
    return {run["run_id"]: run["status"] for run in runs}


@contextmanager
def hanging(server, folder, *arguments):
    """A command that is waiting for the model."""
    server.asked.clear()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, *arguments], cwd=folder, **pipes) as process:
        try:
            assert server.asked.wait(60)
            yield process
        finally:
            process.kill()


def ended(process):
    output, errors = process.communicate(timeout=60)
    return subprocess.CompletedProcess([], process.returncode, output, errors)


def test_the_refund_desk_pays_once(provider, cli, tmp_path):
    example = ROOT / "examples" / "refund_desk"
    shutil.copytree(example, tmp_path / "desk", ignore=shutil.ignore_patterns(".*", "payments"))
    server = provider(completion(None, tool_call("refund", {"order": 7})), DONE)
    flags = ["--config", "desk/hercules.toml", "--base-url", server.url, "--model", "m"]
    paused = cli("run", "Refund order 7.", "--run-id", "ticket-7", *flags)
    assert (paused.returncode, 'refund {"order": 7}' in paused.stderr) == (4, True)
    assert not (tmp_path / "desk/payments").exists()
    for done in (
        paste(paused, tmp_path, 0),
        paste(paused, tmp_path, 0),
        cli("resume", "ticket-7", "--approve", "all", *flags),
        cli("run", "Refund order 7.", "--run-id", "ticket-7", *flags),
    ):
        assert (done.returncode, done.stdout) == (0, "done\n")
        assert done.stderr in ("", "note: no call is pending, so nothing was decided\n")
    [payment] = (tmp_path / "desk/payments").iterdir()
    assert (payment.read_text(), len(server.bodies)) == ("60 euros for order 7\n", 2)


def test_a_pause_shows_whole_arguments_and_commands_that_survive_a_shell(provider, cli, tmp_path):
    (tmp_path / "mine.py").write_text(TOOLS)
    payee = "\x1b]0;x\x07\x9b\u202e\u200b\U000e0041  Жанна " + "long " * 2000
    server = provider(paying(payee), DONE)
    instructions = "-it's $(touch ran) `touch ran` \\n!\n\x1b[2J é"
    flags = ["--base-url", server.url, "--model", "m", "--no-stream", "--tool", "mine:pay"]
    flags += ["--store", "my runs.db", f"--instructions={instructions}", "--save", "r.json"]
    paused = cli("run", "go", "--run-id=-a 'b' $(touch ran)", *flags)
    assert paused.stderr.replace("\n", "").isprintable() and "Жанна" in paused.stderr
    assert json.loads(paused.stderr.splitlines()[2].partition(" pay ")[2]) == {"to": payee}
    assert paste(paused, tmp_path, 0).stdout == "done\n"
    assert server.bodies[1]["messages"][0]["content"].startswith(instructions)
    assert not server.bodies[1].get("stream")
    assert json.loads((tmp_path / "r.json").read_text())["answer"] == "done"
    assert not (tmp_path / "ran").exists()


def test_a_secret_in_the_base_url_is_not_printed(desk, cli, tmp_path):
    url = desk(paying("a")).url.replace("//", "//me:hunter2@")
    paused = cli("run", "go", "--base-url", url)
    assert (paused.returncode, "hunter2" in paused.stderr) == (4, False)
    assert (paste(paused, tmp_path, 0).returncode, list(listed(cli).values())) == (2, ["paused"])


def test_calls_are_decided_one_by_one_and_all_is_only_what_is_pending(desk, cli, tmp_path):
    server = desk(paying("a", "b", "c"), paying("later"), DONE)
    result = json.loads(cli("run", "go", "--json").stdout)
    run_id, (a, b, c) = result["run_id"], [call["id"] for call in result["pending"]]
    done = cli("resume", run_id, "--approve", a, "--timeout", 9)
    assert (done.returncode, a in done.stderr, b in done.stderr) == (4, False, True)
    assert "keeps the limits that it began with, despite --timeout" in done.stderr
    done = cli("resume", run_id, "--approve", "all", "--deny", b, "--reason", "Too much.")
    assert (done.returncode, '{"to": "later"}' in done.stderr) == (4, True)
    assert "denied: Too much." in server.bodies[1]["messages"][-2]["content"]
    assert "has already been approved" in cli("resume", run_id, "--deny", c).stderr
    assert paste(done, tmp_path, 1).stdout == "done\n"
    assert (tmp_path / "paid").read_text() == "a\nc\n"


def test_a_mistake_leaves_a_paused_run_as_it_was(desk, cli, tmp_path):
    desk(paying("a"), DONE)
    cli("run", "go", "--run-id", "r")
    (file := tmp_path / "hercules.toml").write_text(file.read_text().replace(', "mine:pay"', ""))
    for arguments, why in [
        (["resume", "r", "--approve", "all"], "has no tool 'pay'"),
        (["resume", "r", "--approve", "9"], "those pending are 1-"),
        (["resume", "s"], "has no run 's'"),
        (["run", "other", "--run-id", "r"], "another request"),
    ]:
        done = cli(*arguments)
        assert (done.returncode, done.stdout, why in done.stderr) == (2, "", True)
    assert cli("resume", "r", "--approve", "all", "--tool", "mine:pay").returncode == 0
    assert (tmp_path / "paid").read_text() == "a\n"


@pytest.mark.parametrize(
    ("arguments", "status", "why"),
    [
        (["resume"], 2, "give the id"),
        (["resume", "r", "--all"], 2, "--all takes no"),
        (["resume", "r", "--reason", "no"], 2, "--reason goes with --deny"),
        (["resume", "r", "--approve", "all", "--deny", "all"], 2, "given to both"),
        (["resume", "r"], 2, "no store at"),
        (["cancel", "r"], 2, "no store at"),
        (["show", "--run-id", "r"], 2, "no store at"),
        (["runs", "--store", "typo.db"], 2, "no store at"),
        (["runs", "--prune", "nan"], 2, "--prune must be"),
        (["run", "go", "--run-id", " "], 2, "a run id is"),
        (["runs"], 0, "no store at"),
        (["resume", "--all"], 0, "no interrupted run"),
    ],
)
def test_without_a_store_none_is_made(cli, tmp_path, arguments, status, why):
    done = cli(*arguments)
    assert (done.returncode, done.stdout, why in done.stderr) == (status, "", True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_run_to_be_resumed(desk, cli, tmp_path, number):
    server = desk(HANG, DONE)
    with hanging(server, tmp_path, "run", "go", "--run-id", "r") as process:
        process.send_signal(number)
        stopped = ended(process)
    assert (stopped.returncode, listed(cli)) == (130, {"r": "interrupted"})
    assert paste(stopped, tmp_path).stdout == "done\n"


def test_the_same_command_goes_on_after_a_kill(desk, cli, tmp_path):
    server = desk(HANG, SUM, DONE)
    with hanging(server, tmp_path, "run", "go", "--run-id", "r"):
        pass
    done = cli("run", "go", "--run-id", "r", "--json", "-v")
    assert [gap["reason"] for gap in json.loads(done.stdout)["breaks"]] == ["crash"]
    assert done.stderr.splitlines()[0].endswith("s  resumed")
    assert "◀ lost" in cli("show", "--run-id", "r").stdout


def test_a_running_run_is_in_use_until_it_is_cancelled(desk, cli, tmp_path):
    server = desk(HANG)
    with hanging(server, tmp_path, "run", "go", "--run-id", "r") as process:
        for arguments in (["run", "go", "--run-id"], ["resume"]):
            assert cli(*arguments, "r").returncode == 5
        assert cli("cancel", "r").stdout == "Cancelled the run 'r', which was running.\n"
        stopped = ended(process)
    assert (stopped.returncode, "cannot go on" in stopped.stderr) == (130, True)
    assert (cli("resume", "r").returncode, len(server.bodies)) == (130, 1)


def test_a_store_that_fails_exits_with_1(desk, cli, tmp_path):
    desk(completion(None, tool_call("spoil", {})), DONE, tools='"spoiler:spoil"')
    (tmp_path / "spoiler.py").write_text(
        "import contextlib, sqlite3\n"
        "def spoil():\n"
        "    with contextlib.closing(sqlite3.connect('s.db')) as database:\n"
        "        database.execute('DROP TABLE batches')\n"
    )
    done = cli("run", "go", "--store", "s.db", "--json")
    assert (done.returncode, json.loads(done.stdout)["stop_reason"]) == (1, "store_error")


async def fill(path):
    """Runs of this agent and of another agent, each named after its status."""
    for run_id, name, step in [
        ("first", "agent", hang),
        ("foreign", "other", hang),
        ("paused", "agent", call("add", a=1, b=2)),
        ("second", "agent", hang),
        ("finished", "agent", "hi"),
        ("third", "agent", hang),
    ]:
        scope = trio.CancelScope()

        def leave(request, scope=scope, step=step):
            scope.cancel()
            return step(request)

        model = ScriptedModel([leave if step is hang else step])
        agent = Agent(model, [add], name=name, store=Store(path), needs_approval=["add"])
        async with agent:
            with scope:
                await agent.handle(run_id, run_id=run_id)


def test_resume_all_takes_this_agents_interrupted_runs(desk, cli, tmp_path):
    trio.run(fill, tmp_path / "s.db")
    desk(DONE, failure(401, "Bad key"), paying("a"), DONE)
    done = cli("resume", "--all", "--json", "--store", "s.db")
    results = [(r["run_id"], r["stop_reason"]) for r in map(json.loads, done.stdout.splitlines())]
    assert results == [("first", "answered"), ("second", "model_error"), ("third", "paused")]
    assert done.returncode == 1
    assert cli("resume", "--all", "--store", "s.db").stdout == "done\n"
    assert listed(cli, "--store", "s.db", "--status", "interrupted") == {"foreign": "interrupted"}


def test_a_signal_ends_resume_all(desk, tmp_path):
    trio.run(fill, tmp_path / "s.db")
    server = desk(HANG)
    with hanging(server, tmp_path, "resume", "--all", "--store", "s.db") as process:
        process.terminate()
        assert (ended(process).returncode, len(server.bodies)) == (130, 1)


def test_listing_cancelling_and_pruning_load_no_tool_or_model(cli, tmp_path):
    trio.run(fill, tmp_path / "s.db")
    (tmp_path / "hercules.toml").write_text(
        '[agent]\ntools = ["absent:f"]\n[model]\nname = "absent.gguf"\n[store]\nurl = "s.db"\n'
    )
    heading, row = cli("runs", "--status", "paused").stdout.splitlines()
    assert row.split()[:3] == ["paused", "paused", "agent"] and row.endswith(" add")
    assert row.index(row.split()[-2]) == heading.index("PENDING")
    assert "did you mean 'paused'" in cli("runs", "--status", "pause").stderr
    assert "1 call ◀ pending" in cli("show", "--run-id", "paused").stdout
    assert cli("cancel", "paused").returncode == 0
    assert cli("runs", "--prune", 1).stdout == "Removed 0 finished runs.\n"
    assert json.loads(cli("runs", "--prune", 0, "--json").stdout) == {"removed": 2}
    assert list(listed(cli)) == ["third", "second", "foreign", "first"]


async def test_the_rows_of_a_batch_are_listed_under_their_headings(cli, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"id": 1, "input": "go"}\n')
    agent = Agent(ScriptedModel(["hi"]), store=Store(tmp_path / "s.db"))
    async with agent:
        await run_batch(agent, tmp_path / "rows.jsonl", out=tmp_path / "out.jsonl")
    heading, row = cli("runs", "--store", "s.db").stdout.splitlines()
    assert row.index("finished") == heading.index("STATUS")


async def test_a_listing_has_every_page(cli, tmp_path):
    async with (
        Agent(ScriptedModel(["hi"]), store=Store(tmp_path / "s.db")) as agent,
        trio.open_nursery() as nursery,
    ):
        for _ in range(1001):
            nursery.start_soon(agent.handle, "go")
    assert len(cli("runs", "--store", "s.db").stdout.splitlines()) == 1002


def test_a_local_model_is_not_started_for_a_saved_answer_or_a_waiting_run(cli, tmp_path):
    trio.run(fill, tmp_path / "s.db")
    flags = ["--store", "s.db", "--model", "absent.gguf"]
    assert cli("run", "finished", "--run-id", "finished", *flags).stdout == "hi\n"
    assert cli("resume", "paused", *flags).returncode == 4
    assert cli("resume", "first", *flags).returncode == 2


async def test_a_model_on_demand_starts_at_its_first_call_and_stops_with_its_agent():
    states = []

    class Watched(LocalModel):
        @asynccontextmanager
        async def _open(self):
            states.append("started")
            yield
            states.append("stopped")

        complete = ScriptedModel([call("add", a=1, b=2), "3"]).complete

    async with Agent(on_demand(Watched("tiny")), [add]) as agent:
        assert states == []
        result = await agent.handle("go")
        assert (result.answer, result.steps[0].name, states) == ("3", "tiny", ["started"])
    assert states == ["started", "stopped"]


def test_resume_uses_the_flags_that_the_run_had(provider, tmp_path):
    server = provider(completion(None, tool_call("shell", {"command": "pwd"})), DONE)
    for folder in ("began/inside", "elsewhere"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "began/hercules.toml").write_text('[agent]\nneeds_approval = ["shell"]\n')
    flags = ["--base-url", server.url, "--model", "m", "--tool", "shell", "--root", "inside"]
    store = ["--store", tmp_path / "runs.db"]
    asked = ["run", "Where?", "--run-id", "r", "--instructions", "Be curt.", *flags, *store]
    assert command_line(*asked, cwd=tmp_path / "began").returncode == 4
    decided = ["resume", "r", "--approve", "all", "--json", *store]
    done = command_line(*decided, cwd=tmp_path / "elsewhere")
    result = json.loads(done.stdout)
    assert result["answer"] == "done"
    assert str(tmp_path / "began/inside") in result["messages"][2]["content"]
    assert "Be curt." in json.dumps(server.bodies[-1])
    assert "nothing was decided" in command_line(*decided, cwd=tmp_path).stderr


def test_a_run_that_needs_its_callers_tools_is_not_spoilt(cli, desk, tmp_path):
    async def approve_and_stop():
        model, own = ScriptedModel([call("add", a=1, b=2)]), [tool(add, needs_approval=True)]

        def stop(request, ctx):
            if paused:
                scope.cancel()

        paused = None
        async with Agent(model, policy=stop, store=Store(tmp_path / "s.db")) as agent:
            paused = await agent.handle("go", run_id="r", tools=own)
            with trio.CancelScope() as scope:
                await agent.resume("r", {paused.pending[0].id: True}, tools=own)

    desk(DONE)
    trio.run(approve_and_stop)
    assert "is left for the program" in cli("resume", "--all", "--store", "s.db").stderr
    done = cli("resume", "r", "--store", "s.db")
    assert (done.returncode, "no tool 'add'" in done.stderr) == (2, True)
    assert listed(cli, "--store", "s.db") == {"r": "interrupted"}
