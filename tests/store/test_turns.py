"""Conversations, their metadata, and `deps_from`."""

import enum

import pytest
import trio

from hercules_trio import (
    Agent,
    AgentConfig,
    Attachment,
    BoundedExecutionOptions,
    ConfigError,
    LoopContext,
    ModelError,
    RunInUse,
    Store,
    UserMessage,
    tool,
)
from hercules_trio._store import conversations
from hercules_trio.events import RunStarted
from hercules_trio.testing import ScriptedModel, call
from hercules_trio.tools import delegate
from tests.support.agents import after, assert_valid, calling, echo, hanging, observations

ANN, BOB = {"user": "u-1"}, {"user": "u-2"}


@tool(needs_approval=True)
async def refund(ctx: LoopContext) -> str:
    """Refund."""
    return f"paid {ctx.deps}"


async def whoami(ctx: LoopContext) -> dict:
    """Describe the request."""
    return {"metadata": ctx.metadata, "deps": ctx.deps, "run": ctx.run_id}


def said(result):
    return [message.content for message in result.messages]


@pytest.fixture
def store():
    return Store(":memory:")


async def test_each_turn_follows_the_latest_of_its_own_conversation(store):
    async with Agent(ScriptedModel([echo]), store=store) as agent:
        first = await agent.handle("one", conversation="a")
        await agent.handle("other", conversation="b")
        await agent.handle("branch", after=first)
        last = await agent.handle("two", conversation="a")
    assert said(last) == ["one", "one", "two", "two"]
    assert [run.run_id for run in await store.runs(conversation="a")] == [last.run_id, first.run_id]


async def test_of_turns_that_race_each_is_refused_or_follows_the_others(tmp_path):
    results, refused = [], []

    async def client(number):
        async with Agent(ScriptedModel([echo]), store=Store(tmp_path / "runs.db")) as agent:
            for turn in range(5):
                try:
                    results.append(await agent.handle(f"{number}.{turn}", conversation="c"))
                except RunInUse as error:
                    refused.append(error.status)

    await Store(tmp_path / "runs.db").runs()
    async with trio.open_nursery() as nursery:
        for number in range(4):
            nursery.start_soon(client, number)
    longest = max(map(said, results), key=len)
    assert len(longest) == 2 * len(results)
    assert all(said(result) == longest[: len(result.messages)] for result in results)
    assert set(refused) <= {"running"}


async def test_a_running_or_paused_turn_is_named_and_not_cancelled(store, autojump_clock):
    async with Agent(
        ScriptedModel([after(5, call("refund")), echo]), [refund], store=store
    ) as agent:
        run_id = (await agent.handle("Pay.", conversation="c", wait=False)).run_id
        for status in ("running", "paused"):
            with pytest.raises(RunInUse) as caught:
                await agent.handle("Well?", conversation="c")
            assert (caught.value.run_id, caught.value.status) == (run_id, status)
            paused = await agent.wait_for(run_id)
        assert (await agent.resume(run_id, {paused.pending[0].id: True})).answer == "paid None"


async def test_an_interrupted_turn_is_cancelled_by_the_next(store):
    async with Agent(hanging(started := trio.Event()), store=store) as agent:
        await agent.handle("one", conversation="c", run_id="cut", wait=False)
        await started.wait()
    async with Agent(ScriptedModel([echo]), store=store) as agent:
        assert said(await agent.handle("two", conversation="c")) == ["one", "two", "two"]
        assert await agent.resume_all() == []
    assert (await store.info("cut")).status == "finished"


async def test_an_expired_pause_is_cancelled_by_the_next_turn(store, monkeypatch):
    config = AgentConfig(pause_timeout_seconds=60)
    async with Agent(calling("refund"), [refund], store=store, config=config) as agent:
        paused = await agent.handle("Pay.", conversation="c")
        later = conversations.time.time() + 61
        monkeypatch.setattr(conversations.time, "time", lambda: later)
        assert_valid((await agent.handle("Again.", conversation="c")).messages)
        with pytest.raises(ConfigError, match="cancelled or has ended"):
            await agent.resume(paused.run_id, {paused.pending[0].id: True})


async def test_only_the_first_turn_may_bring_a_history(store):
    async with Agent(ScriptedModel([echo]), store=store) as agent:
        first = await agent.handle("one", conversation="a", history=[UserMessage("zero")])
        await agent.handle("two", conversation="fork", after=first)
        assert said(await agent.handle("three", conversation="fork"))[::2][:2] == ["zero", "one"]
        for given in ({"after": first}, {"history": first.messages}):
            with pytest.raises(ConfigError, match="only its first turn"):
                await agent.handle("two", conversation="a", **given)


async def test_a_turn_without_text_continues_and_needs_something_to_continue(store):
    async with Agent(ScriptedModel([echo]), store=store) as agent:
        with pytest.raises(ConfigError, match="nothing to continue"):
            await agent.handle(None, conversation="c")
        await agent.handle("one", conversation="c")
        assert (await agent.handle(None, conversation="c")).answer == "[Continue.]"


@pytest.mark.parametrize("earlier", [[], ["one"]], ids=["first", "later"])
async def test_an_attachment_that_the_model_rejects_does_not_spoil_later_turns(store, earlier):
    def picky(request):
        if any(message.attachments for message in request.messages):
            raise ModelError("bad file", kind="bad_request", status=400)
        return "fine"

    bad = [Attachment(b"?", "text/plain", "a.txt")]
    async with Agent(ScriptedModel([picky]), store=store) as agent:
        for text in earlier:
            await agent.handle(text, conversation="c")
        failed = await agent.handle("look", conversation="c", attachments=bad, metadata=ANN)
        last = await agent.handle("two", conversation="c")
    assert (failed.stop_reason, said(last)[::2]) == ("model_error", [*earlier, "two"])
    assert (await store.info(failed.run_id)).status == "finished"
    assert (await store.info(last.run_id)).metadata == ANN


async def test_a_run_id_in_a_conversation_is_of_the_whole_request(store):
    async with Agent(ScriptedModel([echo]), store=store) as agent:
        await agent.handle("one", conversation="c", metadata=ANN)
        second = await agent.handle("two", conversation="c", run_id="r")
        await agent.handle("three", conversation="c")
        for same in ({}, {"metadata": ANN}):
            assert await agent.handle("two", conversation="c", run_id="r", **same) == second
        for other, words in (
            ({"conversation": "d"}, "another conversation"),
            ({"conversation": "c", "metadata": BOB}, "other metadata"),
            ({"conversation": "c", "allowed_tools": []}, "other allowed tools"),
        ):
            with pytest.raises(ConfigError, match=words):
                await agent.handle("two", run_id="r", **other)
        await agent.handle("alone", run_id="s", metadata=ANN)
        with pytest.raises(ConfigError, match="other metadata"):
            await agent.handle("alone", run_id="s")


async def test_metadata_is_inherited_and_cannot_change(store):
    events = []
    async with Agent(calling("whoami"), [whoami], store=store) as agent:
        first = await agent.handle("one", conversation="c", metadata=ANN)
        second = await agent.handle(
            "two", conversation="c", metadata={"plan": "pro"}, on_event=events.append
        )
        branch = await agent.handle("three", after=second)
        for given in ({"conversation": "c"}, {"after": first}):
            with pytest.raises(ConfigError, match="another value for 'user'") as caught:
                await agent.handle("mine now", metadata=BOB, **given)
            assert "u-1" not in str(caught.value)
    both = {**ANN, "plan": "pro"}
    assert (
        second.answer
        == f'{{"metadata":{{"user":"u-1","plan":"pro"}},"deps":null,"run":"{second.run_id}"}}'
    )
    assert (await store.info(branch.run_id)).metadata == both
    [started] = [event for event in events if isinstance(event, RunStarted)]
    assert (started.conversation, started.metadata) == ("c", both)


async def test_another_user_learns_nothing_of_a_paused_turn(store):
    async with Agent(calling("refund"), [refund], store=store) as agent:
        await agent.handle("Pay.", conversation="c", metadata=ANN)
        with pytest.raises(ConfigError, match="another value"):
            await agent.handle("Pay.", conversation="c", metadata=BOB)


async def test_metadata_reaches_sub_agents_and_needs_no_store():
    inner = Agent(
        calling("whoami"), [whoami], name="inner", deps_from=lambda it: it["user"].upper()
    )
    result = await Agent(calling("inner", task="Who?"), [inner.as_tool()]).handle(
        "Go.", metadata=ANN
    )
    assert result.answer == '{"metadata":{"user":"u-1"},"deps":"U-1","run":null}'


async def test_a_string_enum_is_stored_as_its_value(store):
    plan = enum.Enum("plan", {"PRO": "pro"}, type=str)
    async with Agent(ScriptedModel([echo]), store=store) as agent:
        await agent.handle("one", metadata={"plan": plan.PRO})
    assert len(await store.runs(where={"plan": "pro"})) == 1


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"metadata": {"user": 7}}, "'user' in metadata must be a string"),
        ({"metadata": ["user"]}, "dict of strings"),
        ({"metadata": {"": "x"}}, "a key of metadata"),
        ({"metadata": {"a": "x" * 4097}}, "more than 4096"),
        ({"metadata": {"a": "\ud800"}}, "not valid Unicode"),
        ({"metadata": {str(n): "" for n in range(33)}}, "may have 32 pairs"),
        ({"conversation": ""}, "1 to 256 printable"),
        ({"conversation": 42}, "1 to 256 printable"),
    ],
    ids=range(8),
)
async def test_bad_labels_are_refused(store, given, words):
    async with Agent(ScriptedModel([echo]), store=store) as agent:
        with pytest.raises(ConfigError, match=words):
            await agent.handle("one", **given)
    assert await store.runs() == []


async def test_a_conversation_needs_a_store():
    with pytest.raises(ConfigError, match="a conversation needs a store"):
        await Agent(ScriptedModel([echo])).handle("one", conversation="c")


async def test_deps_from_serves_every_turn_and_every_resume(store):
    async def load(metadata):
        await trio.lowlevel.checkpoint()
        return metadata["user"]

    async with Agent(calling("refund"), [refund], store=store, deps_from=load) as agent:
        await store.cancel((await agent.handle("Pay.", conversation="c", metadata=ANN)).run_id)
        paused = await agent.handle("Pay.", conversation="c")
    decisions = {paused.pending[0].id: True}
    async with Agent(calling("refund"), [refund], store=store) as agent:
        with pytest.raises(ConfigError, match="deps_from"):
            await agent.resume(paused.run_id, decisions)
    async with Agent(calling("refund"), [refund], store=store, deps_from=load) as agent:
        assert (await agent.resume(paused.run_id, decisions)).answer == "paid u-1"
        paused = await agent.handle("Pay.", deps="given")
        result = await agent.resume(paused.run_id, {paused.pending[0].id: True}, deps="given")
    assert observations(result) == ["paid given"]


async def test_a_failure_of_deps_from_uses_up_no_approval(store):
    customers = {"u-1": "Ann"}
    load = lambda metadata: customers[metadata["user"]]  # noqa: E731
    async with Agent(calling("refund"), [refund], store=store, deps_from=load) as agent:
        with pytest.raises(ConfigError, match="deps_from raised KeyError"):
            await agent.handle("Pay.", metadata=BOB)
        paused = await agent.handle("Pay.", metadata=ANN)
        customers.clear()
        with pytest.raises(ConfigError, match="deps_from raised KeyError"):
            await agent.resume(paused.run_id, {paused.pending[0].id: True})
    assert [run.pending for run in await store.runs()] == [paused.pending]


@pytest.mark.parametrize("has_store", [False, True])
async def test_deps_from_that_hangs_ends_at_the_deadline(has_store, autojump_clock):
    store = Store(":memory:") if has_store else None
    async with Agent(
        ScriptedModel([echo]), store=store, deps_from=lambda _: trio.sleep_forever()
    ) as agent:
        result = await agent.handle("one", BoundedExecutionOptions(timeout_seconds=3))
    assert (result.stop_reason, trio.current_time(), result.elapsed_seconds) == ("timeout", 3, 3)


@pytest.mark.parametrize(("given", "loads"), [("given", 0), (None, 1)], ids=["given", "made"])
async def test_a_delegated_task_has_the_deps_of_its_request(given, loads):
    async def show(ctx: LoopContext) -> str:
        """Show the deps."""
        return ctx.deps

    def load(metadata):
        loaded.append(metadata)
        return "made"

    def step(request):
        return call("show") if echo(request) == "Look." else call("delegate", task="Look.")

    loaded = []
    agent = Agent(ScriptedModel([step, echo]), [show, delegate], deps_from=load)
    result = await agent.handle("Go.", deps=given)
    assert (result.answer, len(loaded)) == (given or "made", loads)


@pytest.mark.parametrize("earlier", [[], ["one"]], ids=["first", "later"])
async def test_a_message_sent_to_a_rejected_turn_stays_without_that_turn(store, earlier):
    async def picky(request):
        if any(message.attachments for message in request.messages):
            await agent.send("bad", "hello?")
            raise ModelError("bad file", kind="bad_request", status=400)
        return "fine"

    bad = [Attachment(b"?", "text/plain", "a.txt")]
    async with Agent(ScriptedModel([picky]), store=store) as agent:
        for text in earlier:
            await agent.handle(text, conversation="c")
        await agent.handle("look", conversation="c", attachments=bad, run_id="bad")
        await agent.handle("two", conversation="c")
        last = await agent.handle("three", conversation="c")
    assert [it for it in said(last) if it != "fine"] == [*earlier, "hello?", "two", "three"]
    assert last.stop_reason == "answered"


async def test_deps_from_that_hangs_in_a_resume_has_only_the_time_that_is_left(
    store, autojump_clock
):
    waits = [4, 1000]
    async with Agent(
        calling("refund"), [refund], store=store, deps_from=lambda _: trio.sleep(waits.pop(0))
    ) as agent:
        paused = await agent.handle("Pay.", BoundedExecutionOptions(timeout_seconds=10))
        result = await agent.resume(paused.run_id, {paused.pending[0].id: True})
    assert (result.stop_reason, result.usage.tool_calls) == ("timeout", 0)
    assert trio.current_time() == pytest.approx(10)
