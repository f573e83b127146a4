"""The agent loop: ask the model, run the tools that it calls, and repeat until it answers.

What the loop does next follows from `state.stage` alone, and each stage commits a record that sets
the next one. A resumed run therefore needs no code of its own: its records rebuild the state, and
the loop carries on from there.

`start_run` places a run in the trees of scopes and budgets. `Run.execute` runs the loop in a
nursery under the deadline, and commits `RunEnded` however it stops.
"""

from __future__ import annotations

from collections.abc import Awaitable
from functools import partial
from typing import Any

import trio
from msgspec import Struct
from msgspec.structs import replace

from .._context.view import is_larger
from .._limits.budget import Budget
from .._limits.context import CallContext
from .._limits.scope import RunScope
from .._types.limits import StopReason
from .._types.result import Result, total_tokens
from .._util.errors import main_error
from .._util.log import logger
from .._util.pacing import paced
from .._util.text import one_line
from ..events import Listener
from .billing import limits_running_short
from .context import RunContext, Setup, Stop, run_of
from .hooks import names_of
from .journal import Journal, UnreadInbox
from .model_step import take_turn
from .records import (
    RoundBegan,
    RoundEnded,
    RunBegan,
    RunEnded,
    RunForgotten,
    RunResumed,
    SentBack,
    TurnAdded,
    TurnBegan,
)
from .recovery import recover
from .result import result_of, setting_behind, steps_running_at, stop_detail, what_stopped
from .state import Ending, Request, RunState
from .tool_step import Round, call_directly
from .user_code import try_skill

# The runtime's notes are in brackets, so that the model can tell them from other text.
_LAST_TURN = "[No more tools can run. Answer now, with what you have.]"


def start_run(
    setup: Setup,
    journal: Journal,
    origin: Request | RunState,
    *,
    parent: CallContext | None,
    deps: Any,
    listener: Listener | None,
    cancel_scope: trio.CancelScope | None,
    began_at: float | None,
) -> Run:
    """Prepare a run that begins with a request, or that continues from a state in the journal.

    `parent` is the tool call or the `LoopContext` block that the run is nested in. `began_at` is
    the moment when a new run's clock started, if a hook has already used some of its time.
    """
    outer = run_of(parent)
    writer = journal.writer if outer is None else None
    # A stored request's clock started before this, while it was waiting for the store.
    began = None if writer is None else 0.0
    if began_at is not None:
        began = journal.time_of(began_at)
    if isinstance(origin, RunState):
        now = journal.time()
        began = origin.began_if_resumed_at(now)
    scope = RunScope.under(
        parent.scope if parent else None,
        setup.limits,
        began_at=None if began is None else journal.moment_of(began),
        grace_seconds=setup.config.grace_seconds,
        is_nested=outer is not None,
        callers_scope=cancel_scope,
    )
    budget = Budget.under(parent.host.budget if parent else None, setup.limits)
    if writer is not None:
        writer.watch(scope)

    if isinstance(origin, Request):
        first = RunBegan(
            time=journal.time_of(scope.start),
            request=origin,
            outer=outer.state.number if outer else None,
            step=parent.step if parent else None,
            depth=scope.depth,
            max_depth=scope.max_depth,
        )
        state = journal.begin(first, listener)
    elif not ((state := origin).ending and state.ending.is_final):
        if journal.tree.flagged:
            scope.flag()
        used = state.counts
        budget.restore(
            calls=used.tool_calls,
            tokens=total_tokens(used) + used.unconfirmed_tokens,
            cost=used.cost + used.unconfirmed_cost,
        )
        journal.resume(state, _resumption(setup, state, now, has_deps=deps is not None), listener)

    context = RunContext(
        setup=setup,
        state=state,
        journal=journal,
        commit=partial(journal.commit, state),
        scope=scope,
        budget=budget,
        deps=outer.deps if deps is None and outer else deps,
        outer=outer,
        is_resumable=outer is None or outer.is_resumable_call(state.step),
        call_directly=call_directly,
    )
    if context.is_resumable and state.step is not None:
        journal.resumable_steps.add(state.step)
    return Run(context)


def _resumption(setup: Setup, state: RunState, time: float, *, has_deps: bool) -> RunResumed:
    """The agent that resumes a run may have other limits and models than the one that began it."""
    before = state.model_state
    model = min(before.model, len(setup.models) - 1)
    entry = setup.models[model]
    may_have_more_room = (
        setup.config.compaction == "off"
        or before.counted_by not in ("", entry.name)
        or is_larger(entry.context_tokens(), before.fitted_to)
    )
    return RunResumed(
        time=time,
        limits=setup.limits,
        model=model,
        needs_approval=setup.needs_approval,
        accounts=setup.accounts,
        reopens_view=may_have_more_room,
        has_deps=has_deps,
        hooks=names_of(setup.hooks),
    )


class Run(Struct, eq=False):
    """Executes one run. Call `execute`, and then `result`."""

    context: RunContext
    _round: Round | None = None
    # How the loop has ended. These hold the outcome until `_end` commits it.
    _reason: StopReason = "answered"
    _answer: str = ""
    _output: Any = None
    _cause: str | None = None
    # Whether the loop has ended in a way that a sent message or answer could still change.
    _may_go_on: bool = False

    async def _loop(self, nursery: trio.Nursery) -> None:
        run, writer = self.context, self.context.journal.writer
        inbox = writer.inbox if writer is not None and run.outer is None else ()
        while True:
            if inbox:
                run.journal.read_inbox()
            elif run.setup.playback is not None:
                run.setup.playback.send_messages(run)
            if run.state.blocked is not None:
                await run.checkpoint()
                raise Stop("blocked", cause=run.state.blocked)
            match run.state.stage:
                case "observe":
                    self._observe()
                case "plan":
                    await self._plan()
                case "judge":
                    if await self._judge():
                        return
                case "act":
                    await self._act(nursery)
                case "recover":
                    await recover(run)
                case "skill":
                    await try_skill(run, nursery)

    def _observe(self) -> None:
        """Add the last round's results to the transcript, with a note of the remaining budget."""
        run, exhausted, note = self.context, self._exhausted_limits(), ""
        if run.state.round:
            note = _LAST_TURN if exhausted else _budget_note(run)
        run.commit(TurnBegan(exhausted, note))

    def _exhausted_limits(self) -> tuple[StopReason, ...]:
        """The limits that leave the model only a last turn without tools, most important first."""
        run, state = self.context, self.context.state
        limits = state.request.limits
        reasons: tuple[StopReason, ...] = ()
        if state.iterations >= limits.max_iterations:
            reasons += ("max_iterations",)
        if limits.wrap_up_seconds and run.scope.now() >= run.scope.work_deadline:
            reasons += ("timeout",)
        if run.budget.calls_left() <= 0:
            reasons += ("max_tool_calls",)
        if run.budget.metered and state.round:
            reasons += limits_running_short(run)
        if state.repeats.count >= limits.max_repeated_calls:
            reasons += ("repeated_calls",)
        return reasons

    def _plan(self) -> Awaitable[object]:
        """Call the model. If its context window is known, make the prompt fit first."""
        if self.context.state.unread:
            self.context.commit(TurnBegan(self.context.state.exhausted, ""))
        if (window := self.context.window()) is None:
            return take_turn(self.context)
        from .compaction import take_turn_within

        return take_turn_within(self.context, window)

    async def _judge(self) -> bool:
        """Decide what the model's reply means. Return `True` if it is the answer."""
        run, state, scope = self.context, self.context.state, self.context.scope
        if scope.now() >= scope.deadline:
            raise run.stop("timeout")
        if state.round:
            if blocked := state.exhausted or run.budget.used_up():
                raise run.stop(blocked[0])
            run.commit(RoundBegan())
        elif state.unparsed is not None:
            if state.exhausted:
                raise run.stop(state.exhausted[0])
            self._send_back(state.unparsed)
        elif state.reply_end == "paused":
            self._send_back(problem=None)
        elif state.reply_end == "truncated":
            raise Stop(state.model_state.narrowed_by or "max_output_tokens", state.reply)
        elif state.unread and self._has_room_for_a_turn():
            run.commit(TurnAdded())
        elif run.setup.output and (problem := await self._read_output(state.reply)):
            self._send_back(problem)
        else:
            if run.journal.writer is not None and self._has_room_for_a_turn():
                self._expect_more()
            self._answer = state.reply
            return True
        return False

    def _has_room_for_a_turn(self) -> bool:
        run = self.context
        is_spent = run.state.exhausted or not run.iterations_left() or run.budget.used_up()
        return not is_spent and run.scope.now() < run.scope.work_deadline

    def _expect_more(self) -> None:
        """Have a stored request end only if its inbox is empty, and otherwise loop again.

        Looking at the inbox first would not do, because something could come just afterwards. The
        store has to check in the transaction that ends the run.
        """
        run = self.context
        self._may_go_on = run.outer is None and not run.scope.has_live_children()

    async def _read_output(self, answer: str) -> str | None:
        """Parse a typed answer and keep its value. Return what is wrong with it, if anything is."""
        assert self.context.setup.output is not None
        try:
            self._output = await paced(self.context.setup.output.read, answer)
        except ValueError as error:
            return str(error) or "it is not valid"
        return None

    def _send_back(self, problem: str | None) -> None:
        """Spend an iteration on another turn, after a reply with no calls and no answer."""
        if not self.context.iterations_left():
            raise Stop("max_iterations")
        self.context.commit(SentBack(None if problem is None else _correction_note(problem)))

    async def _act(self, nursery: trio.Nursery) -> None:
        """Run the calls in the model's reply."""
        run = self.context
        under = CallContext(run.scope, run, run.state.step)
        self._round = Round(run, range(len(run.state.round)), under, run.scope.depth)
        await self._round.execute(nursery)
        if run.scope.interruption():
            await run.checkpoint()
        if run.state.blocked is not None:
            return
        if run.journal.writer is not None and (reason := self._round.reason_to_wait()):
            if reason != "paused":
                raise Stop(reason)
            self._expect_more()
            raise Stop(reason, cause=what_stopped(reason, run.state, run.journal.tree))
        run.commit(RoundEnded(self._round.has_polled()))

    async def execute(self) -> None:
        """Run the loop to its end.

        A cancellation from outside is raised again after the clean-up. `result` works even then.
        """
        run = self.context
        if (ending := run.state.ending) is not None:
            # A sub-agent's run had finished before the restart. Only its typed value was not saved.
            if ending.reason == "answered" and run.setup.output:
                await self._read_output(ending.answer)
            return
        try:
            if run.scope.callers_scope is None:
                await self._loop_until_inbox_is_empty()
            else:
                with run.scope.callers_scope:
                    await self._loop_until_inbox_is_empty()
        except BaseException as error:
            if run.state.ending is None:
                # If a nested run and its parent ran out of time together, nobody cancelled it.
                if not (run.state.enclosing and self._reason == "timeout"):
                    self._reason = "cancelled"
                await self._end(is_aborted=True)
            raise main_error(error) from None
        if run.state.ending is None:
            await self._end(is_aborted=False)

    async def _loop_until_inbox_is_empty(self) -> None:
        """Run the loop. If it ends after `_expect_more`, also end the run or else loop again."""
        await self._loop_under_deadline()
        while self._may_go_on:
            self._may_go_on = False
            # The ending cannot be refused while a save is in flight, and any task may begin one.
            if (writer := self.context.journal.writer) is not None and writer.is_saving():
                with trio.move_on_at(self.context.scope.deadline) as timer:
                    await writer.save()
                if timer.cancelled_caught:
                    self._reason, self._answer, self._cause = "timeout", "", None
            try:
                await self._end(is_aborted=False, unless_unread=True)
            except UnreadInbox:
                self._reason, self._answer, self._cause = "answered", "", None
                self.context.journal.offer_earlier_runs()
                await self._loop_under_deadline()

    def result(self) -> Result[Any]:
        """Build the result. Call this only once, because it may free the run's transcript."""
        run, writer = self.context, self.context.journal.writer
        result = result_of(
            run.state,
            run.journal.tree,
            run_id=writer.run_id if writer and run.outer is None else None,
            output=self._output,
            abandoned=run.still_running(),
        )
        if not self._is_still_resumable():
            run.commit(RunForgotten())
        return result

    def _is_still_resumable(self) -> bool:
        """A nested run stops being resumable when the tool call around it ends."""
        run = self.context
        return run.outer is None or run.outer.is_resumable_call(run.state.step)

    async def _loop_under_deadline(self) -> None:
        scope = self.context.scope
        with trio.move_on_after(scope.timeout) as timer:
            scope.use_cancel_scope(timer)
            if scope.depth > scope.max_depth:
                self._reason = "max_recursion_depth"
                return await trio.lowlevel.checkpoint()
            cancelled = None
            async with trio.open_nursery() as nursery:
                try:
                    await self._loop(nursery)
                except Stop as stop:
                    self._reason, self._answer = stop.reason, stop.answer
                    self._cause = stop.cause
                except BaseException as error:
                    self._reason = scope.interruption() or "cancelled"
                    scope.propagate_stop(ends_request=not self.context.state.enclosing)
                    if not isinstance(error, trio.Cancelled):
                        raise
                    cancelled = error
            # The nursery would wrap `Cancelled` in an exception group, which is slow when a
            # thousand deadlines fall together. The tools are cancelled either way.
            if cancelled:
                try:
                    raise cancelled
                finally:
                    del cancelled

    async def _end(self, *, is_aborted: bool, unless_unread: bool = False) -> None:
        """Commit `RunEnded`. `is_aborted` means that an exception is passing through `handle`."""
        run, state, scope = self.context, self.context.state, self.context.scope
        if self._round is not None:
            self._round.release()
        scope.close()
        # Validating the answer, or other tasks, may have used up the last of the time.
        if self._reason == "answered" and scope.ended_at >= scope.deadline:
            self._reason, self._answer = "timeout", ""
        ended = RunEnded(self._ending(is_aborted), is_aborted)
        if run.journal.writer is None or run.outer is not None:
            run.commit(ended)
        else:
            is_over = True
            try:
                ended = await self._save_ending(ended, unless_unread)
            except UnreadInbox:
                is_over = False
                raise
            finally:
                if is_over:
                    # These stay in the stored inbox, so the saved run has them as well.
                    run.journal.read_inbox()
                    run.commit(ended)
        # The function that started a nested run may work for a long time before the next save.
        if run.outer is not None:
            run.journal.save_soon()
        # If the deadline was that of an outer run, the outer run logs the warning.
        is_inherited = is_aborted or (state.enclosing and scope.inherits_deadline)
        if ended.ending.reason == "timeout" and not is_inherited:
            culprits = steps_running_at(state, run.journal.time_of(scope.deadline))
            if state.request.blocked is not None:
                culprits = "deps_from or on_input"
            logger.warning("%s — wall-clock timeout reached", culprits)

    def _ending(self, is_aborted: bool) -> Ending:
        run, reason, answer = self.context, self._reason, self._answer
        if not answer and setting_behind(reason):
            answer = run.state.earlier_answer
        if is_summary := reason != "answered" and (is_aborted or not answer.strip()):
            is_own_limit = not (run.budget.ancestors or run.scope.inherits_deadline)
            answer = stop_detail(run.state, reason, run.setup.tools, is_own_limit, self._cause)
        exhausted = run.state.exhausted
        if used_up := run.budget.used_up():
            exhausted = tuple(dict.fromkeys(exhausted + used_up))
        is_a_limit = reason != "answered" and (
            setting_behind(reason) or reason == "account_exhausted"
        )
        if is_a_limit and reason not in exhausted:
            exhausted += (reason,)
        # A nested run's `model_error` is final, because the calling model is told and carries on.
        can_resume = (
            reason == "paused"
            or (reason == "cancelled" and not run.scope.is_cancelled_on_purpose())
            or (reason == "model_error" and run.outer is None)
            or (reason == "account_exhausted" and self._is_still_resumable())
        )
        time = run.journal.time_of(run.scope.ended_at)
        return Ending(
            time, reason, answer, exhausted, is_final=not can_resume, is_summary=is_summary
        )

    async def _save_ending(self, ended: RunEnded, unless_unread: bool) -> RunEnded:
        """Save a stored request's last record, and return the record to apply.

        Every other record is applied first and saved later. This one is saved first, because the
        save can fail or be late, and the result and the events must both say so.
        """
        run, scope, ending = self.context, self.context.scope, ended.ending
        writer = run.journal.writer
        assert writer is not None

        def changed_to(reason: StopReason, *, is_own_limit: bool, **fields: Any) -> RunEnded:
            cause = fields.get("store_failure")
            detail = stop_detail(run.state, reason, run.setup.tools, is_own_limit, cause)
            fields = {"answer": detail, "is_summary": True} | fields
            return replace(ended, ending=replace(ending, reason=reason, **fields))

        def failed(failure: str) -> RunEnded:
            # The caller still gets the model's answer, if there is one.
            kept = {"answer": self._answer, "is_summary": False} if self._answer else {}
            return changed_to(
                "store_error", is_own_limit=False, is_final=False, store_failure=failure, **kept
            )

        # A store that fails stops the run by cancelling it. One that stalls uses up the run's time.
        may_be_the_store = (
            ending.reason in ("cancelled", "timeout") and not scope.is_cancelled_on_purpose()
        )
        if may_be_the_store and (failure := writer.failure()):
            ended = failed(failure)
        by = 0.0 if ending.reason == "cancelled" else scope.deadline
        unless_unread &= ended.ending.reason in ("answered", "paused")
        if failure := await writer.finish(ended, by=by, unless_unread=unless_unread):
            return failed(failure)
        if ending.reason == "answered" and scope.now() >= scope.deadline:
            # The store has the answer, which was in time, but this caller would get it late.
            exhausted = tuple(dict.fromkeys((*ending.exhausted, "timeout")))
            time = ending.time + scope.now() - scope.ended_at
            return changed_to("timeout", is_own_limit=False, time=time, exhausted=exhausted)
        if scope.is_flagged() and not ended.ending.is_final:
            # Someone cancelled the run in the store just as it stopped.
            return changed_to("cancelled", is_own_limit=True, is_final=True)
        return ended


def _budget_note(run: RunContext) -> str:
    """Tell the model what it has left, and whether it is going round in circles."""
    budget, seconds = run.budget, run.scope.work_deadline - run.scope.now()
    text = (
        f"[Remaining: rounds {run.iterations_left()}, "
        f"tool calls {budget.calls_left()}, seconds {int(seconds)}"
    )
    # A limit that is far away must not change what the model reads.
    if budget.metered and not budget.has_room_to_spare():
        if (tokens := budget.tokens_left()) is not None:
            text += f", tokens {tokens}"
        if (cost := budget.cost_left()) is not None:
            text += f", USD {cost:.4f}"
    if (rounds := run.state.repeats.cycle) > 1:
        return (
            f"[The last {rounds} rounds repeated the {rounds} before them, with the same outputs. "
            f"Try something else, or answer.]\n{text}]"
        )
    return text + "]"


def _correction_note(problem: str) -> str:
    return f"[That reply could not be used: {one_line(problem, 1000)}. Correct it and reply again.]"
