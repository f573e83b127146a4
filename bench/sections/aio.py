"""What the asyncio agent costs, and what it leaves behind."""

from ..plan import Plan
from ..processes import worker, workers
from ..report import Section, Table, Target, number
from ..roster import OURS, OURS_AIO, PYDANTIC_AI
from ..spread import ratio, spread

_CALLS = 3
# Caches and free lists come and go by this much. One object for each request would be far more.
_BLOCKS_ALLOWED = 1000


def measure(plan: Plan) -> Section:
    rounds, seconds = plan.size((15, 0.1), (1, 0.02))
    requests, warm_up = plan.size((10_000, 1000), (300, 300))
    samples: dict[str, list[float]] = {}
    with workers([OURS, OURS_AIO, *([PYDANTIC_AI] if plan.peers else [])]) as running:
        for name in plan.interleaved(running, rounds, "requests with three tools"):
            cost = running[name].run("in_process", calls=_CALLS, seconds=seconds, warm=True)
            samples.setdefault(name, []).append(cost)
    plan.progress(f"{requests:,} requests, a third of them cancelled")
    with worker(OURS_AIO) as fresh:
        left = fresh.run("leftovers", requests=requests, warm_up=warm_up)

    counted = ("asyncio tasks", "Trio tasks", "threads", "threads once it is closed")
    targets = [
        Target("tasks and threads left", sum(max(0, left[n]) for n in counted), 0, "", timed=False),
        Target("allocated blocks left", left["allocated blocks"], _BLOCKS_ALLOWED, ""),
    ]
    if plan.peers:
        lead = ratio(samples[PYDANTIC_AI.name], samples[OURS_AIO.name])
        targets.insert(0, lead.target("pydantic-ai over ours", 5, "times", at_least=True))
    costs = Table(["", "µs of CPU"], [[name, str(spread(row))] for name, row in samples.items()])
    leftovers = Table(
        [f"after {requests:,} requests", "more than before"],
        [[name, number(int(grown))] for name, grown in left.items()],
    )
    method = (
        f"The request of the loop's benchmark with {_CALLS} tool calls, one request at a time, in "
        f"{rounds} rounds of {seconds} s batches. The CPU is that of all threads. Under "
        "`aio.Agent` and pydantic-ai the tool is an asyncio function on the caller's loop. For the "
        f"second table, an open agent serves {warm_up:,} requests and then {requests:,} more, 99 "
        "at a time. Half are streamed, and every third has its task cancelled during a tool call."
    )
    return Section("Under asyncio", method, [costs, leftovers], targets, {**samples, "left": left})
