"""A skill: instructions, tools and a budget for one kind of request."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from msgspec import Struct

from .._bounds.context import LoopContext
from .._data.errors import ConfigError
from .._data.limits import BoundedExecutionOptions
from .._data.secrets import redact
from .._tool.function_tool import DEFAULT_THREADS, is_async
from .._tool.observation import render
from .._tool.threads import Threads
from .._tool.tool import Tool

Handler = Callable[[str, LoopContext], Any | Awaitable[Any]]


class Skill(Struct, frozen=True):
    """Instructions, tools and limits for one kind of request.

    Attributes:
        name: `Agent.handle` can force it by this.
        description: What the model chooses it by, if it has no triggers.
        instructions: Added to the system text.
        triggers: Words and phrases that route a request to it, with no model call.
        options: Its limits, which win over the agent's.
        allowed_tools: The only tools that it may use, at any depth. `None` allows all.
        answer: A fixed answer, given with no model call.
        handler: A function of `(text, ctx)` that computes the answer, or returns `None` to pass
            the request on to the model. At a deadline an async one is cancelled, and a plain one's
            thread is left behind.
        folder: The model may read the files in it.
        offered: `False` keeps the model from choosing it.
        disallowed_tools: Tools that it may not use, at any depth.
    """

    name: str
    description: str = ""
    instructions: str = ""
    triggers: Sequence[str] = ()
    options: BoundedExecutionOptions | None = None
    allowed_tools: Sequence[str] | None = None
    answer: str | None = None
    handler: Handler | None = None
    folder: str | None = None
    offered: bool = True
    disallowed_tools: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not self.name.strip():
            raise ConfigError("a skill needs a name")
        for field in ("triggers", "allowed_tools", "disallowed_tools"):
            if isinstance(getattr(self, field), str):
                raise ConfigError(f"skill {self.name}: {field} must be a list, not one string")
        if self.answer is not None and not self.answer.strip():
            raise ConfigError(f"skill {self.name}: its answer is empty")
        if self.handler is not None:
            try:
                inspect.signature(self.handler).bind("", None)
            except TypeError:
                raise ConfigError(f"skill {self.name}: its handler must take (text, ctx)") from None


class HandlerTool(Tool):
    """Runs a handler as a tool is run: cancelled if async, left behind if it blocks."""

    def __init__(self, skill: str, handler: Handler) -> None:
        super().__init__("handler", "", {})
        self._handler = handler
        self._threads = None if is_async(handler) else Threads(skill, DEFAULT_THREADS)

    def bind(self, arguments: dict[str, Any]) -> Any:
        return arguments

    async def invoke(self, bound: str, ctx: LoopContext) -> str | None:
        if self._threads:
            value = await self._threads.run(lambda: self._handler(bound, ctx))
        else:
            value = self._handler(bound, ctx)
        if inspect.isawaitable(value):
            value = await value
        text = "" if value is None else redact(render(value))
        return text if text.strip() else None
