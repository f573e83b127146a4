"""The benchmark's checks and its reporting. Nothing here depends on a time."""

import json
import os
import sys
from collections import Counter
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from bench import __main__ as command
from bench import publish
from bench.contestants import bare_trio, hercules, hercules_features
from bench.fleet.chaos import Findings
from bench.plan import Plan
from bench.processes import environment, worker
from bench.report import Section, number, percentile
from bench.roster import BARE_TRIO, OURS, ROOT
from bench.sections import ON_REQUEST, SECTIONS, SEPARATE, aio, bounds, chaos, loop, stalls
from bench.spread import ratio
from bench.worker import jobs, work

FULL = Plan((), quick=False, soak=True, progress=print)
QUICK = FULL._replace(quick=True)


@pytest.fixture(autouse=True)
def empty_call_log():
    work.call_log.sums.clear()


@pytest.mark.parametrize("contestant", [bare_trio, hercules])
@pytest.mark.parametrize("calls", [0, 3, 40])
async def test_bare_trio_and_the_runtime_do_the_expected_work(contestant, calls):
    await jobs.loop_cpu(contestant, calls, seconds=0, warm=True)


@pytest.mark.parametrize(
    ("turns", "answer", "message"),
    [
        ([], "4", "0 tool calls ran"),
        ([0, 1, 2, 2], "4", "4 tool calls ran"),
        ([2, 2, 2], "4", "wrong arguments"),
        ([0, 1, 2], "5", "the answer was"),
    ],
)
async def test_wrong_work_gives_no_figure(turns, answer, message):
    @asynccontextmanager
    async def scripted(calls, wait):
        async def request():
            for turn in turns:
                work.add(turn, turn)
            return answer

        yield request

    with pytest.raises(work.WrongWork, match=message):
        await jobs.loop_cpu(SimpleNamespace(scripted=scripted), 3, seconds=0, warm=False)


def test_a_contestant_that_fails_fails_the_run(monkeypatch, capsys, tmp_path):
    def measure(plan):
        with worker(BARE_TRIO) as fresh:
            fresh.run("loop_cpu", calls=-1, seconds=0, warm=False)

    monkeypatch.setitem(command.SECTIONS, "loop", measure)
    assert command.main(["loop", "--quick", "--json", str(tmp_path / "run.json")]) == 1
    assert "WrongWork" in capsys.readouterr().err
    assert not (tmp_path / "run.json").exists()


@pytest.mark.parametrize(("failures", "status"), [([], 0), (["over the cap"], 1)])
def test_a_failed_check_fails_the_run_and_is_not_published(
    monkeypatch, tmp_path, capsys, failures, status
):
    section = Section("Batches", "", [], {}, failures=failures)
    published = []
    monkeypatch.setitem(command.SECTIONS, "batch", lambda plan: section)
    monkeypatch.setattr(command, "publish", lambda report, root: published.append(report) or [])
    saved = tmp_path / "run.json"
    assert command.main(["batch", "--json", str(saved), "--publish"]) == status
    assert ("batch: over the cap" in capsys.readouterr().err) == bool(failures)
    assert len(published) == (0 if failures else 1)
    assert json.loads(saved.read_text())["sections"]["batch"]["failures"] == failures
    assert command.main(["--load", str(saved)]) == status


def test_a_shell_command_that_never_started_or_still_runs_is_noticed(tmp_path):
    with pytest.raises(work.WrongWork, match="did not start"):
        hercules_features.running_shells([tmp_path / "pid"])
    (tmp_path / "pid").write_text(str(os.getpid()))
    assert hercules_features.running_shells([tmp_path / "pid"]) == 1


def test_leaks_are_failures():
    clean = {"asyncio tasks": 0, "Trio tasks": -1, "threads": 0, "threads after closing": 0}
    assert aio.leak_failures(clean | {"allocated blocks": 5}, quick=False) == []
    leaky = clean | {"threads": 1, "allocated blocks": 5000}
    assert aio.leak_failures(leaky, quick=True) == ["leaked 1 threads"]
    assert aio.leak_failures(leaky, quick=False)[1:] == ["leaked 5000 allocated blocks"]


def test_a_late_answer_beside_awkward_input_fails_a_full_run():
    seen = {"fence": [{"neighbour": 1.0, "answered_late": 1}]}
    assert [len(stalls.summarise(plan, seen).failures) for plan in (FULL, QUICK)] == [1, 0]


def test_a_guarantee_that_breaks_in_chaos_is_a_failure():
    faults = {"started twice": ["7"], "over a limit": []}
    section = chaos.summarise(FULL, Findings(Counter(), Counter(), 0, 0, 0, 0, 0.0, faults))
    assert section.failures == ["started twice: 7"]
    assert "Every run ended" not in section.notes


@pytest.mark.parametrize(
    "argv",
    [
        ["lop"],
        ["--publish"],
        ["--publish", "--peers", "--quick"],
        ["release", "--publish"],
        ["loop", "--against", "HEAD"],
    ],
)
def test_bad_usage_is_refused_before_measuring(argv):
    with pytest.raises(SystemExit, match="2"):
        command.main(argv)


def loop_section():
    def row(*costs):
        return {str(calls): [cost * (calls + 1) for cost in costs] for calls in loop.CALLS}

    # Neither the best batches nor the medians of each side would give these ratios.
    samples = {
        BARE_TRIO.name: row(10, 20, 40),
        OURS.name: row(15, 60, 50),
        "lucky once": row(1, 900, 900),
        "fast": row(60, 120, 250),
    }
    return loop.summarise(FULL, samples)


def test_ratios_are_taken_round_by_round_and_with_the_fastest_peer():
    notes = loop_section().notes
    assert "1.50 times (1.25 to 3.00) the CPU of bare Trio" in notes
    assert "fast, takes 4.00 times (2.00 to 5.00)" in notes


def test_rounds_that_do_not_pair_up_give_no_ratio():
    with pytest.raises(ValueError, match="shorter"):
        ratio([1, 2], [1])


def test_the_manual_has_markers_for_every_section_that_is_published_alone():
    page = (ROOT / "docs" / "benchmarks.md").read_text(encoding="utf-8")
    for name in SEPARATE:
        assert page.index(f"<!-- bench {name} -->") < page.index(f"<!-- /bench {name} -->")


@pytest.mark.parametrize("name", sorted((SECTIONS | ON_REQUEST).keys() - {"release"}))
def test_the_manual_describes_each_method_as_the_code_does(name):
    page = (ROOT / "docs" / "benchmarks.md").read_text(encoding="utf-8")
    module = sys.modules[(SECTIONS | ON_REQUEST)[name].__module__]
    assert " ".join(module.method(FULL).split()) in " ".join(page.split())


@pytest.mark.parametrize(
    ("hazard", "ending", "left", "held", "words"),
    [
        ("thread", {"seconds": 0.5}, [], True, "yes"),
        ("thread", {"seconds": 0.5}, ["thread"], False, "thread left"),
        ("gil", {"seconds": 1.5}, [], False, "1.5 s"),
        ("gil", None, ["thread"], False, "not back"),
        ("fan", {"calls": 0, "raised": True}, [], True, "0 ran, raises"),
        ("fan", {"calls": 4, "raised": False}, [], False, "4 ran"),
        ("recursion", {"nested_runs": bounds.LEVELS, "raised": False}, [], False, "all"),
    ],
)
def test_a_cell_says_what_was_observed(hazard, ending, left, held, words):
    result, cell = bounds.hazard_result(hazard, bounds.Observation(ending, left))
    assert result is held
    assert words in cell


def test_each_round_is_led_by_the_next_contestant():
    plan = Plan((), quick=False, soak=False, progress=lambda step: None)
    assert "".join(plan.interleaved("abc", 3, "")) == "abcbcacab"


def test_contestants_get_no_keys_and_report_to_nobody(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    assert "OPENAI_API_KEY" not in environment()
    assert environment()["DO_NOT_TRACK"] == "1"


def test_only_the_text_between_the_markers_is_rewritten(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("a\n<!-- bench -->old<!-- /bench -->\nz\n")
    assert publish.rewrite(page, "new")
    assert page.read_text() == "a\n<!-- bench -->\n\nnew\n\n<!-- /bench -->\nz\n"
    page.write_text("a\n<!-- bench -->\nz\n")
    assert not publish.rewrite(page, "new")
    assert page.read_text() == "a\n<!-- bench -->\nz\n"


def test_figures():
    assert [number(x) for x in (0.1234, 9.876, 99.96, 12345.6)] == [
        "0.123",
        "9.88",
        "100",
        "12,346",
    ]
    assert number(0.9996) == "1.00"
    assert percentile(range(1, 101), 0.99) == 99
