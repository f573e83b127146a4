"""The events that a request emits while it runs.

Pass a listener as `on_event`, or iterate over `Agent.stream` or `Agent.watch`. Every event has
these fields:

- `run` is a number that distinguishes one call of `handle` from every other in the process. In
  a watch, it counts the runs of the request from 1.
- `step` is the id of the step that the event is about. For an event about a whole run, it is the
  step that the run is nested in, or `None`.
- `depth` is the level of nesting, which is 0 for the outermost run.
- `time` is the number of seconds since the request began.
- `seq` is the position in a watch, which a later watch can continue `after`. Elsewhere it is 0.
"""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct, field

from ._types.limits import Limits, StopReason
from ._types.messages import Message, ToolCall
from ._types.result import Outcome, PendingCall, ResponseInfo, StepKind, TokenUsage, Usage
from ._types.view import CompactionMethod

__all__ = [
    "ApprovalDecided",
    "Compacted",
    "Event",
    "Listener",
    "MessageAdded",
    "RunFinished",
    "RunStarted",
    "StepFinished",
    "StepStarted",
    "TextDelta",
    "TextWithdrawn",
    "UserData",
]


class _Numbered(Struct, frozen=True, kw_only=True):
    """This is a class of its own so that `seq` is keyword-only, and the other fields are not."""

    seq: int = 0


class _Event(_Numbered, frozen=True, tag_field="type"):
    """The fields that all events share. The module's docstring describes them."""

    run: int
    step: int | None
    depth: int
    time: float


class RunStarted(_Event, frozen=True, tag="run_started"):
    """A run began or was resumed.

    Attributes:
        parent_run: The `run` that this one is nested in, if any.
        run_id: The id that the whole request is stored under. It stays the same after a resume.
        conversation: The conversation that the whole request belongs to.
        metadata: The run's metadata, including what it inherits.
    """

    parent_run: int | None
    agent: str
    skill: str | None
    limits: Limits
    run_id: str | None = None
    conversation: str | None = None
    metadata: dict[str, str] = field(default_factory=dict)


class RunFinished(_Event, frozen=True, tag="run_finished"):
    """A run ended or paused. It is that run's last event.

    Attributes:
        pending: If it has paused, the calls that wait for a decision.
    """

    stop_reason: StopReason
    usage: Usage
    pending: tuple[PendingCall, ...] = ()


class UserData(_Event, frozen=True, tag="user_data"):
    """The `user_data` of the call that began or continued a stored run. Only a watch has it.

    It comes before the other events that the call led to.
    """

    data: Any


class ApprovalDecided(_Event, frozen=True, tag="approval_decided"):
    """A call no longer waits for approval. Only a watch has this event.

    Attributes:
        id: The call's `PendingCall.id`.
        arguments: The arguments that the approver gave in place of the model's, if any.
        decided_by: Who has decided, if that was recorded.
    """

    id: str
    verdict: Literal["approved", "denied", "expired"]
    arguments: dict[str, Any] | None
    decided_by: str | None = None


class StepStarted(_Event, frozen=True, tag="step_started"):
    """A model call, a tool call, a policy check or a handler began.

    Attributes:
        parent: The id of the step that this one runs under, if any.
        provider: The API that the model uses, such as `"openai"`, if the model names one.
        is_summary: Whether this model call writes a summary. A summary is not an answer, and has no
            `TextDelta` events.
    """

    parent: int | None
    kind: StepKind
    name: str
    call: ToolCall | None
    provider: str | None = None
    is_summary: bool = False


class StepFinished(_Event, frozen=True, tag="step_finished", omit_defaults=True):
    """A step ended.

    Attributes:
        output: The tool's result, the model's text, or the reason why the step failed.
        stop_reason: Why a run nested in this step stopped short of an answer, as in `Step`.
        exhausted: The limits that runs nested in this step used up, as in `Step`.
        response: For a model call, the `id`, `model` and `finish_reason` that the provider gave.
    """

    kind: StepKind
    name: str
    outcome: Outcome
    output: str
    tokens: TokenUsage | None
    cost_usd: float | None
    stop_reason: StopReason | None = None
    exhausted: tuple[StopReason, ...] = ()
    is_summary: bool = False
    response: ResponseInfo | None = None


class TextDelta(_Event, frozen=True, tag="text_delta"):
    """More of the text that a model step is writing."""

    text: str


class TextWithdrawn(_Event, frozen=True, tag="text_withdrawn"):
    """Discard this step's text so far, because the call failed or the text is not an answer."""


class MessageAdded(_Event, frozen=True, tag="message_added"):
    """A message was added to this run's transcript."""

    message: Message


class Compacted(_Event, frozen=True, tag="compacted"):
    """The model's view of this run's transcript was made smaller. The sizes are estimates.

    Attributes:
        summary: The current summary of the messages that have left the view.
        problem: Why a new summary could not be made, if one was wanted.
    """

    method: CompactionMethod
    tokens_before: int
    tokens_after: int
    context_tokens: int | None
    summary: str
    problem: str | None


Event = (
    RunStarted
    | RunFinished
    | StepStarted
    | StepFinished
    | TextDelta
    | TextWithdrawn
    | MessageAdded
    | Compacted
    | UserData
    | ApprovalDecided
)
"""Any event. Later releases may add kinds, so ignore those that you do not know."""
Listener = Callable[[Event], object]
"""A plain function that must not block. If it raises, that is logged. `on_event` takes one of
these, or a list of them."""
