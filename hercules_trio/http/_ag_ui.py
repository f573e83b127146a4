"""Reads a request of AG-UI 1.0. A thread is a conversation, and its runs outlast their clients.

A client sends all of a thread's messages each time, but the store has the real transcript, with the
calls that the client is not shown. So only what is new is read: the user's latest messages, and the
decisions on pending calls. A request with nothing new attaches to the run, whatever its `runId`,
because a client that reconnects makes up a new one. `_ag_ui_events.py` writes the reply.
"""

from functools import partial
from typing import Any, Literal, NamedTuple

from msgspec import Struct, field

from .. import Answer, BoundedExecutionOptions, Deny
from ._access import Caller, Refusal, bad_request
from ._ag_ui_events import EventRenderer, error_body, wait_id_of
from ._following import as_json, may_decide
from ._runs import Runs
from ._stored import (
    RUN_ID,
    CallKind,
    Response,
    Run,
    call_id_of,
    is_cancelled,
    read_response,
    read_run,
    split_call_id,
)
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

__all__ = ["Request", "error_body"]

# How far back in a thread to look for the run that has read a request's messages.
_MOST_RUNS = 50
_MAX_RESULT_BYTES = 10**6
# The protocol forbids failing a run over a part that cannot be used, so the model is told instead.
_LEFT_OUT = "[An attachment could not be used, and was left out.]"


class _Source(Struct, rename="camel"):
    type: str
    value: str
    mime_type: str | None = None


class _Part(Struct):
    type: str
    text: str | None = None
    source: _Source | None = None


class _Message(Struct, rename="camel"):
    """Messages with roles that we do not read, such as `reasoning`, are skipped."""

    id: str
    role: str
    content: str | list[_Part] | dict[str, Any] | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    error: str | None = None


class _Context(Struct):
    description: str
    value: str


class _Resume(Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None

    def is_blank(self) -> bool:
        """A client must send an entry for every interrupt, even if it has no answer to give."""
        return self.status == "cancelled" or self.payload is None


class _Approval(Struct, rename="camel", forbid_unknown_fields=True):
    """A misspelt correction must not approve the original arguments, so unknown keys are errors."""

    approved: bool
    reason: str | None = None
    # These are two names for the same thing. AG-UI's own clients know the second.
    arguments: dict[str, Any] | None = None
    edited_args: dict[str, Any] | None = None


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


class _Mark(NamedTuple):
    """Digests of a message's id, of its id and content under a secret, and of that secret."""

    id: str
    whole: str
    secret_id: str


class Request:
    """One `RunAgentInput`. What it asks for depends on its thread, which `start` reads first."""

    def __init__(self, given: dict[str, Any], size: int, secret: str) -> None:
        self._size, self._secret = size, secret
        body = self._body = converted(given, _Input)
        self._thread = checked_id(body.thread_id, "threadId")
        self._tools = read_tools(body.tools)
        properties = body.forwarded_props if isinstance(body.forwarded_props, dict) else {}
        self._properties = converted(properties, _Properties, "forwardedProps")
        # The mark of each user message, by its position. A run saves that of the last one, which
        # shows a later request how far the server has read.
        self._secret_id = digest_of(secret)[:8]
        self._marks = {
            index: _Mark(digest_of(it.id), digest_of(secret, it.id, _as_parts(it)), self._secret_id)
            for index, it in enumerate(body.messages)
            if it.role == "user"
        }
        self._last_mark = next(reversed(self._marks.values()), None)
        self.renderer = EventRenderer(body.thread_id, body.run_id, given["messages"])

    async def start(self, runs: Runs, caller: Caller) -> Response:
        """Begin a run, answer the thread's paused run, or attach to a run."""
        run = await runs.latest(caller, self._thread)
        if run is None:
            return await runs.start_after(caller, await parsed(self.first_turn, self._size), None)
        reader = await self._run_that_has_read(runs, caller, run)
        new = self._new_messages(reader, run)
        if reader is not None and reader is not run and not new:
            # The thread has moved on since this request was first sent.
            return reader.responses[-1]

        pending = _pending_calls(run)
        if self._gives_up(caller, pending):
            await runs.cancel(caller, run.info.run_id)
            run, _ = await read_response(runs.agent, caller, run.info.run_id)
            pending = {}
        read = partial(self._later_turn, caller, run, pending, new)
        turn = await parsed(read, self._size)
        if turn.decisions or (turn.messages and not self._has_missed_interrupts(run, pending)):
            return await runs.start_after(caller, turn, run)
        return await runs.attach(run, run.responses[-1])

    def first_turn(self) -> Turn:
        """The turn of a thread that has no run yet. It may bring a history from elsewhere."""
        history = [it for it in self._body.messages if it.role in ("user", "assistant", "tool")]
        # A new run would not know what the lost one has done, and could do it again.
        if self._body.resume or (history and split_call_id(history[-1].tool_call_id or "")[1]):
            raise Refusal(404, "not_found", "this thread has no run that waits for an answer")
        if not history or history[-1].role == "assistant":
            raise bad_request("a new thread must end with a message from the user", "messages")
        return self._turn(history, {}, is_answer=False)

    def _later_turn(
        self, caller: Caller, run: Run, pending: dict[str, CallKind], new: list[_Message]
    ) -> Turn:
        # Results that came too late for a cancelled run go to the turn that follows it.
        if follows_cancelled := bool(new) and is_cancelled(run.info):
            pending = _calls_left_to_client(run)
        decisions = self._tool_results(pending)
        asked = {
            call_id_of(run.info.run_id, call): call
            for response in run.responses
            for call in response.calls.values()
        }
        waits = {wait_id_of(call_id): call_id for call_id in asked}
        for index, entry in enumerate(self._body.resume):
            call_id = waits.get(entry.interrupt_id, entry.interrupt_id)
            kind, param = pending.get(call_id), f"resume[{index}].payload"
            if call_id not in asked:
                # The protocol says to go on without an entry that answers nothing.
                continue
            if not entry.is_blank():
                # A decision that the run already has is checked against it, unless this is the
                # next turn of a client that never saw the run end.
                if kind is not None or not new:
                    is_approval = asked[call_id].kind == "approval"
                    decisions[call_id] = (
                        _approval(entry.payload, param) if is_approval else Answer(entry.payload)
                    )
            elif kind is None or not may_decide(caller, kind):
                # An operator has decided, or is going to.
                continue
            elif new and (kind == "question" or run.has_expired):
                # The user's message is the answer, or begins a new run.
                continue
            elif entry.status == "cancelled":
                decisions[call_id] = Deny("the user gave no answer")
            else:
                raise bad_request(f"`{param}` must have the answer", param)
        is_answer = bool(decisions) or (bool(pending) and not run.has_expired)
        return self._turn(new, decisions, is_answer=is_answer and not follows_cancelled)

    def _turn(
        self, messages: list[_Message], decisions: dict[str, Decision], *, is_answer: bool
    ) -> Turn:
        """A paused run keeps the tools that it began with, whichever the page has by now."""
        items = [_as_chat_message(it) for it in messages]
        key = digest_of(self._secret, "ag-ui", self._thread, self._last_mark, decisions)
        return Turn(
            messages=read_messages(items, "messages", has_history=True)[0],
            decisions=decisions,
            conversation=self._thread,
            instructions=self._instructions(),
            tools=() if is_answer else self._tools,
            schema=self._properties.output_schema,
            ceiling=self._properties.limits,
            outlasts_client=True,
            echo={"message": self._last_mark},
            digest=key,
            key=key,
            secret=self._secret,
        )

    async def _run_that_has_read(self, runs: Runs, caller: Caller, latest: Run) -> Run | None:
        """The thread's last run that has read one of these messages. It is usually the latest."""
        if not self._marks or self._read_by(latest):
            return latest
        thread = latest.info.conversation
        for info in await runs.agent.store.runs(
            conversation=thread, before=latest.info, limit=_MOST_RUNS
        ):
            run = await read_run(runs.agent, caller, info.run_id)
            if run is not None and self._read_by(run):
                return run
        return None

    def _read_by(self, run: Run) -> list[int]:
        """The positions of the messages that `run` has marked. Only ids outlast a secret."""
        saved = [_Mark(*it.echo["message"]) for it in run.notes() if it.echo.get("message")]
        known = {it.whole if it.secret_id == self._secret_id else it.id for it in saved}
        return [index for index, it in self._marks.items() if it.whole in known or it.id in known]

    def _new_messages(self, reader: Run | None, latest: Run) -> list[_Message]:
        """The user's messages after the last that `reader` has read, or else the last reply."""
        messages, known = self._body.messages, self._read_by(reader) if reader else []
        # These runs may have been sent again after a message that they had not read.
        resent = {it.info.run_id for it in (reader, latest if latest.pending() else None) if it}
        replies = {
            index: found[0] if (found := RUN_ID.match(it.id)) else ""
            for index, it in enumerate(messages)
            if it.role == "assistant"
        }
        # A run that has been deleted has left no mark, but the client still has its reply.
        ends = [index for index, run in replies.items() if run not in resent and (run or not known)]
        start = max(known + ends, default=-1)
        return [messages[index] for index in self._marks if index > start]

    def _tool_results(self, pending: dict[str, CallKind]) -> dict[str, Decision]:
        """The results of the client's own tools. A failure may come with a partial result."""
        results: dict[str, Decision] = {}
        for message in self._body.messages:
            call_id = message.tool_call_id or ""
            if message.role == "tool" and pending.get(call_id) == "function":
                answer = answer_from(_content_of(message), "messages")
                failure = f"{message.error}\n{answer.value}".strip()
                results[call_id] = Deny(failure) if message.error else answer
                # A client sends its result with every later request, so a refusal would be final.
                if len(failure.encode()) > _MAX_RESULT_BYTES:
                    results[call_id] = Deny("the client's result is too large")
        return results

    def _has_missed_interrupts(self, run: Run, pending: dict[str, CallKind]) -> bool:
        """Such a client is sent them again, and its message is read along with its decisions."""
        if run.has_expired or self._body.resume or "question" in pending.values():
            return False
        return any(kind != "function" for kind in pending.values())

    def _gives_up(self, caller: Caller, pending: dict[str, CallKind]) -> bool:
        """A client that abandons a call which it may not decide thereby cancels its own run."""
        not_theirs = {
            wait_id_of(call_id) if kind == "wait" else call_id
            for call_id, kind in pending.items()
            if not may_decide(caller, kind)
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


def _pending_calls(run: Run) -> dict[str, CallKind]:
    """The kind of each pending call, under the id that clients have for it."""
    last = run.responses[-1]
    return {call_id_of(run.info.run_id, it): last.kind_of(it) for it in run.info.pending}


def _calls_left_to_client(run: Run) -> dict[str, CallKind]:
    """The same for the client's tools and the questions that a run's last response paused for."""
    last = run.responses[-1]
    kinds = {call_id_of(run.info.run_id, it): last.kind_of(it) for it in last.calls.values()}
    return {call_id: kind for call_id, kind in kinds.items() if kind in ("function", "question")}


def _approval(payload: Any, param: str) -> Decision:
    given = converted(payload, _Approval, param)
    if not given.approved:
        return Deny(given.reason) if given.reason else False
    corrections = [it for it in (given.arguments, given.edited_args) if it is not None]
    if len(corrections) > 1:
        raise bad_request(f"`{param}` may have `arguments` or `editedArgs`, not both", param)
    return corrections[0] if corrections else True


def _as_parts(message: _Message) -> Any:
    """A client may store a text as a string or as one part."""
    return [_Part("text", message.content)] if isinstance(message.content, str) else message.content


def _as_chat_message(message: _Message) -> dict[str, Any]:
    return {
        "role": message.role,
        "content": _content_of(message),
        "tool_call_id": message.tool_call_id or "",
        "tool_calls": message.tool_calls,
    }


def _content_of(message: _Message) -> Any:
    if not isinstance(message.content, list):
        return message.content
    return [
        {"type": "text", "text": part.text}
        if part.type == "text"
        else (message.role == "user" and _as_file(part)) or {"type": "text", "text": _LEFT_OUT}
        for part in message.content
    ]


def _as_file(part: _Part) -> dict[str, Any] | None:
    """Return `None` unless the part has its own data, of a type that the library can read."""
    source = part.source
    if source is None or source.type not in ("data", "url"):
        return None
    start = f"data:{source.mime_type};base64," if source.type == "data" else ""
    file = {"type": "input_file", "file_data": start + source.value}
    try:
        read_messages([{"role": "user", "content": [file]}], "messages", has_history=True)
    except Refusal:
        return None
    return file
