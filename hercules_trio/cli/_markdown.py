"""Draws a model's Markdown on a terminal."""

from collections.abc import Iterator
from typing import ClassVar

from markdown_it.token import Token
from rich import markdown
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from .._data.text import printable
from ._markdown_tokens import tokens_of


class _Code(markdown.CodeBlock):
    """With no margin, so that it can be copied."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme=self.theme, word_wrap=True)


class _Table(markdown.TableElement):
    """A cell that is too narrow is folded, and not cut."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"
            yield table


class _Markdown(markdown.Markdown):
    elements: ClassVar = markdown.Markdown.elements | {
        "fence": _Code,
        "code_block": _Code,
        "table_open": _Table,
    }

    def __init__(self, tokens: list[Token]) -> None:
        # A hyperlink would hide where it leads.
        super().__init__("", code_theme="ansi_dark", hyperlinks=False)
        self.parsed = tokens

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        segments: list[Segment] = []
        for part in super().__rich_console__(console, options):
            segments += [part] if isinstance(part, Segment) else console.render(part, options)
        lines = [_trimmed(line) for line in Segment.split_lines(segments)]
        filled = [index for index, line in enumerate(lines) if line] or [0]
        for line in lines[filled[0] : filled[-1] + 1]:
            yield from line
            yield Segment.line()


def _trimmed(line: list[Segment]) -> list[Segment]:
    """Without the spaces that pad it, which would wrap when the window is narrowed.

    A link's address is decoded on the way, so the text is made safe once more.
    """
    while line and not line[-1].text.strip():
        line = line[:-1]
    if line:
        line = [*line[:-1], Segment(line[-1].text.rstrip(), line[-1].style)]
    return [Segment(printable(segment.text), segment.style) for segment in line]


def rendered(text: str) -> _Markdown | Text:
    text = printable(text)
    tokens = tokens_of(text)
    return Text(text.strip("\n")) if tokens is None else _Markdown(tokens)
