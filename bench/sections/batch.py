"""The `batch` section: memory and time of `hercules-trio batch` on a small and a large file."""

import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import product, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from ..model_server import ModelServer, model_server
from ..plan import Plan
from ..processes import environment
from ..report import Section, Table, number
from ..roster import BenchmarkError
from ..serve_load import memory_mib

_PROMPT = "Classify: {text}"
_SAMPLE_SECONDS = 0.02
_FILES = {"workbook": ("rows.xlsx", "answers.xlsx"), "CSV": ("rows.csv", "answers.jsonl")}


class Cost(NamedTuple):
    rows: int
    peak_mib: float
    cpu_seconds: float
    seconds: float
    # The machine's one-minute load average when the command ended.
    load: float


def method(plan: Plan) -> str:
    return (
        "One run of `hercules-trio batch` for each line, with default settings, a new store and a "
        "loopback model that answers at once. CSV is written as JSON lines, and a workbook as a "
        "workbook. Times include start-up. *Again* repeats the finished command, which must make "
        "no model calls. The targets are linear time, under 500 MiB, and 1.15 ms of CPU for a row."
    )


def measure(plan: Plan) -> Section:
    costs: dict[str, list[Cost]] = {}
    with model_server() as model:
        for (kind, files), rows in product(_FILES.items(), plan.size((10_000, 100_000), (20,))):
            with tempfile.TemporaryDirectory() as name:
                source, out = (Path(name, it) for it in files)
                write_input(source, rows)
                for label, calls in ((kind, rows), (f"{kind}, again", 0)):
                    plan.progress(f"{rows:,} rows, {label}")
                    cost = _attempt(source, out, model, rows, expected_calls=calls)
                    costs.setdefault(label, []).append(cost)
    return _summarise(plan, costs)


def _summarise(plan: Plan, costs: dict[str, list[Cost]]) -> Section:
    rows = [
        [
            f"{cost.rows:,} rows, {kind}",
            number(cost.peak_mib),
            number(cost.seconds),
            number(cost.cpu_seconds / cost.rows * 1000),
        ]
        for kind, pair in costs.items()
        for cost in pair
    ]
    header = ["", "peak MiB", "seconds", "CPU ms per row"]
    loads = [cost.load for pair in costs.values() for cost in pair]
    notes = f"The load average was {min(loads):.1f} to {max(loads):.1f}."
    data = {f"{c.rows}, {kind}": c._asdict() for kind, pair in costs.items() for c in pair}
    return Section("Batches", method(plan), [Table(header, rows)], data, notes)


def _text(row: int) -> str:
    return f'Order {row} came {row % 30} days late, and the "new" café table had a scratch. ' * 3


def write_input(path: Path, rows: int) -> None:
    table = [["id", "text"], *([f"{row:07}", _text(row)] for row in range(rows))]
    if path.suffix == ".csv":
        with path.open("w", encoding="utf-8", newline="") as file:
            return csv.writer(file).writerows(table)
    import xlsxwriter

    # Like a spreadsheet, this puts the texts in a table that all the sheets share.
    with xlsxwriter.Workbook(path) as workbook:
        sheet = workbook.add_worksheet()
        for line, cells in enumerate(table):
            sheet.write_row(line, 0, cells)


def expected_record(row: int) -> dict[str, str]:
    """The model echoes its prompt, so an answer shows which row it belongs to."""
    return {"id": f"{row:07}", "stop_reason": "answered", "answer": _PROMPT.format(text=_text(row))}


def _records(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        if path.suffix != ".xlsx":
            yield from map(json.loads, file)
            return
        import openpyxl

        rows = openpyxl.load_workbook(file, read_only=True).active.values
        header = next(rows)
        yield from (dict(zip(header, cells, strict=True)) for cells in rows)


def check_output(path: Path, rows: int) -> None:
    for row, record in zip_longest(range(rows), _records(path)):
        if row is None or record is None:
            raise BenchmarkError(f"the output does not have {rows:,} records")
        if not expected_record(row).items() <= record.items():
            raise BenchmarkError(f"row {row + 1} has the wrong record: {record}")


def _attempt(
    source: Path, out: Path, model: ModelServer, rows: int, *, expected_calls: int
) -> Cost:
    folder, log = out.parent, out.with_name("log")
    out.unlink(missing_ok=True)
    command = [sys.executable, "-m", "hercules_trio", "batch", source.name, "--out", out.name]
    command += ["--prompt", _PROMPT, "--store", "runs.db"]
    command += ["--base-url", model.url, "--model", "bench"]
    settings = environment() | {"TMPDIR": str(folder)}
    start, peak = time.monotonic(), 0.0
    with (
        log.open("wb") as errors,
        subprocess.Popen(command, stderr=errors, cwd=folder, env=settings) as process,
    ):
        try:
            # Poll /proc for the peak memory. The peak that `wait4` reports would include the
            # parent's memory from before the `exec`.
            while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
                with suppress(IndexError):  # An exiting process reports no memory.
                    peak = memory_mib(process.pid, "VmHWM")
                time.sleep(_SAMPLE_SECONDS)
        except BaseException:
            process.kill()
            raise
    seconds, (_, status, usage) = time.monotonic() - start, ended
    if status:
        raise BenchmarkError(f"batch failed: {log.read_text(errors='replace')[-2000:]}")
    check_output(out, rows)
    if (calls := model.take_bill()["calls"]) != expected_calls:
        raise BenchmarkError(
            f"batch made {calls:,} model calls, and {expected_calls:,} were expected"
        )
    return Cost(rows, peak, usage.ru_utime + usage.ru_stime, seconds, os.getloadavg()[0])
