"""Runs Trio in a background thread, for callers that are not on Trio themselves.

A model, a store or a sub-agent belongs to one `trio.run`, and may serve several agents. The process
therefore has a single such thread, `trio_thread`, and not one for each agent. The thread starts
when it is given work, and ends when it has none left.

A `PortalCall` is one async function that runs in that thread. Its `Caller` is the side that waits:
a `ThreadCaller` for plain code, or a `LoopCaller` (`asyncio_caller.py`) for asyncio.
`hercules_trio.sync` and `hercules_trio.aio` are built on these.
"""

import os
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, cast

import trio

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")

_THREAD_NAME = "hercules-trio"
# A thread that has no work left normally ends at once. This bounds the wait in case it does not.
_JOIN_SECONDS = 1.0
# A Ctrl-C that arrives just before a blocking wait begins is raised only when the wait ends, so
# each wait is kept short.
_LONGEST_WAIT_SECONDS = 0.1

# After this long, a busy Trio thread wakes another thread as soon as its tasks have had their turn.
_LONGEST_DEFERRAL_SECONDS = 0.001

# The asyncio loop that the current call was made from. Its tasks and threads all inherit this.
callers_loop: "ContextVar[AbstractEventLoop | None]" = ContextVar(
    "hercules_trio.callers_loop", default=None
)


class _Clock(trio.abc.Clock):
    """A clock that any thread can read, so that callers can compute deadlines.

    Trio's default clock can be read only inside its run, and has a different origin in each run.
    """

    def start_clock(self) -> None:
        pass

    # Trio reads the clock dozens of times in a request, so this saves a call in Python.
    current_time = staticmethod(time.monotonic)

    def deadline_to_sleep_time(self, deadline: float) -> float:
        return deadline - time.monotonic()


CLOCK = _Clock()


class TrioThread:
    """Starts and stops the background thread as it is needed. All its methods are thread-safe."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Start afresh. A forked child must, since it inherits these objects but not the thread."""
        # The lock is reentrant, because a finalizer can run at any point and may spawn a task.
        self._lock = threading.RLock()
        self._run: _TrioRun | None = None
        self._stopped_thread: threading.Thread | None = None

    def spawn(
        self, function: Callable[[], Awaitable[None]], context: Context, then: Callable[[], None]
    ) -> None:
        """Run `function` as a task, and call `then` once it is over. Neither may raise."""

        async def task() -> None:
            await function()
            self._retire(function)
            then()

        start = partial(trio.lowlevel.spawn_system_task, task, context=context)
        try:
            with self._lock:
                run = self._run = self._run or _TrioRun()
                run.tasks.add(function)
            run.token.run_sync_soon(start)
        except BaseException:
            self.post(partial(self._retire, function))
            raise

    def post(self, callback: Callable[[], object]) -> None:
        """Have the thread call `callback`, in the order of posting, unless it has no tasks."""
        if (run := self._run) is not None:
            with suppress(trio.RunFinishedError):
                run.token.run_sync_soon(callback)

    def defer(self, wake: Callable[[], object]) -> None:
        """Call `wake`, which wakes another thread, once the Trio thread is about to sleep.

        A thread that was woken at once would compete with this one for the GIL, and would be woken
        again for each thing that is posted to it next. Equal functions are called only once, and
        must not raise. In any other thread this just calls `wake`.
        """
        if (run := self._run) is not None and run.thread is threading.current_thread():
            run.deferred.add(wake)
        else:
            wake()

    def join_if_idle(self) -> None:
        """If the thread has run out of work, wait for it to end."""
        if (thread := self._stopped_thread) is not None:
            thread.join(_JOIN_SECONDS)

    def _retire(self, task: object) -> None:
        """Remove a task that has ended, and stop the thread if that was its last."""
        with self._lock:
            if (run := self._run) is not None and self.is_current():
                run.tasks.discard(task)
                if not run.tasks:
                    self._run, self._stopped_thread = None, run.thread
                    run.is_over.set()

    def is_current(self) -> bool:
        """Whether this is being called in the Trio thread."""
        return (run := self._run) is not None and run.thread is threading.current_thread()


class _DeferredWakeUps(trio.abc.Instrument):
    """Holds the calls of `TrioThread.defer`, and makes them between two passes of Trio's loop."""

    def __init__(self) -> None:
        self._calls: set[Callable[[], object]] = set()
        self._due = 0.0

    def add(self, call: Callable[[], object]) -> None:
        if not self._calls:
            self._due = time.monotonic() + _LONGEST_DEFERRAL_SECONDS
        self._calls.add(call)

    def before_io_wait(self, timeout: float) -> None:
        if self._calls and (timeout > 0 or time.monotonic() >= self._due):
            self.after_run()

    def after_run(self) -> None:
        while self._calls:
            self._calls.pop()()


class _TrioRun:
    """One `trio.run` and its thread, which last from the first task until no task is left."""

    def __init__(self) -> None:
        self.tasks: set[object] = set()
        self.is_over = trio.Event()
        self.deferred = _DeferredWakeUps()
        started: Future[trio.lowlevel.TrioToken] = Future()
        # It is a daemon, so that a task which is never stopped does not keep the program alive.
        self.thread = threading.Thread(
            target=self._main, args=(started,), name=_THREAD_NAME, daemon=True
        )
        try:
            self.thread.start()
            self.token = started.result()
        except BaseException:
            # After a Ctrl-C here, nothing else has a reference with which to stop the thread.
            started.add_done_callback(self._stop_once_started)
            raise

    def _stop_once_started(self, started: Future[trio.lowlevel.TrioToken]) -> None:
        if started.exception() is None:
            started.result().run_sync_soon(self.is_over.set)

    def _main(self, started: Future[trio.lowlevel.TrioToken]) -> None:
        async def main() -> None:
            started.set_result(trio.lowlevel.current_trio_token())
            await self.is_over.wait()

        try:
            trio.run(main, clock=CLOCK, instruments=[self.deferred])
        except BaseException as error:
            if started.done():
                raise
            started.set_exception(error)


trio_thread = TrioThread()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=trio_thread.reset)


def never() -> bool:
    """The default condition for a wait, which then lasts until the call is over."""
    return False


class Caller(Protocol):
    """The asyncio loop or the plain thread that waits for a `PortalCall`."""

    def context(self) -> Context:
        """A copy of the caller's context variables."""

    def post(self, callback: Callable[[], object]) -> None:
        """Called in the Trio thread to have the caller run `callback`, in the order of posting."""

    def finish(self) -> None:
        """Called in the Trio thread when the call is over. Nothing is posted after this."""


class PortalCall(Generic[T]):
    """One async function, which runs in the Trio thread for a caller outside that thread."""

    def __init__(self, function: Callable[[], Awaitable[T]], caller: Caller) -> None:
        self._function, self._caller = function, caller
        self.has_started = False
        self._scope = trio.CancelScope()
        self._value: T | None = None
        self._error: BaseException | None = None

    def start(self) -> None:
        trio_thread.spawn(self._run, self._caller.context(), then=self._caller.finish)
        self.has_started = True

    def cancel(self) -> None:
        """Cancel the call from any thread. It then has no outcome."""
        trio_thread.post(self._scope.cancel)

    def outcome(self) -> T:
        """Return the value of a finished call, or raise its exception, which is then forgotten."""
        if (error := self._error) is None:
            return cast(T, self._value)
        self._error = None
        try:
            raise error
        finally:
            # The traceback refers to this frame, so keeping the name would make a cycle.
            del error

    async def _run(self) -> None:
        try:
            with self._scope:
                self._value = await self._function()
        except BaseException as error:
            self._error = error


class ThreadCaller:
    """The `Caller` for plain code. The thread that waits on it runs the posted callbacks."""

    def __init__(self) -> None:
        _check_not_in_trio_thread()
        # A Ctrl-C can leave a lock or a condition in a broken state, but not a `SimpleQueue`.
        self._posted: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._is_over = False

    def context(self) -> Context:
        return copy_context()

    def post(self, callback: Callable[[], object]) -> None:
        self._posted.put(callback)

    def finish(self) -> None:
        self._is_over = True
        self._posted.put(_wake)

    def wait(self, until: Callable[[], object] = never) -> None:
        """Wait until the call is over, or until a posted callback makes `until` true."""
        # A generator that is closed as Python exits would wait for a thread that has been stopped.
        while not sys.is_finalizing():
            was_over = self._is_over
            if waiting := self._posted.qsize():
                with suppress(Empty):
                    for _ in range(waiting):
                        self._posted.get_nowait()()
            if was_over:
                # Another thread may be waiting too.
                self._posted.put(_wake)
                return trio_thread.join_if_idle()
            if until():
                return
            if not self._is_over:
                # The garbage collector can close a stream, and so get here, in any thread.
                _check_not_in_trio_thread()
                try:
                    callback = self._posted.get(timeout=_LONGEST_WAIT_SECONDS)
                except Empty:
                    continue
                callback()

    def start_and_wait(self, call: PortalCall[Any], until: Callable[[], object] = never) -> None:
        """Start `call` and `wait`.

        A Ctrl-C cancels the call and waits for its clean-up. A second Ctrl-C ends that wait.
        """
        try:
            call.start()
            self.wait(until)
        except BaseException:
            call.cancel()
            if call.has_started:
                self.wait()
            raise

    def run(self, function: Callable[[], Awaitable[T]]) -> T:
        """Call a Trio function. Ctrl-C cancels it, and is raised after its clean-up."""
        call = PortalCall(function, self)
        self.start_and_wait(call)
        return call.outcome()


def _check_not_in_trio_thread() -> None:
    if trio_thread.is_current():
        raise RuntimeError(
            "this would block the thread that runs every request: call it from a plain function, "
            "which has a thread of its own, and not from an async one"
        )


def _wake() -> None:
    """Posted only to wake a waiting thread."""
