"""Typed answers: what to ask the model for, and how to read what it wrote."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import msgspec

from .._data.calls.typed_answer import readings
from .._data.errors import ConfigError
from .._data.schema import checker_for
from .._data.typed.form import Unenforceable
from .._data.typed.forms import form_of


class OutputFormat(NamedTuple):
    schema: dict[str, Any]
    decode: Callable[[str], Any]

    def instructions(self) -> str:
        schema = msgspec.json.encode(self.schema).decode()
        return f"Give your final answer as JSON alone, valid under this JSON Schema: {schema}"

    def read(self, text: str, *, among_prose: bool = True, is_accepted: bool = False) -> Any:
        """The value in an answer. Raises `ValueError` if it is invalid.

        It may be bare, in the one code fence, or end the text after a colon. `is_accepted` is for
        the answer of a run that has finished.
        """
        problem = ""
        for body in readings(text, among_prose, is_accepted):
            try:
                return self.decode(body)
            except (ValueError, msgspec.DecodeError, RecursionError) as error:
                problem = str(error)
            except Exception as error:
                problem = f"a check failed with {type(error).__name__}"
        raise ValueError(problem)

    def accepts(self, text: str, *, among_prose: bool = True) -> bool:
        try:
            self.read(text, among_prose=among_prose)
        except ValueError:
            return False
        return True


def output_format(output_type: Any) -> OutputFormat:
    """The format for a type of msgspec's or pydantic's, or for a JSON Schema given as a dict."""
    if not isinstance(output_type, dict):
        try:
            return _typed(output_type)
        except Unenforceable as error:
            raise ConfigError(f"output_type cannot be enforced: {error}") from None
        except (TypeError, NameError) as error:
            raise ConfigError(f"output_type has no JSON form: {error}") from None
    checker = cache(partial(checker_for, output_type, "the output schema", is_whole=True))
    # The validator is imported on first use, which fails in a process that has no file descriptor
    # left. The request goes ahead even so, and tries again when there is an answer to check.
    with suppress(OSError):
        checker()

    def decode(text: str) -> Any:
        value = msgspec.json.decode(text)
        try:
            problem = checker()(value)
        except OSError as error:
            problem = f"it could not be checked: {error.strerror}"
        if problem:
            raise ValueError(problem)
        return value

    return OutputFormat(output_type, decode)


@lru_cache(maxsize=128)
def _typed(kind: Any) -> OutputFormat:
    return OutputFormat(*form_of(kind))
