"""Turns a run's records into the public events, and delivers them to listeners.

The journal passes each record to an `EventEmitter` straight after applying it, so the events always
agree with the state and with the result. The only events that have no record are the deltas of a
reply that is still being written, which come from a `TextStream`.

Listeners are called synchronously, in the task that commits. A run without any has no emitter.
"""

from collections.abc import Callable
from itertools import chain

from msgspec import Struct, field

from .._types.messages import INTERRUPTED, NOT_RUN, ToolCall
from .._util.errors import is_failure
from .._util.log import logger
from .._util.secrets import redact, unfinished_secret
from .._util.text import encodable
from ..events import (
    Compacted,
    Event,
    Listener,
    MessageAdded,
    RunFinished,
    RunStarted,
    StepFinished,
    StepStarted,
    TextDelta,
    TextWithdrawn,
)
from .records import (
    ModelCalled,
    ModelCallEnded,
    ModelFailed,
    ModelReplied,
    Record,
    RunBegan,
    RunEnded,
    RunResumed,
    SkillAnswered,
    StepWithdrawn,
    Summarized,
    SummaryCalled,
    SummaryFailed,
    ViewChanged,
    WorkBegan,
    WorkEnded,
    WorkLost,
    WorkResumed,
)
from .state import RunState, TreeState, metadata_of, pending_calls

# Text that matches only this much of the start of an API key is sent at once. So little reveals
# nothing, and holding it back would split ordinary words.
_HARMLESS_CHARS = 3


StepEnd = (
    ModelReplied | ModelFailed | Summarized | SummaryFailed | WorkEnded | WorkLost | StepWithdrawn
)


class EventEmitter(Struct, eq=False, kw_only=True):
    """Emits the events of one run, to its own listener and to those of the enclosing runs."""

    listeners: tuple[Listener, ...]
    # The listeners that have raised an exception. Nested runs share the list, so each is logged
    # once.
    failed: list[Listener]
    run: RunState
    tree: TreeState
    # The ids of this run and of its parent in events, and the id of the request in its store.
    run_id: int
    outer_run_id: int | None
    stored_run_id: str | None
    # The request's running time is `now() - origin`.
    now: Callable[[], float]
    origin: float
    # How many messages of the transcript were history, or have already had a `MessageAdded`.
    known_messages: int

    def on_record(self, record: RunBegan | Record) -> None:
        """Emit the events for a record that has just been applied."""
        if emit := _EMIT_FOR_RECORD.get(type(record)):
            emit(self, record)
        if len(self.run.messages) > self.known_messages:
            self._emit_new_messages()

    def emit_text(self, text: str, step: int | None) -> None:
        """Emit a piece of a reply. It changes no state, so it has no record."""
        self._emit(TextDelta(self.run_id, step, self.run.depth, self.now() - self.origin, text))

    def withdraw_text(self, step: int) -> None:
        self._emit(TextWithdrawn(self.run_id, step, self.run.depth, self.now() - self.origin))

    def emit_skill_answer(self, record: SkillAnswered) -> None:
        self._emit_new_messages()
        self.emit_text(record.text, self.run.step)

    def emit_run_started(self, record: RunBegan | RunResumed) -> None:
        run, request = self.run, self.run.request
        self._emit(
            RunStarted(
                run=self.run_id,
                step=run.step,
                depth=run.depth,
                time=record.time,
                parent_run=self.outer_run_id,
                agent=request.agent,
                skill=request.skill,
                limits=request.limits,
                run_id=self.stored_run_id,
                conversation=self.tree.runs[0].request.conversation,
                metadata=metadata_of(run),
            )
        )

    def emit_run_finished(self, record: RunEnded) -> None:
        run, ending = self.run, record.ending
        if len(run.messages) > self.known_messages:
            self._emit_new_messages()
        # A run that will be resumed announces its unread messages when it reads them.
        for message in run.closing_messages() if ending.is_final else run.closing_observations():
            self._emit(MessageAdded(self.run_id, run.step, run.depth, ending.time, message))
        self._emit(
            RunFinished(
                run=self.run_id,
                step=run.step,
                depth=run.depth,
                time=ending.time,
                stop_reason=ending.reason,
                usage=run.usage(),
                pending=tuple(pending_calls(run, self.tree)) if ending.reason == "paused" else (),
            )
        )

    def emit_step_started(self, record: ModelCalled | WorkBegan | WorkResumed) -> None:
        step = self.tree.step(record.step)
        call: ToolCall | None = None
        provider = None
        if isinstance(record, ModelCalled):
            provider = record.provider
        elif record.slot is not None:
            call = self.run.call(record.slot).request
        elif isinstance(record, WorkBegan):
            call = record.direct_call
        self._emit(
            StepStarted(
                run=self.run_id,
                step=step.id,
                depth=step.depth,
                time=record.time,
                parent=step.parent,
                kind=step.kind,
                name=step.name,
                call=call,
                provider=provider,
                is_summary=step.is_summary,
            )
        )

    def emit_step_finished(self, record: StepEnd) -> None:
        step = self.tree.step(record.step)
        tokens, cost = (
            (record.tokens, record.cost) if isinstance(record, ModelCallEnded) else (None, None)
        )
        self._emit(
            StepFinished(
                run=self.run_id,
                step=step.id,
                depth=step.depth,
                time=step.end,
                kind=step.kind,
                name=step.name,
                outcome=step.outcome,
                output=output_of(record),
                tokens=tokens,
                cost_usd=cost,
                stop_reason=step.stop_reason,
                exhausted=step.exhausted,
                is_summary=step.is_summary,
                response=getattr(record, "response", None),
            )
        )

    def emit_compacted(self, record: ViewChanged) -> None:
        self._emit(
            Compacted(
                run=self.run_id,
                step=self.run.step,
                depth=self.run.depth,
                time=record.time,
                method=record.method,
                tokens_before=record.tokens_before,
                tokens_after=record.tokens_after,
                context_tokens=record.window,
                summary=record.view.summary,
                problem=record.problem,
            )
        )

    def _emit_new_messages(self) -> None:
        run, time = self.run, self.now() - self.origin
        for message in run.messages[self.known_messages :]:
            # Count it first, so that it is not emitted twice if a signal interrupts a listener.
            self.known_messages += 1
            self._emit(MessageAdded(self.run_id, run.step, run.depth, time, message))

    def _emit(self, event: Event) -> None:
        for listener in self.listeners:
            call_listener(listener, event, self.failed)


def output_of(record: StepEnd) -> str:
    """The tool's result, the model's text, or the reason why the step failed."""
    if isinstance(record, WorkEnded):
        return record.output
    if isinstance(record, ModelReplied):
        return record.message.content
    if isinstance(record, ModelFailed):
        return record.failure.message if record.failure else record.written
    if isinstance(record, Summarized):
        return record.text
    if isinstance(record, SummaryFailed):
        return record.problem
    return NOT_RUN if isinstance(record, StepWithdrawn) else INTERRUPTED


# Any other record causes no event, apart from `MessageAdded` for the messages that it adds.
_EMIT_FOR_RECORD: dict[type, Callable[..., None]] = {
    RunBegan: EventEmitter.emit_run_started,
    RunResumed: EventEmitter.emit_run_started,
    SkillAnswered: EventEmitter.emit_skill_answer,
    RunEnded: EventEmitter.emit_run_finished,
    ModelCalled: EventEmitter.emit_step_started,
    WorkBegan: EventEmitter.emit_step_started,
    WorkResumed: EventEmitter.emit_step_started,
    ModelReplied: EventEmitter.emit_step_finished,
    ModelFailed: EventEmitter.emit_step_finished,
    WorkEnded: EventEmitter.emit_step_finished,
    WorkLost: EventEmitter.emit_step_finished,
    StepWithdrawn: EventEmitter.emit_step_finished,
    SummaryCalled: EventEmitter.emit_step_started,
    Summarized: EventEmitter.emit_step_finished,
    SummaryFailed: EventEmitter.emit_step_finished,
    ViewChanged: EventEmitter.emit_compacted,
}


class TextStream(Struct, eq=False):
    """Collects the text that a model streams in one step, and emits it with API keys masked.

    A key can be split between pieces at any point, so masking each piece is not enough. Text that
    may be the start of a key is held back until later pieces show whether it is. If a key does
    appear, all the text so far is withdrawn and sent again with the key masked.
    """

    _emitter: EventEmitter | None
    step: int
    # Whether nobody may see the text before `finish`, because it has yet to pass a hook.
    is_held_back: bool = False
    # All that the model has written, and all that listeners have been sent. UTF-8 takes far less
    # memory than a list of short strings.
    _written: bytearray = field(default_factory=bytearray)
    _sent: bytearray = field(default_factory=bytearray)
    # The end of the text that may be the start of a key, and how much of that has been sent.
    _tail: str = ""
    _tail_sent: int = 0
    # The latest text that watchers may have seen. Each begins with the one before.
    shown_draft: str = ""
    on_first_piece: Callable[[], None] | None = None

    def add(self, piece: str) -> None:
        if self.on_first_piece is not None and not self._written:
            self.on_first_piece()
        piece = encodable(piece)
        self._written += piece.encode()
        if self._emitter is None or self.is_held_back:
            return
        text, sent = self._tail + piece, self._tail_sent
        if redact(text) != text:
            self.withdraw()
            text, sent = redact(self._written.decode()), 0
        safe = len(text) - unfinished_secret(text)
        end = max(sent, safe if len(text) - safe > _HARMLESS_CHARS else len(text))
        self._send(text[sent:end])
        self._tail, self._tail_sent = text[safe:], end - safe

    def so_far(self) -> str:
        """The masked text so far, for a call that failed. It leaves out an unfinished key."""
        text = redact(self._written.decode())
        unsafe = unfinished_secret(text)
        return text[:-unsafe] if unsafe > _HARMLESS_CHARS else text

    def draft(self) -> str:
        """The text so far, as watchers may be shown it."""
        text = "" if self.is_held_back else self.so_far()
        if text.startswith(self.shown_draft):
            self.shown_draft = text
        return self.shown_draft

    def finish(self, text: str) -> None:
        """Emit whatever makes the deltas add up to `text`, the final text of the reply.

        The model may not have streamed at all, or cleaning the reply may have changed its text.
        """
        if self._emitter is None:
            return
        if not text.encode().startswith(self._sent):
            self.withdraw()
        self._send(text.encode()[len(self._sent) :].decode())

    def withdraw(self) -> None:
        """Tell listeners to discard the deltas that this step has sent."""
        if self._sent and self._emitter:
            self._sent.clear()
            self._emitter.withdraw_text(self.step)

    def _send(self, text: str) -> None:
        if text and self._emitter:
            self._sent += text.encode()
            self._emitter.emit_text(text, self.step)


def call_listener(listener: Listener, event: Event, failed: list[Listener]) -> None:
    """Call a listener, whose exceptions must not stop the request.

    Only its first exception is logged. `failed` collects the listeners that have had one.
    """
    try:
        listener(event)
    except BaseException as error:
        if not is_failure(error):
            raise
        if listener not in failed:
            failed.append(listener)
            logger.exception("an event listener failed; the request goes on")


class _Listeners(Struct, eq=False):
    """Several listeners as one. It calls all of them, even if some raise."""

    each: tuple[Listener, ...]
    _failed: list[Listener] = field(default_factory=list)

    def __call__(self, event: Event) -> None:
        for listener in self.each:
            call_listener(listener, event, self._failed)


def each_listener(listener: Listener | None) -> tuple[Listener, ...]:
    """Undo `combine_listeners`."""
    if isinstance(listener, _Listeners):
        return listener.each
    return () if listener is None else (listener,)


def combine_listeners(*listeners: Listener | None) -> Listener | None:
    """Return one listener that calls each distinct one of `listeners`."""
    given: list[Listener] = []
    for listener in chain.from_iterable(map(each_listener, listeners)):
        if listener not in given:
            given.append(listener)
    return _Listeners(tuple(given)) if len(given) > 1 else next(iter(given), None)
