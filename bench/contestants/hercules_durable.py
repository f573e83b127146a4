"""The hercules-trio adapter for the crash and approval trials: a `Store` and `resume`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from hercules_trio import Agent, AgentConfig, Store, tool
from hercules_trio.models import OpenAIModel
from hercules_trio.tools import run_script

from ..worker.durable import RUN_ID, Durable, Pay, Trial
from ..worker.hazards import CALL_LIMIT
from .hercules import LOOP as LOOP


@asynccontextmanager
async def durable(trial: Trial, folder: Path, url: str, pay: Pay) -> AsyncIterator[Durable]:
    async def resume() -> object:
        [run] = await store.runs()
        return await agent.resume(RUN_ID, {call.id: True for call in run.pending})

    store = Store(folder / "runs.db")
    tools = [tool(pay, needs_approval=trial == "approval")]
    if trial == "script":
        tools = [run_script, *tools, tool(pay, name="refund", needs_approval=True)]
    async with Agent(
        OpenAIModel("bench", base_url=url),
        tools,
        # The trial tests the limit on calls, so the limit on iterations must not stop the run.
        config=AgentConfig(max_tool_calls=CALL_LIMIT, max_tool_iterations=100),
        store=store,
    ) as agent:
        yield Durable(lambda prompt: agent.handle(prompt, run_id=RUN_ID), resume)
