"""`run_command` and the supervisor: no process that a command starts outlives it.

No test here forces a pid to be reused, or times one grace period across several trees.
"""

import os
import signal
import subprocess
import sys
from functools import partial

import pytest
import trio

from hercules_trio import AgentConfig, LoopContext
from hercules_trio._process import tree
from hercules_trio.tools import run_command
from tests.fixtures.processes import (
    alive,
    cancel_when,
    holdings,
    linux_only,
    listed,
    read_pids,
    stubborn_tree,
    until,
)

pytestmark = linux_only
needs_lists_of_children = pytest.mark.skipif(
    not os.path.exists("/proc/thread-self/children"), reason="the kernel does not list children"
)

RUNTIME = """
import os, sys, time, trio
from hercules_trio.tools import run_command

async def main():
    async with trio.open_nursery() as nursery:
        nursery.start_soon(run_command, sys.argv[1])
        if sys.argv[2:]:
            await trio.sleep(0.1)
            if (pid := os.fork()) == 0:
                time.sleep(60)
                os._exit(0)
            with open(sys.argv[2], "w") as file:
                file.write(str(pid))

trio.run(main)
"""


@pytest.fixture
def pids(tmp_path):
    return tmp_path / "pids"


@pytest.fixture(params=["lists of children", "no lists"])
def either_kernel(request, monkeypatch):
    """Run a test again as if on a kernel that does not list each process's children."""
    if request.param == "no lists":
        run_first_in_supervisor(monkeypatch, "os.access = lambda *arguments: False")


def run_first_in_supervisor(monkeypatch, code):
    monkeypatch.setattr(tree, "_BOOTSTRAP", f"import os, sys\n{code}\n{tree._BOOTSTRAP}")


async def test_reports_both_streams_and_the_status(tmp_path):
    result = await run_command("pwd; cat; printf 'caf\\303\\251 \\377' >&2; exit 3", cwd=tmp_path)
    assert (result.exit_status, result.stdout, result.stderr) == (3, f"{tmp_path}\n", "café \\xff")
    assert not result.truncated and not result.timed_out


async def test_a_list_is_not_read_by_a_shell():
    assert (await run_command(["echo", "$HOME; *"])).stdout == "$HOME; *\n"


async def test_the_command_gets_only_its_streams_and_ordinary_signals():
    assert (await run_command(["ls", "/proc/self/fd"])).stdout.split() == ["0", "1", "2", "3"]
    assert (await run_command("yes | head -1")).stderr == ""
    assert (await run_command("kill -INT $$; sleep 5")).exit_status == -signal.SIGINT


async def test_keeps_the_head_and_the_tail():
    result = await run_command("seq 1000000", max_output_bytes=100)
    assert result.truncated and len(result.stdout) < 150
    assert result.stdout.startswith("1\n2\n") and result.stdout.endswith("999999\n1000000\n")


async def test_a_cut_leaves_no_half_of_a_word():
    key = "sk-0123456789abcdefghij"
    text = f"{'. ' * 45}{key} {'. ' * 500}{key}{' .' * 45}"
    result = await run_command(["printf", text], max_output_bytes=200)
    assert "sk-" not in result.stdout and "hij" not in result.stdout


async def test_a_timeout_keeps_the_output_of_an_endless_command():
    result = await run_command(["yes"], timeout_seconds=0.5, max_output_bytes=1000)
    assert result.timed_out and result.truncated and result.stdout.startswith("y\ny\n")
    assert result.exit_status == -signal.SIGTERM


@pytest.mark.parametrize(
    ("command", "settings", "error", "words"),
    [
        (["no-such-program"], {}, FileNotFoundError, "no-such-program"),
        (["/etc/passwd"], {}, PermissionError, "/etc/passwd"),
        ("true", {"cwd": "/no/such/folder"}, FileNotFoundError, "/no/such/folder"),
        ([], {}, ValueError, "empty"),
        (["echo", "a\0b"], {}, ValueError, "NUL"),
        (["echo", 1], {}, TypeError, "must be a string"),
        ("x" * 200_000, {}, ValueError, "longer than"),
        ("true", {"env": {"A=B": "c"}}, ValueError, "'='"),
        ("true", {"pass_env": "HOME"}, ValueError, "list of variable names"),
        ("true", {"timeout_seconds": 0}, ValueError, "above zero"),
    ],
    ids=range(10),
)
async def test_what_cannot_start_is_named(command, settings, error, words):
    before = holdings()
    with pytest.raises(error, match=words):
        await run_command(command, **settings)
    assert not holdings() - before


async def test_jobs_of_a_command_that_succeeded_end_though_they_hold_its_output(pids):
    result = await run_command(stubborn_tree(pids) + "echo done")
    assert (result.exit_status, result.stdout) == (0, "done\n")
    assert len(read_pids(pids)) == 5 and not alive(read_pids(pids))


async def test_a_cancel_ends_the_tree_and_nothing_else(pids, either_kernel):
    with subprocess.Popen(["sleep", "60"]) as bystander:
        command = stubborn_tree(pids) + "wait"
        await cancel_when(lambda: len(read_pids(pids)) == 5, run_command, command)
        spared = bystander.poll() is None
        bystander.kill()
    assert spared and not alive(read_pids(pids))


async def test_a_process_can_clean_up_within_the_grace(pids, tmp_path):
    trap = f"sleep 0.2; seq 100000; touch {tmp_path}/clean; exit"
    command = f"trap '{trap}' TERM; sh -c 'echo $$ > {pids}; exec sleep 60' & wait"
    with LoopContext.initial(AgentConfig(grace_seconds=20)):
        await cancel_when(lambda: read_pids(pids), run_command, command)
    assert (tmp_path / "clean").exists()


async def test_each_process_gets_sigterm_once_wherever_it_is(pids, tmp_path, either_kernel):
    """The kernel lists the children of each thread apart, and a daemon is outside the group."""
    terms = tmp_path / "terms"
    program = f"""
import os, signal, threading, time

def note(path):
    with open(path, "a") as file:
        file.write(f"{{os.getpid()}}\\n")

def serve():
    note({str(pids)!r})
    signal.sigwait([signal.SIGTERM])
    note({str(terms)!r})
    if signal.sigtimedwait([signal.SIGTERM], 0.3):
        note({str(terms)!r})
    os._exit(0)

def start(leave_group):
    if os.fork() == 0:
        leave_group()
        serve()
    time.sleep(60)

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
for leave_group in (os.setsid, os.setpgrp, lambda: None):
    threading.Thread(target=start, args=[leave_group]).start()
serve()
"""
    with LoopContext.initial(AgentConfig(grace_seconds=20)):
        command = [sys.executable, "-Sc", program]
        await cancel_when(lambda: len(read_pids(pids)) == 4, run_command, command)
    assert sorted(read_pids(terms)) == sorted(read_pids(pids))


async def test_a_daemon_that_is_being_adopted_gets_sigterm(tmp_path, either_kernel):
    """When a command exits, the guard lists the tree just as the parent hands the tree over."""
    with LoopContext.initial(AgentConfig(grace_seconds=5)):
        for number in range(20):
            ready, clean = tmp_path / f"ready{number}", tmp_path / f"clean{number}"
            daemon = f'trap "touch {clean}; exit" TERM; : > {ready}; while :; do sleep 0.01; done'
            await run_command(f"setsid sh -c '{daemon}' & until [ -e {ready} ]; do :; done")
            assert clean.exists()


@needs_lists_of_children
async def test_a_daemon_whose_parent_vanishes_during_the_walk_gets_sigterm(
    pids, tmp_path, monkeypatch
):
    """The daemon's parent dies and is reaped just before the walk would have come to it."""
    ready, clean, script = tmp_path / "ready", tmp_path / "clean", tmp_path / "daemon"
    script.write_text(f'trap ": > {clean}; exit" TERM; : > {ready}; while :; do sleep 0.01; done')
    hook = f"""
import time
def interfere(name, details):
    if name == "os.listdir" and details[0].startswith("/proc/"):
        command, middle = map(int, open({str(pids)!r}).read().split())
        while details[0] == f"/proc/{{command}}/task" and os.path.exists(f"/proc/{{middle}}"):
            os.kill(middle, 9)
            time.sleep(0.05)
sys.addaudithook(interfere)
"""
    run_first_in_supervisor(monkeypatch, hook)
    command = f"(setsid sh {script} & wait) & echo $$ > {pids}; echo $! >> {pids}; sleep 60; :"
    with LoopContext.initial(AgentConfig(grace_seconds=5)):
        await cancel_when(
            lambda: ready.exists() and len(read_pids(pids)) == 2, run_command, command
        )
    assert clean.exists()


@needs_lists_of_children
async def test_ending_a_tree_looks_at_no_other_process(pids, tmp_path, monkeypatch):
    log = tmp_path / "opened"
    run_first_in_supervisor(
        monkeypatch,
        f"log = os.open({str(log)!r}, os.O_WRONLY | os.O_CREAT | os.O_APPEND)\n"
        "sys.addaudithook(lambda name, details: name in ('open', 'os.listdir')"
        " and os.write(log, f'{details[0]}\\n'.encode()))",
    )
    await cancel_when(lambda: len(read_pids(pids)) == 5, run_command, stubborn_tree(pids) + "wait")
    paths = log.read_text().splitlines()
    read = {int(path.split("/")[2]) for path in paths if path.startswith("/proc/")}
    assert read >= set(read_pids(pids)) and not alive(list(read)) and "/proc" not in paths


@pytest.mark.parametrize(
    "mishap",
    [
        "kill -9 0",
        "kill -9 $PPID",
        "kill -9 $(cut -d' ' -f4 /proc/$PPID/stat)",
        "kill -STOP $(cut -d' ' -f4 /proc/$PPID/stat) 0",
    ],
)
async def test_the_tree_ends_when_the_command_signals_its_supervisor(pids, mishap):
    result = await run_command(f"{stubborn_tree(pids)}{mishap}; sleep 60", timeout_seconds=1)
    assert result.exit_status < 0
    assert read_pids(pids) and not alive(read_pids(pids))


async def test_a_process_that_keeps_changing_its_id_and_session_is_caught(tmp_path):
    beat = tmp_path / "beat"
    hopper = f"""
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
fd, end = os.open({str(beat)!r}, os.O_WRONLY | os.O_CREAT | os.O_APPEND), time.time() + 10
while time.time() < end:
    if os.fork():
        os._exit(0)
    os.setsid()
    os.write(fd, b".")
"""
    await run_command([sys.executable, "-Sc", hopper])
    size = beat.stat().st_size
    await trio.sleep(0.2)
    assert beat.stat().st_size == size


async def test_a_tree_that_keeps_growing_ends(pids, either_kernel):
    command = f"trap '' TERM; for i in $(seq 500); do setsid sleep 60 & echo $! >> {pids}; done"
    await cancel_when(lambda: len(read_pids(pids)) > 20, run_command, command)
    assert not alive(read_pids(pids))


async def test_a_runtime_inside_the_tree_ends_with_it(pids):
    inner = [sys.executable, "-c", RUNTIME, stubborn_tree(pids) + "wait"]
    await cancel_when(lambda: len(read_pids(pids)) == 5, run_command, inner)
    assert not alive(read_pids(pids))


@pytest.mark.parametrize("forks", [False, True])
async def test_the_tree_ends_after_kill_9_of_the_runtime(pids, tmp_path, forks):
    fork = tmp_path / "fork"
    argv = [sys.executable, "-c", RUNTIME, stubborn_tree(pids) + "wait", *[str(fork)] * forks]
    with subprocess.Popen(argv) as runtime:
        try:
            started = await listed(pids, 5)
            await listed(fork, forks)
            runtime.kill()
            await until(lambda: not alive(started))
        finally:
            runtime.kill()
            for pid in read_pids(fork):
                os.kill(pid, signal.SIGKILL)


async def test_without_adoption_the_process_group_still_ends(pids, monkeypatch):
    """On macOS the supervisor cannot adopt orphans, so it signals the process group."""
    run_first_in_supervisor(monkeypatch, "sys.platform = 'darwin'")
    result = await run_command(f"trap '' TERM; sleep 60 & echo $! > {pids}; exit 4")
    assert result.exit_status == 4
    await until(lambda: not alive(read_pids(pids)))


async def test_a_cancel_at_any_moment_leaves_nothing():
    before = holdings()
    for milliseconds in range(0, 60, 3):
        with trio.move_on_after(milliseconds / 1000):
            await run_command(["sleep", "60"])
        assert not holdings() - before


async def test_100_kills_leak_nothing(tmp_path):
    async def kill_many(lane):
        pids = tmp_path / str(lane)
        command = partial(run_command, ["sh", "-c", f"echo $$ >> {pids}; exec sleep 60"])
        for count in range(20):
            await cancel_when(lambda count=count: len(read_pids(pids)) > count, command)
            assert not alive(read_pids(pids)[-1:])

    before = holdings()
    async with trio.open_nursery() as nursery:
        for lane in range(5):
            nursery.start_soon(kill_many, lane)
    assert not holdings() - before
