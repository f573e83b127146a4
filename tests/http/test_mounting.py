"""`http.app` inside the user's own application, on asyncio and on Trio."""

import asyncio
from contextlib import asynccontextmanager

import httpx2
import openai
import pytest
import trio
from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.middleware.gzip import GZipMiddleware

from hercules_trio import Agent, ConfigError, LoopContext, Store, aio, http, sync
from hercules_trio.http import _runs
from hercules_trio.testing import ScriptedModel, call
from tests.support.http_server import by_name, serving, wait_until

ANN = {"authorization": "Bearer ann"}
ADVICE = "put `async with app:` in the outer lifespan"


class Site:
    """An application with an asyncio agent under `/agent`. Its lifespan enters `self.entered`."""

    def __init__(self, path, framework=FastAPI, *, is_stuck=False):
        self.users = []

        async def lookup(ctx: LoopContext) -> str:
            """Find an order."""
            await asyncio.sleep(0.01)
            assert asyncio.get_running_loop() is self.loop
            self.users.append(ctx.metadata["user"])
            return "found"

        async def answer(request):
            await trio.sleep(600 if is_stuck else 0)
            return "Done."

        @asynccontextmanager
        async def lifespan(outer):
            self.loop = asyncio.get_running_loop()
            async with self.entered:
                yield

        self.agent = aio.Agent(ScriptedModel([call("lookup"), answer]), [lookup], store=Store(path))
        self.entered = self.app = http.app(self.agent, authenticate=by_name, drain_seconds=0.1)
        self.outer = framework(lifespan=lifespan)
        self.outer.mount("/agent", self.app)


def client_of(url):
    return openai.OpenAI(base_url=f"{url}/agent/v1", api_key="ann", max_retries=0, timeout=30)


@pytest.mark.parametrize("framework", [FastAPI, Starlette])
@pytest.mark.parametrize("entered", ["app", "agent"])
def test_under_a_prefix_with_tools_on_the_servers_loop(tmp_path, caplog, framework, entered):
    site = Site(tmp_path / "runs.db", framework)
    site.entered = getattr(site, entered)
    with serving(site.outer) as url, client_of(url) as client:
        assert client.responses.create(input="Go.").output_text == "Done."
        background = client.responses.create(input="Go.", background=True)
        events = list(client.responses.retrieve(background.id, stream=True))
        assert events[-1].response.output_text == "Done."
        assert httpx2.get(f"{url}/agent/health").json() == {"status": "ok"}
        assert httpx2.get(f"{url}/v1/models", headers=ANN).status_code == 404
    assert site.users == ["ann", "ann"]
    assert [ADVICE in it.message for it in caplog.records] == [True] * (entered == "agent")


def test_behind_the_frameworks_middleware(tmp_path, monkeypatch):
    monkeypatch.setattr(_runs, "GRACE_SECONDS", 0.2)
    site = Site(path := tmp_path / "runs.db", is_stuck=True)
    site.outer.add_middleware(GZipMiddleware, minimum_size=1)

    @site.outer.middleware("http")
    async def log_body(request, call_next):
        await request.body()
        return await call_next(request)

    with serving(site.outer) as url, client_of(url) as client:
        with pytest.raises(openai.AuthenticationError, match="needs a valid key"):
            client.with_options(api_key="wrong").responses.create(input="Go.")
        with pytest.raises(openai.BadRequestError, match="temperature"):
            client.responses.create(input="Go.", temperature=0)
        with client.responses.create(input="Go.", stream=True) as events:
            assert next(events).type == "response.created"
        wait_until(lambda: trio.run(Store(path).runs)[0].status == "finished")
    assert trio.run(Store(path).runs)[0].stop_reason == "cancelled"


def test_the_outer_lifespan_drains_and_takes_runs_up(tmp_path):
    old = Site(path := tmp_path / "runs.db", is_stuck=True)
    with serving(old.outer) as url, client_of(url) as client:
        background = client.responses.create(input="Go.", background=True)
        wait_until(lambda: old.users)
    assert [run.status for run in trio.run(Store(path).runs)] == ["interrupted"]
    with serving((new := Site(path)).outer) as url, client_of(url) as client:
        wait_until(lambda: trio.run(Store(path).runs)[0].status == "finished")
        assert client.responses.retrieve(background.id).output_text == "Done."
    assert (old.users, new.users) == (["ann"], [])


def test_if_nothing_is_opened_the_log_says_what_to_do(tmp_path, caplog):
    outer = FastAPI()
    outer.mount("/agent", Site(tmp_path / "runs.db").app)
    with serving(outer) as url, client_of(url) as client, pytest.raises(openai.InternalServerError):
        client.responses.create(input="Go.")
    assert ADVICE in caplog.text and "this agent is not open" in caplog.text


@pytest.mark.parametrize("entered", ["app", "agent"])
async def test_a_trio_agent_under_trio(tmp_path, entered):
    token = trio.lowlevel.current_trio_token()

    async def lookup() -> bool:
        """Find an order."""
        return trio.lowlevel.current_trio_token() is token

    model = ScriptedModel([call("lookup"), lambda request: request.messages[-1].content[:4]])
    agent = Agent(model, [lookup], store=Store(tmp_path / "runs.db"))
    app = http.app(agent, authenticate=by_name, max_body_bytes=100)
    client = httpx2.AsyncClient(
        transport=httpx2.ASGITransport(app), base_url="http://shop", headers=ANN
    )

    async def large():
        for _ in range(3):
            yield b" " * 80

    async with {"app": app, "agent": agent}[entered], client:
        reply = await client.post("/v1/responses", json={"input": "Go."})
        assert reply.json()["output"][0]["content"][0]["text"] == "true"
        reply = await client.post("/v1/responses", json={"input": "Go.", "stream": True})
        assert "event: response.completed" in reply.text
        assert (await client.post("/v1/responses", content=large())).status_code == 413


async def test_an_asyncio_agent_cannot_be_served_from_trio(tmp_path):
    with pytest.raises(RuntimeError, match="needs a server that runs on asyncio"):
        async with Site(tmp_path / "runs.db").app:
            pass


def test_what_cannot_be_served_is_refused_at_once(tmp_path):
    model, store = ScriptedModel(["unused"]), Store(tmp_path / "runs.db")
    for agent, options, message in (
        (sync.Agent(model, store=store), {}, "serves a hercules_trio.Agent or an aio.Agent"),
        (Agent(model), {}, "store"),
        (aio.Agent(model), {}, "store"),
        (Agent(model, store=store), {"max_streams": 0}, "max_streams"),
        (Agent(model, store=store), {"drain_seconds": -1}, "drain_seconds"),
    ):
        with pytest.raises(ConfigError, match=message):
            http.app(agent, authenticate=by_name, **options)
