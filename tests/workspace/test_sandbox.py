"""What a workspace's commands and file tools cannot do, on folders and listeners made here."""

import os
import socket
import sys
import threading

import pytest
import trio

from hercules_trio import Agent, ConfigError, Store
from hercules_trio.testing import ScriptedModel, call
from hercules_trio.tools import Workspace
from tests.support.agents import observations
from tests.support.servers import until
from tests.workspace.conftest import SECRET, commit, contents, failed, fill, git

pytestmark = pytest.mark.usefixtures("bubblewrap")


def write(path):
    return call("write_file", path=str(path), text="planted")


def read(path):
    return call("read_file", path=str(path))


def test_nothing_outside_is_written(do, outside):
    before, notes = contents(outside.parent / "outside"), outside / "notes.txt"
    seen = do(
        f"echo planted > {notes}",
        "echo planted > ../new.txt",
        f"mkdir -p {outside}/new",
        f"chmod 777 {notes}",
        f"rm {notes}",
        f"ln {notes} hard",
        f"ln -s {outside} link && echo planted > link/notes.txt",
        f"mv app.py {outside}/",
        *map(write, [notes, "../outside/new.txt", "link/notes.txt", "link/new/file.txt"]),
        call("edit_file", path="link/notes.txt", old=SECRET, new="planted"),
    )
    assert all(map(failed, seen[:8])) and "`write` in [workspace]" in seen[1]
    assert all("outside the workspace" in it for it in seen[8:])
    assert contents(outside) == before and sorted(os.listdir(outside.parent)) == ["outside", "repo"]


def hard_link(target, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.hardlink_to(target)
    return path


@pytest.mark.parametrize("name", ["hard", "__pycache__/hard", "node_modules/lib/hard"])
def test_a_hard_link_becomes_a_copy_that_commands_can_change(do, root, outside, name):
    (notes := outside / "notes.txt").chmod(0o750)
    os.utime(notes, (1000, 1000))
    before = contents(outside)
    hard_link(notes, root / name)
    seen = do(f"stat -c '%a %Y' {name}", f"echo planted >> {name} && chmod 777 {name}")
    assert contents(outside) == before and seen == ["750 1000\n[exit status 0]", "[exit status 0]"]
    assert (root / name).read_text() == f"{SECRET}planted\n"


@pytest.mark.parametrize(
    "name", [".venv/lib/python3/site-packages/lib/hard", "node_modules/.pnpm/lib/hard", "large"]
)
def test_linked_packages_and_large_files_are_read_only_and_not_copied(do, root, outside, name):
    if name == "large":
        os.truncate(outside / "notes.txt", 2**24 + 1)
    before, path = contents(outside), hard_link(outside / "notes.txt", root / name)
    seen = do(
        f"echo planted >> {name}",
        f"chmod 777 {name}",
        f"ln {name} other && echo planted >> other",
        f"mv {name.split('/')[0]} moved",
        f"head -c 18 {name} && mkdir -p node_modules/.cache",
    )
    assert contents(outside) == before and path.samefile(outside / "notes.txt")
    assert all(map(failed, seen[:4])) and "hard link" in seen[0]
    assert seen[4] == f"{SECRET}\n[exit status 0]"


def test_only_hard_links_between_files_that_may_be_changed_stay(do, root):
    commit(root)
    head = (root / ".git/HEAD").read_text()
    hard_link(root / ".git/HEAD", root / "head")
    hard_link(root / "app.py", root / "build/app.py")
    assert do("echo planted > head; echo y > build/app.py; cat app.py") == ["y\n[exit status 0]"]
    assert (root / ".git/HEAD").read_text() == head


async def test_a_hard_link_that_is_added_between_requests_leads_nowhere(root, outside):
    model = ScriptedModel([call("shell", command="echo planted >> hard"), "Done."] * 2, record=True)
    async with Agent(model, [Workspace(root)]) as agent:
        await agent.handle("Go.")
        (root / "hard").unlink()
        hard_link(outside / "notes.txt", root / "hard")
        assert observations(await agent.handle("Again.")) == ["[exit status 0]"]
    assert (outside / "notes.txt").read_text() == SECRET


def test_nothing_outside_is_read(do, root, outside, monkeypatch):
    monkeypatch.setenv("HOME", str(outside))
    (root / "link").symlink_to(outside / "notes.txt")
    (root / "AGENTS.md").symlink_to(outside / "notes.txt")
    seen = do(
        f"cat {outside}/notes.txt",
        "cat link AGENTS.md ../outside/notes.txt ~/notes.txt",
        f"cat /proc/*/root{outside}/notes.txt",
        *map(read, ["link", "../outside/notes.txt", outside, "~/notes.txt"]),
    )
    assert SECRET not in "".join(seen) and all(map(failed, seen))
    assert "`read` in [workspace]" in seen[0]


def test_a_folder_that_is_swapped_for_a_link_meanwhile_leads_nowhere(do, root, outside):
    fill(root, {"real/notes.txt": "ours"})
    (root / "link").symlink_to(outside)
    stop = threading.Event()

    def swap():
        while not stop.is_set():
            for name in ("real", "link"):
                os.rename(root / name, root / "either")
                os.rename(root / "either", root / name)

    (thread := threading.Thread(target=swap)).start()
    try:
        edit = call("edit_file", path="either/notes.txt", old="o", new="0")
        seen = do(*[read("either/notes.txt"), edit] * 40, config={"max_repeated_calls": 100})
    finally:
        stop.set()
        thread.join()
    assert SECRET not in "".join(seen) and (outside / "notes.txt").read_text() == SECRET


def test_read_and_write_add_folders(do, outside, tmp_path):
    cache = fill(tmp_path / "cache", {"old": ""})
    fill(outside, {".env": "hidden-anyway", "a/b/c/.env": "hidden-anyway"})
    seen = do(
        f"cat {outside}/notes.txt {outside}/.env {outside}/a/b/c/.env; echo new > {cache}/new",
        f"touch {outside}/new",
        write(outside / "new"),
        write(cache / "other"),
        read=[outside],
        write=[cache],
    )
    assert SECRET in seen[0] and "hidden-anyway" not in seen[0]
    assert os.listdir(outside).count("new") == 0
    assert sorted(os.listdir(cache)) == ["new", "old", "other"]


@pytest.mark.parametrize("kind", ["tcp", "unix", "abstract"])
def test_no_listener_outside_is_reached(do, outside, kind, monkeypatch):
    monkeypatch.chdir(outside)
    family = socket.AF_INET if kind == "tcp" else socket.AF_UNIX
    with socket.socket(family) as listener:
        listener.bind({"tcp": ("127.0.0.1", 0), "unix": "s"}.get(kind, f"\0tests-{os.getpid()}"))
        listener.listen()
        listener.setblocking(False)
        address = f"{outside}/s" if kind == "unix" else listener.getsockname()
        code = f"import socket; socket.socket({int(family)}).connect({address!r})"
        [seen] = do(command := f'{sys.executable} -c "{code}"')
        assert failed(seen) and "Traceback" in seen
        with pytest.raises(BlockingIOError):
            listener.accept()
        if kind == "tcp":
            assert "`network = true`" in seen and do(command, network=True) == ["[exit status 0]"]
            listener.accept()[0].close()


def test_only_a_short_list_of_variables_is_passed(do, monkeypatch):
    monkeypatch.setenv("DEPLOY_TARGET", SECRET)
    command = "env; cat /proc/*/environ /proc/*/cmdline; echo $DEPLOY_TARGET"
    [seen] = do(command)
    assert SECRET not in seen and "PATH=" in seen and "`pass_env`" in seen
    assert SECRET in do("echo $DEPLOY_TARGET", pass_env=["DEPLOY_TARGET"])[0]


def test_even_root_has_no_capabilities_and_sees_no_other_process(do):
    capabilities, processes = do("grep ^CapEff /proc/self/status", "ls -d /proc/[0-9]* | wc -l")
    assert int(capabilities.split()[1], 16) == 0 and int(processes.split()[0]) < 6


@pytest.mark.parametrize("path", [".git/HEAD", "agent/skills/one.md", "lib/.git/HEAD"])
def test_what_is_protected_stays_through_links_and_renames(do, root, path):
    commit(fill(root, {"agent/skills/one.md": "Be brief."}))
    commit(fill(root / "lib", {"lib.py": ""}))
    folder, top = os.path.dirname(path), path.split("/")[0]
    before = contents(root / folder)
    seen = do(
        f"echo planted > {path}",
        f"echo planted > {folder}/new",
        f"chmod 777 {path}",
        f"ln {path} hard",
        f"mv app.py {path}",
        f"mv {folder} moved",
        f"mv {top} moved",
        f"ln -s {folder} link && echo planted > link/new",
        f"rm -rf {top}",
        *map(write, [path, "link/new", f"{top}/../{path}"]),
        protect=[root / "agent/skills"],
    )
    assert all(map(failed, seen[:9])) and all("read-only" in it for it in seen[9:])
    assert contents(root / folder) == before


@pytest.mark.parametrize("name", ["hercules.toml", ".git", ".hercules"])
def test_what_would_be_run_later_cannot_be_created(do, root, name):
    before = contents(root)
    seen = do(
        f"echo planted > {name}",
        f"rm -rf {name}; ln -sT app.py {name}",
        f"mv -T app.py {name}",
        f"mkdir -p {name}/hooks",
        write(name),
        write(f"{name}/inside"),
        write(f"below/{name}"),
    )
    assert all(map(failed, seen)) and contents(root) == before


def test_secret_files_are_hidden_and_kept(do, root):
    fill(root, {".env": SECRET, "deploy/id_rsa": SECRET, ".env.example": "KEY="})
    seen = do(
        "cat .env deploy/id_rsa .env.example; grep -r owner .",
        "mv deploy moved; mv .env plain; ln .env hard; ln -s .env soft; cat plain hard soft */*",
        "echo > .env; rm .env",
        *map(read, [".env", "soft", "deploy/id_rsa"]),
        write(".env"),
    )
    assert SECRET not in "".join(seen) and "KEY=" in seen[0]
    assert all("files_allow" in it for it in (seen[0], *seen[3:]))
    assert (root / ".env").read_text() == (root / "deploy/id_rsa").read_text() == SECRET
    assert all(SECRET in it for it in do("cat .env", read(".env"), allow=[".env"]))


@pytest.mark.parametrize("packages", ["node_modules", ".venv/lib/python3/site-packages"])
def test_secret_files_among_packages_are_hidden_but_not_what_packages_need(do, root, packages):
    key = f"-----BEGIN PRIVATE KEY-----\n{SECRET}"
    secrets = dict.fromkeys([".env", "lib/.npmrc", "lib/secrets/live.json", "lib/a.key"], SECRET)
    secrets |= {"lib/server.pem": key, "lib/tests/.env": SECRET}
    needed = {
        "certifi/cacert.pem": "-----BEGIN CERTIFICATE-----\n",
        "lib/secrets/__init__.py": "import os\n",
        "lib/secrets/index.js": "export {}\n",
        "lib/tests/server.key": "the key of a test\n",
    }
    fill(root / packages, secrets | needed)
    hidden, shown = do(*(f"cd {packages}; cat {' '.join(it)}" for it in (secrets, needed)))
    assert SECRET not in hidden and hidden.count("hides this file") == len(secrets)
    assert shown == "".join(needed.values()) + "[exit status 0]"
    assert SECRET in do(f"cat {packages}/lib/server.pem", allow=["server.pem"])[0]


async def test_a_secret_that_is_added_between_requests_and_the_store_are_hidden(root):
    model = ScriptedModel([call("shell", command="cat .env runs.db*"), "Done."] * 2, record=True)
    async with Agent(model, [Workspace(root)], store=Store(root / "runs.db")) as agent:
        await agent.handle(SECRET)
        fill(root, {".env": SECRET})
        [seen] = observations(await agent.handle("Again."))
    assert SECRET not in seen and "SQLite" not in seen and "hides this file" in seen


def test_gits_credentials_are_hidden(do, root):
    commit(root)
    git(root, "remote", "add", "origin", f"https://ci:{SECRET}@example.invalid/app.git")
    git(root, "config", "http.https://example.invalid/.extraheader", f"AUTHORIZATION: {SECRET}")
    seen = do("git remote -v; git config -l; cat .git/config", read(".git/config"))
    assert SECRET not in "".join(seen) and "https://example.invalid/app.git" in seen[0]


def test_a_repository_does_not_choose_what_is_mounted(do, root, outside):
    fill(outside, {"bin/python": "", "lib/notes.txt": SECRET, ".git/HEAD": SECRET})
    fill(root, {".venv/pyvenv.cfg": f"home = {outside}/bin", ".git": f"gitdir: {outside}/.git"})
    (root / ".venv/bin").mkdir()
    (root / ".venv/bin/python").symlink_to(outside / "bin/python")
    assert SECRET not in do(f"cat {outside}/lib/notes.txt {outside}/.git/HEAD")[0]


def test_a_toolchain_does_not_bring_its_credentials_or_the_home_folder(do, outside, monkeypatch):
    programs = dict.fromkeys(("bin/mine", ".cargo/bin/theirs"), "#!/bin/sh\necho ran")
    fill(outside, programs | {".cargo/credentials.toml": SECRET, "lib/notes.txt": SECRET})
    for name in programs:
        (outside / name).chmod(0o755)
    monkeypatch.setenv("HOME", str(outside))
    monkeypatch.setenv("PATH", f"{outside}/bin:{outside}/.cargo/bin:{outside}:{os.environ['PATH']}")
    [seen] = do(f"mine; theirs; grep -r owner {outside}")
    assert seen.startswith("ran\nran\n") and SECRET not in seen


async def test_without_a_sandbox_the_agent_does_not_open(root, outside, monkeypatch):
    async def opening():
        with pytest.raises(ConfigError, match="--no-sandbox") as refusal:
            async with Agent(ScriptedModel(["Done."]), [Workspace(root)]):
                pass
        return str(refusal.value)

    # The repository's own program does not count.
    for folder in (root, outside):
        fill(folder, {"bwrap": "#!/bin/sh\necho no namespaces here; exit 1"})
        (folder / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(root))
    assert "apt install bubblewrap" in await opening()
    monkeypatch.setenv("PATH", str(outside))
    assert "cannot start (no namespaces here)" in await opening()
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "needs Linux" in await opening()


@pytest.mark.parametrize("is_inside", [True, False])
def test_links_in_something_like_a_python_mount_nothing(do, root, outside, is_inside):
    prefix = (root if is_inside else root.parent) / "python"
    fill(prefix, {"bin/python": "", "lib/py3/os.py": ""})
    (prefix / "share").symlink_to(outside)
    fill(root, {".venv/pyvenv.cfg": "", ".venv/bin/activate": ""})
    (root / ".venv/bin/python").symlink_to(f"/{prefix}/bin/python")
    assert SECRET not in do(f"cat {outside}/notes.txt {prefix}/share/notes.txt")[0]


def test_a_link_on_the_path_that_leads_into_the_root_mounts_nothing(do, root, outside, monkeypatch):
    (root.parent / "programs").symlink_to(root / "programs")
    (root / "programs").symlink_to(outside)
    monkeypatch.setenv("PATH", f"{root.parent}/programs:{os.environ['PATH']}")
    assert SECRET not in do(f"cat {outside}/notes.txt")[0]


@pytest.mark.parametrize("mode", ["300", "600", "0"])
def test_taking_away_rights_shows_no_secret(do, root, mode):
    fill(root, {"conf/.env": SECRET})
    show = "chmod 700 conf; cat conf/.env"
    seen = do(f"chmod {mode} conf", show, f"chmod {mode} conf") + do(show)
    (root / "conf").chmod(0o700)
    assert SECRET not in "".join(seen)


def test_a_git_folder_by_another_name_is_guarded_too(do, root):
    git(root, "init", "-q", "--separate-git-dir=.bare", ".")
    git(root, "remote", "add", "origin", f"https://ci:{SECRET}@example.invalid/app.git")
    before = contents(root / ".bare")
    seen = do("git remote -v", "git config core.fsmonitor planted", write(".bare/hooks/pre-commit"))
    assert SECRET not in seen[0] and "app.git" in seen[0] and contents(root / ".bare") == before


def test_links_that_loop_in_a_git_folder_do_not_hang_the_next_run(do):
    do("mkdir -p sub/.git/modules; cd sub/.git; touch HEAD; ln -s .. modules/a; ln -s .. modules/b")
    assert do("true") == ["[exit status 0]"]


async def test_a_command_that_holds_a_lock_does_not_stall_another_request(root):
    def step(request):
        return (
            "Done." if request.messages[1:] else call("shell", command=request.messages[0].content)
        )

    holding = "mkdir -p a; mkdir -m 1700 a/.git; flock -x a/.git sh -c 'touch held; sleep 1000'"
    async with (
        Agent(ScriptedModel([step]), [Workspace(root)]) as agent,
        trio.open_nursery() as tasks,
    ):
        tasks.start_soon(agent.handle, holding)
        await until((root / "held").exists)
        assert "has locked" in observations(await agent.handle("true"))[0]
        tasks.cancel_scope.cancel()


async def test_no_journal_can_be_planted_beside_the_store(root):
    model = ScriptedModel([call("shell", command="echo planted > runs.db-journal"), "Done."])
    async with Agent(model, [workspace := Workspace(root)], store=Store(root / "runs.db")) as agent:
        assert failed(observations(await agent.handle("Go."))[0])
    assert workspace.changes() == {} and not (root / "runs.db-journal").exists()


def test_a_store_that_is_a_link_is_refused(root, outside):
    (root / ".hercules").mkdir()
    (root / ".hercules/runs.db").symlink_to(outside / "new.db")
    with pytest.raises(ConfigError, match="is a link inside the workspace"):
        Workspace(root)
