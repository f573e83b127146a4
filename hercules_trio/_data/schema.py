"""JSON Schemas, applied to values."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import msgspec

from .errors import ConfigError
from .text import one_line

MAX_SCHEMA_BYTES = 2**20
_USUAL_BYTES = 2**13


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
    from .metaschema import check_schema
    from .validation import Checker, draft_of

    schema = msgspec.json.decode(encoded)
    check_schema(schema, draft_of(schema).META_SCHEMA)
    return Checker(encoded)


# A client sends the same schemas with every request. Only small ones are kept, to bound the memory.
_usual_checker = lru_cache(maxsize=512)(_checker)
