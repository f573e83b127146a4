"""Reads a table as spreadsheets and people save it."""

import csv
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from ._row import BadRow, Row
from ._template import Template, require_column
from ._text_file import TextFile


class _Record(NamedTuple):
    line: int
    cells: list[str]
    error: str | None = None


class CsvRows:
    def __init__(self, file: TextFile, template: Template) -> None:
        self._file = file
        self._template = template
        self._delimiter = csv.Sniffer().sniff(next(file.lines()) + ",", ",;\t|").delimiter
        self.columns = tuple(next(csv.reader(file.lines(), delimiter=self._delimiter)))
        self._slots = {name: require_column(name, self.columns) for name in template.names}
        self.notes: list[str] = []

    def __iter__(self) -> Iterator[Row | BadRow]:
        reader = csv.reader(self._file.lines(), delimiter=self._delimiter)
        for number, cells in enumerate(filter(any, islice(reader, 1, None)), 1):
            columns = dict(zip(self.columns, cells, strict=False))
            text = self._template.render({n: columns.get(c, "") for n, c in self._slots.items()})
            own = columns.get("id")
            yield Row(
                id=own or number,
                has_own_id=bool(own),
                line=reader.line_num,
                columns=columns,
                text=text,
            )
