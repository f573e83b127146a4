"""Records of tool calls, and of the steps in which the user's code runs.

A `slot` is a call's place in the run's open round. A call made by `ctx.call_tool` has none.
"""

from typing import Any

from ..._data.attachment import Attachment
from ..._data.messages import INTERRUPTED, NOT_RUN, ToolCall
from ..._data.result import Outcome, Step, StepKind
from ..state import CallStage, OpenStep, RunState, TreeState
from .base import Change

_UNFINISHED: dict[Outcome, CallStage] = {"cancelled": "lost", "paused": "paused"}


class CalledDirectly(Change, frozen=True):
    def apply(self, run: RunState, tree: TreeState) -> None:
        tree.direct_calls += 1


class CallApproved(Change, frozen=True):
    slot: int
    values: dict[str, Any] | None = None
    runs_as: str | None = None

    def apply(self, run: RunState, tree: TreeState) -> None:
        run.round[self.slot].stage = "approved"
        run.round[self.slot].fix(self.values, self.runs_as)


class CallRefused(Change, frozen=True):
    slot: int
    observation: str

    def apply(self, run: RunState, tree: TreeState) -> None:
        run.round[self.slot].settle_unrun(self.observation)


class WorkBegan(Change, frozen=True, kw_only=True):
    """A tool, a policy or a handler is about to run."""

    time: float
    step: int
    parent: int | None
    depth: int
    kind: StepKind
    name: str
    slot: int | None = None
    # A call that has no slot is given here, for listeners. It is never run again.
    direct_call: ToolCall | None = None
    is_repeatable: bool | None = None

    def apply(self, run: RunState, tree: TreeState) -> None:
        step = Step(
            id=self.step,
            parent=self.parent,
            depth=self.depth,
            kind=self.kind,
            name=self.name,
            start=self.time,
            end=self.time,
            outcome="running",
        )
        call = None
        if self.kind == "tool":
            for charged in (run, *run.enclosing):
                charged.tally.tool_calls += 1
            if self.slot is not None:
                call = run.round[self.slot]
                call.stage, call.step, call.observation = "running", self.step, INTERRUPTED
                if not call.starts:
                    call.was_repeatable = self.is_repeatable
                call.starts += 1
        elif self.slot is not None:
            run.round[self.slot].times_asked += 1
        elif self.kind == "handler":
            run.handler_was_asked = True
        if self.depth > run.depth:
            run.reach(self.depth)
        tree.open_step(OpenStep(step, run, call))


class WorkEnded(Change, frozen=True):
    time: float
    step: int
    outcome: Outcome
    output: str
    failed: bool
    attachments: tuple[Attachment, ...] = ()

    def apply(self, run: RunState, tree: TreeState) -> None:
        if call := tree.close_step(self.step, self.time, self.outcome).call:
            call.stage = _UNFINISHED.get(self.outcome, "settled")
            call.observation, call.failed = self.output, self.failed
            call.attachments = self.attachments


class StepWithdrawn(Change, frozen=True):
    """A stop came while a step's beginning was being saved, so it never ran and costs nothing."""

    time: float
    step: int

    def apply(self, run: RunState, tree: TreeState) -> None:
        closed = tree.close_step(self.step, self.time, "cancelled")
        if closed.step.kind == "tool":
            for charged in (run, *run.enclosing):
                charged.tally.tool_calls -= 1
        elif closed.step.kind == "handler":
            run.handler_was_asked = False
        if call := closed.call:
            call.starts -= 1
            call.stage = "lost"
            if not call.starts:
                call.stage, call.step, call.observation = "approved", None, NOT_RUN


class WorkLost(Change, frozen=True):
    """The records broke off while this step was running, so nobody knows what it did."""

    step: int

    def apply(self, run: RunState, tree: TreeState) -> None:
        if call := tree.close_step(self.step, tree.time, "cancelled").call:
            call.stage = "lost"


class WorkResumed(Change, frozen=True):
    """An unfinished call of a sub-agent goes on, in the step that it had and at no new charge."""

    time: float
    step: int
    slot: int

    def apply(self, run: RunState, tree: TreeState) -> None:
        step, call = tree.step(self.step), run.round[self.slot]
        step.outcome = call.stage = "running"
        step.stop_reason, call.observation = None, INTERRUPTED
        call.idle += self.time - step.end
        tree.open_steps[self.step] = OpenStep(step, run, call)
        tree.time = self.time
