"""Two replicas on one store are killed and restarted under load, while their clients carry on.

Each request is an order, for which the model calls the tool `pay` and then streams a long answer.
To try other seeds, set HERCULES_TRIO_SEEDS to a list such as "1 2 3".
"""

import asyncio
import json
import os
import random
import signal
import time
from collections import Counter, defaultdict
from contextlib import suppress

import httpx2
import openai
import pytest
import trio

from hercules_trio import Account, Store
from tests.support.http_command import KEYS
from tests.support.provider import completion, delta, sse, tool_call

REQUESTS, CLIENTS = 500, 50
STOPS = [signal.SIGKILL] * 5 + [signal.SIGTERM] * 2
# Every fifth order is sent with the key `oncall`, whose cap is too low for them all.
CAPS = {"shop": 1_000_000, "oncall": 15_000}

TABLES = """
max_output_tokens = 60
[agent]
tools = ["own:pay"]
max_wall_clock_timeout_seconds = 300
[serve]
drain_seconds = 0.05
[store]
url = "{store}"
[http.keys.shop]
key_env = "FOR_SHOP"
max_total_tokens = {shop}
[http.keys.oncall]
key_env = "FOR_ONCALL"
max_total_tokens = {oncall}
"""
TOOLS = '''
import os, trio

def note(name, order):
    with open(name, "a") as file:
        file.write(f"{order} {os.getpid()}\\n")

async def pay(order: int) -> str:
    """Take a payment."""
    note("began", order)
    await trio.sleep(0.2)
    note("ended", order)
    return "paid"
'''


def key_for(order):
    return "shop" if order % 5 else "oncall"


def pieces_for(order):
    return [f"Part {part} of order {order}. " for part in range(5)]


class Model:
    """Bills each call in full as it arrives, as a provider may if its client dies."""

    def __init__(self):
        self.bills = []

    def __call__(self, body):
        order = int(next(it for it in body["messages"] if it["role"] == "user")["content"])
        most = body.get("max_tokens") or body["max_completion_tokens"]
        read, written = len(json.dumps([body["messages"], body.get("tools")])) // 4, min(most, 40)
        self.bills.append((key_for(order), read + written))
        if not any(message["role"] == "tool" for message in body["messages"]):
            return completion(None, tool_call("pay", {"order": order}), usage=(read, written))
        return self._stream(order, {"prompt_tokens": read, "completion_tokens": written})

    def _stream(self, order, usage):
        for piece in pieces_for(order):
            yield sse(delta(content=piece))
            time.sleep(0.08)
        yield sse(delta("stop") | {"usage": usage}, "[DONE]")

    def billed(self, key):
        return sum(tokens for payer, tokens in self.bills if payer == key)


class Balancer(httpx2.AsyncHTTPTransport):
    """Sends each request to one of the replicas that are up, and stops and restarts them.

    A stop seldom comes just between saving a run and replying, so it also loses some replies.
    """

    def __init__(self, project, dice):
        super().__init__()
        self._project, self._dice = project, dice
        self.started = [project.start("serve", "--http", "0") for _ in range(2)]
        self._up = [replica.listening() for replica in self.started]
        self.lost_replies = 0

    async def handle_async_request(self, request):
        request.url = request.url.copy_with(port=httpx2.URL(self._dice.choice(self._up).url).port)
        reply = await super().handle_async_request(request)
        is_first = request.method == "POST" and request.headers["x-stainless-retry-count"] == "0"
        if is_first and self._dice.random() < 0.2:
            self.lost_replies += 1
            await reply.aclose()
            raise httpx2.ReadError("the reply was lost")
        return reply

    async def stop_one(self, number, is_due):
        """Stop a replica while it is in a tool, or else once `is_due` says that none is left."""
        replica = self._dice.choice(self._up)
        while not (self._is_in_a_tool(replica) or is_due()):
            await asyncio.sleep(0.02)
        self._up.remove(replica)
        await asyncio.to_thread(replica.stop, number)
        self.started.append(self._project.start("serve", "--http", "0"))
        self._up.append(await asyncio.to_thread(self.started[-1].listening))

    def _is_in_a_tool(self, replica):
        unfinished = set(self._project.lines("began")) - set(self._project.lines("ended"))
        return any(line.endswith(f" {replica.popen.pid}") for line in unfinished)


class Customer:
    """Sends one order, and follows it to its end."""

    def __init__(self, client, order, dice):
        self._responses = client.responses
        # Some customers also hang up once by themselves, after this many events.
        self._patience = dice.randrange(1, 30)
        # The other half of the orders rely on the mark that the client puts on its retries.
        headers = {"idempotency-key": f"order {order}"} if order % 2 else {}
        self._request = {"input": str(order), "background": True, "extra_headers": headers}
        self.texts, self.withdrawn, self.final = defaultdict(str), set(), None

    async def poll(self):
        response = await self._responses.create(**self._request)
        while response.status == "in_progress":
            await asyncio.sleep(0.4)
            response = await self._responses.retrieve(response.id)
        self.final = response

    async def stream(self):
        events = await self._responses.create(**self._request, stream=True)
        response_id, position = events.response.headers["x-run-id"], {}
        while True:
            with suppress(httpx2.TransportError, openai.APIError):
                async for event in events:
                    assert event.sequence_number > position.get("starting_after", -1)
                    position = {"starting_after": event.sequence_number}
                    self._take(event)
                    self._patience -= 1
                    if self._patience == 0:
                        break
            await events.close()
            if self.final:
                break
            events = await self._responses.retrieve(response_id, stream=True, **position)
        kept = (text for item, text in self.texts.items() if item not in self.withdrawn)
        assert "".join(kept) == self.final.output_text, (self.texts, self.withdrawn)

    def _take(self, event):
        if event.type == "response.output_text.delta":
            self.texts[event.item_id] += event.delta
        elif event.type == "response.output_item.done" and event.item.status == "incomplete":
            self.withdrawn.add(event.item.id)
        elif event.type in ("response.completed", "response.incomplete", "response.failed"):
            self.final = event.response


async def send_orders(balancer, dice):
    """The orders are let in by stages, so that every stop has some, however fast the machine is."""
    stage, customers, room = REQUESTS // len(STOPS) + 1, [], asyncio.Semaphore(CLIENTS)

    async def follow(customer, is_streamed):
        await (customer.stream() if is_streamed else customer.poll())
        room.release()

    async def stop_later(number, last):
        moment = last - dice.randrange(stage // 4, stage // 2)
        while len(customers) < moment:
            await asyncio.sleep(0.02)
        await balancer.stop_one(number, lambda: sum(bool(it.final) for it in customers) >= last)

    async with httpx2.AsyncClient(transport=balancer) as http, asyncio.timeout(240):
        settings = {"base_url": "http://127.0.0.1/v1", "http_client": http, "max_retries": 10}
        clients = {name: openai.AsyncOpenAI(api_key=KEYS[name], **settings) for name in CAPS}
        async with asyncio.TaskGroup() as tasks:
            for number in dice.sample(STOPS, len(STOPS)):
                last = min(REQUESTS, len(customers) + stage)
                stopping = tasks.create_task(stop_later(number, last))
                for order in range(len(customers), last):
                    await room.acquire()
                    customers.append(Customer(clients[key_for(order)], order, dice))
                    tasks.create_task(follow(customers[-1], dice.random() < 0.7))
                    await asyncio.sleep(dice.uniform(0, 0.04))
                await stopping
    return customers


async def read_store(url):
    async with Store(url) as store:
        results = {run.run_id: await store.result(run.run_id) for run in await store.runs()}
        accounts = {name: Account(f"key:{name}", max_total_tokens=CAPS[name]) for name in CAPS}
        return results, {name: await store.spent(it) for name, it in accounts.items()}


@pytest.mark.parametrize("seed", os.environ.get("HERCULES_TRIO_SEEDS", "1").split())
@pytest.mark.parametrize("kind", ["sqlite", pytest.param("postgres", marks=pytest.mark.servers)])
def test_every_order_is_paid_and_answered_once(project, provider, request, kind, seed):
    url = request.getfixturevalue("postgres_url") if kind == "postgres" else project.folder / "db"
    model = Model()
    project.configure(provider(model), TABLES.format(store=url, **CAPS), tools=TOOLS)
    balancer = Balancer(project, random.Random(f"balancer {seed}"))
    customers = asyncio.run(send_orders(balancer, random.Random(seed)))
    results, spent = trio.run(read_store, url)

    assert sorted(results) == sorted(customer.final.id for customer in customers)
    payments = Counter(int(line.split()[0]) for line in project.lines("began"))
    assert set(payments.values()) == {1}
    capped = 0
    for order, customer in enumerate(customers):
        final, whole = customer.final, "".join(pieces_for(order))
        if key_for(order) == "oncall" and final.status == "incomplete":
            assert final.incomplete_details.reason == "account_exhausted"
            capped += 1
            continue
        assert (final.status, final.output_text) == ("completed", whole)
        said = [it.content for it in results[final.id].messages if it.role == "assistant"]
        assert "".join(said).strip() == whole.strip()
    for key, cap in CAPS.items():
        assert model.billed(key) <= spent[key].total_tokens <= cap
    assert capped and spent["oncall"].total_tokens > 0.8 * CAPS["oncall"]
    for replica in balancer.started:
        assert "Traceback" not in replica.output()

    # The stops have cut off tools, and text that clients had already been sent.
    assert len(project.lines("ended")) < len(payments)
    assert any(it.texts[item] for it in customers for item in it.withdrawn)
    assert balancer.lost_replies
