"""The simulation's own record of what ran, and of the limits that the manual puts on it.

The actors write to this record when they are really called, and the `check_*` modules compare it
with what the runtime does. Nothing here reads the runtime's state, so a fault in the runtime's
bookkeeping cannot hide itself.

All the simulations use `Oracle`. The tree of `Frame`s, with its `Budget`s and `Call`s, belongs to
the "requests" simulation.
"""

import math
from collections import Counter
from typing import NamedTuple

import trio

from tests.simulation.cases import GRACE

EPSILON = 1e-9
# The limits on what model calls may spend. The checks call each of them a meter.
METERS = ("max_total_tokens", "max_cost_usd")
DEFAULTS = {
    "max_iterations": 3,
    "timeout_seconds": 120,
    "max_recursion_depth": 2,
    "max_tool_calls": 32,
    "max_total_tokens": None,
    "max_cost_usd": None,
    "max_repeated_calls": 5,
    "wrap_up_seconds": 0,
}


class Moment(NamedTuple):
    """A point in the case. `order` tells apart moments that have the same time."""

    order: int
    time: float
    # The time minus all overruns. Two moments have the same instant if no task could have slept
    # between them.
    instant: float


class Oracle:
    """Collects the failed checks and the trace of one case."""

    def __init__(self, clock):
        self.clock, self.now = clock, clock.current_time
        self.faults, self.trace, self.overruns = [], [], []
        # The tools, approvals, model calls and runs that have begun and not ended.
        self.live = set()
        # When each frame that is no longer live ended.
        self.left_at = {}
        # Counts the situations that the case reached, so that the tests can check their coverage.
        self.reached = Counter()
        self._order = self._overrun_seconds = 0

    def moment(self):
        self._order += 1
        return Moment(self._order, self.now(), self.now() - self._overrun_seconds)

    def note(self, *words):
        self.trace.append((self.now(), *words))

    def expect(self, holds, fault, *details):
        """Record `fault` unless `holds` is true.

        This does not raise, because the runtime would turn the exception into a tool's observation.
        """
        if not holds:
            self.faults.append(fault)
            self.note("FAULT:", fault, *details)

    def overrun(self, seconds):
        """Simulate code that blocks the event loop: time passes, but no other task runs."""
        self.note("the loop is held for", seconds)
        self.overruns.append((self.now(), self.now() + seconds))
        self._overrun_seconds += seconds
        self.clock.jump(seconds)

    def overran_since(self, time):
        return bool(self.overruns) and self.overruns[-1][1] >= time

    def latest_end(self, due):
        """Return the time by which work that was due to stop at `due` must have ended.

        That is one grace period after `due`, or after any overruns that delayed the cancellation.
        """
        for start, end in self.overruns:
            if start <= due + GRACE + EPSILON:
                due = max(due, end)
        return due + GRACE + EPSILON


class Span(NamedTuple):
    """A range for an amount. Its ends are equal if the model reported the amount exactly."""

    low: float = 0
    high: float = 0

    def __add__(self, other):
        return Span(self.low + other.low, self.high + other.high)

    def __contains__(self, value):
        return self.low - EPSILON <= value <= self.high + EPSILON


class Budget:
    """The limits of one run or root context, and everything that was spent under it."""

    def __init__(self, limits, depth, is_root=False):
        self.limits, self.max_depth, self.is_root = limits, depth, is_root
        self.tool_calls = self.model_calls = self.cached = self.hidden = 0
        self.input = self.output = Span()
        self.spent = dict.fromkeys(METERS, Span())
        self.asked, self.in_flight, self.runs = [], [], []
        # `spent` is what the usage must report. `charged` is what the limits must count, which is
        # the whole reservation for a call whose bill is unknown. `billed` is what the provider
        # really charges.
        self.charged, self.billed = dict.fromkeys(METERS, Span()), dict.fromkeys(METERS, 0)


class Frame:
    """Anything that has a deadline and a depth: a root context, run, step or derived context."""

    def __init__(self, parent, label, deadline=math.inf):
        self.parent, self.label, self.deadline = parent, label, deadline
        self.task = trio.lowlevel.current_task()
        # A step is a tool call, an approval or a handler. A ticked frame already has the depth of a
        # run that starts in it, as a root context does, or a context from `tick_recursion`.
        self.is_open, self.is_step, self.is_ticked = True, False, False
        # The moments at which it was cancelled, and at which `request_cancellation` was called.
        self.cancelled = self.flagged = None
        # For a detached run: the frame whose scope is around it, though they share no budget.
        self.enclosing = None
        self.run, self.request, self.budgets = None, self, ()
        self.depth, self.max_depth, self.given_iterations = 0, math.inf, None
        # Whether it runs in a task that its parent's scope does not enclose.
        self.is_elsewhere = parent is not None and parent.task is not self.task
        if parent:
            self.deadline = min(deadline, parent.deadline)
            self.run, self.request, self.budgets = parent.run, parent.request, parent.budgets
            self.depth, self.max_depth = parent.depth, parent.max_depth
            self.given_iterations = parent.given_iterations

    def __repr__(self):
        return self.label

    def lineage(self):
        """Yield this frame and then its ancestors."""
        frame = self
        while frame:
            yield frame
            frame = frame.parent

    def innermost_open(self):
        """Return the frame that a nested `handle` joins, or `None` if the tool call has ended."""
        for frame in self.lineage():
            if frame.is_open or frame.is_step:
                return frame if frame.is_open else None
        return None

    def next_depth(self):
        return self.depth + (not self.is_ticked)

    def reach(self):
        """Count this frame's depth towards the `max_depth` that the usage must report."""
        for budget in self.budgets:
            budget.max_depth = max(budget.max_depth, self.depth)

    def cancel(self, moment):
        self.cancelled = self.cancelled or moment

    def close(self, moment):
        """End the frame, which cancels whatever still runs under it."""
        self.is_open = False
        self.cancel(moment)

    def first_cancelled(self):
        return min((frame.cancelled for frame in self.lineage() if frame.cancelled), default=None)

    def may_be_cancelled(self, now):
        return now >= self.deadline or any(
            frame.cancelled or (frame.enclosing and frame.enclosing.may_be_cancelled(now))
            for frame in self.lineage()
        )

    def first_flagged(self):
        return min((frame.flagged for frame in self.lineage() if frame.flagged), default=None)


class Call:
    """A tool call. It is direct if a tool or handler made it with `call_tool`, and not a model."""

    def __init__(self, frame, request, is_valid, asked, is_direct=False):
        self.frame, self.request, self.asked, self.is_direct = frame, request, asked, is_direct
        allowed = frame.run.allowed_tools
        self.is_valid = is_valid and (allowed is None or request.name in allowed)
        self.approvals, self.is_denied = [], False
        self.started = self.ended = self.settled = None
        self.tool = self.outcome = self.value = None
        self.is_late = False
        for budget in frame.budgets if self.is_valid else ():
            budget.asked.append(self)

    def __repr__(self):
        return f"{self.request.name}#{self.request.id}"


class Run(Frame):
    """One call of `handle`."""

    def __init__(self, parent, label, agent, options, skill, is_forced, begun):
        outer = parent.run if parent else None
        self.outer, self.agent, self.begun = outer, agent, begun
        self.ceilings = (*(outer.ceilings if outer else ()), agent.ceiling)
        self.limits = limits = self._limits(parent, options, skill, is_forced)
        super().__init__(parent, label, begun.time + limits["timeout_seconds"])
        self.run, self.given_iterations = self, None
        if outer is None:
            self.request = self
            # A root's scope encloses the tasks that make its requests.
            self.is_elsewhere = False
        self.depth = parent.next_depth() if parent else 0
        self.max_depth = min(self.max_depth, self.depth + limits["max_recursion_depth"])
        self.is_too_deep = self.depth > self.max_depth
        self.budget = Budget(limits, min(self.depth, self.max_depth))
        self.budgets = (self.budget, *self.budgets)
        self.budgets[-1].runs.append(self)
        wrap_up = min(limits["wrap_up_seconds"], max(0, self.deadline - begun.time) / 2)
        self.tools_deadline = self.deadline - wrap_up

        self.policies = outer.policies if outer else ()
        if agent.has_policy and agent not in self.policies:
            self.policies += (agent,)
        self.allowed_tools = outer.allowed_tools if outer else None
        if skill and skill.allowed_tools is not None:
            listed = set(skill.allowed_tools)
            self.allowed_tools = (
                listed if self.allowed_tools is None else listed & self.allowed_tools
            )

        self.is_typed, self.deps, self.history = False, None, []
        self.turns = self.iterations = self.repeats = self.dropped = 0
        # The last model call, the calls of its reply, and every call that the model asked for.
        self.attempt, self.round, self.calls = None, [], {}
        self.last_asked = self.last_round = None
        self.direct_answer = self.ended = None
        # The limits that must have been, and that may have been, exhausted at the latest turn.
        self.must_be_out, self.may_be_out = set(), set()
        # The input tokens of the latest complete reply, and how many messages they covered.
        self.known_input, self.known_messages = Span(), 0
        # The real input tokens of each model call, and how many messages they covered.
        self.counts = []
        self.mark_activity(begun)

    def _limits(self, parent, options, skill, is_forced):
        """Work out, independently of the runtime, which limits the manual gives this run."""
        same = self.outer
        while same and same.agent is not self.agent:
            same = same.outer
        limits = dict(same.limits if same else self.agent.limits)
        if skill:
            given = self.agent.skill_limits
            limits |= given if is_forced or not same else _lowered(limits, given)
        limits |= options
        if parent and parent.given_iterations is not None:
            wanted = options.get("max_iterations", math.inf)
            limits["max_iterations"] = min(parent.given_iterations, wanted)
        elif parent and not parent.run:
            most = parent.budgets[0].limits["max_iterations"]
            limits["max_iterations"] = min(limits["max_iterations"], most)
        for ceiling in self.ceilings:
            limits |= _lowered(limits, ceiling)
        return limits

    def mark_activity(self, moment):
        """Note that a step has ended. The runtime decides on the next turn after this moment."""
        self.active = moment
        self.had_no_calls_left = any(
            budget.tool_calls >= budget.limits["max_tool_calls"] for budget in self.budgets
        )

    def calls_may_be_taken(self, since, ignored):
        """Whether the calls that have started or may be reserved could reach `max_tool_calls`."""
        return any(
            budget.tool_calls
            + sum(
                not (call.started or call.is_denied or call in ignored)
                and (call.settled is None or call.settled > since)
                for call in budget.asked
            )
            >= budget.limits["max_tool_calls"]
            for budget in self.budgets
        )

    def meters(self):
        """Return `(meter, budget, limit)` for each token or cost limit that covers this run."""
        return [
            (meter, budget, budget.limits[meter])
            for budget in self.budgets
            for meter in METERS
            if budget.limits[meter] is not None
        ]


def _lowered(limits, others):
    """Return the entries of `others` that are stricter than `limits`."""
    return {
        name: value
        for name, value in others.items()
        if limits[name] is None or value < limits[name]
    }
