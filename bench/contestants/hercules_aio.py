"""The adapter for hercules-trio's `aio.Agent`, and the leak check of the `asyncio` section."""

import asyncio
import gc
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

import trio

from hercules_trio import LoopContext, aio, tool

from ..worker import work
from ..worker.jobs import resident_kib
from ..worker.loops import ASYNCIO as LOOP
from ..worker.service import Client
from ..worker.work import QUESTION, Request, Wait, expected_answer, require
from .hercules import answer_of, config_for, script
from .hercules_service import async_client

_CALLS, _AT_ONCE = 3, 99


@asynccontextmanager
async def scripted(calls: int, wait: Wait | None) -> AsyncIterator[Request]:
    async def request() -> str:
        return answer_of(await agent.handle(QUESTION))

    add = work.async_add(LOOP.checkpoint)
    async with aio.Agent(script(calls), [add], config=config_for(calls)) as agent:
        yield request


def over_http(url: str, stored: bool = False) -> AbstractAsyncContextManager[Client]:
    return async_client(aio.Agent, work.async_add(LOOP.checkpoint), url, stored)


async def _add(a: int, b: int, ctx: LoopContext[asyncio.Task[str] | None]) -> int:
    """Add two numbers."""
    if ctx.deps is not None and a == 1:
        ctx.deps.cancel()
        await asyncio.Event().wait()
    await LOOP.checkpoint()
    return a + b


async def leaks(requests: int, warm_up: int) -> dict[str, float]:
    """Return how much an open agent's tasks, threads and memory grow over that many requests."""

    async def ask(number: int) -> str:
        deps = asyncio.current_task() if number % 3 == 0 else None
        if number % 2:
            return answer_of(await agent.handle(QUESTION, deps=deps))
        async with agent.stream(QUESTION, deps=deps) as stream:
            async for _ in stream:
                pass
        return answer_of(stream.result)

    async def serve(count: int) -> None:
        for start in range(0, count, _AT_ONCE):
            numbers = range(start, min(count, start + _AT_ONCE))
            tasks = [asyncio.create_task(ask(number)) for number in numbers]
            await asyncio.wait(tasks)
            for number, task in zip(numbers, tasks, strict=True):
                require(task.cancelled() == (number % 3 == 0), "the wrong request was cancelled")
                require(
                    task.cancelled() or task.result() == expected_answer(_CALLS), "a wrong answer"
                )

    async def held() -> dict[str, float]:
        # Give the Trio thread time to release its last task.
        await asyncio.sleep(0.05)
        gc.collect()
        return {
            "asyncio tasks": len(asyncio.all_tasks()),
            "Trio tasks": sum(type(it) is trio.lowlevel.Task for it in gc.get_objects()),
            "threads": threading.active_count(),
            "allocated blocks": sys.getallocatedblocks(),
            "KiB of resident memory": resident_kib(),
        }

    threads = threading.active_count()
    add = tool(_add, name="add")
    async with aio.Agent(script(_CALLS), [add], config=config_for(_CALLS)) as agent:
        await serve(warm_up)
        before = await held()
        await serve(requests)
        after = await held()
    grown = {name: after[name] - before[name] for name in before}
    return grown | {"threads after closing": threading.active_count() - threads}
