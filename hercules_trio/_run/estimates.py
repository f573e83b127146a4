"""Token counts and costs, where the provider has not given them."""

import msgspec

from .._data.prices import Prices, cost_of
from .._data.result import TokenUsage
from .state import RunState

BYTES_PER_TOKEN = 4

_encode = msgspec.json.Encoder(enc_hook=str).encode


def size_of(value: object) -> int:
    """Its bytes as JSON."""
    return len(_encode(value))


def estimate_tokens(value: object) -> int:
    return size_of(value) // BYTES_PER_TOKEN + 1


def estimate_input(run: RunState) -> int:
    """The input of the run's next model call: the last count, and a guess at what is new."""
    conversation = run.conversation
    known = conversation.known_tokens or run.request.fixed_tokens
    return known + estimate_tokens(run.messages[conversation.known_messages :])


def completed(
    reported: TokenUsage | None, run: RunState, written: object, output_cap: int | None
) -> TokenUsage:
    """`reported`, with an estimate for whichever count the provider left out."""
    output = estimate_tokens(written) if written else 0
    if output_cap is not None:
        output = min(output, output_cap)
    if reported is None:
        return TokenUsage(estimate_input(run), output)
    return msgspec.structs.replace(
        reported,
        input_tokens=reported.input_tokens or estimate_input(run),
        output_tokens=reported.output_tokens or (0 if reported.hidden_tokens else output),
    )


def cost_of_call(tokens: TokenUsage, prices: Prices | None) -> float | None:
    # A gateway that does not know the cost may say zero, which must not lift a limit.
    return cost_of(tokens, prices) if prices and not tokens.cost_usd else tokens.cost_usd
