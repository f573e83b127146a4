"""Conversations, waits, watching, steering, hooks and deploys work alike for all three agents."""

import asyncio
import threading

import pytest

from hercules_trio import Answer, ConfigError, Hooks, LoopContext, Store, Wait, aio, sync
from hercules_trio.events import RunFinished, TextDelta
from hercules_trio.testing import ScriptedModel, call
from tests.support.agents import PATIENT, calling, echo, hang, observations
from tests.support.portals import on_asyncio, through_every_door


@through_every_door
async def test_a_conversation_from_its_first_turn_to_its_erasure(door):
    threads = set()

    @door.code
    async def load(metadata):
        await door.sleep(0)
        return metadata["user"].upper()

    @door.code
    async def mask(text, ctx):
        await door.sleep(0)
        threads.add(threading.current_thread().name)
        return text.replace("4111", ctx.deps)

    @door.code
    async def book(ctx: LoopContext) -> Wait:
        """Book."""
        return Wait(f"for {ctx.deps}")

    store, hooks = Store(door.folder / "runs.db"), Hooks(on_input=mask, on_observation=mask)
    agent = door.Agent(calling("book"), [book], store=store, deps_from=load, hooks=hooks)
    runs = door.store_of(agent, store)
    async with door.entered(agent):
        queued = await door.done(
            agent.handle("4111", conversation="c", metadata={"user": "ann"}, wait=False)
        )
        [pending] = (await door.done(agent.wait_for(run_id := queued.run_id))).pending
        assert await door.done(agent.send(run_id, "Sent 4111"))
        await door.done(agent.resume(run_id, {pending.id: Answer("Paid 4111")}, wait=False))
        async with door.entered(agent.watch(run_id)) as watch:
            events = [event async for event in door.events(watch)]
        async with door.entered(agent.watch(run_id, after=events[-2].seq)) as watch:
            assert [event async for event in door.events(watch)] == events[-1:]
        result = await door.done(runs.result(run_id))
        assert (await door.done(runs.info(run_id))).stop_reason == "answered"
        assert (
            len(await door.done(runs.runs(where={"user": "ann"}, conversation="c", since=0))) == 1
        )
        assert await door.done(runs.delete(where={"user": "ann"})) == 1
    assert (queued.stop_reason, pending.reason) == ("queued", "for ANN")
    assert [it.content for it in result.messages] == ["ANN", "", "Paid ANN", "Sent ANN", "Sent ANN"]
    assert [event.text for event in events if isinstance(event, TextDelta)] == ["Sent ANN"]
    assert "hercules-trio" not in threads


@through_every_door
async def test_a_deploy(door):
    started, log = threading.Event(), []

    @door.code
    async def pay() -> str:
        """Pay."""
        started.set()
        await door.sleep(0.2)
        log.append("paid")
        return "paid"

    def build():
        return door.Agent(calling("pay"), [pay], store=Store(door.folder / "runs.db"))

    async with door.entered(build()) as old:
        await door.done(old.handle("Pay.", run_id="r", wait=False))
        await door.until(started.is_set)
        await door.done(old.drain(30))
        stopped = await door.done(old.wait_for("r"))
    async with door.entered(build()) as new:
        assert await door.done(new.resume_all()) == ["r"]
        assert (await door.done(new.wait_for("r"))).answer == "paid"
    assert (stopped.stop_reason, observations(stopped), log) == ("cancelled", ["paid"], ["paid"])


@through_every_door
async def test_an_answer_from_inside_its_own_tool(door):
    @door.code
    async def book(ctx: LoopContext) -> Wait:
        """Book."""
        await door.done(agent.resume(ctx.run_id, {ctx.pending_id: Answer("at once")}))
        return Wait("later")

    agent = door.Agent(calling("book"), [book], store=Store(door.folder / "runs.db"))
    async with door.entered(agent):
        assert (await door.done(agent.handle("Book."))).answer == "at once"


@through_every_door
async def test_a_cancel_scope_reaches_a_request_in_the_background(door):
    agent = door.Agent(ScriptedModel([hang]), store=Store(":memory:"), config=PATIENT)
    async with door.entered(agent):
        scope = door.CancelScope()
        await door.done(agent.handle("Go.", run_id="r", wait=False, cancel_scope=scope))
        scope.cancel()
        assert (await door.done(agent.wait_for("r"))).stop_reason == "cancelled"


@through_every_door
async def test_several_listeners_each_run_where_they_would_alone(door):
    threads = {"inline": set(), "plain": set()}

    def inline(event):
        threads["inline"].add(threading.current_thread())

    inline.is_inline = True
    listeners = [inline, lambda event: threads["plain"].add(threading.current_thread())]
    await door.done(door.Agent(ScriptedModel([echo])).handle("Hi.", on_event=listeners))
    assert threads["plain"] == {threading.current_thread()}
    assert (threads["inline"] == threads["plain"]) == (
        door.Agent.__module__ == "hercules_trio._agent.agent"
    )


@on_asyncio
async def test_under_asyncio_a_listener_hears_a_request_in_the_background():
    async def work() -> None:
        """Work."""
        await asyncio.sleep(0.05)

    heard, model = asyncio.Queue(), ScriptedModel([call("work"), "ok"])
    async with aio.Agent(model, [work], store=Store(":memory:")) as agent:
        await agent.handle("Go.", wait=False, on_event=heard.put_nowait)
        while not isinstance(event := await asyncio.wait_for(heard.get(), 30), RunFinished):
            pass
    assert event.stop_reason == "answered"


def test_in_synchronous_code_no_thread_could_call_such_a_listener():
    with sync.Agent(ScriptedModel(["ok"]), store=Store(":memory:")) as agent:
        with pytest.raises(ConfigError, match="use watch"):
            agent.handle("Go.", wait=False, on_event=print)
        assert agent.store.runs() == []
