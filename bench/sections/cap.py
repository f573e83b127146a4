"""What runs that share a spending cap are billed, by the model server's own count."""

import math
import os
from typing import Any, NamedTuple

from ..model_server import ModelServer, model_server
from ..plan import Plan
from ..processes import Worker, workers
from ..report import Section, Table, Target, number
from ..roster import HARNESS, OURS_CAPPED, PYDANTIC_AI, BenchmarkError, Contestant
from ..worker import spending

OURS = f"{OURS_CAPPED.name}, `Account`"


class Entrant(NamedTuple):
    process: str
    options: dict[str, int]


_ENTRANTS = {
    OURS: Entrant(OURS_CAPPED.name, {}),
    f"{HARNESS.name}, `SpendLimits`": Entrant(HARNESS.name, {}),
    f"{HARNESS.name}, and `max_concurrency=8`": Entrant(HARNESS.name, {"at_once": 8}),
    f"{HARNESS.name}, and `max_concurrency=1`": Entrant(HARNESS.name, {"at_once": 1}),
    f"{PYDANTIC_AI.name}, one `RunUsage`": Entrant(PYDANTIC_AI.name, {}),
    f"{PYDANTIC_AI.name}, and `max_concurrency=1`": Entrant(PYDANTIC_AI.name, {"at_once": 1}),
}
SMALL_CAP = 0.05

# For each cap in dollars and each entrant, what each round gave.
Rounds = dict[float, dict[str, list[dict[str, float]]]]


def sizes(plan: Plan) -> tuple[int, float]:
    """How many runs start at once, and the seconds that the model takes."""
    return plan.size((200, 0.25), (20, 0.01))


def can_share(contestant: Contestant) -> bool:
    return any(each.process == contestant.name for each in _ENTRANTS.values())


def spend(
    plan: Plan, contestants: list[Contestant], caps: tuple[float, ...], count: int = 1
) -> Rounds:
    """Ours has `count` rounds. A peer has one: more could only raise its highest bill."""
    runs, seconds = sizes(plan)
    rounds: Rounds = {}
    with model_server() as model, workers(contestants) as running:
        entrants = {name: each for name, each in _ENTRANTS.items() if each.process in running}
        for cap in caps:
            rounds[cap] = {name: [] for name in entrants}
            for name in plan.interleaved(entrants, count, f"a cap of ${cap:.2f}"):
                if name == OURS or not rounds[cap][name]:
                    process, options = entrants[name]
                    job = {"runs": runs, "seconds": seconds, "cap": cap, **options}
                    rounds[cap][name].append(billed(running[process], model, job))
    return rounds


def measure(plan: Plan) -> Section:
    runs, seconds = sizes(plan)
    caps, count = plan.size(((SMALL_CAP, 0.5), 3), ((SMALL_CAP,), 1))
    rounds = spend(plan, [OURS_CAPPED, *([HARNESS] if plan.peers else [])], caps, count)
    method = (
        f"{runs} runs start at once, in one process and under one cap. Each makes one call, with "
        f"a question of {spending.QUESTION_BYTES:,} bytes and an output cap of "
        f"{spending.OUTPUT_CAP:,} tokens. The loopback model counts a token for four bytes, writes "
        f"{spending.ANSWER_TOKENS} in {seconds:g} s unless it is capped lower, and bills "
        f"${spending.INPUT_PRICE} and ${spending.OUTPUT_PRICE} for a million. The bill is the "
        "server's, and each runtime's own count must agree with it. Our row is the round with "
        f"the highest bill, of {count}, and a peer's is its only one. The machine's load average "
        f"was {os.getloadavg()[0]:.1f} at the end, this run included."
    )
    return compare(rounds, method)


def billed(contestant: Worker, model: ModelServer, job: dict[str, Any]) -> dict[str, float]:
    outcome = contestant.run("spend", url=model.url, **job)
    bill = model.take_bill()
    cost = spending.dollars(bill["prompt_tokens"], bill["completion_tokens"])
    # A runtime that was given the wrong prices would overshoot through no fault of its own.
    if not math.isclose(cost, outcome["counted"], abs_tol=1e-6):
        raise BenchmarkError(f"the bill is ${cost}, and the runtime counted ${outcome['counted']}")
    return {**outcome, "billed": cost, "calls": bill["calls"]}


def compare(rounds: Rounds, method: str) -> Section:
    tables, targets = [], []
    for cap, entrants in rounds.items():
        rows = []
        for name, outcomes in entrants.items():
            worst = max(outcomes, key=lambda outcome: outcome["billed"])
            share = f"{worst['billed'] / cap:.1%}"
            rows.append(
                [
                    name,
                    f"${worst['billed']:.4f}",
                    f"**{share}**" if worst["billed"] > cap else share,
                    *(number(worst[key]) for key in ("answered", "seconds")),
                ]
            )
        header = [f"a cap of ${cap:.2f}", "billed", "of the cap", "answered", "seconds"]
        tables.append(Table(header, rows))
        most = max(outcome["billed"] for outcome in entrants[OURS]) / cap * 100
        targets.append(Target(f"our highest bill, of ${cap:.2f}", most, 100, "%", timed=False))
    # The room that is left is about one reservation, which is much of a small cap.
    cap = max(rounds)
    least = min(outcome["billed"] for outcome in rounds[cap][OURS]) / cap * 100
    targets.append(Target(f"our lowest bill, of ${cap:.2f}", least, 90, "%", at_least=True))
    data = {str(cap): entrants for cap, entrants in rounds.items()}
    return Section("A shared cap", method, tables, targets, data)
