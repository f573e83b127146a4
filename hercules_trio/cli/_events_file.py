"""`--events FILE`: writes each event of a request as a JSON line, as it happens.

A listener must not block, and the file may be a pipe whose reader is slow. A thread therefore does
the writing, so that no deadline depends on it.
"""

import os
import queue
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from .._util.errors import ConfigError
from .._util.secrets import redact
from ..events import Event, Listener
from ._console import json_line, say

# How long the command waits, once its request is over, for a reader that has fallen behind.
_CLOSING_SECONDS = 10.0


@contextmanager
def events_file(path: str | None, *, appends: bool) -> Iterator[Listener | None]:
    """Yield a listener that writes to `path`, or `None` if there is no path."""
    if path is None:
        yield None
        return
    descriptor, events = _opened(path, appends), queue.SimpleQueue[Event | None]()
    writer = threading.Thread(target=_write, args=(descriptor, events, path), daemon=True)
    writer.start()
    try:
        yield events.put
    finally:
        events.put(None)
        writer.join(_CLOSING_SECONDS)
        if writer.is_alive():
            say(f"warning: the last events are missing from {path}, whose reader is too slow")


def _opened(path: str, appends: bool) -> int:
    """Events have the whole conversation, so only its owner may read a new file."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        # A path such as /dev/stderr may lead to a log that is not ours to empty.
        status = os.fstat(descriptor)
        if (
            not appends
            and stat.S_ISREG(status.st_mode)
            and not os.path.samestat(status, os.fstat(2))
        ):
            os.ftruncate(descriptor, 0)
    except OSError as error:
        raise ConfigError(f"cannot write the events to {path}: {error.strerror}") from None
    return descriptor


def _write(descriptor: int, events: "queue.SimpleQueue[Event | None]", path: str) -> None:
    try:
        # The reader may close a pipe early, as `head` does.
        with suppress(BrokenPipeError), open(descriptor, "w", 1, "utf-8") as file:
            for event in iter(events.get, None):
                file.write(redact(json_line(msgspec.json.encode(event))))
    except OSError as error:
        say(f"warning: no more events are written to {path}: {error.strerror}")
