"""Client CPU for the same work over loopback HTTP."""

from ..model_server import model_server
from ..plan import Plan
from ..processes import workers
from ..report import Section, Table
from ..roster import OURS
from ..spread import cheapest, ratio, spread
from ..worker.work import HTTP_CALLS

STREAMED = f"{OURS.name}, streaming"


def measure(plan: Plan) -> Section:
    many, seconds = plan.size(200, 20), plan.size(0.1, 0.02)
    rounds = {1: plan.size(9, 1), many: plan.size(3, 1)}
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
    targets = []
    for lanes in map(str, rounds) if plan.peers else ():
        fastest = cheapest({peer.name: samples[peer.name][lanes] for peer in plan.peers})
        lead = ratio(samples[fastest][lanes], samples[OURS.name][lanes])
        measure = f"{lanes} at once, the fastest peer ({fastest}) over ours"
        targets.append(lead.target(measure, 3, "times", at_least=True))
    table = Table(
        ["ms", *(f"{lanes} at once" for lanes in rounds)],
        [
            [name, *(str(spread(cost / 1000 for cost in costs)) for costs in row.values())]
            for name, row in samples.items()
        ],
    )
    method = (
        f"The client's CPU milliseconds for a request with {HTTP_CALLS} tool calls, so "
        f"{HTTP_CALLS + 1} POSTs. Each runtime uses its own Chat Completions client, with its "
        "default pool, against one server in another process. Replies are unstreamed, which is "
        "the peers' default; ours is to stream, so that has a row too. One at a time, there are "
        f"{rounds[1]} rounds of {seconds} s batches on a warm connection. For {many} at once there "
        f"are {rounds[many]} rounds of one burst, opening its connections included."
    )
    return Section("Over HTTP", method, [table], targets, samples)
