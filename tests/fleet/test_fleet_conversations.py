"""Conversations, waits, steering, watching and deleting, with workers in other processes."""

import os
from contextlib import suppress

import pytest
import trio

from hercules_trio import Answer, ConfigError, Deny, Fleet, Hooks, RunInUse, Store
from hercules_trio.events import MessageAdded, RunFinished
from tests.fixtures.support_desk import follow, shown, stop
from tests.support.agents import observations
from tests.support.servers import until

pytestmark = pytest.mark.servers

ANN = {"user": "ann"}


@pytest.fixture
def fleet(temporal):
    return {"address": temporal.address, "task_queue": os.urandom(6).hex()}


@pytest.fixture
def start_worker(desk, fleet, launch):
    workers = []

    def start(**settings):
        workers.append(launch(desk.work, fleet, **settings))
        return workers[-1]

    yield start
    for worker in workers:
        # The launcher no longer knows a worker whose outcome the test has taken.
        if worker.pid not in desk.noted("draining"):
            with suppress(ProcessLookupError):
                worker.kill()


@pytest.fixture
async def client(desk, fleet):
    async with desk.agent(fleet=Fleet(**fleet)) as agent:
        yield agent


async def test_a_conversation_waits_and_goes_on_with_deps_from_its_metadata(
    desk, client, start_worker
):
    desk.note("found")
    queued = await client.handle("Book.", conversation="c", metadata=ANN, wait=False)
    with pytest.raises(RunInUse) as refusal:
        await client.handle("Hello?", conversation="c")
    assert (refusal.value.run_id, refusal.value.status) == (queued.run_id, "queued")
    assert await client.send(queued.run_id, "Monday, please.")
    worker = start_worker()
    [pending] = (await client.wait_for(queued.run_id)).pending
    assert (pending.kind, desk.noted("booking")) == ("input", [worker.pid])

    result = await client.resume(queued.run_id, {pending.id: Answer("9:00")})
    assert observations(result) == ["the car of ann", "9:00"]
    assert [m.content for m in result.messages if m.role == "user"] == ["Book.", "Monday, please."]
    later = await client.handle("Thanks.", conversation="c")
    assert (later.messages[:-2], later.answer) == (result.messages, "Noted: Thanks.")
    assert len(await Store(desk.url).runs(where=ANN, stop_reason="answered")) == 2


async def test_an_answer_that_comes_before_the_pause_reaches_the_worker(desk, client, start_worker):
    start_worker()
    desk.note("found")
    await client.handle("Book.", run_id="r", metadata={"slow": "yes"}, wait=False)
    await desk.wait_for("called")
    answer = {(desk.folder / "callback").read_text(): Answer("9:00")}
    assert (await client.resume("r", answer, wait=False)).stop_reason == "queued"
    desk.note("answered")
    result = await client.wait_for("r")
    assert (result.answer, result.breaks, len(desk.noted("booking"))) == ("Noted: 9:00", [], 1)


async def test_a_workers_text_is_watched_and_a_message_earns_another_turn(
    desk, client, start_worker
):
    await client.handle("Write.", run_id="r", wait=False)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(follow, client, "r", seen := [])
        start_worker()
        await until(lambda: shown(seen) == "Write. Attempt 1, ")
        assert await client.send("r", "Shorter.")
        desk.note("written")
    result = await client.wait_for("r")
    assert shown(seen) == "Write. Attempt 1, and the end.Noted: Shorter."
    assert [it.message for it in seen if isinstance(it, MessageAdded)] == list(result.messages)
    assert not await client.send("r", "Too late.")


def mask(text, ctx):
    return Deny("rude") if "Idiot" in text else text.replace("4242", "****").replace("car", "van")


async def test_hooks_run_in_the_caller_and_in_the_worker(desk, fleet, start_worker):
    hooks = Hooks(on_input=mask, on_observation=mask, on_reply=mask)
    start_worker(hooks=hooks)
    desk.note("found")
    async with desk.agent(fleet=Fleet(**fleet), hooks=hooks) as client:
        assert (await client.handle("Idiot.")).stop_reason == "blocked"
        assert (await client.handle("Card 4242.")).answer == "Noted: Card ****."
        paused = await client.handle("Book.", metadata=ANN)
        result = await client.resume(paused.run_id, {paused.pending[0].id: Answer("paid by 4242")})
    assert observations(result) == ["the van of ann", "paid by ****"]


@pytest.mark.parametrize("desk", ["sqlite"], indirect=True)
@pytest.mark.parametrize("who_has_them", ["caller", "worker"])
async def test_a_worker_refuses_a_run_that_would_miss_a_hook(
    desk, fleet, start_worker, who_has_them
):
    hooks = {who_has_them: Hooks(on_input=mask, on_reply=mask)}
    start_worker(hooks=hooks.get("worker"))
    async with desk.agent(fleet=Fleet(**fleet), hooks=hooks.get("caller")) as client:
        with pytest.raises(ConfigError, match=r"refused.*hook"):
            await client.handle("Card 4242.")


@pytest.mark.parametrize("text", ["Book.", "Delegate."])
async def test_a_draining_worker_finishes_its_call_and_starts_no_other(
    desk, client, start_worker, text
):
    first = start_worker()
    await client.handle(text, run_id="r", metadata=ANN, wait=False)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(follow, client, "r", seen := [])
        await desk.wait_for("looking")
        stop(first)
        await desk.wait_for("draining")
        desk.note("found")
        assert await trio.to_thread.run_sync(first.outcome) is None
        assert ((await Store(desk.url).info("r")).status, desk.noted("booking")) == ("queued", [])
        second = start_worker()
    [pending] = (await client.wait_for("r")).pending
    result = await client.resume("r", {pending.id: Answer("9:00")})
    assert (result.complete, result.answer[-4:]) == (True, "9:00")
    assert (desk.noted("looking"), desk.noted("booking")) == ([first.pid], [second.pid])
    endings = [it.stop_reason for it in seen if isinstance(it, RunFinished) and not it.depth]
    assert endings == ["paused"]


@pytest.mark.parametrize("status", ["queued", "running"])
async def test_a_deleted_run_ends_its_callers_wait_and_holds_up_no_worker(
    desk, client, start_worker, status
):
    store, outcomes = Store(desk.url), []

    async def ask():
        try:
            outcomes.append((await client.handle("Write.", run_id="r", metadata=ANN)).stop_reason)
        except ConfigError as error:
            outcomes.append(str(error))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(ask)
        await until(lambda: store.runs("queued"))
        if status == "running":
            start_worker()
            await desk.wait_for("writing")
        assert await store.delete(where=ANN) == 1
    assert outcomes in (["cancelled"], ["the store has no run 'r'"])
    if status == "queued":
        start_worker()
    assert (await client.handle("Hello.", run_id="r")).answer == "Noted: Hello."
    assert (len(await store.runs()), len(desk.noted("writing"))) == (1, status == "running")
