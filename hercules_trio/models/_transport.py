"""Posts a request on a pooled connection, and feeds the reply's bytes to a reader."""

import math
import ssl
from collections.abc import Callable, Mapping

import httpx2
import trio

from .._errors import ConfigError, leaves
from .._model import ModelError, ModelReply
from .._text import one_line
from ._failures import failure_from_body
from ._wire import Reader

_MAX_ERROR_BYTES = 2**20
_CONNECT_SECONDS = 10.0
# A stream that has said it is done gets this long to end, so that its connection can be reused.
_LINGER_SECONDS = 0.05
_CALLS_A_CLIENT = 16
_CLIENTS_KEPT = 16


class _Clients:
    """Spreads calls over small pools. Leaving it closes them.

    A client looks at all of its connections twice for each call, so with hundreds open, one
    client would spend longer on that than on the calls.
    """

    def __init__(self, make: Callable[[], httpx2.AsyncClient]) -> None:
        self._make = make
        self._calls = {make(): 0}

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, *exception: object) -> None:
        with trio.CancelScope(shield=True):
            for client in list(self._calls):
                await client.aclose()

    def take(self) -> httpx2.AsyncClient:
        """The oldest client with room, so that its connections are the ones that stay warm."""
        with_room = (client for client, calls in self._calls.items() if calls < _CALLS_A_CLIENT)
        client = next(with_room, None) or self._make()
        self._calls[client] = self._calls.get(client, 0) + 1
        return client

    async def give_back(self, client: httpx2.AsyncClient) -> None:
        """It cannot be cancelled. What a burst left idle is closed."""
        self._calls[client] -= 1
        if not self._calls[client] and len(self._calls) > _CLIENTS_KEPT:
            del self._calls[client]
            with trio.CancelScope(shield=True):
                await client.aclose()


class Transport:
    """It follows no redirect, so a key goes to the configured host alone."""

    def __init__(
        self,
        url: str,
        headers: Mapping[str, str],
        *,
        proxy: str | None,
        ca_file: str | None,
        stall_seconds: float | None,
        max_reply_bytes: int,
    ) -> None:
        try:
            verify = ssl.create_default_context(cafile=ca_file) if ca_file else True
        except OSError as error:
            raise ConfigError(f"ca_file {ca_file} cannot be used: {error}") from None
        self._stall = stall_seconds or math.inf
        # The request's own scope and the stall timeout are the only clocks once connected.
        timeout = httpx2.Timeout(None, connect=min(self._stall, _CONNECT_SECONDS))
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=_CALLS_A_CLIENT)

        def make_client() -> httpx2.AsyncClient:
            # A client given its own transport ignores the proxy variables of the environment.
            direct = httpx2.AsyncHTTPTransport(verify=tls, limits=limits) if proxy == "" else None
            return httpx2.AsyncClient(
                verify=tls, limits=limits, proxy=proxy or None, transport=direct
            )

        try:
            self._url = httpx2.URL(url)
            tls = httpx2.create_ssl_context(verify=verify)
            self.client = _Clients(make_client)
        except (httpx2.InvalidURL, ValueError, ImportError, OSError) as error:
            raise ConfigError(f"base_url or the proxy cannot be used: {error}") from None
        self._where = f"{self._url.scheme}://{self._url.netloc.decode()}"
        self._headers = httpx2.Headers(headers)
        self._extensions = {"timeout": timeout.as_dict()}
        self._max_bytes = max_reply_bytes

    async def post(self, body: bytes, reader: Reader) -> ModelReply:
        """Raises `ModelError`. Cancellation closes the connection, which stops a generation."""
        request = httpx2.Request(
            "POST", self._url, headers=self._headers, content=body, extensions=self._extensions
        )
        headers: Mapping[str, str] = {}
        client = self.client.take()
        try:
            with trio.move_on_after(self._stall) as patience:
                response = await client.send(request, stream=True)
                try:
                    headers = response.headers
                    await self._read(response, reader, patience)
                finally:
                    await response.aclose()
        except (httpx2.HTTPError, OSError) as error:
            # A fault after the model has finished costs only the usage report.
            if not (reader.finished or reader.done):
                raise self._connection_failure(error) from None
        finally:
            await self.client.give_back(client)
        if patience.cancelled_caught and not (reader.finished or reader.done):
            raise ModelError(
                f"{self._where} sent nothing for {self._stall:g} s. If the model is only slow, "
                "raise stall_timeout_seconds.",
                kind="stalled",
                retryable=True,
            )
        return reader.finish(headers)

    async def _read(
        self, response: httpx2.Response, reader: Reader, patience: trio.CancelScope
    ) -> None:
        status = response.status_code
        size, error_body, failure = 0, bytearray(), None
        # Breaking out of the loop would leave the client's inner generators to the garbage
        # collector. A cancellation unwinds them all.
        with trio.CancelScope() as reading:
            async for chunk in response.aiter_bytes():
                size += len(chunk)
                try:
                    if status >= 300:
                        error_body += chunk
                        if size > _MAX_ERROR_BYTES:
                            reading.cancel()
                    elif size > self._max_bytes:
                        problem = f"the reply is larger than max_reply_bytes ({self._max_bytes})"
                        raise ModelError(problem, kind="bad_reply", status=status)
                    elif failure is None and reader.feed(chunk):
                        wait = _LINGER_SECONDS if reader.done else self._stall
                        patience.deadline = trio.current_time() + wait
                except ModelError as error:
                    failure = failure or error
                    reading.cancel()
        if status >= 300:
            raise failure_from_body(status, bytes(error_body), response.headers)
        if failure:
            raise failure

    def _connection_failure(self, error: Exception) -> ModelError:
        cause: BaseException = error
        for _ in range(10):
            deeper = cause.__cause__ or cause.__context__
            if deeper is None or isinstance(deeper, trio.Cancelled):
                break
            cause = leaves(deeper)[0]
        detail = one_line(str(cause) or str(error) or type(error).__name__)
        retryable = True
        if isinstance(cause, ssl.SSLCertVerificationError):
            advice, retryable = " For a private certificate authority, set ca_file.", False
        elif isinstance(cause, ConnectionRefusedError):
            detail, advice = "connection refused", " Is the server running, and is base_url right?"
        elif isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError):
            advice = " Check base_url, the network and any proxy."
        else:
            advice = ""
        return ModelError(
            f"the connection to {self._where} failed: {detail.rstrip('.')}.{advice}",
            kind="stalled" if isinstance(error, httpx2.ConnectTimeout) else "connection",
            retryable=retryable,
        )
