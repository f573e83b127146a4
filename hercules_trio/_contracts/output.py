"""Typed answers: what to ask the model for, and how to read what it wrote."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from .._data.errors import ConfigError
from .._data.schema import checker_for, decoder_of, schema_of
from .._data.text_calls import unfenced

_FENCED = re.compile(r"```(?:json|JSON)?\s*\n(.*?)```", re.DOTALL)


class OutputFormat(NamedTuple):
    schema: dict[str, Any]
    decode: Callable[[str], Any]

    def instructions(self) -> str:
        schema = msgspec.json.encode(self.schema).decode()
        return f"Give your final answer as JSON alone, valid under this JSON Schema: {schema}"

    def read(self, text: str) -> Any:
        """The value in an answer, bare or in one code fence. Raises `ValueError` if invalid."""
        bodies = [unfenced(text)]
        if not text.lstrip().startswith(("{", "[", '"')):
            bodies += _FENCED.findall(text)[-1:]
        problem = ""
        for body in bodies:
            try:
                return self.decode(body)
            except (ValueError, msgspec.DecodeError, RecursionError) as error:
                problem = str(error)
            except Exception as error:
                problem = f"a check failed with {type(error).__name__}"
        raise ValueError(problem)


def output_format(output_type: Any) -> OutputFormat:
    """The format for a type that msgspec can decode, or for a JSON Schema given as a dict."""
    if not isinstance(output_type, dict):
        try:
            return _typed(output_type)
        except (TypeError, NameError) as error:
            raise ConfigError(f"output_type has no JSON form: {error}") from None
    check = checker_for(output_type, "the output schema")

    def decode(text: str) -> Any:
        value = msgspec.json.decode(text)
        if problem := check(value):
            raise ValueError(problem)
        return value

    return OutputFormat(output_type, decode)


@lru_cache(maxsize=128)
def _typed(kind: Any) -> OutputFormat:
    return OutputFormat(schema_of(kind), decoder_of(kind))
