"""`watch` gives a stored run's events, and can be left and taken up again at any of them."""

import pytest
import trio

from hercules_trio import Agent, ConfigError, ModelError, Skill, Store
from hercules_trio._store.watching import RESUME_SECONDS
from hercules_trio.events import RunFinished, StepFinished, StepStarted, TextDelta, TextWithdrawn
from hercules_trio.testing import ScriptedModel, call
from tests.support.agents import calling, hang, nap


def writing(text, then=None):
    """A step that streams `text` slowly, and then returns it or acts as `then`."""

    async def step(request):
        for word in text.split(" "):
            request.on_text(word + " ")
            await trio.sleep(0.3)
        return text + " " if then is None else await then(request)

    return step


async def watched(agent, run_id="r", after=0):
    async with agent.watch(run_id, after=after) as events:
        return [event async for event in events]


def shown(events):
    """The events that are not text, and each step's text once withdrawals have been applied."""
    texts = {}
    for event in events:
        if isinstance(event, TextDelta):
            texts[event.step] = texts.get(event.step, "") + event.text
        elif isinstance(event, TextWithdrawn):
            texts.pop(event.step, None)
    return [event for event in events if not isinstance(event, TextDelta)], texts


async def assert_can_reconnect_anywhere(agent, unbroken):
    numbers = [event.seq for event in unbroken]
    assert numbers == sorted(set(numbers))
    assert shown(await watched(agent)) == shown(unbroken)
    for count, event in enumerate(unbroken, start=1):
        assert shown(unbroken[:count] + await watched(agent, after=event.seq)) == shown(unbroken)


@pytest.fixture
def store():
    return Store(":memory:")


async def test_a_watcher_sees_what_a_listener_sees_while_it_happens(store, autojump_clock):
    inner = Agent(ScriptedModel([writing("é 天 inner")]), name="inner").as_tool()
    script = [
        [call("inner", task="a"), call("inner", task="b"), call("nap", seconds=1)],
        writing("one 🙂 three four"),
    ]
    heard, events, times = [], [], []
    async with Agent(ScriptedModel(script), [inner, nap], store=store) as agent:
        await agent.handle("Go.", run_id="r", on_event=heard.append, wait=False)
        async with agent.watch("r") as watch:
            async for event in watch:
                events.append(event)
                times += [trio.current_time()] * (isinstance(event, TextDelta) and event.depth == 0)
        await assert_can_reconnect_anywhere(agent, events)
    assert shown(events)[1] == shown(heard)[1]
    assert [(type(it), it.step) for it in shown(events)[0]] == [
        (type(it), it.step) for it in shown(heard)[0]
    ]
    assert len(times) == 4
    assert all(0 <= at - (1 + 0.3 * count) < 0.2 for count, at in enumerate(times))
    assert events[-1].usage == heard[-1].usage


@pytest.mark.parametrize("how", ["fails", "is rewritten"])
async def test_text_that_does_not_stay_is_withdrawn(store, autojump_clock, how):
    tries = []

    async def then(request):
        tries.append(1)
        if how == "fails" and len(tries) == 1:
            raise ModelError("lost", retryable=True, retry_after=0)
        return "Another text."

    model = ScriptedModel([writing("a first try", then)])
    model.max_retries = 1
    async with Agent(model, store=store) as agent:
        await agent.handle("Go.", run_id="r", wait=False)
        events = await watched(agent)
        await assert_can_reconnect_anywhere(agent, events)
    assert any(isinstance(event, TextDelta) and "first" in event.text for event in events)
    assert list(shown(events)[1].values()) == ["Another text."]


async def test_a_watch_lasts_through_a_deploy_that_cuts_text_off(store, autojump_clock):
    old = Agent(ScriptedModel([writing("half of it", hang)]), store=store)
    new = Agent(ScriptedModel([writing("all of it")]), store=store)

    async def deploy():
        await old.drain(2)
        await trio.sleep(10)
        await new.resume_all()

    async with old, new, trio.open_nursery() as nursery:
        await old.handle("Go.", run_id="r", wait=False)
        nursery.start_soon(deploy)
        events = await watched(new)
        await assert_can_reconnect_anywhere(new, events)
    assert sum(isinstance(event, TextWithdrawn) for event in events) == 1
    assert list(shown(events)[1].values()) == ["all of it "]
    assert [it.stop_reason for it in events if isinstance(it, RunFinished)] == ["answered"]
    kinds = list(map(type, events))
    assert kinds.count(StepStarted) == kinds.count(StepFinished)


async def test_a_watch_of_a_run_that_nobody_resumes_ends(store, autojump_clock, monkeypatch):
    monkeypatch.setattr("hercules_trio._store.sqlite.SQLite.now", lambda _: trio.current_time())
    async with Agent(ScriptedModel([hang]), store=store) as agent:
        await agent.handle("Go.", run_id="r", wait=False)
        await agent.drain(0)
        await watched(agent)
        assert trio.current_time() == pytest.approx(RESUME_SECONDS, abs=0.2)
        await watched(agent)
        assert trio.current_time() == pytest.approx(RESUME_SECONDS, abs=0.2)


async def test_a_watch_ends_at_a_pause_and_a_later_one_goes_on(store):
    async with Agent(
        calling("nap", seconds=0), [nap], needs_approval=["nap"], store=store
    ) as agent:
        paused = await agent.handle("Go.", run_id="r")
        first = await watched(agent)
        assert (first[-1].stop_reason, await watched(agent, after=first[-1].seq)) == ("paused", [])
        await agent.resume("r", {paused.pending[0].id: True}, wait=False)
        rest = await watched(agent, after=first[-1].seq)
        await assert_can_reconnect_anywhere(agent, first + rest)
    assert rest[-1].stop_reason == "answered"


async def test_a_run_that_is_cancelled_while_paused_gets_an_ending(store):
    async with Agent(
        calling("nap", seconds=0), [nap], needs_approval=["nap"], store=store
    ) as agent:
        await agent.handle("Go.", run_id="r")
        first = await watched(agent)
        await store.cancel("r")
        assert (await watched(agent, after=first[-1].seq))[-1].stop_reason == "cancelled"


async def test_a_watch_has_only_its_own_turn_and_the_answer_of_a_skill(store):
    skills = [Skill("hours", triggers=["open"], answer="From nine.")]
    async with Agent(ScriptedModel(["Hello."]), skills=skills, store=store) as agent:
        await agent.handle("Hi.", conversation="c")
        await agent.handle("Are you open?", conversation="c", run_id="r")
        events = await watched(agent)
    assert "Hello." not in repr(events)
    assert (events[0].conversation, shown(events)[1]) == ("c", {None: "From nine."})


async def test_leaving_or_cancelling_a_watch_loses_nothing_and_stops_nothing(store, autojump_clock):
    async with Agent(ScriptedModel([writing("one two three")]), store=store) as agent:
        await agent.handle("Go.", run_id="r", wait=False)
        async with agent.watch("r") as watch:
            await anext(watch)
        events = []
        async with agent.watch("r") as watch:
            while not (events and isinstance(events[-1], RunFinished)):
                with trio.move_on_after(0.07):
                    events.append(await anext(watch))
        assert shown(events) == shown(await watched(agent))
    assert events[-1].stop_reason == "answered"


async def test_a_watch_ends_when_its_run_is_deleted(store, autojump_clock):
    async with Agent(ScriptedModel([hang]), store=store) as agent, trio.open_nursery() as nursery:
        await agent.handle("Go.", run_id="r", wait=False)
        nursery.start_soon(watched, agent)
        await trio.sleep(1)
        assert await store.delete("r") == 1
    assert trio.current_time() < 2


async def test_what_cannot_be_watched_is_refused(store):
    async with Agent(ScriptedModel(["ok"]), store=store) as agent:
        with pytest.raises(ConfigError, match="no run 'r'"):
            await watched(agent)
        with pytest.raises(ConfigError, match="after must be a whole number"):
            await watched(agent, after="7")
    with pytest.raises(ConfigError, match="watch needs a store"):
        await watched(Agent(ScriptedModel(["ok"])))
