"""The benchmark's checks and its reporting. Nothing here depends on a time."""

import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from bench import __main__ as command
from bench import publish
from bench.contestants import floor, hercules
from bench.plan import Plan
from bench.processes import environment, worker
from bench.report import Report, Section, Target, number, percentile
from bench.roster import FLOOR, OURS, ROOT
from bench.sections import SEPARATE, bounds, loop
from bench.spread import ratio
from bench.worker import jobs, work


@pytest.fixture(autouse=True)
def empty_ledger():
    work.ledger.sums.clear()


@pytest.mark.parametrize("contestant", [floor, hercules])
@pytest.mark.parametrize("calls", [0, 3, 40])
async def test_the_floor_and_the_runtime_do_the_work_that_is_due(contestant, calls):
    await jobs.in_process(contestant, calls, seconds=0, warm=True)


@pytest.mark.parametrize(
    ("turns", "answer", "complaint"),
    [
        ([], "4", "0 tool calls ran"),
        ([0, 1, 2, 2], "4", "4 tool calls ran"),
        ([2, 2, 2], "4", "wrong arguments"),
        ([0, 1, 2], "5", "the answer was"),
    ],
)
async def test_wrong_work_gives_no_figure(turns, answer, complaint):
    @asynccontextmanager
    async def scripted(calls, wait):
        async def request():
            for turn in turns:
                work.add(turn, turn)
            return answer

        yield request

    with pytest.raises(work.WrongWork, match=complaint):
        await jobs.in_process(SimpleNamespace(scripted=scripted), 3, seconds=0, warm=False)


def test_a_contestant_that_fails_fails_the_run(monkeypatch, capsys, tmp_path):
    def measure(plan):
        with worker(FLOOR) as fresh:
            fresh.run("in_process", calls=-1, seconds=0, warm=False)

    monkeypatch.setitem(command.SECTIONS, "loop", measure)
    assert command.main(["loop", "--quick", "--json", str(tmp_path / "run.json")]) == 1
    assert "WrongWork" in capsys.readouterr().err
    assert not (tmp_path / "run.json").exists()


@pytest.mark.parametrize(
    ("flags", "timed", "status", "met"),
    [
        ([], True, 0, False),
        (["--strict"], True, 3, False),
        (["--quick", "--strict"], True, 0, None),
        (["--quick", "--strict"], False, 3, False),
    ],
)
def test_a_quick_run_judges_only_counts(monkeypatch, tmp_path, flags, timed, status, met):
    section = Section("Loop", "", [], [Target("cost", 2, 1.5, "times", timed=timed)], {})
    monkeypatch.setitem(command.SECTIONS, "loop", lambda plan: section)
    saved = tmp_path / "run.json"
    assert command.main(["loop", *flags, "--json", str(saved)]) == status
    assert json.loads(saved.read_text())["sections"]["loop"]["targets"][0]["met"] is met
    assert command.main(["--load", str(saved), *flags[-1:]]) == status


@pytest.mark.parametrize("argv", [["lop"], ["--publish"], ["--publish", "--peers", "--quick"]])
def test_bad_usage_is_refused_before_measuring(argv):
    with pytest.raises(SystemExit, match="2"):
        command.main(argv)


def loop_section():
    def row(*costs):
        return {str(calls): [cost * (calls + 1) for cost in costs] for calls in loop.CALLS}

    # Neither the best batches nor the medians of each side would give these ratios.
    samples = {
        FLOOR.name: row(10, 20, 40),
        OURS.name: row(15, 60, 50),
        "lucky once": row(1, 900, 900),
        "fast": row(60, 120, 250),
    }
    return loop.summarise(samples, "")


def test_ratios_are_taken_round_by_round_and_with_the_fastest_peer():
    targets = loop_section().targets
    for target in targets:
        target.judge(quick=False)
    assert [each.cells()[1:] for each in targets] == [
        ["1.50 times (1.25 to 3.00)", "at most 1.5 times", "met"],
        ["1.50 times (1.25 to 3.00)", "at most 1.4 times", "MISSED"],
        ["1.00 times", "at most 1.3 times", "met"],
        ["4.00 times (2.00 to 5.00)", "at least 4 times", "met"],
    ]
    assert "(fast)" in targets[-1].measure


def test_the_headline_gives_medians_with_their_ranges():
    report = Report("", "", "", [], quick=False, sections={"loop": loop_section()})
    headline = publish.headline(report).replace("\n", " ")
    assert "**200 µs of CPU**" in headline
    assert "1.50 times (1.25 to 3.00) a bare Trio loop" in headline
    assert "fast, takes 4.00 times (2.00 to 5.00) as much" in headline


def test_rounds_that_do_not_pair_up_give_no_ratio():
    with pytest.raises(ValueError, match="shorter"):
        ratio([1, 2], [1])


def test_the_manual_has_markers_for_every_section_that_is_published_alone():
    page = (ROOT / "docs" / "benchmarks.md").read_text(encoding="utf-8")
    for name in SEPARATE:
        assert page.index(f"<!-- bench {name} -->") < page.index(f"<!-- /bench {name} -->")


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
    verdict, cell = bounds.verdict(hazard, bounds.Observation(ending, left))
    assert verdict is held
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
