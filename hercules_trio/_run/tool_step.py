"""The tool step: takes each call from the model's request to its observation.

A call is first *admitted*: validated, put to the policies and the approver (`approval.py`), and
taken from the budget. A call that fails any of that is refused at no charge. An admitted call then
runs as a step of user code (`user_code.py`).

`Round` does this for all the calls in one reply, or for those that a script waits for together.
`call_directly` does it for a `ctx.call_tool`.
"""

import math
from collections.abc import Awaitable
from functools import partial
from typing import Any

import trio
from msgspec import Struct, field

from .._limits.context import CallContext, CallKey, outside_a_call
from .._schema.types import as_arguments
from .._tool.observation import as_tool_error
from .._types.errors import ToolError
from .._types.limits import StopReason
from .._types.messages import NOT_RUN, ToolCall
from .._util.errors import suggest
from .._util.pacing import paced
from .._util.secrets import redact
from .._util.text import encodable, one_line
from .approval import review
from .context import RunContext
from .records import CalledDirectly, CallRefused, WorkBegan, WorkResumed
from .state import CallState
from .user_code import CALLS_USED_UP, ActiveCall, as_task, begin_step, run_step

# Admitting a call can take milliseconds, so other tasks get a turn after this many.
_CALLS_AT_A_STRETCH = 4


class Round(Struct, eq=False):
    """Runs the calls in `_slots` concurrently, at `_depth` and in child scopes of `_under`.

    All the calls are admitted, in order, before any of them starts. No race therefore decides which
    calls get the last of the budget. Each call is taken from whatever stage its `CallState` is at,
    so a resumed round is no special case.
    """

    _run: RunContext
    _slots: range
    _under: CallContext
    _depth: int
    _admitted: list[ActiveCall] = field(default_factory=list)
    # Calls that wait for approval, and the sequential calls behind them. They keep their share of
    # the budget, so that later calls cannot use it up.
    _held: list[ActiveCall] = field(default_factory=list)
    # The first slot whose call is sequential and has begun to wait. Those after it wait too.
    _first_to_wait: float = math.inf
    _running: int = 0
    _finished: trio.Event = field(default_factory=trio.Event)

    async def execute(self, nursery: trio.Nursery) -> None:
        """Run the calls as tasks in `nursery`, and wait for all of them."""
        if self._run.setup.policies:
            await as_task(nursery, self._admit_all)
        else:
            await self._admit_all()
        last_in_sequence = None
        for call in self._admitted:
            after = done = None
            if self._is_sequential(call.slot):
                after, done = last_in_sequence, trio.Event()
                last_in_sequence = done
            self._running += 1
            nursery.start_soon(self._task, call, after, done, name=call.request.name)
        if not self._running:
            self._finished.set()
        await self._finished.wait()

    def reason_to_wait(self) -> StopReason | None:
        """Why a stored run must stop now and finish this round later, if it must."""
        calls, tree = list(map(self._run.state.call, self._slots)), self._run.journal.tree
        if any(call.stage in ("pending", "paused") for call in calls):
            return "paused"
        # A sub-agent that stopped at an account's cap continues once the account has room.
        cut_off = (tree.step(call.step) for call in calls if call.stage == "lost" and call.step)
        if any(step.stop_reason == "account_exhausted" for step in cut_off):
            return "account_exhausted"
        return None

    def has_polled(self) -> bool:
        """Whether a tool ran that is meant to be called repeatedly with the same arguments."""
        tools = self._run.setup.tools
        for call in self._run.state.calls():
            if call.step and (tool := tools.get(call.request.name)) and tool.polling:
                return True
        return False

    def release(self) -> None:
        """Give back the budget of the calls that never started."""
        for call in self._admitted + self._held:
            _release(self._run, call)

    async def _admit_all(self) -> None:
        run = self._run
        is_used_up = False
        for slot in self._slots:
            if (state := run.state.call(slot)).stage == "settled":
                continue
            if state.waits_for_input():
                self._note_wait(slot)
                continue
            if slot and slot % _CALLS_AT_A_STRETCH == 0:
                await trio.lowlevel.checkpoint()
            key = CallKey(f"{run.journal.key()}\n{run.state.number}\n{state.request.id}")
            call = ActiveCall(state.request, self._under, self._depth, slot, key)
            if state.starts and not _may_repeat(run, state):
                # It was cut off earlier. It is not reserved, so it goes to `_settle_or_resume`.
                self._admitted.append(call)
            elif self._depth > (most := self._under.scope.max_depth):
                _refuse(run, call, f"max_recursion_depth = {most} is reached")
            elif await _admit(run, call, is_used_up=is_used_up):
                waits = state.stage == "pending" or (self._held and call.tool.sequential)
                (self._held if waits else self._admitted).append(call)
            else:
                # Another run may give a call back during the checkpoint. A later call of this round
                # must not get it, since the model may have meant that call to follow this one.
                is_used_up |= call.lacked_budget
                # Refusing can be slow, since it may compare a name with that of every tool.
                await trio.lowlevel.checkpoint()

    async def _task(
        self, call: ActiveCall, after: trio.Event | None, done: trio.Event | None
    ) -> None:
        """Sequential calls form a chain, in which each starts `after` the one before is `done`."""
        assert call.slot is not None
        if after is not None:
            await after.wait()
        state = self._run.state.call(call.slot)
        if not call.is_reserved and state.step:
            await _settle_or_resume(self._run, call, state.step)
        elif not (call.tool.sequential and self._first_to_wait < call.slot):
            await _start(self._run, call)
        if state.stage != "settled":
            self._note_wait(call.slot)
        if done is not None:
            done.set()
        self._running -= 1
        if not self._running:
            self._finished.set()

    def _note_wait(self, slot: int) -> None:
        """Note an unfinished call: one that has returned `Wait`, or a script that has paused."""
        if self._is_sequential(slot):
            self._first_to_wait = min(self._first_to_wait, slot)

    def _is_sequential(self, slot: int | None) -> bool:
        assert slot is not None
        tool = self._run.setup.tools.get(self._run.state.call(slot).request.name)
        return tool is not None and tool.sequential


async def call_directly(
    run: RunContext, under: CallContext, name: str, arguments: dict[str, Any]
) -> Any:
    """Implement `ctx.call_tool`: run one call in the caller's task, one level below `under`.

    `under` is a new block inside the caller's step. Entering it before admission makes the call's
    policies stop with that step too.
    """
    scope = under.scope
    if scope.parent is None or scope.parent.has_ended() or under.key is None:
        raise outside_a_call(name)
    arguments = as_arguments(arguments)
    run.commit(CalledDirectly())
    request = ToolCall(f"direct_{run.journal.tree.direct_calls}", name, arguments)
    call = ActiveCall(request, under, scope.next_depth(), slot=None, key=under.key.next_below(name))
    with under:
        await trio.lowlevel.checkpoint()
        if call.depth > (most := scope.max_depth):
            raise ToolError(f"{name} was not run: max_recursion_depth = {most} is reached")
        try:
            if await _admit(run, call):
                await _start(run, call)
        finally:
            _release(run, call)
    if call.failed:
        raise call.error or ToolError(f"{name}: {call.text}")
    return call.value


async def _admit(run: RunContext, call: ActiveCall, *, is_used_up: bool = False) -> bool:
    """Validate, review and reserve a call. Return `False` if it has been refused."""
    if not await _validate(run, call):
        return False
    if is_used_up:
        return _refuse(run, call, CALLS_USED_UP)
    playback = run.setup.playback
    if playback is not None and (refusal := await playback.admit(call.request, call.tool)):
        assert call.slot is not None
        run.commit(CallRefused(call.slot, refusal))
        return False
    state = None if call.slot is None else run.state.call(call.slot)
    # A call that was reviewed before a restart is checked again, even if this agent would not ask.
    needs_review = run.setup.policies or call.tool.name in run.setup.gated
    if (needs_review or (state and state.runs_as)) and (denial := await review(run, call, state)):
        return _refuse(run, call, denial)
    call.is_reserved = run.budget.take_call()
    call.lacked_budget = not call.is_reserved
    return call.is_reserved or _refuse(run, call, CALLS_USED_UP)


async def _validate(run: RunContext, call: ActiveCall) -> bool:
    """Find the call's tool and bind its arguments. Return `False` if it has been refused."""
    setup, request = run.setup, call.request
    tool = setup.tools.get(request.name)
    if request.error:
        return _refuse(run, call, request.error)
    if tool is None:
        hint = suggest(request.name, (spec.name for spec in setup.specs))
        return _refuse(run, call, f"there is no tool named {one_line(request.name, 80)!r}{hint}")
    if not setup.allows(tool.name):
        who = "skill" if setup.caller_allows(tool.name) else "request"
        return _refuse(run, call, f"the {who} does not allow the tool {tool.name}")
    try:
        call.tool, call.bound = tool, await paced(tool.bind, request.arguments)
    except Exception as error:
        expose = setup.config.expose_tool_errors
        return _refuse(run, call, as_tool_error(error, f"tool {tool.name}", expose))
    return True


async def _start(run: RunContext, call: ActiveCall) -> None:
    """Run an admitted call, unless the request has been stopped in the meantime."""
    await trio.lowlevel.checkpoint_if_cancelled()
    if not call.reason_to_halt(run):
        start = call.start_record(run, "tool")
        if await begin_step(run, start):
            call.is_reserved = False
            return await _invoke(run, call, start)
    if reason := call.reason_to_halt(run):
        _release(run, call)
        _refuse(run, call, reason)


def _may_repeat(run: RunContext, state: CallState) -> bool:
    """Whether a call that was cut off may run again. The tool's code may have changed since."""
    tool = run.setup.tools.get(state.request.name)
    return tool is not None and tool.repeatable and state.was_repeatable is not False


async def _settle_or_resume(run: RunContext, call: ActiveCall, step: int) -> None:
    """Handle a call that was cut off and is not repeatable.

    A `resumable` tool continues from its own records. Any other may already have acted, so it does
    not run again, and the model reads that its outcome is unknown.
    """
    assert call.slot is not None
    tool = run.setup.tools.get(call.request.name)
    if tool is not None and not tool.resumable:
        # A call that has started keeps its observation, so the model never reads this reason.
        _refuse(run, call, "it has started before")
    elif await _validate(run, call):
        start = WorkResumed(run.journal.time(), step, call.slot)
        run.commit(start)
        await _invoke(run, call, start)


def _invoke(run: RunContext, call: ActiveCall, start: WorkBegan | WorkResumed) -> Awaitable[None]:
    if run.setup.playback is not None:
        return run.setup.playback.play(run, call.request, start)
    return run_step(
        run,
        partial(call.tool.invoke, call.bound),
        call,
        start=start,
        under=call.under,
        key=call.key,
        call_id=call.request.id,
        seconds=call.tool.timeout_seconds,
    )


def _release(run: RunContext, call: ActiveCall) -> None:
    if call.is_reserved:
        call.is_reserved = False
        run.budget.give_call_back()


def _refuse(run: RunContext, call: ActiveCall, reason: object) -> bool:
    """Settle a call that will not run. Return `False`, for a failed check to return in turn."""
    call.text = encodable(redact(f"{NOT_RUN}: {reason}"))
    if call.slot is not None:
        run.commit(CallRefused(call.slot, call.text))
    return False
