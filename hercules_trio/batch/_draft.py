"""The output file: claimed by one batch at a time, and replaced in one step."""

import filecmp
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import TextIO

from .._data.errors import ConfigError, RunInUse
from .._data.log import logger


class Draft:
    """A hidden file beside `target`, which is the batch's lock until it becomes `target`.

    The system holds the lock, so a killed batch leaves only a draft that the next one takes over.
    """

    def __init__(self, target: Path) -> None:
        self._target = target
        self._last_copy: Path | None = None
        self._path = target.with_name(f".{target.name}.draft")
        with self._explaining():
            if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
                raise ConfigError(f"cannot write {target}: it is not a writable file")
            self._file = _open_locked(self._path, target)

    def close(self) -> None:
        """Unless the draft was published, the target stays as it was."""
        if not self._file.closed:
            # It goes while it is still locked, since afterwards it may be another batch's.
            with suppress(OSError):
                self._path.unlink()
            with suppress(OSError):
                self._file.close()

    def keep_a_copy(self) -> None:
        """Of the target as it is now, under the first number that no other file has."""
        target = self._target
        with self._explaining():
            if not (target.exists() and target.stat().st_size):
                return
            for number in count(1):
                copy = target.with_stem(f"{target.stem}.{number}")
                if not os.path.lexists(copy):
                    _copy_whole(target, copy)
                    break
                if copy.is_file() and filecmp.cmp(target, copy, shallow=False):
                    if copy == self._last_copy:
                        return
                    break
        self._last_copy = copy
        logger.warning("%s will be replaced, so a copy of it is kept as %s", target, copy.name)

    def publish(
        self, write: Callable[[TextIO], None], would_lose_something: Callable[[Path, Path], bool]
    ) -> None:
        """`would_lose_something` is given the target and the draft that is to replace it."""
        file = self._file
        with self._explaining():
            with suppress(FileNotFoundError):
                self._path.chmod(self._target.stat().st_mode & 0o777)
            file.truncate(0)
            write(file)
            file.flush()
            os.fsync(file.fileno())
            if self._target.exists() and would_lose_something(self._target, self._path):
                self.keep_a_copy()
            if sys.platform == "win32":
                file.close()
            self._path.replace(self._target)
            file.close()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(f"cannot write {self._target}: {error.strerror}") from None


def _copy_whole(source: Path, copy: Path) -> None:
    try:
        shutil.copy2(source, copy)
    except OSError:
        copy.unlink(missing_ok=True)
        raise


def _open_locked(path: Path, target: Path) -> TextIO:
    def opener(name: str, flags: int) -> int:
        return os.open(name, flags | getattr(os, "O_NOFOLLOW", 0), 0o666)

    while True:
        file = open(path, "a", encoding="utf-8", newline="", opener=opener)  # noqa: SIM115
        if not _lock(file):
            file.close()
            raise RunInUse(f"another batch is writing {target}: wait for it to end, or stop it")
        # The batch that had the lock may have published or removed this file in the meantime.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return file
        file.close()


def _lock(file: TextIO) -> bool:
    """Where there are no locks, each run still has one owner, so no row is paid for twice."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
    return True
