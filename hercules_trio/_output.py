"""Typed answers: what to ask the model for, and how to parse what it wrote.

`output_format` turns a request's `output_type` into an `OutputFormat`. The run uses that to tell
the model the schema and to validate the final answer. Models often put a code fence or a sentence
around the JSON, so `json_candidates` finds the parts of an answer that are worth trying.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from ._repair.json_calls import MAX_SEARCHED_CHARS, MAX_VALUES, unfenced
from ._schema.adapter import Unenforceable
from ._schema.json_schema import checker_for
from ._schema.types import adapter_for
from ._util.errors import ConfigError

_FENCE_START = re.compile(r"```(?:json|JSON)?[^\S\n]*+\n")
# The start of an object or an array, even a malformed one. Words in brackets do not match.
_VALUE_START = re.compile(r"""\{\s*+(?:["'}]|\w++\s*+:)|\[\s*+(?:["'{\[\]\d-]|true|false|null)""")
# Everything up to the next bracket outside a string. Skipping strings in Python would be slow.
_UP_TO_BRACKET = re.compile(
    r'(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+"?)*+(?:(?P<opening>[\[{])|(?P<closing>[\]}])|\Z)',
    re.DOTALL,
)
# `[1]` and `[ ]` are valid JSON, but in prose they are a footnote and a checkbox.
_FOOTNOTE_OR_CHECKBOX = re.compile(r"\[(?: |\d{1,3})\]")


class OutputFormat(NamedTuple):
    """The JSON Schema of a typed answer, and a function that decodes and validates its JSON."""

    schema: dict[str, Any]
    decode: Callable[[str], Any]
    # For a stored answer, if earlier releases accepted answers that `decode` does not.
    decode_accepted: Callable[[str], Any] | None = None

    def instructions(self) -> str:
        schema = msgspec.json.encode(self.schema).decode()
        return f"Give your final answer as JSON alone, valid under this JSON Schema: {schema}"

    def read(self, text: str, *, among_prose: bool = True, is_accepted: bool = False) -> Any:
        """Return the value in an answer, or raise `ValueError`. Call this through `paced`.

        See `json_candidates` for the options.
        """
        problem, decode = "", (self.decode_accepted if is_accepted else None) or self.decode
        for candidate in json_candidates(text, among_prose, is_accepted):
            try:
                return decode(candidate)
            except (ValueError, msgspec.DecodeError, RecursionError) as error:
                problem = str(error)
            except Exception as error:
                # This comes from the user's own type, such as an `assert` in `__post_init__`.
                problem = f"a check failed with {type(error).__name__}"
        raise ValueError(problem)

    def accepts(self, text: str, *, among_prose: bool = True) -> bool:
        try:
            self.read(text, among_prose=among_prose)
        except ValueError:
            return False
        return True


def output_format(output_type: Any) -> OutputFormat:
    """Return the format for a Python type, or for a JSON Schema that is given as a dict."""
    if isinstance(output_type, dict):
        return _schema_format(output_type)
    try:
        return _type_format(output_type)
    except Unenforceable as error:
        raise ConfigError(f"output_type cannot be enforced: {error}") from None
    except (TypeError, NameError) as error:
        raise ConfigError(f"output_type has no JSON form: {error}") from None


@lru_cache(maxsize=128)
def _type_format(hint: Any) -> OutputFormat:
    return OutputFormat(*adapter_for(hint))


def _schema_format(schema: dict[str, Any]) -> OutputFormat:
    get_checker = cache(partial(checker_for, schema, "the output schema", is_whole=True))
    # The validator is imported on first use, which fails if the process is out of file descriptors.
    # The request still goes ahead, and `decode` tries again when there is an answer to check.
    with suppress(OSError):
        get_checker(checks_dates=True)

    def decode(text: str, checks_dates: bool = True) -> Any:
        value = msgspec.json.decode(text)
        try:
            problem = get_checker(checks_dates=checks_dates)(value)
        except OSError as error:
            problem = f"it could not be checked: {error.strerror}"
        if problem:
            raise ValueError(problem)
        return value

    return OutputFormat(schema, decode, partial(decode, checks_dates=False))


def json_candidates(text: str, among_prose: bool, is_accepted: bool = False) -> Iterator[str]:
    """Yield the parts of an answer that may be its JSON, in the order in which to try them.

    These are the whole text, its only code fence and, with `among_prose`, its only value if that
    follows a colon and ends the text. A value anywhere else may be an example or a quotation.

    `is_accepted` is for the stored answer of a finished run. Earlier releases accepted the last of
    several fences, and the only value wherever it stood, so those are candidates too.
    """
    yield unfenced(text)
    # Searching blocks the event loop.
    if len(text) > MAX_SEARCHED_CHARS:
        return
    if not text.lstrip().startswith(("{", "[", '"')):
        fences = list(islice(_fence_contents(text), MAX_VALUES))
        yield from fences[-1:] if is_accepted or text.count("```") == 2 else ()
    span = _only_value(text) if among_prose else None
    if span and not _FOOTNOTE_OR_CHECKBOX.fullmatch(text[span]):
        follows_a_colon = text[: span.start].rstrip().rstrip("*_").endswith((":", "\uff1a"))
        if is_accepted or (follows_a_colon and text[span.stop :].strip() in ("", ".")):
            yield text[span]


def _fence_contents(text: str) -> Iterator[str]:
    end = 0
    while (start := _FENCE_START.search(text, end)) and (end := text.find("```", start.end())) >= 0:
        yield text[start.end() : end].lstrip()
        end += len("```")


def _only_value(text: str) -> slice | None:
    """Locate the outermost object or array, even a malformed one, if the text has exactly one."""
    if not (opening := _VALUE_START.search(text)):
        return None
    depth, end = 0, len(text)
    for found in islice(_UP_TO_BRACKET.finditer(text, opening.start()), MAX_VALUES):
        depth += 1 if found.lastgroup == "opening" else -1
        if depth == 0:
            end = found.end()
            break
    return None if _VALUE_START.search(text, end) else slice(opening.start(), end)
