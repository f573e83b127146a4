"""The `asyncio` section: what `aio.Agent` adds to the loop's CPU, and whether it leaks."""

from ..plan import Plan
from ..processes import worker, workers
from ..report import Section, number
from ..roster import OURS, OURS_AIO
from ..spread import ratio

_CALLS = 3
# Caches and free lists vary by about this many blocks. A leak of one object for each request would
# be ten times larger.
_BLOCKS_ALLOWED = 1000


def _sizes(plan: Plan) -> tuple[int, float, int, int]:
    return plan.size((15, 0.1, 10_000, 1000), (1, 0.02, 300, 300))


def method(plan: Plan) -> str:
    rounds, _, requests, _ = _sizes(plan)
    return (
        f"CPU in all threads for the loop benchmark's request with {_CALLS} tool calls, in "
        f"{rounds} rounds. Under asyncio, the tool runs on the caller's event loop. To look for "
        f"leaks, one agent then serves {requests:,} requests after a warm-up. Half are streamed, "
        "and a third are cancelled during a tool call."
    )


def measure(plan: Plan) -> Section:
    rounds, seconds, requests, warm_up = _sizes(plan)
    samples: dict[str, list[float]] = {}
    with workers([OURS, OURS_AIO]) as running:
        for name in plan.interleaved(running, rounds, "requests with three tools"):
            cost = running[name].run("loop_cpu", calls=_CALLS, seconds=seconds, warm=True)
            samples.setdefault(name, []).append(cost)
    plan.progress(f"{requests:,} requests, a third of them cancelled")
    with worker(OURS_AIO) as fresh:
        left = fresh.run("leaks", requests=requests, warm_up=warm_up)

    cost = ratio(samples[OURS_AIO.name], samples[OURS.name]).with_unit("times")
    notes = (
        f"`aio.Agent` takes {cost} the CPU of the Trio agent. "
        f"Growth over the {requests:,} requests: {', '.join(_counts(left))}."
    )
    failures = leak_failures(left, quick=plan.quick)
    data = {**samples, "left": left}
    return Section("Under asyncio", method(plan), [], data, notes, failures)


def _counts(left: dict[str, float]) -> list[str]:
    return [f"{number(int(growth))} {name}" for name, growth in left.items()]


def leak_failures(left: dict[str, float], *, quick: bool) -> list[str]:
    allowed = dict.fromkeys(("asyncio tasks", "Trio tasks", "threads", "threads after closing"), 0)
    if not quick:  # A quick run's warm-up is too short to fill the caches.
        allowed["allocated blocks"] = _BLOCKS_ALLOWED
    return [f"leaked {left[name]:g} {name}" for name, most in allowed.items() if left[name] > most]
