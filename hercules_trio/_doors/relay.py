"""Passes a request's events from the Trio thread to its caller."""

from functools import partial
from typing import Any

from .._agent.stream import Backlog, Witness
from .._bridge.errand import Caller
from .._data.errors import is_failure
from .._data.log import logger
from ..events import Event, Listener


class Relay(Witness[Any]):
    """The core's listener, for the user's listener and for a stream's backlog."""

    def __init__(self, caller: Caller, listener: Listener | None, backlog: Backlog | None) -> None:
        self._caller, self._backlog = caller, backlog
        # Tracing makes each span current in the task that does the work, so it cannot hear later.
        is_inline = getattr(listener, "is_inline", None) is True
        self._inline = listener if is_inline else None
        self._listener = None if is_inline else listener
        self._has_failed = False

    def __call__(self, event: Event) -> None:
        if self._listener is not None or self._backlog is not None:
            self._caller.post(partial(self._deliver, event))
        if self._inline is not None:
            self._inline(event)

    def _deliver(self, event: Event) -> None:
        if self._backlog is not None:
            self._backlog.add(event)
        try:
            if self._listener is not None:
                self._listener(event)
        except BaseException as error:
            if not is_failure(error):
                raise
            if not self._has_failed:
                self._has_failed = True
                logger.exception("an event listener failed; the request goes on")
