"""Reads CSV and similar tables, as spreadsheets export them and as people write them.

Such a file may have a title above its header, any of four separators, and stray quotes. Where the
file could be read in two ways, the reader raises an error. `_table.py` finds the header.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice

from .._util.errors import ConfigError
from .._util.text import counted
from ._rows import (
    MAX_ROW_CHARS,
    InputFile,
    Template,
    row_too_long,
)
from ._table import SEARCHED_LINES, Header, Record, TableRows, find_header

# The header is looked for in this many characters.
_SEARCHED_CHARS = 2**20
_SNIFFED_CHARS = 2**16
# The separator is the first of these that the header has outside quotes and brackets. Those that
# are rarer in a column's name come first, so `id;price, net` has two columns.
_SEPARATORS = "\t;|,"
# A separator in brackets is part of a name, as in `size (S|M|L)`.
_BRACKETED = re.compile(r"\([^()]*\)|\[[^\[\]]*\]")
# For a table of one column, in which a comma is part of the value.
_NO_SEPARATOR = "\x1f"
# The advice in errors about quotes.
_QUOTING = 'put the whole value in quotes, and write each quote in it twice ("")'
_MISQUOTED = f"a value begins with a quote and does not end with it; {_QUOTING}"


class CsvRows(TableRows):
    """The rows of a text file whose cells have a separator between them."""

    def __init__(self, file: InputFile, template: Template, *, is_tsv: bool = False) -> None:
        # This limit applies to the whole process, so it must never be lowered.
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
        self._file, self._is_tsv = file, is_tsv
        top = list(_first_lines(file.lines()))
        split = [_split_as_header(top[start:], start + 1) for start in range(len(top))]
        header = find_header(split, template.names)
        above = (text.strip(' \t\n,;|"') for text in top[: header.line - 1])
        super().__init__(header, template, title=next(filter(None, above), ""))

    @cached_property
    def _usual_width(self) -> int:
        """The most common number of cells in a row.

        Some programs end each row, but not the header, with a separator, which adds a cell.
        """
        counts: Counter[int] = Counter()
        # An error further down is raised when the main iteration reaches it.
        with suppress(ConfigError):
            for record in self._body():
                counts[len(record.cells)] += 1
        return max(sorted(counts), key=counts.__getitem__)

    def _records(self) -> Iterator[Record]:
        return islice(self._all_records(), 1, None)

    def _all_records(self) -> Iterator[Record]:
        """Yield the header and every record below it."""
        # The current record spans the lines `first` to `last`, and `texts` holds those lines.
        first = last = self._header.line
        size, texts = 0, list[str]()

        def lines() -> Iterator[str]:
            nonlocal last, size
            for number, text in islice(enumerate(self._file.lines(), 1), first - 1, None):
                last, size = number, size + len(text)
                texts.append(text)
                if size > MAX_ROW_CHARS:
                    raise ConfigError(f"{row_too_long(first)}; is a quote in it never closed?")
                yield text

        header = self._header
        split = partial(csv.reader, delimiter=header.separator, skipinitialspace=header.is_padded)
        reader = split(lines(), strict=True)
        while True:
            try:
                cells = next(reader)
                if last > first and self._could_be_rows(cells, texts):
                    raise ConfigError(
                        f"line {first} opens a quote and line {last} ends it, but the lines look "
                        f"like whole rows. If they are, {_QUOTING}. If they are one row, put its "
                        "other values in quotes too"
                    )
                yield Record(first, cells)
            except StopIteration:
                return
            except csv.Error:
                if last > first:
                    # There is no way to tell which of the lines since the quote are rows.
                    raise ConfigError(
                        f"line {first} opens a quote that is not closed properly; {_QUOTING}"
                    ) from None
                # The row will not run, but its cells identify it in the output.
                yield Record(first, next(split(texts, quoting=csv.QUOTE_NONE)), _MISQUOTED)
            first, size = last + 1, 0
            texts.clear()

    def _could_be_rows(self, cells: list[str], lines: list[str]) -> bool:
        """Whether a multi-line value may really be several rows between two stray quotes.

        Many programs write tab-separated files with no quoting. In such a file, a text that starts
        with a quote would run on to a later row that ends in inches, as in `24"`.
        """
        separator, count = self._header.separator, len(self._header.cells)
        if sum(line.count('"') for line in lines) > 2:
            # A second quoted value, or a doubled quote, shows that the quoting is deliberate.
            return False
        if count == 1:
            return self._is_tsv and cells[0][-1].isdigit()
        lines = [line for line in lines if line.strip()]
        if separator == "\t":
            # A row may leave out its last empty cells, and a text may indent its lines.
            indent = "" if lines[0].startswith("\t") else "\t"
            fits = all(0 < line.lstrip(indent).count("\t") < count for line in lines)
            return fits and any("\n" in cell and "\t" in cell for cell in cells)
        # A comma with a space after it is probably prose, unless the header is padded too.
        between_cells = re.escape(separator) + ("" if self._header.is_padded else "(?! )")
        return all(len(re.findall(between_cells, line)) == count - 1 for line in lines)

    def _problem_of(self, record: Record) -> str | None:
        cells = record.cells
        extra = cells[len(self._names) :]
        # An unquoted separator in a value shifts the later cells. If the last column is empty, the
        # only sign of that is an empty extra cell which the other rows do not have.
        is_long = bool(extra) and (any(map(str.strip, extra)) or len(cells) > self._usual_width)
        if not is_long and len(cells) > max(self._slots.values()):
            return None
        hint = f"; put a value that has {self._header.separator!r} in quotes" if is_long else ""
        return (
            f"the row has {counted(len(cells), 'value')}, "
            f"and the header has {counted(len(self._names), 'column')}{hint}"
        )


def _first_lines(lines: Iterable[str]) -> Iterator[str]:
    size = 0
    for line in islice(lines, SEARCHED_LINES):
        yield line
        if (size := size + len(line)) > _SEARCHED_CHARS:
            return


def _split_as_header(lines: list[str], number: int) -> Header:
    """Detect the separator of `lines[0]`, which is line `number` of the file, and split it."""
    # Quoted text is removed first. It misleads the sniffer, which can take minutes on many quotes.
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
