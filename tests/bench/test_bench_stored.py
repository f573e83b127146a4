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
def empty_call_log():
    work.call_log.sums.clear()


@pytest.mark.parametrize("concurrency", [1, 5])
async def test_the_runtime_saves_its_work_and_flushes_each_commit(concurrency):
    batch = await storage.stored_requests(ours, 3, concurrency, seconds=0)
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
    ("pragma", "saved", "message"),
    [
        ("synchronous = NORMAL", ["0", "2", "4"], "not on disk"),
        ("journal_mode = MEMORY", ["0", "2", "4"], "not on disk"),
        ("synchronous = FULL", ["0", "2"], "the store has the results"),
    ],
)
async def test_a_store_that_cuts_corners_gives_no_figure(pragma, saved, message):
    with pytest.raises(work.WrongWork, match=message):
        await storage.stored_requests(pretender(pragma, saved), 3, 1, seconds=0)


def test_a_size_includes_the_log(tmp_path):
    (tmp_path / "runs.db").write_bytes(b"123")
    (tmp_path / "runs.db-wal").write_bytes(b"45")
    assert storage.size_of(tmp_path / "runs.db") == 5


async def test_a_filled_store_has_real_runs_and_the_paused_ones_resume(tmp_path):
    path = str(tmp_path / "runs.db")
    await ours.fill(path, runs=12, paused=3)
    assert await ours.count_runs(path) == 12
    await ours.list_paused(path, expected=3, repeats=1)
    await ours.resume_paused(path, runs=3)
    async with Store(path) as store:
        finished = await store.runs("finished")
        assert [(await store.result(run.run_id)).answer for run in finished] == ["0"] * 12
    with pytest.raises(work.WrongWork, match="0 runs were listed"):
        await ours.list_paused(path, expected=3, repeats=1)


async def test_a_timed_conversation_outgrows_its_window():
    seen = await ours.turn_costs(calls=3, turns=25, window=2000)
    assert len(seen["cpu"]) == 25
    assert 0 < len(seen["summarized"]) < 25


def test_langgraph_is_compared_by_its_cheaper_saver():
    costs = {"hercules-trio": (1, 2), "langgraph, a": (9, 30), "langgraph, b": (6, 16), "x": (2, 2)}
    batches = {name: {"1": [{"cpu": cpu} for cpu in row]} for name, row in costs.items()}
    assert "7.00 times (6.00 to 8.00)" in stored.lead_over_langgraph(batches)


def test_the_table_leaves_concurrent_cells_empty_for_a_variant_that_blocks():
    batches = [{"cpu": cpu, "wall": 9.0, "journal_mode": "WAL"} for cpu in (2.0, 4.0, 1.0)]
    table = stored.requests_table({"blocking": {"1": batches}}, {"blocking": 400_000}, 200)
    assert table.rows == [["blocking", "WAL", "2.00 (1.00 to 4.00)", "9.00", "", "", "0.400"]]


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
        sections={"stored": Section("Stored runs", "Fresh.", [], {})},
    )
    saved = tmp_path / "run.json"
    saved.write_bytes(msgspec.json.encode(report))
    monkeypatch.setattr(command, "ROOT", tmp_path)
    assert command.main(["--load", str(saved), "--publish"]) == status
    text = page.read_text()
    assert text.startswith("<!-- bench -->others<!-- /bench -->\n")
    assert ("Fresh." in text, "stale" in text) == (not status, bool(status))
    assert list(page.parent.iterdir()) == [page]
