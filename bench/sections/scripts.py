"""The `scripts` section: what a script saves, what its calls cost, and the cost of resuming."""

from collections import defaultdict
from statistics import median

from ..plan import Plan
from ..processes import workers
from ..report import Section, Table
from ..roster import HARNESS_SCRIPTS, OURS
from ..spread import ratio, spread

_OURS = OURS._replace(module="hercules_scripts")
_WAYS = {
    "one call in each round": ("rounds", False),
    "all calls in one reply": ("parallel", False),
    "a script": ("script", False),
    "a script, with a store": ("script", True),
}


def _sizes(plan: Plan) -> tuple[int, tuple[int, ...], int, int]:
    """The calls in the job, those before a pause, the requests in a sample, and the rounds."""
    return plan.size((200, (100, 1000, 5000), 5, 5), (10, (2, 20), 1, 1))


def method(plan: Plan) -> str:
    calls, _, _, rounds = _sizes(plan)
    return (
        f"The job is {calls} calls of `add`, and the model is in the same process. CPU includes "
        f"the interpreter's processes, after one request that starts them, in {rounds} rounds. "
        "Tokens are the runtime's estimate of all input and output, with no cache, and include the "
        "description of `run_script`. A model can put all calls in one reply only if none needs "
        "the result of another. The targets are 10 times fewer tokens, under 1 ms for a script's "
        "call, and resuming that grows no faster than the calls made."
    )


def measure(plan: Plan) -> Section:
    calls, before_a_pause, repeats, rounds = _sizes(plan)
    contestants = [_OURS, *[HARNESS_SCRIPTS] * bool(plan.peers)]
    shapes = {"1 call": (1, False), f"{calls} in a loop": (calls, False)}
    shapes[f"{calls} gathered"] = calls, True
    jobs, scripts, resumes = defaultdict(list), defaultdict(list), defaultdict(list)
    first = []
    with workers(contestants) as running:
        ours = running[OURS.name]
        for label in plan.interleaved(_WAYS, rounds, "the job"):
            way, is_stored = _WAYS[label]
            jobs[label].append(
                ours.run("job", way=way, calls=calls, is_stored=is_stored, repeats=repeats)
            )
        for name in plan.interleaved(running, rounds, "scripts"):
            for shape, (count, gathered) in shapes.items():
                settings = {"calls": count, "gathered": gathered, "repeats": repeats}
                scripts[f"{name}: {shape}"].append(running[name].run("script_cpu", **settings))
        for count in plan.interleaved(before_a_pause, min(rounds, 3), "resuming"):
            resumes[count].append(ours.run("resuming", calls=count))
        first += (ours.run("first_script") for _ in range(rounds))

    def column(label: str, key: str) -> list[float]:
        return [sample[key] for sample in jobs[label]]

    by_way = [
        [
            label,
            *(f"{median(column(label, key)):,.0f}" for key in ("model calls", "tokens")),
            str(spread(column(label, "cpu"))),
            str(spread(it / calls for it in column(label, "cpu"))),
        ]
        for label in _WAYS
    ]
    by_runtime = [[it, *(str(spread(scripts[f"{it}: {s}"])) for s in shapes)] for it in running]
    by_length = [
        [f"{count:,} calls", str(spread(costs)), str(spread(it / count for it in costs))]
        for count, costs in resumes.items()
    ]
    tables = [
        Table(["the job", "model calls", "tokens", "CPU ms", "for each call"], by_way),
        Table(["CPU ms for a request with a script", *shapes], by_runtime),
        Table(["resuming after", "CPU ms", "for each call made"], by_length),
    ]
    rounds_, parallel, script, _ = (median(column(label, "tokens")) for label in _WAYS)
    notes = (
        f"A script uses {rounds_ / script:,.0f} times fewer tokens than one call in each round, "
        f"and {parallel / script:.1f} times fewer than all calls in one reply. An agent's first "
        f"script takes {spread(first).with_unit('ms')} of CPU, to start the interpreter."
    )
    for shape in shapes if plan.peers else ():
        times = ratio(scripts[f"{HARNESS_SCRIPTS.name}: {shape}"], scripts[f"{OURS.name}: {shape}"])
        notes += f" For {shape}, the harness takes {times.with_unit('times')} our CPU."
    data = {"jobs": jobs, "scripts": scripts, "resuming": resumes, "first script": first}
    return Section("Scripts", method(plan), tables, data, notes)
