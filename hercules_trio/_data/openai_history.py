"""Reads a history in the message format of OpenAI's Chat Completions API."""

from difflib import get_close_matches
from typing import Any, Literal

import msgspec
from msgspec import Struct

from .calls.json_calls import call_with
from .errors import ConfigError
from .log import logger
from .messages import AssistantMessage, Message, ToolCall, ToolMessage, UserMessage
from .text import counted

_OUR_KEYS = ("content", "tool_calls", "call_id", "is_error", "note", "provider_state")


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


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
    """Raises `msgspec.ValidationError`, or `ConfigError` for a part that is not text."""
    messages: list[Message] = []
    names: dict[str, str] = {}
    for index, item in enumerate(msgspec.convert(items, list[_Message])):
        text = _text_of(item, index)
        if item.role == "user":
            messages.append(UserMessage(text))
        elif item.role == "assistant":
            calls = tuple(map(_call, item.tool_calls or ()))
            names.update((call.id, call.name) for call in calls)
            messages.append(AssistantMessage(text, calls))
        elif item.role == "tool":
            messages.append(ToolMessage(text, item.tool_call_id, names.get(item.tool_call_id, "")))
    if left_out := len(items) - len(messages):
        logger.warning(
            "left %s out of the history; give that text as instructions",
            counted(left_out, "system or developer message"),
        )
    return messages


def text_of_openai_message(item: Any) -> str:
    """The text of one message of any role. Raises as `from_openai_format` does."""
    return _text_of(msgspec.convert(item, _Message), 0)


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
        if part.type not in ("text", "input_text", "output_text", "refusal"):
            raise ConfigError(
                f"history[{index}] has a part of type {part.type[:80]!r}, and only text can be read"
            )
        if part.text is None and part.refusal is None:
            raise ConfigError(f"history[{index}] has a part with no text")
        if text := part.text or part.refusal:
            would_run_together = pieces and not (pieces[-1][-1].isspace() or text[0].isspace())
            pieces.append(f"\n{text}" if would_run_together else text)
    return "".join(pieces)
