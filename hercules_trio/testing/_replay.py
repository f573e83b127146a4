"""`replay`, for each of the three kinds of agent. `_agent/replay.py` does the work."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, overload

from .._agent.agent import Agent
from .._agent.arguments import check_names
from .._tool.tool import Tool
from .._types.account import Account
from .._types.limits import BoundedExecutionOptions
from .._types.result import Result
from .._util.errors import ConfigError
from ..events import Listener

if TYPE_CHECKING:
    # The reference would show all three as `Agent`.
    from .._agent.agent import Agent as TrioAgent
    from ..aio import Agent as AsyncioAgent
    from ..sync import Agent as SyncAgent


class _ReplayOptions(TypedDict, total=False):
    instructions: str | None
    skill: str | None
    tools: Sequence[Tool | Callable[..., Any]]
    allowed_tools: Iterable[str] | None
    output_type: Any
    metadata: Mapping[str, str] | None
    max_output_tokens: int | None
    deps: Any
    accounts: Iterable[Account]
    ceiling: BoundedExecutionOptions | None
    on_event: Listener | Iterable[Listener] | None
    cancel_scope: Any


@overload
def replay(
    agent: SyncAgent[Any],
    result: Result[Any],
    options: BoundedExecutionOptions | None = None,
    **keywords: Unpack[_ReplayOptions],
) -> Result[Any]: ...


@overload
def replay(
    agent: TrioAgent[Any] | AsyncioAgent[Any],
    result: Result[Any],
    options: BoundedExecutionOptions | None = None,
    **keywords: Unpack[_ReplayOptions],
) -> Coroutine[Any, Any, Result[Any]]: ...


def replay(
    agent: Any, result: Result[Any], options: BoundedExecutionOptions | None = None, **keywords: Any
) -> Any:
    """Ask a saved request again with the agent's own model and instructions, and run no tool.

    A call that was recorded gets its recorded observation, and any other call gets an error. It
    returns the new `Result`, and is awaited unless the agent is a `sync.Agent`. Nothing is stored,
    but the model calls count against the agent's limits and accounts. Cancelling it is like
    cancelling `handle`. A result whose request was not kept, as after a denial by `on_input`, is a
    `ConfigError`.

    Args:
        agent: It is opened for the replay if it is not open.
        result: From `handle`, from `Store.result`, or decoded from a file. If the agent's store has
            its run, the replay also gets the options that the request was given.
        options: Limits that win over those of the saved request and of the agent.
        keywords: Options of `handle`, which win over the saved ones: `instructions`, `skill`,
            `tools`, `allowed_tools`, `output_type`, `metadata`, `max_output_tokens`, `deps`,
            `accounts`, `ceiling`, `on_event` and `cancel_scope`.
    """
    from .._agent.replay import replay_result

    check_names("replay", keywords, _ReplayOptions)
    if not isinstance(result, Result):
        raise ConfigError(
            f"replay takes a Result, not a {type(result).__name__}: "
            "for a run id, get it with store.result"
        )
    if isinstance(agent, Agent):
        return replay_result(agent, result, options, **keywords)

    from .._portal.agent import BridgedAgent, bridged, core_of
    from .._portal.thread_callbacks import joining_caller
    from ..sync import Agent as BlockingAgent

    if not isinstance(agent, BridgedAgent):
        raise ConfigError(f"replay takes an agent first, not a {type(agent).__name__}")
    work = partial(replay_result, core_of(agent), result, options)
    if isinstance(agent, BlockingAgent):
        caller = joining_caller()
        return caller.run(bridged(agent, caller, work, keywords))

    async def under_asyncio() -> Result[Any]:
        from .._util.asyncio_caller import LoopCaller

        caller = LoopCaller()
        return await caller.run(bridged(agent, caller, work, keywords))

    return under_asyncio()
