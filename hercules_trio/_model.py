"""The interface between a run and a model.

A `Model` takes a `ModelRequest`, and returns a `ModelReply` or raises a `ModelError`. Those four
are public, and are all that a user's own model needs. Their subclasses here are private, and let
the built-in models in `models/` exchange more detail with `_run/model_step.py`. `ModelEntry` is how
an agent holds a model.
"""

from collections.abc import Callable, Iterator
from functools import partial
from inspect import iscoroutinefunction, signature
from types import MemberDescriptorType
from typing import Any, Protocol, TypeGuard

import trio
from msgspec import Struct, field

from ._context.overflow import TruncationHistory
from ._types.attachment import Attachment
from ._types.messages import Message, ToolCall
from ._types.prices import Prices
from ._types.result import ResponseInfo, TokenUsage
from ._util.errors import ConfigError


class ToolSpec(Struct, frozen=True):
    """A tool as a model sees it. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: dict[str, Any]


class ModelRequest(Struct):
    """The input for one model call.

    From turn to turn, `system` and `tools` stay the same, and `messages` grows until a compaction.
    A call that asks for a summary has no tools, and a `system` text of its own.

    Attributes:
        system: The system text.
        messages: The transcript, or the view of it that fits the context window.
        tools: The tools to offer.
        tools_enabled: False when the model must answer, as on its last turn.
        max_output_tokens: The cap on output, if a limit or the context window imposes one.
        output_schema: The JSON Schema of a typed answer, which the system text also states.
        turn: How many turns this run has had before.
        start_by: A time on Trio's clock. A model that cannot start by then should fail at once,
            and not wait.
        on_text: Call this with each piece of visible text as it arrives.
        cache: A dictionary that lasts for the run, in which a model can keep what it has encoded.
        usage: Set this as usage becomes known, so that a failed or cancelled call is charged.
        reply_schema: A JSON Schema for the whole reply, if the server can enforce one.
        can_shrink: Whether the runtime would answer a `context_overflow` with fewer messages. If
            so, raising that error is better than lowering the cap and getting a short reply.
        earlier_media: The pictures and PDFs of earlier requests, which a model may leave out if its
            server refuses them.
        response: Set this to the provider's details about its reply, for events and traces.
    """

    system: str
    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...]
    tools_enabled: bool
    max_output_tokens: int | None
    output_schema: dict[str, Any] | None
    turn: int
    start_by: float
    on_text: Callable[[str], None]
    cache: dict[object, Any]
    usage: TokenUsage | None = None
    reply_schema: dict[str, Any] | None = None
    can_shrink: bool = False
    earlier_media: tuple[Attachment, ...] = ()
    response: ResponseInfo | None = None


class MeteredRequest(ModelRequest):
    """A request under a limit or an account on tokens or cost.

    A model must not silently send it a second time, since each sending may be billed.
    """

    # The model clears this if the output tokens in its usage are an estimate.
    is_output_counted: bool = True
    # The model sets this if a call broke off and it knows the most that can have been written.
    most_output: int | None = None
    # If the user did not choose the output cap and the server refuses it, the model may try a cap
    # as low as `least_output`. It then reports that cap in `lowered_to`, so that the runtime can
    # ask again with a higher cap if the reply is truncated.
    least_output: int = 0
    lowered_to: int | None = None
    # Whether the reservation covers only the usual prices, so that the call must not be served at a
    # more expensive service tier.
    needs_usual_tier: bool = False


def copy_findings(sent: ModelRequest, request: ModelRequest) -> None:
    """Copy the fields that a model sets, from `sent` to `request`.

    This is for a model that wraps another, and passes on a changed copy of its request.
    """
    request.usage, request.response = sent.usage, sent.response
    if isinstance(request, MeteredRequest) and isinstance(sent, MeteredRequest):
        request.is_output_counted, request.most_output = sent.is_output_counted, sent.most_output
        request.lowered_to = sent.lowered_to


class ModelReply(Struct, frozen=True):
    """A model's turn. The runtime estimates missing `usage` and fills in missing call ids.

    Attributes:
        truncated: Whether an output cap cut the reply off.
        provider_state: Whatever the provider needs sent back later, as JSON. It is kept on the
            `AssistantMessage`.
    """

    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    usage: TokenUsage | None = None
    truncated: bool = False
    provider_state: dict[str, Any] | None = None


class PausedReply(ModelReply, frozen=True):
    """A turn that the provider paused, and continues when the reply is sent back to it."""


class UnstartedReply(ModelReply, frozen=True):
    """The API refused the output cap as too small. This counts as truncated, and is not billed."""


class StatedAnswer(ModelReply, frozen=True):
    """Text that the model marked as its answer, so any call markup in it is only quoted."""


class ModelError(Exception):
    """Raise this in a model for a failed call. It ends up in `Result.error`.

    Args:
        message: What went wrong.
        kind: Such as `"auth"` or `"server"`. `"context_overflow"` asks for a compaction.
        status: The HTTP status, if there was one.
        retryable: Whether to try again, up to the model's `max_retries`.
        retry_after: The delay that the server asked for, in seconds.
    """

    # A built-in model sets this on a rate limit error if its other calls are succeeding. The call
    # then only has to wait its turn, which uses up no retry.
    is_queued = False
    # A built-in model sets this if output had begun, which shows that the prompt was not refused.
    had_output = False

    def __init__(
        self,
        message: str,
        *,
        kind: str = "other",
        status: int | None = None,
        retryable: bool = False,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.kind = kind
        self.status = status
        self.retryable = retryable
        self.retry_after = retry_after


class LostReply(ModelError):
    """The call was sent, and its reply stalled or broke off. The provider may still bill it."""


class StaleConnection(LostReply):
    """A `MeteredRequest` failed on a reused connection, which the server may have closed."""


class Model(Protocol):
    """Anything with this one method is a model.

    The agent also reads these attributes where they exist: `name`, `provider`, `prices`,
    `max_output_tokens`, `context_tokens` and `max_retries`. It enters a model that is an async
    context manager. A batch runs no more rows at once than its `max_concurrency`.

    A model that holds exactly one other model in its attributes is taken to wrap it. Any of those
    attributes that it lacks is read from the inner model. A built-in one is also entered.

    A model may also have `async count_tokens(request)`, which gives the most input tokens that the
    request can be billed for, or `None`. It is called only when a limit or an account has little
    room left.
    """

    async def complete(self, request: ModelRequest, /) -> ModelReply:
        """Take one turn, or raise `ModelError`. Cancellation must stop the generation."""
        ...


# The attributes that `ModelEntry` reads, with their defaults. A model that wraps another forwards
# these. One that affects what is sent or charged also needs a field in the cassette's `Traits`.
OPTIONAL_ATTRIBUTES: dict[str, object] = {
    **dict.fromkeys(("name", "provider", "max_output_tokens", "max_retries", "max_concurrency")),
    **dict.fromkeys(("context_tokens", "prices", "highest_prices", "look_up_prices")),
    **dict.fromkeys(("extra_bytes", "least_image_bound", "uncapped_tokens"), 0),
    **dict.fromkeys(("has_default_cap", "is_scripted", "lowers_its_cap"), False),
    **dict.fromkeys(("is_tier_guessed", "obeys_tiers"), False),
}


_MISSING = object()


def check_model(model: object) -> None:
    if not callable(getattr(model, "complete", None)):
        raise ConfigError(f"{model!r} is not a model: see hercules_trio.models")


def wrapping_chain(model: Model) -> list[Model]:
    """`model`, then the model that it wraps, and so on.

    A wrapper that only logs or edits requests seldom thinks to pass on the prices and the retries,
    and without them a request would silently have no cost and fail at the first rate limit.
    """
    chain = [model]
    while not type(chain[-1]).__module__.startswith(f"{__package__}."):
        held = {id(it): it for it in _own_values(chain[-1]) if _is_model(it)}
        if len(held) != 1 or any(id(it) in held for it in chain):
            break
        chain += held.values()
    return chain


def _first_attribute(chain: list[Model], name: str, default: Any) -> Any:
    for model in chain:
        if (value := getattr(model, name, _MISSING)) is not _MISSING:
            return value
        # Prices that a wrapper sets replace all that the inner model knows of its own.
        if name in ("highest_prices", "look_up_prices") and hasattr(model, "prices"):
            break
    return default


def _own_values(model: object) -> Iterator[object]:
    """The values of an object's attributes, without running any of its properties."""
    yield from getattr(model, "__dict__", {}).values()
    for kind in type(model).__mro__:
        for name, member in vars(kind).items():
            if isinstance(member, MemberDescriptorType):
                yield getattr(model, name, None)


def _is_model(value: object) -> TypeGuard[Model]:
    """Many clients have a `complete` of their own, so it has to be one that takes a request."""
    if not iscoroutinefunction(complete := getattr(type(value), "complete", None)):
        return False
    return hasattr(value, "prices") or "request" in str(signature(complete)).lower()


class ModelEntry(Struct, eq=False):
    """A model, with its optional attributes and what one agent has learnt about it."""

    model: Model
    # The model and those that it wraps. Read an optional attribute with `attribute`.
    chain: list[Model]
    name: str
    prices: Prices | None
    max_output_tokens: int | None
    max_retries: int
    provider: str | None
    # Whether to ask for the answer after an empty reply to a tool's result. That is more than a
    # plain retry, so it is done unless the model explicitly has `max_retries = 0`.
    may_ask_again: bool
    # The bytes that the model adds to each request, such as its `extra_body`.
    extra_bytes: int
    # The tokens to reserve for any picture, however small.
    least_image_bound: int
    # Whether the user set `max_output_tokens`. If it is only a default, a call may get a lower cap.
    has_chosen_cap: bool
    # Whether it plays a script, so that no provider bills it.
    is_scripted: bool
    # Whether it tries a lower cap by itself when its server refuses one.
    lowers_its_cap: bool
    # Whether its server is sure to obey a request for the usual tier. A gateway may drop that.
    obeys_tiers: bool
    # Limits this agent's concurrent calls to the model's `max_concurrency`, if it has one.
    gate: trio.Semaphore | None
    # The warnings that have been logged, which each request of a batch would otherwise repeat.
    warnings: set[str]
    # Once the server has refused a cap that the runtime chose, the highest cap to start calls with.
    largest_start: int | None = None
    # The evidence so far that the server silently truncates prompts.
    cuts: TruncationHistory = field(default_factory=TruncationHistory)

    def attribute(self, name: str, default: Any) -> Any:
        return _first_attribute(self.chain, name, default)

    def context_tokens(self) -> int | None:
        """The context window. It is read each time, since a model may learn it from its server."""
        tokens = self.attribute("context_tokens", None)
        return tokens if isinstance(tokens, int) and tokens > 0 else None

    def highest_prices(self) -> Prices | None:
        """The prices to reserve at, which rise if the model is served at a more expensive tier."""
        return self.attribute("highest_prices", None) or self.prices

    def is_tier_guessed(self) -> bool:
        """Whether `highest_prices` is only a precaution, and the usual tier can be asked for."""
        return bool(self.attribute("is_tier_guessed", False))

    def uncapped_tokens(self) -> int:
        """The tokens that the model may write beyond its cap. It may learn this from a reply."""
        return int(self.attribute("uncapped_tokens", 0))

    def look_up_prices(self) -> None:
        """Have a built-in model find its prices, or raise `ConfigError`. Skip other models."""
        if look_up := self.attribute("look_up_prices", None):
            self.prices = look_up()

    @classmethod
    def of(cls, model: Model) -> "ModelEntry":
        chain = wrapping_chain(model)
        read = partial(_first_attribute, chain)
        at_once = read("max_concurrency", None)
        cap = read("max_output_tokens", None)
        return cls(
            model=model,
            chain=chain,
            name=read("name", None) or type(model).__name__,
            prices=read("prices", None),
            max_output_tokens=cap,
            max_retries=read("max_retries", 0),
            provider=read("provider", None),
            may_ask_again=read("max_retries", None) != 0,
            extra_bytes=read("extra_bytes", 0),
            least_image_bound=read("least_image_bound", 0),
            has_chosen_cap=bool(cap) and not read("has_default_cap", False),
            is_scripted=read("is_scripted", False),
            lowers_its_cap=read("lowers_its_cap", False),
            obeys_tiers=read("obeys_tiers", False),
            warnings=set(),
            gate=trio.Semaphore(at_once) if isinstance(at_once, int) and at_once > 0 else None,
        )
