"""The tree of cancel scopes, which enforces deadlines and the limit on depth.

There is a scope for each run (`RunScope`), for each call of a tool, a policy or a handler
(`StepScope`), and for each `with` block of a `LoopContext` (`BlockScope`). Each wraps a
`trio.CancelScope`, and adds three things that Trio does not give us.

*Cancellation across nurseries.* Trio cancels only the tasks that a scope encloses. But a tool can
start a nested request in some long-lived nursery, or from another thread, and that request must
stop with the tool all the same. Each scope therefore registers with its parent when it is entered,
and a parent that stops or ends cancels its registered children itself.

*One grace period.* Work that is cancelled gets `grace_seconds` to clean up, under a shield.
Shielded clean-ups nest, so if each counted from its own start, a deep tree would overrun by many
grace periods. Instead every level is cancelled at once, and all count from the moment of the stop.
See `Scope.grace_deadline`.

*The reason for a stop.* Trio's `cancelled_caught` stays false if code overruns without reaching a
checkpoint, and nested scopes often have the same deadline. So we never ask Trio which scope fired.
Scopes record when they were stopped and when they ended, and callers compare those times with the
deadline.

The tree continues into child processes through environment variables. See `ProcessLimits`.
"""

from __future__ import annotations

import copy
import functools
import math
import os
import time
from collections.abc import Callable
from types import TracebackType
from typing import ClassVar, NamedTuple

import trio
from msgspec import Struct

from .._types.errors import ToolError
from .._types.limits import Limits, StopReason
from .._util.errors import ConfigError

DEADLINE_VARIABLE = "HERCULES_TRIO_DEADLINE"
DEPTH_VARIABLE = "HERCULES_TRIO_DEPTH"
MAX_DEPTH_VARIABLE = "HERCULES_TRIO_MAX_DEPTH"

NEVER = math.inf
# Cancelled work needs a few task switches to unwind, even if it has no clean-up to do. It gets this
# long when an overrun has already used up the grace period.
_MIN_UNWIND_SECONDS = 0.01


class Scope(Struct, eq=False, kw_only=True):
    """A node of the tree: a cancel scope with a deadline and a depth. Times are on Trio's clock."""

    # Whether the steps directly under it always run in tasks that its cancel scope encloses.
    encloses_steps: ClassVar[bool] = False

    parent: Scope | None
    stop: StopState
    # Reads Trio's clock. Unlike `trio.current_time`, this also works in a tool's thread.
    now: Callable[[], float]
    # The nearest timeout that was set, and when it began to count. `LoopContext` reports these.
    timeout: float
    start: float
    # The earliest deadline of this scope and of all its ancestors.
    deadline: float
    depth: int
    max_depth: int
    # A run or a call that starts here is normally one level deeper. This flag says that `depth`
    # already includes that level, as it does in a root and after `tick_recursion`.
    is_depth_counted: bool = False
    was_entered: bool = False
    # When the scope's children were told to stop, and when the scope itself was left.
    stopped_at: float = NEVER
    ended_at: float = NEVER

    _cancel_scope: trio.CancelScope | None = None
    # The registered children. A dict keeps them in order, so cancelling them is deterministic.
    _children: dict[Scope, None] | None = None
    # While `StepScope.drain` is waiting, the event to set when the last child has gone.
    _drained: trio.Event | None = None

    def is_in_this_trio_run(self) -> bool:
        """Whether the scope belongs to the calling `trio.run`. Each has a clock of its own."""
        return self.now == trio.lowlevel.current_clock().current_time

    def remaining_seconds(self) -> float:
        """The time until the deadline. A root that is not yet entered has its whole timeout."""
        return max(0.0, self.deadline - self.now()) if self.deadline != NEVER else self.timeout

    def next_depth(self) -> int:
        """The depth of a run or a call that starts here."""
        return self.depth if self.is_depth_counted else self.depth + 1

    def child_environment(self) -> dict[str, str]:
        """The environment variables that pass this scope's limits on to a child process."""
        return to_environment(self.remaining_seconds(), self.next_depth(), self.max_depth)

    def descends_from(self, other: Scope) -> bool:
        scope: Scope | None = self
        while scope is not None and scope is not other:
            scope = scope.parent
        return scope is other

    def has_ended(self) -> bool:
        return self.ended_at != NEVER

    def has_live_children(self) -> bool:
        """After `close`, whether work that was started in other tasks is still unwinding."""
        return bool(self._children)

    def flag(self) -> None:
        """Implement `request_cancellation`: running work finishes, but nothing new starts.

        This applies to the whole request. Any thread may call it.
        """
        self.stop.flagged = True

    def is_flagged(self) -> bool:
        stop = self.stop
        return stop.flagged or (stop.outer is not None and stop.outer.flagged)

    def grace_deadline(self) -> float:
        """The time by which a clean-up that starts now must end.

        It counts from the earliest stop and not from now, so that nested clean-ups share one grace
        period.
        """
        stopped_at = min(self.now(), self.deadline, self.stopped_at, self.stop.stopped_at)
        return stopped_at + self.stop.grace_seconds

    def for_step(self, deadline: float, depth: int) -> StepScope:
        """Make the child scope for one call of user code."""
        return StepScope(
            parent=self,
            stop=self.stop,
            now=self.now,
            timeout=self.timeout,
            start=self.start,
            deadline=deadline,
            depth=depth,
            max_depth=self.max_depth,
        )

    def for_block(self) -> BlockScope:
        """Make the child scope for a derived `LoopContext`. It starts with the same limits."""
        return BlockScope(
            parent=self,
            stop=self.stop,
            now=self.now,
            timeout=self.timeout,
            start=self.start,
            deadline=self.deadline,
            depth=self.depth,
            max_depth=self.max_depth,
            is_depth_counted=self.is_depth_counted,
        )

    def enter(self) -> None:
        self.was_entered = True
        # No ancestor may enclose this task, so the scope enforces the inherited deadline itself.
        self._cancel_scope = trio.CancelScope(deadline=self.deadline).__enter__()
        if self.parent is not None:
            self.parent.register_child(self)

    def exit(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        """Close the scope. Return whether `error` is its own cancellation, as `__exit__` does."""
        self.close()
        if self._cancel_scope is None:
            return False
        return bool(self._cancel_scope.__exit__(kind, error, traceback))

    def close(self) -> None:
        """End this scope, and cancel whatever still runs under it in other tasks."""
        self.ended_at = self.now()
        if self._children:
            self._cancel_children(self.ended_at)
        self._unregister_from_parent()

    def cancel(self, moment: float) -> None:
        """Cancel this scope and all its descendants. The grace period counts from `moment`."""
        if self._cancel_scope is not None:
            self._cancel_scope.cancel()
        self._cancel_children(moment)

    def register_child(self, child: Scope) -> None:
        """Cancel `child` when this scope stops or ends.

        If that has already happened, `child` is cancelled now. So a context that is entered after
        its tool call has ended can do no work.
        """
        if self._children is None:
            self._children = {}
        self._children[child] = None
        if (stopped_or_ended_at := min(self.stopped_at, self.ended_at)) != NEVER:
            child.cancel(stopped_or_ended_at)

    def unregister_child(self, child: Scope) -> None:
        """Forget a child that has ended. An ended scope may have been waiting for that."""
        if not self._children:
            return
        self._children.pop(child, None)
        if self._drained is not None and not self._children:
            self._drained.set()
        elif self.has_ended():
            self._unregister_from_parent()

    def _cancel_children(self, moment: float) -> None:
        # This reaches every level at once. If each level were cancelled only when the level above
        # had unwound, their clean-up times would add up.
        if self.stopped_at == NEVER:
            self.stopped_at = moment
            for child in self._children or ():
                child.cancel(moment)

    def _unregister_from_parent(self) -> None:
        # A `with` block cannot await the children that it has cancelled. Its scope therefore stays
        # registered until they have gone, and the step above it does the waiting.
        if self.parent is not None and not self._children:
            self.parent.unregister_child(self)


class StopState(Struct, eq=False, gc=False):
    """Whether and when a request was told to stop. All the scopes of the request share this."""

    grace_seconds: float
    # The state of the `LoopContext.initial` root around the request. Its flag counts here too.
    outer: StopState | None = None
    # Whether `request_cancellation` has been called.
    flagged: bool = False
    # When the request's outermost run was cancelled or ran out of time.
    stopped_at: float = NEVER


class RunScope(Scope, eq=False, kw_only=True):
    """The scope of one call of `handle`."""

    encloses_steps: ClassVar[bool] = True

    # Whether the deadline comes from an enclosing scope or process, and not from the run's own
    # timeout.
    inherits_deadline: bool
    # When tools are stopped, which leaves `wrap_up_seconds` for the model to write an answer.
    work_deadline: float
    # The `cancel_scope` argument of `handle`.
    callers_scope: trio.CancelScope | None
    # Whether the run's clock started before this scope was made, as it does for a stored run.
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
        """Work out a run's deadline and depth from its own limits and from whatever encloses it.

        Args:
            began_at: When the run's clock started, if it has already used some of its time.
            is_nested: Whether the run is part of another request. A run that is only inside a
                `LoopContext.initial` root has a `parent`, but is a request of its own.
        """
        now = trio.lowlevel.current_clock().current_time
        start = now() if began_at is None else began_at
        depth, max_depth, outer_deadline = 0, limits.max_recursion_depth, NEVER
        if parent is not None:
            depth, outer_deadline = parent.next_depth(), parent.deadline
            max_depth = min(parent.max_depth, depth + limits.max_recursion_depth)
        if parent is not None and is_nested:
            stop = parent.stop
        else:
            stop = StopState(grace_seconds, parent.stop if parent else None)
            if inherited := process_limits():
                depth += inherited.depth
                max_depth = min(max_depth + inherited.depth, inherited.max_depth)
                outer_deadline = min(outer_deadline, now() + inherited.deadline - time.time())

        deadline = work_deadline = min(outer_deadline, start + limits.timeout_seconds)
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
            inherits_deadline=deadline == outer_deadline,
            work_deadline=work_deadline,
            callers_scope=callers_scope,
            began_earlier=began_at is not None,
        )

    def use_cancel_scope(self, timer: trio.CancelScope) -> None:
        """Enter this scope, with `timer` as its Trio cancel scope.

        The loop opens `timer` itself, for the run's whole timeout, because it has to be outside the
        run's nursery in order to cancel the tools as well. Its deadline is moved if the run has
        less time. A stored run enters its scope again if its inbox keeps it from ending.
        """
        self._cancel_scope, self.was_entered, self.ended_at = timer, True, NEVER
        if self.parent is not None or self.inherits_deadline or self.began_earlier:
            timer.deadline = self.deadline
        if self.parent is not None:
            self.parent.register_child(self)
        if self.stopped_at != NEVER:
            timer.cancel()

    def propagate_stop(self, *, ends_request: bool) -> None:
        """Call this when Trio has cancelled the run, to cancel its work in other nurseries too.

        That starts the grace period. `ends_request` says that this is the outermost run.
        """
        now = self.now()
        self._cancel_children(now)
        if ends_request:
            self.stop.stopped_at = now

    def is_cancelled_on_purpose(self) -> bool:
        """Whether someone used `request_cancellation` or the run's `cancel_scope`.

        That finishes a stored run for good. After any other cancellation, such as Ctrl-C or the
        agent closing, the run can be resumed.
        """
        caller = self.callers_scope
        return self.is_flagged() or (caller is not None and caller.cancel_called)

    def interruption(self) -> StopReason | None:
        """The reason why the run must start nothing new, or `None` if it may carry on.

        A run that was cancelled before its deadline is `cancelled`, even if its clean-up takes it
        past the deadline.
        """
        if self.is_cancelled_on_purpose():
            return "cancelled"
        if self.now() < self.deadline:
            return None
        return "cancelled" if self.stopped_at < self.deadline else "timeout"


class StepScope(Scope, eq=False, kw_only=True):
    """The scope of one call of a tool, a policy or a handler."""

    def enter(self) -> None:
        # Most steps are tasks in their run's nursery, and have the run's deadline. The run's cancel
        # scope already stops those, so they save the cost of their own cancel scope and of
        # registering.
        parent = self.parent
        if parent is not None and parent.encloses_steps and self.deadline == parent.deadline:
            self.was_entered = True
        else:
            super().enter()

    def register_child(self, child: Scope) -> None:
        # `enter` may have skipped registering, but now a stop must pass through here to reach
        # `child`.
        if self._children is None and self.parent is not None and not self.has_ended():
            self.parent.register_child(self)
        super().register_child(child)

    async def drain(self) -> None:
        """Wait, under a shield and until the grace deadline, for the cancelled children to end."""
        self._drained = trio.Event()
        deadline = max(self.grace_deadline(), self.now() + _MIN_UNWIND_SECONDS)
        with trio.CancelScope(deadline=deadline, shield=True):
            await self._drained.wait()

    def _unregister_from_parent(self) -> None:
        # A step waits for its own children in `drain`, so its parent does not have to.
        if self.parent is not None:
            self.parent.unregister_child(self)


class BlockScope(Scope, eq=False, kw_only=True):
    """The scope of a `with` block in user code: a root, or a derived `LoopContext`."""

    # The block's own timeout. It is added to `deadline` only on entry, when it begins to count.
    _seconds: float = NEVER
    _is_outside_trio: bool = False

    @staticmethod
    def root(limits: Limits, grace_seconds: float) -> BlockScope:
        return BlockScope(
            parent=None,
            stop=StopState(grace_seconds),
            now=_not_started,
            timeout=limits.timeout_seconds,
            start=0.0,
            deadline=NEVER,
            depth=0,
            max_depth=limits.max_recursion_depth,
            is_depth_counted=True,
            _seconds=limits.timeout_seconds,
        )

    def for_block(self) -> BlockScope:
        # In `ctx.with_timeout(5).tick_recursion()`, only the last context is entered. So a scope
        # that has not been entered is copied, with its limits, and does not become a parent.
        return super().for_block() if self.was_entered else copy.copy(self)

    def limit_time(self, seconds: float) -> None:
        self.timeout = self._seconds = min(seconds, self._seconds)

    def descend(self) -> None:
        """Go one level deeper, or raise `ToolError` at the limit."""
        if self.depth >= self.max_depth:
            raise ToolError(f"the depth limit is reached (max_recursion_depth = {self.max_depth})")
        self.depth += 1
        self.is_depth_counted = True

    def enter(self) -> None:
        self._start_clock(trio.lowlevel.current_clock().current_time)
        super().enter()

    def enter_outside_trio(self, now: Callable[[], float]) -> None:
        """Enter the block from another thread.

        This changes only the block itself, which the Trio thread has not seen yet. It needs no
        lock, and does not wait for that thread.
        """
        self._start_clock(now)
        self.was_entered = self._is_outside_trio = True

    def end_outside_trio(self) -> float:
        """End the block, and return the time. The caller must have the Trio thread `cancel` it."""
        self.ended_at = self.now()
        return self.ended_at

    # Code outside Trio cannot always be stopped, and may never leave its block. No step may wait
    # for such a block, so it is registered with its parent only while it has children of its own.
    def register_child(self, child: Scope) -> None:
        if self._is_outside_trio and self.parent is not None:
            self.parent.register_child(self)
        super().register_child(child)

    def unregister_child(self, child: Scope) -> None:
        super().unregister_child(child)
        if self._is_outside_trio:
            self._unregister_from_parent()

    def _start_clock(self, now: Callable[[], float]) -> None:
        self.now = now
        if self._seconds != NEVER:
            self.start = now()
            self.deadline = min(self.deadline, self.start + self._seconds)


def _not_started() -> float:
    """The clock of a root before it is entered. A root can be made outside Trio, with no clock."""
    return 0.0


class ProcessLimits(NamedTuple):
    """The deadline and the depth that a process inherits from the tool call that started it.

    A tool may run another program that uses this library. Requests in that program obey these
    limits, so that recursion through subprocesses is bounded too.
    """

    # A Unix time and not a duration, so that the time that the process takes to start counts too.
    deadline: float
    depth: int
    max_depth: int


@functools.cache
def process_limits() -> ProcessLimits | None:
    """Read this process's inherited limits from the environment, if it has any.

    The result is cached. A worker process, which serves one call after another, clears the cache.
    """
    if not (deadline := os.environ.get(DEADLINE_VARIABLE)):
        return None
    try:
        limits = ProcessLimits(
            float(deadline), int(os.environ[DEPTH_VARIABLE]), int(os.environ[MAX_DEPTH_VARIABLE])
        )
        if math.isfinite(limits.deadline) and limits.depth >= 0 and limits.max_depth >= 0:
            return limits
    except (KeyError, ValueError):
        pass
    raise ConfigError(
        f"{DEADLINE_VARIABLE} must be a Unix time, set together with the whole numbers "
        f"{DEPTH_VARIABLE} and {MAX_DEPTH_VARIABLE}"
    )


def to_environment(seconds_left: float, depth: int, max_depth: int) -> dict[str, str]:
    deadline = time.time() + seconds_left
    return {
        DEADLINE_VARIABLE: f"{deadline:.6f}",
        DEPTH_VARIABLE: str(depth),
        MAX_DEPTH_VARIABLE: str(max_depth),
    }
