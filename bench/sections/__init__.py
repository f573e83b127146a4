"""The parts of the benchmark, in the order in which they run."""

from collections.abc import Callable

from ..plan import Plan
from ..report import Section
from ..roster import DURABLE_PEERS, HARNESS, PEERS, PYDANTIC_AI, STORED_PEERS, Contestant
from . import (
    aio,
    batch,
    bounds,
    cap,
    chaos,
    context,
    costs,
    deadlines,
    fleet,
    http,
    imports,
    loop,
    memory,
    reading,
    release,
    serve,
    stalls,
    stored,
)

SECTIONS: dict[str, Callable[[Plan], Section]] = {
    "bounds": bounds.measure,
    "loop": loop.measure,
    "http": http.measure,
    "memory": memory.measure,
    "import": imports.measure,
    "deadlines": deadlines.measure,
    "stalls": stalls.measure,
    "costs": costs.measure,
    "serve": serve.measure,
    "stored": stored.measure,
    "batch": batch.measure,
    "cap": cap.measure,
    "context": context.measure,
    "asyncio": aio.measure,
}
# These have markers of their own in the manual, so that each can be measured and published alone.
# Each has its own peers too.
SEPARATE: dict[str, tuple[Contestant, ...]] = {
    "stored": STORED_PEERS,
    "batch": (),
    "cap": (HARNESS,),
    "stalls": (),
    "context": (),
    "asyncio": (PYDANTIC_AI,),
    "release": (),
    "reading": (),
    "fleet": (),
    "chaos": (),
}
# These need git history, the local model or servers, so they run only when they are named.
ON_REQUEST: dict[str, Callable[[Plan], Section]] = {
    "release": release.measure,
    "reading": reading.measure,
    "fleet": fleet.measure,
    "chaos": chaos.measure,
}


def whole_run(*, quick: bool) -> list[str]:
    """At full size `batch` takes minutes and compares with nobody, so it must then be named."""
    return [name for name in SECTIONS if quick or name != "batch"]


def peers_of(sections: list[str]) -> tuple[Contestant, ...]:
    """Those whose environments the sections need."""
    own = SEPARATE | {"bounds": (*PEERS, *DURABLE_PEERS)}
    return tuple(dict.fromkeys(peer for name in sections for peer in own.get(name, PEERS)))
