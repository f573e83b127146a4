"""JSON Schemas, applied to values."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import msgspec

from .errors import ConfigError
from .patterns import QUICK_PATTERN_CHARS, compiled
from .text import one_line

MAX_SCHEMA_BYTES = 2**20
_USUAL_BYTES = 2**13


def referred_to(reference: str, root: dict[str, Any]) -> Any:
    """The part of `root` that a `$ref` points to, or `None` if it points anywhere else."""
    document, *keys = unquote(reference).split("/")
    found: Any = root if document == "#" else None
    for key in keys:
        if isinstance(found, dict):
            found = found.get(key.replace("~1", "/").replace("~0", "~"))
        elif isinstance(found, list) and key.isdecimal() and int(key[:9]) < len(found):
            found = found[int(key[:9])]
        else:
            return None
    return found


def checker_for(schema: dict[str, Any], owner: str) -> Callable[[Any], str | None]:
    """A function that says what is wrong with a value, if anything. Call it through `paced`."""
    try:
        encoded = msgspec.json.encode(schema)
        if len(encoded) <= MAX_SCHEMA_BYTES:
            return (_usual_checker if len(encoded) <= _USUAL_BYTES else _checker)(encoded)
    except (ValueError, RecursionError, TypeError, AttributeError) as error:
        raise ConfigError(f"{owner} is not a JSON Schema: {one_line(str(error))}") from None
    raise ConfigError(f"{owner} is larger than {MAX_SCHEMA_BYTES >> 20} MiB")


def _checker(encoded: bytes) -> Callable[[Any], str | None]:
    from .validation import Checker, draft_of

    schema = msgspec.json.decode(encoded)
    _check_schema(schema, draft_of(schema))
    return Checker(encoded)


# A client sends the same schemas with every request. Only small ones are kept, to bound the memory.
_usual_checker = lru_cache(maxsize=512)(_checker)


def _check_schema(schema: dict[str, Any], draft: Any) -> None:
    """Raise `ValueError` if `schema` breaks the rules of its draft.

    This runs in constructors, where nothing can be awaited, so it uses jsonschema-rs: that takes
    milliseconds where jsonschema takes seconds. Values do not go to it, since it cannot be stopped.
    """
    import jsonschema_rs

    # It has no draft 3. A fault in such a schema shows when the schema is applied.
    if "draft-03" in draft.META_SCHEMA["$schema"]:
        return
    patterns: dict[str, bool] = {}
    formats = dict.fromkeys(("uri", "uri-reference"), lambda _: True)
    formats["regex"] = lambda pattern: patterns.setdefault(pattern, True)
    rules = jsonschema_rs.validator_for(draft.META_SCHEMA, validate_formats=True, formats=formats)
    try:
        rules.validate(schema)
    except jsonschema_rs.ValidationError as error:
        path = "".join(f".{key}" for key in error.instance_path)
        raise ValueError(f"{one_line(error.message, 120)} - at `${path}`") from None
    # Compiling is slow, so of very many patterns the later ones wait until they are needed.
    room = QUICK_PATTERN_CHARS
    for pattern in patterns:
        if (room := room - len(pattern) - 10) >= 0:
            compiled(pattern)
