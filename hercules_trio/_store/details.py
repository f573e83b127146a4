"""Works out what a person wants to know of a stored run: its steps, decisions and prompts.

A run's state keeps only what the loop needs next. It has forgotten the arguments of earlier steps,
and what each model call was sent. Both can be had by replaying the records and taking notes on the
way, which `RunReplay` does.

Someone who reads a long run asks for many pages of it, and for a live run asks again every second.
An open store therefore keeps a few replays, and applies only the records that are new.

Everything here runs inside a transaction, in the store's thread. What it returns is a copy.
"""

from bisect import bisect
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from copy import copy
from itertools import chain
from typing import Any, TypeVar, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from .._context.history import History
from .._run.events import StepEnd, output_of
from .._run.records import (
    CallAnswered,
    CallDecided,
    CallPaused,
    Entry,
    MessageArrived,
    ModelCalled,
    ModelCallEnded,
    PromptSaved,
    RunBegan,
    SummaryCalled,
    WorkBegan,
    WorkEnded,
    WorkResumed,
)
from .._run.result import answer_and_detail, is_complete
from .._run.state import CallState, RunState, TreeState, messages_to_send, waiting_calls
from .._types.details import PausedCall, Prompt, RunDetails, RunInfo, StepDetails
from .._types.messages import INTERRUPTED, AssistantMessage, Message, UserMessage, last_request
from .._types.result import PendingCall, Step
from .._types.view import View
from .._util.errors import ConfigError
from .._util.json_shape import is_same_json
from .._util.secrets import redact, redact_json, registry_version
from .._util.text import counted
from . import inbox
from .database import Database, Row
from .saved import checking_fit, read_entries, read_file
from .transcripts import TranscriptCache

T = TypeVar("T")

# A shorter run is replayed so quickly that keeping it would only push out the long ones.
_LEAST_BATCHES_KEPT, _LEAST_BYTES_KEPT = 32, 2**20
_MOST_KEPT_BYTES = 64 * 2**20
# An estimate of the memory that a step needs, apart from its text.
_STEP_BYTES = 2000
# How many of a sub-agent's latest messages come with its pending call.
_SUB_AGENT_MESSAGES = 8


class _ModelCall(Struct, kw_only=True):
    """All that it takes to work out what a model call was sent."""

    model: str
    saved: PromptSaved | None
    tools_enabled: bool
    # The run's own list, which only grows, and its length at the time. A summary is not sent it.
    transcript: list[Message] | None
    length: int
    view: View
    history: History


class RunReplay:
    """The state of one stored request, with notes on each of its steps and paused calls."""

    def __init__(self, row: Row) -> None:
        self.tree = TreeState()
        # These say what has been replayed. Reading restores API keys, so the known ones matter.
        self.key, self.batches, self.secrets_version = row.key, 0, registry_version()
        self.size = 0
        # The steps by their ids, and then in the order of the timeline. A step's path has the ids
        # of the steps around it and then its own, and the timeline is sorted by those.
        self._steps: dict[int, tuple[StepDetails, tuple[int, ...]]] = {}
        self._timeline: list[StepDetails] = []
        self._paths: list[tuple[int, ...]] = []
        self._model_calls: list[_ModelCall] = []
        # For each run, its latest model call, and the latest record for its turns.
        self._latest_call: dict[int, _ModelCall] = {}
        self._saved_for_turns: dict[int, PromptSaved] = {}
        self._paused: dict[str, PausedCall] = {}
        # The slot of each step's call.
        self._slots: dict[int, int] = {}

    def add(self, entries: Iterable[Entry]) -> None:
        tree = self.tree
        for number, record in entries:
            if isinstance(record, RunBegan):
                self.size += _size_of(record.begin(tree).messages)
                continue
            run = tree.runs[number]
            record.apply(run, tree)
            if (note := _NOTES.get(type(record))) is not None:
                note(self, run, record)

    def note_model_call(self, run: RunState, record: ModelCalled) -> None:
        is_summary = isinstance(record, SummaryCalled)
        call = self._latest_call[run.number] = _ModelCall(
            model=record.name,
            saved=None if is_summary else self._saved_for_turns.get(run.number),
            tools_enabled=not (is_summary or run.exhausted),
            transcript=None if is_summary else run.messages,
            length=len(run.messages),
            view=run.view,
            history=run.history,
        )
        self._model_calls.append(call)
        details = self._add_step(run, record.step)
        details.number, details.turn = len(self._model_calls), run.model_state.turns

    def note_prompt(self, run: RunState, record: PromptSaved) -> None:
        self._latest_call[run.number].saved = record
        if record.messages is None:
            self._saved_for_turns[run.number] = record

    def note_work(self, run: RunState, record: WorkBegan) -> None:
        details = self._add_step(run, record.step)
        if record.slot is not None:
            self._slots[record.step] = record.slot
            details.arguments = run.call(record.slot).shown_arguments()
        elif record.direct_call is not None:
            details.arguments = record.direct_call.arguments

    def note_resumed_work(self, run: RunState, record: WorkResumed) -> None:
        self._steps[record.step][0].output = ""

    def note_end(self, run: RunState, record: StepEnd) -> None:
        details = self._steps[record.step][0]
        details.output = output_of(record)
        self.size += _STEP_BYTES + len(details.output)
        if isinstance(record, ModelCallEnded):
            details.tokens = record.tokens
        elif isinstance(record, WorkEnded):
            self.size += len(record.whole or "") + sum(len(it.data) for it in record.attachments)
            if record.waiting is not None:
                self._add_paused(run, run.call(self._slots[record.step]))

    def note_pause(self, run: RunState, record: CallPaused) -> None:
        self._add_paused(run, run.call(record.slot))

    def note_decision(self, run: RunState, record: CallDecided) -> None:
        approval = run.call(record.slot).approval
        assert approval is not None
        self._paused[approval.id] = _decided(self._paused[approval.id], record)

    def note_answer(self, run: RunState, record: CallAnswered) -> None:
        # An answer may come before its call has paused.
        if record.id not in self._paused:
            found = (it.shown_arguments() for it in run.calls() if it.request.id == record.call_id)
            call = PendingCall(
                record.id, record.route[-1], next(found, {}), "", run.depth, kind="input"
            )
            at = record.at or 0.0
            paused = PausedCall(call=call, agent=run.request.agent, asked_at=at, expires_at=at)
            self._paused[record.id] = paused
        self._paused[record.id] = _decided(self._paused[record.id], record)

    def _add_step(self, run: RunState, step_id: int) -> StepDetails:
        step = self.tree.step(step_id)
        path = (*self._steps[step.parent][1], step_id) if step.parent else (step_id,)
        details = StepDetails(step=step, level=len(path) - 1, agent=run.request.agent)
        self._steps[step_id] = details, path
        self._paths.insert(place := bisect(self._paths, path), path)
        self._timeline.insert(place, details)
        return details

    def _add_paused(self, run: RunState, call: CallState) -> None:
        asked, name, request = call.approval, call.request.name, self.tree.runs[0].request
        assert asked is not None
        self._paused[asked.id] = PausedCall(
            call=PendingCall(
                asked.id,
                name,
                call.shown_arguments(),
                asked.reason,
                run.depth,
                kind=asked.kind,
                script=call.script,
            ),
            agent=run.request.agent,
            asked_at=asked.asked_at,
            expires_at=asked.asked_at + request.pause_timeout_seconds,
            is_external=any(name == it[0] for it in request.external_tools),
        )

    def details(
        self, database: Database, row: Row, info: RunInfo, parts: tuple[slice, slice, slice]
    ) -> RunDetails:
        """`parts` select from the steps, the messages and the decisions."""
        tree, root = self.tree, self.tree.runs[0]
        unread = [record for _, record in inbox.read_all(database, row)[tree.inbox_read :]]
        paused = dict(self._paused)
        for record in unread:
            if isinstance(record, CallAnswered) and record.id in paused:
                paused[record.id] = _decided(paused[record.id], record)
        pending = []
        for waiting in waiting_calls(root, tree) if info.status != "finished" else ():
            if paused[waiting.approval.id].verdict is None:
                own = waiting.run.messages[-_SUB_AGENT_MESSAGES:] if waiting.run.enclosing else []
                pending.append(replace(paused.pop(waiting.approval.id), messages=tuple(own)))
        messages = root.messages + _latest_messages(root, info)
        messages += (
            UserMessage(it.text, it.attachments) for it in unread if isinstance(it, MessageArrived)
        )

        # A run that was cancelled while it had no owner still has the ending from before that.
        has_ended = root.ending is not None and root.ending.reason == info.stop_reason
        answer, detail = answer_and_detail(root, tree) if has_ended else ("", "")
        is_running, request = info.status == "running", root.request
        now = tree.time if root.ending or tree.is_queued else max(tree.time, row.seconds)
        return RunDetails(
            info=replace(info, pending=list(map(_masked_call, info.pending))),
            request=redact(last_request(request.history) if request.text is None else request.text),
            answer=redact(answer),
            detail=redact(detail),
            complete=has_ended and is_complete(root, root.ending) and not unread,
            skill=request.skill,
            limits=request.limits,
            elapsed_seconds=now,
            breaks=tree.breaks.copy(),
            compactions=list(root.compactions),
            steps=[_step_at(it, now, is_running) for it in self._timeline[parts[0]]],
            messages=list(map(_masked_message, messages[parts[1]])),
            pending=list(map(_masked_pause, pending)),
            decisions=list(map(_masked_pause, list(paused.values())[parts[2]])),
            step_count=len(self._timeline),
            message_count=len(messages),
            decision_count=len(paused),
        )

    def prompt(self, database: Database, row: Row, number: int, part: slice) -> Prompt:
        """What the model call with this number was sent. `part` selects from its messages."""
        if number > len(self._model_calls):
            made = counted(len(self._model_calls), "model call")
            raise ConfigError(f"the run {row.run_id!r} has made {made}, and has no call {number}")
        call = self._model_calls[number - 1]

        def read(field: str, kind: type[T]) -> T | None:
            if (digest := getattr(call.saved, field, None)) is None:
                return None
            text = redact(read_file(database, row.run_id, digest).decode())
            return msgspec.json.decode(text, type=kind)

        messages: Sequence[Message] | None = read("messages", list[Message])
        if call.transcript is not None:
            messages = messages_to_send(call.transcript[: call.length], call.view, call.history)
        return Prompt(
            model=call.model,
            system=read("system", str),
            tools=read("tools", list[dict[str, Any]]),
            tools_enabled=call.tools_enabled,
            messages=None if messages is None else list(map(_masked_message, messages[part])),
            message_count=len(messages or ()),
        )


# What to note after each kind of record has been applied. The other kinds need no note.
_NOTES: dict[type, Any] = {
    ModelCalled: RunReplay.note_model_call,
    SummaryCalled: RunReplay.note_model_call,
    PromptSaved: RunReplay.note_prompt,
    WorkBegan: RunReplay.note_work,
    WorkResumed: RunReplay.note_resumed_work,
    CallPaused: RunReplay.note_pause,
    CallDecided: RunReplay.note_decision,
    CallAnswered: RunReplay.note_answer,
    **dict.fromkeys(get_args(StepEnd), RunReplay.note_end),
}


class ReplayCache:
    """The replays of the long runs that were looked at last. Each `StoreSession` has one."""

    def __init__(self, transcripts: TranscriptCache) -> None:
        self._transcripts = transcripts
        # By `Row.number`, with the next to be dropped first.
        self._replays: OrderedDict[int, RunReplay] = OrderedDict()

    def replay_of(self, database: Database, row: Row) -> RunReplay:
        """The replay of all that a run has saved. It is valid until this transaction ends."""
        # It is taken out meanwhile, so that a damaged record cannot leave it half applied.
        replay = self._replays.pop(row.number, None)
        if not replay or (replay.key, replay.secrets_version) != (row.key, registry_version()):
            replay = RunReplay(row)
        if replay.batches < row.batches:
            entries = read_entries(database, row, self._transcripts, start=replay.batches)
            with checking_fit(row):
                replay.add(entries)
            replay.batches = row.batches
        if row.batches >= _LEAST_BATCHES_KEPT or replay.size >= _LEAST_BYTES_KEPT:
            self._replays[row.number] = replay
            # The latest stays whatever its size, since replaying it holds up the store's thread.
            while sum(it.size for it in self._replays.values()) - replay.size > _MOST_KEPT_BYTES:
                self._replays.popitem(last=False)
        return replay

    def clear(self) -> None:
        self._replays.clear()


def _latest_messages(run: RunState, info: RunInfo) -> list[Message]:
    """The messages that have yet to join the transcript. A call that may still run has none."""
    if info.status == "finished":
        return run.closing_messages()
    results = zip(run.round, run.observations(""), strict=True)
    return [*(message for call, message in results if call.stage == "settled"), *run.unread]


def _size_of(messages: list[Message]) -> int:
    files = chain.from_iterable(message.attachments for message in messages)
    return sum(len(message.content) for message in messages) + sum(len(it.data) for it in files)


def _decided(paused: PausedCall, record: CallDecided | CallAnswered) -> PausedCall:
    """Only the first decision on a call counts."""
    if paused.verdict is not None:
        return paused
    decided = record.decided
    return replace(
        paused,
        verdict=decided.verdict,
        decided_by=record.by,
        decided_at=record.at,
        text=decided.answer or decided.reason,
        corrected=None
        if is_same_json(decided.arguments, paused.call.arguments)
        else decided.arguments,
    )


def _step_at(details: StepDetails, now: float, is_running: bool) -> StepDetails:
    """Copy a step. If it is open and the run has no owner, then a crash has cut it off."""
    step: Step = copy(details.step)
    output = redact(details.output)
    if step.outcome == "running":
        step.end = now
        if not is_running:
            step.outcome, output = "cancelled", INTERRUPTED
    return replace(details, step=step, arguments=redact_json(details.arguments), output=output)


def _masked_call(call: PendingCall) -> PendingCall:
    arguments, script = redact_json(call.arguments), call.script and redact(call.script)
    return replace(call, arguments=arguments, reason=redact(call.reason), script=script)


def _masked_pause(paused: PausedCall) -> PausedCall:
    return replace(
        paused,
        call=_masked_call(paused.call),
        messages=tuple(map(_masked_message, paused.messages)),
        text=redact(paused.text),
        corrected=redact_json(paused.corrected),
    )


def _masked_message(message: Message) -> Message:
    if not isinstance(message, AssistantMessage):
        return replace(message, content=redact(message.content))
    calls = tuple(replace(it, arguments=redact_json(it.arguments)) for it in message.tool_calls)
    return AssistantMessage(redact(message.content), calls, redact_json(message.provider_state))
