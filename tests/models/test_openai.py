"""The OpenAI-compatible client, against a real socket."""

import itertools
import json
import time

import pytest
import trio

from hercules_trio import Agent, ModelReply
from hercules_trio import BoundedExecutionOptions as Options
from hercules_trio.events import TextDelta
from hercules_trio.models import OpenAIModel, TextToolsModel
from hercules_trio.testing import ScriptedModel
from tests.fixtures.processes import holdings, linux_only, until
from tests.support.agents import add, assert_valid, observations
from tests.support.interruptions import AtStep
from tests.support.provider import HANG, Reply, completion, delta, failure, sse, tool_call

SUM = tool_call("add", {"a": 1, "b": 2})


async def ask(server, options=None, *, tools=(add,), on_event=None, **settings):
    async with Agent(OpenAIModel("m", base_url=server.url, **settings), tools) as agent:
        return await agent.handle("1 + 2?", options, on_event=on_event)


async def test_a_tool_round_trip_on_one_connection(provider):
    server = provider(completion(None, SUM), completion("3"))
    result = await ask(server, stream=False, api_key="sk-test-0123456789")
    assert (result.answer, result.usage.input_tokens, server.connections) == ("3", 20, 1)
    path, headers = server.heads[0]
    assert (path, headers["authorization"]) == ("/v1/chat/completions", "Bearer sk-test-0123456789")
    first, second = server.bodies
    assert first["tools"] == [
        {
            "type": "function",
            "function": {
                "name": "add",
                "description": "Add two numbers.",
                "parameters": add.parameters,
            },
        }
    ]
    assert set(first) == {"model", "messages", "tools"}
    assert second["messages"][:2] == first["messages"]
    asked, answered = second["messages"][2:]
    assert asked["tool_calls"] == [tool_call("add", '{"a":1,"b":2}')]
    assert (answered["role"], answered["tool_call_id"], answered["content"][0]) == (
        "tool",
        "c1",
        "3",
    )


async def test_a_streamed_round_trip_on_one_connection(provider):
    pieces = [
        {"index": 0, **tool_call("add", '{"a": 1,')},
        {"index": 0, "function": {"arguments": '"b": 2}'}},
    ]
    usage = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 2}}
    server = provider(
        sse(*(delta(tool_calls=[piece]) for piece in pieces), delta("tool_calls"), usage, "[DONE]"),
        sse(delta(content="It is "), delta(content="3."), delta("stop"), usage, "[DONE]"),
    )
    events = []
    result = await ask(server, on_event=events.append)
    assert [event.text for event in events if isinstance(event, TextDelta)] == ["It is 3."]
    assert (observations(result), result.usage.input_tokens, server.connections) == (["3"], 14, 1)
    assert server.bodies[0]["stream_options"] == {"include_usage": True}


async def test_the_last_turn_keeps_the_tools_but_switches_them_off(provider):
    server = provider(completion("3"))
    await ask(server, Options(max_iterations=0))
    await ask(server, Options(max_iterations=0), tools=())
    assert (server.bodies[0]["tool_choice"], len(server.bodies[0]["tools"])) == ("none", 1)
    assert not {"tools", "tool_choice"} & server.bodies[1].keys()


@pytest.mark.parametrize("reply", [HANG, Reply(sse(delta(content="la ")), ending="repeat")])
async def test_the_deadline_closes_the_connection(provider, reply):
    server = provider(reply)
    result = await ask(server, Options(timeout_seconds=0.3))
    assert result.stop_reason == "timeout"
    assert result.usage.input_tokens > 0
    assert await trio.to_thread.run_sync(server.hung_up.wait, 10)


@linux_only
@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("status", [200, 400])
async def test_a_cancel_at_every_await_leaves_no_socket_and_no_stale_reply(provider, status, warm):
    def echo(body):
        asked = body["messages"][-1]["content"]
        time.sleep(0.01)  # A reply that came at once would leave the call no await to cancel.
        return Reply(sse(delta("stop", content=asked), "[DONE]"), status if asked == "cut" else 200)

    server = provider(echo)
    before, stops = holdings(), set()
    for n in itertools.count(1):
        scope = trio.CancelScope()
        instrument = AtStep(n, scope.cancel)
        async with Agent(OpenAIModel("m", base_url=server.url, max_retries=0)) as agent:
            if warm:
                await agent.handle("first")
            trio.lowlevel.add_instrument(instrument)
            # On a warm connection no task would take a step between the request and its reply.
            trio.lowlevel.current_trio_token().run_sync_soon(lambda: None)
            result = await agent.handle("cut", cancel_scope=scope)
            trio.lowlevel.remove_instrument(instrument)
            assert (await agent.handle("next")).answer == "next"
        await until(lambda: not holdings() - before)
        if instrument.left > 0:
            break
        stops.add(result.stop_reason)
    assert result.stop_reason == ("answered" if status == 200 else "model_error")
    assert "cancelled" in stops


async def test_malformed_arguments_are_corrected_and_never_replayed(provider):
    server = provider(
        completion(None, tool_call("add", '{"a": 1,')), completion(None, SUM), completion("3")
    )
    result = await ask(server)
    assert "not valid JSON" in observations(result)[0]
    assert server.bodies[2]["messages"][2]["tool_calls"][0]["function"]["arguments"] == "{}"
    assert (result.answer, result.usage.tool_calls) == ("3", 1)
    assert_valid(result.messages)


ACTION = '{"action": "add", "arguments": {"a": 1, "b": 2}}'


def finish(answer):
    return json.dumps({"action": "finish", "arguments": {"answer": answer}})


@pytest.mark.parametrize(
    "text",
    [
        ACTION,
        f"```json\n{ACTION}\n```",
        f"I will add.\n```\n{ACTION}\n```\nNow wait.",
        f"[{ACTION}]",
        '{"action": "add", "a": 1, "b": 2}',
        'Sure:\n{"thought": "x", "action": "add", "action_input": {"a": 1, "b": 2}}',
    ],
)
@pytest.mark.parametrize(
    "answer", ["It is 3.", finish("It is 3."), '{"action": "finish", "answer": "It is 3."}']
)
async def test_the_text_protocol_reads_calls_fenced_or_bare(text, answer):
    async with Agent(TextToolsModel(ScriptedModel([text, answer])), [add]) as agent:
        result = await agent.handle("1 + 2?")
    assert (observations(result), result.answer) == (["3"], "It is 3.")


async def test_the_text_protocol_constrains_replies_and_streams_only_the_answer(provider):
    answer = 'Three "3" \\ 😀\n'
    events = []

    def one_character_at_a_time():
        for character in finish(answer):
            yield sse(delta(content=character))
            time.sleep(0.005)
        yield sse("[DONE]")

    server = provider(completion(ACTION), Reply(one_character_at_a_time()))
    async with Agent(TextToolsModel(OpenAIModel("m", base_url=server.url)), [add]) as agent:
        result = await agent.handle("1 + 2?", Options(max_iterations=1), on_event=events.append)
    deltas = [event.text for event in events if isinstance(event, TextDelta)]
    assert (result.answer, "".join(deltas)) == (answer, answer)
    assert len(deltas) > 1
    offered = [
        [
            choice["properties"]["action"]["const"]
            for choice in body["response_format"]["json_schema"]["schema"]["anyOf"]
        ]
        for body in server.bodies
    ]
    assert offered == [["add", "finish"], ["finish"]]
    assert "tools" not in server.bodies[1]
    assert [m["role"] for m in server.bodies[1]["messages"]] == [
        "system",
        "user",
        "assistant",
        "user",
    ]


async def test_the_text_protocol_works_where_the_server_takes_no_schema(provider):
    def server_logic(body):
        return (
            failure(400, "response_format is unavailable")
            if "response_format" in body
            else completion("3")
        )

    server = provider(server_logic)
    async with Agent(TextToolsModel(OpenAIModel("m", base_url=server.url)), [add]) as agent:
        assert [(await agent.handle("1 + 2?")).answer for _ in range(2)] == ["3", "3"]
    assert len(server.bodies) == 3


async def test_a_text_protocol_answer_that_is_cut_off_keeps_its_words():
    cut = ModelReply(finish("Once upon a time")[:-10], truncated=True)
    async with Agent(TextToolsModel(ScriptedModel([cut])), [add]) as agent:
        result = await agent.handle("A story?")
    assert (result.answer, result.stop_reason) == ("Once upon", "max_output_tokens")


REFUND = '{"action": "refund"}'


@pytest.mark.parametrize("text", [REFUND, finish(REFUND), finish({"action": "refund"})])
async def test_a_typed_answer_in_the_text_protocol(text):
    async with Agent(TextToolsModel(ScriptedModel([text])), [add]) as agent:
        assert (await agent.handle("go", output_type=dict[str, str])).output == {"action": "refund"}
        prose = f"Your payload is {REFUND}, so it is fine."
    async with Agent(TextToolsModel(ScriptedModel([prose])), [add]) as agent:
        assert (await agent.handle("go")).answer == prose
