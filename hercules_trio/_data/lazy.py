"""Reads a value that is given lazily, and may be endless."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

_MOST_ITEMS = 100_000


def listed(items: Iterable[Any]) -> list[Any]:
    found = list(islice(items, _MOST_ITEMS + 1))
    return found if len(found) <= _MOST_ITEMS else [*found[:-1], "[and more]"]
