"""The model step: one call of a model, from its reservation to its charge.

`ModelStep` does what every call needs, in this order: reserve tokens and cost, commit the step's
start, call the model, settle the reservation, and commit the reply or the failure. A call is
charged however it ends, even if it is cancelled.

There are two kinds. A `Turn`, defined here, continues the conversation. A summary, in
`summarizer.py`, shortens it. Neither retries: a failed turn leads to `recovery.py`.
"""

from __future__ import annotations

import random
from collections.abc import Awaitable, Callable

from msgspec import Struct
from msgspec.structs import replace

from .._context.overflow import SHORTEST_TRUNCATED_PROMPT, TruncationDetector
from .._context.tokens import estimate_tokens, weight_of
from .._limits.room import GROWTH, Allocation
from .._model import (
    LostReply,
    MeteredRequest,
    ModelEntry,
    ModelError,
    ModelReply,
    ModelRequest,
    PausedReply,
    StaleConnection,
    UnstartedReply,
)
from .._tool.tool import Deny
from .._types.account import Spent
from .._types.attachment import Attachment
from .._types.errors import wrong_loop_hint
from .._types.messages import AssistantMessage
from .._types.result import Outcome, TokenUsage, total_tokens
from .._util.errors import is_failure, leaves
from .._util.log import logger
from .._util.secrets import redact
from .._util.text import encodable
from . import billing
from .billing import LARGEST_START, LEAST_START, TIMEOUTS
from .context import RunContext, Stop
from .draining import wait_until_stopped
from .events import TextStream
from .records import (
    Blocked,
    ChargedUnconfirmed,
    ModelCalled,
    ModelFailed,
    ModelReplied,
    Overflowed,
    PromptSaved,
    PromptWasCut,
    Reserved,
    StepWithdrawn,
)
from .replies import clean_reply
from .reservation import Reservation, reserve
from .state import Failure, ReplyEnd, RunState, messages_to_send

# If the server truncates a turn's prompt, the turn is taken again with less, this often at most.
_MOST_CUT_PROMPTS = 2
FIRST_BACKOFF, LONGEST_BACKOFF = 0.5, 8.0


class ModelStep(Struct, eq=False, kw_only=True):
    """One call of the run's current model. Subclasses supply the prompt and the records."""

    run: RunContext
    entry: ModelEntry
    # The cap on output, unless a reservation sets one.
    cap: int | None = None
    # Whether a stale connection withdraws the step, so that the caller can simply send it again.
    may_resend: bool

    # `execute` sets the remaining fields.
    step: int = 0
    reservation: Reservation | None = None
    needs_resending: bool = False
    # What the provider charges for the call, if the run is metered and the provider has said.
    bill: TokenUsage | None = None
    # The provider's own count of the prompt, or zero if it gave none.
    counted: int = 0
    # The cap that the model used because its server refused the one that we reserved.
    lowered_cap: int | None = None

    async def execute(self) -> None:
        """Make the call and commit its outcome.

        Raises `Stop` if a limit has no room for the call. A cancellation is raised again once the
        call has been charged.
        """
        run, journal = self.run, self.run.journal
        request_type, cap = ModelRequest, self.cap
        if run.is_metered() and not (journal.is_draining and run.is_resumable):
            request_type = ModelRequest if billing.uses_estimates(run) else MeteredRequest
            self.reservation = await self._reserve(request_type)
            cap = self.reservation.granted.output_tokens
        if journal.is_draining and run.is_resumable:
            if self.reservation is not None:
                self.reservation.release()
            await wait_until_stopped(run)

        self.step = journal.tree.next_step_id
        run.commit(self._start_record())
        text = self._text_stream()
        request = self._request(request_type, cap, text.add)
        if isinstance(request, MeteredRequest):
            self._announce_reservation(request)
        if journal.writer is not None:
            self._save_prompt(request, journal.writer.keep_file)
            if not await self._save_start():
                return

        reply = None
        try:
            reply = await self.entry.model.complete(request)
            if isinstance(request, MeteredRequest) and isinstance(reply, ModelReply):
                self.bill = billing.bill_of_reply(request, reply)
            reply = await self._check_reply(reply)
        except BaseException as error:
            if isinstance(error, StaleConnection) and self.may_resend:
                # The call is left out of the run's usage. The limits are charged all the same,
                # because the server may have received it. Resending uses no retry.
                self._charge(request, TokenUsage())
                run.commit(StepWithdrawn(journal.time(), self.step))
                self.needs_resending = True
                return
            failure, written = _as_model_error(error, self.entry.name), text.so_far()
            if isinstance(reply, ModelReply):
                # A reply that cannot be used still has to be paid for.
                request.usage = self._completed(request, reply.usage or request.usage, reply.text)
            elif isinstance(request, MeteredRequest):
                self.bill = billing.bill_of_failure(request, failure, written)
            tokens = self._tokens_of_failure(request, failure, written)
            self._commit_failure(request, text, failure, tokens)
            if failure is None:
                raise
        else:
            self._commit_reply(request, text, reply, self._tokens_of_reply(request, reply))
        finally:
            # The model may keep the request, which must not keep the store in memory.
            text.on_first_piece = None

    async def _reserve(self, request_type: type[ModelRequest]) -> Reservation:
        def request_to_count() -> ModelRequest:
            return self._request(request_type, None, lambda text: None)

        wanted = await self._allocation()
        return await reserve(self.run, wanted, self._estimate_input, request_to_count)

    def _announce_reservation(self, request: MeteredRequest) -> None:
        """Tell the model what its reservation allows, and record what a crash would forfeit."""
        assert self.reservation is not None
        granted = self.reservation.granted
        request.least_output = granted.min_starting_cap if granted.is_share else 0
        request.needs_usual_tier = self.reservation.needs_usual_tier
        # Only limits need the record. An account's reservation is already a row in the store.
        if self.run.budget.metered:
            self.run.commit(Reserved(self.step, granted.at_most()))

    async def _save_start(self) -> bool:
        """Wait until the start of the step is on disk, so that a crash cannot hide its cost.

        Return `False` if the step has been withdrawn, and has to be prepared again.
        """
        run, is_going_ahead = self.run, False
        try:
            if not await run.journal.save_step_start(
                run.state, self.step, lambda: not run.scope.interruption()
            ):
                raise run.stop("cancelled")
            if not (is_going_ahead := not self._is_prompt_outdated()):
                run.commit(StepWithdrawn(run.journal.time(), self.step))
        finally:
            if not is_going_ahead and self.reservation is not None:
                self.reservation.release()
        return is_going_ahead

    def _is_prompt_outdated(self) -> bool:
        return False

    def _completed(
        self, request: ModelRequest, reported: TokenUsage | None, written: object
    ) -> TokenUsage:
        """Return `reported`, with an estimate for whichever count the provider left out."""
        output = estimate_tokens(written) if written else 0
        if request.max_output_tokens is not None:
            output = min(output, request.max_output_tokens)
        if reported is None:
            return TokenUsage(self._estimate_input(), output)
        return replace(
            reported,
            input_tokens=reported.input_tokens or self._estimate_input(),
            output_tokens=reported.output_tokens or (0 if reported.hidden_tokens else output),
        )

    def _tokens_of_reply(self, request: ModelRequest, reply: ModelReply) -> TokenUsage:
        if isinstance(reply, UnstartedReply):
            return TokenUsage()
        tokens = reply.usage or request.usage
        self.counted = tokens.input_tokens if tokens else 0
        if tokens is None or not tokens.input_tokens or not tokens.output_tokens:
            return self._completed(request, tokens, (reply.text, reply.tool_calls))
        return tokens

    def _tokens_of_failure(
        self, request: ModelRequest, error: ModelError | None, written: str
    ) -> TokenUsage:
        tokens = request.usage
        # A call that the server rejected used nothing, and neither did one that was never sent.
        was_sent = error is None or isinstance(error, LostReply) or error.status in TIMEOUTS
        if written or (tokens.output_tokens if tokens else was_sent):
            return self._completed(request, tokens, written)
        return tokens or TokenUsage()

    def _charge(
        self, request: ModelRequest, tokens: TokenUsage, *, needed: int | None = None
    ) -> float | None:
        """Settle the reservation, and return the cost of `tokens` if it is known.

        `needed` is the length that the whole reply had or would have had.
        """
        prices, held = self.entry.prices, self.reservation
        cost = billing.cost_of_call(tokens, prices)
        if held is None:
            return cost
        if isinstance(request, MeteredRequest):
            self.lowered_cap = request.lowered_to
        billed = counted = Spent(total_tokens(tokens), cost or 0.0)
        if self.bill is not None:
            billed = Spent(total_tokens(self.bill), billing.cost_of_call(self.bill, prices) or 0.0)
        elif isinstance(request, MeteredRequest):
            # The real bill is unknown, so the limits are charged the most that it can be.
            extra = billing.excess(billing.most_billed(request, held.granted), over=counted)
            billed = Spent(
                counted.total_tokens + extra.total_tokens, counted.cost_usd + extra.cost_usd
            )
            self.run.commit(ChargedUnconfirmed(extra))
        held.settle(billed, needed)
        return cost

    # Each kind of call implements the remaining methods.

    def _estimate_input(self) -> int:
        """The likely number of tokens in the prompt."""
        raise NotImplementedError

    async def _allocation(self) -> Allocation:
        """What to reserve in a metered run."""
        raise NotImplementedError

    def _start_record(self) -> ModelCalled:
        raise NotImplementedError

    def _text_stream(self) -> TextStream:
        raise NotImplementedError

    def _request(
        self, request_type: type[ModelRequest], cap: int | None, on_text: Callable[[str], None]
    ) -> ModelRequest:
        raise NotImplementedError

    def _save_prompt(self, request: ModelRequest, keep_file: Callable[[object], str]) -> None:
        """In a stored run, commit a `PromptSaved` for whatever the records lack of `request`."""
        raise NotImplementedError

    def _check_reply(self, reply: ModelReply) -> Awaitable[ModelReply]:
        """Return the reply as it is to be recorded, or raise `ModelError` if it is unusable."""
        raise NotImplementedError

    def _commit_reply(
        self, request: ModelRequest, text: TextStream, reply: ModelReply, tokens: TokenUsage
    ) -> None:
        """Call `_charge`, and commit a record that closes the step."""
        raise NotImplementedError

    def _commit_failure(
        self, request: ModelRequest, text: TextStream, error: ModelError | None, tokens: TokenUsage
    ) -> None:
        """Do the same for a call that failed. `error` is `None` if the call was cancelled."""
        raise NotImplementedError


async def take_turn(
    run: RunContext, room: int | None = None, could_have_more: Callable[[int], bool] | None = None
) -> Turn:
    """Call the model with the conversation so far, and commit its reply or its failure.

    Args:
        room: The output tokens that the context window leaves, if that may be a constraint.
        could_have_more: Is asked, with the provider's count of the prompt, when `room` cuts the
            reply off. If it returns `True` the reply is dropped, and the caller tries again.
    """
    await run.checkpoint()
    state, memory, entry = run.state, run.memory, run.model()
    if state.view is not memory.view or state.model_state.model != memory.model:
        memory.view, memory.model = state.view, state.model_state.model
        memory.cache, memory.cut_watch = {}, None
        memory.billed_tokens = memory.billed_messages = 0
    # A retry needs as much output as the call that failed. A new turn or model may need less.
    if state.model_state.first_tried is None:
        memory.truncated_at = 0

    is_room_lower = room and entry.max_output_tokens and room < entry.max_output_tokens
    # The request's own cap is like a window that no compaction can widen.
    if (own := state.request.max_output_tokens) and own <= (room or own):
        room, could_have_more = own, None
        is_room_lower = own <= (entry.max_output_tokens or own)
    turn = Turn(
        run=run,
        entry=entry,
        cap=room if is_room_lower else None,
        may_resend=not memory.is_resending,
        room=room,
        could_have_more=could_have_more,
    )
    messages_sent = len(state.messages)
    await turn.execute()

    memory.is_resending, memory.was_cut_by_window = turn.needs_resending, turn.is_cut_by_window
    if turn.reservation is not None:
        granted = turn.reservation.granted
        memory.first_cap = 0 if memory.truncated_at else granted.output_tokens
        # A model that had to lower its cap starts there from now on, until a reply needs more.
        if turn.lowered_cap or (granted.truncated_at and entry.largest_start):
            entry.largest_start = turn.lowered_cap or granted.output_tokens
        if turn.bill and turn.bill.input_tokens and not turn.is_prompt_cut:
            memory.billed_tokens, memory.billed_messages = turn.bill.input_tokens, messages_sent
    return turn


class Turn(ModelStep, eq=False, kw_only=True):
    """A call whose reply joins the transcript. See `take_turn` for its two arguments."""

    room: int | None
    could_have_more: Callable[[int], bool] | None

    # In these two cases the reply was dropped, and the turn has still to be taken.
    is_cut_by_window: bool = False
    is_prompt_cut: bool = False
    # Why `on_reply` has denied the reply, if it has.
    denial: str | None = None

    def _is_prompt_outdated(self) -> bool:
        """Saving may have brought a message from another process, which this turn has to read."""
        run, writer = self.run, self.run.journal.writer
        return bool(writer and writer.inbox and not run.outer and run.state.can_read_messages())

    def _estimate_input(self) -> int:
        return billing.estimate_input(self.run.state)

    async def _allocation(self) -> Allocation:
        run, entry, room = self.run, self.entry, self.room
        chosen, truncated_at = entry.max_output_tokens, run.memory.truncated_at
        least = max(LEAST_START, GROWTH * truncated_at)
        wanted = chosen or max(entry.largest_start or LARGEST_START, least)
        is_estimated = billing.uses_estimates(run)
        return Allocation(
            input_tokens=self._estimate_input() if is_estimated else await billing.input_bound(run),
            output_tokens=min(wanted, room or wanted),
            prices=entry.highest_prices(),
            truncated_at=truncated_at,
            is_share=not chosen and wanted < (room or wanted + 1),
            min_starting_cap=0 if entry.has_chosen_cap else least,
            uncapped_tokens=entry.uncapped_tokens(),
        )

    async def _reserve(self, request_type: type[ModelRequest]) -> Reservation:
        run = self.run
        try:
            return await super()._reserve(request_type)
        except Stop as stop:
            # If there is no room to ask again for a truncated reply, its draft is the answer.
            was_truncated = run.memory.truncated_at or run.memory.was_cut_by_window
            if was_truncated and not run.scope.interruption():
                stop.answer = run.state.draft
            raise

    def _start_record(self) -> ModelCalled:
        return ModelCalled(
            time=self.run.journal.time(),
            step=self.step,
            name=self.entry.name,
            provider=self.entry.provider,
            prices=self.entry.prices,
            narrowed_by=self.reservation.granted.narrowed_by if self.reservation else None,
        )

    def _text_stream(self) -> TextStream:
        run, journal = self.run, self.run.journal
        text = TextStream(journal.emitter_of(run.state), self.step)
        if run.setup.hooks:
            text.is_held_back = run.setup.has_hook("on_reply")
        if journal.writer is not None and run.outer is None:
            journal.writer.show(text)
        return text

    def _request(
        self, request_type: type[ModelRequest], cap: int | None, on_text: Callable[[str], None]
    ) -> ModelRequest:
        setup, state, memory = self.run.setup, self.run.state, self.run.memory
        messages = messages_to_send(state.messages, state.view, state.history)
        if memory.earlier_media is None:
            memory.earlier_media = _earlier_media(state) if state.request.history else ()
        return request_type(
            system=setup.system,
            messages=messages,
            tools=setup.specs,
            tools_enabled=not state.exhausted,
            max_output_tokens=cap,
            output_schema=setup.output.schema if setup.output else None,
            turn=state.model_state.turns,
            start_by=self.run.model_deadline(),
            on_text=on_text,
            cache=memory.cache,
            can_shrink=len(messages) > 1
            and not state.model_state.overflows
            and setup.config.compaction != "off",
            earlier_media=memory.earlier_media,
        )

    def _save_prompt(self, request: ModelRequest, keep_file: Callable[[object], str]) -> None:
        if not self.run.memory.is_prompt_saved:
            self.run.memory.is_prompt_saved = True
            self.run.commit(PromptSaved(keep_file(request.system), keep_file(request.tools)))

    def _check_reply(self, reply: ModelReply) -> Awaitable[ModelReply]:
        setup = self.run.setup
        if setup.hooks and setup.has_hook("on_reply"):
            return self._check_with_hooks(reply)
        return clean_reply(reply, setup)

    async def _check_with_hooks(self, reply: ModelReply) -> ModelReply:
        reply = await clean_reply(reply, self.run.setup)
        if not reply.text.strip():
            return reply
        text = await self.run.through_hooks("on_reply", reply.text)
        if isinstance(text, Deny) or not (text.strip() or reply.tool_calls):
            self.denial = text.reason if isinstance(text, Deny) else "on_reply left no text"
            return reply
        return replace(reply, text=text)

    def _commit_reply(
        self, request: ModelRequest, text: TextStream, reply: ModelReply, tokens: TokenUsage
    ) -> None:
        run = self.run
        needed = tokens.output_tokens + tokens.hidden_tokens
        if reply.truncated:
            needed = GROWTH * (request.max_output_tokens or needed)
        cost = self._charge(request, tokens, needed=needed)

        # Some servers leave cached tokens out of their count. That is no sign of a cut prompt.
        is_count_whole = tokens.cached_input_tokens <= self.counted
        if self.denial is not None:
            run.commit(Blocked(self.denial))
            self._commit_draft(request, "", tokens, cost)
        elif (
            self.counted >= SHORTEST_TRUNCATED_PROMPT
            and is_count_whole
            and self._must_send_less(request)
        ):
            self.is_prompt_cut = True
            text.withdraw()
            self._commit_draft(request, "", tokens, cost)
            size = run.setup.fixed_tokens + int(weight_of(request.messages))
            run.commit(Overflowed(self.counted, max(size, self.counted)))
        elif reply.truncated and self._could_be_longer(request, tokens):
            held = self.reservation
            if held and held.account is not None and not held.granted.is_share:
                # The run stops here, and the turn is taken again once the account has room.
                text.finish(reply.text)
                self._commit_draft(request, reply.text, tokens, cost)
                cause = f"the account {held.account!r} has too little left for a whole reply"
                logger.warning("%s", cause)
                raise Stop("account_exhausted", reply.text, cause=cause)
            text.withdraw()
            self._commit_draft(request, reply.text, tokens, cost)
            if held and held.granted.is_share:
                run.memory.truncated_at = self.lowered_cap or held.granted.output_tokens
        else:
            text.finish(reply.text)
            calls = run.state.with_unique_ids(reply.tool_calls) if reply.tool_calls else ()
            end: ReplyEnd = "truncated" if reply.truncated else "whole"
            now = run.scope.now()
            replied = ModelReplied(
                time=run.journal.time_of(now),
                step=self.step,
                outcome="overran" if now >= run.scope.deadline else "ok",
                tokens=tokens,
                cost=cost,
                message=AssistantMessage(reply.text, calls, reply.provider_state),
                end="paused" if isinstance(reply, PausedReply) else end,
                is_input_counted=bool(self.counted),
                response=request.response,
                is_rewritten=not reply.text.startswith(text.shown_draft),
            )
            run.commit(replied)

    def _commit_draft(
        self, request: ModelRequest, draft: str, tokens: TokenUsage, cost: float | None
    ) -> None:
        """Close the step with no reply, so that the loop takes this turn again."""
        record = ModelFailed(
            time=self.run.journal.time(),
            step=self.step,
            outcome="cancelled",
            tokens=tokens,
            cost=cost,
            failure=None,
            written=draft,
            response=request.response,
        )
        self.run.commit(record)

    def _could_be_longer(self, request: ModelRequest, tokens: TokenUsage) -> bool:
        """Whether a truncated reply is worth asking for again, because its cap can be raised.

        The window's room grows with a compaction, a share of a limit can be made larger, and an
        account can be topped up. The model's own maximum cannot change.
        """
        if self.could_have_more is not None and request.max_output_tokens == self.room:
            self.is_cut_by_window = self.could_have_more(self.counted)
        if self.is_cut_by_window or (held := self.reservation) is None:
            return self.is_cut_by_window
        granted = held.granted
        if not (granted.is_share and granted.output_tokens >= granted.min_starting_cap > 0):
            return granted.is_share or held.account is not None
        # A reply that ended well short of a generous cap has met the model's own maximum.
        cap = self.lowered_cap or granted.output_tokens
        is_guessed = self.bill is None and isinstance(request, MeteredRequest)
        if is_guessed or not tokens.input_tokens:
            return cap < LARGEST_START
        return tokens.output_tokens + tokens.hidden_tokens >= 0.9 * cap

    def _must_send_less(self, request: ModelRequest) -> bool:
        """Whether the server's count shows that it truncated the prompt, and we can send less.

        If it did and we cannot, the reply stands, but the result is marked as not complete.
        """
        run, entry = self.run, self.entry
        watch = run.memory.cut_watch = run.memory.cut_watch or TruncationDetector(entry.cuts)
        finding = watch.judge(request.messages, self.counted, has_tools=request.tools_enabled)
        if finding != "whole" and not entry.warnings:
            warning = _cut_prompt_warning(entry, self.counted)
            entry.warnings.add(warning)
            logger.warning("%s", warning)
        if finding != "cut":
            return False
        if (
            len(request.messages) > 1
            and run.setup.config.compaction != "off"
            and run.state.model_state.overflows < _MOST_CUT_PROMPTS
            and run.scope.now() < run.scope.work_deadline
        ):
            return True
        run.commit(PromptWasCut())
        return False

    def _commit_failure(
        self, request: ModelRequest, text: TextStream, error: ModelError | None, tokens: TokenUsage
    ) -> None:
        written = text.so_far()
        outcome: Outcome = "error"
        if error is None:
            outcome = "timeout" if self.run.scope.interruption() == "timeout" else "cancelled"
        else:
            text.withdraw()
        failed = ModelFailed(
            time=self.run.journal.time(),
            step=self.step,
            outcome=outcome,
            tokens=tokens,
            cost=self._charge(request, tokens),
            failure=None if error is None else _as_failure(error, written),
            written="" if text.is_held_back else written,
            response=request.response,
        )
        self.run.commit(failed)


def backoff(asked: float | None, retries: int) -> float:
    """The delay before a retry. `asked` is the delay that the server named, if it did."""
    if asked is not None:
        return asked + random.uniform(0, min(0.1 * asked + 0.01, 1.0))
    # The jitter is narrow, so that three retries always outlast a server's two-second restart.
    return min(FIRST_BACKOFF * 2.0 ** min(retries, 10), LONGEST_BACKOFF) * random.uniform(0.75, 1)


def _earlier_media(state: RunState) -> tuple[Attachment, ...]:
    """The pictures and PDFs in the messages before the current request."""
    index = state.index_of_request()
    own = () if index is None else state.messages[index].attachments
    earlier = (at for at in state.history.with_attachments if index is None or at < index)
    found = (item for at in earlier for item in state.history[at].attachments)
    return tuple(item for item in found if item.is_media and item not in own)


def _cut_prompt_warning(entry: ModelEntry, count: int) -> str:
    window = entry.context_tokens()
    setting = "set context_tokens" if window is None else f"lower context_tokens from {window:,}"
    return (
        f"the server of {entry.name} seems to cut prompts without a word: it counted only "
        f"{count:,} tokens in a longer one. For this model, {setting} to the server's real window, "
        "so that prompts are compacted to fit. Ollama's is 4,096 tokens by default, and "
        "OLLAMA_CONTEXT_LENGTH raises it when the server starts"
    )


def _as_model_error(error: BaseException, name: str) -> ModelError | None:
    """Convert whatever a model raised. Return `None` for a cancellation or a signal."""
    found = leaves(error)
    if not all(map(is_failure, found)):
        return None
    if isinstance(failure := found[0], ModelError):
        return failure
    logger.error("model %s raised an exception", name, exc_info=error)
    kind = type(failure).__name__
    hint = " (a model always runs on Trio)" if wrong_loop_hint(kind, str(failure)) else ""
    return ModelError(f"{name} raised {kind}: {failure}{hint}", kind="internal")


def _as_failure(error: ModelError, written: str) -> Failure:
    return Failure(
        kind=error.kind,
        message=encodable(redact(error.message)),
        status=error.status,
        retryable=error.retryable,
        retry_after=error.retry_after,
        is_queued=error.is_queued,
        is_prompt_refused=error.kind == "refused" and not (written or error.had_output),
    )
