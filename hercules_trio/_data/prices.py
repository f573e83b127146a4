"""Turns tokens into money."""

from msgspec import Struct
from msgspec.structs import asdict

from .limits import check_amount
from .result import TokenUsage


class Prices(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """US dollars per million tokens. The two cache prices default to `input`."""

    input: float
    output: float
    cached_input: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value is not None or name in ("input", "output"):
                check_amount(f"the price of {name}", value)


def cost_of(tokens: TokenUsage, prices: Prices) -> float:
    read, written = tokens.cached_input_tokens, tokens.cache_write_tokens
    return (
        max(0, tokens.input_tokens - read - written) * prices.input
        + read * (prices.input if prices.cached_input is None else prices.cached_input)
        + written * (prices.input if prices.cache_write is None else prices.cache_write)
        + (tokens.output_tokens + tokens.hidden_tokens) * prices.output
    ) / 1e6


def most_cost_of(input_tokens: int, output_tokens: int, prices: Prices) -> float:
    """What a call costs at worst, before anyone knows how much of its input is cached."""
    dearest = max(prices.input, prices.cached_input or 0, prices.cache_write or 0)
    return (input_tokens * dearest + output_tokens * prices.output) / 1e6
