"""Runs llama.cpp's server in a child process, for `LocalModel`.

This module is the parent's half: it starts the worker, shows the worker's progress, and kills it
afterwards. The package `_llama_worker` is the child's half.

The parent writes one line of JSON to the worker's standard input, and the worker exits when that
pipe closes. The worker answers with lines of the form `[kind, content]`. It sends any number of
"progress" lines with text. Then it sends either "error" with text, or "ready" with the server's
address and whether the model's chat template supports tools.
"""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import IO, Any

import trio

from ..._util.errors import ConfigError, install_advice
from ..._util.lines import LineBuffer

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"

# The worker is imported as a top-level package, so that it loads nothing of `hercules_trio`.
# It keeps only the folders that are on our path too, since a workspace takes its own off that.
_BOOTSTRAP = (
    "import sys; sys.path[:] = [it for it in sys.path if it in sys.argv[2:]] + [sys.argv[1]]; "
    "from _llama_worker import main; main()"
)


@dataclass(frozen=True, slots=True)
class Endpoint:
    """A running server. `base_url` ends in `/v1`, and each start makes a new `api_key`."""

    base_url: str
    api_key: str = field(repr=False)
    template_has_tools: bool


@asynccontextmanager
async def serve(
    name: str = DEFAULT_MODEL, *, context_tokens: int = 8192, threads: int | None = None
) -> AsyncIterator[Endpoint]:
    """Serve a model on 127.0.0.1 for the length of the block, fetching it first if need be.

    `name` is the path of a GGUF file, `owner/repo` or `owner/repo:FILE_OR_QUANT`. Any failure
    to start is a `ConfigError`. Cancellation at any point kills the worker at once and leaves
    the cache valid. No nursery surrounds the block, so its exceptions come out unwrapped.
    """
    for setting, value in (("context_tokens", context_tokens), ("threads", threads)):
        if value is not None and not 0 < value < 2**30:
            raise ConfigError(f"{setting} must be a positive number below 2**30, not {value}")
    api_key = secrets.token_urlsafe(32)
    request = {
        "name": name,
        "context_tokens": context_tokens,
        "threads": threads,
        "api_key": api_key,
        "terminal": sys.stderr is not None and sys.stderr.isatty(),
        "install_advice": install_advice("local"),
    }
    # The log is a file, because a pipe would need a task to drain it. The worker stops logging once
    # the server is up.
    with tempfile.TemporaryFile() as log:
        worker = await _spawn(log)
        assert worker.stdin is not None and worker.stdout is not None
        try:
            with suppress(trio.BrokenResourceError):
                await worker.stdin.send_all(json.dumps(request).encode() + b"\n")
            endpoint = await _await_endpoint(worker.stdout, api_key)
            if endpoint is None:
                status = await worker.wait()
                raise ConfigError(
                    f"the local model {name!r} did not start (exit status {status}): "
                    + _log_summary(log)
                )
            yield endpoint
        finally:
            worker.kill()
            with trio.CancelScope(shield=True):
                await worker.stdin.aclose()
                await worker.stdout.aclose()
                await worker.wait()


async def _spawn(log: IO[bytes]) -> trio.Process:
    """Start the worker, so that Ctrl-C does not reach it and the working folder is not imported."""
    detached: dict[str, Any]
    if sys.platform == "win32":
        detached = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    else:
        detached = {"start_new_session": True}
    try:
        return await trio.lowlevel.open_process(
            [
                sys.executable,
                "-P",
                "-c",
                _BOOTSTRAP,
                os.path.dirname(__file__),
                *map(str, sys.path),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=_environment(),
            **detached,
        )
    except OSError as error:
        raise ConfigError(f"cannot start the local model's process: {error}") from error


def _environment() -> dict[str, str]:
    # `-P` keeps the working folder off the path, but "." or a stray ":" here would put it back.
    here = os.path.realpath(".")
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return {
        "HF_HUB_DISABLE_TELEMETRY": "1",
        # By default, idle OpenMP threads spin for a long time and starve the thread that they wait
        # for.
        "GOMP_SPINCOUNT": "1000",
        **os.environ,
        "PYTHONPATH": os.pathsep.join(e for e in entries if os.path.realpath(e) != here),
    }


async def _await_endpoint(messages: trio.abc.ReceiveStream, api_key: str) -> Endpoint | None:
    """Show the worker's progress until the server listens. Return `None` if the worker died."""
    buffer = LineBuffer()
    mid_line = False
    try:
        async for chunk in messages:
            for line in buffer.feed(bytes(chunk)):
                try:
                    kind, content = json.loads(line)
                except (ValueError, TypeError):
                    continue  # Start-up hooks, such as sitecustomize, may print.
                if kind == "ready":
                    address, has_tools = content
                    return Endpoint(f"{address}/v1", api_key, has_tools)
                if kind == "error":
                    raise ConfigError(content)
                mid_line = not content.endswith("\n")
                _show(content)
        return None
    finally:
        if mid_line:
            _show("\n")


def _show(text: str) -> None:
    if sys.stderr is not None:
        with suppress(OSError, ValueError):
            print(text, end="", file=sys.stderr, flush=True)


def _log_summary(log: IO[bytes]) -> str:
    """Summarise the log on one line: its first errors, which name the cause, or else its end."""
    log.seek(max(0, log.seek(0, os.SEEK_END) - 16_384))
    lines = [" ".join(line.split()) for line in log.read().decode(errors="replace").splitlines()]
    errors = [line.partition(" E ")[2] for line in lines if " E " in line]
    return "; ".join(filter(None, errors[:2] or lines[-3:]))[:600] or "it logged nothing"
