"""What a store can tell a person about its runs and accounts, in listings and in detail.

`_store/details.py` works out the details from a run's records. None of these structs is stored.
"""

from typing import Any, Literal

from msgspec import Struct

from .account import Period
from .limits import Limits, StopReason
from .messages import Message
from .result import Break, PendingCall, Step, TokenUsage, Usage
from .view import Compaction

RunStatus = Literal["running", "queued", "paused", "interrupted", "finished"]


class RunInfo(Struct, frozen=True, kw_only=True):
    """One run in the list that `Store.runs` returns.

    `created_at` and `updated_at` are Unix times, and later runs have a higher `number`. `pending`
    is empty unless the run is paused or interrupted, and `stop_reason` is `None` while it is
    running. `watchers`
    is the number of watches that are being read, in all processes, on a run that has not finished.
    It goes on counting those of a process that has died. `prompt` is the first 200 characters of
    the request, on one line, and `exhausted` and `complete` are as in `Result`.
    """

    run_id: str
    status: RunStatus
    agent: str
    created_at: float
    updated_at: float
    usage: Usage
    pending: list[PendingCall]
    number: int
    stop_reason: StopReason | None
    conversation: str | None
    metadata: dict[str, str]
    watchers: int
    prompt: str = ""
    exhausted: tuple[StopReason, ...] = ()
    complete: bool = False


class AccountInfo(Struct, frozen=True, kw_only=True):
    """An account's caps, and what it has spent in its current period."""

    name: str
    max_cost_usd: float | None
    max_total_tokens: int | None
    period: Period | None
    cost_usd: float
    total_tokens: int


class StepDetails(Struct, kw_only=True):
    """A step, with what went into it and what came out.

    Attributes:
        level: How many steps it is nested under.
        agent: The name of the agent whose run it belongs to.
        number: For a model call, its number among all those of the request, counted from 1.
        turn: For a model call, how many turns its own run has had before.
        arguments: For a tool call or the check of one, the values that it ran with.
        output: The tool's result, the model's text, or the reason why the step failed.
        tokens: For a model call that has ended, all its counts.
    """

    step: Step
    level: int
    agent: str
    number: int | None = None
    turn: int = 0
    arguments: dict[str, Any] | None = None
    output: str = ""
    tokens: TokenUsage | None = None


class PausedCall(Struct, kw_only=True):
    """A call that has waited for a decision or an answer, or still does.

    Attributes:
        agent: The name of the agent that made the call.
        asked_at: The Unix time at which it began to wait.
        expires_at: When it expires, unless the agent that resumes it allows less time.
        is_external: Whether it is a call of an `ExternalTool`, which its client has to run.
        messages: If a sub-agent's call is still pending, the end of that sub-agent's transcript.
        verdict: How its wait ended, or `None` if it has not.
        decided_by: Who decided, if that was recorded.
        text: The reason for a denial, or the answer.
        corrected: The arguments that the approver gave in place of the model's, if any.
    """

    call: PendingCall
    agent: str
    asked_at: float
    expires_at: float
    is_external: bool = False
    messages: tuple[Message, ...] = ()
    verdict: Literal["approved", "denied", "expired", "answered"] | None = None
    decided_by: str | None = None
    decided_at: float | None = None
    text: str = ""
    corrected: dict[str, Any] | None = None


class RunDetails(Struct, frozen=True, kw_only=True):
    """What `Store.details` returns. Known API keys are masked everywhere in it.

    Attributes:
        request: The text of the request.
        answer: As in `Result`, or empty if the run has no ending of its own yet.
        detail: As in `Result`.
        complete: As in `Result`.
        elapsed_seconds: The running time that it has used so far.
        steps: The steps that were asked for. Each comes before those that are nested under it.
        messages: The messages that were asked for, from a transcript that includes its history.
        pending: All the calls that wait now.
        decisions: Those that were asked for of the calls that no longer wait.
        step_count: How many steps there are in all. The other two counts are alike.
    """

    info: RunInfo
    request: str
    answer: str
    detail: str
    complete: bool
    skill: str | None
    limits: Limits
    elapsed_seconds: float
    breaks: list[Break]
    compactions: list[Compaction]
    steps: list[StepDetails]
    messages: list[Message]
    pending: list[PausedCall]
    decisions: list[PausedCall]
    step_count: int
    message_count: int
    decision_count: int


class Prompt(Struct, frozen=True, kw_only=True):
    """What one model call was sent, before it was translated for its provider's API.

    A part is `None` if the run was stored by a release that did not save it.

    Attributes:
        tools: The `name`, `description` and `parameters` of each tool.
        tools_enabled: False if the model had to answer, as on its last turn.
        message_count: How many messages it was sent, even if only some were asked for.
    """

    model: str
    system: str | None
    tools: list[dict[str, Any]] | None
    tools_enabled: bool
    messages: list[Message] | None
    message_count: int
