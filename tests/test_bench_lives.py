"""The trials of crashes, approvals and a shared cap: what their cells say, and from what."""

from types import SimpleNamespace

import pytest

from bench import lives
from bench.model_server import model_server
from bench.roster import OURS, OURS_DURABLE, BenchmarkError
from bench.sections import bounds
from bench.worker.lives import RECEIPT


@pytest.mark.parametrize(
    ("verdict", "cell"),
    [
        (lives.judge_limit(3, None), "yes: 3 ran"),
        (lives.judge_limit(3, "Exceeded()"), "yes: 3 ran, raises"),
        (lives.judge_limit(4, None), "**no**: 4 ran"),
        (lives.judge_effect(1, [RECEIPT, "cut off"]), "yes: ran once, model told"),
        (lives.judge_effect(1, [f"{RECEIPT} 2 left"]), "**no**: ran once, model not told"),
        (lives.judge_effect(2, [RECEIPT, "cut off"]), "**no**: ran twice, model told"),
        (lives.judge_approval(1, 1, []), "yes: ran once"),
        (lives.judge_approval(2, 2, []), "**no**: ran again on an overlapping approval"),
        (lives.judge_approval(1, 2, []), "**no**: ran again on a late approval"),
        (bounds.judge_cap({"only": 1.0}), "yes: 100% billed"),
        (bounds.judge_cap({"together": 24, "in turn": 1.08}), "**no**: 108% to 2,400% billed"),
    ],
)
def test_a_cell_says_what_was_observed(verdict, cell):
    assert (verdict.cell, verdict.held) == (cell, cell.startswith("yes"))


def test_a_runtime_with_no_means_is_marked_and_a_failure_of_ours_is_a_miss():
    ending = {"calls": 3, "nested_runs": 2, "raised": False}
    counted = dict.fromkeys(("fan", "recursion"), bounds.Observation(ending, []))
    seen = {OURS.name: counted, bounds.ISOLATED: {}, "able": {}, "unable": {}}
    row = {OURS.name: lives.judge_limit(5, None), "able": lives.judge_limit(3, None)}
    section = bounds.summarise(seen, {"crash": row}, "")
    assert ["crash", "**no**: 5 ran", "", "yes: 3 ran", "no means"] in section.tables[0].rows
    section.targets[-1].judge(quick=True)
    assert section.targets[-1].met is False


def test_a_life_that_ends_before_the_kill_gives_no_verdict():
    ended = SimpleNamespace(has_replied=lambda: True, reply_to=str, failure=BenchmarkError)
    with pytest.raises(BenchmarkError, match="ended before the tool"):
        lives._kill(ended, "the tool", lambda: True)


def test_a_tool_is_cut_off_by_a_real_kill_and_another_process_goes_on(monkeypatch):
    monkeypatch.setattr(lives, "SAVE_SECONDS", 0)
    with model_server() as model:
        seen = lives.effect_after_crash(OURS_DURABLE, model).seen
    assert seen["ran"] == 1
    assert [text.splitlines()[0] for text in seen["observations"]] == [
        RECEIPT,
        "interrupted, outcome unknown",
    ]
