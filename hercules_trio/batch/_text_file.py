"""A private copy of the input, read as lines of text."""

import io
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from .._data.errors import ConfigError
from .._data.log import logger
from ._row import MAX_ROW_CHARS

MAX_FILE_BYTES = 2 * 2**30
_CHUNK_BYTES = 2**16


class TextFile:
    """The copy lets a pipe be read twice, and the original be edited while its batch runs."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        # It has no name, so not even a kill leaves it behind.
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            with path.open("rb") as original:
                sample = _copy(original, self._copy)
            self._encoding = _known(encoding) if encoding else _guess(sample, path)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._copy.close()

    def lines(self) -> Iterator[str]:
        """Every line, with any line end as a line feed. Each iterator has a place of its own."""
        raw = io.BufferedReader(_Reader(self._copy.fileno()), _CHUNK_BYTES)
        with io.TextIOWrapper(raw, self._encoding, "strict") as text:
            number = 0
            while line := text.readline(MAX_ROW_CHARS + 2):
                number += 1
                if len(line) > MAX_ROW_CHARS + 1:
                    raise ConfigError(f"line {number} is too long")
                yield line.lstrip("\ufeff")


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


def _copy(original: IO[bytes], copy: IO[bytes]) -> bytes:
    sample = b""
    while chunk := original.read(_CHUNK_BYTES):
        sample = sample or chunk
        copy.write(chunk)
    copy.flush()
    return sample


def _known(encoding: str) -> str:
    return encoding


def _guess(sample: bytes, path: Path) -> str:
    from charset_normalizer import from_bytes

    best = from_bytes(sample).best()
    if best is None:
        raise ConfigError("it is not text")
    if not best.encoding.startswith(("utf", "ascii")):
        logger.warning("%s is not Unicode, and is read as %s", path, best.encoding)
    return best.encoding
