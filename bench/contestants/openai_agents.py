"""The adapter for openai-agents: one reused `Agent`, called through `Runner.run`.

The hazards are limited by the model's and the tool's timeouts, `asyncio.wait_for`, the timeout of a
local sandbox's `exec`, and `max_turns`. We found no limit on tool calls or on spending.
"""

import asyncio
import inspect
import json
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from agents import (
    Agent,
    Model,
    ModelResponse,
    ModelSettings,
    OpenAIChatCompletionsModel,
    RunHooks,
    Runner,
    Usage,
    function_tool,
)
from agents.testing import assistant_message, function_call
from openai import AsyncOpenAI

from ..worker import hazards, work
from ..worker.loops import ASYNCIO as LOOP
from ..worker.service import Client, OnText
from ..worker.work import DIRECT_ANSWER, QUESTION, Request, Wait

_TEXT_DELTA = "response.output_text.delta"

add = function_tool(work.async_add(LOOP.checkpoint))


class _Scripted(Model):
    """Replaces the SDK's scripted model, which lasts for one run and records every call."""

    def __init__(self, calls: int, wait: Wait | None) -> None:
        self._wait = wait
        self._script = [
            function_call("add", json.dumps(work.arguments(turn)), call_id=f"call_{turn}")
            for turn in range(calls)
        ]

    async def get_response(self, *, input: list[Any], **_: Any) -> ModelResponse:
        await LOOP.checkpoint()
        turn = len(input) // 2
        if turn < len(self._script):
            return ModelResponse([self._script[turn]], Usage(), None)
        if self._wait:
            await self._wait()
        text = input[-1]["output"] if self._script else DIRECT_ANSWER
        return ModelResponse([assistant_message(text)], Usage(), None)

    def stream_response(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("the benchmark calls only get_response")


def _client(model: Model) -> Client:
    agent = Agent(name="bench", model=model, tools=[add])

    async def request(prompt: str) -> str:
        return str((await Runner.run(agent, prompt, max_turns=None)).final_output)

    async def stream(prompt: str, on_text: OnText) -> None:
        async for event in Runner.run_streamed(agent, prompt, max_turns=None).stream_events():
            if event.type == "raw_response_event" and event.data.type == _TEXT_DELTA:
                on_text(event.data.delta)

    return Client(request, stream)


@asynccontextmanager
async def scripted(calls: int, wait: Wait | None) -> AsyncIterator[Request]:
    yield partial(_client(_Scripted(calls, wait)).request, QUESTION)


@asynccontextmanager
async def over_http(url: str) -> AsyncIterator[Client]:
    async with AsyncOpenAI(base_url=url, api_key="unused") as client:
        yield _client(OpenAIChatCompletionsModel("bench", client))


class _CountRuns(RunHooks):
    async def on_agent_start(self, context: Any, agent: Any) -> None:
        work.call_log.nested_runs += 1


async def _command(stack: AsyncExitStack) -> Any:
    from agents.sandbox.sandboxes.unix_local import UnixLocalSandboxClient

    session = await stack.enter_async_context(await UnixLocalSandboxClient().create())

    async def command(trace: str) -> str:
        """Run the process tree."""
        words = hazards.tree_command(trace)
        return str(await session.exec(*words, shell=False, timeout=hazards.LIMIT_SECONDS))

    return command


@asynccontextmanager
async def with_limits(hazard: str, url: str) -> AsyncIterator[hazards.Ask]:
    seconds, turns = hazards.seconds_for(hazard), hazards.CALL_LIMIT
    agent = Agent(
        name="bench",
        model=OpenAIChatCompletionsModel("bench", AsyncOpenAI(base_url=url, api_key="unused")),
        model_settings=ModelSettings(timeout=seconds),
    )

    async def ask(prompt: str) -> tuple[Any, Any]:
        run = Runner.run(agent, prompt, max_turns=turns)
        outcome = await hazards.caught(asyncio.wait_for(run, hazards.backstop_for(hazard)))
        items = getattr(getattr(outcome, "run_data", outcome), "new_items", ())
        return outcome, [item.raw_item for item in items]

    async with AsyncExitStack() as stack:
        if hazard == "recursion":
            offered = agent.as_tool("again", "Ask this agent.", max_turns=turns, hooks=_CountRuns())
        elif hazard == "tree":
            offered = function_tool(await _command(stack))
        else:
            function = hazards.function_for(hazard, LOOP)
            # The SDK rejects a timeout on a synchronous function.
            timeout = seconds if inspect.iscoroutinefunction(function) else None
            offered = function_tool(function, timeout=timeout)
        agent.tools.append(offered)
        yield ask
