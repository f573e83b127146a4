"""`RunContext`: the one object that every part of the loop is given.

A run is one call of `handle`, whether a user makes it or a tool does. The context gathers what the
run works with: its `Setup`, its saved state and the journal that changes it, its cancel scope and
its budget. The steps of the loop are functions of this object.
"""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Protocol

import trio
from msgspec import Struct, field

from .._context.overflow import TruncationDetector
from .._context.tokens import Window
from .._limits.budget import Budget, ConcurrencySlot
from .._limits.context import CallContext, current_context
from .._limits.room import Headroom
from .._limits.scope import RunScope
from .._model import ModelEntry, ToolSpec
from .._output import OutputFormat
from .._tool.tool import Deny, Hooks, Policy, Tool
from .._types.account import Account
from .._types.attachment import Attachment
from .._types.errors import ToolError
from .._types.limits import AgentConfig, BoundedExecutionOptions, Limits, StopReason
from .._types.messages import HookName, ToolCall
from .._types.view import View
from .._util.log import logger
from .._util.secrets import redact
from .hooks import HookHost, context_for, hooks_named, passed
from .journal import AccountHold, Journal
from .records import DepthReached, Record, WorkBegan, WorkResumed
from .state import WHOLE, RunState, metadata_of, pending_id_of


class Setup(Struct, frozen=True, kw_only=True):
    """The models, tools and settings that apply to one run. `_agent/setup.py` works them out.

    These are live objects, so they cannot be stored. The part that can is saved in `Request`, and
    a run that is resumed gets a new setup from that and from the agent that resumes it.
    """

    # The `Agent` itself. `delegate` calls it, and nested runs of the same agent inherit more.
    agent: Any
    name: str
    config: AgentConfig
    # The first model, followed by its fallbacks.
    models: tuple[ModelEntry, ...]
    limits: Limits
    system: str
    tools: dict[str, Tool]
    # The tools that the model is offered. A skill may hide some of `tools`.
    specs: tuple[ToolSpec, ...]
    # An estimate of the tokens in the system text and the tools, which every turn sends.
    fixed_tokens: int = 0
    # The names in `tools` that need approval, because the tool or `needs_approval` says so.
    gated: frozenset[str] = frozenset()

    # The settings in this group also bind every run that is nested in this one.
    policies: tuple[Policy, ...] = ()
    hooks: tuple[Hooks, ...] = ()
    # The tools that skills allow, and those that the caller allows. A tool must be in both.
    allowed_tools: frozenset[str] | None = None
    callers_allowed_tools: frozenset[str] | None = None
    disallowed_tools: frozenset[str] = frozenset()
    needs_approval: frozenset[str] = frozenset()
    ceiling: BoundedExecutionOptions | None = None
    accounts: tuple[Account, ...] = ()
    # The accounts given to `resume`. They replace accounts of the same names at any depth.
    lifted: tuple[Account, ...] = ()
    # The `url` of the store that saves the request, and that therefore keeps its accounts.
    store: str | None = None

    # Only nested runs of the same agent inherit these two.
    request_instructions: str | None = None
    request_tools: tuple[Tool, ...] = ()

    skill: str | None = None
    # A skill can answer without the model, by a handler function or with a fixed text.
    handler: Tool | None = None
    fixed_answer: str | None = None
    output: OutputFormat | None = None
    # If the run is a replay, this takes the place of all its tools.
    playback: Playback | None = None

    def allows(self, tool: str) -> bool:
        is_listed = self.allowed_tools is None or tool in self.allowed_tools
        return is_listed and tool not in self.disallowed_tools and self.caller_allows(tool)

    def caller_allows(self, tool: str) -> bool:
        return self.callers_allowed_tools is None or tool in self.callers_allowed_tools

    def has_hook(self, name: HookName) -> bool:
        return bool(self.hooks and hooks_named(name, self.hooks))


class Playback(Protocol):
    """What a replay has in place of tools and a store. `_agent/playback.py` implements it."""

    async def admit(self, call: ToolCall, tool: Tool) -> str | None:
        """Look up a valid call. If it was refused when it was recorded, return that observation."""

    async def play(self, run: RunContext, call: ToolCall, start: WorkBegan | WorkResumed) -> None:
        """End the step of an admitted call with its observation, and run nothing."""

    def send_messages(self, run: RunContext) -> None:
        """Commit the messages that the saved run had been sent by this point."""

    def hold_in(self, accounts: tuple[Account, ...], slot: ConcurrencySlot) -> AccountHold:
        """As `RunWriter.hold_in`."""


class Stop(Exception):
    """Any step raises this to end the run without an answer.

    `answer` is a reply that was cut off, if there is one. `cause` explains the stop to the caller
    where `reason` alone would not.
    """

    def __init__(self, reason: StopReason, answer: str = "", *, cause: str | None = None) -> None:
        self.reason: StopReason = reason
        self.answer = answer
        self.cause = cause


class NoRoom(Stop):
    """A limit or an account has too little left for a model call. `left` is what it has."""

    def __init__(self, reason: StopReason, left: Headroom, cause: str) -> None:
        super().__init__(reason, cause=cause)
        self.left = left


class ModelMemory(Struct, eq=False):
    """What the model step remembers from one call to the next.

    None of it is saved. A resumed run starts with an empty memory, which costs at worst a slower
    encoding, a larger reservation or one more call.
    """

    # The next four fields are valid for this view and this model only.
    view: View = WHOLE
    model: int = 0
    # The model keeps its encoded messages here. See `ModelRequest.cache`.
    cache: dict[object, Any] = field(default_factory=dict)
    cut_watch: TruncationDetector | None = None
    # The input tokens that the provider last billed, and how many messages that prompt had.
    billed_tokens: int = 0
    billed_messages: int = 0

    earlier_media: tuple[Attachment, ...] | None = None
    # Whether the store has the system text and the tools of this run's turns.
    is_prompt_saved: bool = False
    # The reserved output cap that cut off the last reply of this turn, or zero.
    truncated_at: int = 0
    # The reserved output cap of the last call, or zero if this turn has had a reply cut off.
    first_cap: int = 0
    # Whether the last call met a stale connection. Such a call is sent again only once.
    is_resending: bool = False
    # Whether the context window cut off the last reply, which is then kept as a draft.
    was_cut_by_window: bool = False
    # Whether the last reservation used the provider's count of the prompt in place of a bound.
    was_counted: bool = False
    # The two largest amounts by which a round has grown the prompt, the smaller first.
    growths: tuple[int, ...] = ()


class RunContext(Struct, eq=False, kw_only=True):
    """One run while it is executing. It is also the `Host` behind each `LoopContext` in the run."""

    setup: Setup
    state: RunState
    journal: Journal
    # `journal.commit`, bound to this run's state.
    commit: Callable[[Record], None]
    scope: RunScope
    budget: Budget
    deps: Any
    # The run that this one is nested in.
    outer: RunContext | None
    # Whether the run could continue from its records. See `is_resumable_call`.
    is_resumable: bool
    # The tool step's entry for `ctx.call_tool`. It is passed in because that module imports this.
    call_directly: Callable[[RunContext, CallContext, str, dict[str, Any]], Awaitable[Any]]
    memory: ModelMemory = field(default_factory=ModelMemory)
    # Tools whose threads were left running. Threads belong to this process, so they are not state.
    _abandoned: tuple[tuple[str, threading.Event], ...] = ()

    async def checkpoint(self) -> None:
        """Raise `Stop` if the run has been cancelled or its time is up.

        A Trio cancellation is let through first, so that it is never reported as a timeout.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        if reason := self.scope.interruption():
            raise Stop(reason)

    def stop(self, reason: StopReason, answer: str = "") -> Stop:
        """The exception that ends the run. A cancellation or a timeout wins over `reason`."""
        return Stop(self.scope.interruption() or reason, answer)

    def is_resumable_call(self, step: int | None) -> bool:
        """Whether a run nested in `step` could continue from its records after a restart.

        That is so only if the model or a script called a `resumable` tool, such as a sub-agent, in
        a run that is itself resumable. Any other nested run is awaited by a user's function, and a
        Python stack cannot be restored.
        """
        opened = self.journal.tree.open_steps.get(step) if step else None
        if opened is None or opened.call is None or not self.is_resumable:
            return False
        tool = self.setup.tools.get(opened.step.name)
        return tool is not None and tool.resumable

    def why_it_cannot_pause(self, *, is_direct: bool) -> str | None:
        """Why a call of this run cannot become pending. `is_direct` is for `ctx.call_tool`."""
        if self.journal.writer is None:
            return "a request cannot pause without a store"
        if is_direct or not self.is_resumable:
            return "a request cannot pause under a tool's own function"
        return None

    async def through_hooks(
        self,
        name: HookName,
        text: str,
        *,
        deadline: float | None = None,
        call_id: str | None = None,
    ) -> str | Deny:
        """Pass `text` through the run's hooks called `name`. See `hooks.py`."""
        host = HookHost(
            self.budget,
            self.deps,
            known_metadata=self.metadata(),
            known_run_id=self.run_id(),
            on_abandon=self.abandon,
        )
        new_context = partial(context_for, host, self.scope, deadline=deadline, call_id=call_id)
        outcome = await passed(text, name, self.setup.hooks, new_context)
        return outcome if isinstance(outcome, Deny) else redact(outcome)

    def model(self) -> ModelEntry:
        """The model in use, which is the first one until the run falls back."""
        return self.setup.models[self.state.model_state.model]

    def has_fallback(self) -> bool:
        return self.state.model_state.model + 1 < len(self.setup.models)

    def model_deadline(self) -> float:
        """The last moment to try the current model. Half of the time is kept for a fallback."""
        first_tried = self.state.model_state.first_tried
        if first_tried is None or not self.has_fallback():
            return self.scope.deadline
        return (self.journal.moment_of(first_tried) + self.scope.deadline) / 2

    def window(self) -> Window | None:
        """The context window that the prompt must fit, if one is known and compaction is on."""
        entry, learnt = self.model(), self.state.model_state.learnt_window
        stated, observed = entry.context_tokens(), entry.cuts.window
        if not (stated or learnt or observed) or self.setup.config.compaction == "off":
            return None
        return Window(min(filter(None, (stated, learnt, observed))), entry.max_output_tokens)

    def is_metered(self) -> bool:
        """Whether model calls need a reservation, under a token or cost limit or an account."""
        return self.budget.metered or bool(self.setup.accounts)

    def still_running(self) -> list[str]:
        """The tools whose abandoned threads have not finished yet."""
        if not self._abandoned:
            return []
        return [name for name, finished in self._abandoned if not finished.is_set()]

    # The remaining methods implement `Host`.

    def max_iterations(self) -> int:
        return self.state.request.limits.max_iterations

    def iterations_left(self) -> int:
        return max(0, self.max_iterations() - self.state.iterations)

    def metadata(self) -> dict[str, str]:
        return metadata_of(self.state)

    def run_id(self) -> str | None:
        return self.journal.writer.run_id if self.journal.writer else None

    def pending_id(self, context: CallContext) -> str:
        opened = self.journal.tree.open_steps.get(context.step or 0)
        if opened is None or opened.step.kind != "tool":
            raise ToolError("only a running tool call has a pending_id")
        if obstacle := self.why_it_cannot_pause(is_direct=opened.call is None):
            logger.warning("%s cannot wait for an answer: %s", opened.step.name, obstacle)
            raise ToolError(f"{opened.step.name} cannot wait for an answer: {obstacle}")
        assert opened.call is not None
        return pending_id_of(self.journal.key(), self.state, opened.call)

    def note_depth(self, depth: int) -> None:
        if depth > self.state.counts.max_depth:
            self.commit(DepthReached(depth))

    def abandon(self, name: str, finished: threading.Event) -> None:
        self._abandoned += ((name, finished),)
        if self.outer is not None:
            self.outer.abandon(name, finished)

    async def call_tool(self, under: CallContext, name: str, arguments: dict[str, Any]) -> Any:
        if not trio.lowlevel.in_trio_run():
            from .._util.asyncio_caller import LoopCaller

            return await LoopCaller().run(partial(self.call_tool, under, name, arguments))
        if not under.scope.is_in_this_trio_run():
            raise RuntimeError(
                "this request runs in another trio.run: reach it with trio.from_thread.run"
            )
        return await self.call_directly(self, under, name, arguments)


def is_called_by_a_script() -> bool:
    """Whether the tool that is running now gives its result to a script, and not to a model."""
    context = current_context()
    run = run_of(context)
    opened = run.journal.tree.open_steps.get(context.step or 0) if run and context else None
    return opened is not None and opened.call is not None and opened.call.script is not None


def run_of(context: CallContext | None) -> RunContext | None:
    """The run that `context` belongs to. A `LoopContext.initial` root belongs to none."""
    return context.host if context is not None and isinstance(context.host, RunContext) else None
