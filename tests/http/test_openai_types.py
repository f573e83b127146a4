"""Every body and event is valid by the types of the `openai` package, which by default checks none.

There is one exception. A response's `incomplete_details.reason` names the limit that has run out,
and OpenAI's list of reasons has no word for most of ours. Open Responses allows any text there.
"""

import json

import pytest
from openai.types import Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from hercules_trio import ModelError, ModelReply
from hercules_trio.testing import call

FUNCTION = {"name": "weather", "parameters": {"type": "object"}}
SCHEMA = {"name": "verdict", "schema": {"type": "object"}}
LOOKUP = call("lookup", order=7)
EVENT = TypeAdapter(ResponseStreamEvent)


def failing(kind):
    def step(request):
        request.on_text("Half")
        raise ModelError("down", kind=kind)

    return step


# For each way that a response can end: the script, and the response's status.
CASES = {
    "text": ([ModelReply("Let me look.", (LOOKUP, call("lookup", order="x"))), "Hi."], "completed"),
    "function": ([call("weather")], "completed"),
    "approval": ([call("refund", order=7, euros=60)], "completed"),
    "question": ([call("ask_user", question="Which?")], "completed"),
    "typed": (['{"stars": 4}'], "completed"),
    "limit": ([LOOKUP], "incomplete"),
    "failure": ([failing("server")], "failed"),
    "overflow": ([failing("context_overflow")], "failed"),
}


def events_in(reply):
    lines = reply.raise_for_status().text.split("\n")
    return [json.loads(it[6:]) for it in lines if it.startswith("data: {")]


def with_listed_reason(response):
    details = response["incomplete_details"]
    return response | {"incomplete_details": details and {"reason": "max_output_tokens"}}


def check_response(response):
    Response.model_validate(with_listed_reason(response), strict=True)


def check_event(event):
    if "response" in event:
        event = event | {"response": with_listed_reason(event["response"])}
    EVENT.validate_python(event, strict=True)


@pytest.mark.parametrize("case", CASES)
def test_responses(shop, case):
    script, status = CASES[case]
    server = shop(script)
    given = {"input": "Hi", "tools": [{"type": "function", **FUNCTION}], "stream": True}
    given |= {"text": {"format": {"type": "json_schema", **SCHEMA}}} if case == "typed" else {}
    for key in ("guest", "oncall"):
        client = server.raw(key)
        events = events_in(client.post("/v1/responses", json=given | {"conversation": key}))
        path = f"/v1/responses/{events[0]['response']['id']}"
        assert events[-1]["type"] == f"response.{status}"
        for event in events + events_in(client.get(path, params={"stream": True})):
            check_event(event)
        check_response(client.get(path).json())


def test_a_response_in_progress_and_a_cancelled_one(shop):
    client = shop([call("slow")]).raw()
    begun = client.post("/v1/responses", json={"input": "Hi", "background": True}).json()
    ended = client.post(f"/v1/responses/{begun['id']}/cancel").json()
    assert (begun["status"], ended["status"]) == ("in_progress", "cancelled")
    check_response(begun)
    check_response(ended)
    for event in events_in(client.get(f"/v1/responses/{begun['id']}", params={"stream": True})):
        check_event(event)


def test_a_call_opens_empty_and_its_arguments_follow(shop):
    """pydantic-ai, for one, fails on an item that opens with its arguments."""
    given = {"input": "Hi", "tools": [{"type": "function", **FUNCTION}], "stream": True}
    client = shop([LOOKUP, call("weather")]).raw("oncall")
    events = events_in(client.post("/v1/responses", json=given))
    opened = [it["item"]["arguments"] for it in events if it["type"].endswith("item.added")]
    deltas = [it["delta"] for it in events if it["type"].endswith("arguments.delta")]
    assert (opened, deltas) == (["", ""], ['{"order":7}', "{}"])


@pytest.mark.parametrize("case", [name for name in CASES if CASES[name][1] != "failed"])
def test_chat_completions(shop, case):
    client = shop(CASES[case][0]).raw()
    given = {"messages": [{"role": "user", "content": "Hi"}]}
    given |= {"tools": [{"type": "function", "function": FUNCTION}]}
    if case == "typed":
        given["response_format"] = {"type": "json_schema", "json_schema": SCHEMA}
    whole = client.post("/v1/chat/completions", json=given).json()
    [choice] = ChatCompletion.model_validate(whole, strict=True).choices
    given |= {"stream": True, "stream_options": {"include_usage": True}}
    events = events_in(client.post("/v1/chat/completions", json=given))
    *_, last, usage = (ChatCompletionChunk.model_validate(it, strict=True) for it in events)
    assert (last.choices[0].finish_reason, usage.choices) == (choice.finish_reason, [])


def test_models(shop):
    [model] = shop(["unused"]).raw().get("/v1/models").json()["data"]
    assert Model.model_validate(model, strict=True).object == "model"
