"""Listing and pruning stored runs, and continuing one with `after`."""

import subprocess
import sys
import time

import pytest
import trio

from hercules_trio import Agent, ConfigError, ModelReply, Skill, Store, UserMessage
from hercules_trio.testing import ScriptedModel, call
from tests.support.agents import Recorder, add, assert_valid, nap, observations
from tests.support.interruptions import crash_after


@pytest.fixture
def store():
    return Store(":memory:")


async def ids(store, *status, **page):
    return [run.run_id for run in await store.runs(*status, **page)]


def echo(request):
    return f"<{request.messages[-1].content}>"


async def test_a_file_keeps_every_request_for_the_next_opening(tmp_path):
    model = ScriptedModel([call("add", a=1, b=2), "3"])
    async with Agent(model, [add], name="adder", store=Store(tmp_path / "runs.db")) as agent:
        result = await agent.handle("go", history=[UserMessage("before")])
    later = Store(tmp_path / "runs.db")
    (run,) = await later.runs()
    assert (run.run_id, run.status, run.agent) == (result.run_id, "finished", "adder")
    assert (run.usage, await later.result(run.run_id)) == (result.usage, result)
    assert run.created_at <= run.updated_at <= time.time()
    assert [path.name for path in tmp_path.iterdir()] == ["runs.db"]


async def test_runs_are_listed_by_status_and_in_pages(store):
    model = ScriptedModel([lambda r: call("add", a=1, b=1) if r.messages[0].content else "hi"])
    async with Agent(model, [add], needs_approval=["add"], store=store) as agent:
        for number in range(7):
            await agent.handle("add" * (number % 2), run_id=str(number))
    assert await ids(store) == list("6543210")
    first = await store.runs("paused", limit=2)
    assert [run.run_id for run in first] == ["5", "3"]
    assert await ids(store, "paused", before=first[-1]) == ["1"]
    assert await ids(store, "running") == await ids(store, "interrupted") == []
    with pytest.raises(ConfigError, match="did you mean 'paused'"):
        await store.runs("pause")


@pytest.mark.parametrize("by_id", [True, False])
async def test_after_continues_a_conversation_with_a_fresh_budget(store, by_id):
    async with Agent(ScriptedModel([echo]), store=store) as agent:
        result = await agent.handle("a", history=[UserMessage("0")])
        for text in ("b", None, "c"):
            result = await agent.handle(text, after=result.run_id if by_id else result)
    said = [message.content for message in result.messages]
    assert said == ["0", "a", "<a>", "b", "<b>", "[Continue.]", "<[Continue.]>", "c", "<c>"]
    assert (result.usage.model_calls, await store.result(result.run_id)) == (1, result)


async def test_after_takes_a_result_that_no_store_here_has(store):
    plain = Agent(ScriptedModel([echo]))
    first = await plain.handle("a")
    async with Agent(ScriptedModel([echo]), store=Store(":memory:")) as elsewhere:
        second = await elsewhere.handle("b", after=first)
    async with Agent(ScriptedModel([echo]), store=store) as agent:
        third = await agent.handle("c", after=second)
        with pytest.raises(ConfigError, match="no run"):
            await agent.handle("c", after=second.run_id)
    assert (first.run_id, await ids(store)) == (None, [third.run_id])
    assert len((await store.result(third.run_id)).messages) == 6
    assert len((await plain.handle("d", after=third)).messages) == 8


async def test_after_copies_nothing(tmp_path):
    async with Agent(ScriptedModel(["ok"]), store=Store(tmp_path / "runs.db")) as agent:
        result = await agent.handle("the first words")
        for _ in range(3):
            result = await agent.handle("more", after=result)
    # The first run has them in its records, and in its row for listings.
    assert (tmp_path / "runs.db").read_bytes().count(b"the first words") == 2


@pytest.mark.parametrize("stored", [True, False])
async def test_after_with_no_text_keeps_the_skill(store, stored):
    skills = [Skill("careful", allowed_tools=[], offered=False)]
    async with Agent(
        ScriptedModel(["ok"]), skills=skills, store=store if stored else None
    ) as agent:
        first = await agent.handle("go", skill="careful")
        assert (await agent.handle(None, after=first.run_id or first)).skill == "careful"


async def test_after_finishes_the_earlier_run_so_that_its_calls_cannot_run(autojump_clock, store):
    model = Recorder([[call("add", a=1, b=2), call("nap", seconds=9)]])
    async with Agent(model, [add, nap], needs_approval=["add"], store=store) as agent:
        paused = await agent.handle("go", run_id="paused")
        await crash_after(1, lambda: agent.handle("go", run_id="crashed"))
    async with Agent(ScriptedModel(["ok"]), [add, nap], store=store) as agent:
        for earlier in ("paused", "crashed"):
            result = await agent.handle("Leave it.", after=earlier)
            assert_valid(result.messages)
            assert await store.result(result.run_id) == result
            assert (await agent.resume(earlier)).stop_reason == "cancelled"
        with pytest.raises(ConfigError, match="was cancelled or has ended"):
            await agent.resume("paused", {paused.pending[0].id: True})
        late = await agent.resume("paused")
    assert observations(late)[0].startswith("not run")
    assert len(await ids(store, "finished")) == 4


async def test_a_request_that_cannot_start_leaves_the_earlier_run_alone(store):
    model = ScriptedModel([call("add", a=1, b=2)])
    async with Agent(model, [add], needs_approval=["add"], store=store) as agent:
        await agent.handle("go", run_id="r")
        with pytest.raises(ConfigError, match="no skill"):
            await agent.handle("more", after="r", skill="absent")
        with pytest.raises(ConfigError, match="takes the place of history"):
            await agent.handle("more", after="r", history=[UserMessage("a")])
    assert await ids(store) == await ids(store, "paused") == ["r"]


async def test_pruning_keeps_what_is_unfinished_recent_or_needed(store, monkeypatch):
    model = ScriptedModel([lambda r: call("add", a=1, b=1) if r.messages[-1].content else "hi"])
    async with Agent(model, [add], needs_approval=["add"], store=store) as agent:
        await agent.handle("", run_id="needed")
        await agent.handle("add", run_id="paused", after="needed")
        result = None
        for _ in range(250):
            result = await agent.handle("", after=result if _ % 50 else None)
        monkeypatch.setattr(time, "time", lambda now=time.time(): now + 100)  # noqa: B008
        await agent.handle("", run_id="recent")
    assert await store.prune(50) == 250
    assert await ids(store) == ["recent", "paused", "needed"]
    assert len((await store.result("paused")).messages) == 5


@pytest.mark.parametrize("run_id", ["", " ", "a\nb", "\x1b[2J", "\ud800", "x" * 257, 7])
async def test_a_run_id_is_short_printable_text(store, run_id):
    async with Agent(ScriptedModel(["ok"]), store=store) as agent:
        with pytest.raises(ConfigError, match="1 to 256 printable"):
            await agent.handle("go", run_id=run_id)
        odd = "größe'); DROP TABLE runs; --"
        assert (await agent.handle("go", run_id=odd)).run_id == (await ids(store))[0] == odd


async def test_a_run_id_needs_a_store_and_a_request_of_its_own(store):
    plain = Agent(ScriptedModel(["ok"]))
    for attempt in (
        plain.handle("go", run_id="r"),
        plain.handle("go", after="r"),
        plain.resume("r"),
    ):
        with pytest.raises(ConfigError, match="needs a store"):
            await attempt

    async def nest():
        """Nest."""
        with pytest.raises(ConfigError, match="detached=True"):
            await agent.handle("inner", run_id="inner")
        return (await agent.handle("inner", run_id="inner", detached=True)).run_id

    script = [lambda r: call("nest") if r.messages[-1].content == "go" else "ok"]
    async with Agent(ScriptedModel(script), [nest], store=store) as agent:
        assert observations(await agent.handle("go")) == ["inner"]


@pytest.mark.parametrize("url", ["", None, "mysql://me:hunter2@db/runs", "a\0b"])
def test_a_store_is_a_path(url):
    with pytest.raises(ConfigError, match="path of an SQLite file") as caught:
        Store(url)
    assert "hunter2" not in str(caught.value)
    with pytest.raises(ConfigError, match="must be a Store"):
        Agent(ScriptedModel(["ok"]), store="runs.db")


async def test_a_value_that_cannot_be_saved_stops_the_request_before_its_calls(store):
    reply = ModelReply("", (call("add", a=1, b=2),), provider_state={"half": "\ud800"})
    async with Agent(ScriptedModel([reply, "3"]), [add], store=store) as agent:
        result = await agent.handle("go", run_id="r")
    assert (result.stop_reason, result.usage.tool_calls) == ("store_error", 0)
    assert (observations(result), result.error.kind) == (["not run"], "store")
    assert "cannot be saved" in result.error.message
    assert (await store.result("r")).usage.model_calls == 1


async def test_many_requests_share_one_file(tmp_path):
    model, store = (
        ScriptedModel([[call("add", a=n, b=1) for n in range(3)], "ok"]),
        Store(tmp_path / "r"),
    )
    async with Agent(model, [add], store=store) as agent, trio.open_nursery() as nursery:
        for _ in range(100):
            nursery.start_soon(agent.handle, "go")
    assert [run.usage.tool_calls for run in await store.runs("finished")] == [3] * 100


def test_a_program_without_a_store_loads_none_of_it():
    script = """
import sys, threading, trio
from hercules_trio import Agent
from hercules_trio.testing import ScriptedModel
trio.run(Agent(ScriptedModel(["ok"])).handle, "go")
print(threading.active_count(), [m for m in sys.modules if "sqlite" in m or "._store" in m])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["1", "[]"]


async def test_a_result_is_not_taken_for_another_run_that_has_its_id(store):
    async with Agent(ScriptedModel([echo]), store=store) as agent:
        first = await agent.handle("mine", run_id="r")
        await store.prune(0)
        await agent.handle("theirs", run_id="r")
        result = await agent.handle("more", after=first)
    assert [message.content for message in result.messages][:3] == ["mine", "<mine>", "more"]
    assert await store.result(result.run_id) == result


async def test_after_refuses_before_it_finishes_the_earlier_run(store):
    model, skills = ScriptedModel([call("add", a=1, b=2)]), [Skill("sums", offered=False)]
    async with Agent(model, [add], skills=skills, needs_approval=["add"], store=store) as agent:
        await agent.handle("go", run_id="r", skill="sums")
    async with Agent(model, store=store) as bare, Agent(model, name="b", store=store) as other:
        with pytest.raises(ConfigError, match="under the skill 'sums'"):
            await bare.handle(None, after="r")
        with pytest.raises(ConfigError, match="of the agent 'agent'"):
            await other.handle("more", after="r")
    assert await ids(store) == await ids(store, "paused") == ["r"]


async def test_the_same_id_after_another_run_is_another_request(store):
    async with Agent(ScriptedModel([echo]), store=store) as agent:
        for name in "ab":
            await agent.handle(name, run_id=name)
        first = await agent.handle("more", run_id="r", after="a")
        assert await agent.handle("more", run_id="r", after="a") == first
        with pytest.raises(ConfigError, match="another request"):
            await agent.handle("more", run_id="r", after="b")


async def test_an_event_loop_that_is_late_does_not_make_the_store_look_hung(tmp_path, mock_clock):
    model, results = ScriptedModel(["ok"]), []

    async def ask(number):
        results.append(await agent.handle("go", run_id=str(number)))

    async with Agent(model, store=Store(tmp_path / "r")) as agent, trio.open_nursery() as nursery:
        for number in range(20):
            nursery.start_soon(ask, number)
        for _ in range(5):
            await trio.lowlevel.checkpoint()
            mock_clock.jump(10)
    assert [result.stop_reason for result in results] == ["answered"] * 20
