"""A row of a batch's input, whichever format it came in."""

from typing import Any

from msgspec import Struct

from .._data.attachment import Attachment
from .._data.errors import ConfigError
from .._data.limits import BoundedExecutionOptions
from .._data.messages import Message
from ..server._protocol import MAX_ID_CHARS

MAX_ROW_CHARS = 16 * 2**20
MAX_COLUMNS = 16_384
ID_COLUMNS = ("id", "custom_id")


class Source(Struct, frozen=True, kw_only=True):
    """Where a row is in its file, and what was written there.

    Without an id of its own, `id` is the row's number from 1. `line` is where the row starts.
    `columns` has each value as it was typed, and may lack some of the file's columns.
    """

    id: int | str
    has_own_id: bool = False
    line: int
    columns: dict[str, str] = {}


class Row(Source, frozen=True, kw_only=True):
    """A request. `text` is None where it continues `history`, and a setting where none is given."""

    text: str | None
    attachments: list[Attachment] | None = None
    history: list[Message] | None = None
    instructions: str | None = None
    skill: str | None = None
    options: BoundedExecutionOptions | None = None
    output_schema: dict[str, Any] | None = None
    # What a line of OpenAI's Batch API asks of the model, by the API's names.
    model_settings: dict[str, Any] | None = None


class BadRow(Source, frozen=True, kw_only=True):
    """A row that cannot be read. The rows around it can."""

    error: str


def checked_id(typed: str) -> str:
    if len(typed) > MAX_ID_CHARS:
        raise ConfigError(f"an id may have at most {MAX_ID_CHARS} characters")
    return typed


def too_long(line: int) -> ConfigError:
    return ConfigError(f"line {line}: a row may have at most {MAX_ROW_CHARS:,} characters")
