"""Races that the simulated conversations reach only once in thousands of cases.

Trio runs the tasks that are ready in a random order, so each race is tried several times.
"""

import trio

from hercules_trio import Agent, Hooks, ModelReply, Store
from hercules_trio._agent.agent import inspect_agent
from hercules_trio.events import StepFinished
from hercules_trio.testing import ScriptedModel, call
from tests.fuzz.targets import TARGETS

TRIES = 12


async def test_a_drain_just_as_a_sub_agent_ends_loses_no_answer(autojump_clock):
    async def check(text, ctx):
        await trio.sleep(2)
        return text

    def drain_after_the_reply(event):
        if isinstance(event, StepFinished) and event.output == "found" and event.kind == "model":
            nursery.start_soon(agent.drain, 60)

    inner = Agent(ScriptedModel(["found"]), name="inner").as_tool()
    model = ScriptedModel([call("inner", task="Look."), "Done."])
    agent = Agent(model, [inner], store=Store(":memory:"), hooks=Hooks(on_observation=check))
    for _ in range(TRIES):
        async with agent, trio.open_nursery() as nursery:
            stopped = await agent.handle("Go.", on_event=drain_after_the_reply)
        async with agent:
            result = await agent.resume(stopped.run_id)
        assert stopped.stop_reason == "cancelled"
        assert [it.content for it in result.messages if it.role == "tool"] == ["found"]


async def test_a_message_earns_a_turn_even_if_a_save_begins_as_the_run_ends(tmp_path):
    """`resume(wait=False)` begins such a save, in the caller's task."""

    class Model:
        async def complete(self, request):
            if not request.turn:
                assert await sender.send(run_id, "One more thing.")
            return ModelReply(f"Reply {request.turn}.")

    def save_after_the_reply(event):
        if isinstance(event, StepFinished):
            nursery.start_soon(inspect_agent(agent).live_request(run_id).journal.writer.save)

    agent, sender = (Agent(Model(), store=Store(tmp_path / "runs.db")) for _ in range(2))
    async with agent, sender, trio.open_nursery() as nursery:
        for run_id in map(str, range(TRIES)):
            result = await agent.handle("Go.", run_id=run_id, on_event=save_after_the_reply)
            assert result.answer == "Reply 1."


def test_a_second_answer_that_reaches_the_inbox_twice_is_read_once():
    item = '[0,["CallAnswered","id","call_1",["ask"],{"verdict":"answered","answer":"%s"},true]]'
    result = TARGETS["inbox"].read("\n".join(item % it for it in ("red", "blue", "blue")), 1)
    transcript = " ".join(message.content for message in result.messages)
    assert (transcript.count("red"), transcript.count("blue")) == (1, 1)
