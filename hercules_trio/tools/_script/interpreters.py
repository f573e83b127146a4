"""Starts the program in `host.py` when a script first needs it, and connects scripts to it.

Monty's client blocks, and its workers outlive a `kill -9` of their parent. It therefore lives in a
process of its own under our supervisor, which ends the whole tree if the runtime dies. One host
serves all the scripts of an agent, so a further script costs only a worker of about 7 MB.
"""

import os
import socket
import sys
from array import array
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from importlib.util import find_spec

import msgspec
import trio
from msgspec import Struct

from ..._process.tree import open_tree, python_environment, require_posix
from ..._resource import Resource
from ..._run.script import Advance, CallResult, Calls, Ended, Sleep
from ..._types.errors import ToolError
from ..._util.errors import ConfigError, install_advice
from ..._util.lines import LineBuffer
from ..._util.log import logger
from ..._util.trio_helpers import send_all

# How many of an agent's scripts run at once. Each depth has its own count, or the scripts of
# sub-agents could wait for ever for the scripts that called them.
MAX_SCRIPTS_AT_ONCE = 64

_STDERR = 2
_encode = msgspec.json.Encoder().encode
_decode: Callable[[bytes], Calls | Sleep | Ended] = msgspec.json.Decoder(
    Calls | Sleep | Ended
).decode


class Script(Struct):
    """The first message of a script to the host."""

    code: str
    # For each function that the code names: its tool, and the parameters that have other names.
    functions: dict[str, tuple[str, dict[str, str]]]
    seed: str
    compute_seconds: float


def check_installed(error: type[Exception] = ConfigError) -> None:
    require_posix("run_script")
    if find_spec("pydantic_monty") is None:
        raise error(f"run_script needs the extra `scripts`: {install_advice('scripts')}")


class Interpreters(Resource):
    """The host of one agent's scripts. If it dies, the next script starts another."""

    _nursery: trio.Nursery
    # The socket over which each script's own socket is passed to the host, while there is a host.
    _control: trio.socket.SocketType | None = None

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[None]:
        self._sending = trio.Lock()
        self._places = defaultdict[int, trio.Semaphore](lambda: trio.Semaphore(MAX_SCRIPTS_AT_ONCE))
        async with trio.open_nursery() as self._nursery:
            yield
            self._nursery.cancel_scope.cancel()

    @asynccontextmanager
    async def running(self, script: Script, depth: int) -> AsyncIterator[Advance]:
        """Give a script an interpreter. Leaving the block kills that if it is still busy."""
        async with self._places[depth]:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                ours.setblocking(False)
                control = self._started()
                died = partial(self._forget_host, control)
                connection = _Connection(ours, _encode(script) + b"\n", died)
                try:
                    async with self._sending:
                        passed = socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [theirs.fileno()])
                        await control.sendmsg([b"s"], [passed])
                except (OSError, trio.ClosedResourceError):
                    raise died() from None
                theirs.close()
                yield connection.advance

    def _started(self) -> trio.socket.SocketType:
        """The socket can be used at once. What is sent waits in it until the host has started."""
        if self._control is None:
            ours, theirs = socket.socketpair()
            self._control = trio.socket.from_stdlib_socket(ours)
            self._nursery.start_soon(self._run_host, self._control, theirs)
        return self._control

    async def _run_host(self, ours: trio.socket.SocketType, theirs: socket.socket) -> None:
        try:
            with ours, theirs:
                command = await trio.to_thread.run_sync(_host_command)
                async with open_tree(
                    command,
                    env=python_environment(),
                    cwd="/",
                    stdin=theirs.fileno(),
                    stdout=_STDERR,
                    stderr=_STDERR,
                    grace_seconds=0.0,
                ) as tree:
                    theirs.close()
                    await tree.wait_for_command()
        except (OSError, ImportError) as error:
            logger.error("the interpreter for scripts could not be started: %s", error)
        finally:
            self._forget_host(ours)

    def _forget_host(self, control: trio.socket.SocketType) -> ToolError:
        """Have the next script start a new host. Return the error for a script of this one."""
        if self._control is control:
            self._control = None
        return ToolError("the script was stopped, because its interpreter has died")


class _Connection:
    """One script's socket to the host. Each message is a line of JSON, and has one reply."""

    def __init__(
        self, channel: socket.socket, first_line: bytes, died: Callable[[], ToolError]
    ) -> None:
        self._died = died
        self._channel, self._unsent, self._lines = channel, first_line, LineBuffer()

    async def advance(self, clock: float, results: list[CallResult]) -> Calls | Sleep | Ended:
        message, self._unsent = self._unsent + _encode((clock, results)) + b"\n", b""
        # Trio's own socket would yield twice more for each message, which adds a tenth to a call.
        with suppress(ConnectionError):
            await send_all(self._channel, message)
            while True:
                await trio.lowlevel.wait_readable(self._channel)
                if not (chunk := self._channel.recv(2**16)):
                    break
                if lines := self._lines.feed(chunk):
                    return _decode(lines[0])
        raise self._died()


def _host_command() -> list[str]:
    """`-I -S` keep every other folder out of the host's imports, such as a workspace's root."""
    from importlib.metadata import files

    programs = [it.locate() for it in files("pydantic-monty-runtime") or () if it.name == "monty"]
    client, extensions = find_spec("pydantic_monty"), find_spec("typing_extensions")
    if not (programs and client and client.origin and extensions and extensions.origin):
        raise ImportError("a part of pydantic-monty is missing, so install it again")
    folders = os.path.dirname(os.path.dirname(client.origin)), os.path.dirname(extensions.origin)
    host = os.path.join(os.path.dirname(os.path.abspath(__file__)), "host.py")
    return [sys.executable, "-ISB", host, os.path.abspath(programs[0]), *folders]
