"""Finds tool calls that a model wrote as text."""

import re
from collections.abc import Container
from typing import Any

import msgspec

from .messages import ToolCall

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_OPENING = re.compile(r'[\[\s]*\{\s*"(?:action|name)"\s*:\s*"([^"]{1,64})"\s*,\s*"(?:argu|param)')
_MARKERS = re.compile(r"\A(?:\[TOOL_CALLS\]|<\|python_tag\|>)")
_NAME_THEN_ARGUMENTS = re.compile(
    r"\[TOOL_CALLS\]([\w-]+)\[ARGS\](.*?)(?=\[TOOL_CALLS\]|\Z)", re.DOTALL
)
_ARGUMENT_KEYS = ("arguments", "parameters", "action_input", "args")
_NOT_ARGUMENTS = ("action", "thought", "thoughts", "reasoning")

# The action that gives the answer.
FINISH = "finish"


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
    key = next((key for key in _ARGUMENT_KEYS if key in value), None)
    if not isinstance(name, str) or not (key or "action" in value):
        return None
    if key is None:
        # The arguments stand beside the action.
        return call_with("", name, {k: v for k, v in value.items() if k not in _NOT_ARGUMENTS})
    if name == FINISH and isinstance(value[key], str) and not value[key].lstrip().startswith("{"):
        return call_with("", name, {"answer": value[key]})
    return call_with("", name, value[key])


def leaked_calls(text: str, tools: Container[str]) -> tuple[ToolCall, ...]:
    """Calls that came back as text, as they do where a server's tool parser is off.

    Only a reply that is nothing but calls to known tools counts, or one that ends in a model's
    own call tags, so an answer that merely quotes a call stays an answer.
    """
    if "{" not in text and "<" not in text:
        return ()
    text = text.strip()
    if "<tool_call>" in text and (text.startswith("<tool_call>") or text.endswith("</tool_call>")):
        unreadable = (ToolCall("", "unknown", {}, "the call is not valid JSON"),)
        return tuple(c for body in _TAGGED.findall(text) for c in parse_calls(body) or unreadable)
    if not text.startswith(("{", "[", "`", "<|")):
        return ()
    if _NAME_THEN_ARGUMENTS.match(text):
        return tuple(call_with("", *found) for found in _NAME_THEN_ARGUMENTS.findall(text))
    calls = parse_calls(_MARKERS.sub("", text))
    return calls if all(call.name in tools for call in calls) else ()
