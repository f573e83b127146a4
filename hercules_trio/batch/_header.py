"""Finds a table's header: the line that has the columns which the template names."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from difflib import get_close_matches
from itertools import islice, takewhile
from typing import NamedTuple

from .._data.errors import ConfigError
from ._row import ID_COLUMNS
from ._template import no_column, plain

MAX_HEADER_LINE = 100
_SEARCHED_CHARS = 2**20
_SNIFFED_CHARS = 2**16
# The rarer in a column's name, the earlier: `id;price, net` has two columns.
_SEPARATORS = "\t;|,"
# As in `size (S|M|L)`.
_BRACKETED = re.compile(r"\([^()]*\)|\[[^\[\]]*\]")
# In a table of one column, a comma is part of the value.
_NO_SEPARATOR = "\x1f"


class Header(NamedTuple):
    """A line, split as it would be if it were the header."""

    line: int
    cells: list[str]
    separator: str
    is_padded: bool

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    def has(self, name: str) -> bool:
        return plain(name) in map(plain, self.cells)


def find_header(lines: Iterable[str], names: Sequence[str]) -> Header:
    """Raises `ConfigError` if no line fits, or if a person could not tell which one does."""
    top = list(_top(lines))
    split = [_split(top[start:], start + 1) for start in range(len(top))]
    fitting = [each for each in split if all(map(each.has, names))]
    if not fitting:
        nearest = max(split, key=lambda each: _likeness(each, names))
        missing = next(name for name in names if not nearest.has(name))
        shown = [cell.strip() for cell in nearest.cells if cell.strip()]
        raise ConfigError(f"line {nearest.line}: {no_column(missing, shown)}")
    header, *later = fitting
    if later and _is_title(header, later[0], split):
        header, *later = later
    rival = next((each for each in later if each.filled > len(header.cells) > 1), None)
    if len(names) == 1 and not any(map(header.has, ID_COLUMNS)):
        rival = rival or _table_above(header, split)
    if rival is not None:
        first, second = sorted((rival.line, header.line))
        raise ConfigError(
            f"the header is ambiguous: it could be line {first} or line {second}; remove what is "
            "above the header, and check that it has the columns that the prompt names"
        )
    return header


def _top(lines: Iterable[str]) -> Iterator[str]:
    size = 0
    for line in islice(lines, MAX_HEADER_LINE):
        yield line
        if (size := size + len(line)) > _SEARCHED_CHARS:
            return


def _split(lines: list[str], number: int) -> Header:
    # The sniffer is not shown quotes: they mislead it, and many of them take it minutes.
    parts = "".join(line[:_SNIFFED_CHARS] for line in lines).replace("'", "").split('"')
    unquoted = _BRACKETED.sub("x", "x".join(parts[::2]).partition("\n")[0])
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    separator, is_padded = _NO_SEPARATOR, False
    with suppress(csv.Error):
        dialect = sniffer.sniff(unquoted, _SEPARATORS)
        separator, is_padded = dialect.delimiter, dialect.skipinitialspace
    cells: list[str] = []
    with suppress(csv.Error):
        cells = next(csv.reader(lines, delimiter=separator, skipinitialspace=is_padded))
    return Header(number, cells, separator, is_padded)


def _likeness(line: Header, names: Sequence[str]) -> tuple[int, bool, int]:
    """Which line to show as the header when none has every column."""
    cells = [plain(cell[:80]) for cell in line.cells[:100]]
    is_near = any(get_close_matches(plain(name), cells) for name in names)
    return sum(map(line.has, (*names, *ID_COLUMNS))), is_near, min(line.filled, 2)


def _is_title(first: Header, second: Header, split: list[Header]) -> bool:
    """A table of feedback may well have both the title and the column `Feedback`."""
    is_alone = first.filled == 1 and bool(first.cells[0].strip())
    between = split[first.line : second.line - 1]
    if second.filled == 1:
        return is_alone and bool(between) and not any(each.filled for each in between)
    return is_alone and all(each.filled <= 1 for each in between)


def _table_above(header: Header, split: list[Header]) -> Header | None:
    """The line that heads `header`, if that is a row in which a value happens to be the name."""
    above = takewhile(lambda each: each.filled, reversed(split[: header.line - 1]))
    alike = [
        each
        for each in above
        if each.separator == header.separator
        and each.filled >= header.filled > 1
        and not each.cells[0].startswith("#")
    ]
    return alike[-1] if alike else None
