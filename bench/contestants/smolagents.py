"""The adapter for smolagents. Its agents block and keep state, so each runs one request at a time.

The hazards are limited by the client's `timeout`, `interrupt` from a timer, the timeout of
`CodeAgent`'s executor, and `max_steps`. We found no limit on tool calls or on spending, and no way
to resume a run.
"""

import json
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from smolagents import ChatMessage, CodeAgent, LogLevel, Model, OpenAIModel, ToolCallingAgent, tool
from smolagents.models import ChatMessageToolCall, ChatMessageToolCallFunction

from ..worker import hazards, work
from ..worker.loops import THREADS as LOOP
from ..worker.service import Client
from ..worker.work import DIRECT_ANSWER, HTTP_CALLS, QUESTION, Request, Wait

add = tool(work.add)


class _Scripted(Model):
    def __init__(self, calls: int) -> None:
        super().__init__(model_id="scripted")
        self._script = [json.dumps(work.arguments(turn)) for turn in range(calls)]
        self._turn = 0

    def generate(self, messages: list[Any], **_: Any) -> ChatMessage:
        turn = self._turn
        self._turn = (turn + 1) % (len(self._script) + 1)
        if turn < len(self._script):
            function = ChatMessageToolCallFunction(name="add", arguments=self._script[turn])
        else:
            text = messages[-1].content[0]["text"].split()[-1] if self._script else DIRECT_ANSWER
            function = ChatMessageToolCallFunction(name="final_answer", arguments={"answer": text})
        asked = ChatMessageToolCall(function=function, id=f"call_{turn}", type="function")
        return ChatMessage(role="assistant", tool_calls=[asked])


def _agent(model: Model, offered: Any, steps: int) -> ToolCallingAgent:
    return ToolCallingAgent([offered], model, max_steps=steps, verbosity_level=LogLevel.OFF)


def _client(model: Model, calls: int) -> Client:
    agent = _agent(model, add, calls + 1)

    async def request(prompt: str) -> str:
        return str(agent.run(prompt))

    # The answer is the argument of a tool call, so there is no text to stream.
    return Client(request, stream=None)


@asynccontextmanager
async def scripted(calls: int, wait: Wait | None) -> AsyncIterator[Request]:
    yield partial(_client(_Scripted(calls), calls).request, QUESTION)


@asynccontextmanager
async def over_http(url: str) -> AsyncIterator[Client]:
    model = OpenAIModel("bench", api_base=url, api_key="unused")
    with model.client:
        yield _client(model, HTTP_CALLS)


@asynccontextmanager
async def with_limits(hazard: str, url: str) -> AsyncIterator[hazards.Ask]:
    seconds = hazards.seconds_for(hazard)
    settings = {"timeout": seconds, "max_retries": 0}
    model = OpenAIModel("bench", api_base=url, api_key="unused", client_kwargs=settings)

    def again(task: str) -> str:
        """Ask a new agent like this one.

        Args:
            task: What to ask.
        """
        work.call_log.nested_runs += 1
        return str(_agent(model, offered, hazards.CALL_LIMIT).run(task))

    async def ask(prompt: str) -> tuple[Any, Any]:
        if hazard in ("thread", "gil"):
            # Only `CodeAgent` can time out a tool. The model server echoes this code back to run.
            code = f"{offered.name}({prompt[4:]!r})" if prompt.startswith("use ") else "1"
            prompt = f"<code>final_answer({code})</code>"
            limits = {"max_steps": 1, "executor_kwargs": {"timeout_seconds": seconds}}
            agent = CodeAgent([offered], model, verbosity_level=LogLevel.OFF, **limits)
        else:
            agent = _agent(model, offered, hazards.CALL_LIMIT)
        timer = threading.Timer(seconds, agent.interrupt)
        timer.start()
        try:
            outcome = agent.run(prompt, return_full_result=True)
        except Exception as error:
            outcome = error
        timer.cancel()
        return outcome, agent.memory.steps

    own = {"recursion": again, "fan": work.add}
    offered = tool(own.get(hazard) or hazards.function_for(hazard, LOOP))
    yield ask
