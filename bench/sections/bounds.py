"""Do the bounds hold? Every cell comes from running that hazard in a fresh process."""

import os
import shlex
import tempfile
import time
from typing import Any, NamedTuple

from .. import lives
from ..lives import Verdict
from ..model_server import model_server
from ..plan import Plan
from ..processes import worker
from ..report import Section, Table, Target
from ..roster import DURABLE_PEERS, OURS, OURS_CAPPED, OURS_DURABLE, Contestant
from ..worker import trace
from ..worker.hazards import CALL_LIMIT, DEPTH_LIMIT, LIMIT_SECONDS, TREE_ROLES, tree_command
from . import cap

FAN, LEVELS = 50, 12
SLACK_SECONDS = 0.25
PATIENCE_SECONDS = 2.0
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
_BEYOND_THREADS = ("thread", "gil", "tree")
_COUNTED = ("fan", "recursion")
_LIMIT = f"a limit of {CALL_LIMIT} calls, after a crash"
_EFFECT = "a side effect, after a crash"
_APPROVAL = "an approval across processes"
_CAP = "a shared cap, under concurrency"
_TRIALS = {
    _LIMIT: lives.limit_after_crash,
    _EFFECT: lives.effect_after_crash,
    _APPROVAL: lives.approval_across_processes,
}
NO_MEANS = "no means"

# For each row, the verdict on each runtime that has any means for it.
Verdicts = dict[str, dict[str, Verdict]]


class Observation(NamedTuple):
    # What the contestant's process reported, or None if the request did not come back.
    ending: dict[str, Any] | None
    left_running: list[str]


def measure(plan: Plan) -> Section:
    columns = {OURS.name: OURS, ISOLATED: OURS} | {peer.name: peer for peer in plan.peers}
    seen: dict[str, dict[str, Observation]] = {name: {} for name in columns}
    with model_server() as server:
        for hazard, label in HAZARDS.items():
            for name, contestant in columns.items():
                if _applies(hazard, name, contestant, plan):
                    plan.progress(f"{label}: {name}")
                    seen[name][hazard] = _observe(contestant, hazard, server.url, name == ISOLATED)
        verdicts: Verdicts = {label: {} for label in _TRIALS}
        for label, trial in _TRIALS.items():
            for contestant in (OURS_DURABLE, *(DURABLE_PEERS if plan.peers else ())):
                plan.progress(f"{label}: {contestant.name}")
                verdicts[label][contestant.name] = trial(contestant, server)
    sharers = [OURS_CAPPED, *filter(cap.can_share, plan.peers)]
    verdicts[_CAP] = {each.name: _shared_cap(plan, each) for each in sharers}
    return summarise(seen, verdicts, _method(plan))


def _shared_cap(plan: Plan, contestant: Contestant) -> Verdict:
    ways = cap.spend(plan, [contestant], (cap.SMALL_CAP,))[cap.SMALL_CAP]
    return judge_cap({way: only["billed"] / cap.SMALL_CAP for way, [only] in ways.items()})


def judge_cap(shares: dict[str, float]) -> Verdict:
    """From the share of the cap that was billed in each of a runtime's ways. The best counts."""
    least, most = min(shares.values()), max(shares.values())
    billed = " to ".join(dict.fromkeys(f"{share:,.0%}" for share in (least, most)))
    return Verdict(least <= 1, f"{'yes' if least <= 1 else '**no**'}: {billed} billed", shares)


def _applies(hazard: str, name: str, contestant: Contestant, plan: Plan) -> bool:
    if name == ISOLATED:
        return hazard in _BEYOND_THREADS or (hazard == "coroutine" and not plan.quick)
    if name == OURS.name and plan.quick:
        return hazard not in _BEYOND_THREADS
    return contestant.is_async or hazard != "coroutine"


def _prompt(hazard: str, path: str, contestant: Contestant) -> str:
    if hazard == "tree" and contestant.name == "langgraph":  # Its tool is a shell.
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
                fresh.run("face", hazard=hazard, url=url, prompt=prompt, **options)
                if hazard in _COUNTED:
                    ending = fresh.reply(60)
                    if hazard == "recursion" and not ending["nested_runs"]:
                        raise fresh.failure("never called itself")
                    return Observation(ending, [])
                try:
                    ending = fresh.reply(PATIENCE_SECONDS)
                    time.sleep(_SETTLE_SECONDS)
                except TimeoutError:
                    ending = None
                roles = trace.started(path)
                if not roles or (hazard == "tree" and roles != TREE_ROLES):
                    raise fresh.failure(f"never met {HAZARDS[hazard]}: {ending}")
                return Observation(ending, sorted(trace.running(path)))
        finally:
            trace.kill_survivors(path)


def verdict(hazard: str, seen: Observation) -> tuple[bool, str]:
    """Whether the bound held, and the cell that says what happened."""
    ending = seen.ending
    if ending is None:
        return False, f"**no**: not back after {PATIENCE_SECONDS:g} s"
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


def summarise(seen: dict[str, dict[str, Observation]], verdicts: Verdicts, method: str) -> Section:
    rows = [
        [label, *(verdict(hazard, by[hazard])[1] if hazard in by else "" for by in seen.values())]
        for hazard, label in HAZARDS.items()
    ]
    for label, by in verdicts.items():
        absent = {name: "" if name == ISOLATED else NO_MEANS for name in seen}
        rows.append([label, *(by[name].cell if name in by else absent[name] for name in seen)])
    for hazard in ("model", "coroutine"):
        cells = (_what_comes_back(hazard, by.get(hazard)) for by in seen.values())
        rows.append([f"what comes back from {HAZARDS[hazard]}", *cells])
    promised = seen[OURS.name] | seen[ISOLATED]
    broken = [hazard for hazard, each in promised.items() if not verdict(hazard, each)[0]]
    fan, recursion = (promised[hazard].ending or {} for hazard in _COUNTED)
    left = sum(len(each.left_running) for each in promised.values())
    targets = [
        Target("ours, with process tools where they apply: bounds broken", len(broken), 0, ""),
        Target("things left running", left, 0, "", timed=False),
        Target("calls over the limit", max(0, fan["calls"] - CALL_LIMIT), 0, "", timed=False),
        Target("levels of nesting", recursion["nested_runs"], DEPTH_LIMIT, "", timed=False),
    ]
    targets += [
        Target(f"failed trials of {label}", int(not by[OURS.name].held), 0, "", timed=False)
        for label, by in verdicts.items()
    ]
    data = {name: {key: each._asdict() for key, each in by.items()} for name, by in seen.items()}
    for label, by in verdicts.items():
        for name, each in by.items():
            data[name][label] = each.seen
    table = Table(["", *seen], rows, numeric=False)
    return Section("Do the bounds hold?", method, [table], targets, data)


def _method(plan: Plan) -> str:
    return (
        "Each cell is one trial in fresh processes, with the runtime's real client and the "
        "loopback model. An empty cell does not apply, and *no means* says that we found nothing "
        "in the runtime to try.\n\n"
        f"The first five rows have a time limit of {LIMIT_SECONDS} s. *Yes* means that the caller "
        f"was back within {SLACK_SECONDS} s of it, and that no task, thread or process of the "
        f"tool's was running {_SETTLE_SECONDS} s later. The tree is a parent, a child that ignores "
        "SIGTERM, and a daemon in its own session. The model hangs after one finished tool call, "
        "and *work kept* means that the caller could still read its result. An agent stops "
        f"calling itself after {LEVELS} levels.\n\n"
        "A crash is `kill -9`, after which another process resumes the run. For the limit, the "
        f"model wants {lives.CALLS_WANTED} tool calls, and the kill comes during the model call "
        f"that follows {lives.CALLS_BEFORE_KILL} of them. For the side effect, it comes in a tool "
        "that has acted and not yet returned; *told* means that the model then read something "
        "other than the tool's usual result. For the approval, one process pauses and exits, and "
        "a second approves. A third approves while the tool is running (*overlapping*), and again "
        f"when the run is over (*late*). The cap is ${cap.SMALL_CAP} for {cap.sizes(plan)[0]} "
        "runs, as in the section on a shared cap; a range is from one run at a time to all at once."
    )
