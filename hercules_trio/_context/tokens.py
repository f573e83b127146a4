"""Estimates how many tokens messages have, and divides a context window between its uses.

The runtime has no tokenizer, so it has three measures of size for different purposes.

- `estimate_of` is cheap and rough. It stands in for a count that a provider did not report.
- `bound_of` is a size that the real count should never exceed. Limits and accounts reserve it.
- `weight_of` is a closer estimate, used for choosing views. A `TokenEstimator` scales it to match
  the provider's last count.
"""

import string
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from .._types.attachment import PDF, Attachment
from .._types.messages import AssistantMessage, Message, ToolMessage

BYTES_PER_TOKEN = 4

# Estimates for media. Most providers scale a large picture down to about `_USUAL_PICTURE` tokens.
_PIXELS_PER_TOKEN, _LEAST_PICTURE, _USUAL_PICTURE = 750, 85, 1600
_USUAL_PAGE = 2000
# Bounds for media. The most expensive providers have a flat charge, or count 2.5 tokens for 32 by
# 32 pixels, or do not scale pictures down.
_FLAT_PICTURE, _FEWEST_PIXELS_PER_TOKEN, _LARGEST_PICTURE = 1200, 300, 40_000
# A PDF's page is sent both as a picture and as text. Its bound includes this many bytes of text.
_LARGEST_PAGE, TEXT_IN_A_PAGE = 8000, 3000

# The tokens that a chat template puts around a message or a call.
_MESSAGE_FRAMING = 8
# A provider's count includes its own additions to the prompt. We assume at most this many tokens.
_MOST_FRAMING = 300
# The lowest rate that is assumed. A tokenizer that was efficient with one kind of text may be less
# so with the next.
_LEAST_RATE = 0.9
# A guess that only affects how quickly `is_bound_above` finds its answer.
_TOKENS_IN_A_LONG_MESSAGE = 500
_MOST_FOR_A_REPLY = 16_384
_MOST_FOR_A_SUMMARY = 4096

# The bytes of words: letters, spaces and everything outside ASCII.
_WORD_BYTES = string.ascii_letters.encode() + b" " + bytes(range(128, 256))

encode_json = msgspec.json.Encoder(enc_hook=str).encode


def size_of(value: object) -> int:
    """The number of bytes in `value` as JSON."""
    return len(encode_json(value))


def estimate_tokens(value: object) -> int:
    return len(encode_json(value)) // BYTES_PER_TOKEN + 1


def estimate_of(messages: Sequence[Message]) -> int:
    for message in messages:
        if message.attachments:
            attached = sum(map(estimate_of_attachment, _attachments(messages)))
            return estimate_tokens(list(map(_without_attachments, messages))) + attached
    return estimate_tokens(messages)


def estimate_of_attachment(item: Attachment) -> int:
    if not item.is_media:
        return item.extent // BYTES_PER_TOKEN + 1
    if item.media_type == PDF:
        return item.extent * _USUAL_PAGE
    return min(max(item.extent // _PIXELS_PER_TOKEN, _LEAST_PICTURE), _USUAL_PICTURE)


def bound_of(messages: Sequence[Message], least_for_a_picture: int = 0) -> int:
    """The most tokens that `messages` can have. No tokenizer makes more than one token of a byte.

    This leaves out any text beyond `TEXT_IN_A_PAGE` on a page of a PDF. Finding that is slow, so
    `_run/billing.py` does it in a thread and adds it.
    """
    bound = size_of(list(map(_without_attachments, messages)))
    for item in _attachments(messages):
        # An attachment's name may be sent twice, with some words around it.
        bound += 2 * size_of(item.name) + 100
        if not item.is_media:
            bound += item.extent
        elif item.media_type == PDF:
            bound += item.extent * max(_LARGEST_PAGE, least_for_a_picture)
        else:
            by_pixels = min(item.extent // _FEWEST_PIXELS_PER_TOKEN, _LARGEST_PICTURE)
            bound += max(_FLAT_PICTURE + by_pixels, least_for_a_picture)
    return bound


def is_bound_above(tokens: int, messages: Sequence[Message], stop: int) -> bool:
    """Whether `bound_of(messages[:stop])` exceeds `tokens`. It reads only as many as it must."""
    count = 1 + tokens // _TOKENS_IN_A_LONG_MESSAGE
    while bound_of(messages[max(0, stop - count) : stop]) <= tokens:
        if count >= stop:
            return False
        count *= 4
    return True


def weight_of(messages: Iterable[Message]) -> float:
    """A closer estimate than `estimate_of`, which takes a second pass over the text."""
    weight = 0.0
    for message in messages:
        text = message.text if isinstance(message, ToolMessage) else message.content
        weight += _MESSAGE_FRAMING + weight_of_text(text)
        for item in message.attachments:
            weight += estimate_of_attachment(item) if item.is_media else weight_of_text(item.data)
        if isinstance(message, AssistantMessage):
            for call in message.tool_calls:
                weight += _MESSAGE_FRAMING + weight_of_text(
                    encode_json((call.name, call.arguments))
                )
            # This is largely signatures and base64, which providers do not count like other text.
            weight += size_of(message.provider_state or 0) / BYTES_PER_TOKEN
    return weight


def weight_of_text(text: str | bytes) -> float:
    """A quarter for each byte of words, and twice that for digits and punctuation."""
    data = text.encode(errors="replace") if isinstance(text, str) else text
    return (len(data) + len(data.translate(None, _WORD_BYTES))) / BYTES_PER_TOKEN


class Window(NamedTuple):
    """A context window, and how many of its tokens each use may take."""

    tokens: int
    # The model's own cap on output, if it has one.
    output_cap: int | None = None

    def for_reply(self) -> int:
        """The tokens kept free for the reply. They also absorb an underestimate of the input."""
        return min(self.tokens // 8, max(self.output_cap or 0, _MOST_FOR_A_REPLY))

    def for_input(self) -> int:
        return self.tokens - self.for_reply()

    def left_after(self, input_tokens: int, *, is_sure: bool) -> int:
        """The cap on output that fits after the input, with a safety margin unless `is_sure`."""
        margin = self.for_reply() // 2
        return max(self.tokens - input_tokens - (0 if is_sure else margin), margin, 1)

    def for_summary(self) -> int:
        return min(self.tokens // 16, _MOST_FOR_A_SUMMARY, self.output_cap or self.tokens)


class TokenEstimator(NamedTuple):
    """Converts weights to one model's tokens."""

    # The tokens that every call has: the system text, the tools and the provider's framing.
    fixed: float
    # The tokens for each unit of weight.
    rate: float = 1.0
    # How much of `rate` is only caution, because the measured rate was below `_LEAST_RATE`.
    margin: float = 0.0

    @staticmethod
    def from_count(
        tokens: int, of: Iterable[Message], fixed: int, window: Window
    ) -> "TokenEstimator":
        """Calibrate an estimator from a prompt that the provider counted as `tokens`.

        The prompt had the messages `of`, and a system text and tools with the weight `fixed`.
        """
        weight = fixed + weight_of(of)
        # The count of a short prompt is mostly framing, and says little of the tokenizer.
        framing = min(max(0.0, tokens - weight), _MOST_FRAMING, window.tokens / 16)
        measured = min((tokens - framing) / max(weight, 1), BYTES_PER_TOKEN)
        rate = max(measured, _LEAST_RATE)
        return TokenEstimator(
            framing + rate * fixed, rate, margin=rate - max(measured, _LEAST_RATE / 2)
        )

    def of(self, messages: Iterable[Message]) -> float:
        return self.rate * weight_of(messages)


def _attachments(messages: Iterable[Message]) -> list[Attachment]:
    return [item for message in messages for item in message.attachments]


def _without_attachments(message: Message) -> Message:
    return replace(message, attachments=()) if message.attachments else message
