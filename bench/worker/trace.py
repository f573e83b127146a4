"""Trace files, in which hazards record their start and end for another process to read.

Run as a script, this module is the process-tree hazard: a parent, a child that ignores SIGTERM, and
a daemon.
"""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator

# Every fault ends by itself after about this long, even if the benchmark is killed.
FAULT_SECONDS = 30


@contextlib.contextmanager
def recorded(trace: str, role: str) -> Iterator[None]:
    _append(trace, f"{role} {os.getpid()} {start_time(os.getpid())}")
    try:
        yield
    finally:
        _append(trace, role)


def started(trace: str) -> set[str]:
    return {role for role, *_ in _entries(trace)}


def running(trace: str) -> dict[str, int]:
    """The process id of each role that has started and has neither finished nor died."""
    last = {role: process for role, *process in _entries(trace)}
    return {
        role: int(process[0])
        for role, process in last.items()
        if process and start_time(int(process[0])) == process[1]
    }


def kill_survivors(trace: str) -> None:
    for pid in running(trace).values():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def start_time(pid: int) -> str | None:
    """A live process's start time, which distinguishes it from a later process with the same id."""
    try:
        with open(f"/proc/{pid}/stat") as file:
            fields = file.read().rpartition(")")[2].split()
    except OSError:
        return None
    return None if fields[0] in "ZX" else fields[19]


def _append(trace: str, line: str) -> None:
    with open(trace, "a") as file:
        file.write(line + "\n")


def _entries(trace: str) -> list[list[str]]:
    with contextlib.suppress(FileNotFoundError), open(trace) as file:
        return [line.split() for line in file]
    return []


def _start_tree(trace: str) -> None:
    role = "parent"
    if not os.fork():
        role = "child"
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    elif not os.fork():
        role = "daemon"
        os.setsid()
        devnull = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(devnull, stream)
    with recorded(trace, role):
        time.sleep(FAULT_SECONDS)


if __name__ == "__main__":
    _start_tree(sys.argv[1])
