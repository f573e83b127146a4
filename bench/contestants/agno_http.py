"""agno's AgentOS with its AG-UI interface, for the `http` section.

agno's documentation gives the agent an `SqliteDb`. It is also measured without a database, which
costs less.
"""

import os

from agno.agent import Agent
from agno.db.sqlite import SqliteDb
from agno.models.openai import OpenAIChat
from agno.os import AgentOS
from agno.os.interfaces.agui import AGUI
from fastapi import FastAPI

from .agno import add


def app(db: SqliteDb | None = None) -> FastAPI:
    model = OpenAIChat(id="bench", base_url=os.environ["BENCH_MODEL_URL"], api_key="unused")
    agent = Agent(id="bench", model=model, tools=[add], db=db, telemetry=False)
    return AgentOS(agents=[agent], interfaces=[AGUI(agent=agent)], telemetry=False).get_app()


def stored_app() -> FastAPI:
    return app(SqliteDb(db_file="agno.db"))
