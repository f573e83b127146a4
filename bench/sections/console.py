"""The `console` section: how a page's time grows with the store, and with the length of a run.

It measures SQLite, and also PostgreSQL if that is installed.
"""

import http.client
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime
from statistics import median
from typing import NamedTuple
from urllib.parse import quote

from ..databases import NewStore, databases
from ..plan import Plan
from ..processes import Worker, environment, failure, has_exited, started, worker
from ..report import Section, Table
from ..roster import OURS, BenchmarkError
from ..spread import ratio, spread

_CONTESTANT = OURS._replace(module="hercules_console")
_FILLED_IN_ONE_JOB = 10_000
_KEY = "bench-7c41d09e5f2a8b36"
_CONFIGURATION = """
[agent]
name = "desk"
tools = ["bench.contestants.hercules_console:refund"]

[model]
name = "unused"
base_url = "http://127.0.0.1:9/v1"

[http.keys.operator]
key_env = "CONSOLE_KEY"
operator = true
"""

# Loads a page, checks that it has a text, and returns the milliseconds that this took.
_Load = Callable[[str, str], float]
# For each page, its samples at the small size and at the large size.
_Times = dict[str, tuple[list[float], list[float]]]


class _Sizes(NamedTuple):
    runs: int
    steps: int
    loads: int
    rounds: int


def _sizes(plan: Plan) -> _Sizes:
    return plan.size(_Sizes(100_000, 2000, 9, 5), _Sizes(300, 40, 1, 1))


def method(plan: Plan) -> str:
    sizes = _sizes(plan)
    return (
        "These are the wall-clock milliseconds to load a page from `serve --http` over loopback. "
        f"Each of {sizes.rounds} interleaved rounds gives the median of {sizes.loads} loads. The "
        "target is a ratio of at most 3.\n\n"
        "In the first table, real requests have filled the store. One in 50 failed at no cost, one "
        "in 100 is paused, and the rest have random costs. Each user has 10 runs, and one user in "
        "10 has an account. In the second table, half of a run's steps are model calls, the others "
        "each return 550 characters, and the run ends by pausing. A *first view* is the one load "
        "in each round of a run that the server has not read yet."
    )


def measure(plan: Plan) -> Section:
    sizes = _sizes(plan)
    by_runs: _Times = {}
    by_steps: _Times = {}
    with databases() as found, worker(_CONTESTANT) as filler:
        for name, new_store in found.items():
            for times, measured in ((by_runs, _large_store), (by_steps, _long_run)):
                pages = measured(plan, filler, new_store)
                times |= {f"{name}, {page}": samples for page, samples in pages.items()}
    tables = [
        Table(
            ["ms", f"{most // 10:,} {what}", f"{most:,} {what}", "ratio"],
            [
                [page, str(spread(few)), str(spread(many)), str(ratio(many, few))]
                for page, (few, many) in times.items()
            ],
        )
        for times, most, what in ((by_runs, sizes.runs, "runs"), (by_steps, sizes.steps, "steps"))
    ]
    notes = "" if len(found) > 1 else "PostgreSQL is not installed, so it was not measured."
    data = {"runs": by_runs, "steps": by_steps}
    return Section("The console's pages", method(plan), tables, data, notes)


def _large_store(plan: Plan, filler: Worker, new_store: NewStore) -> _Times:
    sizes, times = _sizes(plan), _Times()
    with ExitStack() as stack:
        stores = []
        for runs in (sizes.runs // 10, sizes.runs):
            url = new_store(f"runs_{runs}")
            for start in range(0, runs, _FILLED_IN_ONE_JOB):
                plan.progress(f"filling a store, {start:,} of {runs:,} runs")
                stop = min(runs, start + _FILLED_IN_ONE_JOB)
                filler.run("fill", url=url, start=start, stop=stop, users=runs // 10)
            early, late = (
                quote(datetime.fromtimestamp(moment, UTC).isoformat())
                for at in (runs // 10, runs - runs // 10)
                for moment in [filler.run("time_of", url=url, run_id=f"run-{at}")]
            )
            pages = {
                "waiting": ("waiting", "Approve"),
                "runs": ("runs", "my order"),
                "runs, the middle page": (f"runs?before=run-{runs // 2}", "my order"),
                "runs of one user": ("runs?where=user%3Duser-2", "user-2"),
                "runs that failed": ("runs?stop_reason=model_error", "Model failed"),
                "runs that timed out (none)": ("runs?stop_reason=timeout", "No run matches"),
                "runs without a full answer": ("runs?stop_reason=incomplete", "Model failed"),
                "runs of the first tenth": (f"runs?until={early}", "my order"),
                "runs by cost": ("runs?sort=cost", "my order"),
                "by cost, of the last tenth": (f"runs?sort=cost&since={late}", "my order"),
                "by cost, those that failed": ("runs?sort=cost&stop_reason=model_error", "failed"),
                "one run": ("run?id=run-3", "on its way"),
                "accounts": ("accounts", "user-0"),
            }
            stores.append((stack.enter_context(_served(url)), pages))
        for at in plan.interleaved((0, 1), sizes.rounds, "a large store"):
            load, pages = stores[at]
            for name, page in pages.items():
                samples = [load(*page) for _ in range(sizes.loads)]
                times.setdefault(name, ([], []))[at].append(median(samples))
    return times


def _long_run(plan: Plan, filler: Worker, new_store: NewStore) -> _Times:
    sizes, times = _sizes(plan), _Times()
    lengths = sizes.steps // 10, sizes.steps
    urls = [new_store(f"steps_{steps}") for steps in lengths]
    with ExitStack() as stack:
        loads = [stack.enter_context(_served(url)) for url in urls]
        for url, load in zip(urls, loads, strict=True):
            # A first view of a run should not include compiling the templates.
            filler.run("long_run", url=url, run_id="short", steps=2)
            load("run?id=short", "Approve")
        for number, at in enumerate(plan.interleaved((0, 1), sizes.rounds, "a long run")):
            load, steps, run = loads[at], lengths[at], f"id=long-{number}"
            filler.run("long_run", url=urls[at], run_id=f"long-{number}", steps=steps)
            found = {"one run, first view": load(f"run?{run}", "Approve")}
            for name, page in {
                "one run": (f"run?{run}", "Approve"),
                "one run, its first steps": (f"run?{run}&steps=0&messages=0", "Page 0."),
                "waiting": ("waiting", f"long-{number}"),
                "the transcript": (f"transcript?{run}", "bicycles"),
                "the last prompt": (f"prompt?{run}&number={steps // 2}", "bicycles"),
            }.items():
                found[name] = median(load(*page) for _ in range(sizes.loads))
            for name, sample in found.items():
                times.setdefault(name, ([], []))[at].append(sample)
    return times


@contextmanager
def _served(url: str) -> Iterator[_Load]:
    command = [sys.executable, "-m", "hercules_trio", "serve", "--http", "0", "--store", url]
    variables = environment() | {"CONSOLE_KEY": _KEY}
    with started(command, variables, {"hercules.toml": _CONFIGURATION}) as (process, log):
        give_up_at = time.monotonic() + 60
        while not (port := re.search(r"listening on \S+:(\d+)\n", log.read_text())):
            if has_exited(process.pid) or time.monotonic() > give_up_at:
                raise failure("the server did not start", log)
            time.sleep(0.05)
        with closing(http.client.HTTPConnection("127.0.0.1", int(port[1]), timeout=60)) as client:
            client.request("POST", "/console/sign-in", f"key={_KEY}")
            cookie = client.getresponse().headers["set-cookie"].partition(";")[0]

            def load(page: str, expected: str) -> float:
                # The server closes a connection that is idle while another store is being filled.
                client.close()
                start = time.perf_counter()
                client.request("GET", f"/console/{page}", headers={"cookie": cookie})
                reply = client.getresponse()
                body, milliseconds = reply.read(), (time.perf_counter() - start) * 1000
                if reply.status != 200 or expected.encode() not in body:
                    raise BenchmarkError(f"{page} gave {reply.status}, without {expected!r}")
                return milliseconds

            yield load
