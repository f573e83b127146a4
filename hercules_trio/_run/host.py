"""A run as the code inside it sees it: its tools, and the runs that they start."""

import threading
from typing import Any

from msgspec import Struct

from .._bounds.budget import Budget
from .._bounds.place import Place
from .._tool.subagent import SubAgentTool
from .dispatch import Dispatcher
from .journal import Journal
from .records.of_runs import DepthReached
from .setup import Setup
from .state import RunState


class RunHost(Struct, eq=False, kw_only=True):
    setup: Setup
    journal: Journal
    state: RunState
    budget: Budget
    deps: Any
    # The host of the run that this one is nested in.
    outer: "RunHost | None"
    dispatcher: Dispatcher
    # Threads belong to this process, so these are no part of the run's state.
    _abandoned: tuple[tuple[str, threading.Event], ...] = ()

    def max_iterations(self) -> int:
        return self.state.request.limits.max_iterations

    def iterations_left(self) -> int:
        return max(0, self.max_iterations() - self.state.iterations)

    def reach(self, depth: int) -> None:
        if depth > self.state.tally.max_depth:
            self.journal.commit(self.state, DepthReached(depth))

    def abandon(self, name: str, finished: threading.Event) -> None:
        self._abandoned += ((name, finished),)
        if self.outer is not None:
            self.outer.abandon(name, finished)

    def still_running(self) -> list[str]:
        """The tools whose abandoned threads have not finished yet."""
        return [name for name, finished in self._abandoned if not finished.is_set()]

    def is_resumable(self, step: int | None) -> bool:
        """Whether a step is the model's call of a sub-agent, which a crash would not end."""
        opened = self.journal.tree.open_steps.get(step) if step else None
        if opened is None or opened.call is None or not self.dispatcher.is_resumable:
            return False
        return isinstance(self.setup.tools.get(opened.step.name), SubAgentTool)

    async def call_tool(self, under: Place, name: str, arguments: dict[str, Any]) -> Any:
        return await self.dispatcher.call_directly(under, name, arguments)


def host_of(place: Place | None) -> RunHost | None:
    """The host of the run that a place belongs to. A `LoopContext.initial` root is in no run."""
    return place.host if place is not None and isinstance(place.host, RunHost) else None
