"""Runs libcurl's transfers on Trio's event loop.

libcurl does the HTTP, TLS, proxies and connection pooling, and never waits for the network. Through
callbacks it says which sockets to watch and when its next timer is due, and `Multi` calls it back
at those moments. Each POST is a `Transfer`, from which a task receives the reply's bytes.

Waking up and switching tasks cost more than reading a reply does. So a socket is watched in the
cheapest of three ways that suits it:

- While libcurl looks up a name, connects or uploads, a `_Watcher` task waits on the socket.
- Once only the reply is awaited, the transfer *claims* the socket, and its own task waits on it.
- In the middle of a stream, a claimed socket is *polled* on a timer that a host's streams share.

Ctrl-C inside one of libcurl's callbacks or one of these tasks would end every transfer, so they are
protected from `KeyboardInterrupt`.
"""

from __future__ import annotations

import contextvars
import math
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

import pycurl
import trio
from trio.lowlevel import enable_ki_protection

from .._resource import Resource
from .._util.errors import ConfigError

# No streamed text may be more than 25 ms late. This leaves the rest for handling it.
_POLL_SECONDS = 0.018
# A socket that has been silent for this many polls is waited on again.
_MOST_SILENT_POLLS = 5
# A transfer stops reading from its socket while this many bytes wait to be received.
# Each chunk counts for more than its size, because a flood of tiny ones would hold up the loop.
_MOST_BUFFERED, _CHUNK_OVERHEAD = 2**20, 256
_MOST_IDLE_CONNECTIONS = 256
# How long closing waits for a name lookup that is still running.
_CLOSE_SECONDS = 0.05

_BLANK_LINES = ([b"\r\n"], [b"\n"])
_READ, _WRITE = pycurl.CSELECT_IN, pycurl.CSELECT_OUT
_WAITS: dict[int, Callable[[int], Awaitable[None]]] = {
    _READ: trio.lowlevel.wait_readable,
    _WRITE: trio.lowlevel.wait_writable,
}
_shared: WeakValueDictionary[Hashable, Multi] = WeakValueDictionary()


class TransferFailure(NamedTuple):
    """Why a transfer failed. `code` is libcurl's, and `errno` is the system's or else zero."""

    message: str
    code: int
    errno: int = 0


_CLOSED = TransferFailure("the model was closed", pycurl.E_SEND_ERROR)


class Multi(Resource):
    """A libcurl multi handle, which owns the connections and the loaded certificates."""

    _takes_transfers = False

    @staticmethod
    def shared(key: Hashable) -> Multi:
        """Return the `Multi` for `key` in this Trio run.

        Models with the same key share connections, certificates and the polling timer. A handle
        caches one set of certificates and has a limited number of threads for looking up names, so
        the key should differ for another host or other certificates.
        """
        return _shared.setdefault((trio.lowlevel.current_trio_token(), key), Multi())

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[None]:
        try:
            self._handle = pycurl.CurlMulti()
        except pycurl.error:
            raise ConfigError("libcurl cannot start: raise the limit on open files") from None
        self._handle.setopt(pycurl.M_SOCKETFUNCTION, self._on_socket)
        self._handle.setopt(pycurl.M_TIMERFUNCTION, self._on_timer)
        self._transfers: dict[pycurl.Curl, Transfer] = {}
        # Each socket that libcurl waits on is in one of these three. The first holds the events
        # that it has asked for and that nothing is watching yet.
        self._requested: dict[int, int] = {}
        self._watchers: dict[int, list[_Watcher]] = {}
        self._claimed: dict[int, Transfer] = {}
        # This is an ordered set.
        self.polled: dict[Transfer, None] = {}
        self._now = trio.lowlevel.current_clock().current_time
        self._timer_at = self._poll_at = self._alarm_at = math.inf
        self._alarm = trio.CancelScope()
        try:
            async with trio.open_nursery() as self._nursery:
                self._nursery.start_soon(self._keep_time)
                self._takes_transfers = True
                try:
                    yield
                finally:
                    # The handle is closed in another thread, so nothing may use it from now on.
                    self._takes_transfers = False
                    for transfer in list(self._transfers.values()):
                        transfer.end(_CLOSED)
                        self.remove(transfer)
                self._nursery.cancel_scope.cancel()
        finally:
            await _close(self._handle)

    @enable_ki_protection
    def add(self, transfer: Transfer) -> None:
        """Start a transfer. On a reused connection, this already sends the request."""
        if not self._takes_transfers:
            return transfer.end(_CLOSED)
        self._transfers[transfer.handle] = transfer
        self._limit_connections()
        self._handle.add_handle(transfer.handle)
        self._timer_at = math.inf
        self._handle.socket_action(pycurl.SOCKET_TIMEOUT, 0)
        self.claim(transfer)
        self._follow_up()

    @enable_ki_protection
    def remove(self, transfer: Transfer) -> None:
        """Forget a transfer. If it has not ended, this closes its connection."""
        if self._transfers.pop(transfer.handle, None):
            self._limit_connections()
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
        if not transfer.was_sent:
            return
        # An old libcurl reports no socket during a transfer, which then keeps its watcher.
        socket = transfer.handle.getinfo(pycurl.ACTIVESOCKET)
        events = self._requested.get(socket)
        if (events or sum(watcher.event for watcher in self._watchers.get(socket, ()))) == _READ:
            self._forget(socket)
            self._claimed[socket], transfer.socket = transfer, socket

    def poll(self, transfer: Transfer) -> None:
        """Read a transfer's socket on the shared timer, until the transfer leaves `polled`."""
        self.polled[transfer] = None
        self._poll_at = min(self._poll_at, self._now() + _POLL_SECONDS)
        self._set_alarm()

    def _limit_connections(self) -> None:
        """libcurl's limit counts busy connections too, so it has to follow their number."""
        self._handle.setopt(pycurl.M_MAXCONNECTS, len(self._transfers) + _MOST_IDLE_CONNECTIONS)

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
        # Whenever it has work, libcurl asks for the socket on which name lookups report. That
        # needs no watcher for as long as every transfer is only waiting for its reply.
        while self._requested and not 0 < len(self._transfers) == len(self._claimed):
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


async def _close(handle: pycurl.CurlMulti) -> None:
    """Close a multi handle in a thread, because libcurl waits for any name lookup that hangs.

    The thread is not one of Trio's, which would stay idle for ten seconds after the agent closed.
    """
    handle.setopt(pycurl.M_SOCKETFUNCTION, None)
    handle.setopt(pycurl.M_TIMERFUNCTION, None)
    closed, token = trio.Event(), trio.lowlevel.current_trio_token()

    def close() -> None:
        handle.close()
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(closed.set)

    threading.Thread(target=close, name="hercules-trio libcurl", daemon=True).start()
    with trio.move_on_after(_CLOSE_SECONDS, shield=True):
        await closed.wait()


class _Watcher:
    """Calls libcurl whenever one socket is ready for reading, or else for writing."""

    def __init__(self, event: int) -> None:
        self.event = event
        self.scope = trio.CancelScope()

    @enable_ki_protection
    async def run(self, socket: int, act: Callable[[int, int], None]) -> None:
        # Once cancelled it must not touch the socket, which may have been closed or reused.
        with self.scope as scope:
            while not scope.cancel_called:
                await _WAITS[self.event](socket)
                if not scope.cancel_called:
                    act(socket, self.event)


class Transfer:
    """One HTTP exchange, which lasts for a `with` block.

    If a reused connection turns out to be closed, libcurl would send the request again by itself.
    The server may have received and billed the first attempt, so the transfer fails instead.
    """

    def __init__(self, multi: Multi, options: Mapping[int, object]) -> None:
        # Whether libcurl has had a connection, and whether it has then tried to start again.
        self.was_sent = self.is_stale = False
        self.failure: TransferFailure | None = None
        # `Multi` sets this while the transfer has claimed its socket.
        self.socket: int | None = None

        self._multi = multi
        self._header_lines: list[bytes] = []
        self._buffer = bytearray()
        self._buffered_chunks = 0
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
        handle.setopt(pycurl.SOCKOPTFUNCTION, self._refuse_if_sent)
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
        """The status of the reply, or zero until all of its headers have arrived."""
        status: int = self.handle.getinfo(pycurl.RESPONSE_CODE)
        has_headers = self._buffered_chunks or self._header_lines[-1:] in _BLANK_LINES
        return status if status >= 200 and has_headers else 0

    def headers(self) -> dict[str, str]:
        """The reply's headers with their names in lower case, or none until it has a `status`."""
        headers: dict[str, str] = {}
        has_ended = False
        for line in self._header_lines if self.status() else ():
            name, colon, value = line.decode("latin-1").partition(":")
            # A proxy's headers or those of a 1xx reply may come first, and trailers last.
            if name.startswith("HTTP/"):
                headers, has_ended = {}, False
            elif not colon:
                has_ended = has_ended or name.isspace()
            elif not has_ended:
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
        self._consume, self._silent_polls = partial(_consume_in, context, consume), 0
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
        # libcurl reports no failure if the connection closes in the middle of the headers.
        if not (failure or self.status()):
            failure = TransferFailure("the reply's headers were cut off", pycurl.E_PARTIAL_FILE)
        self._has_ended, self.failure = True, failure
        self.wake()

    def _before_sending(self, *unused: object) -> int:
        is_refused, self.was_sent = self._refuse_if_sent(), True
        return is_refused

    def _refuse_if_sent(self, *unused: object) -> int:
        """libcurl calls this before it connects or sends, and gives up if the result is 1."""
        self.is_stale = self.was_sent
        return int(self.is_stale)

    def _on_body(self, data: bytes) -> int | None:
        if not self._buffer:
            self._buffered_chunks = 0
            if not self._consume:
                self.wake()
        elif len(self._buffer) + _CHUNK_OVERHEAD * self._buffered_chunks >= _MOST_BUFFERED:
            self._is_paused = True
            return pycurl.WRITEFUNC_PAUSE
        self._buffered_chunks += 1
        self._buffer += data
        return None


@trio.lowlevel.disable_ki_protection
def _consume_in(
    context: contextvars.Context, consume: Callable[[bytearray], bool], buffer: bytearray
) -> bool:
    """Ctrl-C may interrupt `consume`, because it calls the user's listeners."""
    return context.run(consume, buffer)
