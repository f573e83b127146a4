"""The `loop` section: the CPU that the agent loop itself uses, with an in-process model.

The chart of CPU for each turn is drawn from these samples.
"""

from ..plan import Plan
from ..processes import workers
from ..report import Section, Table
from ..roster import BARE_TRIO, OURS
from ..spread import fastest_of, ratio, spread

_SHORT, _LONG = (0, 3), (30, 300)
CALLS = (*_SHORT, *_LONG)

# For each contestant and number of calls, its samples in the order of the rounds.
Samples = dict[str, dict[str, list[float]]]


def _sizes(plan: Plan) -> tuple[int, int, float]:
    return plan.size((3, 10, 0.03), (1, 1, 0.01))


def method(plan: Plan) -> str:
    sets, rounds, _ = _sizes(plan)
    return (
        "CPU microseconds for one request. An in-process model calls `add(a, b)` once per turn "
        "and then answers. The model and the tool yield to the event loop once per call, except "
        f"in smolagents, which has no event loop. There are {sets * rounds} rounds over {sets} "
        "sets of fresh processes. Peers run the two long requests once per set."
    )


def measure(plan: Plan) -> Section:
    sets, rounds, seconds = _sizes(plan)
    contestants = [BARE_TRIO, OURS, *plan.peers]
    samples: Samples = {each.name: {str(calls): [] for calls in CALLS} for each in contestants}

    def take(name: str, *lengths: int) -> None:
        for calls in lengths:
            cost = running[name].run("loop_cpu", calls=calls, seconds=seconds, warm=calls < 300)
            samples[name][str(calls)].append(cost)

    # A process's memory layout biases all of its timings, so several sets of processes are used.
    for number in range(1, sets + 1):
        with workers(contestants) as running:
            for calls in _SHORT:
                for name in plan.interleaved(running, rounds, f"set {number}, {calls} calls"):
                    take(name, calls)
            for name in plan.interleaved(
                [BARE_TRIO.name, OURS.name], rounds, f"set {number}, long"
            ):
                take(name, *_LONG)
            # A long request takes a peer several seconds, so each peer runs it once per set.
            for peer in plan.peers:
                plan.progress(f"set {number}, long, {peer.name}")
                take(peer.name, *_LONG)
    return summarise(plan, samples)


def summarise(plan: Plan, samples: Samples) -> Section:
    table = Table(
        ["µs", "direct answer", *(f"{n} calls" for n in CALLS[1:])],
        [[name, *(str(spread(costs)) for costs in row.values())] for name, row in samples.items()],
    )
    peers = {name: row["3"] for name, row in samples.items()}
    ours, bare_trio = peers.pop(OURS.name), peers.pop(BARE_TRIO.name)
    overhead = ratio(ours, bare_trio).with_unit("times")
    notes = f"With 3 calls, hercules-trio takes {overhead} the CPU of bare Trio."
    if peers:
        fastest = fastest_of(peers)
        lead = ratio(peers[fastest], ours).with_unit("times")
        notes += f" The fastest peer, {fastest}, takes {lead} the CPU of hercules-trio."
    return Section("Loop overhead", method(plan), [table], samples, notes)
