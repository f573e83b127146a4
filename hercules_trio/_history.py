"""Validates, saves and loads transcripts.

`valid_history` checks every history that a request is given, since providers refuse a transcript
in which a tool call has no result. `dump_history` and `load_history` convert to and from our own
JSON format. `load_history` also reads the message format of OpenAI's Chat Completions API, which
the second half of this module converts.
"""

import base64
import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

from ._repair.json_calls import call_with
from ._types.attachment import Attachment, checked_attachments
from ._types.messages import (
    FORMAT_VERSIONS,
    INTERRUPTED,
    AssistantMessage,
    Message,
    SystemMessage,
    ToolCall,
    ToolMessage,
    UserMessage,
    version_for,
    with_notes_marked,
)
from ._util.errors import ConfigError
from ._util.text import decode_file, encodable

_MAX_MESSAGES = 100_000
MAX_SAVED_BYTES = 256 * 2**20

_OUR_KEYS = ("content", "tool_calls", "call_id", "is_error", "note", "provider_state")
_ATTACHMENT_PARTS = ("image_url", "input_image", "file", "input_file")
_DATA_URL = re.compile(r"data:([^,]{0,200}?);base64,")


def valid_history(history: Iterable[Message], *, start: int = 0) -> list[Message]:
    """Return a validated copy of `history`, in which every tool call has a result.

    A transcript that was saved as it grew can end in the middle of a round, so missing results are
    filled in as interrupted. A result that belongs to no call is a `ConfigError`.

    `start` is the length of a valid history that these messages are to be added to.
    """
    messages: list[Message] = []
    open_calls = _OpenCalls(())
    for index, message in enumerate(history, start):
        if index >= _MAX_MESSAGES:
            raise ConfigError(f"the history has more than {_MAX_MESSAGES} messages")
        if isinstance(message, ToolMessage):
            if not open_calls.answer(message.call_id):
                raise ConfigError(
                    f"history[{index}] answers call {message.call_id!r}, "
                    "which the assistant message before it did not leave open"
                )
        elif isinstance(message, (UserMessage, AssistantMessage)):
            if open_calls.calls:
                messages += map(_interrupted, open_calls.calls.values())
            if (calls := _calls_of(message, index)) or open_calls.calls:
                open_calls = _OpenCalls(calls)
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
    messages += map(_interrupted, open_calls.calls.values())
    return messages


class _OpenCalls:
    """The calls of one turn that have no result yet. The results may come in any order."""

    def __init__(self, calls: Sequence[ToolCall]) -> None:
        self.calls = dict(enumerate(calls))
        # Calls may share an id. Each list is in reverse order, so `pop` gives the earliest call.
        self._positions: dict[str, list[int]] = {}
        for position, call in reversed(self.calls.items()):
            self._positions.setdefault(call.id, []).append(position)

    def answer(self, call_id: str) -> bool:
        """Close the earliest open call with this id. Return whether there was one."""
        if not (positions := self._positions.get(call_id)):
            return False
        del self.calls[positions.pop()]
        return True


def _calls_of(message: Message, index: int) -> Sequence[ToolCall]:
    if not isinstance(message, AssistantMessage) or (calls := message.tool_calls) == ():
        return ()
    if not isinstance(calls, tuple | list) or not all(isinstance(c, ToolCall) for c in calls):
        raise ConfigError(f"the tool_calls of history[{index}] must be a tuple of ToolCall")
    return calls


def _interrupted(call: ToolCall) -> ToolMessage:
    return ToolMessage(INTERRUPTED, call.id, call.name, is_error=True, status="interrupted")


class _Versioned(Struct):
    version: int


class _Saved(_Versioned, omit_defaults=True):
    messages: list[Message]
    # Older releases did not write `is_note`, and either of these fields shows that the file is
    # newer. A saved `Result` has had `detail` for as long as messages have had `is_note`. A
    # transcript has `is_marked` only if a user's message in it could be mistaken for a note.
    is_marked: bool = False
    detail: str | None = None


def dump_history(messages: Iterable[Message]) -> bytes:
    """Encode a transcript as JSON, with a format version. `load_history` reads it back."""
    listed = list(messages)
    is_marked = with_notes_marked(listed) != listed
    return msgspec.json.encode(_Saved(version_for(listed), listed, is_marked))


def load_history(data: bytes | str) -> list[Message]:
    """Read what `dump_history` wrote, a `Result` saved as JSON, or a bare list of messages.

    The messages may also be in OpenAI's format, either as a list or under `messages` as in a
    request body. Anything else is a `ConfigError`.
    """
    if len(data) > MAX_SAVED_BYTES:
        raise ConfigError(f"a saved transcript may have at most {MAX_SAVED_BYTES >> 20} MiB")
    try:
        text = decode_file(data) if isinstance(data, bytes) else data.lstrip("\ufeff")
        return valid_history(_messages_in(text))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ConfigError(f"not a saved transcript: {error}") from None


def _messages_in(text: str) -> list[Message]:
    """Decode our own format. If that fails and the text names no version, try OpenAI's."""
    version = None
    try:
        if text.lstrip().startswith("["):
            return with_notes_marked(msgspec.json.decode(text, type=list[Message]))
        version = check_version(text)
        saved = msgspec.json.decode(text, type=_Saved)
        is_marked = saved.is_marked or saved.detail is not None
        return saved.messages if is_marked else with_notes_marked(saved.messages)
    except msgspec.ValidationError as error:
        if version is not None:
            raise ConfigError(f"not a saved transcript of version {version}: {error}") from None
        found = msgspec.json.decode(text)
        if isinstance(found, dict) and "version" not in found:
            found = found.get("messages")
        if not _is_openai_format(found):
            raise
    return with_notes_marked(from_openai_format(found))


def check_version(saved: str) -> int:
    """Return the format version of a saved transcript or result, and refuse an unknown one."""
    version = msgspec.json.decode(saved, type=_Versioned).version
    if version not in FORMAT_VERSIONS:
        raise ConfigError(
            f"saved in format version {version}, "
            f"and this release reads up to version {FORMAT_VERSIONS[-1]}"
        )
    return version


class _OpenAIPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    # Chat Completions puts a picture's URL and a file's data in objects, and Responses does not.
    image_url: str | dict[str, Any] | None = None
    file: dict[str, Any] | None = None
    file_data: str | None = None
    filename: str | None = None


class _OpenAIFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _OpenAICall(Struct):
    id: str
    function: _OpenAIFunction


class _OpenAIMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_OpenAIPart] | None = None
    refusal: str | None = None
    tool_calls: list[_OpenAICall] | None = None
    tool_call_id: str = ""
    # The deprecated form of a call. It has no id to pair a result with, so it is refused.
    function_call: None = None


def _is_openai_format(messages: object) -> bool:
    """Whether a history that is not valid in our own format is meant to be in OpenAI's."""
    from difflib import get_close_matches

    if not isinstance(messages, list) or not all(isinstance(item, dict) for item in messages):
        return False
    # Servers add keys of their own, which we ignore. But a key that resembles one of ours suggests
    # our format with a typo, and ignoring that key would lose data.
    others = {key for item in messages for key in item}.difference(_OpenAIMessage.__struct_fields__)
    return not any(get_close_matches(key[:80], _OUR_KEYS, n=1, cutoff=0.8) for key in others)


def from_openai_format(items: list[Any]) -> list[Message]:
    """Convert decoded Chat Completions messages to ours.

    Raises `msgspec.ValidationError`, or `ConfigError` for a part that cannot be read.
    """
    messages: list[Message] = []
    # The tool's name for each call id, since OpenAI's tool messages have only the id.
    names: dict[str, str] = {}
    for index, item in enumerate(msgspec.convert(items, list[_OpenAIMessage])):
        text = _text_of(item, index)
        if item.role == "user":
            parts = item.content if isinstance(item.content, list) else ()
            files = (_attachment(part, index) for part in parts if part.type in _ATTACHMENT_PARTS)
            messages.append(UserMessage(text, tuple(files)))
        elif item.role == "assistant":
            calls = tuple(map(_call, item.tool_calls or ()))
            names.update((call.id, call.name) for call in calls)
            messages.append(AssistantMessage(text, calls))
        elif item.role == "tool":
            messages.append(ToolMessage(text, item.tool_call_id, names.get(item.tool_call_id, "")))
        else:
            messages.append(SystemMessage(text))
    return messages


def _attachment(part: _OpenAIPart, index: int) -> Attachment:
    picture, file = part.image_url, part.file or {}
    url = picture.get("url") if isinstance(picture, dict) else picture
    url = url or part.file_data or file.get("file_data")
    if not (isinstance(url, str) and (start := _DATA_URL.match(url))):
        raise ConfigError(
            f"history[{index}] has a part of type {part.type!r} without its data: nothing is "
            "fetched, so give it as a URL that begins like data:image/png;base64,"
        )
    try:
        data = base64.b64decode(url[start.end() :])
    except ValueError:
        raise ConfigError(f"history[{index}] has a data URL that is not valid base64") from None
    return Attachment(data, start[1], str(part.filename or file.get("filename") or ""))


def _call(item: _OpenAICall) -> ToolCall:
    call = call_with(item.id, item.function.name, item.function.arguments)
    return ToolCall(call.id, call.name, call.arguments, call.error)


def _text_of(message: _OpenAIMessage, index: int) -> str:
    """Join the text parts of a message, with a line break wherever two words would run together."""
    if not isinstance(message.content, list):
        if message.content is None and message.role != "assistant":
            raise ConfigError(f"history[{index}] has no content")
        return message.content or message.refusal or ""
    pieces: list[str] = []
    for part in message.content:
        if part.type in _ATTACHMENT_PARTS and message.role == "user":
            continue
        if part.type not in ("text", "input_text", "output_text", "refusal"):
            raise ConfigError(
                f"history[{index}] has a part of type {part.type[:80]!r}, which cannot be read"
            )
        if part.text is None and part.refusal is None:
            raise ConfigError(f"history[{index}] has a part with no text")
        if text := part.text or part.refusal:
            would_run_together = pieces and not (pieces[-1][-1].isspace() or text[0].isspace())
            pieces.append(f"\n{text}" if would_run_together else text)
    return "".join(pieces)
