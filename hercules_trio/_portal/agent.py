"""The parts of `aio.Agent` and `sync.Agent` that do not depend on how their callers wait.

`BridgedAgent` turns a method call into a Trio function, which the subclass runs in the Trio thread
through its own kind of `Caller`. `EventRelay` and `CancelScope` carry events out of that thread and
cancellations into it.

An open agent (`AgentHolder`) and a stream (`BridgedStream`) last for a whole `with` block. Trio
requires a block to be left by the task that entered it, but frameworks often close a generator or
an application from another task. Each of the two is therefore a single Trio task that belongs to no
task of the caller, and any task or thread may end it.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self
from weakref import WeakSet

import trio
from msgspec.structs import asdict

from .._agent.agent import Agent, begin_watch
from .._agent.arguments import checked_listener
from .._agent.runtime import checked_hooks
from .._agent.stream import NOT_ENDED, EventBuffer, ResultListener
from .._limits.context import DepsT
from .._model import Model
from .._run.events import call_listener, combine_listeners, each_listener
from .._skills import Skill
from .._tool.tool import Hooks, Policy, Tool, Toolset
from .._types.account import Account
from .._types.limits import AgentConfig, BoundedExecutionOptions
from .._types.result import OutputT, Result
from .._util.errors import ConfigError, is_interruption
from .._util.trio_thread import Caller, PortalCall, trio_thread
from ..events import Event, Listener

if TYPE_CHECKING:
    from .._fleet.fleet import Fleet
    from .._store.store import Store
    from .._store.watching import Watch


class BridgedAgent(ABC, Generic[DepsT]):
    """The base of `aio.Agent` and `sync.Agent`. It takes the arguments of the Trio `Agent`."""

    _tools: dict[int, tuple[Any, Any]]
    _override: Callable[..., Awaitable[Result[Any]]] | None

    def __init__(
        self,
        model: Model,
        tools: Iterable[Tool | Toolset | Callable[..., Any]] = (),
        *,
        config: AgentConfig | None = None,
        instructions: str = "",
        skills: Iterable[Skill] = (),
        policy: Policy | None = None,
        fallbacks: Iterable[Model] = (),
        ceiling: BoundedExecutionOptions | None = None,
        name: str = "agent",
        store: "Store | None" = None,
        needs_approval: Iterable[str] = (),
        accounts: Iterable[Account] = (),
        fleet: "Fleet | None" = None,
        deps_from: Callable[[dict[str, str]], DepsT | Awaitable[DepsT]] | None = None,
        hooks: Hooks | None = None,
    ) -> None:
        # Each tool is adapted once and looked up by its `id`, so a tool that is given twice is
        # still one tool. The original is kept alive so that its `id` is not reused.
        adapted = {id(given): (given, self._adapt_tool(given)) for given in tools}
        core = _CoreAgent(
            model,
            [tool for _, tool in adapted.values()],
            config=config,
            instructions=instructions,
            skills=map(self._adapt_skill, skills),
            policy=None if policy is None else self._adapt_callback("policy", policy),
            fallbacks=fallbacks,
            ceiling=ceiling,
            name=name,
            store=store,
            needs_approval=needs_approval,
            accounts=accounts,
            fleet=fleet,
            deps_from=self._adapt_callback("deps_from", deps_from)
            if callable(deps_from)
            else deps_from,
            hooks=None if hooks is None else self._adapt_hooks(hooks),
        )
        # Skip `_CoreAgent.handle`, which would lead back to the override that may have called us.
        self._wrap(core, partial(Agent.handle, core))
        self._tools = adapted
        self._override = core.override = self._override_of_handle()

    @classmethod
    def wrapping(cls, agent: Agent[DepsT]) -> Self:
        """Use an agent that was made for Trio through this class. Its tools stay on Trio."""
        wrapper = cls.__new__(cls)
        wrapper._wrap(agent, agent.handle)
        return wrapper

    def _wrap(self, core: Agent[Any], handle: Callable[..., Awaitable[Result[Any]]]) -> None:
        self._core, self._core_handle = core, handle
        self.config, self.name = core.config, core.name
        self._tools, self._override = {}, None
        # One for each `with` block that is open. They are interchangeable, so blocks may end in any
        # order.
        self._holders: list[AgentHolder] = []

    @property
    def tool_names(self) -> set[str]:
        """The names of its tools, as `hercules_trio.Agent.tool_names` has them."""
        return self._core.tool_names

    @property
    def has_hooks(self) -> bool:
        """Whether it has hooks, or any of its sub-agents has."""
        return self._core.has_hooks

    @property
    def requests_in_flight(self) -> int:
        """How many requests it is running, as `hercules_trio.Agent.requests_in_flight` counts."""
        return self._core.requests_in_flight

    def as_tool(
        self,
        name: str | None = None,
        description: str | None = None,
        *,
        options: BoundedExecutionOptions | None = None,
        timeout_seconds: float | None = None,
    ) -> Tool:
        """This agent as a tool with one argument, `task`. The agent that has the tool opens it."""
        return self._core.as_tool(
            name, description, options=options, timeout_seconds=timeout_seconds
        )

    def _adapt_tool(self, given: Any) -> Any:
        """Wrap a user's tool so that the core can call it from the Trio thread."""
        return given

    def _adapt_skill(self, skill: Skill) -> Skill:
        return skill

    def _adapt_hooks(self, hooks: Hooks) -> Hooks:
        given = asdict(checked_hooks(hooks)).items()
        return Hooks(
            **{name: self._adapt_callback(name, it) for name, it in given if it is not None}
        )

    @abstractmethod
    def _adapt_callback(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a policy, a hook or `deps_from`. Two wrappers of the same function are equal."""

    def _check_background_listener(self, listener: Listener | None) -> None:
        """Raise `ConfigError` if `listener` could not be called once the method has returned."""

    @abstractmethod
    def _override_of_handle(self) -> Callable[..., Awaitable[Result[Any]]] | None:
        """If the user's subclass overrides `handle`, return a Trio function that calls it."""

    def _require_store(self) -> "Store":
        return self._core.store

    def _bridged_handle(
        self, caller: Caller, text: str | None, options: Any, keywords: Mapping[str, Any]
    ) -> Callable[[], Awaitable[Result[Any]]]:
        """Return the Trio function that makes a request for `caller`."""
        return self._bridged(caller, partial(self._core_handle, text, options), keywords)

    def _bridged_resume(
        self, caller: Caller, positional: tuple[Any, ...], keywords: Mapping[str, Any]
    ) -> Callable[[], Awaitable[Result[Any]]]:
        return self._bridged(caller, partial(self._core.resume, *positional), keywords)

    async def _open_watch(self, run_id: str, after: int, follow: bool) -> "Watch":
        """In the Trio thread, begin a watch. It has no task, so any task may close it."""
        return await begin_watch(self._core, run_id, after, follow=follow)

    def _bridged_resume_all(
        self, caller: Caller, where: Any, deps: Any, on_event: Any
    ) -> Callable[[], Awaitable[list[str]]]:
        self._check_background_listener(listener := checked_listener(on_event))
        relay = relay_for(caller, listener)
        return partial(self._core.resume_all, where=where, deps=deps, on_event=relay)

    def _bridged(
        self,
        caller: Caller,
        method: Callable[..., Awaitable[Result[Any]]],
        keywords: Mapping[str, Any],
    ) -> Callable[[], Awaitable[Result[Any]]]:
        """Bind a method of the core to the caller's keywords, each replaced with its Trio form."""
        given = self._adapt_keywords(keywords)
        listener = checked_listener(given.pop("on_event", None))
        if not given.get("wait", True):
            self._check_background_listener(listener)
        relay = relay_for(caller, listener)
        scope = given.pop("cancel_scope", None)
        if scope is not None and not isinstance(scope, CancelScope):
            raise ConfigError(
                "cancel_scope must be the CancelScope of hercules_trio.aio or hercules_trio.sync: "
                "Trio's own cannot be cancelled from another thread"
            )
        return partial(_call, partial(method, **given), relay, scope)

    def _streaming(
        self, caller: Caller, text: str | None, options: Any, keywords: Mapping[str, Any]
    ) -> "BridgedStream[Any]":
        """Prepare a stream. The subclass starts its `portal_call`."""
        override = self._override
        # An override gets the caller's own objects, which are adapted when it calls our `handle`.
        given = dict(keywords) if override else self._adapt_keywords(keywords)
        listener = checked_listener(given.pop("on_event", None))
        if options is not None:
            given["options"] = options

        async def handle(relay: EventRelay, scope: CancelScope) -> Result[Any]:
            if override:
                return await override(text, on_event=relay, cancel_scope=scope, **given)
            return await _call(partial(self._core.handle, text, **given), relay, scope)

        return BridgedStream(handle, caller, listener)

    def _adapt_keywords(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        # Exhaust the user's generators here, because their code must not run in the Trio thread.
        given = {
            name: list(value) if isinstance(value, Iterator) and name != "deps" else value
            for name, value in keywords.items()
        }
        if "tools" in given:
            given["tools"] = [
                self._tools[id(item)][1] if id(item) in self._tools else self._adapt_tool(item)
                for item in given["tools"]
            ]
        return given


class _CoreAgent(Agent[Any]):
    """The Trio agent inside an `aio.Agent` or a `sync.Agent`.

    It calls its own `handle` for `as_tool`, `delegate`, skills and streams. A user's subclass of
    the outer agent may override `handle`, perhaps to check each request, and those calls must go
    through the override too.
    """

    override: Callable[..., Awaitable[Result[Any]]] | None = None

    async def handle(self, text: str | None, options: Any = None, **given: Any) -> Result[Any]:
        if self.override is None:
            return await super().handle(text, options, **given)
        return await self.override(text, *([] if options is None else [options]), **given)


def core_of(agent: Agent[Any] | BridgedAgent[Any]) -> Agent[Any]:
    """Return the Trio agent for any of the three kinds of agent."""
    return agent._core if isinstance(agent, BridgedAgent) else agent


def bridged(
    agent: BridgedAgent[Any],
    caller: Caller,
    function: Callable[..., Awaitable[Result[Any]]],
    keywords: Mapping[str, Any],
) -> Callable[[], Awaitable[Result[Any]]]:
    """Bind a Trio function that takes options of `handle` to those that `caller` has given."""
    return agent._bridged(caller, function, keywords)


async def _call(
    method: Callable[..., Awaitable[Result[Any]]],
    relay: Listener | None,
    scope: "CancelScope | None",
) -> Result[Any]:
    """In the Trio thread, call `method` with a Trio cancel scope that is linked to `scope`."""
    if scope is None:
        return await method(on_event=relay)
    return await method(on_event=relay, cancel_scope=scope.link())


class AgentHolder:
    """Keeps the core agent open for the duration of one `with` block.

    Its `portal_call` lasts as long as the block, which also keeps the Trio thread alive between
    requests.
    """

    def __init__(self, agent: AbstractAsyncContextManager[object], caller: Caller) -> None:
        self._agent, self._caller = agent, caller
        self._has_begun = False
        self._leaving, self._left = trio.Event(), trio.Event()
        self.portal_call = PortalCall(self._hold, caller)

    def has_begun(self) -> bool:
        """Whether the agent has finished opening."""
        return self._has_begun

    async def leave(self, error: object) -> None:
        """In the Trio thread, close the agent. A failure to close never replaces `error`."""
        self._leaving.set()
        with trio.CancelScope(shield=True):
            await self._left.wait()
        if error is None:
            self.portal_call.outcome()

    async def _hold(self) -> None:
        try:
            async with self._agent:
                self._caller.post(self._begin)
                await self._leaving.wait()
        finally:
            self._left.set()

    def _begin(self) -> None:
        self._has_begun = True


class BridgedStream(Generic[OutputT]):
    """A streamed request, for a caller outside Trio. The caller reads events from `buffer`."""

    def __init__(
        self,
        handle: Callable[["EventRelay", "CancelScope"], Awaitable[Result[Any]]],
        caller: Caller,
        listener: Listener | None,
    ) -> None:
        self.buffer = EventBuffer()
        self._handle = handle
        self._relay, self._scope = EventRelay(caller, listener, self.buffer), CancelScope()
        self._result: Result[OutputT] | None = None
        self.portal_call = PortalCall(self._run, caller)

    def result(self) -> Result[OutputT]:
        if (result := self._result or self._relay.interrupted) is None:
            raise RuntimeError(NOT_ENDED)
        return result

    def cancel(self) -> None:
        self._scope.cancel()

    def leave(self, error: BaseException | None) -> None:
        """Stop the request, because the stream's block is being left with `error`.

        After a signal or an outer cancellation, a stored run stays resumable. Any other exit
        finishes it.
        """
        if error is not None and is_interruption(error):
            self.portal_call.cancel()
        else:
            self.cancel()

    async def _run(self) -> None:
        self._result = await self._handle(self._relay, self._scope)


class EventRelay(ResultListener[Any]):
    """The listener that the core is given. It posts each event to the caller's thread or loop.

    There the event goes to a stream's buffer and to the user's listener.
    """

    def __init__(
        self, caller: Caller, listener: Listener | None, buffer: EventBuffer | None
    ) -> None:
        self._caller, self._buffer = caller, buffer
        inline = [it for it in each_listener(listener) if is_inline(it)]
        self._inline = combine_listeners(*inline)
        self._listener = combine_listeners(
            *(it for it in each_listener(listener) if it not in inline)
        )
        self._failed: list[Listener] = []

    def __call__(self, event: Event) -> None:
        if self._listener is not None or self._buffer is not None:
            self._caller.post(partial(self._deliver, event))
        if self._inline is not None:
            self._inline(event)

    def _deliver(self, event: Event) -> None:
        if self._buffer is not None:
            self._buffer.add(event)
        if self._listener is not None:
            call_listener(self._listener, event, self._failed)


def is_inline(listener: Listener) -> bool:
    """Whether a listener has to be called in the task that does the work, and not later.

    `otel.Tracing` does, because it makes each span current there. So does a stream's own relay,
    which an override of `handle` may pass back to us, and which already posts to its caller.
    """
    return getattr(listener, "is_inline", None) is True or isinstance(listener, EventRelay)


def relay_for(caller: Caller, on_event: Listener | Iterable[Listener] | None) -> Listener | None:
    """Wrap listeners so that they are called in the caller's own thread or loop."""
    listener = checked_listener(on_event)
    if listener is None or isinstance(listener, EventRelay):
        return listener
    return EventRelay(caller, listener, None)


class CancelScope:
    """The `cancel_scope` for an asyncio or blocking agent. Cancelling it gives `cancelled` results.

    One scope may be given to several requests. It stands in for `trio.CancelScope`, which only
    Trio's own thread may cancel.
    """

    def __init__(self) -> None:
        self.cancel_called = False
        # A request in the background outlives its call, so a scope stays for as long as its run.
        self._linked: WeakSet[trio.CancelScope] = WeakSet()

    def cancel(self) -> None:
        """Cancel the requests, even before they begin. Any thread or signal handler may do so."""
        self.cancel_called = True
        trio_thread.post(self._cancel_linked)

    def link(self) -> trio.CancelScope:
        """In the Trio thread, make an unentered Trio scope that is cancelled with this scope."""
        scope = trio.CancelScope()
        self._linked.add(scope)
        if self.cancel_called:
            scope.cancel()
        return scope

    def for_each_request(self, act: Callable[[trio.CancelScope], object]) -> None:
        """In the Trio thread, call `act` with each Trio scope that is linked now."""
        for scope in list(self._linked):
            act(scope)

    def _cancel_linked(self) -> None:
        self.for_each_request(trio.CancelScope.cancel)
