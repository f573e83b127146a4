"""Asks the person at the terminal about a paused run's calls.

The run is paused meanwhile, like any other, so its clock stands still and it can be left for later.
"""

import re
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import Any

import trio

from .._data.result import PendingCall, Result
from .._data.secrets import redact
from .._tool.policy import Decision, Deny
from ._console import prompt, say, say_whole
from ._pending import rows_of
from ._signals import unless_stopped
from ._terminal import can_ask, forget_typed_ahead, put_right, read_answer, size

_REFUSAL = re.compile(r"no?(?:[\s,:;.]+(.*))?", re.IGNORECASE | re.DOTALL)
# The rows of a question that are not its arguments.
_OTHER_ROWS = 7

GoOn = Callable[[Result[Any], dict[str, Decision]], Awaitable[Result[Any]]]


class Approvals:
    """`tools` names those that the agent has. An approval must not be spent on any other."""

    def __init__(self, tools: Callable[[], Collection[str]]) -> None:
        self._tools = tools
        self._always: set[str] = set()

    async def see_through(
        self, result: Result[Any], go_on: GoOn, *stops: trio.Event
    ) -> Result[Any]:
        """Ask and go on for as long as the run pauses. It stays paused if nobody answers."""
        while (pending := result.pending) and can_ask() and self._can_run(pending):
            decisions = await unless_stopped(partial(self._decide, pending), *stops)
            if decisions is None or len(decisions) < len(pending):
                say_whole("")
                return await go_on(result, decisions) if decisions else result
            result = await go_on(result, decisions)
        return result

    def _can_run(self, pending: Sequence[PendingCall]) -> bool:
        lacking = {call.name for call in pending}.difference(self._tools())
        if lacking:
            say(f"note: this agent has no tool {min(lacking)!r}, so it does not ask")
        return not lacking

    async def _decide(self, pending: Sequence[PendingCall]) -> dict[str, Decision]:
        """Ctrl-D leaves the rest undecided."""
        decisions: dict[str, Decision] = {}
        for number, call in enumerate(pending, 1):
            place = f" ({number} of {len(pending)})" if len(pending) > 1 else ""
            decision = True if call.name in self._always else await self._ask(call, place)
            if decision is None:
                break
            decisions[call.id] = decision
        return decisions

    async def _ask(self, call: PendingCall, place: str) -> Decision | None:
        columns, height = size()
        rows = rows_of(call, columns, height - _OTHER_ROWS)
        asker = "A sub-agent's call of " if call.depth else ""
        lines = ["", f"{asker}{call.name} needs approval{place}:", *rows]
        if len(rows) > height - _OTHER_ROWS:
            lines.append(f"These are {len(rows):,} rows. Scroll up to read them all.")
        put_right()
        say_whole("\n".join(lines))
        while True:
            forget_typed_ahead()
            prompt(f"y: yes, n [reason]: no, a: always\nApprove {call.name}? ")
            if (answer := await read_answer()) is None:
                return None
            if answer.lower() in ("a", "always"):
                self._always.add(call.name)
            if answer.lower() in ("y", "yes", "a", "always"):
                return True
            if refusal := _REFUSAL.fullmatch(answer):
                return Deny(redact(refusal[1])) if refusal[1] else False
