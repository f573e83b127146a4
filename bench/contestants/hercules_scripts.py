"""The hercules-trio adapter for the `scripts` section."""

import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from hercules_trio import Agent, AgentConfig, ModelRequest, Store, ToolMessage, tool
from hercules_trio.testing import ScriptedModel, call
from hercules_trio.tools import run_script

from ..worker import work
from ..worker.scripts import cpu_ms, script_for, tree_cpu_seconds
from ..worker.work import QUESTION, Request
from .hercules import LOOP as LOOP

add = work.async_add(LOOP.checkpoint)


def _last_result(request: ModelRequest) -> str:
    assert isinstance(request.messages[-1], ToolMessage)
    return request.messages[-1].content


def _agent(steps: list[Any], tools: list[Any], calls: int, store: Store | None = None) -> Agent:
    config = AgentConfig(max_tool_iterations=calls + 1, max_tool_calls=calls + 3)
    return Agent(ScriptedModel([*steps, _last_result]), tools, config=config, store=store)


@asynccontextmanager
async def running(code: str, calls: int) -> AsyncIterator[Request]:
    async def request() -> str:
        return (await agent.handle(QUESTION)).answer

    async with _agent([call("run_script", code=code)], [run_script, add], calls) as agent:
        yield request


async def job(way: str, calls: int, is_stored: bool, repeats: int) -> dict[str, float]:
    """`way` is `rounds`, `parallel` or `script`. Only the last gives the model `run_script`."""
    each = [call("add", **work.arguments(turn)) for turn in range(calls)]
    script = [call("run_script", code=script_for(calls))]
    steps: list[Any] = {"rounds": each, "parallel": [each], "script": script}[way]
    usages = []

    async def request() -> str:
        usages.append((result := await agent.handle(QUESTION)).usage)
        return result.answer

    with tempfile.TemporaryDirectory() as folder:
        store = Store(Path(folder, "runs.db")) if is_stored else None
        async with _agent(steps, [add, *[run_script] * (way == "script")], calls, store) as agent:
            cost = await cpu_ms(request, calls, repeats)
    tokens = usages[-1].input_tokens + usages[-1].output_tokens
    return {"model calls": usages[-1].model_calls, "tokens": tokens, "cpu": cost}


async def first_script() -> float:
    """Milliseconds of CPU for an agent's first script, which starts the interpreter."""
    async with running(script_for(1), 1) as request:
        start = tree_cpu_seconds()
        work.check_answers([await request()], work.expected_answer(1), 1)
        return (tree_cpu_seconds() - start) * 1000


async def resuming(calls: int) -> float:
    """Milliseconds of CPU to resume a script that has paused after this many calls."""
    gated = tool(lambda: None, name="gated", needs_approval=True)
    code = f"{script_for(calls)}\nawait gated()\nlast"
    with tempfile.TemporaryDirectory() as folder:
        store = Store(Path(folder, "runs.db"))
        steps = [call("run_script", code=code)]
        async with _agent(steps, [run_script, add, gated], calls, store) as agent:
            paused = await agent.handle(QUESTION, run_id="paused")
            start = tree_cpu_seconds()
            result = await agent.resume("paused", {paused.pending[0].id: True})
            cost = (tree_cpu_seconds() - start) * 1000
    work.check_answers([result.answer], work.expected_answer(calls), calls)
    return cost
