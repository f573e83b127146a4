"""The one thread in which Trio runs for all callers that have no Trio of their own.

A model, a store or a sub-agent belongs to one `trio.run` and may serve several agents, so the
process has one such thread and not one for each agent. It lives only while it has work.
"""

import os
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from functools import partial

import trio

NAME = "hercules-trio"
# A thread that has no work left ends at once. This bounds the wait for one that does not.
_ENDING_SECONDS = 1.0


class _Clock(trio.abc.Clock):
    """Trio's own clock can be read only inside its run, and has another origin in each."""

    def start_clock(self) -> None:
        pass

    def current_time(self) -> float:
        return time.monotonic()

    def deadline_to_sleep_time(self, deadline: float) -> float:
        return deadline - time.monotonic()


CLOCK = _Clock()


class _Spell:
    """One `trio.run`, from its first task until none is left."""

    def __init__(self) -> None:
        self.tasks: set[object] = set()
        self.is_over = trio.Event()
        started: Future[trio.lowlevel.TrioToken] = Future()
        # A daemon, so that an agent that is never closed does not keep its program from ending.
        self.thread = threading.Thread(target=self._run, args=(started,), name=NAME, daemon=True)
        try:
            self.thread.start()
            self.token = started.result()
        except BaseException:
            # After a Ctrl-C here, nobody else knows of the thread.
            started.add_done_callback(self._give_up)
            raise

    def _give_up(self, started: Future[trio.lowlevel.TrioToken]) -> None:
        if started.exception() is None:
            started.result().run_sync_soon(self.is_over.set)

    def _run(self, started: Future[trio.lowlevel.TrioToken]) -> None:
        async def main() -> None:
            started.set_result(trio.lowlevel.current_trio_token())
            await self.is_over.wait()

        try:
            trio.run(main, clock=CLOCK)
        except BaseException as error:
            if started.done():
                raise
            started.set_exception(error)


class TrioThread:
    """Any thread may call its methods."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Start afresh, as a forked process must: it has the objects but not the thread."""
        # Reentrant, because a finalizer can run at any point and may use an agent.
        self._lock = threading.RLock()
        self._spell: _Spell | None = None
        self._last: threading.Thread | None = None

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
                spell = self._spell = self._spell or _Spell()
                spell.tasks.add(function)
            spell.token.run_sync_soon(start)
        except BaseException:
            self.post(partial(self._retire, function))
            raise

    def post(self, callback: Callable[[], object]) -> None:
        """Call `callback` there, in the order of posting. With no task there, it is dropped."""
        if (spell := self._spell) is not None:
            with suppress(trio.RunFinishedError):
                spell.token.run_sync_soon(callback)

    def see_off(self) -> None:
        """If the thread has run out of work, wait for it to end."""
        if (last := self._last) is not None:
            last.join(_ENDING_SECONDS)

    def _retire(self, task: object) -> None:
        with self._lock:
            if (spell := self._spell) is not None and self.is_current():
                spell.tasks.discard(task)
                if not spell.tasks:
                    self._spell, self._last = None, spell.thread
                    spell.is_over.set()

    def is_current(self) -> bool:
        return (spell := self._spell) is not None and spell.thread is threading.current_thread()


trio_thread = TrioThread()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=trio_thread.forget)
