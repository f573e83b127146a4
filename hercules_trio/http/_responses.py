"""OpenAI's Responses API, with the agent as the model.

A client may resume a stream `starting_after` an event's `sequence_number`, from any replica. The
text then comes in other pieces, so the numbers cannot count deltas. They count characters: a delta
adds its length, and any other event adds one. Text that was withdrawn is not in the store, so it
counts as a fixed length, whatever was sent of it.
"""

import re
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct, field

from .. import Deny
from ._access import Refusal, bad_request, unsupported
from ._following import FinishedCall, Outcome, Renderer, ShownCall, as_json, pause_text
from ._openai import (
    IGNORED,
    MODEL_SETTINGS,
    Format,
    Settings,
    about_run,
    error_body,
    without_settings,
)
from ._stored import CallKind, Response, split_call_id
from ._turn import (
    OWN_CALL,
    Decision,
    Turn,
    checked_id,
    converted,
    read_messages,
    read_tools,
    without_nulls,
)

# Items of the input, each with its index there.
_Numbered = list[tuple[int, dict[str, Any]]]

_WITHDRAWN_CHARS = 2**20

_FIXED = MODEL_SETTINGS | dict.fromkeys(("prompt", "context_management"), ())
# The agent's own `compaction` takes the place of truncation.
_IGNORED = IGNORED | {"truncation"}
# A client sends these back as it got them, and they have nothing for a model to read.
_SKIPPED_ITEMS = ("reasoning", "mcp_list_tools")
_CALLS = ("function_call", "mcp_call", "mcp_approval_request")
# The id of an output item, which has that of its response.
_ITEM_ID = re.compile("(?:msg|fc|mcp)_([0-9a-f]{40}(?:-[0-9]{1,6})?)_[0-9]+")

# The fields that a response must have, with their values unless the request has others.
_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("previous_response_id", "instructions", "reasoning", "max_output_tokens")),
    **dict.fromkeys(("max_tool_calls", "safety_identifier", "prompt_cache_key")),
    **{name: values[0] for name, values in MODEL_SETTINGS.items()},
    "object": "response",
    "tools": [],
    "tool_choice": "auto",
    "truncation": "disabled",
    "text": {"format": {"type": "text"}},
    "store": True,
    "background": False,
    "service_tier": "default",
    "metadata": {},
}


class _Text(Struct, forbid_unknown_fields=True):
    format: dict[str, Any] = field(default_factory=dict)
    verbosity: str = "medium"


class _Conversation(Struct):
    id: str


class _Body(Settings, kw_only=True):
    input: str | list[dict[str, Any]]
    instructions: str | None = None
    previous_response_id: str | None = None
    conversation: str | _Conversation | None = None
    background: bool = False
    store: bool = True
    include: list[str] = field(default_factory=list)
    reasoning: dict[str, Any] = field(default_factory=dict)
    text: dict[str, Any] = field(default_factory=dict)
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_tool_calls: Annotated[int, Meta(ge=0, le=10**15)] | None = None


class _MessageItem(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[dict[str, Any]] | None = None


class _CallItem(Struct):
    call_id: str
    name: str
    arguments: str


class _OutputItem(Struct):
    call_id: str
    output: str | list[dict[str, Any]] = ""


class _OwnCallItem(Struct):
    name: str
    arguments: str
    output: str | None = None
    error: str | None = None


class _ApprovalRequestItem(Struct):
    id: str
    name: str
    arguments: str


class _ApprovalItem(Struct):
    approval_request_id: str
    approve: bool
    reason: str | None = None


def read(given: dict[str, Any], model: str) -> tuple[Turn, Renderer]:
    body = converted(without_settings(given, _FIXED, _IGNORED), _Body)
    text = converted(body.text, _Text, "text")
    _refuse_unsupported(body, text)
    named = (
        body.conversation.id if isinstance(body.conversation, _Conversation) else body.conversation
    )
    conversation = None if named is None else checked_id(named, "conversation")
    if conversation is not None and body.previous_response_id is not None:
        raise bad_request("give `previous_response_id` or `conversation`, not both", "conversation")

    listed = (
        [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    )
    numbered, previous = list(enumerate(listed)), body.previous_response_id
    has_history = conversation is None and previous is None
    if has_history and any(map(_is_reference, listed)):
        has_history, (previous, numbered) = False, _after_last_reply(numbered)
    items, approvals = _as_chat_messages(numbered)
    messages, decisions = read_messages(items, "input", has_history=has_history)
    form = without_nulls(text.format)
    turn = Turn(
        messages=messages,
        decisions=decisions | approvals,
        previous=previous,
        conversation=conversation,
        instructions=body.instructions or None,
        tools=read_tools(body.functions(is_nested=False)),
        allows_tools=body.allows_tools(),
        schema=converted(form, Format, "text.format").output_schema("text.format"),
        ceiling=body.ceiling(body.max_tool_calls),
        max_output_tokens=body.max_output_tokens,
        user=body.safety_identifier or body.user,
        outlasts_client=body.background,
    )
    echoed = "previous_response_id", "background", "tool_choice", "safety_identifier"
    turn.echo = {
        it: given[it] for it in (*echoed, "max_output_tokens", "max_tool_calls") if it in given
    }
    if body.metadata:
        turn.echo["metadata"] = without_nulls(body.metadata)
    if body.tools:
        blank = dict.fromkeys(("description", "parameters", "strict"))
        turn.echo["tools"] = [blank | tool for tool in body.tools]
    if turn.schema is not None:
        blank = {"description": None, "strict": False} if form["type"] == "json_schema" else {}
        turn.echo["text"] = {"format": blank | form}
    if conversation is not None:
        turn.echo["conversation"] = {"id": conversation}
    # Instructions may hold text that a hook has to mask, so they are echoed now and not saved.
    echo = turn.echo | {"instructions": body.instructions}
    return turn, ResponseRenderer(model, is_streamed=body.stream, echo=echo)


def _refuse_unsupported(body: _Body, text: _Text) -> None:
    if not body.store:
        raise unsupported("store", "every run is stored. DELETE the response to erase it")
    if any("logprobs" in name for name in body.include):
        raise unsupported("include", "the server has no log probabilities")
    if body.reasoning.get("effort") is not None:
        raise unsupported("reasoning.effort", "the server's configuration decides this")
    if text.verbosity != "medium":
        raise unsupported("text.verbosity", "the server's configuration decides this")


def _is_reference(item: dict[str, Any]) -> bool:
    """The API lets a reference leave out its type."""
    kind = item.get("type")
    return kind == "item_reference" or (kind is None and "id" in item and "role" not in item)


def _after_last_reply(items: _Numbered) -> tuple[str, _Numbered]:
    """Read a history that has references in place of our replies, as Vercel's AI SDK sends it.

    The store has that history, so this is the same as following the response of the last reply.
    Return that response's id, and the history's instructions along with what comes after the reply.
    """
    index, last = next(
        (index, item)
        for index, item in reversed(items)
        if _is_reference(item) or item.get("role") == "assistant" or item.get("type") in _CALLS
    )
    if found := _ITEM_ID.fullmatch(str(last.get("id"))):
        previous: str | None = f"resp_{found[1]}"
    else:
        _, previous = split_call_id(str(last.get("call_id") or last.get("id")))
    if previous is None:
        reason = "a history with references must have an item of this server's as its last reply"
        raise unsupported(f"input[{index}].id", reason)
    system = [it for it in items[:index] if it[1].get("role") in ("system", "developer")]
    return previous, system + items[index + 1 :]


def _as_chat_messages(
    items: _Numbered,
) -> tuple[list[dict[str, Any]], dict[str, Decision]]:
    """Convert the input to the form of Chat Completions. Also return the approvals that end it."""
    messages: list[dict[str, Any]] = []
    approvals: dict[str, Decision] = {}
    # The calls of ours by their ids, each with the list that it is in.
    ours: dict[str, tuple[list[object], object]] = {}
    asked: list[str] = []

    def assistant() -> dict[str, Any]:
        """The items of one response make one message, so that results can follow its calls."""
        approvals.clear()
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "tool_calls": []})
            # The chat has gone on, so someone else has decided these.
            while asked:
                remove_call(asked.pop())
        return messages[-1]

    def add_call(call_id: str, name: str, arguments: str) -> None:
        """Each response repeats the calls that still wait, and the model needs each only once."""
        remove_call(call_id)
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        (calls := assistant()["tool_calls"]).append(call)
        if split_call_id(call_id)[1]:
            ours[call_id] = calls, call

    def remove_call(call_id: str) -> None:
        if found := ours.pop(call_id, None):
            found[0].remove(found[1])

    for index, item in items:
        kind, where = item.get("type") or "message", f"input[{index}]"
        if kind == "message":
            message = converted(item, _MessageItem, where)
            if message.role != "assistant":
                if message.content is None:
                    raise bad_request(f"`{where}.content` is missing", f"{where}.content")
                messages.append({"role": message.role, "content": message.content})
            elif isinstance(message.content, str):
                assistant()["content"].append({"type": "text", "text": message.content})
            else:
                assistant()["content"] += message.content or ()
        elif kind == "function_call":
            call = converted(item, _CallItem, where)
            add_call(call.call_id, call.name, call.arguments)
        elif kind == "function_call_output":
            result = converted(item, _OutputItem, where)
            messages.append(
                {"role": "tool", "tool_call_id": result.call_id, "content": result.output}
            )
        elif kind == "mcp_call":
            own = converted(item, _OwnCallItem, where)
            add_call(call_id := f"{OWN_CALL}{index}", own.name, own.arguments)
            messages.append(
                {"role": "tool", "tool_call_id": call_id, "content": own.output or own.error or ""}
            )
            # The model went on after this result, so it is no answer of the client's.
            assistant()
        elif kind == "mcp_approval_response":
            approval = converted(item, _ApprovalItem, where)
            is_explained = approval.reason and not approval.approve
            decision = Deny(approval.reason or "") if is_explained else approval.approve
            approvals[approval.approval_request_id] = decision
            remove_call(approval.approval_request_id)
        elif kind == "mcp_approval_request":
            # Until it is decided, this is a call without a result, and its id names its run.
            request = converted(item, _ApprovalRequestItem, where)
            add_call(request.id, request.name, request.arguments)
            asked.append(request.id)
        elif kind not in _SKIPPED_ITEMS:
            raise unsupported(f"{where}.type", f"the server cannot read {str(kind)[:80]!r} items")
    return messages, approvals


class ResponseRenderer(Renderer):
    """Writes a response object, and the events that build it up.

    Args:
        echo: The request's own fields. Without it, those that were saved are used.
        starting_after: Leave out the events up to this number, for a client that has had them.
    """

    def __init__(
        self,
        model: str,
        *,
        is_streamed: bool,
        echo: dict[str, Any] | None = None,
        starting_after: int = -1,
    ) -> None:
        super().__init__(is_streamed=is_streamed)
        self._model, self._echo, self._starting_after = model, echo, starting_after
        self._number = -1
        # The items that have been kept, and the index of the next item in the stream. Ids
        # also count the items that were left out, so that they are the same for every reader.
        self._output: list[dict[str, Any]] = []
        self._index = self._left_out = 0
        # The text of the open message, and the number of the event before its first delta.
        self._writing: list[str] | None = None
        self._text_start = 0

    def begin(self, response: Response) -> None:
        saved = response.note.echo if response.note else {}
        echo = {
            name: value for name, value in saved.items() if name in (*_DEFAULTS, "conversation")
        }
        head = {"id": response.id, "created_at": int(response.created_at), "model": self._model}
        self._run_id, self._is_typed = response.run_id, response.is_typed
        self._head: dict[str, Any] = _DEFAULTS | (self._echo or echo) | head
        # Only a stream that is meant to be resumed needs an item for text that nobody has seen.
        self._may_be_resumed = self._head["background"] or self._echo is None
        if self.is_streamed:
            body = self._body(Outcome(status="running"), "in_progress")
            self._send("response.created", response=body)
            self._send("response.in_progress", response=body)

    def add_text(self, text: str) -> None:
        self._open_message().append(text)
        self._number += len(text)
        if self.is_streamed and (unseen := self._number - self._starting_after) > 0:
            delta = {"delta": text[-unseen:], "logprobs": []}
            self._send_numbered("response.output_text.delta", self._part() | delta)

    def withdraw_text(self) -> None:
        if self._writing is None and not self._may_be_resumed:
            # These are the two events that would open the item, and the three that would close it.
            self._number += 2 + _WITHDRAWN_CHARS + 3
            self._left_out += 1
            return
        self._open_message()
        self._number = max(self._number, self._text_start + _WITHDRAWN_CHARS)
        self._close_message("incomplete")

    def end_text(self, *, has_failed: bool) -> None:
        if self._writing is not None:
            self._output.append(self._close_message("completed"))

    def add_call(self, call: FinishedCall) -> None:
        item = self._item_of_agent("mcp_call", self._item_id("mcp"), call.name, call.arguments)
        self._send_call(item)
        status = "failed" if call.is_error else "completed"
        self._send(f"response.mcp_call.{status}", item_id=item["id"], output_index=self._index)
        output, error = (None, call.output) if call.is_error else (call.output, None)
        self._keep(item | {"status": status, "output": output, "error": error})

    def end(self, outcome: Outcome) -> dict[str, Any]:
        if outcome.status == "running":
            return self._body(outcome, "in_progress")
        notice = pause_text(self._run_id, outcome.calls, get_args(CallKind))
        if notice and self._is_typed:
            self._add_refusal(notice)
        elif text := outcome.text or notice:
            self.add_text(text)
            self.end_text(has_failed=False)
        shown = [it for it in outcome.calls if it.kind == "approval" or it.may_decide]
        for call in shown:
            if call.kind != "question":
                self._add_pending(call)
        status: str = outcome.status
        if status == "paused":
            status = "completed" if shown else "incomplete"
        body = self._body(outcome, status)
        # The API has no event for a cancelled response. A client must get this one in any case.
        self._number = max(self._number, self._starting_after)
        self._send(f"response.{'incomplete' if status == 'cancelled' else status}", response=body)
        if self.is_streamed:
            self.frames.append(b"data: [DONE]\n\n")
        return body

    def fail(self, refusal: Refusal) -> None:
        """The event repeats the last number, so that resuming after it misses nothing."""
        self._number = max(self._number, self._starting_after)
        fields = {"code": refusal.code, "message": refusal.message, "param": refusal.param}
        self._send_numbered("error", fields | error_body(refusal))

    def _body(self, outcome: Outcome, status: str) -> dict[str, Any]:
        tokens, failure = outcome.tokens, outcome.failure
        usage = {
            "input_tokens": tokens.input,
            "input_tokens_details": {
                "cached_tokens": tokens.cached,
                "cache_write_tokens": tokens.cache_writes,
            },
            "output_tokens": tokens.output,
            "output_tokens_details": {"reasoning_tokens": tokens.reasoning},
            "total_tokens": tokens.input + tokens.output,
        }
        reason = "content_filter" if outcome.reason == "blocked" else outcome.reason
        ended_at = self._head["created_at"] + round(outcome.seconds)
        return self._head | {
            "status": status,
            "completed_at": ended_at if status == "completed" else None,
            "output": self._output,
            "incomplete_details": {"reason": reason} if status == "incomplete" else None,
            "error": failure and {"code": _code_of(failure), "message": failure.message},
            "usage": None if status == "in_progress" else usage,
            "run": about_run(self._run_id, outcome),
        }

    def _open_message(self) -> list[str]:
        if self._writing is None:
            self._send_item("added", self._message("in_progress", []))
            self._send("response.content_part.added", **self._part(), part=_text_part(""))
            self._writing, self._text_start = [], self._number
        return self._writing

    def _close_message(self, status: str) -> dict[str, Any]:
        text, self._writing = "".join(self._writing or ()), None
        self._send("response.output_text.done", **self._part(), text=text, logprobs=[])
        self._send("response.content_part.done", **self._part(), part=_text_part(text))
        self._send_item("done", item := self._message(status, [_text_part(text)]))
        self._index += 1
        return item

    def _add_refusal(self, text: str) -> None:
        """A client would parse any other text as the typed answer."""
        part = {"type": "refusal", "refusal": text}
        self._send_item("added", self._message("in_progress", []))
        self._send("response.content_part.added", **self._part(), part=part | {"refusal": ""})
        self._send("response.refusal.delta", **self._part(), delta=text)
        self._send("response.refusal.done", **self._part(), refusal=text)
        self._send("response.content_part.done", **self._part(), part=part)
        self._keep(self._message("completed", [part]))

    def _add_pending(self, call: ShownCall) -> None:
        if call.kind == "approval":
            item = self._item_of_agent("mcp_approval_request", call.id, call.name, call.arguments)
            item |= {"reason": call.reason} if call.reason else {}
            item |= {"script": call.script} if call.script else {}
            self._send_item("added", item)
        else:
            item = {"type": "function_call", "id": self._item_id("fc"), "call_id": call.id}
            item |= {"name": call.name, "arguments": as_json(call.arguments), "status": "completed"}
            self._send_call(item, name=call.name)
        self._keep(item)

    def _send_call(self, item: dict[str, Any], **more: str) -> None:
        """Open a call's item. Clients expect it to be empty, and its arguments to follow."""
        self._send_item("added", item | {"arguments": "", "status": "in_progress"})
        kind, arguments = f"response.{item['type']}_arguments", item["arguments"]
        where = {"item_id": item["id"], "output_index": self._index}
        self._send(f"{kind}.delta", **where, delta=arguments)
        self._send(f"{kind}.done", **where, **more, arguments=arguments)

    def _keep(self, item: dict[str, Any]) -> None:
        self._send_item("done", item)
        self._output.append(item)
        self._index += 1

    def _item_of_agent(
        self, kind: str, item_id: str, name: str, arguments: dict[str, Any]
    ) -> dict[str, Any]:
        """To a client, the agent's own tools look like those of an MCP server."""
        item = {"type": kind, "id": item_id, "server_label": self._model}
        return item | {"name": name, "arguments": as_json(arguments)}

    def _item_id(self, prefix: str) -> str:
        number = self._index + self._left_out
        return f"{prefix}_{self._head['id'].removeprefix('resp_')}_{number}"

    def _message(self, status: str, content: list[dict[str, Any]]) -> dict[str, Any]:
        item = {"type": "message", "id": self._item_id("msg"), "role": "assistant"}
        return item | {"status": status, "content": content}

    def _part(self) -> dict[str, Any]:
        return {"item_id": self._item_id("msg"), "output_index": self._index, "content_index": 0}

    def _send_item(self, stage: str, item: dict[str, Any]) -> None:
        self._send(f"response.output_item.{stage}", output_index=self._index, item=item)

    def _send(self, kind: str, **fields: Any) -> None:
        self._number += 1
        if self.is_streamed and self._number > self._starting_after:
            self._send_numbered(kind, fields)

    def _send_numbered(self, kind: str, fields: dict[str, Any]) -> None:
        self.send_event({"type": kind, "sequence_number": self._number, **fields}, kind.encode())


def _code_of(failure: Refusal) -> str:
    """A failed response has one of the API's own codes. Its `run.stop_reason` says more."""
    return "invalid_prompt" if failure.status == 400 else "server_error"


def _text_part(text: str) -> dict[str, Any]:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
