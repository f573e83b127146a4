"""A lock or a limiter that all the agents of one `trio.run` share."""

from collections.abc import Callable
from typing import Generic, TypeVar

import trio

T = TypeVar("T")


class PerRun(Generic[T]):
    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._made = trio.lowlevel.RunVar[T | None]("hercules_trio", default=None)

    def get(self) -> T:
        if (made := self._made.get()) is None:
            self._made.set(made := self._make())
        return made
