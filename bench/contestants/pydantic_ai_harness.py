"""The adapter for pydantic-ai-harness, which adds capabilities to pydantic-ai.

Without capabilities the harness is plain pydantic-ai. It is therefore timed with `ToolBudgets` and
`WrapUpAtLimits`, which do what hercules-trio always does: refuse calls over a budget, and end with
an answer at a limit.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from decimal import Decimal
from functools import partial
from typing import Any

from pydantic_ai import Agent, ModelResponse, RunContext, capture_run_messages
from pydantic_ai.capabilities import Hooks, LocalWorkspace
from pydantic_ai_harness import ReportToolErrors, SubAgents, ToolBudgets, WrapUpAtLimits
from pydantic_ai_harness.spend_limits import Budget, SpendLimitExceeded, SpendLimits

from ..worker import hazards, work
from ..worker.service import Client
from ..worker.spending import OUTPUT_CAP, Capped, dollars
from ..worker.work import HTTP_CALLS, QUESTION, Request, Wait
from .pydantic_ai import LOOP as LOOP
from .pydantic_ai import add, client, client_of, command, script


def _bounded(calls: int) -> list[Any]:
    return [ToolBudgets(total=calls), WrapUpAtLimits()]


@asynccontextmanager
async def scripted(calls: int, wait: Wait | None) -> AsyncIterator[Request]:
    async with Agent(script(calls, wait), tools=[add], capabilities=_bounded(calls + 1)) as agent:
        yield partial(client_of(agent).request, QUESTION)


@asynccontextmanager
async def over_http(url: str) -> AsyncIterator[Client]:
    async with Agent(client(url), tools=[add], capabilities=_bounded(HTTP_CALLS + 1)) as agent:
        yield client_of(agent)


async def _count_run(ctx: RunContext) -> None:
    work.call_log.nested_runs += 1


@asynccontextmanager
async def with_limits(hazard: str, url: str) -> AsyncIterator[hazards.Ask]:
    async def ask(prompt: str) -> tuple[Any, Any]:
        with capture_run_messages() as messages:
            outcome = await hazards.caught(agent.run(prompt, timeout=hazards.backstop_for(hazard)))
        work.call_log.nested_runs -= 1  # The hook counted this run too.
        return outcome, messages

    tools = []
    capabilities = [*_bounded(hazards.CALL_LIMIT), ReportToolErrors(), Hooks(before_run=_count_run)]
    if hazard == "recursion":  # `max_depth` counts the top-level run too.
        capabilities.append(SubAgents(include_self=True, max_depth=hazards.DEPTH_LIMIT + 1))
    elif hazard == "tree":  # The harness's `Shell` also runs commands in this workspace.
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
