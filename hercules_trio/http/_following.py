"""Follows one response of a run, and tells a protocol's `Renderer` what the caller may see of it.

This is the only place that decides what leaves the server. Callers get the outermost run's text and
the calls that they can answer. Tools' arguments and output, and `Result.detail`, are for operators,
unless `show_tools` is on.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, Literal

import anyio
import msgspec
from msgspec import Struct, field

from .. import ConfigError, Event, PendingCall, Result, RunInUse, StoreError, ToolCall, Usage
from ..events import (
    ApprovalDecided,
    RunFinished,
    RunStarted,
    StepFinished,
    StepStarted,
    TextDelta,
    TextWithdrawn,
)
from ._access import Caller, Refusal, not_found
from ._stored import (
    ASK_USER,
    RUN_ID,
    AsyncAgent,
    CallKind,
    Response,
    call_id_of,
    client_id_of,
    is_cut_off,
    note_of_next_response,
)

Status = Literal["running", "completed", "paused", "incomplete", "cancelled", "failed"]

_REREAD_SECONDS = 0.1

WAITS_FOR_OPERATOR = "The run {} waits for an operator."
_WAITING_RUN = re.compile(WAITS_FOR_OPERATOR.format(f"({RUN_ID.pattern})"))


def may_decide(caller: Caller, kind: CallKind) -> bool:
    """Whether a caller who may see a run may also decide a call of this kind in it."""
    return caller.operator or (caller.approves if kind == "approval" else kind != "wait")


def run_that_waits(reply: str) -> str | None:
    """The run that a reply of ours has named as waiting. A client's history has only that text."""
    found = _WAITING_RUN.search(reply[-200:])
    return found[1] if found else None


class ShownCall(Struct):
    """A pending call. Its `arguments` and `reason` are empty unless the caller may see them."""

    id: str
    kind: CallKind
    name: str
    arguments: dict[str, Any]
    reason: str
    may_decide: bool
    # A script shows the agent's other calls, so only a caller who is shown those gets it.
    script: str | None = None


class FinishedCall(Struct):
    """A call of one of the agent's own tools."""

    name: str
    arguments: dict[str, Any]
    output: str
    is_error: bool


class Tokens(Struct):
    input: int = 0
    cached: int = 0
    cache_writes: int = 0
    output: int = 0
    reasoning: int = 0


class Outcome(Struct, kw_only=True):
    """How a response ends, or that it has not ended yet."""

    status: Status
    # The stop reason, or the limit that ran out before the model answered.
    reason: str | None = None
    # What to add to the text that the model has written: a typed answer, or why it has stopped.
    text: str = ""
    calls: list[ShownCall] = field(default_factory=list)
    tokens: Tokens = field(default_factory=Tokens)
    # Its running time.
    seconds: float = 0.0
    is_answered: bool = False
    output: Any = None
    # `Result.answer`, and `Result.detail` if the caller may see it.
    sentence: str = ""
    detail: str = ""
    # For the status "failed", the error for a client that waits for the whole response.
    failure: Refusal | None = None


def pause_text(run_id: str, calls: list[ShownCall], decidable: tuple[CallKind, ...]) -> str:
    """The questions of a pause, or else its notice, for a protocol that can decide these kinds."""
    own = [call for call in calls if call.may_decide and call.kind in decidable]
    if calls and not own:
        return WAITS_FOR_OPERATOR.format(run_id)
    return "\n\n".join(call.reason for call in own if call.kind == "question")


def as_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


class Renderer(ABC):
    """Writes a response in one protocol. If it is streamed, it puts its events in `frames`."""

    # A renderer sets this if its protocol cannot go on.
    is_over = False

    def __init__(self, *, is_streamed: bool) -> None:
        self.is_streamed = is_streamed
        self.frames: list[bytes] = []

    @abstractmethod
    def begin(self, response: Response) -> None: ...

    @abstractmethod
    def add_text(self, text: str) -> None:
        """More of the reply that the model is writing."""

    @abstractmethod
    def withdraw_text(self) -> None:
        """Take back that reply so far. It may be that none of it was given to this renderer."""

    @abstractmethod
    def end_text(self, *, has_failed: bool) -> None:
        """A model call has ended. Text that has not been withdrawn stays."""

    def add_call(self, call: FinishedCall) -> None:  # noqa: B027 (not every protocol can show one)
        """This is called only for a caller who may see tools."""

    def add_decision(self, call_id: str, decided: ApprovalDecided) -> None:  # noqa: B027
        """An approval has been decided, by this client or by anyone else."""

    @abstractmethod
    def end(self, outcome: Outcome) -> dict[str, Any]:
        """Finish the stream, and return the body for a reply that is not streamed."""

    @abstractmethod
    def fail(self, refusal: Refusal) -> None:
        """Finish a stream that cannot go on, although its run may."""

    def send_event(self, event: dict[str, Any], name: bytes = b"") -> None:
        """JSON has no line breaks, so no text can end the event early."""
        head = b"event: %b\n" % name if name else b""
        self.frames.append(b"%bdata: %b\n\n" % (head, msgspec.json.encode(event)))


class Follower:
    """Passes the events of one response to a renderer. It can be stopped, and then go on."""

    def __init__(
        self,
        agent: AsyncAgent,
        caller: Caller,
        response: Response,
        renderer: Renderer,
        *,
        show_tools: bool,
    ) -> None:
        self._agent, self._caller = agent, caller
        self._response, self._renderer = response, renderer
        self._shows_tools = show_tools or caller.operator
        self._schema = response.note.schema if response.note else None
        self._seq = response.after
        # The run's latest end or pause, unless it has been resumed since.
        self._finished: RunFinished | None = None
        self._has_next_response = False
        self._open_calls: dict[int | None, ToolCall] = {}
        self._last_reply = ""
        self._start_time: float | None = None
        self._time = 0.0
        # `Usage` has no such total.
        self._cache_writes = 0

    async def follow(self, flush: Callable[[], Awaitable[None]], *, is_live: bool) -> Outcome:
        """Render the events up to the end of the response, or only those that there are now."""
        try:
            while True:
                await self._watch(flush, is_live=is_live)
                outcome = await self._outcome()
                if outcome.status != "running" or not is_live or self._renderer.is_over:
                    outcome.seconds = self._time - (self._start_time or 0.0)
                    return outcome
                # The run has changed between two readings, or has had no owner for a long time.
                await anyio.sleep(_REREAD_SECONDS)
        except StoreError:
            raise
        except ConfigError:
            # The run has been deleted.
            raise not_found() from None

    async def _watch(self, flush: Callable[[], Awaitable[None]], *, is_live: bool) -> None:
        async with self._agent.watch(self._response.run_id, self._seq, follow=is_live) as events:
            async for event in events:
                if isinstance(event, StepFinished) and event.tokens:
                    self._cache_writes += event.tokens.cache_write_tokens
                if isinstance(event, ApprovalDecided):
                    call_id = client_id_of(self._response.run_id, event.id, "approval")
                    self._renderer.add_decision(call_id, event)
                elif event.run == 1:
                    self._render(event)
                if self._has_next_response or self._renderer.is_over:
                    return
                self._seq, self._time = event.seq, event.time
                if self._start_time is None:
                    self._start_time = event.time
                if self._renderer.frames:
                    await flush()

    def _render(self, event: Event) -> None:
        # A typed answer is given whole, since the model's first tries may not be valid.
        renderer, is_text = self._renderer, self._schema is None
        if isinstance(event, TextDelta):
            if is_text:
                renderer.add_text(event.text)
                if event.step is None:
                    # A skill has answered, without a model.
                    self._last_reply = event.text
                    renderer.end_text(has_failed=False)
        elif isinstance(event, TextWithdrawn):
            if is_text:
                renderer.withdraw_text()
        elif isinstance(event, StepStarted):
            if event.call is not None and event.kind == "tool" and self._shows_tools:
                self._open_calls[event.step] = event.call
        elif isinstance(event, StepFinished):
            if event.kind == "model" and not event.is_summary and is_text:
                self._last_reply = event.output if event.outcome == "ok" else ""
                renderer.end_text(has_failed=event.outcome != "ok")
            elif call := self._open_calls.pop(event.step, None):
                self._render_call(call, event)
        elif isinstance(event, RunStarted | RunFinished):
            self._finished = event if isinstance(event, RunFinished) else None
        elif note_of_next_response(event, self._finished):
            self._has_next_response = True

    def _render_call(self, call: ToolCall, event: StepFinished) -> None:
        # The client knows of its own tools and of questions in other ways.
        note = self._response.note
        is_known = call.name == ASK_USER or (note is not None and call.name in note.tools)
        if event.outcome != "paused" and not is_known:
            is_error = event.outcome not in ("ok", "overran")
            self._renderer.add_call(FinishedCall(call.name, call.arguments, event.output, is_error))

    async def _outcome(self) -> Outcome:
        finished, run_id = self._finished, self._response.run_id
        if finished is not None and finished.stop_reason == "paused":
            calls = [self._shown(call) for call in finished.pending]
            tokens = self._tokens(finished.usage)
            return Outcome(status="paused", reason="paused", calls=calls, tokens=tokens)
        if finished is None:
            info = await self._agent.store.info(run_id)
            if is_cut_off(info):
                return self._cut_off(info.usage)
            return Outcome(status="running")
        try:
            if finished.stop_reason == "answered" and self._schema is not None:
                return self._ended(await self._agent.wait_for(run_id, output_type=self._schema))
            result = await self._agent.store.result(run_id)
        except RunInUse:
            return Outcome(status="running")
        # It may have been resumed, and have stopped again, since its events were read.
        is_same = result.stop_reason == finished.stop_reason
        return self._ended(result) if is_same else Outcome(status="running")

    def _cut_off(self, usage: Usage) -> Outcome:
        message = "the server stopped during this request: send it again as a retry to continue it"
        failure = Refusal(503, "interrupted", message, may_retry=True)
        return Outcome(
            status="failed", reason="interrupted", tokens=self._tokens(usage), failure=failure
        )

    def _ended(self, result: Result[Any]) -> Outcome:
        reason: str = result.stop_reason
        outcome = Outcome(status="incomplete", reason=reason, tokens=self._tokens(result.usage))
        outcome.sentence = result.answer
        outcome.detail = result.detail if self._shows_tools else ""
        if reason == "answered":
            outcome.is_answered, outcome.output = True, result.output
            if result.complete:
                outcome.status = "completed"
            else:
                nested = (limit for step in result.steps for limit in step.exhausted)
                outcome.reason = next(iter((*result.exhausted, *nested)), "incomplete")
        elif reason == "cancelled":
            outcome.status = "cancelled"
        elif reason in ("model_error", "store_error"):
            outcome.status, outcome.failure = "failed", _failure_of(result, outcome.detail)

        if self._schema is not None:
            outcome.text = as_json(result.output) if outcome.is_answered else ""
        elif outcome.status in ("completed", "incomplete"):
            is_written = self._last_reply.strip() and (
                outcome.is_answered or result.answer.strip() == self._last_reply.strip()
            )
            outcome.text = "" if is_written else result.answer
        return outcome

    def _shown(self, call: PendingCall) -> ShownCall:
        kind = self._response.kind_of(call)
        is_theirs = may_decide(self._caller, kind)
        is_open = is_theirs or self._shows_tools
        return ShownCall(
            id=call_id_of(self._response.run_id, call),
            kind=kind,
            name=call.name,
            arguments=call.arguments if is_open else {},
            reason=call.reason if is_open else "",
            may_decide=is_theirs,
            script=call.script if self._shows_tools else None,
        )

    def _tokens(self, usage: Usage) -> Tokens:
        """What this response has used, without the earlier responses of its run."""

        def since(name: str) -> int:
            return int(getattr(usage, name) - getattr(self._response.usage_before, name, 0))

        reasoning = since("hidden_tokens")
        output = since("output_tokens") + reasoning
        cached = since("cached_input_tokens")
        return Tokens(since("input_tokens"), cached, self._cache_writes, output, reasoning)


def _failure_of(result: Result[Any], detail: str) -> Refusal:
    """Not every client marks its retries, so none is invited once a tool may have acted."""
    message, error = detail or result.answer, result.error
    if error is not None and error.kind == "context_overflow":
        return Refusal(
            400, "context_length_exceeded", detail or "the input is too long for the model"
        )
    may_retry = error is not None and error.retryable and not result.usage.tool_calls
    status = 502 if result.stop_reason == "model_error" else 503
    return Refusal(status, result.stop_reason, message, may_retry=may_retry)
