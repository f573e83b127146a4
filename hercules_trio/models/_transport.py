"""Makes one model call over HTTP, on libcurl.

`Transport.post` sends an encoded request and feeds the bytes of the reply to a `Reader`. It
enforces the stall timeout and the size limit, and turns every failure into a `ModelError`.
`_curl.py` runs the transfer, and `_endpoint.py` says where it goes. `HTTPModel` imports this module
only when it opens, because libcurl is slow to load.
"""

from __future__ import annotations

import codecs
import errno
import math
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TypeVar

import pycurl
import trio

from .._model import LostReply, ModelError, ModelReply, StaleConnection
from .._util.text import one_line
from ._curl import Multi, Transfer, TransferFailure
from ._endpoint import Endpoint, header_lines
from ._failures import failure_from_body
from ._reader import Reader

T = TypeVar("T")

_MAX_ERROR_BYTES = 2**20
_CONNECT_SECONDS = 10.0
# One read from a socket can hold thousands of events, or decompress to a million. Other tasks
# therefore get a turn after this many bytes.
_PIECE_BYTES = 2**12
# A larger reply is decoded and assembled in a thread, because that work grows with its size.
_LARGE_BYTES = 2**17
# libcurl keeps its upload buffer until the reply has ended, and by default that is 64 KiB. A
# request that is not large gets the smallest size allowed.
_SMALL_UPLOAD_BUFFER_BYTES = 2**14
# Polling delays the end of a reply too, so a stream is polled only once it has lasted this long.
_POLL_AFTER_SECONDS = 0.04
# For pieces that are further apart than this many seconds, most polls would find nothing.
_LONGEST_POLLED_GAP = 0.05
# A stream that has said it is done gets this long to end, so that its connection can be reused.
_LINGER_SECONDS = 0.05
# Once the model has finished, the stream gets this long to report the usage.
_USAGE_SECONDS = 1.0
# Claude sends an argument of a tool call only once it is complete, which for a long file takes
# minutes. Its stall timeout is this many times longer inside a call.
_STALL_FACTOR_IN_A_CALL = 10
# A stall may be noticed this many times later than its timeout says.
_STALL_SLACK = 1.01


class Transport:
    """Posts requests to one endpoint. It follows no redirect, so a key goes only to that host.

    It can be used while its `multi` is open.
    """

    def __init__(
        self,
        url: str,
        headers: Mapping[str, str],
        *,
        proxy: str | None,
        ca_file: str | None,
        stall_seconds: float | None,
        max_reply_bytes: int,
        holds_calls_back: bool,
    ) -> None:
        self._endpoint = Endpoint(url, proxy, ca_file)
        self.multi = Multi.shared(self._endpoint.key)
        self._was_stale = False
        self._headers = {**self._endpoint.headers, "accept-encoding": "gzip", **headers}
        self._stall = stall_seconds or math.inf
        # Once connected, only the stall timeout and the caller's cancel scope apply. The connect
        # timeout is the shorter one, because a stalled call is charged and a call that was never
        # sent is not.
        connect_seconds = min(0.9 * self._stall, _CONNECT_SECONDS)
        self._options = self._endpoint.options | {
            pycurl.CONNECTTIMEOUT_MS: math.ceil(1000 * connect_seconds),
            pycurl.HTTPHEADER: header_lines(self._headers),
        }
        self._stall_in_a_call = self._stall * (_STALL_FACTOR_IN_A_CALL if holds_calls_back else 1)
        self._max_bytes = max_reply_bytes
        # Each busy thread makes the event loop wait longer for the GIL.
        self._one_thread = trio.CapacityLimiter(1)

    async def post(
        self, path: str, body: bytes, reader: Reader, *, auth: Mapping[str, str], may_resend: bool
    ) -> ModelReply:
        """Send `body` and return the reply, or raise `ModelError`.

        `auth` holds the headers of a renewable key, which replace the fixed headers. `may_resend`
        allows a second attempt if a reused connection turns out to be closed. Without it, the
        runtime decides what to do with the `StaleConnection`, since the server may have billed the
        first attempt. Cancellation closes the connection, which stops a generation.
        """
        options = self._options | {pycurl.URL: self._endpoint.url_of(path), pycurl.POSTFIELDS: body}
        if len(body) <= _LARGE_BYTES:
            options[pycurl.UPLOAD_BUFFERSIZE] = _SMALL_UPLOAD_BUFFER_BYTES
        if auth:
            fresh = {name.lower(): value for name, value in auth.items()}
            options[pycurl.HTTPHEADER] = header_lines(self._headers | fresh)
        try:
            await self._exchange(options, reader)
        except StaleConnection:
            self._was_stale = True
            if not may_resend:
                raise
            await self._exchange(options, reader)

        headers = reader.headers
        if reader.bytes_fed <= _LARGE_BYTES:
            return reader.finish(headers)
        await self._in_a_thread(lambda: reader.decode(headers))
        reader.close(headers)
        return await self._in_a_thread(reader.assembled)

    async def _exchange(self, options: dict[int, object], reader: Reader) -> None:
        """Make one attempt, and feed the whole reply to `reader`."""
        # When one idle connection has turned out to be closed, the others may be too.
        if self._was_stale:
            options[pycurl.FRESH_CONNECT], self._was_stale = 1, False
        # A call that is already cancelled must not be sent.
        await trio.lowlevel.checkpoint_if_cancelled()
        with (
            Transfer(self.multi, options) as transfer,
            trio.move_on_after(self._stall) as stall_scope,
        ):
            try:
                chunk = await transfer.receive()
            finally:
                reader.headers = headers = transfer.headers()
            if (status := transfer.status()) >= 300:
                raise failure_from_body(status, await _error_page(transfer, chunk), headers)
            await self._read(transfer, chunk, reader, stall_scope)

        if transfer.is_stale:
            problem = "the server closed a reused connection without a reply"
            raise StaleConnection(problem, kind="connection", retryable=True)
        # A failure after the model has finished loses only the usage report.
        if not (reader.finished or reader.done):
            if transfer.failure and not _may_be_the_end(transfer.failure, reader):
                raise self._connection_failure(transfer.failure, transfer.was_sent)
            if stall_scope.cancelled_caught:
                raise LostReply(
                    f"{self._endpoint.origin} sent nothing for {self._stall_limit(reader):g} s. "
                    "If the model is only slow, raise stall_timeout_seconds.",
                    kind="stalled",
                    retryable=True,
                )

    async def _in_a_thread(self, work: Callable[[], T]) -> T:
        return await trio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=self._one_thread)

    async def _read(
        self, transfer: Transfer, chunk: bytes, reader: Reader, stall_scope: trio.CancelScope
    ) -> None:
        """Feed the body of a successful reply to `reader`. `chunk` is its first bytes."""
        decompressor = _decompressor_for(reader.headers)
        pieces_of = decompressor.pieces if decompressor else _pieces
        now = trio.lowlevel.current_clock().current_time
        read_at, stalls_at = now(), math.inf
        poll_from = read_at + _POLL_AFTER_SECONDS

        def feed(piece: bytes) -> None:
            nonlocal stalls_at
            if reader.bytes_fed + len(piece) > self._max_bytes:
                problem = f"the reply is larger than max_reply_bytes ({self._max_bytes})"
                raise ModelError(problem, kind="bad_reply", status=transfer.status())
            if reader.feed(piece):
                # Moving a deadline is slow, so it is set a little late and then moved less often.
                limit = self._stall_limit(reader)
                if not limit <= stalls_at - now() <= limit * _STALL_SLACK:
                    stall_scope.deadline = stalls_at = now() + limit * _STALL_SLACK

        def feed_if_small(buffer: bytearray) -> bool:
            if len(buffer) > _PIECE_BYTES:
                return False
            piece = bytes(buffer)
            buffer.clear()
            feed(piece)
            return reader.is_mid_stream()

        try:
            while chunk:
                for index, piece in enumerate(pieces_of(chunk)):
                    if index:
                        await trio.lowlevel.checkpoint()
                    feed(piece)
                gap, read_at = now() - read_at, now()
                # Polling pays only for frequent small pieces. A compressed one may be of any size.
                is_small = len(chunk) <= _PIECE_BYTES and not decompressor
                is_steady = gap < _LONGEST_POLLED_GAP and read_at >= poll_from
                if is_small and is_steady and reader.is_mid_stream():
                    await transfer.poll(feed_if_small)
                chunk = await transfer.receive()
            if decompressor and decompressor.is_in_a_member and not transfer.failure:
                raise zlib.error("the compressed reply was cut off")
        except zlib.error as error:
            transfer.end(TransferFailure(str(error), pycurl.E_BAD_CONTENT_ENCODING))

    def _stall_limit(self, reader: Reader) -> float:
        """How many seconds of silence to allow from now, given how far the reply has come."""
        if reader.done:
            return _LINGER_SECONDS
        if reader.finished:
            return min(self._stall, _USAGE_SECONDS)
        return self._stall_in_a_call if reader.is_in_a_call else self._stall

    def _connection_failure(self, failure: TransferFailure, was_sent: bool) -> ModelError:
        """Describe a failed transfer, with advice for the user."""
        detail, advice, retryable = one_line(failure.message), "", True
        if failure.code == pycurl.E_PEER_FAILED_VERIFICATION:
            advice, retryable = " For a private certificate authority, set ca_file.", False
        elif failure.code == pycurl.E_COULDNT_CONNECT and failure.errno == errno.ECONNREFUSED:
            detail, advice = "connection refused", " Is the server running, and is base_url right?"
        elif failure.errno in (errno.EMFILE, errno.ENFILE):
            detail = os.strerror(failure.errno)
            advice = " Raise the limit on open files, or run fewer requests at once."
        elif not was_sent:
            advice = " Check base_url, the network and any proxy."
        return (LostReply if was_sent else ModelError)(
            f"the connection to {self._endpoint.origin} failed: {detail.rstrip('.')}.{advice}",
            kind="stalled" if failure.code == pycurl.E_OPERATION_TIMEDOUT else "connection",
            retryable=retryable,
        )


def _may_be_the_end(failure: TransferFailure, reader: Reader) -> bool:
    """Whether a server may have ended a body of no stated length by dropping its connection.

    Many do not end their TLS session first. The reader can tell whether the reply is whole.
    """
    has_length = "content-length" in reader.headers or "transfer-encoding" in reader.headers
    return failure.code == pycurl.E_RECV_ERROR and reader.bytes_fed > 0 and not has_length


async def _error_page(transfer: Transfer, chunk: bytes) -> bytes:
    """Read the body of an error, as UTF-8. If it is cut off, its status still says enough."""
    headers, page = transfer.headers(), bytearray()
    pieces_of = decompressor.pieces if (decompressor := _decompressor_for(headers)) else _pieces
    with suppress(zlib.error):
        while chunk:
            for piece in pieces_of(chunk):
                await trio.lowlevel.checkpoint()
                page += piece
                if len(page) > _MAX_ERROR_BYTES:
                    return _as_utf8(page, headers)
            chunk = await transfer.receive()
    return _as_utf8(page, headers)


def _as_utf8(page: bytearray, headers: Mapping[str, str]) -> bytes:
    """Convert an error page to UTF-8. A gateway may use any character set, or name a bad one."""
    named = re.search(r'(?i)charset="?([\w-]+)', headers.get("content-type", ""))
    with suppress(LookupError, ValueError):
        # Python also knows the codec punycode, which is meant for host names and takes quadratic
        # time.
        if codecs.lookup(charset := named[1] if named else "utf-8").name != "punycode":
            return page.decode(charset, errors="replace").encode()
    return bytes(page)


def _decompressor_for(headers: Mapping[str, str]) -> _Decompressor | None:
    encoding = headers.get("content-encoding", "").lower()
    return _Decompressor() if "gzip" in encoding or "deflate" in encoding else None


def _pieces(chunk: bytes) -> Iterable[bytes]:
    if len(chunk) <= _PIECE_BYTES:
        return (chunk,)
    return (chunk[at : at + _PIECE_BYTES] for at in range(0, len(chunk), _PIECE_BYTES))


class _Decompressor:
    """Decompresses a body a piece at a time.

    libcurl could decompress it, but not in steps that let other tasks run, and it refuses a gzip
    body of several members.
    """

    # This value makes zlib accept both a gzip header and its own.
    _EITHER_HEADER = 32 + zlib.MAX_WBITS

    def __init__(self) -> None:
        self._member = zlib.decompressobj(self._EITHER_HEADER)
        self.is_in_a_member = False

    def pieces(self, chunk: bytes) -> Iterator[bytes]:
        for data in _pieces(chunk):
            is_drained = False
            while data or not is_drained:
                if self._member.eof:
                    # Zeros may pad the end of a member.
                    if not (data := data.lstrip(b"\0")):
                        yield b""
                        break
                    self._member = zlib.decompressobj(self._EITHER_HEADER)
                yield (piece := self._member.decompress(data, _PIECE_BYTES))
                data = self._member.unused_data or self._member.unconsumed_tail
                self.is_in_a_member = not self._member.eof
                is_drained = len(piece) < _PIECE_BYTES
