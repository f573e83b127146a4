"""A shop's support service on FastAPI. The agent's store is its only database.

    pip install fastapi uvicorn
    export SUPPORT_SECRET=$(openssl rand -hex 32)
    uvicorn --app-dir examples fastapi_service:app --timeout-graceful-shutdown 5 &

    auth="Authorization: Bearer $(python examples/fastapi_service.py customer acme)"
    curl localhost:8000/conversations/help -H "$auth" --json '{"text": "Where is order 7?"}'
    curl -N localhost:8000/runs/RUN_ID/events -H "$auth"

Also try "Refund my order." and "Pick up order 7.". Replace the stand-ins in the first section with
your own. `docs/recipes/web-service.md` explains the rest.
"""

import asyncio
import hmac
import json
import logging
import os
import re
import signal
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Body, Depends, FastAPI, Header, HTTPException, Path, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import Field, StrictBool

from hercules_trio import (
    Account,
    Answer,
    ConfigError,
    Hooks,
    LoopContext,
    ModelRequest,
    Prices,
    Result,
    RunInfo,
    RunInUse,
    Store,
    StoreError,
    ToolCall,
    ToolError,
    ToolMessage,
    UserMessage,
    Wait,
    aio,
    tool,
)
from hercules_trio.events import Event, MessageAdded, StepStarted, TextDelta, TextWithdrawn
from hercules_trio.testing import ScriptedModel, call
from hercules_trio.tools import ask_user

log = logging.getLogger("support")

# Stand-ins for your sign-in, orders, payment provider, carrier and model.

SECRET = os.environ["SUPPORT_SECRET"].encode() or sys.exit("SUPPORT_SECRET is empty")
ORDERS = {"acme": {7: "delivered"}, "globex": {8: "packed"}}


def token_for(role: str, name: str) -> str:
    return f"{name}.{hmac.new(SECRET, f'{role} {name}'.encode(), 'sha256').hexdigest()}"


def signed_in(role: str) -> Any:
    """A dependency that gives the caller's name, which never contains a slash."""

    async def check(authorization: Annotated[str, Header()] = "") -> str:
        token = re.fullmatch(r"Bearer (([a-z0-9-]{1,40})\.[0-9a-f]{64})", authorization)
        if not (token and hmac.compare_digest(token[1], token_for(role, token[2]))):
            raise HTTPException(401, headers={"WWW-Authenticate": "Bearer"})
        return token[2]

    return Depends(check)


async def pay(order: int, euros: float, idempotency_key: str) -> None:
    await asyncio.sleep(2)


async def ask_carrier(order: int, reference: dict[str, str | None]) -> None:
    log.warning("the carrier is to answer at /webhooks/carrier with %s", json.dumps(reference))


def reply(request: ModelRequest) -> ToolCall | str:
    last = request.messages[-1]
    if isinstance(last, ToolMessage) and last.name != "ask_user":
        return f"Your order: {last.content}."
    if not (number := re.search(r"\d{1,9}", last.content)):
        return call("ask_user", question="Which order is this about?")
    asked = next(it for it in reversed(request.messages) if isinstance(it, UserMessage)).content
    if "refund" in asked.lower():
        return call("refund", order=int(number[0]), euros=60)
    return call("book_pickup" if "pick" in asked.lower() else "order_state", order=int(number[0]))


model = ScriptedModel([reply], prices=Prices(input=1, output=4))

# The agent.


@dataclass
class Customer:
    orders: dict[int, str]

    def state_of(self, order: int) -> str:
        if order not in self.orders:
            raise ToolError(f"this customer has no order {order}")
        return self.orders[order]


async def load_customer(metadata: dict[str, str]) -> Customer:
    """Any process may resume a run, so `deps` is made from the metadata that is saved with it."""
    return Customer(ORDERS.get(metadata["user"], {}))


@tool(repeatable=True)
async def order_state(order: int, ctx: LoopContext[Customer]) -> str:
    """Look an order up."""
    return ctx.deps.state_of(order)


@tool(needs_approval=True)
async def refund(
    order: int, euros: Annotated[float, Field(gt=0, le=100)], ctx: LoopContext[Customer]
) -> str:
    """Refund an order."""
    ctx.deps.state_of(order)
    await pay(order, euros, ctx.idempotency_key)
    return "refunded"


@tool
async def book_pickup(order: int, ctx: LoopContext[Customer]) -> Wait:
    """Have the carrier collect an order that the customer wants to return."""
    ctx.deps.state_of(order)
    await ask_carrier(order, {"run_id": ctx.run_id, "call_id": ctx.pending_id})
    return Wait("the carrier has to confirm")


def mask_cards(text: str, ctx: LoopContext[Customer]) -> str:
    return re.sub(r"\d(?:[ .-]?\d){12,}", "[card number]", text)


agent: aio.Agent[Customer] = aio.Agent(
    model,
    [order_state, refund, book_pickup, ask_user],
    store=Store(os.environ.get("SUPPORT_STORE", "support.db")),
    deps_from=load_customer,
    hooks=Hooks(on_input=mask_cards, on_observation=mask_cards),
)

# Starting and stopping.

stopping = threading.Event()


def notice_signal(number: signal.Signals) -> None:
    """Uvicorn waits for open responses before it ends the lifespan, so streams must end first."""
    stop_server: Any = signal.getsignal(number)

    def stop(*arguments: object) -> None:
        stopping.set()
        stop_server(*arguments)

    # `TestClient` runs the lifespan in another thread, where no handler can be set.
    if threading.current_thread() is threading.main_thread():
        signal.signal(number, stop)


async def keep_resuming() -> None:
    """Another replica may stop at any time, and a dead machine takes 10 s to be noticed."""
    while not stopping.is_set():
        try:
            await agent.resume_all()
        except StoreError as error:
            log.error("%s", error)
        await asyncio.sleep(3)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    notice_signal(signal.SIGTERM)
    notice_signal(signal.SIGINT)
    async with agent, asyncio.TaskGroup() as tasks:
        resuming = tasks.create_task(keep_resuming())
        yield
        resuming.cancel()
        await agent.drain(20)


app = FastAPI(lifespan=lifespan)


@app.exception_handler(ConfigError)
@app.exception_handler(RunInUse)
async def refuse(request: Request, error: Exception) -> JSONResponse:
    """The message may name pending calls or the store, so it goes only to the log."""
    log.warning("refused: %s", error)
    status = 503 if isinstance(error, StoreError) else 409
    return JSONResponse({"error": "That cannot be done now."}, status)


def accepted(result: Result[Any]) -> dict[str, Any]:
    """A failing store gives a result and no exception, and the caller must then try again."""
    if result.stop_reason == "store_error" or result.run_id is None:
        log.error("%s", result.detail)
        raise HTTPException(503)
    return {"run_id": result.run_id}


# For customers.

User = Annotated[str, signed_in("customer")]
Text = Annotated[str, Body(embed=True, pattern=r"\S", max_length=10_000)]


async def own_conversation(user: User, name: Annotated[str, Path(pattern=r"^[\w-]{1,64}$")]) -> str:
    """Clients choose the names, so each user has a set of their own."""
    return f"{user}/{name}"


Conversation = Annotated[str, Depends(own_conversation)]


def question_in(run: RunInfo) -> str | None:
    """The id of the only kind of pending call that a customer may answer."""
    return next((it.id for it in run.pending if it.name == "ask_user"), None)


@app.post("/conversations/{name}", status_code=202)
async def say(conversation: Conversation, user: User, text: Text) -> dict[str, Any]:
    """Start a turn in the background, or give the text to the turn that is not over."""
    metadata, accounts = {"user": user}, [Account(user, max_cost_usd=1, period="day")]
    # A new turn would cancel one that a deploy has just interrupted.
    await agent.resume_all(where=metadata)
    for _ in range(3):
        try:
            return accepted(
                await agent.handle(
                    text,
                    conversation=conversation,
                    metadata=metadata,
                    accounts=accounts,
                    wait=False,
                )
            )
        except RunInUse as busy:
            run = await agent.store.info(str(busy.run_id))
        if question := question_in(run):
            return accepted(await agent.resume(run.run_id, {question: Answer(text)}, wait=False))
        # This is false if the turn has ended in the meantime.
        if await agent.send(run.run_id, text):
            return {"run_id": run.run_id}
    raise HTTPException(409)


@app.get("/conversations/{name}")
async def turns(conversation: Conversation) -> list[dict[str, str]]:
    runs = await agent.store.runs(conversation=conversation)
    return [{"run_id": run.run_id, "status": run.status} for run in reversed(runs)]


def shown(event: Event) -> tuple[str, dict[str, Any]] | None:
    """Pick what a customer may see. Other events hold the arguments and the output of tools."""
    match event:
        case TextDelta(depth=0):
            return "text", {"step": event.step, "text": event.text}
        case TextWithdrawn(depth=0):
            return "withdrawn", {"step": event.step}
        case StepStarted(kind="tool", call=ToolCall(name="ask_user", arguments={"question": text})):
            return "question", {"text": text}
        case MessageAdded(
            depth=0,
            message=UserMessage(is_note=False) | ToolMessage(name="ask_user", is_error=False),
        ):
            return "said", {"text": event.message.content}
    return None


async def event_stream(run_id: str, after: int) -> AsyncIterator[str]:
    """The data is JSON, so a line break in a text cannot end an event."""
    async with agent.watch(run_id, after) as events:
        reading = asyncio.ensure_future(anext(events, None))
        try:
            while not stopping.is_set():
                await asyncio.wait([reading], timeout=1)
                if not reading.done():
                    yield ": waiting\n\n"
                    continue
                if (event := reading.result()) is None:
                    break
                if it := shown(event):
                    yield f"id: {event.seq}\nevent: {it[0]}\ndata: {json.dumps(it[1])}\n\n"
                reading = asyncio.ensure_future(anext(events, None))
        finally:
            reading.cancel()
    # A client that gets no `end` reconnects. So does one whose run was just resumed or erased.
    with suppress(RunInUse, ConfigError):
        if not stopping.is_set():
            result = await agent.store.result(run_id)
            ending = {"stop_reason": result.stop_reason, "answer": result.answer}
            yield f"event: end\ndata: {json.dumps(ending)}\n\n"


@app.get("/runs/{run_id}/events")
async def watch(
    run_id: str, user: User, last_event_id: Annotated[int, Header(ge=0, le=2**53)] = 0
) -> StreamingResponse:
    """Stream a turn from any replica. A client that leaves does not stop it."""
    try:
        owner = (await agent.store.info(run_id)).metadata.get("user")
    except StoreError:
        raise
    except ConfigError:
        owner = None
    if owner != user:
        raise HTTPException(404)
    stream, headers = event_stream(run_id, last_event_id), {"Cache-Control": "no-store"}
    return StreamingResponse(stream, media_type="text/event-stream", headers=headers)


@app.delete("/me")
async def erase(user: User) -> dict[str, int]:
    return {"deleted": await agent.store.delete(where={"user": user})}


# For staff and the carrier.


@app.get("/approvals", dependencies=[signed_in("staff")])
async def approvals() -> list[dict[str, Any]]:
    return [
        {"run_id": run.run_id, "call_id": it.id, "tool": it.name, "arguments": it.arguments}
        | run.metadata
        for run in await agent.store.runs("paused")
        for it in run.pending
        if it.kind == "approval"
    ]


@app.post("/approvals/{run_id}", status_code=202, dependencies=[signed_in("staff")])
async def decide(run_id: str, decisions: dict[str, StrictBool]) -> dict[str, Any]:
    return accepted(await agent.resume(run_id, decisions, wait=False))


@app.post("/webhooks/carrier", status_code=202, dependencies=[signed_in("carrier")])
async def confirm(
    run_id: Annotated[str, Body()], call_id: Annotated[str, Body()], text: Text
) -> dict[str, Any]:
    """The carrier may call before `book_pickup` has returned, and may repeat its call."""
    return accepted(await agent.resume(run_id, {call_id: Answer(text)}, wait=False))


if __name__ == "__main__":
    print(token_for(*sys.argv[1:]))
