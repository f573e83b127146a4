"""What CSV files and workbooks share: finding the header, and making rows of what is below it.

A table may have a title above its header, so the header is found by looking for the columns that
the prompt names. Where two lines could be the header, the reader raises an error, because a wrong
guess would pay for the wrong requests.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from .._util.errors import ConfigError
from .._util.text import one_line
from ._rows import (
    ID_COLUMNS,
    MAX_COLUMNS,
    BadRow,
    Row,
    Template,
    TypedCell,
    ambiguous_column,
    checked_id,
    missing_column,
    normalize,
)

# The header is looked for in this many lines.
SEARCHED_LINES = 100


class NoHeader(ConfigError):
    """No line has all the columns that the prompt names."""


class Header(NamedTuple):
    """A line, split as it would be if it were the header."""

    line: int
    cells: list[str]
    separator: str = ""
    # Whether a space follows each separator.
    is_padded: bool = False

    @property
    def filled(self) -> int:
        """The number of cells that are not blank."""
        return sum(bool(cell.strip()) for cell in self.cells)

    def has(self, name: str) -> bool:
        return normalize(name) in map(normalize, self.cells)


class Record(NamedTuple):
    """The cells of one row, which starts at `line` and may span several lines."""

    line: int
    cells: list[str]
    # Why the row cannot run, if the reader knows already.
    problem: str | None = None
    # The cells of a workbook that are not text, by their indexes.
    typed: dict[int, TypedCell] | None = None


class TableRows(ABC):
    """The rows below `header`. Blank rows and repeats of the header are skipped."""

    def __init__(self, header: Header, template: Template, title: str) -> None:
        self._header, self._template, self._title = header, template, title
        if len(header.cells) > MAX_COLUMNS:
            raise ConfigError(f"line {header.line}: more than {MAX_COLUMNS} columns")
        self._names = _unique_names(header.cells)
        self._slots = {name: _column_index(name, header) for name in template.names}
        id_name = next(filter(header.has, ID_COLUMNS), None)
        self._id = None if id_name is None else _column_index(id_name, header)
        # A separator at the end of the header does not add a column.
        named = max(index for index, cell in enumerate(header.cells, 1) if cell.strip())
        self.columns = tuple(self._names[:named])
        self._repeated_at: int | None = None

    @abstractmethod
    def _records(self) -> Iterator[Record]:
        """Yield every record below the header."""

    def _problem_of(self, record: Record) -> str | None:
        """Why the record's cells cannot be matched with the header's, if they cannot."""
        return None

    @property
    def warnings(self) -> list[str]:
        """What has been skipped so far, apart from blank rows."""
        warnings = []
        if self._title:
            warnings.append(
                f"the header is line {self._header.line}, and what is above it is left out: "
                f"{one_line(self._title, 60)!r}"
            )
        if self._repeated_at is not None:
            warnings.append(f"repeats of the header are left out, from line {self._repeated_at} on")
        return warnings

    def __iter__(self) -> Iterator[Row | BadRow]:
        return (self._row(record, number) for number, record in enumerate(self._body(), 1))

    def _body(self) -> Iterator[Record]:
        heading = [cell.strip() for cell in self._header.cells]
        for record in self._records():
            stripped = [cell.strip() for cell in record.cells]
            if stripped == heading and len(self.columns) > 1:
                self._repeated_at = self._repeated_at or record.line
            elif any(stripped) or record.problem:
                yield record

    def _row(self, record: Record, number: int) -> Row | BadRow:
        cells = record.cells
        pairs = enumerate(zip(self._names, cells, strict=False))
        columns = {name: cell for index, (name, cell) in pairs if cell or index < len(self.columns)}
        source: dict[str, Any] = {"id": number, "line": record.line, "columns": columns}
        if record.typed:
            source["typed"] = {self._names[index]: cell for index, cell in record.typed.items()}
        try:
            if self._id is not None and self._id < len(cells) and cells[self._id].strip():
                source |= {"id": checked_id(cells[self._id]), "has_own_id": True}
        except ConfigError as error:
            return BadRow(**source, error=str(error))
        if problem := record.problem or self._problem_of(record):
            return BadRow(**source, error=problem)
        values = {name: cells[index] for name, index in self._slots.items()}
        return Row(**source, text=self._template.render(values))


def find_header(split: list[Header], names: Sequence[str]) -> Header:
    """Find the first of a table's first lines that has all the columns in `names`.

    Raises `ConfigError` if there is no such line, or if another line is just as likely the header.
    """
    fitting = [line for line in split if all(map(line.has, names))]
    if not fitting:
        nearest = max(split, key=partial(_resemblance, names=names))
        missing = next(name for name in names if not nearest.has(name))
        shown = [cell.strip() for cell in nearest.cells if cell.strip()]
        raise NoHeader(f"line {nearest.line}: {missing_column(missing, shown)}")
    header, *later = fitting
    if later and _is_title(header, later[0], split):
        header, *later = later
    # A wider line further down may be the real header. With only one name to go by, the match may
    # also be an ordinary row.
    alternative = next((line for line in later if line.filled > len(header.cells) > 1), None)
    if len(names) == 1 and not any(map(header.has, ID_COLUMNS)):
        alternative = alternative or _header_above(header, split)
    if alternative is not None:
        first, second = sorted((alternative.line, header.line))
        raise ConfigError(
            f"the header is ambiguous: it could be line {first} or line {second}; remove what is "
            "above the header, and check that it has the columns that the prompt names"
        )
    return header


def _resemblance(line: Header, names: Sequence[str]) -> tuple[int, bool, int]:
    """A sort key that picks the line to show in the error when no line has every column."""
    cells = [normalize(cell[:80]) for cell in line.cells[:100]]
    is_near = any(get_close_matches(normalize(name), cells) for name in names)
    return sum(map(line.has, (*names, *ID_COLUMNS))), is_near, min(line.filled, 2)


def _is_title(first: Header, second: Header, split: list[Header]) -> bool:
    """Whether `first` is only a title above the real header, `second`.

    A table of feedback may well have both the title `Feedback` and a column of that name.
    """
    is_alone = first.filled == 1 and bool(first.cells[0].strip())
    between = split[first.line : second.line - 1]
    if second.filled == 1:
        return is_alone and bool(between) and not any(line.filled for line in between)
    return is_alone and all(line.filled <= 1 for line in between)


def _header_above(header: Header, split: list[Header]) -> Header | None:
    """Find the real header, if `header` is a row in which a value equals the column's name."""
    above = takewhile(lambda line: line.filled, reversed(split[: header.line - 1]))
    alike = [
        line
        for line in above
        if line.separator == header.separator
        and line.filled >= header.filled > 1
        and not line.cells[0].startswith("#")
    ]
    return alike[-1] if alike else None


def _column_index(name: str, header: Header) -> int:
    indexes = [
        index for index, cell in enumerate(header.cells) if normalize(cell) == normalize(name)
    ]
    if len(indexes) > 1:
        problem = ambiguous_column(name, [header.cells[index] for index in indexes])
        raise ConfigError(f"line {header.line}: {problem}")
    return indexes[0]


def _unique_names(cells: list[str]) -> list[str]:
    """Give each column a unique name, so that unnamed and duplicate columns keep their values."""
    names: dict[str, None] = {}
    for index, cell in enumerate(cells, 1):
        name = cell.strip() or f"column {index}"
        while name in names:
            name += f" ({index})"
        names[name] = None
    return list(names)
