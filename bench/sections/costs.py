"""What each feature adds to a request."""

from typing import Any

from ..plan import Plan
from ..processes import worker
from ..report import Section, Table, Target, number
from ..roster import FEATURES

_SKILLS = 1000
_BASE, _PROCESS = "a coroutine tool", "a warm process tool"
_ROUTED = f"a request routed among {_SKILLS:,} skills"
_JOBS: dict[str, tuple[str, dict[str, Any]]] = {
    _BASE: ("one_call", {"kind": "coroutine"}),
    "a thread tool": ("one_call", {"kind": "thread"}),
    _PROCESS: ("one_call", {"kind": "process"}),
    "a nesting level (`delegate`)": ("one_level", {}),
    _ROUTED: ("routed", {"skills": _SKILLS}),
}


def measure(plan: Plan) -> Section:
    rounds, seconds = plan.size((5, 0.1), (1, 0.01))
    samples: dict[str, list[float]] = {label: [] for label in _JOBS}
    with worker(FEATURES) as ours:
        for label in plan.interleaved(_JOBS, rounds, "tools, nesting and routing"):
            job, settings = _JOBS[label]
            samples[label].append(ours.run(job, seconds=seconds, **settings))
    best = {label: min(costs) for label, costs in samples.items()}
    routed = best.pop(_ROUTED)
    table = Table(
        ["µs, with one call of", "the request", "more than with a coroutine"],
        [
            [label, number(cost), "" if label == _BASE else number(cost - best[_BASE])]
            for label, cost in best.items()
        ],
    )
    targets = [
        Target(f"{_PROCESS} adds", best[_PROCESS] - best[_BASE], 1000, "µs"),
        Target(_ROUTED, routed, 1000, "µs"),
    ]
    method = (
        "Wall-clock microseconds, so that threads and workers count, for a request to an "
        f"in-process model: the best of {rounds} batches of {seconds} s. The tools do no work, "
        "and the nested run answers directly. The routed request is a paragraph; each skill has "
        "two triggers and a fixed answer, and the figure is for the whole request."
    )
    return Section("Tools, nesting and routing", method, [table], targets, samples)
