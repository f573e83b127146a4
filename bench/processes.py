"""Starts and stops the contestants' processes, and sends jobs to them.

This is the parent's end of the JSON-lines protocol. `bench.worker` is the child's end.
"""

import contextlib
import json
import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .roster import ROOT, BenchmarkError, Contestant

_JOB_SECONDS = 180
_INHERITED = ("PATH", "HOME", "LANG", "LC_ALL", "LD_LIBRARY_PATH")
_NO_REPORTING = {
    "DO_NOT_TRACK": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "AGNO_TELEMETRY": "false",
    "LANGSMITH_TRACING": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def environment(source: Path | None = None) -> dict[str, str]:
    """A minimal environment, without the user's API keys, proxies or tracing settings."""
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    path = os.pathsep.join(str(folder) for folder in (source, ROOT) if folder)
    return inherited | _NO_REPORTING | {"PYTHONPATH": path}


class Worker:
    """A handle on one contestant's process."""

    def __init__(self, name: str, process: subprocess.Popen[bytes], log: Path) -> None:
        assert process.stdin is not None and process.stdout is not None
        self._name, self._log, self._pid = name, log, process.pid
        self._input, self._output = process.stdin, process.stdout
        self._received = b""

    def run(self, job: str, **settings: Any) -> Any:
        """Start a job and return its first reply."""
        self.start(job, **settings)
        return self.reply_to(job)

    def start(self, job: str, **settings: Any) -> None:
        with contextlib.suppress(BrokenPipeError):  # `reply` reports the exit, with the log.
            self._input.write(json.dumps([job, settings]).encode() + b"\n")

    def reply_to(self, job: str) -> Any:
        """Return the job's next reply, or raise `BenchmarkError` if none comes in time."""
        try:
            return self.reply(_JOB_SECONDS)
        except TimeoutError:
            raise self.failure(f"did not finish {job} in {_JOB_SECONDS} s") from None

    def reply(self, seconds: float) -> Any:
        while b"\n" not in self._received:
            if not select.select([self._output], [], [], seconds)[0]:
                raise TimeoutError
            if not (data := self._output.read(2**16)):
                raise self.failure("failed")
            self._received += data
        line, _, self._received = self._received.partition(b"\n")
        return json.loads(line)

    def has_replied(self) -> bool:
        """Whether a reply is waiting, or the process has ended."""
        return bool(self._received or select.select([self._output], [], [], 0)[0])

    def kill(self) -> None:
        """Send SIGKILL and wait until the process is dead."""
        os.kill(self._pid, signal.SIGKILL)
        os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOWAIT)

    def finish(self) -> None:
        """Close the process's input and wait for a normal exit."""
        self._input.close()
        end = time.monotonic() + _JOB_SECONDS
        while not has_exited(self._pid):
            if time.monotonic() > end:
                raise self.failure(f"did not exit in {_JOB_SECONDS} s")
            time.sleep(0.01)

    def failure(self, what: str) -> BenchmarkError:
        return failure(f"{self._name} {what}", self._log)


def has_exited(pid: int) -> bool:
    """This does not reap the process, so its id stays in use."""
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT | os.WNOHANG) is not None


def failure(what: str, log: Path) -> BenchmarkError:
    tail = "\n".join(log.read_text(errors="replace").splitlines()[-25:])
    return BenchmarkError(f"{what}. The end of its log:\n{tail}")


@contextlib.contextmanager
def started(
    command: list[str], variables: Mapping[str, str], files: Mapping[str, str] | None = None
) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
    """Run a command in a temporary folder that has `files`. Yield it and its log of errors."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name, text in (files or {}).items():
            Path(folder, name).write_text(text)
        log = Path(folder, "log")
        with (
            log.open("wb") as errors,
            subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                cwd=folder,
                env={**variables, "TMPDIR": folder},
                start_new_session=True,
            ) as process,
        ):
            try:
                yield process, log
            finally:
                # The process has not been reaped yet, so its id cannot have been reused.
                os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def worker(contestant: Contestant) -> Iterator[Worker]:
    command = [contestant.python, "-m", "bench.worker", contestant.module]
    with started(command, environment(contestant.source)) as (process, log):
        yield Worker(contestant.name, process, log)


@contextlib.contextmanager
def workers(contestants: list[Contestant]) -> Iterator[dict[str, Worker]]:
    with contextlib.ExitStack() as stack:
        yield {each.name: stack.enter_context(worker(each)) for each in contestants}
