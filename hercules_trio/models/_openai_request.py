"""Writes requests for the Chat Completions API."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec import Raw

from .._contracts.model import ModelRequest
from .._data.messages import AssistantMessage, Message, ToolMessage
from ._openai_reply import OpenAIReader
from ._wire import EMPTY, Codec, Reader, digest, wire_name

_encode = msgspec.json.Encoder().encode
_MISTRAL_ID = re.compile("[A-Za-z0-9]{9}")
# Gemini's documented stand-in for the signature of a call that another model made.
_FOREIGN_CALL = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class OpenAICodec(Codec):
    path = "/chat/completions"

    def headers(self, key: str | None) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}

    def reader(self, on_text: Callable[[str], None]) -> Reader:
        return OpenAIReader(self.origin, on_text)

    def body(self, request: ModelRequest, stream: bool) -> dict[str, Any]:
        # The transcript only grows, so each message is encoded once for the run.
        if (cached := request.cache.get(self)) is None:
            head = [{"role": "system", "content": request.system}] if request.system else []
            tools = [{"type": "function", "function": spec} for spec in request.tools]
            cached = request.cache[self] = head, [], Raw(_encode(tools))
        head, encoded, tools_json = cached
        encoded += [Raw(_encode(self._message(m))) for m in request.messages[len(encoded) :]]

        body: dict[str, Any] = {"model": self.name, "messages": head + encoded}
        if request.tools:
            body["tools"] = tools_json
            if not request.tools_enabled and "tool_choice" not in self.refused:
                body["tool_choice"] = "none"
        if cap := request.max_output_tokens or self.max_output_tokens:
            body[self._cap_field()] = cap
        if request.reply_schema and "response_format" not in self.refused:
            schema = {"name": "reply", "schema": request.reply_schema}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        if stream:
            body["stream"] = True
            if "stream_options" not in self.refused:
                body["stream_options"] = {"include_usage": True}
        return body

    def blamed_field(self, message: str, sent: Mapping[str, Any]) -> str | None:
        signs = {
            "max_tokens": "max_completion_tokens|(unknown|unrecognized|unsupported).*max_tokens",
            "max_completion_tokens": r"(unknown|unrecognized|unsupported).*max_completion_tokens",
            "stream_options": "stream_options|include_usage",
            "response_format": "response.format|json.schema|grammar",
            "tool_choice": "tool_choice",
        }
        blamed = (f for f, sign in signs.items() if f in sent and re.search(sign, message, re.I))
        return next(blamed, None)

    def _cap_field(self) -> str:
        """OpenAI's reasoning models refuse the older name, and many servers know only that."""
        fields = ["max_tokens", "max_completion_tokens"]
        if self.host.endswith(("api.openai.com", ".azure.com")):
            fields.reverse()
        return fields[fields[0] in self.refused]

    def _message(self, message: Message) -> dict[str, Any]:
        if isinstance(message, ToolMessage):
            call_id = self._id(message.call_id)
            return {"role": "tool", "tool_call_id": call_id, "content": message.text or EMPTY}
        if not isinstance(message, AssistantMessage):
            return {"role": "user", "content": message.content or EMPTY}
        state = self.own_state(message)
        wire: dict[str, Any] = {"role": "assistant", "content": message.content or EMPTY}
        if message.tool_calls:
            wire["content"] = message.content or None
            wire["tool_calls"] = self._calls(message, state.get("call_extras") or [])
            if self.host.endswith("deepseek.com"):
                wire["reasoning_content"] = ""
        for field in ("reasoning_content", "reasoning_details", "extra_content"):
            if field in state:
                wire[field] = state[field]
        return wire

    def _calls(self, message: AssistantMessage, extras: list[Any]) -> list[dict[str, Any]]:
        if not extras and self.host.endswith("googleapis.com"):
            extras = [_FOREIGN_CALL]
        calls = []
        for index, call in enumerate(message.tool_calls):
            function = {"name": wire_name(call.name), "arguments": _encode(call.arguments).decode()}
            calls.append({"id": self._id(call.id), "type": "function", "function": function})
            if index < len(extras) and extras[index]:
                calls[-1]["extra_content"] = extras[index]
        return calls

    def _id(self, call_id: str) -> str:
        """OpenAI takes ids of up to 40 characters, and Mistral's models exactly nine."""
        if "mistral" in self.host or "stral" in self.name.lower():
            return call_id if _MISTRAL_ID.fullmatch(call_id) else digest(call_id, 9)
        return call_id if 0 < len(call_id) <= 40 else f"call_{digest(call_id, 24)}"
