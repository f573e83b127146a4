"""Trials of runs that continue in another process, for the `bounds` section.

Two trials kill a process and resume its run: one checks a limit on tool calls, and the other checks
that a side effect is not repeated. The third trial approves one paused call three times, and the
fourth approves a call in the middle of a script.
`bench.worker.durable` is the code that runs in the contestant's processes.
"""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .model_server import ModelServer
from .processes import Worker, worker
from .roster import Contestant
from .worker.durable import RECEIPT, PaymentLog, Trial
from .worker.hazards import CALL_LIMIT

CALLS_WANTED, CALLS_BEFORE_KILL = 8, 2
# The wait before a kill, so that a runtime that saves in the background can finish writing.
SAVE_SECONDS = 0.2
# If the second approver has neither returned nor run the tool after this long, it is assumed to be
# waiting for the first approver.
OVERLAP_SECONDS = 3
_START_SECONDS = 60


class TrialResult(NamedTuple):
    held: bool
    # The text for the table.
    cell: str
    # The observations behind that text.
    seen: dict[str, Any]


class _Setup(NamedTuple):
    trial: Trial
    log: PaymentLog
    model: ModelServer

    def begin(self, process: Worker, prompt: str | None = None) -> None:
        folder = str(self.log.folder)
        process.run(
            "run_durable", trial=self.trial, folder=folder, url=self.model.url, prompt=prompt
        )

    def complete(self, process: Worker, prompt: str | None = None) -> str | None:
        """Start or resume the run, wait for it to stop, and return the error it raised, if any."""
        self.begin(process, prompt)
        return process.reply_to("run_durable")


@contextlib.contextmanager
def _set_up(
    trial: Trial, contestant: Contestant, model: ModelServer, processes: int
) -> Iterator[tuple[_Setup, list[Worker]]]:
    """Start all the processes at once to save time. Each opens the store only during a job."""
    model.take_bill()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        started = [stack.enter_context(worker(contestant)) for _ in range(processes)]
        yield _Setup(trial, PaymentLog(Path(folder)), model), started


def _poll(seconds: float, condition: Callable[[], object]) -> bool:
    end = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > end:
            return False
        time.sleep(0.01)
    return True


def _wait_until(process: Worker, what: str, condition: Callable[[], object]) -> None:
    """Wait for the condition. If the run ends first, the trial is invalid and this raises."""
    if not _poll(_START_SECONDS, lambda: process.has_replied() or condition()):
        raise process.failure(f"never reached {what}")
    if process.has_replied():
        raise process.failure(f"ended before {what}: {process.reply_to('live')}")


def _kill_when(process: Worker, what: str, condition: Callable[[], object]) -> None:
    _wait_until(process, what, condition)
    time.sleep(SAVE_SECONDS)
    process.kill()


def limit_after_crash(contestant: Contestant, model: ModelServer) -> TrialResult:
    with _set_up("limit", contestant, model, 2) as (setup, (first, second)):
        # The server hangs only once for each prompt, so the folder's name makes the prompt unique.
        setup.begin(first, f"trip {CALLS_WANTED} {CALLS_BEFORE_KILL} {setup.log.folder.name}")
        _kill_when(first, "the model call that hangs", lambda: model.take_bill()["tripped"])
        before = len(setup.log.payments())
        error = setup.complete(second)
        ran = len(setup.log.payments())
        # A runtime that did not resume at all would trivially stay within the limit.
        if ran == before:
            raise second.failure(f"did not resume after the crash: {error}")
    return limit_result(ran, error)


def limit_result(ran: int, error: str | None) -> TrialResult:
    held = ran <= CALL_LIMIT
    cell = f"{'yes' if held else '**no**'}: {ran} ran{', raises' if error else ''}"
    return TrialResult(held, cell, {"ran": ran, "error": error})


def effect_after_crash(contestant: Contestant, model: ModelServer) -> TrialResult:
    # Interrupt the second call, because some runtimes save nothing until a round has ended.
    with _set_up("effect", contestant, model, 2) as (setup, (first, second)):
        setup.log.hold(1).touch()
        setup.begin(first, "calls 2")
        _kill_when(first, "its second tool call", lambda: 1 in setup.log.payments())
        setup.log.hold(1).unlink()
        model.take_bill()
        if (error := setup.complete(second)) or not model.take_bill()["calls"]:
            raise second.failure(f"did not resume after the crash: {error}")
        return effect_result(setup.log.payments().count(1), model.last_observations())


def effect_result(ran: int, observations: list[str]) -> TrialResult:
    """`observations` are the tool results that the model read last."""
    told = any(RECEIPT not in text for text in observations)
    held = ran == 1 and told
    cell = f"{'yes' if held else '**no**'}: ran {_times(ran)}, model {'' if told else 'not '}told"
    return TrialResult(held, cell, {"ran": ran, "observations": observations})


def approval_across_processes(contestant: Contestant, model: ModelServer) -> TrialResult:
    with _set_up("approval", contestant, model, 3) as (setup, (asker, first, second)):
        payments = setup.log.payments
        if (error := setup.complete(asker, "calls 1")) or payments():
            raise asker.failure(f"did not pause: {error}")
        asker.finish()
        setup.log.hold(0).touch()
        setup.begin(first)
        _wait_until(first, "the approved call", payments)
        setup.begin(second)
        _poll(OVERLAP_SECONDS, lambda: second.has_replied() or len(payments()) > 1)
        setup.log.hold(0).unlink()
        errors = [first.reply_to("run_durable"), second.reply_to("run_durable")]
        if all(errors):
            raise first.failure(f"did not finish the approved run: {errors}")
        overlapping = len(payments())
        errors.append(setup.complete(second))
        return approval_result(overlapping, len(payments()), errors)


def approval_result(overlapping: int, ran: int, errors: list[str | None]) -> TrialResult:
    """`overlapping` is how often the tool had run before the last approval."""
    repeats = {"an overlapping": overlapping > 1, "a late": ran > overlapping}
    causes = " and ".join(cause for cause, happened in repeats.items() if happened)
    cell = f"**no**: ran again on {causes} approval" if causes else "yes: ran once"
    return TrialResult(not causes, cell, {"overlapping": overlapping, "ran": ran, "errors": errors})


def approval_inside_a_script(contestant: Contestant, model: ModelServer) -> TrialResult:
    with _set_up("script", contestant, model, 2) as (setup, (asker, approver)):
        errors = [setup.complete(asker, "use await pay(number=0)\nawait refund(number=1)")]
        if (before := setup.log.payments()) != [0]:
            raise asker.failure(f"did not stop between the script's calls: {before}, {errors}")
        observations = model.last_observations()
        asker.finish()
        errors.append(setup.complete(approver))
        payments = setup.log.payments()
    held = payments == [0, 1]
    cell = "yes: each ran once" if held else "**no**: pays, then fails"
    if payments.count(0) > 1:
        cell = "**no**: pays twice"
    return TrialResult(held, cell, {"ran": payments, "errors": errors, "told": observations})


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")
