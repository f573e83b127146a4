"""The `http` section: the CPU, delay and memory of `serve --http`, beside the peers' servers."""

import asyncio
import importlib.util
from contextlib import ExitStack
from typing import NamedTuple

from ..http.load import Load
from ..http.protocols import AG_UI, AGNO_AG_UI, AGNO_RUNS, CHAT, RESPONSES, Messages, Protocol
from ..http.servers import served
from ..model_server import ModelServer, allow_many_sockets, model_server
from ..plan import Plan
from ..report import Section
from ..roster import AGNO_HTTP, OURS, PYDANTIC_AI_HTTP, BenchmarkError, Contestant
from ..serve_load import memory_mib
from ..spread import fastest_of, ratio
from ..worker.work import HTTP_CALLS
from .service import DELAYS, GAP_SECONDS, Samples, lateness, table_of, workload

_LEAST_LEAD, _MOST_MIB = 3, 300
_SLOW_GAP_SECONDS = 0.05
_MESSAGE_CHARS = 400
_COSTS = ("long", "short", "history")
_CROWD = ("peak MiB", "% of a core", "median ms late")


class _Row(NamedTuple):
    protocol: Protocol
    contestant: Contestant = OURS
    # The function of a peer's adapter that makes its application.
    factory: str = ""


_OURS = {
    f"{OURS.name}, Responses": _Row(RESPONSES),
    f"{OURS.name}, Chat Completions": _Row(CHAT),
    f"{OURS.name}, AG-UI": _Row(AG_UI),
}
_PEERS = {
    "agno, its own API": _Row(AGNO_RUNS, AGNO_HTTP, "stored_app"),
    "agno, AG-UI": _Row(AGNO_AG_UI, AGNO_HTTP, "stored_app"),
    "agno, its own API, no store": _Row(AGNO_RUNS, AGNO_HTTP, "app"),
    "agno, AG-UI, no store": _Row(AGNO_AG_UI, AGNO_HTTP, "app"),
    "pydantic-ai, AG-UI, no store": _Row(AG_UI, PYDANTIC_AI_HTTP, "app"),
}


class _Sizes(NamedTuple):
    rounds: int
    at_once: int
    deltas: int
    in_a_row: int
    messages: int
    streams: int
    slow_deltas: int


_FULL, _QUICK = _Sizes(5, 50, 200, 20, 200, 1000, 300), _Sizes(1, 5, 10, 1, 10, 10, 3)


def method(plan: Plan) -> str:
    sizes = plan.size(_FULL, _QUICK)
    return (
        "The first table is CPU milliseconds for a request, in all threads of the server's "
        f"process ({sizes.rounds} rounds). The *long* request makes "
        f"{workload(sizes.at_once, sizes.deltas)}. The target is that the fastest peer takes at "
        f"least {_LEAST_LEAD} times our CPU for it. The *short* request makes the same calls and "
        f"has a short answer. The *history* request makes no calls, and brings {sizes.messages} "
        f"earlier messages of {_MESSAGE_CHARS} characters. Those two are sent one at a time, "
        f"{sizes.in_a_row} in a round, and are not streamed, except in AG-UI, which always "
        "streams.\n\n"
        "The second table is the milliseconds from the model server's write of a delta of the long "
        "answer until the client has it. Deltas that arrive joined each count from their own "
        "write. *First delta* is the median over the requests, and the other columns cover all "
        "deltas.\n\n"
        f"In the third table a new server gets {sizes.streams:,} requests at once. Each makes the "
        f"same calls and then streams {sizes.slow_deltas} deltas, {_SLOW_GAP_SECONDS * 1000:g} ms "
        "apart, and every stream must have begun its text before the first one ends. *Peak* is "
        "the most resident memory that the process has had. The target is under "
        f"{_MOST_MIB} MiB."
    )


def measure(plan: Plan) -> Section:
    if importlib.util.find_spec("httptools") is None:
        raise BenchmarkError('the section http needs the extra `http`: pip install -e ".[http]"')
    sizes, rows = plan.size(_FULL, _QUICK), _OURS | (_PEERS if plan.peers else {})
    samples: Samples = {name: {} for name in rows}

    def record(name: str, figures: dict[str, float]) -> None:
        for figure, value in figures.items():
            samples[name].setdefault(figure, []).append(value)

    allow_many_sockets()
    with model_server() as model:
        with ExitStack() as stack:
            servers = {
                (contestant, factory): stack.enter_context(served(contestant, model.url, factory))
                for contestant, factory in dict.fromkeys(row[1:] for row in rows.values())
            }
            for name in plan.interleaved(rows, sizes.rounds, "requests"):
                load = Load(servers[rows[name][1:]], rows[name].protocol, model)
                record(name, asyncio.run(_requests(load, sizes)))
        # Starting a server is most of a quick run, which therefore tries only one protocol.
        for name in list(_OURS)[: plan.size(len(_OURS), 1)]:
            plan.progress(f"open streams, {name}")
            record(name, _crowd(rows[name].protocol, model, sizes))
    return summarise(plan, samples)


def _history(count: int) -> Messages:
    sentence = "The parcel left our warehouse on Monday, and should reach you within the week. "
    return [
        {
            "role": "assistant" if number % 2 else "user",
            "content": f"{number}. {sentence * 10}"[: _MESSAGE_CHARS - 1] + ".",
        }
        for number in range(count)
    ]


async def _requests(load: Load, sizes: _Sizes) -> dict[str, float]:
    figures = {"short": await load.turns(sizes.in_a_row, HTTP_CALLS, [])}
    if load.protocol.takes_history:
        figures["history"] = await load.turns(sizes.in_a_row, 0, _history(sizes.messages))
    burst = await load.streams(sizes.at_once, sizes.deltas, GAP_SECONDS)
    return figures | {"long": burst.cpu_ms} | lateness(load.model, burst.arrivals)


def _crowd(protocol: Protocol, model: ModelServer, sizes: _Sizes) -> dict[str, float]:
    with served(OURS, model.url) as server:
        load = Load(server, protocol, model)
        burst = asyncio.run(load.streams(sizes.streams, sizes.slow_deltas, _SLOW_GAP_SECONDS))
        peak = memory_mib(server.pid, "VmHWM")
    share = burst.cpu_ms * sizes.streams / 1000 / burst.seconds * 100
    figures = peak, share, lateness(model, burst.arrivals)["median"]
    return dict(zip(_CROWD, figures, strict=True)) | {"open": burst.open_at_once()}


def summarise(plan: Plan, samples: Samples) -> Section:
    streams = plan.size(_FULL, _QUICK).streams
    tables = [
        table_of(samples, ["CPU ms", "long, streamed", "short", "history"], _COSTS),
        table_of(samples, ["ms late", *DELAYS], DELAYS),
        table_of(samples, [f"{streams:,} open streams", *_CROWD], _CROWD),
    ]
    # A quick run's streams are too short to be sure of overlapping.
    failures = [
        f"{name}: only {row['open'][0]} of {streams} streams were open at once"
        for name, row in samples.items()
        if not plan.quick and row.get("open", [streams]) != [streams]
    ]
    notes = " ".join(_lead(samples, cost) for cost in _COSTS) if plan.peers else ""
    return Section("Serving over HTTP", method(plan), tables, samples, notes, failures)


def _lead(samples: Samples, cost: str) -> str:
    """Compare the cheapest of the peers' rows with each of ours."""
    peers = {name: row[cost] for name, row in samples.items() if name in _PEERS and cost in row}
    fastest = fastest_of(peers)
    leads = [
        f"{ratio(peers[fastest], samples[name][cost]).with_unit('times')} that of "
        f"{name.removeprefix(f'{OURS.name}, ')}"
        for name in _OURS
    ]
    return (
        f"For the {cost} request the fastest peer is *{fastest}*. Its CPU is "
        f"{', '.join(leads[:-1])} and {leads[-1]}."
    )
