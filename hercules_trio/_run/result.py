"""The `Result` that follows from the state of a run that has ended."""

from typing import Any

from .._data.result import ErrorInfo, Result
from . import wording
from .pending import pending_in
from .state import RunState, TreeState


def result_of(
    run: RunState, tree: TreeState, *, run_id: str | None, output: Any, abandoned: list[str]
) -> Result[Any]:
    """`output` and `abandoned` are live objects and threads, which no record can hold."""
    ending, request = run.ending, run.request
    assert ending is not None
    is_answered = ending.reason == "answered"
    error = run.conversation.error() if ending.reason == "model_error" else None
    if ending.store_failure is not None:
        error = ErrorInfo("store", None, ending.store_failure, retryable=True)
    return Result(
        answer=ending.answer,
        stop_reason=ending.reason,
        exhausted=list(ending.exhausted),
        complete=is_answered and not ending.exhausted,
        output=output if is_answered else None,
        error=error,
        skill=request.skill,
        usage=run.usage(),
        limits=request.limits,
        elapsed_seconds=ending.time - run.began,
        steps=list(run.steps),
        # Calls that a stop left open get observations here, which makes this valid history.
        messages=run.messages + run.observations(wording.STOPPED),
        abandoned=abandoned,
        run_id=run_id,
        pending=pending_in(run, tree) if ending.reason == "paused" else [],
        breaks=tree.breaks.copy(),
    )
