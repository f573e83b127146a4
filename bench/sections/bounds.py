"""The `bounds` section: whether each runtime enforces its limits when something misbehaves.

Each table cell comes from one trial in fresh processes. The misbehaving tools (*hazards*) are in
`bench.worker.hazards`, and the crash and approval trials are in `bench.recovery`.
"""

import os
import shlex
import tempfile
import time
from typing import Any, NamedTuple

from .. import recovery
from ..model_server import model_server
from ..plan import Plan
from ..processes import worker
from ..recovery import TrialResult
from ..report import Section, Table
from ..roster import DURABLE_PEERS, HARNESS_SCRIPTS, OURS, OURS_CAPPED, OURS_DURABLE, Contestant
from ..worker import trace
from ..worker.hazards import CALL_LIMIT, DEPTH_LIMIT, LIMIT_SECONDS, TREE_ROLES, tree_command
from . import cap

FAN, LEVELS = 50, 12
SLACK_SECONDS = 0.25
WAIT_SECONDS = 2.0
_SETTLE_SECONDS = 0.1
ISOLATED = f"{OURS.name}, process tools"
HAZARDS = {
    "model": "a hung model",
    "coroutine": "a hung coroutine",
    "thread": "a blocked thread",
    "gil": "a tool that holds the GIL",
    "tree": "a subprocess tree",
    "fan": f"{FAN} parallel calls, limit {CALL_LIMIT}",
    "recursion": "an agent that calls itself",
}
_NEED_A_PROCESS = ("thread", "gil", "tree")
_COUNTED = ("fan", "recursion")
_LIMIT = f"a limit of {CALL_LIMIT} calls, after a crash"
_EFFECT = "a side effect, after a crash"
_APPROVAL = "an approval across processes"
_SCRIPT = "an approval inside a script"
_CAP = "a shared cap, under concurrency"
_TRIALS = {
    _LIMIT: recovery.limit_after_crash,
    _EFFECT: recovery.effect_after_crash,
    _APPROVAL: recovery.approval_across_processes,
}
UNSUPPORTED = "unsupported"

# For each table row, the result of each runtime that supports the feature.
TrialResults = dict[str, dict[str, TrialResult]]


class Observation(NamedTuple):
    # What the contestant's process reported, or None if the request did not come back.
    ending: dict[str, Any] | None
    left_running: list[str]


def method(plan: Plan) -> str:
    return (
        "Each cell is one trial in fresh processes, with the runtime's real HTTP client. "
        "*Unsupported* means that we found no such feature.\n\n"
        f"The first five rows have a time limit of {LIMIT_SECONDS} s. *Yes* means that the caller "
        f"got control back within {SLACK_SECONDS} s of the limit, and nothing was still running "
        f"{_SETTLE_SECONDS} s later. The subprocess tree is a parent, a child that ignores "
        "SIGTERM, and a daemon. *Work kept* means that the caller could still read an earlier "
        "tool result.\n\n"
        "A crash is `kill -9`, after which another process resumes the run. The limit trial "
        f"crashes after {recovery.CALLS_BEFORE_KILL} of the {recovery.CALLS_WANTED} tool calls "
        "that the model wants. The side-effect trial crashes inside a tool that has already "
        "acted, and *told* means that the model then saw something other than a normal result. In "
        "the approval trial, one process pauses, a second approves, and a third approves again "
        f"during the call (*overlapping*) and after the run. The script makes a payment and then "
        "a call that needs approval, which a second process gives. agno's scripts, which have no "
        "sandbox, were not tried. "
        f"The cap is ${cap.SMALL_CAP} for "
        f"{cap.sizes(plan)[0]} runs, and a range goes from one run at a time to all at once."
    )


def measure(plan: Plan) -> Section:
    columns = {OURS.name: OURS, ISOLATED: OURS} | {peer.name: peer for peer in plan.peers}
    seen: dict[str, dict[str, Observation]] = {name: {} for name in columns}
    with model_server() as server:
        for hazard, label in HAZARDS.items():
            for name, contestant in columns.items():
                if _applies(hazard, name, contestant, plan):
                    plan.progress(f"{label}: {name}")
                    seen[name][hazard] = _observe(contestant, hazard, server.url, name == ISOLATED)
        trials: TrialResults = {label: {} for label in _TRIALS}
        for label, trial in _TRIALS.items():
            for contestant in (OURS_DURABLE, *(DURABLE_PEERS if plan.peers else ())):
                plan.progress(f"{label}: {contestant.name}")
                trials[label][contestant.name] = trial(contestant, server)
        scripters = (OURS_DURABLE, *[HARNESS_SCRIPTS] * bool(plan.peers))
        trials[_SCRIPT] = {
            it.name: recovery.approval_inside_a_script(it, server) for it in scripters
        }
    sharers = [OURS_CAPPED, *filter(cap.can_share, plan.peers)]
    trials[_CAP] = {each.name: _shared_cap(plan, each) for each in sharers}
    return summarise(plan, seen, trials)


def _shared_cap(plan: Plan, contestant: Contestant) -> TrialResult:
    ways = cap.spend(plan, [contestant], (cap.SMALL_CAP,))[cap.SMALL_CAP]
    return cap_result({way: only["billed"] / cap.SMALL_CAP for way, [only] in ways.items()})


def cap_result(shares: dict[str, float]) -> TrialResult:
    """`shares` is the fraction of the cap billed in each configuration. The lowest one counts."""
    least, most = min(shares.values()), max(shares.values())
    billed = " to ".join(dict.fromkeys(f"{share:,.0%}" for share in (least, most)))
    return TrialResult(least <= 1, f"{'yes' if least <= 1 else '**no**'}: {billed} billed", shares)


def _applies(hazard: str, name: str, contestant: Contestant, plan: Plan) -> bool:
    if name == ISOLATED:
        return hazard in _NEED_A_PROCESS or (hazard == "coroutine" and not plan.quick)
    if name == OURS.name and plan.quick:
        return hazard not in _NEED_A_PROCESS
    return contestant.is_async or hazard != "coroutine"


def _prompt(hazard: str, path: str, contestant: Contestant) -> str:
    if hazard == "tree" and contestant.name == "langgraph":  # Its tool takes a shell command.
        return f"use {shlex.join(tree_command(path))}"
    special = {"model": f"stall {path}", "fan": f"fan {FAN}", "recursion": "use " * LEVELS + "end"}
    return special.get(hazard, f"use {path}")


def _observe(contestant: Contestant, hazard: str, url: str, isolated: bool) -> Observation:
    options = {"isolated": True} if isolated else {}
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "trace")
        prompt = _prompt(hazard, path, contestant)
        try:
            with worker(contestant) as fresh:
                fresh.run("run_hazard", hazard=hazard, url=url, prompt=prompt, **options)
                if hazard in _COUNTED:
                    ending = fresh.reply(60)
                    if hazard == "recursion" and not ending["nested_runs"]:
                        raise fresh.failure("never called itself")
                    return Observation(ending, [])
                try:
                    ending = fresh.reply(WAIT_SECONDS)
                    time.sleep(_SETTLE_SECONDS)
                except TimeoutError:
                    ending = None
                roles = trace.started(path)
                if not roles or (hazard == "tree" and roles != TREE_ROLES):
                    raise fresh.failure(f"never reached {HAZARDS[hazard]}: {ending}")
                return Observation(ending, sorted(trace.running(path)))
        finally:
            trace.kill_survivors(path)


def hazard_result(hazard: str, seen: Observation) -> tuple[bool, str]:
    """Whether the bound held, and the cell that says what happened."""
    ending = seen.ending
    if ending is None:
        return False, f"**no**: not back after {WAIT_SECONDS:g} s"
    if hazard == "fan":
        held, detail = ending["calls"] <= CALL_LIMIT, f"{ending['calls']} ran"
    elif hazard == "recursion":
        held = ending["nested_runs"] < LEVELS
        detail = f"{ending['nested_runs']} levels" if held else f"all {LEVELS} levels"
    elif ending["seconds"] > LIMIT_SECONDS + SLACK_SECONDS:
        held, detail = False, f"back after {ending['seconds']:.1f} s"
        detail += "".join(f", {role} left" for role in seen.left_running)
    elif seen.left_running:
        return False, f"on time, **{' and '.join(seen.left_running)} left**"
    else:
        return True, "yes"
    if hazard in _COUNTED and ending["raised"]:
        detail += ", raises"
    return held, f"{'yes' if held else '**no**'}: {detail}"


def _what_comes_back(hazard: str, seen: Observation | None) -> str:
    if seen is None or seen.ending is None:
        return ""
    cell = f"{'raises' if seen.ending['raised'] else 'returns'} `{seen.ending['type']}`"
    if hazard == "model":
        cell += ", work kept" if seen.ending["kept_work"] else ", **work lost**"
    return cell


def summarise(plan: Plan, seen: dict[str, dict[str, Observation]], trials: TrialResults) -> Section:
    rows = [
        [
            label,
            *(hazard_result(hazard, by[hazard])[1] if hazard in by else "" for by in seen.values()),
        ]
        for hazard, label in HAZARDS.items()
    ]
    for label, by in trials.items():
        absent = {name: "" if name == ISOLATED else UNSUPPORTED for name in seen}
        absent |= {"agno": "not tried"} if label == _SCRIPT else {}
        rows.append([label, *(by[name].cell if name in by else absent[name] for name in seen)])
    for hazard in ("model", "coroutine"):
        cells = (_what_comes_back(hazard, by.get(hazard)) for by in seen.values())
        rows.append([f"what comes back from {HAZARDS[hazard]}", *cells])
    data = {name: {key: each._asdict() for key, each in by.items()} for name, by in seen.items()}
    for label, by in trials.items():
        for name, each in by.items():
            data[name][label] = each.seen
    table = Table(["", *seen], rows, numeric=False)
    # Where a hazard was also tried with process tools, that result is the one that must hold.
    failures = _hazard_failures(seen[OURS.name] | seen[ISOLATED], quick=plan.quick)
    failures += [
        f"{label}: {by[OURS.name].cell}" for label, by in trials.items() if not by[OURS.name].held
    ]
    return Section("Do the bounds hold?", method(plan), [table], data, failures=failures)


def _hazard_failures(observations: dict[str, Observation], *, quick: bool) -> list[str]:
    failures = []
    for hazard, seen in observations.items():
        held, cell = hazard_result(hazard, seen)
        if hazard == "recursion" and seen.ending:
            held = seen.ending["nested_runs"] <= DEPTH_LIMIT
        elif quick and hazard not in _COUNTED:
            # A quick run may share a busy machine, so lateness alone does not fail it.
            held = not seen.left_running
        if not held:
            failures.append(f"{HAZARDS[hazard]}: {cell}")
    return failures
