"""Puts a tool call to the policies, and pauses it if a person has to decide.

Policies and people are shown the values that will run, which are the arguments after validation.
Nobody is asked about a call that is invalid, or that a policy has denied.

An approval survives a restart like this:

1. `review` commits `CallPaused`, with those values and with a description of the tool (`runs_as`).
   The other calls of the round finish, and the run stops with `paused`.
2. `resume`, in any process, rebuilds the state and commits `CallDecided` (`_agent/stored.py`).
3. The tool step validates the call again, because Python objects cannot be stored, and calls
   `review` again. The call runs only if it comes out with the saved values and the same `runs_as`.
   Otherwise the person is asked again.
"""

import inspect
import time
from collections.abc import Iterable
from typing import Any, cast

import trio

from .._limits.context import CallKey, LoopContext
from .._schema.json_values import (
    as_json,
    has_unseen_default,
    with_saved_defaults,
    with_saved_generated_fields,
)
from .._tool.observation import as_tool_error
from .._tool.tool import Deny, Pause, PolicyResult, Tool
from .._types.errors import ToolError
from .._types.messages import ToolCall
from .._util.json_shape import is_same_json
from .._util.log import logger
from .._util.pacing import paced
from .._util.secrets import redact
from .._util.text import cut, encodable
from .context import RunContext
from .records import CallApproved, CallPaused
from .state import CallState
from .user_code import CALLS_USED_UP, ActiveCall, StepResult, begin_step, run_step

# Asking a policy counts against no limit, so a policy that crashes the process needs this bound.
_MOST_ASKS = 3


async def review(run: RunContext, call: ActiveCall, state: CallState | None) -> str | None:
    """Return why a validated call is denied, or `None` if it is now approved or pending.

    `state` is `None` for a call that a tool made with `ctx.call_tool`.
    """
    setup, tool = run.setup, call.tool
    if state and state.stage == "pending":
        return None
    try:
        values = tool.bound_as_json(call.bound, call.request.arguments)
        change = None
        if state and state.runs_as:
            change = await _restore_saved_values(call, values, _runs_as(run, tool, values), state)
    except Exception as error:
        return str(as_tool_error(error, f"tool {tool.name}", setup.config.expose_tool_errors))
    if state and state.values is not None and not change:
        values = state.values
    if state and change and state.starts:
        # The call has started before. Running it with other values would reuse its idempotency
        # key, so a service would take it for the earlier call.
        return change

    asks_policies = setup.policies and (state is None or state.stage == "asked" or change)
    if asks_policies and (denial := await _ask_policies(run, call, values)):
        return denial

    reason = None
    if state and state.is_approved_by_a_person():
        reason = await _reason_to_ask_again(run, call, values, change)
    elif call.pause_reasons:
        reason = _joined(run, call.pause_reasons)
    elif tool.name in setup.gated:
        reason = f"{tool.name} needs approval"
    if reason is not None:
        return _obstacle(run, call) or _pause(run, call, values, reason)
    if state and call.slot is not None and (asks_policies or state.values is None):
        run.commit(CallApproved(call.slot, *_values_to_save(run, call, values)))
    return None


async def _ask_policies(run: RunContext, call: ActiveCall, values: dict[str, Any]) -> str | None:
    """Run the policies as one step. A policy that raises or runs out of time denies the call."""

    async def ask_each(ctx: LoopContext) -> str | None:
        for policy in run.setup.policies:
            await trio.lowlevel.checkpoint_if_cancelled()
            if reason := call.reason_to_halt(run):
                return reason
            # Each policy gets a copy, so that one which changes its argument misleads no other.
            answer = policy(ToolCall(call.request.id, call.tool.name, as_json(values, values)), ctx)
            decision: PolicyResult = await answer if inspect.isawaitable(answer) else answer
            if isinstance(decision, Deny):
                return f"denied: {decision.reason}"
            if decision is False:
                return "denied"
            if isinstance(decision, Pause):
                call.pause_reasons += (str(decision.reason),)
            elif decision is not None and decision is not True:
                raise TypeError(f"a policy returns None, a bool, Deny or Pause, not {decision!r}")
        return None

    if obstacle := _obstacle(run, call):
        return obstacle
    if call.slot is not None and run.state.call(call.slot).policy_attempts >= _MOST_ASKS:
        return "denied: the run was cut off each time the policy was asked"
    result, start = StepResult(), call.start_record(run, "approval")
    if not await begin_step(run, start):
        return call.reason_to_halt(run) or "the request was stopped"
    # Policies are not asked on every attempt. Calls that they make therefore get idempotency keys
    # of their own, so that the keys of the tool's calls stay the same.
    key = CallKey(f"{call.key.path}\n(policy)")
    await run_step(
        run, ask_each, result, start=start, under=call.under, key=key, call_id=call.request.id
    )
    if result.failed:
        return f"denied: {result.error}" if result.error else "no approval came in time"
    return cast(str | None, result.value)


def _pause(run: RunContext, call: ActiveCall, values: dict[str, Any], reason: str) -> str | None:
    """Make the call pending. If the run could not be resumed, return a denial instead."""
    journal = run.journal
    if obstacle := run.why_it_cannot_pause(is_direct=call.slot is None):
        denial = f"it needs approval, and {obstacle}"
        logger.warning("a call of %s was denied: %s", call.tool.name, denial)
        return f"denied: {denial} ({reason})"
    assert call.slot is not None
    # The id has a part of the request's random key, so a decision for another run cannot match.
    name = f"{len(journal.tree.approvals) + 1}-{journal.key()[:6]}"
    saved, runs_as = _values_to_save(run, call, values)
    run.commit(CallPaused(call.slot, name, reason, time.time(), values=saved, runs_as=runs_as))
    return None


async def _reason_to_ask_again(
    run: RunContext, call: ActiveCall, values: dict[str, Any], change: str | None
) -> str | None:
    """For a call that a person has approved, say why the approval no longer covers it, if so."""
    assert call.slot is not None
    state = run.state.call(call.slot)
    assert state.approval and state.approval.decided
    if change:
        return _joined(run, (change, *call.pause_reasons))
    if state.values is not None or state.approval.decided.arguments is None:
        return None
    # The remaining checks are for a person who approved the call with corrected arguments. Only
    # then does a policy's `Pause` count again, and only if its reason is new.
    if call.pause_reasons and _joined(run, call.pause_reasons) != state.approval.reason:
        return _joined(run, call.pause_reasons)
    shown = state.approval.shown
    if shown is not None and has_unseen_default(values, call.request.arguments, shown):
        return "the correction leaves out a value, and its default is not what was shown"
    # Suppose that a validator turns euros into cents. The person was shown cents and wrote cents,
    # and validation has now converted that amount a second time.
    if not is_same_json(values, call.request.arguments):
        again = await _try_bind(call.tool, values)
        if again is None or not is_same_json(call.tool.bound_as_json(again, values), values):
            return "validation has changed the corrected arguments"
    return None


async def _restore_saved_values(
    call: ActiveCall, fresh: dict[str, Any], runs_as: str, state: CallState
) -> str | None:
    """Bind the call to the values that were saved for it, or else return what has changed.

    `fresh` are the values that validation has just given. They differ from the saved ones if a
    default is generated, such as an id or a timestamp, or if the tool's code has changed.
    """
    tool, written, saved = call.tool, call.request.arguments, state.values
    if state.runs_as != runs_as:
        return f"it was approved as {state.runs_as}, and would now run as {runs_as}"
    if saved is None or is_same_json(fresh, saved):
        return None
    # First try the model's arguments with the saved defaults. Then try the saved values themselves,
    # which works where a validator reads the clock, as it would to resolve "tomorrow".
    for arguments in (with_saved_defaults(written, fresh, saved), saved):
        if (bound := await _try_bind(tool, arguments)) is not None:
            bound = with_saved_generated_fields(bound, written, saved)
            if is_same_json(tool.bound_as_json(bound, written), saved):
                call.bound = bound
                return None
    return "the tool has changed, and would not run with the values that were approved"


async def _try_bind(tool: Tool, arguments: dict[str, Any]) -> Any:
    """Return the bound arguments, or `None` if the tool refuses them."""
    try:
        return await paced(tool.bind, arguments)
    except ToolError:
        return None


def _values_to_save(
    run: RunContext, call: ActiveCall, values: dict[str, Any]
) -> tuple[dict[str, Any] | None, str | None]:
    """The `values` and `runs_as` of a record. Values that equal the arguments are left out."""
    if run.journal.writer is None:
        return None, None
    is_as_written = is_same_json(values, call.request.arguments)
    return None if is_as_written else values, _runs_as(run, call.tool, values)


def _runs_as(run: RunContext, tool: Tool, values: dict[str, Any]) -> str:
    """Describe the tool, with the folder that it acts in if the run has moved to another."""
    folder = relocation.location_suffix(values) if (relocation := run.journal.relocation) else ""
    return encodable(redact(tool.runs_as() + folder))


def _joined(run: RunContext, reasons: Iterable[str]) -> str:
    text = "; ".join(dict.fromkeys(reasons))
    return cut(encodable(redact(text)), run.setup.config.max_tool_output_chars)


def _obstacle(run: RunContext, call: ActiveCall) -> str | None:
    """Why the call could not run anyway. Nobody should be asked to approve such a call."""
    return CALLS_USED_UP if run.budget.calls_left() <= 0 else call.reason_to_halt(run)
