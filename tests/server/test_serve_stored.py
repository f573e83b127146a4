"""Stored runs under `serve`: pausing, resuming, and the state that each kind of stop leaves."""

import jsonschema
import pytest
import trio

from hercules_trio import Agent, Store
from hercules_trio.server import _operations, _stdio
from hercules_trio.testing import ScriptedModel, call
from hercules_trio.tools import delegate
from tests.support.agents import hang
from tests.support.serve_client import (
    LOOKUP,
    SCHEMA,
    agent_of,
    answer_to,
    cancel,
    echo,
    observed,
    serving,
    settled,
)

GATED = LOOKUP | {"needs_approval": True}
LOOK_UP_ONCE = [call("lookup", word="a"), "done"]


@pytest.fixture
def store():
    return Store(":memory:")


async def statuses(store):
    return {run.run_id: run.status for run in await store.runs()}


def request(text="go", **fields):
    return {"id": 1, "input": text, "run_id": "r", **fields}


def resume(**fields):
    return {"type": "resume", "id": 2, "run_id": "r", **fields}


def approval(paused, **fields):
    return resume(decisions={call["id"]: True for call in paused["pending"]}, **fields)


async def test_each_kind_of_decision_and_all_that_a_resume_takes_again(store):
    script = [[call("lookup", word=word) for word in "abcd"], '{"n": 1}']
    async with serving(agent_of(script, store=store)) as client:
        paused = await client.ask(request(tools=[GATED]))
        assert (paused["stop_reason"], paused["run_id"]) == ("paused", "r")
        a, b, c, d = (call["id"] for call in paused["pending"])

        refusal = await client.ask(resume(decisions={a: False}, tools=[GATED]))
        assert [call["id"] for call in refusal["pending"]] == [b, c, d]
        decisions = {b: True, c: {"deny": "too much"}, d: {"arguments": {"word": "z"}}}
        again = {"tools": [GATED], "events": True, "output_schema": {"required": ["n"]}}
        line, events = await client.ask(resume(decisions=decisions, **again)), []
        while line["type"] != "result":
            if line["type"] == "tool_call":
                await client.send(answer_to(line, line["arguments"]["word"] * 2))
            else:
                events.append(line["event"])
            line = await client.read()
        repeated = await client.ask(resume(decisions=decisions, **again))
    denied, approved, explained, corrected = (text for text, _ in observed(line))
    assert (approved, corrected[-2:]) == ("bb", "zz")
    assert "denied" in denied and "too much" in explained
    assert (line["id"], line["output"], events[0]["run_id"]) == (2, {"n": 1}, "r")
    assert (repeated["output"], repeated["usage"]) == ({"n": 1}, line["usage"])


async def test_a_refused_resume_changes_nothing(store):
    async with serving(agent_of(LOOK_UP_ONCE, store=store)) as client:
        paused = await client.ask(request(tools=[GATED]))
        id = paused["pending"][0]["id"]
        for line, code, cause in [
            (resume(run_id="other"), "cannot_start", "no run 'other'"),
            (resume(run_id="x" * 257), "cannot_start", "1 to 256"),
            (resume(decisions={"9": True}), "cannot_start", id),
            (resume(decisions={id: {"arguments": {"word": 5}}}), "cannot_start", "does not suit"),
            (request("something else"), "cannot_start", "another request"),
            (request(run_id="s", after="other"), "cannot_start", "no run 'other'"),
            (resume(decisions={id: "yes"}), "invalid_message", "decisions"),
            (resume(decisions={id: {}}), "invalid_message", "either"),
            (resume(decisions={id: {"deny": "", "arguments": {}}}), "invalid_message", "either"),
            (resume(decisions={id: {"deny": "", "answer": 0}}), "invalid_message", "either"),
            (resume(decisions={id: {"answer": "yes"}}), "cannot_start", "not an answer"),
            (resume(wait=False), "invalid_message", "background"),
            (resume(decisions={id: {"denny": ""}}), "invalid_message", "did you mean 'deny'"),
            (resume(options={}), "invalid_message", "keeps what its request gave"),
            (request(decisions={id: True}), "invalid_message", '"type": "resume"'),
            ({"id": 1, "run_id": "r"}, "invalid_message", '"type": "resume"'),
        ]:
            error = await client.ask(line | {"tools": [GATED]})
            assert (error["id"], error["code"]) == (line["id"], code)
            assert cause in error["message"]
        assert (await client.ask(resume()))["pending"] == paused["pending"]
    assert await statuses(store) == {"r": "paused"}


@pytest.mark.parametrize(
    "line",
    [
        request(),
        resume(),
        {"id": 1, "after": "r"},
        {"id": 1, "input": "a", "tools": [GATED]},
        {"id": 1, "input": "a", "conversation": "c"},
        {"id": 1, "input": "a", "wait": False},
        {"id": 1, "type": "watch", "run_id": "r"},
        {"id": 1, "type": "list_runs"},
    ],
)
async def test_without_a_store_the_error_says_how_to_get_one(line):
    jsonschema.validate(line, SCHEMA)
    async with serving(agent_of(["ok"])) as client:
        error = await client.ask(line)
    assert error["code"] == "cannot_start" and "--store" in error["message"]


async def test_after_goes_on_from_a_run_with_or_without_input(store):
    async with serving(agent_of([echo], store=store)) as client:
        first = await client.ask({"id": 1, "input": "a"})
        second = await client.ask({"id": 1, "input": "b", "after": first["run_id"]})
        for nothing in ({}, {"input": None}):
            third = await client.ask({"id": 1, "after": second["run_id"], **nothing})
            texts = [message["content"] for message in third["messages"]]
            assert texts == ["a", "a", "b", "b", "[Continue.]", "[Continue.]"]
    assert list((await statuses(store)).values()) == ["finished"] * 4


async def test_a_run_in_use_is_refused_and_a_cancel_finishes_it(store):
    async with serving(agent_of(LOOK_UP_ONCE, store=store)) as client:
        await client.ask(request(tools=[LOOKUP | {"repeatable": True}]))
        for line in (request(id=2), resume(), {"id": 2, "input": "b", "after": "r"}):
            error = await client.ask(line)
            assert (error["id"], error["code"]) == (2, "run_in_use")
        assert (await client.ask(cancel(1)))["type"] == "tool_cancel"
        assert (await client.read())["stop_reason"] == "cancelled"
        assert (await client.ask(resume()))["stop_reason"] == "cancelled"
    assert await statuses(store) == {"r": "finished"}


async def test_a_cancel_in_the_queue_finishes_a_named_run_without_waiting_for_a_turn(store):
    async with serving(agent_of(LOOK_UP_ONCE, store=store), max_in_flight=1) as client:
        paused = await client.ask(request(tools=[GATED]))
        blocker = await client.ask(request(id=0, run_id="blocker", tools=[LOOKUP]))
        await client.send(
            {"id": 1, "input": "unnamed"},
            approval(paused, tools=[GATED]),
            request(id=3, run_id="new"),
            resume(id=4, run_id="blocker"),
        )
        for id, run_id in [(3, "new"), (2, "r"), (1, None)]:
            result = await client.ask(cancel(id))
            assert (result["stop_reason"], result["run_id"]) == ("cancelled", run_id)
            assert result["usage"]["tool_calls"] == 0
        assert (await client.ask(cancel(4)))["code"] == "run_in_use"
        assert (await client.ask(answer_to(blocker, "found")))["answer"] == "done"
    assert await statuses(store) == dict.fromkeys(("r", "new", "blocker"), "finished")


async def test_stopping_interrupts_what_runs_and_leaves_the_store_alone_for_what_waits(store):
    script = [
        lambda r: call("lookup") if r.messages[0].content == "go" else call("nap", seconds=99)
    ]
    async with serving(agent_of(script, store=store), max_in_flight=1, drain_seconds=0) as client:
        paused = await client.ask(request(tools=[GATED]))
        await client.send(
            request("nap", run_id="running"),
            approval(paused, tools=[GATED]),
            request(id=3, run_id="queued", after="r"),
        )
        await settled()
        client.session.stop()
        results = sorted(await client.rest(), key=lambda line: line["id"])
    assert [result["stop_reason"] for result in results] == ["cancelled"] * 3
    assert [result["run_id"] for result in results] == ["running", None, None]
    assert await statuses(store) == {"r": "paused", "running": "interrupted"}


@pytest.mark.parametrize("repeatable", [False, True])
async def test_the_end_of_input_interrupts_only_the_run_that_awaits_a_call(store, repeatable):
    tools = [LOOKUP | {"repeatable": repeatable}]
    async with serving(agent_of(LOOK_UP_ONCE, store=store)) as client:
        first = await client.ask(request(tools=tools))
        other = await client.ask(request(id=3, run_id="other", tools=tools))
        await client.send(answer_to(other, "just in time"))
        reasons = {line["id"]: line.get("stop_reason") for line in await client.rest()}
    assert reasons == {1: "cancelled", 3: "answered"}
    assert await statuses(store) == {"r": "interrupted", "other": "finished"}

    async with serving(agent_of(LOOK_UP_ONCE, store=store)) as client:
        line = await client.ask(resume(tools=tools))
        if repeatable:
            assert line["idempotency_key"] == first["idempotency_key"] != other["idempotency_key"]
            line = await client.ask(answer_to(line, "found"))
    ((observation, _),) = observed(line)
    assert ("found" if repeatable else "outcome unknown") in observation
    assert line["answer"] == "done"


class OpensLate(ScriptedModel):
    """A model that opens slowly, so that the client's input ends before any request starts."""

    async def __aenter__(self):
        await settled()

    async def __aexit__(self, *exception):
        pass


@pytest.mark.parametrize("nested", [False, True])
async def test_a_call_that_could_not_be_sent_has_not_started_and_keeps_its_approval(store, nested):
    def first(request):
        is_top = nested and request.messages[0].content == "go"
        return call("delegate", task="below") if is_top else call("lookup")

    async def piped(line):
        async with serving(Agent(OpensLate(script), [delegate], store=store)) as client:
            await client.send(line)
            (result,) = await client.rest()
        return result

    script = [first, lambda request: request.messages[-1].content.partition("\n")[0]]
    paused = await piped(request(tools=[GATED]))
    stranded = await piped(approval(paused, tools=[GATED]))
    assert (stranded["stop_reason"], stranded["usage"]["tool_calls"]) == ("cancelled", nested)
    async with serving(agent_of(script, delegate, store=store)) as client:
        asked = await client.ask(resume(tools=[GATED]))
        assert (await client.ask(answer_to(asked, "found")))["answer"] == "found"


async def test_a_slow_client_loses_no_event_of_a_watch(store, monkeypatch):
    monkeypatch.setattr(_stdio, "BACKLOG_BYTES", 1000)
    async with serving(agent_of(["x" * 50_000], store=store)) as client:
        await client.ask(request())
        await client.send(*({"type": "watch", "id": id, "run_id": "r"} for id in range(20)))
        await settled()
        assert 0 < client.session.outbox.backlog < 200_000
        lines = await client.rest()
    watches = [[line.get("event") for line in lines if line["id"] == id] for id in range(20)]
    assert watches == [watches[0]] * 20 and watches[0][-2]["type"] == "run_finished"


async def test_too_many_watches_are_refused_until_one_is_cancelled(store, monkeypatch):
    monkeypatch.setattr(_operations, "MAX_WATCHES", 1)
    wait = {"type": "wait_for", "run_id": "r"}
    async with serving(agent_of([hang], store=store)) as client:
        await client.ask(request(wait=False))
        error = await client.ask(wait | {"id": 2}, wait | {"id": 3})
        assert (error["id"], error["code"]) == (3, "cannot_start")
        assert (await client.ask(wait | {"id": 2}))["code"] == "duplicate_id"
        assert (await client.ask(cancel(2)))["code"] == "cancelled"
        await client.send(wait | {"id": 2}, {"type": "cancel_run", "id": 3, "run_id": "r"})
        lines = {line["id"]: line for line in await client.rest()}
    assert (lines[2]["stop_reason"], lines[3]["previous_status"]) == ("cancelled", "running")


async def test_a_run_in_the_background_holds_a_slot_and_later_lines_wait_for_their_run(store):
    release = trio.Event()

    async def held(request):
        await release.wait()
        return "ok"

    async with serving(agent_of([held], store=store), max_in_flight=1) as client:
        assert (await client.ask(request(wait=False)))["stop_reason"] == "queued"
        send = {"type": "send", "run_id": "next", "input": "never"}
        await client.send(request(id=2, run_id="next", wait=False), send | {"id": 3})
        listed = await client.ask({"type": "list_runs", "id": 4})
        assert [run["run_id"] for run in listed["runs"]] == ["r"]
        assert (await client.ask(cancel(3)))["code"] == "cancelled"
        await client.send({"type": "wait_for", "id": 5, "run_id": "next"})
        release.set()
        queued, result = await client.rest()
    assert queued["stop_reason"] == "queued"
    assert [message["content"] for message in result["messages"]] == ["go", "ok"]
