"""Turns a model's URL, proxy and certificate settings into libcurl's options.

Whatever libcurl would decide from the environment is decided here, so that a model connects as the
manual says, and by the same rules as an MCP server.
"""

import base64
import os
import ssl
import sys
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import SplitResult, quote, unquote, urlsplit

import pycurl

from .._util.errors import ConfigError
from .._util.proxies import proxy_for

# This is under the five seconds after which llama.cpp, uvicorn and Node close an idle connection.
_IDLE_SECONDS = 4
# For each scheme of a proxy: libcurl's scheme, and the default port. With `socks5h` the proxy looks
# up the host's name, which may be unknown on this side of it.
_PROXY_SCHEMES = {
    "http": ("http", 80),
    "https": ("https", 443),
    "socks5": ("socks5h", 1080),
    "socks5h": ("socks5h", 1080),
}
# The characters that stay as they are in a URL's path and query.
_URL_SAFE = "!$%&'()*+,/:;=?@[]"


class Endpoint:
    """Where one model's requests go. Raises `ConfigError` if a setting cannot be used."""

    def __init__(self, address: str, proxy: str | None, ca_file: str | None) -> None:
        url = urlsplit(address)
        proxy = proxy_for(address) if proxy is None else proxy
        try:
            # The address for error messages, without the password, path or query.
            self.origin = f"{url.scheme}://{_host_and_port(url, None)}"
            self.options = _proxy_options(proxy)
        except ValueError as error:
            raise ConfigError(f"base_url or the proxy cannot be used: {error}") from None
        self._root = self.origin + quote(url.path.rstrip("/"), _URL_SAFE, errors="replace")
        self._query = url.query and "?" + quote(url.query, _URL_SAFE, errors="replace")
        self.headers: dict[str, str] = {}
        if url.username or url.password:
            login = unquote(f"{url.username}:{url.password or ''}").encode(errors="replace")
            self.headers["authorization"] = f"Basic {base64.b64encode(login).decode()}"

        self.options |= {
            # With HTTP/2, a cancelled call would leave its connection open, and a gateway might
            # not pass the cancellation on to the model.
            pycurl.HTTP_VERSION: pycurl.CURL_HTTP_VERSION_1_1,
            pycurl.MAXAGE_CONN: _IDLE_SECONDS,
            # libcurl would remember a failed lookup, or a host's old address, through every retry.
            pycurl.DNS_CACHE_TIMEOUT: 0,
            pycurl.NOSIGNAL: 1,
        }
        is_secure = url.scheme == "https" or (proxy or "").lower().startswith("https:")
        trust, modified = _trust_options(ca_file) if is_secure or ca_file else ({}, None)
        self.options |= trust
        # Endpoints with equal keys may share their connections and loaded certificates.
        self.key = self.origin, tuple(trust.items()), modified

    def url_of(self, path: str) -> str:
        return self._root + path + self._query


def header_lines(headers: Mapping[str, str]) -> list[str]:
    """Write headers for libcurl, which reads `name:` as an order to leave that header out."""
    lines = [f"{name}: {value}" if value else f"{name};" for name, value in headers.items()]
    # Before a large body libcurl would wait for a `100 Continue`, which many servers never send.
    return lines if "expect" in headers else [*lines, "expect:"]


def _host_and_port(url: SplitResult, default_port: int | None) -> str:
    if not (host := url.hostname):
        raise ValueError("it names no host")
    host = f"[{host}]" if ":" in host else host.encode("idna").decode()
    return f"{host}:{port}" if (port := url.port or default_port) else host


def _proxy_options(proxy: str | None) -> dict[int, object]:
    # Empty values keep libcurl from reading the environment.
    options: dict[int, object] = {pycurl.PROXY: "", pycurl.NOPROXY: ""}
    if not proxy:
        return options
    url = urlsplit(proxy)
    if url.scheme not in _PROXY_SCHEMES:
        raise ValueError("a proxy's URL must start with http://, https:// or socks5://")
    scheme, port = _PROXY_SCHEMES[url.scheme]
    options[pycurl.PROXY] = f"{scheme}://{_host_and_port(url, port)}"
    # The login is kept out of the URL, which libcurl may quote in an error.
    if url.username or url.password:
        options[pycurl.PROXYUSERNAME] = unquote(url.username or "").encode(errors="replace")
        options[pycurl.PROXYPASSWORD] = unquote(url.password or "").encode(errors="replace")
    return options


def _trust_options(ca_file: str | None) -> tuple[dict[int, object], float | None]:
    """Say which certificate authorities to trust, for both the server and an HTTPS proxy.

    The second value is the time at which their file was modified, if the user has named one.
    """
    file, folder, modified = ca_file or os.environ.get("SSL_CERT_FILE"), None, None
    # libcurl uses Windows's own TLS, which reads no folder of certificates.
    reads_folders = sys.platform != "win32"
    # Windows would refuse a private authority that publishes no list of revoked certificates.
    flags = pycurl.SSLOPT_REVOKE_BEST_EFFORT
    if file:
        try:
            _check_certificates(os.path.abspath(file), modified := os.path.getmtime(file))
        except OSError as error:
            raise ConfigError(f"{ca_file or 'SSL_CERT_FILE'} cannot be used: {error}") from None
    elif reads_folders and os.environ.get("SSL_CERT_DIR"):
        folder = os.environ["SSL_CERT_DIR"]
    elif sys.platform in ("darwin", "win32"):
        flags |= pycurl.SSLOPT_NATIVE_CA
    else:
        # If Python's OpenSSL has no file of its own, pycurl finds the distribution's.
        file = ssl.get_default_verify_paths().cafile
    options: dict[int, object] = {pycurl.SSL_OPTIONS: flags, pycurl.PROXY_SSL_OPTIONS: flags}
    if file or folder:
        options[pycurl.CAINFO] = options[pycurl.PROXY_CAINFO] = _absolute(file)
        if reads_folders:
            options[pycurl.CAPATH] = options[pycurl.PROXY_CAPATH] = _absolute(folder)
    return options, modified


def _absolute(path: str | None) -> bytes | None:
    """`None` removes libcurl's default path, whose certificates would be trusted as well."""
    return os.fsencode(os.path.abspath(path)) if path else None


@lru_cache(maxsize=8)
def _check_certificates(path: str, modified: float) -> None:
    """Raise `OSError` now, and not at the first call, unless the file holds certificates.

    `modified` is only part of the cache key, so that a changed file is checked again.
    """
    ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
