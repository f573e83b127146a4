"""A run's calls of its models: which is next, what is set aside for it and what it is sent."""

from collections.abc import Callable
from typing import Any

import trio
from msgspec import Struct, field

from .._bounds.budget import Budget
from .._bounds.room import Ask
from .._bounds.run_scope import RunScope
from .._bounds.slot import Slot
from .._data.log import logger
from .._data.messages import SystemMessage
from .._data.view import View
from .._model.model import (
    AccountedRequest,
    ModelEntry,
    ModelRequest,
)
from .._window.gauge import Window
from .._window.shown import shown
from .._window.silent_cuts import LEAST_COUNT, CutWatch
from . import wording
from .attempt import Attempt
from .billing import InputBound
from .estimates import estimate_input
from .journal import Journal
from .records.of_models import ModelCalled
from .reservation import Reservation
from .setup import Setup
from .state import WHOLE, RunState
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
    # Whether the window cut the last reply off, so that there is a draft.
    _is_cramped: bool = False
    _watch: CutWatch | None = None
    # The view and the model that the cache, the bound and the watch are about.
    _view: View = WHOLE
    _model: int = 0

    def model(self) -> ModelEntry:
        return self.setup.models[self.state.conversation.model]

    def window(self) -> Window | None:
        """The window to fit the view to, if one is known and compaction is on."""
        entry, learnt = self.model(), self.state.conversation.learnt_window
        given = entry.context_tokens()
        if not (tokens := min(given, learnt) if given and learnt else given or learnt):
            return None
        is_off = self.setup.config.compaction == "off"
        return None if is_off else Window(tokens, entry.max_output_tokens)

    def has_fallback(self) -> bool:
        return self.state.conversation.model + 1 < len(self.setup.models)

    def cutoff(self) -> float:
        """The last moment to try this model. Its attempts leave half the time to a fallback."""
        first_tried = self.state.conversation.first_tried
        if first_tried is None or not self.has_fallback():
            return self.scope.deadline
        return (self.journal.moment_of(first_tried) + self.scope.deadline) / 2

    async def call(
        self, room: int | None = None, could_have_more: Callable[[int], bool] | None = None
    ) -> Attempt:
        """Take a turn with one call of the model, and commit its reply or its failure.

        `room` is what the window leaves for output, if that may be less than the cap. If it cuts
        the reply off, `could_have_more` is given the input's count, and may leave the turn untaken.
        A cancellation passes through, once the call is charged. `Stop` says that a limit has no
        room.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        if reason := self.scope.interruption():
            raise Stop(reason)
        entry, state = self.model(), self.state
        if state.view is not self._view or state.conversation.model != self._model:
            self._view, self._model = state.view, state.conversation.model
            self._cache, self._bound, self._watch = {}, None, None
        # A retry needs as much as the call that failed. Another turn or model may need less.
        if state.conversation.first_tried is None:
            self._cut_at = 0
        cap = reservation = None
        if room and entry.max_output_tokens and room < entry.max_output_tokens:
            cap = room
        if self.is_metered():
            reservation = await self._reserve_for_turn(entry, room)
        attempt = self._begin(entry, reservation, cap)
        covered = len(state.messages)
        if attempt.request.max_output_tokens == room:
            attempt.could_have_more = could_have_more
        await attempt.make()
        self._cut_at = attempt.cut_at or self._cut_at
        self._is_resending, self._is_cramped = attempt.is_dropped, attempt.is_cramped
        if self._bound is not None and attempt.bill and attempt.bill.input_tokens:
            self._bound.learn(state, attempt.bill.input_tokens, covered)
        if attempt.counted >= LEAST_COUNT and not entry.warnings:
            self._look_for_a_silent_cut(attempt)
        return attempt

    def is_metered(self) -> bool:
        return self.budget.metered or bool(self.setup.accounts)

    async def _reserve_for_turn(self, entry: ModelEntry, room: int | None) -> Reservation:
        state, cut_at, cap = self.state, self._cut_at, entry.max_output_tokens or DEFAULT_OUTPUT_CAP
        ask = Ask(
            input_tokens=estimate_input(state),
            output_tokens=min(cap, room or cap),
            prices=entry.prices,
            cut_at=cut_at,
        )
        bound = 0
        if self.setup.accounts:
            self._bound = self._bound or InputBound()
            bound = self._bound.of_next_call(state, self.setup, entry)
        try:
            return await self.reserve(ask, input_bound=bound)
        except Stop as stop:
            if (cut_at or self._is_cramped) and not self.scope.interruption():
                stop.answer = state.draft
            raise

    async def reserve(self, ask: Ask, *, input_bound: int) -> Reservation:
        """Set a call aside under every cap. Only accounts go by `input_bound`."""
        reservation = Reservation(self.journal, ask)
        try:
            await reservation.make(self.budget)
            if accounts := self.setup.accounts:
                slot = Slot(self.model().gate)
                await reservation.make_in(accounts, slot, input_bound=input_bound)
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
            raise
        return reservation

    def _begin(
        self, entry: ModelEntry, reservation: Reservation | None, cap: int | None
    ) -> Attempt:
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
        messages = tuple(shown(state.messages, state.view))
        if setup.has_system_messages:
            messages = tuple(it for it in messages if type(it) is not SystemMessage)
        request = (AccountedRequest if setup.accounts else ModelRequest)(
            system=setup.system,
            messages=messages,
            tools=setup.specs,
            tools_enabled=not state.exhausted,
            max_output_tokens=grant.output_tokens if grant else cap,
            output_schema=setup.output.schema if setup.output else None,
            turn=state.conversation.turns,
            start_by=self.cutoff(),
            on_text=text.add,
            cache=self._cache,
            can_shrink=len(messages) > 1
            and not state.conversation.overflows
            and setup.config.compaction != "off",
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

    def _look_for_a_silent_cut(self, attempt: Attempt) -> None:
        request, entry = attempt.request, attempt.entry
        watch = self._watch = self._watch or CutWatch()
        if watch.was_cut(request.messages, attempt.counted, has_tools=request.tools_enabled):
            warning = wording.silently_cut(entry.name, attempt.counted, entry.context_tokens())
            entry.warnings.add(warning)
            logger.warning("%s", warning)
