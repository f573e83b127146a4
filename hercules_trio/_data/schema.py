"""JSON Schemas, applied to values."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import msgspec

from .errors import ConfigError
from .text import one_line

MAX_SCHEMA_BYTES = 2**20


def referred_to(reference: str, root: dict[str, Any]) -> Any:
    """The part of `root` that a `$ref` points to, or `None` if it points anywhere else."""
    document, *keys = unquote(reference).split("/")
    found: Any = root if document == "#" else None
    for key in keys:
        if isinstance(found, list):
            found = {str(index): item for index, item in enumerate(found)}
        key = key.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, dict) else None
    return found


def checker_for(schema: dict[str, Any], owner: str) -> Callable[[Any], str | None]:
    """A function that says what is wrong with a value, if anything. It never fetches a `$ref`."""
    try:
        encoded = msgspec.json.encode(schema)
        if len(encoded) <= MAX_SCHEMA_BYTES:
            return _checker(encoded)
    except (ValueError, RecursionError, TypeError, AttributeError) as error:
        raise ConfigError(f"{owner} is not a JSON Schema: {one_line(str(error))}") from None
    raise ConfigError(f"{owner} is larger than {MAX_SCHEMA_BYTES >> 20} MiB")


# Checking a schema is slow, and requests bring the same ones again and again.
@lru_cache(maxsize=16)
def _checker(encoded: bytes) -> Callable[[Any], str | None]:
    import jsonschema
    import referencing
    from referencing.exceptions import Unresolvable

    from .patterns import with_patterns

    schema = msgspec.json.decode(encoded)
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    kind, formats = with_patterns(kind)
    try:
        kind.check_schema(schema, format_checker=formats)
    except jsonschema.SchemaError as error:
        raise ValueError(error.message) from None
    # A `$ref` to a schema that names its draft would lead back to the draft's plain validator.
    schema.pop("$schema", None)
    validator = kind(schema, registry=referencing.Registry())

    def check(value: Any) -> str | None:
        try:
            error = jsonschema.exceptions.best_match(validator.iter_errors(value))
        except (Unresolvable, RecursionError, re.error) as failure:
            return f"the schema cannot be applied: {one_line(str(failure))}"
        return f"{one_line(error.message, 500)} - at `{error.json_path}`" if error else None

    return check
