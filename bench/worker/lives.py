"""The job of a run that outlives its process: one life of it, with a tool that leaves a mark."""

import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple

from .hazards import FAULT_SECONDS, caught
from .loops import Loop

Trial = Literal["limit", "effect", "approval"]
Pay = Callable[[int], Awaitable[str]]

RUN_ID = "the-run"
RECEIPT = "Paid."


class Durable(NamedTuple):
    """An agent whose runs are saved, in a process that knows nothing else of earlier ones."""

    start: Callable[[str], Awaitable[object]]
    # Resumes the saved run, and approves whatever it waits for.
    go_on: Callable[[], Awaitable[object]]


class Till(NamedTuple):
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


async def live(
    contestant: ModuleType,
    trial: Trial,
    folder: str,
    url: str,
    prompt: str | None,
    send: Callable[[Any], None],
) -> str | None:
    """Start the run, or with no prompt go on with it. Gives the error, if one was raised."""
    pay = Till(Path(folder)).tool(contestant.LOOP)
    async with contestant.durable(trial, Path(folder), url, pay) as run:
        send("started")
        outcome = await caught(run.start(prompt) if prompt else run.go_on())
    return repr(outcome) if isinstance(outcome, Exception) else None
