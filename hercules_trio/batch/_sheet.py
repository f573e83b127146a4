"""Chooses the sheet of a workbook that has the prompt's columns, and reads its rows.

Parsing a sheet is slow, and a batch goes through its input twice. The sheet's lines are therefore
parsed once, into a temporary file.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import takewhile

import msgspec
from openpyxl.utils.cell import get_column_letter

from .._util.errors import ConfigError, suggest
from .._util.text import counted, one_line
from ._rows import MAX_FILE_BYTES, MAX_ROW_CHARS, InputFile, Template, row_too_long
from ._table import SEARCHED_LINES, Header, NoHeader, Record, TableRows, find_header
from ._workbook import Line, Merge, Sheet, Workbook

# The lines that have a value, times the columns that have one.
MAX_CELLS = 100_000_000

_MAX_HEADER_LINES = 3
_NOT_CALCULATED = (
    "open the workbook in a spreadsheet, recalculate it (Ctrl+Shift+F9 in LibreOffice) and save it"
)
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Line).decode


class SheetRows(TableRows):
    """The rows of the sheet called `name`, or else of the only one that fits the template."""

    def __init__(self, file: InputFile, template: Template, name: str | None) -> None:
        workbook = Workbook(file.binary())
        sheet = _named(workbook, name) if name is not None else _fitting(workbook, template)
        self._notes = []
        if name is None and sum(not it.is_hidden for it in workbook.sheets) > 1:
            self._notes.append(f"only the sheet {_shown(sheet)} is read; --sheet names another")
        # For each line, the merges that begin there.
        self._merges = defaultdict[int, list[Merge]](list)
        self._used: set[int] = set()
        self._file = file
        try:
            file.replace_content(self._parse(workbook.read(sheet)))
            header, title = self._find_header(template)
            super().__init__(header, template, title)
        except ConfigError as error:
            raise ConfigError(f"sheet {_shown(sheet)}: {error}") from None
        self._needed = {self._columns[index] for index in self._slots.values()}
        self._first_hidden = self._first_unknown = ""

    @property
    def warnings(self) -> list[str]:
        found = [*self._notes, *super().warnings]
        if self._first_hidden:
            found.append(f"hidden or filtered rows are read too, from line {self._first_hidden} on")
        if self._first_unknown:
            found.append(
                f"formulas without a saved value, such as {self._first_unknown}, are read as "
                f"empty; {_NOT_CALCULATED}"
            )
        return found

    def _parse(self, parts: Iterable[Line | Merge]) -> Iterator[bytes]:
        lines = size = 0
        for part in parts:
            if isinstance(part, Merge):
                self._merges[part.first_line].append(part)
                continue
            # Many cells can share one long text, so the size of the parts is no bound on this.
            if sum(map(len, part.texts.values())) > MAX_ROW_CHARS:
                raise row_too_long(part.number)
            self._used.update(part.texts, part.not_calculated)
            lines, size = lines + 1, size + len(encoded := _encode(part))
            if size > MAX_FILE_BYTES or lines * len(self._used) > MAX_CELLS:
                raise ConfigError(
                    f"it has more than {MAX_CELLS:,} cells or {MAX_FILE_BYTES >> 30} GiB of text; "
                    "split it"
                )
            yield encoded + b"\n"

    def _lines(self) -> Iterator[Line]:
        """Yield each line, with the values of the merged cells that begin above it."""
        merged: dict[int, tuple[int, Line]] = {}
        for line in map(_decode, self._file.binary()):
            merged = {column: it for column, it in merged.items() if it[0] >= line.number}
            for column, (_, first) in merged.items():
                line.texts[column] = first.texts[column]
                if column in first.typed:
                    line.typed[column] = first.typed[column]
            yield line
            for merge in self._merges.get(line.number, ()):
                if merge.column in line.texts:
                    merged[merge.column] = merge.last_line, line

    def _find_header(self, template: Template) -> tuple[Header, str]:
        """Return the header, with a cell for each column in use, and the title above it."""
        top = list(takewhile(lambda it: it.number <= SEARCHED_LINES, self._lines()))
        if not top:
            raise ConfigError(f"there are no rows in its first {SEARCHED_LINES} lines")
        split = _as_headers(top)
        # The further lines of a header repeat its merged cells, and must not compete with it.
        if first := next((it for it in split if all(map(it.has, template.names))), None):
            further = range(first.line + 1, self._last_line_of_header(first.line) + 1)
            split = [Header(it.line, []) if it.line in further else it for it in split]
        number = find_header(split, template.names).line
        last = self._last_line_of_header(number)
        if last > number:
            self._notes.append(f"the header has merged cells, and takes lines {number} to {last}")
        # A title can be in a column that has nothing else.
        self._columns = sorted(
            {
                column
                for line in self._lines()
                if line.number >= number
                for column in (*line.texts, *line.not_calculated)
            }
        )
        heading = [line.texts for line in top if number <= line.number <= last]
        cells = [
            _column_name([texts.get(column, "") for texts in heading], template)
            for column in self._columns
        ]
        above = (text for line in top if line.number < number for text in line.texts.values())
        return Header(last, cells), next(filter(str.strip, above), "")

    def _last_line_of_header(self, number: int) -> int:
        """A header goes on as far as its merged cells do. A taller cell is a label at the side."""
        starts = range(number - _MAX_HEADER_LINES + 1, number + 1)
        ends = (
            merge.last_line
            for start in starts
            for merge in self._merges.get(start, ())
            if merge.last_line - start < _MAX_HEADER_LINES
        )
        return max([number, *ends])

    def _records(self) -> Iterator[Record]:
        indexes = {column: index for index, column in enumerate(self._columns)}
        for line in self._lines():
            if line.number <= self._header.line:
                continue
            problem = None
            for column in line.not_calculated:
                cell = f"{get_column_letter(column)}{line.number}"
                if column in self._needed:
                    problem = f"the formula in {cell} has no saved value; {_NOT_CALCULATED}"
                else:
                    self._first_unknown = self._first_unknown or cell
            if line.is_hidden:
                self._first_hidden = self._first_hidden or str(line.number)
            cells = [line.texts.get(column, "") for column in self._columns]
            typed = {indexes[column]: cell for column, cell in line.typed.items()}
            yield Record(line.number, cells, problem, typed)


def _column_name(texts: list[str], template: Template) -> str:
    """Of a column's texts in the lines of the header, the one that the prompt uses, or else all."""
    used = (it for it in texts if any(map(Header(0, [it]).has, template.names)))
    return next(used, None) or " ".join(filter(None, dict.fromkeys(texts)))


def _as_headers(lines: Iterable[Line]) -> list[Header]:
    """Each line from the first to the last of `lines`, without its empty cells."""
    cells = {line.number: list(filter(str.strip, line.texts.values())) for line in lines}
    return [Header(number, cells.get(number, [])) for number in range(1, max(cells) + 1)]


def _named(workbook: Workbook, name: str) -> Sheet:
    """Names may differ in case and in the spaces around them, unless two then look alike."""
    alike = [it for it in workbook.sheets if it.name.strip().casefold() == name.strip().casefold()]
    if found := next((it for it in alike if it.name == name), alike[0] if alike else None):
        return found
    hint = suggest(name, [one_line(it.name, 80) for it in workbook.sheets])
    raise ConfigError(f"there is no sheet {one_line(name, 80)!r}{hint}")


def _fitting(workbook: Workbook, template: Template) -> Sheet:
    """The one visible sheet that has the template's columns, with any rows below them."""
    visible = [it for it in workbook.sheets if not it.is_hidden] or workbook.sheets
    if len(visible) == 1:
        return visible[0]
    filled, fitting, problems = [], [], []
    for sheet in visible:
        top, has_more = _first_lines(workbook.read(sheet))
        if not top:
            continue
        filled.append(sheet)
        try:
            if find_header(_as_headers(top), template.names).line < top[-1].number or has_more:
                fitting.append(sheet)
        except NoHeader as error:
            problems.append(f"sheet {_shown(sheet)}, {error}")
        except ConfigError:
            fitting.append(sheet)
    if len(fitting) > 1:
        listed = one_line(", ".join(map(_shown, fitting)), 500)
        raise ConfigError(
            f"{counted(len(fitting), 'sheet')} have the prompt's columns: {listed}; "
            "choose one with --sheet"
        )
    if len(fitting or filled) == 1:
        return (fitting or filled)[0]
    if not problems:
        raise ConfigError("there are no rows")
    raise ConfigError(f"no sheet has the prompt's columns. In {'. In '.join(problems[:5])}")


def _first_lines(parts: Iterable[Line | Merge]) -> tuple[list[Line], bool]:
    """Return the lines in which a header may be, and whether there are more."""
    top: list[Line] = []
    for part in parts:
        if isinstance(part, Line):
            if part.number > SEARCHED_LINES:
                return top, True
            top.append(part)
    return top, False


def _shown(sheet: Sheet) -> str:
    return repr(one_line(sheet.name, 40))
