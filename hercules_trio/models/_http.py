"""`HTTPModel`, the base class of the models that are reached over HTTP.

A call passes through these methods in order:

1. `complete` rewrites the request as text, if the model has no native tool calls.
2. `_complete_natively` waits for the concurrency limit and for any cool-down after a 429.
3. `_send_until_accepted` writes the body. If the server refuses it for a reason that can be
   repaired, it adjusts the body and sends it again, which costs nothing and uses no retry.
4. `_post` sends one body, and records on the request what the provider may bill for it.

Any other failure is raised as a `ModelError`, and the runtime decides whether to retry.
"""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import msgspec
import trio
from msgspec.structs import replace

from .._context.overflow import SMALLEST_WINDOW, stated_in
from .._context.tokens import Window
from .._limits.room import GROWTH
from .._model import MeteredRequest, ModelError, ModelReply, ModelRequest, UnstartedReply
from .._resource import Resource
from .._run.billing import LEAST_START
from .._types.limits import check_amount, check_count
from .._types.prices import Prices
from .._util.errors import ConfigError
from .._util.pacing import paced
from .._util.secrets import MASK, Holder
from .._util.text import encodable
from . import _rules
from ._codec import CacheMarks, Codec, PromptCache
from ._failures import is_adjustable, provider_message, request_id_in, status_of
from ._pricing import NOTHING_SENT, BillingTracker, Pricing
from ._reader import CountReader, Reader
from ._schemas import adapt_ahead
from ._settings import (
    KeyFunction,
    RenewableKey,
    checked_body,
    checked_headers,
    endpoint,
    key_from,
    remember_password,
)
from ._text_tools import ToolCalls, check_tool_calls, complete_as_text, in_text_protocol
from ._throttle import Throttle

if TYPE_CHECKING:
    from ._transport import Transport

# How often one call may be adjusted and sent again.
_MOST_RESENDS = 16
# OpenAI and Azure count the output cap against the rate limit, so a cap above this may cause a 429.
_MODEST_CAP = 16_384
_encode = msgspec.json.Encoder().encode


class HTTPModel(Resource):
    """A model behind an HTTP API. `OpenAIModel` documents the arguments.

    A subclass names its codec and its defaults. The agent opens and closes the connections.
    `ModelEntry` in `_model.py` explains the attributes that the runtime reads.
    """

    lowers_its_cap = True
    provider: ClassVar[str]
    _codec_type: ClassVar[type[Codec]]
    default_url: ClassVar[str]
    _default_key_env: ClassVar[str]
    _default_cap: ClassVar[int | None] = None
    _needs_cache_marks: ClassVar[bool] = False
    # How far the server's count of a prompt may be below its bill, as a fraction plus a number of
    # tokens.
    _count_margin: ClassVar[tuple[float, int]] = (0.02, 16)

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | KeyFunction | None = None,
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
        prompt_cache: PromptCache | None = None,
        stops_on_disconnect: bool | None = None,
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
        user_fields = checked_body(extra_body or {}, self._codec_type.reserved)
        if temperature is not None:
            check_amount("temperature", temperature)
            user_fields["temperature"] = temperature
        self.name = name
        self.max_output_tokens = max_output_tokens or self._default_cap
        self.has_default_cap = max_output_tokens is None
        self.max_retries = max_retries
        # The fields that are added to every request. A batch compares them with those in its input
        # lines, and the limits count their size as input.
        self.request_fields = user_fields
        self.extra_bytes = len(_encode(user_fields))
        self.least_image_bound = _rules.least_image_bound(name)
        self._asks_for_many_replies = user_fields.get("n") not in (None, 1)
        # The model's maximum output, once a refusal has stated it.
        self._largest_cap: int | None = None
        self._calls_as_text = tool_calls == "text"

        # The codec and the billing depend on what is known about this host and model.
        host, self._url = endpoint(base_url or self.default_url, self._codec_type.path)
        needs_marks = self._needs_cache_marks or _rules.caches_only_what_is_marked(name)
        marks = CacheMarks(prompt_cache, user_fields, are_needed=needs_marks)
        self.obeys_tiers = _rules.obeys_tiers(host)
        self._pricing = Pricing(
            name,
            self._url,
            user_fields,
            lifetime=marks.lifetime,
            obeys_tiers=self.obeys_tiers,
            is_tiered=self.provider == "openai" and _rules.may_default_to_priority(host, name),
        )
        window = self._pricing.configure(prices)
        self.prices, self.prices_source = self._pricing.usual, self._pricing.source
        self.context_tokens = context_tokens or window
        self._codec = self._codec_type(host, name, user_fields, marks)
        if stops_on_disconnect is None:
            stops_on_disconnect = _rules.stops_on_disconnect(host, name)
        self._billing = BillingTracker(
            name,
            self._pricing,
            has_uncapped_reasoning=_rules.reasons_beyond_its_cap(name, user_fields),
            stops_on_disconnect=stops_on_disconnect and stream,
        )

        # The provider's usual variable is read only for its own URL, so the key cannot leak to
        # another host.
        if api_key is None and api_key_env is None and self._url.startswith(self.default_url):
            api_key_env = self._default_key_env
        self._holder, self._key_header = Holder(), api_key_header
        self._fetch_key = api_key if callable(api_key) else None
        self._key = None if callable(api_key) else key_from(api_key, api_key_env, self._holder)
        auth = self._auth_headers(self._key)
        self._headers = checked_headers({**auth, **(headers or {})}, self._holder)
        if proxy:
            remember_password(proxy)

        # The transport belongs to one Trio run, so it is made when the model opens.
        self._stream = stream
        self.max_concurrency = max_concurrency
        self._transport_settings: dict[str, Any] = {
            "proxy": proxy,
            "ca_file": ca_file,
            "stall_seconds": stall_timeout_seconds or (60.0 if stream else None),
            "max_reply_bytes": max_reply_bytes,
            "holds_calls_back": self.provider == "anthropic" or _rules.holds_calls_back(name),
        }
        self._transport: Transport | None = None

    @property
    def highest_prices(self) -> Prices | None:
        """The prices that limits reserve at, if a call may cost more than `prices` says."""
        return self._pricing.highest()

    @property
    def is_tier_guessed(self) -> bool:
        """Whether `highest_prices` are only a precaution, which no reply has confirmed."""
        return self._pricing.is_tier_guessed()

    @property
    def uncapped_tokens(self) -> int:
        """The tokens that limits reserve for reasoning that exceeds the output cap."""
        return self._billing.uncapped_tokens

    def look_up_prices(self) -> Prices | None:
        """Set `prices` as `"auto"` does, or raise `ConfigError`. A limit on cost calls this."""
        if self.prices is None:
            self._pricing.configure("auto")
            self.prices, self.prices_source = self._pricing.usual, self._pricing.source
        return self.prices

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[None]:
        from ._transport import Transport

        transport = Transport(self._url, self._headers, **self._transport_settings)
        self._throttle = Throttle(self.max_concurrency)
        self._renewable_key = self._fetch_key and RenewableKey(self._fetch_key)
        async with transport.multi:
            self._transport = transport
            try:
                yield
            finally:
                self._transport = None

    async def complete(self, request: ModelRequest, /) -> ModelReply:
        """Make one attempt. Cancellation closes its connection."""
        if self._calls_as_text:
            return await complete_as_text(self._complete_natively, request)
        return await self._complete_natively(request)

    async def _complete_natively(self, request: ModelRequest) -> ModelReply:
        transport = self._open_transport()
        if self._asks_for_many_replies and isinstance(request, MeteredRequest):
            problem = "a cap on tokens or cost reserves for one reply, so extra_body may not set n"
            raise ModelError(problem, kind="bad_request")
        throttle = self._throttle
        request.usage = NOTHING_SENT
        if throttle not in request.cache:
            # This is the run's first call, so the tools' schemas may still have to be adapted.
            await paced(adapt_ahead, request.tools)
        successes_before = request.cache.setdefault(throttle, throttle.successes)
        await throttle.enter(request.start_by)
        try:
            reply = await self._send(transport, request)
        except ModelError as error:
            if error.kind == "rate_limit":
                throttle.cool_down(error)
                # While other calls succeed, this one is only waiting its turn, and uses no retry.
                error.is_queued = throttle.successes > successes_before
                request.cache[throttle] = throttle.successes
            if self._key:
                # A key that is too short to be masked everywhere must still not show here.
                error.message = re.sub(rf"(?<!\w){re.escape(self._key)}(?!\w)", MASK, error.message)
            error.args = (error.message,)
            raise
        finally:
            throttle.leave()
        throttle.successes += 1
        self._codec.marks.learn(request, reply)
        return reply

    async def _send(self, transport: "Transport", request: ModelRequest) -> ModelReply:
        """`OpenAIModel` overrides this and `_codec_in_use`, to switch to another API."""
        return await self._send_until_accepted(self._codec, transport, request)

    async def _send_until_accepted(
        self, codec: Codec, transport: "Transport", request: ModelRequest
    ) -> ModelReply:
        """Post the request, and post it again for as long as a refusal suggests a change."""
        cap = request.max_output_tokens or self.max_output_tokens
        cap = cap and min(cap, self._largest_cap or cap)
        key = await self._current_key()
        resends, has_renewed_key = 0, False
        while True:
            avoided = codec.refused
            body = codec.full_body(request, self._stream, cap)
            reader = codec.reader(request)
            post = partial(transport.post, codec.path, _encode(body))
            try:
                return await self._post(post, request, reader, cap, key)
            except ModelError as error:
                resends += 1
                is_full = error.kind == "context_overflow" and self._learn_window(error)
                # Output is billed, so only the runtime may ask again once there has been some.
                if resends > _MOST_RESENDS or reader.has_output() or error.kind == "refused":
                    raise
                # A compaction is better than a reply that is squeezed into a full window.
                if is_full and request.can_shrink:
                    raise
                if not has_renewed_key and (renewed := await self._renewed_key(error, key)):
                    has_renewed_key, key = True, renewed
                elif self._is_cap_too_low(error, cap):
                    return UnstartedReply(truncated=True)
                elif smaller := self._learn_smaller_cap(error, cap):
                    cap = smaller
                elif codec.adapt_to(error, request, body, avoided):
                    continue
                elif guess := self._guess_smaller_cap(error, request, cap):
                    cap = guess
                else:
                    raise

    async def _post(
        self,
        post: Callable[..., Awaitable[ModelReply]],
        request: ModelRequest,
        reader: Reader,
        cap: int | None,
        key: str | None,
    ) -> ModelReply:
        """Send one body. However that ends, record on the request what is known of its bill."""
        began, auth = trio.current_time(), self._auth_headers(key) if key else {}
        try:
            reply = await post(
                reader, auth=auth, may_resend=not isinstance(request, MeteredRequest)
            )
        except BaseException as error:
            failure = error if isinstance(error, ModelError) else None
            self._billing.note_reply(request, reader, cap)
            self._billing.note_failure(request, reader, failure, trio.current_time() - began)
            if failure and (request_id := request_id_in(reader.headers)):
                failure.message += f" (request id {request_id})"
            del failure  # It would form a reference cycle with its traceback.
            raise
        self._billing.note_reply(request, reader, cap)
        if request.usage not in (None, reply.usage):
            # `note_reply` has added a cost.
            reply = replace(reply, usage=request.usage)
        if cap and not reader.reports_truncation and reader.reported.output_tokens >= cap:
            reply = replace(reply, truncated=True)
        return reply

    def _learn_window(self, error: ModelError) -> bool:
        """Keep the context window that an error states. Return whether the input fills it."""
        window, used = stated_in(provider_message(error))
        if window:
            self.context_tokens = min(window, self.context_tokens or window)
        return bool(window and used > Window(window).for_input())

    def _is_cap_too_low(self, error: ModelError, cap: int | None) -> bool:
        """Whether a limit has lowered the output cap below the least that the API accepts."""
        is_lowered = is_adjustable(error) and cap != self.max_output_tokens
        return is_lowered and _rules.has_remedy("raise the cap", provider_message(error))

    def _learn_smaller_cap(self, error: ModelError, cap: int | None) -> int | None:
        """Return a smaller output cap if the error says that `cap` is too large."""
        if not (cap and is_adjustable(error)):
            return None
        if (smaller := _rules.smaller_cap(provider_message(error), cap)) is None:
            return None
        if smaller.is_model_maximum:
            self._largest_cap = smaller.tokens
        return smaller.tokens

    def _guess_smaller_cap(
        self, error: ModelError, request: ModelRequest, cap: int | None
    ) -> int | None:
        """Return a smaller output cap to try, if only a limit or an account set the cap.

        Without the limit no cap would have been sent, so the cap may be the cause of any refusal.
        It is halved, down to `LEAST_START`, or falls there at once after a 429 about tokens. A
        guess is not kept as the model's maximum. The runtime starts later calls with it, and asks
        for more when a reply needs more.
        """
        if not (cap and isinstance(request, MeteredRequest)) or self.max_output_tokens:
            return None
        said, status, least = provider_message(error), status_of(error), request.least_output
        is_bad_request = error.kind in ("bad_request", "context_overflow")
        is_rate_limited = _rules.has_remedy("start with a small cap", said, status)
        if is_rate_limited and cap > _MODEST_CAP and least:
            lower = least
        elif is_bad_request or _rules.has_remedy("lower the cap", said, status):
            lower = max(cap // 2, LEAST_START)
        else:
            return None
        # Do not go back to a cap that has already truncated this reply, or we would pay for the
        # same truncated reply again.
        if not least // GROWTH < lower < cap:
            return None
        if least and error.kind != "context_overflow":
            request.lowered_to = lower
        return lower

    async def count_tokens(self, request: ModelRequest, /) -> int | None:
        """Return the most input tokens that `request` can be billed for.

        The result is `None` unless the server can count a prompt at no charge.
        """
        codec, transport = self._codec_in_use(), self._open_transport()
        if codec.count_path is None or not self._billing.may_count:
            return None
        sent = in_text_protocol(request) if self._calls_as_text else request
        await paced(adapt_ahead, sent.tools)
        body = codec.full_body(sent, False, None)
        counted = {field: body[field] for field in codec.counted_fields if field in body}
        reader = CountReader(codec.origin, request.on_text)
        post = partial(transport.post, codec.count_path, _encode(counted), reader, may_resend=True)
        key = await self._current_key()
        try:
            try:
                await post(auth=self._auth_headers(key) if key else {})
            except ModelError as error:
                if (key := await self._renewed_key(error, key)) is None:
                    raise
                await post(auth=self._auth_headers(key))
        except ModelError as error:
            # These statuses mean that the server has no such endpoint.
            if error.status not in (404, 405, 501):
                raise
        if not (tokens := reader.reported.input_tokens):
            self._billing.may_count = False
            return None
        fraction, extra = self._count_margin
        most = int(tokens * (1 + fraction)) + extra
        self._billing.note_count(request, most)
        return most

    def _auth_headers(self, key: str | None) -> dict[str, str]:
        if key and self._key_header:
            return {**self._codec.headers(None), self._key_header: key}
        return self._codec.headers(key)

    async def _current_key(self) -> str | None:
        """Return the key to send if it is renewable. A fixed key is already in the headers."""
        return await self._renewable_key.get() if self._renewable_key else None

    async def _renewed_key(self, error: ModelError, sent: str | None) -> str | None:
        """After an authentication error, fetch the key again. Return it only if it has changed."""
        if error.kind != "auth" or self._renewable_key is None:
            return None
        key = await self._renewable_key.get(refused=sent)
        return None if key == sent else key

    def _codec_in_use(self) -> Codec:
        return self._codec

    def _open_transport(self) -> "Transport":
        if self._transport is None:
            raise RuntimeError("this model is not open: use it inside `async with agent:`")
        return self._transport
