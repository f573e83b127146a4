"""`read_output` finds what was cut from a long result."""

import re

import pytest

from hercules_trio import Agent, AgentConfig, Hooks, Store, tool
from hercules_trio.testing import ScriptedModel, call
from hercules_trio.tools import read_output, shell
from tests.support.agents import observations

LOG = call("shell", command="seq 50000; echo FAILED test_sum; seq 50000")


def reading(**arguments):
    def step(request):
        note = re.search(r'read_output\(call="(.*?)"\)', request.messages[2].content)
        return call("read_output", call=note[1], **arguments)

    return step


@tool(needs_approval=True)
def go_on() -> None:
    """Pause the run."""


async def seen_by(*script, **settings):
    config = AgentConfig(max_tool_iterations=9)
    model = ScriptedModel([*script, "Done."])
    async with Agent(model, [shell, read_output], config=config, **settings) as agent:
        return observations(await agent.handle("Go."))


async def test_the_line_that_was_cut_is_found():
    log, found, rest = await seen_by(LOG, reading(pattern="FAIL"), reading(line=100_001))
    assert "FAILED" not in log and log.endswith("50000\n[exit status 0]")
    assert found == "49999: 49999\n50000: 50000\n50001: FAILED test_sum\n50002: 1\n50003: 2"
    assert rest == "100001: 50000\n100002: [exit status 0]"


async def test_a_middle_that_was_too_long_to_keep_is_not_said_to_be_there():
    longer = call("shell", command="seq 500000; echo FAILED; seq 500000")
    log, found = await seen_by(longer, reading(pattern="FAILED"))
    assert "has the first and the last" in log and "too long to keep" in found


async def test_it_is_found_after_a_resume_by_another_agent(tmp_path):
    def agent():
        script = [LOG, call("go_on"), reading(pattern="FAIL"), "Done."]
        tools = [shell, read_output, go_on]
        return Agent(ScriptedModel(script), tools, store=Store(tmp_path / "runs.db"))

    async with agent() as first:
        paused = await first.handle("Go.")
    async with agent() as second:
        result = await second.resume(paused.run_id, {paused.pending[0].id: True})
    assert "FAILED test_sum" in observations(result)[-1]


async def test_what_a_hook_has_masked_is_not_kept(tmp_path):
    hooks = Hooks(on_observation=lambda text, *_: text.replace("test_sum", "masked"))
    store = Store(tmp_path / "runs.db")
    _, found = await seen_by(LOG, reading(pattern="FAIL"), hooks=hooks, store=store)
    assert "FAILED masked" in found
    assert not any(b"FAILED test_sum\n" in it.read_bytes() for it in tmp_path.iterdir())


@pytest.mark.parametrize(
    ("step", "said"),
    [
        (reading(pattern="("), "is not a 'regex'"),
        (reading(pattern="((a{1000}){1000}){1000}"), "repeats more than"),
        (reading(pattern="PASSED"), "No line matches"),
        (reading(line=10**6), "has only 100002 lines"),
        (call("read_output", call="other"), "no output is kept for the call 'other'"),
    ],
)
async def test_a_mistake_is_named(step, said):
    assert said in (await seen_by(LOG, step))[1]
