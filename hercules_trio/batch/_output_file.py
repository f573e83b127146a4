"""The output file of a batch: its path, its lock, its backups and its atomic replacement.

`run_batch` opens an `OutputFile` before it does anything else. `_output.py` supplies the content.
"""

import filecmp
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO

from .._types.errors import RunInUse
from .._util.errors import ConfigError
from .._util.files import check_is_other_file, open_locked
from .._util.log import logger
from ._output import WORKBOOK_SUFFIX
from ._rows import require_sheets

_UNSUPPORTED_SUFFIXES = (".xls", ".xlsb", ".xlsm", ".ods", ".numbers", ".parquet")


def output_path(out: str | os.PathLike[str], source: str | os.PathLike[str]) -> Path:
    """Validate `out`, and resolve it so that every spelling of the path names the same batch."""
    if os.fspath(out) in ("", "-") or os.path.abspath(out).startswith(("/dev/std", "/dev/fd/")):
        raise ConfigError("the output must be a file, since a batch is known by that file's path")
    if (suffix := Path(out).suffix.lower()) in _UNSUPPORTED_SUFFIXES:
        raise ConfigError(f"a batch writes no {suffix} files: name an .xlsx, .csv or .jsonl file")
    if suffix == WORKBOOK_SUFFIX:
        require_sheets("xlsxwriter")
        require_sheets("openpyxl")
    check_is_other_file(out, "/dev/stdin" if source == "-" else source, "the input")
    return Path(os.path.realpath(out))


def draft_of(target: Path) -> Path:
    return target.with_name(f".{target.name}.draft")


class OutputFile:
    """Writes `target` by way of the temporary file `.NAME.draft` beside it. Every method blocks.

    An `flock` on the temporary file keeps a second batch from writing the same output. The system
    releases the lock if the batch is killed, and the next attempt then reuses the file.
    """

    def __init__(self, target: Path) -> None:
        self._target = target
        self._temporary = draft_of(target)
        self._last_backup: Path | None = None
        with self._explaining_errors():
            if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
                raise ConfigError(f"cannot write {target}: it is not a writable file")
            # Where there are no file locks, two batches can get past this. No row is paid for
            # twice even then, because the store gives each run one owner.
            if (file := open_locked(self._temporary, self._open_temporary)) is None:
                raise RunInUse(f"another batch is writing {target}: wait for it to end, or stop it")
        self._file = file

    def close(self) -> None:
        """Release the lock. The target is unchanged unless `replace` has succeeded."""
        if not self._file.closed:
            # Remove the file while it is locked, since afterwards it may belong to another batch.
            with suppress(OSError):
                self._temporary.unlink()
            with suppress(OSError):
                self._file.close()

    def back_up(self) -> None:
        """Copy the target to the first free name like `out.1.csv`, unless such a copy exists."""
        target = self._target
        with self._explaining_errors():
            if not (target.exists() and target.stat().st_size):
                return
            for number in count(1):
                backup = target.with_stem(f"{target.stem}.{number}")
                if not os.path.lexists(backup):
                    _copy_or_remove(target, backup)
                    break
                if backup.is_file() and filecmp.cmp(target, backup, shallow=False):
                    if backup == self._last_backup:
                        return
                    break
        self._last_backup = backup
        logger.warning("%s will be replaced, so a copy of it is kept as %s", target, backup.name)

    def replace(
        self, write: Callable[[IO[bytes]], None], needs_backup: Callable[[Path, Path], bool]
    ) -> None:
        """Replace the target with what `write` writes. `needs_backup` gets the old and new file."""
        file = self._file
        with self._explaining_errors():
            with suppress(FileNotFoundError):
                self._temporary.chmod(self._target.stat().st_mode & 0o777)
            file.truncate(0)
            write(file)
            file.flush()
            os.fsync(file.fileno())
            if self._target.exists() and needs_backup(self._target, self._temporary):
                self.back_up()
            # Windows cannot rename an open file. Elsewhere it stays open to hold the lock.
            if sys.platform == "win32":
                file.close()
            self._temporary.replace(self._target)
            file.close()

    def _open_temporary(self) -> IO[bytes]:
        def opener(name: str, flags: int) -> int:
            return os.open(name, flags | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o666)

        # Opening with "w" would truncate a file that another batch has locked.
        return open(self._temporary, "r+b", opener=opener)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(f"cannot write {self._target}: {error.strerror}") from None


def _copy_or_remove(source: Path, copy: Path) -> None:
    """Copy a file, and leave no partial copy behind if that fails."""
    try:
        shutil.copy2(source, copy)
    except OSError:
        copy.unlink(missing_ok=True)
        raise
