"""Fills a store with the runs of a made-up bicycle shop, and serves the console on it.

    python examples/console_demo.py [PORT]

Without a port it takes any free one. It needs the extra `http`, and no key for a model: a
scripted one plays the model's part, and makes up its token counts and prices. The store is in a
temporary folder, which goes when this stops.
"""

import logging
import secrets
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import trio
import uvicorn
from starlette.requests import Request

from hercules_trio import (
    Account,
    Agent,
    AgentConfig,
    BoundedExecutionOptions,
    Deny,
    ModelError,
    ModelReply,
    ModelRequest,
    Prices,
    Store,
    TokenUsage,
    ToolCall,
    ToolError,
    http,
    tool,
)
from hercules_trio.testing import ScriptedModel, call
from hercules_trio.tools import ask_user

ORDERS = {
    1042: {"item": "Road helmet, size M", "euros": 60, "state": "returned, shell cracked"},
    1057: {"item": "Touring panniers", "euros": 240, "state": "delivered 9 days late"},
    1063: {"item": "Chain, 11-speed", "euros": 35, "state": "packed"},
}
ACCOUNTS = [
    Account("shop", max_cost_usd=0.5, period="day"),
    Account("warehouse", max_total_tokens=12_000, period="month"),
]


async def look_up_order(order: int) -> dict[str, Any]:
    """Find an order, given its number."""
    await trio.sleep(0.03)
    if order not in ORDERS:
        raise ToolError(f"there is no order {order}")
    return ORDERS[order]


@tool(needs_approval=True)
async def refund(order: int, euros: float, note: str, notify_customer: bool = True) -> str:
    """Pay money back to a customer."""
    await trio.sleep(0.05)
    return f"Refunded {euros:g} euros for order {order}."


async def track_parcel(order: int) -> None:
    """Ask the courier where a parcel is. The courier never answers."""
    await trio.sleep_forever()


async def count_stock(item: str) -> int:
    """Count what is on the shelves."""
    await trio.sleep(0.06)
    return len(item)


def refunding(order: int, euros: int, note: str) -> list[ToolCall | str]:
    paying = call("refund", order=order, euros=euros, note=note)
    return [call("look_up_order", order=order), paying, "Here is how it stands. {result}"]


HELMET = "My helmet from order 1042 arrived cracked, and I have sent it back. Can I have a refund?"
LATE = "Order 1057 came nine days late. I would like something back."
ALL_OF_IT = "Refund all of order 1057, but I am keeping the panniers."
SIZE = "Please swap the helmet in order 1042 for another size."
STOCK = "Do you have the things in my three orders in stock?"
PARCEL = "Where is the parcel for order 1063?"
HOURS = "When are you open?"
DOWN = "Is the spring catalogue out yet?"

# What the model does on each turn, for each request.
SCRIPTS: dict[str, list[ToolCall | str]] = {
    HELMET: refunding(1042, 60, "Cracked on arrival, and returned to us."),
    LATE: refunding(1057, 48, "A fifth of the price, for the delay."),
    ALL_OF_IT: refunding(1057, 240, "The customer asks for the full price."),
    SIZE: [call("ask_user", question="Which size would you like: S or L?"), "Noted: {result}"],
    STOCK: [
        *(call("look_up_order", order=order) for order in (1042, 1075, 1057, 1063)),
        call("warehouse", task="Count helmets and panniers."),
        "Yes. {result}",
    ],
    PARCEL: [call("look_up_order", order=1063), call("track_parcel", order=1063)],
    HOURS: ["From nine to six, Monday to Saturday."],
    "Count helmets and panniers.": [
        call("count_stock", item="helmets"),
        call("count_stock", item="panniers"),
        "There are 7 helmets and 8 panniers.",
    ],
}


async def play(request: ModelRequest) -> ModelReply:
    await trio.sleep(0.08)
    if (script := SCRIPTS.get(request.messages[0].content)) is None:
        raise ModelError("the provider is overloaded (529)", kind="server", status=529)
    step = script[request.turn]
    tokens = 2400 + 600 * request.turn
    # The fourth call misses the cache, so that there is one to find.
    cached = 0 if request.turn in (0, 3) else tokens - 600
    usage = TokenUsage(tokens, 20 + len(str(step)) // 4, cached)
    if isinstance(step, str):
        return ModelReply(step.format(result=request.messages[-1].content), usage=usage)
    return ModelReply(tool_calls=(step,), usage=usage)


def build_agent(store: Store) -> Agent[None]:
    prices = Prices(input=3, output=15, cached_input=0.3)
    model = ScriptedModel([play] * 10, prices=prices)
    warehouse: Agent[None] = Agent(model, [count_stock], name="warehouse")
    return Agent(
        model,
        [look_up_order, refund, track_parcel, ask_user, warehouse.as_tool()],
        name="bike-shop",
        instructions="You work at the service desk of a bicycle shop. Answer briefly.",
        config=AgentConfig(max_tool_iterations=6, max_cost_usd=0.25),
        store=store,
        accounts=ACCOUNTS[:1],
    )


async def fill(store: Store) -> None:
    # One of these runs times out on purpose, and its warning would look like a fault.
    logging.disable(logging.WARNING)
    async with build_agent(store) as agent:
        for number, text in enumerate((HOURS, DOWN, PARCEL, ALL_OF_IT, LATE, STOCK, SIZE, HELMET)):
            result = await agent.handle(
                text,
                BoundedExecutionOptions(timeout_seconds=1) if text == PARCEL else None,
                run_id=(run_id := f"ticket-{301 + number}"),
                metadata={"customer": f"c-{17 + number % 5}"},
                accounts=ACCOUNTS[1:] if text == HOURS else (),
            )
            if text in (LATE, ALL_OF_IT):
                decision = True if text == LATE else Deny("The goods have to come back first.")
                await agent.resume(run_id, {result.pending[0].id: decision}, decided_by="day-shift")
    logging.disable(logging.NOTSET)


def main(port: int) -> None:
    key = secrets.token_urlsafe(12)

    async def authenticate(request: Request) -> http.Caller | None:
        given = request.headers.get("authorization", "").encode()
        is_known = secrets.compare_digest(given, f"Bearer {key}".encode())
        return http.Caller("operator", operator=True) if is_known else None

    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(("127.0.0.1", port)) as listener,
        suppress(KeyboardInterrupt),
    ):
        path = Path(folder) / "runs.db"
        trio.run(fill, Store(path))
        app = http.app(build_agent(Store(path)), authenticate=authenticate)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/console"
        print(f"Open {url} and sign in with the key {key}", flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none")).run([listener])


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 0)
