"""`python -m bench.local_scripts` asks whether the default local model can use `run_script`.

Each job needs many calls of two tools. It is asked once as it is, and once with the advice to write
a script. An answer is right if it has the expected number.
"""

import re
from collections import Counter
from dataclasses import dataclass

import trio

from hercules_trio import Agent
from hercules_trio.models import LocalModel
from hercules_trio.tools import run_script


@dataclass
class Order:
    euros: int
    days_late: int


ORDERS = {100 + n: Order(euros=17 + 23 * n, days_late=n * 7 % 30) for n in range(12)}
_ALL = ORDERS.values()
JOBS = {
    "What is the total in euros of all orders?": sum(it.euros for it in _ALL),
    "How many orders are more than 14 days late?": sum(it.days_late > 14 for it in _ALL),
    "How many euros is the dearest order?": max(it.euros for it in _ALL),
    "What is the number of the order that is latest?": max(
        ORDERS, key=lambda n: ORDERS[n].days_late
    ),
    "Add up the days late of orders 103, 104 and 105.": sum(
        ORDERS[number].days_late for number in (103, 104, 105)
    ),
}
ADVICE = {"as it is": "", "told to write a script": " Use run_script to work it out."}


def list_orders() -> list[int]:
    """List the numbers of all orders."""
    return list(ORDERS)


def get_order(number: int) -> Order:
    """Get an order's price and delay."""
    return ORDERS[number]


async def main() -> None:
    async with Agent(LocalModel(), [run_script, list_orders, get_order]) as agent:
        for label, advice in ADVICE.items():
            counts = Counter[str]()
            for job, expected in JOBS.items():
                result = await agent.handle(job + advice)
                scripts = {it.id for it in result.steps if it.name == run_script.name}
                counts["wrote a script"] += bool(scripts)
                counts["whose script called a tool"] += any(
                    it.parent in scripts for it in result.steps
                )
                counts["right"] += str(expected) in re.findall(
                    r"\d+", result.answer.replace(",", "")
                )
            print(f"{label}, of {len(JOBS)}: {dict(counts)}")


if __name__ == "__main__":
    trio.run(main)
