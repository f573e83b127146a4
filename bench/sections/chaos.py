"""Whether a fleet's promises hold while its workers and servers are mistreated."""

from functools import partial

import trio

from ..fleet.chaos import WORKERS, Chaos
from ..fleet.rig import own_servers
from ..plan import Plan
from ..report import Section, Table, Target, number

_SEED = 1


def measure(plan: Plan) -> Section:
    runs = plan.size(1000, 150)
    plan.progress(f"{runs:,} runs")
    with own_servers() as (rig, servers):
        chaos = Chaos(rig, servers, runs=runs, seed=_SEED)
        found = trio.run(partial(chaos.play, patience_seconds=1800))
    counts = {
        **{f"blows: {name}": count for name, count in sorted(found.blows.items())},
        **{f"runs that ended {name}": count for name, count in found.endings.most_common()},
        "runs that were taken over": found.taken_over,
        "tool calls that started": found.starts,
        "tokens that the account allows": found.cap,
        "tokens that the model billed to it": found.billed,
    }
    method = (
        f"{runs:,} runs go through {WORKERS} workers, in {found.seconds:.0f} s. Every 1 to 3 s a "
        "worker is killed, terminated, or frozen for 5 or 13 s, and one that has gone is replaced. "
        "PostgreSQL is restarted once, and Temporal is killed and restarted once. A tenth of the "
        "runs pause for approval, a tenth want more calls than their limit, and a fifth share an "
        "account that is too small for them all. The caller asks once for each run. Tools note "
        "their starts in a file and the model keeps its own bill, and those are what is judged."
    )
    table = Table(["what happened", "count"], [[name, number(n)] for name, n in counts.items()])
    targets = [Target(name, len(bad), 0, "", timed=False) for name, bad in found.faults.items()]
    return Section("The fleet in chaos", method, [table], targets, found._asdict())
