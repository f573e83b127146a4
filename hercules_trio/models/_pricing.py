"""Works out what the calls to an HTTP model cost, and learns how its provider bills.

The runtime charges a call at the model's `prices`, but a provider may serve the call at a more
expensive service tier. `Pricing` then states the cost of that call itself, and has later calls
reserve at the higher prices.

`BillingTracker` records on each request what `_run/billing.py` needs to charge it: the usage,
whether that is the provider's own count, and the most output that an interrupted call can have had.
"""

import importlib.util
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from .._model import MeteredRequest, ModelError, ModelRequest
from .._run.billing import TIMEOUTS
from .._types.prices import Prices, Rate, cost_of
from .._types.result import TokenUsage
from .._util.errors import ConfigError, install_advice
from .._util.log import logger
from ._codec import PromptCache
from ._failures import ProviderError
from ._reader import Reader
from ._rules import UNCAPPED_REASONING

_BY_HAND = (
    "give them by hand, in US dollars per million tokens: prices = { input = 1.0, output = 5.0 } "
    "in [model], or prices=Prices(input=1.0, output=5.0) in Python"
)
# If a tier's prices are not listed, the usual prices are multiplied by the highest known factor.
_PREMIUM_TIERS = {"priority": 2.5, "fast": 2.5, "ultrafast": 6.0}
_CHEAPER_TIERS = ("default", "flex")
# Anthropic's price for writing to the cache, as a multiple of the price of plain input.
_CACHE_WRITE = {"5m": 1.25, "1h": 2.0}
_AMOUNTS = ("input", "output", "cached_input", "cache_write")

# As a request's usage, this means that the call is free. `None` means that the usage is unknown.
NOTHING_SENT = TokenUsage()

# These bound what a model can write before its provider notices that a stream was closed.
_MOST_TOKENS_A_SECOND, _SECONDS_TO_NOTICE = 1000, 0.5


class Pricing:
    """The usual prices of one model, and the higher prices that its replies show to be possible.

    A model reserves for the most expensive tier at which it has been served.

    Args:
        fields: The user's extra fields, which may name a `service_tier`.
        lifetime: The lifetime of the model's cache marks, which sets the price of cache writes.
        is_tiered: The provider may default to the tier `priority`, so calls reserve for that tier
            until a reply shows otherwise.
        obeys_tiers: A call with little budget left can safely ask for the usual tier. The other
            calls then always reserve for `priority`, because a provider may move a project
            between tiers from one call to the next.
    """

    def __init__(
        self,
        name: str,
        url: str,
        fields: Mapping[str, Any],
        *,
        lifetime: PromptCache,
        is_tiered: bool,
        obeys_tiers: bool,
    ) -> None:
        self._obeys_tiers = obeys_tiers
        self._name, self._url, self._fields, self._lasts = name, url, fields, lifetime
        self.usual: Prices | None = None
        # Where the prices were found, if they were looked up.
        self.source: str | None = None
        # If the user's fields name a tier, the user's prices are taken to be for that tier.
        self._names_a_tier = fields.get("service_tier") not in (None, "auto")
        # The tier to reserve for, or `None` for the usual tier.
        self._tier = "priority" if is_tiered and not self._names_a_tier else None
        self._is_tier_known = self._has_hour_writes = False
        self._prices_by_tier: dict[tuple[str | None, bool], Prices] = {}

    def configure(self, given: Prices | str | None) -> int | None:
        """Apply the setting `prices`. Return the context window, if the price list has it."""
        window = None
        if isinstance(given, str):
            if given != "auto":
                raise ConfigError(f'prices cannot be {given[:80]!r}: write "auto", or {_BY_HAND}')
            given, self.source, window = self._look_up(self._fields, warns=True)
        self.usual = given and _with_cache_writes(given, self._lasts)
        return window

    def highest(self) -> Prices | None:
        """Return the prices to reserve at, or `None` if those are the usual prices."""
        is_premium = self.usual and (self._tier or self._has_hour_writes)
        return self._prices_at(self._tier, self._has_hour_writes) if is_premium else None

    def is_tier_guessed(self) -> bool:
        return bool(self.usual and self._tier) and not self._is_tier_known

    def price_reply(
        self,
        usage: TokenUsage,
        tier: str | None,
        *,
        has_hour_writes: bool,
        asked_for_usual_tier: bool,
    ) -> TokenUsage:
        """Learn a reply's tier. Return its usage, with a cost if the usual prices would be wrong.

        A call that asked for the usual tier says nothing about the provider's default tier.
        """
        if self.usual is None or not usage.input_tokens or tier == "auto":
            return usage
        self._has_hour_writes |= has_hour_writes
        shows_the_default = not (asked_for_usual_tier or self._obeys_tiers)
        is_premium = tier in _PREMIUM_TIERS and not self._names_a_tier
        if is_premium and (
            not self._is_tier_known or _tier_factor(tier) > _tier_factor(self._tier)
        ):
            self._tier = tier
            if self.source is None:
                logger.warning(
                    "%s was served at the tier %r, and is charged %g times its prices. Name a "
                    "service_tier in extra_body, with its prices, to have them taken as given.",
                    *(self._name, tier, _tier_factor(tier)),
                )
        elif shows_the_default and not self._is_tier_known:
            self._tier = None
        self._is_tier_known |= is_premium or shows_the_default
        is_listed = self.source is not None and tier in _CHEAPER_TIERS
        if usage.cost_usd or not (is_premium or is_listed or has_hour_writes):
            return usage
        prices = self._prices_at(tier if is_premium or is_listed else None, has_hour_writes)
        return usage if prices == self.usual else replace(usage, cost_usd=cost_of(usage, prices))

    def _prices_at(self, tier: str | None, has_hour_writes: bool) -> Prices:
        if (prices := self._prices_by_tier.get((tier, has_hour_writes))) is None:
            assert self.usual is not None
            prices = _changed(self.usual, lambda rate: _times(rate, _tier_factor(tier)))
            if tier and self.source:
                with suppress(ConfigError):
                    prices, _, _ = self._look_up(
                        {**self._fields, "service_tier": tier}, warns=False
                    )
            prices = _with_cache_writes(prices, "1h" if has_hour_writes else self._lasts)
            self._prices_by_tier[tier, has_hour_writes] = prices
        return prices

    def _look_up(self, fields: Mapping[str, Any], *, warns: bool) -> tuple[Prices, str, int | None]:
        if not importlib.util.find_spec("genai_prices"):
            raise ConfigError(
                f'prices = "auto" needs the extra `prices`: {install_advice("prices")}. '
                f"Or {_BY_HAND}"
            )
        from ._price_list import NotListed, listed_prices

        try:
            return listed_prices(self._name, self._url, fields, warns=warns)
        except NotListed as error:
            raise ConfigError(
                f"found no prices for the model {self._name[:200]!r}: {error}. "
                f"Upgrade genai-prices, or {_BY_HAND}"
            ) from None


class BillingTracker:
    """Records what each call to one model may be billed, and checks the bills for surprises.

    A bill may show that the provider's count of a prompt was too low, or that reasoning exceeded
    the output cap. Later calls then reserve more.
    """

    def __init__(
        self,
        name: str,
        pricing: Pricing,
        *,
        has_uncapped_reasoning: bool,
        stops_on_disconnect: bool,
    ) -> None:
        self._name, self._pricing = name, pricing
        self._stops_on_disconnect = stops_on_disconnect
        self.uncapped_tokens = UNCAPPED_REASONING if has_uncapped_reasoning else 0
        # This is cleared once the server has shown that it cannot count a prompt, or counts too few
        # tokens.
        self.may_count = True

    def note_count(self, request: ModelRequest, tokens: int) -> None:
        """Keep the count of a prompt, for `note_reply` to compare with the bill."""
        request.cache[self] = tokens

    def note_reply(self, request: ModelRequest, reader: Reader, cap: int | None) -> None:
        """Record on `request` what `reader` has seen, whether or not the call succeeded."""
        count, usage = request.cache.pop(self, None), reader.usage()
        if count and usage.input_tokens > count and self.may_count:
            self.may_count = False
            logger.warning(
                "%s billed more than it had counted, so its counts go unused", self._name
            )
        written = reader.reported.output_tokens + reader.reported.hidden_tokens
        if cap and written > 1.1 * cap + 64 + self.uncapped_tokens:
            least = UNCAPPED_REASONING if reader.reported.hidden_tokens else 0
            self.uncapped_tokens = max(least, 4 * written)
            logger.warning(
                "%s wrote %d tokens under a cap of %d, so caps on spending now reserve %d more",
                *(self._name, written, cap, self.uncapped_tokens),
            )
        tier, has_hour_writes = reader.metadata.get("service_tier"), reader.is_cached_for_an_hour
        asked_for_usual_tier = isinstance(request, MeteredRequest) and request.needs_usual_tier
        usage = self._pricing.price_reply(
            usage, tier, has_hour_writes=has_hour_writes, asked_for_usual_tier=asked_for_usual_tier
        )
        request.usage = None if usage == NOTHING_SENT else usage
        request.response = reader.response()
        if isinstance(request, MeteredRequest):
            request.is_output_counted = reader.is_output_counted()
            request.most_output = cap and cap + self.uncapped_tokens

    def note_failure(
        self, request: ModelRequest, reader: Reader, error: ModelError | None, seconds: float
    ) -> None:
        """Lower the most that a failed call can be billed, where its failure allows that.

        Call this after `note_reply`. `error` is `None` for a call that was cancelled.
        """
        kind, most = error and error.kind, None
        if error is not None:
            error.had_output |= reader.has_output()
        if kind in (None, "stalled") and self._stops_on_disconnect:
            # Closing the stream stopped the model, so the time that the call took bounds its
            # output.
            could_write = int(_MOST_TOKENS_A_SECOND * (seconds + _SECONDS_TO_NOTICE))
            most = max(reader.generated_chars, could_write)
        elif error is None or error.had_output or kind == "bad_tool_call":
            # The model may have written up to its cap.
            return
        elif kind == "refused":
            most = 0
        elif _is_in_place_of_a_reply(error):
            if reader.has_a_bill():
                most = 0
            else:
                request.usage = NOTHING_SENT
        if most is not None and isinstance(request, MeteredRequest):
            request.most_output = min(most, request.most_output or most)


def _tier_factor(tier: str | None) -> float:
    return _PREMIUM_TIERS.get(tier or "", 1.0)


def _times(rate: Prices | Rate, factor: float) -> dict[str, float]:
    amounts = {name: getattr(rate, name) for name in _AMOUNTS}
    return {name: amount * factor for name, amount in amounts.items() if amount is not None}


def _with_cache_writes(prices: Prices, lifetime: PromptCache) -> Prices:
    """Fill in the price of cache writes, which cost extra even if `prices` does not say so."""

    def cache_write(rate: Prices | Rate) -> dict[str, float]:
        if lifetime == "5m" and rate.cache_write is not None:
            return {}
        return {"cache_write": max(rate.cache_write or 0, _CACHE_WRITE[lifetime] * rate.input)}

    return prices if lifetime == "off" else _changed(prices, cache_write)


def _changed(prices: Prices, changes: Callable[[Prices | Rate], dict[str, float]]) -> Prices:
    rates = tuple(replace(rate, **changes(rate)) for rate in prices.rates)
    return replace(prices, rates=rates, **changes(prices))


def _is_in_place_of_a_reply(error: ModelError) -> bool:
    """Whether the server itself reported the error, and not because it timed out on the model."""
    is_stated = isinstance(error, ProviderError) and error.implied_status not in TIMEOUTS
    return is_stated and error.kind != "bad_reply"
