"""The Chat Completions API: `OpenAICodec` writes requests and `OpenAIReader` reads replies.

Many servers implement this API, and each deviates from it a little. The codec works around the
features in `Codec.refused`, and the reader accepts every form of reply that is known. Streamed tool
calls vary the most, and `_CallAssembler` puts them together.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Raw

from .._model import ModelReply, ModelRequest
from .._repair.json_calls import call_with
from .._types.attachment import PDF, Attachment
from .._types.messages import AssistantMessage, Message, ToolMessage
from .._types.result import TokenUsage
from .._util.json_shape import Shape
from ._codec import EMPTY, Codec, digest, wire_id, wire_name, wire_tool
from ._failures import failure_from
from ._media import data_url, file_name, media_of, move_tool_media, text_of
from ._reader import Reader, cost_in, filter_error, limited, refusal_error, token_count

# A streamed tool name stops growing at this length, which is far beyond that of any real tool.
_LONGEST_NAME = 1000

_FAILED_ENDINGS = ("error", "abort", "network_error", "insufficient_system_resource")
# Gateways pass on the finish reasons of the APIs behind them.
_FILTERED_ENDINGS = (
    *("content_filter", "refusal", "safety", "prohibited_content", "recitation"),
    *("blocklist", "spii", "guardrail_intervened", "sensitive"),
)
_TEXT_FIELDS = {"reasoning.text": "text", "reasoning.summary": "summary"}

_encode = msgspec.json.Encoder().encode
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")
# Gemini documents this substitute for the signature of a call that another model made.
_PLACEHOLDER_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}
# This is inserted for a server that accepts a user message only after an assistant message.
_FILLER = Raw(_encode({"role": "assistant", "content": "OK."}))


class OpenAICodec(Codec):
    path = "/chat/completions"

    def reader(self, request: ModelRequest) -> Reader:
        return OpenAIReader(self.origin, request.on_text)

    def body(self, request: ModelRequest, stream: bool, cap: int | None) -> dict[str, Any]:
        refused = self.refused
        needs_filler, mark = "user after tool" in refused, self.cache_mark()
        chat, new = self.encoded_so_far(
            request, lambda: _EncodedChat(request, needs_filler=needs_filler, mark=mark)
        )
        for message in move_tool_media(new):
            chat.add(self._message(message))

        body: dict[str, Any] = {"model": self.name, "messages": chat.messages}
        if mark and chat.last["role"] != "assistant" and self.marks.should_mark_end(request):
            body["messages"] = [*chat.messages[:-1], _with_cache_mark(chat.last, mark)]
        if request.tools:
            body["tools"] = chat.tools
            if not request.tools_enabled and "tool_choice" not in refused:
                body["tool_choice"] = "none"
        if cap:
            is_renamed = "max_tokens" in refused and "max_completion_tokens" not in refused
            body["max_completion_tokens" if is_renamed else "max_tokens"] = cap
        if request.reply_schema and "response_format" not in refused:
            schema = {"name": "reply", "schema": request.reply_schema}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        if stream:
            body["stream"] = True
            if "stream_options" not in refused:
                body["stream_options"] = {"include_usage": True}
        return body

    def _message(self, message: Message) -> dict[str, Any]:
        if isinstance(message, ToolMessage):
            call_id = self._id(message.call_id)
            return {"role": "tool", "tool_call_id": call_id, "content": text_of(message) or EMPTY}
        if not isinstance(message, AssistantMessage):
            text = text_of(message) or EMPTY
            parts = [{"type": "text", "text": text}, *map(self._part, media_of(message))]
            return {"role": "user", "content": parts if len(parts) > 1 else text}
        state = self.own_state(message)
        wire: dict[str, Any] = {"role": "assistant", "content": message.content or EMPTY}
        if message.tool_calls:
            wire["content"] = message.content or None
            wire["tool_calls"] = self._calls(message, state.get("call_extras") or [])
            if "calls without reasoning" in self.refused:
                # The server requires this field. A gateway may have returned its text as
                # `reasoning`, and otherwise a blank will do.
                wire["reasoning_content"] = state.get("reasoning") or ""
        if "empty reasoning" in self.refused:
            wire["reasoning_content"] = state.get("reasoning") or " "
        for field in ("reasoning_content", "reasoning", "reasoning_details", "extra_content"):
            if field in state and field not in self.refused:
                wire[field] = state[field]
        return wire

    def _calls(self, message: AssistantMessage, extras: list[Any]) -> list[dict[str, Any]]:
        if not extras and "unsigned calls" in self.refused:
            extras = [_PLACEHOLDER_SIGNATURE]
        calls = []
        for index, call in enumerate(message.tool_calls):
            function = {"name": wire_name(call.name), "arguments": _encode(call.arguments).decode()}
            calls.append({"id": self._id(call.id), "type": "function", "function": function})
            if index < len(extras) and extras[index]:
                calls[-1]["extra_content"] = extras[index]
        return calls

    def _id(self, call_id: str) -> str:
        """OpenAI accepts call ids of up to 40 characters, and Mistral only ids of exactly nine."""
        if "long ids" in self.refused:
            return call_id if _SHORT_ID.fullmatch(call_id) else digest(call_id, 9)
        return wire_id(call_id, fits=len(call_id) <= 40)

    def _part(self, attachment: Attachment) -> dict[str, Any]:
        url = data_url(attachment)
        if attachment.media_type == PDF and "file parts" not in self.refused:
            return {"type": "file", "file": {"filename": file_name(attachment), "file_data": url}}
        return {"type": "image_url", "image_url": {"url": url}}


class _EncodedChat:
    """A run's tools and messages as JSON. `last` is the last message before encoding."""

    def __init__(self, request: ModelRequest, *, needs_filler: bool, mark: dict[str, Any]) -> None:
        tools = [{"type": "function", "function": wire_tool(spec)} for spec in request.tools]
        self.tools = Raw(_encode(tools))
        system = {"role": "system", "content": request.system}
        self.messages = [Raw(_encode(_with_cache_mark(system, mark)))] if request.system else []
        self._needs_filler = needs_filler
        self.last: dict[str, Any] = {"role": "assistant"}

    def add(self, message: dict[str, Any]) -> None:
        if self._needs_filler and message["role"] == "user" and self.last["role"] != "assistant":
            self.messages.append(_FILLER)
        self.messages.append(Raw(_encode(message)))
        self.last = message


def _with_cache_mark(message: dict[str, Any], mark: dict[str, Any]) -> dict[str, Any]:
    """Mark a message's last part for the cache. A plain string cannot carry a mark."""
    if not mark:
        return message
    content = message["content"]
    *parts, last = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return {**message, "content": [*parts, {**last, **mark}]}


class OpenAIReader(Reader):
    def __init__(self, origin: str, on_text: Callable[[str], None]) -> None:
        super().__init__(origin, on_text)
        self._calls = _CallAssembler()
        self._reasoning: dict[str, list[str]] = {"reasoning_content": [], "reasoning": []}
        self._details: list[_ReasoningDetail] = []
        self._extra: Any = None
        self._filtered = False
        self._refusal: list[str] = []

    def read_whole(self, body: dict[str, Any]) -> None:
        if not isinstance(body, dict) or not body.get("choices"):
            self._read_usage(isinstance(body, dict) and body.get("usage"))
            raise self.not_a_reply(body, "Chat Completions")
        self._read(body, whole=True)

    def read_event(self, event: dict[str, Any]) -> None:
        self._read(event, False)

    def reply(self) -> ModelReply:
        text = self.text.finish()
        found = self._calls.finish()
        if self._filtered:
            raise filter_error()
        if self._refusal:
            raise refusal_error("".join(self._refusal))
        extras = [call.extra for call in found]
        reasoning = {field: "".join(pieces) for field, pieces in self._reasoning.items()}
        if reasoning["reasoning_content"] or self._details:
            del reasoning["reasoning"]  # This field only repeats the others.
        kept = {
            **reasoning,
            "reasoning_details": [detail.whole() for detail in self._details],
            "extra_content": self._extra,
            "call_extras": extras if any(extras) else None,
        }
        calls = tuple(call_with(call.id, call.name, call.arguments()) for call in found)
        return ModelReply(text, calls, self.usage(), self.truncated, self.provider_state(kept))

    def _read(self, body: dict[str, Any], whole: bool) -> None:
        """Read a reply or a chunk. A stream has hundreds, so an absent field must cost little."""
        if usage := body.get("usage") or ("x_groq" in body and (body["x_groq"] or {}).get("usage")):
            self._read_usage(usage)
        # Every chunk repeats the id and the model, so most chunks can skip this.
        if usage or len(self.metadata) < 2:
            self.note_metadata(body)
        is_bare_error = "choices" not in body and "message" in body and "code" in body
        if body.get("error") or body.get("object") == "error" or is_bare_error:
            raise failure_from(body, 200)
        if not (choices := body.get("choices")) or (
            (choice := choices[0]).get("index") and not whole
        ):
            return
        if "usage" in choice:
            self._read_usage(choice["usage"])
        if reason := choice.get("finish_reason") or "":
            reason = str(reason).lower()
        has_failed = reason and (reason in _FAILED_ENDINGS or "malformed_function" in reason)
        if has_failed or choice.get("error"):
            raise failure_from(choice.get("error") or f"the reply ended with {reason}", 200)
        message = choice.get("message" if whole else "delta")
        # A stream may hold one whole message, or repeat at its end what it has already said.
        if message is None and not self.generated_chars:
            message = choice.get("message")
        if message:
            if content := message.get("content"):
                self._read_content(content)
            if len(message) > 1 or not content:
                self._read_other_fields(message, whole)
        if reason:
            self.finished = True
            self.note_metadata(body, reason)
            self.truncated |= reason in ("length", "max_tokens", "model_length")
            # Gemini adds its own reason after a colon.
            self._filtered |= reason.startswith(_FILTERED_ENDINGS)

    def _read_content(self, content: Any) -> None:
        for part in limited(content) if isinstance(content, list) else (content,):
            if isinstance(part, dict):
                self._read_refusal(part)
                is_text = part.get("type", "text") in ("text", "output_text")
                self.generated_chars += 0 if is_text else len(str(part.get("thinking") or ""))
                part = part.get("text") if is_text else None
            if part:
                self.generated_chars += len(part)
                self.text.add(part)

    def _read_other_fields(self, message: dict[str, Any], whole: bool) -> None:
        self._read_refusal(message)
        if thought := message.get("reasoning_content") or message.get("reasoning"):
            self.generated_chars += len(thought)
            for field, pieces in self._reasoning.items():
                if isinstance(reasoning := message.get(field), str):
                    pieces.append(reasoning)
        if details := message.get("reasoning_details"):
            for detail in limited(details):
                if self._details and not whole and self._details[-1].continues_in(detail):
                    self._details[-1].add(detail)
                else:
                    self._details.append(_ReasoningDetail(detail))
        self._extra = message.get("extra_content") or self._extra
        deltas = message.get("tool_calls")
        if not deltas and message.get("function_call"):
            deltas = [{"function": message["function_call"]}]
        for delta in limited(deltas) if deltas else ():
            self.generated_chars += self._calls.add(delta, whole)
            self.is_in_a_call = True

    def _read_refusal(self, holder: dict[str, Any]) -> None:
        if (refusal := holder.get("refusal")) and isinstance(refusal, str):
            self.generated_chars += len(refusal)
            self._refusal.append(refusal)

    def _read_usage(self, usage: object) -> None:
        """The last report counts, because some servers send a running total with each chunk."""
        if not isinstance(usage, dict):
            return
        details = usage.get("prompt_tokens_details") or {}
        before = self.reported
        cached = details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens")
        cached = cached or usage.get("num_cached_tokens")
        read = token_count(usage.get("prompt_tokens", usage.get("input_tokens")))
        written = token_count(usage.get("completion_tokens", usage.get("output_tokens")))
        written = written or before.output_tokens
        cache_writes = token_count(details.get("cache_write_tokens"))
        cost = cost_in(usage)
        self.reported = TokenUsage(
            input_tokens=read or before.input_tokens,
            output_tokens=written,
            cached_input_tokens=token_count(cached) or before.cached_input_tokens,
            cache_write_tokens=cache_writes or before.cache_write_tokens,
            hidden_tokens=token_count(token_count(usage.get("total_tokens")) - read - written)
            if read
            else 0,
            cost_usd=before.cost_usd if cost is None else cost,
        )


class _ReasoningDetail:
    """An entry of `reasoning_details`. OpenRouter streams it in pieces, and wants it back whole."""

    def __init__(self, first: dict[str, Any]) -> None:
        self._fields = first
        self._text_field = _TEXT_FIELDS.get(first.get("type", ""), "")
        self._pieces = [first.get(self._text_field) or ""]

    def continues_in(self, piece: dict[str, Any]) -> bool:
        is_same = all(self._fields.get(key) == piece.get(key) for key in ("type", "index"))
        return is_same and bool(self._text_field)

    def add(self, piece: dict[str, Any]) -> None:
        self._pieces.append(piece.get(self._text_field) or "")
        self._fields.update({key: value for key, value in limited(piece).items() if value})

    def whole(self) -> dict[str, Any]:
        if len(self._pieces) == 1:
            return self._fields
        return {**self._fields, self._text_field: "".join(self._pieces)}


class _CallAssembler:
    """Puts streamed tool calls together, although indexes and ids may be missing or wrong."""

    def __init__(self) -> None:
        self._calls: list[_PartialCall] = []
        self._by_index: dict[Any, _PartialCall] = {}
        self._by_id: dict[str, _PartialCall] = {}

    def add(self, piece: dict[str, Any], whole: bool) -> int:
        """Add a piece of a call, or a `whole` call. Return how many characters were new."""
        function = piece.get("function") or {}
        id, name = str(piece.get("id") or ""), str(function.get("name") or "")
        index, arguments = piece.get("index"), function.get("arguments")
        call = None if whole else self._call_for(index, id)
        if call and id and (id, name) == (call.id, call.name) and call.has_exactly(arguments):
            return 0  # Some servers end a call by sending all of it again.
        if call is None or self._starts_another(call, id, name, arguments):
            self._calls.append(call := _PartialCall(call.name if call and not name else ""))
            limited(self._calls)
        self._by_index[index] = call
        call.id = call.id or id
        self._by_id.setdefault(call.id, call)
        if name != call.name and len(call.name) < _LONGEST_NAME:
            call.name += name
        call.extra = piece.get("extra_content") or call.extra
        if not isinstance(arguments, str):
            call.value = call.value if arguments is None else arguments
            return len(name)
        call.add_text(arguments)
        return len(name) + len(arguments)

    def finish(self) -> list[_PartialCall]:
        return [call for call in self._calls if call.name or call.arguments()]

    def _call_for(self, index: Any, id: str) -> _PartialCall | None:
        """Return the call that a piece seems to continue, or `None` for a new index."""
        if index is not None and index not in self._by_index:
            return None
        call = self._by_index[index] if index is not None else next(reversed(self._calls), None)
        if id and call and call.id != id:
            return self._by_id.get(id, call)
        return call

    def _starts_another(self, call: _PartialCall, id: str, name: str, arguments: Any) -> bool:
        """Whether a piece begins a new call, although it seems to continue `call`."""
        if name and id and call.id and id != call.id:
            return True
        if name and call.name and name != call.name:
            # A name may come in pieces, but only before any of its arguments.
            return call.has_arguments()
        if name and call.name and not call.named_again and call.is_complete():
            call.named_again = True
        return call.named_again and bool(
            arguments.strip() if isinstance(arguments, str) else arguments
        )


class _PartialCall:
    """One tool call, as far as it has been streamed.

    Servers may repeat the id and the name on every piece, and each repeat triggers checks. No check
    may therefore read all the pieces again, or a long call would take quadratic time.
    """

    def __init__(self, name: str = "") -> None:
        self.id = ""
        self.name = name
        # Arguments that came as a JSON value, not as its text.
        self.value: Any = None
        self.extra: Any = None
        # Whether the name came again after the call was complete. That is just a repeat unless
        # arguments follow, in which case a second call to the same tool has begun.
        self.named_again = False
        self._text = _ArgumentText()

    def add_text(self, piece: str) -> None:
        if piece.strip() and self._text.pieces == ["{}"]:
            self._text = _ArgumentText()  # The "{}" was only a placeholder.
        self._text.add(piece)

    def arguments(self) -> Any:
        return self.value or "".join(self._text.pieces) or self.value

    def has_arguments(self) -> bool:
        return bool(self._text.pieces) or self.value is not None

    def has_exactly(self, arguments: Any) -> bool:
        size = len(arguments) if isinstance(arguments, str) else 0
        return bool(self.value or size == self._text.size) and arguments == self.arguments()

    def is_complete(self) -> bool:
        return self.value is not None or self._text.is_complete()


class _ArgumentText:
    """The JSON text of a call's arguments."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.size = 0
        self._shape = Shape()
        self._measured = 0
        self._is_broken = False

    def add(self, piece: str) -> None:
        if piece or not self.pieces:
            self.pieces.append(piece)
            self.size += len(piece)

    def is_complete(self) -> bool:
        """Whether the text is a complete JSON object.

        The text is decoded only once its brackets have closed. If it is invalid then, it stays
        invalid.
        """
        self._shape.add("".join(self.pieces[self._measured :]))
        self._measured = len(self.pieces)
        if self._is_broken or self._shape.depth > 0 or not self._shape.deepest:
            return False
        text = "".join(self.pieces).rstrip()
        self._is_broken = not text.endswith("}") or bool(call_with("", "", text).error)
        return not self._is_broken
