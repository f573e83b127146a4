"""The benchmark of stored runs: its checks and its reporting. Nothing here depends on a time."""

import sqlite3
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace

import msgspec
import pytest

from bench import __main__ as command
from bench.contestants import hercules_stored as ours
from bench.report import Report, Section
from bench.sections import stored
from bench.worker import storage, work
from hercules_trio import Store

PAGE = "<!-- bench -->others<!-- /bench -->\n<!-- bench stored -->stale<!-- /bench stored -->\n"


@pytest.fixture(autouse=True)
def empty_ledger():
    work.ledger.sums.clear()


@pytest.mark.parametrize("lanes", [1, 5])
async def test_the_runtime_saves_its_work_and_flushes_each_commit(lanes):
    batch = await storage.stored_requests(ours, 3, lanes, seconds=0)
    assert (batch["journal_mode"], batch["synchronous"]) == ("WAL", "FULL")


def pretender(pragma, saved):
    @asynccontextmanager
    async def open_store(path, calls):
        async def request(run_id):
            return str([work.add(turn, turn) for turn in range(calls)][-1])

        async def results(run_id):
            return saved

        with closing(sqlite3.connect(path)) as connection:
            connection.execute(f"PRAGMA {pragma}")
            yield storage.Stored(request, results)

    return SimpleNamespace(stored=open_store)


@pytest.mark.parametrize(
    ("pragma", "saved", "complaint"),
    [
        ("synchronous = NORMAL", ["0", "2", "4"], "not on disk"),
        ("journal_mode = MEMORY", ["0", "2", "4"], "not on disk"),
        ("synchronous = FULL", ["0", "2"], "the store has the results"),
    ],
)
async def test_a_store_that_cuts_corners_gives_no_figure(pragma, saved, complaint):
    with pytest.raises(work.WrongWork, match=complaint):
        await storage.stored_requests(pretender(pragma, saved), 3, 1, seconds=0)


def test_a_size_includes_the_log(tmp_path):
    (tmp_path / "runs.db").write_bytes(b"123")
    (tmp_path / "runs.db-wal").write_bytes(b"45")
    assert storage.size_of(tmp_path / "runs.db") == 5


async def test_a_filled_store_has_real_runs_and_the_paused_ones_resume(tmp_path):
    path = str(tmp_path / "runs.db")
    await ours.fill(path, runs=12, paused=3)
    assert await ours.census(path) == 12
    await ours.list_paused(path, due=3, repeats=1)
    await ours.resume_paused(path, runs=3)
    async with Store(path) as store:
        finished = await store.runs("finished")
        assert [(await store.result(run.run_id)).answer for run in finished] == ["0"] * 12
    with pytest.raises(work.WrongWork, match="0 runs were listed"):
        await ours.list_paused(path, due=3, repeats=1)


def test_each_peer_is_compared_at_its_cheapest():
    def row(*costs):
        settings = {"wall": 99, "journal_mode": "WAL", "synchronous": "FULL"}
        return {"1": [{"cpu": cost} | settings for cost in costs]}

    batches = {
        "hercules-trio": row(2, 4, 1),
        "langgraph, `AsyncSqliteSaver`": row(1, 60, 60),
        "langgraph, `SqliteSaver`": row(14, 28, 50),
        "pydantic-ai, DBOS": row(80, 160, 20),
    }
    targets = stored.compare(batches, dict.fromkeys(batches, 400_000), 200, "").targets
    for target in targets:
        target.judge(quick=False)
    assert [(each.value, each.met) for each in targets] == [(7, False), (40, True), (0.4, False)]


@pytest.mark.parametrize(("flags", "status"), [("--peers", 0), ("", 1)])
def test_publishing_it_alone_needs_peers_and_leaves_the_rest(monkeypatch, tmp_path, flags, status):
    page = tmp_path / "docs" / "benchmarks.md"
    page.parent.mkdir()
    page.write_text(PAGE)
    report = Report(
        command=f"python -m bench stored {flags}",
        date="today",
        machine="here",
        versions=[],
        quick=False,
        sections={"stored": Section("Stored runs", "Fresh.", [], [], {})},
    )
    saved = tmp_path / "run.json"
    saved.write_bytes(msgspec.json.encode(report))
    monkeypatch.setattr(command, "ROOT", tmp_path)
    assert command.main(["--load", str(saved), "--publish"]) == status
    text = page.read_text()
    assert text.startswith("<!-- bench -->others<!-- /bench -->\n")
    assert ("Fresh." in text, "stale" in text) == (not status, bool(status))
    assert list(page.parent.iterdir()) == [page]
