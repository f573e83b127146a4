"""Where a run's deadline and depth come from, and why it was stopped."""

from __future__ import annotations

import time
from typing import ClassVar

import trio

from .._data.limits import Limits, StopReason
from .inherited import process_limits
from .scope import NEVER, Scope, StopState


class RunScope(Scope, eq=False, kw_only=True):
    """The scope of one call of `handle`."""

    encloses_steps: ClassVar[bool] = True

    # Whether the deadline is that of a context or a process around the run.
    inherits_deadline: bool
    # When the wrap-up time begins, and tools are stopped.
    work_deadline: float
    # The scope that the caller of `handle` may cancel.
    callers_scope: trio.CancelScope | None
    # Whether its time began to count before this scope was made.
    began_earlier: bool

    @staticmethod
    def under(
        parent: Scope | None,
        limits: Limits,
        *,
        began_at: float | None,
        grace_seconds: float,
        is_nested: bool,
        callers_scope: trio.CancelScope | None,
    ) -> RunScope:
        """`began_at` is for a stored run, which may have had some of its time already."""
        now = trio.lowlevel.current_clock().current_time
        start = now() if began_at is None else began_at
        depth, max_depth, due = 0, limits.max_recursion_depth, NEVER
        if parent is not None:
            depth, due = parent.next_depth(), parent.deadline
            max_depth = min(parent.max_depth, depth + limits.max_recursion_depth)
        if parent is not None and is_nested:
            stop = parent.stop
        else:
            stop = StopState(grace_seconds, parent.stop if parent else None)
            if inherited := process_limits():
                depth += inherited.depth
                max_depth = min(max_depth + inherited.depth, inherited.max_depth)
                due = min(due, now() + inherited.deadline - time.time())

        deadline = work_deadline = min(due, start + limits.timeout_seconds)
        if limits.wrap_up_seconds and deadline > start:
            work_deadline -= min(limits.wrap_up_seconds, (deadline - start) / 2)
        return RunScope(
            parent=parent,
            stop=stop,
            now=now,
            timeout=limits.timeout_seconds,
            start=start,
            deadline=deadline,
            depth=depth,
            max_depth=max_depth,
            inherits_deadline=deadline == due,
            work_deadline=work_deadline,
            callers_scope=callers_scope,
            began_earlier=began_at is not None,
        )

    def take_over(self, timer: trio.CancelScope) -> None:
        """Use the run's `move_on_after`, which was opened for the whole timeout, as this scope."""
        self._cancel_scope, self.was_entered = timer, True
        if self.parent is not None or self.inherits_deadline or self.began_earlier:
            timer.deadline = self.deadline
        if self.parent is not None:
            self.parent.adopt(self)
        if self.stopped_at != NEVER:
            timer.cancel()

    def pass_stop_on(self, *, ends_request: bool) -> None:
        """Trio has stopped the run. Tell the work in other nurseries, and start the grace."""
        now = self.now()
        self._cancel_adopted(now)
        if ends_request:
            self.stop.stopped_at = now

    def is_called_off(self) -> bool:
        """Whether the run was cancelled on purpose, and not just caught up in a wider stop."""
        caller = self.callers_scope
        return self.is_flagged() or (caller is not None and caller.cancel_called)

    def interruption(self) -> StopReason | None:
        """Why nothing new may start, if that is so. A cancellation is never called a timeout."""
        if self.is_called_off():
            return "cancelled"
        if self.now() < self.deadline:
            return None
        return "cancelled" if self.stopped_at < self.deadline else "timeout"
