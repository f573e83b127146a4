"""CPU for a request to an in-process model: the loop's own overhead."""

import math
from collections import Counter

from ..plan import Plan
from ..processes import workers
from ..report import Section, Table, Target, number
from ..roster import FLOOR, OURS

CALLS = (0, 3, 30, 300)
_SLOW_SECONDS, _SLOW_EVERY = 0.2, 8

Samples = dict[str, dict[str, list[float]]]


def measure(plan: Plan) -> Section:
    samples: Samples = {}
    rounds, seconds = plan.size((24, 0.03), (1, 0.01))
    turns: Counter[str] = Counter()
    with workers([FLOOR, OURS, *plan.peers]) as running:
        for name in plan.interleaved(running, rounds, "requests of each length"):
            for calls in CALLS:
                costs = samples.setdefault(name, {}).setdefault(str(calls), [])
                if turns[name] % _SLOW_EVERY and min(costs) > _SLOW_SECONDS * 1e6:
                    continue
                settings = {"calls": calls, "seconds": seconds, "warm": calls < 300}
                costs.append(running[name].run("in_process", **settings))
            turns[name] += 1
    method = (
        "CPU microseconds for one request. An in-process model asks for `add(a, b)` once in each "
        "turn, and then answers with the last result. The model and the tool each yield to the "
        "event loop once in each call, except in smolagents, which has no event loop. Each figure "
        f"is the best of {rounds} batches of {seconds} s. Where one request takes over "
        f"{_SLOW_SECONDS} s, it is the best of {math.ceil(rounds / _SLOW_EVERY)} requests."
    )
    return summarise(samples, method)


def summarise(samples: Samples, method: str) -> Section:
    best = {name: {n: min(row[str(n)]) for n in CALLS} for name, row in samples.items()}
    growth = {name: (row[300] / 301) / (row[30] / 31) for name, row in best.items()}
    ours, floor = best[OURS.name], best[FLOOR.name]
    targets = [
        Target("direct answer, over the floor", ours[0] / floor[0], 1.5, "times"),
        Target("3 calls, over the floor", ours[3] / floor[3], 1.5, "times"),
        Target("growth of the cost of a turn", growth[OURS.name], 1.3, "times"),
    ]
    if peers := best.keys() - {OURS.name, FLOOR.name}:
        fastest = min(peers, key=lambda name: best[name][3])
        measure = f"3 calls, the fastest peer ({fastest}) over ours"
        targets.append(Target(measure, best[fastest][3] / ours[3], 3.5, "times", at_least=True))
    table = Table(
        ["µs", "direct answer", *(f"{n} calls" for n in CALLS[1:]), "a turn at 300 over one at 30"],
        [[name, *map(number, row.values()), f"{growth[name]:.2f}"] for name, row in best.items()],
    )
    return Section("Loop overhead", method, [table], targets, samples)
