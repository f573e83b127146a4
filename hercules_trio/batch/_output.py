"""Where a batch's output may go, and in which format."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from .._data.errors import ConfigError
from .._data.limits import StopReason
from .._data.user_files import check_is_other_file
from ._outcome import Outcome
from ._records import write_records
from ._row import Source
from ._sheet import Sheet
from ._table import SEPARATORS, write_table

_NOT_WRITTEN = (".xlsx", ".xls", ".ods", ".numbers", ".parquet")


class Layout(NamedTuple):
    """The output's suffix, the input's columns, and the schema of a typed answer."""

    suffix: str
    columns: Sequence[str]
    schema: dict[str, Any] | None


def target_of(out: str | os.PathLike[str], source: str | os.PathLike[str]) -> Path:
    """The file that `out` means, by the one path that all its spellings and links share."""
    if os.fspath(out) in ("", "-") or os.path.abspath(out).startswith(("/dev/std", "/dev/fd/")):
        raise ConfigError("the output must be a file, since a batch is known by that file's path")
    if (suffix := Path(out).suffix.lower()) in _NOT_WRITTEN:
        raise ConfigError(f"a batch writes no {suffix} files: name a .csv or a .jsonl file")
    check_is_other_file(out, "/dev/stdin" if source == "-" else source, "the input")
    return Path(os.path.realpath(out))


def write_output(sheet: Sheet, layout: Layout, stopped_by: StopReason, file: TextIO) -> None:
    """A row that has not started gets the reason for which the batch stopped, and no answer."""
    not_started = Outcome("", stopped_by)

    def rows() -> Iterator[tuple[Source, str, Outcome]]:
        return ((row, run_id, outcome or not_started) for row, run_id, outcome in sheet.outcomes())

    if separator := SEPARATORS.get(layout.suffix.lower()):
        write_table(file, rows, columns=layout.columns, schema=layout.schema, separator=separator)
    else:
        write_records(file, rows())
