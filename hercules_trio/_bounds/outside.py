"""A context's `with` block in code that runs outside Trio: an asyncio task or a plain thread."""

import sys
import weakref
from contextlib import suppress
from functools import partial
from typing import Any

from .._bridge.trio_thread import CLOCK, trio_thread
from .place import Place
from .scope import NEVER, BlockScope


class OutsideBlock:
    """Binds the requests that are made inside it, as a block under Trio does.

    Its deadline also ends the block of an asyncio task. Nothing can interrupt a plain thread.
    """

    def __init__(self, place: Place) -> None:
        scope = place.scope
        assert isinstance(scope, BlockScope), "every other scope is entered by the runtime"
        if scope.parent is not None and scope.parent.now != CLOCK.current_time:
            raise RuntimeError("the context of a Trio agent's request is entered only under Trio")
        self._place, self._scope = place, scope
        self._timer: Any = None
        # The task that the deadline has cancelled, and how many cancellations it had before.
        self._cancelled: Any = None
        self._cancellations_before = 0

    def enter(self) -> None:
        scope = self._scope
        scope.enter_outside_trio(CLOCK.current_time)
        self._place.make_current()
        trio_thread.post(self._note_depth)
        # A deadline from above is enforced there, by cancelling the whole call.
        is_own = scope.deadline < (scope.parent.deadline if scope.parent else NEVER)
        if is_own and (task := _asyncio_task()) is not None:
            self._cancellations_before = task.cancelling()
            # A task keeps the generator that it ran, which could then never be collected.
            fire = partial(self._fire, weakref.ref(task))
            self._timer = task.get_loop().call_later(scope.remaining_seconds(), fire)

    def leave(self, error: BaseException | None) -> bool:
        """Gives whether `error` is the block's own cancellation, which ends here."""
        scope = self._scope
        trio_thread.post(partial(scope.cancel, scope.end_outside_trio()))
        if self._timer is not None:
            self._timer.cancel()
        # A generator may be closed by another task, where the place was never the current one.
        with suppress(ValueError):
            self._place.make_former()
        if self._cancelled is None or self._cancelled.uncancel() > self._cancellations_before:
            return False
        return isinstance(error, sys.modules["asyncio"].CancelledError)

    def _fire(self, reference: weakref.ref[Any]) -> None:
        if (task := reference()) is not None and task.cancel():
            self._cancelled = task

    def _note_depth(self) -> None:
        step = self._scope.parent
        while isinstance(step, BlockScope):
            step = step.parent
        if step is not None and not step.has_ended():
            self._place.host.reach(self._scope.depth)


def _asyncio_task() -> Any:
    try:
        return sys.modules["asyncio"].current_task()
    except (KeyError, RuntimeError):
        return None
