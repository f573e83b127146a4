"""The harness across processes, with whichever of its two ways of saving suits the trial.

`StepPersistence` knows which call was cut off, but saves no usage. DBOS keeps limits and approvals,
but runs such a call again.
"""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path

from pydantic_ai import Agent
from pydantic_ai.messages import repair_messages
from pydantic_ai_harness import StepPersistence, WrapUpAtLimits
from pydantic_ai_harness.step_persistence import SqliteStepStore, continue_run

from ..worker.lives import RUN_ID, Durable, Pay, Trial
from . import pydantic_ai_durable
from .pydantic_ai import LOOP as LOOP
from .pydantic_ai import client


@asynccontextmanager
async def _with_steps(folder: Path, url: str, pay: Pay) -> AsyncIterator[Durable]:
    async def go_on() -> object:
        history = await continue_run(store, run_id=RUN_ID, include_interrupted=True)
        if await store.list_unresolved_tool_effects(run_id=RUN_ID):
            history = repair_messages(history)  # Or else the open call would run again.
        return await agent.run(message_history=history)

    store = SqliteStepStore(database=folder / "runs.db")
    steps = StepPersistence(store=store, capture_frontier=True)
    async with Agent(client(url), tools=[pay], capabilities=[steps]) as agent:
        yield Durable(lambda prompt: agent.run(prompt, run_id=RUN_ID), go_on)


def durable(trial: Trial, folder: Path, url: str, pay: Pay) -> AbstractAsyncContextManager[Durable]:
    if trial == "effect":
        return _with_steps(folder, url, pay)
    return pydantic_ai_durable.durable(trial, folder, url, pay, (WrapUpAtLimits(),))
