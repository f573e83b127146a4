"""pydantic-ai's AG-UI application for the `http` section: `dispatch_request` on Starlette."""

import os

from pydantic_ai import Agent
from pydantic_ai.ui.ag_ui import AGUIAdapter
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from .pydantic_ai import add, client


def app() -> Starlette:
    agent = Agent(client(os.environ["BENCH_MODEL_URL"]), tools=[add])

    async def run(request: Request) -> Response:
        return await AGUIAdapter.dispatch_request(request, agent=agent)

    return Starlette(routes=[Route("/ag-ui", run, methods=["POST"])])
