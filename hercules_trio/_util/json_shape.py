"""Compares JSON data, and measures the depth and the values of a JSON text without decoding it.

The time and memory that decoding takes depend on the number of values more than on the number of
bytes, and decoding cannot be interrupted. 16 MiB of `[],` would delay every deadline by a second
and take 400 MiB. JSON from clients, models and MCP servers is therefore measured first.
"""

from array import array
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import msgspec

MAX_DEPTH = 256
MAX_VALUES = 500_000

# A text is measured in slices. Other threads can run between them, and we can stop early.
_SLICE = 2**16
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
# Read as signed bytes, an opening bracket becomes +1 and a closing bracket -1.
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")

sorted_json = msgspec.json.Encoder(order="sorted").encode


def is_same_json(one: Any, other: Any) -> bool:
    """Compare JSON data. Unlike `==`, this distinguishes `true` from 1."""
    return sorted_json(one) == sorted_json(other)


def exceeded_limit(text: bytes) -> str | None:
    """Describe the limit that `text` exceeds, as the end of a sentence, or return `None`."""
    if len(text) <= _SLICE and text.count(b"[") + text.count(b"{") <= MAX_DEPTH:
        return None
    for shape in _measure(text):
        if shape.deepest > MAX_DEPTH:
            return f"is nested more than {MAX_DEPTH} levels deep"
        if shape.values > MAX_VALUES:
            return f"has more than {MAX_VALUES} JSON values"
    return None


def has_more_values(text: bytes | str, most: int) -> bool:
    """Whether `text` has more than `most` values."""
    return len(text) > most and any(shape.values > most for shape in _measure(text))


class Shape:
    """Measures a text that arrives in pieces. The text need not be valid JSON.

    `depth` is the number of brackets that are open now, and `deepest` the most that have been.
    """

    def __init__(self) -> None:
        self.depth = self.deepest = 0
        self._begun = self._ended = self._quotes = 0
        self._escape = b""

    @property
    def values(self) -> int:
        """Roughly how many values there are.

        In valid JSON, each value follows an opening bracket or a comma. Broken text can have more
        closing brackets or strings than that, and the repair of such text is just as costly.
        """
        return max(self._begun, self._ended, self._quotes // 4)

    def add(self, piece: bytes | str) -> None:
        data = self._escape + (piece.encode(errors="replace") if isinstance(piece, str) else piece)
        # With escaped quotes removed, each remaining quote starts or ends a string.
        if b"\\" in data and b'"' in data:
            data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
        # An odd number of backslashes at the end escapes the start of the next piece.
        self._escape = b"\\" * ((len(data) - len(data.rstrip(b"\\"))) % 2)
        is_in_string = self._quotes % 2
        if is_in_string and b'"' not in data:
            return
        parts = data.translate(None, _NOT_STRUCTURE).split(b'"')
        self._quotes += len(parts) - 1
        # Every second part lies outside the strings.
        marks = b"".join(parts[is_in_string::2])
        ended = marks.count(b"]") + marks.count(b"}")
        self._begun += len(marks) - ended
        self._ended += ended
        steps = array("b", marks.translate(_DEPTH_STEPS, b","))
        depths = list(accumulate(steps, initial=self.depth))
        self.depth, self.deepest = depths[-1], max(self.deepest, max(depths))


def _measure(text: bytes | str) -> Iterator[Shape]:
    """Yield the shape so far after each slice of `text`."""
    shape = Shape()
    for start in range(0, len(text), _SLICE):
        shape.add(text[start : start + _SLICE])
        yield shape
