"""Saves a request's end before it is applied, since what comes of saving can change it."""

from collections.abc import Mapping

from msgspec.structs import replace

from .._bounds.run_scope import RunScope
from .._tool.tool import Tool
from . import wording
from .keeper import Keeper
from .records.of_runs import RunEnded
from .state import RunState


async def save_last(
    ended: RunEnded,
    keeper: Keeper,
    *,
    state: RunState,
    scope: RunScope,
    tools: Mapping[str, Tool],
    answer: str,
) -> RunEnded:
    """Gives the record to commit. The model's `answer`, if any, is kept even by a failure."""
    ending = ended.ending

    def failed(failure: str) -> RunEnded:
        said = answer or wording.store_failed(state, failure, tools)
        changed = replace(
            ending,
            reason="store_error",
            answer=said,
            is_final=False,
            store_failure=failure,
            is_summary=not answer,
        )
        return replace(ended, ending=changed)

    # A failing store stops the run by cancelling it, and a stalling one by using up its time.
    may_be_the_store = ending.reason in ("cancelled", "timeout") and not scope.is_called_off()
    if may_be_the_store and (failure := keeper.failure()):
        ended = failed(failure)
    by = 0.0 if ending.reason == "cancelled" else scope.deadline
    if failure := await keeper.finish(ended, by=by):
        return failed(failure)
    if ending.reason == "answered" and scope.now() >= scope.deadline:
        # The store has the answer, which was in time, but this caller gets it late.
        said = wording.summary(state, "timeout", tools, is_own=False)
        exhausted = tuple(dict.fromkeys((*ending.exhausted, "timeout")))
        time = ending.time + scope.now() - scope.ended_at
        late = replace(
            ending, time=time, reason="timeout", answer=said, exhausted=exhausted, is_summary=True
        )
        return replace(ended, ending=late)
    if scope.is_flagged() and not ended.ending.is_final:
        # Someone cancelled it in the store just as it stopped.
        said = wording.summary(state, "cancelled", tools, is_own=True)
        return replace(
            ended,
            ending=replace(ending, reason="cancelled", answer=said, is_final=True, is_summary=True),
        )
    return ended
