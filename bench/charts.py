"""Draws the two SVG charts in docs/ from a report, when `publish` asks for them.

The charts have a transparent background and colours that are legible in light and dark themes.
"""

import math
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .report import Report, number
from .roster import BARE_TRIO, OURS
from .sections import service
from .sections.loop import CALLS

_INK, _BLUE, _GREY = "#737d88", "#2f7de1", "#8b949e"
_LINES = ("#c9761a", "#2f9a5d", "#d1578a", "#9a6fdc", "#1a97a3", "#a08c1a")
_STYLE: dict[Any, Any] = {
    "font.size": 11,
    "axes.titlesize": 11,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.hashsalt": "bench",  # A fixed salt makes the SVG output reproducible.
    "savefig.transparent": True,
} | dict.fromkeys(
    ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), _INK
)


def _medians(samples: dict[str, list[float]]) -> dict[str, float]:
    return {name: median(costs) for name, costs in samples.items()}


def overhead(report: Report, path: Path) -> None:
    """Of the rows for hercules-trio, this shows those under asyncio, where the peers run."""
    samples = {
        name: row
        for name, row in report.sections["service"].data.items()
        if name.startswith(service.AIO) or not name.startswith(OURS.name)
    }
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(9, 3.7), layout="constrained")
        left, right = figure.subplots(1, 2)
        title = "Median CPU for a request with three tool calls over HTTP (less is better)"
        figure.suptitle(title, x=0.006, ha="left", weight="bold")
        _bars(left, "a long streamed answer, many at once", _medians(service.long_costs(samples)))
        _bars(right, "a short answer, one at a time", _medians(service.short_costs(samples)))
        figure.savefig(path, metadata={"Date": None})


def _bars(axes: Axes, title: str, milliseconds: dict[str, float]) -> None:
    names = sorted(milliseconds, key=milliseconds.__getitem__)
    costs = [milliseconds[name] for name in names]
    colours = [_BLUE if name.startswith(OURS.name) else _GREY for name in names]
    labels = [name.replace(service.AIO, OURS.name).replace(", ", ",\n") for name in names]
    bars = axes.barh(labels, costs, 0.62, color=colours)
    values = axes.bar_label(bars, [f"{number(cost)} ms" for cost in costs], padding=4)
    for name, label, value in zip(names, axes.get_yticklabels(), values, strict=True):
        label.set_linespacing(0.9)
        if name.startswith(OURS.name):
            for text in (label, value):
                text.set(color=_BLUE, weight="bold" if name == service.AIO else "normal")
    axes.set(title=title, xticks=[], xlim=(0, costs[-1] * 1.28))
    axes.invert_yaxis()
    axes.spines["bottom"].set_visible(False)
    axes.tick_params(length=0)


def turns(report: Report, path: Path) -> None:
    lines = {
        name: [median(row[str(calls)]) / (calls + 1) for calls in CALLS]
        for name, row in report.sections["loop"].data.items()
    }
    peers = [name for name in lines if name not in (OURS.name, BARE_TRIO.name)]
    colours = {OURS.name: _BLUE, BARE_TRIO.name: _INK} | dict(zip(peers, cycle(_LINES)))
    places = [calls + 1 for calls in CALLS]
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(9, 4), layout="constrained")
        axes = figure.subplots()
        label_height = -math.inf
        for name in sorted(lines, key=lambda name: lines[name][-1]):
            width = 2.8 if name == OURS.name else 1.5
            axes.loglog(places, lines[name], "o-", color=colours[name], lw=width, markersize=4)
            label_height = max(lines[name][-1], label_height * 1.45)  # Keep labels apart.
            axes.text(places[-1] * 1.12, label_height, name, color=colours[name], va="center")
        axes.set_title(
            "Median CPU for each turn as a request grows (less is better)", weight="bold"
        )
        axes.set(xlabel="tool calls in the request", ylabel="µs, on a log scale")
        axes.set_xticks(places, map(str, CALLS))
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.minorticks_off()
        axes.grid(axis="y", color=_GREY, alpha=0.25)
        figure.savefig(path, metadata={"Date": None})
