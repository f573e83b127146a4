"""A tool that returns `Wait` pauses its request until an answer comes, however early that is."""

import pytest
import trio

from hercules_trio import (
    Agent,
    AgentConfig,
    Answer,
    Attachment,
    ConfigError,
    Deny,
    LoopContext,
    RunInUse,
    Store,
    Tool,
    Wait,
    tool,
)
from hercules_trio._store import decisions
from hercules_trio._tool.tool import observation_of
from hercules_trio.testing import ScriptedModel, call
from hercules_trio.tools import ask_user
from tests.support.agents import assert_valid, calling, echo, nap, observations


class Garage:
    """Its tool hands out the call's id, and takes `seconds` to return."""

    def __init__(self, seconds=0, **settings):
        self.callbacks, self.asked = [], trio.Event()

        async def book(ctx: LoopContext) -> Wait:
            """Book."""
            self.callbacks.append((ctx.run_id, ctx.pending_id))
            self.asked.set()
            await trio.sleep(seconds)
            return Wait("the garage has to confirm")

        self.book = tool(book, **settings)

    async def confirm(self, agent, value="at nine", **settings):
        await self.asked.wait()
        run_id, pending_id = self.callbacks[0]
        return await agent.resume(run_id, {pending_id: Answer(value)}, **settings)


def nested(tools, script, store, depth):
    """An agent that reaches `tools` through `depth` sub-agents."""
    agent = Agent(ScriptedModel(script), tools, store=None if depth else store)
    for level in range(depth, 0, -1):
        below = agent.as_tool("below")
        agent = Agent(calling("below", task="Go."), [below], store=store if level == 1 else None)
    return agent


@pytest.fixture
def store():
    return Store(":memory:")


@pytest.mark.parametrize("depth", [0, 1, 2])
async def test_an_answer_becomes_the_result_of_a_tool_that_ran_once(store, depth):
    garage = Garage(repeatable=True)
    async with nested([garage.book], [call("book"), echo], store, depth) as agent:
        paused = await agent.handle("Book.")
    [pending] = paused.pending
    assert (pending.kind, pending.reason, pending.depth) == (
        "input",
        "the garage has to confirm",
        depth,
    )
    assert paused.answer == "Stopped because a call is waiting for an answer."
    assert_valid(paused.messages)
    async with nested([garage.book], [call("book"), echo], store, depth) as agent:
        assert (await agent.resume(paused.run_id)).pending == [pending]
        result = await garage.confirm(agent, {"time": 9})
        assert await garage.confirm(agent, {"time": 9}) == result
        with pytest.raises(ConfigError, match="already been answered, with another value"):
            await garage.confirm(agent, {"time": 10})
    assert (result.answer, result.complete) == ('{"time":9}', True)
    assert garage.callbacks == [(paused.run_id, pending.id)]
    assert result.usage.tool_calls == depth + 1


async def test_ask_user_shows_its_question_and_a_denial_is_an_error(store):
    async with Agent(calling("ask_user", question="Which day?"), [ask_user], store=store) as agent:
        paused = await agent.handle("Book.")
        result = await agent.resume(paused.run_id, {paused.pending[0].id: Deny("gone home")})
    assert paused.pending[0].reason == "Which day?"
    assert (result.answer, result.messages[2].is_error) == ("error: gone home", True)


async def test_a_wait_expires(store, monkeypatch):
    garage, config = Garage(), AgentConfig(pause_timeout_seconds=60)
    async with Agent(calling("book"), [garage.book], store=store, config=config) as agent:
        await agent.handle("Book.")
        later = decisions.time.time() + 61
        monkeypatch.setattr(decisions.time, "time", lambda: later)
        assert (await garage.confirm(agent)).answer == "error: no answer came in time"


async def test_an_approved_call_may_then_wait_and_each_needs_its_own_kind_of_decision(store):
    garage = Garage(needs_approval=True)
    async with Agent(calling("book"), [garage.book], store=store) as agent:
        [approval] = (await agent.handle("Book.", run_id="r")).pending
        with pytest.raises(ConfigError, match="needs an approval, not an answer"):
            await agent.resume("r", {approval.id: Answer("yes")})
        [wait] = (await agent.resume("r", {approval.id: True})).pending
        for decision, words in (
            (True, "waits for an answer"),
            ({}, "waits for an answer"),
            (Answer("x" * 2**20), "larger than 1 MiB"),
            (Answer(Attachment(b"x", "text/plain", "a.txt")), "cannot have attachments"),
        ):
            with pytest.raises(ConfigError, match=words):
                await agent.resume("r", {wait.id: decision})
        assert (await garage.confirm(agent)).answer == "at nine"
    assert (approval.kind, wait.kind) == ("approval", "input")


async def test_a_long_answer_is_cut_like_any_output(store):
    garage, config = Garage(), AgentConfig(max_tool_output_chars=100)
    async with Agent(calling("book"), [garage.book], store=store, config=config) as agent:
        await agent.handle("Book.")
        assert "output cut: 900 of 1000" in (await garage.confirm(agent, "x" * 1000)).answer


async def test_an_answer_to_a_cancelled_run_is_refused(store):
    garage = Garage()
    async with Agent(calling("book"), [garage.book], store=store) as agent:
        await store.cancel((await agent.handle("Book.")).run_id)
        with pytest.raises(ConfigError, match="cannot be answered"):
            await garage.confirm(agent)


@pytest.mark.parametrize("depth", [0, 1])
@pytest.mark.parametrize(
    ("tool_seconds", "sibling_seconds", "reason"),
    [(1, 0, "answered"), (0, 30, "answered"), (30, 0, "queued")],
    ids=["before the tool returns", "during the round", "long before the tool returns"],
)
async def test_an_early_answer_is_not_lost(
    store, autojump_clock, depth, tool_seconds, sibling_seconds, reason
):
    garage, confirmed = Garage(tool_seconds), []
    script = [[call("nap", seconds=sibling_seconds), call("book")], echo]

    async def webhook():
        confirmed.append(await garage.confirm(agent))

    async with (
        nested([garage.book, nap], script, store, depth) as agent,
        trio.open_nursery() as tasks,
    ):
        tasks.start_soon(webhook)
        tasks.start_soon(webhook)
        result = await agent.handle("Book.")
    assert (result.answer, result.breaks, len(garage.callbacks)) == ("at nine", [], 1)
    assert [it.stop_reason for it in confirmed] == [reason] * 2
    assert (await store.result(result.run_id)).messages == result.messages
    assert str(result.messages).count("at nine") == 2


async def test_a_tool_may_wait_for_the_very_request_that_answers_it(store, autojump_clock):
    async def book(ctx: LoopContext) -> Wait:
        """Book."""
        accepted = await agent.resume(ctx.run_id, {ctx.pending_id: Answer("at once")})
        return Wait(accepted.stop_reason)

    async with Agent(calling("book"), [book], store=store) as agent:
        assert (await agent.handle("Book.")).answer == "at once"
    assert trio.current_time() == 0


async def test_only_answers_are_taken_while_a_run_is_in_use(store, autojump_clock):
    garage, script = Garage(5), [[call("nap", seconds=1), call("book")], echo]
    agent = Agent(ScriptedModel(script), [garage.book, nap], needs_approval=["nap"], store=store)
    async with agent:
        await agent.handle("Book.", run_id="r", wait=False)
        await garage.asked.wait()
        with pytest.raises(ConfigError, match="no call with the id"):
            await agent.resume("r", {"other": Answer(1)})
        await garage.confirm(agent, wait=False)
        [approval] = (await agent.wait_for("r")).pending
        await agent.resume("r", {approval.id: True}, wait=False)
        for decision in (True, False):
            with pytest.raises((RunInUse, ConfigError), match=r"in use|already been approved"):
                await agent.resume("r", {approval.id: decision})
        assert observations(await agent.wait_for("r")) == ["rested", "at nine"]


async def test_an_answer_settles_a_call_that_was_cut_off_before_it_could_wait(store):
    garage = Garage(3600)
    async with Agent(calling("book"), [garage.book], store=store) as agent:
        await agent.handle("Book.", wait=False)
        await garage.asked.wait()
    async with Agent(calling("book"), [garage.book], store=store) as agent:
        assert (await garage.confirm(agent)).answer == "at nine"
    assert len(garage.callbacks) == 1


async def test_an_early_answer_to_a_tool_that_then_fails_reaches_the_model(store, autojump_clock):
    garage = Garage(60, timeout_seconds=5)
    async with Agent(calling("book"), [garage.book], store=store) as agent:
        await agent.handle("Book.", run_id="r", wait=False)
        await garage.confirm(agent, wait=False)
        result = await agent.wait_for("r")
    assert "timed out" in observations(result)[0]
    assert result.answer == "[A late outcome of the call of book: at nine]"


async def test_a_sequential_call_stays_behind_one_that_waits(store):
    garage, paid = Garage(sequential=True), []

    @tool(sequential=True)
    async def pay() -> None:
        """Pay."""
        paid.append(1)

    async with Agent(
        ScriptedModel([[call("book"), call("pay")], "ok"]), [garage.book, pay], store=store
    ) as agent:
        paused = await agent.handle("Book.")
        await agent.send(paused.run_id, "Hurry.")
        assert not paid
        assert (await garage.confirm(agent)).complete
    assert paid == [1]


async def test_where_a_request_cannot_pause_the_tool_stops_before_it_promises_anything(store):
    garage = Garage()

    async def wrapper(ctx: LoopContext) -> str:
        """Call it."""
        return await ctx.call_tool("book")

    unstored = await Agent(calling("book"), [garage.book]).handle("Book.")
    asked = await Agent(calling("ask_user", question="When?"), [ask_user]).handle("Book.")
    async with Agent(calling("wrapper"), [wrapper, garage.book], store=store) as agent:
        direct = await agent.handle("Book.")
    assert unstored.answer.endswith(
        "cannot wait for an answer: a request cannot pause without a store"
    )
    assert asked.answer.endswith("without a store")
    assert direct.answer.endswith("under a tool's own function")
    assert garage.callbacks == []


async def test_any_tool_that_is_resumable_can_hold_a_pause(store):
    garage = Garage()
    inner = Agent(calling("book"), [garage.book], name="inner")

    class Errand(Tool):
        resumable = True

        def bind(self, arguments):
            return None

        async def invoke(self, bound, ctx):
            return f"done {observation_of(await inner.handle('Book.'))}"

    errand = Errand("errand", "Run an errand.", {"type": "object"})
    async with Agent(calling("errand"), [errand], store=store) as agent:
        assert (await agent.handle("Go.")).stop_reason == "paused"
        assert (await garage.confirm(agent)).answer == "done at nine"
    assert len(garage.callbacks) == 1
