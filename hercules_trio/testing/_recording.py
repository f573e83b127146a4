"""The file format of a `Cassette`, and the conversion of requests and replies to and from it.

A cassette is indented JSON, with the model's `Traits` and a list of calls. To keep the file short
and readable, a call that `follows` an earlier call lists only its new messages. The format is
released: the fields of these structs are its JSON keys, and must not be renamed.
"""

from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from .._model import ModelError, ModelReply, ModelRequest, PausedReply, StatedAnswer, UnstartedReply
from .._repair.json_calls import RepairableCall
from .._skills import without_folder
from .._types.messages import AssistantMessage, Message, ToolCall, ToolMessage
from .._types.prices import Prices
from .._types.result import TokenUsage
from .._util.errors import ConfigError
from .._util.files import read_text, save
from .._util.secrets import redact
from .._util.text import encodable

Json = dict[str, Any]
ReplyKind = Literal["reply", "paused", "unstarted", "stated"]

_REPLIES: dict[ReplyKind, type[ModelReply]] = {
    "reply": ModelReply,
    "paused": PausedReply,
    "unstarted": UnstartedReply,
    "stated": StatedAnswer,
}
# These failures affect the next request, so a replay needs them. Other failures, such as a rate
# limit, were accidents of the moment and are not recorded.
RECORDED_FAILURES = ("context_overflow", "empty_reply", "bad_tool_call", "refused")

VERSION = 1
MAX_BYTES = 64 * 2**20


class _Stored(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """The options that every object in the file shares."""


class Traits(_Stored, kw_only=True):
    """The model's attributes that change what the runtime sends or charges."""

    name: str
    provider: str | None = None
    prices: Prices | None = None
    max_output_tokens: int | None = None
    context_tokens: int | None = None
    max_retries: int | None = None
    extra_bytes: int | None = None
    least_image_bound: int | None = None
    has_default_cap: bool | None = None
    is_scripted: bool | None = None
    uncapped_tokens: int | None = None


class Prompt(_Stored, kw_only=True):
    """The parts of a request that a replay compares.

    It leaves out what varies between runs: the remaining time and budget, call ids, the provider's
    state and the path of a skill's folder. Attachments are compared by their SHA-256.
    """

    system: str = ""
    tools: list[Json] = []
    output_schema: Json | None = None
    messages: list[Json] = []
    tools_enabled: bool = True

    @classmethod
    def of(cls, request: ModelRequest) -> "Prompt":
        prompt = cls(
            system=without_folder(request.system),
            tools=msgspec.to_builtins(list(request.tools)),
            output_schema=request.output_schema,
            messages=[_comparable(message) for message in request.messages],
            tools_enabled=request.tools_enabled,
        )
        # A round trip through JSON makes the prompt equal to its own copy from a file.
        return msgspec.json.decode(redact(msgspec.json.encode(prompt).decode()), type=cls)


class RecordedCall(_Stored, kw_only=True):
    """A tool call in a reply."""

    name: str
    arguments: Json = {}
    id: str = ""
    error: str | None = None
    # The repaired arguments, if they were invalid JSON with only one plausible meaning.
    reading: Json | None = None

    def as_call(self) -> ToolCall:
        if self.reading is None:
            return ToolCall(self.id, self.name, self.arguments, self.error)
        return RepairableCall(self.id, self.name, self.arguments, self.error, reading=self.reading)


class Reply(_Stored, kw_only=True):
    text: str = ""
    tool_calls: list[RecordedCall] = []
    usage: TokenUsage | None = None
    truncated: bool = False
    kind: ReplyKind = "reply"
    provider_state: Json | None = None
    # The model's count of the prompt's tokens, if a tight limit asked for one before the call.
    counted: int | None = None

    @classmethod
    def of(cls, reply: ModelReply, usage: TokenUsage | None) -> "Reply":
        return cls(
            text=encodable(reply.text),
            tool_calls=[RecordedCall(**msgspec.structs.asdict(call)) for call in reply.tool_calls],
            usage=reply.usage or usage,
            truncated=reply.truncated,
            kind=next((name for name, kind in _REPLIES.items() if type(reply) is kind), "reply"),
            provider_state=reply.provider_state,
        )

    def replay(self, request: ModelRequest) -> ModelReply:
        calls = tuple(call.as_call() for call in self.tool_calls)
        return _REPLIES[self.kind](
            self.text, calls, self.usage, self.truncated, self.provider_state
        )


class Failure(_Stored, kw_only=True):
    """A `ModelError` of one of the kinds in `RECORDED_FAILURES`."""

    kind: str
    message: str
    status: int | None = None
    retryable: bool = False
    usage: TokenUsage | None = None
    # The model's context window after the failure, from which it may have learnt the size.
    context_tokens: int | None = None

    @classmethod
    def of(cls, error: ModelError, usage: TokenUsage | None, window: int | None) -> "Failure":
        return cls(
            kind=error.kind,
            message=error.message,
            status=error.status,
            retryable=error.retryable,
            usage=usage,
            context_tokens=window,
        )

    def replay(self, request: ModelRequest) -> ModelReply:
        request.usage = self.usage
        raise ModelError(
            self.message,
            kind=self.kind,
            status=self.status,
            retryable=self.retryable,
            retry_after=0.0,
        )


class Exchange(Struct, eq=False):
    """One model call in memory, with its complete prompt."""

    prompt: Prompt
    outcome: Reply | Failure


class _Call(_Stored, kw_only=True):
    number: int
    # The number of an earlier call. If it is set, `request` has only the messages after those of
    # that call, and shares its system text, tools and schema.
    follows: int | None = None
    request: Prompt
    reply: Reply | None = None
    failure: Failure | None = None


class _File(_Stored, kw_only=True):
    cassette: int
    model: Traits
    calls: list[_Call]


class _Versioned(Struct):
    """The version alone, which is checked before the rest of the file is decoded."""

    cassette: int


class CassetteWriter:
    """Rewrites the file after each call, so that an interrupted test keeps what it paid for."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._prompts: list[Prompt] = []
        # The JSON of each call, indented for its place in the file, so that it is formatted once.
        self._calls: list[str] = []
        self._traits: Traits | None = None

    def add(self, exchange: Exchange, traits: Traits) -> None:
        """Save a call. Only the first `traits` are kept, as a replay must begin with those."""
        self._traits = self._traits or traits
        prompt, outcome = exchange.prompt, exchange.outcome
        call = _Call(
            number=len(self._calls) + 1,
            request=prompt,
            reply=outcome if isinstance(outcome, Reply) else None,
            failure=outcome if isinstance(outcome, Failure) else None,
        )
        for number in range(len(self._prompts), 0, -1):
            earlier = self._prompts[number - 1]
            if prompt.messages[: len(earlier.messages)] != earlier.messages:
                continue
            rest = _messages_after(prompt, len(earlier.messages))
            if _joined(earlier, rest) == prompt:
                call.follows, call.request = number, rest
                break
        formatted = "    " + _formatted(call).replace("\n", "\n    ")
        empty = _formatted(_File(cassette=VERSION, model=self._traits, calls=[]))
        start, _, end = empty.rpartition("[]")
        calls = ",\n".join([*self._calls, formatted])
        # The whole text is masked each time, since a secret may have become known after its call.
        data = redact(f"{start}[\n{calls}\n  ]{end}\n").encode()
        if len(data) > MAX_BYTES:
            raise ConfigError(f"{self._path}: larger than the limit of {MAX_BYTES >> 20} MiB")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        save(self._path, data)
        self._prompts.append(prompt)
        self._calls.append(formatted)


def read_cassette(path: Path) -> tuple[Traits, list[Exchange]]:
    """Return a file's model and calls, or raise `ConfigError` if it cannot be replayed."""
    text = read_text(path, MAX_BYTES)
    try:
        if (version := msgspec.json.decode(text, type=_Versioned).cassette) != VERSION:
            raise ValueError(f"it is of version {version}, and this release reads {VERSION}")
        file = msgspec.json.decode(text, type=_File)
        exchanges: dict[int, Exchange] = {}
        for call in file.calls:
            if call.number in exchanges:
                raise ValueError(f"two calls have the number {call.number}")
            exchanges[call.number] = _exchange_of(call, exchanges)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ConfigError(
            f"{path} cannot be replayed: {error}. To record a cassette there, delete it"
        ) from None
    return file.model, list(exchanges.values())


def _formatted(value: _Stored) -> str:
    return msgspec.json.format(msgspec.json.encode(value).decode(), indent=2)


def _comparable(message: Message) -> Json:
    fields: Json = {"role": message.role, "content": message.content}
    if isinstance(message, AssistantMessage) and message.tool_calls:
        fields["tool_calls"] = [
            {"name": c.name, "arguments": c.arguments} for c in message.tool_calls
        ]
    if isinstance(message, ToolMessage):
        fields["name"] = message.name
        if message.is_error:
            fields["is_error"] = True
    if message.attachments:
        fields["attachments"] = [
            {"name": item.name, "media_type": item.media_type, "sha256": item.digest}
            for item in message.attachments
        ]
    return fields


def _exchange_of(call: _Call, earlier: dict[int, Exchange]) -> Exchange:
    if (outcome := call.reply or call.failure) is None:
        raise ValueError(f"call {call.number} has no reply")
    if call.follows is None:
        return Exchange(call.request, outcome)
    if call.follows not in earlier:
        raise ValueError(f"call {call.number} follows {call.follows}, which is not before it")
    return Exchange(_joined(earlier[call.follows].prompt, call.request), outcome)


def _messages_after(prompt: Prompt, known: int) -> Prompt:
    return Prompt(messages=prompt.messages[known:], tools_enabled=prompt.tools_enabled)


def _joined(earlier: Prompt, rest: Prompt) -> Prompt:
    messages = earlier.messages + rest.messages
    return replace(earlier, messages=messages, tools_enabled=rest.tools_enabled)
