"""Memory for each request that is waiting for its model."""

from ..plan import Plan
from ..processes import worker
from ..report import Section, Table, Target, number
from ..roster import FLOOR, OURS


def measure(plan: Plan) -> Section:
    few, many = plan.size((1000, 10_000), (500, 1000))
    sizes = {FLOOR: (few, many), OURS: (few, many)}
    kib: dict[str, dict[str, float]] = {}
    for contestant in (FLOOR, OURS, *(peer for peer in plan.peers if peer.is_async)):
        for requests in sizes.get(contestant, (few,)):
            plan.progress(f"{contestant.name}, {requests:,} requests")
            with worker(contestant) as fresh:
                weight = fresh.run("waiting", requests=requests)
            kib.setdefault(contestant.name, {})[str(requests)] = weight
    columns = {str(count): f"{count:,} waiting" for count in (few, many)}
    table = Table(
        ["KiB", *columns.values()],
        [
            [name, *(number(row[count]) if count in row else "" for count in columns)]
            for name, row in kib.items()
        ],
    )
    ours, floor = kib[OURS.name], kib[FLOOR.name]
    targets = [
        Target(f"{label}, over the floor", ours[count] / floor[count], 1.6, "times")
        for count, label in columns.items()
    ]
    method = (
        "The growth of a fresh process's resident memory, in KiB for each request, once all of "
        "them are waiting in an in-process model. The caller's own task is included. Peers are "
        "weighed at the smaller count only, and smolagents, which needs a thread for each "
        "request, not at all."
    )
    return Section("Memory", method, [table], targets, kib)
