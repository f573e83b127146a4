"""Keeps the blocking code of a plain program off the thread that runs every request."""

import inspect
from collections import defaultdict
from functools import partial

from .._bounds.context import LoopContext
from .._data.messages import ToolCall
from .._tool.function_tool import DEFAULT_THREADS, is_async
from .._tool.policy import Policy, Verdict
from .._tool.threads import Threads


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
