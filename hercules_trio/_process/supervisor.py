"""The program that stands between the runtime and one process tree, and ends the tree.

    runtime ── guard ── parent ── the command ── whatever that starts

It is a program of its own for two reasons: it must outlive `kill -9` of the runtime, and it
adopts orphans (Linux's "subreaper"), which a library must not make its host do. Adoption is what
keeps a detached process provably ours: it stays a descendant.

The guard listens to the runtime. The parent starts the command and reports on it, and is the
one that `kill $PPID` or `kill 0` hits. If either dies, the other ends the tree.

The runtime sends `Launch` and later, perhaps, the `time.monotonic()` at which to stop asking
nicely, both in `marshal` form. It receives lines: `started` or `failed ERRNO`, then
`exited STATUS`. The connection closes when the tree is gone.

This file starts once per command, so it imports little, and nothing from the package.
"""

import marshal
import os
import select
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    import _signal as signal  # Spares `enum`, a fifth of the start-up time.

Launch = tuple[list[bytes], dict[bytes, bytes], float]  # Arguments, environment, grace.

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def _prctl(option: int, value: int) -> bool:
    if sys.platform != "linux":
        return False
    try:
        import ctypes
    except ImportError:
        return False
    arguments = [ctypes.c_ulong(number) for number in (value, 0, 0, 0)]
    return bool(ctypes.CDLL(None).prctl(option, *arguments) == 0)


def adopt_orphans() -> bool:
    """Keep every descendant a descendant, and say whether they can then all be found."""
    try:
        proc_is_ours = os.readlink("/proc/self") == str(os.getpid())
    except OSError:
        return False
    return proc_is_ours and _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _parent_and_birth(pid: int) -> tuple[int, int] | None:
    try:
        fd = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        try:
            fields = os.read(fd, 1024).rpartition(b")")[2].split(None, 20)
        finally:
            os.close(fd)
        return int(fields[1]), int(fields[19])
    except (OSError, IndexError):
        return None


def _descendants() -> list[tuple[int, int]]:
    """Each descendant's id and birth time, which together name one process for good."""
    children: dict[int, list[tuple[int, int]]] = {}
    for name in os.listdir("/proc"):
        if name.isdigit() and (facts := _parent_and_birth(int(name))):
            children.setdefault(facts[0], []).append((int(name), facts[1]))
    found = children.pop(os.getpid(), [])
    for pid, birth in found:
        # A "child" older than its parent belongs to an earlier holder of that id.
        found.extend(child for child in children.pop(pid, []) if child[1] >= birth)
    return found


def _send(pid: int, birth: int, number: int) -> None:
    """Signal that very process: the descriptor pins it while its birth time is checked."""
    try:
        pinned = os.pidfd_open(pid)
    except (OSError, AttributeError):
        pinned = None  # Gone already, or a system without these descriptors.
    try:
        facts = _parent_and_birth(pid)
        if facts is None or facts[1] != birth:
            return
        if pinned is None:
            os.kill(pid, number)
        else:
            signal.pidfd_send_signal(pinned, number)
    except (ProcessLookupError, PermissionError):
        pass
    finally:
        if pinned is not None:
            os.close(pinned)


def _send_group(group: int, number: int) -> bool:
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _reap(*, kill_groups: bool) -> bool:
    """Collect dead children, and say whether any child may remain.

    A process that forks and exits in a loop outruns any scan, but not a signal to its group.
    The group is ours, as the guard began a new session, and the uncollected child holds its id.
    """
    try:
        for _ in range(256):  # Bounded, so that such a loop cannot keep us here.
            dead = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if dead is None:
                break
            if kill_groups and (group := os.getpgid(dead.si_pid)) != os.getpgrp():
                _send_group(group, signal.SIGKILL)
            os.waitpid(dead.si_pid, 0)
    except ChildProcessError:
        return False
    return True


def _kill_descendants() -> None:
    """Kill until the kernel says that no child is left, which means no descendant is."""
    began = time.monotonic()
    while _reap(kill_groups=True):
        for pid, birth in _descendants():
            _send(pid, birth, signal.SIGKILL)
        # What lasts a second is stuck in the kernel or is another user's: do not spin on it.
        signal.sigtimedwait([signal.SIGCHLD], 0.002 if time.monotonic() < began + 1 else 0.5)


def _end_descendants(deadline: float) -> None:
    if not _reap(kill_groups=False):
        return
    for pid, birth in _descendants():
        if time.monotonic() >= deadline:
            break
        _send(pid, birth, signal.SIGTERM)
    while _reap(kill_groups=False) and (left := deadline - time.monotonic()) > 0:
        signal.sigtimedwait([signal.SIGCHLD], left)
    _kill_descendants()


def _end_group(leader: int, deadline: float) -> None:
    """All that is possible without adoption. The leader is collected last: it holds the id."""
    _send_group(leader, signal.SIGTERM)
    while time.monotonic() < deadline and _send_group(leader, 0):
        time.sleep(0.002)
    _send_group(leader, signal.SIGKILL)
    os.waitpid(leader, 0)


def _report(control: int, line: str) -> None:
    try:  # noqa: SIM105 (`contextlib` is slow to import)
        os.write(control, f"{line}\n".encode())
    except OSError:
        pass  # The runtime is gone, and the guard is acting on that.


def _release_streams() -> None:
    """Leave the command as the only holder of its input and output, so their ends are seen."""
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, 0)
    os.dup2(null, 1)
    os.close(null)


def _be_parent(control: int, guard: int, argv: list[bytes], env: dict[bytes, bytes]) -> None:
    os.setpgid(0, 0)
    adopting = adopt_orphans()
    _prctl(_PR_SET_PDEATHSIG, signal.SIGCHLD)
    os.putenv(b"PATH", env.get(b"PATH", os.fsencode(os.defpath)))
    usual = [signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTERM, signal.SIGINT, signal.SIGQUIT]
    try:
        command = os.posix_spawnp(argv[0], argv, env, setsigmask=[], setsigdef=usual)
    except OSError as error:
        _report(control, f"failed {error.errno}")
        return
    _release_streams()
    _report(control, "started")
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


def _be_guard(control: int, runtime: int) -> None:
    with open(control, "rb", buffering=0, closefd=False) as stream:
        size = int.from_bytes(stream.read(8), "big")
        data = b""
        while len(data) < size and (chunk := stream.read(size - len(data))):
            data += chunk
    if not size or len(data) < size or select.select([control], [], [], 0)[0]:
        return  # Called off before it began.
    launch: Launch = marshal.loads(data)
    argv, env, grace = launch

    adopting = adopt_orphans()
    guard = os.getpid()
    parent_gone, held_by_parent = os.pipe()
    parent = os.fork()
    if parent == 0:
        _be_parent(control, guard, argv, env)
        return
    os.close(held_by_parent)
    _release_streams()
    try:  # noqa: SIM105
        os.setpgid(parent, parent)  # Both do this, so the group exists whichever runs first.
    except OSError:
        pass

    deadline = _wait_for_the_end(control, parent_gone, runtime) or time.monotonic() + grace
    if adopting:
        _end_descendants(deadline)
    else:
        _end_group(parent, deadline)


def _wait_for_the_end(control: int, parent_gone: int, runtime: int) -> float | None:
    """Wait for a reason to end the tree. Gives the deadline, if the runtime named one."""
    # A fork of the runtime can hold the connection open after the runtime has died.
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


def _main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    signal.signal(signal.SIGCHLD, lambda number, frame: None)  # It may have come in ignored.
    inherited, runtime = map(int, sys.argv[1:])
    control = os.dup(inherited)  # Low enough for `select`, and hidden from the command.
    os.close(inherited)
    _be_guard(control, runtime)
    os._exit(0)


if __name__ == "__main__":
    _main()
