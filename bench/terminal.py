"""Prints a report."""

import textwrap

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from .report import Report, Section

_VERDICTS = {"met": "green", "MISSED": "bold red", "not judged": "dim"}


def _console() -> Console:
    console = Console(highlight=False, markup=False)
    return console if console.is_terminal else Console(highlight=False, markup=False, width=200)


def _cell(markdown: str) -> Text:
    text = Text(style=_VERDICTS.get(markdown, ""))
    for position, piece in enumerate(markdown.replace("`", "").split("**")):
        text.append(piece, "red" if position % 2 else None)
    return text


def show_section(section: Section) -> None:
    console = _console()
    console.print(f"\n{section.title}", style="bold")
    for paragraph in section.method.split("\n\n"):
        console.print(textwrap.fill(paragraph, min(console.width, 100)), style="dim")
    for table in section.all_tables():
        shown = Table(box=box.SIMPLE_HEAD)
        for position, name in enumerate(table.header):
            justify: JustifyMethod = "right" if table.numeric and position else "left"
            shown.add_column(_cell(name), justify=justify, overflow="fold")
        for row in table.rows:
            shown.add_row(*map(_cell, row))
        console.print(shown)


def show_summary(report: Report) -> None:
    console = _console()
    console.print(report.provenance())
    if missed := report.missed():
        for target in missed:
            measure, value, limit, _ = target.cells()
            console.print(f"Missed: {measure}: {value}, {limit}", style="red")
    elif report.quick:
        console.print("All the work was done. A quick run judges no times.", style="green")
    else:
        console.print("Every target was met.", style="green")
