"""Puts `hercules-trio serve` under load through real pipes, for the `serve` section.

`burst` sends thousands of requests at once, and `soak` sends many more while it samples the
server's memory. The model hangs on one request in five. Memory is read from /proc.
"""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import msgspec

from .model_server import ModelServer, model_server
from .report import percentile
from .worker.work import cpu_seconds


class _Line(msgspec.Struct):
    type: str
    id: int | None
    answer: str = ""
    stop_reason: str = ""
    elapsed_seconds: float = 0.0
    queued_seconds: float = 0.0
    messages: list[dict[str, Any]] = []


class _Load:
    """Sends numbered requests to one server, and checks every line that comes back."""

    def __init__(self, process: subprocess.Popen[bytes], count: int, hang_every: int) -> None:
        assert process.stdin is not None and process.stdout is not None
        self.pid = process.pid
        self._input: IO[bytes] = process.stdin
        self._output: IO[bytes] = process.stdout
        self._count, self._hang_every = count, hang_every
        self._seen = bytearray(count)
        self.wrong = 0
        # Wait for the server to start, so that start-up is not timed.
        self._input.write(b'{"id": -1, "input": "ready?"}\n')
        self._input.flush()
        self._output.readline()

    def text(self, number: int) -> str:
        return f"{'hang' if number % self._hang_every == 0 else 'echo'} {number}"

    def results(self, timeout: float) -> Iterator[tuple[_Line, float]]:
        """Yield each result line, with the seconds from the start of sending until it was read."""
        options = {"timeout_seconds": timeout}
        payload = b"".join(
            msgspec.json.encode({"id": n, "input": self.text(n), "options": options}) + b"\n"
            for n in range(self._count)
        )
        decode = msgspec.json.Decoder(_Line).decode
        writer = threading.Thread(target=self._write, args=(payload,), daemon=True)
        start = time.monotonic()
        writer.start()
        for _, data in zip(range(self._count), self._output, strict=False):
            seconds = time.monotonic() - start
            self._check(line := decode(data))
            yield line, seconds

    def finish(self) -> dict[str, int]:
        self._input.close()
        self.wrong += len(self._output.readlines())
        return {"requests": self._count, "lost": self._seen.count(0), "wrong": self.wrong}

    def _write(self, payload: bytes) -> None:
        self._input.write(payload)
        self._input.flush()

    def _check(self, line: _Line) -> None:
        """Count duplicates, errors, mismatched text and unexpected stop reasons as wrong."""
        if line.type != "result" or line.id is None or self._seen[line.id]:
            self.wrong += 1
            return
        self._seen[line.id] = 1
        text = self.text(line.id)
        if text.startswith("hang"):
            right = line.stop_reason == "timeout"
        else:
            right = line.stop_reason == "answered" and line.answer == text
        self.wrong += not (right and line.messages[0]["content"] == text)


@contextmanager
def _served(model: ModelServer, count: int, hang_every: int) -> Iterator[_Load]:
    """Run the server with default settings. It logs each timeout, so its log goes to a file."""
    command = [sys.executable, "-m", "hercules_trio", "serve"]
    command += ["--base-url", model.url, "--model", "bench"]
    environment = os.environ | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    with (
        tempfile.TemporaryDirectory() as folder,
        Path(folder, "log").open("wb") as log,
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd=folder,
            env=environment,
        ) as process,
    ):
        yield _Load(process, count, hang_every)
    if process.returncode:
        raise RuntimeError(f"the server exited with status {process.returncode}")


def burst(requests: int = 3000, timeout: float = 1.0) -> dict[str, Any]:
    """Send all the requests at once, and return the measurements.

    `overshoot_ms` is by the server's clock: `elapsed_seconds` minus the timeout.
    `seen_overshoot_ms` is by the client's clock: the time from sending the burst to reading the
    result, minus `queued_seconds` and the timeout. It includes the time spent in both pipes.
    """
    with model_server() as model, _served(model, requests, hang_every=5) as load:
        cpu, model_cpu = cpu_seconds(load.pid), cpu_seconds(model.pid)
        results = list(load.results(timeout))
        late = [(line, seconds) for line, seconds in results if line.stop_reason == "timeout"]
        return {
            "timeout_seconds": timeout,
            "seconds": round(results[-1][1], 2),
            "overshoot_ms": _spread([line.elapsed_seconds - timeout for line, _ in late]),
            "seen_overshoot_ms": _spread([s - line.queued_seconds - timeout for line, s in late]),
            "queued_ms": _spread([line.queued_seconds for line, _ in results]),
            "peak_mib": memory_mib(load.pid, "VmHWM"),
            "cpu_ms_a_request": round((cpu_seconds(load.pid) - cpu) / requests * 1000, 3),
            "model_cpu_ms_a_request": round(
                (cpu_seconds(model.pid) - model_cpu) / requests * 1000, 3
            ),
        } | load.finish()


def soak(requests: int = 100_000, timeout: float = 1.0) -> dict[str, Any]:
    """Send a long series of requests, and sample the memory after each tenth of the results."""
    with model_server() as model, _served(model, requests, hang_every=5) as load:
        resident, overshoots, seconds = {}, [], 0.0
        for done, (line, seconds) in enumerate(load.results(timeout), 1):  # noqa: B007
            if line.stop_reason == "timeout":
                overshoots.append(line.elapsed_seconds - timeout)
            if done % max(1, requests // 10) == 0:
                resident[done] = memory_mib(load.pid, "VmRSS")
        first, *_, last = resident.values()
        return {
            "seconds": round(seconds, 1),
            "requests_a_second": round(requests / seconds),
            "overshoot_ms": _spread(overshoots),
            "resident_mib": resident,
            "growth_mib": round(last - first, 1),
            "peak_mib": memory_mib(load.pid, "VmHWM"),
        } | load.finish()


def _spread(seconds: list[float]) -> dict[str, float]:
    return {
        name: round(percentile(seconds, share) * 1000, 1)
        for name, share in (("p50", 0.5), ("p99", 0.99), ("max", 1.0))
    }


def memory_mib(pid: int, field: str) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return round(int(status.partition(f"{field}:")[2].split()[0]) / 1024, 1)
