"""The limits of a script, and the processes that it runs in."""

import os
import signal
from pathlib import Path

import pytest
import trio

from hercules_trio import Agent, BoundedExecutionOptions, tool
from hercules_trio._run import outputs, script
from hercules_trio.tools import run_script
from hercules_trio.tools._script import interpreters
from hercules_trio.tools._script import tool as script_tool
from tests.fixtures.processes import alive, children, holdings, linux_only, until
from tests.support.agents import observations

from .conftest import scripting

pytestmark = linux_only


def descendants(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    try:
        own = [int(it) for path in lists for it in path.read_text().split()]
    except OSError:
        return descendants(pid)
    return own + [it for child in own for it in descendants(child)]


def computing(pid):
    """The workers below a process that are using the CPU."""
    found = []
    for it in descendants(pid):
        try:
            _, name, state = Path(f"/proc/{it}/stat").read_text().split()[:3]
        except OSError:
            continue
        threads = Path(f"/proc/{it}/task").glob("*/stat")
        if name == "(monty)" and (state == "R" or any(" R " in t.read_text() for t in threads)):
            found.append(it)
    return found


@pytest.mark.parametrize(
    "work", ["while True: pass", "7 ** 50_000_000", "import time\ntime.sleep(600)"]
)
async def test_the_deadline_stops_a_script_and_the_model_is_told_of_its_calls(shop, work):
    async with shop.agent() as agent:
        await agent.handle("1")
        options = BoundedExecutionOptions(timeout_seconds=1)
        result = await agent.handle(f"await charge(order=1)\n{work}", options)
        assert result.stop_reason == "timeout"
        assert 'charge({"order":1}): ran' in observations(result)[0]
        await until(lambda: not computing(os.getpid()), seconds=5)
        assert (await agent.handle("6 * 7")).answer == "42"


async def test_endless_computing_leaves_the_model_time_to_answer(shop, monkeypatch):
    monkeypatch.setattr(script_tool, "_LEAST_COMPUTE_SECONDS", 0)
    async with shop.agent(config={"max_wall_clock_timeout_seconds": 3}) as agent:
        result = await agent.handle("try:\n    while True: pass\nexcept BaseException: pass")
    assert result.stop_reason == "answered"
    assert "TimeoutError" in result.answer


async def test_memory_and_output_are_capped(shop):
    async with shop.agent() as agent:
        for code, part in [
            ("'x' * 10**10", "MemoryError"),
            ("kept = []\nwhile True: kept.append('x' * 10**6 + str(len(kept)))", "MemoryError"),
            ("['x' * 10**6] * 10**6", "too large to show"),
            ("a = [1]\nfor _ in range(99): a = [a, a]\na", "too large to show"),
            ("await echo(value=['x' * 10**6] * 10**6)", "MemoryError"),
            ("await echo(value='x' * 20_000_000)", "16777216 characters of arguments"),
            ("await echo(value='x' * 9_000_000)", "ran, but its result is too long"),
            (
                "import asyncio\nawait asyncio.gather(*[fail() for _ in range(10001)])",
                "10000 calls",
            ),
            ("a = []\nfor _ in range(100): a = [a]\nawait echo(value=a)", "nest more than 64"),
            ("a = []\nfor _ in range(10**5): a = [a]\na", "cannot be shown"),
            ("for _ in range(300): print('x' * 10**5)\n'the end'", "xxx\nthe end"),
            ("#" * 100_001, "100000 characters at most"),
        ]:
            result = await agent.handle(code)
            assert part in result.answer, (code[:80], result.answer[:500])
            assert len(result.answer) < 21_000


async def test_calls_count_against_the_limit_and_the_result_says_so(shop):
    async with shop.agent() as agent:
        result = await agent.handle("for n in range(100): await charge(order=n)")
    assert shop.done == [("charge", n) for n in range(31)]
    assert (result.usage.tool_calls, result.exhausted) == (32, ["max_tool_calls"])
    assert not result.complete
    assert "charge: not run: the limit on tool calls is reached" in result.answer


async def test_a_script_s_calls_are_one_level_deeper(shop):
    async with shop.agent(config={"max_recursion_depth": 0}) as agent:
        result = await agent.handle("await charge(order=1)")
    assert "max_recursion_depth = 0 is reached" in result.answer
    assert not shop.done


@pytest.mark.parametrize("step", ["await add()", "await asyncio.sleep(0)"])
async def test_a_script_cannot_add_records_for_ever(shop, monkeypatch, step):
    monkeypatch.setattr(script, "MAX_REFUSALS_AND_SLEEPS", 20)
    async with shop.agent() as agent:
        code = f"import asyncio\nwhile True:\n    try: {step}\n    except Exception: pass"
        assert "after 20 refused calls and sleeps" in (await agent.handle(code)).answer


async def test_the_data_of_a_request_s_scripts_is_limited(shop, monkeypatch):
    for module in (script, outputs):
        monkeypatch.setattr(module, "MAX_SCRIPT_CHARS", 5500)
    async with shop.agent() as agent:
        result = await agent.handle("while True: await echo(value='x' * 1000)")
    assert "at most 5500 characters" in result.answer
    assert result.usage.tool_calls == 4


async def test_scripts_take_turns_and_nested_ones_do_not_wait_for_their_callers(monkeypatch):
    monkeypatch.setattr(interpreters, "MAX_SCRIPTS_AT_ONCE", 2)
    running, answers = [], []

    @tool
    async def nested(n: int) -> str:
        running.append(n)
        assert len(running) <= 2
        answer = (await agent.handle(f"{n} * 2")).answer
        running.remove(n)
        return answer

    async def one(n):
        answers.append((await agent.handle(f"await nested(n={n})")).answer)

    async with Agent(scripting(), [run_script, nested]) as agent, trio.open_nursery() as nursery:
        for n in range(5):
            nursery.start_soon(one, n)
    assert sorted(answers) == ["0", "2", "4", "6", "8"]


async def test_one_script_leaves_nothing_for_the_next(shop):
    async with shop.agent() as agent:
        await agent.handle("secret = 1")
        assert "NameError" in (await agent.handle("secret")).answer


async def test_no_process_starts_before_a_script_and_none_outlives_the_agent(shop):
    before, others = holdings(), children()
    async with shop.agent() as agent:
        assert children() <= others
        await agent.handle("1")
        started = [it for pid in children() - others for it in (pid, *descendants(pid))]
        assert len(started) >= 4
        assert not any(b"PATH=" in Path(f"/proc/{it}/environ").read_bytes() for it in started)
    assert not alive(started)
    assert {it for it in holdings() - before if it[0] != "thread"} == set()


async def test_a_dead_interpreter_ends_its_script_and_is_replaced(shop):
    others = children()

    @tool
    async def kill(which: int) -> None:
        [guard] = children() - others
        os.kill(pid := descendants(guard)[which], signal.SIGKILL)
        await until(lambda: not alive([pid]))

    async with shop.agent(kill) as agent:
        # Below the supervisor's two processes are the host, and then its worker.
        for which in (2, 1):
            result = await agent.handle(f"await kill(which={which})\nawait charge(order=1)")
            assert "its interpreter has died" in result.answer
            assert "1. kill" in result.answer
            assert (await agent.handle("6 * 7")).answer == "42"
    assert not shop.done


async def spin():
    async with Agent(scripting(), [run_script]) as agent:
        await agent.handle("while True: pass")


async def test_no_worker_outlives_a_kill_of_the_runtime(launch):
    child = launch(spin)
    await until(lambda: computing(child.pid))
    tree = descendants(child.pid)
    assert child.kill() == signal.SIGKILL
    await until(lambda: not alive(tree), seconds=5)
