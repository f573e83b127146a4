"""The adapter for hercules-trio's Trio agent in the `service` section.

It also has what the asyncio, synchronous and `serve` adapters share with it: the agent's settings,
and the check that a store and an account were really used.
"""

import tempfile
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

import trio

from hercules_trio import Account, Agent, Prices, Result, Store
from hercules_trio.events import TextDelta
from hercules_trio.models import OpenAIModel

from ..worker.service import Client, OnText
from ..worker.spending import INPUT_PRICE, OUTPUT_PRICE
from ..worker.work import HTTP_CALLS, require
from .hercules import LOOP as LOOP
from .hercules import add, config_for
from .hercules_stored import count_runs

# A key of a real key's length and form, because all streamed text is searched for it.
API_KEY = "sk-proj-" + "0123456789abcdef" * 10
# The cap is never reached, but every call still reserves its cost and is charged.
ACCOUNT = Account("service", max_cost_usd=1_000_000)


class Service:
    """The settings of one agent, and a count of what its requests should leave in the store."""

    def __init__(self, url: str, folder: Path, stored: bool) -> None:
        self.url, self.folder = url, folder
        self.store_path = folder / "runs.db" if stored else None
        # The tokens that each finished request used.
        self.tokens: list[int] = []

    def agent(self, kind: Any, tool: Any) -> Any:
        """Build the Trio, asyncio or synchronous `Agent`."""
        prices, settings = None, {}
        if self.store_path:
            prices = Prices(input=INPUT_PRICE, output=OUTPUT_PRICE)
            settings = {"store": Store(self.store_path), "accounts": [ACCOUNT]}
        model = OpenAIModel("bench", base_url=self.url, api_key=API_KEY, prices=prices)
        return kind(model, [tool], config=config_for(HTTP_CALLS), **settings)

    def answer_of(self, result: Result[Any]) -> str:
        require(result.complete, f"a request was incomplete: {result.detail}")
        self.tokens.append(result.usage.input_tokens + result.usage.output_tokens)
        return result.answer

    async def check_store(self) -> None:
        runs = await count_runs(str(self.store_path))
        require(runs == len(self.tokens), f"{len(self.tokens)} requests left {runs} stored runs")
        async with Store(self.store_path) as store:
            charged, used = (await store.spent(ACCOUNT)).total_tokens, sum(self.tokens)
        require(charged == used, f"the account was charged {charged} of {used} tokens")


@contextmanager
def open_service(url: str, stored: bool) -> Iterator[Service]:
    with tempfile.TemporaryDirectory() as folder:
        yield (service := Service(url, Path(folder), stored))
        if stored:
            # The caller may be under any event loop, so the check gets a thread of its own.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(trio.run, service.check_store).result()


@asynccontextmanager
async def async_client(kind: Any, tool: Any, url: str, stored: bool) -> AsyncIterator[Client]:
    """The Trio and asyncio agents have the same methods, so this serves both."""

    async def request(prompt: str) -> str:
        return service.answer_of(await agent.handle(prompt))

    async def stream(prompt: str, on_text: OnText) -> None:
        async with agent.stream(prompt) as events:
            async for event in events:
                if isinstance(event, TextDelta):
                    on_text(event.text)
        service.answer_of(events.result)

    with open_service(url, stored) as service:
        async with service.agent(kind, tool) as agent:
            yield Client(request, stream)


def over_http(url: str, stored: bool = False) -> AbstractAsyncContextManager[Client]:
    return async_client(Agent, add, url, stored)
