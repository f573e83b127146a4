"""`Reports`: how the store's thread reports to Trio's thread.

A request waits for the store before every step, so waking it is much of what a store costs. Trio's
`run_sync_soon` wakes a task of Trio's own, which then wakes the request in a second pass of the
event loop. A request that listens for the reports is woken directly.
"""

import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import trio


class Reports:
    """Calls that the store's thread wants made in Trio's thread. They are made in order.

    One of the tasks that are waiting for the store listens on a socket, and makes the calls itself.
    If none is listening, they go through `run_sync_soon`.
    """

    def __init__(self) -> None:
        self._token = trio.lowlevel.current_trio_token()
        self._calls: deque[Callable[[], object]] = deque()
        self._receiver, self._sender = socket.socketpair()
        self._receiver.setblocking(False)
        self._sender.setblocking(False)
        self._is_listening = self._is_closed = False

    def put(self, call: Callable[[], object]) -> None:
        """Have `call` made in Trio's thread. This is called in the store's thread."""
        # We add the call and then read the flag, while `listen` clears the flag and then makes the
        # calls. So a listener that is just leaving either makes this call or is seen to have left.
        self._calls.append(call)
        if self._is_listening:
            self.interrupt()
        else:
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._make_calls)

    def close(self, then: Callable[[], object]) -> None:
        """Make the remaining calls and then call `then`. The store's thread does this last."""

        def in_trio() -> None:
            self._is_closed = True
            trio.lowlevel.notify_closing(self._receiver)
            self._close_sockets()
            self._make_calls()
            then()

        try:
            self._token.run_sync_soon(in_trio)
        except trio.RunFinishedError:
            self._close_sockets()

    def needs_a_listener(self) -> bool:
        return not (self._is_listening or self._is_closed)

    async def listen(self) -> None:
        """Wait for some calls and make them. This may return without having made any."""
        self._is_listening = True
        try:
            await trio.lowlevel.wait_readable(self._receiver)
            self._receiver.recv(256)
        except (trio.ClosedResourceError, OSError):
            pass
        finally:
            self._is_listening = False
            self._make_calls()

    def interrupt(self) -> None:
        """Make `listen` return."""
        if self._is_listening and not self._is_closed:
            try:  # noqa: SIM105 (`suppress` costs time in every commit)
                self._sender.send(b"\0")
            except BlockingIOError:
                pass

    @trio.lowlevel.enable_ki_protection
    def _make_calls(self) -> None:
        while self._calls:
            self._calls.popleft()()

    def _close_sockets(self) -> None:
        self._receiver.close()
        self._sender.close()
