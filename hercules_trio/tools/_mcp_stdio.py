"""The stdio transport, over a supervised process.

The SDK's own takes seconds to end a server, misses detached descendants, and leaves the server
running if the runtime is killed.
"""

import os
import shutil
import sys
import sysconfig
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, suppress
from typing import Any

import anyio
import trio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp import StdioServerParameters, stdio_client
from mcp.shared.message import SessionMessage

from .._data.secrets import redact, without_secrets
from .._data.text import printable
from .._process.command import Capture
from .._process.tree import Tree, describe_exit, open_tree
from ._mcp_lines import TOO_LARGE, MessageReader, Unmatched
from ._mcp_link import Handshake

_STDERR_BYTES = 2000


class Stdio:
    # A server on the Python SDK of 1.9 or older may die of an unknown method, or hang.
    handshake: Handshake = "legacy"

    def __init__(
        self, command: list[str], env: dict[str, str], cwd: str | None, grace: float
    ) -> None:
        self._env = without_secrets(os.environ) | env
        self._argv = [_find(command[0], self._env), *command[1:]]
        self._cwd = cwd
        self._grace = grace
        self._cause: str | None = None
        self._last_words = ""

    def open(self, on_end: Callable[[], None]) -> AbstractAsyncContextManager[Any]:
        if sys.platform == "win32":
            program, *args = self._argv
            server = StdioServerParameters(command=program, args=args, env=self._env, cwd=self._cwd)
            return stdio_client(server)
        return self._supervised(on_end)

    def has_session(self) -> bool:
        return False

    def explain(self, failure: str) -> str:
        words = printable(redact(self._last_words)).strip()
        return (self._cause or failure) + (f". It printed:\n{words}" if words else "")

    @asynccontextmanager
    async def _supervised(self, on_end: Callable[[], None]) -> AsyncIterator[Any]:
        with ExitStack() as ours, ExitStack() as theirs:
            errors = Capture(_STDERR_BYTES)
            ours.callback(errors.close)
            ours.callback(self._keep_last_words, errors)
            their_stdin, stdin = _pipe(ours, theirs, reading=False)
            their_stdout, stdout = _pipe(ours, theirs, reading=True)
            deliver, incoming = anyio.create_memory_object_stream[SessionMessage]()
            outgoing, unsent = anyio.create_memory_object_stream[SessionMessage]()
            for end in (deliver, incoming, outgoing, unsent):
                ours.enter_context(end)
            async with (
                open_tree(
                    self._argv,
                    env=self._env,
                    cwd=self._cwd,
                    stdin=their_stdin,
                    stdout=their_stdout,
                    stderr=errors.write_end,
                    grace_seconds=self._grace,
                ) as tree,
                trio.open_nursery() as nursery,
            ):
                theirs.close()
                nursery.start_soon(errors.pump)
                nursery.start_soon(_write, unsent, stdin)
                nursery.start_soon(self._read, stdout, deliver, tree, on_end)
                yield incoming, outgoing
                # The protocol asks a server to exit when its input closes. It gets the first half
                # of the grace to do that, before any signal is sent.
                deadline = trio.current_time() + self._grace
                stdin.close()
                with trio.move_on_after(self._grace / 2):
                    await tree.wait_for_command()
                await tree.end(deadline)
                nursery.cancel_scope.cancel()

    def _keep_last_words(self, errors: Capture) -> None:
        errors.drain()
        self._last_words = errors.text()

    async def _read(
        self,
        stdout: "trio.lowlevel.FdStream",
        deliver: MemoryObjectSendStream[SessionMessage],
        tree: Tree,
        on_end: Callable[[], None],
    ) -> None:
        reader = MessageReader()
        try:
            while chunk := await stdout.receive_some():
                for message in reader.feed(chunk):
                    with suppress(anyio.BrokenResourceError):  # The session has closed.
                        await deliver.send(SessionMessage(message))
        except Unmatched:
            self._cause = f"it sent {TOO_LARGE}"
        else:
            on_end()
            self._cause = "it closed its output"
            with trio.move_on_after(1):
                await tree.wait_for_command()
                self._cause = f"it {describe_exit(tree.status)}"
        on_end()
        deliver.close()


async def _write(
    unsent: MemoryObjectReceiveStream[SessionMessage], stdin: "trio.lowlevel.FdStream"
) -> None:
    async for item in unsent:
        line = item.message.model_dump_json(by_alias=True, exclude_unset=True) + "\n"
        # If the server has died, the reading task reports that, since it learns the exit status.
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            await stdin.send_all(line.encode())


def _pipe(
    ours: ExitStack, theirs: ExitStack, *, reading: bool
) -> tuple[int, "trio.lowlevel.FdStream"]:
    read_end, write_end = os.pipe()
    near, far = (read_end, write_end) if reading else (write_end, read_end)
    theirs.callback(os.close, far)
    stream = trio.lowlevel.FdStream(near)
    ours.callback(stream.close)
    return far, stream


def _find(program: str, env: dict[str, str]) -> str:
    """Also look where pip puts programs, for a virtual environment that is not activated."""
    if os.path.dirname(program) or shutil.which(program, path=env.get("PATH")):
        return program
    return shutil.which(program, path=sysconfig.get_path("scripts")) or program
