"""Tells whether a batch's old output holds anything that the new one lacks.

Each attempt writes the output afresh from the store. The old file may have more than that: labels
that someone has corrected by hand, a column of notes, or the answers of runs that were pruned.
"""

import csv
import filecmp
import hashlib
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec

from .._run.wording import is_about_a_stop
from ._output import Layout
from ._row import MAX_ROW_CHARS
from ._table import SEPARATORS

# Each record has its row's own values, and then what came of the row.
_Record = tuple[dict[str, Any], dict[str, Any]]

# What we write of a row that has no answer. None of it is worth a copy.
_ABOUT_A_STOP = ("answer", "stop_reason", "error", "run_id", "line", "usage", "pending")
_encode = msgspec.json.Encoder(order="sorted").encode


def would_lose_something(old: Path, new: Path, layout: Layout) -> bool:
    """A file that cannot be read as our output has been saved by some other program."""
    if filecmp.cmp(old, new, shallow=False):
        return False
    try:
        # The table is on disk, so that memory does not grow with the file.
        with closing(sqlite3.connect("")) as table:
            table.execute("CREATE TABLE kept (digest BLOB PRIMARY KEY) WITHOUT ROWID")
            for own, outcome in _records(new, layout):
                digests = [(_digest(own, outcome),), (_digest(own, {}),)]
                table.executemany("INSERT OR IGNORE INTO kept VALUES (?)", digests)
            query = "SELECT 1 FROM kept WHERE digest = ?"
            return not all(
                table.execute(query, (_digest(*record),)).fetchone()
                for record in _records(old, layout)
            )
    except (ValueError, RecursionError, csv.Error, sqlite3.Error):
        return True


def _digest(own: dict[str, Any], outcome: dict[str, Any]) -> bytes:
    return hashlib.sha256(_encode((own, outcome))).digest()


def _records(path: Path, layout: Layout) -> Iterator[_Record]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        if separator := SEPARATORS.get(layout.suffix.lower()):
            csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
            rows = csv.reader(file, delimiter=separator)
            header = next(rows, [])
            for cells in filter(any, rows):
                yield _split(list(zip(header, cells, strict=True)), len(layout.columns))
        else:
            for line in filter(str.strip, file):
                yield _split(list(msgspec.json.decode(line, type=dict[str, Any]).items()), 1)


def _split(values: list[tuple[str, Any]], own_count: int) -> _Record:
    """Leaves out what is empty, and what only describes how the row's run stood at the time."""
    own, outcome = (
        {name: value for name, value in part if value not in ("", None)}
        for part in (values[:own_count], values[own_count:])
    )
    # A column of ours has a number after its name if one of the input's has that name.
    plain = {name: re.sub(r"_\d+$", "", name) for name in outcome}
    answer = next((outcome[name] for name in outcome if plain[name] == "answer"), "")
    has_none = not answer or is_about_a_stop(str(answer))
    passing = _ABOUT_A_STOP if has_none else ()
    # A typed answer may have a field `complete` too. Ours is the one after `stop_reason`.
    ours = next((name for before, name in pairwise(plain) if plain[before] == "stop_reason"), None)
    return own, {
        name: value
        for name, value in outcome.items()
        if plain[name] not in passing
        and not (name == ours and plain[name] == "complete")
        and not (plain[name] == "detail" and is_about_a_stop(str(value)))
    }
