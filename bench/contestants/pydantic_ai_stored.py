"""The pydantic-ai adapter for the `stored` section, with DBOS on SQLite.

A request is a DBOS workflow, and each model call and tool call is a step.
"""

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
from .pydantic_ai import add, client_of, script


@asynccontextmanager
async def stored(path: Path, calls: int, wal: bool = False) -> AsyncIterator[Stored]:
    if wal:  # WAL mode persists in the file, and DBOS does not change it.
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("PRAGMA journal_mode = WAL")
    DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{path}"})
    # `DBOSDurability` saves only model calls, so the tool must be made a step explicitly.
    step = DBOS.step(name="add")(add)
    agent = Agent(script(calls), name="bench", tools=[step], capabilities=[DBOSDurability()])
    ask = client_of(agent).request

    @DBOS.workflow()
    async def workflow() -> str:
        return await ask(QUESTION)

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
