"""What clients really send to a paused run. It must reach the right run, and nothing is lost."""

import base64
import time

import openai
import pydantic
import pytest

from hercules_trio import Account, AgentConfig, http
from tests.support.attachments import png
from tests.support.openai_chats import (
    FLAT_WEATHER,
    LOOKUP,
    REFUND,
    SIZE,
    approve,
    system,
    transcript,
    user,
)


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
    assert client.responses.create(input="L", **common, max_tool_calls=999).output_text == "Done."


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
