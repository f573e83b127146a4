"""How long after its deadline a request is back with its caller."""

from ..model_server import model_server
from ..plan import Plan
from ..processes import worker, workers
from ..report import Section, Table, Target, percentile
from ..roster import FEATURES, FLOOR, OURS
from ..spread import ratio, spread

_FAULTS = {
    "hang": "a hung model, over HTTP",
    "endless": "an endless stream, over HTTP",
    "coroutine": "a hung coroutine",
    "thread": "a blocked thread",
    "tree": "a process tree that ignores SIGTERM",
}
_LOOP, _STORED = "the bare Trio loop", "with a store"
_COLUMNS = {
    "one `move_on_after`": (FLOOR, "hung"),
    _LOOP: (FLOOR, "hung_loop"),
    OURS.name: (OURS, "hung"),
    _STORED: (OURS, "hung_stored"),
}
_SHARES = {"median": 0.5, "99th percentile": 0.99}


def measure(plan: Plan) -> Section:
    rounds, alone, crowd = plan.size((7, 20, 1000), (1, 3, 50))
    wait, apart = plan.size((1.0, 0.5), (0.5, 0.05))
    together = f"{crowd:,} at one instant"
    loads = {
        "alone": [0.02] * alone,
        f"{crowd:,} spread out": [wait + apart * n / crowd for n in range(crowd)],
        together: [wait] * crowd,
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
    rows = [[label, *(str(spread(row[it])) for it in _COLUMNS)] for label, row in figures.items()]
    tables = [Table(["ms", *_COLUMNS], rows)]
    targets = [
        ratio(row[OURS.name], row[_LOOP]).target(f"{label}, over {_LOOP}", 2, "times")
        if label.startswith(together)
        else spread(row[OURS.name]).target(label, 2 * spread(row[_LOOP]).median + 2, "ms")
        for label, row in figures.items()
    ]

    repeats = plan.size(7, 1)
    faults, grace = _faults(plan, repeats)
    targets += [
        Target(f"{_FAULTS[fault]}: worst", max(late), 20 + grace * (fault == "tree"), "ms")
        for fault, late in faults.items()
    ]
    method = (
        "Milliseconds from the deadline until the caller has its result, by the caller's clock. "
        f"In the first table the model never answers. {alone} requests run one after another; "
        f"then {crowd:,} start together, with deadlines spread over {apart} s, and again with one "
        "deadline for all, so that each also waits for the others to be wound up. The bare loop "
        "is that of the loop's benchmark. Ours also builds a result and logs a warning to a file, "
        "and with a store commits its end to SQLite. Each figure is the median of "
        f"{rounds} rounds, with the range. A limit in milliseconds for that table is twice the "
        f"bare loop's figure plus 2. The other targets are the worst of {repeats} lone requests. "
        "The stream sends a piece every millisecond, and the tree, which `shell` starts, is "
        f"allowed its grace of {grace:g} ms."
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
