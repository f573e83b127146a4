"""Locks on an SQLite store that survive when other code in the process reads the store's files.

SQLite coordinates processes with POSIX record locks. Those belong to the process, and the system
drops all of them when the process closes any descriptor of the file. So a tool that merely reads
`runs.db`, such as a search through the project's folder, silently removes SQLite's locks. Another
process may then delete the write-ahead log, or write at the same time as this one.

Open file description locks do not have that flaw, because they belong to one descriptor. They also
conflict with POSIX locks, so SQLite respects them. The `Connection` in `sqlite_file.py` holds such
a lock beside each of SQLite's locks that matters. The offsets are part of SQLite's file format
(sqlite.org/walformat.html).

This works on Linux and macOS. Windows needs none of it, since its locks belong to a handle.
"""

import errno
import os
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Literal, NamedTuple

from .._types.errors import StoreError

Mode = Literal["shared", "exclusive", "unlocked"]


class _ByteRange(NamedTuple):
    start: int
    length: int = 1


# These ranges are in the database file.
# A connection that closes deletes the log, unless another connection has locked this range.
_CONNECTED = _ByteRange(0x40000002, 510)
# SQLite's exclusive locks cannot be duplicated, since the duplicate would block SQLite itself. Our
# processes take turns to write and to connect by locking two bytes that SQLite does not use.
_WRITING = _ByteRange(0x40000200)
_CONNECTING = _ByteRange(0x40000201)

# These ranges are in the `-shm` file, which is the index of the log.
# A connection that opens rebuilds the index, unless another connection has locked this byte.
_INDEX_IN_USE = _ByteRange(128)
# SQLite's first read lock keeps a checkpoint from changing the database file under a reader. Any of
# its other read locks, such as the last, keeps the log from being reset.
_READING = (_ByteRange(123), _ByteRange(127))

_MAX_POLL_SECONDS = 0.004
# The clock for files' times ticks every 16 ms at worst, on file systems that record fractions of a
# second. Two changes that are this far apart therefore get different times.
_DISTINCT_SECONDS = 0.04


class StoreFileError(StoreError):
    """The store's files are locked or missing. `SQLite` adds the store's path to the message."""


class Locks:
    """One connection's locks. Waiting longer than `seconds` for a lock raises `StoreFileError`."""

    def __init__(self, path: str) -> None:
        """This creates the database file if it does not exist."""
        self._path = path
        self._database = os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o600)
        self._index: int | None = None
        # The identity of each file when it was opened, by its path.
        self._opened = {path: os.fstat(self._database)}
        self._folder = _FolderChanges(os.path.dirname(path))
        # The descriptor and the range of each lock that the current transaction has taken.
        self._held: list[tuple[int, _ByteRange]] = []

    def descriptor(self) -> int:
        return self._database

    def close(self) -> None:
        self._close_index()
        os.close(self._database)

    @contextmanager
    def connecting(self, seconds: float) -> Iterator[None]:
        """Hold this while the connection opens or closes."""
        try:
            _lock(self._database, _CONNECTING, "exclusive", seconds)
            yield
        finally:
            _lock(self._database, _CONNECTING, "unlocked")

    def begin_writing(self, seconds: float) -> None:
        """Call this before a transaction that writes, or a checkpoint."""
        _lock(self._database, _WRITING, "exclusive", seconds)
        self._held.append((self._database, _WRITING))

    def begin_reading(self, seconds: float) -> None:
        """Call this before a transaction that only reads. It blocks no writer."""
        assert self._index is not None
        for byte_range in _READING:
            _lock(self._index, byte_range, "shared", seconds)
            self._held.append((self._index, byte_range))

    def end_transaction(self) -> None:
        """Release what `begin_writing` or `begin_reading` has taken."""
        while self._held:
            _lock(*self._held.pop(), "unlocked")

    def mark_connected(self, seconds: float) -> None:
        """Call this once the connection has opened its log."""
        index, log = f"{self._path}-shm", f"{self._path}-wal"
        self._index = os.open(index, os.O_RDONLY)
        self._opened |= {index: os.fstat(self._index), log: os.stat(log)}
        _lock(self._database, _CONNECTED, "shared", seconds)
        _lock(self._index, _INDEX_IN_USE, "shared", seconds)

    def mark_disconnected(self) -> None:
        """Call this before the connection closes, so that the last one can remove the log."""
        _lock(self._database, _CONNECTED, "unlocked")
        self._close_index()

    def check_files_exist(self) -> None:
        """SQLite would keep writing to a file that has been deleted, and would report success."""
        if self._folder.is_as_checked():
            return
        for path, opened in self._opened.items():
            try:
                is_the_same = os.path.samestat(opened, os.stat(path))
            except (FileNotFoundError, NotADirectoryError):
                is_the_same = False
            if not is_the_same:
                name = os.path.basename(path)
                raise StoreFileError(f"{name} was deleted, moved or replaced while it was open")
        self._folder.mark_checked()

    def _close_index(self) -> None:
        if self._index is not None:
            os.close(self._index)
            self._index, self._opened = None, {self._path: self._opened[self._path]}


class _FolderChanges:
    """Tells whether any file in a folder may have been deleted, moved or replaced.

    Looking at the folder is cheaper than looking at each of the store's files. It is also better
    not to read the log's times, because recent versions of Linux then update them at the next
    write, which adds a write to the disk to every commit.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        # The folder's identity and times at the last look, and when they were first seen.
        self._state: tuple[int, ...] | None = None
        self._since = 0.0
        # A change within the same tick of the clock would leave the folder's times as they are.
        # This says whether they are old enough that any further change must alter them.
        self._is_settled = False
        # Whether the files have been found in place since the times became that old.
        self._is_checked = False

    def is_as_checked(self) -> bool:
        """Whether nothing has changed since `mark_checked`. If in doubt, this says no."""
        try:
            found = os.stat(self._path)
        except OSError:
            self._state, self._is_settled, self._is_checked = None, False, False
            return False
        state = found.st_dev, found.st_ino, found.st_mtime_ns, found.st_ctime_ns
        if state != self._state:
            self._state, self._since, self._is_checked = state, time.monotonic(), False
        if not self._is_checked:
            has_fine_times = found.st_mtime_ns % 10**9 != 0
            self._is_settled = has_fine_times and time.monotonic() - self._since > _DISTINCT_SECONDS
        return self._is_checked

    def mark_checked(self) -> None:
        """Call this if the files were found in place after the last `is_as_checked`."""
        self._is_checked = self._is_settled


def _lock(descriptor: int, byte_range: _ByteRange, mode: Mode, seconds: float = 0.0) -> None:
    """Poll for a lock, because the system call that waits for one has no timeout."""
    if _try_lock(descriptor, byte_range, mode):
        return
    give_up_at, interval = time.monotonic() + seconds, _MAX_POLL_SECONDS / 16
    while not _try_lock(descriptor, byte_range, mode):
        if time.monotonic() >= give_up_at:
            raise StoreFileError("database is locked")
        time.sleep(interval)
        interval = min(interval * 2, _MAX_POLL_SECONDS)


if sys.platform == "linux" or sys.platform == "darwin":
    import fcntl

    _KINDS = {"shared": fcntl.F_RDLCK, "exclusive": fcntl.F_WRLCK, "unlocked": fcntl.F_UNLCK}
    # Python names the command only if it was built against recent headers.
    _SET_LOCK = getattr(fcntl, "F_OFD_SETLK", 37 if sys.platform == "linux" else 90)

    @cache
    def _request(byte_range: _ByteRange, mode: Mode) -> bytes:
        """C's `struct flock`, whose fields are in a different order on each system."""
        if sys.platform == "linux":
            return struct.pack("hhqqi4x", _KINDS[mode], os.SEEK_SET, *byte_range, 0)
        return struct.pack("qqihh", *byte_range, 0, _KINDS[mode], os.SEEK_SET)

    def _try_lock(descriptor: int, byte_range: _ByteRange, mode: Mode) -> bool:
        try:
            fcntl.fcntl(descriptor, _SET_LOCK, _request(byte_range, mode))
        except OSError as error:
            # EINVAL means that the system lacks such locks, so only SQLite's own locks apply.
            if error.errno not in (errno.EAGAIN, errno.EACCES, errno.EINVAL):
                raise
            return error.errno == errno.EINVAL
        return True

else:

    def _try_lock(descriptor: int, byte_range: _ByteRange, mode: Mode) -> bool:
        return True
