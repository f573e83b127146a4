"""The `workspace` section: what the sandbox adds to a command, and what a large folder costs."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from ..plan import Plan
from ..processes import worker
from ..report import Section, Table
from ..roster import OURS
from ..spread import spread

_TITLE = "The workspace"
_CONTESTANT = OURS._replace(module="hercules_workspace")


def _sizes(plan: Plan) -> tuple[tuple[int, int], int, int]:
    """The files in each repository, the calls of each tool in a request, and the rounds."""
    return plan.size(((100, 100_000), 40, 5), ((10, 100), 2, 1))


def method(plan: Plan) -> str:
    _, calls, rounds = _sizes(plan)
    return (
        "These are wall-clock milliseconds, in a git repository with ten secret files. In each of "
        f"{rounds} interleaved rounds, a scripted model calls each tool {calls} times in one "
        "request, which gives a median. The command is `true`, and the edited file has 2,000 "
        "lines. The target is that the sandbox adds at most 25 ms to a command."
    )


def _repository(folder: Path, files: int) -> str:
    subprocess.run(["git", "init", "-q", folder], check=True)
    for number in range(files):
        package = folder / f"package_{number // 50}"
        package.mkdir(exist_ok=True)
        (package / (f"{number}.key" if number % (files // 10) == 0 else f"{number}.py")).touch()
    return str(folder)


def measure(plan: Plan) -> Section:
    if not shutil.which("bwrap"):
        return Section(_TITLE, method(plan), [], {}, "Bubblewrap is not installed.")
    sizes, calls, rounds = _sizes(plan)
    times: dict[str, dict[int, list[float]]] = {}
    with tempfile.TemporaryDirectory() as folder, worker(_CONTESTANT) as contestant:
        roots = {files: _repository(Path(folder, str(files)), files) for files in sizes}
        for files in plan.interleaved(sizes, rounds, "a workspace"):
            for name, sample in contestant.run("timed", root=roots[files], calls=calls).items():
                times.setdefault(name, {}).setdefault(files, []).append(sample)
    rows = [[name, *(str(spread(it[files])) for files in sizes)] for name, it in times.items()]
    table = Table(["ms", *(f"{files:,} files" for files in sizes)], rows)
    return Section(
        _TITLE, method(plan), [table], {name: list(it.values()) for name, it in times.items()}
    )
