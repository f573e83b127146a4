"""A store that any release wrote opens with all its data, and its runs can be resumed.

`python -m tests.store.test_store_format` writes the sample for a new format version. A sample that
has been released is never written again. `postgres_1.sql` has the same runs as `store_3.sql`. The
`_endings` samples have a run for each way of stopping, named after it, and some chats.
"""

import re
import sqlite3
import tempfile
import time
from contextlib import closing
from typing import get_args
from unittest import mock

import pytest
import trio

from hercules_trio import (
    Account,
    Agent,
    AgentConfig,
    Attachment,
    ConfigError,
    Fleet,
    LoopContext,
    ModelError,
    Prices,
    Skill,
    Store,
    tool,
)
from hercules_trio._fleet.fleet import FleetConnection
from hercules_trio._run.records import Record
from hercules_trio._store import sqlite_file
from hercules_trio._store import store as store_module
from hercules_trio.events import MessageAdded, RunFinished
from hercules_trio.testing import ScriptedModel, call
from tests.support.agents import add, observations, using
from tests.support.paths import FIXTURES
from tests.support.servers import sql

SAMPLES = FIXTURES
VERSIONS = range(1, len(sqlite_file.MIGRATIONS) + 1)
ACCOUNT = Account("desk", max_total_tokens=10**6)
RECEIPT = Attachment(b"Paid: 12 euros", "text/plain", "receipt.txt")


@tool(needs_approval=True)
async def refund(euros: int) -> str:
    """Refund."""
    return f"paid {euros}"


@tool
async def double(n: int, ctx: LoopContext) -> int:
    """Double."""
    with ctx.tick_recursion():
        await Agent(ScriptedModel(["fine"])).handle("Check.")
    return await ctx.call_tool("add", a=n, b=n)


def down(request):
    raise ModelError("down", retryable=True, retry_after=0)


def desk(store, fleet=None):
    prices = Prices(input=1, output=2)
    clerks = [
        [call("refund", euros=1), call("refund", euros=2)],
        lambda request: " and ".join(message.content for message in request.messages[-2:]),
    ]
    clerk = Agent(ScriptedModel(clerks, prices=prices), [refund], name="clerk")
    script = [
        using(10, 5, call("double", n=2), call("absent"), call("clerk", task="Pay.")),
        using(20, 5, text="Done."),
    ]
    return Agent(
        ScriptedModel([down], prices=prices),
        [add, double, clerk.as_tool()],
        fallbacks=[ScriptedModel(script, prices=prices)],
        skills=[Skill("hours", triggers=["open"], handler=lambda text, ctx: "From nine.")],
        policy=lambda call, ctx: None,
        config=AgentConfig(pause_timeout_seconds=1e12),
        store=store,
        accounts=[ACCOUNT],
        fleet=fleet,
    )


async def write_sample():
    with tempfile.TemporaryDirectory() as folder:
        async with desk(Store(f"{folder}/runs.db")) as agent:
            await agent.handle("When are you open?", run_id="first", attachments=[RECEIPT])
            paused = await agent.handle("Refund me.", run_id="second", after="first")
            await agent.resume("second", {paused.pending[0].id: {"euros": 10}})
        with (
            mock.patch.object(FleetConnection, "connect"),
            mock.patch.object(FleetConnection, "submit"),
        ):
            async with desk(Store(f"{folder}/runs.db"), Fleet()) as agent:
                await agent.handle("Are you open?", run_id="queued", accounts=[ACCOUNT], wait=False)
        with closing(sqlite3.connect(f"{folder}/runs.db")) as connection:
            lines = [
                f"PRAGMA application_id = {sqlite_file.APPLICATION_ID};",
                f"PRAGMA user_version = {VERSIONS[-1]};",
                *map(readable, connection.iterdump()),
            ]
    (SAMPLES / f"store_{VERSIONS[-1]}.sql").write_text("\n".join(lines) + "\n", "utf-8")


def readable(statement):
    def as_text(blob):
        text = bytes.fromhex(blob[1]).decode().replace("'", "''")
        return f"CAST('{text}' AS BLOB)"

    return re.sub(r"X'([0-9A-F]+)'", as_text, statement)


def restore(version, path):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript((SAMPLES / f"store_{version}.sql").read_text("utf-8"))
    return Store(path)


@pytest.fixture
def store(request, sample, tmp_path):
    """A store that has not been opened yet, with the runs of `sample`."""
    # An owner that crashed must count as dead, whatever the date is.
    script = (SAMPLES / f"{sample}.sql").read_text("utf-8")
    if sample.startswith("postgres"):
        url = request.getfixturevalue("postgres_url")
        sql(url, f"{script} UPDATE hercules_runs SET seen_at = 0")
        return Store(url)
    with closing(sqlite3.connect(tmp_path / "runs.db")) as connection:
        connection.executescript(f"{script} UPDATE runs SET seen_at = 0")
    return Store(tmp_path / "runs.db")


def samples(*names):
    marks = {name: [pytest.mark.servers] * name.startswith("postgres") for name in names}
    return pytest.mark.parametrize("sample", [pytest.param(n, marks=marks[n]) for n in names])


each_version = samples(*(f"store_{version}" for version in VERSIONS), "postgres_1")
each_ending = samples("store_3_endings", "postgres_1_endings")


def turn(number):
    return f"chat-{number:016x}"


@each_version
async def test_a_store_of_each_version_goes_on(store, sample):
    *queued, second, first = await store.runs()
    assert [run.status for run in queued] == ["queued"] * (sample not in ("store_1", "store_2"))
    for run in queued:
        await store.cancel(run.run_id)
        assert (await store.result(run.run_id)).messages[0].content == "Are you open?"
    assert (first.status, (await store.result("first")).answer) == ("finished", "From nine.")
    assert [(p.name, p.arguments, p.depth) for p in second.pending] == [("refund", {"euros": 2}, 1)]
    assert (await store.result("second")).usage == second.usage
    before = await store.spent(ACCOUNT)
    async with desk(store) as agent:
        result = await agent.resume("second", {second.pending[0].id: True})
    assert (result.answer, result.messages[0].content) == ("Done.", "When are you open?")
    assert result.messages[0].attachments == ((RECEIPT,) if sample != "store_1" else ())
    doubled, absent, paid = observations(result)
    assert (doubled, absent[:7], paid[-18:]) == ("4", "not run", "paid 10 and paid 2")
    assert [gap.reason for gap in result.breaks] == ["paused", "paused"]
    assert 0 < before.cost_usd < (await store.spent(ACCOUNT)).cost_usd


@each_version
async def test_old_runs_can_be_found_sent_to_watched_and_deleted(store):
    async with desk(store) as agent:
        for reason, run_id in (("answered", "first"), ("paused", "second")):
            [run] = await store.runs(stop_reason=reason)
            assert (run.run_id, run.conversation, run.metadata) == (run_id, None, {})
            async with agent.watch(run_id) as events:
                *_, last = [event async for event in events]
            assert (type(last), last.stop_reason) == (RunFinished, reason)
        assert not await agent.send("first", "Too late.")
        assert await agent.send("second", "Thanks.")
        result = await agent.resume("second", {run.pending[0].id: True})
        assert [message.content for message in result.messages[-2:]] == ["Thanks.", "Done."]
        async with agent.watch("second", after=last.seq) as events:
            added = [it.message async for it in events if isinstance(it, MessageAdded)]
        assert added[-2:] == list(result.messages[-2:])

        spent = await store.spent(ACCOUNT)
        with pytest.raises(ConfigError, match="'second' continues it"):
            await store.delete("first")
        for run in await store.runs():
            assert await store.delete(run.run_id) == 1
        assert (await store.runs(), await store.spent(ACCOUNT)) == ([], spent)


@each_version
async def test_an_old_run_shows_what_it_has(store, sample):
    is_new = sample >= "store_5"
    async with store:
        assert (await store.info("second")).prompt == "Refund me."
        # The cost of "second" is unknown, and the others were free.
        assert [it.run_id for it in await store.runs(sort="cost")][-2:] == ["first", "second"]
        run, prompt = await store.details("second"), await store.prompt("second", 1)
    calls = [it.step for it in run.steps if it.number]
    assert sum(it.input_tokens for it in calls) == run.info.usage.input_tokens > 0
    assert [(it.corrected, it.decided_by) for it in run.decisions] == [({"euros": 10}, None)]
    assert [it.content for it in prompt.messages][1:] == ["From nine.", "Refund me."]
    assert (prompt.system is not None, prompt.tools is not None) == (is_new, is_new)


@pytest.mark.parametrize("cost", ["0.25", "1.5e-7"])
@samples("store_3", "postgres_1")
async def test_old_runs_are_sorted_by_their_costs(request, store, sample, tmp_path, cost):
    old, new = '"cost_usd":null', f'"cost_usd":{cost}'
    if sample.startswith("postgres"):
        edited = f"replace(convert_from(summary, 'UTF8'), '{old}', '{new}')"
        query = f"UPDATE hercules_runs SET summary = convert_to({edited}, 'UTF8')"
        sql(request.getfixturevalue("postgres_url"), query)
    else:
        with closing(sqlite3.connect(tmp_path / "runs.db")) as connection, connection:
            query = "UPDATE runs SET summary = CAST(replace(summary, ?, ?) AS BLOB)"
            connection.execute(query, (old, new))
    dearest, *others = await store.runs(sort="cost")
    assert (dearest.run_id, dearest.usage.cost_usd) == ("second", float(cost))
    assert await store.runs(sort="cost", before=dearest) == others


@each_ending
async def test_an_old_run_is_listed_with_the_stop_reason_of_its_result(store):
    async with store:
        listed = {run.run_id: run.stop_reason for run in await store.runs()}
        assert listed.pop("queued") == "queued"
        assert listed == {run_id: (await store.result(run_id)).stop_reason for run_id in listed}
    assert len(set(listed.values())) == 8


@each_ending
async def test_a_final_ending_keeps_a_reason_that_is_usually_not_final(
    request, store, sample, tmp_path
):
    """An account can run out where the run cannot be resumed."""
    old, new = '"reason":"max_total_tokens"', '"reason":"account_exhausted"'
    if sample.startswith("postgres"):
        edited = f"replace(convert_from(data, 'UTF8'), '{old}', '{new}')"
        query = f"UPDATE hercules_batches SET data = convert_to({edited}, 'UTF8')"
        sql(request.getfixturevalue("postgres_url"), query)
    else:
        with closing(sqlite3.connect(tmp_path / "runs.db")) as connection, connection:
            query = "UPDATE batches SET data = CAST(replace(data, ?, ?) AS BLOB)"
            connection.execute(query, (old, new))
    assert (await store.info("max_total_tokens")).stop_reason == "account_exhausted"


@each_ending
async def test_old_chats_become_conversations_and_so_do_their_branches(store):
    conversations = {}
    for run in reversed(await store.runs()):
        if run.conversation is not None:
            conversations.setdefault(run.conversation, []).append(run.run_id)
    assert conversations == {
        turn(numbers[0]): list(map(turn, numbers))
        for numbers in ([1, 2, 3, 4], [10, 11], [20, 21], [30])
    }
    async with Agent(ScriptedModel(["Yes."]), store=store) as agent:
        for first, earlier in ((1, [1, 2, 3, 4]), (20, [1, 20, 21])):
            result = await agent.handle("More?", conversation=turn(first))
            asked = [message.content for message in result.messages if message.role == "user"]
            assert asked == [*(f"turn {number}" for number in earlier), "More?"]
        with pytest.raises(ConfigError, match="continues it"):
            await store.delete(conversation=turn(1))
        assert await store.delete(conversation=turn(20)) == 3


@samples("store_3", "postgres_1")
async def test_opening_waits_for_a_long_migration_whoever_makes_it(
    request, store, sample, tmp_path, monkeypatch
):
    if sample.startswith("postgres"):
        from hercules_trio._store import postgres_connection as module

        other = Store(request.getfixturevalue("postgres_url"))
        monkeypatch.setattr(module, "MIGRATIONS", [*module.MIGRATIONS, ["SELECT pg_sleep(7)"]])
    else:
        other, read = Store(tmp_path / "runs.db"), sqlite_file._reason_in_last_record
        # Only one of the sample's runs needs this.
        slow = lambda *values: time.sleep(7) or read(*values)  # noqa: E731
        monkeypatch.setattr(sqlite_file, "_reason_in_last_record", slow)
    assert store_module.MAX_STALL_SECONDS < 7
    counts = []

    async def count(one):
        counts.append(len(await one.runs()))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(count, store)
        await trio.sleep(0.5)
        nursery.start_soon(count, other)
    assert counts == [3, 3]


async def test_a_migrated_store_takes_attachments(tmp_path):
    async with Agent(ScriptedModel(["Seen."]), store=restore(1, tmp_path / "runs.db")) as agent:
        await agent.handle("Look.", after="first", run_id="third", attachments=[RECEIPT])
        assert (await agent.resume("third")).messages[-2].attachments == (RECEIPT,)


async def test_an_older_store_is_migrated_when_it_opens(tmp_path, monkeypatch):
    store = restore(VERSIONS[-1], tmp_path / "runs.db")
    later = [*sqlite_file.MIGRATIONS, ["UPDATE runs SET created_at = 7"]]
    monkeypatch.setattr(sqlite_file, "MIGRATIONS", later)
    assert [run.created_at for run in await store.runs()] == [7, 7, 7]


def test_the_fields_of_records_keep_their_order():
    """A record may gain a last field with a default. Any other change needs a migration."""
    found = {kind.__name__: " ".join(kind.__struct_fields__) for kind in get_args(Record)}
    released = (SAMPLES / "record_fields.txt").read_text("utf-8").splitlines()
    for name, _, fields in (line.partition(" ") for line in released):
        assert f"{found.pop(name)} ".startswith(f"{fields} ".lstrip()), name
    assert found == {}


if __name__ == "__main__":
    trio.run(write_sample)
