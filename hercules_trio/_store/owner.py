"""Names the owner of a run, and tells whether an owner still lives."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from .database import Claim, Row

# An owner that has not been heard from for this long is taken for dead, wherever it is.
LEASE_SECONDS = 10.0

# The claims of this process whose requests have not returned. One that could not be released, on
# a full disk say, is thereby known to be dead while the process lives on.
_held: set[Claim] = set()


def new_owner() -> str:
    return f"{os.urandom(8).hex()} {os.getpid()} {_machine()}"


@contextmanager
def holding(claim: Claim) -> Iterator[None]:
    _held.add(claim)
    try:
        yield
    finally:
        _held.remove(claim)


def is_in_use(row: Row, now: float) -> bool:
    if row.owner is None:
        return False
    _, pid, machine = row.owner.split(" ", 2)
    is_here = machine == _machine()
    if is_here and int(pid) == os.getpid():
        return Claim(row.run_id, row.owner, row.claim) in _held
    return now - row.seen_at <= LEASE_SECONDS and not (is_here and _has_died(int(pid)))


@cache
def _machine() -> str:
    """The same only for processes to which a process id means the same."""
    parts = [socket.gethostname()]
    # Containers may share a host's name and not its processes.
    with suppress(OSError):
        parts.append(os.readlink("/proc/self/ns/pid"))
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text("ascii").strip())
    return " ".join(parts)


def _has_died(pid: int) -> bool:
    """Where that cannot be told, or the id has gone to another process, the lease decides."""
    if sys.platform == "win32":
        return False
    try:
        os.kill(pid, 0)
        # A killed process keeps its id until its parent has asked after it.
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z")
    except OSError as error:
        return isinstance(error, ProcessLookupError)
