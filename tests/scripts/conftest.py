"""An open agent that runs whatever script it is sent, with a small shop's tools."""

import msgspec
import pytest
import trio

from hercules_trio import Agent, AgentConfig, ToolError, Wait, tool
from hercules_trio.testing import ScriptedModel, call
from hercules_trio.tools import run_script
from tests.support.agents import add


class Order(msgspec.Struct):
    id: int
    days: int


def scripting(**settings):
    """A model that runs the request's text as a script, and then answers with the observation."""

    def script(request):
        return call("run_script", code=request.messages[-1].content)

    return ScriptedModel([script, lambda request: request.messages[-1].content], **settings)


class Shop:
    """`done` lists the effects that its tools have had."""

    def __init__(self):
        self.done = []

        @tool(repeatable=True)
        async def list_orders(status: str = "late") -> list[Order]:
            return [Order(1, 20), Order(2, 3), Order(3, 30)]

        @tool
        async def charge(order: int, seconds: float = 0) -> str:
            self.done.append(("charge", order))
            await trio.sleep(seconds)
            return f"charged {order}"

        @tool(needs_approval=True)
        async def refund(order: int, euros: float = 5) -> dict[str, float]:
            self.done.append(("refund", order))
            return {"euros": euros}

        @tool
        async def ship(order: int) -> Wait:
            self.done.append(("ship", order))
            return Wait("for the carrier")

        @tool
        async def fail() -> str:
            raise ToolError("out of stock")

        @tool
        async def echo(value=None):
            return value

        self.tools = [list_orders, charge, refund, ship, fail, echo, add]

    def agent(self, *tools, config=None, model=None, **settings):
        config = AgentConfig(**config or {})
        has_store = settings.pop("is_stored", "store" in settings)
        tools = [
            run_script,
            *(it for it in self.tools if has_store or not it.needs_approval),
            *tools,
        ]
        return Agent(model or scripting(), tools, config=config, **settings)


@pytest.fixture
def shop():
    return Shop()
