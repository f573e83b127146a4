"""The results of a benchmark run as plain data, which can be printed, saved and published."""

import math
from collections.abc import Sequence
from typing import Any

from msgspec import Struct


class Table(Struct):
    header: list[str]
    rows: list[list[str]]
    numeric: bool = True


class Section(Struct):
    """The results of one benchmark. All text is Markdown."""

    title: str
    # How the figures were measured. It is shown above the tables.
    method: str
    tables: list[Table]
    # The samples behind the tables.
    data: dict[str, Any]
    # Figures that are derived from the samples, such as ratios. They are shown below the tables.
    notes: str = ""
    # The correctness checks that hercules-trio failed. Any entry makes the exit status 1.
    failures: list[str] = []


class Report(Struct):
    command: str
    date: str
    machine: str
    versions: list[str]
    quick: bool
    sections: dict[str, Section]
    seconds: float = 0.0

    def failures(self) -> list[str]:
        sections = self.sections.items()
        return [f"{name}: {failure}" for name, section in sections for failure in section.failures]

    def provenance(self, *, versions: bool = True) -> str:
        text = f"Measured on {self.date} by `{self.command}`, on {self.machine}."
        return f"{text} Versions: {', '.join(self.versions)}." if versions else text


def number(value: float) -> str:
    """Format with three significant digits, or as a whole number from 100 upwards."""
    if isinstance(value, int) or not value or abs(value) >= 99.95:
        return f"{value:,.0f}"
    rounded = float(f"{value:.3g}")  # Rounding can reach the next power of ten.
    return f"{value:.{min(3, 2 - math.floor(math.log10(abs(rounded))))}f}"


def percentile(samples: Sequence[float], share: float) -> float:
    """The nearest-rank percentile, which is always one of the samples."""
    return sorted(samples)[math.ceil(share * len(samples)) - 1]
