"""Measurements that are the same code for every contestant. Each checks the work that it timed."""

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
    HTTP_CALLS,
    HTTP_QUESTION,
    Request,
    answer_due,
    check_answers,
    ledger,
    require,
)


async def batch(
    request: Request, seconds: float, clock: Callable[[], float] = time.process_time
) -> tuple[float, list[str]]:
    """Microseconds for each of a series of requests, and their answers."""
    answers: list[str] = []
    end = time.perf_counter() + seconds
    start = clock()
    while not answers or time.perf_counter() < end:
        answers.append(await request())
    return (clock() - start) / len(answers) * 1e6, answers


async def in_process(contestant: ModuleType, calls: int, seconds: float, warm: bool) -> float:
    async with contestant.scripted(calls, None) as request:
        if warm:
            check_answers([await request()], answer_due(calls), calls)
        cost, answers = await batch(request, seconds)
    check_answers(answers, answer_due(calls), calls)
    return cost


async def with_client(
    contestant: ModuleType, url: str, lanes: int, seconds: float, **options: bool
) -> float:
    """A series of requests in one lane, or else one request in each of many."""
    async with contestant.over_http(url, lanes, **options) as request:
        check_answers([await request()], HTTP_QUESTION, HTTP_CALLS)
        if lanes == 1:
            cost, answers = await batch(request, seconds)
        else:
            answers = []

            async def lane() -> None:
                answers.append(await request())

            start = time.process_time()
            await contestant.LOOP.together([lane] * lanes)
            cost = (time.process_time() - start) / lanes * 1e6
    check_answers(answers, HTTP_QUESTION, HTTP_CALLS)
    return cost


def resident_kib() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1024


async def waiting(contestant: ModuleType, requests: int) -> float:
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
        if arrived:  # The request that warms up passes through.
            await release.wait()

    async def lane() -> None:
        answers.append(await request())

    async def weigh() -> None:
        nonlocal full
        await everyone_in.wait()
        require(not answers, "a request did not wait")
        full = resident_kib()
        release.set()

    async with contestant.scripted(0, wait) as request:
        await request()
        empty = resident_kib()
        await loop.together([weigh] + [lane] * requests)
    check_answers(answers, DIRECT_ANSWER, 0)
    return (full - empty) / requests


async def overshoots(
    contestant: ModuleType, timeouts: list[float], at_once: bool, way: str
) -> list[float]:
    """How many milliseconds after its deadline each hung request is back with its caller."""
    late: list[float] = []
    remaining = iter(timeouts)

    async def lane() -> None:
        start = time.perf_counter()
        # Starting a crowd takes time, which must not spread its deadlines out.
        timeout = next(remaining) - (start - began if at_once else 0)
        timed_out = await request(timeout)
        late.append((time.perf_counter() - start - timeout) * 1000)
        require(timed_out and late[-1] >= 0, "a request ended before its deadline")

    async with getattr(contestant, way)() as request:
        await request(0.05)
        began = time.perf_counter()
        if at_once:
            await contestant.LOOP.together([lane] * len(timeouts))
        else:
            for _ in timeouts:
                await lane()
    return late


async def face(
    contestant: ModuleType,
    hazard: str,
    url: str,
    prompt: str,
    send: Callable[[Any], None],
    **options: bool,
) -> None:
    """Say when the request starts, and how it ends. Then stay open, to be inspected and killed."""
    async with contestant.guarded(hazard, url, **options) as ask:
        # A first request may spend its whole limit on lazy imports.
        for _ in range(3):
            await ask("ready")
        ledger.nested_runs = 0
        send("started")
        start = time.perf_counter()
        outcome, transcript = await ask(prompt)
        send(
            {
                "seconds": time.perf_counter() - start,
                "raised": isinstance(outcome, BaseException),
                "type": type(outcome).__name__,
                "kept_work": hazards.FINDING in str(transcript),
                "calls": len(ledger.sums),
                "nested_runs": ledger.nested_runs,
            }
        )
        await contestant.LOOP.sleep(hazards.FAULT_SECONDS)
