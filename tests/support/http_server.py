"""`hercules_trio.http.app` on a real server and socket, with a small shop behind it."""

import asyncio
import socket
import threading
import time
from contextlib import contextmanager

import httpx2
import openai
import trio
import uvicorn

from hercules_trio import Agent, LoopContext, ModelError, ModelReply, Store, Wait, http, tool
from hercules_trio.testing import ScriptedModel
from hercules_trio.tools import ask_user

CALLERS = {
    "ann": http.Caller("ann", metadata={"user": "ann"}, approves=True),
    "bob": http.Caller("bob", metadata={"user": "bob"}, approves=True),
    "guest": http.Caller("guest"),
    "oncall": http.Caller("oncall", operator=True),
}


async def by_name(request):
    """Each caller's key is its name."""
    return CALLERS.get(request.headers.get("authorization", "").removeprefix("Bearer "))


def wait_until(condition, seconds=30):
    give_up_at = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < give_up_at, "it did not happen in time"
        time.sleep(0.02)
    return found


@contextmanager
def serving(app, **settings):
    """Serve an ASGI application on uvicorn in a thread, and yield its URL."""
    config = uvicorn.Config(
        app, log_config=None, ws="none", timeout_graceful_shutdown=5, **settings
    )
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_until(lambda: server.started or not thread.is_alive())
            assert server.started
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


class Shop:
    """A served agent whose model plays `script`. `effects` lists what its tools have done."""

    def __init__(self, script, path, *, agent=None, retries=0, tools=(), **options):
        self.effects, self.path, self._clients = [], path, []
        # The tool `slow`, and a model step that is made by `held`, wait for this.
        self.gate = threading.Event()

        async def lookup(order: int, ctx: LoopContext) -> str:
            """Find an order."""
            self.effects.append(("lookup", order, ctx.metadata))
            return f"order {order} has the private note 8841"

        @tool(needs_approval=True)
        async def refund(order: int, euros: int) -> str:
            """Pay money back."""
            self.effects.append(("refund", order, euros))
            return "refunded"

        async def pay(ctx: LoopContext) -> Wait:
            """Take a payment."""
            self.effects.append(("pay", ctx.pending_id))
            return Wait("the bank has to confirm")

        async def slow() -> str:
            """Take a while."""
            self.effects.append(("slow",))
            await self.opened()
            return "done"

        steps = script(self) if callable(script) else script
        self.model = ScriptedModel(steps, record=True)
        self.model.max_retries = retries
        tools = [lookup, refund, pay, slow, ask_user, *tools]
        self.agent = Agent(self.model, tools, store=Store(path), **(agent or {}))
        usual = {"authenticate": by_name, "drain_seconds": 0.2, "secret": "known to the replicas"}
        self.app = http.app(self.agent, **usual | options)

    async def opened(self):
        while not self.gate.is_set():
            await trio.sleep(0.01)

    def held(self, first, rest=None):
        """A model step that streams `first`, waits for the gate, and writes `rest` or fails."""

        async def step(request):
            request.on_text(first)
            await self.opened()
            if rest is None:
                raise ModelError("the provider's secret trouble", kind="server", retryable=True)
            request.on_text(rest)
            return ModelReply(first + rest)

        return step

    @contextmanager
    def open(self, **settings):
        async def app(scope, receive, send):
            self.loop = asyncio.get_running_loop()
            await self.app(scope, receive, send)

        with serving(app, **settings) as self.url:
            try:
                yield self
            finally:
                self.gate.set()
                for client in self._clients:
                    client.close()

    def drain(self):
        asyncio.run_coroutine_threadsafe(self.app.drain(), self.loop).result()

    def openai(self, key="ann", **options):
        settings = {"max_retries": 0, "timeout": 30} | options
        self._clients.append(openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, **settings))
        return self._clients[-1]

    def raw(self, key="ann"):
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self._clients.append(httpx2.Client(base_url=self.url, headers=headers, timeout=30))
        return self._clients[-1]

    def runs(self):
        return trio.run(Store(self.path).runs)
