"""The benchmark sections, in the order in which they run.

Each module has `measure(plan)`, which returns a `Section`, and `method(plan)`, which returns the
text that explains the figures in the terminal and in docs/benchmarks.md. Work that is wrong raises
`BenchmarkError` at once. A broken guarantee is listed in `Section.failures`, so that the table
still shows what happened.
"""

from collections.abc import Callable

from ..plan import Plan
from ..report import Section
from ..roster import (
    AGNO_HTTP,
    DURABLE_PEERS,
    HARNESS,
    HARNESS_SCRIPTS,
    PEERS,
    PYDANTIC_AI_HTTP,
    STORED_PEERS,
    Contestant,
)
from . import (
    aio,
    batch,
    bounds,
    cap,
    chaos,
    console,
    conversations,
    costs,
    deadlines,
    fleet,
    http,
    imports,
    loop,
    memory,
    release,
    scripts,
    serve,
    service,
    stalls,
    stored,
    workspace,
)

SECTIONS: dict[str, Callable[[Plan], Section]] = {
    "service": service.measure,
    "bounds": bounds.measure,
    "loop": loop.measure,
    "memory": memory.measure,
    "import": imports.measure,
    "deadlines": deadlines.measure,
    "stalls": stalls.measure,
    "costs": costs.measure,
    "serve": serve.measure,
    "stored": stored.measure,
    "conversations": conversations.measure,
    "http": http.measure,
    "console": console.measure,
    "workspace": workspace.measure,
    "scripts": scripts.measure,
    "batch": batch.measure,
    "cap": cap.measure,
    "asyncio": aio.measure,
}
# These sections have their own markers in docs/benchmarks.md, so each can be published alone. The
# values are the peers that the section measures.
SEPARATE: dict[str, tuple[Contestant, ...]] = {
    "service": PEERS,
    "stored": STORED_PEERS,
    "conversations": (),
    "http": (AGNO_HTTP, PYDANTIC_AI_HTTP),
    "console": (),
    "workspace": (),
    "scripts": (HARNESS_SCRIPTS,),
    "batch": (),
    "cap": (HARNESS,),
    "stalls": (),
    "asyncio": (),
    "fleet": (),
    "chaos": (),
}
# These sections need git history or servers, so they run only when they are named.
ON_REQUEST: dict[str, Callable[[Plan], Section]] = {
    "release": release.measure,
    "fleet": fleet.measure,
    "chaos": chaos.measure,
}


def whole_run(*, quick: bool) -> list[str]:
    """The sections that run by default. Four take minutes at full size, and are left out."""
    slow = ("batch", "console", "conversations", "http")
    return [name for name in SECTIONS if quick or name not in slow]


def peers_of(sections: list[str]) -> tuple[Contestant, ...]:
    """The peers that must be installed to run these sections."""
    own = SEPARATE | {"bounds": (*PEERS, *DURABLE_PEERS, HARNESS_SCRIPTS), "release": ()}
    return tuple(dict.fromkeys(peer for name in sections for peer in own.get(name, PEERS)))
