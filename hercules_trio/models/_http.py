"""A model behind an HTTP API: its settings, and one call from request to reply."""

import os
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import TYPE_CHECKING, Any, ClassVar
from urllib.parse import unquote, urlsplit

import msgspec

from .._contracts.model import ModelError, ModelReply, ModelRequest
from .._data.errors import ConfigError
from .._data.limits import check_amount, check_count
from .._data.prices import Prices
from .._data.result import TokenUsage
from .._data.secrets import MASK, remember
from .._data.text import encodable
from .._mechanisms.resource import Resource
from ._throttle import Throttle
from ._wire import Codec

if TYPE_CHECKING:
    from ._transport import Transport

_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_HEADER_VALUE = re.compile(r"[\t -~]*")
_SECRET_HEADER = re.compile("auth|key|token|secret|cookie", re.IGNORECASE)
# The budget and the loop decide these, so `extra_body` may not.
_RESERVED = {
    "max_tokens": "max_output_tokens",
    "max_completion_tokens": "max_output_tokens",
    "stream": "stream",
    "model": "name",
    "messages": "the request's history",
    "tools": "the agent's tools",
}
_NOTHING_SENT = TokenUsage()
_encode = msgspec.json.Encoder().encode


class HTTPModel(Resource):
    """The agent that uses it opens and closes its connections.

    Args:
        base_url: Up to and including `/v1`.
        api_key_env: The variable that holds the key. The provider's usual one is read only for
            the provider's own address.
        api_key_header: Send the bare key in this header, in place of the API's usual one.
        extra_body: More fields for each request. `None` removes a field.
        stall_timeout_seconds: How long to wait for more of a reply. By default 60 when
            streaming, and the rest of the request otherwise.
        max_concurrency: How many calls may be in flight. The rest wait their turn.
        proxy: A proxy's URL, or `""` to ignore the proxy variables of the environment.
        ca_file: A PEM file of the certificate authorities to trust.
    """

    _codec_type: ClassVar[type[Codec]]
    _default_url: ClassVar[str]
    _default_key_env: ClassVar[str]

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        api_key_env: str | None = None,
        api_key_header: str | None = None,
        stream: bool = True,
        prices: Prices | None = None,
        temperature: float | None = None,
        max_output_tokens: int | None = None,
        headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, Any] | None = None,
        max_retries: int = 3,
        stall_timeout_seconds: float | None = None,
        max_concurrency: int | None = None,
        max_reply_bytes: int = 64 * 2**20,
        proxy: str | None = None,
        ca_file: str | None = None,
    ) -> None:
        if not name or encodable(name) != name:
            raise ConfigError("the model needs a name, in valid Unicode")
        check_count("max_retries", max_retries)
        check_count("max_reply_bytes", max_reply_bytes, least=1)
        if max_output_tokens is not None:
            check_count("max_output_tokens", max_output_tokens, least=1)
        if max_concurrency is not None:
            check_count("max_concurrency", max_concurrency, least=1)
        if stall_timeout_seconds is not None:
            check_amount("stall_timeout_seconds", stall_timeout_seconds, above_zero=True)
        fixed = _checked_body(extra_body or {})
        if temperature is not None:
            check_amount("temperature", temperature)
            fixed["temperature"] = temperature
        self.name = name
        self.prices = prices
        self.max_output_tokens = max_output_tokens
        self.max_retries = max_retries

        host, self._url = _endpoint(base_url or self._default_url, self._codec_type.path)
        self._codec = self._codec_type(host, name, fixed, max_output_tokens)
        if api_key is None and api_key_env is None and self._url.startswith(self._default_url):
            api_key_env = self._default_key_env
        self._key = key = _key_from(api_key, api_key_env)
        auth = self._codec.headers(None if api_key_header else key)
        if key and api_key_header:
            auth[api_key_header] = key
        self._headers = _checked_headers({**auth, **(headers or {})})
        if proxy:
            _remember_password(proxy)
        self._stream = stream
        self._max_concurrency = max_concurrency
        self._transport_settings: dict[str, Any] = {
            "proxy": proxy,
            "ca_file": ca_file,
            "stall_seconds": stall_timeout_seconds or (60.0 if stream else None),
            "max_reply_bytes": max_reply_bytes,
        }
        self._transport: Transport | None = None

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[None]:
        from ._transport import Transport

        transport = Transport(self._url, self._headers, **self._transport_settings)
        self._throttle = Throttle(self._max_concurrency)
        async with aclosing(transport.connections):
            self._transport = transport
            try:
                yield
            finally:
                self._transport = None

    async def complete(self, request: ModelRequest, /) -> ModelReply:
        """Make one attempt. Cancellation closes its connection."""
        if (transport := self._transport) is None:
            raise RuntimeError("this model is not open: use it inside `async with agent:`")
        throttle = self._throttle
        seen = request.cache.setdefault(throttle, throttle.successes)
        request.usage = _NOTHING_SENT
        await throttle.enter(request.start_by)
        try:
            reply = await self._exchange(transport, request)
        except ModelError as error:
            if error.kind == "rate_limit":
                throttle.cool_down(error)
                error._queued = throttle.successes > seen
                request.cache[throttle] = throttle.successes
            if self._key:
                # A key too short to mask everywhere still must not show here.
                error.message = re.sub(rf"(?<!\w){re.escape(self._key)}(?!\w)", MASK, error.message)
            error.args = (error.message,)
            raise
        finally:
            throttle.leave()
        throttle.successes += 1
        return reply

    async def _exchange(self, transport: "Transport", request: ModelRequest) -> ModelReply:
        """Post the request, and again without any optional field that the server refuses."""
        codec = self._codec
        dropped: set[str] = set()
        while True:
            body = codec.complete_body(request, self._stream)
            reader = codec.reader(request.on_text)
            try:
                return await transport.post(_encode(body), reader)
            except ModelError as error:
                field = error.kind == "bad_request" and codec.blamed_field(error.message, body)
                if not field or field in dropped or field in codec.fixed:
                    raise
                dropped.add(field)
                codec.refused |= {field}
            finally:
                usage = reader.usage()
                request.usage = None if usage == _NOTHING_SENT else usage


def _endpoint(base_url: str, path: str) -> tuple[str, str]:
    """The host, and the URL to post to. A query such as Azure's `api-version` stays at the end."""
    try:
        parts = urlsplit(base_url.strip())
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ConfigError(
            "base_url must be an http or https URL, such as http://localhost:11434/v1"
        )
    _remember_password(base_url)
    full_path = parts.path.rstrip("/").removesuffix(path) + path
    return parts.hostname or "", parts._replace(path=full_path, fragment="").geturl()


def _remember_password(url: str) -> None:
    if match := re.search(r"//[^/:@]*:([^/]+)@", url):
        remember(match[1])
        remember(unquote(match[1]))


def _key_from(key: str | None, variable: str | None) -> str | None:
    if key is None and variable is not None:
        if not re.fullmatch(r"[A-Za-z_]\w{0,63}", variable) or (
            variable not in os.environ and len(variable) > 24 and not variable.isupper()
        ):
            raise ConfigError("api_key_env takes the name of an environment variable, not a key")
        if not (key := os.environ.get(variable, "").strip()):
            raise ConfigError(f"the environment variable {variable} (api_key_env) holds no API key")
    if key := key and key.strip():
        remember(key, variable)
        if not _HEADER_VALUE.fullmatch(key):
            raise ConfigError("the API key has a line break or a character that is not ASCII")
    return key or None


def _checked_headers(given: Mapping[str, str]) -> dict[str, str]:
    headers = {"content-type": "application/json", "user-agent": "hercules-trio"}
    for name, value in given.items():
        if not _HEADER_NAME.fullmatch(name) or not _HEADER_VALUE.fullmatch(value):
            raise ConfigError(f"the header {name!r} must be printable ASCII on one line")
        if _SECRET_HEADER.search(name):
            remember(value.strip().rpartition(" ")[2])
        headers[name.lower()] = value.strip()
    return headers


def _checked_body(extra: Mapping[str, Any]) -> dict[str, Any]:
    for field in extra.keys() & _RESERVED.keys():
        raise ConfigError(f"extra_body may not set {field}; use {_RESERVED[field]}")
    try:
        _encode(dict(extra))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"extra_body has no JSON form: {error}") from None
    return dict(extra)
