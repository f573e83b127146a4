"""Opens a batch's input, chooses the reader for its format, and validates it.

The whole file is read once before anything is paid for, so that a duplicate id or a broken quote
stops the batch at the start. `Plan` then reads it again, a row at a time.
"""

import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing
from pathlib import Path
from typing import Self

from .._util.errors import ConfigError
from .._util.log import logger
from .._util.text import counted, one_line
from ._csv import CsvRows
from ._jsonl import JsonRows
from ._rows import MAX_COLUMNS, BadRow, InputFile, Row, Template, require_sheets
from ._table import TableRows

_UNSUPPORTED_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers", ".parquet", ".gz", ".zip")
# The first bytes of a zip archive, which an `.xlsx` workbook is, and of Office's older container.
_ZIP, _COMPOUND_FILE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_NEEDS_A_TEMPLATE = 'a table needs a template, such as --prompt "Classify: {text}"'


class Input:
    """The rows of the file at `path`, or of standard input for `-`. Every method blocks.

    The constructor reads the whole file. It raises `ConfigError` for a problem that affects more
    than one row, and logs a warning for anything that it skips. Each iteration then yields the same
    `count` rows, of which `bad_count` are `BadRow`s, even if the file changes. `columns` lists the
    columns of all rows, in the file's order. Call `close` afterwards, or use `with`.
    """

    def __init__(
        self,
        path: str | Path,
        *,
        prompt: str | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
        labels: Collection[str] = (),
    ) -> None:
        template = None if prompt is None else Template(prompt)
        suffix = Path(path).suffix.lower()
        self.count = self.bad_count = 0
        self.columns: tuple[str, ...] = ()
        try:
            if suffix in _UNSUPPORTED_SUFFIXES:
                raise ConfigError(
                    f"a batch reads no {suffix} files; save its rows as .xlsx, CSV or JSON lines"
                )
            self._file = InputFile(str(path), encoding)
            try:
                self._reader = _choose_reader(self._file, suffix, template, sheet, labels)
                warnings = self._validate(template)
            except BaseException:
                self.close()
                raise
        except OSError as error:
            raise ConfigError(f"{path}: {error.strerror}") from None
        except (ConfigError, sqlite3.Error) as error:
            raise ConfigError(f"{path}: {error}") from None
        for warning in warnings:
            logger.warning("%s: %s", path, warning)

    def __iter__(self) -> Iterator[Row | BadRow]:
        return iter(self._reader)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    def _validate(self, template: Template | None) -> list[str]:
        """Read and count all the rows, and return the warnings for the user."""
        # A row whose values are all empty still runs, but a warning counts such rows.
        blank = template.render(dict.fromkeys(template.names, "")) if template else ""
        blanks, first_blank = 0, None
        columns = dict.fromkeys(self._reader.columns)
        first_bad = None
        with closing(_SeenIds()) as ids:
            for row in self._reader:
                self.count += 1
                if isinstance(row, BadRow):
                    self.bad_count += 1
                    first_bad = first_bad or row
                else:
                    ids.add(row)
                    if row.text == blank:
                        blanks, first_blank = blanks + 1, first_blank or row.line
                columns.update(dict.fromkeys(row.columns))
                if len(columns) > MAX_COLUMNS:
                    raise ConfigError(f"line {row.line}: more than {MAX_COLUMNS} columns")
        if self.count == 0:
            raise ConfigError("there are no rows")
        if first_bad is not None and self.bad_count == self.count:
            raise ConfigError(f"no row can be read; line {first_bad.line}: {first_bad.error}")
        self.columns = tuple(columns)
        empty = f"{counted(blanks, 'row')} will be asked with no text, from line {first_blank} on"
        return [*self._reader.warnings, *([empty] if blanks else [])]


class _SeenIds:
    """Detects duplicate ids. They are kept on disk, so that memory does not grow with the file."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line, own) WITHOUT ROWID")

    def close(self) -> None:
        self._database.close()

    def add(self, row: Row) -> None:
        # 1 and "1" look the same in a CSV file, so they count as the same id.
        key = str(row.id)
        try:
            self._database.execute(
                "INSERT INTO ids VALUES (?, ?, ?)", (key, row.line, row.has_own_id)
            )
        except sqlite3.IntegrityError:
            [(line, own)] = self._database.execute("SELECT line, own FROM ids WHERE id = ?", (key,))
            why = (
                "give each row its own, or rename that column"
                if own and row.has_own_id
                else "a row without an id has its number as one"
            )
            raise ConfigError(
                f"line {row.line} has the duplicate id {one_line(key, 80)!r}, "
                f"which line {line} has too; {why}"
            ) from None


def _choose_reader(
    file: InputFile,
    suffix: str,
    template: Template | None,
    sheet: str | None,
    labels: Collection[str],
) -> TableRows | JsonRows:
    """Detect the format from the file's beginning and its suffix.

    A reader can be iterated over many times. It also has the `columns` that are known in advance,
    and `warnings` about the rows that it has read.
    """
    if file.first_bytes == _COMPOUND_FILE:
        raise ConfigError(
            "this workbook has a password, or is in Excel's old format; save it as .xlsx, "
            "without a password"
        )
    if file.first_bytes == _ZIP:
        require_sheets("openpyxl")
        if template is None:
            raise ConfigError(_NEEDS_A_TEMPLATE)
        from ._sheet import SheetRows

        return SheetRows(file, template, sheet)
    if sheet is not None:
        raise ConfigError("--sheet is for a workbook, and this file is text")
    first = next((line.strip() for line in file.lines() if line.strip()), None)
    if first is None:
        raise ConfigError("there are no rows")
    is_array = first.startswith("[") and first[1:].lstrip()[:1] in ("", "{", '"', "[", "]")
    if is_array or first == "{":
        raise ConfigError(
            f"this is {'a JSON array' if is_array else 'indented JSON'}, and JSON lines have one "
            f"object on each line; convert it with jq -c '{'.[]' if is_array else '.'}'"
        )
    if first.startswith("{") or suffix in (".jsonl", ".ndjson"):
        return JsonRows(file, template, labels)
    if template is not None:
        return CsvRows(file, template, is_tsv=suffix == ".tsv")
    if suffix in (".csv", ".tsv") or not any(line.startswith("{") for line in file.lines()):
        raise ConfigError(_NEEDS_A_TEMPLATE)
    return JsonRows(file, None, labels)
