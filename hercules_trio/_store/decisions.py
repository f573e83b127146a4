"""Checks the decisions that a caller passes to `resume`, and turns them into records.

An approval survives a restart because the question and the answer are both records in the store,
and nothing about either is kept in memory:

1. `_run/approval.py` commits `CallPaused`, with an id and the values that the person will see. The
   run stops, and `StoreWriter.finish` saves its records, marks its row "paused" and releases it.
2. `resume`, in any process, loads the records and rebuilds the state (`saved.py`). The call is
   pending again, under the same id.
3. This module checks all the decisions against that state. The run has not been claimed yet, so if
   any decision is refused, none is applied and the store is unchanged.
4. `_agent/stored.py` claims the run, provided that it has not changed since step 2, and commits
   the `CallDecided` records from `decision_records`. Competing decisions cannot both be applied,
   because the loser must load the run again and is checked against the winner.
5. The records are saved in order, and a tool starts only once the record of its start is on disk
   (`writer.py`). So the decision is always saved before the tool runs. After a crash from then on,
   the rebuilt state has the decision, and the person is not asked again. After an earlier crash,
   the call is still pending and has not run.

`_run/approval.py` then lets the call run only with the values that were approved. In a fleet, the
caller saves the decisions and a worker runs the call, which works in the same way.

The answer to a call that has returned `Wait` takes the same steps, as a `CallAnswered` record. If
the run is still in use, that record goes to its inbox instead (`_agent/steering.py`).
"""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from .._run.records import CallAnswered, CallDecided, Record
from .._run.replies import storable
from .._run.state import (
    CallState,
    Decided,
    TreeState,
    WaitingCall,
    open_calls,
    pending_id_of,
    waiting_calls,
)
from .._schema.types import as_arguments
from .._tool.observation import is_rendered_as_json, observed
from .._tool.tool import Answer, Decision, Deny, Tool
from .._types.errors import ToolError
from .._types.messages import ToolCall
from .._util.errors import ConfigError
from .._util.json_shape import is_same_json
from .._util.log import logger
from .._util.pacing import paced
from .._util.secrets import redact
from .._util.text import encodable, one_line

MAX_DECISION_BYTES = 2**20

_EXPIRED = Decided("expired", "the request for approval expired")
_NO_ANSWER = Decided("expired", "no answer came in time")


class StartedCall(NamedTuple):
    # The number of its run, and the names of the sub-agent tools that lead to it and then its own.
    number: int
    call: CallState
    route: tuple[str, ...]


def read_decisions(given: Mapping[str, Decision] | None) -> dict[str, Decided]:
    """Validate the `decisions` argument of `resume`, and convert it to the form that is stored."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise ConfigError("decisions must be a dict whose keys are the ids of pending calls")
    return {name: _read_decision(one_line(name, 80), decision) for name, decision in given.items()}


def _read_decision(name: str, decision: Decision) -> Decided:
    if isinstance(decision, bool):
        decided = Decided("approved" if decision else "denied")
    elif isinstance(decision, Deny):
        decided = Decided("denied", redact(encodable(str(decision.reason))))
    elif isinstance(decision, Answer):
        try:
            text, attachments = observed(decision.value)
        except ToolError as error:
            raise ConfigError(f"the answer to {name} cannot be used: {error}") from None
        if attachments:
            raise ConfigError(f"the answer to {name} cannot have attachments")
        is_json = is_rendered_as_json(decision.value)
        decided = Decided("answered", answer=redact(text), is_json=is_json)
    elif isinstance(decision, dict):
        try:
            call = storable(ToolCall("", "", as_arguments(decision)))
        except ToolError as error:
            raise ConfigError(f"the decision on {name} has {error}") from None
        if call.error:
            raise ConfigError(f"the decision on {name} has {call.error}")
        # Pass the arguments through JSON, so that a repeated decision equals the stored one.
        decided = Decided("approved", "", msgspec.json.decode(msgspec.json.encode(call.arguments)))
    else:
        raise ConfigError(
            f"the decision on {name} must be True, False, a Deny, an Answer or a dict of "
            f"arguments, not a {type(decision).__name__}"
        )
    if len(msgspec.json.encode(decided)) > MAX_DECISION_BYTES:
        raise ConfigError(f"the decision on {name} is larger than {MAX_DECISION_BYTES >> 20} MiB")
    return decided


def started_calls(tree: TreeState, key: str) -> dict[str, StartedCall]:
    """The calls that can be answered, by their pending ids. `key` is the request's random key.

    Those are the calls that wait, and those that may have given their id to someone and be about
    to wait, or that a crash has cut off before they could.
    """
    return {
        pending_id_of(key, run, call): StartedCall(run.number, call, route)
        for run, slot, route in open_calls(tree.runs[0], tree)
        if (call := run.call(slot)).waits_for_input() or call.stage in ("running", "lost")
    }


def check_against_earlier(decisions: Mapping[str, Decided], tree: TreeState, key: str) -> None:
    """Refuse an unknown id, a decision of the wrong kind, and one that contradicts a saved one.

    Repeating a saved decision is allowed, so that a caller can safely retry `resume`.
    """
    started = started_calls(tree, key) if decisions else {}
    for name, decided in decisions.items():
        approval = tree.approvals.get(name)
        if approval is None and name not in started:
            pending = ", ".join(
                waiting.approval.id for waiting in waiting_calls(tree.runs[0], tree)
            )
            hint = f"those pending are {one_line(pending)}" if pending else "none is pending"
            raise ConfigError(f"the run has no call with the id {one_line(name, 80)!r}; {hint}")
        is_input = approval is None or approval.kind == "input"
        if is_input and decided.verdict == "approved":
            raise ConfigError(f"the call {name} has run, and waits for an answer, not an approval")
        if not is_input and decided.verdict == "answered":
            raise ConfigError(f"the call {name} needs an approval, not an answer")
        earlier = approval.decided if approval else None
        if earlier is None or earlier.verdict == "expired":
            continue
        if earlier.verdict != decided.verdict:
            raise ConfigError(f"the call {name} has already been {earlier.verdict}")
        if not is_same_json(earlier.arguments, decided.arguments):
            raise ConfigError(f"the call {name} has already been approved, with other arguments")
        if earlier.answer != decided.answer:
            raise ConfigError(f"the call {name} has already been answered, with another value")


def undecided(decisions: Mapping[str, Decided], tree: TreeState) -> dict[str, Decided]:
    """Those of `decisions` that do not merely repeat a saved one."""
    return {
        name: decided
        for name, decided in decisions.items()
        if name not in tree.approvals or tree.approvals[name].decided is None
    }


def check_none_is_too_late(decisions: Mapping[str, Decided], tree: TreeState) -> None:
    """Refuse a new approval or answer for a finished run, or its sender would think it was used."""
    for name, decided in undecided(decisions, tree).items():
        if decided.verdict != "denied":
            what = "run" if decided.verdict == "approved" else "be answered"
            raise ConfigError(
                f"the run was cancelled or has ended, so the call {name} cannot {what}"
            )


def answer_records(
    decisions: Mapping[str, Decided],
    tree: TreeState,
    key: str,
    *,
    by: str | None,
    is_for_inbox: bool = False,
) -> list[tuple[int, CallAnswered]]:
    """A record, with its run's number, for each of `decisions` that ends the wait of a call."""
    new, records = undecided(decisions, tree), []
    for name, (number, call, route) in started_calls(tree, key).items() if new else ():
        if name in new:
            signature = _signature(new[name], by)
            record = CallAnswered(
                name, call.request.id, route, new[name], is_for_inbox, **signature
            )
            records.append((number, record))
    return records


async def decision_records(
    decisions: Mapping[str, Decided],
    tree: TreeState,
    key: str,
    *,
    by: str | None,
    pause_timeout_seconds: float,
    tool_at: Callable[[Sequence[str]], Tool | None],
) -> list[tuple[int, Record]]:
    """Return a record, with its run's number, for each pending call that is decided or expired.

    No timer runs while a run is paused, so expiry is noticed here, and it overrides a decision.

    Args:
        by: Who has made the decisions.
        pause_timeout_seconds: The resuming agent's setting. The saved one applies if it is lower.
        tool_at: Finds a tool, given the names of the sub-agents that lead to it and its own name.
    """
    root = tree.runs[0]
    cutoff = time.time() - min(pause_timeout_seconds, root.request.pause_timeout_seconds)
    records: list[tuple[int, Record]] = []
    answers = dict(decisions)
    for waiting in waiting_calls(root, tree):
        approval = waiting.approval
        if approval.kind == "input":
            if approval.asked_at < cutoff:
                logger.warning("%s (%s): %s", approval.id, waiting.route[-1], _NO_ANSWER.reason)
                answers[approval.id] = _NO_ANSWER
            continue
        decided = _EXPIRED if approval.asked_at < cutoff else decisions.get(approval.id)
        if decided is None:
            continue
        if decided is _EXPIRED:
            logger.warning("%s (%s) is denied: %s", approval.id, waiting.route[-1], decided.reason)
        elif decided.verdict == "approved":
            tool = tool_at(waiting.route)
            if decided.arguments is not None:
                await _check_correction(decided.arguments, waiting, tool)
            if tool is None:
                logger.warning(
                    "%s is approved, but there is no tool %s", approval.id, waiting.route[-1]
                )
        record = CallDecided(waiting.slot, decided, **_signature(decided, by))
        records.append((waiting.run.number, record))
    return [*records, *answer_records(answers, tree, key, by=by)]


def _signature(decided: Decided, by: str | None) -> dict[str, Any]:
    """The `by` and `at` of a record. An expiry is nobody's decision."""
    return {"by": None if decided.verdict == "expired" else by, "at": time.time()}


async def _check_correction(
    arguments: dict[str, Any], waiting: WaitingCall, tool: Tool | None
) -> None:
    """Validate arguments that an approver has corrected, while the approver can still fix them.

    If the tool no longer exists there is nothing to validate with, and the call will fail later.
    """
    name = waiting.approval.id
    if is_same_json(arguments, waiting.call.values):
        return
    # A repeat has the same idempotency key, so a service would take it for the earlier call.
    if waiting.call.starts and not is_same_json(arguments, waiting.call.request.arguments):
        raise ConfigError(f"the call {name} has started before, so its arguments cannot change")
    try:
        if tool is not None:
            await paced(tool.bind, arguments)
    except Exception as error:
        problem = redact(str(error))
        raise ConfigError(
            f"the decision on {name} does not suit {waiting.route[-1]}: {problem}"
        ) from None
