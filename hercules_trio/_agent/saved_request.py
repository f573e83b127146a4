"""Takes the transcript of a `Result` apart, into what was asked and what then happened.

A transcript begins with the request's history, and has no mark where that ends. A stored run's
`Request` says where. Without one, the steps tell how many of the model's replies are the run's own.
"""

from collections.abc import Sequence
from operator import is_
from typing import Any, NamedTuple

from .._context.history import History, indexed
from .._history import valid_history
from .._run.state import Request
from .._types.messages import (
    NOT_RUN,
    AssistantMessage,
    Message,
    SystemMessage,
    ToolCall,
    ToolMessage,
    is_request,
)
from .._types.result import Result, Step
from .._util.errors import ConfigError

# The stop reasons that a reply which was cut off can lead to.
_CUT_OFF = ("max_output_tokens", "max_total_tokens", "max_cost_usd", "account_exhausted")


class RecordedCall(NamedTuple):
    call: ToolCall
    observation: ToolMessage
    # How many replies the run had had, including the one that made the call.
    reply: int


class SentMessage(NamedTuple):
    """A message that the user added while the run was going."""

    message: Message
    # How many replies came before it, and whether the last of those was meant as the answer.
    replies: int
    follows_an_answer: bool


class SavedRequest(NamedTuple):
    result: Result[Any]
    # The request as its store has it, if that is known. It has the options of `handle`.
    stored: Request | None
    history: History
    # This is `None` if the request continued its history.
    asked: Message | None
    # The messages after those.
    rest: list[Message]

    def sent_messages(self) -> list[SentMessage]:
        sent, replies, is_answer = [], 0, False
        for message in self.rest:
            if isinstance(message, AssistantMessage):
                replies, is_answer = replies + 1, not message.tool_calls
            elif is_request(message):
                sent.append(SentMessage(message, replies, is_answer))
        return sent

    def answer_of_handler(self) -> str | None:
        """What the handler of its skill answered, if it did."""
        if not _is_answered_by_skill(self.result) or not _own_steps(self.result):
            return None
        return next((it.content for it in self.rest if isinstance(it, AssistantMessage)), None)


def saved_request(result: Result[Any], stored: Request | None) -> SavedRequest:
    """Raises `ConfigError` if the result has no request, as when a hook has blocked the text."""
    # Checking a long history costs as much as sending it, and a store's is known to be valid.
    known = stored.history if stored and _begins_with(result.messages, stored.history) else []
    messages = known + valid_history(result.messages[len(known) :], start=len(known))
    if stored is not None:
        start, has_text = len(stored.history), stored.text is not None
        is_missing = stored.blocked is not None or start + has_text > len(messages)
    else:
        start = _first_reply(result, messages)
        last = next((i for i in reversed(range(start)) if not _is_aside(messages[i])), None)
        has_text = last is not None and is_request(messages[last])
        # A request that continues the model's own message adds a note to it.
        ends_with_reply = last == start - 1 and isinstance(messages[start - 1], AssistantMessage)
        is_blocked = result.stop_reason == "blocked" and not result.steps
        is_missing = last is None or ends_with_reply or is_blocked
        if last is not None and has_text:
            start = last
        while not has_text and start and _is_note(messages[start - 1]):
            start -= 1
    if is_missing:
        raise ConfigError("there is nothing to replay, since the text of the request was not kept")
    asked = messages[start] if has_text else None
    history = indexed(known or messages[:start])
    return SavedRequest(result, stored, history, asked, messages[start + has_text :])


def _begins_with(messages: list[Message], history: list[Message]) -> bool:
    return len(messages) >= len(history) and all(map(is_, messages, history))


def calls_in(messages: Sequence[Message]) -> list[RecordedCall]:
    """Pair each call in a valid transcript with its observation."""
    found, replies = [], 0
    open_calls: dict[str, ToolCall] = {}
    for message in messages:
        if isinstance(message, AssistantMessage):
            replies, open_calls = replies + 1, {call.id: call for call in message.tool_calls}
        elif isinstance(message, ToolMessage) and message.call_id in open_calls:
            found.append(RecordedCall(open_calls[message.call_id], message, replies))
    return found


def _first_reply(result: Result[Any], messages: list[Message]) -> int:
    """The index of the run's first reply, or the length of the transcript if it had none."""
    turns = [it for it in _own_steps(result) if it.kind == "model" and not it.is_summary]
    count = sum(it.outcome in ("ok", "overran") for it in turns) + _is_answered_by_skill(result)
    if count > result.usage.iterations and result.stop_reason in _CUT_OFF and result.detail:
        # The last reply began no round. If it was cut off before any text, it left no message.
        last = messages[-1] if messages else None
        is_unrun = isinstance(last, ToolMessage) and last.content == NOT_RUN
        has_calls = is_unrun and result.stop_reason != "max_output_tokens"
        count -= not (has_calls or isinstance(last, AssistantMessage))
    replies = [index for index, it in enumerate(messages) if isinstance(it, AssistantMessage)]
    if count > len(replies):
        raise ConfigError("the result cannot be replayed, since its steps and messages disagree")
    return replies[-count] if count else len(messages)


def _own_steps(result: Result[Any]) -> list[Step]:
    """The steps of the run itself, without those of the runs that are nested in it."""
    return [step for step in result.steps if step.parent == result.steps[0].parent]


def _is_answered_by_skill(result: Result[Any]) -> bool:
    has_turns = any(step.kind == "model" for step in _own_steps(result))
    return result.skill is not None and result.stop_reason == "answered" and not has_turns


def _is_note(message: Message) -> bool:
    return message.role == "user" and not is_request(message)


def _is_aside(message: Message) -> bool:
    return type(message) is SystemMessage or _is_note(message)
