"""The transactions that a request takes, and that a step's record is flushed before it starts."""

import sqlite3
from contextlib import closing

import pytest
import trio

from hercules_trio import Account, Agent, AgentConfig, ConfigError, ModelReply, Store, TokenUsage
from hercules_trio._store import thread
from hercules_trio._store.sqlite import SQLite
from hercules_trio._store.store import StoreInspection
from hercules_trio.testing import ScriptedModel, call
from tests.fixtures.processes import until

ACCOUNT = Account("all", max_total_tokens=10**9)
USAGE = TokenUsage(100, 10)


@pytest.fixture
def log(monkeypatch):
    """Gets "read", "write" or "flush" for each transaction, from what SQLite is told to run."""
    entries = []

    def connect(*arguments, plain=sqlite3.connect, **settings):
        level = None

        def trace(statement):
            nonlocal level
            if statement.startswith("PRAGMA synchronous = "):
                level = statement.split()[-1]
            elif statement == "BEGIN":
                entries.append("read")
            elif statement == "BEGIN IMMEDIATE":
                entries.append("flush" if level == "FULL" else "write")

        connection = plain(*arguments, **settings)
        connection.set_trace_callback(trace)
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect)
    monkeypatch.setattr(thread, "HEARTBEAT_SECONDS", 600)
    return entries


def logging_agent(path, log, **settings):
    async def act() -> None:
        """Act."""
        log.append("tool")

    def reply(request):
        log.append("model")
        return (
            ModelReply("", (call("act"),), usage=USAGE)
            if request.turn < 3
            else ModelReply("Done.", usage=USAGE)
        )

    config = AgentConfig(max_tool_iterations=4)
    return Agent(ScriptedModel([reply]), [act], config=config, store=Store(path), **settings)


@pytest.mark.parametrize(
    ("keywords", "start"),
    [({}, []), ({"run_id": "chosen"}, ["read", "write"]), ({"after": "first"}, ["read", "write"])],
)
@pytest.mark.parametrize("accounts", [[], [ACCOUNT]])
async def test_only_the_steps_and_the_end_are_flushed(tmp_path, log, keywords, start, accounts):
    async with logging_agent(tmp_path / "runs.db", log, accounts=accounts) as agent:
        await agent.handle("Go.", run_id="first")
        log.clear()
        assert (await agent.handle("Go.", **keywords)).complete
        turn = ["write"] * len(accounts) + ["flush", "model"]
        assert log == start + [*turn, "flush", "tool"] * 3 + [*turn, "flush"]
        assert (await Store(tmp_path / "runs.db").spent(ACCOUNT)).total_tokens == 880 * len(
            accounts
        )


async def test_asking_for_a_finished_run_again_writes_nothing(tmp_path, log):
    async with logging_agent(tmp_path / "runs.db", log) as agent:
        await agent.handle("Go.", run_id="run")
        log.clear()
        assert (await agent.handle("Go.", run_id="run")).answer == "Done."
    assert log == ["read"]


async def test_another_period_is_refused_for_an_account_that_has_been_used(tmp_path):
    store = Store(tmp_path / "runs.db")
    async with Agent(ScriptedModel(["Hi."]), store=store) as agent:
        await agent.handle("Go.", accounts=[ACCOUNT])
        with pytest.raises(ConfigError, match="period"):
            await agent.handle("Go.", accounts=[Account("all", max_total_tokens=9, period="day")])
        assert len(await store.runs()) == 1


async def test_a_run_that_waits_for_its_model_has_saved_its_records(tmp_path):
    store, is_busy = Store(tmp_path / "runs.db"), trio.Event()

    async def reply(request):
        is_busy.set()
        await trio.sleep_forever()

    model = ScriptedModel([reply])
    model.max_concurrency = 1
    async with (
        Agent(model, store=store, accounts=[ACCOUNT]) as agent,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(agent.handle, "First.")
        await is_busy.wait()
        nursery.start_soon(agent.handle, "Second.")
        with trio.fail_after(10):
            while [run.agent for run in await store.runs()].count(agent.name) < 2:
                await trio.sleep(0.01)
        latest = await StoreInspection(store).peek((await store.runs())[0].run_id)
        assert latest.request().text == "Second."
        nursery.cancel_scope.cancel()


async def test_a_tools_result_is_saved_while_the_provider_counts_the_next_prompt(tmp_path):
    store, last_roles = Store(tmp_path / "runs.db"), []

    async def read() -> str:
        """Read a long text."""
        return "word " * 1500

    class CountingModel(ScriptedModel):
        async def count_tokens(self, request):
            if request.turn:
                saved = await StoreInspection(store).peek("run")
                last_roles.append(saved.tree.runs[0].messages[-1].role)
            return 2000

    model = CountingModel([ModelReply("", (call("read"),), usage=USAGE), "Done."])
    account = Account("tight", max_total_tokens=8000)
    async with Agent(model, [read], store=store, accounts=[account]) as agent:
        assert (await agent.handle("Go.", run_id="run")).complete
    assert last_roles == ["tool"]


async def test_a_reservation_in_a_locked_store_ends_at_the_deadline(tmp_path):
    path, config = tmp_path / "runs.db", AgentConfig(max_wall_clock_timeout_seconds=1)
    model = ScriptedModel(["Hi."])
    async with Agent(model, config=config, store=Store(path), accounts=[ACCOUNT]) as agent:
        await agent.handle("Go.")
        with closing(sqlite3.connect(path, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            start = trio.current_time()
            result = await agent.handle("Go.")
            assert trio.current_time() - start < 1 + thread.MIN_WAIT_SECONDS
    assert result.stop_reason == "store_error"


async def test_a_write_that_wakes_nobody_is_made_all_the_same(tmp_path):
    made = []
    async with Store(tmp_path / "runs.db") as store:
        StoreInspection(store).session().write_eventually(made.append, is_urgent=False)
        await until(lambda: made)
    assert [type(database) for database in made] == [SQLite]


async def test_tasks_that_stop_waiting_take_no_answer_from_the_others(tmp_path):
    answers = []

    async def ask(number):
        for _ in range(100):
            with trio.move_on_after(number % 2 * 10 + 0.0001 * number):
                answer = await session.transact(lambda database: number, writes=False)
                answers.append((number, answer))

    async with Store(tmp_path / "runs.db") as store, trio.open_nursery() as nursery:
        session = StoreInspection(store).session()
        for number in range(8):
            nursery.start_soon(ask, number)
    assert [answers.count((number, number)) for number in (1, 3, 5, 7)] == [100] * 4
