"""Builds the `Result` of a run that has ended, and explains a stop to the caller.

The result is read off the run's state, so a stored run gives the same result in any process.
"""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from .._context.view import checksum_of
from .._repair.text_calls import calls_in_text
from .._tool.tool import Tool
from .._types.limits import StopReason
from .._types.messages import INTERRUPTED, AssistantMessage, Message, ToolMessage, version_for
from .._types.result import ErrorInfo, Result, first_to_run_out
from .._types.view import LastView, Withheld
from .._util.text import counted, one_line
from .state import WHOLE, Ending, RunState, TreeState, pending_calls, waiting_calls

STOPPED_BECAUSE = "Stopped because "
HAD_WRITTEN = "The model had written:"
QUEUED_ANSWER = "The run has no answer yet."

# The most tool calls that the explanation of a stop lists.
_LISTED_CALLS = 10

# For each stop reason: what happened, and the setting that allows more.
_STOPS: dict[StopReason, tuple[str, str | None]] = {
    "max_iterations": ("the limit on iterations was reached", "max_iterations"),
    "timeout": ("the time limit was reached", "timeout_seconds"),
    "max_recursion_depth": ("the depth limit was reached", "max_recursion_depth"),
    "max_tool_calls": ("the limit on tool calls was reached", "max_tool_calls"),
    "max_total_tokens": ("the token limit was reached", "max_total_tokens"),
    "max_cost_usd": ("the cost limit was reached", "max_cost_usd"),
    "repeated_calls": ("the same calls kept giving the same outputs", "max_repeated_calls"),
    "cancelled": ("the request was cancelled", None),
    "model_error": ("the model failed", None),
    "max_output_tokens": ("the model reached its cap on output (max_output_tokens)", None),
    "paused": ("a call needs approval", None),
    "account_exhausted": ("an account has too little left", None),
    "store_error": ("the store failed", None),
    "blocked": ("a message was blocked", None),
}


def result_of(
    run: RunState, tree: TreeState, *, run_id: str | None, output: Any, abandoned: list[str]
) -> Result[Any]:
    """`output` and `abandoned` are passed in because records hold no live objects or threads."""
    ending, request = run.ending, run.request
    assert ending is not None
    is_answered = ending.reason == "answered"
    error = run.model_state.error() if ending.reason == "model_error" else None
    if ending.store_failure is not None:
        error = ErrorInfo("store", None, ending.store_failure, retryable=True)
    answer, detail = answer_and_detail(run, tree)
    messages = run.messages + run.closing_messages()
    history = run.history
    needs_version_2 = history.with_attachments or history.system_texts
    is_refused = error is not None and error.kind == "refused"
    has_view = request.has_window or run.view is not WHOLE or is_refused
    return Result(
        answer=answer,
        detail=detail,
        forced_skill=request.skill if request.skill and request.was_skill_forced() else None,
        stop_reason=ending.reason,
        exhausted=list(ending.exhausted),
        complete=is_complete(run, ending),
        output=output if is_answered else None,
        error=error,
        skill=request.skill,
        usage=run.usage(),
        limits=request.limits,
        elapsed_seconds=ending.time - run.began,
        steps=list(run.steps),
        messages=messages,
        abandoned=abandoned,
        version=2 if needs_version_2 else version_for(messages[len(history) :]),
        run_id=run_id,
        pending=pending_calls(run, tree) if ending.reason == "paused" else [],
        breaks=tree.breaks.copy(),
        compactions=list(run.compactions),
        view=_last_view(run, messages) if has_view else None,
    )


def answer_and_detail(run: RunState, tree: TreeState) -> tuple[str, str]:
    """Our explanation quotes tools, providers and accounts, and `answer` may reach an end user."""
    ending = run.ending
    assert ending is not None
    if not ending.is_summary:
        return ending.answer, ""
    return f"{STOPPED_BECAUSE}{what_stopped(ending.reason, run, tree)}.", ending.answer


def is_complete(run: RunState, ending: Ending | None) -> bool:
    if ending is None or ending.reason != "answered" or ending.exhausted:
        return False
    return not (run.has_cut_prompt or run.unread or first_to_run_out(run.steps))


def _last_view(run: RunState, messages: list[Message]) -> LastView:
    """What a request that comes `after` this one needs in order to keep the same view."""
    known, request = run.model_state, run.request
    view = replace(run.view, withheld=_to_withhold_next(run))
    return LastView(
        view=view,
        window=known.fitted_to,
        tokens=known.known_tokens - request.fixed_tokens if known.known_tokens else None,
        model=known.counted_by,
        messages=known.known_messages,
        checksum=checksum_of(run.history, messages, view, known.known_messages),
        billed_input=known.billed_input,
    )


def _to_withhold_next(run: RunState) -> Withheld:
    """The messages that the next request must leave out, because a content filter refused them."""
    known, messages = run.model_state, run.messages
    withheld, failure = run.view.withheld.minus(known.suspects), known.failure
    has_failed = run.ending is not None and run.ending.reason == "model_error"
    if not (has_failed and failure and failure.is_prompt_refused):
        return withheld
    # If the refused prompt added one message, that one is to blame. If it added several tool
    # results or sent messages, the next request has to find the right one by trial.
    is_first = not known.turns and len(messages) <= len(run.history) + 1
    is_alone = is_first or isinstance(messages[-2], AssistantMessage)
    return withheld.plus(Withheld((len(messages) - 1,))) if is_alone else withheld


def what_stopped(reason: StopReason, run: RunState, tree: TreeState) -> str:
    """The words for `reason` that may be shown to anybody."""
    if reason == "paused" and all(it.call.waits_for_input() for it in waiting_calls(run, tree)):
        return "a call is waiting for an answer"
    return _STOPS[reason][0]


def setting_behind(reason: StopReason) -> str | None:
    """The field of `BoundedExecutionOptions` that would have allowed more."""
    return _STOPS[reason][1] if reason in _STOPS else None


def stop_detail(
    run: RunState,
    reason: StopReason,
    tools: Mapping[str, Tool],
    is_own_limit: bool,
    cause: str | None = None,
) -> str:
    """Write `Result.detail`: what stopped the run, and what it had done by then.

    A limit's value is named only if `is_own_limit`, since otherwise an outer one may have applied.
    """
    what, setting = _STOPS[reason]
    if reason == "model_error":
        what += f": {run.model_state.error().message.rstrip('.')}"
    elif reason in ("store_error", "blocked") and cause:
        what += f": {cause.rstrip('.')}"
    elif reason in ("account_exhausted", "paused") and cause is not None:
        what = cause
    elif setting and is_own_limit:
        what += f" ({setting} = {getattr(run.request.limits, setting):g})"
    elif setting:
        what += f" ({setting})"
    if setting and cause is not None:
        what += f": {cause}"
    if run.unparsed is not None and reason not in ("model_error", "store_error"):
        what += f", after a call that the provider could not parse ({run.unparsed})"
    full_stop = "" if what.endswith((".", "?", "!", "…")) else "."
    return f"{STOPPED_BECAUSE}{what}{full_stop} {_progress_so_far(run, tools)}"


def _progress_so_far(run: RunState, tools: Mapping[str, Tool]) -> str:
    new = run.messages[len(run.request.history) :] + run.closing_observations()
    observations = [message for message in new if isinstance(message, ToolMessage)]
    finished = [message for message in observations if not message.is_error]
    parts = []
    if finished:
        listed = "; ".join(
            f"{message.name} gave {one_line(message.content, 300) or 'no output'}"
            for message in finished[-_LISTED_CALLS:]
        )
        latest = f", the last {_LISTED_CALLS} of them" if len(finished) > _LISTED_CALLS else ""
        parts.append(f"{counted(len(finished), 'tool call')} finished{latest}: {listed}.")
    nested = [s for s in run.steps if s.kind == "tool" and s.depth > run.depth]
    if done_below := sum(step.outcome == "ok" for step in nested):
        parts.append(f"{counted(done_below, 'nested tool call')} finished.")
    elif not finished:
        parts.append("No tool call finished.")
    for message in observations[-_LISTED_CALLS:]:
        if message.status == "interrupted":
            found = one_line(message.content.partition(INTERRUPTED)[2].lstrip(". "), 1000)
            parts.append(f"{message.name} was interrupted{f' ({found})' if found else ''}.")
    said = [m.content for m in new if isinstance(m, AssistantMessage) and m.content.strip()]
    draft = (run.draft or (said[-1] if said else "")).strip()
    if draft and "<tool_call" not in draft and not calls_in_text(draft, tools, repair=True):
        parts.append(f"{HAD_WRITTEN} {draft}")
    return " ".join(parts)


def steps_running_at(run: RunState, deadline: float) -> str:
    """Name the steps that were running when the time ran out: the innermost of each branch."""
    running = [step for step in run.steps if step.end >= deadline]
    running = [step for step in running if step.outcome == "overran"] or running
    parents = {step.parent for step in running}
    names = dict.fromkeys(f"{step.kind} {step.name}" for step in running if step.id not in parents)
    return ", ".join(names) or "the next model call"
