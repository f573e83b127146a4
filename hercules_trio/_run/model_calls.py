"""A run's calls of its models: which is next, what is set aside for it and what it is sent."""

from typing import Any

import trio
from msgspec import Struct, field

from .._bounds.budget import Budget
from .._bounds.room import Ask
from .._bounds.run_scope import RunScope
from .._bounds.slot import Slot
from .._model.model import (
    AccountedRequest,
    ModelEntry,
    ModelRequest,
)
from .attempt import Attempt
from .billing import InputBound
from .estimates import estimate_input
from .journal import Journal
from .records.of_models import ModelCalled
from .reservation import Reservation
from .setup import Setup
from .state import RunState
from .stop import Stop
from .text_stream import TextStream

# The most that one call asks for under a token or cost limit, unless its model has its own cap.
# Providers refuse a cap above their model's, so the whole of a large budget cannot be asked for.
DEFAULT_OUTPUT_CAP = 4096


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
    # Whether the last call was dropped, to be sent once more.
    _is_resending: bool = False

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

        A cancellation passes through, once the call is charged. `Stop` says that there is no room.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        if reason := self.scope.interruption():
            raise Stop(reason)
        entry = self.model()
        # A retry needs as much as the call that failed. Another turn or model may need less.
        if self.state.conversation.first_tried is None:
            self._cut_at = 0
        is_metered = self.budget.metered or self.setup.accounts
        attempt = self._begin(entry, await self._reserve(entry) if is_metered else None)
        await attempt.make()
        self._cut_at = attempt.cut_at or self._cut_at
        self._is_resending = attempt.is_dropped
        if self._bound is not None and attempt.bill and attempt.bill.input_tokens:
            self._bound.learn(self.state, attempt.bill.input_tokens, len(attempt.request.messages))

    async def _reserve(self, entry: ModelEntry) -> Reservation:
        setup, state, cut_at = self.setup, self.state, self._cut_at
        reservation = Reservation(
            self.journal,
            Ask(
                input_tokens=estimate_input(state),
                output_tokens=entry.max_output_tokens or DEFAULT_OUTPUT_CAP,
                prices=entry.prices,
                cut_at=cut_at,
            ),
        )
        try:
            await reservation.make(self.budget)
            if setup.accounts:
                self._bound = self._bound or InputBound()
                bound = self._bound.of_next_call(state, setup, entry)
                await reservation.make_in(setup.accounts, Slot(entry.gate), input_bound=bound)
            await trio.lowlevel.checkpoint_if_cancelled()
            if reason := self.scope.interruption():
                raise Stop(reason)
        except BaseException as error:
            reservation.give_back()
            if isinstance(error, Stop):
                # A cancelled sub-agent that gave a result would not go on when it is resumed.
                await trio.lowlevel.checkpoint_if_cancelled()
                if reason := self.scope.interruption():
                    raise Stop(reason) from None
                if cut_at:
                    error.answer = state.draft
            raise
        return reservation

    def _begin(self, entry: ModelEntry, reservation: Reservation | None) -> Attempt:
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
        return Attempt(
            setup=setup,
            journal=journal,
            state=state,
            scope=self.scope,
            entry=entry,
            step=step,
            request=request,
            reservation=reservation,
            text=text,
            may_be_dropped=not self._is_resending,
        )
