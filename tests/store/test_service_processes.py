"""One run, and one conversation, shared by the processes of a service on both databases."""

from functools import partial

import pytest
import trio

from hercules_trio import Answer, RunInUse, Store
from hercules_trio._store import ownership
from hercules_trio._store.store import StoreInspection
from hercules_trio.events import MessageAdded, RunFinished
from tests.fixtures.support_desk import follow, shown, stop
from tests.support.agents import observations
from tests.support.servers import until


async def test_a_run_is_watched_steered_deployed_over_and_answered(desk, launch):
    labels = {"run_id": "r", "conversation": "c", "metadata": {"user": "ann"}}
    first, store, seen = launch(desk.serve, "Book.", **labels), Store(desk.url), []
    await desk.wait_for("looking")
    async with desk.agent() as agent:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(follow, agent, "r", seen)
            assert await agent.send("r", "Monday, please.")
            stop(first)
            await desk.wait_for("draining")
            desk.note("found")
            assert await trio.to_thread.run_sync(first.outcome) == ["r"]
            assert ((await store.info("r")).status, desk.noted("booking")) == ("interrupted", [])
            second = launch(desk.serve)
        assert (type(seen[-1]), seen[-1].stop_reason) == (RunFinished, "paused")
        [pending] = (await store.info("r")).pending
        assert pending.kind == "input"
        stop(second)
        assert second.outcome() == ["r"]

        result = launch(desk.call, "resume", "r", {pending.id: Answer("9:00")}).outcome()
        await follow(agent, "r", seen)
        await follow(agent, "r", whole := [])
        later = await agent.handle("Thanks.", conversation="c")

    assert (result.answer, observations(result)) == ("Noted: 9:00", ["the car of ann", "9:00"])
    assert [m.content for m in result.messages if m.role == "user"] == ["Book.", "Monday, please."]
    assert (desk.noted("looking"), desk.noted("booking")) == ([first.pid], [second.pid])
    # A pause also announces a stand-in for the waiting call's result, which is an error.
    added = [it.message for it in seen if isinstance(it, MessageAdded)]
    assert [it for it in added if not getattr(it, "is_error", False)] == list(result.messages)
    assert [it.stop_reason for it in seen if isinstance(it, RunFinished)] == ["paused", "answered"]
    assert (seen, shown(seen)) == (whole, result.answer)
    assert later.messages[:-2] == result.messages


@pytest.mark.parametrize("reconnects", [False, True], ids=["unbroken", "reconnecting"])
async def test_text_that_a_kill_cuts_off_is_withdrawn_and_written_again(desk, launch, reconnects):
    first, seen = launch(desk.serve, "Write.", run_id="r"), []
    await desk.wait_for("writing")
    async with desk.agent() as agent, trio.open_nursery() as nursery:
        nursery.start_soon(follow, agent, "r", seen)
        await until(lambda: shown(seen) == "Write. Attempt 1, ")
        assert await agent.send("r", "Write more.")
        if reconnects:
            nursery.cancel_scope.cancel()
        first.kill()
        if not reconnects:
            await until(lambda: shown(seen) == "")
        desk.note("written")
        # Several successors start at once, and only one of them gets the run.
        successors = [launch(desk.serve) for _ in range(3)]
    await desk.wait_for("serving", 4)
    async with desk.agent() as agent:
        await follow(agent, "r", seen)
        result = await agent.wait_for("r")
    for child in successors:
        stop(child)
    assert sorted(child.outcome() for child in successors) == [[], [], ["r"]]
    assert shown(seen) == result.answer == "Write more. Attempt 2, and the end."
    assert [it.message for it in seen if isinstance(it, MessageAdded)] == list(result.messages)
    assert [it.seq for it in seen] == sorted({it.seq for it in seen})


async def test_an_owner_that_exits_while_its_new_turn_is_read_is_no_damage(desk, monkeypatch):
    claim, store = ownership.Claim("first", "token 1 elsewhere", 1), Store(desk.url)
    async with desk.agent(store) as agent:
        create = partial(ownership.create, claim=claim, key="k", after=None, conversation="c")
        assert await StoreInspection(store).session().transact(create, writes=True)
        is_alive = iter([True])
        monkeypatch.setattr(ownership, "is_in_use", lambda *_: next(is_alive, False))
        with pytest.raises(RunInUse):
            await agent.handle("Hello.", conversation="c")
        assert (await agent.handle("Hello.", conversation="c")).answer == "Noted: Hello."


async def test_processes_that_race_for_the_next_turn_never_fork_a_conversation(desk, launch):
    children = [launch(desk.take_turns, name, 8) for name in "abcd"]
    await desk.wait_for("ready", 4)
    desk.note("go")
    assert [child.outcome() for child in children] == [None] * 4
    async with Store(desk.url) as store:
        runs = await store.runs(conversation="c")
        transcripts = [(await store.result(run.run_id)).messages for run in runs]
    assert transcripts == [transcripts[0][:length] for length in range(64, 0, -2)]
    asked = sorted(message.content for message in transcripts[0][::2])
    assert asked == [f"{name}{number}" for name in "abcd" for number in range(8)]
