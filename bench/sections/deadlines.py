"""The `deadlines` section: how long after its deadline a request returns to its caller."""

from ..model_server import model_server
from ..plan import Plan
from ..processes import worker, workers
from ..report import Section, Table, number, percentile
from ..roster import BARE_TRIO, FEATURES, OURS
from ..spread import spread

_FAULTS = {
    "hang": "a hung model, over HTTP",
    "endless": "an endless stream, over HTTP",
    "coroutine": "a hung coroutine",
    "thread": "a blocked thread",
    "tree": "a process tree that ignores SIGTERM",
}
# For each column, the contestant and the name of its adapter function.
_COLUMNS = {
    BARE_TRIO.name: (BARE_TRIO, "hung_loop"),
    OURS.name: (OURS, "hung"),
    "with a store": (OURS, "hung_stored"),
}
_SHARES = {"median": 0.5, "99th percentile": 0.99}


def _sizes(plan: Plan) -> tuple[int, int, int, float, float]:
    return plan.size((7, 20, 1000, 1.0, 0.5), (1, 3, 50, 0.5, 0.05))


def method(plan: Plan) -> str:
    rounds, alone, crowd, _, apart = _sizes(plan)
    return (
        f"Milliseconds from the deadline until the caller has its result, in {rounds} rounds. In "
        f"the first table the model never answers. {alone} requests run one at a time. Then "
        f"{crowd:,} run together, first with deadlines spread over {apart} s and then with the "
        "same deadline, so that they are cleaned up one after another. The second table is the "
        f"worst of {rounds} single requests."
    )


def measure(plan: Plan) -> Section:
    rounds, alone, crowd, wait, apart = _sizes(plan)
    loads = {
        "alone": [0.02] * alone,
        f"{crowd:,} spread out": [wait + apart * n / crowd for n in range(crowd)],
        f"{crowd:,} at one instant": [wait] * crowd,
    }
    figures: dict[str, dict[str, list[float]]] = {}
    with workers([BARE_TRIO, OURS]) as running:
        for load, timeouts in loads.items():
            for column in plan.interleaved(_COLUMNS, rounds, load):
                contestant, adapter = _COLUMNS[column]
                late = running[contestant.name].run(
                    "overshoots", timeouts=timeouts, at_once=load != "alone", adapter=adapter
                )
                for label, share in _SHARES.items():
                    row = figures.setdefault(f"{load}: {label}", {})
                    row.setdefault(column, []).append(percentile(late, share))
    rows = [[label, *(str(spread(row[it])) for it in _COLUMNS)] for label, row in figures.items()]
    faults, grace = _faults(plan, rounds)
    worst = [[_FAULTS[fault], number(max(late))] for fault, late in faults.items()]
    tables = [Table(["ms", *_COLUMNS], rows), Table(["stuck on", "ms"], worst)]
    shells, shell_data = _shells(plan)
    notes = f"The process tree gets a grace period of {grace:g} ms before it is killed. {shells}"
    data = figures | {"faults": faults, "shells": shell_data}
    left = max(each["left"] for each in shell_data)
    # A quick run may share its machine, which alone can keep a killed command from ending.
    failures = [f"{left} shell commands outlived their requests"] if left and not plan.quick else []
    return Section("Deadline overshoot", method(plan), tables, data, notes, failures)


def _shells(plan: Plan) -> tuple[str, list[dict[str, float]]]:
    # The timeout must leave time for every command to start. The job checks that they did.
    calls, seconds, rounds = plan.size((100, 6.0, 5), (3, 0.8, 1))
    with worker(FEATURES) as ours:
        seen = [
            ours.run("shell_overshoot", calls=calls, seconds=seconds)
            for _ in plan.interleaved([ours], rounds, f"{calls} shell calls")
        ]
    late = spread(each["late"] for each in seen)
    notes = (
        f"When {calls} requests each run `sleep` in the `shell` tool and share one deadline, the "
        f"last returns {late.with_unit('ms')} after it, in {rounds} rounds."
    )
    return notes, seen


def _faults(plan: Plan, repeats: int) -> tuple[dict[str, list[float]], float]:
    late = {}
    with model_server() as server, worker(FEATURES) as ours:
        for fault, label in _FAULTS.items():
            plan.progress(label)
            # The timeout must leave time for the fault to start. The job checks that it did.
            seconds = plan.size(0.3, 0.8) if fault == "tree" else plan.size(0.06, 0.2)
            late[fault] = ours.run(
                "fault_overshoots", fault=fault, url=server.url, seconds=seconds, repeats=repeats
            )
        return late, ours.run("grace_ms")
