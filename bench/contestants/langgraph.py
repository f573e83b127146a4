"""The adapter for langgraph: one reused graph from `create_agent`, called through `ainvoke`.

It streams through `astream`, in the mode `messages`.

The hazards are limited by `step_timeout`, the shell middleware's `command_timeout`, the call-limit
middleware and `recursion_limit`. There is no `capped`, because langgraph's limits count the calls
of one thread.
"""

import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import (
    HostExecutionPolicy,
    ModelCallLimitMiddleware,
    ShellToolMiddleware,
    ToolCallLimitMiddleware,
)
from langchain.tools import tool
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from openai import DefaultAsyncHttpxClient

from ..worker import hazards, work
from ..worker.loops import ASYNCIO as LOOP
from ..worker.service import Client, OnText
from ..worker.work import DIRECT_ANSWER, QUESTION, Request, Wait

add = tool(work.async_add(LOOP.checkpoint))


class Scripted(BaseChatModel):
    calls: int
    wait: Any = None

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Any, **_: Any) -> Any:
        return self

    async def _agenerate(self, messages: list[Any], *_: Any, **__: Any) -> ChatResult:
        await LOOP.checkpoint()
        if self.wait and len(messages) // 2 >= self.calls:
            await self.wait()
        return self._generate(messages)

    def _generate(self, messages: list[Any], *_: Any, **__: Any) -> ChatResult:
        turn = len(messages) // 2
        if turn < self.calls:
            asked = {"id": f"call_{turn}", "name": "add", "args": work.arguments(turn)}
            message = AIMessage("", tool_calls=[asked])
        else:
            message = AIMessage(messages[-1].content if self.calls else DIRECT_ANSWER)
        return ChatResult(generations=[ChatGeneration(message=message)])


def graph_input(text: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}]}


def _client(model: BaseChatModel) -> Client:
    agent = create_agent(model, [add])

    async def request(prompt: str) -> str:
        return str((await agent.ainvoke(graph_input(prompt)))["messages"][-1].content)

    async def stream(prompt: str, on_text: OnText) -> None:
        async for message, _ in agent.astream(graph_input(prompt), stream_mode="messages"):
            if message.type != "tool" and message.content:
                on_text(message.content)

    return Client(request, stream)


@asynccontextmanager
async def scripted(calls: int, wait: Wait | None) -> AsyncIterator[Request]:
    yield partial(_client(Scripted(calls=calls, wait=wait)).request, QUESTION)


@asynccontextmanager
async def over_http(url: str) -> AsyncIterator[Client]:
    # By default one client is shared across event loops, and each batch has a new loop.
    async with DefaultAsyncHttpxClient() as client:
        model = ChatOpenAI(model="bench", base_url=url, api_key="unused", http_async_client=client)
        yield _client(model)


@asynccontextmanager
async def with_limits(hazard: str, url: str) -> AsyncIterator[hazards.Ask]:
    seconds = hazards.seconds_for(hazard)

    async def again(task: str) -> str:
        """Ask this agent."""
        work.call_log.nested_runs += 1
        return str((await agent.ainvoke(graph_input(task)))["messages"][-1].content)

    async def ask(prompt: str) -> tuple[Any, Any]:
        # The recursion limit counts steps of the graph. It leaves room for a round and an answer.
        config = {"configurable": {"thread_id": uuid.uuid4().hex}, "recursion_limit": 15}
        outcome = await hazards.caught(agent.ainvoke(graph_input(prompt), config))
        return outcome, (await agent.aget_state(config)).values

    middleware = [
        ToolCallLimitMiddleware(run_limit=hazards.CALL_LIMIT),
        ModelCallLimitMiddleware(run_limit=hazards.CALL_LIMIT),
    ]
    tools = []
    if hazard == "tree":
        policy = HostExecutionPolicy(command_timeout=seconds, termination_timeout=0.05)
        middleware.append(ShellToolMiddleware(".", execution_policy=policy))
    else:
        tools.append(tool(again if hazard == "recursion" else hazards.function_for(hazard, LOOP)))
    model = ChatOpenAI(model="bench", base_url=url, api_key="unused")
    agent = create_agent(model, tools, middleware=middleware, checkpointer=InMemorySaver())
    # The shell's own timeout is what kills its processes, so it must come first.
    agent.step_timeout = 2 * seconds if hazard == "tree" else seconds
    yield ask
