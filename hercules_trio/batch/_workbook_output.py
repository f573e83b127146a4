"""Writes a batch's table as an `.xlsx` workbook with XlsxWriter, and reads such a file back.

Each cell is written with the method for its type, so text never becomes a formula, a link or a
number.
"""

import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import IO, Any

import xlsxwriter
from xlsxwriter.exceptions import FileCreateError

from .._util.errors import ConfigError
from .._util.log import logger
from ._rows import Cell

MAX_CELL_CHARS = 32_767

_CUT = "… [cut]"
# With a fixed date, the same table always gives the same bytes. A program that saves the file again
# writes the current date, so this also shows that nobody has.
_SAVED = datetime(2000, 1, 1)
_UNTOUCHED = f">{_SAVED.isoformat()}Z</dcterms:modified>".encode()
# Columns are as wide as their first cells, within these limits.
_MEASURED_ROWS, _NARROWEST, _WIDEST = 100, 8, 60


def write_workbook(file: IO[bytes], header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        # The library adds a format for each request, so equal ones are asked for only once.
        options = {"constant_memory": True, "tmpdir": folder, "use_zip64": True}
        workbook = xlsxwriter.Workbook(file, options)
        workbook.set_properties({"created": _SAVED})
        sheet, bold = workbook.add_worksheet("Results"), workbook.add_format({"bold": True})
        style = cache(lambda code: workbook.add_format({"num_format": code}))
        widths, last, first_cut = [len(name) + 2 for name in header], 0, None
        for column, name in enumerate(header):
            _write_text(sheet, 0, column, name, bold)
        for last, cells in enumerate(rows, 1):
            for column, (text, typed) in enumerate(cells):
                if typed is not None and isinstance(typed[0], bool):
                    sheet.write_boolean(last, column, typed[0])
                elif typed is not None:
                    sheet.write_number(last, column, typed[0], style(typed[1]))
                elif text and not _write_text(sheet, last, column, text, None):
                    first_cut = first_cut or last + 1
                if last <= _MEASURED_ROWS:
                    widths[column] = max(widths[column], len(text))
        for column, width in enumerate(widths):
            sheet.set_column(column, column, min(max(width, _NARROWEST), _WIDEST) + 2)
        sheet.freeze_panes(1, 0)
        sheet.autofilter(0, 0, last, len(header) - 1)
        try:
            workbook.close()
        except FileCreateError as error:
            raise error.args[0] from None
    if first_cut:
        logger.warning(
            "a workbook's cell holds %d characters, so longer texts are cut, from row %d on; "
            "add a .jsonl output to get them whole",
            MAX_CELL_CHARS,
            first_cut,
        )


def _write_text(sheet: Any, row: int, column: int, text: str, style: object) -> bool:
    """Return whether all of the text fits."""
    # Spreadsheets count a character beyond the first 65,536 as two.
    is_whole = (
        len(text) <= MAX_CELL_CHARS // 2 or len(text.encode("utf-16-le")) <= 2 * MAX_CELL_CHARS
    )
    if not is_whole:
        start = text.encode("utf-16-le")[: 2 * (MAX_CELL_CHARS - len(_CUT))]
        text = start.decode("utf-16-le", "ignore") + _CUT
    if text.startswith("<r>") and text.endswith("</r>"):
        # The library would take this for its own markup, and copy it into the file's XML.
        sheet.write_rich_string(row, column, text[0], text[1], text[2:])
    else:
        sheet.write_string(row, column, text, style)
    return is_whole


def read_own_workbook(path: Path) -> Iterator[list[str]]:
    """Yield the header and each row. Raises `ValueError` if another program has saved the file.

    It may then have colours, comments and other sheets, which would be lost as well.
    """
    from ._workbook import MAX_PART_BYTES, Line, Workbook

    try:
        with zipfile.ZipFile(path) as archive, archive.open("docProps/core.xml") as properties:
            if _UNTOUCHED not in properties.read(MAX_PART_BYTES):
                raise ValueError("it has been saved again")
        with path.open("rb") as file:
            workbook, width = Workbook(file), 0
            for line in workbook.read(workbook.sheets[0]):
                if isinstance(line, Line):
                    width = max(width, *line.texts, 0)
                    yield [line.texts.get(column, "") for column in range(1, width + 1)]
    except (zipfile.BadZipFile, KeyError, ConfigError) as error:
        raise ValueError(str(error)) from None
