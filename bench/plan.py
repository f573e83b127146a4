"""What one run was asked to do."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from .roster import Contestant

T = TypeVar("T")


class Plan(NamedTuple):
    peers: tuple[Contestant, ...]
    quick: bool
    soak: bool
    progress: Callable[[str], None]

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def interleaved(self, entrants: Iterable[T], rounds: int, what: str) -> Iterator[T]:
        """Each entrant once in each round, and each round led by the next one."""
        order = list(entrants)
        for number in range(rounds):
            self.progress(f"{what}, round {number + 1} of {rounds}")
            first = number % len(order)
            yield from order[first:] + order[:first]
