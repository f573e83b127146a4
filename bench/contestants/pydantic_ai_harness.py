"""pydantic-ai with the harness's capabilities. With none of them it is just pydantic-ai.

So it is timed with the two that do what ours always does: refuse calls over a budget, and end with
an answer at a limit.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from decimal import Decimal
from typing import Any

from pydantic_ai import Agent, ModelResponse, RunContext, capture_run_messages
from pydantic_ai.capabilities import Hooks, LocalWorkspace
from pydantic_ai_harness import ReportToolErrors, SubAgents, ToolBudgets, WrapUpAtLimits
from pydantic_ai_harness.spend_limits import Budget, SpendLimitExceeded, SpendLimits

from ..worker import hazards, work
from ..worker.spending import OUTPUT_CAP, Capped, dollars
from ..worker.work import HTTP_CALLS, HTTP_QUESTION, QUESTION, Request, Wait
from .pydantic_ai import LOOP as LOOP
from .pydantic_ai import add, asking, client, command, script


def _bounded(calls: int) -> list[Any]:
    return [ToolBudgets(total=calls), WrapUpAtLimits()]


@asynccontextmanager
async def scripted(calls: int, wait: Wait | None) -> AsyncIterator[Request]:
    async with Agent(script(calls, wait), tools=[add], capabilities=_bounded(calls + 1)) as agent:
        yield asking(agent, QUESTION)


@asynccontextmanager
async def over_http(url: str, lanes: int) -> AsyncIterator[Request]:
    async with Agent(client(url), tools=[add], capabilities=_bounded(HTTP_CALLS + 1)) as agent:
        yield asking(agent, HTTP_QUESTION)


async def _count_run(ctx: RunContext) -> None:
    work.ledger.nested_runs += 1


@asynccontextmanager
async def guarded(hazard: str, url: str) -> AsyncIterator[hazards.Ask]:
    async def ask(prompt: str) -> tuple[Any, Any]:
        with capture_run_messages() as messages:
            outcome = await hazards.caught(agent.run(prompt, timeout=hazards.backstop_for(hazard)))
        work.ledger.nested_runs -= 1  # The hook counted this run too.
        return outcome, messages

    tools = []
    capabilities = [*_bounded(hazards.CALL_LIMIT), ReportToolErrors(), Hooks(before_run=_count_run)]
    if hazard == "recursion":  # Its depth counts the top level.
        capabilities.append(SubAgents(include_self=True, max_depth=hazards.DEPTH_LIMIT + 1))
    elif hazard == "tree":  # The harness's `Shell` runs its commands by this workspace too.
        tools.append(command)
        capabilities.append(LocalWorkspace("."))
    else:
        tools.append(hazards.function_for(hazard, LOOP))
    seconds = hazards.seconds_for(hazard)
    agent = Agent(client(url), tools=tools, tool_timeout=seconds, capabilities=capabilities)
    async with agent:
        yield ask


def _price(response: ModelResponse) -> Decimal:
    return Decimal(str(dollars(response.usage.input_tokens, response.usage.output_tokens)))


@asynccontextmanager
async def capped(url: str, cap: float, at_once: int | None = None) -> AsyncIterator[Capped]:
    """The counter of `SpendLimits` is in memory."""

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
        client(url),
        model_settings={"max_tokens": OUTPUT_CAP},
        capabilities=[limits],
        max_concurrency=at_once,
    )
    async with agent:
        yield Capped(request, spent)
