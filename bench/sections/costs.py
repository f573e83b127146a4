"""What each feature adds to a request."""

from typing import Any

from ..plan import Plan
from ..processes import worker
from ..report import Section, Table
from ..roster import FEATURES
from ..spread import difference, spread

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
    rounds, seconds = plan.size((9, 0.05), (1, 0.01))
    samples: dict[str, list[float]] = {label: [] for label in _JOBS}
    with worker(FEATURES) as ours:
        for label in plan.interleaved(_JOBS, rounds, "tools, nesting and routing"):
            job, settings = _JOBS[label]
            samples[label].append(ours.run(job, seconds=seconds, **settings))
    calls = {label: costs for label, costs in samples.items() if label != _ROUTED}
    added = {label: difference(costs, samples[_BASE]) for label, costs in calls.items()}
    table = Table(
        ["µs, with one call of", "the request", "more than with a coroutine"],
        [
            [label, str(spread(costs)), "" if label == _BASE else str(added[label])]
            for label, costs in calls.items()
        ],
    )
    targets = [
        added[_PROCESS].target(f"{_PROCESS} adds", 1000, "µs"),
        spread(samples[_ROUTED]).target(_ROUTED, 1000, "µs"),
    ]
    method = (
        "Wall-clock microseconds, so that threads and workers count, for a request to an "
        f"in-process model, in {rounds} rounds of {seconds} s batches. The tools do no work, "
        "and the nested run answers directly. The routed request is a paragraph; each skill has "
        "two triggers and a fixed answer, and the figure is for the whole request."
    )
    return Section("Tools, nesting and routing", method, [table], targets, samples)
