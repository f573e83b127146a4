"""Says where a request first differs from the recorded one that is most like it."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

import msgspec
from msgspec.structs import asdict

from ._takes import Prompt

_BEFORE, _AFTER = 30, 150
_NOTHING = object()


def nearest(prompt: Prompt, recorded: Sequence[Prompt]) -> int:
    """Its index. Of equals, the first wins."""

    def likeness(index: int) -> tuple[int, bool, int]:
        other = recorded[index]
        shared = _shared(prompt.messages, other.messages)
        extra = abs(len(prompt.messages) - len(other.messages))
        return shared, prompt.system == other.system, -extra

    return max(range(len(recorded)), key=likeness)


def first_difference(sent: Prompt, recorded: Prompt) -> str:
    path, now, then = next(_differences("", asdict(sent), asdict(recorded)))
    start = 0
    if isinstance(now, str) and isinstance(then, str):
        start = max(0, _shared(now, then) - _BEFORE)
    return f"{path.lstrip('.')} is {_shown(now, start)}, and was {_shown(then, start)}"


def _shared(one: Sequence[object], other: Sequence[object]) -> int:
    """How many items both begin with."""
    unlike = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(unlike, min(len(one), len(other)))


def _differences(path: str, now: Any, then: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(now, dict) and isinstance(then, dict):
        for key in {**now, **then}:
            inside = now.get(key, _NOTHING), then.get(key, _NOTHING)
            yield from _differences(f"{path}.{key}", *inside)
    elif isinstance(now, list) and isinstance(then, list):
        for index, pair in enumerate(zip_longest(now, then, fillvalue=_NOTHING)):
            yield from _differences(f"{path}[{index}]", *pair)
    elif now != then:
        yield path, now, then


def _shown(value: Any, start: int) -> str:
    if value is _NOTHING:
        return "absent"
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    end = start + _BEFORE + _AFTER
    text = ("…" if start else "") + text[start:end] + ("…" if len(text) > end else "")
    return repr(text) if isinstance(value, str) else text
