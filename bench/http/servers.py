"""Starts `hercules-trio serve --http` or a peer's application, each on uvicorn."""

import contextlib
import re
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from ..contestants.hercules_serve import agent_configuration
from ..processes import environment, failure, has_exited, started
from ..roster import Contestant

# Every request has this key. Only our server checks it.
CLIENT_KEY = "hk_" + "0123456789abcdef" * 2

_KEYS = '[http.keys.bench]\nkey_env = "BENCH_KEY"\n'
_UVICORN = [
    "--http",
    "httptools",
    "--loop",
    "uvloop",
    "--no-access-log",
    "--host",
    "127.0.0.1",
    "--port",
    "0",
]
_LISTENING = re.compile(r"(?:listening|running) on http://127\.0\.0\.1:(\d+)\s")
_STARTING_SECONDS = 120


class Server(NamedTuple):
    port: int
    pid: int


@contextlib.contextmanager
def served(contestant: Contestant, model_url: str, factory: str = "") -> Iterator[Server]:
    """Run a server for the length of the block. `factory` names a function of a peer's adapter."""
    variables, files = environment(), {}
    if factory:
        app = f"bench.contestants.{contestant.module}:{factory}"
        command = [contestant.python, "-m", "uvicorn", "--factory", app, *_UVICORN]
        variables["BENCH_MODEL_URL"] = model_url
    else:
        command = [sys.executable, "-m", "hercules_trio", "serve", "--http", "0"]
        variables["BENCH_KEY"] = CLIENT_KEY
        files["hercules.toml"] = agent_configuration(model_url) + _KEYS
    with started(command, variables, files) as (process, log):
        give_up_at = time.monotonic() + _STARTING_SECONDS
        while not (found := _LISTENING.search(log.read_text(errors="replace"))):
            if has_exited(process.pid) or time.monotonic() > give_up_at:
                raise failure(f"the server of {contestant.name} did not start", log)
            time.sleep(0.02)
        yield Server(int(found[1]), process.pid)
