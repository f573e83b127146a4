"""The working tree's CPU for a request and its import time, beside those of the last release."""

import compileall
import shutil
import tempfile
from pathlib import Path
from typing import Any

from .. import release
from ..plan import Plan
from ..processes import workers
from ..report import Section, Table
from ..roster import FEATURES, ROOT, BenchmarkError, Contestant
from ..spread import ratio, spread
from .imports import milliseconds

OLD, NEW = f"release {release.COMMIT}", "working tree"
SHAPES: dict[str, dict[str, Any]] = {
    "a direct answer, µs": {"calls": 0},
    "3 calls, µs": {"calls": 3},
    "3 calls in a sub-agent, µs": {"calls": 3, "nested": True},
    "3 calls with a listener, µs": {"calls": 3, "heard": True},
}
_IMPORT = "import, ms"
_MOST = 1.1

# For each measure, each side's samples in the order of the rounds.
Samples = dict[str, dict[str, list[float]]]


def measure(plan: Plan) -> Section:
    pairs, rounds, seconds, imports = plan.size((8, 10, 0.03, 40), (1, 1, 0.01, 1))
    samples: Samples = {label: {OLD: [], NEW: []} for label in (*SHAPES, _IMPORT)}
    with tempfile.TemporaryDirectory() as folder:
        sides = _prepare(Path(folder))
        # A process keeps the luck of its memory layout for life, so one pair is not enough.
        for pair in range(pairs):
            with workers(sides) as running:
                for side in sides:
                    _check_source(side, running[side.name].run("package_file"))
                for label, shape in SHAPES.items():
                    for name in plan.interleaved(running, rounds, f"pair {pair + 1}, {label}"):
                        cost = running[name].run("shaped", seconds=seconds, **shape)
                        samples[label][name].append(cost)
        for side in plan.interleaved(sides, imports, "fresh interpreters"):
            samples[_IMPORT][side.name].append(milliseconds(side))
    method = (
        f"CPU microseconds for a request to an in-process model, in {pairs * rounds} batches of "
        f"{seconds} s over {pairs} pairs of processes, and wall-clock milliseconds for the import, "
        f"in {imports} fresh interpreters."
    )
    return summarise(samples, method)


def _prepare(folder: Path) -> list[Contestant]:
    """Copy and compile both packages, so that neither gains from its disk or its cached files."""
    old, new = folder / "old", folder / "new"
    with tempfile.TemporaryDirectory() as exported:
        release.export(Path(exported))
        for tree, copy in ((Path(exported), old), (ROOT, new)):
            caches = shutil.ignore_patterns("__pycache__")
            shutil.copytree(tree / "hercules_trio", copy / "hercules_trio", ignore=caches)
    compileall.compile_dir(folder, quiet=1)
    return [FEATURES._replace(name=OLD, source=old), FEATURES._replace(name=NEW, source=new)]


def _check_source(side: Contestant, package_file: str) -> None:
    if Path(package_file).parent.parent != side.source:
        raise BenchmarkError(f"{side.name} imported {package_file}, which is not its own copy")


def summarise(samples: Samples, method: str) -> Section:
    rows, targets = [], []
    for label, costs in samples.items():
        change = ratio(costs[NEW], costs[OLD])
        rows.append([label, str(spread(costs[OLD])), str(spread(costs[NEW]))])
        targets.append(change.target(f"{label.split(',')[0]}, over the release", _MOST, "times"))
    table = Table(["", OLD, NEW], rows)
    return Section("Beside the last release", method, [table], targets, samples)
