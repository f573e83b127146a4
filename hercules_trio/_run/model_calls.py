"""One call of a model: reserved in the budget, recorded, and charged however it ends."""

from typing import Any

import trio
from msgspec import Struct, field

from .._bounds.budget import Budget
from .._bounds.room import Ask
from .._bounds.run_scope import RunScope
from .._data.account import Spent
from .._data.errors import is_failure, leaves
from .._data.log import logger
from .._data.messages import AssistantMessage
from .._data.result import Outcome, TokenUsage, total_tokens
from .._data.secrets import redact
from .._data.text import encodable
from .._model.model import (
    AccountedRequest,
    LostReply,
    ModelEntry,
    ModelError,
    ModelReply,
    ModelRequest,
    PausedReply,
)
from .billing import InputBound, bill_of_failure, bill_of_reply
from .estimates import completed, cost_of_call, estimate_input
from .journal import Journal
from .records.of_models import ModelCalled, ModelFailed, ModelReplied
from .replies import cleaned
from .reservation import Reservation
from .setup import Setup
from .state import Failure, ReplyEnd, RunState
from .stop import Stop
from .text_stream import TextStream

# The most that one call asks for under a token or cost limit, unless its model has its own cap.
# Providers refuse a cap above their model's, so the whole of a large budget cannot be asked for.
DEFAULT_OUTPUT_CAP = 4096


class _Attempt(Struct):
    """A call in flight."""

    entry: ModelEntry
    step: int
    request: ModelRequest
    reservation: Reservation | None
    text: TextStream


class ModelCalls(Struct, eq=False):
    """Makes one run's model calls."""

    setup: Setup
    journal: Journal
    state: RunState
    scope: RunScope
    budget: Budget
    _cache: dict[object, Any] = field(default_factory=dict)
    _bound: InputBound | None = None
    # The share of a cap that cut this turn's last reply off, if one did.
    _cut_at: int = 0

    def model(self) -> ModelEntry:
        return self.setup.models[self.state.conversation.model]

    def has_fallback(self) -> bool:
        return self.state.conversation.model + 1 < len(self.setup.models)

    def cutoff(self) -> float:
        """The last moment to try this model. Its attempts leave half the time to a fallback."""
        first_tried = self.state.conversation.first_tried
        if first_tried is None or not self.has_fallback():
            return self.scope.deadline
        return (self.journal.moment_of(first_tried) + self.scope.deadline) / 2

    async def call(self) -> None:
        """Call the model once, and commit its reply or its failure.

        A cancellation passes through, once the call is charged. `Stop` says that none was made.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        if reason := self.scope.interruption():
            raise Stop(reason)
        entry = self.model()
        is_metered = self.budget.metered or self.setup.accounts
        attempt = self._begin(entry, await self._reserve(entry) if is_metered else None)
        if self.journal.keeper is not None:
            await self._save_beginning(attempt)
        request, reply, bill = attempt.request, None, None
        try:
            reply = await entry.model.complete(request)
            if isinstance(request, AccountedRequest) and isinstance(reply, ModelReply):
                bill = bill_of_reply(request, reply)
            reply = cleaned(reply, self.setup)
        except BaseException as error:
            failure = _as_model_error(error, entry.name)
            if isinstance(reply, ModelReply):
                # A reply that cannot be used was still paid for.
                usage = reply.usage or request.usage
                request.usage = completed(usage, self.state, reply.text, request.max_output_tokens)
            elif isinstance(request, AccountedRequest):
                bill = bill_of_failure(request, failure, attempt.text.so_far())
            self._record_failure(attempt, failure, bill)
            if failure is None:
                raise
        else:
            self._record_reply(attempt, reply, bill)

    async def _reserve(self, entry: ModelEntry) -> Reservation:
        setup, state, cut_at, self._cut_at = self.setup, self.state, self._cut_at, 0
        reservation = Reservation(
            Ask(
                input_tokens=estimate_input(state),
                output_tokens=entry.max_output_tokens or DEFAULT_OUTPUT_CAP,
                prices=entry.prices,
                cut_at=cut_at,
            )
        )
        try:
            await reservation.make(self.budget, self.journal)
            if setup.accounts:
                self._bound = self._bound or InputBound()
                bound = self._bound.of_next_call(state, setup)
                await reservation.make_in(setup.accounts, self.journal, input_bound=bound)
            await trio.lowlevel.checkpoint_if_cancelled()
            if reason := self.scope.interruption():
                raise Stop(reason)
        except BaseException as error:
            reservation.give_back()
            if isinstance(error, Stop) and (reason := self.scope.interruption()):
                raise Stop(reason) from None
            if isinstance(error, Stop) and cut_at:
                error.answer = state.draft
            raise
        return reservation

    def _begin(self, entry: ModelEntry, reservation: Reservation | None) -> _Attempt:
        setup, journal, state = self.setup, self.journal, self.state
        grant = reservation.ask if reservation else None
        step = journal.tree.next_step_id
        called = ModelCalled(
            time=journal.time(),
            step=step,
            name=entry.name,
            provider=entry.provider,
            prices=entry.prices,
            narrowed_by=grant.narrowed_by if grant else None,
        )
        journal.commit(state, called)
        text = TextStream(journal.audience_of(state), step)
        request = (AccountedRequest if setup.accounts else ModelRequest)(
            system=setup.system,
            messages=tuple(state.messages),
            tools=setup.specs,
            tools_enabled=not state.exhausted,
            max_output_tokens=grant.output_tokens if grant else None,
            output_schema=setup.output.schema if setup.output else None,
            turn=state.conversation.turns,
            start_by=self.cutoff(),
            on_text=text.add,
            cache=self._cache,
        )
        return _Attempt(entry, step, request, reservation, text)

    async def _save_beginning(self, attempt: _Attempt) -> None:
        scope = self.scope
        try:
            if not await self.journal.clear_to_start(
                self.state, attempt.step, lambda: not scope.interruption()
            ):
                raise Stop(scope.interruption() or "cancelled")
        except BaseException:
            if attempt.reservation is not None:
                attempt.reservation.give_back()
            raise

    def _record_reply(self, attempt: _Attempt, reply: ModelReply, bill: TokenUsage | None) -> None:
        state, request = self.state, attempt.request
        tokens = reply.usage or request.usage
        if tokens is None or not tokens.input_tokens or not tokens.output_tokens:
            written = reply.text, reply.tool_calls
            tokens = completed(tokens, state, written, request.max_output_tokens)
        cost = self._charge(attempt, tokens, bill, has_replied=True)
        if reply.truncated and self._is_to_be_asked_again(attempt):
            self._record_cut(attempt, reply.text, tokens, cost)
            return
        if self._bound is not None and bill and bill.input_tokens:
            self._bound.learn(state, bill.input_tokens)
        attempt.text.finish(reply.text)
        calls = state.with_unique_ids(reply.tool_calls) if reply.tool_calls else ()
        end: ReplyEnd = "truncated" if reply.truncated else "whole"
        now = self.scope.now()
        replied = ModelReplied(
            time=self.journal.time_of(now),
            step=attempt.step,
            outcome="overran" if now >= self.scope.deadline else "ok",
            tokens=tokens,
            cost=cost,
            message=AssistantMessage(reply.text, calls, reply.provider_state),
            end="paused" if isinstance(reply, PausedReply) else end,
        )
        self.journal.commit(state, replied)

    def _is_to_be_asked_again(self, attempt: _Attempt) -> bool:
        """Whether its cap was a share or an account's, since there may be more of those later."""
        held = attempt.reservation
        return held is not None and (held.ask.is_share or held.account is not None)

    def _record_cut(
        self, attempt: _Attempt, text: str, tokens: TokenUsage, cost: float | None
    ) -> None:
        """The reply is paid for and kept as a draft, and the turn is still to be taken."""
        held = attempt.reservation
        assert held is not None
        if held.ask.is_share:
            attempt.text.withdraw()
        else:
            attempt.text.finish(text)
        cut = ModelFailed(
            time=self.journal.time(),
            step=attempt.step,
            outcome="cancelled",
            tokens=tokens,
            cost=cost,
            failure=None,
            written=text,
        )
        self.journal.commit(self.state, cut)
        if not held.ask.is_share:
            logger.warning("the account %r had too little left for a whole reply", held.account)
            raise Stop("account_exhausted", text, account=held.account)
        self._cut_at = held.ask.output_tokens

    def _record_failure(
        self, attempt: _Attempt, error: ModelError | None, bill: TokenUsage | None
    ) -> None:
        """`error` is `None` for a call that was interrupted from outside."""
        request, written = attempt.request, attempt.text.so_far()
        tokens = request.usage
        # A call that was refused, or says that it was never sent, used nothing.
        was_sent = error is None or isinstance(error, LostReply)
        if written or (tokens.output_tokens if tokens else was_sent):
            tokens = completed(tokens, self.state, written, request.max_output_tokens)
        tokens = tokens or TokenUsage()
        outcome: Outcome = "error"
        if error is None:
            outcome = "timeout" if self.scope.interruption() == "timeout" else "cancelled"
        else:
            attempt.text.withdraw()
        failed = ModelFailed(
            time=self.journal.time(),
            step=attempt.step,
            outcome=outcome,
            tokens=tokens,
            cost=self._charge(attempt, tokens, bill, has_replied=False),
            failure=None if error is None else _as_data(error),
            written=written,
        )
        self.journal.commit(self.state, failed)

    def _charge(
        self, attempt: _Attempt, tokens: TokenUsage, bill: TokenUsage | None, *, has_replied: bool
    ) -> float | None:
        """Settle the call's reservation, and give its cost if that is known."""
        prices = attempt.entry.prices
        cost = cost_of_call(tokens, prices)
        if attempt.reservation is not None:
            billed = None
            if bill is not None:
                billed = Spent(total_tokens(bill), cost_of_call(bill, prices) or 0.0)
            attempt.reservation.settle(
                Spent(total_tokens(tokens), cost or 0.0),
                billed=billed,
                output_tokens=tokens.output_tokens + tokens.hidden_tokens if has_replied else None,
            )
        return cost


def _as_model_error(error: BaseException, name: str) -> ModelError | None:
    found = leaves(error)
    if not all(map(is_failure, found)):
        return None
    if isinstance(failure := found[0], ModelError):
        return failure
    logger.error("model %s raised an exception", name, exc_info=error)
    return ModelError(f"{name} raised {type(failure).__name__}: {failure}", kind="internal")


def _as_data(error: ModelError) -> Failure:
    return Failure(
        kind=error.kind,
        message=encodable(redact(error.message)),
        status=error.status,
        retryable=error.retryable,
        retry_after=error.retry_after,
        is_queued=error.is_queued,
    )
