"""The adapter for hercules-trio's `sync.Agent`: one agent, and a thread for each request."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from hercules_trio import sync
from hercules_trio.events import TextDelta

from ..worker import work
from ..worker.loops import THREADS
from ..worker.service import Client, OnText
from .hercules_service import open_service

LOOP = THREADS


@asynccontextmanager
async def over_http(url: str, stored: bool = False) -> AsyncIterator[Client]:
    async def request(prompt: str) -> str:
        return service.answer_of(agent.handle(prompt))

    async def stream(prompt: str, on_text: OnText) -> None:
        with agent.stream(prompt) as events:
            for event in events:
                if isinstance(event, TextDelta):
                    on_text(event.text)
        service.answer_of(events.result)

    with open_service(url, stored) as service, service.agent(sync.Agent, work.add) as agent:
        yield Client(request, stream)
