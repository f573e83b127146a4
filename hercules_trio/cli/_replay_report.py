"""Compares each replay with its saved run, and writes the differences as text or JSON."""

from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import unified_diff
from itertools import islice
from typing import Any

import msgspec
from msgspec import Struct

from .._agent.replay import Replayed
from .._types.messages import ToolCall
from .._types.result import Result, total_tokens
from .._util.json_shape import is_same_json
from .._util.secrets import redact, redact_json
from .._util.text import counted, one_line, printable
from ._approval import escaped_json

# After these stops, a replay says nothing about the change that is being checked.
_FAILURES = ("model_error", "store_error", "account_exhausted", "cancelled")
# Matching lines takes quadratic time, so longer answers are printed whole.
_MOST_MATCHED_LINES = 1000


class Call(Struct):
    name: str
    arguments: dict[str, Any]


class RunSummary(Struct):
    """How the saved run or its replay ended."""

    answer: str
    stop_reason: str
    complete: bool
    total_tokens: int
    cost_usd: float | None


class ReplayComparison(Struct, kw_only=True):
    """One line of `--json`."""

    id: str
    # Any of "answer", "calls" and "stop_reason". It is empty if the replay has failed.
    changed: list[str]
    error: str | None
    before: RunSummary
    after: RunSummary
    same_calls: list[Call]
    missing_calls: list[Call]
    new_calls: list[Call]
    reordered: bool

    def as_json(self) -> bytes:
        return msgspec.json.encode(redact_json(msgspec.json.decode(msgspec.json.encode(self))))


def compare(name: str, before: Result[Any], replayed: Replayed) -> ReplayComparison:
    after, calls = replayed
    has_failed = after.stop_reason in _FAILURES
    # Nothing pauses in a replay, so it cannot end as a run did that was left unfinished.
    is_comparable = before.stop_reason not in (*_FAILURES, "paused")
    differences = {
        "answer": is_comparable and not _is_same_answer(before, after),
        "calls": calls.missing or calls.new or calls.is_reordered,
        "stop_reason": is_comparable and _ending(before) != _ending(after),
    }
    return ReplayComparison(
        id=name,
        changed=[] if has_failed else [what for what, differs in differences.items() if differs],
        error=(after.error.message if after.error else after.detail) if has_failed else None,
        before=_side(before),
        after=_side(after),
        same_calls=_calls(calls.same),
        missing_calls=_calls(calls.missing),
        new_calls=_calls(calls.new),
        reordered=calls.is_reordered,
    )


def _is_same_answer(before: Result[Any], after: Result[Any]) -> bool:
    """Typed answers are compared as JSON, so that their spacing and order do not count."""
    if after.output is not None:
        try:
            return is_same_json(msgspec.json.decode(before.answer), after.output)
        except (msgspec.DecodeError, TypeError, RecursionError):
            pass
    return before.answer.strip() == after.answer.strip()


def _ending(result: Result[Any] | RunSummary) -> str:
    """An answer that a limit has forced must not look like any other."""
    is_forced = result.stop_reason == "answered" and not result.complete
    return "answered,incomplete" if is_forced else result.stop_reason


def _side(result: Result[Any]) -> RunSummary:
    tokens, cost = total_tokens(result.usage), result.usage.cost_usd
    return RunSummary(result.answer, result.stop_reason, result.complete, tokens, cost)


def _calls(calls: list[ToolCall]) -> list[Call]:
    return [Call(call.name, call.arguments) for call in calls]


def lines_of(it: ReplayComparison, request: str) -> Iterator[str]:
    """A model's text is indented behind a sign, so that none of it can pass for a line of ours."""
    name, spent = one_line(redact(it.id)), _spending([it])
    if it.error is not None:
        yield f"{name}: failed with {it.after.stop_reason}: {one_line(redact(it.error), 1000)}"
        return
    has_ended_alike = _ending(it.before) == _ending(it.after)
    if not it.changed:
        note = "" if has_ended_alike else f" until the saved run stopped as {it.before.stop_reason}"
        yield f"{name}: unchanged{note} ({spent})"
        return
    yield f"{name}: changed {', '.join(it.changed).replace('_', ' ')} ({spent})"
    if request:
        yield f"  request: {one_line(redact(request))}"
    if not has_ended_alike:
        yield f"  stop reason: {_ending(it.before)} -> {_ending(it.after)}"
    if "calls" in it.changed:
        order = ", in another order" if it.reordered else ""
        yield (
            f"  calls: {len(it.same_calls)} made again{order}, "
            f"{len(it.missing_calls)} missing, {len(it.new_calls)} new"
        )
        for sign, calls in (("-", it.missing_calls), ("+", it.new_calls)):
            for call in calls:
                yield f"    {sign} {one_line(redact(call.name))} {escaped_json(call.arguments)}"
    if "answer" in it.changed:
        yield "  answer:"
        yield from (f"    {line}".rstrip() for line in _diff(it.before.answer, it.after.answer))


def _diff(before: str, after: str) -> Iterator[str]:
    old, new = (printable(redact(text)).splitlines() for text in (before, after))
    if max(len(old), len(new)) > _MOST_MATCHED_LINES:
        yield from (f"- {line}" for line in old)
        yield from (f"+ {line}" for line in new)
        return
    # The first three lines are headings.
    for line in islice(unified_diff(old, new, n=2, lineterm=""), 3, None):
        yield "..." if line.startswith("@@") else f"{line[0]} {line[1:]}"


def summary_of(done: Sequence[ReplayComparison], total: int) -> str:
    failed = sum(it.error is not None for it in done)
    changed = sum(bool(it.changed) for it in done)
    kinds = Counter(what.replace("_", " ") for it in done for what in it.changed)
    how = f" ({', '.join(f'{what} {kinds[what]}' for what in sorted(kinds))})" if kinds else ""
    parts = [f"{len(done) - changed - failed} unchanged", f"{changed} changed{how}"]
    parts += [f"{failed} failed"] if failed else []
    parts += [f"{total - len(done)} not replayed"] if total > len(done) else []
    return f"{counted(total, 'run')}: {', '.join(parts)}; {_spending(done)}"


def _spending(done: Sequence[ReplayComparison]) -> str:
    sides = [it.before for it in done], [it.after for it in done]
    text = "tokens " + " -> ".join(f"{sum(it.total_tokens for it in side):,}" for side in sides)
    costs = [[it.cost_usd for it in side if it.cost_usd is not None] for side in sides]
    shown = [f"${sum(side):.4f}" if len(side) == len(done) else "unknown" for side in costs]
    return f"{text}, cost {' -> '.join(shown)}" if any(costs) else text
