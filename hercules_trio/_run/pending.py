"""Finds the calls of a request that wait for a decision."""

from collections.abc import Iterator
from typing import NamedTuple

from .._data.result import PendingCall
from .state import CallState, Question, RunState, TreeState


class Waiting(NamedTuple):
    run: RunState
    slot: int
    call: CallState
    question: Question
    # The names of the sub-agent tools that lead to the call, and then its own.
    route: tuple[str, ...]


def waiting_in(run: RunState, tree: TreeState, route: tuple[str, ...] = ()) -> Iterator[Waiting]:
    """In the order of the calls. Those below a settled call can never run, so none waits."""
    for slot, call in enumerate(run.round):
        here = (*route, call.request.name)
        if call.stage == "pending" and call.question:
            yield Waiting(run, slot, call, call.question, here)
        elif call.stage in ("running", "lost", "paused"):
            for nested in tree.runs[run.number + 1 :]:
                if nested.step == call.step and not (nested.ending and nested.ending.is_final):
                    yield from waiting_in(nested, tree, here)


def pending_in(run: RunState, tree: TreeState) -> list[PendingCall]:
    return [
        PendingCall(
            id=waiting.question.id,
            name=waiting.call.request.name,
            arguments=waiting.call.shown_arguments(),
            reason=waiting.question.reason,
            depth=waiting.run.depth,
        )
        for waiting in waiting_in(run, tree)
    ]
