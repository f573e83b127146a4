"""Has the model summarize the messages that a compaction removes from its view.

A summary may need several calls, if the old messages do not fit in one prompt. Each call is an
ordinary `ModelStep`, so it is reserved, recorded and charged like a turn. Each records how far the
summary has got, so a crash repeats at most one call.

A summary may use only half of the remaining time, tokens and cost. If that is not enough, or if the
model fails, `compaction.py` drops the old messages without one.
"""

from collections.abc import Callable

import trio
from msgspec import Struct, field
from msgspec.structs import replace

from .._context import summary, trimming
from .._context.overflow import MOST_OVERFLOWS, guessed_window, stated_in
from .._context.summary import Part
from .._context.tokens import BYTES_PER_TOKEN, bound_of, size_of, weight_of_text
from .._context.trimming import SizedTranscript
from .._context.view import apply_view
from .._limits.room import GROWTH, Allocation
from .._model import ModelError, ModelReply, ModelRequest
from .._types.messages import UserMessage, is_request, unanswered
from .._types.prices import most_cost_of
from .._types.result import TokenUsage
from .._types.view import NOTHING_WITHHELD, Withheld
from .._util.secrets import redact
from .._util.text import encodable
from .billing import FRAMING_TOKENS, fixed_bound, uses_estimates
from .context import RunContext, Stop
from .events import TextStream
from .model_step import ModelStep, backoff
from .records import Overflowed, PromptSaved, Summarized, SummaryCalled, SummaryFailed

# After this many lasting failures in a row, a run spends no more on summaries, and only trims.
_MOST_FAILURES = 2
_SHORTEST_SUMMARY = 32

_OUT_OF_TIME = "a summary may take only half of the time that is left"
_OUT_OF_BUDGET = "a summary may take only half of the tokens or cost that are left"


class Summarizer(Struct, eq=False):
    """Makes the summary calls of one compaction."""

    _run: RunContext
    # The transcript and the window. A refused prompt may show that the window is smaller.
    transcript: SizedTranscript
    # The index at which the new view can start, once the summary has got that far.
    start: int = 0
    _timer: trio.CancelScope = field(default_factory=trio.CancelScope)
    # The fraction of the window that a prompt may fill. It falls if one that should fit does not.
    _share: float = 1.0
    # A multiple of the usual cap on output. It rises if the model's reasoning uses a cap up.
    _headroom: int = 1
    # The messages to leave out of the prompts, once a content filter has refused one.
    _withheld: Withheld = NOTHING_WITHHELD

    async def summarize(self) -> str | None:
        """Summarize all that is to leave the view. Return what prevented that, if anything did."""
        state, scope = self._run.state, self._run.scope
        self.start = trimming.start_after_a_summary(self.transcript, state.view)
        if self._goal() is None:
            return None
        if state.model_state.failed_summaries >= _MOST_FAILURES:
            return "earlier summaries have failed"
        if self.transcript.for_summary() < min(
            _SHORTEST_SUMMARY, self.transcript.window.for_summary()
        ):
            return "the request leaves no room for one"
        if scope.now() >= scope.work_deadline:
            return _OUT_OF_TIME
        self._timer.deadline = (scope.now() + scope.work_deadline) / 2
        with self._timer:
            try:
                return await self._summarize_in_parts()
            except Stop as stop:
                if scope.interruption() or stop.reason == "cancelled":
                    raise
                is_an_account = stop.reason == "account_exhausted"
                return stop.cause if is_an_account and stop.cause else _OUT_OF_BUDGET
        return _OUT_OF_TIME

    def _goal(self) -> int | None:
        """The index that the summary has to reach, or `None` if it is already there.

        If the new view has to shorten the latest round, the summary covers that round as well.
        Otherwise the model would never see the part that is cut.
        """
        view, end = self._run.state.view, len(self.transcript.messages)
        if summary.is_needed(self.transcript, view, self.start):
            return self.start
        is_behind = summary.is_needed(self.transcript, view, end)
        return end if is_behind and trimming.cuts_text(self.transcript, view, self.start) else None

    def _can_afford(self, goal: int) -> bool:
        """Whether the summary takes at most half of what is left, and leaves enough for a turn."""
        run = self._run
        tokens_left, cost_left = run.budget.tokens_left(), run.budget.cost_left()
        if tokens_left is None and cost_left is None:
            return True
        output, prices = self.transcript.for_summary(), run.model().highest_prices()

        def is_within(left: float | None, total: float, turn: float) -> bool:
            return left is None or total + max(total, turn) <= left

        def cost_of(input_tokens: int) -> float:
            return most_cost_of(input_tokens, output, prices) if prices else 0.0

        view = run.state.view
        after = trimming.starting_at(self.transcript, view, self.start)
        turn = self.transcript.tokens(after) + output
        if not uses_estimates(run):
            # The provider has not counted the new view, so its first turn reserves for every byte.
            turn = fixed_bound(run) + bound_of(apply_view(self.transcript.messages, after))
            turn += BYTES_PER_TOKEN * output
        tokens, cost = 0, 0.0
        for input_tokens in summary.input_estimates(self.transcript, view, goal):
            tokens, cost = tokens + input_tokens + output, cost + cost_of(input_tokens)
            if not is_within(tokens_left, tokens, turn + output):
                return False
            if not is_within(cost_left, cost, cost_of(turn)):
                return False
        return True

    async def _summarize_in_parts(self) -> str | None:
        run, state, entry = self._run, self._run.state, self._run.model()
        goal, afforded, retries, is_resending = self._goal(), None, 0, False
        while goal is not None:
            await trio.lowlevel.checkpoint()
            if reason := run.scope.interruption():
                raise Stop(reason)
            if goal != afforded and not self._can_afford(afforded := goal):
                return _OUT_OF_BUDGET
            view = replace(state.view, withheld=state.view.withheld.plus(self._withheld))
            part = summary.next_part(self.transcript, view, goal, share=self._share)
            if part is None:
                return "the window is too small to ask for one"
            step = _SummaryStep(
                run=run,
                entry=entry,
                cap=self._cap(part.tokens),
                may_resend=not is_resending,
                part=part,
                transcript=self.transcript,
                timer=self._timer,
                may_retry=retries < max(entry.max_retries, entry.may_ask_again),
            )
            await step.execute()
            is_resending, error = step.needs_resending, step.error
            if error is None:
                retries = retries if is_resending else 0
            elif error.kind == "context_overflow" and state.model_state.overflows < MOST_OVERFLOWS:
                self._learn_window(error, part)
            elif error.kind == "refused" and self._withhold_unanswered():
                pass
            elif step.may_retry and await self._prepare_retry(error, retries):
                retries += 1
            else:
                return encodable(redact(error.message))
            if error is not None or not summary.is_needed(self.transcript, state.view, goal):
                goal = self._goal()
        return None

    def _withhold_unanswered(self) -> bool:
        """Leave out the user's messages that got no reply, and return whether that is a change.

        The view keeps those messages anyway. A tool's output stays in, because it would be lost.
        """
        before, messages = self._withheld, self.transcript.messages
        indexes = unanswered(messages, self.transcript.request or 0)
        self._withheld = Withheld(tuple(it for it in indexes if is_request(messages[it])))
        return self._withheld != before

    async def _prepare_retry(self, error: ModelError, retries: int) -> bool:
        """Wait or make room for another try, and return whether one is of any use."""
        if isinstance(error, _CutShort):
            # The cap can grow only into the part of the window that the prompt leaves free.
            self._headroom *= GROWTH
            if self._cap(self.transcript.window.tokens // 2) < self._cap(0):
                self._share = min(self._share, 0.5 if retries == 0 else 0.25)
            return True
        delay = backoff(error.retry_after, retries)
        if not error.retryable or self._run.scope.now() + delay >= self._timer.deadline:
            return False
        self._run.journal.save_soon()
        await trio.sleep(delay)
        return True

    def _cap(self, input_tokens: int) -> int:
        """The cap on output. It exceeds the summary's length, since reasoning counts against it."""
        window = self.transcript.window
        room = max(window.for_reply(), window.left_after(input_tokens, is_sure=False))
        wanted = self._headroom * window.for_reply()
        return max(1, min(wanted, room, window.output_cap or window.tokens))

    def _learn_window(self, overflow: ModelError, part: Part) -> None:
        window = self.transcript.window
        tokens = stated_in(overflow.message).window
        if tokens >= window.tokens:
            self._share /= 2
        tokens = tokens or guessed_window(refused=part.tokens, accepted=0, least=0)
        window = window._replace(tokens=min(tokens, window.tokens))
        self._run.commit(Overflowed(window.tokens))
        self.transcript = self.transcript._replace(window=window)
        self.start = trimming.start_after_a_summary(self.transcript, self._run.state.view)


class _CutShort(ModelError):
    """The cap on output left no summary, most likely because reasoning used it up."""


class _SummaryStep(ModelStep, eq=False, kw_only=True):
    """One call that extends the summary. Its text goes into the view, and not the transcript."""

    part: Part
    transcript: SizedTranscript
    timer: trio.CancelScope
    may_retry: bool
    # Why the call failed, if it did.
    error: ModelError | None = None

    def _estimate_input(self) -> int:
        return self.part.tokens

    async def _allocation(self) -> Allocation:
        assert self.cap is not None
        entry = self.entry
        bound = size_of((summary.SYSTEM, self.part.prompt)) + entry.extra_bytes + FRAMING_TOKENS
        return Allocation(
            input_tokens=self.part.tokens if uses_estimates(self.run) else bound,
            output_tokens=self.cap,
            prices=entry.highest_prices(),
            # A share is at least `GROWTH * truncated_at`, so this makes any share fit a summary.
            truncated_at=min(self.transcript.for_summary(), self.cap) // GROWTH,
            uncapped_tokens=entry.uncapped_tokens(),
        )

    def _start_record(self) -> SummaryCalled:
        return SummaryCalled(
            time=self.run.journal.time(),
            step=self.step,
            name=self.entry.name,
            provider=self.entry.provider,
            prices=self.entry.prices,
            narrowed_by=None,
            input_tokens=self.part.tokens,
        )

    def _text_stream(self) -> TextStream:
        # Listeners get no deltas of a summary.
        return TextStream(None, self.step)

    def _request(
        self, request_type: type[ModelRequest], cap: int | None, on_text: Callable[[str], None]
    ) -> ModelRequest:
        return request_type(
            system=summary.SYSTEM,
            messages=(UserMessage(self.part.prompt),),
            tools=(),
            tools_enabled=False,
            max_output_tokens=cap or self.cap,
            output_schema=None,
            turn=self.run.state.model_state.turns,
            start_by=self.timer.deadline,
            on_text=on_text,
            cache={},
            can_shrink=True,
        )

    def _save_prompt(self, request: ModelRequest, keep_file: Callable[[object], str]) -> None:
        parts = request.system, request.tools, request.messages
        self.run.commit(PromptSaved(*map(keep_file, parts)))

    def _longest(self) -> float:
        """The greatest weight that a summary may have."""
        return self.transcript.for_summary() / self.transcript.estimator.rate

    async def _check_reply(self, reply: ModelReply) -> ModelReply:
        # Each reply replaces the summary so far, so accepting a fragment would lose that summary.
        if reply.truncated and weight_of_text(reply.text) < self._longest() / 2:
            raise _CutShort("the cap on output cut the summary short", kind="empty_reply")
        if reply.tool_calls or not reply.text.strip():
            raise ModelError("the model wrote no summary", kind="empty_reply")
        return reply

    def _commit_reply(
        self, request: ModelRequest, text: TextStream, reply: ModelReply, tokens: TokenUsage
    ) -> None:
        run = self.run
        summarized = Summarized(
            time=run.journal.time(),
            step=self.step,
            outcome="overran" if run.scope.now() >= run.scope.deadline else "ok",
            tokens=tokens,
            cost=self._charge(request, tokens),
            text=trimming.cut_to_weight(redact(encodable(reply.text)).strip(), self._longest()),
            summarized=self.part.summarized,
            offset=self.part.offset,
            response=request.response,
        )
        run.commit(summarized)

    def _commit_failure(
        self, request: ModelRequest, text: TextStream, error: ModelError | None, tokens: TokenUsage
    ) -> None:
        self.error = error
        is_late = self.timer.cancel_called or self.run.scope.interruption() == "timeout"
        if error is None:
            # After a timeout we give up on summaries, or each try would halve the time again.
            problem, strikes = (_OUT_OF_TIME, _MOST_FAILURES) if is_late else ("stopped", 0)
        else:
            problem = encodable(redact(error.message))
            is_transient = error.retryable or (isinstance(error, _CutShort) and self.may_retry)
            strikes = 0 if is_transient or error.kind == "context_overflow" else 1
        failed = SummaryFailed(
            time=self.run.journal.time(),
            step=self.step,
            outcome="error" if error else "timeout" if is_late else "cancelled",
            tokens=tokens,
            cost=self._charge(request, tokens),
            problem=problem,
            strikes=strikes,
        )
        self.run.commit(failed)
