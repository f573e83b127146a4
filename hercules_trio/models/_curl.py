"""Runs libcurl's transfers on Trio's event loop.

libcurl does the HTTP, TLS, proxies and connection pooling, and never blocks. Through callbacks it
says which sockets to watch and when its next timer is due, and `Multi` calls it back at those
moments. Each POST is a `Transfer`, from which the task that made it receives the reply's bytes.

Waking up and switching tasks cost more than reading a reply does. So a socket is watched in the
cheapest of three ways that suits it:

- While libcurl looks up a name, connects or uploads, a `_Watcher` task waits on the socket.
- Once only the reply is awaited, the transfer *claims* the socket, and its own task waits on it.
- In the middle of a stream, a claimed socket is *polled* on a timer that all streams share.

Ctrl-C inside a callback would make libcurl abort every transfer, so each method that calls libcurl
is protected from `KeyboardInterrupt`.
"""

from __future__ import annotations

import contextvars
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import NamedTuple

import pycurl
import trio
from trio.lowlevel import enable_ki_protection

from .._resource import Resource

# No streamed text may be more than 25 ms late. This leaves the rest for handling it.
_POLL_SECONDS = 0.019
# A socket that has been silent for this many polls is waited on again.
_MOST_SILENT_POLLS = 5
# A transfer stops reading from its socket while this many bytes wait to be received.
_MOST_BUFFERED = 2**20
# Above this many connections, libcurl closes each one after its transfer.
_MOST_CONNECTIONS = 4096
# How long closing waits for a name lookup that is still running.
_CLOSE_SECONDS = 0.05

_READ, _WRITE = pycurl.CSELECT_IN, pycurl.CSELECT_OUT
_WAITS: dict[int, Callable[[int], Awaitable[None]]] = {
    _READ: trio.lowlevel.wait_readable,
    _WRITE: trio.lowlevel.wait_writable,
}
_shared = trio.lowlevel.RunVar["Multi | None"]("hercules_trio.curl", default=None)


class TransferFailure(NamedTuple):
    """Why a transfer failed. `code` is libcurl's, and `errno` is the system's or else zero."""

    message: str
    code: int
    errno: int = 0


class Multi(Resource):
    """A libcurl multi handle, which owns the connections and the loaded certificates."""

    @staticmethod
    def shared() -> Multi:
        """Return the `Multi` that all the models of this Trio run use."""
        if (multi := _shared.get()) is None:
            _shared.set(multi := Multi())
        return multi

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[None]:
        self._handle = pycurl.CurlMulti()
        self._handle.setopt(pycurl.M_MAXCONNECTS, _MOST_CONNECTIONS)
        self._handle.setopt(pycurl.M_SOCKETFUNCTION, self._on_socket)
        self._handle.setopt(pycurl.M_TIMERFUNCTION, self._on_timer)
        self._transfers: dict[pycurl.Curl, Transfer] = {}
        # Each socket that libcurl waits on is in one of these three. The first holds the events
        # that it has only just asked for.
        self._requested: dict[int, int] = {}
        self._watchers: dict[int, list[_Watcher]] = {}
        self._claimed: dict[int, Transfer] = {}
        self.polled: dict[Transfer, None] = {}
        self._now = trio.lowlevel.current_clock().current_time
        self._timer_at = self._poll_at = self._alarm_at = math.inf
        self._alarm = trio.CancelScope()
        try:
            async with trio.open_nursery() as self._nursery:
                self._nursery.start_soon(self._keep_time)
                yield
                for transfer in list(self._transfers.values()):
                    transfer.end(TransferFailure("the model was closed", pycurl.E_RECV_ERROR))
                    self.remove(transfer)
                self._nursery.cancel_scope.cancel()
        finally:
            self._handle.setopt(pycurl.M_SOCKETFUNCTION, None)
            self._handle.setopt(pycurl.M_TIMERFUNCTION, None)
            # libcurl waits for the threads in which it looks up names, and a lookup can hang.
            with trio.move_on_after(_CLOSE_SECONDS, shield=True):
                await trio.to_thread.run_sync(
                    self._handle.close, abandon_on_cancel=True, limiter=trio.CapacityLimiter(1)
                )

    @enable_ki_protection
    def add(self, transfer: Transfer) -> None:
        """Start a transfer. On a reused connection, this already sends the request."""
        self._transfers[transfer.handle] = transfer
        self._handle.add_handle(transfer.handle)
        self._timer_at = math.inf
        self._handle.socket_action(pycurl.SOCKET_TIMEOUT, 0)
        self.claim(transfer)
        self._follow_up()

    @enable_ki_protection
    def remove(self, transfer: Transfer) -> None:
        """Forget a transfer. If it has not ended, this closes its connection."""
        if self._transfers.pop(transfer.handle, None):
            self._handle.remove_handle(transfer.handle)
            if (socket := transfer.socket) is not None:
                # libcurl still waits on the socket, so it has passed it to another transfer.
                self._on_socket(_READ, socket)
            self._follow_up()

    @enable_ki_protection
    def unpause(self, transfer: Transfer) -> None:
        transfer.handle.unpause()
        self._follow_up()

    @enable_ki_protection
    def act(self, socket: int, event: int) -> None:
        """Let libcurl do whatever it can without blocking."""
        self._handle.socket_action(socket, event)
        self._follow_up()

    def claim(self, transfer: Transfer) -> None:
        """Hand a transfer its socket, if libcurl waits only to read the reply from it."""
        if not transfer.attempts:
            return
        # An old libcurl reports no socket during a transfer, which then keeps its watcher.
        socket = transfer.handle.getinfo(pycurl.ACTIVESOCKET)
        watched = sum(watcher.event for watcher in self._watchers.get(socket, ()))
        if self._requested.get(socket, watched) == _READ:
            self._forget(socket)
            self._claimed[socket], transfer.socket = transfer, socket

    def poll(self, transfer: Transfer) -> None:
        """Read a transfer's socket on the shared timer, until the transfer leaves `polled`."""
        self.polled[transfer] = None
        self._poll_at = min(self._poll_at, self._now() + _POLL_SECONDS)
        self._set_alarm()

    def _on_socket(self, events: int, socket: int, *unused: object) -> None:
        self._forget(socket)
        if events != pycurl.POLL_REMOVE:
            self._requested[socket] = events

    def _on_timer(self, milliseconds: int) -> None:
        self._timer_at = math.inf if milliseconds < 0 else self._now() + milliseconds / 1000

    def _forget(self, socket: int) -> None:
        """Stop all waiting on a socket, which libcurl may be about to close."""
        self._requested.pop(socket, None)
        for watcher in self._watchers.pop(socket, ()):
            watcher.scope.cancel()
        if transfer := self._claimed.pop(socket, None):
            transfer.wake()
            transfer.socket = None

    def _follow_up(self) -> None:
        """Act on what libcurl has asked for or reported in its last call."""
        while self._requested:
            socket, events = self._requested.popitem()
            watchers = self._watchers[socket] = [_Watcher(it) for it in _WAITS if it & events]
            for watcher in watchers:
                self._nursery.start_soon(watcher.run, socket, self.act, name="libcurl socket")
        _, succeeded, failed = self._handle.info_read()
        for handle in succeeded:
            self._transfers[handle].end(None)
        for handle, code, message in failed:
            problem, errno = message or pycurl.easy_strerror(code), handle.getinfo(pycurl.OS_ERRNO)
            self._transfers[handle].end(TransferFailure(problem, code, errno))
        self._set_alarm()

    def _set_alarm(self) -> None:
        """Wake `_keep_time` sooner if need be. To wake it too soon does no harm."""
        if (due := min(self._timer_at, self._poll_at)) < self._alarm_at:
            self._alarm.deadline = self._alarm_at = due

    @enable_ki_protection
    async def _keep_time(self) -> None:
        while True:
            self._alarm_at = min(self._timer_at, self._poll_at)
            with trio.CancelScope(deadline=self._alarm_at) as self._alarm:
                await trio.sleep_forever()
            if self._timer_at <= (now := self._now()):
                self._timer_at = math.inf
                self.act(pycurl.SOCKET_TIMEOUT, 0)
            if self._poll_at <= now:
                # Every socket is read before any text is handed on. libcurl releases the GIL, and
                # a thread that the first event has woken would take it at each call.
                for transfer in list(self.polled):
                    if transfer.socket is not None:
                        self._handle.socket_action(transfer.socket, _READ)
                self._follow_up()
                for transfer in list(self.polled):
                    transfer.after_poll()
                self._poll_at = now + _POLL_SECONDS if self.polled else math.inf


class _Watcher:
    """Calls libcurl whenever one socket is ready for reading, or else for writing."""

    def __init__(self, event: int) -> None:
        self.event = event
        self.scope = trio.CancelScope()

    async def run(self, socket: int, act: Callable[[int, int], None]) -> None:
        # Once cancelled it must not touch the socket, which may have been closed or reused.
        with self.scope as scope:
            while not scope.cancel_called:
                await _WAITS[self.event](socket)
                if not scope.cancel_called:
                    act(socket, self.event)


class Transfer:
    """One HTTP exchange, which lasts for a `with` block.

    If a reused connection turns out to be closed, libcurl sends the request again by itself. The
    server may have received the first attempt, so `most_attempts` limits that.
    """

    def __init__(self, multi: Multi, options: Mapping[int, object], most_attempts: int) -> None:
        # How often libcurl has had a connection and been about to send the request.
        self.attempts = 0
        self.failure: TransferFailure | None = None
        # `Multi` sets this while the transfer has claimed its socket.
        self.socket: int | None = None

        self._multi, self._most_attempts = multi, most_attempts
        self._header_lines: list[bytes] = []
        self._buffer = bytearray()
        self._has_ended = self._is_paused = False
        # The task waits either on its socket or in the parking lot.
        self._is_on_socket = False
        self._parked = trio.lowlevel.ParkingLot()
        # These are set while the socket is polled.
        self._consume: Callable[[bytearray], bool] | None = None
        self._silent_polls = 0
        self._error: BaseException | None = None

        self.handle = handle = pycurl.Curl()
        for option, value in options.items():
            handle.setopt(option, value)
        handle.setopt(pycurl.PREREQFUNCTION, self._before_sending)
        handle.setopt(pycurl.HEADERFUNCTION, self._header_lines.append)
        handle.setopt(pycurl.WRITEFUNCTION, self._on_body)

    def __enter__(self) -> Transfer:
        self._multi.add(self)
        return self

    @enable_ki_protection
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._multi.remove(self)
        self.handle.close()

    def status(self) -> int:
        """The status of the reply, or zero if there is none yet."""
        status: int = self.handle.getinfo(pycurl.RESPONSE_CODE)
        return status if status >= 200 else 0

    def headers(self) -> dict[str, str]:
        """The headers that have arrived, with their names in lower case."""
        headers: dict[str, str] = {}
        for line in self._header_lines:
            name, colon, value = line.decode("latin-1").partition(":")
            # A proxy's headers, or those of a 1xx reply, may have come first.
            if name.startswith("HTTP/"):
                headers.clear()
            elif colon:
                headers[name.lower()] = value.strip()
        return headers

    @enable_ki_protection
    async def receive(self) -> bytes:
        """Return the next bytes of the body, or `b""` once the transfer has ended or failed."""
        if self._buffer:
            await trio.lowlevel.checkpoint()
        while not (self._buffer or self._has_ended):
            if self.socket is None:
                self._multi.claim(self)
            if (socket := self.socket) is None:
                await self._parked.park()
                continue
            self._is_on_socket = True
            try:
                await trio.lowlevel.wait_readable(socket)
            except trio.ClosedResourceError:
                continue  # This is how `wake` interrupts the wait.
            finally:
                self._is_on_socket = False
            if self.socket == socket:
                self._multi.act(socket, _READ)
        chunk = bytes(self._buffer)
        self._buffer.clear()
        if self._is_paused and not self._has_ended:
            self._is_paused = False
            self._multi.unpause(self)
        return chunk

    async def poll(self, consume: Callable[[bytearray], bool]) -> None:
        """Poll the socket, and call `consume` with the buffer whenever that holds new bytes.

        `consume` takes what it wants out of the buffer, and returns whether to go on. It is called
        from the timer's task, which saves waking this one, but with this task's context variables.
        Whatever it raises is raised here. This also returns if the stream falls silent or ends.
        """
        if self.socket is None:
            self._multi.claim(self)
        if self.socket is None or self._buffer or self._has_ended:
            return
        context = contextvars.copy_context()
        self._consume, self._silent_polls = lambda buffer: context.run(consume, buffer), 0
        self._multi.poll(self)
        try:
            await self._parked.park()
            if self._error:
                raise self._error
        finally:
            self._multi.polled.pop(self, None)
            self._consume = self._error = None

    def after_poll(self) -> None:
        self._silent_polls = 0 if self._buffer else self._silent_polls + 1
        try:
            goes_on = not self._buffer or (self._consume and self._consume(self._buffer))
        except BaseException as error:
            self._error, goes_on = error, False
        if not goes_on or self._silent_polls > _MOST_SILENT_POLLS:
            self.wake()

    def wake(self) -> None:
        """End the wait of the transfer's task, and with it any polling."""
        if self._is_on_socket and self.socket is not None:
            self._is_on_socket = False
            trio.lowlevel.notify_closing(self.socket)
        elif self._parked:
            self._multi.polled.pop(self, None)
            self._parked.unpark()

    def end(self, failure: TransferFailure | None) -> None:
        self._has_ended, self.failure = True, failure
        self.wake()

    def _before_sending(self, *addresses: object) -> int:
        self.attempts += 1
        is_allowed = self.attempts <= self._most_attempts
        return pycurl.PREREQFUNC_OK if is_allowed else pycurl.PREREQFUNC_ABORT

    def _on_body(self, data: bytes) -> int | None:
        if len(self._buffer) >= _MOST_BUFFERED:
            self._is_paused = True
            return pycurl.WRITEFUNC_PAUSE
        if not (self._buffer or self._consume):
            self.wake()
        self._buffer += data
        return None
