"""Mistakes with a fleet or a store's URL that are found with no server."""

import os
import sys

import pytest

from hercules_trio import Agent, ConfigError, Fleet, LoopContext, Store
from hercules_trio._util import secrets
from hercules_trio.config import load_agent
from hercules_trio.testing import ScriptedModel
from tests.support.agents import add
from tests.support.commands import command_line


@pytest.fixture(autouse=True)
def forget_secrets(monkeypatch):
    monkeypatch.setattr(secrets, "_registry", secrets._Registry())


@pytest.fixture
def agent(tmp_path, monkeypatch):
    """An agent with a fleet, in a process that lacks Temporal's library."""
    monkeypatch.setitem(sys.modules, "hercules_trio._fleet.client", None)
    return Agent(ScriptedModel(["ok"]), store=Store(tmp_path / "runs.db"), fleet=Fleet())


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"deps": object()}, "deps cannot travel.* a worker makes its own"),
        ({"tools": [add]}, "own tools cannot travel"),
        ({"on_event": print}, "events cannot travel"),
    ],
)
async def test_what_cannot_travel_is_refused(agent, given, words):
    async with agent:
        for method in (agent.handle, agent.resume):
            with pytest.raises(ConfigError, match=words):
                await method("go", **given)


async def test_the_limits_of_a_context_cannot_travel(agent):
    async with agent:
        with LoopContext.initial(agent.config), pytest.raises(ConfigError, match="LoopContext"):
            await agent.handle("go")


async def test_a_missing_extra_is_named(agent, monkeypatch):
    monkeypatch.setitem(sys.modules, "hercules_trio._store.postgres", None)
    with pytest.raises(ConfigError, match="the extra `postgres`"):
        await Store("postgresql://db/runs").runs()
    async with agent:
        with pytest.raises(ConfigError, match="the extra `temporal`"):
            await agent.handle("go")


async def test_a_fleet_needs_a_shared_store_and_some_calls_need_a_fleet():
    model = ScriptedModel(["ok"])
    with pytest.raises(ConfigError, match="needs a store"):
        Agent(model, fleet=Fleet())
    with pytest.raises(ConfigError, match="must be a Fleet"):
        Agent(model, store=Store(":memory:"), fleet="127.0.0.1:7233")
    async with Agent(model, store=Store(":memory:"), fleet=Fleet()) as agent:
        with pytest.raises(ConfigError, match="in memory"):
            await agent.handle("go")
    async with Agent(model, store=Store(":memory:")) as agent:
        with pytest.raises(ConfigError, match="only an agent with a fleet"):
            await agent.work()


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ('temporal = "host:7233"', r"write \[temporal\], and address"),
        ('[temporal]\nhost = "h:1"', "did you mean 'address'"),
        ('[temporal]\ntask-queue = "q"', "did you mean 'task_queue'"),
        ('[temporal]\naddress = "https://me:hunter2@host:7233"', "a host and a port"),
        ('[temporal]\naddress = "host"', "a host and a port"),
        ('[temporal]\ntask_queue = "q "', "no space at either end"),
        ('[temporal]\napi_key_env = "UNSET_HERE"', "UNSET_HERE .* holds no API key"),
        ('[temporal]\napi_key = "hunter2"', "did you mean 'api_key_env'"),
    ],
)
def test_a_mistake_in_the_table_is_named(tmp_path, table, words):
    (tmp_path / "hercules.toml").write_text(table)
    with pytest.raises(ConfigError, match=words) as caught:
        load_agent(tmp_path / "hercules.toml")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("words", [["worker"], ["run", "a", "--detach"], ["resume", "a", "--wait"]])
def test_a_command_that_needs_a_fleet_says_so(tmp_path, words):
    done = command_line(*words, cwd=tmp_path)
    assert (done.returncode, "[temporal]" in done.stderr, os.listdir(tmp_path)) == (2, True, [])


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql://me:hunter2@db:5432/runs", "postgresql://me@db:5432/runs"),
        ("postgres://me:hunter2%40%2F?#:@a,b/runs", "postgres://me@a,b/runs"),
        ("postgresql:///runs?host=/tmp&password=hunter2", "postgresql:///runs?host=/tmp"),
        ("postgresql://[::1]/runs?sslpassword=hunter2", "postgresql://[::1]/runs"),
    ],
)
def test_a_url_is_shown_without_its_password(url, shown):
    assert (repr(Store(url)), secrets.redact(url)) == (f"Store({shown!r})", secrets.MASK)


@pytest.mark.parametrize(
    "path",
    ["postgres//r.db", "postgres_10:30.db", "postgres/a@b", "user=1/r", "at10:30@x.db", "./ab:c@d"],
)
def test_a_path_that_only_looks_like_a_url_is_a_path(path):
    assert repr(Store(path)) == f"Store({os.path.abspath(path)!r})"


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:a@hunter2@db/runs",
        "postgresql://me:hunter2/a@db/runs",
        "postgresql://me:hunter2/runs",
        "postgresql://db/runs?password=a@hunter2",
        "postgresql://me:hunter2@db/runs\n",
        "postgresql://me:hunter2@db/" + "x" * 10_000,
        "postgresql+psycopg://me:hunter2@db/runs",
        "postgresql:/me:hunter2@db/runs",
        "postgresql//me:hunter2@db/runs",
        '"postgresql://me:hunter2@db/runs"',
        "me:hunter2@db:5432/runs",
        "me:hunter2@db",
        "//me:hunter2@db/runs",
        "port=5432 host=db dbname=runs",
        "host=db user=me password=hunter2",
    ],
    ids=lambda url: url[:45],
)
def test_a_url_that_would_be_misread_is_refused_unquoted(url):
    with pytest.raises(ConfigError, match="URL") as caught:
        Store(url)
    assert "hunter2" not in str(caught.value)
