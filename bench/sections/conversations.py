"""The `conversations` section: finding one user's runs, and watching runs from another process.

It measures SQLite, and also PostgreSQL if that is installed.
"""

import itertools
import tempfile
from statistics import median
from typing import Any, NamedTuple

from ..databases import NewStore, databases
from ..plan import Plan
from ..processes import Worker, worker
from ..report import Section, Table, percentile
from ..roster import OURS, BenchmarkError
from ..spread import ratio, spread

_CONTESTANT = OURS._replace(module="hercules_conversations")
_RUNS_OF_A_USER = 10
_FILLED_IN_ONE_JOB = 10_000
_SEARCHES = {"by user": {}, "by tenant and user": {"tenant": "shop"}}


class _Sizes(NamedTuple):
    few: int
    many: int
    searches: int
    watchers: int
    idle_seconds: float
    streams: int
    deltas: int
    rounds: int


def _sizes(plan: Plan) -> _Sizes:
    return plan.size(
        _Sizes(1000, 100_000, 20, 1000, 5.0, 20, 250, 5), _Sizes(20, 100, 2, 10, 0.2, 2, 5, 1)
    )


def method(plan: Plan) -> str:
    sizes = _sizes(plan)
    return (
        "The first table is the wall-clock time of `store.runs(where=...)` for a user who has "
        f"{_RUNS_OF_A_USER} runs, spread evenly through the store. All runs have the same tenant. "
        f"Each of {sizes.rounds} interleaved rounds gives the median for {sizes.searches} users. "
        "The target is a ratio of at most 2.\n\n"
        "In the second table, one process owns the runs and another watches them. *Idle* is the "
        f"watching process's CPU over {sizes.idle_seconds:g} s, in all its threads, while it "
        f"watches {sizes.watchers:,} different runs that wait for their model. It leaves out the "
        "database server. The target is under 5% of a core. The other columns are the milliseconds "
        f"from the writing of a delta until the watcher has it, while {sizes.streams} runs each "
        f"stream {sizes.deltas} deltas, 20 ms apart. The target is at most 500. Both have "
        f"{sizes.rounds} rounds."
    )


def measure(plan: Plan) -> Section:
    sizes, finding, watching = _sizes(plan), [], []
    data: dict[str, Any] = {}
    with databases() as found, worker(_CONTESTANT) as owner, worker(_CONTESTANT) as watcher:
        for name, new_store in found.items():
            times = _finding(plan, owner, new_store)
            watched = _watching(plan, owner, watcher, new_store("watched"))
            data[name] = {"finding": times, "watching": watched}
            finding += (
                [f"{name}, {how}", str(spread(few)), str(spread(many)), str(ratio(many, few))]
                for how, (few, many) in times.items()
            )
            watching.append([name, *(str(spread(samples)) for samples in watched.values())])
    tables = [
        Table(["ms", f"among {sizes.few:,} runs", f"among {sizes.many:,} runs", "ratio"], finding),
        Table(
            ["watchers", "idle, % of a core", "median lag", "99th percentile", "worst"], watching
        ),
    ]
    notes = "" if len(data) > 1 else "PostgreSQL is not installed, so it was not measured."
    return Section("Finding and watching runs", method(plan), tables, data, notes)


def _finding(plan: Plan, ours: Worker, new_store: NewStore) -> dict[str, list[list[float]]]:
    """For each kind of search, the median of each round in the small store and in the large."""
    sizes = _sizes(plan)
    urls = {runs: new_store(f"runs_{runs}") for runs in (sizes.few, sizes.many)}
    for runs, url in urls.items():
        for start in range(0, runs, _FILLED_IN_ONE_JOB):
            plan.progress(f"filling a store, {start:,} of {runs:,} runs")
            stop = min(runs, start + _FILLED_IN_ONE_JOB)
            ours.run("fill", url=url, start=start, stop=stop, users=runs // _RUNS_OF_A_USER)
    times: dict[str, dict[int, list[float]]] = {how: {n: [] for n in urls} for how in _SEARCHES}
    # A prime step visits the users in no useful order.
    steps = itertools.count(step=7919)
    for runs in plan.interleaved(urls, sizes.rounds, "finding"):
        for how, shared in _SEARCHES.items():
            users = [next(steps) % (runs // _RUNS_OF_A_USER) for _ in range(sizes.searches)]
            found = ours.run(
                "find", url=urls[runs], users=users, expected=_RUNS_OF_A_USER, shared=shared
            )
            times[how][runs].append(median(found))
    return {how: list(by_size.values()) for how, by_size in times.items()}


def _watching(plan: Plan, owner: Worker, watcher: Worker, url: str) -> dict[str, list[float]]:
    sizes, prefixes = _sizes(plan), map(str, itertools.count())

    def watch(runs: int, deltas: int, seconds: float) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            shared = {"url": url, "prefix": next(prefixes), "runs": runs, "folder": folder}
            owner.start("own", deltas=deltas, **shared)
            watcher.start("watch", seconds=seconds, **shared)
            seen: dict[str, Any] = watcher.reply_to("watch")
            owner.reply_to("own")
        if len(seen["lags"]) != runs * deltas:
            raise BenchmarkError(f"watchers got {len(seen['lags'])} of {runs * deltas} deltas")
        return seen

    shares, lags = [], []
    for _ in plan.interleaved([url], sizes.rounds, "watching"):
        shares.append(watch(sizes.watchers, 0, sizes.idle_seconds)["share"] * 100)
        lags.append(watch(sizes.streams, sizes.deltas, 0)["lags"])
    return {
        "idle": shares,
        "median": [median(each) for each in lags],
        "99th": [percentile(each, 0.99) for each in lags],
        "worst": [max(each) for each in lags],
    }
