"""Renders the templates, and has the functions that they use to write values for people.

Jinja escapes every value, which keeps markup from taking effect. That is not enough for an
approval, because text can also mislead with characters that are invisible, that reorder a line or
that look like others. `exact` makes those visible, and `rows_of` gives each value a row of its own,
so that no string can pass for another argument.
"""

import json
import re
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple
from urllib.parse import urlencode

import jinja2
import regex
from markupsafe import Markup, escape

from ... import RunInfo, Step, Usage

# Characters that show as nothing or as a space, or that change how the text around them is shown.
_HIDDEN = r"[[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800]--[\n\t\x20]]"
_FOREIGN = r"[\p{Cyrillic}\p{Greek}\p{Armenian}\p{Cherokee}]"
_has_hidden = regex.compile(_HIDDEN, regex.V1).search
_MISLEADING = regex.compile(
    rf"(?P<hidden>{_HIDDEN})|(?P<gap>\n(?:[ \t]*+\n){{3,}}+)"
    r"|(?P<spaces> {80,}+|(?= {0,15}\t)[ \t]{16,}+)"
    # A browser would swap the words and numbers around a right-to-left word.
    r"|(?P<leftwards>(?:[\p{bc=R}\p{bc=AL}\p{bc=AN}]\p{M}*+)++)"
    # Latin words may have look-alikes from other alphabets in them.
    rf"|(?P<foreign>(?<=[A-Za-z]){_FOREIGN}++|(?<!{_FOREIGN}){_FOREIGN}++(?=[A-Za-z]))",
    regex.V1,
)
# Prose needs its joiners and its wide spaces, so only these are marked in it.
_CONTROL = re.compile(
    "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\U000e0000-\U000e007f]"
)
_KINDS = {
    int: "number",
    float: "number",
    bool: "true or false",
    list: "empty list",
    dict: "empty object",
    type(None): "no value",
}
# A row repeats this much of the path that it shares with the row before.
_REPEATED_PARTS, _REPEATED_CHARS = 3, 40
# Providers do not cache a shorter prompt.
_LEAST_CACHED_TOKENS = 1024

# For each stop reason: its words, and the colour of its badge.
_STOPS = {
    "answered": ("Answered", "good"),
    "paused": ("Waiting", "wait"),
    "queued": ("Queued", "live"),
    "cancelled": ("Cancelled", "plain"),
    "timeout": ("Out of time", "bad"),
    "max_iterations": ("Out of rounds", "bad"),
    "max_tool_calls": ("Out of tool calls", "bad"),
    "max_total_tokens": ("Out of tokens", "bad"),
    "max_cost_usd": ("Out of money", "bad"),
    "max_recursion_depth": ("Too deep", "bad"),
    "max_output_tokens": ("Reply cut off", "bad"),
    "repeated_calls": ("Repeated calls", "bad"),
    "account_exhausted": ("Account used up", "bad"),
    "model_error": ("Model failed", "bad"),
    "store_error": ("Store failed", "bad"),
    "blocked": ("Blocked", "bad"),
}
_OUTCOMES = {
    "ok": ("Done", "good"),
    "running": ("Running", "live"),
    "paused": ("Waiting", "wait"),
    "error": ("Failed", "bad"),
    "timeout": ("Out of time", "bad"),
    "cancelled": ("Cut off", "bad"),
    "overran": ("Overran", "bad"),
}


class Row(NamedTuple):
    """One value among a call's arguments. `path` has the keys and the positions that lead to it."""

    path: tuple[str | int, ...]
    text: str
    kind: str


def address(page: str, /, **query: object) -> str:
    """The address of a page, from within the console's folder. Empty values are left out."""
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"{page}?{urlencode(given, doseq=True)}".removesuffix("?")


def has_hidden_characters(text: str) -> bool:
    return _has_hidden(text) is not None


def _marked(text: str, matches: Iterator[Any]) -> Markup:
    """Escape `text`, with a visible mark in place of each match."""
    parts, end = list[str](), 0
    for match in matches:
        found, mark = match[0], "<mark>{}</mark>"
        if match.lastgroup == "gap":
            mark, found = "\n<mark>{} blank lines</mark>\n", found.count("\n") - 1
        elif match.lastgroup == "spaces":
            what = "spaces and tabs" if "\t" in found else "spaces"
            mark, found = "<mark>{}</mark>", f"{len(found)} {what}"
        elif match.lastgroup == "leftwards":
            mark = "<bdi>{}</bdi>"
        elif match.lastgroup == "foreign":
            mark = '<mark class="foreign" title="From another alphabet">{}</mark>'
        else:
            found = f"U+{ord(found):04X}"
        parts += (escape(text[end : match.start()]), mark.format(escape(found)))
        end = match.end()
    return Markup("".join([*parts, escape(text[end:])]))


def exact(text: str) -> Markup:
    """Show text of which every character matters, such as an argument or a name."""
    return _marked(text, _MISLEADING.finditer(text))


def prose(text: str) -> Markup:
    return _marked(text, _CONTROL.finditer(text))


def rows_of(arguments: dict[str, Any]) -> Iterator[Row]:
    """Yield every value in order. Positions in a list count from 1."""
    unseen: list[tuple[tuple[str | int, ...], Any]] = [((), arguments)] if arguments else []
    before: tuple[str | int, ...] = ()
    while unseen:
        path, value = unseen.pop()
        if isinstance(value, dict | list) and value:
            items = value.items() if isinstance(value, dict) else enumerate(value, start=1)
            unseen += reversed([((*path, key), item) for key, item in items])
            continue
        path, before = _shortened(path, before), path
        if isinstance(value, str):
            lines = value.count("\n") + 1
            kind = f"text, {lines:,} lines" if lines > 1 else "text" if value else "empty text"
            yield Row(path, value, kind)
        else:
            yield Row(path, json.dumps(value), _KINDS[type(value)])


def _shortened(path: tuple[str | int, ...], before: tuple[str | int, ...]) -> tuple[str | int, ...]:
    """Otherwise a long key with many values under it would make the page enormous."""
    shared = next((at for at, part in enumerate(before) if path[at : at + 1] != (part,)), 0)
    repeated = [
        f"{part[:_REPEATED_CHARS]}…" if isinstance(part, str) and part[_REPEATED_CHARS:] else part
        for part in path[:shared][-_REPEATED_PARTS:]
    ]
    return (*(["…"] if shared > _REPEATED_PARTS else ()), *repeated, *path[shared:])


def key_name(key: str) -> str:
    """A key that is not a plain name is quoted, so that it cannot pass for a path."""
    return key if re.fullmatch(r"[A-Za-z_][\w-]*", key) else json.dumps(key, ensure_ascii=False)


def as_json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent)


def state_of(info: RunInfo) -> tuple[str, str]:
    """The words and the colour that say how a run stands."""
    if info.status == "running":
        return "Running", "live"
    if (info.status, info.stop_reason) == ("interrupted", "cancelled"):
        return "Interrupted", "warn"
    if info.stop_reason == "answered" and not info.complete:
        return "Answered at a limit", "warn"
    return stop_words(info.stop_reason or "")


def stop_words(reason: str) -> tuple[str, str]:
    return _STOPS.get(reason, (reason or "Unknown", "plain"))


def total_tokens(usage: Usage) -> int:
    return usage.input_tokens + usage.output_tokens + usage.hidden_tokens


def is_cache_miss(step: Step, info: RunInfo) -> bool:
    """Whether a long prompt was read in full, in a run whose provider does cache."""
    is_long = step.input_tokens >= _LEAST_CACHED_TOKENS
    return is_long and not step.cached_input_tokens and info.usage.cached_input_tokens > 0


def share(part: float, whole: float) -> float:
    """A percentage from 0 to 100. Whatever is allowed nothing counts as used up."""
    return round(min(100.0, max(0.0, 100 * part / whole)), 2) if whole > 0 else 100.0


def dollars(amount: float | None) -> str:
    if amount is None:
        return "\N{EN DASH}"
    is_in_cents = amount >= 1 or round(amount, 2) == amount
    return f"${amount:,.{2 if is_in_cents else 4 if amount >= 0.001 else 6}f}"


def duration(seconds: float) -> str:
    for unit, length in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{round(seconds / length, 1):g} {unit}"
    return f"{seconds * 1000:.0f} ms" if seconds < 0.9995 else f"{round(seconds, 1):g} s"


def utc(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def age(moment: float) -> str:
    seconds = time.time() - moment
    for unit, length in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{int(seconds / length)} {unit} ago"
    return "just now"


_environment = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.filters |= {
    function.__name__: function
    for function in (exact, prose, rows_of, key_name, as_json, dollars, duration, utc, age)
}
_environment.filters["thousands"] = "{:,}".format
_environment.globals |= {
    function.__name__: function
    for function in (address, state_of, stop_words, total_tokens, is_cache_miss, share)
}
_environment.globals["outcome_words"] = _OUTCOMES.get


def render(template: str, values: dict[str, Any]) -> str:
    return _environment.get_template(f"{template}.html").render(values)
