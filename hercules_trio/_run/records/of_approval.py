"""Records of calls that wait for a person, and of what that person decides."""

from typing import Any

import msgspec
from msgspec.structs import replace

from ..._data.messages import NOT_RUN
from ..state import Decided, Question, RunState, TreeState
from .base import Change


class CallPaused(Change, frozen=True):
    slot: int
    id: str
    reason: str
    asked_at: float
    values: dict[str, Any] | None = None
    runs_as: str | None = None

    def apply(self, run: RunState, tree: TreeState) -> None:
        call = run.round[self.slot]
        call.question = tree.questions[self.id] = Question(self.id, self.reason, self.asked_at)
        call.stage, call.times_asked = "pending", 0
        call.fix(self.values, self.runs_as)
        call.question.shown = call.values
        if not call.starts:
            call.observation = f"{NOT_RUN}: it needs an approval, and has not had one"


class CallDecided(Change, frozen=True):
    """An approved call goes back to the policies, which may still deny it."""

    slot: int
    decided: Decided

    def apply(self, run: RunState, tree: TreeState) -> None:
        call, decided = run.round[self.slot], self.decided
        assert call.question is not None
        call.question.decided = decided
        if decided.verdict != "approved":
            reason = f": {decided.reason}" if decided.reason else ""
            call.settle_unrun(f"{NOT_RUN}: denied{reason}")
            return
        call.stage = "asked"
        if not call.starts:
            call.observation = NOT_RUN
        if decided.arguments is not None and decided.arguments != call.values:
            if decided.arguments != call.request.arguments:
                call.values = None
            call.request = replace(call.request, arguments=decided.arguments)
            written = msgspec.json.encode(decided.arguments).decode()
            call.preface = f"[The approver changed the arguments to {written}.]\n"
