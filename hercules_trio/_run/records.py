"""The records: everything that can happen to a run, as data.

The loop never changes its state (`state.py`) directly. It commits a record to the journal, and the
record's `apply` makes the change. A store saves the same records, so `fold` can rebuild the state
in another process, and the loop carries on from there. Events and the `Result` are derived from the
records too, so none of these can disagree.

That depends on three rules.

1. `apply` reads only the record and the state. Whatever was measured or decided, such as the time,
   a price or a policy's answer, is a field of the record. Replaying it runs no user code.
2. Every record leaves a state that the loop can continue from, because a crash can come after any
   of them.
3. Records are a stored format. A store holds the name of the class and then the fields in order, so
   neither can change without a migration, except that a record may gain a last field with a
   default. Changing an `apply` changes the meaning of records that are already stored.

A run commits `RunEnded` however it stops. If that ending is not final, as after a pause, resuming
discards it. A crash leaves no ending, and may leave steps open, which `close_lost_steps` in
`recovery.py` closes.

A `time` is in seconds of running time, as in `state.py`, and a `step` is the id of a `Step`.
"""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from .._context.history import NO_HISTORY, indexed
from .._types.account import Account, Spent
from .._types.attachment import Attachment
from .._types.limits import Limits, StopReason
from .._types.messages import (
    INTERRUPTED,
    NOT_RUN,
    RUN_SCRIPT,
    AssistantMessage,
    HookName,
    Message,
    SystemMessage,
    ToolCall,
    UserMessage,
    is_request,
)
from .._types.prices import Prices
from .._types.result import Break, Outcome, ResponseInfo, Step, StepKind, TokenUsage
from .._types.view import NOTHING_WITHHELD, Compaction, CompactionMethod, View, Withheld
from .._util.json_shape import is_same_json
from .._util.text import cut
from .state import (
    WHOLE,
    ApprovalRequest,
    CallStage,
    CallState,
    Decided,
    Ending,
    Failure,
    ModelState,
    OpenStep,
    Repeats,
    ReplyEnd,
    Request,
    RunState,
    ScriptRound,
    TreeState,
    UsageCounts,
)

# The outcomes of a step that leave its call open, and the stage that the call is then at.
_UNFINISHED: dict[Outcome, CallStage] = {"cancelled": "lost", "paused": "paused"}
_LONGEST_LATE_ANSWER = 20_000


class BaseRecord(Struct, frozen=True, tag=True, array_like=True, omit_defaults=True, gc=False):
    """One thing that happened to a run. The options of the struct define its stored form."""

    def apply(self, run: RunState, tree: TreeState) -> None:
        """Change the state. `run` is the run that this happened to, and `tree` is its request."""
        raise NotImplementedError


# The course of a run: its beginning, its turns and rounds, and its end.


class RunBegan(Struct, frozen=True, kw_only=True, tag=True, array_like=True, gc=False):
    """The first record of a run. It creates the run's state, so it has `begin` and no `apply`."""

    time: float
    request: Request
    # For a nested run, the number of the outer run and the step that started this one.
    outer: int | None
    step: int | None
    depth: int
    max_depth: int

    def begin(self, tree: TreeState) -> RunState:
        request = self.request
        history = indexed(request.history)
        messages = history.copy()
        if request.text is not None:
            messages.append(UserMessage(request.text, request.attachments))
        elif request.blocked is None and isinstance(
            _last_non_system_message(messages), AssistantMessage
        ):
            # The history ends with the model's own message, and the model needs something to reply
            # to.
            messages.append(UserMessage("[Continue.]", is_note=True))
        outer = None if self.outer is None else tree.runs[self.outer]
        run = RunState(
            number=len(tree.runs),
            request=request,
            enclosing=(outer, *outer.enclosing) if outer else (),
            step=self.step,
            depth=self.depth,
            began=self.time,
            stage="skill" if request.skill and request.text is not None else "observe",
            messages=messages,
            history=history,
            call_ids=set(),
            counts=UsageCounts(request.priced, min(self.depth, self.max_depth)),
            repeats=Repeats(request.max_cycle_rounds),
            model_state=ModelState(),
            blocked=request.blocked,
        )
        # A request that comes `after` another starts from the view and the token count of that
        # request.
        if (last := request.last_view) is not None:
            run.view, model_state = last.view, run.model_state
            model_state.fitted_to = last.window
            if request.text is None and request.blocked is None and last.view.withheld.messages:
                # This run continues the last request in its history, so it has to send that
                # message, even if a filter refused it before.
                asked = [index for index, it in enumerate(messages) if is_request(it)]
                withheld = last.view.withheld.minus(Withheld(tuple(asked[-1:])))
                run.view = replace(last.view, withheld=withheld)
            if last.tokens is not None:
                model_state.known_tokens = max(1, last.tokens + request.fixed_tokens)
                model_state.known_messages, model_state.counted_by = last.messages, last.model
                model_state.billed_input = last.billed_input
        # A run that is too deep does no work, so it adds nothing to the depth reached.
        if outer and self.depth <= self.max_depth:
            outer.note_depth(self.depth)
        tree.runs.append(run)
        tree.time = self.time
        return run


def _last_non_system_message(messages: list[Message]) -> Message | None:
    return next((it for it in reversed(messages) if type(it) is not SystemMessage), None)


class Restarted(BaseRecord, frozen=True):
    """A stored request is being resumed, after a crash or after an ending that was not final.

    It is committed once for the whole request, and adds an entry to `Result.breaks`.
    """

    # After a crash, this includes the time for which the process was seen to live after its last
    # record.
    time: float
    # The seconds for which the request was not running.
    waited: float
    # What the caller who resumed it has asked to save. Only watchers read this.
    user_data: Any = None

    def apply(self, run: RunState, tree: TreeState) -> None:
        ending, run.ending, tree.time = run.ending, None, self.time
        tree.breaks.append(Break(self.time, ending.reason if ending else "crash", self.waited))
        if ending and ending.reason == "model_error":
            # Every model had failed. Take the turn again, starting with the first model.
            run.switch_model(0)
            run.model_state.earlier_failures = ""
            run.stage = "plan"


class Queued(BaseRecord, frozen=True):
    """A client of a fleet has left the request for a worker. The wait does not count as running.

    The fields carry what the client's own agent would have enforced, so that a worker with a more
    lenient configuration cannot relax it.
    """

    limits: Limits
    needs_approval: frozenset[str]
    accounts: tuple[Account, ...]
    # The accounts that were given to `resume`, which may raise the caps of earlier ones.
    lifted: tuple[Account, ...]
    # The tools that need approval anywhere in the client's agent, including its sub-agents.
    gated: frozenset[str]

    def apply(self, run: RunState, tree: TreeState) -> None:
        run.request = replace(run.request, limits=self.limits, needs_approval=self.needs_approval)
        tree.is_queued, tree.callers_accounts, tree.lifted = True, self.accounts, self.lifted
        tree.callers_gated = self.gated


class RunResumed(BaseRecord, frozen=True):
    """A run continues, under the settings of the agent that has resumed it.

    That agent may have a lower ceiling, other accounts, fewer models, or more tools that need
    approval.
    """

    time: float
    limits: Limits
    model: int
    needs_approval: frozenset[str]
    accounts: tuple[Account, ...] = ()
    # Whether the model may now have room for more of the transcript than the view shows.
    reopens_view: bool = False
    has_deps: bool = False
    hooks: tuple[HookName, ...] = ()

    def apply(self, run: RunState, tree: TreeState) -> None:
        run.request = replace(
            run.request,
            limits=self.limits,
            needs_approval=self.needs_approval,
            accounts=self.accounts,
            has_deps=self.has_deps or run.request.has_deps,
            hooks=self.hooks or run.request.hooks,
        )
        run.model_state.model = self.model
        tree.is_queued = False
        if self.reopens_view:
            run.reopen_view()
        # The current turn began under the old limit on iterations. Under the new one it may be the
        # last.
        is_spent = run.iterations >= self.limits.max_iterations
        if is_spent and run.stage in ("plan", "recover", "judge") and not run.exhausted:
            run.exhausted = ("max_iterations",)
        run.began, run.ending, tree.time = run.began_if_resumed_at(self.time), None, self.time


class HandlerAnswered(BaseRecord, frozen=True):
    """A skill's handler returned this text. It is a draft until `SkillAnswered` accepts it."""

    text: str

    def apply(self, run: RunState, tree: TreeState) -> None:
        run.draft = self.text


class SkillAnswered(BaseRecord, frozen=True):
    """The skill has answered without the model. The loop treats the text as the model's reply."""

    text: str

    def apply(self, run: RunState, tree: TreeState) -> None:
        run.messages.append(AssistantMessage(self.text))
        run.reply, run.draft = self.text, ""
        run.stage = "judge"


class SkillPassed(BaseRecord, frozen=True):
    """The skill has no usable answer of its own, so the request goes to the model."""

    def apply(self, run: RunState, tree: TreeState) -> None:
        run.draft = ""
        run.stage = "observe"


class TurnBegan(BaseRecord, frozen=True):
    """The last round's results and any sent messages join the transcript. The model is next."""

    # The limits that have run out. If there are any, this is the last turn, and tools are off.
    exhausted: tuple[StopReason, ...]
    # A note for the model about its remaining budget, which follows the results.
    note: str

    def apply(self, run: RunState, tree: TreeState) -> None:
        if run.round:
            run.messages += run.observations(self.note)
            run.round, run.script_calls = [], []
        if run.unread and run.can_read_messages():
            run.messages += run.unread
            run.unread = ()
        run.exhausted = self.exhausted
        run.stage = "plan"


class RoundBegan(BaseRecord, frozen=True):
    """The calls in the model's reply are about to be handled. This uses up one iteration."""

    def apply(self, run: RunState, tree: TreeState) -> None:
        run.iterations += 1
        run.reply = ""
        run.stage = "act"


class RoundEnded(BaseRecord, frozen=True):
    """Every call of the round is settled. The round is compared with earlier ones for repeats."""

    # Whether a `polling` tool ran. It is meant to be called repeatedly, so it resets the count.
    polled: bool

    def apply(self, run: RunState, tree: TreeState) -> None:
        if self.polled:
            run.repeats.forget()
        else:
            run.repeats.add(
                [
                    (c.request.name, c.request.arguments, c.observation, c.attachments)
                    for c in run.round
                ]
            )
        run.stage = "observe"


class SentBack(BaseRecord, frozen=True):
    """A reply had no calls and was not an answer. Another turn is taken, for one iteration."""

    # What the model is told to correct, or `None` to let it continue a turn that its provider
    # paused.
    correction: str | None

    def apply(self, run: RunState, tree: TreeState) -> None:
        run.iterations += 1
        if self.correction is not None:
            run.messages.append(UserMessage(self.correction, is_note=True))
            run.reply = ""
        run.stage = "observe"


class MessageArrived(BaseRecord, frozen=True):
    """A message has come from `Agent.send`, or with a `resume`. The next turn will read it."""

    text: str
    attachments: tuple[Attachment, ...] = ()
    is_from_inbox: bool = True

    def apply(self, run: RunState, tree: TreeState) -> None:
        run.unread += (UserMessage(self.text, self.attachments),)
        tree.inbox_read += self.is_from_inbox


class TurnAdded(BaseRecord, frozen=True):
    """A message came while the model wrote its answer. Another turn is taken, for one iteration."""

    def apply(self, run: RunState, tree: TreeState) -> None:
        run.iterations += 1
        run.earlier_answer, run.reply = run.reply, ""
        run.stage = "observe"


class Blocked(BaseRecord, frozen=True):
    """A hook has denied a reply or a sent message, whose text is kept nowhere."""

    reason: str
    is_from_inbox: bool = False

    def apply(self, run: RunState, tree: TreeState) -> None:
        run.blocked = self.reason
        tree.inbox_read += self.is_from_inbox


class DepthReached(BaseRecord, frozen=True):
    """User code entered a deeper level with `tick_recursion`, without starting a run or a call."""

    depth: int

    def apply(self, run: RunState, tree: TreeState) -> None:
        run.note_depth(self.depth)


class Flagged(BaseRecord, frozen=True):
    """Someone called `request_cancellation`. The request starts nothing new, even if resumed."""

    def apply(self, run: RunState, tree: TreeState) -> None:
        tree.flagged = True


class RunEnded(BaseRecord, frozen=True):
    """A run has stopped, for any reason. A nested run also reports to the step that started it."""

    ending: Ending
    # Whether an exception, such as a cancellation, left `handle`, so that its caller got no result.
    is_aborted: bool = False

    def apply(self, run: RunState, tree: TreeState) -> None:
        run.ending, tree.time = self.ending, self.ending.time
        # Otherwise the calling model could simply try again in other words.
        if self.ending.reason == "blocked":
            for outer in run.enclosing:
                outer.blocked = run.blocked
        if run.step is None or (outer_step := tree.open_steps.get(run.step)) is None:
            return
        if self.ending.reason != "answered" and outer_step.step.stop_reason is None:
            outer_step.step.stop_reason = self.ending.reason
        outer_step.waits_for_account = (
            self.ending.reason == "account_exhausted" and not self.ending.is_final
        )
        if not outer_step.waits_for_account:
            outer_step.step.exhausted = tuple(
                dict.fromkeys(outer_step.step.exhausted + self.ending.exhausted)
            )
        # Keep the run's progress for the observation of the interrupted step. A run that was begun
        # from another thread or loop is cancelled with its step, but returns and is not aborted.
        was_stopped = self.is_aborted or self.ending.reason in ("timeout", "cancelled")
        if was_stopped or outer_step.waits_for_account:
            outer_step.findings = self.ending.answer


class RunForgotten(BaseRecord, frozen=True):
    """Frees the transcript of a nested run that has returned its result and cannot be resumed.

    A tool may make thousands of nested requests, and their transcripts must not pile up in memory.
    """

    def apply(self, run: RunState, tree: TreeState) -> None:
        assert run.ending is not None
        run.request = replace(run.request, text=None, history=[], attachments=(), last_view=None)
        run.history, run.view = NO_HISTORY, WHOLE
        run.ending = replace(run.ending, answer="")
        run.messages, run.round, run.script_calls, run.reply, run.draft = [], [], [], "", ""
        run.repeats.forget()


# Model calls, and recovery from their failures.


class ModelCalled(BaseRecord, frozen=True, kw_only=True):
    """The model is about to be called for a turn. A stored run saves this before the call."""

    time: float
    step: int
    name: str
    provider: str | None
    # For estimating the cost, if a crash loses the reply.
    prices: Prices | None
    # The limit that lowered the call's cap on output, if one did.
    narrowed_by: StopReason | None

    def apply(self, run: RunState, tree: TreeState) -> None:
        tree.open_step(OpenStep(self._step(run, is_summary=False), run, prices=self.prices))
        model_state = run.model_state
        model_state.narrowed_by = self.narrowed_by
        if model_state.first_tried is None:
            model_state.first_tried = self.time

    def _step(self, run: RunState, *, is_summary: bool) -> Step:
        return Step(
            id=self.step,
            parent=run.step,
            depth=run.depth,
            kind="model",
            name=self.name,
            start=self.time,
            end=self.time,
            outcome="running",
            is_summary=is_summary,
        )


class PromptSaved(BaseRecord, frozen=True):
    """What the model call that has just begun is sent, apart from the transcript.

    Each field is the digest of a JSON file in the store, which all the runs that need it share. The
    system text and the tools of a turn also hold for the run's later turns, until the next such
    record. Only `_store/details.py` reads this, and older stores lack it.
    """

    system: str
    tools: str
    # The messages of a call for a summary, which cannot be worked out from the transcript.
    messages: str | None = None

    def apply(self, run: RunState, tree: TreeState) -> None:
        """A resumed run gets its system text and its tools from the agent that resumes it."""


class Reserved(BaseRecord, frozen=True):
    """What a model call has reserved under the limits on tokens and cost.

    Budgets live only in memory. If a crash loses the reply, this record tells the resumed run how
    much the provider may have billed.
    """

    step: int
    amount: Spent

    def apply(self, run: RunState, tree: TreeState) -> None:
        tree.open_steps[self.step].reserved = self.amount


class ChargedUnconfirmed(BaseRecord, frozen=True):
    """The bill for a model call never came, so the limits were charged `amount` beyond its usage.

    `Result.usage` does not include the amount. It is recorded so that a restored budget does.
    """

    amount: Spent

    def apply(self, run: RunState, tree: TreeState) -> None:
        for each in (run, *run.enclosing):
            each.counts.unconfirmed_tokens += self.amount.total_tokens
            each.counts.unconfirmed_cost += self.amount.cost_usd


class ModelCallEnded(BaseRecord, frozen=True, kw_only=True):
    """The base of the records that end a model call.

    One record both closes the step and charges the call, so a crash cannot separate the two.
    """

    time: float
    step: int
    outcome: Outcome
    tokens: TokenUsage
    cost: float | None

    def _charge(self, run: RunState, tree: TreeState) -> Step:
        step, tokens = tree.close_step(self.step, self.time, self.outcome).step, self.tokens
        step.input_tokens, step.output_tokens = tokens.input_tokens, tokens.output_tokens
        step.cached_input_tokens, step.cost_usd = tokens.cached_input_tokens, self.cost
        run.counts.add_model_call(tokens, self.cost)
        for outer in run.enclosing:
            outer.counts.add_model_call(tokens, self.cost)
        return step


class ModelReplied(ModelCallEnded, frozen=True, kw_only=True):
    """The model's reply joins the transcript, and its tool calls become the open round."""

    message: AssistantMessage
    end: ReplyEnd
    # Whether `tokens.input_tokens` is the provider's count and not an estimate. Older stores lack
    # it.
    is_input_counted: bool = False
    response: ResponseInfo | None = None
    # Whether watchers may have been shown unfinished text that the message does not begin with.
    is_rewritten: bool = False

    def apply(self, run: RunState, tree: TreeState) -> None:
        step = self._charge(run, tree)
        model_state, message = run.model_state, self.message
        model_state.end_turn()
        model_state.known_tokens = self.tokens.input_tokens
        model_state.known_messages = len(run.messages)
        model_state.counted_by = step.name
        model_state.billed_input = self.tokens.input_tokens if self.is_input_counted else 0
        # Providers refuse an empty message, unless it carries the state of a turn that they paused.
        is_resumable = self.end == "paused" and message.provider_state
        if message.content or message.tool_calls or is_resumable:
            run.messages.append(message)
        for call in message.tool_calls:
            run.call_ids.add(call.id)
            run.round.append(CallState(call))
        run.reply += message.content
        run.reply_end, run.unparsed = self.end, None
        run.draft = run.earlier_answer = ""
        run.stage = "judge"


class ModelFailed(ModelCallEnded, frozen=True, kw_only=True):
    """A model call ended without a reply that can be used."""

    # `None` if the call was cancelled or its reply was dropped. The stage then stays `plan`, so a
    # run that continues takes the same turn again.
    failure: Failure | None
    # The text that the model had written by then.
    written: str = ""
    response: ResponseInfo | None = None

    def apply(self, run: RunState, tree: TreeState) -> None:
        self._charge(run, tree)
        run.draft = self.written or run.draft
        if self.failure is not None and self.failure.kind == "bad_tool_call":
            # The model did reply, with a call that cannot be parsed. It is asked to correct that,
            # which costs an iteration and not a retry.
            run.model_state.end_turn()
            run.unparsed = self.failure.message
            run.stage = "judge"
        elif self.failure is not None:
            run.model_state.failure = self.failure
            run.stage = "recover"


class Retried(BaseRecord, frozen=True):
    """The same model is called again after a failure."""

    # Whether this uses up a retry. A rate limit does not if other calls to the model are
    # succeeding, because this call is merely waiting its turn. The retries that were spent on
    # earlier rate limits are then given back as well.
    counts: bool

    def apply(self, run: RunState, tree: TreeState) -> None:
        model_state = run.model_state
        assert model_state.failure is not None
        if self.counts:
            model_state.retries += 1
            model_state.rate_limited += model_state.failure.kind == "rate_limit"
        else:
            model_state.retries -= model_state.rate_limited
            model_state.rate_limited = 0
        run.stage = "plan"


class AskedAgain(BaseRecord, frozen=True):
    """The model's reply was empty, so it is retried with `text` added to the transcript."""

    text: str

    def apply(self, run: RunState, tree: TreeState) -> None:
        run.messages.append(UserMessage(self.text, is_note=True))
        run.model_state.retries += 1
        run.model_state.turns += 1
        run.stage = "plan"


class FellBack(BaseRecord, frozen=True):
    """The model has failed for good, and the run moves on to the next fallback."""

    # Describes this failure. It is added to the error if the next model fails too.
    note: str

    def apply(self, run: RunState, tree: TreeState) -> None:
        run.switch_model(run.model_state.model + 1)
        run.model_state.earlier_failures += self.note
        run.stage = "plan"


# Changes to what the model is shown: compaction, and withholding messages from a content filter.


class SummaryCalled(ModelCalled, frozen=True, kw_only=True):
    """The model is about to be asked for a summary. The call does not count as a turn."""

    # An estimate of the prompt, to charge if a crash loses the reply.
    input_tokens: int

    def apply(self, run: RunState, tree: TreeState) -> None:
        step = self._step(run, is_summary=True)
        tree.open_step(OpenStep(step, run, prices=self.prices, summary_input=self.input_tokens))


class Summarized(ModelCallEnded, frozen=True, kw_only=True):
    """The summary now covers more of the transcript. No message is hidden until `ViewChanged`.

    After a crash between the two, the compaction is due again, and continues from this summary.
    """

    text: str
    # It covers the messages before the index `summarized`, and `offset` characters of the next.
    summarized: int
    offset: int
    response: ResponseInfo | None = None

    def apply(self, run: RunState, tree: TreeState) -> None:
        self._charge(run, tree)
        run.view = replace(
            run.view, summary=self.text, summarized=self.summarized, offset=self.offset
        )
        run.model_state.failed_summaries = 0


class SummaryFailed(ModelCallEnded, frozen=True, kw_only=True):
    """A call for a summary failed, or was cancelled."""

    problem: str
    # How much to add to `failed_summaries`. It is zero for a failure that is likely to pass.
    strikes: int

    def apply(self, run: RunState, tree: TreeState) -> None:
        self._charge(run, tree)
        run.model_state.failed_summaries += self.strikes


class ViewChanged(BaseRecord, frozen=True, kw_only=True):
    """A compaction is complete, and from now on the model is shown `view`."""

    time: float
    view: View
    method: CompactionMethod
    tokens_before: int
    tokens_after: int
    window: int | None
    # Why there is no new summary, if the compaction should have had one.
    problem: str | None

    def apply(self, run: RunState, tree: TreeState) -> None:
        run.view, run.stage, tree.time = self.view, "plan", self.time
        run.model_state.fitted_to = self.window
        # The provider's last count was of the old view, so our estimate of the new view replaces
        # it.
        run.model_state.known_tokens, run.model_state.billed_input = self.tokens_after, 0
        run.model_state.known_messages = len(run.messages)
        done = Compaction(self.time, run.step, self.method, self.tokens_before, self.tokens_after)
        for each in (run, *run.enclosing):
            each.compactions += (done,)


class Overflowed(BaseRecord, frozen=True):
    """A prompt was too long for the model. It is tried again with less, which uses no retry."""

    # The size that the context window is now believed to have.
    window: int
    # The size of the prompt, if the refusal showed that our estimate was wrong.
    tokens: int | None = None

    def apply(self, run: RunState, tree: TreeState) -> None:
        model_state = run.model_state
        model_state.learnt_window = self.window
        model_state.overflows += 1
        if self.tokens is not None:
            model_state.known_tokens, model_state.known_messages = self.tokens, len(run.messages)
            model_state.billed_input = 0
        run.stage = "plan"


class FoundUnfit(BaseRecord, frozen=True):
    """The prompt cannot be made to fit this model, so the run must fall back or stop."""

    message: str
    status: int | None = None

    def apply(self, run: RunState, tree: TreeState) -> None:
        run.model_state.failure = Failure(
            kind="context_overflow", message=self.message, status=self.status, is_unfit=True
        )
        run.stage = "recover"


class MessagesWithheld(BaseRecord, frozen=True):
    """A content filter refused the prompt, and it is tried again without `suspects`.

    The filter does not say which message it objects to, so `recovery.py` tries several sets. Each
    replaces the set before it, and none uses up a retry. An empty set means that every trial
    failed.
    """

    suspects: Withheld

    def apply(self, run: RunState, tree: TreeState) -> None:
        model_state = run.model_state
        withheld = run.view.withheld.minus(model_state.suspects).plus(self.suspects)
        run.view, run.stage = replace(run.view, withheld=withheld), "plan"
        model_state.suspects, model_state.billed_input = self.suspects, 0
        model_state.trials = 0 if self.suspects == NOTHING_WITHHELD else model_state.trials + 1


class PromptWasCut(BaseRecord, frozen=True):
    """The server truncated a prompt that we could not shorten, so the result is not `complete`."""

    def apply(self, run: RunState, tree: TreeState) -> None:
        for each in (run, *run.enclosing):
            each.has_cut_prompt = True


# Tool calls, and the steps that run user code. "Work" means a tool, a policy or a skill's handler.
# A `slot` is what `RunState.call` finds a call by. A call made with `ctx.call_tool` has none.


class CalledDirectly(BaseRecord, frozen=True):
    """User code has called `ctx.call_tool`. The count gives each such call an id."""

    def apply(self, run: RunState, tree: TreeState) -> None:
        tree.direct_calls += 1


class CallApproved(BaseRecord, frozen=True):
    """A call has passed its review, and may run without being put to the policies again."""

    slot: int
    # What was approved. See `CallState.pin_values`.
    values: dict[str, Any] | None = None
    runs_as: str | None = None

    def apply(self, run: RunState, tree: TreeState) -> None:
        run.call(self.slot).stage = "approved"
        run.call(self.slot).pin_values(self.values, self.runs_as)


class CallRefused(BaseRecord, frozen=True):
    """A call will not run. `observation` tells the model why."""

    slot: int
    observation: str

    def apply(self, run: RunState, tree: TreeState) -> None:
        run.call(self.slot).settle_without_running(self.observation)


class WorkBegan(BaseRecord, frozen=True, kw_only=True):
    """A tool, a policy or a handler is about to run.

    A stored run saves this first, so a resumed run knows of all user code that may have acted.
    """

    time: float
    step: int
    parent: int | None
    depth: int
    kind: StepKind
    name: str
    slot: int | None = None
    # The call itself if it has no slot. It is only for listeners, and is never run again.
    direct_call: ToolCall | None = None
    # Whether the tool is `repeatable`. Older stores lack it.
    is_repeatable: bool | None = None

    def apply(self, run: RunState, tree: TreeState) -> None:
        step = Step(
            id=self.step,
            parent=self.parent,
            depth=self.depth,
            kind=self.kind,
            name=self.name,
            start=self.time,
            end=self.time,
            outcome="running",
            call_id=None if self.slot is None else run.call(self.slot).request.id,
        )
        call = None
        if self.kind != "approval" and not self.is_repeatable:
            tree.may_have_acted = True
        if self.kind == "tool":
            for charged in (run, *run.enclosing):
                charged.counts.tool_calls += 1
            if self.slot is not None:
                call = run.call(self.slot)
                # Until `WorkEnded` says otherwise, the model would be told that the call was
                # interrupted.
                call.stage, call.step, call.observation = "running", self.step, INTERRUPTED
                call.status = "interrupted"
                if not call.starts:
                    call.was_repeatable = self.is_repeatable
                call.starts += 1
        elif self.slot is not None:
            run.call(self.slot).policy_attempts += 1
        elif self.kind == "handler":
            run.handler_has_started = True
        if self.depth > run.depth:
            run.note_depth(self.depth)
        tree.open_step(OpenStep(step, run, call))


class Waiting(Struct, frozen=True, array_like=True):
    """What `CallPaused` holds for an approval, for a call whose tool has returned `Wait`."""

    id: str
    reason: str
    asked_at: float


class WorkEnded(BaseRecord, frozen=True):
    """A tool, a policy or a handler has ended. For a tool, `output` is the call's observation."""

    time: float
    step: int
    outcome: Outcome
    output: str
    failed: bool
    attachments: tuple[Attachment, ...] = ()
    # Whether the tool's own `timeout_seconds` ended it. The model reads that as an ordinary error.
    has_timed_out: bool = False
    # This is not a record of its own, so that a crash cannot separate the two.
    waiting: Waiting | None = None
    # These are as in `CallState`, for a call that a script has made.
    whole: str | None = None
    is_json: bool = False

    def apply(self, run: RunState, tree: TreeState) -> None:
        if call := tree.close_step(self.step, self.time, self.outcome).call:
            call.stage = _UNFINISHED.get(self.outcome, "settled")
            call.observation, call.failed = self.output, self.failed
            call.attachments = self.attachments
            if call.script is not None:
                call.whole, call.is_json = self.whole, self.is_json
                call.has_timed_out = self.has_timed_out
                tree.script_chars += len(self.whole or self.output)
            is_cut_off = self.outcome in ("timeout", "cancelled") and not self.has_timed_out
            call.status = "interrupted" if is_cut_off else None
            if (wait := self.waiting) is not None:
                asked = ApprovalRequest(wait.id, wait.reason, wait.asked_at, kind="input")
                call.stage, call.approval, tree.approvals[wait.id] = "pending", asked, asked


class OutputKept(BaseRecord, frozen=True):
    """The result of the call that is about to end was cut, and has been kept under `name`."""

    call_id: str
    # In a stored run, this is the digest of a file.
    name: str
    chars: int

    def apply(self, run: RunState, tree: TreeState) -> None:
        run.kept_outputs[self.call_id] = self.name
        tree.kept_chars += self.chars


class StepWithdrawn(BaseRecord, frozen=True):
    """A step was opened but never took place, so opening it is undone and costs nothing.

    Either the run was stopped while the step's start was being saved, or a model call found that
    its connection had gone stale.
    """

    time: float
    step: int

    def apply(self, run: RunState, tree: TreeState) -> None:
        closed = tree.close_step(self.step, self.time, "cancelled")
        if closed.step.kind == "tool":
            for charged in (run, *run.enclosing):
                charged.counts.tool_calls -= 1
        elif closed.step.kind == "handler":
            run.handler_has_started = False
        if call := closed.call:
            # The call goes back to where it was: interrupted by an earlier start, or else not yet
            # started.
            call.starts -= 1
            call.stage = "lost"
            if not call.starts:
                call.stage, call.step, call.observation = "approved", None, NOT_RUN
                call.status = "not_run"


class WorkLost(BaseRecord, frozen=True):
    """The process died while this step was running, so nobody knows what the step did."""

    step: int

    def apply(self, run: RunState, tree: TreeState) -> None:
        if call := tree.close_step(self.step, tree.time, "cancelled").call:
            call.stage = "settled" if call.is_answered else "lost"


class WorkResumed(BaseRecord, frozen=True):
    """An unfinished sub-agent or script continues in its old step, and is not charged again."""

    time: float
    step: int
    slot: int

    def apply(self, run: RunState, tree: TreeState) -> None:
        step, call = tree.step(self.step), run.call(self.slot)
        step.outcome = call.stage = "running"
        step.stop_reason, call.observation, call.status = None, INTERRUPTED, "interrupted"
        call.idle += self.time - step.end
        tree.open_steps[self.step] = OpenStep(step, run, call)
        tree.time = self.time


# Scripts. `script.py` describes how a script continues from these records.


class ScriptRoundBegan(BaseRecord, frozen=True):
    """The script in `step` waits for these calls, which now get slots. With none, it sleeps."""

    step: int
    clock: float
    calls: tuple[ToolCall, ...]
    # The size of their arguments.
    chars: int

    def apply(self, run: RunState, tree: TreeState) -> None:
        caller = tree.open_steps[self.step].call
        assert caller is not None
        first, code = len(run.round) + len(run.script_calls), caller.request.arguments["code"]
        run.script_calls += (CallState(call, script=code) for call in self.calls)
        rounds = caller.script_rounds = caller.script_rounds or []
        rounds.append(ScriptRound(self.clock, self.calls, range(first, first + len(self.calls))))
        tree.script_chars += self.chars


class ScriptPaused(BaseRecord, frozen=True):
    """The script in `step` has to wait for a decision, or for room in an account."""

    step: int
    reason: StopReason

    def apply(self, run: RunState, tree: TreeState) -> None:
        opened = tree.open_steps[self.step]
        opened.step.stop_reason = self.reason
        opened.waits_for_account = self.reason == "account_exhausted"


# Decisions on pending calls. `approval.py` describes how an approval survives a restart.


class CallPaused(BaseRecord, frozen=True):
    """A call needs a person's decision, and becomes `pending`.

    The record holds all that the person is shown, so any process can list the call and resume the
    run.
    """

    slot: int
    # The `PendingCall.id` that a decision refers to.
    id: str
    reason: str
    # A Unix time, from which `pause_timeout_seconds` counts.
    asked_at: float
    # What the person is asked to approve. See `CallState.pin_values`.
    values: dict[str, Any] | None = None
    runs_as: str | None = None

    def apply(self, run: RunState, tree: TreeState) -> None:
        call = run.call(self.slot)
        call.approval = tree.approvals[self.id] = ApprovalRequest(
            self.id, self.reason, self.asked_at
        )
        call.stage, call.policy_attempts = "pending", 0
        call.pin_values(self.values, self.runs_as)
        call.approval.shown = call.values
        if not call.starts:
            call.observation = f"{NOT_RUN}: it needs an approval, and has not had one"


class CallDecided(BaseRecord, frozen=True):
    """A pending call was approved or denied, or its time for a decision expired.

    An approved call returns to the stage `asked`. The tool step then validates it again and puts it
    to the policies, which may still deny it. Any other verdict settles the call.
    """

    slot: int
    decided: Decided
    # Who has decided, if the caller said so, and the Unix time. Older stores lack both.
    by: str | None = None
    at: float | None = None

    def apply(self, run: RunState, tree: TreeState) -> None:
        call, decided = run.call(self.slot), self.decided
        assert call.approval is not None
        call.approval.decided = decided
        if decided.verdict != "approved":
            reason = f": {decided.reason}" if decided.reason else ""
            call.settle_without_running(f"{NOT_RUN}: denied{reason}")
            return
        call.stage = "asked"
        if not call.starts:
            call.observation = NOT_RUN
        # The person has corrected the arguments, and the model is told so.
        if decided.arguments is not None and not is_same_json(decided.arguments, call.values):
            if not is_same_json(decided.arguments, call.request.arguments):
                # The pinned values came from the old arguments. `approval.py` will pin new ones.
                call.values = None
            call.request = replace(call.request, arguments=decided.arguments)
            written = msgspec.json.encode(decided.arguments).decode()
            call.preface = f"[The approver changed the arguments to {written}.]\n"


class CallAnswered(BaseRecord, frozen=True):
    """The wait of a call is over: it was answered or denied, or it expired.

    The call need not be pending, because a tool hands out its id before it returns. A crash may
    have cut the tool off, and the answer then shows that it had acted. Or the tool may have ended
    without waiting after all. The model is then given the answer as a note, so that it is not lost.
    """

    # The `PendingCall.id`, the id that the model gave the call, and its `WaitingCall.route`.
    id: str
    call_id: str
    route: tuple[str, ...]
    decided: Decided
    is_from_inbox: bool = False
    # These are as in `CallDecided`.
    by: str | None = None
    at: float | None = None

    def apply(self, run: RunState, tree: TreeState) -> None:
        decided, is_answer = self.decided, self.decided.verdict == "answered"
        tree.inbox_read += self.is_from_inbox
        asked = tree.approvals.setdefault(self.id, ApprovalRequest(self.id, "", 0.0, kind="input"))
        # Two processes may each have been given the same answer, as when a webhook is retried.
        if decided in asked.answers:
            return
        asked.answers += (decided,)
        asked.decided, asked.route = asked.decided or decided, self.route
        text = decided.answer if is_answer else f"error: {decided.reason or 'no answer was given'}"
        call = next((it for it in run.calls() if it.request.id == self.call_id), None)
        if call is None or call.stage == "settled" or call.is_answered:
            # An answer for a script has not been cut, and now goes to the model.
            text = cut(text, _LONGEST_LATE_ANSWER) if self.route[-2:-1] == (RUN_SCRIPT,) else text
            note = f"[A late outcome of the call of {self.route[-1]}: {text}]"
            tree.runs[0].unread += (UserMessage(note, is_note=True),)
            return
        call.observation, call.failed, call.status = text, not is_answer, None
        call.is_answered, call.whole, call.is_json = True, None, decided.is_json
        # A call that a crash has left running is settled by `WorkLost`, which closes its step.
        if call.stage != "running":
            call.stage = "settled"


# Any record but `RunBegan`. A new record must be added here, or a store cannot read it back.
Record = (
    Restarted
    | Queued
    | RunResumed
    | HandlerAnswered
    | SkillAnswered
    | SkillPassed
    | TurnBegan
    | RoundBegan
    | RoundEnded
    | SentBack
    | MessageArrived
    | TurnAdded
    | Blocked
    | DepthReached
    | Flagged
    | RunEnded
    | RunForgotten
    | ModelCalled
    | PromptSaved
    | Reserved
    | ChargedUnconfirmed
    | ModelReplied
    | ModelFailed
    | Retried
    | AskedAgain
    | FellBack
    | SummaryCalled
    | Summarized
    | SummaryFailed
    | ViewChanged
    | Overflowed
    | FoundUnfit
    | MessagesWithheld
    | PromptWasCut
    | CalledDirectly
    | CallApproved
    | CallRefused
    | CallPaused
    | CallDecided
    | CallAnswered
    | StepWithdrawn
    | WorkBegan
    | WorkEnded
    | OutputKept
    | WorkLost
    | WorkResumed
    | ScriptRoundBegan
    | ScriptPaused
)

# A record, with the number of the run that it happened to. A store saves a list of these.
Entry = tuple[int, RunBegan | Record]


def fold(entries: Iterable[Entry], onto: TreeState | None = None) -> TreeState:
    """Apply `entries` in order to `onto`, or to an empty state, and return the state."""
    tree = onto or TreeState()
    for number, record in entries:
        if isinstance(record, RunBegan):
            record.begin(tree)
        else:
            record.apply(tree.runs[number], tree)
    return tree
