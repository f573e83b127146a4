"""pydantic-ai with the harness's `SpendLimits`, whose counter is in memory."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from decimal import Decimal

from pydantic_ai import Agent, ModelResponse
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai_harness.spend_limits import Budget, SpendLimitExceeded, SpendLimits

from ..worker.loops import ASYNCIO
from ..worker.spending import OUTPUT_CAP, Capped, dollars

LOOP = ASYNCIO


def _price(response: ModelResponse) -> Decimal:
    return Decimal(str(dollars(response.usage.input_tokens, response.usage.output_tokens)))


@asynccontextmanager
async def capped(url: str, cap: float, at_once: int | None = None) -> AsyncIterator[Capped]:
    async def request(question: str) -> str | None:
        try:
            return str((await agent.run(question)).output)
        except SpendLimitExceeded:
            return None

    async def spent() -> float:
        [status] = await limits.status()
        return float(status.spent.usd)

    limits = SpendLimits(budgets=[Budget(usd=Decimal(str(cap)), window="total")], price=_price)
    agent = Agent(
        OpenAIChatModel("bench", provider=OpenAIProvider(base_url=url, api_key="unused")),
        model_settings={"max_tokens": OUTPUT_CAP},
        capabilities=[limits],
        max_concurrency=at_once,
    )
    async with agent:
        yield Capped(request, spent)
