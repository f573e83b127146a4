"""A model behind an HTTP API: one call from request to reply."""

import re
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import msgspec

from .._bounds.resource import Resource
from .._data.errors import ConfigError
from .._data.limits import check_amount, check_count
from .._data.pacing import paced
from .._data.prices import Prices
from .._data.result import TokenUsage
from .._data.secrets import MASK, Holder
from .._data.text import encodable
from .._model.model import AccountedRequest, ModelError, ModelReply, ModelRequest, UnstartedReply
from .._window.gauge import Window
from .._window.overflow import SMALLEST_WINDOW, stated_in
from . import _rules as rules
from ._codec import Codec
from ._schemas import adapt_ahead
from ._settings import (
    checked_body,
    checked_headers,
    endpoint,
    key_from,
    prices_from,
    remember_password,
)
from ._text_tools import ToolCalls, check_tool_calls, complete_as_text
from ._throttle import Throttle

if TYPE_CHECKING:
    from ._transport import Transport

_NOTHING_SENT = TokenUsage()
_NEGOTIABLE = ("bad_request", "context_overflow", "not_found")
_MOST_RESENDS = 16
_encode = msgspec.json.Encoder().encode


class HTTPModel(Resource):
    """The agent that uses it opens and closes its connections.

    Args:
        base_url: Up to and including `/v1`.
        api_key_env: The variable that holds the key. The provider's usual one is read only for
            the provider's own address.
        api_key_header: Send the bare key in this header, in place of the API's usual one.
        prices: `"auto"` looks them up in genai-prices, which the extra `prices` installs.
        context_tokens: The model's window. It comes with `"auto"` prices, or from a refusal.
        extra_body: More fields for each request. `None` removes a field.
        stall_timeout_seconds: How long to wait for more of a reply. By default 60 when
            streaming, and the rest of the request otherwise.
        max_concurrency: How many calls may be in flight. The rest wait their turn.
        proxy: A proxy's URL, or `""` to ignore the proxy variables of the environment.
        ca_file: A PEM file of the certificate authorities to trust.
        tool_calls: `"text"` for a model that has no native tool calls.
    """

    _codec_type: ClassVar[type[Codec]]
    default_url: ClassVar[str]
    _default_key_env: ClassVar[str]
    _default_cap: ClassVar[int | None] = None

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        api_key_env: str | None = None,
        api_key_header: str | None = None,
        stream: bool = True,
        prices: Prices | Literal["auto"] | None = None,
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
        tool_calls: ToolCalls = "native",
        context_tokens: int | None = None,
    ) -> None:
        if not name or encodable(name) != name:
            raise ConfigError("the model needs a name, in valid Unicode")
        check_count("max_retries", max_retries)
        check_count("max_reply_bytes", max_reply_bytes, least=1)
        if max_output_tokens is not None:
            check_count("max_output_tokens", max_output_tokens, least=1)
        if context_tokens is not None:
            check_count("context_tokens", context_tokens, least=SMALLEST_WINDOW)
        if max_concurrency is not None:
            check_count("max_concurrency", max_concurrency, least=1)
        if stall_timeout_seconds is not None:
            check_amount("stall_timeout_seconds", stall_timeout_seconds, above_zero=True)
        check_tool_calls(tool_calls)
        fixed = checked_body(extra_body or {}, self._codec_type.reserved)
        if temperature is not None:
            check_amount("temperature", temperature)
            fixed["temperature"] = temperature
        self.name = name
        self.max_output_tokens = max_output_tokens or self._default_cap
        self.max_retries = max_retries
        # What it adds to the body of each request, which a batch compares with its lines.
        self.request_fields = fixed
        self.extra_bytes = len(_encode(fixed))
        self.least_image_bound = rules.least_image_bound(name)
        self._asks_for_many = fixed.get("n") not in (None, 1)
        # The most that the server has said this model can write.
        self._largest_cap: int | None = None
        self._calls_as_text = tool_calls == "text"

        host, self._url = endpoint(base_url or self.default_url, self._codec_type.path)
        self.prices, self.prices_source, window = prices_from(prices, name, self._url, fixed)
        self.context_tokens = context_tokens or window
        self._codec = self._codec_type(host, name, fixed)
        if api_key is None and api_key_env is None and self._url.startswith(self.default_url):
            api_key_env = self._default_key_env
        self._holder = Holder()
        self._key = key = key_from(api_key, api_key_env, self._holder)
        auth = self._codec.headers(None if api_key_header else key)
        if key and api_key_header:
            auth[api_key_header] = key
        self._headers = checked_headers({**auth, **(headers or {})}, self._holder)
        if proxy:
            remember_password(proxy)
        self._stream = stream
        self.max_concurrency = max_concurrency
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
        self._throttle = Throttle(self.max_concurrency)
        async with aclosing(transport.connections):
            self._transport = transport
            try:
                yield
            finally:
                self._transport = None

    async def complete(self, request: ModelRequest, /) -> ModelReply:
        """Make one attempt. Cancellation closes its connection."""
        if self._calls_as_text:
            return await complete_as_text(self._complete, request)
        return await self._complete(request)

    async def _complete(self, request: ModelRequest) -> ModelReply:
        if (transport := self._transport) is None:
            raise RuntimeError("this model is not open: use it inside `async with agent:`")
        if self._asks_for_many and isinstance(request, AccountedRequest):
            problem = "an account reserves for one reply, so extra_body may not set n"
            raise ModelError(problem, kind="bad_request")
        throttle = self._throttle
        request.usage = _NOTHING_SENT
        if throttle not in request.cache:
            await paced(adapt_ahead, request.tools)
        seen = request.cache.setdefault(throttle, throttle.successes)
        await throttle.enter(request.start_by)
        try:
            reply = await self._exchange(transport, request)
        except ModelError as error:
            if error.kind == "rate_limit":
                throttle.cool_down(error)
                error.is_queued = throttle.successes > seen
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

    def _learn_window(self, refusal: str) -> bool:
        """Keep the window that a refusal names. Tell whether the input leaves little of it."""
        window, used = stated_in(refusal)
        if window:
            self.context_tokens = min(window, self.context_tokens or window)
        return bool(window and used > Window(window).for_input())

    async def _exchange(self, transport: "Transport", request: ModelRequest) -> ModelReply:
        return await self._negotiate(self._codec, transport, request)

    async def _negotiate(
        self, codec: Codec, transport: "Transport", request: ModelRequest
    ) -> ModelReply:
        """Post the request, and again for as long as a refusal says what to do without."""
        cap = request.max_output_tokens or self.max_output_tokens
        cap = cap and min(cap, self._largest_cap or cap)
        resends, may_resend = 0, not isinstance(request, AccountedRequest)
        while True:
            left_out = codec.refused
            body = codec.complete_body(request, self._stream, cap)
            reader = codec.reader(request)
            try:
                reply = await transport.post(codec.path, _encode(body), reader, may_resend)
            except ModelError as error:
                resends += 1
                refusal = error.message
                is_full = error.kind == "context_overflow" and self._learn_window(refusal)
                if resends > _MOST_RESENDS or (is_full and request.can_shrink):
                    raise
                if error.kind not in _NEGOTIABLE:
                    if reader.usage() == _NOTHING_SENT and codec.yield_media_to(error, request):
                        continue
                    raise
                if cap != self.max_output_tokens and rules.blames_a_tiny_cap(refusal):
                    # What a limit has left is too little for the API to start on.
                    return UnstartedReply(truncated=True)
                if smaller := cap and rules.smaller_cap(refusal, cap):
                    cap = smaller.tokens
                    self._largest_cap = cap if smaller.is_lasting else self._largest_cap
                elif not (
                    codec.yield_to(refusal, request, body, left_out)
                    or codec.yield_media_to(error, request)
                ):
                    raise
            else:
                if cap and not reader.says_when_cut and reader.reported.output_tokens >= cap:
                    return msgspec.structs.replace(reply, truncated=True)
                return reply
            finally:
                usage = reader.usage()
                request.usage = None if usage == _NOTHING_SENT else usage
                if isinstance(request, AccountedRequest):
                    request.is_output_counted = reader.is_output_counted()
