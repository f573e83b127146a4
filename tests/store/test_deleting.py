"""`Store.delete`: what it stops, what it refuses, and that nothing of the runs is left."""

import random
import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import trio

from hercules_trio import Account, Agent, Attachment, ConfigError, Store
from hercules_trio._store import deletion, sqlite_file, sqlite_scrub
from hercules_trio._store.sqlite import SQLite
from hercules_trio.events import TextDelta
from hercules_trio.testing import ScriptedModel
from tests.support.databases import add
from tests.support.paths import FIXTURES
from tests.support.servers import sql

SHARED_FILE = Attachment(b"the terms and conditions", "text/plain")


def everything_in(url):
    """The bytes of SQLite's files, or of every value in PostgreSQL's tables."""
    if "://" not in url:
        return b"".join(path.read_bytes() for path in Path(url).parent.glob("runs.db*"))
    tables = [name for (name,) in sql(url, "SELECT tablename FROM pg_tables")]
    ours = [name for name in tables if name.startswith("hercules_")]
    rows = [row for name in (*ours, "pg_largeobject") for row in sql(url, f"TABLE {name}")]
    return b" ".join(it if isinstance(it, bytes) else str(it).encode() for r in rows for it in r)


async def ids(store):
    return [run.run_id for run in await store.runs()]


async def test_runs_are_deleted_by_id_conversation_or_metadata(desk):
    store = Store(desk.url)
    async with desk.agent(store) as agent:
        for run_id, user in (("a1", "ann"), ("a2", "ann"), ("b1", "ann"), ("c1", "bob")):
            await agent.handle("Hi.", run_id=run_id, conversation=run_id[0], metadata={"u": user})
        await agent.handle("Hi.", run_id="branch", after="b1")
        assert await store.delete("a2") == 1
        assert len((await agent.handle("Again.", conversation="a")).messages) == 4
        assert await store.delete(conversation="a", where={"u": "bob"}) == 0
        assert await store.delete(conversation="a") == 2
        assert await store.delete(where={"u": "ann"}) == 2
        assert (await store.delete("a2"), await store.delete(where={"u": "ann"})) == (0, 0)
        assert await ids(store) == ["c1"]
        again = await agent.handle("New.", run_id="a1", conversation="a", metadata={"u": "eve"})
        assert len(again.messages) == 2


async def test_a_refusal_stops_and_deletes_nothing(desk, monkeypatch):
    monkeypatch.setattr(deletion, "_RUNS_AT_ONCE", 2)
    store = Store(desk.url)
    async with desk.agent(store) as agent:
        await agent.handle("Hi.", run_id="root", conversation="c")
        await agent.handle("Hi.", run_id="branch", after="root")
        for text in ("Hi.", "Hi.", "Hi.", "Refund."):
            await agent.handle(text, conversation="c")
        before = await store.runs()
        with pytest.raises(ConfigError, match=r"'root' cannot be deleted.*'branch' continues"):
            await store.delete(conversation="c")
        assert await store.runs() == before
        assert (await store.delete("branch"), await store.delete(conversation="c")) == (1, 5)


MISTAKES = {
    "nothing": ({}, "either a run id"),
    "an empty where": ({"where": {}}, "would delete every run"),
    "an empty where too": ({"where": {}, "conversation": "c"}, "where is empty"),
    "two selections": ({"run_id": "r", "conversation": "c"}, "either a run id"),
    "an empty id": ({"run_id": ""}, "a run id is text"),
    "an empty conversation": ({"conversation": ""}, "a conversation's id"),
    "no value": ({"where": {"user": None}}, "must be a string"),
}


@pytest.mark.parametrize(("selection", "message"), MISTAKES.values(), ids=MISTAKES)
async def test_a_bad_selection_is_refused(selection, message):
    with pytest.raises(ConfigError, match=message):
        await Store(":memory:").delete(**selection)


async def test_a_live_run_stops_and_its_account_keeps_what_it_spent(desk):
    store, account, results = Store(desk.url), Account("shop", max_total_tokens=10**6), []

    async def ask():
        results.append(await agent.handle("Write.", conversation="c"))

    async with desk.agent(store, accounts=[account]) as agent:
        await agent.handle("Hi.", conversation="c")
        before = await store.spent(account)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ask)
            await desk.wait_for("writing")
            assert await store.delete(conversation="c") == 2
        assert (results[0].stop_reason, await store.runs()) == ("cancelled", [])
        assert (await store.spent(account)).total_tokens > before.total_tokens > 0


@pytest.mark.parametrize("state", ["running", "frozen", "killed"])
async def test_a_run_of_another_process_is_deleted_and_does_not_come_back(
    desk, launch, monkeypatch, state
):
    store = Store(desk.url)
    child = launch(desk.call, "handle", "Write PRIVATE.", run_id="r")
    await desk.wait_for("writing")
    if state == "killed":
        child.kill()
    elif state == "frozen":
        monkeypatch.setattr(deletion, "_STOPPING_SECONDS", 0.2)
        # A child that froze in a write would keep SQLite locked. PostgreSQL aborts such a write.
        path = ":memory:" if "://" in desk.url else desk.url
        with closing(SQLite(path)) as database, database.transaction(writes=True):
            child.freeze()
    else:
        monkeypatch.setattr(deletion, "_STOPPING_SECONDS", 60)
    assert await store.delete("r") == 1
    if state != "killed":
        child.wake()
        assert child.outcome().stop_reason == ("store_error" if state == "frozen" else "cancelled")
    assert await store.runs() == []
    assert b"PRIVATE" not in everything_in(desk.url)


async def test_nothing_of_a_user_is_left_and_the_others_are_whole(desk, launch):
    store = Store(desk.url)
    async with desk.agent(store) as agent:
        for user in ("ANN", "BOB"):
            own = Attachment(f"{user}-file ".encode() * 2**16, "text/plain", f"{user}-name")
            labels = {"conversation": f"{user}-chat", "metadata": {"user": f"{user}-id"}}
            await agent.handle(f"{user}-text", attachments=[own, SHARED_FILE], **labels)
            await agent.handle(f"Refund {user}-reason", run_id=f"{user}-paused", **labels)
            await agent.send(f"{user}-paused", f"{user}-message")
        kept = await store.result("BOB-paused")
        writers = [
            launch(
                desk.call,
                "handle",
                f"Write {user}-draft",
                run_id=user,
                metadata={"user": f"{user}-id"},
            )
            for user in ("ANN", "BOB")
        ]
        await desk.wait_for("writing", 2)
        busy = [launch(desk.keep_busy, user) for user in ("ANN", "BOB")]
        await desk.wait_for("busy", 20)
        async with agent.watch("ANN") as events:
            while not isinstance(await anext(events), TextDelta):
                pass
            for kind in ("file", "name", "chat", "id", "text", "reason", "message", "draft"):
                assert f"ANN-{kind}".encode() in everything_in(desk.url)
            assert await store.delete(where={"user": "ANN-id"}) == 3
            assert b"ANN" not in everything_in(desk.url)
            # The watch ends too.
            assert len([event async for event in events]) < 10
        desk.note("written")
        desk.note("stop")
        assert writers[0].outcome().stop_reason in ("cancelled", "store_error")
        assert writers[1].outcome().stop_reason == "answered"
        assert {reason for child in busy for reason in child.outcome()} == {"answered"}
    assert b"ANN" not in everything_in(desk.url)
    assert await Store(desk.url).result("BOB-paused") == kept
    assert kept.messages[0].attachments[1] == SHARED_FILE


# SQLite's files


async def test_no_stray_copy_survives_in_a_store_of_any_size(tmp_path, monkeypatch):
    """Each deletion moves the rows that stay from page to page, which leaves copies of them."""
    monkeypatch.setattr(sqlite_file, "_LARGEST_VACUUM_BYTES", 0)
    monkeypatch.setattr(sqlite_scrub, "_PAGES_ZEROED_AT_ONCE", 50)
    url, rng, users = f"{tmp_path}/runs.db", random.Random(1), [f"user-{n:02}" for n in range(40)]
    store, model = Store(url), ScriptedModel([lambda request: request.messages[-1].content])
    texts = {}
    # Another connection deletes, so that the agent's has pages in its cache.
    async with Agent(model, store=store) as agent, Store(url) as other:

        async def add_run(user):
            text = f"{user}. " * rng.choice([1, 5, 20, 40, 60, 900])
            run_id = f"{user}-{len(texts)}"
            texts[run_id] = text.strip()
            await agent.handle(text, run_id=run_id, conversation=run_id, metadata={"user": user})

        for _ in range(400):
            await add_run(rng.choice(users))
        for number, user in enumerate(users[:-5], start=1):
            await other.delete(where={"user": user})
            await add_run(rng.choice(users[number:]))
            data = everything_in(url)
            assert [gone for gone in users[:number] if gone.encode() in data] == []
        left = {run_id: text for run_id, text in texts.items() if run_id[:7] in users[-5:]}
        assert {it: (await store.result(it)).answer.strip() for it in await ids(store)} == left
    with closing(sqlite3.connect(url)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.mark.parametrize("page_size", [512, 4096, 65536])
async def test_scrubbing_changes_no_data_even_if_it_looks_like_a_page(tmp_path, page_size):
    url, rng = f"{tmp_path}/runs.db", random.Random(2)
    with closing(SQLite(url)) as database, database.transaction(writes=True):
        for number in range(300):
            add(database, f"{rng.random()}-{number}")
    with closing(sqlite3.connect(url, isolation_level=None)) as connection:
        connection.executescript(
            f"PRAGMA journal_mode = DELETE; PRAGMA page_size = {page_size}; VACUUM; BEGIN"
        )
        for kind in (2, 5, 10, 13):
            connection.execute("INSERT INTO files VALUES (?, ?)", (kind, bytes([kind, 0]) * 2**17))
        connection.execute("DELETE FROM runs WHERE number % 3")
        connection.execute("COMMIT")
        before = list(connection.iterdump())
    assert await Store(url).delete("absent") == 0
    with closing(sqlite3.connect(url)) as connection:
        assert list(connection.iterdump()) == before
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


async def test_a_reader_that_keeps_the_text_in_the_files_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite_scrub, "TIMEOUT_SECONDS", 0.2)
    store = Store(url := f"{tmp_path}/runs.db")
    async with Agent(ScriptedModel(["ok"]), store=store) as agent:
        await agent.handle("PRIVATE", run_id="r")
        with closing(SQLite(url)) as reader, reader.transaction(writes=False):
            assert reader.row("r")
            with pytest.raises(ConfigError, match=r"deleted, but copies.*repeat this call"):
                await store.delete("r")
            assert (await agent.handle("Hi.")).complete
        assert await store.delete("r") == 0
        assert b"PRIVATE" not in everything_in(url)


async def test_a_file_that_cannot_be_scrubbed_safely_is_reported(tmp_path):
    store = Store(url := f"{tmp_path}/runs.db")
    await store.runs()
    with closing(sqlite3.connect(url)) as connection:
        connection.executescript("PRAGMA auto_vacuum = FULL; VACUUM")
    with pytest.raises(ConfigError, match="run SQLite's VACUUM"):
        await store.delete("r")


async def test_no_transaction_grows_with_the_runs_or_the_calls(tmp_path, monkeypatch):
    """A long one would hold up the heartbeats and requests of its process."""
    monkeypatch.setattr(deletion, "_RUNS_AT_ONCE", 10)
    store, counts = Store(tmp_path / "runs.db"), []
    async with Agent(ScriptedModel(["ok"]), store=store) as agent:
        for number in range(8 * 35):
            await agent.handle("Hi.", conversation=str(number % 8))
        transaction, rows = SQLite.transaction, SQLite.rows

        def begin(*arguments, **settings):
            counts.append(0)
            return transaction(*arguments, **settings)

        def count(*arguments, **settings):
            counts[-1] += 1
            return rows(*arguments, **settings)

        monkeypatch.setattr(SQLite, "transaction", begin)
        monkeypatch.setattr(SQLite, "rows", count)
        async with trio.open_nursery() as nursery:
            for number in range(8):
                nursery.start_soon(partial(store.delete, conversation=str(number)))
        assert await store.runs() == []
    assert 0 < max(counts) < 25


async def test_copies_that_an_earlier_release_left_in_free_pages_go_too(tmp_path):
    with closing(sqlite3.connect(url := f"{tmp_path}/runs.db")) as connection:
        connection.executescript((FIXTURES / "store_3.sql").read_text("utf-8"))
        connection.executescript(
            "PRAGMA secure_delete = OFF; CREATE TABLE old AS SELECT * FROM batches; DROP TABLE old"
        )
    store = Store(url)
    assert [await store.delete(run_id) for run_id in ("second", "first")] == [1, 1]
    assert b"Refund me." not in everything_in(url)
    assert b"Are you open?" in everything_in(url)
