"""Valid JSON of the wrong shape, which mutations of a text seldom make, is refused or read."""

import json

import pytest

from hercules_trio.http._access import Refusal
from hercules_trio.http._turn import MAX_DEPTH
from tests.fuzz.targets import TARGETS

NAMES = ["responses_body", "chat_body", "ag_ui_body"]
VALUES = [None, True, -1, 10**30, 0.5, "", "\0", [], [[]], [{}], {}, {"type": []}]


def variations(value):
    """Copies of `value` in which one part, at any depth, is replaced or left out."""
    yield from VALUES
    if isinstance(value, dict):
        for name, part in value.items():
            yield {other: it for other, it in value.items() if other != name}
            yield from (value | {name: it} for it in variations(part))
    elif isinstance(value, list):
        for index, part in enumerate(value):
            yield from ([*value[:index], it, *value[index + 1 :]] for it in variations(part))


@pytest.mark.parametrize("name", NAMES)
def test_any_part_of_a_body_may_have_any_type(name):
    target, escaped = TARGETS[name], []
    for sample in target.samples:
        for text in map(json.dumps, variations(json.loads(sample))):
            try:
                target.read(text, 0)
            except Exception as error:
                escaped.append((repr(error), text))
    assert escaped == []


@pytest.mark.parametrize("name", NAMES)
def test_a_deep_body_is_refused_before_it_can_overflow_the_stack(name):
    target = TARGETS[name]

    def read(depth):
        deep = "[" * depth + "]" * depth
        return target.read(f'{{"model": {deep}, {target.samples[0][1:]}', 0)

    assert not isinstance(read(MAX_DEPTH - 1), Refusal)
    assert all(isinstance(read(depth), Refusal) for depth in (MAX_DEPTH, 900, 100_000))
