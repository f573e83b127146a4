"""The hercules-trio adapter for the `stored` section.

It also has the jobs that no peer runs: long conversations, and a store that holds many runs.
"""

import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from hercules_trio import Agent, ModelReply, ModelRequest, Result, Store
from hercules_trio.testing import ScriptedModel

from ..worker.storage import Stored, size_of
from ..worker.work import QUESTION, check_answers, expected_answer, require
from .hercules import LOOP as LOOP
from .hercules import add, answer_of, config_for, script

_FILLING_CALLERS = 200
# Short runs make a large store quicker to fill.
_FILLING_CALLS = 1
_SUMMARY = "The user asked for sums, and the tool added them."


def _agent(store: Store, calls: int, *, pauses: bool = False) -> Agent[None]:
    # A slow disk must not turn a long request into a timeout.
    config = replace(config_for(calls), max_wall_clock_timeout_seconds=150)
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
    """The store's size in bytes after each of these numbers of requests in a conversation."""
    sizes, last, done = [], None, 0
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "runs.db")
        for length in lengths:
            store = Store(path)
            async with _agent(store, calls) as agent:
                for _ in range(done, length):
                    result = await agent.handle(QUESTION, after=last)
                    check_answers([answer_of(result)], expected_answer(calls), calls)
                    last = result.run_id
                kept = len(_tool_results(await store.result(last))) if last else 0
            require(kept == length * calls, f"{length} requests left {kept} results in the store")
            sizes.append(size_of(path))
            done = length
    return sizes


async def turn_costs(calls: int, turns: int, window: int) -> dict[str, Any]:
    """The CPU milliseconds of each turn of a conversation, and the turns that made a summary."""
    working = script(calls)

    async def reply(request: ModelRequest) -> ModelReply | str:
        # Only a call that asks for a summary has no tools.
        return await working.complete(request) if request.tools else _SUMMARY

    costs, summarized, last = [], [], None
    model = ScriptedModel([reply], context_tokens=window)
    with tempfile.TemporaryDirectory() as folder:
        store = Store(Path(folder, "runs.db"))
        async with Agent(model, [add], config=config_for(calls), store=store) as agent:
            for turn in range(1, turns + 1):
                start = time.process_time()
                result = await agent.handle(QUESTION, after=last)
                costs.append((time.process_time() - start) * 1000)
                check_answers([answer_of(result)], expected_answer(calls), calls)
                if any(each.method == "summarize" for each in result.compactions):
                    summarized.append(turn)
                last = result.run_id
            kept = len(_tool_results(await store.result(last)))
    require(kept == turns * calls, f"{turns} turns left {kept} results in the store")
    return {"cpu": costs, "summarized": summarized}


async def fill(path: str, runs: int, paused: int) -> None:
    """Add runs to the store by making real requests. The paused runs are spread evenly."""
    numbers = iter(range(runs))
    answers: list[str] = []

    async def caller() -> None:
        for number in numbers:
            if number % (runs // paused):
                answers.append(answer_of(await finishing.handle(QUESTION)))
            else:
                require((await pausing.handle(QUESTION)).pending, "a run did not pause")

    store = Store(path)
    finishing, pausing = _agent(store, _FILLING_CALLS), _agent(store, _FILLING_CALLS, pauses=True)
    async with finishing, pausing:
        await LOOP.together([caller] * _FILLING_CALLERS)
    check_answers(answers, expected_answer(_FILLING_CALLS), _FILLING_CALLS)


async def count_runs(path: str) -> int:
    """Count the runs in the store, and check that one run from each page loads."""
    count, last = 0, None
    async with Store(path) as store:
        while page := await store.runs(before=last):
            count, last = count + len(page), page[-1]
            result = await store.result(last.run_id)
            require(result.complete or result.pending, f"{last.run_id} did not load")
    return count


async def list_paused(path: str, expected: int, repeats: int) -> list[float]:
    """Wall-clock milliseconds for each listing."""
    times = []
    async with Store(path) as store:
        for _ in range(repeats):
            start = time.perf_counter()
            listed = await store.runs("paused")
            times.append((time.perf_counter() - start) * 1000)
            require(
                len(listed) == expected,
                f"{len(listed)} runs were listed, and {expected} were expected",
            )
    return times


async def resume_paused(path: str, runs: int) -> list[float]:
    """Wall-clock milliseconds from approving each of the oldest paused runs to its answer."""
    times = []
    store = Store(path)
    async with _agent(store, _FILLING_CALLS, pauses=True) as agent:
        for run in (await store.runs("paused"))[-runs:]:
            start = time.perf_counter()
            result = await agent.resume(run.run_id, {run.pending[0].id: True})
            times.append((time.perf_counter() - start) * 1000)
            check_answers([answer_of(result)], expected_answer(_FILLING_CALLS), _FILLING_CALLS)
    require(len(times) == runs, f"{len(times)} runs were paused, and {runs} were expected")
    return times
