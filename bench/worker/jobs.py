"""The jobs for CPU, memory, deadlines and hazards, which are the same for every contestant.

Each timing job checks the work that it timed, and raises `WrongWork` if the work was wrong.
"""

import gc
import resource
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from . import hazards
from .work import (
    DIRECT_ANSWER,
    Request,
    call_log,
    check_answers,
    expected_answer,
    require,
)


async def batch(
    request: Request, seconds: float, clock: Callable[[], float] = time.process_time
) -> tuple[float, list[str]]:
    """Repeat a request for `seconds`. Return the mean microseconds per request, and the answers."""
    answers: list[str] = []
    end = time.perf_counter() + seconds
    start = clock()
    while not answers or time.perf_counter() < end:
        answers.append(await request())
    return (clock() - start) / len(answers) * 1e6, answers


async def loop_cpu(contestant: ModuleType, calls: int, seconds: float, warm: bool) -> float:
    async with contestant.scripted(calls, None) as request:
        if warm:
            check_answers([await request()], expected_answer(calls), calls)
        cost, answers = await batch(request, seconds)
    check_answers(answers, expected_answer(calls), calls)
    return cost


def resident_kib() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1024


async def waiting_memory(contestant: ModuleType, requests: int) -> float:
    """KiB for each request, once all of them are inside their model call."""
    loop = contestant.LOOP
    everyone_in, release = loop.event(), loop.event()
    arrived, full = -1, 0.0
    answers: list[str] = []

    async def wait() -> None:
        nonlocal arrived
        arrived += 1
        if arrived == requests:
            everyone_in.set()
        if arrived:  # The warm-up request does not wait.
            await release.wait()

    async def caller() -> None:
        answers.append(await request())

    async def measure_memory() -> None:
        nonlocal full
        await everyone_in.wait()
        require(not answers, "a request did not wait")
        full = resident_kib()
        release.set()

    async with contestant.scripted(0, wait) as request:
        await request()
        empty = resident_kib()
        await loop.together([measure_memory] + [caller] * requests)
    check_answers(answers, DIRECT_ANSWER, 0)
    return (full - empty) / requests


async def overshoots(
    contestant: ModuleType, timeouts: list[float], at_once: bool, adapter: str
) -> list[float]:
    """Milliseconds from each hung request's deadline until the request returns."""
    late: list[float] = []
    remaining = iter(timeouts)

    async def caller() -> None:
        start = time.perf_counter()
        # Starting many requests takes time. Subtract it, so that the deadlines stay as planned.
        timeout = next(remaining) - (start - began if at_once else 0)
        require(timeout > 0, "the machine is too busy to start every request before its deadline")
        timed_out = await request(timeout)
        late.append((time.perf_counter() - start - timeout) * 1000)
        require(timed_out and late[-1] >= 0, "a request ended before its deadline")

    async with getattr(contestant, adapter)() as request:
        await request(0.05)
        began = time.perf_counter()
        if at_once:
            await contestant.LOOP.together([caller] * len(timeouts))
        else:
            for _ in timeouts:
                await caller()
    return late


async def run_hazard(
    contestant: ModuleType,
    hazard: str,
    url: str,
    prompt: str,
    send: Callable[[Any], None],
    **options: bool,
) -> None:
    """Run one hazard, and report when the request starts and how it ends.

    The job then sleeps, so that the parent can see what is still running before it kills the
    process.
    """
    async with contestant.with_limits(hazard, url, **options) as ask:
        # A first request may spend its whole limit on lazy imports.
        for _ in range(3):
            await ask("ready")
        call_log.nested_runs = 0
        send("started")
        start = time.perf_counter()
        outcome, transcript = await ask(prompt)
        send(
            {
                "seconds": time.perf_counter() - start,
                "raised": isinstance(outcome, BaseException),
                "type": type(outcome).__name__,
                "kept_work": hazards.FIRST_RESULT in str(transcript),
                "calls": len(call_log.sums),
                "nested_runs": call_log.nested_runs,
            }
        )
        await contestant.LOOP.sleep(hazards.FAULT_SECONDS)
