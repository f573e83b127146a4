"""`Cassette`, a model that records a real model once and replays it from then on.

`_recording.py` has the file format. This module matches requests to recorded calls, and explains
the difference when none matches.
"""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from itertools import zip_longest
from pathlib import Path
from typing import Any, Self

import msgspec
import trio
from msgspec.structs import asdict

from .._model import OPTIONAL_ATTRIBUTES, Model, ModelError, ModelReply, ModelRequest, check_model
from .._util.errors import ConfigError
from .._util.log import logger
from ._recording import (
    RECORDED_FAILURES,
    CassetteWriter,
    Exchange,
    Failure,
    Prompt,
    Reply,
    Traits,
    read_cassette,
)

# How many characters an error shows before and after the first difference.
_BEFORE, _AFTER = 30, 150
_ABSENT = object()


class Cassette:
    """A model that records `model` if `path` does not exist, and otherwise replays that file.

    A replay never calls or opens `model`, but tools really run. Requests are matched by their
    content, in any order. A request that was not recorded fails with a `model_error` of the kind
    `cassette`, whose message shows the first difference.
    """

    def __new__(cls, path: str | os.PathLike[str], model: Model | None = None) -> "Cassette":
        # An agent must be entered with `async with` if its model is a context manager. A replay
        # should not need that, so only a cassette that records such a model is a context manager
        # itself.
        opens = isinstance(model, AbstractAsyncContextManager) and not os.path.exists(path)
        return super().__new__(_OpeningCassette if opens else cls)

    def __init__(self, path: str | os.PathLike[str], model: Model | None = None) -> None:
        self._path = Path(path).absolute()
        self._writer: CassetteWriter | None = None
        self._exchanges: list[Exchange] = []
        # While recording, this is the real model. In a replay, it is the `Traits` from the file.
        self._source: Any = model
        if self._path.exists():
            self._source, self._exchanges = read_cassette(self._path)
        elif model is None:
            raise ConfigError(f"there is no cassette at {self._path}: give a model to record")
        else:
            check_model(model)
            self._writer = CassetteWriter(self._path)
        self._replayed: set[Exchange] = set()
        # This spares a request from being compared with every recorded call.
        self._by_texts: dict[tuple[str, ...], list[Exchange]] = {}
        for exchange in self._exchanges:
            self._by_texts.setdefault(_texts_of(exchange.prompt), []).append(exchange)

    def __getattr__(self, name: str) -> Any:
        """Read an attribute of the model each time, since its server may change the value."""
        if name in OPTIONAL_ATTRIBUTES and (value := getattr(self._source, name, None)) is not None:
            return value
        if name == "name":
            return type(self._source).__name__
        raise AttributeError(name)

    async def complete(self, request: ModelRequest, /) -> ModelReply:
        prompt = Prompt.of(request)
        if self._writer is not None:
            return await self._record(request, prompt, self._writer)
        await trio.lowlevel.checkpoint()
        outcome = copy.deepcopy(self._find(prompt).outcome)
        if isinstance(outcome, Failure) and outcome.context_tokens:
            self._source.context_tokens = outcome.context_tokens
        return outcome.replay(request)

    async def count_tokens(self, request: ModelRequest, /) -> int | None:
        """Count a prompt for a tight limit. The count is recorded with the reply to that prompt."""
        if self._writer is None:
            found = (exchange.outcome for exchange in self._recorded(Prompt.of(request)))
            return next((it.counted for it in found if isinstance(it, Reply) and it.counted), None)
        count = getattr(self._source, "count_tokens", None)
        counted: int | None = await count(request) if count else None
        request.cache[self] = counted
        return counted

    async def _record(
        self, request: ModelRequest, prompt: Prompt, writer: CassetteWriter
    ) -> ModelReply:
        # Read the traits before the call, which may change the context window that shaped this
        # request.
        known: dict[str, Any] = {it: getattr(self, it, None) for it in Traits.__struct_fields__}
        traits = Traits(**known)
        try:
            reply: ModelReply = await self._source.complete(request)
        except ModelError as error:
            if error.kind in RECORDED_FAILURES:
                failure = Failure.of(error, request.usage, getattr(self, "context_tokens", None))
                writer.add(Exchange(prompt, failure), traits)
            raise
        # Record a copy, because a policy may change the arguments that it is shown.
        recorded = copy.deepcopy(Reply.of(reply, request.usage))
        recorded.counted = request.cache.pop(self, None)
        writer.add(Exchange(prompt, recorded), traits)
        return reply

    def _recorded(self, prompt: Prompt) -> list[Exchange]:
        """Return the calls that had this prompt, in the order in which they were recorded."""
        similar = self._by_texts.get(_texts_of(prompt), ())
        return [exchange for exchange in similar if exchange.prompt == prompt]

    def _find(self, prompt: Prompt) -> Exchange:
        """Identical requests get their replies in the recorded order, and then the last again."""
        equal = self._recorded(prompt)
        if not equal:
            problem = self._mismatch(prompt)
            # Log it too, because the error of a sub-agent or of a model with a fallback reaches no
            # result.
            logger.error("%s", problem)
            raise ModelError(problem, kind="cassette")
        exchange = next(
            (exchange for exchange in equal if exchange not in self._replayed), equal[-1]
        )
        self._replayed.add(exchange)
        return exchange

    def _mismatch(self, prompt: Prompt) -> str:
        exchanges, remedy = self._exchanges, f"To record again, delete {self._path}"
        if not exchanges:
            return f"the cassette has no calls. {remedy}"
        unused_first = sorted(exchanges, key=self._replayed.__contains__)
        exchange = unused_first[_nearest(prompt, [exchange.prompt for exchange in unused_first])]
        difference = _first_difference(prompt, exchange.prompt)
        number = exchanges.index(exchange) + 1
        known = len(exchange.prompt.messages)
        if len(prompt.messages) > known and prompt.messages[:known] == exchange.prompt.messages:
            return f"the recording ends after call {number}, and the request goes on. {remedy}"
        return f"the request differs from call {number} of the cassette: {difference}. {remedy}"


class _OpeningCassette(Cassette):
    """A cassette that records a model which has to be opened."""

    async def __aenter__(self) -> Self:
        await self._source.__aenter__()
        return self

    async def __aexit__(self, *failure: Any) -> None:
        await self._source.__aexit__(*failure)


def _texts_of(prompt: Prompt) -> tuple[str, ...]:
    return prompt.system, *(str(message.get("content")) for message in prompt.messages)


def _nearest(prompt: Prompt, recorded: Sequence[Prompt]) -> int:
    """Return the index of the recorded prompt that is most like `prompt`. The first wins a tie."""

    def similarity(index: int) -> tuple[int, bool, int]:
        other = recorded[index]
        shared = _common_prefix(prompt.messages, other.messages)
        extra = abs(len(prompt.messages) - len(other.messages))
        return shared, prompt.system == other.system, -extra

    return max(range(len(recorded)), key=similarity)


def _first_difference(sent: Prompt, recorded: Prompt) -> str:
    path, now, then = next(_differences("", asdict(sent), asdict(recorded)))
    start = 0
    if isinstance(now, str) and isinstance(then, str):
        start = max(0, _common_prefix(now, then) - _BEFORE)
    return f"{path.lstrip('.')} is {_excerpt(now, start)}, and was {_excerpt(then, start)}"


def _common_prefix(one: Sequence[object], other: Sequence[object]) -> int:
    """Return the number of leading items that two sequences share."""
    differing = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _differences(path: str, now: Any, then: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield the path and the two values at each place where two JSON values differ."""
    if isinstance(now, dict) and isinstance(then, dict):
        for key in {**now, **then}:
            inside = now.get(key, _ABSENT), then.get(key, _ABSENT)
            yield from _differences(f"{path}.{key}", *inside)
    elif isinstance(now, list) and isinstance(then, list):
        for index, pair in enumerate(zip_longest(now, then, fillvalue=_ABSENT)):
            yield from _differences(f"{path}[{index}]", *pair)
    elif now != then:
        yield path, now, then


def _excerpt(value: Any, start: int) -> str:
    if value is _ABSENT:
        return "absent"
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    end = start + _BEFORE + _AFTER
    text = ("…" if start else "") + text[start:end] + ("…" if len(text) > end else "")
    return repr(text) if isinstance(value, str) else text
