"""Runs the user's code as one step of a run: a tool, a policy, or a skill's handler.

Such code may raise, overrun, start nested requests or be cancelled. `run_step` gives it a cancel
scope and a `LoopContext` of its own, turns whatever happens into text, and always commits the end
of the step. `tool_step.py` and `approval.py` both build on it.
"""

import time
from collections.abc import Awaitable, Callable
from typing import Any, cast

import trio
from msgspec import Struct

from .._limits.context import CallContext, CallKey, LoopContext
from .._limits.scope import NEVER, Scope
from .._tool.observation import Observed, as_tool_error, is_rendered_as_json, observed
from .._tool.tool import ASK_USER, Deny, Tool, Wait
from .._types.attachment import Attachment
from .._types.errors import ToolError
from .._types.messages import INTERRUPTED, NOT_RUN, ToolCall
from .._types.result import Outcome, StepKind
from .._util.pacing import paced
from .._util.secrets import redact
from .._util.text import cut, encodable
from .context import RunContext
from .draining import wait_until_stopped
from .outputs import cut_and_keep, too_long_for_a_script
from .records import (
    Blocked,
    Flagged,
    HandlerAnswered,
    SkillAnswered,
    SkillPassed,
    Waiting,
    WorkBegan,
    WorkEnded,
    WorkResumed,
)
from .replies import storable

CALLS_USED_UP = "the limit on tool calls is reached"
_PAUSED = "not finished: one of its calls needs an approval or an answer, and has not had one"
_WAITING = "started, and has not had the answer that it waits for"
_UNCHECKED = "the tool has run, but the request stopped before its output had been checked"


class StepResult(Struct, eq=False, kw_only=True):
    """What came of a step. Only `text` is recorded, because the objects cannot be stored."""

    text: str = NOT_RUN
    failed: bool = True
    value: Any = None
    error: ToolError | None = None


class ActiveCall(StepResult, eq=False):
    """A tool call that is being handled. It holds the live objects that `CallState` cannot."""

    request: ToolCall
    under: CallContext
    depth: int
    # What `RunState.call` finds it by, or `None` if a tool made it with `ctx.call_tool`.
    slot: int | None
    key: CallKey
    # The tool and its validated arguments. Validation sets them.
    tool: Tool = cast(Tool, None)
    bound: Any = None
    # Whether the call has been taken from `max_tool_calls`, and has not started yet.
    is_reserved: bool = False
    # Whether it was refused because `max_tool_calls` was used up.
    lacked_budget: bool = False
    # The reasons of the policies that returned `Pause`.
    pause_reasons: tuple[str, ...] = ()

    def reason_to_halt(self, run: RunContext) -> str | None:
        """Why nothing more may be started for this call, if that is so."""
        if run.scope.is_flagged():
            return "the request was cancelled"
        now = run.scope.now()
        if now >= run.scope.work_deadline or now >= self.under.scope.deadline:
            return "the time is up"
        return None

    def start_record(self, run: RunContext, kind: StepKind) -> WorkBegan:
        return WorkBegan(
            time=run.journal.time(),
            step=run.journal.tree.next_step_id,
            parent=self.under.step,
            depth=self.depth,
            kind=kind,
            name=self.request.name,
            slot=self.slot,
            direct_call=storable(self.request) if self.slot is None else None,
            is_repeatable=self.tool.repeatable,
        )


async def as_task(nursery: trio.Nursery, function: Callable[[], Awaitable[None]]) -> None:
    """Run `function` as a task in the request's nursery, and wait for it.

    User code never runs in the loop's own task, because the loop must be free to pass on a
    cancellation at once while that code cleans up.
    """
    done = trio.Event()

    async def task() -> None:
        await function()
        done.set()

    nursery.start_soon(task)
    await done.wait()


async def begin_step(run: RunContext, start: WorkBegan) -> bool:
    """Commit the start of a step, and return whether to go ahead with `run_step`.

    A stored run waits until the record is on disk. A crash can then never hide that a tool may have
    acted. If the run is stopped during that wait, the step is withdrawn.
    """
    if run.journal.is_draining and run.is_resumable and start.direct_call is None:
        await wait_until_stopped(run)
    run.commit(start)
    if run.journal.writer is None:
        return True
    scope = run.scope
    return await run.journal.save_step_start(
        run.state, start.step, lambda: not scope.is_flagged() and scope.now() < scope.work_deadline
    )


async def run_step(
    run: RunContext,
    function: Callable[[LoopContext], Awaitable[Any]],
    result: StepResult,
    *,
    start: WorkBegan | WorkResumed,
    under: CallContext,
    key: CallKey,
    call_id: str | None = None,
    seconds: float | None = None,
) -> None:
    """Await `function` in the step that `start` opened, fill in `result`, and close the step.

    An exception becomes text, and so does a timeout after `seconds`. A cancellation from outside is
    raised again, once the step is closed and any work that it started in other tasks has unwound.
    """
    journal = run.journal
    opened = journal.tree.open_steps[start.step]
    step, own_deadline, longest = opened.step, NEVER, run.setup.config.max_tool_output_chars
    if seconds is not None:
        # A step that is resumed has already used some of its time.
        used = start.time - step.start - (opened.call.idle if opened.call else 0.0)
        own_deadline = run.scope.now() + seconds - used
    deadline = min(under.scope.deadline, run.scope.work_deadline, own_deadline)
    scope = under.scope.for_step(deadline, step.depth)
    context = CallContext(scope, under.host, step.id, call_id, under.given_iterations, key=key)
    text: str | None = None
    attachments: tuple[Attachment, ...] = ()
    waiting: Waiting | None = None
    # A script gets all of a result, a model gets it cut, and `ctx.call_tool` gets the object.
    is_for_script = opened.call is not None and opened.call.script is not None
    is_for_model = opened.call is not None and not is_for_script
    try:
        with context:
            try:
                value = await function(LoopContext(context))
                if type(value) is Observed:
                    result.value, text, attachments = value.value, value.text, value.attachments
                else:
                    result.value, (text, attachments) = value, observed(value)
                if isinstance(result.value, Wait) and step.kind == "tool":
                    reason = cut(redact(encodable(str(result.value.reason))), longest)
                    if step.name == ASK_USER and run.setup.hooks:
                        reason = await _checked_question(run, reason)
                    text = _WAITING
                    waiting = Waiting(run.pending_id(context), reason, time.time())
                elif is_for_script and (limit := too_long_for_a_script(run, text)):
                    raise ToolError(f"{step.name} ran, but its result is too long: {limit}")
                result.failed = False
            except BaseException as error:
                # `as_tool_error` raises a cancellation again, which leaves `text` as `None`.
                source = f"{step.kind} {step.name}"
                result.error = as_tool_error(error, source, run.setup.config.expose_tool_errors)
                text = encodable(f"error: {result.error}")
    finally:
        is_late = scope.ended_at >= deadline
        if scope.has_live_children():
            await scope.drain()
        outcome: Outcome = "overran" if is_late else "error" if result.failed else "ok"
        if text is None:
            # A slow clean-up that passes the deadline does not turn a cancellation into a timeout.
            is_late = is_late and min(under.scope.stopped_at, run.scope.stopped_at) >= deadline
            outcome = "timeout" if is_late else "cancelled"
            findings = opened.findings or context.findings
            text = f"{INTERRUPTED}. {findings}" if findings else INTERRUPTED
        elif outcome == "error" and step.stop_reason == "paused":
            outcome, text = "paused", _PAUSED
        elif outcome == "error" and opened.waits_for_account:
            outcome, text = "cancelled", f"{INTERRUPTED}. {opened.findings}".rstrip()
        if has_timed_out := is_late and deadline == own_deadline:
            result.error = ToolError(f"{step.name} timed out after {seconds:g} s: {text}")
            text, result.failed = f"error: {result.error}", True
        if journal.is_draining and outcome in ("ok", "error") and _can_check_later(run, step.id):
            outcome, text, attachments, result.failed = "cancelled", INTERRUPTED, (), True
        text = redact(text)
        is_ours = waiting is not None or text in (INTERRUPTED, _PAUSED)
        try:
            if run.setup.hooks and step.kind == "tool" and not is_ours:
                # The output is replaced first, because a cancellation may come during the hook.
                unchecked, kept, had_failed = text, attachments, result.failed
                text = INTERRUPTED if outcome in ("timeout", "cancelled") else _UNCHECKED
                attachments, result.failed = (), True
                if text is _UNCHECKED:
                    # A sub-agent's answer would now be lost, so draining has to wait for the hook.
                    journal.resumable_steps.discard(step.id)
                checked = await _checked_output(run, unchecked, scope, call_id)
                if not isinstance(checked, Deny):
                    text, attachments, result.failed = checked, kept, had_failed
                elif text is _UNCHECKED:
                    result.error = ToolError(
                        f"{step.name} ran, but its output was blocked: {checked.reason}"
                    )
                    text, outcome = f"error: {result.error}", "error"
        finally:
            is_kept = len(text) > longest and is_for_model
            result.text = cut_and_keep(run, text, call_id or "") if is_kept else cut(text, longest)
            # A tool's thread may call `request_cancellation`, but only a Trio task may commit.
            if scope.is_flagged() and not journal.tree.flagged:
                run.commit(Flagged())
            has_value = is_for_script and not result.failed and waiting is None
            ended = WorkEnded(
                time=journal.time(),
                step=step.id,
                outcome=outcome,
                output=result.text,
                failed=result.failed or waiting is not None,
                attachments=attachments if is_for_model else (),
                has_timed_out=has_timed_out,
                waiting=waiting,
                whole=text if has_value and len(text) > longest else None,
                is_json=has_value and not attachments and is_rendered_as_json(result.value),
            )
            run.commit(ended)
            # If no other step is open, the loop is about to save this with the start of the next.
            if journal.tree.open_steps:
                journal.save_soon()


def _can_check_later(run: RunContext, step: int) -> bool:
    """Whether a sub-agent has ended in a request that is already stopped, and has a hook to pass.

    The hook would get only the grace period. A resumed request gets the same answer again.
    """
    is_stopped = run.scope.stopped_at != NEVER and step in run.journal.resumable_steps
    return is_stopped and run.setup.has_hook("on_observation")


async def _checked_question(run: RunContext, question: str) -> str:
    """A question is the model's own text, and is shown to the user as a reply is."""
    checked = await run.through_hooks("on_reply", question)
    if isinstance(checked, Deny):
        run.commit(Blocked(checked.reason))
        raise ToolError("the question was blocked")
    return checked


async def _checked_output(
    run: RunContext, text: str, scope: Scope, call_id: str | None
) -> str | Deny:
    """Pass a tool's output through `on_observation`. A stopped request allows its grace period."""
    if not run.setup.has_hook("on_observation"):
        return text
    if trio.current_effective_deadline() > scope.now():
        return await run.through_hooks("on_observation", text, call_id=call_id)
    with trio.CancelScope(shield=True):
        deadline = scope.grace_deadline()
        checked = await run.through_hooks(
            "on_observation", text, deadline=deadline, call_id=call_id
        )
    return checked


async def try_skill(run: RunContext, nursery: trio.Nursery) -> None:
    """Let the run's skill answer without the model: by its handler, or with its fixed answer."""
    setup, journal, state = run.setup, run.journal, run.state

    async def handler(ctx: LoopContext) -> str | None:
        assert setup.handler is not None
        answer: str | None = await setup.handler.invoke(state.request.text, ctx)
        # The answer is committed before the step ends. A handler never runs twice, so a crash
        # between the two records would otherwise lose it.
        kept = answer or setup.fixed_answer
        if kept and (kept := await _checked_answer(run, kept)):
            run.commit(HandlerAnswered(kept))
        return answer and kept

    async def run_handler() -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        if run.scope.interruption():
            return
        start = WorkBegan(
            time=journal.time(),
            step=journal.tree.next_step_id,
            parent=state.step,
            depth=state.depth,
            kind="handler",
            name=state.request.skill or "",
        )
        if await begin_step(run, start):
            under = CallContext(run.scope, run, state.step)
            key = CallKey(f"{journal.key()}\n{state.number}")
            await run_step(run, handler, StepResult(), start=start, under=under, key=key)

    if setup.handler and not state.handler_has_started:
        await as_task(nursery, run_handler)
    else:
        await trio.lowlevel.checkpoint_if_cancelled()
    if run.scope.interruption():
        await run.checkpoint()
    answer: str | None = state.draft
    if not answer and setup.fixed_answer and state.blocked is None:
        answer = await _checked_answer(run, setup.fixed_answer)
    if answer and (setup.output is None or await paced(setup.output.accepts, answer)):
        run.commit(SkillAnswered(answer))
    else:
        run.commit(SkillPassed())


async def _checked_answer(run: RunContext, answer: str) -> str | None:
    """A skill's answer is a reply, so it passes `on_reply`. Return `None` if that blocks it."""
    if not run.setup.has_hook("on_reply"):
        return answer
    if isinstance(checked := await run.through_hooks("on_reply", answer), Deny):
        run.commit(Blocked(checked.reason))
        return None
    return checked
