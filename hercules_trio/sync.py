"""`Agent` for synchronous code: scripts, threaded servers and notebooks.

The agent loop runs on Trio, in a background thread. Each method here hands its call to that thread
and blocks until it is done; see `_portal/` for how.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, Unpack

from ._agent.agent import inspect_agent
from ._agent.arguments import HandleOptions, ResumeOptions, StreamOptions, check_names, takes
from ._agent.runtime import DRAIN_SECONDS
from ._limits.context import DepsT, LoopContext
from ._portal.agent import (
    AgentHolder,
    BridgedAgent,
    BridgedStream,
    CancelScope,
    is_inline,
    relay_for,
)
from ._portal.thread_callbacks import BlockingOverride, ThreadCallback, joining_caller
from ._run.events import each_listener
from ._tool.function import is_async
from ._tool.tool import Decision
from ._types.account import Account, Spent
from ._types.limits import BoundedExecutionOptions, StopReason
from ._types.messages import UserMessage
from ._types.result import OutputT, Result
from ._util.errors import ConfigError
from ._util.trio_thread import ThreadCaller, trio_thread
from .events import Event, Listener

if TYPE_CHECKING:
    from datetime import datetime

    from ._store.store import RunOrder, Store
    from ._store.watching import Watch
    from ._types.details import AccountInfo, Prompt, RunDetails, RunInfo, RunStatus

__all__ = ["Agent", "AgentStore", "CancelScope", "EventStream", "call_tool"]


class Agent(BridgedAgent[DepsT]):
    """`hercules_trio.Agent` with methods that block, and the same arguments. Enter it with `with`.

    Any number of threads may call it at once. Plain tools, handlers and policies run in threads,
    and listeners in the calling thread. Ctrl-C cancels the request, and is raised after clean-up.
    """

    def __enter__(self) -> Self:
        caller = ThreadCaller()
        holder = AgentHolder(self._core, caller)
        caller.start_and_wait(holder.portal_call, until=holder.has_begun)
        holder.portal_call.outcome()
        self._holders.append(holder)
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        ThreadCaller().run(partial(self._holders.pop().leave, error))

    @takes(HandleOptions, CancelScope)
    def handle(
        self,
        text: str | None,
        options: BoundedExecutionOptions | None = None,
        **keywords: Unpack[HandleOptions[DepsT, OutputT, CancelScope]],
    ) -> Result[OutputT]:
        """Answer `text` within the limits, as `hercules_trio.Agent.handle` does.

        It blocks until the request ends. Ctrl-C cancels the request, and `KeyboardInterrupt` is
        raised after the clean-up. To get a result instead, cancel its `cancel_scope`.

        Args:
            text: The request, or `None` to continue `history` with a fresh budget.
            options: Limits for this request, which win over those of its skill and the agent.
        """
        caller = joining_caller(detached=keywords.get("detached", False))
        return caller.run(self._bridged_handle(caller, text, options, keywords))

    @takes(ResumeOptions, CancelScope)
    def resume(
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
        caller = ThreadCaller()
        return caller.run(
            self._bridged_resume(caller, (run_id, decisions, message, decided_by), keywords)
        )

    def check_resume(self, run_id: str, *, same_origin: bool = True) -> None:
        """Check that it can continue a run, as `hercules_trio.Agent.check_resume` does."""
        ThreadCaller().run(partial(self._core.check_resume, run_id, same_origin=same_origin))

    def send(self, run_id: str, text: str) -> bool:
        """Add a user's message to a stored run, as `hercules_trio.Agent.send` does."""
        return ThreadCaller().run(partial(self._core.send, run_id, text))

    def watch(
        self, run_id: str, after: int = 0, *, follow: bool = True
    ) -> AbstractContextManager[Iterator[Event]]:
        """Give a stored run's events in a `with` block, as `hercules_trio.Agent.watch` does."""
        return closing(_Watch(ThreadCaller().run(partial(self._open_watch, run_id, after, follow))))

    def drain(self, seconds: float) -> None:
        """Stop every request between two steps, as `hercules_trio.Agent.drain` does."""
        ThreadCaller().run(partial(self._core.drain, seconds))

    def resume_all(
        self,
        *,
        where: Mapping[str, str] | None = None,
        deps: DepsT | None = None,
        on_event: Listener | Iterable[Listener] | None = None,
    ) -> list[str]:
        """Resume the runs that were cut off, as `hercules_trio.Agent.resume_all` does."""
        caller = ThreadCaller()
        return caller.run(self._bridged_resume_all(caller, where, deps, on_event))

    def wait_for(
        self, run_id: str, *, output_type: type[OutputT] | dict[str, Any] | None = None
    ) -> Result[OutputT]:
        """Wait for the result of a stored run, as `hercules_trio.Agent.wait_for` does."""
        return ThreadCaller().run(partial(self._core.wait_for, run_id, output_type=output_type))

    def work(
        self,
        *,
        concurrency: int | None = None,
        deps: DepsT | None = None,
        on_event: Listener | Iterable[Listener] | None = None,
        drain_seconds: float = DRAIN_SECONDS,
    ) -> None:
        """Work on the runs of the agent's fleet, as `hercules_trio.Agent.work` does."""
        caller = ThreadCaller()
        work = partial(self._core.work, concurrency=concurrency, drain_seconds=drain_seconds)
        caller.run(partial(work, deps=deps, on_event=relay_for(caller, on_event)))

    @takes(StreamOptions)
    def stream(
        self,
        text: str | None,
        options: BoundedExecutionOptions | None = None,
        **keywords: Unpack[StreamOptions[DepsT, OutputT]],
    ) -> AbstractContextManager[EventStream[OutputT]]:
        """Run `handle` in a `with` block that gives its events, and then its `result`.

        The request keeps running between events. Leaving early, in any thread, cancels it.

        Args:
            text: The request, or `None` to continue `history` with a fresh budget.
            options: Limits for this request, which win over those of its skill and the agent.
        """
        check_names("stream", keywords, StreamOptions)
        return self._stream(text, options, keywords)

    def process_message(self, text: str) -> Result[Any]:
        """`handle` with no options."""
        return self.handle(text)

    def evaluate_skill(self, name: str, text: str) -> Result[Any]:
        """`handle` with the skill `name` forced."""
        return self.handle(text, skill=name)

    @property
    def store(self) -> AgentStore:
        """The agent's `Store`, with methods that block."""
        return AgentStore(self._require_store())

    def _adapt_callback(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        return function if is_async(function) else ThreadCallback(name, function)

    def _check_background_listener(self, listener: Listener | None) -> None:
        if not all(map(is_inline, each_listener(listener))):
            raise ConfigError(
                "a listener runs in the calling thread, which does not wait for a request in the "
                "background: use watch to get its events"
            )

    def _override_of_handle(self) -> Callable[..., Awaitable[Result[Any]]] | None:
        if type(self).handle is Agent.handle:
            return None
        return BlockingOverride(self.name, self.handle, inspect_agent(self._core).interrupt)

    @contextmanager
    def _stream(
        self, text: str | None, options: BoundedExecutionOptions | None, keywords: Mapping[str, Any]
    ) -> Iterator[EventStream[Any]]:
        caller = joining_caller(detached=keywords.get("detached", False))
        streaming = self._streaming(caller, text, options, keywords)
        # Wait for the first event, so that a request that cannot start raises here.
        caller.start_and_wait(streaming.portal_call, until=streaming.buffer.has_any)
        streaming.portal_call.outcome()
        try:
            yield EventStream(streaming, caller)
        except BaseException as error:
            streaming.leave(error)
            raise
        else:
            streaming.leave(None)
        finally:
            caller.wait()
            streaming.portal_call.outcome()


def call_tool(ctx: LoopContext[Any], name: str, /, **arguments: Any) -> Any:
    """A blocking `ctx.call_tool`, for a synchronous tool of an asyncio or a blocking agent."""
    return joining_caller().run(partial(ctx.call_tool, name, **arguments))


class EventStream(Generic[OutputT]):
    """What `Agent.stream` returns. Iterate over it for the events."""

    def __init__(self, streaming: BridgedStream[OutputT], caller: ThreadCaller) -> None:
        self._streaming, self._caller = streaming, caller

    @property
    def result(self) -> Result[OutputT]:
        """The result, once the events have ended or the block is left, even by Ctrl-C."""
        return self._streaming.result()

    def cancel(self) -> None:
        """Stop the request. Its remaining events still arrive, and its result says `cancelled`."""
        self._streaming.cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        buffer = self._streaming.buffer
        self._caller.wait(until=buffer.has_any)
        if (event := buffer.take()) is None:
            self._streaming.portal_call.outcome()
            raise StopIteration
        return event


class _Watch(Iterator[Event]):
    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    def __next__(self) -> Event:
        if not self._watch.events:
            ThreadCaller().run(self._watch.wait)
        if not self._watch.events:
            raise StopIteration
        return self._watch.events.popleft()

    def close(self) -> None:
        trio_thread.post(self._watch.close)


class AgentStore:
    """What `Agent.store` returns: the methods of `hercules_trio.Store`, as blocking calls."""

    def __init__(self, store: Store) -> None:
        self._store = store

    @property
    def url(self) -> str:
        """Where the store is, as in `hercules_trio.Store.url`."""
        return self._store.url

    def runs(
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
        return ThreadCaller().run(partial(page, since=since, until=until, incomplete=incomplete))

    def info(self, run_id: str) -> RunInfo:
        """Describe one stored run, as `hercules_trio.Store.info` does."""
        return ThreadCaller().run(partial(self._store.info, run_id))

    def result(self, run_id: str) -> Result[Any]:
        """Return a stored run's result, as `hercules_trio.Store.result` does."""
        return ThreadCaller().run(partial(self._store.result, run_id))

    def details(
        self,
        run_id: str,
        *,
        steps: slice = slice(None),
        messages: slice = slice(None),
        decisions: slice = slice(None),
    ) -> RunDetails:
        """Describe what a run has done so far, as `hercules_trio.Store.details` does."""
        parts = {"steps": steps, "messages": messages, "decisions": decisions}
        return ThreadCaller().run(partial(self._store.details, run_id, **parts))

    def prompt(self, run_id: str, number: int, *, messages: slice = slice(None)) -> Prompt:
        """Return what a model call was sent, as `hercules_trio.Store.prompt` does."""
        return ThreadCaller().run(partial(self._store.prompt, run_id, number, messages=messages))

    def cancel(self, run_id: str) -> RunStatus:
        """Cancel a stored run, as `hercules_trio.Store.cancel` does."""
        return ThreadCaller().run(partial(self._store.cancel, run_id))

    def prune(self, older_than_seconds: float) -> int:
        """Delete old finished runs, as `hercules_trio.Store.prune` does."""
        return ThreadCaller().run(partial(self._store.prune, older_than_seconds))

    def delete(
        self,
        run_id: str | None = None,
        *,
        conversation: str | None = None,
        where: Mapping[str, str] | None = None,
    ) -> int:
        """Stop and erase runs, as `hercules_trio.Store.delete` does."""
        return ThreadCaller().run(
            partial(self._store.delete, run_id, conversation=conversation, where=where)
        )

    def accounts(
        self, configured: Iterable[Account] = (), *, after: str = "", limit: int = 1000
    ) -> list[AccountInfo]:
        """List accounts and their spending, as `hercules_trio.Store.accounts` does."""
        return ThreadCaller().run(
            partial(self._store.accounts, configured, after=after, limit=limit)
        )

    def secret(self) -> str:
        """Return the store's random text, as `hercules_trio.Store.secret` does."""
        return ThreadCaller().run(self._store.secret)

    def spent(self, account: Account) -> Spent:
        """Return what an account has spent, as `hercules_trio.Store.spent` does."""
        return ThreadCaller().run(partial(self._store.spent, account))
