"""Works out the tokens and the cost of a model call, before it is made and after it has ended.

There are three kinds of figure, and they must not be mixed up.

- A *bound* is the most that a call can use. Limits and accounts reserve bounds.
- A *bill* is what the provider says that it charges. It replaces the reservation. If no bill ever
  comes, the reservation stays spent, because the provider may have charged it.
- An *estimate* is what a call probably uses. `Result.usage` falls back on estimates, and so does
  the forecast of a run's last turn.
"""

from collections.abc import Sequence

import trio

from .._context.tokens import (
    TEXT_IN_A_PAGE,
    bound_of,
    estimate_of,
    is_bound_above,
    size_of,
    weight_of,
)
from .._context.view import apply_view
from .._limits.room import Allocation
from .._model import LostReply, MeteredRequest, ModelEntry, ModelError, ModelReply, UnstartedReply
from .._types.account import Spent
from .._types.attachment import PDF, Attachment, SizesByDigest, text_of_pages
from .._types.limits import StopReason
from .._types.messages import Message
from .._types.prices import Prices, cost_of
from .._types.result import TokenUsage, total_tokens
from .._util.trio_helpers import PerRun
from .context import RunContext
from .state import RunState

# An allowance for what a provider adds to a prompt: roles, its text about tools, a chat template.
FRAMING_TOKENS = 1000
# If the user set no cap on output, a metered call starts with a cap between these two.
LEAST_START, LARGEST_START = 4096, 128_000
# After one of these HTTP statuses the model may have carried on writing, and may be billed.
TIMEOUTS = (408, 504, 524)

_NOTHING = TokenUsage()
# These failures come after a complete reply, so any counts that came with them are final.
_AFTER_THE_END = ("refused", "bad_tool_call")

# Until a second round has shown how fast the transcript grows, we assume no more than this.
_USUAL_GROWTH = 1000
# A last turn should have this many tokens for its answer, or a tenth of the limit if that is less.
_LAST_ANSWER, _PART_FOR_THE_LAST_ANSWER = 1024, 10

# For each PDF that has been read, the bytes of text beyond what the bound for its pages allows.
_dense_text = SizesByDigest()
# Few PDFs are read at once, since each busy thread makes the event loop wait longer for the GIL.
_reading = PerRun(lambda: trio.CapacityLimiter(2))


def uses_estimates(run: RunContext) -> bool:
    """Whether limits go by estimates, because a scripted model has no tokenizer and no bill.

    Under an account, a scripted model is treated like a real provider.
    """
    return run.model().is_scripted and not run.setup.accounts


async def input_bound(run: RunContext) -> int:
    """The most tokens that the next turn's prompt can have.

    No tokenizer makes more than one token of a byte. The bound is therefore the provider's last
    count, where that still applies, plus a token for each byte that it has not counted.
    """
    state, memory, entry = run.state, run.memory, run.model()
    if memory.billed_tokens:
        new = await _bound_of(entry, state.messages[memory.billed_messages :])
        return memory.billed_tokens + new + FRAMING_TOKENS
    earlier, fixed = state.model_state, fixed_bound(run)
    since = state.messages[earlier.known_messages :]
    # A count from an earlier request, or from before a restart, may have been made with other
    # instructions and tools. The current ones are added on top.
    is_counted = earlier.billed_input and earlier.counted_by == entry.name
    if is_counted and is_bound_above(earlier.billed_input, state.messages, earlier.known_messages):
        return fixed + earlier.billed_input + await _bound_of(entry, since)
    size = fixed + await _bound_of(entry, apply_view(state.messages, state.view))
    # An earlier count may cover more than we sent, for example a gateway's own prompt.
    if earlier.known_tokens:
        size = max(size, earlier.known_tokens + await _bound_of(entry, since) + FRAMING_TOKENS)
    return size


def fixed_bound(run: RunContext) -> int:
    """The bound for everything that a turn sends apart from its messages."""
    setup = run.setup
    schema = setup.output.schema if setup.output else None
    return size_of((setup.system, setup.specs, schema)) + run.model().extra_bytes + FRAMING_TOKENS


async def _bound_of(entry: ModelEntry, messages: Sequence[Message]) -> int:
    bound = bound_of(messages, entry.least_image_bound)
    for message in messages:
        for item in message.attachments:
            if item.media_type == PDF:
                bound += await _dense_text_in(item)
    return bound


async def _dense_text_in(pdf: Attachment) -> int:
    """Small type puts many times the usual text on a page, and only reading the PDF shows that."""

    def measure() -> int:
        found = 0
        for size in text_of_pages(pdf.data):
            trio.from_thread.check_cancelled()
            found += max(0, size - TEXT_IN_A_PAGE)
        return found

    if (found := _dense_text.get(pdf.digest)) is None:
        found = await trio.to_thread.run_sync(
            measure, abandon_on_cancel=True, limiter=_reading.get()
        )
        _dense_text[pdf.digest] = found
    return found


def bill_of_reply(request: MeteredRequest, reply: ModelReply) -> TokenUsage | None:
    """What the provider charges for a reply, or `None` if it has not said."""
    if isinstance(reply, UnstartedReply):
        return _NOTHING
    usage = reply.usage or request.usage
    if usage is None or not (usage.input_tokens and request.is_output_counted):
        return None
    return usage if usage.output_tokens or usage.hidden_tokens else None


def bill_of_failure(
    request: MeteredRequest, error: ModelError | None, written: str
) -> TokenUsage | None:
    """What the provider charges for a failed call, or `None` if that is unknown.

    `error` is `None` for a call that was cancelled.
    """
    if request.usage == _NOTHING and not written:
        return _NOTHING
    is_after_the_end = error is not None and error.kind in _AFTER_THE_END
    if is_after_the_end and (bill := bill_of_reply(request, ModelReply())):
        return bill
    if error is None or isinstance(error, LostReply):
        return None
    # Some providers bill the input of a call that their filter refused, whatever its status.
    if error.kind == "refused" and request.most_output is not None:
        return None
    had_begun = written or request.usage or (error.status or 400) < 300
    is_unclear = error.kind == "internal" or error.status in TIMEOUTS
    return None if had_begun or is_unclear else _NOTHING


def most_billed(request: MeteredRequest, granted: Allocation) -> Spent:
    """The most that a call can have cost, for a call whose bill never came."""
    written = request.most_output
    if written is None or written >= granted.output_tokens + granted.uncapped_tokens:
        return granted.at_most()
    read = (request.usage and request.usage.input_tokens) or granted.input_tokens
    return Allocation(input_tokens=read, output_tokens=written, prices=granted.prices).at_most()


def excess(amount: Spent, over: Spent) -> Spent:
    return Spent(
        max(0, amount.total_tokens - over.total_tokens), max(0.0, amount.cost_usd - over.cost_usd)
    )


def cost_of_call(tokens: TokenUsage, prices: Prices | None) -> float | None:
    # A gateway that does not know the cost may report zero, which must not disable a limit.
    return cost_of(tokens, prices) if prices and not tokens.cost_usd else tokens.cost_usd


def estimate_input(state: RunState) -> int:
    """The likely size of the next turn's prompt: the last count, plus an estimate of the rest."""
    if known := state.model_state.known_tokens:
        return known + estimate_of(state.messages[state.model_state.known_messages :])
    return state.request.fixed_tokens + estimate_of(apply_view(state.messages, state.view))


def limits_running_short(run: RunContext) -> tuple[StopReason, ...]:
    """The token and cost limits that would have no room for an answer after one more round.

    The loop asks this after each round, so that the model can answer while it still has room. It is
    a forecast: the coming call is taken at its likely cost, and the call after that at what it
    would have to reserve.
    """
    state, memory, entry = run.state, run.memory, run.model()
    used, known = state.counts, state.model_state.known_tokens
    added = [*state.messages[state.model_state.known_messages :], *state.observations("")]
    framing = 0
    if uses_estimates(run):
        likely = growth = estimate_of(added)
    elif memory.was_counted:
        likely = growth = int(weight_of(added))
    else:
        likely, growth = int(weight_of(added)), bound_of(added, entry.least_image_bound)
        framing = FRAMING_TOKENS
    # We go by the second largest round, since one long document says little about the next round.
    memory.growths = tuple(sorted((*memory.growths, growth))[-2:])
    growth = memory.growths[0] if len(memory.growths) > 1 else min(likely, _USUAL_GROWTH)

    coming = TokenUsage(
        input_tokens=known + likely,
        output_tokens=(used.output_tokens + used.hidden_tokens) // max(1, used.model_calls),
        cached_input_tokens=known if used.cached_input_tokens else 0,
        cache_write_tokens=likely,
    )
    prices = entry.prices if entry.is_tier_guessed() else entry.highest_prices()
    spent = Spent(total_tokens(coming), cost_of(coming, prices) if prices else 0.0)
    following = Allocation(
        input_tokens=coming.input_tokens + growth + framing,
        output_tokens=0,
        prices=prices,
        uncapped_tokens=entry.uncapped_tokens(),
    )
    short: set[StopReason] = set()
    for node in run.budget.capped_budgets():
        part = node.whole().for_output_alone(prices, among=_PART_FOR_THE_LAST_ANSWER)
        answer = max(1, min(_LAST_ANSWER, part, entry.max_output_tokens or part))
        fitting, limit = node.left().less(spent).for_output(following)
        if fitting < answer:
            short.add(limit)
    # The reverse order puts `max_total_tokens` before `max_cost_usd`, as the manual does.
    return tuple(sorted(short, reverse=True))
