"""An SQLite store stays intact while its files are read or deleted, and while its process forks.

`STORE_KILLS=200 pytest -s tests/store/test_store_locks.py` does that many kills.
"""

import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from functools import partial

import pytest
import trio

from hercules_trio import Agent, ConfigError, LoopContext, RunInUse, Store, ToolMessage, tool
from hercules_trio._store.database import Batch, Claim, Progress
from hercules_trio._store.sqlite import SQLite
from hercules_trio.testing import ScriptedModel, call
from tests.fixtures.processes import linux_only, until
from tests.support.agents import observations
from tests.support.commands import command_line
from tests.support.forking import in_a_fork, status_of

pytestmark = linux_only

KILLS = int(os.environ.get("STORE_KILLS", "12"))
WRITERS = 3
RUNS = 300
GOING = Progress("interrupted", b"summary", 0.0)


def read_every_file(folder):
    """What a search through the project's folder does."""
    for path in folder.glob("runs.db*"):
        with suppress(FileNotFoundError), path.open("rb") as file:
            file.read(4096)


def note(folder, name, text):
    with (folder / name).open("a") as file:
        file.write(f"{text}\n")


def notes(folder, name):
    return (folder / name).read_text().split() if (folder / name).exists() else []


def desk(folder):
    """Each request reads the store's files, and then pays, which needs approval."""

    @tool(repeatable=True)
    def search() -> None:
        """Search the folder."""
        read_every_file(folder)

    @tool(needs_approval=True)
    async def pay(order: str) -> None:
        """Pay for an order."""
        note(folder, "paid", order)

    def reply(request):
        done = sum(isinstance(message, ToolMessage) for message in request.messages)
        # The long answer fills the log, so that there are checkpoints too.
        steps = [call("search"), call("pay", order=request.messages[0].content), "Paid. " * 20_000]
        return steps[done]

    return Agent(ScriptedModel([reply]), [search, pay], store=Store(folder / "runs.db"))


async def settle(agent, folder, order):
    with suppress(RunInUse):
        result = await agent.handle(order, run_id=order)
        if result.pending:
            result = await agent.resume(order, {result.pending[0].id: True})
        assert result.stop_reason == "answered", result.error
        note(folder, "finished", order)


async def settle_alone(folder, order):
    async with desk(folder) as agent:
        await settle(agent, folder, order)


async def writer(folder, seed):
    """All writers compete for the same orders, while a thread keeps dropping their POSIX locks."""

    def keep_reading():
        while True:
            read_every_file(folder)
            time.sleep(0.0002)

    threading.Thread(target=keep_reading, daemon=True).start()
    rng = random.Random(seed)

    async with desk(folder) as agent:
        while True:
            first = len(set(notes(folder, "finished")))
            orders = [f"order-{first + rng.randrange(4)}" for _ in range(3)]
            async with trio.open_nursery() as nursery:
                for order in orders[1:]:
                    nursery.start_soon(settle, agent, folder, order)
                if rng.random() < 0.3:
                    await trio.sleep(rng.uniform(0, 0.01))
                    assert not await status_of(in_a_fork(partial(settle_alone, folder, orders[0])))
                    note(folder, "forks", "one")
            # Another connection of the same process opens and closes.
            await Store(folder / "runs.db").runs(limit=5)


def integrity_of(path):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute("PRAGMA integrity_check").fetchall()


async def test_writers_that_read_the_files_fork_and_die_lose_nothing(launch, tmp_path):
    rng, seeds = random.Random(0), iter(range(10**6))
    writers = [launch(writer, tmp_path, next(seeds)) for _ in range(WRITERS)]
    for _ in range(KILLS):
        goal = len(notes(tmp_path, "finished")) + rng.randint(3, 12)
        await until(lambda goal=goal: len(notes(tmp_path, "finished")) >= goal, seconds=30)
        await trio.sleep(rng.uniform(0, 0.02))
        assert writers.pop(rng.randrange(WRITERS)).kill() is signal.SIGKILL
        writers.append(launch(writer, tmp_path, next(seeds)))
    await until(lambda: notes(tmp_path, "forks"), seconds=30)
    assert [child.kill() for child in writers] == [signal.SIGKILL] * WRITERS

    store = Store(tmp_path / "runs.db")
    async with store:
        with trio.fail_after(30):
            while await store.runs("running"):
                await trio.sleep(0.05)
        finished, paid = set(notes(tmp_path, "finished")), Counter(notes(tmp_path, "paid"))
        saved = {run.run_id for run in await store.runs("finished", limit=100_000)}
        for order in finished:
            result = await store.result(order)
            was_cut_off = "outcome unknown" in observations(result)[1]
            assert result.stop_reason == "answered"
            assert paid[order] == 1 or was_cut_off
    print(f"{KILLS} kills, {len(notes(tmp_path, 'forks'))} forks, {len(finished)} runs")
    assert finished <= saved
    assert set(paid.values()) == {1}
    assert integrity_of(tmp_path / "runs.db") == [("ok",)]


async def test_a_listing_after_the_files_were_read_does_not_split_the_store(tmp_path):
    listing = partial(command_line, "runs", "--store", "runs.db", cwd=tmp_path)
    async with desk(tmp_path) as agent:
        paused = await agent.handle("seven", run_id="seven")
        assert "paused" in listing().stdout
        await agent.resume("seven", {paused.pending[0].id: True})
        assert "finished" in listing().stdout
    await settle_alone(tmp_path, "seven")
    assert notes(tmp_path, "paid") == ["seven"]


def add(database, run_id, data=b"x"):
    claim = Claim(run_id, "owner 1 here", 1)
    database.create(claim, "key", None)
    database.append(claim, [Batch(0, data, 0)], GOING)


ANOTHER_WRITER = """
import sys
from hercules_trio._store import sqlite, sqlite_file

sqlite_file.TIMEOUT_SECONDS = 0.2
database = sqlite.SQLite(sys.argv[1])
for _ in range(int(sys.argv[2])):
    with database.transaction(writes=True):
        database._run("UPDATE batches SET data = randomblob(200000)")
database.close()
"""


def write_elsewhere(path, times):
    command = [sys.executable, "-c", ANOTHER_WRITER, path, str(times)]
    return subprocess.run(command, capture_output=True, text=True)


def test_reading_the_files_in_a_write_lets_no_second_writer_in(tmp_path):
    with closing(SQLite(path := f"{tmp_path}/runs.db")) as database:
        with database.transaction(writes=True):
            add(database, "run")
            read_every_file(tmp_path)
            assert "database is locked" in write_elsewhere(path, 1).stderr
        assert write_elsewhere(path, 1).stderr == ""


def test_reading_the_files_in_a_read_leaves_it_its_snapshot(tmp_path):
    with closing(SQLite(path := f"{tmp_path}/runs.db")) as database:
        with database.transaction(writes=True):
            add(database, "run", data := b"first" * 1_000_000)
        with database.transaction(writes=False):
            row = database.row("run")
            read_every_file(tmp_path)
            # These are enough for several checkpoints.
            assert write_elsewhere(path, 60).stderr == ""
            assert database.batches(row)[0].data == data


async def outlived_by_a_child(folder):
    async def in_child():
        async with desk(folder) as agent:
            await settle(agent, folder, "early")
            await until((folder / "closed").exists)
            await settle(agent, folder, "late")
            # The child dies with the store open, so its writes must be in the shared log.
            os._exit(0)

    async with desk(folder) as agent:
        await settle(agent, folder, "before")
        pid = in_a_fork(in_child)
        await settle(agent, folder, "after")
        await until(lambda: "early" in notes(folder, "finished"))
    (folder / "closed").touch()
    return await status_of(pid)


async def test_the_runs_of_a_forked_child_are_kept(launch, tmp_path):
    assert launch(outlived_by_a_child, tmp_path).outcome() == 0
    runs = await Store(tmp_path / "runs.db").runs("finished")
    assert {run.run_id for run in runs} == {"before", "after", "early", "late"}


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize(
    "what", ["folder", "runs.db", "runs.db-wal", "runs.db-shm", "replaced", "moved"]
)
async def test_a_store_that_is_deleted_under_a_request_says_so(tmp_path, what, is_old):
    (folder := tmp_path / "store").mkdir()

    async def clean(ctx: LoopContext) -> None:
        """Remove what git does not track."""
        if is_old:
            # Once the folder has gone unchanged for a while, the store looks only at the folder.
            await trio.sleep(0.1)
            await store.runs()
        if what == "moved":
            return os.rename(folder, tmp_path / "elsewhere")
        if what.startswith("runs.db"):
            return (folder / what).unlink()
        shutil.rmtree(folder)
        if what == "replaced":
            folder.mkdir()
            await Store(folder / "runs.db").runs()

    store = Store(folder / "runs.db")
    async with Agent(ScriptedModel([call("clean"), "Clean."]), [clean], store=store) as agent:
        result = await agent.handle("Clean up.")
        with pytest.raises(ConfigError, match="was deleted, moved or replaced"):
            await store.runs()
    assert (result.stop_reason, result.complete) == ("store_error", False)
    assert "was deleted, moved or replaced while it was open" in result.error.message


async def test_pruning_erases_the_text_whatever_sqlite_does_by_default(tmp_path, monkeypatch):
    def connect(*arguments, plain=sqlite3.connect, **settings):
        connection = plain(*arguments, **settings)
        connection.execute("PRAGMA secure_delete = OFF")
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect)
    rng, store = random.Random(0), Store(tmp_path / "runs.db")

    @tool(needs_approval=True)
    async def hold(text: str) -> None:
        """Keep a run from finishing."""

    model = ScriptedModel([lambda request: call("hold", text=request.messages[0].content)])
    async with Agent(model, [hold], store=store) as agent:
        left = [f"run-{number:04}" for number in range(RUNS)]
        for run_id in left:
            await agent.handle(f"private-{run_id} " * rng.choice([1, 5, 20, 400]), run_id=run_id)
        # Pruning in several steps moves the rows that are kept from page to page.
        while left:
            gone = [left.pop(rng.randrange(len(left))) for _ in range(RUNS // 5)]
            for run_id in gone:
                await store.cancel(run_id)
            assert await store.prune(0) == len(gone)
            data = b"".join(path.read_bytes() for path in tmp_path.iterdir())
            assert [it for it in gone if f"private-{it}".encode() in data] == []
            assert all(f"private-{it}".encode() in data for it in left)
