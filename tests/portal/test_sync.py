"""Behaviour that is specific to `sync.Agent`."""

import _thread
import asyncio
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

from hercules_trio import ConfigError, LoopContext, Store, sync
from hercules_trio.batch import run_batch
from hercules_trio.testing import ScriptedModel, call
from hercules_trio.tools import MCPServer, calculator
from tests.support.agents import calling, echo, hang
from tests.support.portals import has_trio_thread


def test_many_threads_share_one_agent_and_hear_their_own_events(tmp_path):
    everyone_in = threading.Barrier(16)

    def meet(ctx: LoopContext):
        everyone_in.wait(30)
        return ctx.deps

    def ask(n):
        threads = set()
        with agent:
            result = agent.handle(
                "Go.", deps=n, on_event=lambda e: threads.add(threading.get_ident())
            )
        return result.answer, threads == {threading.get_ident()}

    agent = sync.Agent(calling("meet"), [meet], store=Store(tmp_path / "runs.db"))
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(ask, range(16))) == [(str(n), True) for n in range(16)]
    assert not has_trio_thread()


def test_the_thread_starts_and_ends_safely_under_many_callers():
    agent = sync.Agent(ScriptedModel([echo]))
    with ThreadPoolExecutor(3) as pool:
        answers = pool.map(lambda n: agent.handle(str(n)).answer, range(300))
        assert list(answers) == [str(n) for n in range(300)]
    assert not has_trio_thread()


@pytest.mark.parametrize("run", [lambda main: asyncio.run(main()), trio.run])
def test_it_works_inside_a_running_loop(run):
    async def cell():
        with sync.Agent(ScriptedModel([echo])) as agent:
            return agent.handle("Hello.").answer

    assert run(cell) == "Hello."


def test_an_async_tool_runs_on_trio_and_must_not_block_it(caplog):
    async def nested():
        await trio.sleep(0)
        return agent.handle("Again.")

    agent = sync.Agent(calling("nested"), [nested])
    assert agent.handle("Go.").answer == "error: tool nested failed with RuntimeError"
    assert "would block the thread that runs every request" in caplog.text


def test_a_stream_in_a_generator_is_closed_by_another_thread():
    heard = []

    def body():
        with sync.Agent(ScriptedModel([hang])).stream("Go.", on_event=heard.append) as stream:
            yield from stream

    generator = body()
    next(generator)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(generator.close).result()
    assert heard[-1].stop_reason == "cancelled"
    assert not has_trio_thread()


SCRIPT = """
import os, sys, time
from hercules_trio import sync, tool
from hercules_trio.testing import ScriptedModel, call

@tool(isolation="process")
def work(path: str) -> None:
    with open(path, "w") as pipe:
        print(os.getpid(), file=pipe)
    time.sleep(600)

with sync.Agent(ScriptedModel([call("work", path=sys.argv[1])]), [work]) as agent:
    agent.handle("Go.")
"""


def test_ctrl_c_ends_a_script_and_its_process_tool(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    os.mkfifo(tmp_path / "pipe")
    with subprocess.Popen(
        [sys.executable, "-W", "error", "script.py", "pipe"],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
    ) as script:
        worker = int((tmp_path / "pipe").read_text())
        script.send_signal(signal.SIGINT)
        errors = script.communicate(timeout=30)[1]
    assert errors.count("Traceback") == 1
    assert errors.endswith("KeyboardInterrupt\n")
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)


def test_a_ctrl_c_that_does_not_wake_the_waiting_thread_still_cancels():
    """`interrupt_main` simulates a signal that arrives just before the thread blocks."""

    async def step(request):
        await trio.sleep(0.2)
        _thread.interrupt_main()
        await hang(request)

    agent = sync.Agent(ScriptedModel([step]))
    with pytest.raises(KeyboardInterrupt), agent.stream("Go.") as stream:
        list(stream)
    assert stream.result.stop_reason == "cancelled"


FORKING = """
import os
from hercules_trio import sync
from hercules_trio.testing import ScriptedModel

never_closed = sync.Agent(ScriptedModel(["parent"])).__enter__()
if not os.fork():
    print(sync.Agent(ScriptedModel(["child"])).handle("Go.").answer, flush=True)
    os._exit(0)
os.wait()
print(never_closed.handle("Go.").answer)
"""


def test_a_forked_child_gets_a_thread_of_its_own_and_an_open_agent_blocks_no_exit():
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKING]
    assert subprocess.check_output(command, text=True, timeout=30) == "child\nparent\n"


def test_a_policy_that_calls_a_tool_does_not_starve_itself():
    everyone_in = threading.Barrier(32)

    def policy(request, ctx):
        if not ctx.recursion_depth:
            everyone_in.wait(30)
            sync.call_tool(ctx, "calculator", expression="1")

    agent = sync.Agent(calling("calculator", expression="2"), [calculator], policy=policy)
    with agent, ThreadPoolExecutor(32) as pool:
        assert set(pool.map(lambda _: agent.handle("Go.").answer, range(32))) == {"2"}


SUSPENDED = """
import trio
from hercules_trio import sync
from hercules_trio.testing import ScriptedModel

def events():
    with sync.Agent(ScriptedModel([lambda request: trio.sleep_forever()])) as agent:
        with agent.stream("Go.") as stream:
            yield from stream

suspended = events()
next(suspended)
"""


def test_a_generator_that_is_left_suspended_blocks_no_exit():
    done = subprocess.run([sys.executable, "-c", SUSPENDED], capture_output=True, timeout=30)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_plain_function_is_a_tool_of_a_request_too():
    def seven() -> int:
        return 7

    agent = sync.Agent(ScriptedModel([call("seven"), "done"]))
    assert agent.handle("go", tools=[seven]).messages[2].content == "7"


@pytest.mark.parametrize("given", [None, 7])
def test_what_is_no_function_is_no_tool(given):
    with pytest.raises(ConfigError, match="a tool must be a function"):
        sync.Agent(ScriptedModel(["hi"]), [given])
    with pytest.raises(ConfigError, match="a tool must be a function"):
        sync.Agent(ScriptedModel(["hi"])).handle("go", tools=[given])


def test_what_belongs_elsewhere_is_refused_with_the_remedy(tmp_path):
    agent = sync.Agent(ScriptedModel(["hi"]), store=Store(":memory:"))
    with pytest.raises(RuntimeError, match="in plain code `with agent:`"):
        agent.handle("go")
    with agent, pytest.raises(ConfigError, match="give it to the Agent"):
        agent.handle("go", tools=[MCPServer("git", command=["mcp-server-git"])])
    with pytest.raises(ConfigError, match="Agent under Trio"):
        trio.run(run_batch, agent, tmp_path / "in.csv", tmp_path / "out.csv")
