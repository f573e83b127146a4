"""The `service` section: the CPU for a request as a service makes it, and how late its text is.

The README's headline and its chart are drawn from these samples.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

from ..model_server import ModelServer, model_server
from ..plan import Plan
from ..processes import Worker, workers
from ..report import Section, Table, percentile
from ..roster import OURS, OURS_AIO
from ..spread import Spread, fastest_of, ratio, spread
from ..worker.work import HTTP_CALLS, spoken_deltas

_WAYS = (
    OURS_AIO,
    OURS._replace(name=f"{OURS.name}, sync", module="hercules_sync"),
    OURS._replace(name=f"{OURS.name}, Trio", module="hercules_service"),
    OURS._replace(name=f"{OURS.name}, serve", module="hercules_serve"),
)
AIO, AIO_STORED = OURS_AIO.name, f"{OURS_AIO.name}, stored"
GAP_SECONDS = 0.01
# A peer that takes this many times the CPU of the fastest peer streams in the first round only.
_FAR_BEHIND = 1.5
_COSTS = ("long", "whole", "streamed")
DELAYS = ("first delta", "median", "99th percentile", "worst")

# For each row, the samples of each figure in the order of the rounds. The figures are the CPU for
# the `long` answer, the CPU for the short answer `whole` and `streamed`, and those of `DELAYS`.
Samples = dict[str, dict[str, list[float]]]


class _Sizes(NamedTuple):
    at_once: int
    deltas: int
    long_rounds: int
    short_rounds: int
    short_seconds: float


_FULL, _QUICK = _Sizes(50, 200, 5, 7, 0.1), _Sizes(5, 10, 1, 1, 0.01)


def workload(at_once: int = _FULL.at_once, deltas: int = _FULL.deltas) -> str:
    return (
        f"{HTTP_CALLS} tool calls over loopback HTTP and then streams an answer of {deltas} "
        f"deltas, {GAP_SECONDS * 1000:g} ms apart, with {at_once} requests at once"
    )


def method(plan: Plan) -> str:
    sizes = plan.size(_FULL, _QUICK)
    return (
        "The first table is CPU milliseconds for a request, in all threads of the process that "
        f"runs the agent. The *long* request makes {workload(sizes.at_once, sizes.deltas)} "
        f"({sizes.long_rounds} rounds). "
        f"A peer that takes over {_FAR_BEHIND:g} times the CPU of the fastest peer runs only the "
        "first round. The *short* request makes the same calls and gets its answer in one piece, "
        f"one request at a time ({sizes.short_rounds} rounds). Its caller either waits for the "
        "whole answer or streams it. *Stored* adds an SQLite store and an account.\n\n"
        "The second table is the milliseconds from the model server's write of a delta of the long "
        "answer until the caller has it. Deltas that arrive joined each count from their own "
        "write. *First delta* is the median over the requests, and the other columns cover all "
        "deltas."
    )


def measure(plan: Plan) -> Section:
    sizes = plan.size(_FULL, _QUICK)
    rows: dict[str, tuple[str, dict[str, bool]]] = {}
    for way in _WAYS:
        rows[way.name] = way.name, {}
        rows[f"{way.name}, stored"] = way.name, {"stored": True}
    rows |= {peer.name: (peer.name, {}) for peer in plan.peers}
    samples: Samples = {name: {} for name in rows}

    def record(name: str, figures: dict[str, float]) -> None:
        for figure, value in figures.items():
            samples[name].setdefault(figure, []).append(value)

    with model_server() as server, workers([*_WAYS, *plan.peers]) as running:
        for name in plan.interleaved(rows, sizes.short_rounds, "short answers"):
            process, options = rows[name]
            settings = {"url": server.url, "seconds": sizes.short_seconds, **options}
            record(name, running[process].run("short_cpu", **settings))
        streaming = [name for name in rows if "streamed" in samples[name]]
        for name in plan.interleaved(streaming, sizes.long_rounds, "long answers"):
            if not _is_far_behind(name, samples):
                process, options = rows[name]
                record(name, _long_answers(running[process], server, sizes, options))
    return summarise(plan, samples)


def _long_answers(
    worker: Worker, server: ModelServer, sizes: _Sizes, options: dict[str, bool]
) -> dict[str, float]:
    burst = worker.run(
        "streamed_cpu",
        url=server.url,
        at_once=sizes.at_once,
        deltas=sizes.deltas,
        gap=GAP_SECONDS,
        **options,
    )
    return {"long": burst["cpu"], **lateness(server, burst["arrivals"])}


def lateness(server: ModelServer, arrivals: Mapping[str, Any]) -> dict[str, float]:
    """The figures of `DELAYS`, from the arrivals of the answer to each prompt."""
    written = server.take_write_times()
    each = [list(delays(written[prompt], got)) for prompt, got in arrivals.items()]
    every = [delay for request in each for delay in request]
    late = median(first for first, *_ in each), median(every), percentile(every, 0.99), max(every)
    return dict(zip(DELAYS, late, strict=True))


def delays(written: Sequence[float], arrivals: Iterable[Sequence[Any]]) -> Iterator[float]:
    """The milliseconds from each delta's write until the caller had its last character.

    `time.monotonic` is one clock for all processes, so the two sides' times can be compared.
    """
    pieces, missing, arrived = iter(arrivals), 0, 0.0
    for when, delta in zip(written, spoken_deltas(len(written)), strict=True):
        missing += len(delta)
        while missing > 0:
            arrived, characters = next(pieces)
            missing -= characters
        yield (arrived - when) * 1000


def _peers(samples: Samples) -> Samples:
    return {name: row for name, row in samples.items() if not name.startswith(OURS.name)}


def _is_far_behind(name: str, samples: Samples) -> bool:
    first = {peer: row["long"][0] for peer, row in _peers(samples).items() if "long" in row}
    return name in first and first[name] > _FAR_BEHIND * min(first.values())


def long_costs(samples: Samples) -> dict[str, list[float]]:
    return {name: row["long"] for name, row in samples.items() if "long" in row}


def short_costs(samples: Samples) -> dict[str, list[float]]:
    """The samples of `handle` for hercules-trio, and of its cheaper way for each peer."""
    costs = {name: row["whole"] for name, row in samples.items()}
    for name, row in _peers(samples).items():
        costs[name] = min(row["whole"], row.get("streamed", row["whole"]), key=median)
    return costs


def long_lead(samples: Samples) -> tuple[str, Spread, Spread]:
    """The fastest peer, and its CPU as a multiple of `aio.Agent`'s without and with a store."""
    ours, stored = samples[AIO]["long"], samples[AIO_STORED]["long"]
    peers = long_costs(_peers(samples))
    fastest = fastest_of({name: costs for name, costs in peers.items() if len(costs) == len(ours)})
    return fastest, ratio(peers[fastest], ours), ratio(peers[fastest], stored)


def table_of(samples: Samples, header: Sequence[str], figures: Sequence[str]) -> Table:
    """A row for each contestant that has any of these figures."""
    rows = [
        [name, *(str(spread(row[it])) if it in row else "" for it in figures)]
        for name, row in samples.items()
        if not row.keys().isdisjoint(figures)
    ]
    return Table(list(header), rows)


def summarise(plan: Plan, samples: Samples) -> Section:
    header = ["CPU ms", "long, streamed", "short, whole", "short, streamed"]
    costs = table_of(samples, header, _COSTS)
    late = table_of(samples, ["ms late", *DELAYS], DELAYS)
    notes = _ratios(samples) if _peers(samples) else ""
    return Section("In a service", method(plan), [costs, late], samples, notes)


def _ratios(samples: Samples) -> str:
    fastest, lead, stored_lead = long_lead(samples)
    short = short_costs(_peers(samples))
    fastest_short = fastest_of(short)
    whole, streamed = (ratio(short[fastest_short], samples[AIO][it]) for it in _COSTS[1:])
    return (
        f"For the long request the fastest peer, {fastest}, takes {lead.with_unit('times')} the "
        f"CPU of `aio.Agent.stream`. It takes {stored_lead.with_unit('times')} as much when only "
        "hercules-trio has a store and an account. For the short request the fastest peer, "
        f"{fastest_short}, takes {whole.with_unit('times')} the CPU of `aio.Agent.handle` and "
        f"{streamed.with_unit('times')} that of `aio.Agent.stream`, in whichever of its two ways "
        "is cheaper."
    )
