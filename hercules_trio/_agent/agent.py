"""`Agent`: the public class for Trio, which `aio.Agent` and `sync.Agent` wrap.

Its methods check their arguments and choose a path. A plain or nested request runs at once, a
request with a store goes through `stored.py`, and one with a fleet through `_fleet/remote.py`. All
three paths end in the same loop, `_run/loop.py`.
"""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TYPE_CHECKING, Any, Generic, Unpack

import trio

from .._limits.context import DepsT
from .._model import Model
from .._resource import Resource, all_open
from .._run.context import run_of
from .._run.journal import Journal
from .._skills import Skill
from .._tool.tool import Decision, Policy, TaskTool, Tool, Toolset, name_for_agent
from .._types.account import Account
from .._types.errors import require_trio
from .._types.limits import AgentConfig, BoundedExecutionOptions
from .._types.result import OutputT, Result
from .._util.errors import ConfigError
from ..events import Listener
from .arguments import (
    Arguments,
    HandleOptions,
    ResumeOptions,
    StreamOptions,
    check_names,
    checked,
    checked_request,
    context_to_join,
    takes,
)
from .runtime import DRAIN_SECONDS, AgentInspection, AgentRuntime
from .stream import EventStream, open_stream

if TYPE_CHECKING:
    from .._fleet.fleet import Fleet
    from .._fleet.remote import FleetRequest
    from .._store.store import Store


_NEEDS_A_STORE = "a store: give the agent one, as in Agent(..., store=Store('runs.db'))"


class Agent(Resource, Generic[DepsT]):
    """Runs a model and its tools under limits, for any number of requests at once, on Trio.

    Enter it with `async with` to open its connections, workers and sub-agents. Leaving it cancels
    its live requests, which return `cancelled`. It serves one `trio.run` at a time, unless it has
    nothing to open.

    Args:
        model: One from `hercules_trio.models`, or any other `Model`.
        tools: Tools, plain functions to make tools of, and MCP servers.
        config: The default limits, and how tools are treated.
        instructions: The system text.
        skills: Instructions, tools and limits for particular kinds of request.
        policy: Sees every call in a request's tree before it runs.
        fallbacks: Models to try in order when `model` fails.
        ceiling: Limits that no request, skill or nested run may exceed.
        name: Names the agent in events, and as a tool. Only an agent of that name resumes its runs.
        store: Saves every request, so that it can pause and be resumed.
        needs_approval: The names of tools whose calls wait for a decision, at any depth.
        accounts: Caps that every request counts against. They need a store.
        fleet: Its workers run the requests, in place of this process. It needs a store.
    """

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
        self.config = config = config or AgentConfig()
        if not isinstance(config, AgentConfig):
            raise ConfigError(f"config must be an AgentConfig, not a {type(config).__name__}")
        self.name = name
        self._runtime = AgentRuntime(
            agent=self,
            name=name,
            config=config,
            models=(model, *fallbacks),
            tools=tools,
            instructions=instructions,
            skills=skills,
            evaluate=self.evaluate_skill,
            policy=policy,
            ceiling=ceiling,
            needs_approval=needs_approval,
            store=store,
            accounts=accounts,
            fleet=fleet,
        )
        self._suits_many_threads = not self._runtime.needs_opening

    @takes(HandleOptions)
    async def handle(
        self,
        text: str | None,
        options: BoundedExecutionOptions | None = None,
        **keywords: Unpack[HandleOptions[DepsT, OutputT, trio.CancelScope]],
    ) -> Result[OutputT]:
        """Answer `text` within the limits. Every way of stopping gives a `Result`.

        Cancelling a scope around this call raises `trio.Cancelled` through it, after the clean-up.
        During a tool call, the run joins that request one level deeper. A request that cannot
        start, such as one for an unknown skill, raises `ConfigError`. One whose stored run is
        already running raises `RunInUse`.

        Args:
            text: The request, or `None` to continue `history` with a fresh budget.
            options: Limits for this request, which win over those of its skill and the agent.
        """
        check_names("handle", keywords, HandleOptions)
        runtime = self._open_runtime()
        arguments = checked_request(text, options, keywords)
        if isinstance(arguments.after, Result):
            arguments = runtime.following(arguments, arguments.after)
        outer = run_of(arguments.parent)

        # A nested run is part of the outer request, so it never uses this agent's fleet or store.
        if not arguments.wait or (runtime.fleet is not None and outer is None):
            return await self._remote(arguments).handle()
        if runtime.store is not None and outer is None:
            from .stored import handle_stored

            return await handle_stored(runtime, arguments)
        if arguments.run_id is not None or isinstance(arguments.after, str):
            remedy = "a request of its own: pass detached=True" if outer else _NEEDS_A_STORE
            raise ConfigError(f"a run id needs {remedy}")
        if arguments.after is not None:
            arguments.take_history_from_result()

        journal, earlier = outer.journal if outer else Journal(), None
        if outer and arguments.parent:
            # After a restart, a sub-agent's call finds the run that it had begun.
            earlier = journal.take_earlier_run(arguments.parent.step, runtime.name, arguments.text)
        setup = runtime.setup_for(arguments, earlier)
        if setup.gated and outer is None:
            raise ConfigError(f"{min(setup.gated)} needs approval, which needs {_NEEDS_A_STORE}")
        if setup.accounts and journal.writer is None:
            whose = "the outermost request to have " if outer else ""
            raise ConfigError(
                f"the account {setup.accounts[0].name!r} needs {whose}{_NEEDS_A_STORE}"
            )
        run = runtime.start(arguments, setup, journal, earlier)
        return await runtime.execute(run, arguments.on_event)

    @takes(ResumeOptions)
    async def resume(
        self,
        run_id: str,
        decisions: Mapping[str, Decision] | None = None,
        **keywords: Unpack[ResumeOptions[DepsT, OutputT, trio.CancelScope]],
    ) -> Result[OutputT]:
        """Continue a stored run on what is left of its limits. A finished run gives its result.

        It raises `RunInUse` if the run is running or queued. An unknown run, or a decision that
        cannot be applied, is a `ConfigError` and changes nothing. Cancelling a scope around this
        call leaves the run open to resuming, and cancelling `cancel_scope` finishes it for good.

        The keyword arguments are those of `handle` that cannot be stored, so pass them again. Here
        each of `accounts` replaces any account of its name in the run, and so can raise a cap.

        Args:
            run_id: The `Result.run_id` of the run.
            decisions: For each pending call's id: `True`, `False`, a `Deny` or corrected arguments.
        """
        check_names("resume", keywords, ResumeOptions)
        runtime = self._open_runtime()
        if runtime.store is None:
            raise ConfigError(f"resuming needs {_NEEDS_A_STORE}")
        from .stored import resume_stored

        context, arguments = context_to_join(), checked(keywords)
        # A stored run is a request of its own. It can be under a root, but in no other run.
        arguments.parent = None if run_of(context) else context
        arguments.lifted = arguments.accounts
        if not arguments.wait or runtime.fleet is not None:
            return await self._remote(arguments).resume(run_id, decisions)
        return await resume_stored(runtime, arguments, run_id, decisions)

    async def wait_for(
        self, run_id: str, *, output_type: type[OutputT] | dict[str, Any] | None = None
    ) -> Result[OutputT]:
        """Wait until the fleet has finished, paused or interrupted a run, and return its result.

        Cancelling the wait leaves the run going.
        """
        self._open_runtime()
        return await self._remote(checked({"output_type": output_type})).wait_for(run_id)

    async def work(
        self,
        *,
        concurrency: int | None = None,
        deps: DepsT | None = None,
        on_event: Listener | None = None,
        drain_seconds: float = DRAIN_SECONDS,
    ) -> None:
        """Be a worker of the agent's fleet, until this is cancelled or the agent is closed.

        Once cancelled it takes nothing new, and hands each run to another worker as soon as the run
        has no call in flight. Closing the agent hands the runs over at once, and cuts off calls.

        Args:
            concurrency: How many runs at once: by default 20, or fewer if the model takes fewer.
            drain_seconds: How long calls in flight may take once this is cancelled.
        """
        runtime, arguments = self._open_runtime(), checked({"deps": deps, "on_event": on_event})
        from .._fleet.worker import work

        await work(runtime, arguments, concurrency=concurrency, drain_seconds=drain_seconds)

    @takes(StreamOptions)
    def stream(
        self,
        text: str | None,
        options: BoundedExecutionOptions | None = None,
        **keywords: Unpack[StreamOptions[DepsT, OutputT]],
    ) -> AbstractAsyncContextManager[EventStream[OutputT]]:
        """Run `handle` in an `async with` block that gives its events, and then its `result`.

        A slow reader loses no text and holds up no deadline. Leaving early cancels the request.

        Args:
            text: The request, as for `handle`.
            options: Limits for this request.
        """
        check_names("stream", keywords, StreamOptions)

        async def handle(listener: Listener, scope: trio.CancelScope) -> Result[Any]:
            given: dict[str, Any] = {**keywords, "on_event": listener, "cancel_scope": scope}
            return await self.handle(text, options, **given)

        return open_stream(handle, keywords.get("on_event"))

    async def process_message(self, text: str) -> Result[Any]:
        """`handle` with no options."""
        return await self.handle(text)

    async def evaluate_skill(self, name: str, text: str) -> Result[Any]:
        """`handle` with the skill `name` forced."""
        return await self.handle(text, skill=name)

    def as_tool(
        self,
        name: str | None = None,
        description: str | None = None,
        *,
        options: BoundedExecutionOptions | None = None,
        timeout_seconds: float | None = None,
    ) -> Tool:
        """This agent as a tool with one argument, `task`, for another agent to call.

        That agent opens and closes this one. Each call is a nested run, which spends from the
        caller's budget and is cancelled with the caller's request.

        Args:
            name: The tool's name. By default it is made from the agent's.
            description: Tells the calling model what to use it for.
            options: Limits for each nested run, within what the request has left.
            timeout_seconds: Past this, the calling model reads an error and goes on.
        """

        async def handle(task: str) -> Result[Any]:
            return await self.handle(task, options)

        if options and options.max_cost_usd is not None:
            self._runtime.require_prices()
        name = name or name_for_agent(self.name)
        description = description or f"Give a task to {self.name}, and get its answer."
        sub_agent = self, self._runtime
        return TaskTool(
            name, description, handle, sub_agent=sub_agent, timeout_seconds=timeout_seconds
        )

    def _remote(self, arguments: Arguments) -> "FleetRequest":
        from .._fleet.remote import FleetRequest

        return FleetRequest(self._runtime, *self._runtime.fleet_and_store(), arguments)

    def _open_runtime(self) -> AgentRuntime:
        """Return the runtime, after checking that the agent can be used here and now."""
        require_trio(self)
        if self._runtime.needs_opening and not self._is_open_here():
            raise RuntimeError(
                "this agent is not open: use it inside `async with agent:`, "
                "or in plain code `with agent:`"
            )
        return self._runtime

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[None]:
        async with all_open(self._runtime.resources):
            self._runtime.collect_tools()
            try:
                yield
            finally:
                await self._runtime.stop_runs(self.config.grace_seconds)


def inspect_agent(agent: Agent[Any]) -> AgentInspection:
    """Look inside an agent. This is for the commands, `serve` and `batch`, and is not public."""
    return agent._runtime
