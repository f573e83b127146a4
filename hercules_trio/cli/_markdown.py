"""A model's Markdown on a terminal: block by block as it streams, and with nothing lost."""

from collections.abc import Iterator
from typing import ClassVar

from markdown_it import MarkdownIt
from rich import markdown
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from .._data.text import printable

# Rendering takes the interpreter from the request, so a longer block is shown as it was written.
_LONGEST_RENDERED = 100_000

# Rich drops HTML and images' addresses, so `List<String>` would lose a word. An entity could spell
# a control character, and a reference may be defined in a block that has not come yet.
_parser = (
    MarkdownIt("commonmark", {"html": False})
    .enable(["strikethrough", "table"])
    .disable(["entity", "image", "reference"])
)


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

    def __init__(self, text: str) -> None:
        # A hyperlink would hide where it leads.
        super().__init__("", code_theme="ansi_dark", hyperlinks=False)
        self.parsed = _parser.parse(text)
        for token in self.parsed:
            for inline in token.children or ():
                # Models mean a line end as one, in an address or a poem.
                inline.type = "hardbreak" if inline.type == "softbreak" else inline.type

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
    if len(text) <= _LONGEST_RENDERED:
        shown = _Markdown(text)
        # The parser drops what is nested too deeply.
        if all(token.level < _parser.options["maxNesting"] - 2 for token in shown.parsed):
            return shown
    return Text(text)


def split_finished(text: str) -> tuple[str, str]:
    """The blocks that no further text can change, and the rest."""
    whole_lines = text.split("\n")[:-1]
    if len(text) > _LONGEST_RENDERED:
        return "", text
    # The parser would count a lone carriage return as a line end.
    tokens = _parser.parse("\n".join(whole_lines).replace("\r", " "))
    starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
    cut = sum(len(line) + 1 for line in whole_lines[: starts[-1]]) if len(starts) > 1 else 0
    return text[:cut], text[cut:]
