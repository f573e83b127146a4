"""Gives tools to a model that has no native tool calls."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Literal, get_args

import msgspec

from .._bounds.resource import Resource
from .._data.errors import ConfigError
from .._data.messages import Message
from .._model.model import AccountedRequest, Model, ModelEntry, ModelReply, ModelRequest
from . import _text_protocol as protocol

ToolCalls = Literal["native", "text"]


def check_tool_calls(given: object) -> None:
    if given not in (None, *get_args(ToolCalls)):
        raise ConfigError(f'tool_calls must be "native" or "text", not {given!r:.80}')


class TextToolsModel(Resource):
    """Wraps a model so that it calls tools by writing `{"action": name, "arguments": {…}}`.

    The JSON may be bare or fenced. A server that can hold a reply to a JSON Schema is asked to.
    """

    def __init__(self, model: Model) -> None:
        entry = ModelEntry.of(model)
        self._model = model
        self.name = entry.name
        self.prices = entry.prices
        self.max_output_tokens = entry.max_output_tokens
        self.max_retries = entry.max_retries
        self.provider = entry.provider
        self.extra_bytes = entry.extra_bytes
        self.least_image_bound = entry.least_image_bound
        self.max_concurrency: int | None = getattr(model, "max_concurrency", None)

    @property
    def context_tokens(self) -> int | None:
        return getattr(self._model, "context_tokens", None)

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[None]:
        model = self._model
        async with model if isinstance(model, AbstractAsyncContextManager) else nullcontext():
            yield

    async def complete(self, request: ModelRequest, /) -> ModelReply:
        return await complete_as_text(self._model.complete, request)


async def complete_as_text(
    complete: Callable[[ModelRequest], Awaitable[ModelReply]],
    request: ModelRequest,
    examples: Sequence[Message] = (),
) -> ModelReply:
    """One turn in the text protocol, after any worked `examples`."""
    finish = protocol.finish_name(request) if request.tools else None
    messages = protocol.as_text([*examples, *request.messages], finish)
    inner = msgspec.structs.replace(
        request, messages=tuple(messages), tools=(), reply_schema=request.output_schema
    )
    reader = None
    if finish:
        reader = protocol.ReplyReader(request)
        inner.system = protocol.system_text(request)
        inner.reply_schema = protocol.reply_schema(request)
        inner.on_text = reader.add
    try:
        reply = await complete(inner)
    finally:
        request.usage = inner.usage
        if isinstance(request, AccountedRequest) and isinstance(inner, AccountedRequest):
            request.is_output_counted = inner.is_output_counted
    return reader.read(reply) if reader else reply
