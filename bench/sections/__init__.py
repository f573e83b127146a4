"""The parts of the benchmark, in the order in which they run."""

from collections.abc import Callable

from ..plan import Plan
from ..report import Section
from . import bounds, costs, deadlines, http, imports, loop, memory, release, serve, stored

SECTIONS: dict[str, Callable[[Plan], Section]] = {
    "bounds": bounds.measure,
    "loop": loop.measure,
    "http": http.measure,
    "memory": memory.measure,
    "import": imports.measure,
    "deadlines": deadlines.measure,
    "costs": costs.measure,
    "serve": serve.measure,
    "stored": stored.measure,
}
# These need git history, so they run only when they are named.
ON_REQUEST: dict[str, Callable[[Plan], Section]] = {"release": release.measure}
