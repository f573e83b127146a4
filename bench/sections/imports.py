"""The time to import each runtime."""

import subprocess

from ..plan import Plan
from ..processes import environment
from ..report import Section, Table
from ..roster import FLOOR, OURS, BenchmarkError, Contestant
from ..spread import ratio, spread

_PROGRAM = "import time; start = time.perf_counter(); {}; print(time.perf_counter() - start)"


def milliseconds(contestant: Contestant) -> float:
    command = [contestant.python, "-P", "-c", _PROGRAM.format(contestant.import_statement)]
    variables = environment(contestant.source)
    done = subprocess.run(command, capture_output=True, text=True, env=variables, timeout=120)
    if done.returncode:
        raise BenchmarkError(f"{contestant.name} could not be imported:\n{done.stderr}")
    return float(done.stdout.split()[-1]) * 1000


def measure(plan: Plan) -> Section:
    rounds, peer_rounds = plan.size((15, 3), (1, 1))
    samples: dict[Contestant, list[float]] = {each: [] for each in (FLOOR, OURS, *plan.peers)}
    for contestant in plan.interleaved(samples, rounds, "fresh interpreters"):
        if contestant not in plan.peers or len(samples[contestant]) < peer_rounds:
            samples[contestant].append(milliseconds(contestant))
    table = Table(
        ["", "statement", "ms"],
        [[who.name, f"`{who.import_statement}`", str(spread(ms))] for who, ms in samples.items()],
        numeric=False,
    )
    target = ratio(samples[OURS], samples[FLOOR]).target("over Trio and msgspec", 1.3, "times")
    method = (
        f"Wall-clock milliseconds in a fresh interpreter, in {rounds} rounds. Peers take part in "
        f"the first {peer_rounds}."
    )
    data = {contestant.name: ms for contestant, ms in samples.items()}
    return Section("Import", method, [table], [target], data)
