"""Starts a command under a supervisor, and controls its process tree from the runtime.

A process tree is a command and every process that it starts. The runtime never signals those
processes itself. It asks the supervisor to, over a socket, and knows that the tree is gone when the
socket closes. `supervisor.py` describes the design and the messages.

Shell commands, the workers of process tools, the host of scripts and stdio MCP servers all start
through `open_tree`.
"""

import marshal
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

import trio

from .._util.errors import ConfigError
from .._util.log import logger
from .._util.trio_helpers import PerRun, send_all
from . import supervisor

Folder = str | os.PathLike[str]

# The supervisor is imported and not run by its path, so that Python uses its cached bytecode.
# Compiling would leave it a megabyte larger, and so slower both to start and to end.
_SUPERVISOR_FOLDER = os.path.dirname(os.path.abspath(supervisor.__file__))
_BOOTSTRAP = "import sys; sys.path.append(sys.argv.pop(1)); import supervisor; supervisor.main()"
# The supervisor inherits only the variables that Python may need in order to start. The command's
# environment is sent over the socket.
_INTERPRETER_VARIABLES = ("PYTHONHOME", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")
# How long to wait, after the grace period, for killed processes to disappear. The kernel can be
# slow to remove a process that is stuck on a dead network mount, and a request must still end.
_KILL_WAIT_SECONDS = 1.0
# A supervisor takes about 15 ms of CPU to start, so a hundred starting at once would starve the
# event loop. No more start at once than there are cores, although any number may then run. A start
# that is slow gives up its slot after `_MAX_START_SLOT_SECONDS`, and continues without it.
_start_slots = PerRun(lambda: trio.CapacityLimiter(os.cpu_count() or 1))
_MAX_START_SLOT_SECONDS = 0.5


@asynccontextmanager
async def open_tree(
    argv: Sequence[str],
    *,
    env: Mapping[str, str],
    cwd: Folder | None = None,
    stdin: int = subprocess.DEVNULL,
    stdout: int,
    stderr: int,
    grace_seconds: float,
    grace_deadline: Callable[[], float] | None = None,
) -> AsyncIterator["ProcessTree"]:
    """Start a command under a supervisor. Raises `OSError` if it cannot be started.

    Leaving the block for any reason ends the tree, and waits for that even when cancelled. The
    processes get SIGTERM at once, and SIGKILL at `grace_deadline()` on Trio's clock, or by default
    after `grace_seconds`. A request passes the same deadline for all its trees, so that they share
    one grace period. The wait ends as soon as the processes are gone.

    The supervisor also uses `grace_seconds` when it ends the tree unasked, because the command has
    exited or the runtime has died.
    """
    require_posix("Running a process")
    arguments, tree = _encode_arguments(argv), None
    try:
        async with _start_slots.get():
            await trio.lowlevel.checkpoint_if_cancelled()
            message = marshal.dumps((arguments, _encode_environment(env), grace_seconds))
            tree = _spawn(argv[0], cwd, stdin=stdin, stdout=stdout, stderr=stderr)
            await tree.launch(message)
            with trio.move_on_after(_MAX_START_SLOT_SECONDS):
                await tree.wait_for_start()
        await tree.wait_for_start()
        yield tree
    finally:
        if tree is not None:
            await tree.close(grace_deadline or (lambda: trio.current_time() + grace_seconds))


class ProcessTree:
    """A command and every process that it starts. When the command exits, the rest are ended.

    `guard` is the supervisor's first process, and `control` is the socket that leads to it.
    """

    def __init__(
        self, program: str, guard: subprocess.Popen[bytes], control: socket.socket
    ) -> None:
        self._program = program
        self._guard = guard
        self._control = control
        # Several tasks may wait on a tree, but Trio lets only one wait on a socket.
        self._reading = trio.Lock()
        # Every line that the supervisor has sent so far.
        self._reports = b""
        self._closed = False
        self._deadline: float | None = None

    @property
    def status(self) -> int:
        """The command's `returncode`, once `wait` has returned.

        If no status was reported, the command was killed together with the supervisor's process
        that would have reported it.
        """
        status = self._reported(b"exited")
        return -signal.SIGKILL if status is None else status

    @property
    def command_ended(self) -> bool:
        return self._closed or self._reported(b"exited") is not None

    async def wait_for_command(self) -> None:
        """Wait until the command itself exits. Cancelling this leaves the tree running."""
        while not self.command_ended:
            await self._receive()

    def stop(self, deadline: float) -> None:
        """Ask for SIGTERM to the whole tree now, and for SIGKILL at `deadline` on Trio's clock."""
        if self._deadline is not None or self._closed:
            return
        self._deadline = max(deadline, trio.current_time())
        with suppress(OSError):
            # Trio's clock has an arbitrary offset, so convert to one that the supervisor shares.
            self._control.send(marshal.dumps(time.monotonic() + deadline - trio.current_time()))
        # A process in the tree may have suspended the guard, so wake it. The guard's pid cannot
        # have been reused, because `_closed` is set as soon as it has been reaped.
        with suppress(ProcessLookupError):
            os.kill(self._guard.pid, signal.SIGCONT)

    async def wait(self) -> int:
        """Wait until every process has ended. Cancelling this leaves the tree running."""
        while not self._closed:
            await self._receive()
        return self.status

    async def end(self, deadline: float) -> None:
        """`stop`, then `wait` for a bounded time. Cancellation does not interrupt it."""
        self.stop(deadline)
        if self._deadline is not None:
            with trio.CancelScope(deadline=self._deadline + _KILL_WAIT_SECONDS, shield=True):
                await self.wait()

    async def close(self, deadline: Callable[[], float]) -> None:
        """`end` the tree by `deadline()`, and leave any survivors to a background task."""
        if not self._closed:
            await self.end(deadline())
        if not self._closed:
            logger.warning(
                "Processes started by %r have not ended yet; process %d goes on killing them",
                self._program,
                self._guard.pid,
            )
            trio.lowlevel.spawn_system_task(self._reap_later)

    async def launch(self, message: bytes) -> None:
        """Send the supervisor its `Launch` message, which says what to run."""
        try:
            await trio.lowlevel.checkpoint()
            await send_all(self._control, len(message).to_bytes(8, "big") + message)
        except ConnectionError:
            pass  # The supervisor has already died, which `wait_for_start` will detect.
        except BaseException:
            # The supervisor starts nothing if its input ends before the message is complete.
            with suppress(OSError):
                self._control.shutdown(socket.SHUT_WR)
            raise

    async def wait_for_start(self) -> None:
        """Wait until the command has started, or raise `OSError` if it could not be."""
        while not self._reports and not self._closed:
            await self._receive()
        if (errno := self._reported(b"failed")) is not None:
            raise OSError(errno, os.strerror(errno), self._program)
        # The lack of a report is not a failure in itself. A fast command can kill its parent before
        # the parent has reported, and the guard then exits with status 0.
        if not self._reports and self._guard.returncode > 0:
            how = describe_exit(self._guard.returncode)
            raise OSError(f"the supervisor for {self._program!r}, run by {sys.executable}, {how}")

    def _reported(self, word: bytes) -> int | None:
        """Return the number in the report that starts with `word`, if that has arrived."""
        for line in self._reports.splitlines():
            if line.startswith(word):
                return int(line.split()[1])
        return None

    async def _receive(self) -> None:
        async with self._reading:
            if self._closed:
                return
            await trio.lowlevel.wait_readable(self._control)
            try:
                data = self._control.recv(256)
            except BlockingIOError:
                return
            except ConnectionError:
                data = b""
            self._reports += data
            if not data:
                await self._reap_guard()
                self._closed = True
                self._control.close()

    async def _reap_guard(self) -> None:
        """Reap the guard, whose exit has closed the socket.

        On a busy machine the rest of that exit can take tens of milliseconds, for which a plain
        `wait` would block the event loop. Only a system without pidfds has to accept that.
        """
        if sys.platform == "linux" and self._guard.poll() is None:
            with suppress(OSError, AttributeError):
                pidfd = os.pidfd_open(self._guard.pid)
                try:
                    await trio.lowlevel.wait_readable(pidfd)
                finally:
                    os.close(pidfd)
        self._guard.wait()

    async def _reap_later(self) -> None:
        with self._control:
            await self.wait()


def _spawn(
    program: str, cwd: Folder | None, *, stdin: int, stdout: int, stderr: int
) -> ProcessTree:
    control, theirs = socket.socketpair()
    with theirs:
        try:
            # Trio's `open_process` would need a thread, and could not be cancelled while it waits.
            # `-S` skips `site` for a faster start, `-P` keeps the working folder off `sys.path`,
            # and `-B` leaves it to this process to decide whether bytecode is written.
            arguments = [_SUPERVISOR_FOLDER, str(theirs.fileno()), str(os.getpid())]
            guard = subprocess.Popen(
                [sys.executable, "-SPBc", _BOOTSTRAP, *arguments],
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                cwd=cwd,
                env=python_environment(),
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        except BaseException:
            control.close()
            raise
    control.setblocking(False)
    return ProcessTree(program, guard, control)


def python_environment() -> dict[str, str]:
    """The few variables that another Python may need in order to start."""
    return {name: os.environ[name] for name in _INTERPRETER_VARIABLES if name in os.environ}


def require_posix(what: str) -> None:
    """Raise `ConfigError` on Windows, where a tree cannot be supervised and so has no bound."""
    if sys.platform == "win32":
        raise ConfigError(f"{what} needs Linux or macOS; on Windows, use WSL")


def describe_exit(status: int) -> str:
    """Describe a `returncode`, as in "exited with status 3" or "was killed by SIGSEGV"."""
    if status >= 0:
        return f"exited with status {status}"
    try:
        return f"was killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"was killed by signal {-status}"


def check_environment(env: Mapping[str, str], owner: str) -> None:
    """Raise `ConfigError` for a variable that no process could be given."""
    try:
        _encode_environment(env)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{owner}: {error}") from None


def _encode_arguments(argv: Sequence[str]) -> list[bytes]:
    if not argv or not argv[0]:
        raise ValueError("the command is empty")
    return [_encode(argument, "the command") for argument in argv]


def _encode_environment(env: Mapping[str, str]) -> dict[bytes, bytes]:
    encoded = {}
    for name, value in env.items():
        key = _encode(name, "an environment variable's name")
        if not key or b"=" in key:
            raise ValueError("an environment variable's name is empty or contains '='")
        encoded[key] = _encode(value, f"environment variable {name}")
    return encoded


def _encode(text: str, what: str) -> bytes:
    if not isinstance(text, str | os.PathLike):
        raise TypeError(f"{what} must be a string, not {type(text).__name__}")
    try:
        data = os.fsencode(text)
    except UnicodeEncodeError:
        raise ValueError(f"{what} is not valid Unicode text") from None
    if b"\0" in data:
        raise ValueError(f"{what} contains a NUL character")
    return data
