"""`context`, which makes a `LoopContext` for calling a tool, a policy or a handler in a test.

There is no run behind the context. `_Host` takes the run's place, with a budget and the tools that
`ctx.call_tool` may call.
"""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from .._limits.budget import Budget
from .._limits.context import CallContext, CallKey, DepsT, LoopContext, RootHost
from .._limits.scope import BlockScope
from .._schema.types import as_arguments
from .._tool.decorator import tool_from
from .._tool.function import FunctionTool
from .._tool.tool import Tool
from .._types.errors import ToolError
from .._types.limits import AgentConfig, BoundedExecutionOptions, limits_of, overridden
from .._util.errors import suggest


@contextmanager
def context(
    *,
    deps: DepsT | None = None,
    metadata: Mapping[str, str] | None = None,
    options: BoundedExecutionOptions | None = None,
    tools: Iterable[Tool | Callable[..., Any]] = (),
) -> Iterator[LoopContext[DepsT]]:
    """Yield the context of a call that has just begun. It works under any event loop, or none.

    The context's clock is stopped, so no deadline can end a test's block before its assertions.

    Args:
        deps: The value of `ctx.deps`.
        metadata: The value of `ctx.metadata`.
        options: The limits that the context reports.
        tools: The tools that `ctx.call_tool` may call. Their arguments are validated, and they run
            in the caller's task.
    """
    config = AgentConfig()
    limits = overridden(limits_of(config), options)
    made = (tool_from(item) for item in tools)
    host = _Host(
        Budget.shared(limits), deps, {item.name: item for item in made}, dict(metadata or {})
    )
    scope = BlockScope.root(limits, config.grace_seconds)
    yield LoopContext(CallContext(scope, host, call_id="call_1", key=CallKey(os.urandom(16).hex())))


class _Host(RootHost, eq=False):
    tools: dict[str, Tool] = {}  # noqa: RUF012
    given_metadata: dict[str, str] = {}  # noqa: RUF012

    def metadata(self) -> dict[str, str]:
        return self.given_metadata.copy()

    def run_id(self) -> str:
        return "run_1"

    def pending_id(self, context: CallContext) -> str:
        return "pending_1"

    async def call_tool(self, under: CallContext, name: str, arguments: dict[str, Any]) -> Any:
        if (called := self.tools.get(name)) is None:
            hint = suggest(name, self.tools)
            raise ToolError(f"context(tools=...) has no tool named {name!r}{hint}")
        # A function tool is bound and called directly, because its own `bind` and `invoke` may need
        # a Trio thread or a worker process.
        checker = called.signature if isinstance(called, FunctionTool) else called
        bound = checker.bind(as_arguments(arguments))
        if not self.budget.take_call():
            raise ToolError(f"{name} was not run: the limit on tool calls is reached")
        assert under.key is not None
        under.key = under.key.next_below(name)
        ctx: LoopContext[Any] = LoopContext(under)
        if not isinstance(called, FunctionTool):
            return await called.invoke(bound, ctx)
        if parameter := called.signature.context_parameter:
            bound[parameter] = ctx
        value = called.function(**bound)
        return await value if inspect.isawaitable(value) else value
