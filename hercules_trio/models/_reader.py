"""Turns the bytes of a successful HTTP reply into a `ModelReply`. It does no I/O.

The transport feeds bytes to a `Reader`. The base class works out whether they are one JSON body or
a stream of server-sent events, and the subclass for each API interprets the decoded objects. It
relies on `EventParser` to split a stream into events, and on `VisibleText` to keep `<think>` blocks
out of the answer.

Readers run on the event loop and their input is untrusted, so the work on each part is bounded.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sized
from itertools import islice
from typing import Any, ClassVar, TypeVar

import msgspec

from .._model import LostReply, ModelError, ModelReply
from .._types.result import ResponseInfo, TokenUsage
from .._util.lines import LineBuffer
from .._util.secrets import redact
from .._util.text import encodable, one_line
from ._failures import failure_from, failure_from_body, parse_json, too_large_error

# The tags in which some models put their reasoning at the start of the text.
_TAGS = ("<think>", "<thought>")
_CLOSING = re.compile("</think>")
# How many `</think>` tags are examined in search of a block that was never opened.
_MOST_MENTIONS = 20
# Further blocks of reasoning are shown as text, because skipping each one takes a step in Python.
_MOST_BLOCKS = 1000
_LONGEST_TAG = max(map(len, _TAGS))
_SPACE = re.compile(r"\s*+")

# The most tool calls or other parts in a reply. Each part takes some work in Python, and a body or
# an event is read without a checkpoint.
MAX_PARTS = 5000

_BOM = b"\xef\xbb\xbf"
_CR = ord("\r")

# Subclasses assume the shape of their API's JSON. Any other shape raises one of these.
_WRONG_SHAPE = (TypeError, AttributeError, LookupError, ValueError, RecursionError)

# A server-sent event's name and data.
ServerEvent = tuple[bytes, bytes]
_Parts = TypeVar("_Parts", bound=Sized)


class Reader(ABC):
    """Reads one reply, streamed or not. Call `feed` with each chunk, and then `finish`.

    The first bytes decide whether the reply is a stream, because servers ignore `stream` and
    mislabel content types. For a large reply, the transport calls `decode`, `close` and `assembled`
    in place of `finish`, so that the slow steps can run in a thread.

    The public attributes describe the reply so far. The transport reads them to time out a stall,
    and `BillingTracker` reads them to charge a call, even if the call fails.
    """

    # The type of the event that shows, in this API, that a silent model is still working.
    heartbeat: ClassVar[str | None] = None

    def __init__(self, origin: str, on_text: Callable[[str], None]) -> None:
        self.text = VisibleText(on_text)
        # The usage that the provider has reported.
        self.reported = TokenUsage()
        # Characters of text, reasoning and arguments, to estimate the output from.
        self.generated_chars = 0
        self.heartbeats = 0
        self.bytes_fed = 0
        self._decoded: list[Any] = []
        # `finished` means that the model has ended its turn, and `done` that the stream has
        # announced its end. The usage report often comes between the two.
        self.finished = self.done = False
        self.truncated = False
        # If this is false, only the count of tokens shows that the output cap was reached.
        self.reports_truncation = True
        # Whether the model has begun to reason, which may be billed even if none of it is shown.
        self.has_reasoned = False
        # Whether the model is writing a tool call, whose arguments may arrive only once complete.
        self.is_in_a_call = False
        self.headers: Mapping[str, str] = {}
        # The reply's id, model, service tier and finish reason, as far as they are known.
        self.metadata: dict[str, str] = {}
        self.is_cached_for_an_hour = False
        self._origin = origin
        self._body = bytearray()
        self._parser: EventParser | None = None
        self._is_unstreamed = False

    @abstractmethod
    def read_whole(self, body: dict[str, Any]) -> None:
        """Read the decoded body of a reply that was not streamed."""

    @abstractmethod
    def read_event(self, event: dict[str, Any]) -> None:
        """Read one decoded event of a stream."""

    @abstractmethod
    def reply(self) -> ModelReply:
        """Build the reply from all that has been read."""

    def feed(self, chunk: bytes) -> bool:
        """Read more bytes. Return whether they were progress, and not just keep-alives."""
        self.bytes_fed += len(chunk)
        if self._parser is None:
            self._body += chunk if self._body else chunk.lstrip()
            if self._is_unstreamed:
                return True
            start = bytes(self._body.removeprefix(_BOM).lstrip())
            if not start:
                # Drop whitespace after a byte-order mark, or every chunk would scan it again.
                del self._body[len(_BOM) :]
            if len(start) < 6 and not start.startswith(b":"):
                return False
            if not start.startswith((b"data", b"event:", b"error:", b":", b"id:", b"retry:")):
                self._is_unstreamed = True
                return True
            self._parser, chunk = EventParser(), start
        before = self._progress()
        try:
            for name, data in self._parser.feed(chunk):
                self._read_raw_event(name, data, False)
        except _WRONG_SHAPE as error:
            raise _unreadable(error) from None
        finally:
            self.text.flush()
        return before != self._progress()

    def is_mid_stream(self) -> bool:
        """Whether the model has begun its text or a tool call, and has more to write."""
        return (self.text.has_begun or self.is_in_a_call) and not self.finished

    def _progress(self) -> object:
        return self.generated_chars, self.heartbeats, self.finished, self.done, self.is_in_a_call

    def note_metadata(self, reply: dict[str, Any], finish_reason: object = None) -> None:
        """Keep the reply's id, model and tier, which all three APIs give under the same names."""
        for name in ("id", "model", "service_tier"):
            if (value := reply.get(name)) and isinstance(value, str):
                self.metadata[name] = value
        if finish_reason and isinstance(finish_reason, str):
            self.metadata["finish_reason"] = finish_reason

    def response(self) -> ResponseInfo | None:
        found = (self.metadata.get(name) for name in ResponseInfo.__struct_fields__)
        texts = [text and redact(encodable(text[:200])) for text in found]
        return ResponseInfo(*texts) if any(texts) else None

    def has_a_bill(self) -> bool:
        """Whether the provider has reported usage that it charges for even if the call fails."""
        return bool(self.reported.input_tokens or self.reported.cost_usd)

    def has_output(self) -> bool:
        """Whether the model has written anything, visible or not."""
        written = self.reported.output_tokens + self.reported.hidden_tokens
        # Anthropic reports a token or two at the start of a stream, before there is any output.
        return bool(self.generated_chars or self.has_reasoned or written > 10)

    def finish(self, headers: Mapping[str, str]) -> ModelReply:
        """Return the reply once its bytes have ended, or raise `ModelError`."""
        self.close(headers)
        return self.assembled()

    def decode(self, headers: Mapping[str, str]) -> None:
        """Decode a body that is not a stream, ahead of `close`. This may run in a thread."""
        if self._parser or self._decoded:
            return
        body, self._body = bytes(self._body).removeprefix(_BOM), bytearray()
        try:
            self._decoded.append(parse_json(body))
        except (ValueError, RecursionError):
            error = failure_from_body(200, body, headers)
            # JSON that does not parse was probably cut off on the way.
            if body.startswith(b"{"):
                error = LostReply(error.message, kind=error.kind, status=200, retryable=True)
            raise error from None

    def close(self, headers: Mapping[str, str]) -> None:
        """Read what is left. This may call `on_text`, so it must run on the event loop."""
        try:
            if self._parser:
                for name, data in self._parser.close():
                    self._read_raw_event(name, data, True)
                if not (self.finished or self.done):
                    raise stream_cut_error()
            else:
                self.decode(headers)
                self.read_whole(self._decoded.pop())
        except _WRONG_SHAPE as error:
            raise _unreadable(error) from None
        finally:
            self.text.flush()

    def assembled(self) -> ModelReply:
        """Return the reply after `close`. This makes no callbacks, so it may run in a thread."""
        try:
            return self.reply()
        except (TypeError, AttributeError, LookupError, RecursionError) as error:
            raise _unreadable(error) from None

    def usage(self) -> TokenUsage:
        """Return the usage so far. The output is estimated if the provider has not counted it."""
        output = self.reported.output_tokens
        if not self.is_output_counted():
            output = max(output, -(-self.generated_chars // 4))
        return msgspec.structs.replace(self.reported, output_tokens=output)

    def is_output_counted(self) -> bool:
        """Whether the reported output is a real count, and not a placeholder from the start."""
        output = self.reported.output_tokens
        has_a_count = output > 0 or self.reported.hidden_tokens > 0
        return has_a_count and (self.finished or self._is_unstreamed or output > 10)

    def provider_state(self, kept: dict[str, Any]) -> dict[str, Any] | None:
        """Return what later requests must send back, marked with the provider that it is for."""
        kept = {key: value for key, value in kept.items() if value}
        return {"origin": self._origin, **_storable(kept)} if kept else None

    def not_a_reply(self, body: Any, api: str) -> ModelError:
        """Make the error for JSON without a message: either an error or another API's reply."""
        error = failure_from(body, 200)
        if not isinstance(body, dict) or not (body.get("error") or body.get("choices") == []):
            error.kind, error.retryable = "bad_reply", False
            error.message += f" (not a {api} reply: check the settings api and base_url)"
        return error

    def _read_raw_event(self, name: bytes, data: bytes, cut: bool) -> None:
        """Decode one event and read it. With `cut`, the stream has ended, perhaps inside it."""
        if name and self.heartbeat and name == self.heartbeat.encode():
            self.heartbeats += 1
            return
        if self.done or not (data := data.strip()) or name == b"ping":
            return
        try:
            value = parse_json(data) if data.startswith(b"{") else data.decode(errors="replace")
        except (ValueError, RecursionError):
            if b"\n" in data:
                # These are events with no blank line between them. `EventParser` could not separate
                # them, because they are not strictly valid JSON.
                for line in limited(data.split(b"\n", MAX_PARTS)):
                    self._read_raw_event(name, line, cut)
            elif not cut:
                raise
            return
        if name == b"error":
            raise failure_from(value, 200)
        if isinstance(value, dict):
            if self.heartbeat and value.get("type") == self.heartbeat:
                self.heartbeats += 1
            self.read_event(value)
        # Any other word, such as `ping`, is a keep-alive.
        elif value in ("[DONE]", "DONE"):
            self.done = True


class CountReader(Reader):
    """Reads the reply of an endpoint that counts a prompt's tokens."""

    def read_whole(self, body: dict[str, Any]) -> None:
        self.reported = TokenUsage(token_count(body.get("input_tokens")))

    def read_event(self, event: dict[str, Any]) -> None:
        raise self.not_a_reply(event, "token count's")

    def reply(self) -> ModelReply:
        return ModelReply(usage=self.reported)


class EventParser:
    """Splits a stream of server-sent events into events, however its bytes are chunked."""

    def __init__(self) -> None:
        self._buffer = LineBuffer()
        self._after_cr = False
        self._name = b""
        # The data lines of the current event, without their line feeds. All but the first are kept
        # in one buffer, since a list of a million empty lines would be many times their size.
        self._first_line: bytes | None = None
        self._later_lines = bytearray()
        # Whether the event has one data line, which may turn out to be a whole event.
        self._is_one_line = False
        # True if the server has left out a blank line. Each data line is then a separate event,
        # until the next blank line.
        self._is_unspaced = False

    def feed(self, chunk: bytes) -> list[ServerEvent]:
        """Return the events that `chunk` completes."""
        if not chunk:
            return []
        # The format ends a line with CR, LF or CRLF, and a chunk may end in the middle of a CRLF.
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
            self._after_cr = False
        if _CR in chunk:
            self._after_cr = chunk.endswith(b"\r")
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        events = []
        for line in self._buffer.feed(chunk):
            if not line:
                if self._first_line is not None:
                    events.append(self._event())
                self._name, self._is_unspaced = b"", False
                continue
            field, _, value = line.partition(b":")
            # Some servers put no blank line between events, which would merge them into one.
            if self._is_one_line and (field == b"data" or (field == b"event" and self._name)):
                self._is_one_line = False
                if self._is_unspaced or _is_an_object(self._first_line or b""):
                    self._is_unspaced = True
                    events.append(self._event())
            if field == b"data":
                if self._first_line is None:
                    self._first_line, self._is_one_line = value.removeprefix(b" "), True
                else:
                    self._later_lines += b"\n" + value.removeprefix(b" ")
            elif field == b"event":
                self._name = value.strip()
            elif field == b"error":
                # The format has no such field, but llama.cpp has reported failures this way.
                events.append((field, value))
        return events

    def close(self) -> list[ServerEvent]:
        """Return the last event, which some servers do not follow with a blank line."""
        self._after_cr = False
        return self.feed(b"\n\n")

    def _event(self) -> ServerEvent:
        data, self._first_line, self._is_one_line = self._first_line or b"", None, False
        if self._later_lines:
            data, self._later_lines = data + self._later_lines, bytearray()
        return self._name, data


def _is_an_object(data: bytes) -> bool:
    """Whether `data` is one JSON object. This checks the syntax without building the value."""
    try:
        return data.startswith(b"{") and bool(msgspec.json.decode(data, type=msgspec.Raw))
    except (msgspec.DecodeError, RecursionError):
        return False


class VisibleText:
    """Collects a reply's text, without any leading `<think>` blocks.

    Each call of `on_text` becomes an event, which costs more than reading a delta. So the deltas
    that arrive together are joined, and passed on by `flush`.
    """

    def __init__(self, on_text: Callable[[str], None]) -> None:
        self._on_text = on_text
        self._pieces: list[str] = []
        self._unflushed: list[str] = []
        # Until the visible text begins, we hold back its leading whitespace and what may be part of
        # a tag.
        self._blanks: list[str] = []
        self._held = ""
        # The tag that ends the block that is being skipped.
        self._closing = ""
        self._blocks = 0
        self.has_begun = False

    def add(self, piece: str) -> None:
        if not isinstance(piece, str):
            raise TypeError(f"its text is of type {type(piece).__name__}")
        if not self.has_begun:
            piece = self._skip_thinking(self._held + piece)
        if piece:
            self._unflushed.append(piece)

    def flush(self) -> None:
        if self._unflushed:
            self._pieces.append(text := "".join(self._unflushed))
            self._unflushed.clear()
            self._on_text(text)

    def _skip_thinking(self, text: str) -> str:
        """Return the visible part of `text`, which is empty while that has not begun."""
        position = 0
        while True:
            if self._closing:
                if (position := text.find(self._closing, position)) < 0:
                    self._held = text[-len(self._closing) :]
                    return ""
                position += len(self._closing)
                self._closing, self._blocks = "", self._blocks + 1
            space = _SPACE.match(text, position)
            assert space is not None
            position = space.end()
            if position and not self._blocks:
                self._blanks.append(space[0])
            self._held = start = text[position : position + _LONGEST_TAG]
            tags = _TAGS if self._blocks < _MOST_BLOCKS else ()
            if tag := next((tag for tag in tags if start.startswith(tag)), None):
                self._closing = tag.replace("<", "</")
                self._blanks.clear()
            elif any(tag.startswith(start) for tag in tags) or not start:
                return ""
            else:
                self.has_begun = True
                return "".join(self._blanks) + text[position:]

    def finish(self) -> str:
        """Return the text. If it is shorter than what was streamed, the runtime withdraws that."""
        if not self.has_begun:
            return "" if self._closing else "".join(self._blanks) + self._held
        text = "".join(self._pieces + self._unflushed)
        return _after_unopened_block(text) if "</think>" in text else text


def _after_unopened_block(text: str) -> str:
    """Drop the reasoning before a lone `</think>`.

    If the server's chat template wrote the opening tag, only the closing tag arrives.
    """
    for tag in islice(_CLOSING.finditer(text), _MOST_MENTIONS):
        before, after = text[: tag.start()], text[tag.end() :]
        if "<think>" in before:
            break
        if not _is_quoted(before) and _separates_texts(before.rpartition("\n")[2], after):
            return after.lstrip()
    return text


def _is_quoted(before: str) -> bool:
    """Whether the text `before` a tag leaves a code fence, a code span or a quotation open."""
    line = before.rpartition("\n")[2]
    return any(count % 2 for count in (before.count("```"), line.count("`"), line.count('"')))


def _separates_texts(line: str, after: str) -> bool:
    """Whether a tag stands between two texts. In the middle of a sentence, it is only mentioned."""
    # At the start of a line, the slice is empty and so counts as being in both strings.
    is_attached = line[-1:] not in " \t([{'\u2018\u201c"
    follows_a_sentence = line.rstrip()[-1:] in ".!?\u3002\u2026"
    first = after.lstrip(" ")[:1]
    if after.startswith(" ") and first not in ("\r", "\n"):
        starts_afresh = first.isalnum() and not first.islower()
    else:
        starts_afresh = first.isalnum() or first in ("\r", "\n", "{", "[", "<", "*", "#")
    return (is_attached or follows_a_sentence) and starts_afresh


def limited(parts: _Parts) -> _Parts:
    """Return `parts`, or raise `ModelError` if a reply has too many of them."""
    if len(parts) > MAX_PARTS:
        raise too_large_error(f"more than {MAX_PARTS} calls or other parts")
    return parts


def token_count(value: object) -> int:
    """Return a provider's count of tokens as an integer, or zero if it is not a valid count."""
    if not value:
        return 0
    if isinstance(value, str) and re.fullmatch("[0-9]{1,12}", value):
        return int(value)
    return int(value) if isinstance(value, int | float) and 0 < value < 1e12 else 0


def cost_in(usage: dict[str, Any]) -> float | None:
    """Return the cost that OpenRouter or xAI reports for a call, in US dollars.

    If the user brings their own key (`is_byok`), OpenRouter's `cost` is only its fee.
    """
    parts = [usage.get("cost")]
    if isinstance(ticks := usage.get("cost_in_usd_ticks"), int):
        parts = [ticks / 1e10]
    if usage.get("is_byok"):
        parts.append((usage.get("cost_details") or {}).get("upstream_inference_cost"))
    amounts = [part for part in parts if isinstance(part, int | float) and 0 <= part < 1e12]
    return float(sum(amounts)) if amounts == parts else None


def _storable(value: Any) -> Any:
    """Mask secrets and replace lone surrogates throughout a JSON value."""
    if isinstance(value, str):
        return redact(encodable(value))
    if isinstance(value, dict):
        return {encodable(key): _storable(item) for key, item in value.items()}
    return [_storable(item) for item in value] if isinstance(value, list) else value


def stream_cut_error() -> ModelError:
    problem = "the stream was cut before the reply was complete"
    return LostReply(problem, kind="connection", status=200, retryable=True)


def filter_error() -> ModelError:
    return ModelError("the provider's content filter stopped the reply", kind="refused", status=200)


def refusal_error(reason: str) -> ModelError:
    """Make the error for a model that explains, in OpenAI's `refusal` field, why it declines."""
    return ModelError(
        f"the model refused: {one_line(redact(reason), 1000)}", kind="refused", status=200
    )


def _unreadable(error: Exception) -> ModelError:
    return ModelError(
        f"the reply does not have this API's form ({type(error).__name__}: {error}). "
        "Check the settings api and base_url.",
        kind="bad_reply",
        status=200,
    )
