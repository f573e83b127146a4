"""OpenAI's Chat Completions API, for clients that keep their own history.

The protocol has no approvals, so a run that needs one says in its text that it waits for an
operator. Nor can it take text back, so a stream ends with an error if a model fails in mid-text.
"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from ._access import Refusal
from ._following import Outcome, Renderer, as_json, pause_text
from ._openai import (
    IGNORED,
    MODEL_SETTINGS,
    Format,
    Settings,
    about_run,
    error_body,
    without_settings,
)
from ._stored import Response
from ._turn import Turn, converted, read_messages, read_tools, without_nulls

_FIXED = MODEL_SETTINGS | {
    "n": (1,),
    "logprobs": (False,),
    "logit_bias": ({},),
    "stop": ([], ""),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    **dict.fromkeys(("seed", "reasoning_effort", "audio", "web_search_options"), ()),
    **dict.fromkeys(("functions", "function_call"), ()),
}
# Here `store` is about OpenAI's own evaluations, and is false by default.
_IGNORED = IGNORED | {"store", "prediction"}


class _Message(Struct, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None
    tool_call_id: str
    refusal: str | None = None
    tool_calls: list[dict[str, Any]] | None = None


class _Body(Settings, kw_only=True):
    messages: list[dict[str, Any]]
    response_format: dict[str, Any] = field(default_factory=dict)
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None


def read(given: dict[str, Any], model: str) -> tuple[Turn, Renderer]:
    body = converted(without_settings(given, _FIXED, _IGNORED), _Body)
    items = [{"content": None, "tool_call_id": "", **without_nulls(item)} for item in body.messages]
    items = msgspec.to_builtins(converted(items, list[_Message], "messages"))
    messages, decisions = read_messages(items, "messages", has_history=True)
    nested = body.response_format.get("json_schema")
    form = (nested if isinstance(nested, dict) else {}) | without_nulls(body.response_format)
    turn = Turn(
        messages=messages,
        decisions=decisions,
        tools=read_tools(body.functions(is_nested=True)),
        allows_tools=body.allows_tools(),
        schema=converted(form, Format, "response_format").output_schema("response_format"),
        ceiling=body.ceiling(),
        max_output_tokens=body.max_completion_tokens or body.max_tokens,
        user=body.safety_identifier or body.user,
    )
    has_usage = bool(body.stream_options.get("include_usage"))
    return turn, _Renderer(model, is_streamed=body.stream, has_usage=has_usage)


class _Renderer(Renderer):
    """A completion has one text, so the replies of a run are joined by blank lines."""

    def __init__(self, model: str, *, is_streamed: bool, has_usage: bool) -> None:
        super().__init__(is_streamed=is_streamed)
        self._model, self._has_usage = model, has_usage
        self._replies: list[str] = []
        self._writing: list[str] = []
        # What the client has been sent of this reply, if that has been withdrawn since.
        self._withdrawn: str | None = None
        self._has_streamed = self._is_spoilt = False

    def begin(self, response: Response) -> None:
        self._run_id, self._is_typed = response.run_id, response.is_typed
        self._head = {"id": response.id, "created": int(response.created_at), "model": self._model}
        self._send_chunk({"role": "assistant", "content": ""})

    def add_text(self, text: str) -> None:
        if self._is_spoilt:
            return self._fail_in_mid_text()
        if self._withdrawn is None:
            self._send_text(text, is_first=not self._writing)
        self._writing.append(text)

    def withdraw_text(self) -> None:
        if self.is_streamed and self._writing and self._withdrawn is None:
            self._withdrawn = "".join(self._writing)
        self._writing = []

    def end_text(self, *, has_failed: bool) -> None:
        text, sent = "".join(self._writing), self._withdrawn
        self._writing, self._withdrawn = [], None
        if text:
            self._replies.append(text)
        if sent is not None and has_failed:
            self._is_spoilt = True
        elif sent is not None:
            # The runtime has tidied the reply, and what the client has is probably still right.
            rest = text.strip().removeprefix(sent.strip())
            self._send_text(rest, is_first=rest == text.strip())

    def end(self, outcome: Outcome) -> dict[str, Any]:
        failure = outcome.failure
        if outcome.status == "cancelled":
            failure = Refusal(409, "cancelled", "the request was cancelled")
        if failure and not self.is_streamed:
            raise failure
        if failure:
            self.fail(failure)
            return {}
        # Text that a limit has cut off is only unfinished, which the reason "length" says.
        if self._is_spoilt and (outcome.is_answered or outcome.status == "paused"):
            self._fail_in_mid_text()
            return {}

        notice = pause_text(self._run_id, outcome.calls, ("function", "question"))
        # A client would parse any text but a refusal as the typed answer.
        last, refusal = (outcome.text, notice) if self._is_typed else (outcome.text or notice, "")
        if refusal:
            self._send_chunk({"refusal": refusal})
        self._send_text(last, is_first=True)
        content = "\n\n".join(filter(None, (*self._replies, last)))
        calls = [
            {"id": it.id, "type": "function", "function": _function(it.name, it.arguments)}
            for it in outcome.calls
            if it.kind == "function"
        ]
        reason = "tool_calls" if calls else "stop"
        if outcome.status == "incomplete":
            reason = "content_filter" if outcome.reason == "blocked" else "length"
        about = {"run": about_run(self._run_id, outcome)}
        if calls:
            self._send_chunk({"tool_calls": [{"index": n, **it} for n, it in enumerate(calls)]})
        self._send_chunk({}, reason, about)
        if self.is_streamed:
            if self._has_usage:
                chunk = {"object": "chat.completion.chunk", "choices": [], "usage": _usage(outcome)}
                self.send_event(self._head | chunk)
            self.frames.append(b"data: [DONE]\n\n")

        message: dict[str, Any] = {"role": "assistant", "content": content, "refusal": None}
        if refusal:
            message |= {"content": None, "refusal": refusal}
        if calls:
            message |= {"content": content or None, "tool_calls": calls}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": reason}
        whole = {"object": "chat.completion", "choices": [choice], "usage": _usage(outcome)}
        return self._head | whole | about

    def fail(self, refusal: Refusal) -> None:
        if not self.is_over:
            self.send_event(error_body(refusal))
        self.is_over = True

    def _fail_in_mid_text(self) -> None:
        message = "the model failed in the middle of its text, which cannot be taken back"
        self.fail(Refusal(502, "model_error", message))

    def _send_text(self, text: str, *, is_first: bool) -> None:
        if text:
            self._send_chunk(
                {"content": f"\n\n{text}" if is_first and self._has_streamed else text}
            )
            self._has_streamed = True

    def _send_chunk(
        self, delta: dict[str, Any], reason: str | None = None, more: dict[str, Any] | None = None
    ) -> None:
        if self.is_streamed:
            choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}
            chunk = {"object": "chat.completion.chunk", "choices": [choice]}
            self.send_event(self._head | chunk | (more or {}))


def _function(name: str, arguments: dict[str, Any]) -> dict[str, str]:
    return {"name": name, "arguments": as_json(arguments)}


def _usage(outcome: Outcome) -> dict[str, Any]:
    tokens = outcome.tokens
    return {
        "prompt_tokens": tokens.input,
        "completion_tokens": tokens.output,
        "total_tokens": tokens.input + tokens.output,
        "prompt_tokens_details": {"cached_tokens": tokens.cached},
        "completion_tokens_details": {"reasoning_tokens": tokens.reasoning},
    }
