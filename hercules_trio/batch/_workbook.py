"""Reads the cells of an `.xlsx` workbook with openpyxl, within limits on its unpacked size.

This uses the parts that openpyxl's `load_workbook` is made of. That function would not say which
formulas have no saved value, which rows are hidden or which cells are merged, and it refuses a
workbook for oddities in fonts or validation rules that a batch never looks at.
"""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple
from xml.etree.ElementTree import fromstring, iterparse

from msgspec import Struct
from openpyxl.cell.text import Text
from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils.cell import range_boundaries
from openpyxl.utils.datetime import MAC_EPOCH, to_excel
from openpyxl.worksheet._reader import FORMULA_TAG, ROW_TAG, WorkSheetParser
from openpyxl.xml.constants import ARC_STYLE, SHARED_STRINGS, SHEET_MAIN_NS

from .._util.errors import ConfigError
from .._util.text import one_line
from ._cell_text import GENERAL, date_kind, text_of
from ._rows import MAX_COLUMNS, MAX_SHEET_ROWS, TypedCell

# The most bytes, once unpacked, of a sheet, of the texts that all sheets share, and of any other
# part or any one row. Only a sheet is read as a stream.
MAX_SHEET_BYTES, MAX_TEXTS_BYTES, MAX_PART_BYTES = 2**30, 256 * 2**20, 32 * 2**20

_MERGE_TAG = f"{{{SHEET_MAIN_NS}}}mergeCell"
_TEXT_TAG = f"{{{SHEET_MAIN_NS}}}si"
_DAYS_FROM_1900_TO_1904 = 1462
# These formats have no code in the file. Those for dates depend on the reader's locale, and
# openpyxl lacks the Asian ones.
_FORMATS = {
    **BUILTIN_FORMATS,
    **dict.fromkeys((14, *range(27, 37), *range(50, 59), 71, 72, 73, 74, 81), "yyyy-mm-dd"),
    **dict.fromkeys((22, 77), "yyyy-mm-dd hh:mm"),
    **dict.fromkeys((32, 75), "h:mm"),
    **dict.fromkeys((33, 76), "h:mm:ss"),
    44: '"$"#,##0.00;("$"#,##0.00)',
}
# XML cannot hold control characters, so a carriage return is saved as `_x000D_`. A text that looks
# like such an escape has its first underscore escaped.
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-F]|005F)_")
# A program that cannot calculate gives each formula the value 0, and sets this.
_NOT_CALCULATED = re.compile(rb"""fullCalcOnLoad=["'](?:1|true)""")


class Sheet(NamedTuple):
    name: str
    is_hidden: bool
    part: str


class Line(Struct, array_like=True):
    """The cells of one row of a sheet that are not empty, by their columns, counted from 1."""

    number: int
    texts: dict[int, str]
    typed: dict[int, TypedCell]
    # The columns whose formulas have no saved value.
    not_calculated: list[int]
    is_hidden: bool = False


class Merge(NamedTuple):
    """Cells that are shown as one. Only the first has a value."""

    column: int
    first_line: int
    last_line: int


class Workbook:
    """An open workbook. Anything that is wrong with it raises `ConfigError`."""

    def __init__(self, file: IO[bytes]) -> None:
        with _explaining_damage():
            reader = ExcelReader(file, keep_links=False)
            reader.archive = self._archive = _Archive(file)
            reader.read_manifest()
            with warnings.catch_warnings(action="ignore"):
                reader.read_workbook()
                found = list(reader.parser.find_sheets())
            self.sheets = [
                Sheet(sheet.name, sheet.state != "visible", link.target)
                for sheet, link in found
                if link.Type.endswith("/worksheet")
            ]
            if not self.sheets:
                raise ConfigError(f"it has no sheet of cells; {_SAVE_AGAIN}")
            settings = self._archive.read(reader.parser.workbook_part_name)
            self._zero_is_unknown = _NOT_CALCULATED.search(settings) is not None
            self._first_day = _DAYS_FROM_1900_TO_1904 if reader.wb.epoch == MAC_EPOCH else 0
            self._formats = self._read_formats()
            self._archive.most_bytes = MAX_TEXTS_BYTES
            shared = reader.package.find(SHARED_STRINGS)
            self._texts = list(self._read_texts(shared.PartName[1:])) if shared else []
            self._archive.most_bytes = MAX_SHEET_BYTES

    def _read_texts(self, name: str) -> Iterator[str]:
        """The library's own reader would delete `x005F_` wherever a text has it."""
        with self._archive.open(name) as part:
            for _, element in iterparse(part):
                if element.tag == _TEXT_TAG:
                    yield Text.from_tree(element).content
                    element.clear()

    def _read_formats(self) -> list[str]:
        """The number format of each style."""
        if ARC_STYLE not in self._archive.namelist():
            return []
        styles = fromstring(self._archive.read(ARC_STYLE))
        codes = _FORMATS | {
            int(it.attrib["numFmtId"]): it.get("formatCode") or GENERAL
            for it in styles.iterfind("{*}numFmts/{*}numFmt")
        }
        used = (int(it.get("numFmtId", 0)) for it in styles.iterfind("{*}cellXfs/{*}xf"))
        return [codes.get(number, GENERAL) for number in used]

    def read(self, sheet: Sheet) -> Iterator[Line | Merge]:
        """Yield the lines that have any value, and then the merges that span several lines."""
        with _explaining_damage(), self._archive.open(sheet.part) as part:
            source = _RowLimit(part)
            parser = WorkSheetParser(source, self._texts, data_only=True)
            rows = 0
            # For each column that an array formula without a value fills, the last line of that.
            unknown_until: dict[int, int] = {}
            for _, element in iterparse(source):
                if element.tag == ROW_TAG:
                    source.since_a_row, rows = 0, rows + 1
                    if rows > MAX_SHEET_ROWS or len(element) > MAX_COLUMNS:
                        raise ConfigError("the sheet has more rows or columns than a sheet can")
                    number, cells = parser.parse_row(element)
                    line = self._line(element, number, cells, unknown_until)
                    parser.row_dimensions.clear()
                    element.clear()
                    if line.texts or line.not_calculated:
                        yield line
                elif element.tag == _MERGE_TAG:
                    column, first, _, last = range_boundaries(element.attrib["ref"])
                    if column and first and last and last > first:
                        yield Merge(column, first, last)

    def _line(
        self, element: Any, number: int, cells: list[dict[str, Any]], unknown_until: dict[int, int]
    ) -> Line:
        line = Line(number, {}, {}, [], element.get("hidden") in ("1", "true"))
        for cell, source in zip(cells, element, strict=True):
            column, value = cell["column"], cell["value"]
            # A formula whose value is empty text has the type "str".
            is_unknown = (
                cell["data_type"] != "str" if value is None else self._is_placeholder(value)
            )
            if is_unknown and (formula := source.find(FORMULA_TAG)) is not None:
                # Only the first cell of an array has its formula.
                area = formula.get("ref") if formula.get("t") == "array" else None
                _, _, right, last = range_boundaries(area) if area else (0, 0, column, number)
                for filled in range(column, min(right or column, MAX_COLUMNS) + 1):
                    unknown_until[filled] = last or number
            elif is_unknown and unknown_until.get(column, 0) >= number:
                continue
            elif isinstance(value, str):
                if value:
                    line.texts[column] = _plain(value)
            elif isinstance(value, bool):
                line.texts[column], line.typed[column] = str(value).upper(), (value, GENERAL)
            elif value is not None:
                line.texts[column], line.typed[column] = self._number(value, cell["style_id"] or 0)
        for column, last in list(unknown_until.items()):
            if last < number:
                del unknown_until[column]
            elif column not in line.texts:
                line.not_calculated.append(column)
        return line

    def _is_placeholder(self, value: object) -> bool:
        return self._zero_is_unknown and value == 0

    def _number(self, value: Any, style: int) -> tuple[str, TypedCell]:
        number_format = self._formats[style] if style < len(self._formats) else GENERAL
        kind = date_kind(number_format)
        if not isinstance(value, int | float):
            # A few programs save a date as text, with a type of its own.
            value = to_excel(value)
            number_format = number_format if kind else _FORMATS[22 if value % 1 else 14]
        elif "d" in kind:
            value += self._first_day
        try:
            return text_of(value, number_format), (value, number_format)
        except (ValueError, OverflowError):
            # The column is formatted for dates, and this is some other number.
            return text_of(value, GENERAL), (value, GENERAL)


def _plain(text: str) -> str:
    """Unescape a text, and end its lines as the CSV reader does."""
    if "_x00" in text:
        text = _ESCAPED_CONTROL.sub(lambda found: chr(int(found[1], 16)), text)
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


class _Archive(zipfile.ZipFile):
    """Refuses a part by the size that it declares. `zipfile` never unpacks more than that."""

    most_bytes = MAX_PART_BYTES

    def open(self, name: Any, *arguments: Any, **keywords: Any) -> IO[bytes]:
        if self.getinfo(name).file_size > self.most_bytes:
            raise ConfigError(
                f"its part {one_line(name, 80)} unpacks to more than the limit of "
                f"{self.most_bytes >> 20} MiB; split the workbook, or save the sheet as CSV"
            )
        return super().open(name, *arguments, **keywords)


class _RowLimit:
    """Passes a sheet on to the parser, which keeps all of a row in memory."""

    def __init__(self, part: IO[bytes]) -> None:
        self._part, self.since_a_row = part, 0

    def read(self, size: int = 2**16, /) -> bytes:
        self.since_a_row += size
        if self.since_a_row > MAX_PART_BYTES:
            raise ConfigError(f"a row of the sheet unpacks to more than {MAX_PART_BYTES >> 20} MiB")
        return self._part.read(size)


_SAVE_AGAIN = 'open it in a spreadsheet, and save it as an "Excel Workbook" (.xlsx) or as CSV'


@contextmanager
def _explaining_damage() -> Iterator[None]:
    """The libraries raise all kinds of exceptions for a file that is not as they expect."""
    try:
        yield
    except (ConfigError, MemoryError):
        raise
    except Exception as error:
        cause = one_line(f"{type(error).__name__}: {error}")
        raise ConfigError(
            f"it is damaged, or is no .xlsx workbook ({cause}); {_SAVE_AGAIN}"
        ) from None
