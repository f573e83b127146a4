"""`Agent` for asyncio programs.

The agent loop runs on Trio, in a background thread. Your async tools, policies and listeners run on
your own event loop. The methods here only pass calls between the two; see `_portal/` for how.
"""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, Unpack

from ._agent.arguments import HandleOptions, ResumeOptions, StreamOptions, check_names, takes
from ._agent.runtime import DRAIN_SECONDS
from ._limits.context import DepsT
from ._portal.agent import AgentHolder, BridgedAgent, BridgedStream, CancelScope, relay_for
from ._portal.asyncio_callbacks import LoopCallback, on_loop, skill_for_asyncio, tool_for_asyncio
from ._skills import Skill
from ._tool.tool import Decision
from ._types.account import Account, Spent
from ._types.limits import BoundedExecutionOptions, StopReason
from ._types.messages import UserMessage
from ._types.result import OutputT, Result
from ._util.asyncio_caller import LoopCaller
from ._util.trio_thread import PortalCall, never, trio_thread
from .events import Event, Listener

if TYPE_CHECKING:
    from datetime import datetime

    from ._store.store import RunOrder, Store
    from ._store.watching import Watch
    from ._types.details import AccountInfo, Prompt, RunDetails, RunInfo, RunStatus

__all__ = ["Agent", "AgentStore", "CancelScope", "EventStream"]

# A watch stops reading once its caller has this many events to catch up on.
_MOST_READ_AHEAD = 64


class Agent(BridgedAgent[DepsT]):
    """`hercules_trio.Agent` under asyncio, with the same arguments. Enter it with `async with`.

    Async tools and handlers, policies, hooks and listeners run on the loop that makes the request,
    with its context variables. Cancelling the task that awaits a method cancels its request, and
    `CancelledError` is raised after the clean-up.
    """

    async def __aenter__(self) -> Self:
        caller = LoopCaller()
        holder = AgentHolder(self._core, caller)
        await caller.start_and_wait(holder.portal_call, until=holder.has_begun)
        holder.portal_call.outcome()
        self._holders.append(holder)
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        await LoopCaller().run(partial(self._holders.pop().leave, error))

    @takes(HandleOptions, CancelScope)
    async def handle(
        self,
        text: str | None,
        options: BoundedExecutionOptions | None = None,
        **keywords: Unpack[HandleOptions[DepsT, OutputT, CancelScope]],
    ) -> Result[OutputT]:
        """Answer `text` within the limits, as `hercules_trio.Agent.handle` does.

        Cancelling the awaiting task cancels the request, and `CancelledError` is raised after the
        clean-up. To get a result instead, cancel its `cancel_scope`.

        Args:
            text: The request, or `None` to continue `history` with a fresh budget.
            options: Limits for this request, which win over those of its skill and the agent.
        """
        caller = LoopCaller()
        return await caller.run(self._bridged_handle(caller, text, options, keywords))

    @takes(ResumeOptions, CancelScope)
    async def resume(
        self,
        run_id: str,
        decisions: Mapping[str, Decision] | None = None,
        message: UserMessage | str | None = None,
        decided_by: str | None = None,
        **keywords: Unpack[ResumeOptions[DepsT, OutputT, CancelScope]],
    ) -> Result[OutputT]:
        """Continue a stored run, as `hercules_trio.Agent.resume` does.

        Args:
            run_id: The `Result.run_id` of the run.
            decisions: For each pending call's id: `True`, `False`, a `Deny` or corrected arguments.
            message: What the user has said besides, to be saved with the decisions.
            decided_by: The name of whoever has made the decisions, which is saved with them.
        """
        caller = LoopCaller()
        return await caller.run(
            self._bridged_resume(caller, (run_id, decisions, message, decided_by), keywords)
        )

    async def check_resume(self, run_id: str, *, same_origin: bool = True) -> None:
        """Check that it can continue a run, as `hercules_trio.Agent.check_resume` does."""
        await LoopCaller().run(partial(self._core.check_resume, run_id, same_origin=same_origin))

    async def send(self, run_id: str, text: str) -> bool:
        """Add a user's message to a stored run, as `hercules_trio.Agent.send` does."""
        return await LoopCaller().run(partial(self._core.send, run_id, text))

    def watch(
        self, run_id: str, after: int = 0, *, follow: bool = True
    ) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        """Give a stored run's events in a block, as `hercules_trio.Agent.watch` does."""
        return _Watch(partial(self._open_watch, run_id, after, follow))

    async def drain(self, seconds: float) -> None:
        """Stop every request between two steps, as `hercules_trio.Agent.drain` does."""
        await LoopCaller().run(partial(self._core.drain, seconds))

    async def resume_all(
        self,
        *,
        where: Mapping[str, str] | None = None,
        deps: DepsT | None = None,
        on_event: Listener | Iterable[Listener] | None = None,
    ) -> list[str]:
        """Resume the runs that were cut off, as `hercules_trio.Agent.resume_all` does."""
        caller = LoopCaller()
        return await caller.run(self._bridged_resume_all(caller, where, deps, on_event))

    async def wait_for(
        self, run_id: str, *, output_type: type[OutputT] | dict[str, Any] | None = None
    ) -> Result[OutputT]:
        """Wait for the result of a stored run, as `hercules_trio.Agent.wait_for` does."""
        return await LoopCaller().run(partial(self._core.wait_for, run_id, output_type=output_type))

    async def work(
        self,
        *,
        concurrency: int | None = None,
        deps: DepsT | None = None,
        on_event: Listener | Iterable[Listener] | None = None,
        drain_seconds: float = DRAIN_SECONDS,
    ) -> None:
        """Work on the runs of the agent's fleet, as `hercules_trio.Agent.work` does."""
        caller = LoopCaller()
        work = partial(self._core.work, concurrency=concurrency, drain_seconds=drain_seconds)
        await caller.run(partial(work, deps=deps, on_event=relay_for(caller, on_event)))

    @takes(StreamOptions)
    def stream(
        self,
        text: str | None,
        options: BoundedExecutionOptions | None = None,
        **keywords: Unpack[StreamOptions[DepsT, OutputT]],
    ) -> AbstractAsyncContextManager[EventStream[OutputT]]:
        """Run `handle` in an `async with` block that gives its events, and then its `result`.

        Leaving early cancels the request. Any task may do that, so the block may be in an async
        generator that a framework closes.

        Args:
            text: The request, or `None` to continue `history` with a fresh budget.
            options: Limits for this request, which win over those of its skill and the agent.
        """
        check_names("stream", keywords, StreamOptions)
        return _StreamBlock(lambda caller: self._streaming(caller, text, options, keywords))

    async def process_message(self, text: str) -> Result[Any]:
        """`handle` with no options."""
        return await self.handle(text)

    async def evaluate_skill(self, name: str, text: str) -> Result[Any]:
        """`handle` with the skill `name` forced."""
        return await self.handle(text, skill=name)

    @property
    def store(self) -> AgentStore:
        """The agent's `Store`, with methods that asyncio can await."""
        return AgentStore(self._require_store())

    def _adapt_tool(self, given: Any) -> Any:
        return tool_for_asyncio(given)

    def _adapt_skill(self, skill: Skill) -> Skill:
        return skill_for_asyncio(skill)

    def _adapt_callback(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        return LoopCallback(name, function)

    def _override_of_handle(self) -> Callable[..., Awaitable[Result[Any]]] | None:
        if type(self).handle is Agent.handle:
            return None
        return partial(on_loop, self.name, self.handle)


class EventStream(Generic[OutputT]):
    """What `Agent.stream` returns. Iterate over it for the events.

    Waiting for an event can be cancelled, and no event is lost.
    """

    def __init__(self, streaming: BridgedStream[OutputT], caller: LoopCaller) -> None:
        self._streaming, self._caller = streaming, caller

    @property
    def result(self) -> Result[OutputT]:
        """The result, once the events have ended or the block is left, even by a cancellation."""
        return self._streaming.result()

    def cancel(self) -> None:
        """Stop the request. Its remaining events still arrive, and its result says `cancelled`."""
        self._streaming.cancel()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        buffer = self._streaming.buffer
        if not buffer.has_any():
            await self._caller.wait(until=buffer.has_any)
        if (event := buffer.take()) is None:
            self._streaming.portal_call.outcome()
            raise StopAsyncIteration
        return event


class _StreamBlock(AbstractAsyncContextManager[EventStream[OutputT]]):
    """The context manager of a stream.

    It is a class because `asynccontextmanager` would make an async generator. A loop that is
    shutting down could close that at the same time as a generator of the user's that is using it.
    """

    def __init__(self, begin: Callable[[LoopCaller], BridgedStream[OutputT]]) -> None:
        self._begin = begin

    async def __aenter__(self) -> EventStream[OutputT]:
        caller = self._caller = LoopCaller()
        streaming = self._streaming = self._begin(caller)
        # Wait for the first event, so that a request that cannot start raises here.
        await caller.start_and_wait(streaming.portal_call, until=streaming.buffer.has_any)
        streaming.portal_call.outcome()
        return EventStream(streaming, caller)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._streaming.leave(error)
        await self._caller.wait_for_cleanup()
        self._streaming.portal_call.outcome()


class _Watch(AbstractAsyncContextManager[AsyncIterator[Event]]):
    """The block of a watch, and its events. Any task may leave it.

    A call into the Trio thread for each piece of text would cost more than the piece. So one call
    goes on reading for as long as the caller keeps up.
    """

    def __init__(self, begin: Callable[[], Awaitable[Watch]]) -> None:
        self._begin = begin
        self._events: deque[Event] = deque()
        self._reading: tuple[PortalCall[None], LoopCaller] | None = None
        self._is_over = False

    async def __aenter__(self) -> Self:
        self._watch = await LoopCaller().run(self._begin)
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        self._is_over = True
        if self._reading is not None:
            self._reading[0].cancel()
        trio_thread.post(self._watch.close)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while not self._events:
            # The Trio thread may have added the last events since they were counted.
            if self._is_over and not self._events:
                raise StopAsyncIteration
            if self._reading is None:
                caller = LoopCaller()
                (call := PortalCall(partial(self._read_ahead, caller), caller)).start()
                self._reading = call, caller
            call, caller = reading = self._reading
            await caller.wait(until=self._events.__len__)
            # The call is over, unless there are events. Another task may have begun the next.
            if not self._events and self._reading is reading:
                self._reading = None
                call.outcome()
        return self._events.popleft()

    async def _read_ahead(self, caller: LoopCaller) -> None:
        """This runs in the Trio thread."""
        watch = self._watch

        def pass_on() -> None:
            if len(self._events) < _MOST_READ_AHEAD:
                self._events.extend(watch.events)
                watch.events.clear()
                # This only wakes the caller.
                caller.post(never)

        while len(self._events) < _MOST_READ_AHEAD:
            await watch.wait(pass_on)
            if not watch.events:
                self._is_over = True
                return
            pass_on()


class AgentStore:
    """What `Agent.store` returns: the methods of `hercules_trio.Store`, for asyncio."""

    def __init__(self, store: Store) -> None:
        self._store = store

    @property
    def url(self) -> str:
        """Where the store is, as in `hercules_trio.Store.url`."""
        return self._store.url

    async def runs(
        self,
        status: RunStatus | None = None,
        *,
        limit: int = 1000,
        before: RunInfo | None = None,
        where: Mapping[str, str] | None = None,
        conversation: str | None = None,
        stop_reason: StopReason | None = None,
        since: float | datetime | None = None,
        until: float | datetime | None = None,
        label: str | None = None,
        incomplete: bool = False,
        sort: RunOrder = "time",
    ) -> list[RunInfo]:
        """List the stored runs, as `hercules_trio.Store.runs` does."""
        page = partial(self._store.runs, status, limit=limit, before=before, sort=sort, label=label)
        page = partial(page, where=where, conversation=conversation, stop_reason=stop_reason)
        return await LoopCaller().run(
            partial(page, since=since, until=until, incomplete=incomplete)
        )

    async def info(self, run_id: str) -> RunInfo:
        """Describe one stored run, as `hercules_trio.Store.info` does."""
        return await LoopCaller().run(partial(self._store.info, run_id))

    async def result(self, run_id: str) -> Result[Any]:
        """Return a stored run's result, as `hercules_trio.Store.result` does."""
        return await LoopCaller().run(partial(self._store.result, run_id))

    async def details(
        self,
        run_id: str,
        *,
        steps: slice = slice(None),
        messages: slice = slice(None),
        decisions: slice = slice(None),
    ) -> RunDetails:
        """Describe what a run has done so far, as `hercules_trio.Store.details` does."""
        parts = {"steps": steps, "messages": messages, "decisions": decisions}
        return await LoopCaller().run(partial(self._store.details, run_id, **parts))

    async def prompt(self, run_id: str, number: int, *, messages: slice = slice(None)) -> Prompt:
        """Return what a model call was sent, as `hercules_trio.Store.prompt` does."""
        return await LoopCaller().run(
            partial(self._store.prompt, run_id, number, messages=messages)
        )

    async def cancel(self, run_id: str) -> RunStatus:
        """Cancel a stored run, as `hercules_trio.Store.cancel` does."""
        return await LoopCaller().run(partial(self._store.cancel, run_id))

    async def prune(self, older_than_seconds: float) -> int:
        """Delete old finished runs, as `hercules_trio.Store.prune` does."""
        return await LoopCaller().run(partial(self._store.prune, older_than_seconds))

    async def delete(
        self,
        run_id: str | None = None,
        *,
        conversation: str | None = None,
        where: Mapping[str, str] | None = None,
    ) -> int:
        """Stop and erase runs, as `hercules_trio.Store.delete` does."""
        return await LoopCaller().run(
            partial(self._store.delete, run_id, conversation=conversation, where=where)
        )

    async def accounts(
        self, configured: Iterable[Account] = (), *, after: str = "", limit: int = 1000
    ) -> list[AccountInfo]:
        """List accounts and their spending, as `hercules_trio.Store.accounts` does."""
        return await LoopCaller().run(
            partial(self._store.accounts, configured, after=after, limit=limit)
        )

    async def secret(self) -> str:
        """Return the store's random text, as `hercules_trio.Store.secret` does."""
        return await LoopCaller().run(self._store.secret)

    async def spent(self, account: Account) -> Spent:
        """Return what an account has spent, as `hercules_trio.Store.spent` does."""
        return await LoopCaller().run(partial(self._store.spent, account))
