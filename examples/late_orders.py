"""A script checks 20 orders in one round, and pauses for each refund. It needs the extra `scripts`.

The orders are made up, and the model is scripted, so this runs without a key.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import trio

from hercules_trio import Agent, Store, tool
from hercules_trio.testing import ScriptedModel, call
from hercules_trio.tools import run_script

SCRIPT = """
refunded = []
for number in await list_orders():
    if (await track(order=number))["days_late"] > 14:
        await refund(order=number, euros=5)
        refunded.append(number)
f"Refunded {refunded}"
"""


@dataclass
class Parcel:
    days_late: int


def list_orders() -> list[int]:
    """List the numbers of the open orders."""
    return list(range(1, 21))


def track(order: int) -> Parcel:
    """Ask the courier about an order."""
    return Parcel(days_late={7: 20, 12: 31}.get(order, 0))


@tool(needs_approval=True)
def refund(order: int, euros: int) -> None:
    """Pay money back."""
    print(f"Paying {euros} euros for order {order}.")


def make_agent(store: Path) -> Agent:
    steps = [call("run_script", code=SCRIPT)]
    model = ScriptedModel([*steps, lambda request: request.messages[-1].content])
    return Agent(model, [run_script, list_orders, track, refund], store=Store(store))


async def main(store: Path) -> None:
    async with make_agent(store) as agent:
        result = await agent.handle("Refund 5 euros for each very late order.", run_id="refunds")
    while result.pending:
        [pending] = result.pending
        print(f"Approving {pending.name} {pending.arguments}")
        # This could be another process, days later. Only the store has the script's progress.
        async with make_agent(store) as agent:
            result = await agent.resume("refunds", {pending.id: True})
    usage = result.usage
    print(f"{result.answer}: {usage.tool_calls} tool calls, {usage.model_calls} model calls")


with tempfile.TemporaryDirectory() as folder:
    trio.run(main, Path(folder, "runs.db"))
