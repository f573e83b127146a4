"""hercules-trio with a `Store`, and the jobs that only it is measured on: `after`, a full store."""

import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from msgspec.structs import replace

from hercules_trio import Agent, Result, Store

from ..worker.storage import Stored, size_of
from ..worker.work import QUESTION, answer_due, check_answers, require
from .hercules import LOOP as LOOP
from .hercules import add, answer_of, room_for, script

_FILLING_LANES = 200
# The runs of a full store are short, so that filling it is quick.
_FILLING_CALLS = 1


def _agent(store: Store, calls: int, *, pauses: bool = False) -> Agent[None]:
    # A slow disk must not turn a long request into a timeout.
    config = replace(room_for(calls), max_wall_clock_timeout_seconds=150)
    gated = ["add"] if pauses else []
    return Agent(script(calls), [add], config=config, store=store, needs_approval=gated)


def _tool_results(result: Result[None]) -> list[str]:
    return [message.content for message in result.messages if message.role == "tool"]


@asynccontextmanager
async def stored(path: Path, calls: int) -> AsyncIterator[Stored]:
    async def request(run_id: str) -> str:
        return answer_of(await agent.handle(QUESTION, run_id=run_id))

    async def results(run_id: str) -> list[str]:
        return _tool_results(await store.result(run_id))

    store = Store(path)
    async with _agent(store, calls) as agent:
        yield Stored(request, results)


async def conversation(calls: int, lengths: list[int]) -> list[int]:
    """The closed store's size once a conversation has had each of these numbers of requests."""
    sizes, last, done = [], None, 0
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "runs.db")
        for length in lengths:
            store = Store(path)
            async with _agent(store, calls) as agent:
                for _ in range(done, length):
                    result = await agent.handle(QUESTION, after=last)
                    check_answers([answer_of(result)], answer_due(calls), calls)
                    last = result.run_id
                kept = len(_tool_results(await store.result(last))) if last else 0
            require(kept == length * calls, f"{length} requests left {kept} results in the store")
            sizes.append(size_of(path))
            done = length
    return sizes


async def fill(path: str, runs: int, paused: int) -> None:
    """Add this many runs by making the requests. Those that pause are evenly spread."""
    numbers = iter(range(runs))
    answers: list[str] = []

    async def lane() -> None:
        for number in numbers:
            if number % (runs // paused):
                answers.append(answer_of(await finishing.handle(QUESTION)))
            else:
                require((await pausing.handle(QUESTION)).pending, "a run did not pause")

    store = Store(path)
    finishing, pausing = _agent(store, _FILLING_CALLS), _agent(store, _FILLING_CALLS, pauses=True)
    async with finishing, pausing:
        await LOOP.together([lane] * _FILLING_LANES)
    check_answers(answers, answer_due(_FILLING_CALLS), _FILLING_CALLS)


async def census(path: str) -> int:
    """How many runs the store lists. One of each page is read back."""
    count, last = 0, None
    async with Store(path) as store:
        while page := await store.runs(before=last):
            count, last = count + len(page), page[-1]
            result = await store.result(last.run_id)
            require(result.complete or result.pending, f"{last.run_id} did not load")
    return count


async def list_paused(path: str, due: int, repeats: int) -> list[float]:
    """Wall-clock milliseconds for each listing."""
    times = []
    async with Store(path) as store:
        for _ in range(repeats):
            start = time.perf_counter()
            listed = await store.runs("paused")
            times.append((time.perf_counter() - start) * 1000)
            require(len(listed) == due, f"{len(listed)} runs were listed, and {due} were due")
    return times


async def resume_paused(path: str, runs: int) -> list[float]:
    """Wall-clock milliseconds to approve each of the oldest paused runs, and have its answer."""
    times = []
    store = Store(path)
    async with _agent(store, _FILLING_CALLS, pauses=True) as agent:
        for run in (await store.runs("paused"))[-runs:]:
            start = time.perf_counter()
            result = await agent.resume(run.run_id, {run.pending[0].id: True})
            times.append((time.perf_counter() - start) * 1000)
            check_answers([answer_of(result)], answer_due(_FILLING_CALLS), _FILLING_CALLS)
    require(len(times) == runs, f"{len(times)} runs were paused, and {runs} were due")
    return times
