"""Takes one tool call from its request to its outcome: validated, approved, charged and run."""

import copy
import inspect
import time
from collections.abc import Awaitable
from functools import partial
from typing import Any, cast

import trio
from msgspec import Struct

from .._bounds.budget import Budget
from .._bounds.call_key import CallKey
from .._bounds.context import LoopContext
from .._bounds.place import Place, outside_a_call
from .._bounds.run_scope import RunScope
from .._data.errors import ToolError, suggest
from .._data.log import logger
from .._data.messages import NOT_RUN, ToolCall
from .._data.result import StepKind
from .._data.secrets import redact
from .._data.text import cut, encodable, one_line
from .._tool.observation import as_tool_error
from .._tool.policy import Deny, Pause, Verdict
from .._tool.subagent import SubAgentTool
from .._tool.tool import Tool
from .journal import Journal
from .records.of_approval import CallPaused
from .records.of_work import CallApproved, CalledDirectly, CallRefused, WorkBegan, WorkResumed
from .replies import storable
from .setup import Setup
from .state import RunState
from .work import Performer, Work

CALLS_USED_UP = "the limit on tool calls is reached"
# Asking a policy is charged to no limit, so a policy that crashes the process needs this bound.
_MOST_ASKS = 3


class Call(Work, eq=False):
    """A call on its way, with the objects that a record cannot hold."""

    request: ToolCall
    under: Place
    depth: int
    # Its place in the open round, or `None` if a tool made it with `ctx.call_tool`.
    slot: int | None
    key: CallKey
    # The tool and its validated arguments, once the call has been looked at.
    tool: Tool = cast(Tool, None)
    bound: Any = None
    # Whether a tool call has been taken from the budget for this one, which has not started yet.
    is_reserved: bool = False
    # Why a policy wants a person to decide on it, if one does.
    pause_reason: str | None = None


class Dispatcher(Struct, eq=False):
    """Dispatches one run's calls, whether the model or a tool asks for them."""

    setup: Setup
    journal: Journal
    state: RunState
    scope: RunScope
    budget: Budget
    performer: Performer
    # Whether the run could go on from its records. One that a user's function awaits could not.
    is_resumable: bool

    def call_in(self, slot: int, under: Place) -> Call:
        request = self.state.round[slot].request
        key = CallKey(f"{self.journal.key()}\n{self.state.number}\n{request.id}")
        return Call(request, under, under.scope.depth, slot, key)

    async def call_directly(self, under: Place, name: str, arguments: dict[str, Any]) -> Any:
        """`LoopContext.call_tool`: one call, in the caller's task, a level below `under`.

        `under` is a fresh block. Entering it ties even the approval to the caller's own step.
        """
        scope = under.scope
        if scope.parent is None or scope.parent.has_ended() or under.key is None:
            raise outside_a_call(name)
        self.journal.commit(self.state, CalledDirectly())
        request = ToolCall(f"direct_{self.journal.tree.direct_calls}", name, arguments)
        call = Call(request, under, scope.next_depth(), slot=None, key=under.key.next_below(name))
        with under:
            await trio.lowlevel.checkpoint()
            if call.depth > (most := scope.max_depth):
                raise ToolError(f"{name} was not run: max_recursion_depth = {most} is reached")
            try:
                if self.validate(call) and await self.approve(call) and self.reserve(call):
                    await self.start(call)
            finally:
                self.release(call)
        if call.failed:
            raise call.error or ToolError(f"{name}: {call.text}")
        return call.value

    def validate(self, call: Call) -> bool:
        """Find the call's tool and bind its arguments, or refuse it."""
        setup, request = self.setup, call.request
        tool = setup.tools.get(request.name)
        if request.error:
            return self._refuse(call, request.error)
        if tool is None:
            hint = suggest(request.name, (spec.name for spec in setup.specs))
            return self._refuse(
                call, f"there is no tool named {one_line(request.name, 80)!r}{hint}"
            )
        if setup.allowed_tools is not None and tool.name not in setup.allowed_tools:
            return self._refuse(call, f"the skill does not allow the tool {tool.name}")
        try:
            call.tool, call.bound = tool, tool.bind(request.arguments)
        except Exception as error:
            expose = setup.config.expose_tool_errors
            return self._refuse(call, as_tool_error(error, f"tool {tool.name}", expose))
        return True

    async def approve(self, call: Call) -> bool:
        """Whether the call may run, at once or else after a decision, which makes it pending."""
        setup = self.setup
        state = None if call.slot is None else self.state.round[call.slot]
        if state and state.stage == "pending":
            return True
        asks_policies = setup.policies and (state is None or state.stage == "asked")
        if asks_policies and not await self._ask_policies(call):
            return False
        reason = call.pause_reason
        if reason is None and call.tool.name in setup.gated:
            reason = f"{call.tool.name} needs approval"
        if reason is not None and not (state and state.is_approved_by_a_person()):
            return self._pause(call, reason)
        if asks_policies and call.slot is not None:
            self.journal.commit(self.state, CallApproved(call.slot))
        return True

    async def _ask_policies(self, call: Call) -> bool:
        """One that fails, or gives no verdict in time, denies the call."""
        if reason := self._obstacle(call):
            return self._refuse(call, reason)
        if call.slot is not None and self.state.round[call.slot].times_asked >= _MOST_ASKS:
            return self._refuse(call, "denied: the run was cut off each time the policy was asked")
        work, opening = Work(), self._opening("approval", call)
        if not await self.performer.begin(opening):
            reason = self._halt(call)
            return self._refuse(call, reason) if reason else False
        await self.performer.perform(
            work,
            partial(self._objection, call),
            opening=opening,
            under=call.under,
            # Its own calls must not shift the keys of the tool's, since it is not always asked.
            key=CallKey(f"{call.key.path}\n(policy)"),
            call_id=call.request.id,
        )
        if work.failed:
            reason = f"denied: {work.error}" if work.error else "no approval came in time"
        if reason := reason or work.value:
            return self._refuse(call, reason)
        return True

    def _pause(self, call: Call, reason: str) -> bool:
        """Make the call pending. Where that cannot be saved and resumed, it is denied."""
        journal = self.journal
        if obstacle := self._obstacle(call):
            return self._refuse(call, obstacle)
        if journal.keeper is None or call.slot is None or not self.is_resumable:
            why = "under a tool's own function" if journal.keeper else "without a store"
            denial = f"it needs approval, and a request cannot pause {why}"
            logger.warning("a call of %s was denied: %s", call.tool.name, denial)
            return self._refuse(call, f"denied: {denial} ({reason})")
        # The key keeps a decision that was meant for another run from matching.
        name = f"{len(journal.tree.questions) + 1}-{journal.key()[:6]}"
        reason = cut(encodable(redact(reason)), self.setup.config.max_tool_output_chars)
        journal.commit(self.state, CallPaused(call.slot, name, reason, time.time()))
        return True

    def _obstacle(self, call: Call) -> str | None:
        """Nobody should be asked to approve a call that cannot run."""
        return CALLS_USED_UP if self.budget.calls_left() <= 0 else self._halt(call)

    def reserve(self, call: Call) -> bool:
        """Take a tool call from the budget, for `start` to spend or `release` to give back."""
        call.is_reserved = self.budget.take_call()
        return call.is_reserved or self._refuse(call, CALLS_USED_UP)

    def release(self, call: Call) -> None:
        if call.is_reserved:
            call.is_reserved = False
            self.budget.give_call_back()

    async def start(self, call: Call) -> None:
        """Run a reserved call, unless the request has been stopped since it was reserved."""
        await trio.lowlevel.checkpoint_if_cancelled()
        if reason := self._halt(call):
            self.release(call)
            self._refuse(call, reason)
            return
        opening = self._opening("tool", call)
        if await self.performer.begin(opening):
            call.is_reserved = False
            await self._invoke(call, opening)
        elif reason := self._halt(call):
            self.release(call)
            self._refuse(call, reason)

    def may_repeat(self, call: Call) -> bool:
        tool = self.setup.tools.get(call.request.name)
        return tool is not None and tool.repeatable

    async def resume(self, call: Call, step: int) -> None:
        """Go on with an unfinished call of a sub-agent, whose run has records of its own.

        Any other tool may have acted before it was cut off, so it does not run again.
        """
        assert call.slot is not None
        tool = self.setup.tools.get(call.request.name)
        if tool is not None and not isinstance(tool, SubAgentTool):
            self._refuse(call, "it has started before")
        elif self.validate(call):
            opening = WorkResumed(self.journal.time(), step, call.slot)
            self.journal.commit(self.state, opening)
            await self._invoke(call, opening)

    def _invoke(self, call: Call, opening: WorkBegan | WorkResumed) -> Awaitable[None]:
        return self.performer.perform(
            call,
            partial(call.tool.invoke, call.bound),
            opening=opening,
            under=call.under,
            key=call.key,
            call_id=call.request.id,
            seconds=call.tool.timeout_seconds,
        )

    async def _objection(self, call: Call, ctx: LoopContext) -> str | None:
        # What an approver is shown must be what is saved, whatever a policy does to its argument.
        request = call.request
        if self.journal.keeper is not None and call.slot is not None:
            request = copy.deepcopy(request)
        for policy in self.setup.policies:
            await trio.lowlevel.checkpoint_if_cancelled()
            if reason := self._halt(call):
                return reason
            answer = policy(request, ctx)
            verdict: Verdict = await answer if inspect.isawaitable(answer) else answer
            if isinstance(verdict, Deny):
                return f"denied: {verdict.reason}"
            if verdict is False:
                return "denied"
            if isinstance(verdict, Pause):
                call.pause_reason = call.pause_reason or str(verdict.reason)
            elif verdict is not None and verdict is not True:
                raise TypeError(f"a policy returns None, a bool, Deny or Pause, not {verdict!r}")
        return None

    def _halt(self, call: Call) -> str | None:
        """Why nothing more may be done for this call, if that is so."""
        if self.scope.is_flagged():
            return "the request was cancelled"
        now = self.scope.now()
        if now >= self.scope.work_deadline or now >= call.under.scope.deadline:
            return "the time is up"
        return None

    def _opening(self, kind: StepKind, call: Call) -> WorkBegan:
        return WorkBegan(
            time=self.journal.time(),
            step=self.journal.tree.next_step_id,
            parent=call.under.step,
            depth=call.depth,
            kind=kind,
            name=call.request.name,
            slot=call.slot,
            direct_call=storable(call.request) if call.slot is None else None,
        )

    def _refuse(self, call: Call, reason: object) -> bool:
        """Settle a call that will not run, at no charge. Gives `False`, for a check to return."""
        call.text = encodable(redact(f"{NOT_RUN}: {reason}"))
        if call.slot is not None:
            self.journal.commit(self.state, CallRefused(call.slot, call.text))
        return False
