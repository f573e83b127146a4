"""How long after its deadline a request is back with its caller."""

from ..model_server import model_server
from ..plan import Plan
from ..processes import worker, workers
from ..report import Section, Table, Target, number, percentile
from ..roster import FEATURES, FLOOR, OURS

_FAULTS = {
    "hang": "a hung model, over HTTP",
    "endless": "an endless stream, over HTTP",
    "coroutine": "a hung coroutine",
    "thread": "a blocked thread",
    "tree": "a process tree that ignores SIGTERM",
}
_COLUMNS = {
    "bare `move_on_after`": (FLOOR, "hung"),
    "with a nursery and a warning": (FLOOR, "hung_in_nursery"),
    OURS.name: (OURS, "hung"),
}
_SHARES = {"median": 0.5, "99th percentile": 0.99}


def measure(plan: Plan) -> Section:
    rounds, alone, crowd = plan.size((3, 100, 1000), (1, 10, 50))
    wait, spread = plan.size((0.3, 0.5), (0.05, 0.05))
    loads = {
        "alone": [0.003] * alone,
        f"{crowd:,}, spread out": [wait + spread * n / crowd for n in range(crowd)],
        f"{crowd:,}, all at once": [wait] * crowd,
    }
    figures: dict[str, dict[str, list[float]]] = {}
    with workers([FLOOR, OURS]) as running:
        for load, timeouts in loads.items():
            for column in plan.interleaved(_COLUMNS, rounds, load):
                contestant, way = _COLUMNS[column]
                late = running[contestant.name].run(
                    "overshoots", timeouts=timeouts, at_once=load != "alone", way=way
                )
                for label, share in _SHARES.items():
                    row = figures.setdefault(f"{load}: {label}", {})
                    row.setdefault(column, []).append(percentile(late, share))
    best = {label: [min(row[column]) for column in _COLUMNS] for label, row in figures.items()}
    rows = [[label, *map(number, row)] for label, row in best.items()]
    tables = [Table(["ms", *_COLUMNS], rows)]
    targets = [Target(label, ours, 2 * bare + 2, "ms") for label, (bare, _, ours) in best.items()]

    repeats = plan.size(7, 1)
    faults, grace = _faults(plan, repeats)
    targets += [
        Target(f"{_FAULTS[fault]}: worst", max(late), 20 + grace * (fault == "tree"), "ms")
        for fault, late in faults.items()
    ]
    method = (
        "Milliseconds from the deadline until the caller has its result, by the caller's clock. "
        "Each timeout's warning is logged to a file, as part of that time. In the first table the "
        f"model never answers. {alone} requests run one after another; then {crowd:,} start "
        f"together, with deadlines spread over {spread} s, and again with one timeout for all, "
        "so that each also waits for the others to be wound up. Each figure is the best of "
        f"{rounds} rounds, and its limit is twice the bare figure plus 2 ms. The middle column "
        "is bare Trio with only what each of our timeouts must add. The other targets "
        f"are the worst of {repeats} lone requests. The stream sends a piece every millisecond, "
        f"and the tree, which `shell` starts, is allowed its grace of {grace:g} ms."
    )
    return Section("Deadline overshoot", method, tables, targets, figures | {"faults": faults})


def _faults(plan: Plan, repeats: int) -> tuple[dict[str, list[float]], float]:
    late = {}
    with model_server() as server, worker(FEATURES) as ours:
        for fault, label in _FAULTS.items():
            plan.progress(label)
            # Long enough for the fault to have begun, which the job checks.
            seconds = plan.size(0.3, 0.8) if fault == "tree" else plan.size(0.06, 0.2)
            late[fault] = ours.run(
                "stopped", fault=fault, url=server.url, seconds=seconds, repeats=repeats
            )
        return late, ours.run("grace_ms")
