"""Divides a window up, and tells how much of it messages take for the model in hand."""

from collections.abc import Iterable
from typing import NamedTuple

from .._data.messages import Message
from .sizes import BYTES_PER_TOKEN, weight_of

_MOST_FOR_A_REPLY = 16_384
_MOST_FOR_A_SUMMARY = 4096
_MOST_FRAMING = 300
# A lenient tokenizer may be less so with the next kind of text.
_LEAST_RATE = 0.9


class Window(NamedTuple):
    tokens: int
    # The model's own cap on output, if it has one.
    output_cap: int | None = None

    def for_reply(self) -> int:
        """This is also the margin for an estimate that is too low."""
        return min(self.tokens // 8, max(self.output_cap or 0, _MOST_FOR_A_REPLY))

    def for_input(self) -> int:
        return self.tokens - self.for_reply()

    def left_after(self, input_tokens: int, *, is_sure: bool) -> int:
        """A cap on output that fits, even if the input is a little more, unless that `is_sure`."""
        margin = self.for_reply() // 2
        return max(self.tokens - input_tokens - (0 if is_sure else margin), margin, 1)

    def for_summary(self) -> int:
        return min(self.tokens // 16, _MOST_FOR_A_SUMMARY, self.output_cap or self.tokens)


class Gauge(NamedTuple):
    """Turns weights into tokens."""

    # The tokens of what every call has: the system text, the tools and the provider's framing.
    fixed: float
    rate: float = 1.0
    # By how much that rate is too high for the messages that were counted.
    excess: float = 0.0

    @staticmethod
    def from_count(tokens: int, of: Iterable[Message], fixed: int, window: Window) -> "Gauge":
        """The gauge that gives a provider's own count, of these messages after `fixed`."""
        weight = fixed + weight_of(of)
        # The count of a short prompt is mostly framing, and says little of the tokenizer.
        framing = min(max(0.0, tokens - weight), _MOST_FRAMING, window.tokens / 16)
        found = min((tokens - framing) / max(weight, 1), BYTES_PER_TOKEN)
        rate = max(found, _LEAST_RATE)
        return Gauge(framing + rate * fixed, rate, excess=rate - max(found, _LEAST_RATE / 2))

    def of(self, messages: Iterable[Message]) -> float:
        return self.rate * weight_of(messages)
