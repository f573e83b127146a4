"""Runs the last release's tests against the working tree, and opens files that it saved.

    python tests/release_check.py [-n PROCESSES] [-k EXPRESSION]

The tests come from git history. Those that use public names alone run unedited, and only those in
`release/exceptions.py` may fail. The exit status is 1 for any other failure, and for an exception
that is no longer needed.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from release.exceptions import EXCEPTIONS, Excepted
from release.selection import public_part

from bench import release
from bench.roster import BenchmarkError

ROOT = Path(__file__).resolve().parent.parent


class Outcomes(NamedTuple):
    passed: set[str]
    skipped: set[str]
    # Each failed test has pytest's account of its failure here.
    failed: dict[str, str]


def require_package_from(folder: Path, tree: Path, environment: dict[str, str]) -> None:
    """Make sure of which code is tested, as the release would pass its own tests unnoticed."""
    command = [sys.executable, "-c", "import hercules_trio; print(hercules_trio.__file__)"]
    found = subprocess.check_output(command, cwd=tree, env=environment, text=True).strip()
    if Path(found).resolve().parent.parent != folder:
        sys.exit(f'the package came from {found}, not from {folder}; pip install -e ".[test]"')


def save_files(tree: Path) -> None:
    environment = os.environ | {"PYTHONPATH": str(tree)}
    require_package_from(tree, tree / "tests", environment)
    for name in ("saved_files.py", "saved_stores.py"):
        script = shutil.copy(ROOT / "tests/release" / name, tree / f"tests/test_{name}")
        subprocess.run([sys.executable, script], cwd=tree, env=environment, check=True)


def keep_public_tests(tree: Path) -> None:
    # This file checks the release's own manual and mutations, and runs none of the package.
    (tree / "tests/test_guarantees.py").unlink()
    for path in sorted(tree.glob("tests/test_*.py")):
        source, left_out = public_part(path.read_text("utf-8"))
        path.write_text(source, "utf-8")
        if left_out:
            print(f"{path.name}: {len(left_out)} left out for private names", flush=True)


def run_tests(tree: Path, arguments: list[str]) -> Outcomes:
    report = tree / "report.xml"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={report}"]
    status = subprocess.run([*command, *arguments], cwd=tree).returncode
    if status not in (0, 1):
        sys.exit(f"pytest could not run the release's tests, and exited with status {status}")
    return outcomes_in(report)


def retry_alone(tree: Path, outcomes: Outcomes) -> None:
    """Some tests give real processes a second or less, which parallel tests can take from them."""
    for test in sorted(run_tests(tree, ["--last-failed"]).passed & outcomes.failed.keys()):
        print(f"Failed in parallel, and passed alone: {test}")
        del outcomes.failed[test]
        outcomes.passed.add(test)


def outcomes_in(report: Path) -> Outcomes:
    outcomes = Outcomes(set(), set(), {})
    for case in ElementTree.parse(report).iter("testcase"):
        test = f"{case.get('classname').removeprefix('tests.')}.py::{case.get('name')}"
        if faults := [*case.iter("failure"), *case.iter("error")]:
            outcomes.failed[test] = "\n".join(fault.text or "" for fault in faults)
        elif case.find("skipped") is not None:
            outcomes.skipped.add(test)
        else:
            outcomes.passed.add(test)
    return outcomes


def complaints(outcomes: Outcomes, exceptions: list[Excepted], *, whole: bool) -> list[str]:
    """What is wrong. Only a `whole` run can tell that an exception names no test."""
    excepted = {exception.test for exception in exceptions}
    found = [f"{test} fails" for test in outcomes.failed if test not in excepted]
    for test, fails_with, _, _ in exceptions:
        if test in outcomes.failed:
            if fails_with not in outcomes.failed[test]:
                found.append(f"{test} fails, but not with {fails_with!r} as its exception says")
        elif test in outcomes.passed:
            found.append(f"{test} passes, so remove its exception")
        elif whole and test not in outcomes.skipped:
            found.append(f"{test} did not run, so remove its exception")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-n", metavar="PROCESSES", help="run in parallel, with pytest-xdist")
    parser.add_argument("-k", metavar="EXPRESSION", help="run only these tests, as pytest does")
    options = parser.parse_args()
    arguments = [f"-{flag}={value}" for flag, value in vars(options).items() if value]
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder).resolve()
        try:
            release.export(tree)
        except BenchmarkError as error:
            sys.exit(str(error))
        keep_public_tests(tree)
        save_files(tree)
        shutil.rmtree(tree / "hercules_trio")
        require_package_from(ROOT, tree, dict(os.environ))
        outcomes = run_tests(tree, arguments)
        if options.n and outcomes.failed.keys() - {exception.test for exception in EXCEPTIONS}:
            retry_alone(tree, outcomes)
    print(f"\nAgainst release {release.COMMIT}, {len(outcomes.passed)} tests pass.")
    for test, _, kind, reason in EXCEPTIONS:
        if test in outcomes.failed:
            print(f"Excepted for {kind.value}: {test}: {reason}")
    found = complaints(outcomes, EXCEPTIONS, whole=not options.k)
    for complaint in found:
        print(f"Wrong: {complaint}")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
