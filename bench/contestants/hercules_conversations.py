"""The jobs of the `conversations` section, which no peer runs.

One process owns runs, and another watches them. A job that goes on while the other process works is
ended by a file, because a worker reads no more jobs until its job has returned.
"""

import re
import time
from typing import Any

import trio

from hercules_trio import Agent, AgentConfig, ModelRequest, Store
from hercules_trio.events import RunFinished, StepStarted, TextDelta
from hercules_trio.testing import ScriptedModel

from ..worker.work import DIRECT_ANSWER, QUESTION, require
from .hercules import LOOP as LOOP
from .hercules import answer_of

_CALLERS = 200
_CONFIG = AgentConfig(max_wall_clock_timeout_seconds=170)
_SETTLING_SECONDS = 1.0


def _agent(store: Store, step: Any = DIRECT_ANSWER) -> Agent[None]:
    return Agent(ScriptedModel([step]), config=_CONFIG, store=store)


async def _until_exists(path: str) -> None:
    while not await trio.Path(path).exists():  # noqa: ASYNC110
        await trio.sleep(0.05)


async def fill(url: str, start: int, stop: int, users: int) -> None:
    """Make real requests. The users take turns, so each one's runs are spread over the store."""
    numbers = iter(range(start, stop))

    async def caller() -> None:
        for number in numbers:
            metadata = {"tenant": "shop", "user": f"user-{number % users}"}
            result = await agent.handle(QUESTION, metadata=metadata)
            require(answer_of(result) == DIRECT_ANSWER, f"a request gave {result.detail}")

    async with _agent(Store(url)) as agent:
        await LOOP.together([caller] * _CALLERS)


async def find(url: str, users: list[int], expected: int, shared: dict[str, str]) -> list[float]:
    """Wall-clock milliseconds to list the runs of each user. `shared` is added to each search."""
    times = []
    async with Store(url) as store:
        await store.runs(limit=1)
        for user in users:
            where = {**shared, "user": f"user-{user}"}
            start = time.perf_counter()
            found = await store.runs(where=where)
            times.append((time.perf_counter() - start) * 1000)
            owners = [run.metadata["user"] for run in found]
            require(owners == [where["user"]] * expected, f"{where} gave the runs of {owners}")
    return times


async def own(url: str, prefix: str, runs: int, deltas: int, folder: str) -> None:
    """Keep runs in a model call until the file `go` exists, and then stream `deltas` in each.

    A delta is the time at which it was written, on the monotonic clock that processes share.
    """
    go = trio.Event()

    async def reply(request: ModelRequest) -> str:
        await go.wait()
        pieces = []
        for _ in range(deltas):
            pieces.append(f"{time.monotonic():.4f};")
            request.on_text(pieces[-1])
            await trio.sleep(0.02)
        return "".join(pieces) or DIRECT_ANSWER

    async def ask(number: int) -> None:
        result = await agent.handle(QUESTION, run_id=f"{prefix}-{number}")
        require(result.complete, f"a watched request gave {result.detail}")

    async with _agent(store := Store(url), reply) as agent, trio.open_nursery() as nursery:
        for number in range(runs):
            nursery.start_soon(ask, number)
        while len(await store.runs("running", limit=runs)) < runs:  # noqa: ASYNC110
            await trio.sleep(0.1)
        await trio.Path(folder, "running").touch()
        await _until_exists(f"{folder}/go")
        go.set()


async def watch(url: str, prefix: str, runs: int, seconds: float, folder: str) -> dict[str, Any]:
    """Watch the runs of `own`, first while they are idle for `seconds` and then to their ends.

    Return the idle share of a core, and the milliseconds by which each delta was late.
    """
    waiting, lags = [], []

    async def follow(run_id: str) -> None:
        event = None
        async with agent.watch(run_id) as events:
            async for event in events:
                if isinstance(event, StepStarted):
                    waiting.append(run_id)
                elif isinstance(event, TextDelta):
                    now, times = time.monotonic(), re.findall(r"([\d.]+);", event.text)
                    lags.extend((now - float(written)) * 1000 for written in times)
        is_answered = isinstance(event, RunFinished) and event.stop_reason == "answered"
        require(is_answered, f"the watch of {run_id} ended with {event}")

    await _until_exists(f"{folder}/running")
    async with _agent(Store(url)) as agent, trio.open_nursery() as nursery:
        for number in range(runs):
            nursery.start_soon(follow, f"{prefix}-{number}")
        while len(waiting) < runs:  # noqa: ASYNC110
            await trio.sleep(0.1)
        await trio.sleep(_SETTLING_SECONDS)
        # `process_time` counts all threads, including their time in the kernel.
        cpu, wall = time.process_time(), time.perf_counter()
        await trio.sleep(seconds)
        share = (time.process_time() - cpu) / (time.perf_counter() - wall)
        await trio.Path(folder, "go").touch()
    return {"share": share, "lags": lags}
