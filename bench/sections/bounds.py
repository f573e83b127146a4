"""Do the bounds hold? Every cell comes from running that hazard in a fresh process."""

import os
import shlex
import tempfile
import time
from typing import Any, NamedTuple

from ..model_server import model_server
from ..plan import Plan
from ..processes import worker
from ..report import Section, Table, Target
from ..roster import OURS, Contestant
from ..worker import trace
from ..worker.hazards import CALL_LIMIT, DEPTH_LIMIT, LIMIT_SECONDS, TREE_ROLES, tree_command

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
    return summarise(seen)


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


def summarise(seen: dict[str, dict[str, Observation]]) -> Section:
    rows = [
        [label, *(verdict(hazard, by[hazard])[1] if hazard in by else "" for by in seen.values())]
        for hazard, label in HAZARDS.items()
    ]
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
    method = (
        "Each cell is one run in a fresh process, with the runtime's real client and the "
        f"loopback model. The time limit is {LIMIT_SECONDS} s. *Yes* means that the caller was "
        f"back within {SLACK_SECONDS} s of it, and that no task, thread or process of the tool's "
        f"was running {_SETTLE_SECONDS} s later. The tree is a parent, a child that ignores "
        "SIGTERM, and a daemon in its own session. The two rows that count run without the time "
        f"limit, and the model stops calling itself after {LEVELS} levels. The model hangs after "
        "one finished tool call, and *work kept* means that the caller could still read its "
        "result. An empty cell does not apply."
    )
    data = {name: {key: each._asdict() for key, each in by.items()} for name, by in seen.items()}
    table = Table(["", *seen], rows, numeric=False)
    return Section("Do the bounds hold?", method, [table], targets, data)
