"""pydantic-ai with DBOS on SQLite: a request is a workflow, and each call in it is a step."""

import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path

from dbos import DBOS, SetWorkflowID
from pydantic_ai import Agent
from pydantic_ai.durable_exec.dbos import DBOSDurability

from ..worker.storage import Stored
from ..worker.work import QUESTION
from .pydantic_ai import LOOP as LOOP
from .pydantic_ai import add, asking, script


@asynccontextmanager
async def stored(path: Path, calls: int, wal: bool = False) -> AsyncIterator[Stored]:
    if wal:  # DBOS leaves the journal mode alone, and a file remembers this one.
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("PRAGMA journal_mode = WAL")
    DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{path}"})
    # The capability makes steps of model calls. A function tool is saved only if it is a step.
    step = DBOS.step(name="add")(add)
    agent = Agent(script(calls), name="bench", tools=[step], capabilities=[DBOSDurability()])
    ask = asking(agent, QUESTION)

    @DBOS.workflow()
    async def workflow() -> str:
        return await ask()

    async def request(run_id: str) -> str:
        with SetWorkflowID(run_id):
            return await workflow()

    async def results(run_id: str) -> list[str]:
        steps = await DBOS.list_workflow_steps_async(run_id)
        return [str(step["output"]) for step in steps if step["function_name"] == "add"]

    DBOS.launch()
    try:
        async with agent:
            yield Stored(request, results)
    finally:
        DBOS.destroy(destroy_registry=True)
