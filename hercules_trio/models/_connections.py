"""Connections to one endpoint, kept for reuse, directly or through a proxy."""

import base64
import os
import ssl
from functools import lru_cache
from importlib.util import find_spec

import httpcore2
import httpx2
import trio

from .._data.errors import ConfigError
from .._data.proxies import proxy_for

_MOST_IDLE = 256
# Under the five seconds after which llama.cpp, uvicorn and Node close an idle connection.
_IDLE_SECONDS = 4.0


class Connections:
    """A stack of pools with one connection each, so that the warmest is used first.

    One large pool would look at all of its connections twice for each call, which with hundreds
    open costs more than the call.
    """

    def __init__(self, address: str, proxy: str | None, ca_file: str | None) -> None:
        try:
            url = httpx2.URL(address)
            proxy = proxy_for(str(url)) if proxy is None else proxy
            through = httpx2.Proxy(proxy) if proxy else None
        except (httpx2.InvalidURL, ValueError) as error:
            raise ConfigError(f"base_url or the proxy cannot be used: {error}") from None
        is_secure = "https" in (url.scheme, through and through.url.scheme)
        self._tls = _tls(ca_file) if is_secure or ca_file else None
        self._through = None
        if through:
            if through.url.scheme.startswith("socks") and not find_spec("socksio"):
                raise ConfigError("a SOCKS proxy needs the package socksio")
            tls = self._tls if through.url.scheme == "https" else None
            self._through = httpcore2.Proxy(str(through.url), through.raw_auth, ssl_context=tls)
        self._origin = url.raw_scheme, url.raw_host, url.port
        root, mark, query = url.raw_path.partition(b"?")
        self._root, self._query = root.rstrip(b"/"), mark + query
        # For messages: it has no password, path or query.
        self.where = f"{url.scheme}://{url.netloc.decode()}"
        self.headers = {"host": url.netloc.decode()}
        if url.userinfo:
            login = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
            self.headers["authorization"] = f"Basic {login}"
        self._idle: list[httpcore2.AsyncConnectionPool] = []
        self._is_closed = False

    def url_of(self, path: str) -> httpcore2.URL:
        scheme, host, port = self._origin
        target = self._root + path.encode() + self._query
        return httpcore2.URL(scheme=scheme, host=host, port=port, target=target)

    def take(self) -> httpcore2.AsyncConnectionPool:
        if self._idle:
            return self._idle.pop()
        return httpcore2.AsyncConnectionPool(
            self._tls, self._through, max_connections=None, keepalive_expiry=_IDLE_SECONDS
        )

    async def give_back(self, pool: httpcore2.AsyncConnectionPool) -> None:
        """It cannot be cancelled."""
        if len(self._idle) < _MOST_IDLE and not self._is_closed:
            self._idle.append(pool)
        else:
            with trio.CancelScope(shield=True):
                await pool.aclose()

    async def aclose(self) -> None:
        self._is_closed = True
        while self._idle:
            await self.give_back(self._idle.pop())


def _tls(ca_file: str | None) -> ssl.SSLContext:
    named = filter(None, [ca_file, *map(os.environ.get, ("SSL_CERT_FILE", "SSL_CERT_DIR"))])
    sources = tuple(
        (os.path.abspath(it), os.path.getmtime(it)) for it in named if os.path.exists(it)
    )
    try:
        return _tls_from(ca_file, sources)
    except OSError as error:
        raise ConfigError(f"{ca_file or 'SSL_CERT_FILE'} cannot be used: {error}") from None


@lru_cache(maxsize=8)
def _tls_from(ca_file: str | None, sources: tuple[tuple[str, float], ...]) -> ssl.SSLContext:
    """Loading the authorities takes some 25 ms, so models share them until their files change."""
    return ssl.create_default_context(cafile=ca_file) if ca_file else httpx2.create_ssl_context()
