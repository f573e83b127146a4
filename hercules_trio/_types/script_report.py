"""Tells the model which calls a script has made, when the script's own output cannot.

A script that ends early may have acted already, and a model that did not know would run it all
again. The report is made from the state of the calls, so it is also true after a crash, a timeout
or a cancellation, when no code of the script's tool runs.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec

from .._util.secrets import redact
from .._util.text import cut, encodable, one_line
from .messages import ToolCall

# The most characters in a list of calls, in the arguments of one call, and in its result.
_LIST_CHARS, _ARGUMENT_CHARS, _RESULT_CHARS = 10_000, 200, 120


Fate = Literal[
    "not run", "ran", "failed", "ran, and had no answer", "started, and its outcome is unknown"
]
UNKNOWN: Fate = "started, and its outcome is unknown"


class MadeCall(NamedTuple):
    """A call that a script has made. `result` is `None` if the call has none."""

    request: ToolCall
    fate: Fate
    result: str | None
    is_corrected: bool


def report_of(calls: Sequence[MadeCall], *, has_ended_early: bool) -> str:
    """The text that follows a script's observation. It is empty if there is nothing to add."""
    corrected = [_described(call) for call in calls if call.is_corrected]
    report = ""
    if corrected:
        listed = cut("; ".join(corrected), _LIST_CHARS)
        report += f"\n[The approver changed the arguments of these calls, to: {listed}]"
    if not has_ended_early and (unknown := [it for it in calls if it.fate == UNKNOWN]):
        listed = cut("; ".join(map(_described, unknown)), _LIST_CHARS)
        report += f"\n[These calls timed out, and may or may not have had their effect: {listed}]"
    if has_ended_early and calls:
        report += (
            f"\n[The script had made these calls. Do not repeat those that ran.\n{_listed(calls)}]"
        )
    return report


def _listed(calls: Sequence[MadeCall]) -> str:
    """A long list loses the results first, and then its middle. The counts are always complete."""
    # Each line has at least ten characters, so a list this long is cut whatever is in it.
    half = _LIST_CHARS // 20
    numbered = list(enumerate(calls, 1))
    shown = numbered if len(calls) <= 2 * half else numbered[:half] + numbered[-half:]
    lines = [(f"{number}. {_described(call)}: {call.fate}", call) for number, call in shown]
    text = "\n".join(line + _result(call) for line, call in lines)
    if len(text) <= _LIST_CHARS:
        return text
    counts = Counter((call.request.name, call.fate) for call in calls)
    totals = "; ".join(f"{count} of {name}: {fate}" for (name, fate), count in counts.items())
    text = cut("\n".join(line for line, _ in lines), _LIST_CHARS, tail=_LIST_CHARS // 2)
    return f"{text}\nIn all, {one_line(totals, 2000)}."


def _described(call: MadeCall) -> str:
    arguments = msgspec.json.encode(call.request.arguments).decode()
    return f"{call.request.name}({_start_of(arguments, _ARGUMENT_CHARS)})"


def _result(call: MadeCall) -> str:
    return "" if call.result is None else f" ({_start_of(call.result, _RESULT_CHARS)})"


def _start_of(text: str, limit: int) -> str:
    """Keys are masked before the cut, since half a key would not be."""
    return one_line(encodable(redact(text[: limit + 8192])), limit)
