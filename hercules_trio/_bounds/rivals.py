"""What a root knows of the requests that compete for its tokens and cost."""

from collections import Counter

from msgspec import Struct, field

from .room import Crowd, usual_after


class Rivals(Struct, eq=False):
    # The calls that are waiting or in flight, by the request that each belongs to.
    _calls: Counter[object] = field(default_factory=Counter)
    _count: int = 0
    _usual: float | None = None

    def add(self, request: object) -> None:
        self._calls[request] += 1
        self._count += 1

    def remove(self, request: object, output_tokens: int | None) -> None:
        self._calls[request] -= 1
        self._count -= 1
        if not self._calls[request]:
            del self._calls[request]
        if output_tokens is not None:
            self._usual = usual_after(self._usual, output_tokens)

    def crowd(self, waiting: int) -> Crowd | None:
        """The sub-agents of one request are no crowd: they wait for each other."""
        if len(self._calls) < 2:
            return None
        return Crowd(waiting, self._count - waiting, self._usual)
