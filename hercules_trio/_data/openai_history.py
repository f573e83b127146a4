"""Reads a history in the message format of OpenAI's Chat Completions API."""

import base64
import re
from difflib import get_close_matches
from typing import Any, Literal

import msgspec
from msgspec import Struct

from .attachment import Attachment
from .calls.json_calls import call_with
from .errors import ConfigError
from .messages import AssistantMessage, Message, SystemMessage, ToolCall, ToolMessage, UserMessage

_OUR_KEYS = ("content", "tool_calls", "call_id", "is_error", "note", "provider_state")
_ATTACHED = ("image_url", "input_image", "file", "input_file")
_DATA_URL = re.compile(r"data:([^,]{0,200}?);base64,")


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    # Chat Completions puts a picture's URL and a file's data in objects, and Responses does not.
    image_url: str | dict[str, Any] | None = None
    file: dict[str, Any] | None = None
    file_data: str | None = None
    filename: str | None = None


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(Struct):
    id: str
    function: _Function


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str = ""
    # The deprecated form of a call. It has no id to pair a result with, so it is refused.
    function_call: None = None


def is_openai_format(messages: object) -> bool:
    """Whether a history that is not valid in our own format is meant to be in OpenAI's."""
    if not isinstance(messages, list) or not all(isinstance(item, dict) for item in messages):
        return False
    # Servers add keys of their own, which are passed over. A misspelt one would be a loss.
    others = {key for item in messages for key in item}.difference(_Message.__struct_fields__)
    return not any(get_close_matches(key[:80], _OUR_KEYS, n=1, cutoff=0.8) for key in others)


def from_openai_format(items: list[Any]) -> list[Message]:
    """Raises `msgspec.ValidationError`, or `ConfigError` for a part that cannot be read."""
    messages: list[Message] = []
    names: dict[str, str] = {}
    for index, item in enumerate(msgspec.convert(items, list[_Message])):
        text = _text_of(item, index)
        if item.role == "user":
            parts = item.content if isinstance(item.content, list) else ()
            files = (_attachment(part, index) for part in parts if part.type in _ATTACHED)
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


def _attachment(part: _Part, index: int) -> Attachment:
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


def _call(item: _Call) -> ToolCall:
    call = call_with(item.id, item.function.name, item.function.arguments)
    return ToolCall(call.id, call.name, call.arguments, call.error)


def _text_of(message: _Message, index: int) -> str:
    if not isinstance(message.content, list):
        if message.content is None and message.role != "assistant":
            raise ConfigError(f"history[{index}] has no content")
        return message.content or message.refusal or ""
    pieces: list[str] = []
    for part in message.content:
        if part.type in _ATTACHED and message.role == "user":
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
