"""What clients really send to a paused run. It must reach the right run, and nothing is lost."""

import base64
import time

import openai
import pydantic
import pytest

from hercules_trio import Account, AgentConfig, ModelError, ModelReply, http
from hercules_trio.testing import call
from tests.support.attachments import png

WEATHER = {"type": "function", "function": {"name": "weather"}}
FLAT_WEATHER = {"type": "function", "name": "weather"}
SIZE = call("ask_user", question="Which size?")
LOOKUP = call("lookup", order=7)
REFUND = call("refund", order=7, euros=60)


def transcript(request):
    return " | ".join(message.content for message in request.messages)


def user(text):
    return {"role": "user", "content": text}


def system(text):
    return {"role": "system", "content": text}


def chat(client, *messages, **given):
    completion = client.chat.completions.create(model="agent", messages=list(messages), **given)
    return completion.choices[0].message


def result_for(message, content):
    return {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": content}


def approve(server):
    [run] = [it for it in server.runs() if it.pending]
    decided = {"type": "mcp_approval_response", "approve": True}
    decided["approval_request_id"] = run.pending[0].id
    server.openai("oncall").responses.create(input=[decided], previous_response_id=run.run_id)


def failing_until_the_gate_opens(shop):
    def step(request):
        if not shop.gate.is_set():
            raise ModelError("down", kind="server", retryable=True)
        return transcript(request)

    return step


@pytest.mark.parametrize("asking", [call("weather"), SIZE], ids=["result", "answer"])
@pytest.mark.parametrize("more", [[], [user("Hello?")]], ids=["alone", "with text"])
def test_what_is_sent_again_after_a_failure_repeats_nothing(shop, asking, more):
    def script(it):
        last = failing_until_the_gate_opens(it)
        steps = {1: LOOKUP, 3: asking}
        return [lambda request: steps.get(len(request.messages)) or last(request)]

    server = shop(script)
    client = server.openai()
    asked = chat(client, user("Go."), tools=[WEATHER])
    history = [user("Go."), asked, result_for(asked, "L") if asked.tool_calls else user("L")]
    for _ in range(2):
        with pytest.raises(openai.APIStatusError) as failure:
            chat(client, *history, tools=[WEATHER])
        assert failure.value.status_code == 424
    server.gate.set()
    answer = chat(client, *history, *more, tools=[WEATHER]).content
    assert "8841" in answer and answer.endswith("Hello?" if more else "| L")
    assert len(server.effects) == 1


def test_an_answer_that_is_sent_again_gets_its_response_and_another_begins_anew(shop):
    server = shop([LOOKUP, SIZE, transcript])
    client = server.openai()
    asked = chat(client, user("Go."))
    first = chat(client, user("Go."), asked, user("L"))
    assert (chat(client, user("Go."), asked, user("L")), len(server.runs())) == (first, 1)
    chat(client, user("Go."), asked, user("S"))
    assert len(server.runs()) == 2


def test_equal_chats_each_resume_a_run_of_their_own(shop):
    server = shop([LOOKUP, SIZE, transcript])
    client = server.openai()
    for asked in [chat(client, user("Go.")) for _ in range(2)]:
        chat(client, user("Go."), asked, user("L"))
    assert [it.stop_reason for it in server.runs()] == ["answered"] * 2


def test_the_whole_reply_tells_two_users_runs_apart(shop):
    names = iter(("Ann", "Bob"))
    server = shop([LOOKUP, lambda request: ModelReply(f"Hi {next(names)}.", (SIZE,)), transcript])
    client = server.openai()
    anns, _ = chat(client, user("Go.")), chat(client, user("Go."))
    answer = chat(client, user("Go."), anns, user("L")).content
    assert ("Ann" in answer, "Bob" in answer, len(server.effects)) == (True, False, 2)


def test_a_system_text_that_changes_does_not_lose_the_run(shop):
    server = shop([LOOKUP, SIZE, transcript])
    client = server.openai()
    asked = chat(client, system("It is 9:00."), user("Go."))
    answer = chat(client, system("It is 9:01."), user("Go."), asked, user("L")).content
    assert answer.endswith("| L | It is 9:01.") and len(server.effects) == 1


def test_runs_that_differ_only_in_their_system_text_are_not_mixed_up(shop):
    server = shop([LOOKUP, SIZE, lambda request: request.system.split()[0]])
    client = server.openai()
    for name in ("Ann", "Bob", "Cy"):
        asked = chat(client, system(name), user("Go."))
    assert chat(client, system("Ann"), user("Go."), asked, user("L")).content == "Ann"
    with pytest.raises(openai.ConflictError, match="send `user`"):
        chat(client, system("Dee"), user("Go."), asked, user("L"))
    assert len(server.effects) == 3


def test_runs_that_have_only_asked_need_not_be_told_apart(shop):
    server = shop([lambda it: SIZE if len(it.messages) == 1 else it.system.split()[0]])
    client = server.openai()
    for name in ("Ann", "Bob"):
        asked = chat(client, system(name), user("Go."))
    assert chat(client, system("Cy"), user("Go."), asked, user("L")).content == "Cy"


def test_text_in_place_of_a_tools_result_resumes_the_run(shop):
    server = shop([LOOKUP, call("weather"), transcript])
    client = server.openai()
    asked = chat(client, user("Go."), tools=[WEATHER])
    answer = chat(client, user("Go."), asked, user("Never mind."), tools=[WEATHER]).content
    assert "gave no result" in answer and answer.endswith("| Never mind.")
    assert len(server.effects) == len(server.runs()) == 1


@pytest.mark.parametrize("text", ["This one.", ""])
def test_a_question_can_be_answered_with_a_picture(shop, text):
    server = shop([SIZE, transcript])
    client = server.openai()
    client.responses.create(input="Go.", conversation="c")
    url = f"data:image/png;base64,{base64.b64encode(png(1, 1)).decode()}"
    parts = [{"type": "input_text", "text": text}, {"type": "input_image", "image_url": url}]
    answer = client.responses.create(input=[user(parts)], conversation="c").output_text
    assert (text or "has sent files") in answer
    assert [it.media_type for it in server.model.requests[-1].messages[-1].attachments] == [
        "image/png"
    ]


def test_later_turns_know_how_a_run_that_waited_for_an_operator_ended(shop):
    def script(request):
        last = request.messages[-1].content
        return {"Refund.": REFUND, "refunded": "Paid 60."}.get(last) or transcript(request)

    server = shop([script])
    client = server.openai()
    history = [user("Refund."), chat(client, user("Refund."), user="u-1")]
    approve(server)
    for text in ("Well?", "Really?"):
        history += [user(text), answer := chat(client, *history, user(text), user="u-1")]
        assert "Paid 60." in answer.content.split("Well?")[0]
    # Another user has got the model to write the same notice.
    assert "Paid" not in chat(client, *history[:3], user="u-2").content


def test_a_message_is_marked_if_the_user_may_not_have_seen_the_question(shop):
    server = shop([REFUND, SIZE, transcript])
    client = server.openai("guest")
    client.responses.create(input="Refund.", conversation="c")
    approve(server)
    answer = client.responses.create(input="Any news?", conversation="c").output_text
    assert answer.endswith("may not have seen the question, and wrote this.]\nAny news?")


@pytest.mark.parametrize("how", ["previous_response_id", "conversation"])
@pytest.mark.parametrize("asking", [SIZE, REFUND], ids=["question", "approval"])
def test_a_message_after_a_pause_has_expired_is_a_new_turn(shop, how, asking):
    def script(request):
        return asking if len(request.messages) == 1 else transcript(request)

    server = shop([script], agent={"config": AgentConfig(pause_timeout_seconds=0.2)})
    client, follows = server.openai(), {"conversation": "c"} if how == "conversation" else {}
    first = client.responses.create(input="Go.", **follows)
    time.sleep(0.3)
    later = client.responses.create(input="I am back.", **follows or {how: first.id})
    assert later.output_text.endswith("| I am back.") and not server.effects


def test_a_response_that_has_been_answered_cannot_be_followed_again(shop):
    client = shop([SIZE, "Done."]).openai()
    first = client.responses.create(input="Go.")
    second = client.responses.create(input="L", previous_response_id=first.id)
    assert client.responses.create(input="L", previous_response_id=first.id).id == second.id
    with pytest.raises(openai.ConflictError, match=f"follow {second.id}"):
        client.responses.create(input="S", previous_response_id=first.id)


@pytest.mark.parametrize(
    ("given", "param"),
    [
        ({"tool_choice": "none"}, "tool_choice"),
        ({"max_output_tokens": 20}, "max_output_tokens"),
        ({"max_tool_calls": 1}, "max_tool_calls"),
        ({"tools": [FLAT_WEATHER]}, "tools"),
    ],
)
def test_a_setting_that_a_paused_run_cannot_take_is_named(shop, given, param):
    client, common = shop([SIZE, "Done."]).openai(), {"conversation": "c", "max_output_tokens": 99}
    client.responses.create(input="Go.", **common)
    with pytest.raises(openai.BadRequestError) as refusal:
        client.responses.create(input="L", **common | given)
    assert refusal.value.param == param
    assert client.responses.create(input="L", **common).output_text == "Done."


def test_only_new_instructions_reach_a_paused_run(shop):
    client = shop([SIZE, transcript]).openai()
    common = {"conversation": "c", "instructions": "Be brief."}
    client.responses.create(input=[system("Be kind."), user("Go.")], **common)
    said = [{"role": "developer", "content": "Use French."}, user("L")]
    assert client.responses.create(input=said, **common).output_text.endswith("| L | Use French.")


def test_an_answer_does_not_lift_the_cap_that_its_run_began_with(shop):
    caps = iter((3000, 10**6))

    def authenticate(request):
        return http.Caller("ann", accounts=[Account("ann", max_total_tokens=next(caps))])

    client = shop([SIZE, "Done."], authenticate=authenticate).openai()
    assert client.responses.create(input="Go.", conversation="c").output_text == "Which size?"
    later = client.responses.create(input="L " * 5000, conversation="c")
    assert later.incomplete_details.reason == "account_exhausted"


class Order(pydantic.BaseModel):
    size: str


def test_a_question_is_not_parsed_as_the_typed_answer(shop):
    server = shop([LOOKUP, SIZE, '{"size": "L"}'])
    client = server.openai()

    def parse(*messages):
        given = {"model": "agent", "messages": list(messages), "response_format": Order}
        return client.chat.completions.parse(**given).choices[0].message

    asked = parse(user("Go."))
    assert (asked.parsed, asked.refusal) == (None, "Which size?")
    assert parse(user("Go."), asked, user("L")).parsed == Order(size="L")

    with client.responses.stream(model="agent", input="Go.", text_format=Order) as stream:
        first = stream.get_final_response()
    assert (first.output_parsed, first.output[0].content[0].refusal) == (None, "Which size?")
    second = client.responses.parse(input="L", previous_response_id=first.id, text_format=Order)
    assert (second.output_parsed, len(server.effects)) == (Order(size="L"), 2)
