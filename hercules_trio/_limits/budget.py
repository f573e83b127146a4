"""The tree of budgets, which enforces the limits on tool calls, tokens and cost.

Each run has a `Budget`, and the budget of a nested run is a child of the outer run's. Whatever a
run spends must fit in its own budget and in every ancestor. The top of a tree may be a
`LoopContext.initial` root that many requests share, which is why budgets are not part of a
request's recorded state. A resumed run restores its budget from the counts in that state.

A tool call is simply counted. A model call has an unknown cost, so it first reserves the most that
it can use (`hold`), and later replaces that with its bill (`settle`). `_run/reservation.py` does
this in each budget from the run's own upwards, and `room.py` decides the amounts.

The counters need no lock, because there is never an `await` between a check and its charge.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

import trio
from msgspec import Struct, field

from .._types.account import Spent
from .._types.limits import Limits, StopReason
from .room import (
    ROUNDING_USD,
    Allocation,
    Contention,
    Headroom,
    allocate,
    updated_typical_output,
    with_starting_cap,
)


class Budget(Struct, eq=False):
    """What one run, or one `LoopContext.initial` root, may still spend."""

    limits: Limits
    # The parent comes first, and the top of the tree last.
    ancestors: tuple[Budget, ...]
    # Whether this budget or an ancestor limits tokens or cost. If none does, model calls skip
    # reserving.
    metered: bool

    # The tool calls that have started, and those that have been admitted and are about to.
    calls: int = 0
    # What model calls have been charged. Only a budget that itself limits tokens or cost counts
    # this.
    tokens: int = 0
    cost: float = 0.0
    # What the model calls in flight have reserved.
    held_tokens: int = 0
    held_cost: float = 0.0
    # The calls that wait for room. It is `None` unless this budget itself limits tokens or cost.
    queue: WaitQueue | None = None
    # It is `None` except in a `shared` budget, where separate requests compete.
    tracker: ContentionTracker | None = None

    @staticmethod
    def under(parent: Budget | None, limits: Limits) -> Budget:
        """Make the budget of a run. `parent` is `None` if nothing encloses the run."""
        is_capped = limits.max_total_tokens is not None or limits.max_cost_usd is not None
        if parent is None:
            budget = Budget(limits, (), is_capped)
        else:
            budget = Budget(limits, (parent, *parent.ancestors), is_capped or parent.metered)
        if is_capped:
            budget.queue = WaitQueue()
        return budget

    @staticmethod
    def shared(limits: Limits) -> Budget:
        """Make the budget of a `LoopContext.initial` root, which many requests may spend from."""
        budget = Budget.under(None, limits)
        budget.tracker = ContentionTracker()
        return budget

    def restore(self, *, calls: int, tokens: int, cost: float) -> None:
        """Set what a resumed run had already spent.

        The ancestors are not charged. An enclosing run restores its own totals, and those already
        include the spending of its nested runs.
        """
        self.calls, self.tokens, self.cost = calls, tokens, cost

    def calls_left(self) -> int:
        left = self.limits.max_tool_calls - self.calls
        for node in self.ancestors:
            left = min(left, node.limits.max_tool_calls - node.calls)
        return left

    def tokens_left(self) -> int | None:
        amounts = [
            max(0, node.limits.max_total_tokens - node.tokens)
            for node in (self, *self.ancestors)
            if node.limits.max_total_tokens is not None
        ]
        return min(amounts, default=None)

    def cost_left(self) -> float | None:
        amounts = [
            max(0.0, node.limits.max_cost_usd - node.cost)
            for node in (self, *self.ancestors)
            if node.limits.max_cost_usd is not None
        ]
        return min(amounts, default=None)

    def used_up(self) -> tuple[StopReason, ...]:
        """The token and cost limits that have nothing left, here or in an ancestor."""
        if not self.metered:
            return ()
        reasons: tuple[StopReason, ...] = ("max_total_tokens",) if self.tokens_left() == 0 else ()
        if (cost := self.cost_left()) is not None and cost <= ROUNDING_USD:
            reasons += ("max_cost_usd",)
        return reasons

    def take_call(self) -> bool:
        """Count one tool call here and in every ancestor. Return `False` if none is left.

        No other run in the tree can use that call. If it never starts, use `give_call_back`.
        """
        if self.calls_left() <= 0:
            return False
        for node in (self, *self.ancestors):
            node.calls += 1
        return True

    def give_call_back(self) -> None:
        for node in (self, *self.ancestors):
            node.calls -= 1

    def capped_budgets(self) -> list[Budget]:
        """The budgets that a model call must `hold` room in, from this budget upwards."""
        return [node for node in (self, *self.ancestors) if node.queue is not None]

    def whole(self) -> Headroom:
        """This budget's own limits on tokens and cost, as if nothing had been spent."""
        return Headroom.under(self.limits.max_total_tokens, self.limits.max_cost_usd, Spent())

    def left(self) -> Headroom:
        """What this budget has not spent. Reservations are not subtracted."""
        return self.whole().less(Spent(self.tokens, self.cost))

    def has_room_to_spare(self) -> bool:
        """Whether every limit on tokens or cost, here and above, has nine tenths left."""
        return all(
            left >= 0.9 * whole
            for node in self.capped_budgets()
            for left, whole in zip(node.left(), node.whole(), strict=True)
        )

    async def hold(
        self, wanted: Allocation, request: object, *, on_wait: Callable[[], None]
    ) -> Allocation | StopReason:
        """Reserve room for a model call in this budget alone, and return what was granted.

        If calls in flight have reserved the room that is needed, this calls `on_wait` and waits for
        them. If the call can never fit, it returns the limit that is too low. Nothing is reserved
        in that case, or after a cancellation.

        `request` identifies the request that the call belongs to. Nested runs pass the same object.
        """
        if self.tracker is None:
            # An empty queue is false. If nobody is waiting, try to reserve without a task switch.
            granted = None if self.queue else self._try_hold(wanted, waiting=1)
            return granted or await self._hold_in_order(wanted, on_wait)
        self.tracker.add(request)
        granted = None
        try:
            granted = await self._hold_in_order(wanted, on_wait)
            return granted
        finally:
            if not isinstance(granted, Allocation):
                self.tracker.remove(request, None)

    async def _hold_in_order(
        self, wanted: Allocation, on_wait: Callable[[], None]
    ) -> Allocation | StopReason:
        """Join the queue, and on reaching its front, try to reserve until there is an answer."""
        queue = self.queue
        assert queue is not None
        if queue:
            on_wait()
            # With one more call waiting, the call at the front may now settle for a share.
            queue.notify()
        # Entering is a checkpoint, so requests that start together all join the queue before the
        # first is decided. Otherwise the first would see no contention, and take everything.
        async with queue:
            while (granted := self._try_hold(wanted, waiting=len(queue))) is None:
                on_wait()
                await queue.next_change().wait()
            return granted

    def _try_hold(self, wanted: Allocation, *, waiting: int) -> Allocation | StopReason | None:
        """Reserve without waiting. The outcomes are those of `allocate`."""
        left, held = self.left(), Spent(self.held_tokens, self.held_cost)
        wanted = with_starting_cap(wanted, left, held)
        contention = self.tracker.contention(waiting) if self.tracker else None
        if isinstance(granted := allocate(wanted, left, held, contention), Allocation):
            most = granted.at_most()
            self.held_tokens += most.total_tokens
            self.held_cost += most.cost_usd
        return granted

    def settle(self, request: object, held: Spent, used: Spent, output_tokens: int | None) -> None:
        """Release the reservation `held`, and charge what the model call really `used`."""
        assert self.queue is not None
        self.tokens += used.total_tokens
        self.cost += used.cost_usd
        self.held_tokens -= held.total_tokens
        # The last release resets the sum, so that rounding errors do not accumulate.
        self.held_cost = self.held_cost - held.cost_usd if self.held_tokens else 0.0
        if self.tracker is not None:
            self.tracker.remove(request, output_tokens)
        self.queue.notify()


class ContentionTracker(Struct, eq=False):
    """Counts the model calls under a shared budget, and learns how long their replies are."""

    # The number of calls that are waiting or in flight, for each request and in total.
    _calls: Counter[object] = field(default_factory=Counter)
    _count: int = 0
    _typical_output: float | None = None

    def add(self, request: object) -> None:
        self._calls[request] += 1
        self._count += 1

    def remove(self, request: object, output_tokens: int | None) -> None:
        self._calls[request] -= 1
        self._count -= 1
        if not self._calls[request]:
            del self._calls[request]
        if output_tokens is not None:
            self._typical_output = updated_typical_output(self._typical_output, output_tokens)

    def contention(self, waiting: int) -> Contention | None:
        """Describe the competition, or return `None` if all the calls belong to one request.

        The sub-agents of a single request do not get shares. They wait for each other.
        """
        if len(self._calls) < 2:
            return None
        return Contention(waiting, self._count - waiting, self._typical_output)


class WaitQueue:
    """A first-come, first-served queue of the calls that wait for room under one limit.

    `async with queue:` waits until the task is at the front. There it looks for room, and waits for
    `next_change` while it finds none. Only that task is woken by `notify`, so releasing a
    reservation costs the same however long the queue is.
    """

    def __init__(self) -> None:
        self._front = trio.StrictFIFOLock()
        self._changed = trio.Event()

    def __len__(self) -> int:
        return self._front.locked() + self._front.statistics().tasks_waiting

    async def __aenter__(self) -> None:
        await self._front.acquire()

    async def __aexit__(self, *_: object) -> None:
        self._front.release()

    def next_change(self) -> trio.Event:
        """Return an event that the next `notify` will set. Only the task at the front may call it.

        If looking for room awaits anything, get the event first, so that no change is missed.
        """
        self._changed = trio.Event()
        return self._changed

    def notify(self) -> None:
        self._changed.set()


class ConcurrencySlot:
    """One call's permit from the semaphore that limits the concurrent calls to its model.

    A crash forfeits whatever is reserved in an account, so a call should not hold a reservation
    there while it merely waits for its model. It therefore reserves only while it has a slot, and
    frees the slot whenever it has to wait for room.

    `take` and `free` are idempotent. Without a semaphore, they do nothing.
    """

    def __init__(self, semaphore: trio.Semaphore | None) -> None:
        self._semaphore = semaphore
        self._is_taken = False

    def would_wait(self) -> bool:
        return self._semaphore is not None and not (self._is_taken or self._semaphore.value)

    async def take(self) -> None:
        if self._semaphore is not None and not self._is_taken:
            await self._semaphore.acquire()
            self._is_taken = True

    def free(self) -> None:
        if self._semaphore is not None and self._is_taken:
            self._is_taken = False
            self._semaphore.release()
