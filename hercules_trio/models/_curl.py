"""Runs libcurl's transfers on Trio's event loop.

libcurl does the HTTP, TLS, proxies and connection pooling, and never blocks. Through callbacks it
says which sockets to watch and when its next timer is due, and `Multi` calls it back at those
moments. Each POST is a `Transfer`, from which the task that made it receives the reply's bytes.

A model streams a few characters at a time, and waking up for each piece costs more than reading it.
A transfer may therefore ask to be *polled*. Its socket is then not watched, but read on a timer
that all polled sockets share, so that one wake-up serves every stream.

Ctrl-C inside a callback would make libcurl abort every transfer, so each method that calls libcurl
is protected from `KeyboardInterrupt`.
"""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import NamedTuple

import pycurl
import trio
from trio.lowlevel import enable_ki_protection

from .._resource import Resource

# No streamed text may be more than 25 ms late. This leaves the rest for handling it.
POLL_SECONDS = 0.018
# A socket that has been silent for this many polls is watched again.
_MOST_SILENT_POLLS = 10
# A transfer stops reading from its socket while this many bytes wait to be received.
_MOST_BUFFERED = 2**20
# Above this many connections, libcurl closes each one after its transfer.
_MOST_CONNECTIONS = 4096
# How long closing waits for a name lookup that is still running.
_CLOSE_SECONDS = 0.05

_WAITS: dict[int, Callable[[int], Awaitable[None]]] = {
    pycurl.CSELECT_IN: trio.lowlevel.wait_readable,
    pycurl.CSELECT_OUT: trio.lowlevel.wait_writable,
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
        # Each socket that libcurl waits on is either watched by tasks or polled.
        self._watchers: dict[int, list[_Watcher]] = {}
        self._polled: dict[int, Transfer] = {}
        self._now = trio.lowlevel.current_clock().current_time
        self._timer_at = self._poll_at = math.inf
        self._alarm = trio.CancelScope()
        try:
            async with trio.open_nursery() as self._nursery:
                self._nursery.start_soon(self._keep_time)
                yield
                self._nursery.cancel_scope.cancel()
        finally:
            await self._close()

    async def _close(self) -> None:
        self._handle.setopt(pycurl.M_SOCKETFUNCTION, None)
        self._handle.setopt(pycurl.M_TIMERFUNCTION, None)
        for transfer in list(self._transfers.values()):
            transfer.end(TransferFailure("the model was closed", pycurl.E_RECV_ERROR))
            self.remove(transfer)
        # libcurl waits for the threads in which it looks up names, and a lookup can hang.
        with trio.move_on_after(_CLOSE_SECONDS, shield=True):
            limiter = trio.CapacityLimiter(1)
            await trio.to_thread.run_sync(
                self._handle.close, abandon_on_cancel=True, limiter=limiter
            )

    @enable_ki_protection
    def add(self, transfer: Transfer) -> None:
        """Start a transfer. On a reused connection, this already sends the request."""
        self._transfers[transfer.handle] = transfer
        self._handle.add_handle(transfer.handle)
        self._run_timer()

    @enable_ki_protection
    def remove(self, transfer: Transfer) -> None:
        """Forget a transfer. If it has not ended, this closes its connection."""
        if self._transfers.pop(transfer.handle, None):
            self._handle.remove_handle(transfer.handle)
            self._set_alarm()

    @enable_ki_protection
    def unpause(self, transfer: Transfer) -> None:
        transfer.handle.unpause()
        self._set_alarm()

    def poll(self, transfer: Transfer) -> None:
        """Stop watching a transfer's socket, and read it on the shared timer."""
        # An old libcurl reports no socket during a transfer, which then simply stays watched.
        socket = transfer.handle.getinfo(pycurl.ACTIVESOCKET)
        if [watcher.event for watcher in self._watchers.get(socket, ())] == [pycurl.CSELECT_IN]:
            self._watch(socket, 0)
            self._polled[socket], transfer.polled_socket = transfer, socket
            self._poll_at = min(self._poll_at, self._now() + POLL_SECONDS)
            self._set_alarm()

    def stop_polling(self, socket: int) -> None:
        self._watch(socket, pycurl.CSELECT_IN)

    def _on_socket(self, wanted: int, socket: int, multi: object, data: object) -> None:
        self._watch(socket, 0 if wanted == pycurl.POLL_REMOVE else wanted)

    def _on_timer(self, milliseconds: int) -> None:
        self._timer_at = math.inf if milliseconds < 0 else self._now() + milliseconds / 1000

    def _watch(self, socket: int, events: int) -> None:
        """Watch `socket` for just these events. Afterwards libcurl may close it at once."""
        if transfer := self._polled.pop(socket, None):
            transfer.polled_socket = None
        for watcher in self._watchers.pop(socket, ()):
            watcher.stop()
        if events:
            watchers = self._watchers[socket] = [_Watcher(it) for it in _WAITS if it & events]
            for watcher in watchers:
                self._nursery.start_soon(watcher.run, socket, self._act, name="libcurl socket")

    async def _keep_time(self) -> None:
        while True:
            with trio.CancelScope(deadline=min(self._timer_at, self._poll_at)) as self._alarm:
                await trio.sleep_forever()
            if self._timer_at <= self._now():
                self._run_timer()
            if self._poll_at <= self._now():
                self._poll_all()

    def _set_alarm(self) -> None:
        """Wake `_keep_time` sooner if need be. To wake it too soon does no harm."""
        if (due := min(self._timer_at, self._poll_at)) < self._alarm.deadline:
            self._alarm.deadline = due

    def _run_timer(self) -> None:
        self._timer_at = math.inf
        self._act(pycurl.SOCKET_TIMEOUT, 0)

    @enable_ki_protection
    def _poll_all(self) -> None:
        began = self._now()
        for socket, transfer in list(self._polled.items()):
            transfer.silent_polls += 1
            if transfer.silent_polls <= _MOST_SILENT_POLLS:
                self._handle.socket_action(socket, pycurl.CSELECT_IN)
            elif transfer.polled_socket == socket:
                self.stop_polling(socket)
        self._end_transfers()
        self._poll_at = began + POLL_SECONDS if self._polled else math.inf

    @enable_ki_protection
    def _act(self, socket: int, event: int) -> None:
        """Let libcurl do whatever it can without blocking."""
        self._handle.socket_action(socket, event)
        self._end_transfers()
        self._set_alarm()

    def _end_transfers(self) -> None:
        _, succeeded, failed = self._handle.info_read()
        for handle in succeeded:
            self._transfers[handle].end(None)
        for handle, code, message in failed:
            problem, errno = message or pycurl.easy_strerror(code), handle.getinfo(pycurl.OS_ERRNO)
            self._transfers[handle].end(TransferFailure(problem, code, errno))


class _Watcher:
    """Calls libcurl whenever one socket is ready for reading, or else for writing."""

    def __init__(self, event: int) -> None:
        self.event = event
        self._scope = trio.CancelScope()

    def stop(self) -> None:
        self._scope.cancel()

    async def run(self, socket: int, act: Callable[[int, int], None]) -> None:
        # A stopped watcher must not touch its socket, which may have been closed or reused.
        with self._scope as scope:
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
        self.has_ended = False
        self.failure: TransferFailure | None = None
        # `Multi` owns these two.
        self.polled_socket: int | None = None
        self.silent_polls = 0

        self._multi, self._most_attempts = multi, most_attempts
        self._header_lines: list[bytes] = []
        self._buffer = bytearray()
        self._is_paused = False
        self._receiver = trio.lowlevel.ParkingLot()
        self.handle = handle = pycurl.Curl()
        for option, value in options.items():
            handle.setopt(option, value)
        handle.setopt(pycurl.PREREQFUNCTION, self._before_sending)
        handle.setopt(pycurl.HEADERFUNCTION, self._header_lines.append)
        handle.setopt(pycurl.WRITEFUNCTION, self._on_body)

    def __enter__(self) -> Transfer:
        self._multi.add(self)
        return self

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

    async def receive(self, *, by_polling: bool) -> bytes:
        """Return the next bytes of the body, or `b""` once the transfer has ended or failed.

        With `by_polling`, the bytes may be up to `POLL_SECONDS` late.
        """
        if self._buffer or self.has_ended:
            await trio.lowlevel.checkpoint()
        else:
            if by_polling and self.polled_socket is None:
                self._multi.poll(self)
            elif not by_polling and self.polled_socket is not None:
                self._multi.stop_polling(self.polled_socket)
            await self._receiver.park()
        chunk = bytes(self._buffer)
        self._buffer.clear()
        if self._is_paused and not self.has_ended:
            self._is_paused = False
            self._multi.unpause(self)
        return chunk

    def end(self, failure: TransferFailure | None) -> None:
        self.has_ended, self.failure = True, failure
        self._receiver.unpark()

    def _before_sending(self, *addresses: object) -> int:
        self.attempts += 1
        return pycurl.PREREQFUNC_ABORT if self.attempts > self._most_attempts else 0

    def _on_body(self, data: bytes) -> int | None:
        if len(self._buffer) >= _MOST_BUFFERED:
            self._is_paused = True
            return pycurl.WRITEFUNC_PAUSE
        if data and not self._buffer:
            self.silent_polls = 0
            self._receiver.unpark()
        self._buffer += data
        return None
