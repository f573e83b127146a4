"""The comparison with the last release. Nothing here depends on a time or on git history."""

import compileall
import json
import shutil

import pytest

from bench import __main__ as command
from bench import release
from bench.roster import ROOT
from bench.sections.release import NEW, OLD, SHAPES, summarise


def pretend_release(monkeypatch, appended):
    def export(folder):
        caches = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / "hercules_trio", folder / "hercules_trio", ignore=caches)
        with (folder / "hercules_trio/testing/__init__.py").open("a") as module:
            module.write(appended)

    monkeypatch.setattr(release, "export", export)
    # Only the times depend on it, and most of the package is never imported.
    monkeypatch.setattr(compileall, "compile_dir", lambda folder, quiet: None)


def test_both_sides_do_every_shape_and_the_import(monkeypatch, tmp_path):
    pretend_release(monkeypatch, "")
    assert command.main(["release", "--quick", "--json", str(tmp_path / "run.json")]) == 0
    samples = json.loads((tmp_path / "run.json").read_text())["sections"]["release"]["data"]
    counts = [(len(costs[OLD]), len(costs[NEW])) for costs in samples.values()]
    assert counts == [(1, 1)] * (len(SHAPES) + 1)


def test_the_release_runs_its_own_code_and_its_work_is_checked(monkeypatch, capsys):
    pretend_release(monkeypatch, "\ndef call(name, **arguments): return 'no call'\n")
    assert command.main(["release", "--quick"]) == 1
    errors = capsys.readouterr().err
    assert f"{OLD} failed" in errors
    assert "WrongWork" in errors


def test_a_history_without_the_release_is_named(monkeypatch, capsys):
    monkeypatch.setattr(release, "COMMIT", "0" * 40)
    assert command.main(["release", "--quick"]) == 1
    assert "is not in the git history" in capsys.readouterr().err


@pytest.mark.parametrize(("new", "met"), [([105, 210, 900], True), ([120, 240, 100], False)])
def test_the_ratio_is_the_median_of_the_rounds(new, met):
    section = summarise({"import, ms": {OLD: [100, 200, 300], NEW: new}}, "")
    [target] = section.targets
    target.judge(quick=False)
    assert (target.value, target.met) == (new[0] / 100, met)
    assert section.tables[0].rows[0][1] == "200 (100 to 300)"
