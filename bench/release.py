"""The last release, which the benchmark and the release check compare the working tree with."""

import subprocess
from pathlib import Path

from .roster import ROOT, BenchmarkError

COMMIT = "154ec69"


def export(folder: Path) -> None:
    """Write the release's files from git history into a folder that exists."""
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise BenchmarkError(
            f"the release, commit {COMMIT}, is not in the git history of {ROOT}; use a full "
            "clone, or run `git fetch --unshallow` in a shallow one. Git said: "
            + archive.stderr.decode(errors="replace").strip()
        )
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
