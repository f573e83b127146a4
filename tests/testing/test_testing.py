"""The helpers that users test their own agents with."""

import asyncio
import codecs
import json
import uuid

import pytest
import trio

from hercules_trio import (
    Agent,
    Attachment,
    ConfigError,
    LoopContext,
    ModelError,
    ModelReply,
    Prices,
    ToolCall,
    ToolError,
    sync,
    tool,
)
from hercules_trio import BoundedExecutionOptions as Options
from hercules_trio.models import OpenAIModel
from hercules_trio.testing import Cassette, ScriptedModel, call, context
from tests.support.agents import add, echo, observations, using
from tests.support.provider import completion, tool_call

KEY = "sk-a-key-for-the-cassette-test"


async def test_a_scripted_model_keeps_its_requests_only_if_asked():
    model = ScriptedModel([call("add", a=1, b=2), "3"], record=True)
    await Agent(model, [add], instructions="Be brief.").handle("Sum?")
    assert [len(request.messages) for request in model.requests] == [1, 3]
    assert model.requests[0].system.startswith("Be brief.")
    assert not hasattr(ScriptedModel(["3"]), "requests")


@tool
async def total(ctx: LoopContext) -> list:
    with ctx.with_timeout(5), ctx.tick_recursion():
        value = await ctx.call_tool("add", a=ctx.deps, b=1)
    return [value, ctx.remaining_tool_calls, ctx.remaining_seconds]


@pytest.mark.parametrize("run", [lambda main: asyncio.run(main()), trio.run])
def test_a_context_calls_a_tool_directly_under_either_loop(run):
    with context(deps=2, tools=[add], options=Options(max_tool_calls=1)) as ctx:

        async def main():
            assert await total(ctx) == [3, 0, 120]
            with pytest.raises(ToolError, match="limit on tool calls"):
                await total(ctx)
            with pytest.raises(ToolError, match="bad arguments"):
                await ctx.call_tool("add", a="x", b=1)

        run(main)


def test_a_context_needs_no_loop():
    def double(n: int) -> int:
        return 2 * n

    with context(tools=[double]) as ctx:
        assert asyncio.run(ctx.call_tool("double", n=2)) == 4
    with context(deps="db") as ctx, context() as other:
        assert ctx.deps == "db"
        assert uuid.UUID(ctx.idempotency_key) != uuid.UUID(other.idempotency_key)
        ctx.request_cancellation()
        assert (ctx.cancellation_requested, other.cancellation_requested) == (True, False)
        with pytest.raises(ToolError, match="no tool named 'add'"):
            sync.call_tool(ctx, "add")


def summing(**settings):
    def ask(request):
        return using(10, 2, ToolCall(uuid.uuid4().hex, "add", {"a": 1, "b": 2}))

    return ScriptedModel([ask, lambda request: using(20, 1, text=echo(request))], **settings)


async def test_a_real_client_is_recorded_and_replayed_with_no_server(provider, tmp_path):
    path, ran = tmp_path / "new folder" / "sum.json", []

    async def secret(a: int) -> str:
        ran.append(a)
        return f"the key is {KEY}"

    server = provider(completion(None, tool_call("secret", {"a": 1})), completion("It is hidden."))

    async def ask(timeout):
        model = Cassette(path, OpenAIModel("m", base_url=server.url, api_key=KEY))
        async with Agent(model, [secret]) as agent:
            return await agent.handle(f"Is it {KEY}?", Options(timeout_seconds=timeout))

    first = await ask(100)
    text, sent = path.read_text(), len(server.bodies)
    second = await ask(7)
    assert (second.answer, second.usage, ran) == ("It is hidden.", first.usage, [1, 1])
    assert (len(server.bodies), path.read_text()) == (sent, text)
    assert KEY not in text
    assert "Remaining" not in text
    assert text.count("Is it") == 1


async def test_a_replay_has_the_models_prices_and_ignores_call_ids(tmp_path):
    path = tmp_path / "sum.json"
    model = summing(name="dear", prices=Prices(input=1, output=2))
    first = await Agent(Cassette(path, model), [add]).handle("Sum?", Options(max_cost_usd=1))
    path.write_text(path.read_text().replace(first.messages[1].tool_calls[0].id, "other"))
    second = await Agent(Cassette(path), [add]).handle("Sum?", Options(max_cost_usd=2))
    assert (second.answer, second.usage, second.steps[0].name) == ("3", first.usage, "dear")
    assert second.usage.cost_usd > 0


async def test_concurrent_requests_replay_in_any_order_and_equal_ones_in_theirs(tmp_path):
    path, count = tmp_path / "many.json", iter(range(9))
    model = ScriptedModel([lambda request: f"{request.messages[0].content} {next(count)}"])
    agent = Agent(Cassette(path, model))
    assert [(await agent.handle(text)).answer for text in "aba"] == ["a 0", "b 1", "a 2"]
    agent = Agent(Cassette(path))
    assert [(await agent.handle(text)).answer for text in "baaa"] == ["b 1", "a 0", "a 2", "a 2"]


async def test_the_file_is_indented_json_in_which_a_call_lists_only_its_new_messages(tmp_path):
    path = tmp_path / "sums.json"
    agent = Agent(Cassette(path, summing(name="[]")), [add])
    for text in ("Sum?\n[]", "Сумма?"):
        await agent.handle(text)
    text = path.read_text(encoding="utf-8")
    assert text == json.dumps(json.loads(text), indent=2, ensure_ascii=False) + "\n"
    calls = [
        (it.get("follows"), len(it["request"]["messages"])) for it in json.loads(text)["calls"]
    ]
    assert calls == [(None, 1), (1, 2), (None, 1), (3, 2)]


@tool(name="add", description="Add two numbers.")
async def broken_add(a: int, b: int) -> int:
    return a - b


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"text": "Sum!"}, "call 1 of the cassette: messages[0].content is 'Sum!', and was 'Sum?'"),
        (
            {"tools": [broken_add]},
            "call 2 of the cassette: messages[2].content is '-1', and was '3'",
        ),
        ({"instructions": "Be rude."}, "system is 'Be rude."),
        ({"tools": [tool(add, description="Sum.")]}, "tools[0].description is 'Sum.'"),
        ({"attachments": [Attachment(b"other", "text/plain")]}, "attachments[0].sha256"),
    ],
)
async def test_a_changed_request_fails_with_the_first_difference(tmp_path, changes, difference):
    async def ask(text="Sum?", tools=(add,), instructions="", attachments=None):
        agent = Agent(Cassette(tmp_path / "sum.json", summing()), tools, instructions=instructions)
        return await agent.handle(text, attachments=attachments or [Attachment(b"a", "text/plain")])

    assert (await ask()).answer == "3"
    result = await ask(**changes)
    assert (result.stop_reason, result.error.kind) == ("model_error", "cassette")
    assert difference in result.error.message


async def test_summaries_and_overflows_are_replayed(tmp_path):
    async def read(page: int) -> str:
        return f"page {page} " * 400

    def step(request):
        if sum(len(message.content) for message in request.messages) > 12_000:
            raise ModelError("maximum context length is 3000 tokens", kind="context_overflow")
        if not request.tools_enabled:
            return "So far, pages."
        return ModelReply("", (ToolCall(uuid.uuid4().hex, "read", {"page": request.turn}),))

    results = []
    for timeout in (1000, 9):
        agent = Agent(Cassette(tmp_path / "long.json", ScriptedModel([step])), [read])
        results.append(
            await agent.handle("Read.", Options(max_iterations=12, timeout_seconds=timeout))
        )
    first, second = results
    assert first.compactions
    assert (second.answer, observations(second)) == (first.answer, observations(first))
    assert [s.outcome for s in second.steps] == [s.outcome for s in first.steps]


async def test_a_refused_key_is_not_recorded(tmp_path):
    def refuse(request):
        raise ModelError("no", kind="auth")

    result = await Agent(Cassette(tmp_path / "c.json", ScriptedModel([refuse]))).handle("Hi.")
    assert (result.error.kind, list(tmp_path.iterdir())) == ("auth", [])
    with pytest.raises(ConfigError, match="give a model to record"):
        Cassette(tmp_path / "c.json")


async def test_a_file_as_editors_save_it_replays_and_a_broken_one_is_named(tmp_path):
    path = tmp_path / "sum.json"
    await Agent(Cassette(path, summing()), [add]).handle("Größe?")
    text = path.read_text("utf-8")
    for data in (codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(), text.encode("utf-16")):
        path.write_bytes(data)
        assert (await Agent(Cassette(path), [add]).handle("Größe?")).answer == "3"
    without_first = json.loads(text)
    del without_first["calls"][0]
    for broken, problem in [
        ("", "truncated"),
        (text.replace('"cassette": 1', '"cassette": 2'), "version 2"),
        (json.dumps(without_first), "call 2 follows 1"),
        (text.replace('"reply"', '"repy"'), "unknown field `repy`"),
    ]:
        path.write_text(broken, "utf-8")
        with pytest.raises(ConfigError, match=f"sum.json cannot be replayed.*{problem}"):
            Cassette(path, summing())
        assert path.read_text("utf-8") == broken
