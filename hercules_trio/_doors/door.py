"""The part of `aio.Agent` and `sync.Agent` that does not depend on how their callers wait."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Generic

from .._agent.agent import Agent, InspectableAgent
from .._agent.arguments import check_listener
from .._bounds.context import DepsT
from .._bridge.errand import Caller
from .._data.account import Account
from .._data.errors import ConfigError
from .._data.limits import AgentConfig, BoundedExecutionOptions
from .._data.result import Result
from .._model.model import Model
from .._skills.skill import Skill
from .._tool.policy import Policy
from .._tool.tool import Tool, Toolset
from .cancel_scope import CancelScope
from .relay import Relay
from .stay import Stay
from .streaming import Streaming

if TYPE_CHECKING:
    from .._durable.store import Store
    from .._fleet.fleet import Fleet

# A method's `locals()` at its start. Each door spells out the core's arguments for type checkers
# and readers, and passes them on in this form.
Arguments = dict[str, Any]


class _CoreAgent(InspectableAgent):
    """The Trio agent inside a door.

    It calls its own `handle` for `as_tool`, `delegate`, skills and streams. If a subclass of the
    door overrides `handle`, perhaps to check each request, those calls must go through that.
    """

    override: Callable[..., Awaitable[Result[Any]]] | None = None

    async def handle(self, text: str | None, options: Any = None, **given: Any) -> Result[Any]:
        if self.override is None:
            return await super().handle(text, options, **given)
        return await self.override(text, *([] if options is None else [options]), **given)


class Door(ABC, Generic[DepsT]):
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
    ) -> None:
        # By identity, so that a tool that is given twice is still one tool. The original is kept
        # so that its id is not used again.
        self._tools = {id(given): (given, self._adapt_tool(given)) for given in tools}
        self._core = _CoreAgent(
            model,
            [adapted for _, adapted in self._tools.values()],
            config=config,
            instructions=instructions,
            skills=map(self._adapt_skill, skills),
            policy=None if policy is None else self._adapt_policy(policy),
            fallbacks=fallbacks,
            ceiling=ceiling,
            name=name,
            store=store,
            needs_approval=needs_approval,
            accounts=accounts,
            fleet=fleet,
        )
        # What the door's own `handle` calls, and so an override of it too.
        self._handle_in_core = partial(Agent.handle, self._core)
        self.config, self.name = self._core.config, name
        self._core.override = self._override_of_handle()
        self._store = store
        # One for each `with` block that is open. They are alike, so any block may end any of them.
        self._stays: list[Stay] = []

    def as_tool(
        self,
        name: str | None = None,
        description: str | None = None,
        *,
        options: BoundedExecutionOptions | None = None,
        timeout_seconds: float | None = None,
    ) -> Tool:
        """This agent as a tool with one argument, `task`. Its caller's agent keeps it open."""
        return self._core.as_tool(
            name, description, options=options, timeout_seconds=timeout_seconds
        )

    def _adapt_tool(self, given: Any) -> Any:
        return given

    def _adapt_skill(self, skill: Skill) -> Skill:
        return skill

    @abstractmethod
    def _adapt_policy(self, policy: Policy) -> Policy: ...

    @abstractmethod
    def _override_of_handle(self) -> Callable[..., Awaitable[Result[Any]]] | None:
        """A Trio function that calls a subclass's `handle` where it runs, if there is one."""

    def _own_store(self) -> "Store":
        if self._store is None:
            raise ConfigError("this agent has no store: give it one, as in store=Store('runs.db')")
        return self._store

    def _request(
        self, method: Callable[..., Awaitable[Result[Any]]], given: Arguments, caller: Caller
    ) -> Callable[[], Awaitable[Result[Any]]]:
        """The Trio function that calls the core's `method` for `caller`."""
        arguments = self._for_the_core(given)
        listener, scope = arguments.pop("on_event"), arguments.pop("cancel_scope")
        if scope is not None and not isinstance(scope, CancelScope):
            raise ConfigError(
                "cancel_scope must be the CancelScope of hercules_trio.aio or hercules_trio.sync: "
                "Trio's own cannot be cancelled from another thread"
            )
        # An override of `handle` passes on a stream's relay, which already has its own caller.
        is_relayed = listener is None or isinstance(listener, Relay)
        relay = listener if is_relayed else Relay(caller, listener, None)
        return partial(_call, method, arguments, relay, scope)

    def _work(self, given: Arguments, caller: Caller) -> Callable[[], Awaitable[None]]:
        """The Trio function that makes the core a worker for `caller`."""
        arguments = {name: value for name, value in given.items() if name != "self"}
        check_listener(listener := arguments.pop("on_event"))
        relay = None if listener is None else Relay(caller, listener, None)
        return partial(self._core.work, **arguments, on_event=relay)

    def _streaming(self, given: Arguments, caller: Caller) -> Streaming[Any]:
        if (override := self._core.override) is None:
            arguments = self._for_the_core(given)
            listener = arguments.pop("on_event")
            return Streaming(partial(_call, self._core.handle, arguments), caller, listener)
        check_listener(listener := given["on_event"])
        # It gets only what the caller gave, as it would from a call of its own.
        settings = {
            name: value
            for name, value in given.items()
            if name not in ("self", "text", "on_event") and not _is_default(name, value)
        }

        async def handle(relay: Relay, scope: CancelScope) -> Result[Any]:
            return await override(given["text"], on_event=relay, cancel_scope=scope, **settings)

        return Streaming(handle, caller, listener)

    def _for_the_core(self, given: Arguments) -> Arguments:
        check_listener(given["on_event"])
        # The user's generators must not run in the Trio thread.
        arguments = {
            name: list(value) if isinstance(value, Iterator) and name != "deps" else value
            for name, value in given.items()
            if name != "self"
        }
        arguments["tools"] = [
            self._tools[id(item)][1] if id(item) in self._tools else self._adapt_tool(item)
            for item in arguments["tools"]
        ]
        return arguments


def _is_default(name: str, value: object) -> bool:
    return value is None or (name != "deps" and (value is False or value == ()))


async def _call(
    method: Callable[..., Awaitable[Result[Any]]],
    arguments: Arguments,
    relay: Relay | None,
    scope: CancelScope | None,
) -> Result[Any]:
    if scope is None:
        return await method(**arguments, on_event=relay)
    with scope.link() as linked:
        return await method(**arguments, on_event=relay, cancel_scope=linked)
