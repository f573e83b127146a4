"""Reads and writes the files that users keep: configuration, skills, transcripts and cassettes."""

import os
from pathlib import Path

from .errors import ConfigError
from .text import bad_line, decode_file


def read_text(path: Path, max_bytes: int) -> str:
    """The file's text, however an editor saved it. Every failure names the file."""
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
    """Replace the file in one step, since it may be the only copy. A new file is private."""
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(encoded)
            return
        target = path.resolve()
        draft = target.with_name(f".{target.name}.{os.getpid()}")
        try:
            draft.touch(target.stat().st_mode & 0o777 if target.exists() else 0o600)
            draft.write_bytes(encoded)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot save to {path}: {error.strerror}") from None


def check_is_other_file(
    out: str | os.PathLike[str], other: str | os.PathLike[str], what: str
) -> None:
    """Links and other spellings of a path count too."""
    are_one = os.path.exists(out) and os.path.exists(other) and os.path.samefile(out, other)
    if are_one or os.path.realpath(out) == os.path.realpath(other):
        raise ConfigError(f"the output {os.fspath(out)} would replace {what}: name another file")
