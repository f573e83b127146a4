"""Agents as tools."""

from collections.abc import Awaitable, Callable
from typing import Any

from .._bounds.context import LoopContext
from .._bounds.resource import Resource
from .._data.errors import ToolError
from .._data.result import Result
from .tool import Helper, Owner, Tool

_TASK = {
    "type": "object",
    "properties": {"task": {"type": "string", "description": "The task, with all that it needs."}},
    "required": ["task"],
    "additionalProperties": False,
}


def observation_of(result: Result[Any]) -> str:
    """A nested run's answer. A stopped one is a `ToolError` with its reason and findings."""
    if result.stop_reason != "answered":
        raise ToolError(f"stopped with {result.stop_reason}: {result.detail or result.answer}")
    if result.exhausted:
        return f"{result.answer}\n[Answered after running out of: {', '.join(result.exhausted)}]"
    return result.answer


class SubAgentTool(Tool):
    """A tool that does nothing but call `handle` once.

    All that it does is in the nested run's records, so a call that was cut off can go on from them.
    """

    def helper(self) -> Helper | None:
        """The agent that does the work, or `None` if that is the caller's own."""
        return None

    def runs_as(self) -> str:
        return "a sub-agent"


class TaskTool(SubAgentTool):
    """Hands a task to a nested run, which ends with this call.

    `employs` is the agent that does the task, where that is not the caller's own.
    """

    def __init__(
        self,
        name: str,
        description: str,
        handle: Callable[[str], Awaitable[Result[Any]]],
        *,
        employs: tuple[Resource, Helper] | None = None,
        timeout_seconds: float | None = None,
    ) -> None:
        super().__init__(name, description, _TASK, timeout_seconds=timeout_seconds)
        self._handle = handle
        self._employs = employs

    def helper(self) -> Helper | None:
        return self._employs[1] if self._employs else None

    def attach(self, owner: Owner) -> Tool:
        if self._employs is not None:
            owner.employ(*self._employs)
        return self

    def bind(self, arguments: dict[str, Any]) -> str:
        task = arguments.get("task")
        if not isinstance(task, str) or not task.strip() or len(arguments) > 1:
            raise ToolError("bad arguments: give one argument, `task`, as text that is not empty")
        return task

    async def invoke(self, bound: str, ctx: LoopContext) -> str:
        return observation_of(await self._handle(bound))
