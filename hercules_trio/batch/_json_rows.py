"""Reads JSON lines: requests, or with a template objects of any columns."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw

from .._data.attachment import label_of
from .._data.errors import ConfigError
from .._data.json_shape import excess
from ..server._decode import leading_id, without_half_pairs
from ._requests import read_request
from ._row import ID_COLUMNS, BadRow, Row, checked_id
from ._template import Template, find_column, no_column
from ._text_file import TextFile

_members = msgspec.json.Decoder(dict[str, Raw]).decode
_BASE64 = re.compile(r"(?<=;base64,)[\w+/=\\]++")
_string = msgspec.json.Decoder(str).decode


class JsonRows:
    """The rows of a file with an object on each line. They bring their own columns."""

    columns: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def __init__(self, file: TextFile, template: Template | None) -> None:
        self._file = file
        self._template = template

    def __iter__(self) -> Iterator[Row | BadRow]:
        filled = ((line, text) for line, text in enumerate(self._file.lines(), 1) if text.strip())
        for number, (line, text) in enumerate(filled, 1):
            yield self._row(text.strip().encode(), number, line)

    def _row(self, data: bytes, number: int, line: int) -> Row | BadRow:
        source: dict[str, Any] = {"id": number, "line": line}
        try:
            members = _object_in(data)
            columns = source["columns"] = {key: _as_typed(value) for key, value in members.items()}
            source |= _own(_id_among(members, columns))
            fields = self._fields(members, columns)
            # A table of answers repeats the columns, and no cell could hold the data.
            if "model_settings" in fields:
                columns["body"] = _BASE64.sub("…", columns["body"])
            elif attachments := fields.get("attachments"):
                columns["attachments"] = "; ".join(map(label_of, attachments))
            return Row(**source, **fields)
        except ConfigError as error:
            if "columns" not in source:
                source |= _own(leading_id(data))
            return BadRow(**source, error=str(error))

    def _fields(self, members: dict[str, Raw], columns: dict[str, str]) -> dict[str, Any]:
        if self._template is None:
            return read_request(members)
        values = {}
        for name in self._template.names:
            if (column := find_column(name, columns)) is None:
                raise no_column(name, columns)
            values[name] = columns[column]
        return {"text": self._template.render(values)}


def _own(row_id: int | str | None) -> dict[str, Any]:
    return {} if row_id is None else {"id": row_id, "has_own_id": True}


def _object_in(data: bytes) -> dict[str, Raw]:
    if problem := excess(data):
        raise ConfigError(f"the line {problem}")
    try:
        return _members(without_half_pairs(data))
    except msgspec.ValidationError:
        raise ConfigError('a line is an object, like {"id": 1, "input": "Hi"}') from None
    except msgspec.DecodeError as error:
        cause = str(error).removeprefix("JSON is malformed: ").replace("Input data", "it")
        raise ConfigError(f"the line is not one JSON value: {cause}") from None


def _as_typed(value: Raw) -> str:
    """A string's text, nothing for null, and anything else as written, so that 1.50 stays 1.50."""
    data = bytes(value)
    return _string(data) if data.startswith(b'"') else "" if data == b"null" else data.decode()


def _id_among(members: dict[str, Raw], columns: dict[str, str]) -> int | str | None:
    for name in ID_COLUMNS:
        column = find_column(name, columns)
        if column is None or not (typed := columns[column]).strip():
            continue
        checked_id(typed)
        return int(typed) if bytes(members[column]).removeprefix(b"-").isdigit() else typed
    return None
