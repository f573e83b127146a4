"""Checks, saves and loads transcripts."""

from collections.abc import Iterable, Sequence

import msgspec

from .attachment import checked_attachments
from .errors import ConfigError
from .messages import (
    FORMAT_VERSIONS,
    INTERRUPTED,
    AssistantMessage,
    Message,
    ToolCall,
    ToolMessage,
    UserMessage,
    version_for,
)
from .text import decode_file, encodable

MAX_MESSAGES = 100_000
MAX_SAVED_BYTES = 256 * 2**20


class _Versioned(msgspec.Struct):
    version: int


class _Saved(_Versioned):
    messages: list[Message]


class _Waiting:
    """The calls of one turn that have no observation yet. Those may come in any order."""

    def __init__(self, calls: Sequence[ToolCall]) -> None:
        self.calls = dict(enumerate(calls))
        # Calls may share an id. The earliest is last here, and is answered first.
        self._places: dict[str, list[int]] = {}
        for place, call in reversed(self.calls.items()):
            self._places.setdefault(call.id, []).append(place)

    def answer(self, call_id: str) -> bool:
        """Tell whether such a call was waiting."""
        if not (places := self._places.get(call_id)):
            return False
        del self.calls[places.pop()]
        return True


def valid_history(history: Iterable[Message]) -> list[Message]:
    """A copy of `history` in which every call has its observation.

    A transcript that was saved as it grew can end in the middle of a round, so missing
    observations are filled in. One that answers no call is a `ConfigError`.
    """
    messages: list[Message] = []
    waiting = _Waiting(())
    for index, message in enumerate(history):
        if index >= MAX_MESSAGES:
            raise ConfigError(f"the history has more than {MAX_MESSAGES} messages")
        if isinstance(message, ToolMessage):
            if not waiting.answer(message.call_id):
                raise ConfigError(
                    f"history[{index}] answers call {message.call_id!r}, "
                    "which the assistant message before it did not leave open"
                )
        elif isinstance(message, (UserMessage, AssistantMessage)):
            if waiting.calls:
                messages += map(_interrupted, waiting.calls.values())
            if (calls := _calls_of(message, index)) or waiting.calls:
                waiting = _Waiting(calls)
        else:
            raise ConfigError(
                f"history[{index}] is a {type(message).__name__}, not a message; "
                "read JSON with load_history"
            )
        if not isinstance(message.content, str):
            raise ConfigError(
                f"the content of history[{index}] must be text, "
                f"not {type(message.content).__name__}; load_history reads a list of text parts"
            )
        content = encodable(message.content)
        if content is not message.content:
            message = msgspec.structs.replace(message, content=content)
        if message.attachments != ():
            checked = checked_attachments(message.attachments)
            message = msgspec.structs.replace(message, attachments=checked)
        messages.append(message)
    messages += map(_interrupted, waiting.calls.values())
    return messages


def _calls_of(message: Message, index: int) -> Sequence[ToolCall]:
    if not isinstance(message, AssistantMessage) or (calls := message.tool_calls) == ():
        return ()
    if not isinstance(calls, tuple | list) or not all(isinstance(c, ToolCall) for c in calls):
        raise ConfigError(f"the tool_calls of history[{index}] must be a tuple of ToolCall")
    return calls


def _interrupted(call: ToolCall) -> ToolMessage:
    return ToolMessage(INTERRUPTED, call.id, call.name, is_error=True)


def dump_history(messages: Iterable[Message]) -> bytes:
    """The versioned JSON form of a transcript."""
    listed = list(messages)
    return msgspec.json.encode(_Saved(version_for(listed), listed))


def load_history(data: bytes | str) -> list[Message]:
    """Read what `dump_history` wrote, a `Result` saved as JSON, or a bare list of messages.

    Messages may also be in OpenAI's format: as a list, or under `messages` as in a request.
    """
    if len(data) > MAX_SAVED_BYTES:
        raise ConfigError(f"a saved transcript may have at most {MAX_SAVED_BYTES >> 20} MiB")
    try:
        text = decode_file(data) if isinstance(data, bytes) else data.lstrip("\ufeff")
        return valid_history(_messages_in(text))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ConfigError(f"not a saved transcript: {error}") from None


def _messages_in(text: str) -> list[Message]:
    version = None
    try:
        if text.lstrip().startswith("["):
            return msgspec.json.decode(text, type=list[Message])
        version = check_version(text)
        return msgspec.json.decode(text, type=_Saved).messages
    except msgspec.ValidationError as error:
        if version is not None:
            raise ConfigError(f"not a saved transcript of version {version}: {error}") from None
        from .openai_history import from_openai_format, is_openai_format

        found = msgspec.json.decode(text)
        if isinstance(found, dict) and "version" not in found:
            found = found.get("messages")
        if not is_openai_format(found):
            raise
    return from_openai_format(found)


def check_version(saved: str) -> int:
    """Refuse a saved transcript or result whose format this release does not know."""
    version = msgspec.json.decode(saved, type=_Versioned).version
    if version not in FORMAT_VERSIONS:
        raise ConfigError(
            f"saved in format version {version}, "
            f"and this release reads up to version {FORMAT_VERSIONS[-1]}"
        )
    return version
