"""One call of a model: reserved in the budget, recorded, and charged however it ends."""

from typing import Any

import trio
from msgspec import Struct, field

from .._bounds.budget import Budget, Grant
from .._bounds.run_scope import RunScope
from .._data.errors import is_failure, leaves
from .._data.log import logger
from .._data.messages import AssistantMessage
from .._data.result import Outcome, TokenUsage, total_tokens
from .._data.secrets import redact
from .._data.text import encodable
from .._model.model import (
    LostReply,
    ModelEntry,
    ModelError,
    ModelReply,
    ModelRequest,
    PausedReply,
)
from .estimates import completed, cost_of_call, estimate_input
from .journal import Journal
from .records.of_models import ModelCalled, ModelFailed, ModelReplied
from .replies import cleaned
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
    grant: Grant | None
    text: TextStream


class ModelCalls(Struct, eq=False):
    """Makes one run's model calls."""

    setup: Setup
    journal: Journal
    state: RunState
    scope: RunScope
    budget: Budget
    _cache: dict[object, Any] = field(default_factory=dict)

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
        grant = await self._reserve(entry) if self.budget.metered else None
        attempt = self._begin(entry, grant)
        if self.journal.keeper is not None:
            await self._save_beginning(attempt)
        request, reply = attempt.request, None
        try:
            reply = await entry.model.complete(request)
            reply = cleaned(reply, self.setup)
        except BaseException as error:
            if isinstance(reply, ModelReply):
                # A reply that cannot be used was still paid for.
                usage = reply.usage or request.usage
                request.usage = completed(usage, self.state, reply.text, request.max_output_tokens)
            failure = _as_model_error(error, entry.name)
            self._record_failure(attempt, failure)
            if failure is None:
                raise
        else:
            self._record_reply(attempt, reply)

    async def _reserve(self, entry: ModelEntry) -> Grant:
        wanted = entry.max_output_tokens or DEFAULT_OUTPUT_CAP
        input_tokens = estimate_input(self.state)
        while (grant := self.budget.grant(input_tokens, wanted, entry.prices)) is None:
            released = trio.Event()
            self.budget.on_next_release(released.set)
            self.journal.save_soon()
            await released.wait()
            await trio.lowlevel.checkpoint_if_cancelled()
            if reason := self.scope.interruption():
                raise Stop(reason)
        if isinstance(grant, str):
            raise Stop(grant)
        return grant

    def _begin(self, entry: ModelEntry, grant: Grant | None) -> _Attempt:
        setup, journal, state = self.setup, self.journal, self.state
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
        request = ModelRequest(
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
        return _Attempt(entry, step, request, grant, text)

    async def _save_beginning(self, attempt: _Attempt) -> None:
        scope = self.scope
        try:
            if not await self.journal.clear_to_start(
                self.state, attempt.step, lambda: not scope.interruption()
            ):
                raise Stop(scope.interruption() or "cancelled")
        except BaseException:
            self._charge(attempt, TokenUsage())
            raise

    def _record_reply(self, attempt: _Attempt, reply: ModelReply) -> None:
        state, request = self.state, attempt.request
        tokens = reply.usage or request.usage
        if tokens is None or not tokens.input_tokens or not tokens.output_tokens:
            written = reply.text, reply.tool_calls
            tokens = completed(tokens, state, written, request.max_output_tokens)
        attempt.text.finish(reply.text)
        calls = state.with_unique_ids(reply.tool_calls) if reply.tool_calls else ()
        end: ReplyEnd = "truncated" if reply.truncated else "whole"
        now = self.scope.now()
        replied = ModelReplied(
            time=self.journal.time_of(now),
            step=attempt.step,
            outcome="overran" if now >= self.scope.deadline else "ok",
            tokens=tokens,
            cost=self._charge(attempt, tokens),
            message=AssistantMessage(reply.text, calls, reply.provider_state),
            end="paused" if isinstance(reply, PausedReply) else end,
        )
        self.journal.commit(state, replied)

    def _record_failure(self, attempt: _Attempt, error: ModelError | None) -> None:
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
            cost=self._charge(attempt, tokens),
            failure=None if error is None else _as_data(error),
            written=written,
        )
        self.journal.commit(self.state, failed)

    def _charge(self, attempt: _Attempt, tokens: TokenUsage) -> float | None:
        """Settle the call with the budget, and give its cost if that is known."""
        cost = cost_of_call(tokens, attempt.entry.prices)
        if attempt.grant is not None:
            self.budget.settle(attempt.grant, total_tokens(tokens), cost or 0.0)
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
