"""The `batch` command on a small file and a large one: its memory, and its time for a row."""

import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from ..model_server import ModelServer, model_server
from ..plan import Plan
from ..processes import environment
from ..report import Section, Table, Target, number
from ..roster import BenchmarkError
from ..serve_load import memory_mib

_PROMPT = "Classify: {text}"
_SAMPLE_SECONDS = 0.02
_AGAIN = ", again"


class Cost(NamedTuple):
    rows: int
    peak_mib: float
    cpu_seconds: float
    seconds: float
    # The machine's, over the last minute.
    load: float


def measure(plan: Plan) -> Section:
    few, many = plan.size((10_000, 100_000), (20, 100))
    first, again = {}, {}
    with model_server() as model:
        for rows in (few, many):
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                write_input(folder / "rows.csv", rows)
                plan.progress(f"{rows:,} rows")
                first[rows] = _attempt(folder, model, rows, calls_due=rows)
                plan.progress(f"{rows:,} rows{_AGAIN}")
                again[rows] = _attempt(folder, model, rows, calls_due=0)
    return compare({"": (first[few], first[many]), _AGAIN: (again[few], again[many])})


def compare(costs: dict[str, tuple[Cost, Cost]]) -> Section:
    """`costs` has those of the small file and the large one, for each kind of attempt."""
    rows = [
        [
            f"{cost.rows:,} rows{kind}",
            number(cost.peak_mib),
            number(cost.seconds),
            number(cost.cpu_seconds / cost.rows * 1000),
            number(cost.seconds / cost.rows * 1000),
        ]
        for kind, pair in costs.items()
        for cost in pair
    ]
    header = ["", "peak MiB", "seconds", "CPU ms for a row", "wall-clock ms for a row"]
    small, large = costs[""]
    span = f"from {small.rows:,} rows to {large.rows:,}"
    peak = max(cost.peak_mib for pair in costs.values() for cost in pair)
    growth = max(more.peak_mib - less.peak_mib for less, more in costs.values())
    # Time that is linear gives 1, and quadratic as much as the files differ in size.
    slowdown = (large.cpu_seconds / large.rows) / (small.cpu_seconds / small.rows)
    targets = [
        Target("peak memory", peak, 150, "MiB", timed=False),
        Target(f"growth of peak memory, {span}", growth, 10, "MiB"),
        Target(f"CPU for a row, {span}", slowdown, 1.2, "times"),
    ]
    loads = [cost.load for pair in costs.values() for cost in pair]
    method = (
        "One run each of `hercules-trio batch`, with default settings and a new store, from a CSV "
        "file to JSON lines. The loopback model answers at once. *Again* is the same command after "
        "it has finished. Times are of the whole process, start-up included, and its peak memory "
        f"is read every {_SAMPLE_SECONDS * 1000:g} ms. Every record is checked against its row, "
        "and the model must count one call for each row, and none again. The machine's load "
        f"average was {min(loads):.1f} to {max(loads):.1f} as the runs ended, their own included."
    )
    data = {f"{c.rows}{kind}": c._asdict() for kind, pair in costs.items() for c in pair}
    return Section("Batches", method, [Table(header, rows)], targets, data)


def _text(row: int) -> str:
    return f'Order {row} came {row % 30} days late, and the "new" café table had a scratch. ' * 3


def write_input(path: Path, rows: int) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text"])
        writer.writerows([f"{row:07}", _text(row)] for row in range(rows))


def record_due(row: int) -> dict[str, str]:
    """The model echoes, so each answer shows what was asked."""
    return {"id": f"{row:07}", "stop_reason": "answered", "answer": _PROMPT.format(text=_text(row))}


def check_output(path: Path, rows: int) -> None:
    with path.open("rb") as file:
        for row, line in zip_longest(range(rows), file):
            if row is None or line is None:
                raise BenchmarkError(f"the output does not have {rows:,} records")
            record = json.loads(line)
            if not record_due(row).items() <= record.items():
                raise BenchmarkError(f"row {row + 1} has the wrong record: {record}")


def _attempt(folder: Path, model: ModelServer, rows: int, *, calls_due: int) -> Cost:
    out, log = folder / "answers.jsonl", folder / "log"
    out.unlink(missing_ok=True)
    command = [sys.executable, "-m", "hercules_trio", "batch", "rows.csv", "--out", out.name]
    command += ["--prompt", _PROMPT, "--store", "runs.db"]
    command += ["--base-url", model.url, "--model", "bench"]
    settings = environment() | {"TMPDIR": str(folder)}
    start, peak = time.monotonic(), 0.0
    with (
        log.open("wb") as errors,
        subprocess.Popen(command, stderr=errors, cwd=folder, env=settings) as process,
    ):
        try:
            # The peak that `wait4` gives would include this process's, from before the `exec`.
            while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
                with suppress(IndexError):  # It is just ending.
                    peak = memory_mib(process.pid, "VmHWM")
                time.sleep(_SAMPLE_SECONDS)
        except BaseException:
            process.kill()
            raise
    seconds, (_, status, usage) = time.monotonic() - start, ended
    if status:
        raise BenchmarkError(f"batch failed: {log.read_text(errors='replace')[-2000:]}")
    check_output(out, rows)
    if (calls := model.take_bill()["calls"]) != calls_due:
        raise BenchmarkError(f"batch made {calls:,} model calls, and {calls_due:,} were due")
    return Cost(rows, peak, usage.ru_utime + usage.ru_stime, seconds, os.getloadavg()[0])
