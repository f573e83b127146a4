"""Turns a number in a workbook into the text that the user sees, given its cell's format.

A workbook stores `007` as the number 7 with the format `000`, and a date as a count of days. Dates
are always written year first, because a model cannot tell which part of `03/04/2026` is the month,
and the usual format leaves that to each reader's own locale.
"""

import operator
import re
from collections.abc import Callable
from datetime import datetime, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from openpyxl.utils.datetime import from_excel

GENERAL = "General"

# A format has quoted text, escaped or padding characters, parts in brackets, and single characters.
_TOKEN = re.compile(r'"[^"]*"?|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|e[+-]|.', re.I | re.S)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)\s*(-?\d+(?:\.\d+)?)\]")
_ELAPSED = re.compile(r"\[(h+|m+|s+)\]")
_DECIMAL_SECONDS = re.compile(r"s\]?[.,]0")
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    "=": operator.eq,
    ">": operator.gt,
    ">=": operator.ge,
    "<>": operator.ne,
}
_DIGITS = ("0", "#", "?")
# Spreadsheets round half up. The largest number has 309 digits, and a format 255 characters.
_ROUNDING = Context(prec=1200, rounding=ROUND_HALF_UP)
_LONGEST_FORMAT = 255


class _Section(NamedTuple):
    """A format has up to three sections for numbers, usually: positive, negative and zero."""

    tokens: tuple[str, ...]
    applies_to: Callable[[float], bool] | None


def text_of(number: float, number_format: str) -> str:
    """Raises `ValueError` or `OverflowError` for a date that does not exist."""
    if number_format == GENERAL:
        return _general(number)
    sections = _sections(number_format)
    if kind := date_kind(number_format):
        return _date_text(number, kind, sections[0].tokens.count("0") if "s" in kind else 0)
    section, has_own_sign = _section_for(number, sections)
    text = _number_text(abs(number), section.tokens).strip()
    is_negative = (
        number < 0 and not has_own_sign and text != _number_text(0, section.tokens).strip()
    )
    return f"-{text}" if is_negative else text


@lru_cache(maxsize=1024)
def date_kind(number_format: str) -> str:
    """A letter for each that the format shows: a `d`ate, `m`inutes, `s`econds, `e`lapsed time."""
    tokens = [token.lower() for token in _sections(number_format)[0].tokens]
    elapsed = [found[1][0] for token in tokens if (found := _ELAPSED.fullmatch(token))]
    letters = {token for token in tokens if token in ("y", "d", "m", "h", "s")}.union(elapsed)
    # In a format such as `0.0 m`, the letter is a unit. Only seconds can have decimal places.
    if any(token in _DIGITS for token in tokens) and not _DECIMAL_SECONDS.search("".join(tokens)):
        return ""
    has_time = bool(elapsed or letters & {"h", "s"})
    has_date = bool(letters & {"y", "d"}) or (letters == {"m"} and not has_time)
    return "d" * has_date + "m" * has_time + "s" * ("s" in letters) + "e" * bool(elapsed)


@lru_cache(maxsize=1024)
def _sections(number_format: str) -> list[_Section]:
    parts: list[list[str]] = [[]]
    for token in _TOKEN.findall(number_format[:_LONGEST_FORMAT]):
        if token == ";":
            parts.append([])
        else:
            parts[-1].append(token)
    return [_Section(tuple(tokens), _condition_in(tokens)) for tokens in parts[:3]]


def _condition_in(tokens: list[str]) -> Callable[[float], bool] | None:
    found = next(filter(None, map(_CONDITION.fullmatch, tokens)), None)
    return found and (lambda number: _COMPARISONS[found[1]](number, float(found[2])))


def _section_for(number: float, sections: list[_Section]) -> tuple[_Section, bool]:
    """Return the section, and whether it is for negative numbers and so writes their sign."""
    if any(section.applies_to for section in sections):
        fitting = (it for it in sections if it.applies_to is None or it.applies_to(number))
        section = next(fitting, _Section((GENERAL,), None))
        if {"-", "(", "\\-", "\\("} & set(section.tokens[:3]):
            return section, True
        # A section that only negative numbers reach may have a word of its own for the sign.
        if number >= 0 or section.applies_to is None or section.applies_to(0):
            return section, False
        positive, _ = _section_for(-number, sections)
        return section, _prefix_of(section) not in ("", _prefix_of(positive))
    # A last section with `@` is for text.
    own = [section for section in sections if "@" not in section.tokens] or sections
    if number < 0 and len(own) > 1:
        # A colour may be all that marks the number as negative, and text has no colours.
        literals = [list(filter(None, map(_literal, it.tokens))) for it in own[:2]]
        return own[1], "".join(literals[0]).strip() != "".join(literals[1]).strip()
    return own[2 if number == 0 and len(own) > 2 else 0], False


def _prefix_of(section: _Section) -> str:
    """The text that a section writes before its first digit."""
    before = takewhile(lambda it: it not in _DIGITS and it.lower() != "general", section.tokens)
    return "".join(map(_literal, before)).strip(" .")


def _general(number: float) -> str:
    """Spreadsheets show 15 digits, which hides the error in a sum such as 0.1 + 0.2."""
    if isinstance(number, int):
        return str(number)
    rounded = Decimal(f"{number:.15g}")
    return f"{rounded:f}" if -10 < rounded.adjusted() < 21 else f"{number:.15g}"


def _number_text(number: float, tokens: tuple[str, ...]) -> str:
    places = [index for index, token in enumerate(tokens) if token in _DIGITS]
    # A fraction or an exponent would hide most of the number, which is then written in full.
    is_fraction = tokens.count("/") == 1 and tokens.index("/") - 1 in places
    if is_fraction or any(token.lower() in ("e+", "e-", "@") for token in tokens):
        return _general(number)
    if not places:
        return "".join(
            _general(number) if it.lower() == "general" else _literal(it) for it in tokens
        )
    point = tokens.index(".") if "." in tokens else len(tokens)
    whole, fraction = [it for it in places if it < point], [it for it in places if it > point]
    commas = [index for index, token in enumerate(tokens) if token == ","]
    # A comma between digits groups thousands, and one straight after them divides by a thousand.
    is_grouped = any(whole and whole[0] < it < whole[-1] for it in commas)
    scaling = [it for it in commas if it > places[-1] and {*tokens[places[-1] + 1 : it]} <= {","}]
    value = Decimal(_general(number)).scaleb(2 * tokens.count("%") - 3 * len(scaling), _ROUNDING)
    before, _, after = f"{_ROUNDING.quantize(value, Decimal(10) ** -len(fraction)):f}".partition(
        "."
    )
    zeros = next((len(whole) - n for n, it in enumerate(whole) if tokens[it] == "0"), 0)
    before = before.lstrip("0").zfill(zeros)
    pieces = [_literal(token) for token in tokens]
    for index in (*places, *(it for it in commas if it < places[-1] or it in scaling)):
        pieces[index] = ""
    if is_grouped:
        before = re.sub(r"(?<=\d)(?=(?:\d{3})+$)", ",", before)
    else:
        # Digits fill their places from the right, around any text, as in `000-00-0000`.
        for index in reversed(whole[1:]):
            pieces[index], before = before[-1:], before[:-1]
    first = whole[0] if whole else point
    pieces[first] = before + pieces[first]
    needed = max((n for n, it in enumerate(fraction, 1) if tokens[it] == "0"), default=0)
    for index, digit in zip(fraction, after.rstrip("0").ljust(needed, "0"), strict=False):
        pieces[index] = digit
    if fraction and not pieces[fraction[0]]:
        pieces[point] = pieces[point].removesuffix(".")
    return "".join(pieces)


def _literal(token: str) -> str:
    if token[0] == '"':
        return token.strip('"')
    if token[0] == "\\":
        return token[1:]
    if token.startswith("[$"):
        # This is a currency's sign, with the code of a locale after a hyphen.
        return token[2:-1].partition("-")[0]
    return "" if token[0] in "[_*" else token


def _date_text(days: float, kind: str, decimals: int) -> str:
    # A time is stored as a fraction of a day, which may fall just short of a whole second.
    decimals = min(decimals, 6)
    time = abs(days) if "e" in kind else days % 1
    seconds, rest = divmod(round(time * 86400 * 10**decimals), 10**decimals)
    fraction = f".{rest:0{decimals}}" if decimals else ""
    if "e" in kind:
        minutes, seconds = divmod(seconds, 60)
        text = f"{'-' * (days < 0)}{minutes // 60}:{minutes % 60:02}"
        return f"{text}:{seconds:02}{fraction}" if "s" in kind else text
    moment = datetime.min + timedelta(seconds=seconds)
    parts = [f"{moment:%H:%M:%S}{fraction}" if "s" in kind else f"{moment:%H:%M}"] * ("m" in kind)
    if "d" in kind:
        # The library takes day 0 for a time alone. Spreadsheets show it as the day before 1900.
        day = int(days // 1) + moment.day - 1
        parts.insert(0, from_excel(day).date().isoformat() if day else "1899-12-31")
    return " ".join(parts)
