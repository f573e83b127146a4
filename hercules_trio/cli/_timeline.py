"""Draws a result as a timeline, for `show`.

Each step is a bar on a time axis that also marks the deadline, with its arguments or its tokens and
cost on the line below. A summary says why the run stopped and what it spent. The same lines go to
the terminal and, with `--svg`, into a picture.
"""

import io
import shutil
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.terminal_theme import TerminalTheme
from rich.text import Text

from .._run.result import setting_behind
from .._types.limits import CONFIG_NAMES
from .._types.messages import (
    Message,
    ToolMessage,
    UserMessage,
    last_request,
)
from .._types.result import Break, Result, Step, total_tokens
from .._types.view import Compaction
from .._util.errors import ConfigError
from .._util.secrets import redact
from .._util.text import counted, one_line
from ._approval import escaped_json, script_lines
from ._flags import LIMIT_FLAGS

MOST_STEPS = 500
_LEAST_WIDTH = 80
_LABEL_WIDTH = 32
_NOTE_WIDTH = 24
_COLOURS = {"model": "blue", "tool": "green", "approval": "magenta", "handler": "cyan"}
_NOTES = {"timeout": "cut off", "cancelled": "cancelled", "overran": "overran", "error": "failed"}
_BREAKS = {"paused": "paused for approval", "crash": "crashed", "cancelled": "interrupted"}
_ENDINGS = {
    "cancelled": "Cancelled",
    "queued": "Still going on",
    "blocked": "Blocked by a hook",
    "answered": "Answered",
    "paused": "Paused for approval",
}
_WAITING = "bold magenta"

_SVG_COLUMNS = 110
# Black, red, green, yellow, blue, magenta, cyan and white.
_PALETTE = [
    (34, 38, 46),
    (255, 112, 105),
    (110, 200, 130),
    (240, 200, 90),
    (105, 165, 250),
    (200, 140, 230),
    (90, 200, 210),
    (222, 226, 232),
]
# Rich's own template fetches a font from the web and draws a window around the text.
_SVG = """\
<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" xml:space="preserve">
<style>
.{unique_id}-matrix {{
  font-family: "DejaVu Sans Mono", Menlo, Consolas, monospace;
  font-size: {char_height}px;
  white-space: pre;
}}
{styles}
</style>
<defs>{lines}</defs>
<rect width="100%" height="100%" rx="8" fill="#22262e"/>
<g transform="translate({terminal_x}, 24)" class="{unique_id}-matrix">{matrix}</g>
</svg>
"""


class StepText(NamedTuple):
    """What went into a step and what came out, as far as that is known."""

    arguments: dict[str, Any] | None = None
    output: str = ""


class ShownRun(NamedTuple):
    """A result, with what its store or its transcript adds to it."""

    result: Result[Any]
    transcript: list[Message]
    # By the ids of the steps.
    texts: dict[int, StepText]
    # A sentence for each call that has been decided.
    decisions: list[str]
    # Whether its process stopped before it ended. Its result then says that it was cancelled.
    is_cut_off: bool = False


def drawn(shown: ShownRun, *, is_terminal: bool) -> str:
    width = max(_LEAST_WIDTH, min(120, shutil.get_terminal_size((_SVG_COLUMNS, 24)).columns))
    console = Console(file=(text := io.StringIO()), force_terminal=is_terminal, width=width)
    for line in _timeline(shown, width):
        console.print(line)
    return text.getvalue()


def write_svg(shown: ShownRun, path: str) -> None:
    picture = Console(file=io.StringIO(), record=True, width=_SVG_COLUMNS, no_color=False)
    for line in _timeline(shown, _SVG_COLUMNS):
        picture.print(line)
    theme = TerminalTheme((34, 38, 46), (222, 226, 232), _PALETTE)
    try:
        Path(path).write_text(picture.export_svg(code_format=_SVG, theme=theme), "utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def _timeline(shown: ShownRun, width: int) -> Iterator[Text]:
    """Yield a row for each step, break, compaction and waiting call, and then the summary."""
    result = shown.result
    models = (step.id for step in result.steps if step.kind == "model")
    numbers = {step: number for number, step in enumerate(models, start=1)}
    axis = _Axis(result, width - _LABEL_WIDTH - _NOTE_WIDTH)
    if question := last_request(result.messages):
        yield Text(one_line(question, width), "bold")
        yield Text()
    yield Text.assemble(" " * _LABEL_WIDTH, axis.heading())
    breaks = result.breaks[:MOST_STEPS]
    crashes = {gap.time for gap in breaks if gap.reason == "crash"}
    if shown.is_cut_off:
        crashes.add(result.elapsed_seconds)
    compactions = result.compactions[:MOST_STEPS]
    for level, step in _in_tree_order(result.steps)[:MOST_STEPS]:
        while breaks and breaks[0].time <= step.start:
            yield _break_row(breaks.pop(0), result.steps, axis)
        for done in [it for it in compactions if it.step == step.parent and it.time <= step.start]:
            compactions.remove(done)
            yield _compaction_row(done, level, axis)
        yield _step_row(step, level, axis, is_lost=step.end in crashes)
        indent = "  " * min(level + 1, _LABEL_WIDTH // 2)
        for text in _step_lines(step, numbers.get(step.id), shown.texts.get(step.id, StepText())):
            yield Text(indent + _shortened(text, width - len(indent)), "dim")
    yield from (_break_row(gap, result.steps, axis) for gap in breaks)
    if len(result.steps) > MOST_STEPS:
        yield Text(f"… and {counted(len(result.steps) - MOST_STEPS, 'more step')}", "dim")
    pending = Counter((call.name, call.kind) for call in result.pending)
    for (name, kind), number in pending.items():
        line = _row(f"tool {one_line(name)}", axis.bar(None))
        state = "unanswered" if kind == "input" else "pending"
        yield line.append(f" {counted(number, 'call'):>8} ◀ {state}", _WAITING)
    pending_here = Counter(it.name for it in result.pending if not (it.depth or it.script))
    not_run = Counter[str]() if result.stop_reason == "queued" else _calls_not_run(result)
    for name, number in (not_run - pending_here).items():
        line = _row(f"tool {one_line(name)}", axis.bar(None))
        yield line.append(f" {counted(number, 'call'):>8} ◀ not run", "bold red")
    yield Text()
    yield from _summary(result, is_cut_off=shown.is_cut_off)
    for script, calls in groupby(result.pending[:MOST_STEPS], lambda call: call.script):
        for call in calls:
            what = f"{call.id} {one_line(call.name)} {escaped_json(call.arguments)}"
            yield Text(f"Waiting{' in a sub-agent' if call.depth else ''}: {what}")
        if script:
            yield Text("From this script:")
            yield from (Text(line, "dim") for line in script_lines(script))
    yield from (Text(one_line(text, 1000)) for text in shown.decisions[-MOST_STEPS:])


class _Axis:
    """Maps time to columns.

    If the run took less than half of its timeout, the scale is broken: it covers only the run, and
    the deadline is drawn in the last column.
    """

    def __init__(self, result: Result[Any], width: int) -> None:
        self.deadline = result.limits.timeout_seconds
        # The times of a nested run's steps are measured from the start of the outermost request.
        self.origin = min((s.start for s in result.steps), default=0) if _is_nested(result) else 0
        self.is_broken = result.elapsed_seconds < self.deadline / 2
        self.span = max(result.elapsed_seconds, 1e-6 if self.is_broken else self.deadline)
        self.width = width
        self._columns = width - (4 if self.is_broken else 1)
        self.deadline_column = (
            width - 1 if self.is_broken else self.column(self.origin + self.deadline)
        )
        self._breaks = {self.column(gap.time) for gap in result.breaks}

    def column(self, time: float) -> int:
        return round(min(1.0, max(0.0, (time - self.origin) / self.span)) * self._columns)

    def bar(self, step: Step | None) -> Text:
        cells: list[tuple[str, str]] = [(" ", "")] * self.width
        for column in self._breaks:
            cells[column] = ("┊", "magenta")
        if step:
            first = min(self.column(step.start), self._columns - 1)
            last = max(first + 1, self.column(step.end))
            unfinished = ("▒", "magenta" if step.outcome == "paused" else "red")
            cell = ("█", _COLOURS[step.kind]) if step.outcome == "ok" else unfinished
            cells[first:last] = [cell] * (last - first)
        cells[self.deadline_column] = ("│", "bold red")
        return Text.assemble(*cells)

    def mark(self, time: float, sign: str, style: str) -> Text:
        line, column = self.bar(None), self.column(time)
        return Text.assemble(line[:column], (sign, style), line[column + 1 :])

    def heading(self) -> Text:
        end = f"{_seconds(self.span)} … " if self.is_broken else ""
        label = f"{end}deadline {self.deadline:g} s "
        if len(label) < self.deadline_column:
            return Text.assemble("0", label.rjust(self.deadline_column - 1), ("┬", "bold red"))
        return Text.assemble(
            " " * self.deadline_column, ("┬", "bold red"), f" deadline {self.deadline:g} s"
        )


def _step_row(step: Step, level: int, axis: _Axis, *, is_lost: bool) -> Text:
    kind = "summary by" if step.is_summary else step.kind
    line = _row("  " * level + f"{kind} {one_line(step.name.rpartition('/')[2])}", axis.bar(step))
    line.append(f" {_seconds(step.end - step.start):>8}", "dim")
    if step.outcome == "paused":
        line.append(" ◀ paused", _WAITING)
    elif step.outcome == "running":
        line.append(" ◀ running", "bold yellow")
    elif step.outcome == "cancelled" and is_lost:
        line.append(" ◀ lost", "bold red")
    elif step.outcome in _NOTES:
        line.append(f" ◀ {_NOTES[step.outcome]}", "bold red")
    return line


def _step_lines(step: Step, number: int | None, text: StepText) -> Iterator[str]:
    """Say what a step was given or what it used, and then why it failed, if it did."""
    facts = [step.outcome if number is None else f"request {number}: {step.outcome}"]
    if step.input_tokens or step.output_tokens:
        cached = f"{step.cached_input_tokens:,} cached"
        facts.append(f"{step.input_tokens:,} in ({cached}), {step.output_tokens:,} out")
    if step.cost_usd is not None:
        facts.append(f"${step.cost_usd:.6f}")
    if text.arguments is not None:
        facts.append(escaped_json(text.arguments))
    yield ", ".join(facts)
    if step.outcome in ("error", "timeout") and text.output:
        yield one_line(redact(text.output), 1000)


def _shortened(line: str, width: int) -> str:
    """Cut out the middle, because similar commands and paths tend to differ at their ends."""
    end = width // 3
    return line if len(line) <= width else f"{line[: width - end - 1]}…{line[-end:]}"


def _compaction_row(done: Compaction, level: int, axis: _Axis) -> Text:
    how = "summarized" if done.method == "summarize" else "trimmed"
    line = _row(f"{'  ' * level}context {how}", axis.mark(done.time, "≡", "cyan"))
    return line.append(f" {done.tokens_before} → {done.tokens_after} tokens", "cyan")


def _break_row(gap: Break, steps: list[Step], axis: _Axis) -> Text:
    """Draw a pause or a crash. The axis shows running time only, so any break takes one column."""
    label = _BREAKS.get(gap.reason, f"stopped by {gap.reason}")
    if gap.reason == "paused" and _may_have_waited(gap, steps):
        label = "paused"
    line = _row(label, axis.mark(gap.time, "◆", _WAITING))
    line.stylize(_WAITING, 0, _LABEL_WIDTH)
    return line.append(f" {_long_duration(gap.seconds):>8} ◀ then resumed", _WAITING)


def _may_have_waited(gap: Break, steps: list[Step]) -> bool:
    """Whether a pause may have been for an answer. A result does not record what it was for.

    Only a tool that has run can wait, so the last step of some run must then be a tool's.
    """
    last = {
        step.parent: step.kind
        for step in steps
        if step.kind in ("model", "tool") and step.outcome != "paused" and step.end <= gap.time
    }
    return "tool" in last.values()


def _row(label: str, bar: Text) -> Text:
    text = Text(label)
    text.truncate(_LABEL_WIDTH - 1, overflow="ellipsis", pad=True)
    return Text.assemble(text, " ", bar)


def _is_nested(result: Result[Any]) -> bool:
    return bool(result.steps) and result.steps[0].parent is not None


def _in_tree_order(steps: list[Step]) -> list[tuple[int, Step]]:
    """Return each step with its nesting level, with children directly after their parent."""
    paths: dict[int | None, tuple[int, ...]] = {}
    placed = []
    for index, step in enumerate(steps):
        paths[step.id] = path = (*paths.get(step.parent, ())[:100], index)
        placed.append((path, step))
    return [(len(path) - 1, step) for path, step in sorted(placed, key=lambda pair: pair[0])]


def _calls_not_run(result: Result[Any]) -> Counter[str]:
    """Count the calls of the last round that did not run, by tool name."""
    not_run = Counter[str]()
    seen = False
    for message in reversed(result.messages):
        if isinstance(message, ToolMessage):
            seen = True
            if message.status == "not_run":
                not_run[message.name] += 1
        elif seen or isinstance(message, UserMessage):
            break
    return not_run


def _summary(result: Result[Any], *, is_cut_off: bool) -> Iterator[Text]:
    usage, limits = result.usage, result.limits
    ending = _ENDINGS.get(result.stop_reason, f"Stopped by {result.stop_reason}")
    ending = "Interrupted" if is_cut_off else ending
    if (kinds := {call.kind for call in result.pending}) >= {"input"}:
        ending = f"Paused for {'approval and ' if 'approval' in kinds else ''}an answer"
    skill = f", under the skill {one_line(result.skill)}" if result.skill else ""
    style = "bold green" if result.complete else _WAITING if result.pending else "bold red"
    yield Text.assemble((ending, style), f" after {_seconds(result.elapsed_seconds)}{skill}.")
    if result.breaks:
        waited = _long_duration(sum(gap.seconds for gap in result.breaks))
        times = counted(len(result.breaks), "time")
        yield Text(f"Resumed {times}. The {waited} of waiting did not count against the deadline.")
    tokens = total_tokens(usage)
    spent = [
        (usage.iterations, limits.max_iterations, "rounds"),
        (usage.tool_calls, limits.max_tool_calls, "tool calls"),
        (usage.max_depth, limits.max_recursion_depth, "levels"),
        (tokens, limits.max_total_tokens, "tokens"),
        (usage.cost_usd, limits.max_cost_usd, "USD"),
    ]
    parts = [
        f"{round(used, 6):.10g}{'' if most is None else f' of {most:.10g}'} {what}"
        for used, most, what in spent
        if used is not None
    ]
    yield Text(f"Spent: {', '.join(parts)}.")
    if result.compactions:
        yield Text(f"The context was compacted {counted(len(result.compactions), 'time')}.")
    for setting in filter(None, map(setting_behind, result.exhausted)):
        value, flag = getattr(limits, setting), LIMIT_FLAGS[setting][0]
        now = "" if value is None else f" from {value:.10g}"
        where = f" ({flag}, or {CONFIG_NAMES.get(setting, setting)} in [agent])."
        yield Text.assemble("To allow more, raise ", (setting, "bold yellow"), now, where)
    if result.stop_reason == "max_output_tokens":
        yield Text.assemble(
            "To allow more, raise ", ("max_output_tokens", "bold yellow"), " in [model]."
        )
    elif result.stop_reason == "account_exhausted":
        yield Text("To allow more, raise the account's cap, or wait for its next period, if any.")
    cut_off = (step for step in result.steps if step.outcome == "timeout" and not step.is_summary)
    if "timeout" not in result.exhausted and any(cut_off):
        yield Text("What was cut off met a tool's or a sub-agent's own timeout_seconds.")
    yield from map(Text, dict.fromkeys(_nested_stops(result.steps)))
    if result.error:
        yield Text(one_line(result.error.message, 1000))
    if result.abandoned:
        yield Text(f"Left running in threads: {one_line(', '.join(result.abandoned))}.")


def _nested_stops(steps: list[Step]) -> Iterator[str]:
    # Skip steps that were cut off. Their nested runs stopped only because the step did.
    for step in (step for step in steps if step.outcome in ("ok", "error")):
        if step.stop_reason:
            yield f"The run in {one_line(step.name)} was stopped by {step.stop_reason}."
        elif step.exhausted:
            yield f"The run in {one_line(step.name)} ran out of {', '.join(step.exhausted)}."


def _long_duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds / length:.3g} {unit}"
    return _seconds(seconds)


def _seconds(value: float) -> str:
    return f"{value * 1000:.3g} ms" if value < 0.9995 else f"{value:.{1 if value >= 10 else 2}f} s"
