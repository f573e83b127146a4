"""The `shell` tool, and the limits that cross into the commands that it runs."""

import json
import shlex
import sys
import time

import pytest
import trio

from hercules_trio import Agent, AgentConfig, BoundedExecutionOptions, ConfigError
from hercules_trio._util.secrets import remember
from hercules_trio.testing import ScriptedModel, call
from hercules_trio.tools import shell, shell_tool
from tests.fixtures.processes import (
    Caller,
    alive,
    linux_only,
    observe,
    read_pids,
    stubborn_tree,
    until,
)

pytestmark = linux_only


async def say(command, tool=shell, **config):
    agent = Agent(Caller(), [tool], config=AgentConfig(**config))
    (seen,) = await observe(agent, call("shell", command=command))
    return seen


async def test_output_comes_in_order_with_the_status(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    seen = await say("pwd; echo two >&2; cat; printf three; exit 2")
    assert seen.content == f"{tmp_path}\ntwo\nthree\n[exit status 2]" and not seen.is_error
    assert (await say("kill -9 $$")).content == "[the command was killed by SIGKILL]"


@pytest.mark.parametrize(("most", "asked"), [(None, 0.3), (0.3, 1000)])
async def test_the_model_sets_a_commands_timeout_up_to_the_tools_own(most, asked):
    agent = Agent(Caller(), [shell_tool(timeout_seconds=most)])
    (seen,) = await observe(agent, call("shell", command="sleep 60", timeout_seconds=asked))
    assert seen.content.endswith("[the command timed out after 0.3 s]")


async def test_a_command_has_two_minutes_by_default():
    seen = await say("echo $HERCULES_TRIO_DEADLINE", max_wall_clock_timeout_seconds=1000)
    assert 60 < float(seen.content.split()[0]) - time.time() <= 120


async def test_commands_of_one_turn_run_in_order(tmp_path):
    agent = Agent(Caller(), [shell_tool(cwd=tmp_path)])
    steps = call("shell", command="sleep 0.1; echo 1 > f"), call("shell", command="cat f")
    assert (await observe(agent, *steps))[1].content == "1\n[exit status 0]"


@pytest.mark.parametrize("limit", [1000, 50_000])
async def test_long_output_fits_the_agents_cap_with_both_ends(limit):
    text = (await say("seq 500000", max_tool_output_chars=limit)).content
    assert text.startswith("1\n2\n") and text.endswith("500000\n[exit status 0]")
    assert text.count("left out") == 1 and limit / 2 < len(text) <= limit


async def test_keys_stay_out_unless_passed(monkeypatch):
    remember("the-configured-key-0001")
    monkeypatch.setenv("OPENAI_API_KEY", "a")
    monkeypatch.setenv("ODDLY_NAMED", "the-configured-key-0001")
    monkeypatch.setenv("PLAIN", "b")
    command = "echo ${OPENAI_API_KEY:-none} ${ODDLY_NAMED:-none} $PLAIN $EXTRA"
    assert (await say(command)).content.startswith("none none b\n")
    passing = shell_tool(pass_env=["OPENAI_API_KEY"], env={"EXTRA": "c"})
    assert (await say(command, passing)).content.startswith("a none b c\n")


async def test_its_own_timeout_is_an_error_with_the_output_so_far():
    seen = await say("echo $HERCULES_TRIO_DEADLINE; sleep 60", shell_tool(timeout_seconds=0.5))
    deadline, note = seen.content.splitlines()[-2:]
    assert seen.is_error and note == "[the command timed out after 0.5 s]"
    assert float(deadline.split()[-1]) < time.time()


async def test_the_requests_deadline_ends_the_tree(tmp_path):
    pids = tmp_path / "pids"
    agent = Agent(ScriptedModel([call("shell", command=stubborn_tree(pids) + "wait")]), [shell])
    result = await agent.handle("Go.", BoundedExecutionOptions(timeout_seconds=1))
    assert result.stop_reason == "timeout"
    assert len(read_pids(pids)) == 5 and not alive(read_pids(pids))


@pytest.mark.parametrize(
    ("command", "words"), [("a\0b", "NUL"), (":" * 128_001, "longer than")], ids=["nul", "long"]
)
async def test_a_command_that_cannot_run_is_refused(command, words):
    seen = await say(command)
    assert seen.is_error and words in seen.content


async def test_the_longest_command_runs():
    assert (await say(": " + "x" * 127_998)).content == "[exit status 0]"


async def test_a_folder_that_is_gone_is_an_observation(tmp_path):
    tool = shell_tool(cwd=tmp_path)
    tmp_path.rmdir()
    seen = await say("true", tool)
    assert seen.is_error and str(tmp_path) in seen.content


@pytest.mark.parametrize(
    "settings",
    [{"cwd": "/no/such"}, {"timeout_seconds": -1}, {"env": {"A": 1}}, {"pass_env": "HOME"}],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(ConfigError):
        shell_tool(**settings)


SELF_LAUNCHING = """
import json, shlex, sys, trio
from hercules_trio import Agent, AgentConfig, LoopContext
from hercules_trio.testing import ScriptedModel, call
from hercules_trio.tools import shell

def note(*facts):
    with open(sys.argv[1], "a") as file:
        print(json.dumps(facts), file=file)

async def look(ctx: LoopContext) -> None:
    note(ctx.recursion_depth, ctx.remaining_seconds < 50)

again = call("shell", command=shlex.join([sys.executable, *sys.argv]))
config = AgentConfig(max_recursion_depth=4, max_wall_clock_timeout_seconds=1000)
agent = Agent(ScriptedModel([call("look"), again, "ok"]), [look, shell], config=config)
note(trio.run(agent.handle, "Go.").stop_reason)
"""


async def test_an_agent_that_launches_itself_stops_at_the_depth_limit(tmp_path):
    script, log = tmp_path / "agent.py", tmp_path / "log"
    script.write_text(SELF_LAUNCHING)
    command = shlex.join([sys.executable, str(script), str(log)])
    await say(command, max_recursion_depth=2, max_wall_clock_timeout_seconds=50)
    notes = [json.loads(line) for line in log.read_text().splitlines()]
    assert notes == [[1, True], [2, True], ["max_recursion_depth"], ["answered"], ["answered"]]


@pytest.mark.parametrize("how", ["timeout", "cancelled"])
async def test_a_command_that_is_killed_keeps_what_it_printed(tmp_path, how):
    model = ScriptedModel([call("shell", command="echo 41 tests passed; touch begun; sleep 600")])
    agent, scope = Agent(model, [shell_tool(cwd=tmp_path)]), trio.CancelScope()

    async def stop():
        await until((tmp_path / "begun").exists)
        if how == "cancelled":
            scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(stop)
        options = BoundedExecutionOptions(timeout_seconds=3, wrap_up_seconds=0)
        result = await agent.handle("Test.", options, cancel_scope=scope)
    seen = "interrupted, outcome unknown. It had printed:\n41 tests passed\n"
    assert (result.stop_reason, result.messages[-1].content) == (how, seen)
    assert "41 tests passed" in result.detail
