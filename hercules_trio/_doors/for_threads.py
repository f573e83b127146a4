"""Keeps the blocking code of a plain program off the threads that requests need."""

import inspect
import sys
from collections import defaultdict
from functools import partial

from .._bounds.context import LoopContext
from .._bounds.place import current_place
from .._bridge.errand import callers_loop
from .._bridge.from_thread import ThreadCaller
from .._data.messages import ToolCall
from .._tool.function_tool import DEFAULT_THREADS, is_async
from .._tool.policy import Policy, Verdict
from .._tool.threads import Threads


def joining_caller(*, detached: bool = False) -> ThreadCaller:
    """A caller for work that joins the current request, if there is one."""
    if (loop := callers_loop.get()) is not None and current_place() and not detached:
        try:
            running = sys.modules["asyncio"].get_running_loop()
        except RuntimeError:
            running = None
        if running is loop:
            raise RuntimeError(
                "this would block the asyncio loop that the request needs: in an async function, "
                "await ctx.call_tool or an aio.Agent"
            )
    return ThreadCaller()


def policy_for_threads(policy: Policy) -> Policy:
    return policy if is_async(policy) else _ThreadPolicy(policy)


class _ThreadPolicy:
    """Equal to another around the same policy, so that one shared by two agents is asked once."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        # By depth, since a policy that calls a tool holds its thread while it is asked again.
        self._threads = defaultdict[int, Threads](partial(Threads, "policy", DEFAULT_THREADS))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ThreadPolicy) and other.policy == self.policy

    async def __call__(self, call: ToolCall, ctx: LoopContext) -> Verdict:
        answer = await self._threads[ctx.recursion_depth].run(partial(self.policy, call, ctx))
        verdict: Verdict = await answer if inspect.isawaitable(answer) else answer
        return verdict
