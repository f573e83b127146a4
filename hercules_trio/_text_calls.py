"""Finds tool calls that a model wrote as text."""

import re
from collections.abc import Container
from typing import Any

import msgspec

from ._messages import ToolCall

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_OPENING = re.compile(r'[\[\s]*\{\s*"(?:action|name)"\s*:\s*"([^"]{1,64})"\s*,\s*"(?:argu|param)')
_MARKER = "[TOOL_CALLS]"


def unfenced(text: str) -> str:
    """`text` without a Markdown code fence around the whole of it."""
    text = text.strip()
    if not text.startswith("```"):
        return text
    return re.sub(r"\A```[\w-]*", "", text).removesuffix("```").strip()


def call_with(id: str, name: str, arguments: object) -> ToolCall:
    """A call from arguments as models send them: an object, its JSON text, or nothing."""
    # Some models encode the object twice.
    for _ in range(2):
        if isinstance(arguments, str):
            try:
                arguments = msgspec.json.decode(arguments) if arguments.strip() else None
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                return ToolCall(id, name, {}, f"the arguments are not valid JSON ({error})")
    if arguments is None or isinstance(arguments, dict):
        return ToolCall(id, name, arguments or {})
    return ToolCall(id, name, {}, "the arguments must be a JSON object")


def parse_calls(text: str) -> tuple[ToolCall, ...]:
    """The calls that all of `text` spells, as `{"action": name, "arguments": {…}}` or a list."""
    body = unfenced(text)
    try:
        value = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        opening = _OPENING.match(body)
        problem = f"the call is not valid JSON ({error})"
        return (ToolCall("", opening[1], {}, problem),) if opening else ()
    calls = [_as_call(item) for item in (value if isinstance(value, list) else [value])]
    return tuple(call for call in calls if call) if all(calls) else ()


def _as_call(value: Any) -> ToolCall | None:
    if not isinstance(value, dict):
        return None
    name = value.get("action", value.get("name"))
    has_arguments = "arguments" in value or "parameters" in value
    if not isinstance(name, str) or not (has_arguments or "action" in value):
        return None
    return call_with("", name, value.get("arguments", value.get("parameters")))


def leaked_calls(text: str, tools: Container[str]) -> tuple[ToolCall, ...]:
    """Calls that came back as text, as they do where a server's tool parser is off.

    Only a reply that is nothing but calls to known tools counts, or one that ends in a model's
    own call tags, so an answer that merely quotes a call stays an answer.
    """
    text = text.strip()
    if "<tool_call>" in text and (text.startswith("<tool_call>") or text.endswith("</tool_call>")):
        unreadable = (ToolCall("", "unknown", {}, "the call is not valid JSON"),)
        return tuple(c for body in _TAGGED.findall(text) for c in parse_calls(body) or unreadable)
    if not text.startswith(("{", "[", "`")):
        return ()
    calls = parse_calls(text.removeprefix(_MARKER))
    return calls if all(call.name in tools for call in calls) else ()
