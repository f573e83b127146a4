"""The `stored` section: the CPU and disk space that saving runs to SQLite costs.

It has three parts: a comparison with the peers that can save runs, the size and CPU of a long
conversation, and the speed of a store that holds many runs.
"""

import tempfile
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from ..plan import Plan
from ..processes import Worker, workers
from ..report import Section, Table, number
from ..roster import HARNESS, OURS_STORED, STORED_PEERS, BenchmarkError
from ..spread import fastest_of, ratio, spread

_CALLS, _LONG = 3, 300
_OURS = OURS_STORED.name
_FILLED_IN_ONE_JOB = 10_000
# This context window is full well before the first turn that is timed.
_WINDOW_TOKENS = 2000


class Variant(NamedTuple):
    """One table row: a contestant's process and the options for its adapter."""

    process: str
    options: dict[str, bool]
    # True if the variant blocks its event loop or connection, so it cannot run concurrently.
    blocks: bool = False


_VARIANTS = {
    _OURS: Variant(_OURS, {}),
    "langgraph, `AsyncSqliteSaver`": Variant("langgraph", {}),
    "langgraph, `SqliteSaver`": Variant("langgraph", {"blocking": True}, blocks=True),
    "pydantic-ai, DBOS": Variant("pydantic-ai", {}),
    "pydantic-ai, DBOS with WAL": Variant("pydantic-ai", {"wal": True}),
    "pydantic-ai-harness, `StepPersistence`": Variant(HARNESS.name, {}),
    "pydantic-ai-harness, on one connection": Variant(HARNESS.name, {"shared": True}, blocks=True),
}

# For each variant and level of concurrency, the result of each batch.
Batches = dict[str, dict[str, list[dict[str, Any]]]]


def _rounds(plan: Plan) -> dict[int, int]:
    """The number of rounds at each level of concurrency."""
    return plan.size({1: 5, 200: 3}, {1: 1, 20: 1})


def method(plan: Plan) -> str:
    (_, single), (many, bursts) = _rounds(plan).items()
    return (
        f"The first table is milliseconds for the loop benchmark's request with {_CALLS} tool "
        "calls, with each step committed to SQLite before the next starts. Single requests have "
        f"{single} rounds. With {many} at once, hercules-trio has {bursts} rounds and each peer "
        f"has one. The last column is the file size after one request with {_LONG} calls. The "
        "second table is wall-clock time in hercules-trio as its store grows."
    )


def measure(plan: Plan) -> Section:
    with workers([OURS_STORED, *(STORED_PEERS if plan.peers else ())]) as running:
        requests, request_data = _requests(plan, running)
        growth, conversation_data = _conversation(plan, running[_OURS])
        turns, turn_data = _turns(plan, running[_OURS])
        full, full_data = _full_store(plan, running[_OURS])
    data = {
        "requests": request_data,
        "conversation": conversation_data,
        "turns": turn_data,
        "full": full_data,
    }
    notes = [lead_over_langgraph(request_data["batches"])] if plan.peers else []
    notes += [growth, turns]
    return Section("Stored runs", method(plan), [requests, full], data, " ".join(notes))


def _requests(plan: Plan, running: dict[str, Worker]) -> tuple[Table, dict[str, Any]]:
    rounds, seconds = _rounds(plan), plan.size(0.3, 0.02)
    variants = {name: each for name, each in _VARIANTS.items() if each.process in running}
    batches: Batches = {name: {} for name in variants}
    for concurrency, count in rounds.items():
        for name in plan.interleaved(variants, count, f"{concurrency} at once"):
            process, options, blocks = variants[name]
            # A burst takes a peer many seconds, so each peer runs only one.
            if (
                concurrency == 1
                or name == _OURS
                or not (blocks or str(concurrency) in batches[name])
            ):
                batch = running[process].run(
                    "stored_requests",
                    calls=_CALLS,
                    concurrency=concurrency,
                    seconds=seconds,
                    **options,
                )
                batches[name].setdefault(str(concurrency), []).append(batch)
    # All variants of a runtime write the same data, so each runtime's size is measured once.
    sizes_by_process = {
        process: running[process].run("stored_bytes", calls=_LONG)
        for process in plan.interleaved(running, 1, f"{_LONG} rounds")
    }
    sizes = {name: sizes_by_process[each.process] for name, each in variants.items()}
    return requests_table(batches, sizes, max(rounds)), {"batches": batches, "bytes": sizes}


def requests_table(batches: Batches, sizes: dict[str, int], many: int) -> Table:
    def costs(name: str, concurrency: int, clock: str) -> list[float]:
        return [batch[clock] for batch in batches[name][str(concurrency)]]

    columns = {
        "CPU": (1, "cpu"),
        "wall clock": (1, "wall"),
        f"CPU, {many} at once": (many, "cpu"),
        f"wall clock, {many} at once": (many, "wall"),
    }
    rows = [
        [
            name,
            row["1"][0]["journal_mode"],
            *(
                str(spread(costs(name, n, clock))) if str(n) in row else ""
                for n, clock in columns.values()
            ),
            number(sizes[name] / 1e6),
        ]
        for name, row in batches.items()
    ]
    return Table(["ms", "journal", *columns, "MB"], rows)


def lead_over_langgraph(batches: Batches) -> str:
    costs = {name: [batch["cpu"] for batch in row["1"]] for name, row in batches.items()}
    savers = {name: each for name, each in costs.items() if name.startswith("langgraph")}
    lead = ratio(savers[fastest_of(savers)], costs[_OURS]).with_unit("times")
    return (
        f"For a single request, langgraph with the cheaper of its savers takes {lead} the CPU of "
        "hercules-trio."
    )


def _conversation(plan: Plan, ours: Worker) -> tuple[str, dict[str, Any]]:
    """Measure both halves of a conversation, to show whether its size grows linearly."""
    half = plan.size(200, 60)
    plan.progress(f"a conversation of {2 * half} requests")
    lengths = [0, half, 2 * half]
    empty, middle, end = ours.run("conversation", calls=_CALLS, lengths=lengths)
    notes = (
        f"In a conversation of {2 * half} requests joined by `after`, each request adds "
        f"{number((middle - empty) / half)} bytes in the first half and "
        f"{number((end - middle) / half)} in the second."
    )
    return notes, {"requests": lengths, "bytes": [empty, middle, end]}


def _turns(plan: Plan, ours: Worker) -> tuple[str, dict[str, list[float]]]:
    """Compare an early turn with a late one, when the model is sent as much in both.

    Only some turns make a summary, so each figure is the mean of the turns on both sides of it.
    """
    early, late, reach, rounds = plan.size((50, 500, 10, 3), (25, 40, 2, 1))
    costs: dict[str, list[float]] = {str(early): [], str(late): []}
    for _ in plan.interleaved([ours], rounds, f"a conversation of {late} turns"):
        seen = ours.run("turn_costs", calls=_CALLS, turns=late + reach, window=_WINDOW_TOKENS)
        if not any(turn < early - reach for turn in seen["summarized"]):
            raise BenchmarkError(f"the context window was not full before turn {early - reach}")
        for turn in (early, late):
            costs[str(turn)].append(mean(seen["cpu"][turn - 1 - reach : turn + reach]))
    first, last = costs.values()
    notes = (
        f"In such a conversation with a context window of {_WINDOW_TOKENS:,} tokens, turn {early} "
        f"takes {spread(first).with_unit('ms')} of CPU and turn {late} takes "
        f"{spread(last).with_unit('ms')}, which is {ratio(last, first).with_unit('times')} as "
        f"much. Each is the mean of the {2 * reach + 1} nearest turns, summaries included, in "
        f"{rounds} conversations."
    )
    return notes, costs


def _full_store(plan: Plan, ours: Worker) -> tuple[Table, dict[str, Any]]:
    few, many, paused, rounds = plan.size((1000, 100_000, 100, 10), (40, 200, 4, 2))
    listing, resuming = f"listing the {paused} paused runs", "resuming one"
    times: dict[str, dict[str, list[float]]] = {
        label: {str(few): [], str(many): []} for label in (listing, resuming)
    }
    with tempfile.TemporaryDirectory() as folder:
        paths = {runs: str(Path(folder, f"{runs}.db")) for runs in (few, many)}
        for runs, path in paths.items():
            _fill(plan, ours, path, runs=runs, paused=paused)
        for runs in plan.interleaved(paths, rounds, "listing"):
            batch = ours.run(
                "list_paused", path=paths[runs], expected=paused, repeats=paused // rounds
            )
            times[listing][str(runs)] += batch
        for runs in plan.interleaved(paths, rounds, "resuming"):
            batch = ours.run("resume_paused", path=paths[runs], runs=paused // rounds)
            times[resuming][str(runs)] += batch
    table = Table(
        ["ms", f"among {few:,} runs", f"among {many:,} runs"],
        [[label, *(str(spread(each)) for each in row.values())] for label, row in times.items()],
    )
    return table, times


def _fill(plan: Plan, ours: Worker, path: str, *, runs: int, paused: int) -> None:
    """Fill the store in several jobs, because each job has a time limit."""
    jobs = max(1, runs // _FILLED_IN_ONE_JOB)
    for job in range(jobs):
        plan.progress(f"filling a store, {job * runs // jobs:,} of {runs:,} runs")
        ours.run("fill", path=path, runs=runs // jobs, paused=paused // jobs)
    if (found := ours.run("count_runs", path=path)) != runs:
        raise BenchmarkError(f"the store lists {found:,} runs, and {runs:,} were made")
