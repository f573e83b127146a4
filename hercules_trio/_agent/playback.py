"""Gives a replay what its saved run got from outside: observations, and sent messages.

The tool step validates and counts each call as usual, but has `RecordedRun` end the step in place
of the tool. An observation is not cut or put through the hooks, because that was done when it was
recorded.
"""

import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from .._limits.budget import ConcurrencySlot
from .._run.context import RunContext
from .._run.journal import AccountHold
from .._run.records import MessageArrived, WorkBegan, WorkEnded, WorkResumed
from .._tool.tool import Tool
from .._types.account import Account
from .._types.messages import NOT_RUN, AssistantMessage, ToolCall, ToolMessage
from .._types.result import Outcome, Result
from .._util.json_shape import sorted_json
from .._util.pacing import paced
from .._util.secrets import redact
from .saved_request import SavedRequest, calls_in

NOT_RECORDED = "error: this call was not recorded, and no tool runs in a replay"
# A transcript has the arguments that an approver gave only in this line of the observation.
_CORRECTION = re.compile(r"\[The approver changed the arguments to (\{.*\})\.\]\n")

HoldIn = Callable[[tuple[Account, ...], ConcurrencySlot], AccountHold]


class CallChanges(NamedTuple):
    """How the calls of a replay differ from those of its saved run."""

    same: list[ToolCall]
    missing: list[ToolCall]
    new: list[ToolCall]
    # Whether some call now comes before another that used to be in an earlier reply.
    is_reordered: bool


class RecordedRun:
    """The `Playback` of one replay. That protocol documents most of the methods."""

    def __init__(self, saved: SavedRequest) -> None:
        self.calls = calls_in(saved.rest)
        # This is set if the replay has accounts.
        self.hold_in_store: HoldIn | None = None
        self._sent = deque(saved.sent_messages())
        self._start = len(saved.history)
        # For each tool that has been called, the indexes in `calls` by their arguments.
        self._indexes: dict[str, dict[bytes, list[int]]] = {}
        # The ids of the replay's calls, by the indexes of the recorded calls that they have taken.
        self._taken: dict[int, str] = {}
        self._observations: dict[str, ToolMessage] = {}

    async def admit(self, call: ToolCall, tool: Tool) -> str | None:
        if tool.name not in self._indexes:
            self._indexes[tool.name] = await self._index(tool)
        index = self._indexes[tool.name]
        keys = await _keys(tool, call.arguments)
        if found := sorted({number for key in keys for number in index.get(key, ())}):
            # Equal calls get their observations in order, and any further ones get the last.
            number = next((it for it in found if it not in self._taken), found[-1])
            self._taken.setdefault(number, call.id)
            observation = self.calls[number].observation
        elif (corrected := await self._as_corrected(tool, keys)) is not None:
            observation = corrected
        else:
            return None
        if observation.status == "not_run":
            return redact(observation.content) or NOT_RUN
        self._observations[call.id] = observation
        return None

    async def play(self, run: RunContext, call: ToolCall, start: WorkBegan | WorkResumed) -> None:
        unknown = ToolMessage(NOT_RECORDED, call.id, call.name, is_error=True)
        seen = self._observations.pop(call.id, unknown)
        outcome: Outcome = "error" if seen.is_error else "ok"
        ended = WorkEnded(
            time=run.journal.time(),
            step=start.step,
            # This outcome settles the call, and marks it as interrupted.
            outcome="timeout" if seen.status == "interrupted" else outcome,
            output=redact(seen.content),
            failed=seen.is_error,
            attachments=seen.attachments,
        )
        run.commit(ended)

    def send_messages(self, run: RunContext) -> None:
        """A message comes after as many replies as it did before, or sooner if the model ends."""
        state = run.state
        if not self._sent or state.unread or state.stage not in ("observe", "judge"):
            return
        replies = sum(isinstance(it, AssistantMessage) for it in state.messages[self._start :])
        first = self._sent[0]
        is_answer = state.stage == "judge" and not state.round and state.unparsed is None
        is_due = replies >= first.replies and not first.follows_an_answer
        while (is_answer or is_due) and self._sent and self._sent[0].replies == first.replies:
            message = self._sent.popleft().message
            run.commit(MessageArrived(message.content, message.attachments, is_from_inbox=False))

    def hold_in(self, accounts: tuple[Account, ...], slot: ConcurrencySlot) -> AccountHold:
        assert self.hold_in_store is not None
        return self.hold_in_store(accounts, slot)

    def changes(self, replayed: Result[Any]) -> CallChanges:
        """Compare the calls, once the replay has ended."""
        numbers = {call_id: number for number, call_id in self._taken.items()}
        # A call that was invalid or over a limit never reached `admit`, and is compared as written.
        left: dict[bytes, deque[int]] = {}
        for number, (call, _, _) in enumerate(self.calls):
            if number not in self._taken:
                left.setdefault(_key([call.name, call.arguments]), deque()).append(number)
        same, new, order = [], [], []
        for call, _, reply in calls_in(replayed.messages[self._start :]):
            if call.id not in numbers and (equal := left.get(_key([call.name, call.arguments]))):
                numbers[call.id] = equal.popleft()
            if call.id in numbers:
                same.append(call)
                order.append((reply, self.calls[numbers[call.id]].reply))
            else:
                new.append(call)
        missing = [self.calls[it].call for it in sorted(it for of in left.values() for it in of)]
        earlier = [reply for _, reply in sorted(order)]
        return CallChanges(same, missing, new, is_reordered=earlier != sorted(earlier))

    async def _index(self, tool: Tool) -> dict[bytes, list[int]]:
        index: dict[bytes, list[int]] = {}
        for number, (call, _, _) in enumerate(self.calls):
            if call.name == tool.name and call.error is None:
                for key in await _keys(tool, call.arguments):
                    index.setdefault(key, []).append(number)
        return index

    async def _as_corrected(self, tool: Tool, keys: set[bytes]) -> ToolMessage | None:
        """The observation of a call that an approver changed into the one with these `keys`."""
        for call, observation, _ in self.calls:
            if call.name == tool.name and (line := _CORRECTION.match(observation.content)):
                with suppress(msgspec.DecodeError, RecursionError):
                    if keys & await _keys(tool, msgspec.json.decode(line[1])):
                        return replace(observation, content=observation.content[line.end() :])
        return None


async def _keys(tool: Tool, arguments: dict[str, Any]) -> set[bytes]:
    """The arguments as they were written, and as the tool would get them, with its defaults.

    The second alone would not do, because a default may be generated, as a timestamp is.
    """
    keys = {_key(arguments)}
    # The tool may have changed, so that it refuses arguments which it once took.
    with suppress(Exception):
        keys.add(_key(tool.bound_as_json(await paced(tool.bind, arguments), arguments)))
    return keys


def _key(value: Any) -> bytes:
    return sorted_json(_with_whole_numbers(msgspec.to_builtins(value)))


def _with_whole_numbers(value: Any) -> Any:
    """In JSON, 7.0 is the same number as 7."""
    if isinstance(value, dict):
        return {str(name): _with_whole_numbers(it) for name, it in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_with_whole_numbers, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
