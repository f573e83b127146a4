"""What a server needs to pass on a client's request: its tools, its data and its history."""

import asyncio

import pytest
import trio

from hercules_trio import (
    Agent,
    Answer,
    AssistantMessage,
    BoundedExecutionOptions,
    ConfigError,
    Deny,
    Hooks,
    ModelError,
    RunInUse,
    Store,
    SystemMessage,
    ToolCall,
    ToolMessage,
    UserMessage,
    aio,
    sync,
    tool,
)
from hercules_trio.events import ApprovalDecided, RunFinished, RunStarted, TextDelta, UserData
from hercules_trio.testing import ScriptedModel, call
from hercules_trio.tools import ExternalTool, ask_user, delegate
from tests.support.agents import nap
from tests.support.attachments import picture

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = ExternalTool("weather", "The weather in a city.", CITY)


def transcript(request):
    return " | ".join(message.content for message in request.messages)


async def events_so_far(agent, run_id):
    async with agent.watch(run_id, follow=False) as events:
        return [event async for event in events]


async def test_an_external_tool_is_saved_with_its_run():
    script = [call("weather", city=7), call("weather", city="Oslo"), call("weather", city="Rome")]
    store = Store(":memory:")
    async with Agent(ScriptedModel(script), store=store) as agent:
        first = await agent.handle("Weather?", tools=[WEATHER])
    [pending] = first.pending
    assert (pending.kind, pending.arguments) == ("input", {"city": "Oslo"})
    assert "bad arguments" in first.messages[2].content
    async with Agent(ScriptedModel(script), store=store) as other:
        second = await other.resume(first.run_id, {pending.id: Answer("rain")})
    assert [call.arguments for call in second.pending] == [{"city": "Rome"}]


async def test_an_external_tool_cannot_have_the_name_of_a_sub_agents_tool():
    inner = Agent(ScriptedModel(["ok"]), [nap], name="inner")
    async with Agent(ScriptedModel(["ok"]), [inner.as_tool()], store=Store(":memory:")) as agent:
        assert agent.tool_names == {"inner", "nap"}
        with pytest.raises(ConfigError, match="has a tool named nap"):
            await agent.handle("Hi", tools=[ExternalTool("nap", "", CITY)])


async def test_user_data_marks_where_each_call_took_the_run_up():
    model = ScriptedModel([call("weather", city="Oslo"), "Wet."])
    async with Agent(model, store=Store(":memory:")) as agent:
        first = await agent.handle(
            "Weather?", tools=[WEATHER], user_data={"n": (1,)}, conversation="c"
        )
        await agent.resume(first.run_id, user_data="nothing to continue")
        await agent.resume(first.run_id, {first.pending[0].id: Answer("rain")}, user_data=2)
        events = await events_so_far(agent, first.run_id)
        marks = [it for it in events if isinstance(it, UserData | RunStarted | RunFinished)]
        assert [type(it) for it in marks] == [UserData, RunStarted, RunFinished] * 2
        assert [marks[0].data, marks[3].data] == [{"n": [1]}, 2]
        assert [list(marks[2].pending), list(marks[5].pending)] == [first.pending, []]
        later = await agent.handle("And now?", tools=[WEATHER], conversation="c")
        assert UserData not in map(type, await events_so_far(agent, later.run_id))
        for bad in (object(), "x" * 2**22):
            with pytest.raises(ConfigError, match="user_data"):
                await agent.handle("Hi", user_data=bad)


async def test_a_watch_can_stop_at_the_present_and_open_watches_are_counted(autojump_clock):
    async def write(request):
        request.on_text("So far")
        await trio.sleep_forever()

    async with Agent(ScriptedModel([write]), store=Store(":memory:")) as agent:
        await agent.handle("Hi", run_id="r", wait=False)
        await trio.sleep(1)
        last = (await events_so_far(agent, "r"))[-1]
        assert (type(last), last.text, agent.requests_in_flight) == (TextDelta, "So far", 1)
        # A watch that is never read is not counted, so one that is dropped unread leaves no trace.
        async with agent.watch("r") as one, agent.watch("r") as two, agent.watch("r"):
            await anext(one), await anext(two)
            assert (await agent.store.info("r")).watchers == 2
        assert (await agent.store.info("r")).watchers == 0


async def test_a_decision_that_a_running_run_has_can_be_repeated_without_waiting():
    model = ScriptedModel([call("nap", seconds=100)])
    async with Agent(model, [nap], needs_approval=["nap"], store=Store(":memory:")) as agent:
        [pending] = (await agent.handle("Go.", run_id="r")).pending
        for _ in range(2):
            assert (await agent.resume("r", {pending.id: True}, wait=False)).stop_reason == "queued"
        with pytest.raises(ConfigError, match="already been approved"):
            await agent.resume("r", {pending.id: False}, wait=False)
        with pytest.raises(RunInUse):
            await agent.resume("r", {pending.id: True})


async def test_a_requests_ceiling_only_lowers_and_binds_nested_runs():
    def step(request):
        return (
            call("delegate", task="more")
            if request.messages[0].content == "Go."
            else call("nap", seconds=request.turn / 1000)
        )

    ceiling = BoundedExecutionOptions(max_iterations=1, timeout_seconds=999)
    agent = Agent(ScriptedModel([step]), [delegate, nap])
    result = await agent.handle("Go.", BoundedExecutionOptions(max_iterations=9), ceiling=ceiling)
    assert (result.limits.max_iterations, result.limits.timeout_seconds) == (1, 120)
    assert result.usage.tool_calls == 2


@pytest.mark.parametrize("options", [None, BoundedExecutionOptions(max_total_tokens=100_000)])
@pytest.mark.parametrize(("models_own", "sent"), [(None, 16), (100, 16), (8, 8)])
async def test_max_output_tokens_only_lowers_the_cap(options, models_own, sent):
    model = ScriptedModel([lambda request: "word " * 100], record=True)
    model.max_output_tokens = models_own
    result = await Agent(model).handle("Talk.", options, max_output_tokens=16)
    assert [request.max_output_tokens or models_own for request in model.requests] == [sent]
    assert result.stop_reason == (
        "max_output_tokens" if model.requests[0].max_output_tokens else "answered"
    )


def marking(mark):
    return lambda text, ctx: Deny("no") if text == "bad" else f"{mark}:{text}"


HOOKS = Hooks(on_input=marking("in"), on_observation=marking("tool"), on_reply=marking("out"))
HISTORY = [
    SystemMessage("s"),
    UserMessage("bad"),
    AssistantMessage("a", (ToolCall("1", "nap", {}),)),
    ToolMessage("t", "1", "nap"),
]


@pytest.mark.parametrize("is_stored", [False, True])
async def test_a_clients_history_passes_the_hook_for_each_role_once(is_stored):
    model = ScriptedModel(["r"], record=True)
    given = {"history": HISTORY, "instructions": "i", "check_history": True}
    given |= {"run_id": "r"} if is_stored else {}
    async with Agent(model, hooks=HOOKS, store=Store(":memory:") if is_stored else None) as agent:
        first = await agent.handle("u", **given)
        checked = ["in:s", "[This message was blocked.]", "out:a", "tool:t", "in:u", "out:r"]
        assert [message.content for message in first.messages] == checked
        assert model.requests[0].system == "in:i\n\nin:s"
        assert (await agent.handle("u", **given)).messages == first.messages
        if is_stored:
            later = await agent.handle("v", after="r", check_history=True)
            assert later.messages[:6] == first.messages
            with pytest.raises(ConfigError, match="another history"):
                await agent.handle("u", **given | {"history": HISTORY[1:]})
        blocked = await agent.handle("u", instructions="bad", check_history=True)
        assert (blocked.stop_reason, blocked.messages) == ("blocked", [])


async def test_history_that_no_hook_had_time_for_is_not_kept(autojump_clock):
    async def stuck(text, ctx):
        await trio.sleep_forever()

    agent = Agent(ScriptedModel(["r"]), hooks=Hooks(on_reply=stuck))
    result = await agent.handle("u", history=HISTORY, check_history=True)
    assert (result.stop_reason, result.messages) == ("timeout", [])


def test_a_wrapped_agent_keeps_its_tools_on_trio_and_its_own_handle():
    class Polite(Agent):
        async def handle(self, text, options=None, **keywords):
            return await super().handle(f"Please: {text}", options, **keywords)

    def made():
        return Polite(ScriptedModel([call("nap", seconds=0.01), transcript]), [nap])

    async def under_asyncio():
        async with aio.Agent.wrapping(made()) as agent:
            return await agent.handle("rest")

    with sync.Agent.wrapping(made()) as agent:
        results = [agent.handle("rest"), asyncio.run(under_asyncio())]
    for result in results:
        assert result.answer.startswith("Please: rest") and not result.messages[2].is_error


async def test_labels_find_a_run_and_are_not_inherited():
    model = ScriptedModel([call("weather", city="Oslo"), "Wet."])
    async with Agent(model, store=Store(":memory:")) as agent:
        plain = await agent.handle("Weather?", tools=[WEATHER], labels=["a", "a"])
        first = await agent.handle("Weather?", tools=[WEATHER], labels=["a"], conversation="c")
        await agent.resume(first.run_id, {first.pending[0].id: Answer("rain")}, labels=["a", "b"])
        await agent.resume(first.run_id, labels=["nothing to continue"])
        await agent.handle("More?", conversation="c")

        async def found(label):
            return [run.run_id for run in await agent.store.runs(label=label)]

        assert (await found("a"), await found("b")) == (
            [first.run_id, plain.run_id],
            [first.run_id],
        )
        assert await found("nothing to continue") == []
        with pytest.raises(ConfigError, match="list of strings"):
            await agent.handle("Hi", labels="a")


async def test_a_message_is_saved_with_its_decisions_or_not_at_all():
    model = ScriptedModel([call("weather", city="Oslo"), call("weather", city="Rome"), transcript])
    async with Agent(model, store=Store(":memory:"), hooks=Hooks(on_input=marking("in"))) as agent:
        [first] = (await agent.handle("a", tools=[WEATHER], run_id="r")).pending
        with pytest.raises(ConfigError, match="not an approval"):
            await agent.resume("r", {first.id: True}, "lost")
        for _ in range(2):
            paused = await agent.resume(
                "r", {first.id: Answer("rain")}, UserMessage("b", (picture(),))
            )
        said = [it for it in (await agent.store.result("r")).messages if it.role == "user"]
        assert said == [UserMessage("in:a"), UserMessage("in:b", (picture(),))]
        assert await agent.send("r", "c")
        blocked = await agent.resume("r", {paused.pending[0].id: Answer("sun")}, "bad")
        assert (blocked.stop_reason, blocked.messages[-1].content) == ("blocked", "in:c")


async def test_a_refused_file_that_came_with_a_decision_costs_the_conversation_nothing_else():
    def step(request):
        if any(message.attachments for message in request.messages):
            raise ModelError("no pictures", kind="bad_request", status=400)
        return transcript(request) if len(request.messages) > 1 else call("weather", city="Oslo")

    async with Agent(ScriptedModel([step]), store=Store(":memory:")) as agent:
        first = await agent.handle("a", tools=[WEATHER], conversation="c")
        decisions, message = {first.pending[0].id: Answer("rain")}, UserMessage("b", (picture(),))
        assert (await agent.resume(first.run_id, decisions, message)).stop_reason == "model_error"
        assert (await agent.handle("c", conversation="c")).answer == "a |  | rain | b | c"


async def test_a_question_and_its_reply_pass_the_hooks_for_what_is_said():
    model = ScriptedModel(
        [lambda request: call("ask_user", question=request.messages[0].content[3:]), "ok"]
    )
    async with Agent(model, [ask_user], store=Store(":memory:"), hooks=HOOKS) as agent:
        for reply, read in (
            ("x" * 30_000, "tool:in:" + "x" * 30_000),
            ("bad", "error: the answer was blocked: no"),
        ):
            asked = await agent.handle("Size?")
            assert asked.pending[0].reason == "out:Size?"
            answered = await agent.resume(asked.run_id, {asked.pending[0].id: Answer(reply)})
            assert answered.messages[2].content == read
    model = ScriptedModel([call("ask_user", question="bad")])
    async with Agent(model, [ask_user], store=Store(":memory:"), hooks=HOOKS) as agent:
        blocked = await agent.handle("Hi")
        assert (blocked.stop_reason, blocked.pending) == ("blocked", [])


async def test_no_role_lets_a_client_avoid_on_input():
    agent = Agent(ScriptedModel(["r"]), hooks=Hooks(on_input=marking("in")))
    result = await agent.handle("u", history=HISTORY[2:], check_history=True)
    assert [message.content for message in result.messages] == ["in:a", "in:t", "in:u", "r"]


async def test_a_watch_shows_how_each_approval_was_decided():
    @tool(needs_approval=True)
    async def pay(euros: int) -> str:
        """Pay."""
        return "paid"

    model = ScriptedModel([[call("pay", euros=9), call("pay", euros=8)], "Done."])
    async with Agent(model, [pay], store=Store(":memory:")) as agent:
        first, second = (await agent.handle("Go.", run_id="r")).pending
        await agent.resume("r", {first.id: {"euros": 1}, second.id: False})
        events = [it for it in await events_so_far(agent, "r") if isinstance(it, ApprovalDecided)]
    assert [(it.id, it.verdict, it.arguments) for it in events] == [
        (first.id, "approved", {"euros": 1}),
        (second.id, "denied", None),
    ]
