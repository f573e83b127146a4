"""`AgentRuntime`: everything that is behind an `Agent`.

It holds the agent's models, tools, skills and store, makes the `Setup` and the `Request` of each
run, and tracks the live runs so that closing the agent can stop them. `agent.py`, `stored.py` and
`_fleet/` all start their runs through it. Other packages see only the `AgentInspection` protocol.
"""

from binascii import crc32
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Protocol, cast

import msgspec
import trio
from msgspec.structs import astuple, replace

from .._context.history import indexed
from .._context.view import reusable_view
from .._limits.scope import RunScope
from .._model import Model, ModelEntry, check_model
from .._resource import Resource
from .._run.context import RunContext, Setup
from .._run.draining import POLL_SECONDS, stop_if_idle
from .._run.hooks import names_of
from .._run.journal import Journal
from .._run.loop import Run, start_run
from .._run.relocation import notes_of_program
from .._run.state import Request, RunState
from .._skills import Evaluate, LoadedSkill, Skill, SkillSet
from .._tool.decorator import tool_from
from .._tool.tool import (
    Hooks,
    Owner,
    Policy,
    ScriptTool,
    SubAgentTool,
    Tool,
    Toolset,
    with_toolsets,
)
from .._types.account import Account, checked_accounts
from .._types.limits import AgentConfig, BoundedExecutionOptions, limits_of
from .._types.result import Result
from .._util.errors import ConfigError, suggest
from .._util.log import logger
from .._util.text import encodable
from ..events import Listener
from .arguments import Arguments, checked_tool_names, split_tools
from .setup import by_name, resolve
from .stream import ResultListener

if TYPE_CHECKING:
    from .._fleet.fleet import Fleet, FleetConnection
    from .._store.session import StoreSession
    from .._store.store import Store


# The most runs that a batch or a worker may have at once.
MAX_CONCURRENCY = 10_000
# The defaults of `Agent.work`.
WORKER_CONCURRENCY = 20
DRAIN_SECONDS = 5.0
# How long closing an agent waits for its cancelled requests to unwind, beyond the grace period.
_UNWIND_SECONDS = 5.0

NEEDS_A_STORE = "a store: give the agent one, as in Agent(..., store=Store('runs.db'))"


class AgentInspection(Protocol):
    """What the commands, `serve` and `batch` may know of an agent. `inspect_agent` returns it."""

    name: str
    # The first model, followed by its fallbacks.
    models: tuple[ModelEntry, ...]
    toolsets: list[Toolset]
    skills: SkillSet
    accounts: tuple[Account, ...]
    store: "Store | None"
    fleet: "Fleet | None"
    # Everything that opening the agent opens.
    resources: list[AbstractAsyncContextManager[object]]
    instructions_checksum: int
    settings_checksum: int

    # A command may set these two. `notes` is JSON that is saved with each new run, for the command
    # that resumes it. `check_flags` raises `ConfigError` for a run that began under other flags.
    # Workers and `check_resume` call it.
    notes: dict[str, Any] | None
    check_flags: Callable[[Request], None] | None

    def tool_names(self) -> set[str]: ...

    def gated_names(self) -> set[str]: ...

    def may_need_approval(self) -> bool: ...

    def collect_tools(self) -> None: ...

    def preview(
        self, options: BoundedExecutionOptions | None = None, skill: LoadedSkill | None = None
    ) -> Setup: ...

    def calls_at_once(self) -> int | None: ...

    def is_priced(self) -> bool: ...

    def require_prices(self) -> None: ...

    def fleet_and_store(self) -> "tuple[FleetConnection, StoreSession]": ...

    def interrupt(self, only: trio.CancelScope | None = None) -> object: ...


class AgentRuntime:
    """It takes the arguments of `Agent`. `evaluate` is the agent's `evaluate_skill`."""

    def __init__(
        self,
        *,
        agent: object,
        name: str,
        config: AgentConfig,
        models: Iterable[Model],
        tools: Iterable[Tool | Toolset | Callable[..., Any]],
        instructions: str,
        skills: Iterable[Skill],
        evaluate: Evaluate,
        policy: Policy | None,
        ceiling: BoundedExecutionOptions | None,
        needs_approval: Iterable[str],
        store: "Store | None",
        accounts: Iterable[Account],
        fleet: "Fleet | None",
        deps_from: Callable[[dict[str, str]], Any] | None,
        hooks: Hooks | None,
    ) -> None:
        if not (deps_from is None or callable(deps_from)):
            raise ConfigError("deps_from must be a function that takes a request's metadata")
        self.name, self.deps_from = name, deps_from
        self._instructions = instructions
        self.notes = notes_of_program() if store else None
        self.check_flags: Callable[[Request], None] | None = None
        # The scope of each live run, with an event for its end if `stop_runs` is waiting for that.
        # Threads may share this, because each touches only the runs of its own `trio.run`.
        self._live: dict[RunScope, trio.Event | None] = {}
        # The outermost runs among those, and the scopes of `until_closing`, with whether they work.
        self._requests: dict[RunScope, RunContext] = {}
        self._not_requests: dict[RunScope, bool] = {}
        # This lasts from a call of `drain` until the agent is closed.
        self.is_draining = False
        # The runs that `resume_all` has warned of, which it is likely to meet again.
        self.refused_runs: set[str] = set()

        # Each model, tool, store and fleet tells `owner` what it needs kept open.
        owner = Owner(config)
        self.models = tuple(_attached(model, owner) for model in models)
        given = list(tools)
        self.toolsets = [item for item in given if isinstance(item, Toolset)]
        for toolset in self.toolsets:
            toolset.attach(owner)
        self._tools = [
            tool_from(item).attach(owner) for item in given if not isinstance(item, Toolset)
        ]
        self.skills = SkillSet(skills)
        self._tools += self.skills.as_tools(evaluate, {item.name for item in self._tools})

        if store is not None and not isinstance(store, Resource):
            raise ConfigError("store must be a Store, as in store=Store('runs.db')")
        # A function that returns the open store, if the agent has one.
        self.session = store.attach(owner) if store else None
        if fleet is not None and not isinstance(fleet, Resource):
            raise ConfigError("fleet must be a Fleet, as in fleet=Fleet('127.0.0.1:7233')")
        if fleet is not None and store is None:
            raise ConfigError("a fleet needs a store, which its workers share")
        # A function that returns the open fleet, if the agent has one.
        self.connection = fleet.attach(owner) if fleet else None
        self.accounts = checked_accounts(accounts)
        self.store, self.fleet = store, fleet
        # A batch compares these with those of its earlier rows, to notice a changed agent.
        texts = [instructions, *sorted(skill.instructions for skill in self.skills.skills)]
        self.instructions_checksum = crc32(encodable("".join(texts)).encode()) if store else 0
        fields = self.models[0].attribute("request_fields", {})
        self.settings_checksum = crc32(msgspec.json.encode(fields, order="sorted")) if store else 0

        self.resources = list(owner.resources.values())
        self._sub_agents = list(owner.sub_agents.values())
        self.needs_opening = len(self.resources) > len(self._sub_agents) or any(
            it.needs_opening for it in self._sub_agents
        )
        # A wrapper's owner may open these by hand, so they do not oblige anyone to open the agent.
        self.resources += filter(None, map(_wrapped_resource, self.models))
        self.has_toolsets = bool(self.toolsets) or any(it.has_toolsets for it in self._sub_agents)
        self.has_hooks = hooks is not None or any(it.has_hooks for it in self._sub_agents)
        self.all_models = [*self.models, *(m for it in self._sub_agents for m in it.all_models)]
        self._base = Setup(
            agent=agent,
            name=name,
            config=config,
            models=self.models,
            limits=limits_of(config),
            system="",
            tools={},
            specs=(),
            policies=() if policy is None else (policy,),
            hooks=() if hooks is None else (checked_hooks(hooks),),
            needs_approval=checked_tool_names(needs_approval, "needs_approval"),
            ceiling=ceiling,
            accounts=self.accounts,
            store=store.url if store else None,
        )
        self._set_tools(are_all_known=not self.has_toolsets)
        budgets = [self.preview().limits, *(skill.options for skill in self.skills.skills)]
        if any(cap and cap.max_cost_usd is not None for cap in (*budgets, *self.accounts)):
            self.require_prices()

    # What the agent has.

    def collect_tools(self) -> None:
        """Add the tools of the toolsets. Call this once the agent's resources are open."""
        if self.has_toolsets:
            self._set_tools(are_all_known=True)

    def _set_tools(self, *, are_all_known: bool) -> None:
        named = by_name(with_toolsets(self._tools, self.toolsets))
        specs = tuple(item.spec() for item in named.values())
        texts = self._instructions, *(toolset.instructions for toolset in self.toolsets)
        system = encodable("\n\n".join(filter(None, texts)))
        base = self._base = replace(self._base, system=system, tools=named, specs=specs)
        # Most requests differ only in their options, and the same options come again and again.
        self._plain_setup = lru_cache(64)(
            lambda options: resolve(base, Arguments(options=options), None)
        )
        if are_all_known and self.skills.skills:
            self.skills.check_tool_names(self.tool_names())
        if are_all_known and base.needs_approval:
            _check_are_tools("needs_approval", base.needs_approval, self.tool_names())

    def tool_names(self) -> set[str]:
        """The names of the tools of this agent and of all its sub-agents."""
        return set(self._own_tools()).union(*(it.tool_names() for it in self._sub_agents))

    def gated_names(self) -> set[str]:
        """Those of `tool_names` whose calls need approval."""
        own = self._base.needs_approval | self.preview().gated
        return set(own).union(*(it.gated_names() for it in self._sub_agents))

    def may_need_approval(self) -> bool:
        """Whether any tool here or in a sub-agent does, or waits. This works before opening."""
        own: list[Tool | Toolset] = [*self._base.tools.values(), *self.toolsets]
        return (
            bool(self._base.needs_approval)
            or any(item.needs_approval for item in own)
            or any(item.waits for item in self._base.tools.values())
            or any(it.may_need_approval() for it in self._sub_agents)
        )

    def tool_at(self, route: Sequence[str], extra: Sequence[Tool] = ()) -> Tool | None:
        """The last tool named in `route`, reached through the sub-agents and scripts before it.

        `extra` are the tools that were given to one request.
        """
        found = (self._own_tools() | by_name(extra)).get(route[0])
        if len(route) == 1 or not isinstance(found, SubAgentTool | ScriptTool):
            return found if len(route) == 1 else None
        sub_agent = found.sub_agent() if isinstance(found, SubAgentTool) else None
        return sub_agent.tool_at(route[1:]) if sub_agent else self.tool_at(route[1:], extra)

    def hooks_at(self, route: Sequence[str]) -> tuple[Hooks, ...]:
        """The hooks of this agent, and of the sub-agents on the way to the last tool in `route`."""
        if len(route) <= 1:
            return self._base.hooks
        found = self._own_tools().get(route[0])
        sub_agent = found.sub_agent() if isinstance(found, SubAgentTool) else None
        return self._base.hooks + (sub_agent or self).hooks_at(route[1:])

    def _own_tools(self) -> dict[str, Tool]:
        of_skills = (item for loaded in self.skills.loaded.values() for item in loaded.own_tools)
        return {item.name: item for item in of_skills} | self._base.tools

    def calls_at_once(self) -> int | None:
        """How many concurrent calls the first model takes, if it has such a limit."""
        return cast(int | None, self.models[0].attribute("max_concurrency", None))

    def fleet_and_store(self) -> "tuple[FleetConnection, StoreSession]":
        if self.connection is None or self.session is None:
            raise ConfigError(
                "only an agent with a fleet can hand runs over or work on them: "
                "give it one, as in Agent(..., fleet=Fleet('127.0.0.1:7233'))"
            )
        if self.session().is_in_memory:
            raise ConfigError("a fleet's workers cannot share a store that is in memory")
        return self.connection(), self.session()

    def session_for(self, purpose: str) -> "StoreSession":
        if self.session is None:
            raise ConfigError(f"{purpose} needs {NEEDS_A_STORE}")
        return self.session()

    def is_priced(self) -> bool:
        for entry in self.all_models:  # noqa: SIM110 (a generator costs time in every request)
            if entry.prices is None:
                return False
        return True

    def require_prices(self) -> None:
        """Have each model without prices look them up, or else raise `ConfigError`."""
        for entry in self.all_models:
            advice = "give it prices"
            if entry.prices is None:
                try:
                    entry.look_up_prices()
                except ConfigError as error:
                    advice = str(error)
            if entry.prices is None:
                raise ConfigError(
                    f"a cap on cost needs prices for every model, and {entry.name} has none: "
                    f"{advice}"
                )

    # From the arguments of a call to a run.

    def preview(
        self, options: BoundedExecutionOptions | None = None, skill: LoadedSkill | None = None
    ) -> Setup:
        """The setup that a request would get with these options and this skill."""
        if skill is None:
            return self._plain_setup(options)
        return resolve(self._base, Arguments(options=options), skill)

    def following(self, arguments: Arguments, earlier: Result[Any]) -> Arguments:
        """Add the skill that a request inherits from the `earlier` one that it comes after."""
        name = earlier.skill
        if arguments.skill is not None or name is None:
            return arguments
        if earlier.forced_skill or self.skills.seems_forced(name, earlier.messages):
            remedy = 'name another with `skill`, or drop it with skill=""'
            return replace(arguments, skill=self.skills.kept(name, arguments.text, remedy))
        return replace(arguments, continued_skill=name) if arguments.text is None else arguments

    def setup_for(self, arguments: Arguments, earlier: RunState | None = None) -> Setup:
        """Choose the skill and resolve the setup. `earlier` is the state of a run to resume."""
        parent = arguments.parent
        if earlier is not None:
            name = earlier.request.skill
            skill = None if name is None else self.skills.choose(name, None)
            setup = resolve(self._base, arguments, skill, earlier.request)
        else:
            if arguments.allowed_tools:
                known = self.tool_names() | {tool.name for tool in arguments.tools}
                _check_are_tools("allowed_tools", arguments.allowed_tools, known)
            # Whoever answers by name must not be able to answer for a tool of a sub-agent.
            for tool in split_tools(arguments.tools)[1] if arguments.tools else ():
                if tool.name in self.tool_names():
                    raise ConfigError(f"the agent has a tool named {tool.name}: use another name")
            name = arguments.skill or arguments.continued_skill
            skill = None
            if name or self.skills.skills:
                skill = self.skills.choose(name, arguments.text, arguments.history)
            if skill is None and arguments.can_use_cached_setup():
                setup = self._plain_setup(arguments.options)
            else:
                setup = resolve(self._base, arguments, skill)
        if (
            setup.limits.max_cost_usd is not None
            or (parent and parent.host.budget.cost_left() is not None)
            or (setup.accounts and any(a.max_cost_usd is not None for a in setup.accounts))
        ):
            self.require_prices()
        return setup

    def request_for(self, arguments: Arguments, setup: Setup) -> Request:
        """The part of a new request that is data, which goes into the run's first record."""
        window = last = None
        history = indexed(arguments.history)
        if setup.config.compaction != "off":
            model, window = setup.models[0].name, setup.models[0].context_tokens()
            if arguments.last_view is not None:
                last = reusable_view(arguments.last_view, history, model=model, window=window)
        own, external = split_tools(arguments.tools) if arguments.tools else ((), ())
        return Request(
            agent=setup.name,
            text=arguments.text,
            attachments=arguments.attachments,
            history=history,
            limits=setup.limits,
            skill=setup.skill,
            instructions=setup.request_instructions,
            priced=self.is_priced(),
            fixed_tokens=setup.fixed_tokens,
            max_cycle_rounds=setup.config.max_cycle_rounds,
            needs_approval=setup.needs_approval,
            pause_timeout_seconds=setup.config.pause_timeout_seconds,
            output_schema=setup.output.schema if setup.output else None,
            own_tools=tuple(tool.name for tool in own) if own else (),
            external_tools=tuple(astuple(tool.spec()) for tool in external) if external else (),
            max_output_tokens=arguments.max_output_tokens,
            user_data=arguments.user_data,
            notes=self.notes,
            accounts=setup.accounts,
            instructions_checksum=self.instructions_checksum,
            has_window=window is not None,
            last_view=last,
            is_skill_forced=bool(arguments.skill),
            has_deps=arguments.deps is not None or self.deps_from is not None,
            settings_checksum=self.settings_checksum,
            conversation=arguments.conversation,
            metadata=arguments.metadata,
            allowed_tools=arguments.allowed_tools,
            hooks=names_of(setup.hooks),
            blocked=arguments.blocked,
        )

    def start(
        self, arguments: Arguments, setup: Setup, journal: Journal, earlier: RunState | None
    ) -> Run:
        return start_run(
            setup,
            journal,
            earlier or self.request_for(arguments, setup),
            parent=arguments.parent,
            deps=arguments.deps,
            listener=arguments.on_event,
            cancel_scope=arguments.cancel_scope,
            began_at=arguments.began_at,
        )

    # The live runs.

    async def execute(self, run: Run, listener: Listener | None) -> Result[Any]:
        """Execute a run that `start` has prepared, and return its result."""
        context = run.context
        self._live[context.scope] = None
        if context.outer is None:
            self._requests[context.scope], context.journal.is_draining = context, self.is_draining
        try:
            await run.execute()
        except trio.Cancelled:
            # The caller of `handle` gets no result now, but the reader of a stream still can.
            if isinstance(listener, ResultListener):
                listener.interrupted = run.result()
            raise
        finally:
            self._requests.pop(context.scope, None)
            self._forget(context.scope)
        return run.result()

    @contextmanager
    def placeholder_scope(self, arguments: Arguments, setup: Setup) -> Iterator[RunScope]:
        """Count work that is not a run, or not yet, as a live run, so that closing stops it too."""
        scope = RunScope.under(
            arguments.parent.scope if arguments.parent else None,
            setup.limits,
            began_at=None,
            grace_seconds=setup.config.grace_seconds,
            is_nested=False,
            callers_scope=arguments.cancel_scope,
        )
        self._live[scope] = None
        try:
            yield scope
        finally:
            self._forget(scope)

    @contextmanager
    def until_closing(
        self, arguments: Arguments, *, is_worker: bool = False
    ) -> Iterator[trio.CancelScope]:
        """Yield a scope to enter, which is cancelled when the agent is closed or interrupted.

        A worker's is also cancelled by `drain`.
        """
        with self.placeholder_scope(arguments, self.preview()) as scope:
            scope.use_cancel_scope(closing := trio.CancelScope())
            if is_worker and self.is_draining:
                closing.cancel()
            self._not_requests[scope] = is_worker
            try:
                yield closing
            finally:
                del self._not_requests[scope]

    def count_requests(self) -> int:
        return len(self._requests)

    def live_request(self, run_id: str) -> RunContext | None:
        return next((it for it in list(self._requests.values()) if it.run_id() == run_id), None)

    async def drain(self, seconds: float) -> None:
        """Implement `Agent.drain`. `_run/draining.py` explains how each request stops."""

        def unfinished() -> list[RunScope]:
            scopes = (it for it in list(self._live) if it not in self._not_requests)
            return [scope for scope in scopes if scope.is_in_this_trio_run()]

        self.is_draining = True
        for scope, is_worker in list(self._not_requests.items()):
            if is_worker:
                scope.cancel(scope.now())
        with trio.move_on_after(seconds):
            while scopes := unfinished():
                for request in filter(None, map(self._requests.get, scopes)):
                    stop_if_idle(request)
                await trio.sleep(POLL_SECONDS)
        for request in filter(None, map(self._requests.get, scopes := unfinished())):
            if not stop_if_idle(request):
                logger.warning(
                    "draining took too long, and cuts off a call of %s",
                    request.run_id() or "a request",
                )
        await self._stop(scopes)

    def interrupt(self, only: trio.CancelScope | None = None) -> list[RunScope]:
        """Cancel this thread's runs in a way that lets stored ones be resumed.

        `only` picks out one request by its `cancel_scope`.
        """
        scopes = [scope for scope in list(self._live) if scope.is_in_this_trio_run()]
        if only is not None:
            scopes = [scope for scope in scopes if scope.callers_scope is only]
        for scope in scopes:
            scope.cancel(scope.now())
        return scopes

    async def stop_runs(self) -> None:
        """Interrupt this thread's runs, because the agent is closing."""
        await self._stop(self.interrupt())
        self.is_draining = False

    async def _stop(self, scopes: list[RunScope]) -> None:
        """Cancel these live scopes, and wait a bounded time for them to end. It is shielded."""
        ends = {scope: self._live[scope] or trio.Event() for scope in scopes}
        self._live.update(ends)
        for scope in scopes:
            scope.cancel(scope.now())
        with trio.move_on_after(self._base.config.grace_seconds + _UNWIND_SECONDS, shield=True):
            for ended in ends.values():
                await ended.wait()

    def _forget(self, scope: RunScope) -> None:
        if (ended := self._live.pop(scope)) is not None:
            ended.set()


def checked_hooks(hooks: Hooks) -> Hooks:
    if not isinstance(hooks, Hooks):
        raise ConfigError("hooks must be a Hooks, as in hooks=Hooks(on_reply=function)")
    return hooks


def _check_are_tools(what: str, names: frozenset[str], known: set[str]) -> None:
    if name := min(names - known, default=None):
        raise ConfigError(f"{what}: no tool is named {name[:80]!r}{suggest(name, sorted(known))}")


def _attached(model: Model, owner: Owner) -> ModelEntry:
    check_model(model)
    if isinstance(model, AbstractAsyncContextManager):
        owner.hold(model)
    return ModelEntry.of(model)


def _wrapped_resource(entry: ModelEntry) -> Resource | None:
    """The built-in model inside a wrapper, unless a wrapper can be entered and so sees to it."""
    first = next((it for it in entry.chain if isinstance(it, AbstractAsyncContextManager)), None)
    return first if first is not entry.model and isinstance(first, Resource) else None
