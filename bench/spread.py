"""How a timed figure is given: the median of its samples, with their range."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from .report import Target, number


class Spread(NamedTuple):
    median: float
    least: float
    most: float

    def __str__(self) -> str:
        if self.least == self.most:
            return number(self.median)
        return f"{number(self.median)} ({number(self.least)} to {number(self.most)})"

    def with_unit(self, unit: str) -> str:
        median, *rest = str(self).split(" ", 1)
        return " ".join([median, unit, *rest])

    def target(self, measure: str, limit: float, unit: str, *, at_least: bool = False) -> Target:
        """The median is judged, and the range is shown beside it."""
        return Target(measure, self.median, limit, unit, at_least, range=(self.least, self.most))


def spread(samples: Iterable[float]) -> Spread:
    ordered = sorted(samples)
    return Spread(statistics.median(ordered), ordered[0], ordered[-1])


def ratio(over: Iterable[float], under: Iterable[float]) -> Spread:
    """Round by round, so that a change in the machine's load falls on both sides."""
    return spread(top / bottom for top, bottom in zip(over, under, strict=True))


def cheapest(samples: Mapping[str, Sequence[float]]) -> str:
    """The name with the lowest median."""
    return min(samples, key=lambda name: statistics.median(samples[name]))


def difference(of: Iterable[float], less: Iterable[float]) -> Spread:
    """Round by round, as a ratio is."""
    return spread(first - second for first, second in zip(of, less, strict=True))
