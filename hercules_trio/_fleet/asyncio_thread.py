"""An asyncio loop in a thread, since Temporal's library runs on nothing else."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

import trio

from .._data.errors import FleetError

T = TypeVar("T")

_CLOSING_SECONDS = 2.0


class AsyncioThread:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._is_over = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="hercules-trio fleet", daemon=True)
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Cancelling this cancels the work, and does not wait for it to stop."""
        future = self.start(work)
        try:
            return await outcome_of(future)
        finally:
            future.cancel()

    async def close(self) -> None:
        self._loop.call_soon_threadsafe(self._is_over.set)
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(self._thread.join, _CLOSING_SECONDS)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._is_over.wait())


def into_trio() -> Callable[[Callable[[], object]], None]:
    """Gives a function with which any thread has this Trio run make a call, while it lasts."""
    token = trio.lowlevel.current_trio_token()

    def post(callback: Callable[[], object]) -> None:
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(callback)

    return post


async def outcome_of(future: Future[T]) -> T:
    done, post = trio.Event(), into_trio()
    future.add_done_callback(lambda _: post(done.set))
    await done.wait()
    if future.cancelled():
        raise FleetError("the agent was closed before Temporal answered")
    return future.result()
