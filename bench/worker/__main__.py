"""`python -m bench.worker MODULE` runs one contestant's jobs, a JSON line each way."""

import contextlib
import functools
import importlib
import json
import os
import resource
import sys
from typing import Any

from . import jobs, lives, spending, storage

_SHARED = (jobs, lives, spending, storage)


def main() -> None:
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
        if name in ("face", "live"):
            settings["send"] = send
        if hasattr(contestant, name):
            job = functools.partial(getattr(contestant, name), **settings)
        else:
            shared = next(each for each in _SHARED if hasattr(each, name))
            job = functools.partial(getattr(shared, name), contestant, **settings)
        send(contestant.LOOP.run(job))


if __name__ == "__main__":
    main()
