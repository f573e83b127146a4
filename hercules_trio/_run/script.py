"""Runs a script's calls through the tool step, and continues a script after a pause or a crash.

A script advances in *rounds*. The interpreter runs until every task of the script is waiting, and
reports the calls that they wait for. Those run as a `Round`, just as the calls of a model's reply
do. The script gets their results only when all are settled, and always in the order of the calls.
Nothing that it computes can therefore depend on which call was quickest, or on where it paused.

The interpreter's memory is never saved, because its format changes between releases. To resume, the
script runs again from its first line, with the same random seed. In each recorded round it is shown
the recorded clock, has to ask for the recorded calls, and gets their recorded results. If it asks
for anything else, it is stopped before any call runs.

The interpreter itself is in `tools/_script/`.
"""

import time
from collections.abc import Awaitable, Callable
from itertools import count
from typing import Any

import msgspec
import trio
from msgspec import Struct

from .._limits.context import CallContext
from .._types.errors import ToolError
from .._types.messages import ToolCall
from .._util.json_shape import is_same_json
from .context import RunContext
from .outputs import MAX_SCRIPT_CHARS
from .records import ScriptPaused, ScriptRoundBegan
from .replies import storable
from .state import CallState, ScriptRound
from .tool_step import Round

# Refused calls and sleeps count against no limit, and each leaves a record.
MAX_REFUSALS_AND_SLEEPS = 10_000

_ANOTHER_PATH = (
    "the script was resumed, and would now take another path than it took before, so it was "
    "stopped and no call was repeated. Write a new script for what is left to do"
)


class Calls(Struct, tag=True):
    """The script waits for these calls: each a tool's name, with its arguments as JSON."""

    calls: list[tuple[str, str]]


class Sleep(Struct, tag=True):
    seconds: float


class Ended(Struct, tag=True):
    """The script is over. `output` is what it printed, with its value or else its mistake."""

    output: str
    failed: bool


class CallResult(Struct, array_like=True):
    """What a script gets from a call. If that failed, `text` is the message of an exception."""

    text: str
    is_json: bool
    failed: bool


# Lets a script go on with a Unix time on its clock and the results of its last round, and returns
# what it does next.
Advance = Callable[[float, list[CallResult]], Awaitable[Calls | Sleep | Ended]]


async def run_rounds(run: RunContext, context: CallContext, advance: Advance) -> str:
    """Take the script in the step of `context` to its end, and return its output.

    It raises `ToolError` if the script ends early, and also if it pauses.
    """
    assert context.step is not None
    script = run.journal.tree.open_steps[context.step].call
    assert script is not None
    if run.is_resumable:
        run.journal.resumable_steps.add(context.step)
    recorded, results = list(script.script_rounds or ()), list[CallResult]()
    calls_made = uncounted = 0
    timed_out: list[ToolCall] = []
    for number in count():
        earlier = recorded[number] if number < len(recorded) else None
        clock = earlier.clock if earlier else time.time()
        wanted = await advance(clock, results)
        if isinstance(wanted, Ended):
            if earlier:
                raise ToolError(f"{_ANOTHER_PATH}. It now ends with:\n{wanted.output}")
            if wanted.failed:
                raise ToolError(
                    wanted.output + "\n[The script had made no calls.]" * (not calls_made)
                )
            return wanted.output
        asked = wanted.calls if isinstance(wanted, Calls) else []
        calls = tuple(
            _call_from(f"{script.request.id}/{calls_made + index}", name, arguments)
            for index, (name, arguments) in enumerate(asked, 1)
        )
        if earlier is None:
            chars = sum(len(arguments) for _, arguments in asked)
            _check_limits(run, chars, uncounted)
            _check_repeats_none(calls, timed_out)
            run.commit(ScriptRoundBegan(context.step, clock, calls, chars))
        elif not _is_same(calls, earlier):
            raise ToolError(_ANOTHER_PATH)
        assert script.script_rounds is not None
        slots = script.script_rounds[number].slots
        if isinstance(wanted, Sleep) and number + 1 >= len(recorded):
            run.journal.save_soon()
            await trio.sleep(wanted.seconds)
        made = await _settled(run, context, slots)
        calls_made += len(made)
        timed_out += (
            call for call, it in zip(calls, made, strict=True) if it.may_have_acted_unseen()
        )
        uncounted += sum(not call.starts for call in made) if made else 1
        results = [_result_of(call) for call in made]
    raise AssertionError


def _call_from(call_id: str, name: str, text: str) -> ToolCall:
    try:
        arguments = msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.MsgspecError, RecursionError) as error:
        return ToolCall(call_id, name, {}, f"bad arguments: {error}")
    return storable(ToolCall(call_id, name, arguments))


def _is_same(calls: tuple[ToolCall, ...], earlier: ScriptRound) -> bool:
    return len(calls) == len(earlier.calls) and all(map(_is_same_call, calls, earlier.calls))


def _is_same_call(one: ToolCall, other: ToolCall) -> bool:
    return one.name == other.name and is_same_json(one.arguments, other.arguments)


def _check_repeats_none(calls: tuple[ToolCall, ...], timed_out: list[ToolCall]) -> None:
    """A script may catch a tool's timeout, but a loop that tries again could pay twice."""
    for call in calls if timed_out else ():
        if any(_is_same_call(call, earlier) for earlier in timed_out):
            raise ToolError(
                f"the script was stopped, because it would repeat a call of {call.name} that has "
                "timed out, and that may or may not have had its effect"
            )


def _check_limits(run: RunContext, chars: int, uncounted: int) -> None:
    if uncounted >= MAX_REFUSALS_AND_SLEEPS:
        raise ToolError(
            f"the script was stopped after {MAX_REFUSALS_AND_SLEEPS} refused calls and sleeps"
        )
    if run.journal.tree.script_chars + chars > MAX_SCRIPT_CHARS:
        raise ToolError(
            "the script was stopped, because the arguments and results in the scripts of a "
            f"request may have at most {MAX_SCRIPT_CHARS} characters"
        )


async def _settled(run: RunContext, context: CallContext, slots: range) -> list[CallState]:
    """Run whatever is left of a round. Raise `ToolError` if the script cannot go on from it."""
    calls = list(map(run.state.call, slots))
    if any(call.stage != "settled" for call in calls):
        this_round = Round(run, slots, context, context.scope.next_depth())
        try:
            async with trio.open_nursery() as nursery:
                await this_round.execute(nursery)
        finally:
            this_round.release()
        if run.scope.interruption() or run.state.blocked is not None:
            await trio.lowlevel.checkpoint_if_cancelled()
            raise ToolError("the script was stopped, because the request was")
        if run.journal.writer is not None and (reason := this_round.reason_to_wait()):
            assert context.step is not None
            run.commit(ScriptPaused(context.step, reason))
            raise ToolError(reason)
    # The script could catch an exception and try again, which might repeat what the call did.
    if lost := next((call for call in calls if call.status == "interrupted"), None):
        raise ToolError(
            f"the script was stopped, because its call of {lost.request.name} was interrupted, "
            "and may or may not have had its effect"
        )
    return calls


def _result_of(call: CallState) -> CallResult:
    if call.failed:
        reason = call.observation.removeprefix("error: ")
        name = call.request.name
        text = reason if reason.startswith(f"{name} ") else f"{name}: {reason}"
        return CallResult(text, is_json=False, failed=True)
    return CallResult(call.whole or call.observation, call.is_json, failed=False)
