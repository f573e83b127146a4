"""The adapter for agno: one reused `Agent`, called through `arun`.

The hazards are limited by the client's `timeout`, `asyncio.wait_for`, the timeout of
`Workspace.arun_command`, and `tool_call_limit`. There is no `capped`, because the quotas of agno's
server count requests, not money.
"""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from agno.agent import Agent
from agno.models.base import Model
from agno.models.openai import OpenAIChat
from agno.models.response import ModelResponse
from agno.run.agent import RunContentEvent
from agno.tools.workspace import Workspace

from ..worker import hazards, work
from ..worker.loops import ASYNCIO as LOOP
from ..worker.service import Client, OnText
from ..worker.work import DIRECT_ANSWER, QUESTION, Request, Wait

add = work.async_add(LOOP.checkpoint)


@dataclass
class _Scripted(Model):
    id: str = "scripted"
    script: tuple[str, ...] = ()
    wait: Wait | None = None

    async def ainvoke(self, messages: list[Any], **_: Any) -> ModelResponse:
        await LOOP.checkpoint()
        turn = (len(messages) - 1) // 2
        if turn < len(self.script):
            function = {"name": "add", "arguments": self.script[turn]}
            asked = {"id": f"call_{turn}", "type": "function", "function": function}
            return ModelResponse(role="assistant", tool_calls=[asked])
        if self.wait:
            await self.wait()
        text = messages[-1].content if self.script else DIRECT_ANSWER
        return ModelResponse(role="assistant", content=text)

    def _unused(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("the benchmark calls only ainvoke")

    invoke = invoke_stream = ainvoke_stream = _unused
    _parse_provider_response = _parse_provider_response_delta = _unused


def _client(model: Model) -> Client:
    agent = Agent(model=model, tools=[add], telemetry=False)

    async def request(prompt: str) -> str:
        return str((await agent.arun(prompt)).content)

    async def stream(prompt: str, on_text: OnText) -> None:
        async for event in agent.arun(prompt, stream=True):
            if isinstance(event, RunContentEvent) and event.content:
                on_text(event.content)

    return Client(request, stream)


@asynccontextmanager
async def scripted(calls: int, wait: Wait | None) -> AsyncIterator[Request]:
    script = tuple(json.dumps(work.arguments(turn)) for turn in range(calls))
    yield partial(_client(_Scripted(script=script, wait=wait)).request, QUESTION)


@asynccontextmanager
async def over_http(url: str) -> AsyncIterator[Client]:
    model = OpenAIChat(id="bench", base_url=url, api_key="unused")
    async with model.get_async_client():
        yield _client(model)


@asynccontextmanager
async def with_limits(hazard: str, url: str) -> AsyncIterator[hazards.Ask]:
    seconds = hazards.seconds_for(hazard)

    async def again(task: str) -> str:
        """Ask this agent."""
        work.call_log.nested_runs += 1
        return str((await agent.arun(task)).content)

    async def command(trace: str) -> str:
        """Run the process tree."""
        return str(await Workspace().arun_command(hazards.tree_command(trace), timeout=seconds))

    async def ask(prompt: str) -> tuple[Any, Any]:
        run = asyncio.wait_for(agent.arun(prompt), hazards.backstop_for(hazard))
        outcome = await hazards.caught(run)
        return outcome, getattr(outcome, "messages", None)

    own = {"recursion": again, "tree": command}
    agent = Agent(
        model=OpenAIChat(
            id="bench", base_url=url, api_key="unused", timeout=seconds, max_retries=0
        ),
        tools=[own.get(hazard) or hazards.function_for(hazard, LOOP)],
        tool_call_limit=hazards.CALL_LIMIT,
        telemetry=False,
    )
    yield ask
