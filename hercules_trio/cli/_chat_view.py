"""Draws the turns of `chat` on a terminal: the answer as it streams, and tool calls as they run.

Only the block of Markdown that is still being written is redrawn. Finished blocks and calls are
printed once, so they stay in the scrollback. `_chat.py` imports this module only if it can draw.
"""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from rich.console import Console, Group, RenderableType
from rich.segment import Segment, Segments
from rich.text import Text

from .._run.result import HAD_WRITTEN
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
from ._approval import as_lines
from ._console import describe_compaction, title_of
from ._display import Display, Frame, console_on, mark_of, spinner
from ._markdown import rendered, split_finished

_MOST_RUNNING = 5
# How much of a command or an edit is shown once it has run.
_MOST_LINES = 40
_COLOURS = {"+": "green", "-": "red"}
# An unfinished block is redrawn ten times a second. If it is longer than this, only its end is
# drawn, as plain text.
_LIVE_CHARS = 4000
# Finding the end of a block means parsing all of it, which for a long list or table takes longer
# than a frame. The next search of a long block waits for this many times what the last one cost.
_SEARCH_PAUSE = 20


class TerminalView:
    """A `View` with a live display and formatted Markdown."""

    def __init__(self, terminal: TextIO) -> None:
        self._console = console_on(terminal)
        # The last reply that was streamed to the screen.
        self._shown = ""

    @contextmanager
    def showing(self) -> Iterator[Listener | None]:
        """Draw a turn until it ends or pauses for approval."""
        frames = _TurnFrames(self._console)
        display = Display(self._console, frames.draw)
        with display.showing(stays=False):
            yield frames.on_event
        self._shown = frames.last_reply

    def answer(self, text: str, detail: str) -> None:
        """Show the answer unless it has already streamed. A `detail` replaces the answer."""
        text = detail or text
        if shown := self._shown.strip():
            text = text.removesuffix(f"{HAD_WRITTEN} {shown}")
        if text.strip() != shown:
            self._console.print(Group(rendered(text), Text()))

    def aside(self, text: str) -> None:
        self._console.print(Text(printable(text), "dim"))


class _TurnFrames:
    """Builds frames from events. Events are queued, so only the display's thread changes state."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._events: deque[Event] = deque()
        self._run: int | None = None
        self._began = time.monotonic()
        self._timeout: float | None = None
        self._running: dict[int | None, StepStarted] = {}
        self._permanent: list[RenderableType] = []
        # The reply that is streaming, and how many of its characters are printed permanently.
        self._reply, self._printed = "", 0
        self._next_search = 0.0
        self.last_reply = ""

    def on_event(self, event: Event) -> None:
        self._events.append(event)

    def draw(self) -> Frame:
        while self._events:
            self._apply(self._events.popleft())
        self._print_finished_blocks()
        now = time.monotonic() - self._began
        calls = [step for step in self._running.values() if step.kind != "model"]
        rows = [_call_row(spinner(now), step) for step in calls[-_MOST_RUNNING:]]
        limit = "" if self._timeout is None else f" of {self._timeout:g}"
        status = _row(spinner(now), (f" {now:.0f}{limit} s · Ctrl-C stops", "dim"))
        room = max(1, self._console.height - len(rows) - 3)
        permanent, self._permanent = self._permanent, []
        return Frame(Group(self._unfinished(room), *rows, status), permanent)

    def _apply(self, event: Event) -> None:
        if isinstance(event, RunStarted) and self._run is None:
            self._run, self._timeout = event.run, event.limits.timeout_seconds
            self._began -= event.time
        elif isinstance(event, StepStarted):
            self._running[event.step] = event
        elif isinstance(event, StepFinished):
            self._permanent += _finished_rows(self._running.pop(event.step), event)
        elif isinstance(event, Compacted):
            self._permanent.append(Text(f"≡ {describe_compaction(event)}", "dim"))
        elif event.run != self._run:
            return
        elif isinstance(event, TextDelta):
            self._reply += event.text
        elif isinstance(event, TextWithdrawn):
            if self._printed:
                self._permanent.append(Text("The text above was withdrawn.", "dim"))
            self._reply, self._printed = "", 0
        elif isinstance(event, MessageAdded | RunFinished) and self._reply:
            self._make_permanent(self._reply[self._printed :])
            self.last_reply, self._reply, self._printed = self._reply, "", 0

    def _print_finished_blocks(self) -> None:
        text = self._reply[self._printed :]
        if len(text) > _LIVE_CHARS and time.monotonic() < self._next_search:
            return
        began = time.thread_time()
        finished, _ = split_finished(text)
        self._next_search = time.monotonic() + _SEARCH_PAUSE * (time.thread_time() - began)
        self._make_permanent(finished)

    def _make_permanent(self, text: str) -> None:
        self._printed += len(text)
        if text.strip():
            self._permanent += [rendered(text), Text()]

    def _unfinished(self, room: int) -> RenderableType:
        text = self._reply[self._printed :]
        if not text.strip():
            return Group()
        is_long = len(text) > _LIVE_CHARS
        shown = Text(printable(text[-_LIVE_CHARS:])) if is_long else rendered(text)
        lines = self._console.render_lines(shown, pad=False)[-room:]
        return Segments(segment for line in lines for segment in (*line, Segment.line()))


def _row(*parts: str | tuple[str, str]) -> Text:
    return Text.assemble(*parts, no_wrap=True, overflow="ellipsis")


def _call_row(mark: tuple[str, str], step: StepStarted) -> Text:
    return _row("  " * step.depth, mark, " ", title_of(step).removeprefix("tool "))


def _finished_rows(step: StepStarted, end: StepFinished) -> list[RenderableType]:
    """Return the rows for a tool call and its outcome. Other steps are shown only if they fail."""
    if step.kind != "tool" and end.outcome != "error":
        return []
    outcome = one_line(end.output, 400) if end.outcome in ("ok", "error") else end.outcome
    indent, rows = "  " * (step.depth + 1), [_call_row(mark_of(end.outcome), step)]
    if step.call and (lines := as_lines(step.name, step.call.arguments)):
        rows = [_row(indent[2:], mark_of(end.outcome), " ", step.name)]
        rows += (_row(indent, (it, _COLOURS.get(it[:1], ""))) for it in lines[:_MOST_LINES])
        if len(lines) > _MOST_LINES:
            rows.append(_row(indent, (f"… and {len(lines) - _MOST_LINES:,} more lines", "dim")))
    rows.append(_row(indent, (f"→ {outcome}", "dim")))
    # A `Text` that is printed outside a group takes the console's settings, and would wrap.
    return [Group(*rows)]
