"""The formats of a batch's output: JSON lines, and tables that are safe to open in a spreadsheet.

`_workbook_output.py` writes a table as a workbook.

Each attempt writes the whole output afresh from the store. The old file may hold more than the
store does, such as labels that were corrected by hand, a column of notes, or the answers of pruned
runs. `would_lose_data` reads both files back, so that `OutputFile` knows when to keep a backup.
"""

import codecs
import csv
import filecmp
import hashlib
import re
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from datetime import date
from itertools import chain, islice, pairwise, starmap
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec
from msgspec import Raw

from .._run.result import QUEUED_ANSWER, STOPPED_BECAUSE
from .._schema.references import alternatives
from .._types.limits import StopReason
from .._util.errors import ConfigError
from .._util.log import logger
from .._util.secrets import redact
from .._util.text import printable
from ..server._codec import as_line
from ._row_table import Outcome, RowTable
from ._rows import (
    MAX_COLUMNS,
    MAX_ROW_CHARS,
    MAX_SHEET_ROWS,
    Cell,
    Source,
    decode_members,
    json_text,
    typed_json,
)
from ._score import Scorer

WORKBOOK_SUFFIX = ".xlsx"

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
# A schema may let the model name fields freely. Fields beyond this many appear only in `answer`.
_MAX_FIELDS = 1000
# The most columns that are added beside those fields.
_OWN_COLUMNS = 6

# Matches text that a spreadsheet would run as a formula. Spreadsheets skip leading blanks, and some
# treat the full-width signs like the plain ones.
_FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
# These two start like formulas but are harmless: a number such as -5, and the end of `;-)`.
_NUMBER = re.compile(r" *[+-](?:[0-9.,]*[0-9](?:[eE][+-]?[0-9]+)?%?)? *")
_WINK = re.compile(r" *[+-]\W*")

# In a row that has no answer, these fields only describe the stop, and are not worth a backup.
_STOP_FIELDS = ("answer", "stop_reason", "error", "run_id", "line", "usage", "pending", "correct")

# A row of the output: its source, its run's id, its outcome, and whether it is correct if scored.
_Row = tuple[Source, str, Outcome, bool | None]
# A record that was read back: the values that came from the input, and the values that were added.
_Record = tuple[dict[str, Any], dict[str, Any]]

_encode = msgspec.json.Encoder().encode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


class Layout(NamedTuple):
    """The output's suffix, the input's columns, the schema of a typed answer, and the scorer."""

    suffix: str
    columns: Sequence[str]
    schema: dict[str, Any] | None
    scorer: Scorer | None

    @property
    def separator(self) -> str | None:
        """The separator of a table that is text, or else `None`."""
        return _SEPARATORS.get(self.suffix.lower())

    @property
    def is_workbook(self) -> bool:
        return self.suffix.lower() == WORKBOOK_SUFFIX

    def check_fits(self, rows: int) -> None:
        """Refuse, before anything is paid for, a table that is too large for a workbook."""
        most_columns = MAX_COLUMNS - _MAX_FIELDS - _OWN_COLUMNS
        if self.is_workbook and (rows >= MAX_SHEET_ROWS or len(self.columns) > most_columns):
            raise ConfigError(
                f"a workbook takes {MAX_SHEET_ROWS - 1:,} rows of {most_columns:,} columns at "
                "most: name a .csv or a .jsonl file"
            )


def write_output(table: RowTable, layout: Layout, stopped_by: StopReason, file: IO[bytes]) -> None:
    """Write every row. A row that has not started gets `stopped_by` and an empty answer."""
    not_started, scorer = Outcome("", stopped_by), layout.scorer

    def rows() -> Iterator[_Row]:
        for source, run_id, outcome in table.outcomes():
            yield (
                source,
                run_id,
                outcome or not_started,
                scorer.is_correct(source, outcome) if scorer else None,
            )

    if layout.is_workbook:
        from ._workbook_output import write_workbook

        write_workbook(file, *_table(table, rows(), layout))
    elif layout.separator:
        header, cells = _table(table, rows(), layout)
        # Without the byte-order mark, Excel reads the file in the system's code page.
        writer = csv.writer(codecs.getwriter("utf-8-sig")(file), delimiter=layout.separator)
        writer.writerow(map(_escape_formulas, header))
        writer.writerows([_escape_formulas(text) for text, _ in row] for row in cells)
    else:
        file.writelines(as_line(_encode(_json_record(*row))) for row in rows())


def _json_record(
    source: Source, run_id: str, outcome: Outcome, is_correct: bool | None
) -> dict[str, Any]:
    row_id = redact(source.id) if isinstance(source.id, str) else source.id
    if outcome.stop_reason is None:
        return {"id": row_id, "line": source.line, "error": outcome.answer}
    record: dict[str, Any] = {
        "id": row_id,
        "run_id": run_id,
        "answer": outcome.answer,
        "stop_reason": outcome.stop_reason,
        "complete": outcome.complete,
        "output": outcome.output,
        "usage": outcome.usage,
    }
    if outcome.detail:
        record["detail"] = outcome.detail
    if outcome.pending:
        record["pending"] = outcome.pending
    if is_correct is not None:
        record["correct"] = is_correct
    return record


def _table(
    table: RowTable, rows: Iterable[_Row], layout: Layout
) -> tuple[list[str], Iterator[list[Cell]]]:
    """Return the header, which depends on all the rows, and the cells of each row."""
    schema = layout.schema or {}
    declared = schema.get("properties") if isinstance(schema.get("properties"), dict) else {}
    fields = dict.fromkeys(islice(declared or (), _MAX_FIELDS))
    dates = {name for name, it in (declared or {"output": schema}).items() if _is_date(it, schema)}
    has_errors = has_details = False
    for _, _, outcome in table.outcomes():
        if outcome is not None:
            has_errors |= outcome.stop_reason is None
            has_details |= bool(outcome.detail)
            for name in _typed_fields(outcome):
                if len(fields) < _MAX_FIELDS:
                    fields[name] = None

    # A user's formulas may refer to a typed answer's own `complete` field, so that field must keep
    # its name. Our `complete` is therefore named last, and then moved to follow `stop_reason`.
    added = ["answer", "stop_reason", *map(printable, fields), *["error"] * has_errors]
    added += [*["detail"] * has_details, *["correct"] * bool(layout.scorer), "complete"]
    header = _header(layout.columns, added)
    header.insert(len(layout.columns) + 2, header.pop())

    def cells_of(source: Source, _: str, outcome: Outcome, is_correct: bool | None) -> list[Cell]:
        values, is_error = _typed_fields(outcome), outcome.stop_reason is None
        cells = [
            (redact(source.columns.get(name, "")), source.typed.get(name))
            for name in layout.columns
        ]
        cells += [_text("" if is_error else outcome.answer), _text(outcome.stop_reason or "")]
        cells += [_truth(outcome.complete)]
        cells += [_value(values[it], it in dates) if it in values else _text("") for it in fields]
        cells += [_text(f"line {source.line}: {outcome.answer}" if is_error else "")] * has_errors
        cells += [_text(outcome.detail)] * has_details
        return cells + [_truth(is_correct)] * bool(layout.scorer)

    return header, starmap(cells_of, rows)


def _text(text: str) -> Cell:
    return printable(text), None


def _truth(value: bool | None) -> Cell:
    return ("", None) if value is None else (str(value).lower(), (value, "General"))


def _value(value: Raw, is_date: bool) -> Cell:
    text = printable(json_text(value))
    if is_date:
        # Spreadsheets have no earlier dates that they agree on, so those stay text.
        with suppress(ValueError):
            if (day := date.fromisoformat(text)) >= date(1900, 3, 1):
                return text, ((day - date(1899, 12, 30)).days, "yyyy-mm-dd")
    return text, typed_json(value)


def _is_date(schema: Any, root: dict[str, Any], levels: int = 3) -> bool:
    """Whether a field is a date, perhaps an optional one or by a `$ref`."""
    if not (isinstance(schema, dict) and levels):
        return False
    others = chain.from_iterable(alternatives(schema, root))
    return schema.get("format") == "date" or any(_is_date(it, root, levels - 1) for it in others)


def _typed_fields(outcome: Outcome) -> dict[str, Raw]:
    """Split a typed answer into columns. An answer that is not an object goes in `output`."""
    output = bytes(outcome.output)
    if output.startswith(b"{"):
        return decode_members(output)
    return {} if output == b"null" else {"output": outcome.output}


def _header(columns: Sequence[str], added: Sequence[str]) -> list[str]:
    """The input's columns keep their names. An added column whose name is taken gets a number."""
    header, taken = list(columns), set(columns)
    for wanted in added:
        name, number = wanted, 1
        while name in taken:
            number += 1
            name = f"{wanted}_{number}"
        if name != wanted:
            logger.warning("there is a column %r already, so the new one is %r", wanted, name)
        header.append(name)
        taken.add(name)
    return header


def _escape_formulas(cell: str) -> str:
    """Put an apostrophe before any text that a spreadsheet would run as a formula."""
    # In locales with a decimal comma, spreadsheets also begin a new cell after each semicolon.
    first, *others = cell.split(";")
    others = [part if _WINK.fullmatch(part) else _escape_start(part) for part in others]
    return _escape_start(";".join([first, *others]))


def _escape_start(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def would_lose_data(old: Path, new: Path, layout: Layout) -> bool:
    """Whether the old output has a record that the new output lacks."""
    if filecmp.cmp(old, new, shallow=False):
        return False
    try:
        # The digests are kept on disk, so that memory does not grow with the file.
        with closing(sqlite3.connect("")) as database:
            database.execute("CREATE TABLE kept (digest BLOB PRIMARY KEY) WITHOUT ROWID")
            for copied, added in _read_records(new, layout):
                # The other digests match the same row from before it had an answer, or a score.
                unscored = dict(list(added.items())[:-1]) if layout.scorer else added
                digests = {(_digest(copied, it),) for it in (added, {}, unscored)}
                database.executemany("INSERT OR IGNORE INTO kept VALUES (?)", digests)
            query = "SELECT 1 FROM kept WHERE digest = ?"
            return not all(
                database.execute(query, (_digest(*record),)).fetchone()
                for record in _read_records(old, layout)
            )
    except (ValueError, RecursionError, csv.Error, sqlite3.Error):
        # A file that cannot be read as our output was probably saved by another program.
        return True


def _digest(copied: dict[str, Any], added: dict[str, Any]) -> bytes:
    return hashlib.sha256(_encode_sorted((copied, added))).digest()


def _read_records(path: Path, layout: Layout) -> Iterator[_Record]:
    if layout.is_workbook or layout.separator:
        rows = _read_table(path, layout)
        header = next(rows, [])
        for cells in filter(any, rows):
            yield _comparable(list(zip(header, cells, strict=True)), len(layout.columns))
        return
    with path.open(encoding="utf-8-sig") as file:
        for line in filter(str.strip, file):
            yield _comparable(list(msgspec.json.decode(line, type=dict[str, Any]).items()), 1)


def _read_table(path: Path, layout: Layout) -> Iterator[list[str]]:
    if layout.separator is None:
        from ._workbook_output import read_own_workbook

        yield from read_own_workbook(path)
        return
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    with path.open(encoding="utf-8-sig", newline="") as file:
        yield from csv.reader(file, delimiter=layout.separator)


def _comparable(values: list[tuple[str, Any]], copied_count: int) -> _Record:
    """Split a record, and drop the values that are empty or only describe a stop."""
    copied, added = (
        {name: value for name, value in part if value not in ("", None)}
        for part in (values[:copied_count], values[copied_count:])
    )
    # Undo the numbering that `_header` applies when names clash.
    base = {name: re.sub(r"_\d+$", "", name) for name in added}
    answer = next((added[name] for name in added if base[name] == "answer"), "")
    ignored = _STOP_FIELDS if not answer or _describes_a_stop(str(answer)) else ()
    # A typed answer may have a field `complete` too. Ours is the field after `stop_reason`.
    ours = next((name for before, name in pairwise(base) if base[before] == "stop_reason"), None)
    return copied, {
        name: value
        for name, value in added.items()
        if base[name] not in ignored
        and not (name == ours and base[name] == "complete")
        and not (base[name] == "detail" and _describes_a_stop(str(value)))
    }


def _describes_a_stop(cell: str) -> bool:
    """Whether the runtime wrote this text in place of an answer.

    This has to go by the wording. The old file is only text, and a user may have typed an answer
    into a row whose `stop_reason` still says that it stopped.
    """
    return cell.startswith(STOPPED_BECAUSE) or cell == QUEUED_ANSWER
