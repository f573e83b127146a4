"""Measures a JSON text before it is decoded.

Decoding costs time and memory by the value, not by the byte, and cannot be interrupted: 16 MiB of
`[],` would hold every deadline up for a second and take 400 MiB.
"""

from array import array
from collections.abc import Iterator
from itertools import accumulate

MAX_DEPTH = 256
MAX_VALUES = 500_000

# Other threads run between slices.
_SLICE_BYTES = 2**16
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def excess(text: bytes) -> str | None:
    """Which limit `text` is over, if any. It need not be valid JSON."""
    if len(text) <= _SLICE_BYTES and text.count(b"[") + text.count(b"{") <= MAX_DEPTH:
        return None
    depth = values = 0
    for marks in _structure(text):
        values += len(marks) - marks.count(b"]") - marks.count(b"}")
        depths = list(accumulate(array("b", marks.translate(_DEPTH_STEPS, b",")), initial=depth))
        depth = depths[-1]
        if max(depths) > MAX_DEPTH:
            return f"is nested more than {MAX_DEPTH} levels deep"
        if values > MAX_VALUES:
            return f"has more than {MAX_VALUES} JSON values"
    return None


def _structure(text: bytes) -> Iterator[bytes]:
    """The brackets and commas that are outside strings, a slice at a time."""
    in_string, escape = 0, b""
    for start in range(0, len(text), _SLICE_BYTES):
        piece = escape + text[start : start + _SLICE_BYTES]
        piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.translate(None, _NOT_STRUCTURE).split(b'"')
        yield b"".join(parts[in_string::2])
        in_string = (in_string + len(parts) - 1) % 2
