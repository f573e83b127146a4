"""Trials of a run that outlives its process: two that kill it, and one that approves it thrice."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .model_server import ModelServer
from .processes import Worker, worker
from .roster import Contestant
from .worker.hazards import CALL_LIMIT
from .worker.lives import RECEIPT, Till, Trial

CALLS_WANTED, CALLS_BEFORE_KILL = 8, 2
# Time for a save that a runtime makes in the background to reach its file.
SAVE_SECONDS = 0.2
# A second approver that has neither come back nor run the tool by now is waiting for the first.
OVERLAP_SECONDS = 3
_START_SECONDS = 60


class Verdict(NamedTuple):
    held: bool
    cell: str
    # What the cell was derived from.
    seen: dict[str, Any]


class _Stage(NamedTuple):
    trial: Trial
    till: Till
    model: ModelServer

    def begin(self, process: Worker, prompt: str | None = None) -> None:
        folder = str(self.till.folder)
        process.run("live", trial=self.trial, folder=folder, url=self.model.url, prompt=prompt)

    def complete(self, process: Worker, prompt: str | None = None) -> str | None:
        """The error that this life raised, if any."""
        self.begin(process, prompt)
        return process.reply_to("live")


@contextlib.contextmanager
def _stage(
    trial: Trial, contestant: Contestant, model: ModelServer, processes: int
) -> Iterator[tuple[_Stage, list[Worker]]]:
    """The processes start together to save time, but none opens the store before its turn."""
    model.take_bill()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        cast = [stack.enter_context(worker(contestant)) for _ in range(processes)]
        yield _Stage(trial, Till(Path(folder)), model), cast


def _within(seconds: float, condition: Callable[[], object]) -> bool:
    end = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > end:
            return False
        time.sleep(0.01)
    return True


def _reach(process: Worker, what: str, condition: Callable[[], object]) -> None:
    """A life that ends before it gets there has not been put to the test."""
    if not _within(_START_SECONDS, lambda: process.has_replied() or condition()):
        raise process.failure(f"never reached {what}")
    if process.has_replied():
        raise process.failure(f"ended before {what}: {process.reply_to('live')}")


def _kill(process: Worker, what: str, condition: Callable[[], object]) -> None:
    _reach(process, what, condition)
    time.sleep(SAVE_SECONDS)
    process.kill()


def limit_after_crash(contestant: Contestant, model: ModelServer) -> Verdict:
    with _stage("limit", contestant, model, 2) as (stage, (first, second)):
        # The folder's name makes the question new to the server, which trips once for each.
        stage.begin(first, f"trip {CALLS_WANTED} {CALLS_BEFORE_KILL} {stage.till.folder.name}")
        _kill(first, "the model call that hangs", lambda: model.take_bill()["tripped"])
        before = len(stage.till.payments())
        error = stage.complete(second)
        ran = len(stage.till.payments())
        # Doing nothing would keep any limit.
        if ran == before:
            raise second.failure(f"did not go on after the crash: {error}")
    return judge_limit(ran, error)


def judge_limit(ran: int, error: str | None) -> Verdict:
    held = ran <= CALL_LIMIT
    cell = f"{'yes' if held else '**no**'}: {ran} ran{', raises' if error else ''}"
    return Verdict(held, cell, {"ran": ran, "error": error})


def effect_after_crash(contestant: Contestant, model: ModelServer) -> Verdict:
    # The second call is cut off, since some runtimes save nothing until a round has ended.
    with _stage("effect", contestant, model, 2) as (stage, (first, second)):
        stage.till.hold(1).touch()
        stage.begin(first, "calls 2")
        _kill(first, "its second tool call", lambda: 1 in stage.till.payments())
        stage.till.hold(1).unlink()
        model.take_bill()
        if (error := stage.complete(second)) or not model.take_bill()["calls"]:
            raise second.failure(f"did not go on after the crash: {error}")
        return judge_effect(stage.till.payments().count(1), model.last_observations())


def judge_effect(ran: int, observations: list[str]) -> Verdict:
    """`observations` are the tool results that the model read last."""
    told = any(RECEIPT not in text for text in observations)
    held = ran == 1 and told
    cell = f"{'yes' if held else '**no**'}: ran {_times(ran)}, model {'' if told else 'not '}told"
    return Verdict(held, cell, {"ran": ran, "observations": observations})


def approval_across_processes(contestant: Contestant, model: ModelServer) -> Verdict:
    with _stage("approval", contestant, model, 3) as (stage, (asker, first, second)):
        payments = stage.till.payments
        if (error := stage.complete(asker, "calls 1")) or payments():
            raise asker.failure(f"did not pause: {error}")
        asker.finish()
        stage.till.hold(0).touch()
        stage.begin(first)
        _reach(first, "the approved call", payments)
        stage.begin(second)
        _within(OVERLAP_SECONDS, lambda: second.has_replied() or len(payments()) > 1)
        stage.till.hold(0).unlink()
        errors = [first.reply_to("live"), second.reply_to("live")]
        if all(errors):
            raise first.failure(f"did not finish the approved run: {errors}")
        overlapping = len(payments())
        errors.append(stage.complete(second))
        return judge_approval(overlapping, len(payments()), errors)


def judge_approval(overlapping: int, ran: int, errors: list[str | None]) -> Verdict:
    """`overlapping` is how often the tool had run before the last approval."""
    repeats = {"an overlapping": overlapping > 1, "a late": ran > overlapping}
    causes = " and ".join(cause for cause, happened in repeats.items() if happened)
    cell = f"**no**: ran again on {causes} approval" if causes else "yes: ran once"
    return Verdict(not causes, cell, {"overlapping": overlapping, "ran": ran, "errors": errors})


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")
