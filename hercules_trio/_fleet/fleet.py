"""`Fleet`: the Temporal task queue through which an agent's runs reach its workers."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from .._bounds.resource import Resource
from .._tool.tool import Owner
from .asyncio_thread import AsyncioThread
from .engine import Engine
from .settings import Settings


class Fleet(Resource):
    """A Temporal task queue, through which an agent hands its runs to worker processes.

    Give it to an agent that has a store. `Agent.work` makes such an agent a worker. It needs the
    extra `temporal`, and connects when it is first needed. A Temporal that cannot be reached is a
    `ConfigError`.

    Args:
        address: Temporal's host and port.
        namespace: Temporal's namespace.
        task_queue: All the workers of one queue must have the same store and agent.
        api_key: Temporal's API key.
        tls: By default it is used if there is an `api_key`.
    """

    def __init__(
        self,
        address: str = "127.0.0.1:7233",
        *,
        namespace: str = "default",
        task_queue: str = "hercules-trio",
        api_key: str | None = None,
        tls: bool | None = None,
    ) -> None:
        self._settings = Settings(
            address=address,
            namespace=namespace,
            task_queue=task_queue,
            api_key=api_key,
            tls=api_key is not None if tls is None else tls,
        )
        self._engine: Engine | None = None

    def __repr__(self) -> str:
        return f"Fleet({self._settings.address!r}, task_queue={self._settings.task_queue!r})"

    def attach(self, owner: Owner) -> Callable[[], Engine]:
        """An agent calls this to keep the fleet open, and gets its way in."""
        owner.hold(self)
        return self._open_engine

    def _open_engine(self) -> Engine:
        assert self._engine is not None, "the fleet is used only while it is open"
        return self._engine

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[None]:
        thread = AsyncioThread()
        self._engine = Engine(self._settings, thread)
        try:
            yield
        finally:
            self._engine = None
            await thread.close()
