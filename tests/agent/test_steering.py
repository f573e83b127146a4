"""`send` adds a message to a run, and a message that it accepts is in the transcript once."""

import pytest
import trio

from hercules_trio import (
    Agent,
    AgentConfig,
    BoundedExecutionOptions,
    ConfigError,
    LoopContext,
    ModelError,
    Store,
    UserMessage,
)
from hercules_trio._store import inbox
from hercules_trio.events import MessageAdded, RunStarted
from hercules_trio.testing import ScriptedModel, call
from tests.support.agents import Recorder, after, assert_valid, echo, hang, nap


def users(result):
    return [it.content for it in result.messages if isinstance(it, UserMessage)]


@pytest.fixture
def store():
    return Store(":memory:")


async def test_the_next_turn_reads_messages_in_order(store, autojump_clock):
    model = Recorder([call("nap", seconds=5), echo])
    async with Agent(model, [nap], store=store) as agent:
        await agent.handle("Go.", run_id="r", wait=False)
        await trio.sleep(1)
        assert [await agent.send("r", text) for text in ("one", "two")] == [True, True]
        result = await agent.wait_for("r")
        assert await agent.send("r", "three") is False
    assert (result.answer, users(result), result.complete) == ("two", ["Go.", "one", "two"], True)
    assert (len(model.requests), result.usage.iterations) == (2, 1)
    assert_valid(result.messages)


@pytest.mark.parametrize("during", ["tool", "reply"])
async def test_a_message_from_another_process_needs_no_heartbeat(tmp_path, during):
    """The message is sent in the last instant, so only the run's next save can find it."""
    sender = Agent(ScriptedModel(["unused"]), store=Store(tmp_path / "runs.db"))

    async def work() -> None:
        """Work."""
        assert during != "tool" or await sender.send("r", "more")

    async def reply(request):
        assert during != "reply" or await sender.send("r", "more")
        return echo(request)

    model = ScriptedModel([call("work"), reply, echo])
    async with sender, Agent(model, [work], store=Store(tmp_path / "runs.db")) as agent:
        result = await agent.handle("Go.", run_id="r")
        assert await sender.wait_for("r") == result
    assert (result.answer, result.complete, users(result)) == ("more", True, ["Go.", "more"])
    assert result.usage.model_calls == (2 if during == "tool" else 3)


async def test_messages_cannot_keep_a_run_going_past_its_limits(store):
    async def reply(request):
        assert await agent.send("r", f"more {request.turn}")
        return f"answer {request.turn}"

    events = []
    async with Agent(ScriptedModel([reply]), store=store) as agent:
        result = await agent.handle("Go.", run_id="r", conversation="c", on_event=events.append)
        assert await store.result("r") == result
    assert (result.stop_reason, result.answer, result.complete) == ("answered", "answer 3", False)
    assert users(result) == ["Go.", "more 0", "more 1", "more 2", "more 3"]
    assert [it.message for it in events if isinstance(it, MessageAdded)] == result.messages
    async with Agent(ScriptedModel(["ok"]), store=store) as agent:
        assert users(await agent.handle("Next.", conversation="c")) == [*users(result), "Next."]


async def test_an_answer_is_kept_if_the_turn_for_a_late_message_runs_out_of_time(
    store, autojump_clock
):
    async with Agent(ScriptedModel([after(5, "It is 42."), hang]), store=store) as agent:
        await agent.handle("Go.", run_id="r", wait=False)
        await trio.sleep(1)
        await agent.send("r", "Thanks.")
        result = await agent.wait_for("r")
    assert (result.stop_reason, result.answer) == ("timeout", "It is 42.")


@pytest.mark.parametrize("stop", ["timeout", "cancel", "pause and cancel", "close and follow"])
async def test_a_message_is_in_the_transcript_however_the_run_stops(store, stop, autojump_clock):
    gated = ["nap"] if "pause" in stop else []
    agent = Agent(
        ScriptedModel([call("nap", seconds=60)]), [nap], store=store, needs_approval=gated
    )
    async with agent:
        options = BoundedExecutionOptions(timeout_seconds=9)
        await agent.handle("Go.", options, run_id="r", conversation="c", wait=False)
        await trio.sleep(1)
        assert await agent.send("r", "more")
        if "cancel" in stop:
            await store.cancel("r")
        if "close" not in stop:
            await agent.wait_for("r")
    async with Agent(ScriptedModel(["ok"]), store=store) as agent:
        following = await agent.handle("Next.", conversation="c")
        async with agent.watch("r") as events:
            added = [it.message.content async for it in events if isinstance(it, MessageAdded)]
    assert users(await store.result("r")) == ["Go.", "more"]
    assert users(following) == ["Go.", "more", "Next."]
    assert added.count("more") == 1
    assert_valid(following.messages)


async def test_a_paused_run_reads_its_message_once_however_often_it_is_resumed(store):
    script = [call("nap", seconds=0), call("nap", seconds=0.001), "done"]
    async with Agent(ScriptedModel(script), [nap], store=store, needs_approval=["nap"]) as agent:
        result = await agent.handle("Go.", run_id="r")
        assert await agent.send("r", "more")
        assert (await agent.resume("r")).stop_reason == "paused"
        while result.pending:
            result = await agent.resume("r", {result.pending[0].id: True})
    assert [it.role for it in result.messages][:5] == [
        "user",
        "assistant",
        "tool",
        "user",
        "assistant",
    ]
    assert users(result) == users(await store.result("r")) == ["Go.", "more"]


async def test_a_run_can_be_sent_to_as_soon_as_its_id_is_known(tmp_path):
    async with Agent(ScriptedModel([after(0.3, echo)]), store=Store(tmp_path / "runs.db")) as agent:
        async with agent.stream("Go.") as stream:
            async for event in stream:
                if isinstance(event, RunStarted):
                    assert await agent.send(event.run_id, "more")
        assert stream.result.answer == "more"


async def test_a_message_goes_to_the_outermost_run(store):
    async def nudge(ctx: LoopContext) -> bool:
        """Send a message."""
        return await agent.send(ctx.run_id, "more")

    inner = Recorder([call("nudge"), "inner done"])
    below = Agent(inner, [nudge], name="inner").as_tool()
    async with Agent(
        ScriptedModel([call("inner", task="Do."), echo]), [below], store=store
    ) as agent:
        assert (await agent.handle("Go.")).answer == "more"
    assert "more" not in repr(inner.requests[-1].messages)


async def test_what_cannot_be_sent_is_refused(store, monkeypatch):
    monkeypatch.setattr(inbox, "MAX_ITEMS", 1)
    agent = Agent(
        ScriptedModel([call("nap", seconds=0)]), [nap], store=store, needs_approval=["nap"]
    )
    async with agent, Agent(ScriptedModel(["ok"]), store=store, name="other") as other:
        await agent.handle("Go.", run_id="r")
        assert await agent.send("r", "one")
        for sender, run_id, text, words in (
            (agent, "r", "two", "at most 1 messages"),
            (agent, "r", " ", "not blank"),
            (agent, "r", "x" * (2**20 + 1), "at most 1048576 characters"),
            (agent, "r", None, "must be text"),
            (agent, "absent", "two", "no run 'absent'"),
            (other, "r", "two", "is of the agent 'agent'"),
            (Agent(ScriptedModel(["ok"])), "r", "two", "send needs a store"),
        ):
            with pytest.raises(ConfigError, match=words):
                await sender.send(run_id, text)
    assert users(await store.result("r")) == ["Go.", "one"]


@pytest.mark.parametrize("compaction", ["trim", "summarize"])
async def test_compaction_keeps_a_sent_message_and_shows_it_after_the_request(store, compaction):
    async def read(page: int) -> str:
        """Read a page."""
        assert page or await agent.send("r", "Answer in French.")
        return "lorem ipsum " * 500

    def step(request):
        return call("read", page=request.turn) if request.tools_enabled else "done"

    model = ScriptedModel([step], context_tokens=4000, record=True)
    config = AgentConfig(compaction=compaction)
    async with Agent(model, [read], store=store, config=config) as agent:
        options = BoundedExecutionOptions(max_iterations=8)
        result = await agent.handle("Go.", options, run_id="r", conversation="c")
        assert result.view.view.start > result.messages.index(UserMessage("Answer in French."))
        assert users(model.requests[-1])[:2] == ["Go.", "Answer in French."]
        await agent.handle("Again.", conversation="c", allowed_tools=[])
    assert users(model.requests[-1])[:2] == ["Go.", "Answer in French."]


async def test_a_sent_message_is_not_blamed_for_a_request_that_a_filter_refuses(store):
    def filtered(request):
        if "Rude." in users(request):
            raise ModelError("filtered", kind="refused")
        return "fine"

    async with Agent(model := Recorder([filtered]), store=store) as agent:
        await agent.drain(0)
        await agent.handle("Rude.", run_id="r", conversation="c")
        assert await agent.send("r", "Polite.")
    async with agent:
        assert (await agent.resume("r")).stop_reason == "model_error"
        assert (await agent.handle("Well?", conversation="c")).answer == "fine"
    assert users(model.requests[-1])[1:] == ["Polite.", "Well?"]
