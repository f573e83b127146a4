"""A run's results as plain data: what is printed, saved as JSON and published."""

import math
from collections.abc import Sequence
from typing import Any

from msgspec import Struct


class Table(Struct):
    header: list[str]
    rows: list[list[str]]
    numeric: bool = True


class Target(Struct):
    measure: str
    value: int | float
    limit: float
    unit: str
    at_least: bool = False
    # It depends on the machine and on the size of the run, so a quick run does not judge it.
    timed: bool = True
    met: bool | None = None
    # Of the samples, where the value is their median.
    range: tuple[float, float] | None = None

    def judge(self, *, quick: bool) -> None:
        holds = self.value >= self.limit if self.at_least else self.value <= self.limit
        self.met = None if quick and self.timed else holds

    def cells(self) -> list[str]:
        bound = "at least" if self.at_least else "at most"
        verdict = {True: "met", False: "MISSED", None: "not judged"}[self.met]
        limit = f"{self.limit:g}" if round(self.limit, 1) == self.limit else number(self.limit)
        value = f"{number(self.value)} {self.unit}".strip()
        if self.range and self.range[0] != self.range[1]:
            value += f" ({number(self.range[0])} to {number(self.range[1])})"
        return [self.measure, value, f"{bound} {limit} {self.unit}".strip(), verdict]


class Section(Struct):
    title: str
    method: str
    tables: list[Table]
    targets: list[Target]
    # The samples behind the tables.
    data: dict[str, Any]

    def all_tables(self) -> list[Table]:
        rows = [target.cells() for target in self.targets]
        verdicts = Table(["target", "measured", "limit", "verdict"], rows, numeric=False)
        return [*self.tables, verdicts] if rows else self.tables


class Report(Struct):
    command: str
    date: str
    machine: str
    versions: list[str]
    quick: bool
    sections: dict[str, Section]
    seconds: float = 0.0

    def missed(self) -> list[Target]:
        every = (target for section in self.sections.values() for target in section.targets)
        return [target for target in every if target.met is False]

    def samples(self, section: str, column: str) -> dict[str, list[float]]:
        """Each contestant's batches, in one column of `loop` or `http`."""
        return {name: row[column] for name, row in self.sections[section].data.items()}

    def provenance(self) -> str:
        return (
            f"Measured on {self.date} by `{self.command}`, in {self.seconds:.0f} s, on "
            f"{self.machine}. Versions: {', '.join(self.versions)}."
        )


def number(value: float) -> str:
    """Three significant digits, or a whole number."""
    if isinstance(value, int) or not value or abs(value) >= 99.95:
        return f"{value:,.0f}"
    rounded = float(f"{value:.3g}")  # It may have reached the next power of ten.
    return f"{value:.{min(3, 2 - math.floor(math.log10(abs(rounded))))}f}"


def percentile(samples: Sequence[float], share: float) -> float:
    """By nearest rank, so it is always one of the samples."""
    return sorted(samples)[math.ceil(share * len(samples)) - 1]
