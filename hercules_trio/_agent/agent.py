"""`Agent`: the public class for Trio, which `aio.Agent` and `sync.Agent` wrap.

Its methods check their arguments and choose a path. A plain or nested request runs at once, a
request with a store goes through `stored.py`, and one with a fleet through `_fleet/remote.py`. All
three paths end in the same loop, `_run/loop.py`. `background.py` runs a stored request in a task of
its own, and `steering.py` reaches a run that another task or process has.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Unpack

import trio

from .._limits.context import DepsT
from .._model import Model
from .._resource import Resource, all_open
from .._run.context import run_of
from .._run.journal import Journal
from .._run.state import Decided
from .._skills import Skill
from .._tool.tool import Decision, Hooks, Policy, TaskTool, Tool, Toolset, name_for_agent
from .._types.account import Account
from .._types.errors import require_trio
from .._types.labels import check_run_id, checked_decider
from .._types.limits import AgentConfig, BoundedExecutionOptions, check_amount, check_count
from .._types.messages import UserMessage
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
    checked_listener,
    checked_request,
    context_to_join,
    takes,
)
from .inputs import start_after_callbacks
from .runtime import DRAIN_SECONDS, NEEDS_A_STORE, AgentInspection, AgentRuntime
from .stream import EventStream, open_stream

if TYPE_CHECKING:
    from .._fleet.fleet import Fleet
    from .._fleet.remote import FleetRequest
    from .._store.store import Store
    from .._store.watching import Watch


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
        deps_from: A function, plain or async, that makes `deps` from a request's metadata, so that
            any process can resume the run. It is not called for a request that is given `deps`.
        hooks: See and change text before it is stored, streamed or sent to a model.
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
        deps_from: Callable[[dict[str, str]], DepsT | Awaitable[DepsT]] | None = None,
        hooks: Hooks | None = None,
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
            deps_from=deps_from,
            hooks=hooks,
        )
        self._suits_many_threads = not self._runtime.needs_opening

    @property
    def store(self) -> "Store":
        """The agent's store. It is a `ConfigError` if the agent has none."""
        if self._runtime.store is None:
            raise ConfigError("this agent has no store: give it one, as in store=Store('runs.db')")
        return self._runtime.store

    @property
    def tool_names(self) -> set[str]:
        """The names of its own and its sub-agents' tools. An MCP server's come once it is open."""
        return self._runtime.tool_names()

    @property
    def has_hooks(self) -> bool:
        """Whether it has hooks, or any of its sub-agents has."""
        return self._runtime.has_hooks

    @property
    def requests_in_flight(self) -> int:
        """How many requests it is running in this process, those in the background included."""
        return self._runtime.count_requests()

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
        already running, or whose conversation has a turn that is not over, raises `RunInUse`.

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
        if outer is None and runtime.fleet is not None:
            return await self._remote(arguments).handle()
        if not arguments.wait:
            runtime.session_for("wait=False")
            from .background import in_background
            from .stored import handle_stored

            return await in_background(arguments, partial(handle_stored, runtime, arguments))
        if outer is None and runtime.store is not None:
            # `resume` needs `steering`, and by then the program may have given up its privileges.
            from . import steering  # noqa: F401
            from .stored import handle_stored

            return await handle_stored(runtime, arguments)
        has_id = arguments.run_id is not None or isinstance(arguments.after, str)
        if has_id or arguments.conversation is not None:
            remedy = "a request of its own: pass detached=True" if outer else NEEDS_A_STORE
            raise ConfigError(f"{'a run id' if has_id else 'a conversation'} needs {remedy}")
        if arguments.after is not None:
            arguments.take_history_from_result()

        journal, earlier = outer.journal if outer else Journal(), None
        if outer and arguments.parent:
            # After a restart, a sub-agent's call finds the run that it had begun.
            earlier = journal.take_earlier_run(arguments.parent.step, runtime.name, arguments.text)
        setup = runtime.setup_for(arguments, earlier)
        if setup.gated and outer is None:
            raise ConfigError(f"{min(setup.gated)} needs approval, which needs {NEEDS_A_STORE}")
        if setup.accounts and journal.writer is None:
            whose = "the outermost request to have " if outer else ""
            raise ConfigError(
                f"the account {setup.accounts[0].name!r} needs {whose}{NEEDS_A_STORE}"
            )
        if setup.hooks or runtime.deps_from or arguments.metadata:
            run = await start_after_callbacks(runtime, arguments, setup, journal, earlier)
        else:
            run = runtime.start(arguments, setup, journal, earlier)
        return await runtime.execute(run, arguments.on_event)

    @takes(ResumeOptions)
    async def resume(
        self,
        run_id: str,
        decisions: Mapping[str, Decision] | None = None,
        message: UserMessage | str | None = None,
        decided_by: str | None = None,
        **keywords: Unpack[ResumeOptions[DepsT, OutputT, trio.CancelScope]],
    ) -> Result[OutputT]:
        """Continue a stored run on what is left of its limits. A finished run gives its result.

        It raises `RunInUse` if the run is running or queued, unless all the decisions answer calls
        that wait or are about to. Those are saved for the run's owner. With `wait=False`, it also
        accepts decisions that the run already has. An unknown run, or a decision that cannot be
        applied, is a `ConfigError` and changes nothing. Cancelling a scope around this call leaves
        the run open to resuming, and cancelling `cancel_scope` finishes it for good.

        The keyword arguments are those of `handle` that cannot be stored, so pass them again. Here
        each of `accounts` replaces any account of its name in the run, and so can raise a cap.

        Args:
            run_id: The `Result.run_id` of the run.
            decisions: For each pending call's id: `True`, `False`, a `Deny` or corrected arguments.
                A call that has returned `Wait` takes an `Answer` or a `Deny`.
            message: What the user has said besides. It is saved together with the decisions, and
                only if one of them is new, so that repeating the call does not repeat it.
            decided_by: The name of whoever has made the decisions, which is saved with them.
        """
        check_names("resume", keywords, ResumeOptions)
        runtime = self._open_runtime()
        runtime.session_for("resuming")
        from . import steering
        from .background import in_background
        from .stored import resume_stored

        context, arguments = context_to_join(), checked(keywords)
        # A stored run is a request of its own. It can be under a root, but in no other run.
        arguments.parent = None if run_of(context) else context
        arguments.lifted = arguments.accounts
        if decided_by is not None:
            arguments.decided_by = checked_decider(decided_by)
        if message is not None:
            if not decisions:
                raise ConfigError("resume takes a message only with decisions: use send")
            arguments.message = await steering.record_of(runtime, arguments, run_id, message)

        async def attempt(decided: Mapping[str, Decided]) -> Result[Any]:
            if runtime.fleet is not None:
                return await self._remote(arguments).resume(run_id, decided)
            request = partial(resume_stored, runtime, arguments, run_id, decided)
            return await (request() if arguments.wait else in_background(arguments, request))

        return await steering.resume(runtime, arguments, run_id, decisions, attempt)

    async def check_resume(self, run_id: str, *, same_origin: bool = True) -> None:
        """Raise `ConfigError`, with the reason, if this agent is not the one to continue a run.

        That is so if it lacks anything that the run needs, such as the tool of a pending call. This
        changes nothing, so call it before you ask a person for a decision.

        Args:
            run_id: The `Result.run_id` of the run.
            same_origin: Also refuse a run that began under another configuration file or, if this
                agent has the default name, in another program.
        """
        runtime = self._open_runtime()
        from .resumable import check_resume

        await check_resume(runtime, run_id, same_origin=same_origin)

    async def send(self, run_id: str, text: str) -> bool:
        """Add a user's message to a stored run, from any process. Its next turn reads the message.

        Return `True` if the message is or will be in the run's transcript. Return `False` if the
        run has finished, or if `on_input` denies the message, which stops the run with `blocked`. A
        paused or interrupted run reads the message when it is resumed.
        """
        runtime = self._open_runtime()
        from .steering import send

        resume = partial(self.resume, run_id, wait=runtime.fleet is None)
        return await send(runtime, run_id, text, resume)

    @asynccontextmanager
    async def watch(
        self, run_id: str, after: int = 0, *, follow: bool = True
    ) -> AsyncIterator["Watch"]:
        """Give a stored run's events, past and then live, in an `async with` block.

        It works from any process, and ends when the run pauses or ends. After a crash or a deploy
        it waits up to a minute for the run to be resumed. Leaving does not cancel the run.

        Args:
            run_id: The `Result.run_id` of the run.
            after: The `seq` of the last event that an earlier watch gave.
            follow: `False` ends the watch after the events that the run has so far.
        """
        with closing(await begin_watch(self, run_id, after, follow=follow)) as watch:
            yield watch

    async def wait_for(
        self, run_id: str, *, output_type: type[OutputT] | dict[str, Any] | None = None
    ) -> Result[OutputT]:
        """Wait until a stored run has finished, paused or been interrupted, and return its result.

        Any process may be running it. Cancelling the wait leaves the run going.
        """
        runtime, arguments = self._open_runtime(), checked({"output_type": output_type})
        if runtime.fleet is not None:
            return await self._remote(arguments).wait_for(run_id)
        from .background import wait_for

        return await wait_for(runtime, arguments, run_id)

    async def drain(self, seconds: float) -> None:
        """Stop every request between two steps, and wait for that. Call it before a deploy.

        Calls in flight get `seconds` to finish, and are then cut off. The requests return
        `cancelled`, and stored runs are left `interrupted` for `resume_all`. Until the agent is
        closed, a new request is saved and stopped in the same way, and `work` takes nothing.
        """
        check_amount("seconds", seconds)
        await self._open_runtime().drain(seconds)

    async def resume_all(
        self,
        *,
        where: Mapping[str, str] | None = None,
        deps: DepsT | None = None,
        on_event: Listener | Iterable[Listener] | None = None,
    ) -> list[str]:
        """Resume in the background this agent's runs that were cut off, and return their ids.

        Those are the runs that a crash, a deploy or a cancelled caller has left `interrupted`. One
        that stopped with an error, or at an account's cap, waits for `resume`. A run that cannot be
        resumed is logged and left as it is. Any number of processes may call this at any time.

        Args:
            where: Resume only the runs whose metadata has these pairs.
            deps: The `deps` of every run, for an agent that has no `deps_from`.
            on_event: The listener of every run.
        """
        runtime, listener = self._open_runtime(), checked_listener(on_event)
        from .background import resume_all

        resume = partial(self.resume, wait=False, deps=deps, on_event=listener)
        return await resume_all(runtime, where, resume)

    async def work(
        self,
        *,
        concurrency: int | None = None,
        deps: DepsT | None = None,
        on_event: Listener | Iterable[Listener] | None = None,
        drain_seconds: float = DRAIN_SECONDS,
    ) -> None:
        """Be a worker of the agent's fleet, until this is cancelled or the agent drains or closes.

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

        return open_stream(handle, checked_listener(keywords.get("on_event")))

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
                await self._runtime.stop_runs()


async def begin_watch(agent: Agent[Any], run_id: str, after: int, *, follow: bool) -> "Watch":
    """Check the arguments of `watch`, and return a watch that the caller must close."""
    session = agent._open_runtime().session_for("watch")
    from .._store.watching import Watch

    check_run_id(run_id)
    check_count("after", after, most=2**53)
    return Watch(session, await session.wait_until_saved(run_id), after, follow=follow)


def open_runtime(agent: Agent[Any]) -> AgentRuntime:
    """The runtime of an open agent, for `replay.py`, which starts a run without `handle`."""
    return agent._open_runtime()


def inspect_agent(agent: Agent[Any]) -> AgentInspection:
    """Look inside an agent. This is for the commands, `serve` and `batch`, and is not public."""
    return agent._runtime
