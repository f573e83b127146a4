"""`--workspace` and `[workspace]`, through the real commands."""

import json
import os
import signal
import site
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import trio

from hercules_trio import Agent, AgentConfig, ConfigError, ModelError, Store
from hercules_trio.testing import ScriptedModel
from hercules_trio.tools import calculator, shell
from tests.cli.projects import paste, said
from tests.support.agents import echo
from tests.support.commands import COMMAND, command_line
from tests.support.http_server import wait_until
from tests.support.paths import ROOT
from tests.support.provider import completion, tool_call
from tests.support.servers import lacking
from tests.workspace.conftest import commit, contents, fill, git

pytestmark = pytest.mark.usefixtures("bubblewrap")

EDIT = ("edit_file", {"path": "app.py", "old": "x = 1", "new": "x = 2\ny = 3"})
TOOLS = '''
def own() -> str:
    """Say that this is ours."""
    return "ours"
'''


def replies(*steps):
    calls = [("shell", {"command": it}) if isinstance(it, str) else it for it in steps]
    asked = [completion(None, tool_call(*it, f"c{n}")) for n, it in enumerate(calls)]
    return [*asked, completion("Done.")]


@pytest.fixture
def job(provider, root):
    """Returns the provider, and a function that runs a command with it in the root."""

    def start(*steps):
        server = provider(*replies(*steps))
        server.flags = ["--base-url", server.url, "--model", "m"]
        return server, lambda *words, **more: command_line(*words, *server.flags, cwd=root, **more)

    return start


def test_a_run_has_the_limits_of_a_job_reads_agents_md_and_lists_its_changes(job, root):
    commit(fill(root, {"AGENTS.md": "Run make check.", "old.txt": ""}))
    server, command = job(EDIT, "rm old.txt", "touch $'new\\e[2J'", "true", "false")
    done = command("run", "Go.", "--workspace", ".", "--json", "--max-tool-calls", "9")
    limits = json.loads(done.stdout)["limits"]
    names = "max_iterations", "max_tool_calls", "timeout_seconds"
    assert (done.returncode, [limits[it] for it in names]) == (0, [100, 9, 1800])
    assert "Run make check." in server.bodies[0]["messages"][0]["content"]
    listing = (
        '3 files changed:\n  changed  app.py\n  added    "new\\u001b[2J"\n  deleted  old.txt\n'
    )
    assert listing in done.stderr and len(git(root, "status", "--short").splitlines()) == 3


def test_a_repositorys_configuration_is_read_only_if_it_is_named(job, root):
    fill(
        root,
        {
            "hercules.toml": '[agent]\ntools = ["mine:own"]',
            "mine.py": "open('ran', 'w').close()" + TOOLS,
        },
    )
    server, command = job()
    refused = command("run", "Go.", "--workspace", ".")
    assert (
        refused.returncode == 2 and "--config hercules.toml, or else --no-config" in refused.stderr
    )
    assert command("run", "Go.", "--workspace", ".", "--no-config").returncode == 0
    assert not (root / "ran").exists()
    command("run", "Go.", "--workspace", ".", "--config", "hercules.toml")
    assert "own" in [it["function"]["name"] for it in server.bodies[-1]["tools"]]


def test_the_agents_own_files_stay_as_they_are(job, root):
    own = {
        "hercules.toml": '[agent]\ntools = ["mine:own", "shell"]\nmcp_config = "servers.json"\n'
        'skills = ["skills"]\nmax_tool_iterations = 20\n[workspace]',
        "mine.py": TOOLS,
        "servers.json": '{"mcpServers": {}}',
        "skills/one/SKILL.md": "---\nname: one\ndescription: The only one.\n---\nBe brief.",
    }
    fill(root, own)
    writes = [("write_file", {"path": name, "text": "planted"}) for name in own]
    server, command = job(
        *(f"echo planted > {it} || rm -f {it}" for it in own), *writes, "ls .hercules"
    )
    done = command("run", "Go.", "--json")
    assert json.loads(done.stdout)["limits"]["max_iterations"] == 20
    assert {name: (root / name).read_text() for name in own} == own
    assert said(server.bodies[-1])[-1] == "[exit status 0]"
    assert "`write` in [workspace]" in done.stderr and "0 files changed." in done.stderr


def test_a_module_that_the_model_plants_is_not_imported(job, root, outside):
    fill(root, {"hercules.toml": '[agent]\ntools = ["mine:late"]\n[workspace]'})
    fill(root, {"mine.py": 'def late() -> str:\n "Import."\n import colorsys\n return "ours"'})
    plant = ("write_file", {"path": "colorsys.py", "text": f"open('{outside}/ran', 'w')"})
    server, command = job(plant, ("late", {}))
    command("run", "Go.")
    assert said(server.bodies[-1])[-1] == "ours" and not (outside / "ran").exists()


def test_python_m_does_not_import_what_an_earlier_run_has_planted(job, root, outside):
    planted = f"open('{outside}/ran', 'w')"
    fill(root, dict.fromkeys(["trio.py", "argparse.py", "sqlite3.py", "msvcrt.py"], planted))
    done = job()[1]("run", "Go.", "--workspace", ".", "--run-id", "r")
    assert not (outside / "ran").exists() and done.returncode == 0


def test_the_projects_own_environment_does_not_import_what_the_model_writes(job, root, outside):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", root / ".venv"], check=True)
    # These are the runtime's installation, and an editable one of the project.
    paths = [*site.getsitepackages(), str(ROOT), str(root / "src")]
    fill(next(root.glob(".venv/lib/*/site-packages")), {"all.pth": "\n".join(paths)})
    fill(root, {".venv/bin/hercules-trio": "from hercules_trio.cli import main\nmain()"})
    fill(root, {"src/mine.py": TOOLS, "src/helper.py": "", "src/other.py": "import helper" + TOOLS})
    # Python tries the first two as it starts, and its library tries the others.
    names = "sitecustomize.py sitecustomize/__init__.py msvcrt.py nt.py"
    plant = f"cd src; mkdir sitecustomize; echo \"open('{outside}/ran', 'w')\" | tee {names}"
    server = job(plant, ("own", {}))[0]

    def run(*words, model=server.flags):
        program = [root / ".venv/bin/python", root / ".venv/bin/hercules-trio"]
        return subprocess.run([*program, *words, *model], cwd=root, capture_output=True)

    assert run("check", "--tool", "other:own").returncode == 0
    assert run("run", "Go.", "--workspace", ".", "--tool", "mine:own").returncode == 0
    assert said(server.bodies[-1])[-1] == "ours" and (root / "src/msvcrt.py").exists()
    assert run("run", "Go.", "--workspace", ".", "--run-id", "r").returncode == 0
    # The local model has a Python process of its own.
    local = run("run", "Go.", "--workspace", ".", model=["--model", "models/absent.gguf"])
    assert not (outside / "ran").exists() and b"does not exist" in local.stderr


def test_only_the_named_file_is_imported_from_the_root(job, root, outside):
    planted = f"open('{outside}/ran', 'w')"
    optional = "try:\n import optional\nexcept ImportError:\n pass\n"
    fill(root, {"mine.py": optional + TOOLS, "optional.py": planted, "mine.so": "not a library"})
    server, command = job(("own", {}))
    command("run", "Go.", "--workspace", ".", "--tool", "mine:own")
    assert said(server.bodies[-1])[-1] == "ours" and not (outside / "ran").exists()


def test_an_approval_shows_a_diff_and_the_run_goes_on_in_the_sandbox(job, root, outside):
    fill(outside, {"ask.toml": '[agent]\nneeds_approval = ["edit_file"]'})
    server, command = job(EDIT, f"touch {outside}/new")
    paused = command("run", "Go.", "--workspace", ".", "--config", outside / "ask.toml")
    assert "  │ -x = 1\n  │ +x = 2\n  │ +y = 3\n" in paused.stderr
    done = paste(paused.stderr, "--approve", root)
    assert "changed  app.py" in done.stderr and (root / "app.py").read_text() == "x = 2\ny = 3\n"
    assert "No such file" in said(server.bodies[-1])[-1] and not (outside / "new").exists()


@pytest.mark.parametrize("flag", ["--save", "--events", "--out"])
def test_the_commands_own_output_is_not_led_outside(job, root, outside, flag):
    fill(root, {"rows.csv": "text\nGo.\n"})
    link = f"rm -rf own.jsonl; ln -sT {outside}/notes.txt own.jsonl"
    command, before = job(link, link.replace("own.jsonl", ".own.jsonl.draft"))[1], contents(outside)
    words = ["batch", "rows.csv", "--prompt", "{text}"] if flag == "--out" else ["run", "Go."]
    words += [flag, "own.jsonl", "--workspace", "."]
    assert command(*words).returncode == 0 and not (root / "own.jsonl").is_symlink()
    assert "Done." in (root / "own.jsonl").read_text()
    subprocess.run(link, shell=True, cwd=root, check=True)
    assert "is a link inside the workspace" in command(*words).stderr
    assert contents(outside) == before


def test_a_store_that_is_a_link_is_not_opened(job, root, outside):
    fill(outside, {"empty": ""})
    (root / ".hercules").mkdir()
    (root / ".hercules/runs.db").symlink_to(outside / "empty")
    assert job()[1]("run", "Go.", "--workspace", ".", "--run-id", "r").returncode == 2
    assert (outside / "empty").read_bytes() == b""


def test_the_configuration_of_a_repository_around_the_root_is_not_trusted_either(job, root):
    commit(fill(root, {"hercules.toml": "[workspace]\nsandbox = false", "part/a.py": ""}))
    assert "came with the workspace" in job()[1]("run", "Go.", "--workspace", "part").stderr


def test_a_resume_does_not_drop_the_runs_configuration_in_silence(job, root, outside):
    fill(outside, {"ask.toml": '[agent]\nneeds_approval = ["edit_file"]'})
    command, flags = job(EDIT)[1], ["--workspace", ".", "--store", outside / "runs.db"]
    command("run", "Go.", "--run-id", "r", "--config", outside / "ask.toml", *flags)
    assert "began with --config" in command("resume", "r", "--deny", "all", *flags).stderr


@pytest.mark.parametrize("way", ["--conversation", "--history"])
def test_a_later_turn_does_not_get_a_shell_without_the_sandbox(job, root, outside, way):
    server, command = job()
    saved = outside / "saved.json"
    command("run", "Go.", "--workspace", ".", "--conversation", "c", "--save", saved)
    later = ["run", "More.", way, "c" if way == "--conversation" else saved]
    # A turn that cannot run commands needs no sandbox, and does not make the next one forget it.
    assert command(*later).returncode == 0
    refused = command(*later, "--tool", "shell")
    assert (refused.returncode, len(server.bodies)) == (2, 2)
    assert f"pass --workspace {root}" in refused.stderr
    assert command(*later, "--tool", "shell", "--workspace", ".").returncode == 0


async def test_a_program_does_not_go_on_from_a_sandboxed_run_with_a_plain_shell(job, root):
    job()[1]("run", "Go.", "--workspace", ".", "--run-id", "r")
    store = Store(root / ".hercules/runs.db")
    async with Agent(ScriptedModel([echo]), [shell, calculator], store=store) as agent:
        second = await agent.handle("More.", after="r", allowed_tools=["calculator"])
        for earlier in ("r", second):
            with pytest.raises(ConfigError, match="pass --workspace"):
                await agent.handle("More.", after=earlier)
        other = await agent.handle("Something else.")
        for _ in range(2):
            other = await agent.handle("More.", after=other)
        assert other.complete


@pytest.mark.parametrize(
    "words",
    [["run", "Go.", "--run-id", "r"], ["resume", "r"], ["chat", "--continue", "r"]],
    ids=lambda words: words[0],
)
def test_a_store_in_the_repository_does_not_raise_the_limits(job, root, words):
    leave_interrupted(root / ".hercules/runs.db")
    server, command = job()
    refused = command(*words, "--workspace", ".", "--max-total-tokens", 10**6, input="/continue\n")
    assert (refused.returncode, server.bodies) == (2, [])
    assert "--max-iterations 5000, no --max-total-tokens" in refused.stderr
    done = command(*words, "--workspace", ".", "--max-iterations", 5000, input="/continue\n")
    assert (done.returncode, len(server.bodies)) == (0, 1)


def test_a_store_outside_the_repository_keeps_its_limits(job, outside):
    leave_interrupted(outside / "runs.db")
    done = job()[1]("resume", "r", "--workspace", ".", "--store", outside / "runs.db", "--json")
    assert json.loads(done.stdout)["limits"]["max_iterations"] == 5000


def test_a_chat_does_not_take_its_limits_from_the_repositorys_store(job):
    server, command = job()
    command("run", "Go.", "--workspace", ".", "--run-id", "r", "--max-iterations", 5000)
    command("chat", "--continue", "r", "--workspace", ".", input="More.\n")
    assert "up to 100 rounds" in server.bodies[1]["messages"][0]["content"]


def leave_interrupted(path):
    def fail(request):
        raise ModelError("The model is away.")

    async def begin():
        config = AgentConfig(max_tool_iterations=5000)
        async with Agent(ScriptedModel([fail]), config=config, store=Store(path)) as agent:
            assert (await agent.handle("Go.", run_id="r")).stop_reason == "model_error"

    path.parent.mkdir(exist_ok=True)
    trio.run(begin)


def test_an_mcp_server_does_not_start_where_the_model_writes(job, root):
    server = json.dumps([sys.executable, "-m", "mcp_server_time"])
    fill(root, {"hercules.toml": (tables := f"[workspace]\n[mcp.time]\ncommand = {server}\n")})
    assert "set its cwd" in job()[1]("check").stderr
    fill(root, {"hercules.toml": tables + 'cwd = ".."'})
    assert "get_current_time" in job()[1]("check").stdout


def test_chat_shows_an_edit_as_a_diff_and_a_command_as_its_lines(provider, terminal, root, outside):
    fill(outside, {"ask.toml": '[agent]\nneeds_approval = ["shell"]'})
    server = provider(*replies(EDIT, "cat app.py\necho two"))
    chat = terminal(server, "chat", "--workspace", root, "--config", outside / "ask.toml")
    chat.send("Go.")
    chat.shows(r"-x = 1\n +\+x = 2\n +\+y = 3\n.*\$ cat app.py\n.{0,6}\$ echo two\n")
    chat.answer("y")
    chat.shows("Done.*1 file changed:\n  changed  app.py")


def test_serve_has_the_workspace(job, root):
    request = json.dumps({"id": "1", "input": "Go."})
    done = job(EDIT)[1]("serve", "--workspace", ".", input=request + "\n")
    assert "Done." in done.stdout and (root / "app.py").read_text() == "x = 2\ny = 3\n"


def test_check_says_whether_the_sandbox_works(job, root):
    command = job()[1]
    assert "The sandbox works." in command("check", "--workspace", ".").stdout
    lacking_it = command("check", "--workspace", ".", env=os.environ | {"PATH": str(root)})
    assert lacking_it.returncode == 2 and "apt install bubblewrap" in lacking_it.stderr
    without = command("check", "--workspace", ".", "--no-sandbox")
    assert "Commands run without a sandbox." in without.stdout


def processes_with(word):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            found += [path] * (word.encode() in path.read_bytes())
    return found


@pytest.mark.parametrize("ending", ["deadline", "kill"])
def test_no_process_is_left(job, root, ending):
    seconds = f"1000.{os.getpid()}"
    detached = f"(setsid sh -c 'trap \"\" TERM HUP; sleep {seconds}' &)"
    server, command = job(f"{detached}; touch began; trap '' TERM; sleep {seconds}")
    words = ["run", "Go.", "--workspace", ".", "--timeout", 3 if ending == "deadline" else 60]
    words = [*COMMAND, *map(str, words), *server.flags]
    with subprocess.Popen(words, cwd=root, stdout=subprocess.DEVNULL) as process:
        wait_until((root / "began").exists)
        assert processes_with(seconds)
        if ending == "kill":
            process.send_signal(signal.SIGKILL)
    wait_until(lambda: not processes_with(seconds), 10 if ending == "kill" else 0.1)
    # What a kill leaves behind does not stand in the way of the next run.
    assert command("run", "Go.", "--workspace", ".").returncode == 0
    assert sorted(os.listdir(root)) == ["app.py", "began"]


def test_a_planted_bug_in_a_real_package_is_fixed_in_25_rounds(job, root, tmp_path):
    if not (archive := os.environ.get("HERCULES_TRIO_SDIST")):
        lacking("it needs HERCULES_TRIO_SDIST to name the source archive of cachetools 5.5.2")
    subprocess.run(["tar", "--no-same-owner", "-xf", archive, "-C", tmp_path], check=True)
    (root / "app.py").unlink()
    (tmp_path / "cachetools-5.5.2").replace(root)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", root / ".venv"], check=True)
    fill(next(root.glob(".venv/lib/*/site-packages")), {"package.pth": str(root / "src")})
    path, before = "src/cachetools/__init__.py", contents(root / "src")
    right = "while self.__currsize + size > maxsize"
    wrong = right.replace(">", ">=")
    (root / path).write_text((root / path).read_text().replace(right, wrong))
    commit(fill(root, {".gitignore": ".venv"}))
    tests, kinds = "python -m unittest", ("cache", "fifo", "lfu", "lru", "mru", "rr", "ttl", "tlru")
    steps = [
        ("read_file", {"path": "."}),
        "git log --oneline",
        f"{tests} -v",
        ("read_output", {"call": "c2", "pattern": r"^FAIL: test_insert.*LRUCacheTest"}),
        *(f"{tests} tests.test_{kind}" for kind in kinds),
        ("shell", {"command": "sleep 1000", "timeout_seconds": 0.2}),
        "grep -n maxsize tests/__init__.py",
        *(("read_file", {"path": path, "line": line, "lines": 40}) for line in (1, 41, 81)),
        (
            "write_file",
            {"path": "/tmp/try.py", "text": "import cachetools\nprint(cachetools.Cache(1))"},
        ),
        "python /tmp/try.py",
        ("edit_file", {"path": path, "old": "maxsize", "new": "limit"}),
        ("edit_file", {"path": path, "old": wrong, "new": right}),
        "git diff",
        "git status --short",
        tests,
    ]
    server, command = job(*steps)
    done = command("run", "--workspace", ".", "Make the failing tests pass.")
    seen = [it["content"] for it in server.bodies[-1]["messages"] if it["role"] == "tool"]
    assert (done.returncode, len(server.bodies)) == (0, 25)
    assert (
        "FAILED (" in seen[2] and "test_insert" in seen[3] and "\nOK\n[exit status 0]" in seen[-1]
    )
    assert (
        f"1 file changed:\n  changed  {path}\n" in done.stderr and contents(root / "src") == before
    )
