"""The `Result` of a request, and the structs that it is made of.

`_run/result.py` builds a result from a run's state. Results are saved as JSON and sent by `serve`,
so a new field needs a default.
"""

from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeVar

from msgspec import Struct, field

from .limits import Limits, StopReason
from .messages import Message
from .view import Compaction, LastView

# A type variable can have a default only from Python 3.13, and only type checkers need it.
if TYPE_CHECKING:
    import typing_extensions

    OutputT = typing_extensions.TypeVar("OutputT", default=Any, covariant=True)
else:
    OutputT = TypeVar("OutputT", covariant=True)

StepKind = Literal["model", "tool", "approval", "handler"]
PendingKind = Literal["approval", "input"]
Outcome = Literal["running", "ok", "error", "timeout", "cancelled", "overran", "paused"]


class Step(Struct, gc=False, omit_defaults=True):
    """One piece of work in a request: a model call, a tool call, a policy check or a handler.

    Attributes:
        id: Its number within the outermost request.
        parent: The id of the step that it ran under, if any.
        start: When it began, in seconds since the outermost request began.
        end: When it ended, on the same clock.
        outcome: How it ended. `"overran"` means that it could not be interrupted and finished after
            its deadline. `"paused"` means that it is a sub-agent or a script with a pending call.
        stop_reason: Why a run nested in this step, such as a sub-agent's, stopped short of an
            answer, if it did.
        exhausted: The limits that such nested runs used up, even if they then answered.
        is_summary: Whether it is a model call that summarized older messages, and not a turn.
        call_id: For a call by the model or a script, or the check of one, the `ToolCall.id`.
        input_tokens: All the input of a model call, including `cached_input_tokens`.
        cost_usd: What a model call cost, if that is known. A sub-agent's calls are steps of their
            own, so its tool step has no tokens and no cost.
    """

    id: int
    parent: int | None
    depth: int
    kind: StepKind
    name: str
    start: float
    end: float
    outcome: Outcome
    stop_reason: StopReason | None = None
    exhausted: tuple[StopReason, ...] = ()
    is_summary: bool = False
    call_id: str | None = None
    input_tokens: int = 0
    cached_input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = None


class TokenUsage(Struct, frozen=True, gc=False):
    """The tokens of one model call.

    Attributes:
        input_tokens: All the input, including `cached_input_tokens` and `cache_write_tokens`.
        hidden_tokens: Reasoning that the provider bills as output, but reports only in its total.
        cost_usd: The cost that the provider reports. If it is above zero, it is used in place of
            the model's prices.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cached_input_tokens: int = 0
    cache_write_tokens: int = 0
    hidden_tokens: int = 0
    cost_usd: float | None = None


class ResponseInfo(Struct, frozen=True, omit_defaults=True, gc=False):
    """The id of a reply, the model that wrote it and why it ended, as the provider gave them."""

    id: str | None = None
    model: str | None = None
    finish_reason: str | None = None


class Usage(Struct, frozen=True, gc=False):
    """What a run spent. Every field but `iterations` includes the runs nested in it."""

    iterations: int
    tool_calls: int
    model_calls: int
    input_tokens: int
    output_tokens: int
    cached_input_tokens: int
    cost_usd: float | None
    max_depth: int
    hidden_tokens: int = 0


NO_USAGE = Usage(
    iterations=0,
    tool_calls=0,
    model_calls=0,
    input_tokens=0,
    output_tokens=0,
    cached_input_tokens=0,
    cost_usd=None,
    max_depth=0,
)


class ErrorInfo(Struct, frozen=True, gc=False):
    """Why a model or the store failed. `status` is the HTTP status, where there was one."""

    kind: str
    status: int | None
    message: str
    retryable: bool


class PendingCall(Struct, frozen=True):
    """A call that waits for a decision. `id` is unique in its run, and `Agent.resume` takes it.

    Attributes:
        kind: `"approval"` if the call has yet to run, or `"input"` if its tool has returned `Wait`
            and needs an `Answer`.
        depth: How many levels of sub-agents are above the call.
        script: The code of the script that made the call, if one did.
    """

    id: str
    name: str
    arguments: dict[str, Any]
    reason: str
    depth: int
    kind: PendingKind = "approval"
    script: str | None = None

    def diff(self) -> list[str] | None:
        """If this is an edit of a file, each line of it after a space, a `-` or a `+`."""
        return diff_of_edit(self.name, self.arguments)


def diff_of_edit(tool: str, arguments: dict[str, Any]) -> list[str] | None:
    """The diff has all of the old and the new text, so that it hides nothing from an approver."""
    is_edit = tool.endswith("edit_file") and arguments.keys() == {"path", "old", "new"}
    if not (is_edit and all(isinstance(it, str) for it in arguments.values())):
        return None
    from difflib import SequenceMatcher

    old, new = arguments["old"].split("\n"), arguments["new"].split("\n")
    if old[-1] == new[-1] == "":
        del old[-1], new[-1]
    # Matching lines takes quadratic time.
    blocks = (
        SequenceMatcher(None, old, new).get_opcodes() if len(old) * len(new) <= 250_000 else None
    )
    lines: list[str] = []
    for kind, start, stop, new_start, new_stop in blocks or [("replace", 0, len(old), 0, len(new))]:
        lines += (f"{' ' if kind == 'equal' else '-'}{line}" for line in old[start:stop])
        lines += (f"+{line}" for line in new[new_start:new_stop] if kind != "equal")
    return lines


class Break(Struct, frozen=True, gc=False):
    """A stored run stopped at `time` for `reason`, and was resumed `seconds` later."""

    time: float
    reason: Literal[StopReason, "crash"]
    seconds: float


class Result(Struct, Generic[OutputT], frozen=True):
    """How a request ended. `messages` is valid as the next request's history after any stop.

    Attributes:
        answer: The model's text, or else one sentence on what stopped the request. That sentence
            is safe to show to end users.
        stop_reason: `"answered"`, or why the request stopped without an answer.
        exhausted: The limits that ran out, even if the model then answered.
        complete: Whether it was answered with no limit used up and no prompt truncated by a server,
            including in its sub-agents, and with no sent message left unanswered.
        output: The validated answer, if the request had an `output_type`.
        error: The cause of a `model_error` or a `store_error`.
        skill: The name of the skill that it ran under.
        usage: What it spent.
        limits: The limits that applied.
        elapsed_seconds: Its running time, without pauses.
        steps: Each step that started, nested ones included.
        messages: The transcript, starting with the history that it was given.
        abandoned: The names of tools that could not be stopped, and were left running.
        version: The version of its saved form: 2 with an attachment or a system message, or 1.
        run_id: The id of its stored run.
        pending: The calls that wait for a decision.
        breaks: Each time that its stored run stopped and was resumed, with the `time`, the
            `reason` and the `seconds` in between.
        compactions: Each time that older messages were summarized or trimmed, in this run or in a
            nested one.
        view: Opaque. It lets a request that comes `after` this one reuse the summary.
        detail: If the request stopped without an answer, the full cause and the work done so far.
            It quotes tools, providers and accounts, so it is not for your end users.
        forced_skill: The skill that the caller named, if any. It also applies to a request that
            comes `after` this one.
    """

    answer: str
    stop_reason: StopReason
    exhausted: list[StopReason]
    complete: bool
    output: OutputT | None
    error: ErrorInfo | None
    skill: str | None
    usage: Usage
    limits: Limits
    elapsed_seconds: float
    steps: list[Step]
    messages: list[Message]
    abandoned: list[str]
    version: int = 1
    run_id: str | None = None
    pending: list[PendingCall] = field(default_factory=list)
    breaks: list[Break] = field(default_factory=list)
    compactions: list[Compaction] = field(default_factory=list)
    view: LastView | None = None
    detail: str = ""
    forced_skill: str | None = None


class _Counts(Protocol):
    @property
    def input_tokens(self) -> int: ...
    @property
    def output_tokens(self) -> int: ...
    @property
    def hidden_tokens(self) -> int: ...


def total_tokens(counts: _Counts) -> int:
    """The tokens that count against `max_total_tokens`, for one call or for a whole run."""
    return counts.input_tokens + counts.output_tokens + counts.hidden_tokens


def first_to_run_out(steps: list[Step]) -> Step | None:
    """The first step whose nested run used up a limit, so that its work may be half done.

    A run that was refused for its depth does not count. It never began, and its caller may have
    done the work itself.
    """
    for step in steps:
        if step.exhausted and step.exhausted != ("max_recursion_depth",):
            return step
    return None
