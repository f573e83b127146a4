"""Checks that the simulation catches every mutation in `mutations.py`.

A mutation is a small text replacement that breaks one of the runtime's checks. This script applies
each in turn to a temporary copy of the package, and runs the simulation on that copy (`hunt.py`).

    python -m tests.simulation.mutation_check [WORD ...]

Words select the mutations whose names contain them. Each mutation has one of four outcomes, and the
exit status is 0 only if all are caught.

- caught: the simulation reported a broken promise.
- SURVIVED: every case passed. Either the simulation misses this bug, or the check is redundant.
- CRASHED: an exception ended the simulation before any promise was broken, which proves nothing.
- NO LONGER APPLIES: the file is missing, or does not contain the mutation's text exactly once.

When you add a check to the runtime, add an entry to `mutations.py`. When you move or reword a
check, update its entry.
"""

import compileall
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from py_compile import PycInvalidationMode
from queue import SimpleQueue

from tests.simulation.mutations import MUTATIONS
from tests.support.paths import ROOT

PACKAGE = ROOT / "hercules_trio"
# How many cases each simulation tries. The unmutated package must pass the same cases first.
CASES = {"requests": 5000, "lives": 1500, "accounts": 400, "windows": 150, "conversations": 1500}
# The exit status of `hunt.py` for a broken promise. An uncaught exception gives 1.
CAUGHT = 3


def simulate(folder, simulation):
    """Simulate the package that is in `folder`, and return the exit status and the output."""
    arguments = (folder, simulation, CASES[simulation], CAUGHT)
    done = subprocess.run(
        [sys.executable, "-B", "-m", "tests.simulation.hunt", *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (folder, ROOT)))},
        capture_output=True,
        text=True,
        timeout=900,
    )
    return done.returncode, (done.stdout + done.stderr).strip()


def check(folders, simulation, mutation):
    """Try a mutation in a free copy of the package. Return whether it was caught, and a report."""
    folder = folders.get()
    try:
        return _check_in(folder, simulation, mutation)
    finally:
        folders.put(folder)


def _check_in(folder, simulation, mutation):
    path = folder / PACKAGE.name / mutation.file
    if not path.is_file():
        return False, f"NO LONGER APPLIES: {mutation.file} does not exist"
    source = path.read_text("utf-8")
    if (found := source.count(mutation.old)) != 1:
        return False, f"NO LONGER APPLIES: {mutation.file} has {mutation.old!r} {found} times"
    path.write_text(source.replace(mutation.old, mutation.new), "utf-8")
    try:
        status, output = simulate(folder, simulation)
    finally:
        path.write_text(source, "utf-8")
    outcome = {CAUGHT: "caught", 0: "SURVIVED"}.get(status, "CRASHED")
    return status == CAUGHT, f"{outcome}, {output}"


def main(words):
    chosen = [
        (simulation, mutation)
        for simulation, mutations in MUTATIONS.items()
        for mutation in mutations
        if not words or any(word in mutation.name for word in words)
    ]
    caught = 0
    cores, folders = min(os.cpu_count() or 1, 8), SimpleQueue()
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(cores) as pool:
        folder = Path(temporary, "original")
        shutil.copytree(PACKAGE, folder / PACKAGE.name, ignore=shutil.ignore_patterns("*.pyc"))
        # Compiling the whole package again for each mutation takes longer than most take to catch.
        compileall.compile_dir(folder, quiet=1, invalidation_mode=PycInvalidationMode.CHECKED_HASH)
        for core in range(cores):
            folders.put(shutil.copytree(folder, Path(temporary, str(core))))
        for status, output in pool.map(lambda name: simulate(folder, name), dict(chosen)):
            if status:
                print(f"The simulation fails with no mutation: {output}")
                return 1
        outcomes = pool.map(lambda pair: check(folders, *pair), chosen)
        for (_, mutation), (is_caught, report) in zip(chosen, outcomes, strict=True):
            caught += is_caught
            print(f"{mutation.name}: {report}", flush=True)
    print(f"{caught} of {len(chosen)} mutations caught")
    return 0 if chosen and caught == len(chosen) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
