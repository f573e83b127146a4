"""The supervisor: a separate program that starts one command, and later ends its process tree.

Killing a command is not enough, because its children survive it. Killing its process group is not
enough either, because a process can leave the group. On Linux, a process can instead become a
"subreaper" (`PR_SET_CHILD_SUBREAPER`), which adopts its orphaned descendants in place of init.
Everything that the command starts then remains a descendant, and can be found in /proc. On other
systems, the supervisor can only signal one process group.

The runtime cannot do this itself. A library must not make its host program adopt orphans, and the
tree must be ended even after a `kill -9` of the runtime.

The supervisor consists of two processes:

    runtime ── guard ── parent ── the command ── whatever the command starts

The guard waits for instructions from the runtime. The parent starts the command and reports on it.
There are two because a command may run `kill $PPID` or `kill 0`, which reaches the parent but not
the guard. If either dies, the other ends the tree.

Both share one socket to the runtime (`tree.py`), which is used as follows:

1. The runtime sends a `Launch` in `marshal` form, preceded by its length.
2. The parent sends the line `failed ERRNO`, or else `started` and later `exited STATUS`.
3. To end the tree, the runtime sends a deadline on the `time.monotonic()` clock, also in `marshal`
   form. Every process gets SIGTERM at once, and SIGKILL at the deadline.
4. The socket closes when the tree is gone.

A new interpreter imports this file and calls `main` for every command, so it must start quickly. It
imports little, and nothing from the package. It must end quickly too, because a hundred trees may
share one deadline. The work of ending a tree therefore depends only on the size of that tree.
"""

import marshal
import os
import select
import sys
import time

# `typing` is slow to import. So is `signal`, because it loads `enum`, which would take a fifth of
# the start-up time.
TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    import _signal as signal

# The command's arguments, its environment, and the grace period in seconds.
Launch = tuple[list[bytes], dict[bytes, bytes], float]

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# A walk lists one process's children at most this many times, since it may keep starting more.
_MOST_LISTINGS = 4
# How long to wait for a killed child to exit before looking for descendants that were missed.
_RETRY_SECONDS = 0.02


def main() -> None:
    # With every signal blocked, only SIGKILL and SIGSTOP affect the supervisor. SIGCHLD is received
    # explicitly, with `sigwait` and `sigtimedwait`.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    # The runtime may ignore SIGCHLD. That setting is inherited, and would make the kernel reap the
    # children before their status could be read.
    signal.signal(signal.SIGCHLD, lambda number, frame: None)
    inherited, runtime = map(int, sys.argv[1:])
    # The duplicate has a number low enough for `select`, and the command does not inherit it.
    control = os.dup(inherited)
    os.close(inherited)
    _run_guard(control, runtime)
    os._exit(0)


def _run_guard(control: int, runtime: int) -> None:
    """Read the `Launch`, fork the parent, wait for a reason to stop, and end the tree."""
    with open(control, "rb", buffering=0, closefd=False) as stream:
        size = int.from_bytes(stream.read(8), "big")
        data = b""
        while len(data) < size and (chunk := stream.read(size - len(data))):
            data += chunk
    # If the message is incomplete, or a deadline or the end of the stream already follows it, the
    # runtime has cancelled the command before it started.
    if not size or len(data) < size or select.select([control], [], [], 0)[0]:
        return
    launch: Launch = marshal.loads(data)
    argv, env, grace = launch

    adopting = adopt_orphans()
    guard = os.getpid()
    # Nothing is written to this pipe. It becomes readable when the parent exits.
    parent_gone, held_by_parent = os.pipe()
    parent = os.fork()
    if parent == 0:
        _run_parent(control, guard, argv, env)
        return
    os.close(held_by_parent)
    _release_streams()
    try:  # noqa: SIM105
        # The parent does this too, so that its process group exists whichever of them runs first.
        os.setpgid(parent, parent)
    except OSError:
        pass

    deadline = _wait_for_stop(control, parent_gone, runtime) or time.monotonic() + grace
    if adopting:
        _end_descendants(parent, deadline)
    else:
        _end_group(parent, deadline)


def _wait_for_stop(control: int, parent_gone: int, runtime: int) -> float | None:
    """Wait until the runtime asks to stop, the runtime dies, or the parent exits.

    Return the deadline, if the runtime sent one.
    """
    # A fork of the runtime can keep the socket open after the runtime has died, so poll as well.
    while os.getppid() == runtime:
        ready = select.select([control, parent_gone], [], [], 0.25)[0]
        if control in ready:
            try:
                return float(marshal.loads(os.read(control, 64)))
            except (OSError, EOFError):
                break
        if ready:
            break
    return None


def _run_parent(control: int, guard: int, argv: list[bytes], env: dict[bytes, bytes]) -> None:
    """Start the command and report its exit. If the guard dies first, kill the tree."""
    os.setpgid(0, 0)
    adopting = adopt_orphans()
    # Have the guard's death send SIGCHLD too, so that it wakes the `sigwait` below.
    _prctl(_PR_SET_PDEATHSIG, signal.SIGCHLD)
    # `posix_spawnp` searches the PATH of this process, not the one in `env`.
    os.putenv(b"PATH", env.get(b"PATH", os.fsencode(os.defpath)))
    # Blocked and ignored signals are inherited, so restore the defaults for the command.
    defaults = [signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTERM, signal.SIGINT, signal.SIGQUIT]
    try:
        command = os.posix_spawnp(argv[0], argv, env, setsigmask=[], setsigdef=defaults)
    except OSError as error:
        _report(control, f"failed {error.errno}")
        return
    _release_streams()
    _report(control, "started")
    # Reap adopted orphans until the command exits. The guard then ends the rest of the tree.
    while os.getppid() == guard:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == command:
            _report(control, f"exited {os.waitstatus_to_exitcode(status)}")
            if os.getppid() == guard:
                return
        elif pid == 0:
            signal.sigwait([signal.SIGCHLD])
    if adopting:
        _kill_descendants()
    os.killpg(0, signal.SIGKILL)


def _report(control: int, line: str) -> None:
    try:  # noqa: SIM105 (`contextlib` is slow to import)
        os.write(control, f"{line}\n".encode())
    except OSError:
        pass  # The runtime has gone, and the guard will end the tree.


def _release_streams() -> None:
    """Close this process's copies of the command's standard input and output.

    Otherwise the runtime would not notice when the command closes them.
    """
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, 0)
    os.dup2(null, 1)
    os.close(null)


def adopt_orphans() -> bool:
    """Become a subreaper. Return whether all descendants can now be found in /proc."""
    try:
        # In a container, /proc may belong to another pid namespace and list other processes.
        proc_is_ours = os.readlink("/proc/self") == str(os.getpid())
    except OSError:
        return False
    return proc_is_ours and _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _prctl(option: int, value: int) -> bool:
    if sys.platform != "linux":
        return False
    try:
        import ctypes
    except ImportError:
        return False
    arguments = [ctypes.c_ulong(number) for number in (value, 0, 0, 0)]
    return bool(ctypes.CDLL(None).prctl(option, *arguments) == 0)


# Ending the tree.


def _end_descendants(leader: int, deadline: float) -> None:
    """Send SIGTERM to every descendant, and SIGKILL to those that are left at `deadline`.

    The descendants are listed before any is signalled, so that a process which is started in order
    to clean up does not get SIGTERM too.
    """
    if not _reap(kill_groups=False):
        return
    known = _descendants()
    for process in _signal_by_group(known, leader, signal.SIGTERM):
        if time.monotonic() >= deadline:
            break
        _signal_process(process, signal.SIGTERM)
    if _has_ended_by(deadline, kill_groups=False):
        return
    # Most trees have not changed since they were listed, and end here without a second walk.
    for process in _signal_by_group(known, leader, signal.SIGKILL):
        _signal_process(process, signal.SIGKILL)
    if not _has_ended_by(time.monotonic() + _RETRY_SECONDS, kill_groups=True):
        _kill_descendants()


def _has_ended_by(deadline: float, *, kill_groups: bool) -> bool:
    """Reap children until none is left or until `deadline`, and return whether none is left."""
    while _reap(kill_groups=kill_groups):
        if (left := deadline - time.monotonic()) <= 0:
            return False
        signal.sigtimedwait([signal.SIGCHLD], left)
    return True


def _signal_by_group(processes: "list[_Process]", leader: int, number: int) -> "list[_Process]":
    """Signal the group of this process's child `leader`, and return the `processes` outside it.

    That group is usually the whole tree. Once the leader has been reaped, its id could belong to
    another group, so no signal is sent and all the processes are returned.
    """
    try:
        os.waitid(os.P_PID, leader, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return processes
    _signal_group(leader, number)
    # The groups are read after the signal, so that a process which has just left is not missed.
    return [process for process in processes if _group_of(process.pid) not in (leader, None)]


def _group_of(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except ProcessLookupError:
        return None
    except PermissionError:
        return pid  # A security policy hides the group, so treat the process as being on its own.


def _kill_descendants() -> None:
    """Send SIGKILL to every descendant, repeatedly, until none is left.

    A walk can miss a process that was forked while it ran. But orphans are adopted, so once the
    kernel says that there are no children, there are no descendants either.
    """
    began = time.monotonic()
    while _reap(kill_groups=True):
        for process in _descendants():
            _signal_process(process, signal.SIGKILL)
        # A process that survives for a second is stuck in the kernel or belongs to another user, so
        # retry less often after that.
        is_stuck = time.monotonic() > began + 1
        signal.sigtimedwait([signal.SIGCHLD], 0.5 if is_stuck else _RETRY_SECONDS)


def _end_group(leader: int, deadline: float) -> None:
    """End the parent's process group, which is all that is possible without adoption.

    The leader is reaped last, because until then no other group can be given its id.
    """
    _signal_group(leader, signal.SIGTERM)
    while time.monotonic() < deadline and _signal_group(leader, 0):
        time.sleep(0.002)
    _signal_group(leader, signal.SIGKILL)
    os.waitpid(leader, 0)


def _reap(*, kill_groups: bool) -> bool:
    """Reap the children that have exited, and return whether any child may remain.

    A process that forks and exits in a loop changes its pid faster than a walk can find it, but it
    cannot escape a signal to its process group. `kill_groups` therefore kills the group of each
    dead child. That group is part of the tree, because the guard started a new session. Its id
    cannot have been reused, because the child is reaped only after the signal.
    """
    try:
        # The number is bounded so that such a fork loop cannot keep this function from returning.
        for _ in range(256):
            dead = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if dead is None:
                break
            if kill_groups and (group := os.getpgid(dead.si_pid)) != os.getpgrp():
                _signal_group(group, signal.SIGKILL)
            os.waitpid(dead.si_pid, 0)
    except ChildProcessError:
        return False
    return True


def _signal_process(process: "_Process", number: int) -> None:
    """Signal a process, unless its pid has since been given to another.

    A pidfd refers to one process even if the pid is reused, so checking the start time after
    opening it leaves no race. Before Linux 5.3 there are no pidfds, and the check comes just before
    an ordinary `kill`.
    """
    try:
        pidfd = os.pidfd_open(process.pid)
    except (OSError, AttributeError):
        pidfd = None  # The process has gone, or the system has no pidfds.
    try:
        if not process.exists():
            return
        if pidfd is None:
            os.kill(process.pid, number)
        else:
            signal.pidfd_send_signal(pidfd, number)
    except (ProcessLookupError, PermissionError):
        pass
    finally:
        if pidfd is not None:
            os.close(pidfd)


def _signal_group(group: int, number: int) -> bool:
    """Signal a process group, and return whether the signal could be sent."""
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


# Finding the tree.


class _Process:
    """A process as /proc described it. A pid can be reused, but not with the same start time."""

    def __init__(self, pid: int, fields: list[bytes]) -> None:
        self.pid = pid
        self.parent = int(fields[1])
        self.start_time = int(fields[19])

    def exists(self) -> bool:
        """Whether the pid still belongs to this process."""
        now = _look_up(self.pid)
        return now is not None and now.start_time == self.start_time


def _descendants() -> list[_Process]:
    """Walk down from this process, reading the kernel's list of each process's children.

    When a process exits, its children move up to a subreaper, whose list may already have been
    read. They would miss their SIGTERM. But a process only ever moves up, so each list is read
    again after the walk below it, until it shows nothing new.
    """
    me = os.getpid()
    if not os.access(f"/proc/{me}/task/{me}/children", os.R_OK) or not (root := _look_up(me)):
        return _descendants_by_scan()
    found = {me: root}
    stack = [(root, 1)]
    while stack:
        process, listings = stack.pop()
        unseen = [pid for pid in _children(process.pid) if pid not in found]
        # If the process has gone, the list may be that of another with the same pid.
        if not unseen or not process.exists():
            continue
        if listings < _MOST_LISTINGS:
            stack.append((process, listings + 1))
        for child in filter(None, map(_look_up, unseen)):
            # The child may have moved up since it was listed, or its pid may have been reused.
            if (parent := found.get(child.parent)) and parent.start_time <= child.start_time:
                found[child.pid] = child
                stack.append((child, 1))
    del found[me]
    return list(found.values())


def _children(pid: int) -> list[int]:
    """Return a process's children. The kernel keeps a list for each of its threads."""
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    lists = [_read(f"/proc/{pid}/task/{thread}/children") for thread in threads]
    return list(map(int, b" ".join(lists).split()))


def _descendants_by_scan() -> list[_Process]:
    """Read the parent of each process on the machine, for a kernel without `CONFIG_PROC_CHILDREN`.

    This is the last resort, because its cost grows with the machine and not with the tree.
    """
    children: dict[int, list[_Process]] = {}
    for name in os.listdir("/proc"):
        if name.isdigit() and (process := _look_up(int(name))):
            children.setdefault(process.parent, []).append(process)
    found = children.pop(os.getpid(), [])
    for parent in found:
        # The scan is not atomic. A "child" that is older than its parent is really the child of an
        # earlier process with the same pid.
        found += [it for it in children.pop(parent.pid, []) if it.start_time >= parent.start_time]
    return found


def _look_up(pid: int) -> _Process | None:
    """Read a process's entry in /proc. Return `None` if it has gone."""
    # The fields follow the program's name, which is in parentheses and may contain spaces.
    fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split(None, 20)
    return _Process(pid, fields) if len(fields) > 19 else None


def _read(path: str) -> bytes:
    """Read a file in /proc. The result is empty if its process has gone."""
    data = b""
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            while chunk := os.read(fd, 4096):
                data += chunk
        finally:
            os.close(fd)
    except OSError:
        return b""
    return data
