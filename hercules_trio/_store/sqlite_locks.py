"""Locks on an SQLite store that survive when other code in the process reads the store's files.

SQLite coordinates processes with POSIX record locks. Those belong to the process, and the system
drops all of them when the process closes any descriptor of the file. So a tool that merely reads
`runs.db`, such as a search through the project's folder, takes SQLite's locks away unnoticed.
Another process may then delete the write-ahead log, or write at the same time as we do.

Open file description locks do not have that flaw: they belong to one descriptor. They also
conflict with POSIX locks, so SQLite respects them. This module holds one beside each of SQLite's
locks that matters. The offsets are part of SQLite's file format (sqlite.org/walformat.html).

Windows needs none of this, since its locks belong to a handle.
"""

import errno
import os
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Literal, NamedTuple

from .._data.errors import StoreError

Mode = Literal["shared", "exclusive", "unlocked"]


class StoreFileError(StoreError):
    """The store's files are locked or gone. The message does not say which store it is."""


class _ByteRange(NamedTuple):
    start: int
    length: int = 1


# In the database file. A connection that closes deletes the log unless another has this range.
_CONNECTED = _ByteRange(0x40000002, 510)
# SQLite does not use these two. Its own exclusive locks cannot be doubled, since a second lock
# would keep SQLite out too, so our processes take turns at writing and at connecting by these.
_WRITING = _ByteRange(0x40000200)
_CONNECTING = _ByteRange(0x40000201)

# In the `-shm` file. A connection that opens rebuilds that file unless another has this byte.
_INDEX_IN_USE = _ByteRange(128)
# The first read lock keeps a checkpoint from changing the database file under a reader, and any
# of the others keeps the log from being started again.
_READING = (_ByteRange(123), _ByteRange(127))

_LONGEST_PAUSE_SECONDS = 0.004


class Locks:
    """One connection's locks. A wait that outlasts its `seconds` raises `StoreFileError`."""

    def __init__(self, path: str) -> None:
        """Creates the file if it is absent."""
        self._path = path
        self._database = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._index: int | None = None
        # The files as they were when they were opened, by the ending of their names.
        self._opened = {"": os.fstat(self._database)}

    def close(self) -> None:
        self._close_index()
        os.close(self._database)

    def connecting(self, seconds: float) -> AbstractContextManager[None]:
        """Hold this while the connection opens or closes."""
        return _holding(self._database, (_CONNECTING,), "exclusive", seconds)

    def writing(self, seconds: float) -> AbstractContextManager[None]:
        """Hold this around a transaction that writes, and around a checkpoint."""
        return _holding(self._database, (_WRITING,), "exclusive", seconds)

    def reading(self, seconds: float) -> AbstractContextManager[None]:
        """Hold this around a transaction that only reads. It keeps no writer waiting."""
        assert self._index is not None
        return _holding(self._index, _READING, "shared", seconds)

    def mark_connected(self, seconds: float) -> None:
        """Call this once the connection has opened its log."""
        self._index = os.open(f"{self._path}-shm", os.O_RDONLY)
        self._opened |= {"-shm": os.fstat(self._index), "-wal": os.stat(f"{self._path}-wal")}
        _lock(self._database, _CONNECTED, "shared", seconds)
        _lock(self._index, _INDEX_IN_USE, "shared", seconds)

    def mark_disconnected(self) -> None:
        """Call this before the connection closes, so that the last one can remove the log."""
        _lock(self._database, _CONNECTED, "unlocked")
        self._close_index()

    def check_files_exist(self) -> None:
        """SQLite goes on writing to a file that has been deleted, and reports success."""
        for ending, opened in self._opened.items():
            try:
                is_the_same = os.path.samestat(opened, os.stat(self._path + ending))
            except (FileNotFoundError, NotADirectoryError):
                is_the_same = False
            if not is_the_same:
                name = os.path.basename(self._path + ending)
                raise StoreFileError(f"{name} was deleted, moved or replaced while it was open")

    def _close_index(self) -> None:
        if self._index is not None:
            os.close(self._index)
            self._index, self._opened = None, {"": self._opened[""]}


@contextmanager
def _holding(
    descriptor: int, ranges: tuple[_ByteRange, ...], mode: Mode, seconds: float
) -> Iterator[None]:
    try:
        for where in ranges:
            _lock(descriptor, where, mode, seconds)
        yield
    finally:
        for where in ranges:
            _lock(descriptor, where, "unlocked")


def _lock(descriptor: int, where: _ByteRange, mode: Mode, seconds: float = 0.0) -> None:
    """The system's own way of waiting has no time limit, so this polls."""
    give_up_at, pause = time.monotonic() + seconds, _LONGEST_PAUSE_SECONDS / 16
    while not _try_lock(descriptor, where, mode):
        if time.monotonic() >= give_up_at:
            raise StoreFileError("database is locked")
        time.sleep(pause)
        pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)


if sys.platform == "linux" or sys.platform == "darwin":
    import fcntl

    _KINDS = {"shared": fcntl.F_RDLCK, "exclusive": fcntl.F_WRLCK, "unlocked": fcntl.F_UNLCK}
    # Python names the command only if it was built against recent headers.
    _SET_LOCK = getattr(fcntl, "F_OFD_SETLK", 37 if sys.platform == "linux" else 90)

    def _try_lock(descriptor: int, where: _ByteRange, mode: Mode) -> bool:
        # This is C's `struct flock`, whose fields each system has in another order.
        if sys.platform == "linux":
            request = struct.pack("hhqqi4x", _KINDS[mode], os.SEEK_SET, *where, 0)
        else:
            request = struct.pack("qqihh", *where, 0, _KINDS[mode], os.SEEK_SET)
        try:
            fcntl.fcntl(descriptor, _SET_LOCK, request)
        except OSError as error:
            # A system that lacks such locks says EINVAL, and is left with SQLite's own.
            if error.errno not in (errno.EAGAIN, errno.EACCES, errno.EINVAL):
                raise
            return error.errno == errno.EINVAL
        return True

else:

    def _try_lock(descriptor: int, where: _ByteRange, mode: Mode) -> bool:
        return True
