"""The adapter for pydantic-ai: one reused `Agent`, with `FunctionModel` as the in-process model.

The hazards are limited by `tool_timeout`, the run's `timeout`, the timeout of `LocalWorkspace.run`,
and `UsageLimits`, with `usage` passed to nested runs.
"""

import json
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from pydantic_ai import (
    Agent,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    RequestUsage,
    RunContext,
    RunUsage,
    TextPart,
    TextPartDelta,
    ToolCallPart,
    UsageLimitExceeded,
    UsageLimits,
    capture_run_messages,
)
from pydantic_ai.capabilities import LocalWorkspace
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from ..worker import hazards, work
from ..worker.loops import ASYNCIO as LOOP
from ..worker.service import Client, OnText
from ..worker.spending import ANSWER_TOKENS, CALL_DOLLARS, OUTPUT_CAP, Capped, dollars
from ..worker.work import DIRECT_ANSWER, QUESTION, Request, Wait

add = work.async_add(LOOP.checkpoint)


def client(url: str) -> OpenAIChatModel:
    return OpenAIChatModel("bench", provider=OpenAIProvider(base_url=url, api_key="unused"))


def client_of(agent: Agent) -> Client:
    limits = UsageLimits(request_limit=None)

    async def request(prompt: str) -> str:
        return str((await agent.run(prompt, usage_limits=limits)).output)

    async def stream(prompt: str, on_text: OnText) -> None:
        async def handle(ctx: RunContext, events: AsyncIterable[Any]) -> None:
            async for event in events:
                if isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
                    on_text(event.delta.content_delta)
                elif isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                    on_text(event.part.content)

        # This takes less CPU than `run_stream`, with or without its debouncing.
        await agent.run(prompt, usage_limits=limits, event_stream_handler=handle)

    return Client(request, stream)


def script(calls: int, wait: Wait | None = None) -> FunctionModel:
    asked = [json.dumps(work.arguments(turn)) for turn in range(calls)]

    async def model(messages: list[Any], info: Any) -> ModelResponse:
        await LOOP.checkpoint()
        # Without this, the test model would estimate usage from the whole history at each turn.
        usage = RequestUsage(input_tokens=10, output_tokens=5)
        turn = len(messages) // 2
        if turn < calls:
            return ModelResponse([ToolCallPart("add", asked[turn], f"call_{turn}")], usage=usage)
        if wait:
            await wait()
        text = str(messages[-1].parts[0].content) if calls else DIRECT_ANSWER
        return ModelResponse([TextPart(text)], usage=usage)

    return FunctionModel(model)


@asynccontextmanager
async def scripted(calls: int, wait: Wait | None) -> AsyncIterator[Request]:
    async with Agent(script(calls, wait), tools=[add]) as agent:
        yield partial(client_of(agent).request, QUESTION)


@asynccontextmanager
async def over_http(url: str) -> AsyncIterator[Client]:
    async with Agent(client(url), tools=[add]) as agent:
        yield client_of(agent)


async def command(ctx: RunContext, trace: str) -> str:
    """Run the process tree."""
    return str(await ctx.workspace.run(hazards.tree_command(trace), timeout=hazards.LIMIT_SECONDS))


@asynccontextmanager
async def with_limits(hazard: str, url: str) -> AsyncIterator[hazards.Ask]:
    seconds = hazards.seconds_for(hazard)
    limits = UsageLimits(request_limit=hazards.DEPTH_LIMIT + 1, tool_calls_limit=hazards.CALL_LIMIT)

    async def again(ctx: RunContext, task: str) -> str:
        """Ask this agent."""
        before = ctx.usage.requests
        try:
            return str((await agent.run(task, usage=ctx.usage, usage_limits=limits)).output)
        finally:
            work.call_log.nested_runs += ctx.usage.requests > before

    async def ask(prompt: str) -> tuple[Any, Any]:
        with capture_run_messages() as messages:
            run = agent.run(prompt, timeout=hazards.backstop_for(hazard), usage_limits=limits)
            outcome = await hazards.caught(run)
        return outcome, messages

    own = {"recursion": again, "tree": command}
    agent = Agent(
        client(url),
        tools=[own.get(hazard) or hazards.function_for(hazard, LOOP)],
        tool_timeout=seconds,
        capabilities=[LocalWorkspace(".")] if hazard == "tree" else [],
    )
    async with agent:
        yield ask


@asynccontextmanager
async def capped(url: str, cap: float, at_once: int | None = None) -> AsyncIterator[Capped]:
    """The runs share one `RunUsage`. pydantic-ai has no price for this model, so it caps tokens."""

    async def request(question: str) -> str | None:
        try:
            return str((await agent.run(question, usage=usage, usage_limits=limits)).output)
        except UsageLimitExceeded:
            return None

    async def spent() -> float:
        return dollars(usage.input_tokens, usage.output_tokens)

    usage = RunUsage()
    tokens = int(cap / CALL_DOLLARS * ANSWER_TOKENS)
    limits = UsageLimits(request_limit=None, output_tokens_limit=tokens)
    settings = {"max_tokens": OUTPUT_CAP}
    async with Agent(client(url), model_settings=settings, max_concurrency=at_once) as agent:
        yield Capped(request, spent)
