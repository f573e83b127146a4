"""Makes a user's asyncio tools, policies and skills into ones that the Trio core can call."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from .._bounds.context import LoopContext
from .._data.messages import ToolCall
from .._model.model import ToolSpec
from .._skills.skill import Skill
from .._tool.decorator import tool_from
from .._tool.function_tool import FunctionTool, ThreadTool, is_async
from .._tool.observation import Observed, observed
from .._tool.policy import Policy, Verdict
from .._tool.process_tool import ProcessTool
from .._tool.tool import Owner, Tool, Toolset
from .on_loop import on_loop

_OURS = f"{__name__.partition('.')[0]}."


def tool_for_asyncio(given: Tool | Toolset | Callable[..., Any]) -> Tool | Toolset:
    if isinstance(given, Toolset):
        return given
    made = tool_from(given)
    if isinstance(made, ProcessTool):
        return made.under_asyncio()
    if isinstance(made, ThreadTool):
        twin = copy.copy(made)
        twin.function = partial(_in_thread, made.name, made.function)
        return twin
    code = made.function if isinstance(made, FunctionTool) else made.invoke
    is_built_in = (getattr(code, "__module__", None) or "").startswith(_OURS)
    return made if is_built_in else _LoopTool(made)


def skill_for_asyncio(skill: Skill) -> Skill:
    if skill.handler is None:
        return skill
    way = on_loop if is_async(skill.handler) else _in_thread
    return replace(skill, handler=partial(way, skill.name, skill.handler))


class LoopPolicy(Struct, frozen=True):
    """Equal to another around the same policy, so that one shared by two agents is asked once."""

    policy: Policy

    async def __call__(self, call: ToolCall, ctx: LoopContext) -> Verdict:
        verdict: Verdict = await on_loop("policy", self.policy, call, ctx)
        return verdict


def _in_thread(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A plain decorator can hide that the function under it is async."""
    value = function(*args, **kwargs)
    return on_loop(name, lambda: value) if inspect.isawaitable(value) else value


class _LoopTool(Tool):
    def __init__(self, inner: Tool) -> None:
        super().__init__(
            inner.name,
            inner.description,
            inner.parameters,
            timeout_seconds=inner.timeout_seconds,
            sequential=inner.sequential,
            polling=inner.polling,
            needs_approval=inner.needs_approval,
            repeatable=inner.repeatable,
        )
        self._inner = inner

    def spec(self) -> ToolSpec:
        return self._inner.spec()

    def attach(self, owner: Owner) -> Tool:
        attached = self._inner.attach(owner)
        return self if attached is self._inner else _LoopTool(attached)

    def bind(self, arguments: dict[str, Any]) -> Any:
        return self._inner.bind(arguments)

    def bound_as_json(self, bound: Any, arguments: dict[str, Any]) -> dict[str, Any]:
        return self._inner.bound_as_json(bound, arguments)

    def runs_as(self) -> str:
        return self._inner.runs_as()

    async def invoke(self, bound: Any, ctx: LoopContext) -> Any:
        return await on_loop(self.name, self._invoke_there, bound, ctx)

    async def _invoke_there(self, bound: Any, ctx: LoopContext) -> Observed:
        value = await self._inner.invoke(bound, ctx)
        return Observed(value, *observed(value))
