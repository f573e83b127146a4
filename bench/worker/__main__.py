"""`python -m bench.worker MODULE` runs jobs for one module of `bench.contestants`.

Each input line is JSON with a job's name and arguments, and each output line is a reply. A job is a
function of the contestant's module or, failing that, of one of the shared modules here.
"""

import contextlib
import functools
import importlib
import json
import os
import resource
import sys
from typing import Any

from . import durable, jobs, scripts, service, spending, storage

_SHARED = (durable, jobs, scripts, service, spending, storage)


def main() -> None:
    # Keep standard output for replies, and send anything that a runtime prints to the log.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    def send(reply: Any) -> None:
        print(json.dumps(reply), file=replies, flush=True)

    contestant = importlib.import_module(f"bench.contestants.{sys.argv[1]}")
    for line in sys.stdin:
        name, settings = json.loads(line)
        if name in ("run_hazard", "run_durable"):
            settings["send"] = send
        if hasattr(contestant, name):
            job = functools.partial(getattr(contestant, name), **settings)
        else:
            shared = next(each for each in _SHARED if hasattr(each, name))
            job = functools.partial(getattr(shared, name), contestant, **settings)
        send(contestant.LOOP.run(job))


if __name__ == "__main__":
    main()
