"""Writes a batch's output as a table that is safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TextIO

import msgspec
from msgspec import Raw

from .._data.log import logger
from .._data.secrets import redact
from .._data.text import printable
from ._outcome import Outcome
from ._row import Source

SEPARATORS = {".csv": ",", ".tsv": "\t"}
# A schema may let the model name fields freely. Those beyond this many are only in `answer`.
_MOST_FIELDS = 1000

# Spreadsheets skip leading blanks, and some take the full-width signs for the plain ones.
_FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
# Punctuation after a sign, as in the wink `;-)`, computes nothing.
_WINK = re.compile(r" *[+-]\W*")
_NUMBER = re.compile(r" *[+-](?:[0-9.,]*[0-9](?:[eE][+-]?[0-9]+)?%?)? *")
_members = msgspec.json.Decoder(dict[str, Raw]).decode


def write_table(
    file: TextIO,
    rows: Callable[[], Iterable[tuple[Source, str, Outcome]]],
    *,
    columns: Sequence[str],
    schema: dict[str, Any] | None,
    separator: str,
) -> None:
    """`rows` is called twice, since the header depends on all of them."""
    declared = (schema or {}).get("properties")
    fields = dict.fromkeys(declared if isinstance(declared, dict) else ())
    has_errors = has_details = False
    for _, _, outcome in rows():
        has_errors |= outcome.stop_reason is None
        has_details |= bool(outcome.detail)
        for name in _fields_of(outcome):
            if len(fields) < _MOST_FIELDS:
                fields[name] = None

    writer = csv.writer(file, delimiter=separator)
    # Without the byte-order mark, Excel reads the file in the system's code page.
    file.write("\ufeff")
    # The answer's own fields get their names first, since a user's formulas may refer to those.
    added = ["answer", "stop_reason", *map(printable, fields), *["error"] * has_errors]
    header = _header(columns, [*added, *["detail"] * has_details, "complete"])
    header.insert(len(columns) + 2, header.pop())
    writer.writerow(map(_safe, header))
    for source, _, outcome in rows():
        values, is_error = _fields_of(outcome), outcome.stop_reason is None
        copied = [redact(source.columns.get(name, "")) for name in columns]
        cells = ["" if is_error else outcome.answer, outcome.stop_reason or ""]
        cells += ["true" if outcome.complete else "false"]
        cells += [_as_text(values[name]) if name in values else "" for name in fields]
        cells += [f"line {source.line}: {outcome.answer}" if is_error else ""] * has_errors
        cells += [outcome.detail] * has_details
        writer.writerow(map(_safe, [*copied, *map(printable, cells)]))


def _fields_of(outcome: Outcome) -> dict[str, Raw]:
    """A typed answer that is no object is one field."""
    output = bytes(outcome.output)
    if output.startswith(b"{"):
        return _members(output)
    return {} if output == b"null" else {"output": outcome.output}


def _as_text(value: Raw) -> str:
    data = bytes(value)
    if data.startswith(b'"'):
        return msgspec.json.decode(data, type=str)
    return "" if data == b"null" else data.decode()


def _header(columns: Sequence[str], added: Sequence[str]) -> list[str]:
    """The input's columns keep their names, and a new one whose name is taken gets a number."""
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


def _safe(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running a cell as a formula."""
    # Where the comma is the decimal sign, spreadsheets begin a new cell after a semicolon.
    first, *others = cell.split(";")
    others = [part if _WINK.fullmatch(part) else _quoted(part) for part in others]
    return _quoted(";".join([first, *others]))


def _quoted(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
