"""What a store can tell of a run: its steps, its decisions, and what each model call was sent."""

import sqlite3
from contextlib import closing

import msgspec
import pytest
import trio

from hercules_trio import (
    Agent,
    AgentConfig,
    Answer,
    ConfigError,
    Deny,
    ModelError,
    Prices,
    Store,
    SystemMessage,
    TokenUsage,
    UserMessage,
)
from hercules_trio._store import details as details_module
from hercules_trio.events import ApprovalDecided
from hercules_trio.testing import ScriptedModel, call
from hercules_trio.tools import ask_user
from tests.support.agents import add, echo, nap, using

PRICES = Prices(input=1, output=2, cached_input=0.5)


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.servers)])
def store(request, tmp_path):
    is_sqlite = request.param == "sqlite"
    return Store(tmp_path / "runs.db" if is_sqlite else request.getfixturevalue("postgres_url"))


class Recorded(ScriptedModel):
    """Adds what it is sent to a list that several models may share."""

    def __init__(self, script, sent, **settings):
        super().__init__(script, **settings)
        self._sent = sent

    async def complete(self, request):
        tools = msgspec.to_builtins(list(request.tools))
        self._sent.append((request.system, tools, request.tools_enabled, list(request.messages)))
        return await super().complete(request)


async def prompts_of(store, run_id, count):
    found = [await store.prompt(run_id, number + 1) for number in range(count)]
    with pytest.raises(ConfigError, match=f"has made {count} model calls"):
        await store.prompt(run_id, count + 1)
    return [(it.system, it.tools, it.tools_enabled, it.messages) for it in found]


async def test_each_model_step_has_its_own_tokens_and_cost():
    helper = Agent(ScriptedModel([using(7, 1, text="Yes.")], prices=PRICES), name="helper")
    cached = msgspec.structs.replace(using(0, 0, text="Done."), usage=TokenUsage(300, 5, 200))
    script = [using(100, 10, call("helper", task="Well?")), cached]
    result = await Agent(ScriptedModel(script, prices=PRICES), [helper.as_tool()]).handle("Go.")
    counts = [(it.input_tokens, it.cached_input_tokens, it.output_tokens) for it in result.steps]
    assert counts == [(100, 0, 10), (0, 0, 0), (7, 0, 1), (300, 200, 5)]
    assert [it.cost_usd for it in result.steps] == pytest.approx([120e-6, None, 9e-6, 210e-6])
    assert result.steps[1].call_id == result.messages[1].tool_calls[0].id


async def test_a_prompt_is_what_the_model_was_sent_through_retries_nesting_and_a_resume(store):
    sent, failures = [], [ModelError("busy", retryable=True, retry_after=0)]

    def flaky(request):
        if failures:
            raise failures.pop()
        return call("helper", task="Well?")

    def agent(instructions):
        helper = Agent(Recorded(["Yes."], sent), name="helper", instructions="Help.")
        model = Recorded([flaky, call("add", a=1, b=2), "Done."], sent)
        model.max_retries = 1
        config = AgentConfig(max_tool_iterations=2)
        tools = [add, helper.as_tool()]
        keywords = {"instructions": instructions, "needs_approval": ["add"], "config": config}
        return Agent(model, tools, store=store, **keywords)

    async with Agent(ScriptedModel(["Hello."]), store=store) as first:
        await first.handle(
            None, history=[SystemMessage("In French."), UserMessage("Hi.")], run_id="a"
        )
    async with agent("Old.") as old:
        paused = await old.handle("Go.", after="a", run_id="b", instructions="Also this.")
    async with agent("New.") as new:
        await new.resume("b", {paused.pending[0].id: True})
        assert await prompts_of(store, "b", 5) == sent
    assert [(system[:4], enabled) for system, _, enabled, _ in sent] == [
        *[("Old.", True)] * 2,
        ("Help", True),
        ("Old.", True),
        ("New.", False),
    ]


async def test_a_prompt_is_the_compacted_view_and_a_summary_has_its_own(store):
    sent = []

    def step(request):
        is_summary = not request.tools
        return (
            "Notes." if is_summary else call("page", n=request.turn) if request.turn < 8 else "End."
        )

    async def page(n: int) -> str:
        """Read."""
        return f"page {n} " * 300

    model = Recorded([step] * 10, sent)
    model.context_tokens = 3000
    async with Agent(
        model, [page], config=AgentConfig(max_tool_iterations=9), store=store
    ) as agent:
        result = await agent.handle("Read.", run_id="r")
        assert any(it.is_summary for it in result.steps) and result.complete
        assert await prompts_of(store, "r", len(sent)) == sent


async def test_runs_share_one_copy_of_a_prompt_which_goes_with_the_last(tmp_path):
    path, words = tmp_path / "runs.db", "Never mention the green bicycle."

    def copies():
        with closing(sqlite3.connect(path)) as connection:
            return connection.execute("SELECT count(*) FROM files").fetchone()[0]

    async with Agent(ScriptedModel(["Hi."]), [add], instructions=words, store=Store(path)) as agent:
        for name in "abc":
            await agent.handle("Hello.", run_id=name)
        # Another system text still shares the tools.
        await agent.handle("Hello.", run_id="d", instructions="It is noon.")
        assert copies() == 3
        for name in "abd":
            await agent.store.delete(name)
        assert copies() == 2 and (await agent.store.prompt("c", 1)).system.startswith(words)
        await agent.store.delete("c")
        assert copies() == 0
    assert not [it for it in tmp_path.iterdir() if b"green bicycle" in it.read_bytes()]


async def test_steps_come_under_their_parents_with_their_arguments_and_outputs(store):
    helper = Agent(ScriptedModel([call("nap", seconds=0.01), "Slept."]), [nap], name="helper")
    script = [using(1, 1, call("helper", task="A"), call("helper", task="B")), "Done."]
    async with Agent(ScriptedModel(script), [helper.as_tool()], store=store) as agent:
        result = await agent.handle("Go.")
        run = await store.details(result.run_id)
        page = await store.details(result.run_id, steps=slice(-2, None), messages=slice(1))
    nested = [(1, None), (1, {"seconds": 0.01}), (1, None)]
    assert [(it.level, it.arguments) for it in run.steps] in [
        [(0, None), (0, {"task": first}), *nested, (0, {"task": second}), *nested, (0, None)]
        for first, second in ("AB", "BA")
    ]
    assert sorted((it.step for it in run.steps), key=lambda it: it.id) == result.steps
    assert [it.output for it in page.steps] == ["Slept.", "Done."]
    assert (run.messages, run.complete) == (result.messages, True)
    assert (page.messages, page.step_count, page.message_count) == (result.messages[:1], 10, 5)


async def test_details_follow_a_live_run_and_equal_those_of_a_fresh_reading(store, monkeypatch):
    monkeypatch.setattr(details_module, "_LEAST_BATCHES_KEPT", 0)
    seen = []

    async def look(n: int) -> int:
        """Look."""
        seen.append(await store.details("r"))
        return n

    script = [call("look", n=1), call("look", n=2), "Done."]
    async with Agent(ScriptedModel(script), [look], store=store) as agent:
        await agent.handle("Go.", run_id="r")
        kept = await store.details("r")
        assert [[it.step.outcome for it in run.steps][-2:] for run in seen] == [
            ["ok", "running"]
        ] * 2
        assert [(len(it.messages), it.answer) for it in seen] == [(2, ""), (4, "")]
    assert kept == await store.details("r")

    async with Agent(ScriptedModel(["Other."]), store=store) as agent:
        await store.details("r")
        await store.delete("r")
        with pytest.raises(ConfigError, match="no run 'r'"):
            await store.details("r")
        await agent.handle("Again.", run_id="r")
        assert (await store.details("r")).answer == "Other."


async def test_who_decided_is_kept_with_the_first_decision(store):
    asked = call("add", a=1, b=1), call("add", a=2, b=2), call("ask_user", question="So?")
    tools, model = [add, ask_user], ScriptedModel([using(1, 1, *asked), echo])
    async with Agent(model, tools, needs_approval=["add"], store=store) as agent:
        one, two, three = (it.id for it in (await agent.handle("Go.", run_id="r")).pending)
        with pytest.raises(ConfigError, match="decided_by"):
            await agent.resume("r", {one: True}, decided_by=" ")
        await agent.resume("r", {one: {"a": 5, "b": 1}}, decided_by="first")
        assert [it.call.id for it in (await store.details("r")).pending] == [two, three]
        await agent.resume("r", {one: {"a": 5, "b": 1}, three: Answer("Yes.")}, decided_by="second")
        await agent.resume("r", {two: Deny("No.")})
        decisions = (await store.details("r")).decisions
        async with agent.watch("r") as events:
            names = [it.decided_by async for it in events if isinstance(it, ApprovalDecided)]
    assert {it.call.id: (it.verdict, it.decided_by, it.text, it.corrected) for it in decisions} == {
        one: ("approved", "first", "", {"a": 5, "b": 1}),
        two: ("denied", None, "No.", None),
        three: ("answered", "second", "Yes.", None),
    }
    assert names == ["first", None]


async def test_any_filter_in_any_order_pages_through_exactly_its_runs(store, monkeypatch):
    from hercules_trio._store import sqlite

    # Each way of choosing an index is then taken by some of the filters.
    monkeypatch.setattr(sqlite, "_FEW", 8)

    def reply(request):
        number = int(request.messages[0].content)
        if number % 6 == 1:
            raise ModelError("down")
        return using(number * 7 % 5, 1, text="Fine.")

    async with store:
        for number in range(30):
            model = ScriptedModel([reply], prices=PRICES if number % 4 else None)
            config = AgentConfig(max_tool_iterations=number % 5)
            async with Agent(model, config=config, store=store) as agent:
                await agent.handle(str(number), metadata={"third": str(number % 3)})
            await trio.sleep(0.002)
        every = await store.runs()
        assert [it.prompt for it in every] == [str(number) for number in reversed(range(30))]
        assert sum(it.complete for it in every) == 20
        since, until = every[24].created_at, every[4].created_at
        tests = {
            ("status", "finished"): lambda it: it.status == "finished",
            ("stop_reason", "model_error"): lambda it: it.stop_reason == "model_error",
            ("where", "1"): lambda it: it.metadata["third"] == "1",
            ("incomplete", True): lambda it: not it.complete,
            ("since", since): lambda it: it.created_at >= since,
            ("until", until): lambda it: it.created_at < until,
        }
        for mask in range(2 ** len(tests)):
            chosen = [key for at, key in enumerate(tests) if mask >> at & 1]
            filters = {name: {"third": it} if name == "where" else it for name, it in chosen}
            expected = [it for it in every if all(tests[key](it) for key in chosen)]
            for sort in ("time", "cost"):
                found = []
                while page := await store.runs(
                    **filters, sort=sort, limit=7, before=(found or [None])[-1]
                ):
                    found += page
                assert found == expected, (filters, sort)
                expected.sort(key=lambda it: (it.usage.cost_usd is None, -(it.usage.cost_usd or 0)))


async def test_a_stores_secret_is_its_own_and_lasts(store):
    assert await store.secret() == await store.secret() != await Store(":memory:").secret()
    assert len(await store.secret()) >= 64
