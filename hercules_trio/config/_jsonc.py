"""Reads JSON with comments and trailing commas, as editors keep their settings."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._data.errors import ConfigError
from .._data.user_files import read_text
from ._file import MAX_BYTES, advice_on

# JSON5 parsers would take "C:\Program Files\node" and drop its backslashes without a word. So
# what JSON lacks is blanked out, which also keeps the line numbers of errors right.
_STRING = r'("(?:[^"\\\n]|\\.)*+"?)'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*+|/\*(?:.*?\*/|(.*))", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*+[\]}}])")


def read_jsonc(path: Path, make_object: Callable[[list[tuple[str, Any]]], Any]) -> Any:
    """`make_object` is given each object's members, and may raise `ValueError`."""
    text = read_text(path, MAX_BYTES)
    plain = _TRAILING_COMMA.sub(_blanked, _COMMENT.sub(_blanked, text))
    if not plain.strip():
        raise ConfigError(f"{path}: the file is empty")
    try:
        return json.loads(plain, object_pairs_hook=make_object)
    except json.JSONDecodeError as error:
        advice = advice_on(plain.split("\n")[error.lineno - 1], "write each backslash twice")
        problem = "a comment is not closed" if plain.startswith("/*", error.pos) else error.msg
        where = f"line {error.lineno}, column {error.colno}"
        raise ConfigError(f"{path}: {where}: {problem.removesuffix(' at')}{advice}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: {error}") from None


def _blanked(found: re.Match[str]) -> str:
    """A string stays, and so does a comment that is not closed, for the parser to refuse."""
    return found[0] if found.lastindex else re.sub("[^\n]", " ", found[0])
