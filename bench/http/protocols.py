"""For each protocol, how a client writes a request and finds the text in its reply."""

import uuid
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import urlencode

import msgspec

Messages = list[dict[str, str]]
_Json = dict[str, Any]


class Protocol(NamedTuple):
    path: str
    # Takes the messages, and whether to stream the reply.
    body: Callable[[Messages, bool], _Json]
    # The text that an event adds to the answer, and whether it says that the run has succeeded.
    delta: Callable[[_Json], str | None]
    is_success: Callable[[_Json], bool]
    # The text of a reply that is not streamed. It is None if the protocol always streams.
    whole: Callable[[_Json], str] | None
    is_form: bool = False
    # Whether the server gives the model the history that the client sends.
    takes_history: bool = True

    def encode(self, messages: Messages, stream: bool) -> tuple[str, bytes]:
        """Return the content type and the body of a request."""
        body = self.body(messages, stream)
        if self.is_form:
            return "application/x-www-form-urlencoded", urlencode(body).encode()
        return "application/json", msgspec.json.encode(body)


def _run_input(messages: Messages, stream: bool) -> _Json:
    """Each request has a new thread."""
    numbered = [{"id": f"m{number}", **message} for number, message in enumerate(messages)]
    ids = {"threadId": uuid.uuid4().hex, "runId": uuid.uuid4().hex}
    empty = {"state": {}, "tools": [], "context": [], "forwardedProps": {}}
    return ids | empty | {"messages": numbered}


def _field_of(kind: str, field: str, tag: str = "type") -> Callable[[_Json], str | None]:
    return lambda event: event.get(field) if event.get(tag) == kind else None


def _choice(chunk: _Json) -> _Json:
    return next(iter(chunk.get("choices", ())), {})


CHAT = Protocol(
    "/v1/chat/completions",
    body=lambda messages, stream: {"model": "agent", "messages": messages, "stream": stream},
    delta=lambda chunk: _choice(chunk).get("delta", {}).get("content"),
    is_success=lambda chunk: _choice(chunk).get("finish_reason") == "stop",
    whole=lambda reply: _choice(reply)["message"]["content"],
)
RESPONSES = Protocol(
    "/v1/responses",
    body=lambda messages, stream: {"model": "agent", "input": messages, "stream": stream},
    delta=_field_of("response.output_text.delta", "delta"),
    is_success=lambda event: event["type"] == "response.completed",
    whole=lambda reply: reply["output"][-1]["content"][0]["text"],
)
AG_UI = Protocol(
    "/ag-ui",
    body=_run_input,
    delta=_field_of("TEXT_MESSAGE_CONTENT", "delta"),
    is_success=lambda event: event["type"] == "RUN_FINISHED",
    whole=None,
)
# agno reads only the last message, and takes any history from its database.
AGNO_AG_UI = AG_UI._replace(path="/agui", takes_history=False)
AGNO_RUNS = Protocol(
    "/agents/bench/runs",
    body=lambda messages, stream: {"message": messages[-1]["content"], "stream": stream},
    delta=_field_of("RunContent", "content", tag="event"),
    is_success=lambda event: event["event"] == "RunCompleted",
    whole=lambda reply: reply["content"],
    is_form=True,
    takes_history=False,
)
