"""AG-UI 1.0. A thread is a conversation, and its runs go on if the client leaves.

A client sends all of a thread's messages each time, but the store has the real transcript, with the
calls that the client is not shown. So only the messages that are new are read. A request with
nothing new attaches to the thread's latest run, whatever its `runId`: a client that reconnects
makes up a new one.
"""

from functools import partial
from typing import Any, Literal

from msgspec import Struct, field

from .. import Answer, BoundedExecutionOptions, Deny
from ._access import Caller, Refusal, bad_request, unsupported
from ._following import (
    WAITS_FOR_OPERATOR,
    FinishedCall,
    Outcome,
    Renderer,
    ShownCall,
    as_json,
    kind_of,
    may_decide,
)
from ._runs import Runs
from ._stored import Response, Run, call_id_of, split_call_id
from ._turn import (
    Decision,
    ToolDeclaration,
    Turn,
    answer_from,
    checked_id,
    converted,
    digest_of,
    parsed,
    read_messages,
    read_tools,
)

_APPROVAL_SCHEMA = {
    "type": "object",
    "properties": {
        "approved": {"type": "boolean"},
        "arguments": {"type": "object"},
        "reason": {"type": "string"},
    },
    "required": ["approved"],
}


class _Source(Struct, rename="camel"):
    type: str
    value: str
    mime_type: str | None = None


class _Part(Struct):
    type: str
    text: str | None = None
    source: _Source | None = None


class _Message(Struct, rename="camel"):
    id: str
    role: Literal["developer", "system", "assistant", "user", "tool", "activity", "reasoning"]
    content: str | list[_Part] | dict[str, Any] | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str = ""
    error: str | None = None


class _Context(Struct):
    description: str
    value: str


class _Resume(Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class _Approval(Struct, forbid_unknown_fields=True):
    """A misspelt correction must not approve the original arguments, so unknown keys are errors."""

    approved: bool
    arguments: dict[str, Any] | None = None
    reason: str | None = None


class _Properties(Struct, rename="camel"):
    """What we read of `forwardedProps`."""

    output_schema: dict[str, Any] | None = None
    limits: BoundedExecutionOptions | None = None


class _Input(Struct, rename="camel"):
    thread_id: str
    run_id: str
    messages: list[_Message]
    tools: list[ToolDeclaration] = field(default_factory=list)
    context: list[_Context] = field(default_factory=list)
    resume: list[_Resume] = field(default_factory=list)
    state: Any = None
    forwarded_props: Any = None


def error_body(refusal: Refusal) -> dict[str, object]:
    return {"type": "RUN_ERROR", "message": refusal.message, "code": refusal.code}


class Request:
    """One `RunAgentInput`. What it asks for depends on its thread, which `start` reads first."""

    def __init__(self, given: dict[str, Any], size: int) -> None:
        self._size = size
        body = self._body = converted(given, _Input)
        self._thread = checked_id(body.thread_id, "threadId")
        self._tools = read_tools(body.tools)
        properties = body.forwarded_props if isinstance(body.forwarded_props, dict) else {}
        self._properties = converted(properties, _Properties, "forwardedProps")
        # A digest of each user message, by its position. A run saves that of the last one.
        self._marks = {
            index: digest_of(message.id, message.content)
            for index, message in enumerate(body.messages)
            if message.role == "user"
        }
        self.renderer = _Renderer(body, given["messages"])

    async def start(self, runs: Runs, caller: Caller) -> Response:
        run = await runs.latest(caller, self._thread)
        new = self._new_messages(run)
        decisions = self._decisions(run) if run else {}
        if run is not None and self._gives_up(caller, run):
            await runs.cancel(caller, run.info.run_id)
            decisions = {}
        if run is None and self._body.resume:
            raise Refusal(404, "not_found", "this thread has no interrupt with that id")
        if run is not None and not (new or decisions):
            return await runs.attach(caller, run, run.responses[-1])

        items = [_as_chat_message(it) for it in new]
        read = partial(read_messages, items, "messages", has_history=True)
        messages, _ = await parsed(read, self._size)
        mark = next(reversed(self._marks.values()), None)
        key = digest_of("ag-ui", self._thread, mark, decisions)
        turn = Turn(
            messages=messages,
            decisions=decisions,
            conversation=self._thread,
            instructions=self._instructions(),
            tools=self._tools,
            schema=self._properties.output_schema,
            ceiling=self._properties.limits,
            outlasts_client=True,
            echo={"message": mark},
            digest=key,
            key=key,
        )
        return await runs.start(caller, turn)

    def _new_messages(self, run: Run | None) -> list[_Message]:
        """A thread's first request may bring a history. Later, only the user's messages are new."""
        messages = self._body.messages
        if run is None:
            return [it for it in messages if it.role in ("user", "assistant", "tool")]
        seen = {it.note.echo.get("message") for it in run.responses if it.note}
        known = [index for index, mark in self._marks.items() if mark in seen]
        replies = [index for index, it in enumerate(messages) if it.role == "assistant"]
        start = max(known or replies, default=-1)
        return [messages[index] for index in self._marks if index > start]

    def _decisions(self, run: Run) -> dict[str, Decision]:
        pending = {call_id_of(run.info.run_id, it) for it in run.info.pending if it.kind == "input"}
        decisions: dict[str, Decision] = {}
        for message in self._body.messages:
            if message.role == "tool" and message.tool_call_id in pending:
                answer = answer_from(_as_chat_message(message)["content"], "messages")
                failure = f"{message.error}\n{answer.value}".strip()
                decisions[message.tool_call_id] = Deny(failure) if message.error else answer
        # If an operator has decided meanwhile, the client's entry only acknowledges the interrupt.
        is_waiting = run.info.status == "paused"
        for index, entry in enumerate(self._body.resume):
            is_open = is_waiting and entry.interrupt_id == _wait_id(run.info.run_id)
            if is_open and entry.status == "resolved":
                raise Refusal(403, "forbidden", "only an operator may decide this call")
            is_blank = entry.status == "cancelled" or entry.payload is None
            is_pending = any(
                it.id == split_call_id(entry.interrupt_id)[0] for it in run.info.pending
            )
            if entry.interrupt_id != _wait_id(run.info.run_id) and (is_pending or not is_blank):
                decisions[entry.interrupt_id] = _decision(entry, f"resume[{index}].payload")
        return decisions

    def _gives_up(self, caller: Caller, run: Run) -> bool:
        """A client that abandons a call which it may not decide thereby cancels its own run."""
        run_id, note = run.info.run_id, run.responses[0].note
        not_theirs = {
            call_id_of(run_id, call) if call.kind == "approval" else _wait_id(run_id)
            for call in run.info.pending
            if not may_decide(caller, kind_of(call, note))
        }
        return any(
            it.status == "cancelled" and it.interrupt_id in not_theirs for it in self._body.resume
        )

    def _instructions(self) -> str | None:
        body = self._body
        texts = [it.content for it in body.messages if it.role in ("system", "developer")]
        texts += [f"{it.description}:\n{it.value}" for it in body.context]
        if body.state:
            texts.append(f"The state of the application:\n{as_json(body.state)}")
        return "\n\n".join(text for text in texts if isinstance(text, str)) or None


def _wait_id(run_id: str) -> str:
    """The id of a call that waits for a webhook is a secret, so its interrupt names the run."""
    return f"wait_{run_id}"


def _decision(entry: _Resume, param: str) -> Decision:
    if entry.status == "cancelled":
        return False
    if not entry.interrupt_id.startswith("mcpr_"):
        if entry.payload is None:
            raise bad_request(f"`{param}` must have the answer", param)
        return Answer(entry.payload)
    approval = converted(entry.payload, _Approval, param)
    if not approval.approved:
        return Deny(approval.reason) if approval.reason else False
    return True if approval.arguments is None else approval.arguments


def _as_chat_message(message: _Message) -> dict[str, Any]:
    content: Any = message.content
    if isinstance(content, list):
        content = [_as_chat_part(part) for part in content]
    found = {"role": message.role, "content": content, "tool_call_id": message.tool_call_id}
    return found | {"tool_calls": message.tool_calls} if message.tool_calls else found


def _as_chat_part(part: _Part) -> dict[str, Any]:
    if part.type == "text":
        return {"type": "text", "text": part.text}
    if part.type not in ("image", "document") or part.source is None:
        raise unsupported("messages", f"the server cannot read a part of type {part.type[:80]!r}")
    source = part.source
    url = (
        f"data:{source.mime_type};base64,{source.value}" if source.type == "data" else source.value
    )
    return {"type": "input_file", "file_data": url}


class _Renderer(Renderer):
    """The ids of a response's messages begin with its own, and are the same for every reader."""

    def __init__(self, body: _Input, given: list[dict[str, Any]]) -> None:
        super().__init__(is_streamed=True)
        self._ids = {"threadId": body.thread_id, "runId": body.run_id}
        self._resume = body.resume
        # The messages that the client should have, for a snapshot.
        self._messages = given
        self._count = 0
        self._writing: list[str] | None = None

    def begin(self, response: Response) -> None:
        self._run_id, self._prefix = response.run_id, f"{response.id}:"
        self._send("RUN_STARTED", **self._ids, protocolVersion="1.0")
        # A client that reconnects has some of this response, and is about to get all of it again.
        given = self._messages
        self._messages = [it for it in given if not it["id"].startswith(self._prefix)]
        if len(self._messages) < len(given):
            self._send("MESSAGES_SNAPSHOT", messages=self._messages)
        # The call of an approval would otherwise stay open in the client's messages.
        answered = {it.get("toolCallId") for it in self._messages if it["role"] == "tool"}
        called = {call.get("id") for it in self._messages for call in it.get("toolCalls") or ()}
        for entry in self._resume:
            if entry.interrupt_id in called - answered:
                is_approved = isinstance(entry.payload, dict) and entry.payload.get("approved")
                result = "approved" if is_approved else "not approved"
                self._send_result(f"result_{entry.interrupt_id}", entry.interrupt_id, result)

    def add_text(self, text: str) -> None:
        if self._writing is None:
            self._writing = []
            self._send("TEXT_MESSAGE_START", messageId=self._id(), role="assistant")
        self._writing.append(text)
        self._send("TEXT_MESSAGE_CONTENT", messageId=self._id(), delta=text)

    def withdraw_text(self) -> None:
        if self._writing is not None:
            self._writing = None
            self._send("TEXT_MESSAGE_END", messageId=self._id())
            self._send("MESSAGES_SNAPSHOT", messages=self._messages)
        self._count += 1

    def end_text(self, *, has_failed: bool) -> None:
        if self._writing is not None:
            content, self._writing = "".join(self._writing), None
            self._send("TEXT_MESSAGE_END", messageId=self._id())
            self._messages.append({"id": self._id(), "role": "assistant", "content": content})
            self._count += 1

    def add_call(self, call: FinishedCall) -> None:
        call_id = f"{self._id()}:call"
        self._send_calls([(call_id, call.name, call.arguments)])
        self._send_result(f"{call_id}:result", call_id, call.output)

    def end(self, outcome: Outcome) -> dict[str, Any]:
        if outcome.is_answered and outcome.text:
            self.add_text(outcome.text)
            self.end_text(has_failed=False)
        if outcome.failure is not None:
            self.fail(outcome.failure)
        elif outcome.status == "incomplete" and not outcome.is_answered:
            message = outcome.detail or outcome.sentence
            self._send("RUN_ERROR", message=message, code=outcome.reason, usage=_usage(outcome))
        else:
            about = {"run": self._run_id, "stopReason": outcome.reason}
            fields = {"outcome": self._ending(outcome), "usage": _usage(outcome), "metadata": about}
            typed = {} if outcome.output is None else {"result": outcome.output}
            self._send("RUN_FINISHED", **self._ids, **fields, **typed)
        return {}

    def fail(self, refusal: Refusal) -> None:
        self.withdraw_text()
        self.send_event(error_body(refusal))

    def _ending(self, outcome: Outcome) -> dict[str, Any]:
        if outcome.status == "cancelled":
            return {"type": "cancelled"}
        calls = [call for call in outcome.calls if call.kind in ("function", "approval")]
        self._send_calls([(call.id, call.name, call.arguments) for call in calls])
        interrupts = [self._interrupt(call) for call in outcome.calls if call.kind != "function"]
        if interrupts:
            return {
                "type": "interrupt",
                "interrupts": [*{it["id"]: it for it in interrupts}.values()],
            }
        return {"type": "success"} | (
            {"pendingToolCallIds": [it.id for it in calls]} if calls else {}
        )

    def _interrupt(self, call: ShownCall) -> dict[str, Any]:
        found: dict[str, Any] = {"id": call.id, "reason": "input_required", "message": call.reason}
        if call.kind == "approval":
            found |= {"reason": "tool_call", "toolCallId": call.id}
            found |= {"responseSchema": _APPROVAL_SCHEMA} if call.may_decide else {}
        if not call.may_decide:
            found["message"] = WAITS_FOR_OPERATOR.format(self._run_id)
            found |= (
                {"id": _wait_id(self._run_id), "reason": "operator"} if call.kind == "wait" else {}
            )
        return found

    def _send_calls(self, calls: list[tuple[str, str, dict[str, Any]]]) -> None:
        """Send calls, each as an id, a name and arguments, in one message of their own."""
        if not calls:
            return
        listed = []
        for call_id, name, values in calls:
            arguments = as_json(values)
            self._send(
                "TOOL_CALL_START", toolCallId=call_id, toolCallName=name, parentMessageId=self._id()
            )
            self._send("TOOL_CALL_ARGS", toolCallId=call_id, delta=arguments)
            self._send("TOOL_CALL_END", toolCallId=call_id)
            function = {"name": name, "arguments": arguments}
            listed.append({"id": call_id, "type": "function", "function": function})
        self._messages.append({"id": self._id(), "role": "assistant", "toolCalls": listed})
        self._count += 1

    def _send_result(self, message_id: str, call_id: str, content: str) -> None:
        fields = {"toolCallId": call_id, "content": content, "role": "tool"}
        self._send("TOOL_CALL_RESULT", messageId=message_id, **fields)
        self._messages.append({"id": message_id, **fields})

    def _id(self) -> str:
        return f"{self._prefix}{self._count}"

    def _send(self, kind: str, **fields: Any) -> None:
        self.send_event({"type": kind, **fields})


def _usage(outcome: Outcome) -> list[dict[str, int]]:
    tokens = outcome.tokens
    totals = {"inputTokens": tokens.input, "outputTokens": tokens.output}
    parts = {"cachedInputTokens": tokens.cached, "reasoningTokens": tokens.reasoning}
    return [totals | parts | {"totalTokens": tokens.input + tokens.output}]
