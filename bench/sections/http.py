"""Client CPU for the same work over loopback HTTP."""

from ..model_server import model_server
from ..plan import Plan
from ..processes import workers
from ..report import Section, Table, Target, number
from ..roster import OURS
from ..worker.work import HTTP_CALLS

STREAMED = f"{OURS.name}, streaming"


def measure(plan: Plan) -> Section:
    many, seconds = plan.size(200, 20), plan.size(0.15, 0.02)
    rounds = {1: plan.size(7, 1), many: plan.size(2, 1)}
    entrants = {OURS.name: (OURS.name, {}), STREAMED: (OURS.name, {"stream": True})}
    entrants |= {peer.name: (peer.name, {}) for peer in plan.peers}
    samples: dict[str, dict[str, list[float]]] = {name: {} for name in entrants}
    with model_server() as server, workers([OURS, *plan.peers]) as running:
        for lanes, count in rounds.items():
            for name in plan.interleaved(entrants, count, f"{lanes} at once"):
                process, options = entrants[name]
                cost = running[process].run(
                    "with_client", url=server.url, lanes=lanes, seconds=seconds, **options
                )
                samples[name].setdefault(str(lanes), []).append(cost)
    best = {name: {n: min(row[str(n)]) for n in rounds} for name, row in samples.items()}
    targets = []
    for lanes in rounds if plan.peers else ():
        cost, fastest = min((best[peer.name][lanes], peer.name) for peer in plan.peers)
        measure = f"{lanes} at once, the fastest peer ({fastest}) over ours"
        targets.append(Target(measure, cost / best[OURS.name][lanes], 3, "times", at_least=True))
    table = Table(
        ["ms", *(f"{lanes} at once" for lanes in rounds)],
        [[name, *(number(cost / 1000) for cost in row.values())] for name, row in best.items()],
    )
    method = (
        f"The client's CPU milliseconds for a request with {HTTP_CALLS} tool calls, so "
        f"{HTTP_CALLS + 1} POSTs. Each runtime uses its own Chat Completions client, with its "
        "default pool, against one server in another process. Replies are unstreamed, which is "
        "the peers' default; ours is to stream, so that has a row too. One at a time, it is the "
        f"best of {rounds[1]} batches of {seconds} s on a warm connection. For {many} at once it "
        f"is the best of {rounds[many]} bursts, opening their connections included."
    )
    return Section("Over HTTP", method, [table], targets, samples)
