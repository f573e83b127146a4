"""A private copy of the input, read as lines of text."""

import io
import os
import tempfile
from collections.abc import Iterator
from typing import IO, Any

from .._data.errors import ConfigError
from .._data.text import ENCODING_ADVICE, check_encoding, encodable, encoding_of
from ._row import MAX_ROW_CHARS, too_long

MAX_FILE_BYTES = 2 * 2**30
_CHUNK_BYTES = 2**16


class TextFile:
    """The copy lets a pipe be read twice, and the original be edited while its batch runs."""

    def __init__(self, path: str, encoding: str | None) -> None:
        if encoding is not None:
            check_encoding(encoding)
        # It has no name, so not even a kill leaves it behind.
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            with open(0 if path == "-" else path, "rb", closefd=path != "-") as original:
                _copy(original, self._copy)
            self._encoding = encoding or encoding_of(os.pread(self._copy.fileno(), 4, 0))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._copy.close()

    def lines(self) -> Iterator[str]:
        """Every line, with any line end as a line feed. Each iterator has a place of its own."""
        raw = io.BufferedReader(_Reader(self._copy.fileno()), _CHUNK_BYTES)
        number = 1
        try:
            with io.TextIOWrapper(raw, self._encoding) as text:
                while line := text.readline(MAX_ROW_CHARS + 1):
                    if len(line) > MAX_ROW_CHARS:
                        raise too_long(number)
                    # Files that were joined have a byte-order mark at the start of each.
                    yield encodable(line.lstrip("\ufeff"))
                    number += 1
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                number += error.object.count(b"\n", 0, error.start)
            raise ConfigError(
                f"line {number} is not text in {self._encoding}; {ENCODING_ADVICE}"
            ) from None


class _Reader(io.RawIOBase):
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._offset = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = os.pread(self._descriptor, len(buffer), self._offset)
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)


def _copy(original: IO[bytes], copy: IO[bytes]) -> None:
    size = os.fstat(original.fileno()).st_size
    while max(size, copy.tell()) <= MAX_FILE_BYTES:
        if not (chunk := original.read(_CHUNK_BYTES)):
            return copy.flush()
        copy.write(chunk)
    raise ConfigError(f"larger than the limit of {MAX_FILE_BYTES >> 30} GiB; split the file")
