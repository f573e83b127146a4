"""The pydantic-ai-harness adapter for scripts. Its `CodeMode` runs them in the same interpreter."""

import pickle
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_ai import (
    Agent,
    DeferredToolRequests,
    ModelResponse,
    RequestUsage,
    TextPart,
    Tool,
    ToolCallPart,
)
from pydantic_ai.models.function import FunctionModel
from pydantic_ai_harness import CodeMode

from ..worker.durable import Durable, Pay, Trial
from ..worker.work import QUESTION, Request
from .pydantic_ai import LOOP as LOOP
from .pydantic_ai import add, client, client_of


@asynccontextmanager
async def running(code: str, calls: int) -> AsyncIterator[Request]:
    async def model(messages: list[Any], info: Any) -> ModelResponse:
        await LOOP.checkpoint()
        usage = RequestUsage(input_tokens=10, output_tokens=5)
        if len(messages) == 1:
            return ModelResponse([ToolCallPart("run_code", {"code": code})], usage=usage)
        return ModelResponse([TextPart(str(messages[-1].parts[0].content))], usage=usage)

    capabilities = [CodeMode(max_tool_calls=calls)]
    async with Agent(FunctionModel(model), tools=[add], capabilities=capabilities) as agent:
        yield partial(client_of(agent).request, QUESTION)


@asynccontextmanager
async def durable(trial: Trial, folder: Path, url: str, pay: Pay) -> AsyncIterator[Durable]:
    """By default a tool that needs approval is kept out of scripts, so both tools are named."""
    saved = folder / "paused"

    async def start(prompt: str) -> object:
        result = await agent.run(prompt)
        if isinstance(result.output, DeferredToolRequests):
            saved.write_bytes(pickle.dumps((result.output, result.all_messages())))
        return result

    async def resume() -> object:
        asked, messages = pickle.loads(saved.read_bytes())
        approvals = asked.build_results(approve_all=True)
        return await agent.run(message_history=messages, deferred_tool_results=approvals)

    async with Agent(
        client(url),
        tools=[pay, Tool(pay, name="refund", requires_approval=True)],
        output_type=[str, DeferredToolRequests],
        capabilities=[CodeMode(tools=["pay", "refund"])],
    ) as agent:
        yield Durable(start, resume)
