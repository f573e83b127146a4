"""Calls as Llama writes them: `[ship(order=12), track()]`. They are parsed, never evaluated."""

import ast
import math
import re
import warnings
from itertools import pairwise
from typing import Any

from ..messages import ToolCall
from .json_calls import unique_keys

# Python's parser holds the event loop, at about a microsecond a character.
MAX_CHARS = 100_000
# Outside strings it takes several times that, and so does all that is done with its tree.
MAX_CHARS_OUTSIDE_STRINGS = 10_000

_OPENING = re.compile(r"\[\s*+([A-Za-z_][\w.-]{0,200})\(")
_KEYWORD = re.compile(r"\s*+\w++\s*+=")
_STRING = (
    r'''"""(?:[^"\\]++|\\.|"(?!""))*+(?:""")?|"(?:[^"\\]++|\\.)*+"?'''
    r"""|'''(?:[^'\\]++|\\.|'(?!''))*+(?:''')?|'(?:[^'\\]++|\\.)*+'?"""
)
# A tool's name may have a hyphen or be a word such as `import`, so it is kept from the parser.
_STRING_OR_NAME = re.compile(rf"{_STRING}|(?P<name>[A-Za-z_][\w.-]*+)(?P<is_called>\()?", re.DOTALL)
_WORDS_AFTER = re.compile(r"\)\].|\][ \t]*+\n\s*+\w", re.DOTALL)
_JSON_WORDS = {"true": True, "false": False, "null": None}


def pythonic_calls(text: str) -> tuple[ToolCall, ...]:
    """The calls that all of `text` spells, or none if it is something else."""
    text = text.removeprefix("<|python_start|>").removesuffix("<|python_end|>").strip()
    if not (opening := _OPENING.match(text)):
        return ()
    try:
        tree = _parse(text)
    except ValueError as error:
        # Prose may begin with a call that it quotes, or with a link.
        is_call = _KEYWORD.match(text, opening.end()) and not _WORDS_AFTER.search(
            text, 0, 2 * MAX_CHARS
        )
        return (ToolCall("", opening[1], {}, f"the call cannot be read: {error}"),) * bool(is_call)
    calls = [_as_call(item) for item in tree.elts] if isinstance(tree, ast.List) else []
    return tuple(call for call in calls if call) if all(calls) else ()


def _parse(text: str) -> ast.expr:
    if len(text) > MAX_CHARS:
        raise ValueError(f"it has more than {MAX_CHARS} characters")
    if len(re.sub(_STRING, '"', text, flags=re.DOTALL)) > MAX_CHARS_OUTSIDE_STRINGS:
        raise ValueError(f"it has more than {MAX_CHARS_OUTSIDE_STRINGS} characters outside strings")
    for one, other in pairwise(_STRING_OR_NAME.finditer(text)):
        # Python would join the two.
        if not (one["name"] or other["name"] or text[one.end() : other.start()].strip()):
            raise ValueError("a comma is missing between two strings")
    quoted = _STRING_OR_NAME.sub(
        lambda found: f'"{found["name"]}"(' if found["is_called"] else found[0], text
    )
    try:
        # The parser warns of escapes such as \d, and reads them as they were meant.
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(quoted, mode="eval").body
    except SyntaxError as error:
        raise ValueError(error.msg) from None
    except (RecursionError, MemoryError):
        raise ValueError("it nests too deep") from None


def _as_call(node: ast.expr) -> ToolCall | None:
    match node:
        case ast.Call(ast.Constant(str(name)), positional, keywords):
            try:
                if positional or not all(keyword.arg for keyword in keywords):
                    raise ValueError("give each argument by its name")
                pairs = [(str(keyword.arg), _literal(keyword.value)) for keyword in keywords]
                return ToolCall("", name, unique_keys(pairs))
            except (ValueError, RecursionError) as error:
                return ToolCall("", name, {}, f"bad arguments: {error}")
    return None


def _literal(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(str() | int() | None as value):
            return value
        case ast.Constant(float(number)) if math.isfinite(number):
            return number
        case ast.UnaryOp(ast.USub(), ast.Constant(n) as operand) if type(n) in (int, float):
            return -_literal(operand)
        case ast.Name(word) if word in _JSON_WORDS:
            return _JSON_WORDS[word]
        case ast.List(items) | ast.Tuple(items):
            return [_literal(item) for item in items]
        case ast.Dict(keys, values):
            pairs = list(zip(map(_literal, keys), map(_literal, values), strict=True))
            if all(isinstance(key, str) for key, _ in pairs):
                return unique_keys(pairs)
    raise ValueError("write each value out, as JSON could hold it; expressions are not evaluated")
