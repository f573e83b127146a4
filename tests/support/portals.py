"""Runs one test, written as a coroutine, against the Trio, asyncio and synchronous agents.

`aio.Agent` and `sync.Agent` must keep the same guarantees as `Agent`, so `tests/portal` writes each
test once. The test takes a `door`: an adapter for one of the three APIs, which hides how that API
sleeps, waits for a result, runs things concurrently and cancels.
"""

import asyncio
import contextlib
import contextvars
import functools
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

import hercules_trio
from hercules_trio import aio, sync


class TrioDoor:
    """The adapter for `hercules_trio.Agent`, and the base of the other two adapters."""

    Agent, CancelScope = hercules_trio.Agent, trio.CancelScope
    sleep = staticmethod(trio.sleep)

    def run(self, function):
        return trio.run(function)

    def code(self, function):
        """Convert an async tool, policy or handler to the form that users of this API write."""
        return function

    async def done(self, value):
        """Return the result of a call to this API, awaiting it if the API is async."""
        return await value

    def entered(self, block):
        return block

    async def events(self, stream):
        async for event in stream:
            yield event

    async def call_tool(self, ctx, name, **arguments):
        return await ctx.call_tool(name, **arguments)

    def store_of(self, agent, store):
        return store

    async def hang(self):
        await self.sleep(3600)

    async def together(self, *functions):
        async with trio.open_nursery() as nursery:
            for function in functions:
                nursery.start_soon(function)

    async def interrupt(self, function, once):
        """Cancel `function` from outside when the threading event `once` is set."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(function)
            await self.until(once.is_set)
            nursery.cancel_scope.cancel()

    async def until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            await self.sleep(0.002)


class AsyncioDoor(TrioDoor):
    Agent, CancelScope = aio.Agent, aio.CancelScope
    sleep = staticmethod(asyncio.sleep)

    def run(self, function):
        return asyncio.run(function(), debug=True)

    def store_of(self, agent, store):
        return agent.store

    async def together(self, *functions):
        await asyncio.gather(*(function() for function in functions))

    async def interrupt(self, function, once):
        task = asyncio.create_task(function())
        await self.until(once.is_set)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task


class PlainDoor(AsyncioDoor):
    """The adapter for `sync.Agent`. Its coroutines block and never yield, so they need no loop."""

    Agent, CancelScope = sync.Agent, sync.CancelScope

    def __init__(self):
        self.test_is_over = threading.Event()

    def run(self, function):
        try:
            return finish(function())
        finally:
            self.test_is_over.set()

    def code(self, function):
        return functools.wraps(function)(lambda *a, **k: finish(function(*a, **k)))

    async def sleep(self, seconds):
        time.sleep(seconds)

    async def hang(self):
        self.test_is_over.wait()

    async def done(self, value):
        return value

    @contextlib.asynccontextmanager
    async def entered(self, block):
        with block as value:
            yield value

    async def events(self, stream):
        for event in stream:
            yield event

    async def call_tool(self, ctx, name, **arguments):
        return sync.call_tool(ctx, name, **arguments)

    async def together(self, *functions):
        with ThreadPoolExecutor(len(functions)) as pool:
            jobs = [pool.submit(contextvars.copy_context().run, finish, f()) for f in functions]
        for job in jobs:
            job.result()

    async def interrupt(self, function, once):
        def press_ctrl_c():
            assert once.wait(30)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        thread = threading.Thread(target=press_ctrl_c)
        try:
            with pytest.raises(KeyboardInterrupt):
                thread.start()
                await function()
        finally:
            thread.join()


def finish(coroutine):
    """Run a coroutine that never yields, and return its value."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("plain code awaited something")


def has_trio_thread():
    return any(thread.name == "hercules-trio" for thread in threading.enumerate())


def through_every_door(test):
    """Run `test(door)` once for each API, and check that it leaves no Trio thread behind."""

    @pytest.mark.parametrize("kind", [TrioDoor, AsyncioDoor, PlainDoor])
    def run(kind, tmp_path):
        door = kind()
        door.folder = tmp_path
        door.run(functools.partial(test, door))
        assert not has_trio_thread()

    return run


def on_asyncio(test):
    """Run an async test on asyncio, and check that it leaves no Trio thread behind."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs), debug=True)
        assert not has_trio_thread()

    return run
