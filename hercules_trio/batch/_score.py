"""Scores a batch: compares fields of each answer with the columns that have the right values.

People write labels by hand, so case, spacing and the spelling of a number or a yes make no
difference. A row whose labels are all empty is not scored. One that ran and has no complete answer
is wrong, or a prompt that fails on its hardest rows would score best.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from .._util.errors import ConfigError, suggest
from .._util.secrets import redact
from .._util.text import one_line
from ._row_table import Mistake, Outcome, Score
from ._rows import Source, TypedCell, find_column, missing_column

# The field that stands for the whole answer, unless the typed answer has one of that name.
ANSWER = "answer"

_LISTED_MISTAKES = 5
# The 97.5th percentile of the normal distribution, for an interval of 95%.
_Z = 1.959964
_UNFINISHED = (None, "paused", "queued")
_BOOLEANS = {True: ("true", "yes", "y", "1"), False: ("false", "no", "n", "0")}
# The marks for thousands and for decimals that a number may have. `1,234` fits two of these.
_NUMBERS = [
    (
        re.compile(
            rf"[+-]?(?:[1-9]\d{{0,2}}(?:[{group}]\d{{3}}){{1,9}}|\d{{0,30}}){decimals}", re.A
        ),
        group,
        point,
    )
    for group, point, decimals in (
        (",", ".", r"(?:\.\d{1,30})?(?<=\d)"),
        (" ", ".", r"(?:\.\d{1,30})?(?<=\d)"),
        (".", ",", r",\d{1,30}"),
        (" ", ",", r",\d{1,30}"),
    )
]
# Programs that export a table often give each date this time.
_AT_MIDNIGHT = re.compile(r"(\d{4}-\d\d-\d\d)[ t]00:00(?::00)?")
_MISSING = object()


class _FieldComparison(NamedTuple):
    field: str
    expected: str
    given: str
    is_right: bool


class Scorer(Struct):
    """`expected` maps each field to the name of a column of the input."""

    expected: dict[str, str]

    @staticmethod
    def checked(
        expect: Mapping[str, str], columns: Collection[str], schema: dict[str, Any] | None
    ) -> "Scorer":
        """Refuse a misspelt field or column before anything is paid for."""
        fields, found = (schema or {}).get("properties"), {}
        for field, name in expect.items():
            if field != ANSWER and isinstance(fields, dict) and field not in fields:
                hint = suggest(field, [*fields, ANSWER])
                raise ConfigError(f"--expect: the answer has no field {field[:80]!r}{hint}")
            if (column := find_column(name, columns)) is None:
                raise ConfigError(f"--expect: {missing_column(name, columns)}")
            found[field] = column
        return Scorer(found)

    def labels_of(self, source: Source) -> dict[str, tuple[str, TypedCell | None]]:
        labels = {}
        for field, name in self.expected.items():
            # Each JSON line has keys of its own, which may be spelt differently.
            column = find_column(name, source.columns)
            if column is not None and source.columns[column].strip():
                labels[field] = source.columns[column], source.typed.get(column)
        return labels

    def is_correct(self, source: Source, outcome: Outcome | None) -> bool | None:
        """`None` means that the row is not scored."""
        comparisons = self._compare(source, outcome)
        return all(it.is_right for it in comparisons) if comparisons else None

    def score(self, rows: Iterable[tuple[Source, str, Outcome | None]]) -> Score:
        correct = scored = 0
        mistakes = Counter[tuple[str, str, str]]()
        for source, _, outcome in rows:
            if comparisons := self._compare(source, outcome):
                wrong = [it for it in comparisons if not it.is_right]
                correct, scored = correct + (not wrong), scored + 1
                mistakes.update((it.field, _short(it.expected), _short(it.given)) for it in wrong)
        commonest = mistakes.most_common(_LISTED_MISTAKES)
        listed = tuple(Mistake(*mistake, count) for mistake, count in commonest)
        return Score(correct, scored, *_wilson_interval(correct, scored), listed)

    def _compare(self, source: Source, outcome: Outcome | None) -> list[_FieldComparison]:
        if outcome is None or outcome.stop_reason in _UNFINISHED:
            return []
        output, comparisons = msgspec.json.decode(outcome.output), []
        for field, (label, typed) in self.labels_of(source).items():
            value = output.get(field, _MISSING) if isinstance(output, dict) else _MISSING
            if value is _MISSING and field == ANSWER:
                value = outcome.answer if output is None else output
            if not outcome.complete:
                given, is_right = f"({outcome.counts_as()})", False
            elif value is _MISSING:
                given, is_right = "(missing)", False
            else:
                given = value if isinstance(value, str) else msgspec.json.encode(value).decode()
                is_right = _matches(value, label, typed)
            comparisons.append(_FieldComparison(field, label, given, is_right))
        return comparisons


def _matches(value: Any, label: str, typed: TypedCell | None = None) -> bool:
    text = _folded(label)
    if isinstance(value, bool):
        return text in _BOOLEANS[value]
    # A cell may show `25%` or `$1.50`, and hold 0.25 or 1.5. It is shown with a decimal point.
    numbers = _numbers_in(text.replace(",", "") if typed else text)
    if typed is not None:
        numbers.add(Decimal(f"{typed[0]:.15g}"))
    if isinstance(value, int | float):
        return Decimal(repr(value)) in numbers
    if isinstance(value, str):
        given = _folded(value)
        # A number with a zero in front is a code, and `007` is not `7`.
        are_codes = any(re.match("0[0-9]", it) for it in (given, text))
        return given == text or (not are_codes and bool(_numbers_in(given) & numbers))
    if value is None:
        return text in ("null", "none")
    try:
        expected = msgspec.json.decode(label)
    except (msgspec.DecodeError, RecursionError):
        expected = None
    if not isinstance(value, list):
        return bool(value == expected)
    if isinstance(expected, list):
        labels = [
            it if isinstance(it, str) else msgspec.json.encode(it).decode() for it in expected
        ]
        return len(value) == len(labels) and all(map(_matches, value, labels))
    # A list may be written as `red, green`, in any order.
    labels = re.split("[,;]", label)
    if len(value) != len(labels):
        return False
    for item in value:
        if (found := next((it for it in labels if _matches(item, it)), None)) is None:
            return False
        labels.remove(found)
    return True


def _folded(text: str) -> str:
    """A model often ends a one-word answer with a full stop."""
    words = unicodedata.normalize("NFKC", text).casefold().replace("\N{MINUS SIGN}", "-").split()
    folded = " ".join(words).removesuffix(".")
    return date[1] if (date := _AT_MIDNIGHT.fullmatch(folded)) else folded


def _numbers_in(text: str) -> set[Decimal]:
    return {
        Decimal(text.replace(thousands, "").replace(point, "."))
        for pattern, thousands, point in _NUMBERS
        if pattern.fullmatch(text)
    }


def _short(text: str) -> str:
    return one_line(redact(text[:8192]), 40)


def _wilson_interval(correct: int, scored: int) -> tuple[float, float]:
    """Unlike the usual interval, Wilson's stays honest for few rows and for scores near 0 or 1."""
    if not scored:
        return 0.0, 1.0
    middle = correct + _Z**2 / 2
    spread = _Z * math.sqrt(correct * (scored - correct) / scored + _Z**2 / 4)
    low, high = ((middle + sign * spread) / (scored + _Z**2) for sign in (-1, +1))
    return max(0.0, low), min(1.0, high)
