"""The work that has to run in the sandbox with no settings."""

import os
import shutil
import subprocess
import sys

import pytest

from hercules_trio.testing import call
from tests.support.servers import lacking
from tests.workspace.conftest import commit, fill, git

pytestmark = pytest.mark.usefixtures("bubblewrap")

SERVER = """
import http.server, threading, urllib.request
server = http.server.HTTPServer(("localhost", 0), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(urllib.request.urlopen(f"http://localhost:{server.server_port}/app.py").read().decode())
"""


def test_the_projects_environment_is_used_without_being_activated(do, root, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", root / ".venv"], check=True)
    fill(next(root.glob(".venv/lib/*/site-packages")), {"installed.py": "print('found')"})
    monkeypatch.setenv("PATH", f"{os.path.dirname(shutil.which('bwrap'))}:{os.defpath}")
    code = "import installed, multiprocessing, sqlite3, ssl; multiprocessing.Lock()"
    assert do(f"python -c '{code}'") == ["found\n[exit status 0]"]


def test_a_test_can_start_a_server_of_its_own(do, root):
    fill(root, {"serve.py": SERVER})
    assert "x = 1" in do(f"{sys.executable} serve.py")[0]


@pytest.mark.parametrize(
    ("program", "command"),
    [
        ("node", "node -p '6 * 7'"),
        ("cc", "echo 'int main() { return 42; }' | cc -x c - -o /tmp/a && /tmp/a || echo $?"),
    ],
)
def test_a_program_of_the_system_runs(do, program, command):
    if not shutil.which(program):
        lacking(f"it needs {program}")
    assert do(command) == ["42\n[exit status 0]"]


def test_pyenv_runs_its_chosen_python(do, root, monkeypatch):
    if not shutil.which("pyenv"):
        pytest.skip("it needs pyenv")
    home = subprocess.check_output(["pyenv", "root"], text=True).strip()
    version = min(it for it in os.listdir(f"{home}/versions") if it.startswith("3"))
    fill(root, {".python-version": version})
    monkeypatch.delenv("PYENV_VERSION", raising=False)
    monkeypatch.setenv("PATH", f"{home}/shims:{os.path.dirname(shutil.which('bwrap'))}:/bin")
    assert do("python -V") == [f"Python {version}\n[exit status 0]"]


@pytest.mark.parametrize("is_worktree", [False, True])
def test_git_shows_the_history_and_the_changes(do, root, tmp_path, is_worktree):
    if is_worktree:
        commit(first := root.rename(tmp_path / "first"))
        git(first, "worktree", "add", "-q", root)
    else:
        commit(root)
    seen = do(
        "echo 'x = 2' > app.py; git status --short", "git diff", "git log", "git commit -am a"
    )
    assert seen[0] == " M app.py\n[exit status 0]" and "-x = 1\n+x = 2\n" in seen[1]
    assert "The first commit" in seen[2] and len(git(root, "log", "--oneline").splitlines()) == 1


def test_the_temporary_folder_is_private_and_shared_with_the_file_tools(do):
    name = f"/tmp/scratch-{os.getpid()}"
    seen = do(
        call("write_file", path=name, text="a"), f"echo b >> {name}", call("read_file", path=name)
    )
    assert seen[2] == "ab\n" and not os.path.exists(name)
    assert "No such file" in do(f"cat {name}")[0]


def test_a_command_that_hangs_costs_only_its_own_time(do):
    longer = call("shell", command="sleep 1.2; echo woke", timeout_seconds=30)
    seen = do("echo began; sleep 1000", longer, command_timeout_seconds=1)
    assert "began\n[the command timed out after 1 s]" in seen[0] and seen[1].startswith("woke")


def test_rustup_runs(do):
    if not shutil.which("rustup"):
        pytest.skip("it needs rustup")
    assert do("cargo new -q --vcs none a && cd a && cargo run -q")[0].startswith("Hello, world!")


def test_the_home_folder_is_the_same_for_the_file_tools(do):
    assert do("echo mine > ~/notes", call("read_file", path="~/notes"))[1] == "mine\n"


def test_a_clean_repository_looks_clean(do, root, outside, monkeypatch):
    commit(fill(root, {"test.pem": "a certificate"}))
    fill(root, {"app.py": "x = 1\r\n", ".idea/state": ""})
    fill(outside, {".gitconfig": "[core]\nautocrlf = true", ".config/git/ignore": ".idea"})
    monkeypatch.setenv("HOME", str(outside))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    assert do("git diff 2>/dev/null; git clean -fd") == ["[exit status 0]"]


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("git stash", "has not added, committed, stashed"),
        ("git add -A", "has not added, committed, stashed"),
        (
            f"{sys.executable} -c 'import ssl; ssl.create_default_context(cafile=\"a.pem\")'",
            "files_allow",
        ),
    ],
)
def test_what_cannot_work_is_explained(do, root, command, said):
    commit(fill(root, {"a.pem": ""}))
    assert said in do(f"echo >> app.py; {command}")[0]


def test_a_folder_of_a_larger_repository_names_what_it_needs(do, root):
    commit(root.parent)
    assert f"This may need {root.parent}, which" in do("git log")[0]
    assert "The first commit" in do("git log", read=[root.parent])[0]
