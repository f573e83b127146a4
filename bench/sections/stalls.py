"""Whether one request's awkward input makes another's deadline late."""

from typing import Any

from ..awkward_server import awkward_server
from ..plan import Plan
from ..processes import worker
from ..report import Section, Table, Target
from ..roster import OURS
from ..spread import spread

_CASES = {
    "nothing": "nothing",
    "fence": "a code fence and 32,000 newlines",
    "recursive": "253 bytes under a recursive `oneOf`",
    "dynamic": "the same through `$dynamicRef`, which never ends",
    "unique": "20,000 objects under `uniqueItems`",
    "pattern": "a `pattern` that backtracks",
    "large_schema": "a schema of 846 KiB",
    "many_schemas": "40 schemas of 300 fields, in turn",
    "text": 'a 10 MB reply with `tool_calls = "text"`',
    "empty": "a gzip stream of 5 million empty events",
    "repeated": "20,000 stream deltas that repeat an id",
    "misnamed": "500 misnamed calls among 1,000 tools",
    "many_calls": "10,000 calls in one turn, each in need of repair",
    "history": "a history of 10,000 observations out of order",
    "keys": "10,000 short-lived agents, each with its own key",
    "shells": "100 `shell` calls at once",
    "rows": "a tool that returns 200,000 rows",
    "attachment": "a 16 MB text attachment, stored and sent",
}
# The program's own data, which is only large. It is encoded in one call.
_LARGE = ("rows", "attachment")


def measure(plan: Plan) -> Section:
    rounds, share, seconds = plan.size((3, 1.0, 2.0), (1, 0.01, 0.1))
    seen: dict[str, list[dict[str, Any]]] = {case: [] for case in _CASES}
    with awkward_server() as url:
        for case in plan.interleaved(_CASES, rounds, "awkward input"):
            with worker(OURS._replace(module="hercules_awkward")) as ours:
                settings = {"case": case, "url": url, "share": share, "seconds": seconds}
                seen[case].append(ours.run("beside_a_neighbour", **settings))
    late = {case: spread(run["neighbour"] for run in runs) for case, runs in seen.items()}
    rows = [
        [
            _CASES[case],
            str(late[case]),
            ", ".join(sorted({f"`{reason}`" for run in runs for reason in run["reasons"]})),
            str(spread(run["own"] for run in runs)),
        ]
        for case, runs in seen.items()
    ]
    header = ["beside", "the neighbour is late, ms", "the request ends", "and is late, ms"]
    every = [run for runs in seen.values() for run in runs]
    worst = max(late[case] for case in _CASES if case not in _LARGE)
    answered_late = sum(run["answered_late"] for run in every)
    targets = [
        worst.target("the latest neighbour, but for the last two rows", 50, "ms"),
        max(late[case] for case in _LARGE).target("the same for those, the large data", 50, "ms"),
        Target("late results that say `answered`", answered_late, 0, ""),
    ]
    method = (
        "A neighbour makes one request after another, each with a timeout of 2 ms and a model that "
        "never answers. Its figure is the latest of those deadlines, for as long as the awkward "
        f"request lasts. That request has a timeout of {seconds:g} s and one iteration. Each "
        f"figure is the median of {rounds} fresh processes, with the range. A small input of the "
        "same kind goes first, so that imports are not timed."
    )
    return Section("Beside awkward input", method, [Table(header, rows)], targets, seen)
