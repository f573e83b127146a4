"""CPU for a request to an in-process model: the loop's own overhead."""

from ..plan import Plan
from ..processes import workers
from ..report import Section, Table
from ..roster import FLOOR, OURS
from ..spread import cheapest, ratio, spread

_SHORT, _LONG = (0, 3), (30, 300)
CALLS = (*_SHORT, *_LONG)

# For each contestant and number of calls, its samples in the order of the rounds.
Samples = dict[str, dict[str, list[float]]]


def measure(plan: Plan) -> Section:
    sets, rounds, seconds = plan.size((3, 10, 0.03), (1, 1, 0.01))
    contestants = [FLOOR, OURS, *plan.peers]
    samples: Samples = {each.name: {str(calls): [] for calls in CALLS} for each in contestants}

    def take(name: str, *lengths: int) -> None:
        for calls in lengths:
            cost = running[name].run("in_process", calls=calls, seconds=seconds, warm=calls < 300)
            samples[name][str(calls)].append(cost)

    # A process keeps the luck of its memory layout for life, so one set is not enough.
    for number in range(1, sets + 1):
        with workers(contestants) as running:
            for calls in _SHORT:
                for name in plan.interleaved(running, rounds, f"set {number}, {calls} calls"):
                    take(name, calls)
            for name in plan.interleaved([FLOOR.name, OURS.name], rounds, f"set {number}, long"):
                take(name, *_LONG)
            # A long request takes a peer seconds, and no target depends on it.
            for peer in plan.peers:
                plan.progress(f"set {number}, long, {peer.name}")
                take(peer.name, *_LONG)
    method = (
        "CPU microseconds for one request. An in-process model asks for `add(a, b)` once in each "
        "turn, and then answers with the last result. The model and the tool each yield to the "
        "event loop once in each call, except in smolagents, which has no event loop. There are "
        f"{sets * rounds} rounds of {seconds} s batches, over {sets} fresh sets of processes. "
        "Peers do the two long requests once in each set."
    )
    return summarise(samples, method)


def summarise(samples: Samples, method: str) -> Section:
    growth = {
        name: ratio((cost / 301 for cost in row["300"]), (cost / 31 for cost in row["30"]))
        for name, row in samples.items()
    }
    ours, floor = samples[OURS.name], samples[FLOOR.name]
    targets = [
        ratio(ours["0"], floor["0"]).target("direct answer, over the floor", 1.5, "times"),
        ratio(ours["3"], floor["3"]).target("3 calls, over the floor", 1.4, "times"),
        growth[OURS.name].target("growth of the cost of a turn", 1.3, "times"),
    ]
    peers = {name: row["3"] for name, row in samples.items() if name not in (OURS.name, FLOOR.name)}
    if peers:
        fastest = cheapest(peers)
        measure = f"3 calls, the fastest peer ({fastest}) over ours"
        targets.append(ratio(peers[fastest], ours["3"]).target(measure, 4, "times", at_least=True))
    table = Table(
        ["µs", "direct answer", *(f"{n} calls" for n in CALLS[1:]), "a turn at 300 over one at 30"],
        [
            [name, *(str(spread(costs)) for costs in row.values()), str(growth[name])]
            for name, row in samples.items()
        ],
    )
    return Section("Loop overhead", method, [table], targets, samples)
