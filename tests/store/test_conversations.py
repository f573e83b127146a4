"""A turn reads only the runs that its process has not seen, and still gets the stored transcript.

Each test compares what a model is sent with what `Store.result` reads, which uses no cache.
"""

import gc

import pytest
import trio
from msgspec.structs import replace

from hercules_trio import (
    Account,
    Agent,
    AgentConfig,
    Attachment,
    ConfigError,
    ModelReply,
    Store,
    SystemMessage,
    TokenUsage,
    UserMessage,
    _history,
)
from hercules_trio._context import history, tokens
from hercules_trio._store import saved, transcripts
from hercules_trio._util import secrets
from hercules_trio.testing import ScriptedModel, call
from tests.fixtures.processes import linux_only
from tests.support.databases import SHARED
from tests.support.forking import in_a_fork, status_of

KEY = "sk-a-key-that-must-not-be-stored"


async def note(words: list[str]) -> str:
    """Note some words."""
    return "noted"


def talker(url, **settings):
    """An agent with a `Store` of its own. It calls a tool in each turn, and then answers."""

    def use_the_tool(request):
        return call("note", words=request.messages[-1].content.split())

    model = ScriptedModel(
        [use_the_tool, ModelReply("Done.", provider_state={"n": [1]})], record=True
    )
    agent = Agent(model, [note], store=url if isinstance(url, Store) else Store(url), **settings)
    agent.requests = model.requests
    return agent


async def talk(agent, *texts, after=None):
    for text in texts:
        after = await agent.handle(text, after=after, run_id=text)
    return after


async def assert_continues(agent, url, after, text="next"):
    """Take a turn, check that its history is the stored one, and return its result."""
    agent.requests.clear()
    result = await agent.handle(text, after=after)
    stored = (await Store(url).result(after if isinstance(after, str) else after.run_id)).messages
    assert list(agent.requests[0].messages) == [*stored, UserMessage(text)]
    assert result.messages[: len(stored)] == stored
    return result


def asked(result):
    return [message.content for message in result.messages if message.role == "user"]


@pytest.fixture(params=SHARED)
def url(request, tmp_path):
    is_postgres = request.param == "postgres"
    return request.getfixturevalue("postgres_url") if is_postgres else str(tmp_path / "runs.db")


def count_calls(monkeypatch, module, name, measure=lambda *arguments: 1):
    """Return a list that gets the `measure` of each call of a function."""
    calls, real = [], getattr(module, name)

    def counted(*arguments, **keywords):
        calls.append(measure(*arguments))
        return real(*arguments, **keywords)

    monkeypatch.setattr(module, name, counted)
    return calls


@pytest.fixture
def read(monkeypatch):
    """The ids of the runs whose records have been read."""
    return count_calls(monkeypatch, saved, "_read_records", lambda database, row: row.run_id)


@pytest.fixture
def no_secrets(monkeypatch):
    monkeypatch.setattr(secrets, "_registry", secrets._Registry())


# The work of a turn


@pytest.mark.parametrize("compaction", ["trim", "summarize"])
@pytest.mark.parametrize("by_id", [False, True])
async def test_a_late_turn_reads_no_more_than_an_early_one(monkeypatch, read, compaction, by_id):
    def reply(request):
        usage = TokenUsage(50 + 30 * len(request.messages), 5)
        is_last = request.turn or not request.tools_enabled
        return ModelReply("Done. " * 10, () if is_last else (call("note", words=[]),), usage=usage)

    counts = [
        count_calls(monkeypatch, history, "_checksum_with"),
        count_calls(monkeypatch, _history, "_calls_of"),
        count_calls(monkeypatch, tokens, "_without_attachments"),
        read,
    ]
    agent = Agent(
        ScriptedModel([reply], context_tokens=1000),
        [note],
        config=AgentConfig(compaction=compaction),
        store=Store(":memory:"),
        accounts=[Account("all", max_total_tokens=10**9)],
    )
    work, result = [], None
    async with agent:
        for _ in range(5):
            for _ in range(40):
                result = await agent.handle(
                    "Go on.", after=result.run_id if by_id and result else result
                )
            work.append([len(calls) for calls in counts])
            for calls in counts:
                calls.clear()
    assert len(result.messages) == 800
    assert result.view.view.start > 700
    assert all(0 < late <= 1.5 * early for early, late in zip(work[1], work[-1], strict=True))
    call_ids = [message.call_id for message in result.messages if message.role == "tool"]
    assert len(set(call_ids)) == 200


async def test_a_turn_that_pauses_resumes_without_reading_the_conversation(url, read):
    async with talker(url, needs_approval=["note"]) as agent:
        result = None
        for text in "abcd":
            read.clear()
            paused = await talk(agent, text, after=result)
            result = await agent.resume(text, {paused.pending[0].id: True})
    assert read == ["c", "d"]
    assert result.messages == (await Store(url).result("d")).messages


async def test_a_view_made_from_the_cache_serves_a_request_without_it(url):
    model = ScriptedModel(["An answer. " * 30], context_tokens=1000, record=True)
    async with Agent(model, store=Store(url)) as agent:
        result = await talk(agent, *(f"turn {n}" for n in range(30)))
        await agent.handle("next", after=result)
    assert result.view.view.summary
    with_the_cache = model.requests[-1].messages
    for store in (Store(url), None):
        async with Agent(model, store=store) as agent:
            await agent.handle("next", after=result)
        assert model.requests[-1].messages == with_the_cache


# Other agents and processes


async def test_a_turn_reads_only_what_another_agent_has_added(url, read):
    async with talker(url) as one, talker(url, name="other") as other:
        await talk(one, "a", "b", "c")
        await talk(other, "d", "e", after="c")
        read.clear()
        result = await talk(one, "f", after="e")
        assert read == ["e", "d", "c"]
        assert asked(await assert_continues(other, url, result)) == [*"abcdef", "next"]


async def test_branches_do_not_see_each_other(url, read):
    store = Store(url)
    async with talker(store) as one, talker(store, name="other") as other:
        await talk(one, "a", "b", "c", "left")
        read.clear()
        await talk(other, "right", after="c")
        assert read == ["c"]
        await talk(other, "early", after="a")
        for _ in range(2):
            for branch, before in (("left", "abc"), ("right", "abc"), ("early", "a")):
                result = await assert_continues(one, url, branch)
                assert asked(result) == [*before, branch, "next"]


@pytest.mark.parametrize("action", ["approve", "deny", "cancel"])
async def test_a_run_that_changes_after_it_was_read_is_read_again(url, action):
    gated = talker(url, name="gated", needs_approval=["note"])
    async with talker(url) as agent, gated:
        paused = await talk(gated, "b", after=await talk(agent, "a"))
        # This reads the paused run, and is then refused, because the run is another agent's.
        with pytest.raises(ConfigError, match="gated"):
            await agent.handle("too early", after="b")
        if action == "cancel":
            await Store(url).cancel("b")
        else:
            await gated.resume("b", {paused.pending[0].id: action == "approve"})
        await assert_continues(agent, url, await assert_continues(agent, url, paused))


async def test_ids_that_are_used_again_elsewhere_give_the_new_runs(url):
    async with talker(url) as agent, talker(url) as other:
        old = await talk(agent, "a", "b")
        await talk(agent, "c", after=old)
        assert await Store(url).prune(0) == 3
        with pytest.raises(ConfigError, match="no run"):
            await agent.handle("next", after="b")
        await other.handle("new a", run_id="a")
        await other.handle("new b", run_id="b", after="a")
        assert asked(await assert_continues(agent, url, "b")) == ["new a", "new b", "next"]
        assert asked(await agent.handle("next", after=old)) == ["a", "b", "next"]


@linux_only
async def test_a_forked_child_and_its_parent_see_each_others_turns(tmp_path):
    url = str(tmp_path / "runs.db")

    async def child():
        async with talker(url) as own:
            assert asked(await talk(own, "child", after="c")) == [*"abc", "child"]

    async with talker(url) as agent:
        await talk(agent, "a", "b", "c")
        assert not await status_of(in_a_fork(child))
        assert asked(await assert_continues(agent, url, "child")) == [*"abc", "child", "next"]


# What a caller does with a result


EDITS = {
    "list": lambda messages: messages.clear(),
    "message": lambda messages: messages.__setitem__(2, replace(messages[2], content="edited")),
    "arguments": lambda messages: messages[1].tool_calls[0].arguments.clear(),
    "nested": lambda messages: messages[1].tool_calls[0].arguments["words"].append("edited"),
    "latest": lambda messages: messages[-3].tool_calls[0].arguments.update(words=[]),
    "state": lambda messages: messages[3].provider_state["n"].clear(),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("by_id", [False, True])
async def test_editing_a_result_does_not_change_the_conversation(url, edit, by_id):
    async with talker(url) as agent:
        result = await talk(agent, "a", "b", "c")
        for _ in range(2):
            EDITS[edit](result.messages)
            result = await assert_continues(agent, url, result.run_id if by_id else result)


class LikeAnArray:
    __hash__ = None

    def __eq__(self, other):
        raise ValueError("the truth value of an array is ambiguous")


SUBTLE_EDITS = {
    "float": lambda state: state.update(a=1.0),
    "bool": lambda state: state["b"][0].__setitem__(0, True),
    "order": lambda state: state.update(a=state.pop("a")),
    "moved": lambda state: state["b"][0].insert(0, state["b"][1].pop()),
    "array": lambda state: state.update(a=LikeAnArray()),
}


@pytest.mark.parametrize("edit", SUBTLE_EDITS)
@pytest.mark.parametrize("by_id", [False, True])
async def test_an_edit_that_equality_cannot_judge_does_not_reach_the_model(edit, by_id):
    state = {"a": 1, "b": [[1], [1]]}
    model = ScriptedModel([ModelReply("Done.", provider_state=state)], record=True)
    async with Agent(model, store=Store(":memory:")) as agent:
        result = await talk(agent, "a", "b")
        SUBTLE_EDITS[edit](result.messages[1].provider_state)
        assert (await talk(agent, "c", after="b" if by_id else result)).complete
    assert repr(model.requests[-1].messages[1].provider_state) == "{'a': 1, 'b': [[1], [1]]}"


@pytest.mark.parametrize("run_id", [None, "c"])
async def test_a_result_with_an_invalid_history_is_refused(url, run_id):
    async with talker(url) as agent:
        result = await talk(agent, "a", "b")
        await talk(agent, "c", after=result)
        del result.messages[1]
        with pytest.raises(ConfigError, match=r"history\[1\]"):
            await agent.handle("c", after=result, run_id=run_id)
    assert len(await Store(url).runs()) == 3


async def test_a_result_whose_messages_were_removed_is_an_empty_history(url):
    async with talker(url) as agent, Agent(ScriptedModel(["Hi."])) as without_a_store:
        result = replace(await talk(agent, "a"), messages=None)
        assert asked(await agent.handle("b", after=result)) == ["a", "b"]
        assert asked(await without_a_store.handle("b", after=result)) == ["b"]
        with pytest.raises(ConfigError, match="nothing to continue"):
            await agent.handle(None, after=result)


async def test_system_messages_and_attachments_last_for_the_whole_conversation(url):
    file = Attachment(b"Some text.", "text/plain", "file.txt")
    async with talker(url) as agent:
        first = await agent.handle("a", history=[SystemMessage("Be brief.")], attachments=[file])
        result = await talk(agent, "b", "c", "d", after=first)
    assert "Be brief." in agent.requests[-1].system
    assert (result.version, result.messages[1].attachments) == (2, (file,))


# API keys


async def test_a_key_that_becomes_known_is_masked_in_an_earlier_attachment(url, no_secrets):
    async with talker(url) as agent:
        first = await agent.handle("a", attachments=[Attachment(KEY.encode(), "text/plain")])
        await talk(agent, "b", "c", after=first)
        secrets.remember(KEY)
        await talk(agent, "d", after="c")
    assert agent.requests[-1].messages[0].attachments[0].data == b"[redacted]"


async def test_a_key_that_becomes_known_is_restored_in_an_earlier_call(
    url, monkeypatch, no_secrets
):
    secrets.remember(KEY)
    async with talker(url) as agent:
        await agent.handle(KEY, run_id="a")
    monkeypatch.setattr(secrets, "_registry", secrets._Registry())
    async with talker(url) as agent:
        assert KEY not in repr((await talk(agent, "b", "c", after="a")).messages)
        secrets.remember(KEY)
        result = await assert_continues(agent, url, "c")
    assert result.messages[1].tool_calls[0].arguments == {"words": [KEY]}


# Memory


def kept():
    gc.collect()
    return [it for it in gc.get_objects() if type(it) is transcripts.Transcript]


@pytest.mark.parametrize(("bound", "most"), [("MAX_BYTES", 35_000), ("MAX_TRANSCRIPTS", 3)])
async def test_the_oldest_conversations_are_dropped(monkeypatch, tmp_path, read, bound, most):
    monkeypatch.setattr(transcripts, bound, most)
    url = str(tmp_path / "runs.db")
    async with Agent(ScriptedModel(["x" * 5000]), store=Store(url)) as agent:
        for name in "abcde":
            await talk(agent, f"{name}1", f"{name}2", f"{name}3")
        assert sorted(it.row.run_id for it in kept()) == ["c2", "d2", "e2"]
        read.clear()
        assert asked(await talk(agent, "a4", after="a3")) == ["a1", "a2", "a3", "a4"]
        assert read == ["a3", "a2", "a1"]


async def test_pruning_and_closing_leave_no_transcript_in_memory(url):
    store = Store(url)
    async with talker(store) as agent, talker(store, needs_approval=["note"]) as gated:
        await talk(agent, "a", "b", "c", "d", "e")
        assert sorted(it.row.run_id for it in kept()) == ["c", "d"]
        await talk(gated, "paused", after=await talk(agent, "needed"))
        await store.prune(0)
        assert [it.row.run_id for it in kept()] == ["needed"]
    with trio.fail_after(10):
        while kept():
            await trio.sleep(0.05)
