"""The adapter for hercules-trio, which uses only the public API.

The hazards are limited by the request's timeout, `max_tool_calls` and `max_recursion_depth`. The
other `hercules_*` adapters build on the helpers here.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import trio

from hercules_trio import (
    Agent,
    AgentConfig,
    BoundedExecutionOptions,
    ModelRequest,
    Result,
    Tool,
    tool,
)
from hercules_trio.models import OpenAIModel
from hercules_trio.testing import ScriptedModel, call

from ..worker import hazards, work
from ..worker.loops import trio_loop
from ..worker.work import DIRECT_ANSWER, QUESTION, Request, Wait

LOOP = trio_loop()
add = tool(work.async_add(LOOP.checkpoint))


def script(calls: int, wait: Wait | None = None) -> ScriptedModel:
    def answer(request: ModelRequest) -> str:
        return request.messages[-1].content if calls else DIRECT_ANSWER

    async def answer_later(request: ModelRequest) -> str:
        assert wait is not None
        await wait()
        return answer(request)

    steps = [call("add", **work.arguments(turn)) for turn in range(calls)]
    return ScriptedModel([*steps, answer_later if wait else answer])


def config_for(calls: int) -> AgentConfig:
    """Limits that the work does not reach, so that the last turn is an ordinary one."""
    return AgentConfig(max_tool_iterations=calls + 1, max_tool_calls=calls + 1)


def answer_of(result: Result[Any]) -> str:
    return result.answer if result.complete else f"incomplete: {result.answer}"


def make_request(agent: Agent, question: str) -> Request:
    async def request() -> str:
        return answer_of(await agent.handle(question))

    return request


@asynccontextmanager
async def scripted(calls: int, wait: Wait | None) -> AsyncIterator[Request]:
    async with Agent(script(calls, wait), [add], config=config_for(calls)) as agent:
        yield make_request(agent, QUESTION)


@asynccontextmanager
async def hung(**settings: Any) -> AsyncIterator[Callable[[float], Awaitable[bool]]]:
    async def never(request: ModelRequest) -> str:
        await trio.sleep_forever()

    async def request(seconds: float) -> bool:
        result = await agent.handle(QUESTION, BoundedExecutionOptions(timeout_seconds=seconds))
        return result.stop_reason == "timeout"

    async with Agent(ScriptedModel([never]), **settings) as agent:
        yield request


def hung_stored() -> AbstractAsyncContextManager[Callable[[float], Awaitable[bool]]]:
    # Imported late, so that the `release` section can load this module on commits without `Store`.
    from hercules_trio import Store

    return hung(store=Store("hung.db"))


async def hang_in_worker(trace: str) -> str:
    """Wait on the worker's event loop."""
    return str(await hazards.function_for("coroutine", LOOP)(trace))


@asynccontextmanager
async def with_limits(hazard: str, url: str, isolated: bool = False) -> AsyncIterator[hazards.Ask]:
    async def again(task: str) -> str:
        """Ask this agent."""
        result = await agent.handle(task)
        work.call_log.nested_runs += result.usage.model_calls > 0
        return result.answer

    async def ask(prompt: str) -> tuple[Any, Any]:
        result = await agent.handle(prompt)
        return result, result.messages

    offered: Tool
    if hazard == "recursion":
        offered = tool(again)
    elif isolated:
        function = hang_in_worker if hazard == "coroutine" else hazards.function_for(hazard, LOOP)
        offered = tool(isolation="process")(function)
    else:
        offered = tool(hazards.function_for(hazard, LOOP))
    config = AgentConfig(
        max_wall_clock_timeout_seconds=hazards.seconds_for(hazard),
        max_tool_calls=hazards.CALL_LIMIT,
        max_recursion_depth=hazards.DEPTH_LIMIT,
    )
    async with Agent(OpenAIModel("bench", base_url=url), [offered], config=config) as agent:
        yield ask
