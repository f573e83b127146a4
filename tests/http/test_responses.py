"""The Responses API, through OpenAI's own client."""

import base64
import json

import openai
import pydantic
import pytest
from openai.types.responses import Response

from hercules_trio import Account, AgentConfig, BoundedExecutionOptions, Deny, Hooks, Skill, http
from hercules_trio.testing import call
from tests.support.attachments import png
from tests.support.http_server import wait_until

WEATHER = {
    "type": "function",
    "name": "weather",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}


def last_text(request):
    return f"saw: {request.messages[-1].content}"


def transcript(request):
    return " | ".join(message.content for message in request.messages)


def result_for(item, output):
    return {"type": "function_call_output", "call_id": item.call_id, "output": output}


def decision_on(item, approve=True, **more):
    return {
        "type": "mcp_approval_response",
        "approval_request_id": item.id,
        "approve": approve,
    } | more


def deltas(events):
    return "".join(it.delta for it in events if it.type == "response.output_text.delta")


def until_done(client, response):
    def ended():
        found = client.responses.retrieve(response.id)
        return found if found.status != "in_progress" else None

    return wait_until(ended)


def test_an_answer_hides_the_tools_and_can_be_read_again(shop):
    server = shop([call("lookup", order=7), "It ships on Monday."])
    client = server.openai()
    response = client.responses.create(model="any", input="Where is 7?", metadata={"user": "bob"})
    assert (response.status, response.output_text) == ("completed", "It ships on Monday.")
    assert response.metadata == {"user": "bob"}
    assert server.effects == [("lookup", 7, {"user": "ann"})]
    assert response.usage.total_tokens == response.usage.input_tokens + response.usage.output_tokens
    assert "note 8841" not in response.to_json() and "lookup" not in response.to_json()
    assert client.responses.retrieve(response.id) == response
    Response.model_validate(response.to_dict())


@pytest.mark.parametrize(("key", "options"), [("oncall", {}), ("ann", {"show_tools": True})])
def test_tools_are_shown_to_operators_or_if_asked(shop, key, options):
    client = shop([call("lookup", order=7), "Monday."], **options).openai(key)
    used, said = client.responses.create(input="Where is 7?").output
    assert (used.type, used.name, used.arguments) == ("mcp_call", "lookup", '{"order":7}')
    assert ("8841" in used.output, said.type) == (True, "message")


def test_text_is_streamed_while_the_model_writes(shop):
    server = shop(lambda it: [it.held("Hello", " world")])
    with server.openai().responses.stream(model="any", input="Hi") as stream:
        events = []
        for event in stream:
            events.append(event)
            if deltas(events) == "Hello":
                server.gate.set()
        assert stream.get_final_response().output_text == deltas(events) == "Hello world"
    numbers = [event.sequence_number for event in events]
    assert numbers == sorted(set(numbers))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")


def test_a_stream_resumes_after_any_event_on_any_replica(shop):
    first = shop(lambda it: [it.held("Hello", " world")])
    events = []
    for event in first.openai().responses.create(input="Hi", background=True, stream=True):
        events.append(event)
        if deltas(events) == "Hello":
            first.gate.set()
    other, name = shop(["unused"]).openai(), events[0].response.id
    for count, event in enumerate(events[:-1], 1):
        rest = list(
            other.responses.retrieve(name, stream=True, starting_after=event.sequence_number)
        )
        assert deltas(events[:count] + rest) == "Hello world"
        others = [it for it in events[count:] if "delta" not in it.type]
        assert [it for it in rest if "delta" not in it.type] == others


def test_a_background_run_outlasts_its_stream(shop):
    server = shop(lambda it: [it.held("Hello", " world")])
    client = server.openai()
    with client.responses.create(input="Hi", background=True, stream=True) as stream:
        name = next(stream).response.id
        seen = next(it for it in stream if it.type == "response.output_text.delta")
    assert client.responses.retrieve(name).status == "in_progress"
    server.gate.set()
    rest = list(client.responses.retrieve(name, stream=True, starting_after=seen.sequence_number))
    assert (seen.delta, deltas(rest), rest[-1].response.status) == ("Hello", " world", "completed")


@pytest.mark.parametrize("background", [False, True])
def test_text_of_a_failed_call_is_closed_as_incomplete_and_not_kept(shop, background):
    tries = []

    def script(it):
        return [lambda request: it.held("Wrong")(request) if not tries else "Right."]

    server = shop(script, retries=1)
    client, events = server.openai(), []
    with client.responses.stream(model="any", input="Hi", background=background) as stream:
        for event in stream:
            events.append(event)
            if deltas(events) == "Wrong":
                tries.append(1)
                server.gate.set()
        final = stream.get_final_response()
    closed = [it.item for it in events if it.type == "response.output_item.done"]
    assert [(it.status, it.content[0].text) for it in closed] == [
        ("incomplete", "Wrong"),
        ("completed", "Right."),
    ]
    assert final.output_text == "Right."
    wrong = next(it for it in events if it.type == "response.output_text.delta")
    rest = list(
        client.responses.retrieve(final.id, stream=True, starting_after=wrong.sequence_number)
    )
    assert (deltas(rest), rest[-1].sequence_number) == ("Right.", events[-1].sequence_number)


@pytest.mark.parametrize("how", ["previous", "conversation", "history"])
def test_a_clients_tool_resumes_the_run_and_repeats_nothing(shop, how):
    server = shop([call("lookup", order=7), call("weather", city="Oslo"), last_text])
    client, asked = server.openai(), [{"role": "user", "content": "Will 7 get wet?"}]
    common = {"tools": [WEATHER]} | ({"conversation": "c"} if how == "conversation" else {})
    first = client.responses.create(input=asked, **common)
    [wanted] = first.output
    assert (first.status, wanted.name, wanted.arguments) == (
        "completed",
        "weather",
        '{"city":"Oslo"}',
    )
    assert len(wanted.call_id) <= 64
    given = [*asked, *first.output] if how == "history" else []
    common |= {"previous_response_id": first.id} if how == "previous" else {}
    # Another replica gets the result, and knows of the tool only from the store.
    other = shop(["unused", "unused", last_text]).openai()
    second = other.responses.create(input=[*given, result_for(wanted, "rain")], **common)
    assert second.output_text == "saw: rain"
    assert second.id != first.id and len(server.effects) == len(server.runs()) == 1
    assert client.responses.retrieve(first.id) == first
    assert client.responses.retrieve(second.id) == second
    usage = server.runs()[0].usage
    assert first.usage.input_tokens + second.usage.input_tokens == usage.input_tokens
    again = other.responses.create(input=[*given, result_for(wanted, "rain")], **common)
    assert (again.id, again.output_text) == (second.id, "saw: rain")
    with pytest.raises(openai.ConflictError, match="another value"):
        other.responses.create(input=[*given, result_for(wanted, "sun")], **common)


def test_results_may_come_one_at_a_time_and_with_more_to_say(shop):
    server = shop([[call("weather", city="Oslo"), call("weather", city="Rome")], transcript])
    client = server.openai()
    first = client.responses.create(input="Weather?", tools=[WEATHER])
    second = client.responses.create(
        input=[result_for(first.output[0], "rain")], previous_response_id=first.id
    )
    assert [it.call_id for it in second.output] == [first.output[1].call_id]
    more = [result_for(second.output[0], "sun"), {"role": "user", "content": "And Paris?"}]
    third = client.responses.create(
        input=more, previous_response_id=second.id, instructions="Be brief."
    )
    assert third.output_text == "Weather? |  | rain | sun | Be brief.\n\nAnd Paris?"


def test_a_history_from_elsewhere_is_continued(shop):
    earlier = {"type": "function_call", "call_id": "x1", "name": "weather", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "x1", "output": "rain"}
    items = [{"role": "user", "content": "Weather?"}, earlier, output]
    response = shop([last_text]).openai().responses.create(input=items, tools=[WEATHER])
    assert response.output_text == "saw: rain"


def test_a_history_may_have_references_in_place_of_our_replies(shop):
    """Vercel's AI SDK sends one by default. It repeats a call of its own tool without the id."""

    def step(request):
        wanted = {"7?": call("lookup", order=7), "Wet?": call("weather")}
        return wanted.get(request.messages[-1].content, f"#{len(request.messages)}")

    server = shop([step])
    client, history = server.openai("oncall"), [{"role": "system", "content": "Be brief."}]

    def send(item):
        history.append(item)
        output = client.responses.create(input=history, tools=[WEATHER]).output
        for it in output:
            is_own = it.type == "function_call"
            history.append(
                it.to_dict() | {"id": None} if is_own else {"type": "item_reference", "id": it.id}
            )
        return output[-1]

    send({"role": "user", "content": "7?"})
    send(result_for(send({"role": "user", "content": "Wet?"}), "rain"))
    history[0]["content"] = "Use French."
    send({"role": "user", "content": "Thanks."})
    last = server.model.requests[-1]
    assert transcript(last).endswith("8841 | #3 | Wet? |  | rain | #7 | Thanks.")
    assert (last.system.count("Use French."), len(server.effects), len(server.runs())) == (1, 1, 3)
    with pytest.raises(openai.NotFoundError):
        server.openai("bob").responses.create(input=[*history, {"role": "user", "content": "So?"}])


def test_nulls_count_as_absent_but_stay_in_a_schema(shop):
    server = shop(["{}"])
    schema = {"type": "object", "properties": {"note": {"default": None}}}
    part = {"type": "input_text", "text": "Hi", "image_url": None}
    blank = dict.fromkeys(("id", "type", "status", "phase"))
    given = {
        "input": [
            {"role": "user", "content": [part]} | blank,
            {"role": "assistant", "content": None} | blank,
            {"type": "function_call", "call_id": "x", "name": "weather", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "x", "output": None, "id": None},
        ],
        "tools": [WEATHER | {"parameters": schema, "description": None, "strict": None}],
        "text": {"format": {"type": "json_object", "schema": None}, "verbosity": None, "x": None},
        "reasoning": {"effort": None, "summary": None},
        "metadata": {"a": None},
        "limits": {"max_iterations": None},
        "stream_options": {"include_obfuscation": None},
    } | dict.fromkeys(("temperature", "tool_choice", "include", "store", "conversation"))
    reply = server.raw().post("/v1/responses", json=given)
    assert Response.model_validate(reply.json()).output_text == "{}"
    [weather] = [it for it in server.model.requests[0].tools if it.name == "weather"]
    assert weather.parameters["properties"] == schema["properties"]


@pytest.mark.parametrize("name", ["refund", "ask_user"])
def test_a_clients_tool_cannot_take_the_name_of_the_agents(shop, name):
    server = shop(["unused"])
    with pytest.raises(openai.BadRequestError, match=f"has a tool named {name}"):
        server.openai().responses.create(input="Hi", tools=[WEATHER | {"name": name}])
    assert server.runs() == []


@pytest.mark.parametrize("approve", [True, False])
def test_an_approval(shop, approve):
    server = shop([call("refund", order=7, euros=60), last_text])
    client = server.openai()
    first = client.responses.create(input="Refund 7.")
    [asked] = first.output
    assert (asked.type, asked.name) == ("mcp_approval_request", "refund")
    assert (json.loads(asked.arguments), server.effects) == ({"order": 7, "euros": 60}, [])
    for _ in range(2):
        decided = [decision_on(asked, approve, reason="too much")]
        second = client.responses.create(input=decided, previous_response_id=first.id)
        assert ("refunded" if approve else "too much") in second.output_text
    with pytest.raises(openai.ConflictError, match="already been"):
        client.responses.create(
            input=[decision_on(asked, not approve)], previous_response_id=first.id
        )
    assert server.effects == [("refund", 7, 60)] * approve


def test_an_operator_decides_for_a_caller_who_may_not(shop):
    server = shop([call("refund", order=7, euros=60), last_text])
    guest, oncall = server.openai("guest"), server.openai("oncall")
    first = guest.responses.create(input="Refund 7.")
    asked = first.output[-1]
    assert (first.output_text, asked.arguments) == (
        f"The run {first.id} waits for an operator.",
        "{}",
    )
    with pytest.raises(openai.PermissionDeniedError):
        guest.responses.create(input=[decision_on(asked)], previous_response_id=first.id)
    with pytest.raises(openai.ConflictError, match="waits"):
        guest.responses.create(input="Hello?", previous_response_id=first.id)
    [shown] = oncall.responses.retrieve(first.id).output
    assert (json.loads(shown.arguments)["euros"], server.effects) == (60, [])
    oncall.responses.create(input=[decision_on(shown)], previous_response_id=first.id)
    assert guest.responses.retrieve(first.id).output_text == "saw: refunded"
    with pytest.raises(openai.PermissionDeniedError, match="not add a turn"):
        oncall.responses.create(input="Refund 8 too.", previous_response_id=first.id)


def test_only_an_operator_answers_for_a_webhook(shop):
    server = shop([call("pay"), last_text])
    client, oncall = server.openai(), server.openai("oncall")
    first = client.responses.create(input="Pay.")
    [(_, pending_id)] = server.effects
    assert (first.status, first.incomplete_details.reason) == ("incomplete", "paused")
    assert pending_id not in first.to_json()
    [waiting] = oncall.responses.retrieve(first.id).output[-1:]
    for call_id in (pending_id, waiting.call_id):
        forged = {"type": "function_call_output", "call_id": call_id, "output": "paid"}
        with pytest.raises(openai.PermissionDeniedError):
            client.responses.create(input=[forged], previous_response_id=first.id)
    with pytest.raises(openai.BadRequestError) as refusal:
        client.responses.create(input=[forged | {"call_id": "0"}], previous_response_id=first.id)
    assert pending_id not in str(refusal.value)
    oncall.responses.create(input=[result_for(waiting, "paid")], previous_response_id=first.id)
    assert client.responses.retrieve(first.id).output_text == "saw: paid"


@pytest.mark.parametrize("how", ["previous", "conversation", "history"])
def test_a_question_is_the_text_and_the_next_input_answers_it(shop, how):
    questions = [call("ask_user", question=text) for text in ("Which size?", "Which colour?")]
    server = shop([call("lookup", order=7), *questions, transcript])
    client, history, previous = server.openai(), [], None
    for text, reply in (("Swap 7.", "Which size?"), ("L", "Which colour?"), ("red", None)):
        history.append({"role": "user", "content": text})
        given = {
            "previous": {"input": text, "previous_response_id": previous},
            "conversation": {"input": text, "conversation": "c"},
            "history": {"input": history},
        }[how]
        response = client.responses.create(**given)
        retry = client.responses.create(**given, extra_headers={"x-stainless-retry-count": "1"})
        assert (retry.id, retry.output_text) == (response.id, reply or response.output_text)
        history, previous = [*history, *response.output], response.id
    assert response.output_text.endswith("| L |  | red")
    assert len(server.effects) == len(server.runs()) == 1


def test_turns_follow_a_response_or_a_conversation(shop):
    client = shop([transcript]).openai()
    first = client.responses.create(input="one")
    assert (
        client.responses.create(input="two", previous_response_id=first.id).output_text
        == "one | one | two"
    )
    made = client.conversations.create()
    client.responses.create(input="a", conversation=made.id)
    second = client.responses.create(input="b", conversation={"id": made.id})
    assert (second.output_text, second.conversation.id) == ("a | a | b", made.id)
    assert client.conversations.delete(made.id).deleted
    assert client.responses.create(input="c", conversation=made.id).output_text == "c"


def test_a_turn_waits_for_the_one_before(shop):
    server = shop([call("slow"), "Done."])
    client = server.openai()
    first = client.responses.create(input="Go.", conversation="c", background=True)
    for follows in ({"conversation": "c"}, {"previous_response_id": first.id}):
        with pytest.raises(openai.ConflictError) as refusal:
            client.responses.create(input="More.", **follows)
        assert refusal.value.response.headers["x-should-retry"] == "false"
    server.gate.set()
    assert until_done(client, first).output_text == "Done."


class Verdict(pydantic.BaseModel):
    stars: int


def test_a_typed_answer_is_only_the_valid_json(shop):
    client = shop(["Four, I think.", 'Here:\n```json\n{"stars": 4}\n```']).openai()
    assert client.responses.parse(input="Rate it.", text_format=Verdict).output_parsed.stars == 4
    with client.responses.stream(model="any", input="Rate it.", text_format=Verdict) as stream:
        assert deltas(stream) == '{"stars":4}'
        assert stream.get_final_response().output_parsed == Verdict(stars=4)


def test_pictures_and_files_are_taken_only_as_data(shop):
    server = shop(["A dot."])
    picture = f"data:image/png;base64,{base64.b64encode(png(1, 1)).decode()}"
    note = f"data:text/plain;base64,{base64.b64encode(b'a note').decode()}"

    def ask(*parts):
        return server.openai().responses.create(input=[{"role": "user", "content": list(parts)}])

    file = {"type": "input_file", "filename": "a.txt", "file_data": note}
    ask({"type": "input_image", "image_url": picture}, file)
    sent = server.model.requests[0].messages[-1].attachments
    assert [(it.media_type, it.name) for it in sent] == [("image/png", ""), ("text/plain", "a.txt")]
    for part in (
        {"type": "input_image", "image_url": f"{server.url}/health"},
        {"type": "input_file", "file_url": f"{server.url}/health"},
        {"type": "input_file", "file_id": "file-1"},
    ):
        with pytest.raises(openai.BadRequestError, match="nothing is fetched"):
            ask(part)


def test_a_limit_gives_incomplete_and_can_only_be_lowered(shop):
    steps = [call("lookup", order=number) for number in range(9)]
    strict = Skill("strict", triggers=["strict"], options=BoundedExecutionOptions(max_iterations=1))
    server = shop(steps, agent={"skills": [strict]})

    def calls_with(text="Go.", **given):
        server.effects.clear()
        response = server.openai().responses.create(input=text, **given)
        assert (response.status, response.output_text[:15]) == ("incomplete", "Stopped because")
        assert "note 8841" not in response.to_json()
        return len(server.effects), response.incomplete_details.reason

    assert calls_with(max_tool_calls=2) == (2, "max_tool_calls")
    assert calls_with(extra_body={"limits": {"max_iterations": 8}}) == (3, "max_iterations")
    assert calls_with("Be strict.", extra_body={"limits": {"max_iterations": 2}})[0] == 1
    assert "8841" in server.openai("oncall").responses.create(input="Go.").run["detail"]


def test_max_output_tokens_cuts_the_reply(shop):
    server = shop(["word " * 100])
    response = server.openai().responses.create(input="Talk.", max_output_tokens=16)
    assert [request.max_output_tokens for request in server.model.requests] == [16]
    assert response.incomplete_details.reason == "max_output_tokens"
    assert ("word " * 20).startswith(response.output_text) and response.output_text


def test_a_callers_account_is_charged_and_capped(shop):
    account = Account("key:ann", max_total_tokens=5000)
    server = shop(["Hi."], authenticate=lambda request: http.Caller("ann", accounts=[account]))
    statuses = [server.openai().responses.create(input="Hi") for _ in range(30)]
    assert (statuses[0].status, statuses[-1].incomplete_details.reason) == (
        "completed",
        "account_exhausted",
    )
    assert "key:ann" not in statuses[-1].to_json()
    assert sum(it.usage.total_tokens for it in statuses) <= 5000


def test_instructions_are_added_and_tools_can_be_turned_off(shop):
    server = shop(["Hi."], agent={"instructions": "You run a shop."})
    items = [{"role": "developer", "content": "Use French."}, {"role": "user", "content": "Hi"}]
    server.openai().responses.create(input=items, instructions="Be brief.", tool_choice="none")
    [request] = server.model.requests
    assert (request.system, request.tools) == ("You run a shop.\n\nBe brief.\n\nUse French.", ())


def test_all_of_a_clients_text_passes_the_hooks(shop):
    def mask(text, ctx):
        return Deny("no") if "forbidden" in text else text.replace("4111", "[card]")

    hooks = Hooks(on_input=mask, on_observation=mask, on_reply=mask)
    server = shop([transcript], agent={"hooks": hooks})
    said = [("user", "4111 a"), ("assistant", "4111 b"), ("user", "forbidden"), ("user", "4111 c")]
    items = [{"role": role, "content": text} for role, text in said]
    response = server.openai().responses.create(input=items, instructions="4111 d")
    assert response.output_text == "[card] a | [card] b | [This message was blocked.] | [card] c"
    assert "[card] d" in server.model.requests[0].system
    blocked = server.openai().responses.create(input="forbidden")
    assert (blocked.status, blocked.incomplete_details.reason) == ("incomplete", "content_filter")
    stored = b"".join(
        path.read_bytes() for path in server.path.parent.glob("runs.db*") if path.is_file()
    )
    assert b"[card] d" in stored and b"4111 " not in stored and b"forbidden" not in stored


def test_cancelling_and_deleting(shop):
    server = shop([call("slow"), "Done."])
    client = server.openai()
    response = client.responses.create(input="Go.", background=True)
    wait_until(lambda: server.effects)
    assert shop(["unused"]).openai().responses.cancel(response.id).status == "cancelled"
    assert client.responses.cancel(response.id).status == "cancelled"
    server.gate.set()
    later = client.responses.create(input="Again.", previous_response_id=response.id)
    assert client.responses.cancel(later.id).status == "completed"
    with pytest.raises(openai.ConflictError):
        client.responses.delete(response.id)
    for name in (later.id, response.id):
        client.responses.delete(name)
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(name)
    assert server.runs() == []


def test_a_run_that_times_out_says_so(shop):
    config = AgentConfig(max_wall_clock_timeout_seconds=0.5)
    server = shop(lambda it: [it.held("Half a", " thought")], agent={"config": config})
    last = list(server.openai().responses.create(input="Hi", stream=True))[-1]
    assert (last.type, last.response.incomplete_details.reason) == (
        "response.incomplete",
        "timeout",
    )
    assert last.response.output_text == "Stopped because the time limit was reached."


@pytest.mark.parametrize(
    ("given", "param"),
    [
        ({"temperature": 0.2}, "temperature"),
        ({"store": False}, "store"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [{"type": "mcp", "server_url": "http://localhost"}]}, "tools[0].type"),
        ({"tools": [WEATHER | {"name": "a b"}]}, "tools"),
        ({"tools": [WEATHER | {"parameters": {"type": 7}}]}, "tools"),
        ({"reasoning": {"effort": "high"}}, "reasoning.effort"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "input[0].id"),
        ({"input": [{"type": "computer_call"}]}, "input[0].type"),
        ({"text": {"formt": {}}}, "text.formt"),
        ({"input": [{"role": "user"}]}, "input[0].content"),
        ({"input": 7}, "input"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"limits": {"max_iterations": -1}}, "limits"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"conversation": "c" * 201}, "conversation"),
        ({"stram": True}, "stram"),
    ],
)
def test_a_parameter_that_cannot_be_honoured_is_named(shop, given, param):
    server = shop(["unused"])
    reply = server.raw().post("/v1/responses", json={"input": "Hi"} | given)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert server.model.requests == []
