"""The child process that fetches, converts and serves a local model. `main` is its entry point.

The parent package describes the protocol between the two processes. The worker is imported as a
top-level package so that it starts quickly: its imports are relative and never reach
`hercules_trio`, and large libraries are imported only where they are needed. It may be killed at
any moment, so nothing in it relies on clean-up code running.
"""

import http.client
import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from .files import Unusable, cached_model, parse_name

# With two slots, one long answer does not hold up every other request. Each slot takes the memory
# of a whole context, because slots that shared a context would all fail when it filled.
_SLOTS = 2
_LOG_SECONDS = 0.5


class _Parent:
    """The only writer to the parent's pipe. All other output, including C's, goes to the log."""

    def __init__(self) -> None:
        self._pipe = os.fdopen(os.dup(1), "w", encoding="ascii")
        os.dup2(2, 1)
        # End any partial line that a start-up hook has printed.
        self._pipe.write("\n")

    def send(self, kind: str, content: object) -> None:
        self._pipe.write(json.dumps([kind, content]) + "\n")
        self._pipe.flush()

    def show(self, text: str) -> None:
        if text:
            self.send("progress", text)


def main() -> NoReturn:
    parent = _Parent()
    request = json.loads(sys.stdin.buffer.readline())
    watcher = threading.Thread(target=_exit_with_parent, daemon=True)
    watcher.start()
    name = request["name"]
    try:
        path = _locate(name, parent, request["terminal"], request["install_advice"])
        with _run_server(
            path, request["context_tokens"], request["threads"], request["api_key"]
        ) as address:
            has_tools = _template_has_tools(address, request["api_key"])
            _stop_logging()
            parent.send("ready", [address, has_tools])
            watcher.join()
    except Unusable as error:
        parent.send("error", " ".join(str(error).splitlines()))
    except OSError as error:
        parent.send("error", f"cannot prepare the local model {name!r}: {error}")
    except Exception as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        # llama.cpp logs the real cause from a thread of its own, and offers no way to flush it.
        time.sleep(_LOG_SECONDS)
    os._exit(1)


def _locate(name: str, parent: _Parent, terminal: bool, install_advice: str) -> Path:
    """Return the path of the model's GGUF file, downloading the model if it is not cached."""
    source = parse_name(name)
    _require(["xllamacpp"], install_advice)
    if isinstance(source, Path):
        return source
    _require(["filelock", "gguf", "huggingface_hub", "platformdirs"], install_advice)

    def fetch(scratch: Path, output: Path) -> None:
        from . import hub  # Slow to import, and a cached model needs none of it.

        hub.fetch(source, scratch, output, parent.show, terminal=terminal)

    return cached_model(source, fetch, parent.show)


def _require(modules: list[str], install_advice: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise Unusable(
            f"the local model needs {', '.join(missing)}, from the extra `local`: {install_advice}"
        )


@contextmanager
def _run_server(
    path: Path, context_tokens: int, threads: int | None, api_key: str
) -> Iterator[str]:
    """Load the model, start llama.cpp's HTTP server, and yield its address."""
    import xllamacpp

    params = xllamacpp.CommonParams()
    params.model.path = str(path)
    params.model_alias = {path.stem}
    params.hostnames = ["127.0.0.1"]
    params.port = 0  # The system picks the port as it binds, so no other program can take it first.
    params.api_keys = [api_key]
    params.ui = False
    params.use_jinja = True
    params.n_parallel = _SLOTS
    params.n_ctx = context_tokens * _SLOTS
    params.cache_ram_mib = 512  # For the prompts of idle conversations; the default is 8 GiB.
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = threads or _default_threads()
    server = xllamacpp.Server(params)
    yield server.listening_address


def _template_has_tools(address: str, api_key: str) -> bool:
    """Ask the server whether the model's chat template can list tools and write tool calls."""
    connection = http.client.HTTPConnection(address.removeprefix("http://"))
    with closing(connection):
        connection.request("GET", "/props", headers={"Authorization": f"Bearer {api_key}"})
        capabilities = json.load(connection.getresponse()).get("chat_template_caps", {})
    return bool(capabilities.get("supports_tools") and capabilities.get("supports_tool_calls"))


def _default_threads() -> int:
    """Use half of the available cores, but from two to eight.

    The threads work in lockstep, so a thread that loses its core stalls all the others. A single
    thread, however, takes 1.5 times as long as two on an idle machine.
    """
    cores = os.cpu_count() or 1
    if affinity := getattr(os, "sched_getaffinity", None):
        cores = len(affinity(0))
    with suppress(OSError, ValueError):  # No container, or one whose quota is "max".
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, int(quota) // int(period))
    return max(1, min(cores, max(2, cores // 2), 8))


def _exit_with_parent() -> NoReturn:
    """Exit when standard input closes, which the system ensures however the parent dies."""
    while os.read(0, 1024):
        pass
    os._exit(0)


def _stop_logging() -> None:
    """Only the log of the start-up is ever read, and the file would grow with each request."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
