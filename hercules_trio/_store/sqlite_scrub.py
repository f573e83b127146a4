"""Erases the copies of deleted rows that SQLite leaves in a store's files.

With `secure_delete`, SQLite zeroes a row that is deleted. Two other copies can remain:

- The write-ahead log has earlier versions of pages. A checkpoint empties it.
- When SQLite moves rows between pages, it leaves their old bytes in a page's *gap*. That is the
  unallocated space between the page's cell pointers and its cells (sqlite.org/fileformat.html).

No SQL reaches a gap except `VACUUM`, which rewrites the whole file and blocks every writer until it
is done. On a large store that would fail live requests. So this module zeroes the gaps in the file
itself. It reads the file with no lock, and takes the write lock only for the pages that need it, a
few at a time. SQLite never interprets the bytes of a gap, so a reader cannot notice the change, and
a crash that leaves it half done does no harm.
"""

import struct
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import BinaryIO

import trio

from .._types.errors import StoreError
from .database import TIMEOUT_SECONDS
from .sqlite_file import Connection, cause_of

_BYTES_READ_AT_ONCE = 2**18
_PAGES_ZEROED_AT_ONCE = 500
# Other writers poll for the lock, and all of them try within this time.
_PAUSE_SECONDS = 0.01

# The length of a B-tree page's header, by the page's first byte. Every other page in use begins
# with a page number, whose first byte is 0 or 1 as long as the file has fewer than `_MAX_PAGES`.
_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}
_MAX_PAGES = 2**25
_ZEROS = memoryview(bytes(2**16))

_read_cell_count_and_start = struct.Struct(">3xHH").unpack_from


class Scrubber:
    """Scrubs one file in a thread of its own, so that the store's thread stays free."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._lock = trio.Lock()
        # How many calls there have been, and how many of them the last complete pass has served.
        self._asked = self._served = 0

    async def scrub(self) -> None:
        """Erase the copies of all rows deleted so far. Calls that wait together share one pass."""
        number = self._asked = self._asked + 1
        async with self._lock:
            if self._served >= number:
                return
            asked = self._asked
            try:
                await trio.to_thread.run_sync(self._scrub, abandon_on_cancel=True)
            except (StoreError, OSError) as error:
                raise StoreError(
                    f"the runs are deleted, but copies of their text may remain in {self._path}: "
                    f"{cause_of(error)}"
                ) from None
            self._served = asked

    def _scrub(self) -> None:
        with closing(Connection(self._path)) as connection:
            # From here on the file has no live copy of a deleted row, so no new stray one can
            # arise. The bytes of a gap never leave their page.
            _with_empty_log(connection, lambda file: None)
            pages = list(_pages_with_leftovers(connection))
            # Even if there are none, the log may have got a page that still had a copy.
            for start in range(0, len(pages) or 1, _PAGES_ZEROED_AT_ONCE):
                time.sleep(_PAUSE_SECONDS)
                some = pages[start : start + _PAGES_ZEROED_AT_ONCE]
                _with_empty_log(connection, partial(_zero_gaps, some))


def _with_empty_log(connection: Connection, work: Callable[[BinaryIO], None]) -> None:
    give_up_at = time.monotonic() + TIMEOUT_SECONDS
    while True:
        trio.from_thread.check_cancelled()
        if connection.edit_file(work):
            return
        if time.monotonic() > give_up_at:
            raise StoreError("another program keeps reading it, so repeat this call later")
        time.sleep(_PAUSE_SECONDS * 5)


def _pages_with_leftovers(connection: Connection) -> Iterator[int]:
    """The offsets of the pages whose gaps are not all zeros. The first page has only the schema.

    A page that is being written may be read as a mixture of two versions. A copy that is in both
    lies in the gaps of both, and so is still found.
    """
    with connection.file() as file:
        size = offset = _page_size(file)
    while True:
        trio.from_thread.check_cancelled()
        with connection.file() as file:
            file.seek(offset)
            data = file.read(_BYTES_READ_AT_ONCE)
        if len(data) < size:
            return
        for page in range(0, len(data) - size + 1, size):
            if _leftovers(data, page, size):
                yield offset + page
        offset += len(data) - len(data) % size


def _zero_gaps(pages: list[int], file: BinaryIO) -> None:
    size = _page_size(file)
    for page in pages:
        # The page may have changed since it was found.
        file.seek(page)
        data = file.read(size)
        if len(data) == size and (gap := _leftovers(data, 0, size)):
            file.seek(page + gap.start)
            file.write(_ZEROS[: len(gap)])


def _leftovers(data: bytes, page: int, size: int) -> range | None:
    """The gap of the page at the offset `page` in `data`, unless it has none or that is clean."""
    if (header := _HEADER_BYTES.get(data[page])) is None:
        return None
    cells, first_cell = _read_cell_count_and_start(data, page)
    start, end = header + 2 * cells, first_cell or 2**16
    if not start < end <= size or data.startswith(_ZEROS[: end - start], page + start):
        return None
    return range(start, end)


def _page_size(file: BinaryIO) -> int:
    """Read the file's header, and refuse a file in which a gap could be misjudged."""
    file.seek(0)
    size, pages, auto_vacuum = struct.unpack(">16xH10xI20xI", file.read(56))
    # Auto-vacuum adds another kind of page.
    if auto_vacuum or pages >= _MAX_PAGES:
        raise StoreError("it has 128 GiB or more, or auto-vacuum, so run SQLite's VACUUM on it")
    return 2**16 if size == 1 else int(size)
