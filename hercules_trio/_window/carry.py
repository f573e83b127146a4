"""Takes a view from the end of one request to the start of the next."""

import zlib
from collections.abc import Sequence
from itertools import islice

from .._data.messages import Message
from .._data.secrets import redact
from .._data.view import LastView, View
from .sizes import BYTES_PER_TOKEN, estimate_of


def last_view(messages: Sequence[Message], view: View, tokens: int, counted: int) -> LastView:
    return LastView(view, tokens, counted, _checksum(messages, view, counted))


def carried(last: LastView, history: Sequence[Message], window: int | None) -> LastView | None:
    """`last`, unless the history has been edited, or surely fits today's window whole."""
    view = last.view
    positions = view.start, view.pinned or 0, view.stubbed, view.detached
    is_sound = 0 <= min(positions) <= max(positions) <= view.end <= last.messages <= len(history)
    if not (is_sound and 0 <= view.summarized <= len(history) and view.pinned != len(history)):
        return None
    if last.checksum != _checksum(history, view, last.messages):
        return None
    return None if view.end and window and BYTES_PER_TOKEN * estimate_of(history) < window else last


def _checksum(messages: Sequence[Message], view: View, counted: int) -> int:
    """A summary must not bring back what a caller has taken out of the history."""
    checksum = 0
    for message in islice(messages, max(counted, view.summarized + bool(view.offset))):
        checksum = zlib.crc32(f"{message.role} {redact(message.content)}".encode(), checksum)
    return checksum
