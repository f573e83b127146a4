"""`testing.replay` asks a saved request again, and runs no tool."""

import asyncio
import uuid
from dataclasses import dataclass, field

import msgspec
import pytest
import trio

from hercules_trio import (
    Account,
    Agent,
    AgentConfig,
    Attachment,
    BoundedExecutionOptions,
    ConfigError,
    Deny,
    Hooks,
    ModelError,
    ModelReply,
    Prices,
    Result,
    Skill,
    Store,
    TokenUsage,
    ToolError,
    aio,
    sync,
    tool,
)
from hercules_trio.testing import ScriptedModel, call, replay
from hercules_trio.tools import ExternalTool, ask_user, delegate

NOT_RECORDED = "error: this call was not recorded, and no tool runs in a replay"


@pytest.fixture
def ran():
    return []


@pytest.fixture
def stock(ran):
    @tool
    async def stock(item: str, shelf: float = 1) -> object:
        """Count an item."""
        ran.append(item)
        if item == "nothing":
            raise ToolError("no such item")
        if item == "notes":
            return ["x" * 30_000, Attachment(b"notes", "text/plain", "notes.txt")]
        return 40 + len(ran)

    return stock


def observations(result):
    return [it.content for it in result.messages if it.role == "tool"]


def from_file(result):
    return msgspec.json.decode(msgspec.json.encode(result), type=Result)


def prompts(model):
    return [(it.system, it.tools, it.messages) for it in model.requests]


async def test_the_same_agent_is_sent_the_same_prompts(stock, ran, autojump_clock):
    calls = [call("stock", item=it) for it in ("bolts", "nothing", "notes", "bolts")]
    model = ScriptedModel([calls, [call("stock"), call("rm")], "Done."], record=True)
    hooks = Hooks(on_input=lambda t, c: f"{t}!", on_observation=lambda t, c: f"<{t}>")
    agent = Agent(model, [stock], hooks=hooks)
    first = await agent.handle("Hello")
    model.requests.clear()
    note = Attachment(b"a list", "text/plain", "list.txt")
    options = BoundedExecutionOptions(max_iterations=7)
    saved = await agent.handle("Count", options, after=first, attachments=[note])
    before = prompts(model)
    ran.clear()
    for result in (saved, from_file(saved)):
        model.requests.clear()
        again = await replay(agent, result)
        assert prompts(model) == before
        assert (again.messages, again.usage, ran) == (saved.messages, saved.usage, [])


async def test_calls_match_by_their_values_and_equal_ones_in_order(stock, ran):
    bolts = call("stock", item="bolts")
    saved = await Agent(ScriptedModel([bolts, bolts, "Done."]), [stock]).handle("Count")
    calls = [call("stock", shelf=1.0, item="bolts"), bolts, bolts, call("stock", item="nuts")]
    model = ScriptedModel([calls, "New."], record=True)
    again = await replay(Agent(model, [stock], instructions="Be new."), saved)
    assert observations(again) == ["41", "42", "42", NOT_RECORDED]
    assert (again.answer, again.messages[-2].is_error, len(ran)) == ("New.", True, 2)
    assert model.requests[0].system.startswith("Be new.")
    # A recorded call needs no tool.
    assert observations(await replay(Agent(ScriptedModel([bolts, "Done."])), saved)) == ["41"]


async def test_a_generated_default_does_not_hide_a_call():
    @dataclass
    class Order:
        item: str
        id: str = field(default_factory=lambda: uuid.uuid4().hex)

    async def place(order: Order) -> str:
        return order.id

    agent = Agent(ScriptedModel([call("place", order={"item": "nut"}), "Done."]), [place])
    saved = await agent.handle("Order")
    assert observations(await replay(agent, saved)) == observations(saved)


async def test_nothing_runs_or_pauses(stock, ran):
    inner = ScriptedModel(["Inner."], record=True)
    saved = await Agent(ScriptedModel(["Hi."])).handle("Count")
    calls = [call(name, task="Go") for name in ("inner", "delegate", "audit")]
    calls += [call("stock", item="x"), call("ask_user", question="?"), call("client")]
    agent = Agent(
        ScriptedModel([calls, "Done."]),
        [stock, Agent(inner, name="inner").as_tool(), delegate, ask_user],
        skills=[
            Skill("audit", "Audits."),
            Skill("count", triggers=["count"], handler=lambda text, ctx: ran.append(text)),
        ],
        needs_approval=["stock"],
        policy=lambda call, ctx: ran.append(call),
    )
    again = await replay(agent, saved, tools=[ExternalTool("client", "", {"type": "object"})])
    assert observations(again) == [NOT_RECORDED] * 6
    assert (again.answer, again.usage.model_calls, ran, inner.requests) == ("Done.", 2, [], [])


async def test_a_handler_gives_its_recorded_answer(ran):
    skill = Skill("hours", handler=lambda text, ctx: ran.append(text) or "Nine to five.")
    agent = Agent(ScriptedModel(["Hi."]), skills=[skill])
    saved = await agent.handle("When?", skill="hours", after=await agent.handle("Hello"))
    assert ((await replay(agent, saved)).messages, ran) == (saved.messages, ["When?"])


async def test_decisions_stay_and_the_store_is_untouched(stock, ran):
    model = ScriptedModel([[call("stock", item="a"), call("stock", item="b")], "Done."])
    store = Store(":memory:")
    agent = Agent(model, [stock], store=store, needs_approval=["stock"])
    async with agent:
        paused = await agent.handle("Count", conversation="c")
        assert observations(await replay(agent, paused)) == observations(paused)
        one, other = (it.id for it in paused.pending)
        saved = await agent.resume(
            paused.run_id, {one: Deny("no"), other: {"item": "c", "shelf": 1}}
        )
    listed = await store.runs()
    again = await replay(agent, await store.result(saved.run_id))
    assert observations(again) == observations(saved)
    assert (again.run_id, again.usage.tool_calls, ran) == (None, 1, ["c"])
    assert await store.runs() == listed
    corrected = Agent(ScriptedModel([call("stock", item="c"), "Done."]), [stock])
    assert observations(await replay(corrected, saved)) == ["41"]


@dataclass
class Count:
    bolts: int


async def test_a_store_gives_the_options_of_the_request(stock, autojump_clock):
    async def weigh(item: str) -> int:
        """Weigh an item."""
        return 3

    model = ScriptedModel([call("weigh", item="a"), '{"bolts": 4}'], record=True)
    seen = []
    hooks = Hooks(on_reply=lambda text, ctx: seen.append(ctx.deps) or text)
    agent = Agent(model, [stock], store=Store(":memory:"), hooks=hooks, deps_from=dict)
    async with agent:
        saved = await agent.handle(
            "Count",
            instructions="In grams.",
            tools=[ExternalTool("client", "Asks.", {"type": "object"}), weigh],
            allowed_tools=["weigh", "client"],
            output_type=Count,
            metadata={"user": "u"},
        )
        before = prompts(model)
        for result, output in ((saved, Count(4)), (from_file(saved), {"bolts": 4})):
            model.requests.clear()
            seen.clear()
            assert (await replay(agent, result)).output == output
            assert (prompts(model), seen) == (before, [{"user": "u"}])
    assert (await replay(Agent(model), saved)).output == Count(4)


async def test_a_sent_message_comes_at_the_same_point(stock):
    async def first(request):
        if is_live:
            await agent.send("r", "And nuts.")
        return call("stock", item="bolts")

    async def second(request):
        if is_live:
            await agent.send("r", "Thanks.")
        return "Forty."

    is_live, model = True, ScriptedModel([first, second, "Welcome."])
    async with Agent(model, [stock], store=Store(":memory:")) as agent:
        saved = await agent.handle("Count", run_id="r")
    is_live, texts = False, ["Count", "", "41", "And nuts.", "Forty.", "Thanks.", "Welcome."]
    for other in (agent, Agent(model, [stock])):
        assert [it.content for it in (await replay(other, saved)).messages] == texts
    again = await replay(Agent(ScriptedModel(["Yes."])), saved)
    assert [it.content for it in again.messages][::2] == ["Count", "And nuts.", "Thanks."]


def down(request):
    raise ModelError("down", kind="auth")


@pytest.mark.parametrize("text", ["Again", None])
@pytest.mark.parametrize("earlier", ["Hi.", call("stock", item="a")])
@pytest.mark.parametrize(
    "step",
    [
        "Done.",
        down,
        call("stock", item="b"),
        ModelReply("", truncated=True),
        ModelReply("Do", truncated=True),
    ],
)
async def test_only_the_saved_request_is_asked_however_it_ended(stock, earlier, step, text):
    first = await Agent(ScriptedModel([earlier]), [stock]).handle("Hello")
    model, new = ScriptedModel([step], record=True), ScriptedModel(["New."], record=True)
    saved = await Agent(model, [stock]).handle(text, after=first)
    assert (await replay(Agent(new, [stock]), from_file(saved))).answer == "New."
    assert prompts(new) == prompts(model)[:1]


async def test_the_limits_and_hooks_of_the_agent_hold():
    model = ScriptedModel(["Secret."])
    options = BoundedExecutionOptions(max_iterations=9, max_tool_calls=50, timeout_seconds=500)
    saved = await Agent(model).handle("Hello", options)
    agent = Agent(
        model,
        config=AgentConfig(max_tool_iterations=5, max_total_tokens=9000),
        ceiling=BoundedExecutionOptions(timeout_seconds=9),
        hooks=Hooks(on_reply=lambda text, ctx: Deny("no")),
    )
    again = await replay(agent, saved)
    assert msgspec.structs.astuple(again.limits)[:5] == (5, 9, 2, 50, 9000)
    assert again.stop_reason == "blocked"
    assert "Secret" not in repr(again)


async def test_replays_share_the_accounts_of_the_agent(tmp_path):
    reply = ModelReply("Hi.", usage=TokenUsage(20, 1))
    model = ScriptedModel([reply], prices=Prices(input=0, output=0, per_call=0.01))
    saved, account = await Agent(model).handle("Hello"), Account("all", max_cost_usd=0.035)
    store, reasons = Store(tmp_path / "runs.db"), []
    agent = Agent(model, store=store, accounts=[account])

    async def one():
        reasons.append((await replay(agent, saved)).stop_reason)

    async with trio.open_nursery() as nursery:
        for _ in range(6):
            nursery.start_soon(one)
    assert sorted(reasons) == ["account_exhausted"] * 3 + ["answered"] * 3
    assert (await store.spent(account)).cost_usd == pytest.approx(0.03)
    assert await store.runs() == []
    with pytest.raises(ConfigError, match="needs a store"):
        await replay(Agent(model), saved, accounts=[account])


async def test_what_cannot_be_replayed_is_refused():
    agent = Agent(ScriptedModel(["Hi."]), hooks=Hooks(on_input=lambda text, ctx: Deny("no")))
    earlier = await Agent(ScriptedModel([down])).handle("Hello")
    with pytest.raises(ConfigError, match="nothing to replay"):
        await replay(agent, await agent.handle("Bad", after=earlier))
    with pytest.raises(ConfigError, match="takes a Result"):
        replay(agent, "ticket-7")
    with pytest.raises(TypeError, match="conversation"):
        replay(agent, earlier, conversation="c")


def test_the_other_two_agents_need_not_be_open(stock, ran):
    model = ScriptedModel([call("stock", item="bolts"), "Done."])
    blocking = sync.Agent(model, [stock], store=Store(":memory:"))
    with blocking:
        saved = blocking.handle("Count")
        assert observations(replay(blocking, saved)) == ["41"]
    assert observations(replay(blocking, saved)) == ["41"]

    async def shout(text, ctx):
        await asyncio.sleep(0)
        return text.upper()

    agent = aio.Agent(model, [stock], store=Store(":memory:"), hooks=Hooks(on_reply=shout))
    assert (asyncio.run(replay(agent, saved)).answer, ran) == ("DONE.", ["bolts"])
