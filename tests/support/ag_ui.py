"""The parts of AG-UI's requests, for the tests with npm's client and for those without."""

import json

WEATHER = {"name": "weather", "description": "Look outside.", "parameters": {"type": "object"}}


def user(content, name=None):
    """A message whose id is its content, unless it is given a name."""
    return {"id": name or content, "role": "user", "content": content}


def result(call_id, content, **more):
    return {"id": f"to-{call_id}", "role": "tool", "toolCallId": call_id, "content": content} | more


def resolved(interrupt, payload=None):
    entry = {"interruptId": interrupt["id"], "status": "resolved"}
    return entry if payload is None else entry | {"payload": payload}


def cancelled(interrupt):
    return {"interruptId": interrupt["id"], "status": "cancelled"}


def text_of(events):
    return "".join(it["delta"] for it in events if it["type"] == "TEXT_MESSAGE_CONTENT")


def events_in(reply):
    assert reply.status_code == 200, reply.text
    return [json.loads(it[6:]) for it in reply.text.split("\n") if it.startswith("data: ")]


def transcript(request):
    """A model step that repeats every message which has any text."""
    return " | ".join(message.content for message in request.messages if message.content)
