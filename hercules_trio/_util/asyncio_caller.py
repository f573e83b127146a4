"""Lets an asyncio task wait for a function that runs in the Trio thread.

`LoopCaller` is the asyncio counterpart of `trio_thread.ThreadCaller`. It has its own module so that
only programs that use `hercules_trio.aio` import asyncio.
"""

import asyncio
import contextvars
import sys
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from .trio_thread import PortalCall, callers_loop, never, trio_thread

T = TypeVar("T")

# The key is the `id` of a loop. A mailbox keeps its loop alive, and lasts as long as its callers.
_mailboxes: "WeakValueDictionary[int, Mailbox]" = WeakValueDictionary()


class LoopCaller:
    """The `Caller` for the running asyncio loop, which runs the callbacks that are posted to it.

    It is not tied to the task that made it, so any task on the loop may wait on it.
    """

    def __init__(self) -> None:
        try:
            self._loop = asyncio.get_running_loop()
        except RuntimeError:
            raise RuntimeError(
                "no asyncio loop is running here: under Trio use hercules_trio.Agent"
            ) from None
        self._mailbox = mailbox_of(self._loop)
        self._context = contextvars.copy_context()
        self._waiters: set[asyncio.Future[None]] = set()
        self._is_over = False

    def context(self) -> contextvars.Context:
        context = contextvars.copy_context()
        context.run(callers_loop.set, self._loop)
        return context

    def post(self, callback: Callable[[], object]) -> None:
        self._mailbox.post(self._deliver, callback)

    def finish(self) -> None:
        self.post(self._mark_over)

    async def wait(self, until: Callable[[], object] = never) -> None:
        """Wait until the call is over, or until a posted callback makes `until` true."""
        while not (self._is_over or until()):
            waiter = self._loop.create_future()
            self._waiters.add(waiter)
            try:
                await waiter
            finally:
                self._waiters.discard(waiter)
        if self._is_over:
            trio_thread.join_if_idle()

    async def wait_for_cleanup(self) -> None:
        """Wait for a cancelled call to end, and only then raise any cancellation of this task.

        The wait is short, because the Trio code bounds its own clean-up.
        """
        cancelled = None
        with _shield_from_anyio():
            while True:
                try:
                    await self.wait()
                    break
                except asyncio.CancelledError as error:
                    cancelled = error
        if cancelled is not None:
            try:
                raise cancelled
            finally:
                # The traceback refers to this frame, so keeping the name would make a cycle.
                del cancelled

    async def start_and_wait(
        self, call: PortalCall[Any], until: Callable[[], object] = never
    ) -> None:
        """Start `call` and `wait`. If this task is cancelled, cancel the call too."""
        call.start()
        try:
            await self.wait(until)
        except BaseException as error:
            call.cancel()
            # A coroutine that is being destroyed cannot wait.
            if not isinstance(error, GeneratorExit):
                await self.wait_for_cleanup()
            raise

    async def run(self, function: Callable[[], Awaitable[T]]) -> T:
        """Await a Trio function. A cancellation is passed on, and raised after the clean-up."""
        call = PortalCall(function, self)
        await self.start_and_wait(call)
        return call.outcome()

    def _deliver(self, callback: Callable[[], object]) -> None:
        """On the loop, run a posted callback and wake the tasks that wait."""
        self._context.run(callback)
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    def _mark_over(self) -> None:
        self._is_over = True


class Mailbox:
    """The calls that the Trio thread has posted to one asyncio loop. They are made in order.

    Waking a loop from another thread takes several system calls. The mailbox therefore wakes it
    once for all that is posted in a busy moment, by any request.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._posted = deque[tuple[Callable[[Any], object], object]]()

    def post(self, function: Callable[[T], object], argument: T) -> None:
        self._posted.append((function, argument))
        # Do this even if the loop has been woken already. It may have closed since, or a Ctrl-C
        # may have made it drop the call of `_deliver`.
        trio_thread.defer(self._schedule)

    def _schedule(self) -> None:
        try:
            self._loop.call_soon_threadsafe(self._deliver, context=contextvars.Context())
        except RuntimeError:
            # The loop has closed, so nothing is waiting for the calls.
            self._posted.clear()

    def _deliver(self) -> None:
        try:
            # The count is fixed, so that a steady flow of calls cannot starve the loop. The queue
            # may still empty sooner, if a call runs the loop inside itself as notebooks allow.
            for _ in range(len(self._posted)):
                if self._posted:
                    function, argument = self._posted.popleft()
                    function(argument)
        except BaseException:
            # A Ctrl-C inside a listener must not leave the other calls unmade.
            self._schedule()
            raise


def mailbox_of(loop: asyncio.AbstractEventLoop) -> Mailbox:
    if (mailbox := _mailboxes.get(id(loop))) is None:
        mailbox = _mailboxes[id(loop)] = Mailbox(loop)
    return mailbox


def _shield_from_anyio() -> AbstractContextManager[object]:
    """Shield a wait from AnyIO, which cancels a task again on every pass of the loop.

    Starlette cancels its handlers through AnyIO.
    """
    anyio = sys.modules.get("anyio")
    return nullcontext() if anyio is None else anyio.CancelScope(shield=True)
