"""Turns a JSON Schema into a function that validates values.

This is the entry point for schemas that arrive as data: those of MCP tools, of `serve` clients'
tools and of typed answers. `metaschema` checks the schema and `validation` applies it. Both are
imported on first use, because their libraries are slow to import.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import msgspec

from .._util.errors import ConfigError
from .._util.text import one_line

MAX_SCHEMA_BYTES = 2**20
# A client sends the same schemas with every request, so checkers are cached. Only those of small
# schemas are, which bounds the cache's memory.
_MAX_CACHED_BYTES = 2**13


def checker_for(
    schema: dict[str, Any], owner: str, *, is_whole: bool = False, checks_dates: bool = False
) -> Callable[[Any], str | None]:
    """Return a function that gives the error in a value, or `None` if the value is valid.

    Validation can take arbitrarily long, so call the returned function through `paced`.

    Raises `ConfigError`, with `owner` as the name of the schema, if the schema is invalid or too
    large. With `is_whole`, a `$ref` that does not resolve inside the schema is an error too.
    Otherwise the model would be asked repeatedly to correct a mistake by the schema's author.
    A `format` is only a note, except that `checks_dates` requires a `date` to be one.
    """
    try:
        encoded = msgspec.json.encode(schema)
        if len(encoded) <= MAX_SCHEMA_BYTES:
            build = _cached_checker if len(encoded) <= _MAX_CACHED_BYTES else _new_checker
            return build(encoded, is_whole, checks_dates)
    except (ValueError, RecursionError, TypeError, AttributeError) as error:
        raise ConfigError(f"{owner} is not a JSON Schema: {one_line(str(error))}") from None
    raise ConfigError(f"{owner} is larger than {MAX_SCHEMA_BYTES >> 20} MiB")


def _new_checker(encoded: bytes, is_whole: bool, checks_dates: bool) -> Callable[[Any], str | None]:
    from .metaschema import check_references, check_schema
    from .validation import Checker

    schema = msgspec.json.decode(encoded)
    check_schema(schema)
    if is_whole:
        check_references(schema, encoded)
    return Checker(encoded, checks_dates)


_cached_checker = lru_cache(maxsize=512)(_new_checker)
