"""The job of the `scripts` section: a script calls `add` in a loop, and the work is checked."""

import time
from pathlib import Path
from types import ModuleType

from .work import Request, check_answers, cpu_seconds, expected_answer


def script_for(calls: int, *, gathered: bool = False) -> str:
    if gathered:
        each = f"[add(a=n, b=n) for n in range({calls})]"
        return f"import asyncio\n(await asyncio.gather(*{each}))[-1]"
    return f"for n in range({calls}):\n    last = await add(a=n, b=n)\nlast"


def tree_cpu_seconds() -> float:
    """The CPU time of this process and its live descendants, since interpreters are processes."""

    def below(pid: str) -> float:
        lists = Path("/proc", pid, "task").glob("*/children")
        found = [child for path in lists for child in path.read_text().split()]
        return sum(cpu_seconds(int(it)) + below(it) for it in found)

    return time.process_time() + below("self")


async def cpu_ms(request: Request, calls: int, repeats: int) -> float:
    """Milliseconds of CPU for a request, after one that warms up."""
    answers, start = [await request()], tree_cpu_seconds()
    answers += [await request() for _ in range(repeats)]
    cost = (tree_cpu_seconds() - start) / repeats * 1000
    check_answers(answers, expected_answer(calls), calls)
    return cost


async def script_cpu(contestant: ModuleType, calls: int, gathered: bool, repeats: int) -> float:
    async with contestant.running(script_for(calls, gathered=gathered), calls) as request:
        return await cpu_ms(request, calls, repeats)
