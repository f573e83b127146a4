"""Live displays at the bottom of a terminal. This module imports rich, so import it lazily.

`Display` keeps a region up to date while other output scrolls above it. `live_progress` uses it for
the steps, answer and budgets of `run`, `resume` and `watch`, and `live_line` for the one line of
`batch`. `_chat_view.py` draws its own frames on it.
"""

import io
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stderr, redirect_stdout
from typing import Any, NamedTuple, TextIO

from msgspec.structs import replace
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from .._types.limits import Limits
from .._types.messages import ToolMessage
from .._types.result import Outcome, Result, total_tokens
from .._util.secrets import redact
from .._util.text import one_line, printable
from ..events import (
    Compacted,
    Event,
    Listener,
    MessageAdded,
    RunFinished,
    RunStarted,
    StepFinished,
    StepStarted,
    TextDelta,
    TextWithdrawn,
)
from ._console import describe_compaction, title_of
from ._terminal import KEYBOARD

_FRAME_SECONDS = 0.1
_PARTIAL_LINE_CHARS = 200
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_MOST_STEPS = 12
_ANSWER_LINES = 5
_ANSWER_CHARS = 4000
_BAR_WIDTH = 20
_MARKS = {"ok": ("✓", "green"), "error": ("✗", "red")}
_CUT_OFF = ("✗", "yellow")
_PAUSED = ("‖", "magenta")


class Frame(NamedTuple):
    """One update. `live` replaces the previous frame, and `permanent` is printed once above it."""

    live: RenderableType
    permanent: Sequence[RenderableType] = ()


class Display(io.TextIOBase):
    """A live region, redrawn by its own thread so that a slow terminal cannot delay the request.

    It replaces standard output and standard error, and prints whatever tools and logs write above
    the region as plain text. It is hidden while a policy or a tool waits for the user to type.
    """

    def __init__(self, console: Console, draw: Callable[[], Frame]) -> None:
        self._console = console
        self._draw = draw
        self._lock = threading.RLock()
        self._live: Live | None = None
        # Text that has been written since the last line end.
        self._partial = ""
        self._is_line_open = False
        # The number of threads that are waiting for the user to type.
        self._readers = 0
        self._is_over = False

    @contextmanager
    def showing(self, *, stays: bool) -> Iterator[None]:
        """Draw the region during the block. With `stays`, the last frame is left on the screen."""
        closed = threading.Event()

        def keep_drawing() -> None:
            while not closed.wait(_FRAME_SECONDS):
                self._refresh()

        thread = threading.Thread(target=keep_drawing, name="display", daemon=True)
        with redirect_stdout(self), redirect_stderr(self):
            thread.start()
            try:
                with KEYBOARD.allowing_reads(self._hidden_for_input):
                    yield
            finally:
                closed.set()
                thread.join()
                with self._lock:
                    self._readers = 0
                    if self._partial:
                        self.write("\n")
                    self._refresh()
                    self._hide(stays=stays)
                    self._is_over = True

    def write(self, text: str) -> int:
        with self._lock:
            whole, newline, self._partial = (self._partial + text).rpartition("\n")
            if newline:
                self._print(whole + newline)
        return len(text)

    @contextmanager
    def _hidden_for_input(self) -> Iterator[None]:
        """Hide the region during a read, and print the question that `input` has just written."""
        with self._lock:
            self._refresh()
            self._hide(stays=False)
            self._readers += 1
            question, self._partial = self._partial, ""
            if question:
                self._print(question)
        try:
            yield
        finally:
            with self._lock:
                self._readers = max(0, self._readers - 1)

    def fileno(self) -> int:
        return 2

    @property
    def buffer(self) -> object:
        return self._console.file.buffer  # type: ignore[attr-defined]

    def _print(self, text: str) -> None:
        self._console.print(Text(printable(redact(text))), soft_wrap=True, end="")
        self._is_line_open = not text.endswith("\n")

    def _refresh(self) -> None:
        with self._lock:
            if self._readers or self._is_over:
                return
            if self._is_line_open:
                self._print("\n")
            if self._live is None:
                self._live = Live(
                    console=self._console,
                    auto_refresh=False,
                    redirect_stdout=False,
                    redirect_stderr=False,
                )
                self._live.start()
            frame = self._draw()
            # Show an unfinished line too. It may be a progress bar, or a prompt from a tool that
            # does not read through `sys.stdin`.
            partial = printable(redact(self._partial).rpartition("\r")[2][-_PARTIAL_LINE_CHARS:])
            live = Group(Text(partial), frame.live) if partial else frame.live
            self._live.update(live, refresh=True)
            for block in frame.permanent:
                self._console.print(block)

    def _hide(self, *, stays: bool) -> None:
        if self._live is not None:
            self._live.transient = not stays
            self._live.stop()
            self._live = None


def console_on(terminal: TextIO) -> Console:
    return Console(file=terminal, highlight=False, markup=False, emoji=False)


def spinner(seconds: float) -> tuple[str, str]:
    """Return the spinner's character at that time, and its colour."""
    return _SPINNER[int(seconds * 10) % len(_SPINNER)], "cyan"


def mark_of(outcome: Outcome) -> tuple[str, str]:
    """Return the character that marks an outcome, and its colour."""
    return _MARKS.get(outcome, _PAUSED if outcome == "paused" else _CUT_OFF)


def live_line(terminal: TextIO, line: Callable[[], str]) -> AbstractContextManager[None]:
    """Keep one line up to date during the block, and erase it at the end."""
    return Display(console_on(terminal), lambda: Frame(Text(line()))).showing(stays=False)


@contextmanager
def live_progress(terminal: TextIO, earlier: Result[Any] | None) -> Iterator[Listener]:
    """Yield a listener that draws a run. The last frame stays, without the answer's text."""
    console = console_on(terminal)
    progress = _RunProgress(console, earlier)
    display = Display(console, lambda: Frame(progress.draw()))
    with display.showing(stays=True):
        yield progress


class _Row:
    """A line in the tree of steps: either a step, or a compaction, which takes no time."""

    def __init__(
        self, title: str, start: float, path: tuple[float, ...], *, is_running: bool
    ) -> None:
        self.title = title
        self.start = start
        self.is_running = is_running
        # The ids of the row's ancestors, and then its own id. Sorting by this gives tree order.
        self.path = path
        self.finished: StepFinished | None = None


class _RunProgress:
    """A listener that collects the state of a run, for the display's thread to `draw`.

    For a resumed run, the budget bars start from what the `earlier` result had spent.
    """

    def __init__(self, console: Console, earlier: Result[Any] | None) -> None:
        self._console = console
        self._lock = threading.Lock()
        self._rows: dict[float | None, _Row] = {}
        # The rows of tool calls, by run and call id.
        self._call_rows: dict[tuple[int, str], _Row] = {}
        self._latest: float = 0
        self._limits: Limits | None = None
        self._run = 0
        self._began = time.monotonic()
        self._ended: float | None = None
        self._answer = ""
        self._rounds = self._calls = self._tokens = 0
        self._cost = 0.0
        # A resumed sub-agent starts its step again, but that does not count as another tool call.
        self._charged = {step.id for step in earlier.steps} if earlier else set()
        if earlier is not None:
            usage = earlier.usage
            self._rounds, self._calls = usage.iterations, usage.tool_calls
            self._tokens, self._cost = total_tokens(usage), usage.cost_usd or 0.0

    def __call__(self, event: Event) -> None:
        with self._lock:
            self._apply(event)

    def _apply(self, event: Event) -> None:
        # A watch gives past events at once, so the clock has to catch up with them.
        self._began = min(self._began, time.monotonic() - event.time)
        if isinstance(event, RunStarted) and event.parent_run is None:
            self._run, self._limits, self._ended = event.run, event.limits, None
            self._began = time.monotonic() - event.time
        elif isinstance(event, StepStarted):
            above = self._rows[event.parent].path if event.parent in self._rows else ()
            path = (*above, event.step or 0)
            self._rows[event.step] = _Row(title_of(event), event.time, path, is_running=True)
            self._latest = max(self._latest, event.step or 0)
            self._calls += event.kind == "tool" and event.step not in self._charged
            self._charged.add(event.step or 0)
            if event.call and event.kind == "tool":
                self._call_rows[event.run, event.call.id] = self._rows[event.step]
        elif isinstance(event, MessageAdded) and isinstance(event.message, ToolMessage):
            # The step of a call that waits ends before its answer comes, which is its real result.
            row = self._call_rows.get((event.run, event.message.call_id))
            if row and row.finished and row.finished.outcome == "ok" and not event.message.status:
                row.finished = replace(row.finished, output=event.message.content)
        elif isinstance(event, StepFinished):
            self._rows[event.step].finished, self._rows[event.step].is_running = event, False
            if tokens := event.tokens:
                self._tokens += total_tokens(tokens)
            self._cost += event.cost_usd or 0.0
        elif isinstance(event, Compacted):
            above = self._rows[event.step].path if event.step in self._rows else ()
            # A compaction has no id, so give it a number between the latest step and the next.
            self._latest += 0.001
            title, path = describe_compaction(event), (*above, self._latest)
            self._rows[self._latest] = _Row(title, event.time, path, is_running=False)
        elif event.run != self._run:
            return
        elif isinstance(event, TextDelta):
            self._answer = (self._answer + event.text)[-_ANSWER_CHARS:]
        elif isinstance(event, TextWithdrawn):
            self._answer = ""
        elif isinstance(event, MessageAdded):
            self._answer = ""
            self._rounds += bool(getattr(event.message, "tool_calls", ()))
        elif isinstance(event, RunFinished):
            self._ended, self._rounds, self._answer = event.time, event.usage.iterations, ""

    def draw(self) -> RenderableType:
        with self._lock:
            rows, answer, limits = list(self._rows.values()), self._answer, self._limits
        if limits is None:
            return Text()
        now = time.monotonic() - self._began if self._ended is None else self._ended
        # If not all rows fit on the screen, prefer running steps, and then the latest.
        room = max(1, min(_MOST_STEPS, self._console.height - _ANSWER_LINES - 8))
        shown = sorted(rows, key=lambda row: (row.is_running, row.path[-1]))[-room:]
        lines = [Text(f"… {len(rows) - room} more steps", "dim")] if len(rows) > room else []
        lines += [_step_line(row, now) for row in sorted(shown, key=lambda row: row.path)]
        if answer.strip():
            wrapped = Text(printable(answer).strip()).wrap(self._console, self._console.width)
            lines += list(wrapped)[-_ANSWER_LINES:]
        lines += self._budget_bars(limits, now)
        for line in lines:
            line.no_wrap, line.overflow = True, "ellipsis"
        return Group(*lines)

    def _budget_bars(self, limits: Limits, now: float) -> Iterator[Text]:
        for name, spent, most in (
            ("seconds", round(now, 1), limits.timeout_seconds),
            ("rounds", min(self._rounds, limits.max_iterations), limits.max_iterations),
            ("tool calls", self._calls, limits.max_tool_calls),
            ("tokens", self._tokens, limits.max_total_tokens),
            ("USD", round(self._cost, 4), limits.max_cost_usd),
        ):
            if most is not None:
                share = min(1.0, spent / most) if most else 1.0
                full = round(share * _BAR_WIDTH)
                bar = ("━" * full, "yellow" if share > 0.8 else "cyan")
                rest = ("·" * (_BAR_WIDTH - full), "dim")
                yield Text.assemble(f"{name:<11}", bar, rest, f" {spent:.10g} of {most:.10g}")
            elif spent:
                yield Text(f"{name:<11}{spent:.10g}")


def _step_line(row: _Row, now: float) -> Text:
    indent = "  " * (len(row.path) - 1)
    if (end := row.finished) is None and not row.is_running:
        return Text.assemble(("≡", "cyan"), " " * 9, indent, (row.title, "dim"))
    if end is None:
        return Text.assemble(
            spinner(now), (f" {max(0, now - row.start):5.1f} s ", "dim"), indent, row.title
        )
    mark = mark_of(end.outcome)
    line = Text.assemble(mark, (f" {end.time - row.start:5.1f} s ", "dim"), indent, row.title)
    if end.outcome not in _MARKS:
        line.append(f" ({end.outcome})", mark[1])
    elif end.kind == "tool" or end.outcome == "error":
        line.append(f" → {one_line(end.output)}", "dim")
    return line
