"""`@tool`: picks the kind of tool that suits a function."""

from collections.abc import Callable
from typing import Any, Literal, ParamSpec, Protocol, TypeVar, overload

from .._data.errors import ConfigError
from .function_tool import DEFAULT_THREADS, FunctionTool, ThreadTool, is_async
from .tool import Tool

P = ParamSpec("P")
R = TypeVar("R")


class _Decorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> FunctionTool[P, R]: ...


@overload
def tool(
    function: Callable[P, R],
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    timeout_seconds: float | None = None,
    sequential: bool = False,
    polling: bool = False,
    needs_approval: bool = False,
    repeatable: bool = False,
    max_threads: int = DEFAULT_THREADS,
    isolation: Literal["process"] | None = None,
    max_memory_mb: int | None = None,
) -> FunctionTool[P, R]: ...


@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    timeout_seconds: float | None = None,
    sequential: bool = False,
    polling: bool = False,
    needs_approval: bool = False,
    repeatable: bool = False,
    max_threads: int = DEFAULT_THREADS,
    isolation: Literal["process"] | None = None,
    max_memory_mb: int | None = None,
) -> _Decorator: ...


def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    timeout_seconds: float | None = None,
    sequential: bool = False,
    polling: bool = False,
    needs_approval: bool = False,
    repeatable: bool = False,
    max_threads: int = DEFAULT_THREADS,
    isolation: Literal["process"] | None = None,
    max_memory_mb: int | None = None,
) -> Any:
    """Make a function a tool. Its annotations give the schema, its docstring the description.

    Use it as `@tool` or `@tool(...)`. The function can still be called as before.

    At a deadline or a cancellation a coroutine is cancelled, a plain function's thread is left
    behind, and a function with `isolation="process"` is killed with all that it started.

    Args:
        name: In place of the function's: 1 to 64 ASCII letters, digits, underscores or hyphens.
        description: In place of the docstring's.
        timeout_seconds: For each call. Past it, the model reads an error and the request goes on.
        sequential: Within a turn, such calls run one at a time, in the order asked.
        polling: Repeating this call is normal, and does not count to `max_repeated_calls`.
        needs_approval: Each call pauses the request until someone decides on it.
        repeatable: A call that a crash cut off may run again, since that does no harm.
        max_threads: How many calls of a plain function may run at once.
        isolation: `"process"` runs each call in a worker process, which can be killed.
        max_memory_mb: The memory cap of a process tool, on Linux.
    """
    if isolation not in (None, "process"):
        raise ConfigError(f'isolation must be "process" or None, not {isolation!r}')
    if max_memory_mb is not None and isolation is None:
        raise ConfigError('max_memory_mb needs isolation="process"')
    given: dict[str, Any] = {
        "name": name,
        "description": description,
        "timeout_seconds": timeout_seconds,
        "sequential": sequential,
        "polling": polling,
        "needs_approval": needs_approval,
        "repeatable": repeatable,
    }

    def decorate(function: Callable[P, R]) -> FunctionTool[P, R]:
        settings = given.copy()
        if isinstance(function, FunctionTool):
            # Giving a tool another name or a timeout must not let it run unapproved.
            settings["needs_approval"] = needs_approval or function.needs_approval
            function = function.function
        if not callable(function):
            raise ConfigError(f"a tool must be a function, not {function!r}")
        if isolation == "process":
            from .process_tool import ProcessTool

            return ProcessTool(function, max_memory_mb=max_memory_mb, **settings)
        if is_async(function):
            return FunctionTool(function, **settings)
        return ThreadTool(function, max_threads=max_threads, **settings)

    return decorate if function is None else decorate(function)


def tool_from(given: Tool | Callable[..., Any]) -> Tool:
    # Called with `None`, `tool` would give its decorator.
    return given if isinstance(given, Tool) else tool()(given)
