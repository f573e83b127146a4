"""What the readers of all input formats share.

`Row` and `BadRow` are what a reader produces. `Template` builds a row's prompt from its columns,
whose names are matched loosely. `InputFile` gives a reader the content of the input.
"""

import io
import os
import re
import tempfile
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import lru_cache
from importlib.util import find_spec
from itertools import islice
from typing import IO, Any

import msgspec
from msgspec import Raw, Struct

from .._types.attachment import Attachment
from .._types.limits import BoundedExecutionOptions
from .._types.messages import Message
from .._util.errors import ConfigError, install_advice, suggest
from .._util.text import ENCODING_ADVICE, check_encoding, encodable, encoding_of, one_line
from ..server._protocol import MAX_ID_CHARS

MAX_FILE_BYTES = 2 * 2**30
MAX_ROW_CHARS = 16 * 2**20
MAX_COLUMNS = 16_384
MAX_SHEET_ROWS = 1_048_576
ID_COLUMNS = ("id", "custom_id")
_CHUNK_BYTES = 2**16

# Matches `{{`, `}}` or `{name}`. Braces that hold a quotation mark, or no letter or digit, are left
# alone, since they are an example of JSON or of code.
_TOKEN = re.compile(r"""\{\{|\}\}|\{(?!\s*')(?=[^{}"\n]*\w)([^{}"\n]+)\}""")
# The parts of a column's name that matching ignores. `_` and `-` are ignored only between words,
# because exports often have both an `_id` and an `id` column.
_GAPS = re.compile(r"[\s\ufeff\u200b]+|(?<=[^\W_])[_-]+(?=[^\W_])")

# Splits a JSON object into its members, without decoding their values.
decode_members = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_string = msgspec.json.Decoder(str).decode


# A number or a truth value, with a spreadsheet's number format. A date is a number of days.
TypedCell = tuple[bool | int | float, str]
# A cell of the output: its text, and what a workbook holds in place of that, if anything.
Cell = tuple[str, TypedCell | None]


class Source(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Where a row is in its file, and what was written there.

    `id` is the row's number, from 1, unless the row has its own id. `line` is where the row starts.
    `columns` has each value as it was written, and may lack some of the file's columns. `typed`
    has those of a workbook or a JSON line that are not text.
    """

    id: int | str
    has_own_id: bool = False
    line: int
    columns: dict[str, str] = {}
    typed: dict[str, TypedCell] = {}


class Row(Source, frozen=True, kw_only=True):
    """A request. `text` is `None` if the row only continues `history`."""

    text: str | None
    attachments: list[Attachment] | None = None
    history: list[Message] | None = None
    instructions: str | None = None
    skill: str | None = None
    options: BoundedExecutionOptions | None = None
    output_schema: dict[str, Any] | None = None
    # For a line of OpenAI's Batch API, the model and settings that it names, under the API's keys.
    model_settings: dict[str, Any] | None = None


class BadRow(Source, frozen=True, kw_only=True):
    """A row that cannot be read. It gets an error in the output, and the other rows still run."""

    error: str


class Template:
    """Text in which `{name}` stands for a column, and `{{name}}` for `{name}` itself."""

    def __init__(self, text: str) -> None:
        # A slot is a `{name}`. These are the pieces of text before each slot, and after the last.
        literals: list[list[str]] = [[]]
        self._slots: list[str] = []
        end = doubled = 0
        for token in _TOKEN.finditer(text):
            literals[-1].append(text[end : token.start()])
            end = token.end()
            if token[1]:
                self._slots.append(token[1].strip())
                literals.append([])
            elif token[0] == "{{":
                literals[-1].append("{")
                doubled += 1
            else:
                # Nested JSON also ends in `}}`, so this is an escape only after a `{{`.
                literals[-1].append("}" if doubled else "}}")
                doubled = max(doubled - 1, 0)
        literals[-1].append(text[end:])
        self._literals = list(map("".join, literals))
        self.names = tuple(dict.fromkeys(self._slots))
        if not self.names:
            raise ConfigError(
                "the prompt names no column, so every row would ask the same; "
                'put a name in single braces, as in "Classify: {text}"'
            )

    def render(self, values: Mapping[str, str]) -> str:
        """Insert a value for each of `names`. Braces in the values have no special meaning."""
        rest = zip(self._slots, self._literals[1:], strict=True)
        return self._literals[0] + "".join(values[name] + literal for name, literal in rest)


class InputFile:
    """A private copy of the input, to be read as bytes or as lines of text.

    The copy lets a pipe be read more than once, and lets the user edit the original during a batch.
    Without `encoding`, only Unicode is detected, because a wrong guess at a code page would
    silently change the text.
    """

    def __init__(self, path: str, encoding: str | None) -> None:
        if encoding is not None:
            check_encoding(encoding)
        # The file has no name, so it is removed even if the process is killed.
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            with open(0 if path == "-" else path, "rb", closefd=path != "-") as original:
                _copy(original, self._copy)
            self.first_bytes = os.pread(self._copy.fileno(), 4, 0)
            self._encoding = encoding or encoding_of(self.first_bytes)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._copy.close()

    def binary(self) -> IO[bytes]:
        """Return a file that reads the copy. Each has its own position."""
        return io.BufferedReader(_Reader(self._copy.fileno()), _CHUNK_BYTES)

    def replace_content(self, chunks: Iterable[bytes]) -> None:
        """Keep `chunks` in place of the copy, from which they may still be being made."""
        with ExitStack() as stack:
            (new := stack.enter_context(tempfile.TemporaryFile())).writelines(chunks)
            new.flush()
            stack.pop_all()
        self._copy.close()
        self._copy = new

    def lines(self) -> Iterator[str]:
        """Yield each line, with any line ending as a line feed. Iterators are independent."""
        number = 1
        try:
            with io.TextIOWrapper(self.binary(), self._encoding) as text:
                while line := text.readline(MAX_ROW_CHARS + 1):
                    if len(line) > MAX_ROW_CHARS:
                        raise row_too_long(number)
                    # Concatenating files leaves a byte-order mark where each of them began.
                    yield encodable(line.lstrip("\ufeff"))
                    number += 1
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                number += error.object.count(b"\n", 0, error.start)
            raise ConfigError(
                f"line {number} is not text in {self._encoding}; {ENCODING_ADVICE}"
            ) from None


class _Reader(io.RawIOBase):
    """Reads with its own offset, so that several readers can share one descriptor."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        start = (0, self._offset, os.fstat(self._descriptor).st_size)[whence]
        if start + offset < 0:
            raise OSError("the file is too short")
        self._offset = start + offset
        return self._offset

    def readinto(self, buffer: Any) -> int:
        data = os.pread(self._descriptor, len(buffer), self._offset)
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)


def _copy(original: IO[bytes], copy: IO[bytes]) -> None:
    # The size of a regular file is known in advance, and a pipe is measured as it is copied.
    size = os.fstat(original.fileno()).st_size
    while max(size, copy.tell()) <= MAX_FILE_BYTES:
        if not (chunk := original.read(_CHUNK_BYTES)):
            return copy.flush()
        copy.write(chunk)
    raise ConfigError(f"larger than the limit of {MAX_FILE_BYTES >> 30} GiB; split the file")


def checked_id(text: str) -> str:
    if len(text) > MAX_ID_CHARS:
        raise ConfigError(f"an id may have at most {MAX_ID_CHARS} characters")
    return text


def row_too_long(line: int) -> ConfigError:
    return ConfigError(f"line {line}: a row may have at most {MAX_ROW_CHARS:,} characters")


def json_text(value: Raw) -> str:
    """Convert a JSON value to the text of a cell.

    Strings are decoded and null is empty. Other values stay as written, so 1.50 keeps its zero.
    """
    data = bytes(value)
    if data.startswith(b'"'):
        return _decode_string(data)
    return "" if data == b"null" else data.decode()


def typed_json(value: Raw) -> TypedCell | None:
    """A JSON value as a workbook's number or truth value, unless that would lose digits."""
    data = bytes(value) if len(value) <= 24 else b""
    if data in (b"true", b"false"):
        return data == b"true", "General"
    if data[:1].isdigit() or data[:1] == b"-":
        if (number := float(data)).is_integer() and abs(number) < 10**15:
            # The general format shows a longer number with an exponent.
            return int(number), "General" if abs(number) < 10**11 else "0"
        if abs(number) < 10**15:
            return number, "General"
    return None


def require_sheets(library: str) -> None:
    if find_spec(library) is None:
        raise ConfigError(f"a workbook needs the extra `sheets`: {install_advice('sheets')}")


def normalize(name: str) -> str:
    """Reduce a column's name to a form in which case and spacing make no difference."""
    # Very long names are compared as they are, which also keeps them out of the cache.
    return _normalize(name) if len(name) <= 1000 else name


@lru_cache(maxsize=1024)
def _normalize(name: str) -> str:
    return _GAPS.sub("", unicodedata.normalize("NFKC", name).casefold())


def find_column(name: str, columns: Collection[str]) -> str | None:
    """Find the key of a JSON object that matches `name`. Raise `ConfigError` if two keys do."""
    if name in columns:
        return name
    alike = [column for column in columns if normalize(column) == normalize(name)]
    if len(alike) > 1:
        raise ambiguous_column(name, alike)
    return alike[0] if alike else None


def ambiguous_column(name: str, alike: list[str]) -> ConfigError:
    both = " and ".join(repr(one_line(column, 80)) for column in alike[:2])
    return ConfigError(f"{name!r} is ambiguous, as there are columns {both}; rename one")


def missing_column(name: str, columns: Iterable[str]) -> ConfigError:
    shown = [one_line(column, 40) for column in islice(columns, 100)]
    # `{a: 1}` is more likely code than a column's name.
    hint = f"; for the braces themselves, write {{{{{name}}}}}" if ":" in name else ""
    return ConfigError(f"there is no column {name!r}{hint or suggest(name, shown)}")
