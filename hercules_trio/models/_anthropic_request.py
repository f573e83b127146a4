"""Writes requests for the Anthropic Messages API."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec import Raw

from .._contracts.model import ModelRequest
from .._data.messages import AssistantMessage, Message, ToolCall, ToolMessage
from ._anthropic_reply import AnthropicReader
from ._wire import EMPTY, Codec, Reader, digest, wire_name

# The API requires a cap, and every model allows this much.
DEFAULT_MAX_TOKENS = 4096

_encode = msgspec.json.Encoder().encode
_CALL_ID = re.compile("[A-Za-z0-9_-]{1,64}")
_CACHED = {"cache_control": {"type": "ephemeral"}}

Block = dict[str, Any]


class _Turns:
    """A run's messages, grouped so that roles alternate. Only the last group can still grow."""

    def __init__(self, tools: Raw) -> None:
        self.tools = tools
        self.seen = 0
        self.settled: list[Raw] = []
        self.role = "user"
        self.blocks: list[Block] = []

    def add(self, role: str, blocks: list[Block]) -> None:
        if role != self.role:
            content = self.blocks or [_text(EMPTY)]
            self.settled.append(Raw(_encode({"role": self.role, "content": content})))
            self.role, self.blocks = role, []
        self.blocks += blocks
        self.seen += 1


class AnthropicCodec(Codec):
    path = "/messages"

    def headers(self, key: str | None) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01", **({"x-api-key": key} if key else {})}

    def reader(self, on_text: Callable[[str], None]) -> Reader:
        return AnthropicReader(self.origin, on_text)

    def body(self, request: ModelRequest, stream: bool) -> dict[str, Any]:
        if (turns := request.cache.get(self)) is None:
            tools = [
                {
                    "name": spec.name,
                    "description": spec.description,
                    "input_schema": spec.parameters,
                }
                for spec in request.tools
            ]
            turns = request.cache[self] = _Turns(Raw(_encode(tools)))
        for message in request.messages[turns.seen :]:
            role = "assistant" if isinstance(message, AssistantMessage) else "user"
            turns.add(role, self._blocks(message))

        # One mark caches the tools and the system text for every request, the other this
        # transcript for the next turn.
        mark = {} if "cache_control" in self.refused else _CACHED
        last = {"role": turns.role, "content": [*turns.blocks[:-1], {**turns.blocks[-1], **mark}]}
        cap = request.max_output_tokens or self.max_output_tokens or DEFAULT_MAX_TOKENS
        body: dict[str, Any] = {"model": self.name, "max_tokens": cap}
        if request.system.strip():
            body["system"] = [{**_text(request.system), **mark}]
        if request.tools:
            body["tools"] = turns.tools
            if not request.tools_enabled and "tool_choice" not in self.refused:
                body["tool_choice"] = {"type": "none"}
        body["messages"] = [*turns.settled, last]
        if stream:
            body["stream"] = True
        return body

    def blamed_field(self, message: str, sent: Mapping[str, Any]) -> str | None:
        return next((field for field in ("cache_control", "tool_choice") if field in message), None)

    def _blocks(self, message: Message) -> list[Block]:
        if isinstance(message, ToolMessage):
            content = message.text if message.text.strip() else EMPTY
            result = {
                "type": "tool_result",
                "tool_use_id": _id(message.call_id),
                "content": content,
            }
            return [{**result, "is_error": True} if message.is_error else result]
        texts = [_text(message.content)] if message.content.strip() else []
        if not isinstance(message, AssistantMessage):
            return texts or [_text(EMPTY)]
        # Signed thinking goes back in its place among the text and the calls.
        pending = {"text": texts, "tool_use": list(map(_tool_use, message.tool_calls))}
        blocks = []
        for block in self.own_state(message).get("blocks", ()):
            if (queue := pending.get(block.get("type"))) is None:
                blocks.append(block)
            elif queue:
                blocks.append(queue.pop(0))
        return [*blocks, *pending["text"], *pending["tool_use"]] or [_text(EMPTY)]


def _text(text: str) -> Block:
    return {"type": "text", "text": text}


def _tool_use(call: ToolCall) -> Block:
    name = wire_name(call.name)
    return {"type": "tool_use", "id": _id(call.id), "name": name, "input": call.arguments}


def _id(call_id: str) -> str:
    return call_id if _CALL_ID.fullmatch(call_id) else f"toolu_{digest(call_id, 24)}"
