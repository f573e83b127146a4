"""Has the model sum up what leaves its view, within the request's time and budget."""

import trio
from msgspec import Struct, field

from .._bounds.room import GROWTH, Ask
from .._data.messages import UserMessage
from .._data.prices import most_cost_of
from .._data.secrets import redact
from .._data.text import encodable
from .._model.model import AccountedRequest, ModelError, ModelRequest
from .._window import choice, summary
from .._window.choice import Fit
from .._window.overflow import guessed_window, stated_in
from .._window.sizes import size_of
from .._window.summary import Part
from .billing import FRAMING_TOKENS
from .model_calls import ModelCalls
from .records.of_views import Overflowed, SummaryCalled
from .stop import Stop
from .summary_attempt import MOST_STRIKES, OUT_OF_TIME, SummaryAttempt
from .text_stream import TextStream

# For one turn. Each at least halves what is sent beside the request.
MOST_OVERFLOWS = 12
_SHORTEST_SUMMARY = 32
_OUT_OF_BUDGET = "a summary may take only half of the tokens or cost that are left"


class Summarizer(Struct, eq=False):
    """One compaction's calls. Each is recorded as it ends, so a crash repeats at most one."""

    _calls: ModelCalls
    fit: Fit
    # Where the view can start, once the summary has got there.
    start: int = 0
    _timer: trio.CancelScope = field(default_factory=trio.CancelScope)
    # How much of the window a prompt may fill. It falls where one that should fit does not.
    _share: float = 1.0

    async def catch_up(self) -> str | None:
        """Sum up all that is to leave the view. Gives what prevented that, if anything did."""
        state, scope = self._calls.state, self._calls.scope
        self.start = choice.start_after_a_summary(self.fit, state.view)
        if self._goal() is None:
            return None
        if state.conversation.failed_summaries >= MOST_STRIKES:
            return "earlier summaries have failed"
        if self.fit.for_summary() < min(_SHORTEST_SUMMARY, self.fit.window.for_summary()):
            return "the request leaves no room for one"
        if scope.now() >= scope.work_deadline:
            return OUT_OF_TIME
        self._timer.deadline = (scope.now() + scope.work_deadline) / 2
        with self._timer:
            try:
                return await self._sum_up_in_parts()
            except Stop as stop:
                if scope.interruption() or stop.reason == "cancelled":
                    raise
                return stop.cause or _OUT_OF_BUDGET
        return OUT_OF_TIME

    def _goal(self) -> int | None:
        """Where the summary has to get to, if it is not there yet.

        That is past the latest round if some of it is cut, since the model would never see that.
        """
        view, end = self._calls.state.view, len(self.fit.messages)
        if summary.is_needed(self.fit, view, self.start):
            return self.start
        is_behind = summary.is_needed(self.fit, view, end)
        return end if is_behind and choice.cuts_text(self.fit, view, self.start) else None

    def _can_afford(self, goal: int) -> bool:
        """The other half is for the work itself, and must at least pay for the next turn."""
        calls = self._calls
        tokens_left, cost_left = calls.budget.tokens_left(), calls.budget.cost_left()
        if tokens_left is None and cost_left is None:
            return True
        output, prices = self.fit.for_summary(), calls.model().prices

        def is_within(left: float | None, total: float, turn: float) -> bool:
            return left is None or total + max(total, turn) <= left

        def cost_of(input_tokens: int) -> float:
            return most_cost_of(input_tokens, output, prices) if prices else 0.0

        view = calls.state.view
        turn = self.fit.tokens(choice.starting_at(self.fit, view, self.start)) + output
        tokens, cost = 0, 0.0
        for input_tokens in summary.calls_for(self.fit, view, goal):
            tokens, cost = tokens + input_tokens + output, cost + cost_of(input_tokens)
            if not is_within(tokens_left, tokens, turn + output):
                return False
            if not is_within(cost_left, cost, cost_of(turn)):
                return False
        return True

    async def _sum_up_in_parts(self) -> str | None:
        state, was_dropped, afforded = self._calls.state, False, None
        goal = self._goal()
        while goal is not None:
            await trio.lowlevel.checkpoint()
            if reason := self._calls.scope.interruption():
                raise Stop(reason)
            if goal != afforded and not self._can_afford(afforded := goal):
                return _OUT_OF_BUDGET
            part = summary.next_part(self.fit, state.view, goal, share=self._share)
            if part is None:
                return "the window is too small to ask for one"
            attempt = await self._begin(part, may_be_dropped=not was_dropped)
            await attempt.make()
            was_dropped, error = attempt.is_dropped, attempt.error
            if error is not None:
                may_learn = state.conversation.overflows < MOST_OVERFLOWS
                if not (error.kind == "context_overflow" and may_learn):
                    return encodable(redact(error.message))
                self._learn_from(error, part)
            if error is not None or not summary.is_needed(self.fit, state.view, goal):
                goal = self._goal()
        return None

    def _learn_from(self, overflow: ModelError, part: Part) -> None:
        state, window = self._calls.state, self.fit.window
        tokens = stated_in(overflow.message).window
        if tokens >= window.tokens:
            self._share /= 2
        tokens = tokens or guessed_window(refused=part.tokens, accepted=0, least=0)
        window = window._replace(tokens=min(tokens, window.tokens))
        self._calls.journal.commit(state, Overflowed(window.tokens))
        self.fit = self.fit._replace(window=window)
        self.start = choice.start_after_a_summary(self.fit, state.view)

    async def _begin(self, part: Part, *, may_be_dropped: bool) -> SummaryAttempt:
        calls, window = self._calls, self.fit.window
        setup, journal, state, entry = calls.setup, calls.journal, calls.state, calls.model()
        # The cap is above the summary's own length, since a model's reasoning counts against it.
        cap = max(1, min(window.for_reply(), window.output_cap or window.tokens))
        reservation = None
        if calls.is_metered():
            # With `cut_at`, a share is no less than a summary needs.
            least = min(self.fit.for_summary(), cap) // GROWTH
            ask = Ask(
                input_tokens=part.tokens, output_tokens=cap, prices=entry.prices, cut_at=least
            )
            bound = size_of((summary.SYSTEM, part.prompt)) + entry.extra_bytes + FRAMING_TOKENS
            reservation = await calls.reserve(ask, input_bound=bound)
            cap = reservation.ask.output_tokens
        step = journal.tree.next_step_id
        called = SummaryCalled(
            time=journal.time(),
            step=step,
            name=entry.name,
            provider=entry.provider,
            prices=entry.prices,
            narrowed_by=None,
            input_tokens=part.tokens,
        )
        journal.commit(state, called)
        text = TextStream(None, step)
        request = (AccountedRequest if setup.accounts else ModelRequest)(
            system=summary.SYSTEM,
            messages=(UserMessage(part.prompt),),
            tools=(),
            tools_enabled=False,
            max_output_tokens=cap,
            output_schema=None,
            turn=state.conversation.turns,
            start_by=self._timer.deadline,
            on_text=text.add,
            cache={},
            can_shrink=True,
        )
        return SummaryAttempt(
            setup=setup,
            journal=journal,
            state=state,
            scope=calls.scope,
            entry=entry,
            step=step,
            request=request,
            reservation=reservation,
            text=text,
            may_be_dropped=may_be_dropped,
            part=part,
            longest=self.fit.for_summary() / self.fit.gauge.rate,
            timer=self._timer,
        )
