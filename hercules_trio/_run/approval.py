"""Puts a call to the policies, and holds it for a person where it needs one."""

import copy
import inspect
import time
from functools import partial
from typing import cast

import trio
from msgspec import Struct

from .._bounds.budget import Budget
from .._bounds.call_key import CallKey
from .._bounds.context import LoopContext
from .._bounds.run_scope import RunScope
from .._data.log import logger
from .._data.secrets import redact
from .._data.text import cut, encodable
from .._tool.policy import Deny, Pause, Verdict
from .call import CALLS_USED_UP, Call
from .journal import Journal
from .records.of_approval import CallPaused
from .records.of_work import CallApproved
from .setup import Setup
from .state import RunState
from .work import Performer, Work

# Asking a policy is charged to no limit, so a policy that crashes the process needs this bound.
_MOST_ASKS = 3


class Approver(Struct, eq=False, kw_only=True):
    setup: Setup
    journal: Journal
    state: RunState
    scope: RunScope
    budget: Budget
    performer: Performer
    # Whether the run could go on from its records. One that a user's function awaits could not.
    is_resumable: bool

    async def objection_to(self, call: Call) -> str | None:
        """Why the call must be refused, if it must. Otherwise it is now approved, or pending."""
        setup = self.setup
        state = None if call.slot is None else self.state.round[call.slot]
        if state and state.stage == "pending":
            return None
        asks_policies = setup.policies and (state is None or state.stage == "asked")
        if asks_policies and (objection := await self._ask_policies(call)):
            return objection
        reason = call.pause_reason
        if reason is None and call.tool.name in setup.gated:
            reason = f"{call.tool.name} needs approval"
        if reason is not None and not (state and state.is_approved_by_a_person()):
            return self._obstacle(call) or self._pause(call, reason)
        if asks_policies and call.slot is not None:
            self.journal.commit(self.state, CallApproved(call.slot))
        return None

    async def _ask_policies(self, call: Call) -> str | None:
        """One that fails, or gives no verdict in time, denies the call."""
        if obstacle := self._obstacle(call):
            return obstacle
        if call.slot is not None and self.state.round[call.slot].times_asked >= _MOST_ASKS:
            return "denied: the run was cut off each time the policy was asked"
        work, opening = Work(), call.opening("approval", self.journal)
        if not await self.performer.begin(opening):
            return call.halt(self.scope) or "the request was stopped"
        await self.performer.perform(
            work,
            partial(self._hear_policies, call),
            opening=opening,
            under=call.under,
            # Its own calls must not shift the keys of the tool's, since it is not always asked.
            key=CallKey(f"{call.key.path}\n(policy)"),
            call_id=call.request.id,
        )
        if work.failed:
            return f"denied: {work.error}" if work.error else "no approval came in time"
        return cast(str | None, work.value)

    async def _hear_policies(self, call: Call, ctx: LoopContext) -> str | None:
        # What an approver is shown must be what is saved, whatever a policy does to its argument.
        request = call.request
        if self.journal.keeper is not None and call.slot is not None:
            request = copy.deepcopy(request)
        for policy in self.setup.policies:
            await trio.lowlevel.checkpoint_if_cancelled()
            if reason := call.halt(self.scope):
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

    def _pause(self, call: Call, reason: str) -> str | None:
        """Make the call pending. Where that cannot be saved and resumed, it gives a denial."""
        journal = self.journal
        if journal.keeper is None or call.slot is None or not self.is_resumable:
            why = "under a tool's own function" if journal.keeper else "without a store"
            denial = f"it needs approval, and a request cannot pause {why}"
            logger.warning("a call of %s was denied: %s", call.tool.name, denial)
            return f"denied: {denial} ({reason})"
        # The key keeps a decision that was meant for another run from matching.
        name = f"{len(journal.tree.questions) + 1}-{journal.key()[:6]}"
        reason = cut(encodable(redact(reason)), self.setup.config.max_tool_output_chars)
        journal.commit(self.state, CallPaused(call.slot, name, reason, time.time()))
        return None

    def _obstacle(self, call: Call) -> str | None:
        """Nobody should be asked to approve a call that cannot run."""
        return CALLS_USED_UP if self.budget.calls_left() <= 0 else call.halt(self.scope)
