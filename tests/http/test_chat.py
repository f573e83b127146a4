"""Chat Completions, through OpenAI's own client."""

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion

from hercules_trio import AgentConfig, ModelReply
from hercules_trio.testing import call

WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


def transcript(request):
    return " | ".join(message.content for message in request.messages)


def user(text):
    return {"role": "user", "content": text}


def ask(client, *messages, **given):
    return client.chat.completions.create(model="agent", messages=list(messages), **given)


def text_of(chunk):
    return (chunk.choices[0].delta.content or "") if chunk.choices else ""


def test_the_agent_is_the_only_model(shop):
    client = shop(["unused"], agent={"name": "shop"}).openai()
    assert [model.id for model in client.models.list()] == [client.models.retrieve("shop").id]


def test_a_history_is_answered(shop):
    server = shop([transcript])
    system, reply = (
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": "b"},
    )
    completion = ask(
        server.openai(), system, user("a"), reply, user([{"type": "text", "text": "c"}])
    )
    [choice] = completion.choices
    assert (choice.message.content, choice.finish_reason) == ("a | b | c", "stop")
    assert "Be brief." in server.model.requests[0].system and completion.usage.total_tokens > 0
    ChatCompletion.model_validate(completion.to_dict())


def test_a_stream_has_the_text_of_the_whole_reply(shop):
    looking = ModelReply("Let me look.", (call("lookup", order=7),))
    server = shop(lambda it: [looking, it.held("It ships", " on Monday.")])
    client, text = server.openai(), ""
    for chunk in ask(client, user("7?"), stream=True, stream_options={"include_usage": True}):
        text += text_of(chunk)
        if text.endswith("It ships"):
            server.gate.set()
    assert text == ask(client, user("7?")).choices[0].message.content
    assert (text, chunk.usage.prompt_tokens > 0) == ("Let me look.\n\nIt ships on Monday.", True)


def test_a_failure_in_mid_text_ends_the_stream_with_an_error(shop):
    def script(it):
        return [lambda request: "Hello there" if it.gate.is_set() else it.held("Hello")(request)]

    server, text = shop(script, retries=1), ""
    with pytest.raises(openai.APIError, match="cannot be taken back"):
        for chunk in ask(server.openai(), user("Hi"), stream=True):
            if text := text + text_of(chunk):
                server.gate.set()
    assert text == "Hello"


def test_a_timeout_in_mid_text_is_a_matter_of_length(shop):
    config = AgentConfig(max_wall_clock_timeout_seconds=1)
    server = shop(lambda it: [it.held("Half a", " thought")], agent={"config": config})
    chunks = list(ask(server.openai(), user("Hi"), stream=True))
    assert "".join(map(text_of, chunks)) == "Half a\n\nStopped because the time limit was reached."
    assert chunks[-1].choices[0].finish_reason == "length"


def test_a_clients_tool_resumes_the_run_and_repeats_nothing(shop):
    server = shop([call("lookup", order=7), call("weather"), transcript])
    client = server.openai()
    with client.chat.completions.stream(
        model="agent", messages=[user("7?")], tools=[WEATHER]
    ) as stream:
        [choice] = stream.get_final_completion().choices
    [wanted] = choice.message.tool_calls
    assert (choice.finish_reason, wanted.function.name) == ("tool_calls", "weather")
    history = [
        user("7?"),
        choice.message,
        {"role": "tool", "tool_call_id": wanted.id, "content": "rain"},
    ]
    answer = ask(client, *history, tools=[WEATHER]).choices[0].message
    assert answer.content.endswith("8841 |  | rain") and len(server.effects) == 1
    # The next turn is a new run, and a provider gets ids of a length that it accepts.
    ask(client, *history, answer, user("Thanks."), tools=[WEATHER])
    assert len(server.model.requests[-1].messages[1].tool_calls[0].id) <= 40


def test_the_answer_to_a_question_resumes_only_its_own_users_run(shop):
    server = shop([call("lookup", order=7), call("ask_user", question="Which size?"), transcript])
    client = server.openai()
    asked = ask(client, user("Swap 7."), user="u-1").choices[0].message
    assert asked.content == "Which size?"
    assert ask(client, user("Swap 7."), asked, user("S"), user="u-2").choices[0].message == asked
    server.effects.clear()
    answer = ask(client, user("Swap 7."), asked, user("L"), user="u-1").choices[0].message
    assert (answer.content.endswith("| L"), server.effects) == (True, [])


def test_a_pause_names_the_run_and_the_next_turn_knows_how_it_ended(shop):
    def script(request):
        is_done = any(message.content == "refunded" for message in request.messages)
        return transcript(request) if is_done else call("refund", order=7, euros=60)

    server = shop([script])
    client = server.openai()
    waiting = ask(client, user("Refund 7.")).choices[0].message
    [run] = server.runs()
    assert waiting.content == f"The run {run.run_id} waits for an operator."
    with pytest.raises(openai.ConflictError, match="waits"):
        ask(client, user("Refund 7."), waiting, user("Well?"))
    decided = {
        "type": "mcp_approval_response",
        "approval_request_id": run.pending[0].id,
        "approve": True,
    }
    server.openai("oncall").responses.create(input=[decided], previous_response_id=run.run_id)
    later = ask(client, user("Refund 7."), waiting, user("Well?")).choices[0].message
    assert later.content.endswith("Well?") and server.effects == [("refund", 7, 60)]


def test_a_typed_answer(shop):
    class Verdict(pydantic.BaseModel):
        stars: int

    client = shop(["Four.", '{"stars": 4}']).openai()
    parsed = client.chat.completions.parse(
        model="agent", messages=[user("Rate.")], response_format=Verdict
    )
    assert parsed.choices[0].message.parsed == Verdict(stars=4)


def test_nulls_count_as_absent(shop):
    blank = dict.fromkeys(("name", "tool_call_id", "tool_calls", "function_call", "refusal"))
    wanted = {"id": "x", "type": None, "function": {"name": "weather", "arguments": None}}
    given = {
        "messages": [
            blank | user([{"type": "text", "text": "Wet?", "image_url": None}]),
            blank | {"role": "assistant", "content": None, "tool_calls": [wanted], "audio": None},
            blank | {"role": "tool", "tool_call_id": "x", "content": "rain"},
        ],
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": None}}],
        "response_format": {"type": None, "json_schema": None},
        "stream_options": {"include_usage": None},
    } | dict.fromkeys(("stop", "seed", "n", "max_tokens", "tool_choice", "user"))
    reply = shop([transcript]).raw().post("/v1/chat/completions", json=given)
    assert ChatCompletion.model_validate(reply.json()).choices[0].message.content.endswith("rain")


def test_max_tokens_gives_length(shop):
    [choice] = ask(shop(["word " * 100]).openai(), user("Talk."), max_tokens=8).choices
    assert (choice.finish_reason, choice.message.content[:9]) == ("length", "word word")


@pytest.mark.parametrize(
    ("given", "param"),
    [
        ({"n": 2}, "n"),
        ({"stop": ["."]}, "stop"),
        ({"seed": 1}, "seed"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "tool", "tool_call_id": "x", "content": "y"}]}, "messages"),
        ({"messages": [user([{"type": "input_audio"}])]}, "messages"),
        (
            {"messages": [user([{"type": "image_url", "image_url": {"url": "file:///a"}}])]},
            "messages",
        ),
        ({"messages": []}, None),
    ],
)
def test_a_parameter_that_cannot_be_honoured_is_named(shop, given, param):
    reply = (
        shop(["unused"]).raw().post("/v1/chat/completions", json={"messages": [user("Hi")]} | given)
    )
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
