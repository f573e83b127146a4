"""Turns a stored run's records back into its events, and numbers them for `Agent.watch`.

A watcher may leave at any event and come back in another process, so the numbers must depend only
on the records. Events are counted from 1, and `seq` is that count times `_SLOT`.

The text that the outermost run's model is writing has no records yet. Watchers read it from drafts,
each in pieces of different sizes. It directly follows the `StepStarted` of its step, so a piece has
that event's `seq` plus the length of the text so far, and any `seq` says how much has been seen.
That works for only one text at a time, so a nested run's text comes whole when its step ends.

The next two numbers are always set aside: one to withdraw the text, and one to send it again.
"""

from collections import deque

from msgspec.structs import replace

from ..events import (
    ApprovalDecided,
    Event,
    StepFinished,
    StepStarted,
    TextDelta,
    TextWithdrawn,
    UserData,
)
from .events import EventEmitter
from .records import (
    CallDecided,
    Entry,
    ModelFailed,
    ModelReplied,
    Restarted,
    RunBegan,
    RunEnded,
    StepWithdrawn,
)
from .state import RunState, TreeState

# A `seq` stays below 2**53, and so is exact in JavaScript, for up to 2**28 events.
_SLOT = 2**25


class EventReplay:
    """Takes the records of one request in order, and puts the events past `after` in `events`."""

    def __init__(self, run_id: str, after: int) -> None:
        self.tree = TreeState()
        self.events: deque[Event] = deque()
        self._run_id = run_id
        self._emitters: list[EventEmitter] = []
        # The `seq` of the latest event that the watcher has been given, and how many numbers the
        # records so far have used.
        self._seen, self._count = after, 0
        # The start of the outermost run's open model call. Other events wait for that call to end.
        self._writing: StepStarted | None = None
        self._deferred: list[Event] = []

    def add(self, entry: Entry) -> None:
        number, record = entry
        if isinstance(record, RunBegan):
            self._begin(record)
        else:
            record.apply(self.tree.runs[number], self.tree)
        emitter = self._emitters[number]
        if isinstance(record, RunBegan | Restarted) and number == 0:
            given = record.request if isinstance(record, RunBegan) else record
            if given.user_data is not None:
                self._on_event(UserData(1, None, 0, record.time, given.user_data))
        if isinstance(record, CallDecided):
            self._add_decision(self.tree.runs[number], record)
        if isinstance(record, ModelReplied | ModelFailed | StepWithdrawn):
            self._end_text(record, emitter)
        # A process that stops leaves the run for another, just as a crash does. That is no end.
        ending = record.ending if isinstance(record, RunEnded) and number == 0 else None
        if ending is None or ending.is_final or ending.reason != "cancelled":
            emitter.on_record(record)

    def add_draft(self, step: int, text: str) -> None:
        """Give the watcher what it lacks of the text that `step` has written so far."""
        if self._writing is not None and self._writing.step == step and len(text) < _SLOT - 1:
            self._add_text(self._writing, text)

    def withdraw_draft(self) -> None:
        """Call this if the process that was writing a reply has gone."""
        if (it := self._writing) is not None:
            withdrawn = TextWithdrawn(it.run, it.step, it.depth, it.time)
            self._give(withdrawn, (self._count + 1) * _SLOT)

    def _begin(self, record: RunBegan) -> None:
        tree, run = self.tree, record.begin(self.tree)
        emitter = EventEmitter(
            listeners=(self._on_event,),
            failed=[],
            run=run,
            tree=tree,
            run_id=run.number + 1,
            outer_run_id=None if record.outer is None else record.outer + 1,
            stored_run_id=self._run_id,
            now=lambda: tree.time,
            origin=0.0,
            known_messages=len(record.request.history),
        )
        self._emitters.append(emitter)

    def _add_decision(self, run: RunState, record: CallDecided) -> None:
        approval, decided = run.call(record.slot).approval, record.decided
        assert approval is not None and decided.verdict != "answered"
        where = run.number + 1, None, run.depth, self.tree.time
        what = approval.id, decided.verdict, decided.arguments, record.by
        self._on_event(ApprovalDecided(*where, *what))

    def _end_text(
        self, record: ModelReplied | ModelFailed | StepWithdrawn, emitter: EventEmitter
    ) -> None:
        text = record.message.content if isinstance(record, ModelReplied) else ""
        if (it := self._writing) is None or it.step != record.step:
            if text:
                emitter.emit_text(text, record.step)
            return
        is_kept = isinstance(record, ModelReplied) and not record.is_rewritten
        # A watcher may have had the text withdrawn, if its owner was wrongly taken for dead.
        if is_kept and self._seen < (self._count + 1) * _SLOT:
            self._add_text(it, text)
        elif not isinstance(record, StepWithdrawn):
            self.withdraw_draft()
            if text:
                delta = TextDelta(it.run, it.step, it.depth, it.time, text)
                self._give(delta, (self._count + 2) * _SLOT)
        self._count += 2

    def _add_text(self, start: StepStarted, text: str) -> None:
        first = self._count * _SLOT
        if rest := text[max(0, self._seen - first) :]:
            delta = TextDelta(start.run, start.step, start.depth, start.time, rest)
            self._give(delta, first + min(len(text), _SLOT - 1))

    def _on_event(self, event: Event) -> None:
        writing = self._writing
        if writing and not (isinstance(event, StepFinished) and event.step == writing.step):
            self._deferred.append(event)
            return
        self._count += 1
        self._give(event, self._count * _SLOT)
        if writing:
            deferred, self._deferred, self._writing = self._deferred, [], None
            for later in deferred:
                self._on_event(later)
        elif isinstance(event, StepStarted) and event.kind == "model":
            self._writing = event if event.run == 1 and not event.is_summary else None

    def _give(self, event: Event, seq: int) -> None:
        if seq > self._seen:
            self._seen = seq
            self.events.append(replace(event, seq=seq))
