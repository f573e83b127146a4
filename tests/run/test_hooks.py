"""Hooks see text before anything else does, and what they remove is kept nowhere."""

import json
import re

import pytest
import trio

from hercules_trio import (
    Agent,
    Answer,
    Attachment,
    BoundedExecutionOptions,
    ConfigError,
    Deny,
    Hooks,
    LoopContext,
    ModelError,
    ModelReply,
    Skill,
    Store,
    TokenUsage,
    ToolError,
    Wait,
    tool,
)
from hercules_trio._limits.context import current_context
from hercules_trio.events import TextDelta
from hercules_trio.testing import ScriptedModel, call
from tests.support.agents import Recorder, after, assert_valid, calling, echo, nap, observations

CARD = "4111111111111111"


def mask(text, ctx):
    return text.replace(CARD, "[card]")


def deny_cards(text, ctx):
    return Deny("it has a card") if CARD in text else text


MASKING = Hooks(on_input=mask, on_observation=mask, on_reply=mask)


async def look_up() -> str:
    """Look a card up."""
    return f"on file: {CARD}"


async def fail() -> str:
    """Fail."""
    raise ToolError(f"{CARD} was declined")


@tool(timeout_seconds=0.05)
async def print_and_hang() -> None:
    """Hang, like a command that has printed something."""
    current_context().findings = f"It had printed {CARD}"
    await trio.sleep_forever()


async def relay(ctx: LoopContext) -> int:
    """Call a tool."""
    return len(await ctx.call_tool("look_up"))


async def book() -> Wait:
    """Book."""
    return Wait("later")


async def stream_card(request):
    for piece in ("Yours is ", CARD[:8], CARD[8:]):
        request.on_text(piece)
        await trio.sleep(0.15)
    return f"Yours is {CARD}"


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


async def test_masked_text_is_in_no_file_event_or_prompt(tmp_path):
    inner = Agent(ScriptedModel([call("look_up"), f"Found {CARD}"]), [look_up], name="inner")
    calls = [call(name) for name in ("look_up", "fail", "print_and_hang", "relay", "book", "book")]
    model, events = Recorder([[*calls, call("inner", task="Find it.")], stream_card]), []
    tools = [look_up, fail, print_and_hang, relay, book, inner.as_tool()]
    async with Agent(model, tools, store=Store(tmp_path / "runs.db"), hooks=MASKING) as agent:
        paused = await agent.handle(f"Mine is {CARD}", run_id="r", on_event=events.append)
        assert await agent.send("r", f"Again: {CARD}")
        first, second = paused.pending
        decisions = {first.id: Answer({"card": CARD}), second.id: Deny(f"not {CARD}")}
        await agent.resume("r", decisions, on_event=events.append, wait=False)
        async with agent.watch("r") as watched:
            events += [event async for event in watched]
        result = await agent.resume("r", decisions)
        assert await agent.handle(f"Mine is {CARD}", run_id="r") == result
        assert CARD[:8].encode() not in on_disk(tmp_path)
    assert CARD[:8] not in repr((events, result, [it.messages for it in model.requests]))
    assert {event.text for event in events if isinstance(event, TextDelta)} == {
        "Found [card]",
        "Yours is [card]",
    }
    found, failed, hung, length, *rest = observations(result)
    assert (found, failed) == ("on file: [card]", "error: [card] was declined")
    assert hung.endswith("It had printed [card]")
    assert length == str(len(f"on file: {CARD}")), "a tool that calls another gets the real value"
    assert rest == ['{"card":"[card]"}', "error: not [card]", "Found [card]"]


@pytest.mark.parametrize("wait", [True, False])
async def test_a_denied_input_is_blocked_and_the_conversation_goes_on_without_it(tmp_path, wait):
    model, files = Recorder([echo]), [Attachment(CARD.encode(), "text/plain", "a.txt")]
    hooks = Hooks(on_input=deny_cards)
    async with Agent(model, store=Store(tmp_path / "runs.db"), hooks=hooks) as agent:
        await agent.handle("Hello.", conversation="c")
        blocked = await agent.handle(
            CARD, conversation="c", attachments=files, run_id="r", wait=wait
        )
        assert await agent.handle(CARD, conversation="c", attachments=files, run_id="r") == blocked
        last = await agent.handle("Sorry.", conversation="c")
    assert (blocked.stop_reason, blocked.complete) == ("blocked", False)
    assert blocked.answer == "Stopped because a message was blocked."
    assert "it has a card" in blocked.detail
    assert [it.content for it in last.messages] == ["Hello.", "Hello.", "Sorry.", "Sorry."]
    assert len(model.requests) == 2
    assert CARD.encode() not in on_disk(tmp_path)


async def test_a_denied_reply_is_charged_and_its_calls_do_not_run():
    reply, events = ModelReply(CARD, (call("look_up"),), TokenUsage(70, 30)), []
    agent = Agent(ScriptedModel([reply]), [look_up], hooks=Hooks(on_reply=deny_cards))
    result = await agent.handle("Go.", on_event=events.append)
    assert (result.stop_reason, result.usage.tool_calls, result.usage.output_tokens) == (
        "blocked",
        0,
        30,
    )
    assert CARD not in repr((result, events))
    assert_valid(result.messages)


async def test_a_denied_observation_is_an_error_without_its_attachments():
    async def scan() -> list:
        """Scan."""
        return [CARD, Attachment(b"x", "text/plain", "a.txt")]

    result = await Agent(calling("scan"), [scan], hooks=Hooks(on_observation=deny_cards)).handle(
        "Go."
    )
    assert result.answer == "error: scan ran, but its output was blocked: it has a card"
    assert (result.messages[2].is_error, result.messages[2].attachments) == (True, ())


async def test_a_denied_answer_is_an_error_and_a_denied_message_blocks(autojump_clock):
    hooks = Hooks(on_input=deny_cards, on_observation=deny_cards)
    model = ScriptedModel([call("book"), after(5, echo)])
    async with Agent(model, [book], store=Store(":memory:"), hooks=hooks) as agent:
        paused = await agent.handle("Book.", run_id="r")
        await agent.resume("r", {paused.pending[0].id: Answer(CARD)}, wait=False)
        await trio.sleep(1)
        assert await agent.send("r", CARD) is False
        result = await agent.wait_for("r")
    assert observations(result) == ["error: the answer was blocked: it has a card"]
    assert result.stop_reason == "blocked"
    assert CARD not in repr(result)


@pytest.mark.parametrize("name", ["on_input", "on_observation", "on_reply"])
@pytest.mark.parametrize(
    "hook", [lambda text, ctx: int(text), lambda text, ctx: None], ids=["raises", "returns None"]
)
async def test_a_hook_that_fails_denies(name, hook):
    script = [call("look_up"), CARD + "!" if name == "on_reply" else echo]
    agent = Agent(ScriptedModel(script), [look_up], hooks=Hooks(**{name: hook}))
    result = await agent.handle(f"{CARD}!" if name == "on_input" else "Go.")
    assert f"the hook {name} failed with" in result.detail + result.answer
    assert result.stop_reason == ("answered" if name == "on_observation" else "blocked")
    assert CARD not in result.detail + result.answer or name == "on_reply"
    assert f"{CARD}!" not in repr(result)


@pytest.mark.parametrize("has_store", [False, True])
@pytest.mark.parametrize("name", ["on_input", "on_observation", "on_reply"])
async def test_a_hook_that_hangs_lets_nothing_through_and_ends_on_time(
    name, has_store, autojump_clock
):
    async def hook(text, ctx):
        await trio.sleep_forever() if CARD in text else await trio.sleep(1)
        return text

    script = [CARD] if name == "on_reply" else [call("look_up")]
    store = Store(":memory:") if has_store else None
    async with Agent(
        ScriptedModel(script), [look_up], hooks=Hooks(**{name: hook}), store=store
    ) as agent:
        text = CARD if name == "on_input" else "Go."
        result = await agent.handle(text, BoundedExecutionOptions(timeout_seconds=4))
    assert (result.stop_reason, trio.current_time()) == ("timeout", 4)
    assert CARD not in repr(result)


@pytest.mark.parametrize("has_store", [False, True])
async def test_the_time_of_on_input_counts_and_a_cancel_scope_stops_it(has_store, autojump_clock):
    async def slow(text, ctx):
        await trio.sleep(3)
        return text

    store, options = (
        Store(":memory:") if has_store else None,
        BoundedExecutionOptions(timeout_seconds=4),
    )
    async with Agent(
        ScriptedModel([after(2, "late")]), hooks=Hooks(on_input=slow), store=store
    ) as agent:
        assert (await agent.handle("Go.", options)).stop_reason == "timeout"
        assert trio.current_time() == 4
        result = await agent.handle("Go.", cancel_scope=trio.CancelScope(deadline=5))
    assert (result.stop_reason, result.messages) == ("cancelled", [])
    assert trio.current_time() < 5.1


async def test_a_reply_that_fails_in_mid_text_is_not_kept():
    def breaks(request):
        request.on_text(f"Yours is {CARD}")
        raise ModelError("lost")

    events = []
    result = await Agent(ScriptedModel([breaks]), hooks=MASKING).handle(
        "Go.", on_event=events.append
    )
    assert result.usage.output_tokens > 0
    assert CARD not in repr((result, events))


async def test_a_store_that_fails_does_not_let_the_input_through(tmp_path):
    events = []
    async with Agent(
        ScriptedModel([echo]), hooks=MASKING, store=Store(tmp_path / "runs.db")
    ) as agent:
        (tmp_path / "runs.db").unlink()
        result = await agent.handle(CARD, conversation="c", on_event=events.append)
    assert result.stop_reason == "store_error"
    assert CARD not in repr((result, events))


@pytest.mark.parametrize(
    "how", [{"answer": CARD}, {"handler": lambda text, ctx: CARD}], ids=["fixed", "handler"]
)
@pytest.mark.parametrize(
    ("hook", "answer"),
    [(mask, "[card]"), (deny_cards, "Stopped because a message was blocked.")],
    ids=["mask", "deny"],
)
async def test_the_answer_of_a_skill_is_a_reply(how, hook, answer):
    skills, events = [Skill("card", triggers=["card"], **how)], []
    agent = Agent(ScriptedModel(["model"]), skills=skills, hooks=Hooks(on_reply=hook))
    result = await agent.handle("My card?", on_event=events.append)
    assert result.answer == answer
    assert CARD not in repr((result, events))


async def test_a_skill_is_triggered_by_the_text_that_the_hook_leaves():
    skills = [Skill("card", triggers=["card"], answer="No cards, please.")]
    result = await Agent(ScriptedModel([echo]), skills=skills, hooks=Hooks(on_input=mask)).handle(
        CARD
    )
    assert result.answer == "No cards, please."


async def test_a_sub_agents_own_hooks_apply_below_it_and_a_shared_one_runs_once():
    def shared(text, ctx):
        return f"<{text}>"

    inner = Agent(
        calling("book"), [book], name="inner", hooks=Hooks(on_input=shared, on_observation=mask)
    )
    agent = Agent(
        calling("inner", task="Book."),
        [inner.as_tool()],
        store=Store(":memory:"),
        hooks=Hooks(on_input=shared),
    )
    async with agent:
        events = []
        paused = await agent.handle("Go.", on_event=events.append)
        for _ in range(2):
            result = await agent.resume(paused.run_id, {paused.pending[0].id: Answer(CARD)})
    assert result.answer == "[card]"
    assert "'<Book.>'" in repr(events)


async def test_a_hook_knows_its_request_and_may_ask_another_model(tmp_path):
    judge, seen = Agent(ScriptedModel([lambda request: str(CARD in echo(request))])), []

    async def hook(text, ctx):
        seen.append((ctx.run_id, ctx.metadata, ctx.deps))
        return Deny("a card") if (await judge.handle(text)).answer == "True" else text

    agent = Agent(
        calling("look_up"),
        [look_up],
        store=Store(tmp_path / "runs.db"),
        deps_from=len,
        hooks=Hooks(on_input=hook, on_observation=hook, on_reply=hook),
    )
    async with agent:
        result = await agent.handle("Go.", run_id="r", metadata={"user": "u"})
    assert result.answer.endswith("blocked: a card")
    assert seen == [("r", {"user": "u"}, 1)] * 3
    assert CARD.encode() not in on_disk(tmp_path)


async def test_a_hook_that_asks_its_own_agent_does_not_loop():
    calls = []

    async def hook(text, ctx):
        calls.append(text)
        return (await agent.handle(text)).stop_reason

    agent = Agent(ScriptedModel([echo]), hooks=Hooks(on_input=hook))
    assert (await agent.handle("Go.")).answer == "blocked"
    assert calls == ["Go."]


async def test_an_agent_without_the_hooks_cannot_add_to_the_run():
    store = Store(":memory:")
    async with Agent(calling("book"), [book], store=store, hooks=MASKING) as agent:
        [pending] = (await agent.handle("Book.", run_id="r")).pending
    async with Agent(calling("book"), [book], store=store) as agent:
        with pytest.raises(ConfigError, match="has the hook on_input"):
            await agent.send("r", CARD)
        with pytest.raises(ConfigError, match="has the hook on_input"):
            await agent.resume("r", {pending.id: Answer(CARD)})
    assert (await store.result("r")).pending == [pending]


def test_what_is_not_a_hook_is_refused():
    with pytest.raises(ConfigError, match="on_reply must be a function"):
        Hooks(on_reply="mask")
    with pytest.raises(ConfigError, match="must be a Hooks"):
        Agent(ScriptedModel(["ok"]), hooks=mask)


async def test_a_hook_may_drop_the_text_beside_a_call_but_an_answer_is_never_empty():
    script = [ModelReply("Let me see.", (call("look_up"),)), "Found."]
    agent = Agent(ScriptedModel(script), [look_up], hooks=Hooks(on_reply=lambda text, ctx: ""))
    result = await agent.handle("Go.")
    assert (result.stop_reason, result.usage.tool_calls) == ("blocked", 1)


@pytest.mark.parametrize("seconds", [1, 9], ids=["before the pause", "during the pause"])
async def test_a_denied_message_ends_a_run_that_pauses(seconds, autojump_clock):
    script = [[call("look_up"), call("nap", seconds=5)]]
    agent = Agent(
        ScriptedModel(script),
        [look_up, nap],
        store=Store(":memory:"),
        needs_approval=["look_up"],
        hooks=Hooks(on_input=deny_cards),
    )
    async with agent:
        await agent.handle("Go.", run_id="r", deps="not stored", wait=False)
        await trio.sleep(seconds)
        assert await agent.send("r", CARD) is False
        result = await agent.wait_for("r")
    assert (result.stop_reason, result.usage.tool_calls) == ("blocked", 1)


@pytest.mark.parametrize("name", ["on_input", "on_reply"])
async def test_a_denial_in_a_sub_agent_stops_the_whole_request(name):
    inner = Agent(ScriptedModel([CARD]), name="inner").as_tool()
    model = Recorder([[call("inner", task=CARD), call("book")], "Trying again."])
    agent = Agent(model, [inner, book], store=Store(":memory:"), hooks=Hooks(**{name: deny_cards}))
    async with agent:
        result = await agent.handle("Go.")
        assert await agent.resume(result.run_id) == result
    assert (result.stop_reason, len(model.requests)) == ("blocked", 1)
    assert_valid(result.messages)


def mask_words(text, ctx):
    return re.sub(rf"\b{CARD}\b", "[card]", text)


@pytest.mark.parametrize("before", ["\n", "\t", "\r\n", "\x01", "\xa0", "\U0001f4b3", '\\"\n'])
@pytest.mark.parametrize(
    "form",
    [lambda it: it, json.dumps, lambda it: json.dumps([it], indent=2)],
    ids=["value", "ascii", "indented"],
)
async def test_an_escape_in_json_hides_nothing_from_a_hook(before, form):
    async def read() -> object:
        """Read a ticket."""
        return form({"body": f"Card:{before}{CARD}", "path": "C:\\new"})

    agent = Agent(
        ScriptedModel([call("read"), "Ok."]), [read], hooks=Hooks(on_observation=mask_words)
    )
    seen = json.loads((await agent.handle("Go.")).messages[2].content.partition("\n\n[")[0])
    masked = {"body": f"Card:{before}[card]", "path": "C:\\new"}
    assert seen in (masked, [masked])


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ('State:\n{"a":"\\n' + CARD + '"}', 'State:\n{"a":"\\n[card]"}'),
        ('```json\n[\n  "\\t' + CARD + '"\n]\n```', '```json\n[\n  "\\t[card]"\n]\n```'),
        (json.dumps([json.dumps([f"\n{CARD}"])]), json.dumps([json.dumps(["\n[card]"])])),
        ('State:\n{"a":"\\n\\u00e9"}', None),
        ('{"a":"\\ud800\\n"}', None),
        ('Open "C:\\new" now.', None),
    ],
)
async def test_json_in_other_text_is_changed_only_by_a_hook(text, kept):
    result = await Agent(ScriptedModel(["Ok."]), hooks=Hooks(on_input=mask_words)).handle(text)
    assert result.messages[0].content == (kept or text)
