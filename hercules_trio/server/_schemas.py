"""Checks a client's JSON Schemas off the event loop, and only once.

A check takes from a millisecond to seconds, and clients send the same schemas with every request.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec
import trio

_CACHED_BYTES = 4 * 2**20
_CACHED_ITEMS = 2048

GivenT = TypeVar("GivenT")
MadeT = TypeVar("MadeT")


class Checked(Generic[GivenT, MadeT]):
    """What `make` gave for the values that were used last."""

    def __init__(self, make: Callable[[GivenT], MadeT]) -> None:
        self._make = make
        self._cache: OrderedDict[bytes, MadeT] = OrderedDict()
        self._cached_bytes = 0
        self._lock = trio.Lock()

    async def get(self, given: GivenT) -> MadeT:
        """Raises what `make` raises. Cancellation leaves its thread to finish unheeded."""
        key = msgspec.json.encode(given)
        if key not in self._cache:
            async with self._lock:
                if key not in self._cache:
                    made = await trio.to_thread.run_sync(
                        self._make, given, abandon_on_cancel=True, limiter=trio.CapacityLimiter(1)
                    )
                    self._remember(key, made)
        self._cache.move_to_end(key)
        return self._cache[key]

    def _remember(self, key: bytes, made: MadeT) -> None:
        self._cached_bytes += len(key)
        while self._cache and (
            self._cached_bytes > _CACHED_BYTES or len(self._cache) >= _CACHED_ITEMS
        ):
            self._cached_bytes -= len(self._cache.popitem(last=False)[0])
        self._cache[key] = made
