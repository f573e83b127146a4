"""The state of a request, as plain data with no Trio, no I/O and no callables.

A `TreeState` is one request. It has a `RunState` for the outermost call of `handle`, and one for
each run that is nested in that. A run has a transcript, a stage that says what the loop does next,
and a `CallState` for each tool call that is being handled.

Only records (`records.py`) change this state, so replaying a run's records rebuilds it exactly. The
state itself is never stored. But `Request`, `Ending`, `Failure` and `Decided` are stored inside
records, so their fields are a stored format.

Times are seconds of *running time* since the request began. They leave out the time for which a
stored request was paused, queued or crashed, so a resumed run has the time that it had left.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from typing import Any, Literal, NamedTuple

from msgspec import Struct, field

from .._context.history import History
from .._context.view import apply_view
from .._types.account import Account, Spent
from .._types.attachment import Attachment
from .._types.limits import Limits, StopReason
from .._types.messages import (
    INTERRUPTED,
    NOT_RUN,
    AssistantMessage,
    CallStatus,
    HookName,
    Message,
    SystemMessage,
    ToolCall,
    ToolMessage,
    UserMessage,
    index_of_last_request,
)
from .._types.prices import Prices
from .._types.result import (
    Break,
    ErrorInfo,
    Outcome,
    PendingCall,
    PendingKind,
    Step,
    TokenUsage,
    Usage,
)
from .._types.script_report import UNKNOWN, Fate, MadeCall, report_of
from .._types.view import NOTHING_WITHHELD, Compaction, LastView, View, Withheld

# The model is told when it repeats a cycle of up to this many rounds, even if no limit counts it.
_LONGEST_REPORTED_CYCLE = 4

# What the loop does next. It normally cycles through "observe" (check the limits, and add the
# tools' results), "plan" (call the model), "judge" (is the reply an answer?) and "act" (run the
# tools). A run with a skill starts at "skill", and a failed model call leads to "recover".
Stage = Literal["skill", "observe", "plan", "judge", "act", "recover"]

# How far a tool call has got.
#
# - "asked": the model has made the call, or a person has just approved it. It has to be reviewed.
# - "pending": it is waiting for an approval, or its tool has returned `Wait` and needs an answer.
# - "approved": it has passed its review, and has not started.
# - "running": it has started.
# - "lost": a crash or a cancellation interrupted it.
# - "paused": it is a call of a sub-agent or a script, and a call that this has made is pending.
# - "settled": it has its final observation, whether or not it ran.
CallStage = Literal["asked", "pending", "approved", "running", "lost", "paused", "settled"]

# How the model's latest reply ended. "paused" means that the provider paused a long turn, and has
# nothing to do with approvals.
ReplyEnd = Literal["whole", "paused", "truncated"]

# The note after the last observation of a run that stopped in the middle of a round.
_STOPPED = "[The request stopped here. Continuing starts a fresh budget.]"

# The view that shows the whole transcript.
WHOLE = View()


class TreeState(Struct):
    """One request: its outermost run, and every run nested in that."""

    # In the order in which they began, so the outermost run is first.
    runs: list[RunState] = field(default_factory=list)
    next_step_id: int = 1
    # The steps that have begun and not ended, by their ids.
    open_steps: dict[int, OpenStep] = field(default_factory=dict)
    # The latest time that a record has reported.
    time: float = 0.0
    # Whether `request_cancellation` has been called.
    flagged: bool = False
    # Whether any tool or handler has started that is not known to be repeatable.
    may_have_acted: bool = False
    # How many times `ctx.call_tool` has been called.
    direct_calls: int = 0
    # The size of all the results that have been kept for `read_output`.
    kept_chars: int = 0
    # The size of the arguments and the results of all the calls that scripts have made.
    script_chars: int = 0
    # Every request for an approval or an answer by its id, including those that have been decided.
    approvals: dict[str, ApprovalRequest] = field(default_factory=dict)
    breaks: list[Break] = field(default_factory=list)
    # How many items of the stored run's inbox have been applied. See `_store/inbox.py`.
    inbox_read: int = 0
    # Whether the request has been left for a fleet, and no worker has started on it yet.
    is_queued: bool = False
    # These three come from the `Queued` record. The worker applies the client's accounts on top of
    # its own, and refuses the run if it would run one of the gated tools without approval.
    callers_accounts: tuple[Account, ...] = ()
    lifted: tuple[Account, ...] = ()
    callers_gated: frozenset[str] = frozenset()

    def step(self, step: int) -> Step:
        """Look up a step by its id. Ids count from 1, and the outermost run lists every step."""
        return self.runs[0].steps[step - 1]

    def open_step(self, opened: OpenStep) -> None:
        step = opened.step
        self.time, self.next_step_id = step.start, step.id + 1
        self.open_steps[step.id] = opened
        opened.run.steps.append(step)
        for run in opened.run.enclosing:
            run.steps.append(step)

    def close_step(self, step: int, time: float, outcome: Outcome) -> OpenStep:
        closed = self.open_steps.pop(step)
        closed.step.end = self.time = time
        closed.step.outcome = outcome
        return closed


class RunState(Struct, kw_only=True):
    """One call of `handle`, whether a user made it or a tool did."""

    # Its index in `TreeState.runs`.
    number: int
    request: Request
    # The runs that it is nested in, the nearest first, and the step that started it.
    enclosing: tuple[RunState, ...]
    step: int | None
    depth: int
    began: float
    stage: Stage
    # The transcript, starting with the history. It only grows, and `view` says what the model is
    # shown.
    messages: list[Message]
    # The request's history, with its index.
    history: History
    # The ids of the tool calls that the run has added to the transcript.
    call_ids: set[str]
    counts: UsageCounts
    repeats: Repeats
    model_state: ModelState
    # Its own steps, and those of the runs nested in it.
    steps: list[Step] = field(default_factory=list)
    compactions: tuple[Compaction, ...] = ()
    view: View = WHOLE
    # The open round: the calls in the latest reply, until their observations join the transcript.
    round: list[CallState] = field(default_factory=list)
    # The calls that the scripts in the open round have made. Their slots follow the round's.
    script_calls: list[CallState] = field(default_factory=list)
    iterations: int = 0
    # The limits that have run out, and so make this turn the last.
    exhausted: tuple[StopReason, ...] = ()
    # A skill's handler never runs twice, even if a crash interrupted it.
    handler_has_started: bool = False
    # The text of the reply that is to be judged. The parts of a paused turn accumulate here.
    reply: str = ""
    reply_end: ReplyEnd = "whole"
    # The provider's error, if it could not parse the tool call in the model's latest reply.
    unparsed: str | None = None
    # Text that has not become a reply: from an interrupted model call, or from a handler.
    draft: str = ""
    # Whether a server truncated a prompt and we kept the reply, in this run or a nested one.
    has_cut_prompt: bool = False
    # Messages from `Agent.send` that will join the transcript before the next turn.
    unread: tuple[UserMessage, ...] = ()
    # An answer that such a message came too late for, until the model has replied again.
    earlier_answer: str = ""
    # Why a hook has denied an input or a reply. The run then starts nothing more.
    blocked: str | None = None
    # The name under which each long result has been kept, by the id of its call.
    kept_outputs: dict[str, str] = field(default_factory=dict)
    ending: Ending | None = None

    def call(self, slot: int) -> CallState:
        """Look up a call of the open round, or of one of its scripts."""
        own = len(self.round)
        return self.round[slot] if slot < own else self.script_calls[slot - own]

    def calls(self) -> Iterator[CallState]:
        """All the calls that have a slot, in the order of their slots."""
        return chain(self.round, self.script_calls)

    def usage(self) -> Usage:
        counts = self.counts
        return Usage(
            iterations=self.iterations,
            tool_calls=counts.tool_calls,
            model_calls=counts.model_calls,
            input_tokens=counts.input_tokens,
            output_tokens=counts.output_tokens,
            cached_input_tokens=counts.cached_input_tokens,
            cost_usd=counts.cost if counts.priced and not counts.has_unpriced_call else None,
            max_depth=counts.max_depth,
            hidden_tokens=counts.hidden_tokens,
        )

    def reopen_view(self) -> None:
        """Show the whole transcript again, so that it can be fitted to a different window."""
        if self.view.end:
            self.view, model_state = self.view.reopened(), self.model_state
            model_state.known_tokens = model_state.known_messages = model_state.billed_input = 0
            model_state.learnt_window = model_state.fitted_to = None

    def switch_model(self, model: int) -> None:
        """Start afresh with the model at this index, which may have a larger window."""
        model_state = self.model_state
        if model != model_state.model:
            self.reopen_view()
            model_state.billed_input = 0
        model_state.model, model_state.first_tried, model_state.learnt_window = model, None, None
        model_state.retries = model_state.rate_limited = 0
        model_state.overflows = model_state.failed_summaries = 0

    def began_if_resumed_at(self, time: float) -> float:
        """The value of `began` that leaves the run with the time that it had when it stopped.

        While a nested run is paused, the rest of the request may keep running. That time must not
        count against the nested run's own timeout.
        """
        return self.began if self.ending is None else self.began + time - self.ending.time

    def observations(self, note: str) -> list[Message]:
        """A message for each call of the open round, however far it got. `note` ends the last."""
        messages: list[Message] = []
        for call in self.round:
            request, own_note = call.request, note if call is self.round[-1] else ""
            content = call.preface + call.observation
            if call.script_rounds:
                made = [self.call(slot).as_made() for it in call.script_rounds for slot in it.slots]
                content += report_of(made, has_ended_early=call.failed)
            messages.append(
                ToolMessage(
                    content,
                    request.id,
                    request.name,
                    call.failed,
                    own_note,
                    attachments=call.attachments,
                    status=call.status,
                )
            )
        return messages

    def closing_observations(self) -> list[Message]:
        """The messages that make a stopped run's transcript valid as history.

        Providers require a result for every call. These messages are added to the `Result` and not
        to the state, because a resumed run may yet finish the calls.
        """
        return self.observations(_STOPPED) if self.round else []

    def closing_messages(self) -> list[Message]:
        """`closing_observations`, and then any sent messages that the model has not read."""
        closing = self.closing_observations()
        return [*closing, *self.unread] if self.unread else closing

    def can_read_messages(self) -> bool:
        """A provider continues a turn that it paused only if nothing has been added after it."""
        return self.reply_end != "paused" or type(self.messages[-1]) is not AssistantMessage

    def index_of_request(self) -> int | None:
        """The index of the user's request. Without a text, that is the last in the history."""
        history = self.request.history
        return index_of_last_request(history) if self.request.text is None else len(history)

    def with_unique_ids(self, calls: tuple[ToolCall, ...]) -> tuple[ToolCall, ...]:
        """Return `calls`, with new ids in place of any that are missing or already in use."""
        earlier, own, number = self.history.call_ids, self.call_ids, 0
        unique: dict[str, ToolCall] = {}
        for call in calls:
            while not call.id or call.id in earlier or call.id in own or call.id in unique:
                number = max(number, len(earlier) + len(own) + len(unique)) + 1
                call = ToolCall(f"call_{number}", call.name, call.arguments, call.error)
            unique[call.id] = call
        return tuple(unique.values())

    def note_depth(self, depth: int) -> None:
        for run in (self, *self.enclosing):
            run.counts.max_depth = max(run.counts.max_depth, depth)


class Request(Struct, frozen=True, kw_only=True):
    """The arguments and settings of a run that can be stored. `Setup` has the live objects.

    Stores hold it by field name, so a new field needs a default, for the runs that lack it.
    """

    agent: str
    # `None` continues the history.
    text: str | None
    history: list[Message]
    limits: Limits
    skill: str | None
    instructions: str | None
    # Whether every model has prices. If not, the cost is unknown until a provider reports one.
    priced: bool
    # An estimate of the tokens in the system text and the tools, which every turn sends.
    fixed_tokens: int
    max_cycle_rounds: int
    # The names of the tools that need approval, in this run and in every nested run.
    needs_approval: frozenset[str]
    pause_timeout_seconds: float
    # The schema of a typed answer, for a caller who resumes the run without giving the type.
    output_schema: dict[str, Any] | None
    # The names of the tools that were given to `handle`. Whoever resumes the run must have them
    # too.
    own_tools: tuple[str, ...] = ()
    # What the program that began the run noted for the program that resumes it, such as its folder.
    notes: dict[str, Any] | None = None
    accounts: tuple[Account, ...] = ()
    # A checksum of the agent's instructions, so that a batch can tell if they have changed.
    instructions_checksum: int = 0
    attachments: tuple[Attachment, ...] = ()
    # Whether the context window of the first model is known.
    has_window: bool = False
    # The view that the previous request ended with, if this request comes `after` it.
    last_view: LastView | None = None
    # Whether the run was given `deps`. They cannot be stored, so `resume` must be given them again.
    has_deps: bool = False
    # Whether the caller named the skill. It is `None` in older stores.
    is_skill_forced: bool | None = None
    # A checksum of the first model's settings, such as its temperature, for a batch to compare. It
    # is `None` in older stores.
    settings_checksum: int | None = None
    conversation: str | None = None
    # A nested run has only its own pairs here. See `metadata_of`.
    metadata: dict[str, str] | None = None
    allowed_tools: frozenset[str] | None = None
    # The hooks that the run has. Whoever adds text to it must have them too.
    hooks: tuple[HookName, ...] = ()
    # Why `on_input` denied the request. Its text and attachments are then left out.
    blocked: str | None = None
    # The name, description and parameters of each `ExternalTool` that was given to `handle`.
    external_tools: tuple[tuple[str, str, dict[str, Any]], ...] = ()
    max_output_tokens: int | None = None
    user_data: Any = None

    def was_skill_forced(self) -> bool:
        if self.is_skill_forced is None:
            # An older store has this only for runs of the command line, which put it in the notes.
            return bool(self.notes and self.notes.get("skill"))
        return self.is_skill_forced


class Ending(Struct, frozen=True, gc=False):
    """How and when a run stopped."""

    time: float
    reason: StopReason
    answer: str
    exhausted: tuple[StopReason, ...]
    # If this is false the run can be resumed, which discards the ending.
    is_final: bool
    # For `store_error`, what went wrong.
    store_failure: str | None = None
    # Whether `answer` is our explanation of the stop, and not the model's text. Older stores lack
    # it.
    is_summary: bool | None = None
    # Whether a batch cancelled the run, because the input row that asked for it has changed or
    # gone.
    is_withdrawn: bool = False


class CallState(Struct):
    """One tool call of the open round, or of a script in that round.

    At every stage, `observation` is what the model should be told if the run stopped right now:
    first that the call was not run, then that it was interrupted, and at last its output. No
    clean-up is needed to make a stopped run's transcript true.
    """

    request: ToolCall
    stage: CallStage = "asked"
    # How many times the policies have begun to review the call since it last paused. `approval.py`
    # bounds this, in case a policy crashes the process.
    policy_attempts: int = 0
    # The latest request for an approval or an answer, with the decision once there is one.
    approval: ApprovalRequest | None = None
    # How many times the tool has started, and the step of the latest start.
    starts: int = 0
    step: int | None = None
    # For a sub-agent or a script, the running time that passed while its step was paused. Its
    # timeout leaves that out.
    idle: float = 0.0
    observation: str = NOT_RUN
    status: CallStatus | None = "not_run"
    attachments: tuple[Attachment, ...] = ()
    failed: bool = True
    # Text that goes before the observation, if a person has changed the arguments.
    preface: str = ""
    # The validated arguments and the `Tool.runs_as` that a policy or a person was shown. If the
    # call would run with anything else after a restart, it has to be reviewed again.
    values: dict[str, Any] | None = None
    runs_as: str | None = None
    # Whether the tool was `repeatable` when it first started. It is `None` in older stores.
    was_repeatable: bool | None = None
    # Whether an answer has become its observation.
    is_answered: bool = False
    # For a call of `run_script`, all that the script has asked for so far.
    script_rounds: list[ScriptRound] | None = None
    # These four are for a call that a script has made: the script's code, all of the result if
    # `observation` is cut, whether the result is the JSON of a value that is not text, and whether
    # the tool's own timeout ended it.
    script: str | None = None
    whole: str | None = None
    is_json: bool = False
    has_timed_out: bool = False

    def may_have_acted_unseen(self) -> bool:
        """Whether a script's call has timed out, and may have had an effect all the same."""
        return self.has_timed_out and not self.was_repeatable

    def as_made(self) -> MadeCall:
        """What the model may be told of a script's call."""
        fate: Fate = "failed" if self.failed else "ran"
        result = self.observation if self.stage == "settled" else None
        if not self.starts:
            fate, result = "not run", result and result.removeprefix(f"{NOT_RUN}: ")
        elif self.status == "interrupted" or self.stage == "paused" or self.may_have_acted_unseen():
            fate, result = UNKNOWN, None
        elif self.waits_for_input():
            fate = "ran, and had no answer"
        return MadeCall(self.request, fate, result, is_corrected=bool(self.preface))

    def shown_arguments(self) -> dict[str, Any]:
        return self.request.arguments if self.values is None else self.values

    def pin_values(self, values: dict[str, Any] | None, runs_as: str | None) -> None:
        """Remember what a policy or a person was shown, from `CallPaused` or `CallApproved`.

        To save space, `values` is `None` if they equal the call's arguments. `runs_as` is `None`,
        and nothing is pinned, in a request without a store and in the records of older stores.
        """
        if runs_as is not None:
            self.values = self.request.arguments if values is None else values
            self.runs_as = runs_as

    def is_approved_by_a_person(self) -> bool:
        decided = self.approval.decided if self.approval else None
        return decided is not None and decided.verdict == "approved"

    def waits_for_input(self) -> bool:
        return (
            self.stage == "pending" and self.approval is not None and self.approval.kind == "input"
        )

    def settle_without_running(self, observation: str) -> None:
        """Settle a call that has been refused.

        If the call has started before, it may have acted, so the model is still told that it was
        interrupted and never that it was not run.
        """
        if self.stage == "paused":
            self.observation = f"{INTERRUPTED}; the rest was {observation}"
            self.status = "interrupted"
        elif not self.starts:
            self.observation = observation
        self.stage = "settled"


class ScriptRound(NamedTuple):
    """The calls that a script has waited for together. A sleep is a round without calls."""

    # The Unix time that the script's clock showed on its way to these calls.
    clock: float
    # The calls as the script made them. An approver may since have corrected those in `slots`.
    calls: tuple[ToolCall, ...]
    slots: range


class ApprovalRequest(Struct):
    """A request for a decision on one call: its approval, or the answer that it waits for."""

    id: str
    reason: str
    # A Unix time, because running time stands still during a pause.
    asked_at: float
    decided: Decided | None = None
    # The values that the person was shown. It is `None` in older stores.
    shown: dict[str, Any] | None = None
    kind: PendingKind = "approval"
    # Once it is answered, the `WaitingCall.route` of its call.
    route: tuple[str, ...] = ()
    # Every distinct answer that has come. Only the first is `decided`.
    answers: tuple[Decided, ...] = ()


class Decided(Struct, frozen=True):
    """The decision on a pending call. An approval may come with corrected `arguments`."""

    verdict: Literal["approved", "denied", "expired", "answered"]
    reason: str = ""
    arguments: dict[str, Any] | None = None
    answer: str = ""
    # Whether `answer` is the JSON of a value that is not text. A script gets that value back.
    is_json: bool = False


class OpenStep(Struct):
    """A step that has begun and not ended."""

    step: Step
    run: RunState
    # For a tool call that the model or a script made, its state.
    call: CallState | None = None
    # These three are for charging a model call whose reply is lost in a crash: the model's prices,
    # the size of a summary's prompt, and what the call has reserved under the limits.
    prices: Prices | None = None
    summary_input: int = 0
    reserved: Spent | None = None
    # The progress of a nested run that was interrupted, for the step's observation.
    findings: str = ""
    # Whether a nested run has stopped at an account's cap, and will continue if the request is
    # resumed.
    waits_for_account: bool = False


class UsageCounts(Struct, gc=False):
    """What a run and all the runs nested in it have used."""

    # The cost is reported only if `priced` is true and `has_unpriced_call` is false.
    priced: bool
    max_depth: int
    tool_calls: int = 0
    model_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_input_tokens: int = 0
    hidden_tokens: int = 0
    cost: float = 0.0
    has_unpriced_call: bool = False
    # What the limits were charged beyond the figures above, for calls whose bill never came.
    unconfirmed_tokens: int = 0
    unconfirmed_cost: float = 0.0

    def add_model_call(self, tokens: TokenUsage, cost: float | None) -> None:
        self.model_calls += 1
        self.input_tokens += tokens.input_tokens
        self.output_tokens += tokens.output_tokens
        self.cached_input_tokens += tokens.cached_input_tokens
        self.hidden_tokens += tokens.hidden_tokens
        if cost is not None:
            self.cost += cost
            self.priced |= tokens.cost_usd is not None
        elif tokens.input_tokens or tokens.output_tokens:
            self.has_unpriced_call = True


class ModelState(Struct, gc=False):
    """What a run knows about its models: which is in use, its failures, and the prompt's size."""

    # An index into `Setup.models`. After falling back, a run stays with the fallback, so that later
    # turns do not wait for the first model to fail again.
    model: int = 0
    turns: int = 0
    # These four describe the current turn: when this model was first tried, how many retries it has
    # had, its latest failure, and a description of the models that failed before it.
    first_tried: float | None = None
    retries: int = 0
    failure: Failure | None = None
    earlier_failures: str = ""
    # How many of those retries followed a rate limit.
    rate_limited: int = 0
    # The limit that lowered the last call's cap on output, if one did.
    narrowed_by: StopReason | None = None
    # The size of the last prompt, how many messages it covered, and the model that counted it.
    # Later prompts are measured from this, so only their new messages have to be estimated.
    known_tokens: int = 0
    known_messages: int = 0
    counted_by: str = ""
    # The same size, if it is the provider's own count of the current view. Otherwise it is zero.
    billed_input: int = 0
    # The messages that this turn leaves out to see if a content filter then accepts the prompt, and
    # how many such trials the turn has had.
    suspects: Withheld = NOTHING_WITHHELD
    trials: int = 0
    # These two describe the current model: the context window that its refusals suggest, and how
    # many of its summaries in a row have failed in a way that is likely to recur.
    learnt_window: int | None = None
    failed_summaries: int = 0
    # The window that the view was chosen for.
    fitted_to: int | None = None
    # How many times this model has found the current turn's prompt too long.
    overflows: int = 0

    def error(self) -> ErrorInfo:
        """The latest failure, with those of the models that were tried before it."""
        failure = self.failure
        assert failure is not None
        message = failure.message + self.earlier_failures
        return ErrorInfo(failure.kind, failure.status, message, failure.retryable)

    def end_turn(self) -> None:
        self.turns += 1
        self.first_tried, self.retries, self.earlier_failures = None, 0, ""
        self.overflows = self.rate_limited = 0
        self.suspects, self.trials = NOTHING_WITHHELD, 0


class Failure(Struct, frozen=True, kw_only=True, gc=False):
    """A `ModelError` in a form that can be stored."""

    kind: str
    message: str
    status: int | None = None
    retryable: bool = False
    retry_after: float | None = None
    # Whether other calls to the model were succeeding, so that this call only has to wait its turn.
    is_queued: bool = False
    # Whether the runtime has found that no view of the transcript fits this model.
    is_unfit: bool = False
    # Whether a filter refused the prompt itself, before the model wrote anything.
    is_prompt_refused: bool = False


# The failure of a model call that was in flight when the process died.
LOST = Failure(kind="lost", message="the run was interrupted during the model call")


class Repeats(Struct):
    """Detects a model that is going round in circles.

    Each round's calls and outputs are compared with those of the last few rounds. A *cycle* is a
    sequence of rounds that repeats: A B A B is a cycle of length two that has run twice.
    """

    # The length of the longest cycle that counts against `max_repeated_calls`.
    longest_counted: int
    # How many times in a row such a cycle has run. It is 1 after a round that repeats nothing.
    count: int = 0
    # The length of the shortest cycle that has just run twice or more, or zero.
    cycle: int = 0
    # The last few rounds, the latest first.
    _recent: list[object] = field(default_factory=list)
    # For each length n, how many rounds in a row have equalled the round n before them.
    _streaks: dict[int, int] = field(default_factory=dict)

    def add(self, this_round: list[object]) -> None:
        """Add a round, and update `count` and `cycle`. The order of its calls does not matter."""
        if len(this_round) > 1:
            this_round = sorted(this_round, key=repr)
        self.count, self.cycle = 1, 0
        if this_round in self._recent:
            self._extend_streaks(this_round)
        elif self._streaks:
            self._streaks = {}
        self._recent.insert(0, this_round)
        if len(self._recent) > _LONGEST_REPORTED_CYCLE:
            del self._recent[max(self.longest_counted, _LONGEST_REPORTED_CYCLE) :]

    def _extend_streaks(self, this_round: object) -> None:
        before, self._streaks = self._streaks, {}
        for length, earlier in enumerate(self._recent, start=1):
            if earlier == this_round:
                streak = self._streaks[length] = before.get(length, 0) + 1
                times = 1 + streak // length
                if length <= self.longest_counted:
                    self.count = max(self.count, times)
                if times > 1 and not self.cycle:
                    self.cycle = length

    def forget(self) -> None:
        self.count = self.cycle = 0
        self._recent, self._streaks = [], {}


class WaitingCall(NamedTuple):
    """A pending call, and where in the request it is."""

    run: RunState
    slot: int
    call: CallState
    approval: ApprovalRequest
    # The names of the sub-agent tools and scripts that lead to the call, and then its own.
    route: tuple[str, ...]


def open_calls(
    run: RunState, tree: TreeState, route: tuple[str, ...] = (), slots: range | None = None
) -> Iterator[tuple[RunState, int, tuple[str, ...]]]:
    """Find the unsettled calls of `run` and of all below it, as their runs, slots and routes.

    A run or a script whose own call is settled can never continue, so its calls are left out.
    """
    for slot in range(len(run.round)) if slots is None else slots:
        if (call := run.call(slot)).stage == "settled":
            continue
        yield run, slot, (here := (*route, call.request.name))
        if call.script_rounds:
            yield from open_calls(run, tree, here, call.script_rounds[-1].slots)
        elif call.stage in ("running", "lost", "paused"):
            for nested in tree.runs[run.number + 1 :]:
                if nested.step == call.step and not (nested.ending and nested.ending.is_final):
                    yield from open_calls(nested, tree, here)


def waiting_calls(run: RunState, tree: TreeState) -> Iterator[WaitingCall]:
    """Find the pending calls of `run` and of all below it, in the order of the calls."""
    for owner, slot, route in open_calls(run, tree):
        if (call := owner.call(slot)).stage == "pending" and call.approval:
            yield WaitingCall(owner, slot, call, call.approval, route)


def pending_id_of(key: str, run: RunState, call: CallState) -> str:
    """The id under which a call waits for an answer. `key` is the request's random key.

    It depends on nothing that happens later, because the tool hands it out before it returns. It
    cannot be guessed from the id of another call.
    """
    import hashlib

    return hashlib.sha256(f"{key}\n{run.number}\n{call.request.id}".encode()).hexdigest()[:16]


def messages_to_send(messages: list[Message], view: View, history: History) -> tuple[Message, ...]:
    """The messages of a turn. The history's system messages are part of the system text instead."""
    shown = messages if view is WHOLE else apply_view(messages, view)
    if history.system_texts:
        return tuple(it for it in shown if type(it) is not SystemMessage)
    return tuple(shown)


def metadata_of(run: RunState) -> dict[str, str]:
    """A new dict with the run's metadata, and that of the runs which it is nested in."""
    return {
        key: value
        for each in (*reversed(run.enclosing), run)
        for key, value in (each.request.metadata or {}).items()
    }


def pending_calls(run: RunState, tree: TreeState) -> list[PendingCall]:
    """The waiting calls as `Result.pending` shows them."""
    return [
        PendingCall(
            id=waiting.approval.id,
            name=waiting.call.request.name,
            arguments=waiting.call.shown_arguments(),
            reason=waiting.approval.reason,
            depth=waiting.run.depth,
            kind=waiting.approval.kind,
            script=waiting.call.script,
        )
        for waiting in waiting_calls(run, tree)
    ]
