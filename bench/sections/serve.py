"""`serve`, as a client sees it through real pipes."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from .. import serve_load
from ..model_server import model_server
from ..plan import Plan
from ..processes import environment
from ..report import Section, Table, Target, number
from ..roster import BenchmarkError
from ..spread import Spread, spread

_FIXED = "A fixed answer."
_SKILL = f"---\nname: fixed\ndescription: Answers.\nmetadata:\n  answer: {_FIXED}\n---\n"


def _round_trips(count: int) -> dict[str, Spread]:
    """Microseconds from writing a request's line until its result is read."""
    cases = {
        "a round trip, with a fixed answer": ({"skill": "fixed"}, _FIXED),
        "a round trip, with one model call over HTTP": ({}, "Hello"),
    }
    times: dict[str, list[float]] = {label: [] for label in cases}
    with tempfile.TemporaryDirectory() as folder, model_server() as model:
        Path(folder, "skills", "fixed").mkdir(parents=True)
        Path(folder, "skills", "fixed", "SKILL.md").write_text(_SKILL)
        Path(folder, "hercules.toml").write_text('[agent]\nskills = ["skills"]\n')
        command = [sys.executable, "-m", "hercules_trio", "serve"]
        command += ["--base-url", model.url, "--model", "bench"]
        pipe = subprocess.PIPE
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, cwd=folder, env=environment()
        ) as server:
            for turn, label in enumerate(list(cases) * (count + 1)):
                fields, due = cases[label]
                times[label].append(_round_trip(server, fields | {"id": turn}, due) * 1e6)
            server.communicate()
    # The first of each waited for the server to start, or to connect.
    return {label: spread(each[1:]) for label, each in times.items()}


def _round_trip(server: subprocess.Popen[bytes], fields: dict[str, Any], due: str) -> float:
    assert server.stdin is not None and server.stdout is not None
    line = json.dumps(fields | {"input": "Hello"}).encode() + b"\n"
    start = time.perf_counter()
    server.stdin.write(line)
    server.stdin.flush()
    reply = server.stdout.readline()
    seconds = time.perf_counter() - start
    if not reply or json.loads(reply).get("answer") != due:
        raise BenchmarkError(f"serve replied {reply!r}: {server.communicate()[1].decode()}")
    return seconds


def _checked(run: dict[str, Any]) -> dict[str, Any]:
    if run["lost"] or run["wrong"]:
        raise BenchmarkError(f"serve lost {run['lost']} requests, and got {run['wrong']} wrong")
    return run


def measure(plan: Plan) -> Section:
    trips, requests, timeout = plan.size((500, 3000, 1.0), (10, 50, 1.5))
    plan.progress("round trips")
    round_trips = _round_trips(trips)
    plan.progress(f"{requests:,} requests at once")
    burst = _checked(serve_load.burst(requests, timeout))
    data = {"round_trip_us": round_trips, "burst": burst}
    rows = [[label, cost.with_unit("µs")] for label, cost in round_trips.items()]
    rows += [
        ["burst: until the last result", f"{number(burst['seconds'])} s"],
        ["burst: the server's CPU for a request", f"{number(burst['cpu_ms_a_request'])} ms"],
        [
            "burst: overshoot with the pipes, 99th percentile",
            f"{number(burst['seen_overshoot_ms']['p99'])} ms",
        ],
    ]
    overshoot = burst["overshoot_ms"]["p99"]
    targets = [
        Target("burst: overshoot, 99th percentile", overshoot, 100, "ms"),
        Target("burst: peak memory", burst["peak_mib"], 150, "MiB"),
    ]
    method = (
        f"A round trip, of {trips}, is from writing a line to reading its result. The "
        f"burst is {requests:,} requests written at once to a server with default settings. The "
        f"loopback model hangs on one in five, and the timeout is {timeout:g} s. Overshoot is by "
        "the server's clock. With the pipes it is by the client's, less the time queued, and "
        "includes the wait to be read from the burst. Every line is checked against its request."
    )
    if plan.soak:
        total = plan.size(100_000, 500)
        plan.progress(f"{total:,} requests")
        soak = data["soak"] = _checked(serve_load.soak(total, timeout))
        rows.append(["soak: requests a second", number(soak["requests_a_second"])])
        rows.append(["soak: peak memory", f"{number(soak['peak_mib'])} MiB"])
        targets.append(Target("soak: growth after the first tenth", soak["growth_mib"], 5, "MiB"))
        method += f" The soak is {total:,} requests of the same mix."
    return Section("Serve", method, [Table(["", "measured"], rows)], targets, data)
