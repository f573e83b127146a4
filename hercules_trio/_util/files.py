"""Reads, writes and locks the files that users keep, and detects what kind of data a file holds.

The files are such things as configuration, skills, transcripts and cassettes. A failure to read or
save one is a `ConfigError` that names it. Attachments and the `read_file` tool use `is_text` and
`media_type_of`, which go by content and never by a file's name.
"""

import os
import sys
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeVar

from .errors import ConfigError
from .text import bad_line, decode_file, encoding_of

FileT = TypeVar("FileT", bound=IO[Any])

# This many characters at the start of a file decide whether it is text.
_SAMPLE_CHARS = 8192
# The control characters that neither terminals nor old code pages have a use for.
_UNUSED_CONTROLS = frozenset(map(chr, (*range(0x07), *range(0x10, 0x1A), *range(0x1C, 0x20))))
# Text may use a few kinds of odd character, as separators for example. Binary data uses many kinds.
_MOST_ODD_KINDS = 3
_FIRST_CJK = "\u2e80"


def read_text(path: Path, max_bytes: int) -> str:
    """Read a UTF-8, UTF-16 or UTF-32 file of at most `max_bytes`, with any line endings."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    if len(data) > max_bytes:
        raise ConfigError(f"{path}: larger than the limit of {max_bytes >> 20} MiB")
    try:
        return decode_file(data)
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path}: {bad_line(error)}; save the file as UTF-8") from None


def save(path: Path, encoded: bytes) -> None:
    """Replace a file atomically, since it may be the only copy of its data.

    A new file can be read only by its owner. A device or a pipe is written to directly.
    """
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(encoded)
            return
        target = path.resolve()
        # Whoever could guess this name could put a link there.
        temporary = target.with_name(f".{target.name}.{os.urandom(6).hex()}")
        try:
            temporary.touch(target.stat().st_mode & 0o777 if target.exists() else 0o600)
            temporary.write_bytes(encoded)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot save to {path}: {error.strerror}") from None


def check_is_other_file(
    out: str | os.PathLike[str], other: str | os.PathLike[str], what: str
) -> None:
    """Refuse an output path that leads to the file `other`, even through a link.

    `what` describes that file for the message.
    """
    is_same = os.path.exists(out) and os.path.exists(other) and os.path.samefile(out, other)
    if is_same or os.path.realpath(out) == os.path.realpath(other):
        raise ConfigError(f"the output {os.fspath(out)} would replace {what}: name another file")


def open_locked(path: str | os.PathLike[str], open_file: Callable[[], FileT]) -> FileT | None:
    """Open `path` with `open_file` and lock it. Return `None` if another process has the lock.

    The lock is on the file itself and lasts until it is closed, so a killed process leaves nothing
    behind. Windows and some network file systems have no such locks, and get an unlocked file.
    """
    if sys.platform == "win32":
        return open_file()
    import fcntl

    while True:
        file = open_file()
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return None
        except OSError:
            pass
        # The process that had the lock may have replaced or removed the file since we opened it.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                return file
        file.close()


def is_text(data: bytes) -> bool:
    """Whether a file is text in some encoding, which need not be one that we can read.

    A signature cannot decide that, since a note that starts with "BMW" looks like a bitmap.
    """
    try:
        text, encoding = decode_file(data), encoding_of(data)
    except UnicodeDecodeError:
        text, encoding = data.decode(errors="replace"), None
    sample = text[:_SAMPLE_CHARS]
    if "\0" in sample:
        return False
    if encoding in ("utf-8", "utf-8-sig"):
        return True
    odd = [char for char in sample if _is_odd(char)]
    spaces = sum(map(str.isspace, sample))
    if len(set(odd)) > _MOST_ODD_KINDS and len(odd) > max(spaces, len(sample) / 50):
        return False
    if encoding is None:
        if not media_type_of(data):
            return True
        # A format such as PDF may start with pages of text, and have its binary data further on.
        return sum(char in text for char in _UNUSED_CONTROLS) <= _MOST_ODD_KINDS
    if spaces or encoding in ("utf-16", "utf-32"):
        return True
    # Almost any bytes are valid UTF-16, and come out as one long word of mostly CJK characters.
    # Such a word therefore counts as text only if it has a byte-order mark.
    return 2 * sum(char < _FIRST_CJK for char in sample) > len(sample)


def _is_odd(char: str) -> bool:
    """Whether it is a control character with no use in text, unassigned, or for private use."""
    return char in _UNUSED_CONTROLS or unicodedata.category(char) in ("Cn", "Co")


def media_type_of(data: bytes) -> str | None:
    """The media type that the signature at the start of `data` indicates, if it has one."""
    import filetype

    # Some programs write a line break or a byte-order mark before a PDF, and readers allow that.
    if data[:1024].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"%PDF-"):
        return "application/pdf"
    media_type: str | None = filetype.guess_mime(data)
    return media_type
