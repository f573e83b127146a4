"""`@tool(isolation="process")`: functions that run in a worker, and so can be killed."""

import copy
import pickle
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, ParamSpec, TypeVar

from .._bounds.context import LoopContext
from .._bounds.place import current_place
from .._bounds.resource import Resource
from .._data.errors import ConfigError, ToolCrash, ToolError
from .._data.limits import AgentConfig, check_count
from .._process.importing import check_name, locate
from .._process.pool import Pool, open_pool
from .._process.protocol import Call, Target, pack
from .._process.tree import require_posix
from .function_tool import FunctionTool
from .tool import Owner, Tool

P = ParamSpec("P")
R = TypeVar("R")


class _Workers(Resource):
    """An agent's one pool, which all its process tools share."""

    def __init__(self, config: AgentConfig) -> None:
        self._config = config
        self.targets: dict[Target, None] = {}
        self.pool: Pool | None = None

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[None]:
        size, grace = self._config.max_worker_processes, self._config.grace_seconds
        async with open_pool(self.targets, size=size, grace_seconds=grace) as self.pool:
            try:
                yield
            finally:
                self.pool = None


class ProcessTool(FunctionTool[P, R]):
    """A function as a tool that is killed at its deadline, with all that it started."""

    workers: _Workers | None = None
    uses_asyncio = False

    def __init__(
        self, function: Callable[P, R], *, max_memory_mb: int | None, **settings: Any
    ) -> None:
        self._target = locate(function)
        super().__init__(function, **settings)
        if self.signature.context_parameter:
            raise ConfigError(
                f"tool {self.name}: a LoopContext cannot cross into another process; "
                f"remove the parameter {self.signature.context_parameter}"
            )
        if max_memory_mb is not None:
            check_count(f"max_memory_mb of tool {self.name}", max_memory_mb, least=1, most=2**30)
        self._max_memory_mb = max_memory_mb

    def under_asyncio(self) -> Tool:
        """A copy whose function, if it is async, is run by asyncio in its worker."""
        twin = copy.copy(self)
        twin.uses_asyncio = True
        return twin

    def attach(self, owner: Owner) -> Tool:
        require_posix(f"The process tool {self.name}")
        if self._max_memory_mb is not None and sys.platform != "linux":
            raise ConfigError(f"tool {self.name}: only Linux can enforce max_memory_mb")
        check_name(self.function, self._target)
        workers = owner.shared(_Workers, lambda: _Workers(owner.config))
        workers.targets[self._target] = None
        twin = copy.copy(self)
        twin.workers = workers
        return twin

    async def invoke(self, bound: dict[str, Any], ctx: LoopContext) -> Any:
        if self.workers is None:
            raise ToolError(f"{self.name} has no worker: give a process tool to the Agent itself")
        if self.workers.pool is None:
            raise ToolError(f"{self.name} has no worker: its agent is not open")
        try:
            arguments = pack(bound, "arguments")
        except ValueError as error:
            raise ToolError(str(error)) from None
        place = current_place()
        assert place is not None, "a tool is invoked within a step"
        environment = place.scope.child_environment()
        call = Call(self._target, arguments, environment, self._max_memory_mb, self.uses_asyncio)
        reply = await self.workers.pool.call(call, place.scope.grace_deadline)
        if reply.crash is not None:
            raise ToolCrash(*reply.crash)
        if reply.value is None:
            raise ToolError(reply.error)
        return pickle.loads(reply.value)
