"""The public `Fleet`, and the bridge from Trio to Temporal's library.

That library runs only on asyncio, so an open fleet has a thread with an asyncio loop. The thread
does nothing but talk to Temporal (`client.py`), and all the work on runs stays in Trio. `remote.py`
and `worker.py` reach the thread through a `FleetConnection`.
"""

import asyncio
import contextvars
import math
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import trio

from .._resource import Resource
from .._tool.tool import Owner
from .._types.errors import FleetError
from .._util.errors import install_advice
from .._util.trio_helpers import open_plain_nursery
from .values import STOPPED, RunTask, Settings, TaskOutcome

if TYPE_CHECKING:
    from .client import TemporalClient

T = TypeVar("T")

# How long closing waits for the asyncio thread to end.
_CLOSING_SECONDS = 2.0
# How long a stopping worker waits to report its tasks to Temporal.
_SHUTDOWN_SECONDS = 3.0


class Fleet(Resource):
    """A Temporal task queue, through which an agent hands its runs to worker processes.

    Pass it to an agent that has a store. That agent's `handle` then submits requests to the queue,
    and its `work` runs a worker. A fleet needs the extra `temporal`. It connects on first use, and
    raises `ConfigError` if Temporal cannot be reached.

    Args:
        address: Temporal's host and port.
        namespace: Temporal's namespace.
        task_queue: The queue's name. All its workers must have the same store and agent.
        api_key: Temporal's API key.
        tls: Whether to use TLS. By default, it is used if there is an `api_key`.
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
        self._connection: FleetConnection | None = None

    def __repr__(self) -> str:
        return f"Fleet({self._settings.address!r}, task_queue={self._settings.task_queue!r})"

    def attach(self, owner: Owner) -> Callable[[], "FleetConnection"]:
        """Keep the fleet open with an agent, which calls this. Returns a connection getter."""
        owner.hold(self)
        return self._current_connection

    def _current_connection(self) -> "FleetConnection":
        assert self._connection is not None, "the fleet is used only while it is open"
        return self._connection

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[None]:
        connection = self._connection = FleetConnection(self._settings)
        try:
            yield
        finally:
            self._connection = None
            await connection.close()


class FleetConnection:
    """A fleet while it is open. It connects to Temporal when that is first needed.

    The methods are called in Trio, and all but `close` can be cancelled. Those with a namesake in
    `TemporalClient` run that method in the asyncio thread.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # These two are shared by all the callers that wait for runs (`remote.py`). The first is
        # when any worker was last seen to have taken a run, on Trio's clock.
        self.worker_seen_at = -math.inf
        self.has_warned_of_no_worker = False
        self._thread = _AsyncioThread()
        self._connecting: Future[TemporalClient] | None = None

    async def close(self) -> None:
        """Stop the asyncio thread. This is shielded, and takes at most `_CLOSING_SECONDS`."""
        await self._thread.close()

    async def connect(self) -> "TemporalClient":
        """Concurrent callers share one attempt. If it fails, the next caller starts another."""
        attempt = self._connecting
        if attempt is None or (attempt.done() and attempt.exception()):
            attempt = self._connecting = self._thread.start(_connect(self.settings))
        return attempt.result() if attempt.done() else await _wait_for_future(attempt)

    async def submit(self, task: RunTask, *, is_newly_queued: bool) -> bool:
        temporal = await self.connect()
        return await self._thread.run(temporal.submit(task, is_newly_queued=is_newly_queued))

    async def wait_until_closed(self, task: RunTask) -> None:
        await self._thread.run((await self.connect()).wait_until_closed(task))

    async def wait_for_refusal(self, task: RunTask) -> str:
        return await self._thread.run((await self.connect()).wait_for_refusal(task))

    async def terminate(self, task: RunTask, reason: str) -> None:
        await self._thread.run((await self.connect()).terminate(task, reason))

    async def serve(
        self, run_task: Callable[[RunTask], Awaitable[TaskOutcome]], concurrency: int
    ) -> None:
        """Call `run_task` concurrently for each task that Temporal sends, until cancelled.

        On cancellation, this stops accepting tasks and cancels those calls. Temporal then offers
        their tasks to other workers.
        """
        temporal = await self.connect()
        from .client import Poller

        call_in_trio, context = _trio_scheduler(), contextvars.copy_context()
        is_accepting = True

        async def work_on(task: RunTask, future: Future[TaskOutcome]) -> None:
            outcome = STOPPED
            try:
                outcome = await run_task(task)
            finally:
                future.set_result(outcome)

        def receive(task: RunTask, future: Future[TaskOutcome]) -> None:
            """Runs in Trio but outside any task, so it needs the context of `serve`."""
            if is_accepting:
                context.run(nursery.start_soon, work_on, task, future)
            else:
                future.set_result(STOPPED)

        def offer(task: RunTask) -> Future[TaskOutcome]:
            """Runs in the asyncio thread."""
            future: Future[TaskOutcome] = Future()
            call_in_trio(partial(receive, task, future))
            return future

        poller = Poller(temporal, concurrency, offer)
        polling = self._thread.start(poller.poll())
        try:
            async with open_plain_nursery() as nursery:
                try:
                    await _wait_for_future(polling)
                finally:
                    is_accepting = False
                    self._thread.start(poller.stop())
                    nursery.cancel_scope.cancel()
        finally:
            with trio.move_on_after(_SHUTDOWN_SECONDS, shield=True), suppress(FleetError):
                await _wait_for_future(polling)


async def _connect(settings: Settings) -> "TemporalClient":
    """Importing Temporal's library takes a second, so even that is done in the asyncio thread."""
    try:
        from .client import TemporalClient
    except ImportError:
        raise FleetError(
            f"a fleet needs the extra `temporal`: {install_advice('temporal')}"
        ) from None
    return await TemporalClient.connect(settings)


class _AsyncioThread:
    """An asyncio event loop in a thread of its own."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="hercules-trio fleet", daemon=True)
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Await `work` from Trio. Cancellation is passed on, without waiting for it to stop."""
        future = self.start(work)
        try:
            return await _wait_for_future(future)
        finally:
            future.cancel()

    async def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(self._thread.join, _CLOSING_SECONDS)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())


def _trio_scheduler() -> Callable[[Callable[[], object]], None]:
    """Return a function through which any thread can schedule a callback in this Trio run."""
    token = trio.lowlevel.current_trio_token()

    def call_in_trio(callback: Callable[[], object]) -> None:
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(callback)

    return call_in_trio


async def _wait_for_future(future: Future[T]) -> T:
    """Wait in Trio for a future's result. Cancelling the wait does not cancel the future."""
    done, call_in_trio = trio.Event(), _trio_scheduler()
    future.add_done_callback(lambda _: call_in_trio(done.set))
    await done.wait()
    if future.cancelled():
        raise FleetError("the agent was closed before Temporal answered")
    return future.result()
