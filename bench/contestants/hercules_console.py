"""Fills the stores of the `console` section, which no peer runs, by making real requests."""

import random
from typing import Any

from hercules_trio import (
    Account,
    Agent,
    AgentConfig,
    ModelError,
    ModelReply,
    ModelRequest,
    Prices,
    Store,
    TokenUsage,
    tool,
)
from hercules_trio.testing import ScriptedModel, call

from ..worker.work import require
from .hercules import LOOP as LOOP

_CALLERS = 200
_PRICES = Prices(input=3, output=15, cached_input=0.3)


@tool(needs_approval=True)
async def refund(order: int, euros: int) -> str:
    """Pay money back."""
    return "refunded"


async def read_page(number: int) -> str:
    """Read a page."""
    return f"Page {number}. " + "Some words about bicycles. " * 20


def _reply(request: ModelRequest) -> ModelReply:
    """One request in 50 fails at no cost, and one in 100 pauses. The rest cost anything."""
    number = int(request.messages[0].content.split()[-1])
    if number % 50 == 1:
        raise ModelError("down")
    usage = TokenUsage(random.Random(number).randrange(100, 50_000), 40)
    if number % 100 == 2:
        return ModelReply(tool_calls=(call("refund", order=number, euros=20),), usage=usage)
    return ModelReply("It is on its way.", usage=usage)


async def fill(url: str, start: int, stop: int, users: int) -> None:
    """One request in ten is also charged to its user's account."""
    numbers = iter(range(start, stop))

    async def caller() -> None:
        for number in numbers:
            user = f"user-{number % users}"
            result = await agent.handle(
                f"Please tell me about my order {number}",
                run_id=f"run-{number}",
                metadata={"tenant": "shop", "user": user},
                accounts=[] if number % 10 else [Account(user, max_cost_usd=1000)],
            )
            require(result.stop_reason != "store_error", result.detail)

    model = ScriptedModel([_reply], prices=_PRICES)
    async with Agent(model, [refund], name="desk", store=Store(url)) as agent:
        await LOOP.together([caller] * _CALLERS)


async def long_run(url: str, run_id: str, steps: int) -> None:
    """Store a run of about this many steps, half of them model calls, that ends by pausing."""
    rounds = steps // 2

    def turn(request: ModelRequest) -> ModelReply:
        is_last = request.turn == rounds
        wanted = (
            call("refund", order=1, euros=5) if is_last else call("read_page", number=request.turn)
        )
        usage = TokenUsage(2000 + 150 * request.turn, 40, 150 * request.turn)
        return ModelReply(tool_calls=(wanted,), usage=usage)

    config = AgentConfig(max_tool_iterations=steps, max_tool_calls=steps)
    script: list[Any] = [turn] * (rounds + 1)
    model = ScriptedModel(script, prices=_PRICES)
    async with Agent(
        model, [read_page, refund], config=config, name="desk", store=Store(url)
    ) as agent:
        result = await agent.handle("Read the manual.", run_id=run_id)
    require(len(result.steps) > steps and bool(result.pending), f"it gave {result.detail}")


async def time_of(url: str, run_id: str) -> float:
    return (await Store(url).info(run_id)).created_at
