"""Functions as tools: a coroutine in the request's task, or a plain function in a thread."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from .._bounds.context import LoopContext
from .._data.errors import ConfigError
from .._data.limits import check_count
from .._data.typed.shown import as_json
from .signature import Signature
from .threads import Threads
from .tool import Tool

P = ParamSpec("P")
R = TypeVar("R")

DEFAULT_THREADS = 32


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


class FunctionTool(Tool, Generic[P, R]):
    """A coroutine function as a tool: cancelled at its deadline. It can still be called."""

    def __init__(
        self,
        function: Callable[P, R],
        name: str | None = None,
        description: str | None = None,
        **settings: Any,
    ) -> None:
        name = name or getattr(function, "__name__", None)
        if name is None or name == "<lambda>":
            raise ConfigError(f"{function!r} has no name: pass tool(function, name=...)")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(f"tool {name} is a generator; return its values as a list")
        self.function = function
        self.signature = Signature(function, name)
        description = self.signature.description if description is None else description
        super().__init__(name, description, self.signature.parameters, **settings)
        functools.update_wrapper(self, function, updated=())

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def bind(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return self.signature.bind(arguments)

    def bound_as_json(self, bound: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
        shown: dict[str, Any] = as_json(self.signature.by_schema_keys(bound), arguments)
        return shown

    def runs_as(self) -> str:
        return "a function"

    async def invoke(self, bound: dict[str, Any], ctx: LoopContext) -> Any:
        if parameter := self.signature.context_parameter:
            bound[parameter] = ctx
        function: Callable[..., Any] = self.function
        return await function(**bound)


class ThreadTool(FunctionTool[P, R]):
    """A plain function as a tool: left behind at its deadline, and named in `abandoned`."""

    def __init__(self, function: Callable[P, R], *, max_threads: int, **settings: Any) -> None:
        super().__init__(function, **settings)
        check_count(f"max_threads of tool {self.name}", max_threads, least=1)
        self._threads = Threads(self.name, max_threads)

    def bind(self, arguments: dict[str, Any]) -> dict[str, Any]:
        self._threads.check_room()
        return super().bind(arguments)

    async def invoke(self, bound: dict[str, Any], ctx: LoopContext) -> Any:
        if parameter := self.signature.context_parameter:
            bound[parameter] = ctx
        value = await self._threads.run(functools.partial(self.function, **bound))
        # A plain decorator can hide that the function under it is async.
        return await value if inspect.iscoroutine(value) else value
