"""A watch follows a run of its own process from memory, and gives what the store would give."""

import asyncio
import threading

import pytest
import trio

from hercules_trio import Agent, AgentConfig, ModelReply, Store, StoreError, aio
from hercules_trio._store.session import StoreSession
from hercules_trio._store.watching import Watch
from hercules_trio.events import RunFinished, StepFinished, TextDelta
from hercules_trio.testing import ScriptedModel, call
from tests.support.agents import hang
from tests.support.watching import shown, watched, writing

ROOMY = AgentConfig(max_tool_iterations=100, max_tool_calls=100)


async def repeat(count: int) -> str:
    """Make a text of this length."""
    await trio.sleep(0.001)
    return "x" * count


@pytest.fixture
def reads(monkeypatch):
    """Gets an item for each transaction that only reads, as polls and watches do."""
    made, transact = [], StoreSession.transact

    async def counted(session, work, *, writes, **options):
        made.extend([] if writes else [work])
        return await transact(session, work, writes=writes, **options)

    monkeypatch.setattr(StoreSession, "transact", counted)
    return made


async def slowly(request):
    await trio.sleep(1)
    return call("repeat", count=len(request.messages))


@pytest.mark.parametrize("rounds", [1, 6])
async def test_the_store_is_read_only_at_the_start_and_the_end(reads, autojump_clock, rounds):
    model = ScriptedModel([*[slowly] * rounds, writing("one two three")])
    async with Agent(model, [repeat], config=ROOMY, store=Store(":memory:")) as agent:
        await agent.handle("Go.", run_id="r", wait=False)
        await trio.sleep(0.5)
        reads.clear()
        events = await watched(agent)
        # The first of them checks that the run exists.
        assert len(reads) == 3
        assert shown(events) == shown(await watched(agent))
    assert [it.text for it in events if isinstance(it, TextDelta)] == ["one ", "two ", "three "]


async def test_the_first_text_of_a_reply_waits_for_no_poll(autojump_clock):
    async def late(request):
        await trio.sleep(1.013)
        written_at.append(trio.current_time())
        request.on_text("one ")
        await trio.sleep(1)
        return ModelReply("one two")

    written_at = []
    async with Agent(ScriptedModel([late]), store=Store(":memory:")) as agent:
        await agent.handle("Go.", run_id="r", wait=False)
        async with agent.watch("r") as watch:
            while not isinstance(first := await anext(watch), TextDelta):
                pass
            assert (first.text, [trio.current_time()]) == ("one ", written_at)


async def test_a_batch_that_is_too_large_to_keep_comes_from_the_store(tmp_path):
    model = ScriptedModel([slowly, call("repeat", count=18_000), call("repeat", count=2), "Done."])
    async with Agent(model, [repeat], config=ROOMY, store=Store(tmp_path / "runs.db")) as agent:
        await agent.handle("Go.", run_id="r", wait=False)
        events = await watched(agent)
        assert shown(events) == shown(await watched(agent))
    assert any("x" * 18_000 in it.output for it in events if isinstance(it, StepFinished))


async def test_a_watch_that_was_busy_when_its_run_ended_waits_for_no_poll(autojump_clock):
    async with Agent(ScriptedModel([writing("one")]), store=Store(":memory:")) as agent:
        await agent.handle("Go.", run_id="r", wait=False)
        async with agent.watch("r") as watch:
            await anext(watch)
            await trio.sleep(1)
            before = trio.current_time()
            events = [event async for event in watch]
            assert (events[-1].stop_reason, trio.current_time()) == ("answered", before)


async def test_a_watch_ends_when_another_store_cancels_its_run(tmp_path):
    async with Agent(ScriptedModel([hang]), store=Store(tmp_path / "runs.db")) as agent:
        await agent.handle("Go.", run_id="r", wait=False)
        async with agent.watch("r") as watch:
            await anext(watch)
            await Store(tmp_path / "runs.db").cancel("r")
            events = [event async for event in watch]
    assert events[-1].stop_reason == "cancelled"


def under_asyncio(steps, test):
    """Call `test` with an `aio.Agent` whose run "r" has begun to play `steps`."""

    async def main():
        core = Agent(ScriptedModel(steps), [repeat], config=ROOMY, store=Store(":memory:"))
        async with aio.Agent.wrapping(core) as agent, asyncio.timeout(60):
            await agent.handle("Go.", run_id="r", wait=False)
            await test(agent)

    asyncio.run(main())


def test_reading_ahead_stops_for_a_slow_caller_and_loses_nothing():
    may_go_on = threading.Event()

    async def held(request):
        while not may_go_on.is_set():
            await trio.sleep(0.005)
        return call("repeat", count=0)

    async def test(agent):
        async with agent.watch("r") as watch:
            events = [await anext(watch)]
            may_go_on.set()
            await agent.wait_for("r")
            assert not any(isinstance(event, RunFinished) for event in watch._events)
            events += [event async for event in watch]
        assert shown(events) == shown(await watched(agent))

    under_asyncio([held, *(call("repeat", count=n) for n in range(1, 60)), "Done."], test)


def test_cancelling_a_wait_under_asyncio_loses_nothing():
    async def test(agent):
        events = []
        async with agent.watch("r") as watch:
            while not (events and isinstance(events[-1], RunFinished)):
                waiting = asyncio.ensure_future(anext(watch))
                await asyncio.sleep(0.003)
                if not waiting.cancel():
                    events.append(waiting.result())
        assert shown(events) == shown(await watched(agent))

    under_asyncio([call("repeat", count=1), writing("one two")], test)


def test_leaving_a_watch_under_asyncio_ends_another_tasks_wait():
    async def rest_of(watch):
        return [event async for event in watch]

    async def test(agent):
        async with agent.watch("r") as watch:
            await anext(watch)
            others = [asyncio.create_task(rest_of(watch)) for _ in range(2)]
            await asyncio.sleep(0)
        await asyncio.gather(*others)
        info = await agent.store.info("r")
        assert (info.status, info.watchers) == ("running", 0)

    under_asyncio([hang], test)


def test_a_failed_read_is_raised_under_asyncio_after_the_earlier_events(monkeypatch):
    def fail(watch, database):
        raise StoreError("the disk has gone")

    async def test(agent):
        async with agent.watch("r") as watch:
            events = [await anext(watch)]
            with monkeypatch.context() as patch:
                patch.setattr(Watch, "_read", fail)
                await agent.store.cancel("r")
                with pytest.raises(StoreError, match="the disk has gone"):
                    async for event in watch:
                        events.append(event)
            events += [event async for event in watch]
        assert shown(events) == shown(await watched(agent))

    under_asyncio([hang], test)
