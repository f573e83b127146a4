"""What a store costs: CPU beside the peers that have one, bytes, and time as it fills."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from ..plan import Plan
from ..processes import Worker, workers
from ..report import Section, Table, Target, number
from ..roster import HARNESS, OURS_STORED, STORED_PEERS, BenchmarkError
from ..spread import cheapest, ratio, spread

_CALLS, _LONG = 3, 300
_OURS = OURS_STORED.name
_FILLED_IN_ONE_JOB = 10_000


class Entrant(NamedTuple):
    process: str
    options: dict[str, bool]
    # It holds up its event loop or its connection, so it has no figure for many at once.
    blocks: bool = False


_ENTRANTS = {
    _OURS: Entrant(_OURS, {}),
    "langgraph, `AsyncSqliteSaver`": Entrant("langgraph", {}),
    "langgraph, `SqliteSaver`": Entrant("langgraph", {"blocking": True}, blocks=True),
    "pydantic-ai, DBOS": Entrant("pydantic-ai", {}),
    "pydantic-ai, DBOS with WAL": Entrant("pydantic-ai", {"wal": True}),
    "pydantic-ai-harness, `StepPersistence`": Entrant(HARNESS.name, {}),
    "pydantic-ai-harness, on one connection": Entrant(HARNESS.name, {"shared": True}, blocks=True),
}

# For each entrant and number of lanes, what each batch gave.
Batches = dict[str, dict[str, list[dict[str, Any]]]]


class Part(NamedTuple):
    method: str
    table: Table
    targets: list[Target]
    data: dict[str, Any]


def measure(plan: Plan) -> Section:
    with workers([OURS_STORED, *(STORED_PEERS if plan.peers else ())]) as running:
        parts = {
            "requests": _requests(plan, running),
            "conversation": _conversation(plan, running[_OURS]),
            "full": _full_store(plan, running[_OURS]),
        }
    return Section(
        "Stored runs",
        " ".join(part.method for part in parts.values()),
        [part.table for part in parts.values()],
        [target for part in parts.values() for target in part.targets],
        {name: part.data for name, part in parts.items()},
    )


def _requests(plan: Plan, running: dict[str, Worker]) -> Part:
    many, seconds = plan.size((200, 0.3), (20, 0.02))
    rounds = {1: plan.size(5, 1), many: plan.size(3, 1)}
    entrants = {name: each for name, each in _ENTRANTS.items() if each.process in running}
    batches: Batches = {name: {} for name in entrants}
    for lanes, count in rounds.items():
        for name in plan.interleaved(entrants, count, f"{lanes} at once"):
            process, options, blocks = entrants[name]
            # A burst takes a peer many seconds, and no target depends on it.
            if lanes == 1 or name == _OURS or not (blocks or str(lanes) in batches[name]):
                batch = running[process].run(
                    "stored_requests", calls=_CALLS, lanes=lanes, seconds=seconds, **options
                )
                batches[name].setdefault(str(lanes), []).append(batch)
    # A runtime's ways differ in how they write, and not in what.
    weighed = {
        process: running[process].run("stored_bytes", calls=_LONG)
        for process in plan.interleaved(running, 1, f"{_LONG} rounds")
    }
    sizes = {name: weighed[each.process] for name, each in entrants.items()}
    method = (
        f"The first table is in milliseconds for a request with {_CALLS} tool calls, with every "
        "step committed to an SQLite file. CPU is that of the whole process. One at a time, there "
        f"are {rounds[1]} rounds of {seconds} s batches. For {many} at once we have "
        f"{rounds[many]} bursts, and a peer has one."
    )
    return compare(batches, sizes, many, method)


def compare(batches: Batches, sizes: dict[str, int], many: int, method: str) -> Part:
    def costs(name: str, lanes: int, clock: str) -> list[float]:
        return [batch[clock] for batch in batches[name][str(lanes)]]

    columns = {
        "CPU": (1, "cpu"),
        "wall clock": (1, "wall"),
        f"CPU, {many} at once": (many, "cpu"),
        f"wall clock, {many} at once": (many, "wall"),
    }
    rows = [
        [
            name,
            f"{row['1'][0]['journal_mode']}, {row['1'][0]['synchronous']}",
            *(
                str(spread(costs(name, n, clock))) if str(n) in row else ""
                for n, clock in columns.values()
            ),
            number(sizes[name] / 1e6),
        ]
        for name, row in batches.items()
    ]
    header = ["ms", "journal, `synchronous`", *columns, f"MB for {_LONG} rounds"]
    targets = []
    for peer in STORED_PEERS:
        ways = [name for name in batches if _ENTRANTS[name].process == peer.name]
        if cpu := {name: costs(name, 1, "cpu") for name in ways}:
            lead = ratio(cpu[cheapest(cpu)], costs(_OURS, 1, "cpu"))
            label = f"CPU one at a time, {peer.name} at its cheapest over ours"
            targets.append(lead.target(label, 8, "times", at_least=True))
    targets.append(Target(f"a store of {_LONG} rounds", sizes[_OURS] / 1e6, 0.3, "MB", timed=False))
    return Part(method, Table(header, rows), targets, {"batches": batches, "bytes": sizes})


def _conversation(plan: Plan, ours: Worker) -> Part:
    half = plan.size(200, 60)
    plan.progress(f"a conversation of {2 * half} requests")
    lengths = [0, half, 2 * half]
    empty, middle, end = ours.run("conversation", calls=_CALLS, lengths=lengths)
    first, second = middle - empty, end - middle
    table = Table(
        ["a conversation", f"requests 1 to {half}", f"requests {half + 1} to {2 * half}"],
        [["bytes that each adds", number(first / half), number(second / half)]],
    )
    # Linear growth gives 1, within a page or two. Saving the history with each request gives 3.
    label = "a conversation's bytes, the second half over the first"
    target = Target(label, second / first, 1.2, "times", timed=False)
    method = "The second is for such requests when each continues the last by `after`."
    return Part(method, table, [target], {"requests": lengths, "bytes": [empty, middle, end]})


def _full_store(plan: Plan, ours: Worker) -> Part:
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
            batch = ours.run("list_paused", path=paths[runs], due=paused, repeats=paused // rounds)
            times[listing][str(runs)] += batch
        for runs in plan.interleaved(paths, rounds, "resuming"):
            batch = ours.run("resume_paused", path=paths[runs], runs=paused // rounds)
            times[resuming][str(runs)] += batch
    table = Table(
        ["ms", f"among {few:,} runs", f"among {many:,} runs"],
        [[label, *(str(spread(each)) for each in row.values())] for label, row in times.items()],
    )
    targets = [
        ratio(row[str(many)], row[str(few)]).target(
            f"{label}, among {many:,} over {few:,}", 2, "times"
        )
        for label, row in times.items()
    ]
    method = f"The third is in wall-clock milliseconds, {paused} times each in {rounds} rounds."
    return Part(method, table, targets, times)


def _fill(plan: Plan, ours: Worker, path: str, *, runs: int, paused: int) -> None:
    """In several jobs, since one job's time is limited."""
    jobs = max(1, runs // _FILLED_IN_ONE_JOB)
    for job in range(jobs):
        plan.progress(f"filling a store, {job * runs // jobs:,} of {runs:,} runs")
        ours.run("fill", path=path, runs=runs // jobs, paused=paused // jobs)
    if (found := ours.run("census", path=path)) != runs:
        raise BenchmarkError(f"the store lists {found:,} runs, and {runs:,} were made")
