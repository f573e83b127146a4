"""The job that starts or resumes a saved run, for the trials in `bench.recovery`.

The run's only tool, `pay`, records each call in a file, so that calls can be counted across
crashes.
"""

import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple

from .hazards import FAULT_SECONDS, caught
from .loops import Loop

Trial = Literal["limit", "effect", "approval", "script"]
Pay = Callable[[int], Awaitable[str]]

RUN_ID = "the-run"
RECEIPT = "Paid."


class Durable(NamedTuple):
    """A contestant's agent that saves its runs. Processes share nothing but the saved files."""

    start: Callable[[str], Awaitable[object]]
    # Resumes the saved run, and approves any pending tool calls.
    resume: Callable[[], Awaitable[object]]


class PaymentLog(NamedTuple):
    """The tool's side effects, as files that every process can see."""

    folder: Path

    def payments(self) -> list[int]:
        record = self.folder / "payments"
        return [int(line) for line in record.read_text().split()] if record.exists() else []

    def hold(self, number: int) -> Path:
        """While this file exists, the tool does not return from making that payment."""
        return self.folder / f"hold-{number}"

    def record(self, number: int) -> None:
        with (self.folder / "payments").open("a") as file:
            file.write(f"{number}\n")

    def tool(self, loop: Loop) -> Pay:
        async def pay(number: int) -> str:
            """Pay an invoice."""
            self.record(number)
            end = time.monotonic() + FAULT_SECONDS
            while self.hold(number).exists() and time.monotonic() < end:
                await loop.sleep(0.01)
            return RECEIPT

        return pay


async def run_durable(
    contestant: ModuleType,
    trial: Trial,
    folder: str,
    url: str,
    prompt: str | None,
    send: Callable[[Any], None],
) -> str | None:
    """Start the run, or resume it if there is no prompt. Return the error it raised, if any."""
    pay = PaymentLog(Path(folder)).tool(contestant.LOOP)
    async with contestant.durable(trial, Path(folder), url, pay) as run:
        send("started")
        outcome = await caught(run.start(prompt) if prompt else run.resume())
    return repr(outcome) if isinstance(outcome, Exception) else None
