"""Reads a line that is a whole request: one of `serve`, or one of OpenAI's Batch API."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from .._data.errors import ConfigError
from .._data.history import valid_history
from .._data.messages import UserMessage
from .._data.openai_history import from_openai_format, text_of_openai_message
from .._data.text import one_line
from ..server._decode import Refusal, decode
from ..server._framing import Line
from ..server._protocol import Request
from ._row import ID_COLUMNS, Row
from ._template import find_column

# These describe the call and not the task, so the configured model's take their place.
_OF_THE_MODEL = frozenset(
    """model temperature top_p seed stop max_tokens max_completion_tokens frequency_penalty
    presence_penalty logit_bias reasoning_effort verbosity service_tier store metadata user stream
    prompt_cache_key safety_identifier""".split()  # noqa: SIM905
)
_SYSTEM_ROLES = ("system", "developer")
_SETTINGS = frozenset(Request.__struct_fields__).intersection(Row.__struct_fields__) - {"id"}


class _Schema(Struct):
    schema: dict[str, Any]


class _Format(Struct):
    type: str
    json_schema: _Schema | None = None


class _Body(Struct):
    messages: list[dict[str, Any]]
    response_format: _Format | None = None


class _OpenAILine(Struct, forbid_unknown_fields=True):
    body: dict[str, Any]
    method: str = "POST"
    url: str = "/v1/chat/completions"


class RequestReader:
    """Gives the fields of a `Row`. Whatever else a line asks for is refused or noted by name."""

    def __init__(self) -> None:
        self._unused: set[str] = set()

    @property
    def notes(self) -> list[str]:
        names = ", ".join(f"body.{name}" for name in sorted(self._unused))
        return [f"the configured model and its settings apply, not {names}"] if names else []

    def read(self, members: dict[str, Raw]) -> dict[str, Any]:
        keys = {key: find_column(key, members) for key in ("input", *ID_COLUMNS)}
        text = {} if keys["input"] is None else {"input": members[keys["input"]]}
        members = {key: value for key, value in members.items() if key not in keys.values()} | text
        if "body" not in members or bytes(members["body"])[:1] != b"{":
            return _from_serve(members)
        try:
            return self._from_openai(msgspec.json.encode(members))
        except msgspec.DecodeError as error:
            raise ConfigError(one_line(str(error).replace("`$.", "`"))) from None

    def _from_openai(self, data: bytes) -> dict[str, Any]:
        line = msgspec.json.decode(data, type=_OpenAILine)
        if not line.url.rstrip("/").endswith("/chat/completions"):
            raise ConfigError(f"`url` must be /v1/chat/completions, not {line.url[:80]!r}")
        body = msgspec.convert(line.body, _Body)
        given = {name for name, value in line.body.items() if value not in (None, False, [])}
        given -= {*_Body.__struct_fields__, *(["n"] if line.body.get("n") == 1 else [])}
        if refused := given - _OF_THE_MODEL:
            raise ConfigError(f"a row of a batch cannot have `body.{one_line(min(refused), 80)}`")
        self._unused |= _OF_THE_MODEL.intersection(line.body)
        system = [it for it in body.messages if it.get("role") in _SYSTEM_ROLES]
        history = from_openai_format(
            [it for it in body.messages if it.get("role") not in _SYSTEM_ROLES]
        )
        if not history:
            raise ConfigError("`body.messages` has no message of the user")
        return {
            "text": history.pop().content if isinstance(history[-1], UserMessage) else None,
            "history": valid_history(history) or None,
            "instructions": "\n\n".join(map(text_of_openai_message, system)) or None,
            "output_schema": _schema_of(body.response_format),
        }


def _schema_of(wanted: _Format | None) -> dict[str, Any] | None:
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return {"type": "object"}
    if wanted.json_schema is None:
        raise ConfigError("`body.response_format` has no `json_schema`")
    return wanted.json_schema.schema


def _from_serve(members: dict[str, Raw]) -> dict[str, Any]:
    # The row's id is settled already, and unlike a request it need not have one.
    request = decode(Line(0, msgspec.json.encode({**members, "id": 0})), 0)
    if isinstance(request, Refusal):
        hint = "" if "input" in members else "; for other columns, give a template with --prompt"
        raise ConfigError(one_line(request.message) + hint)
    if not isinstance(request, Request):
        raise ConfigError("the `type` of a row can only be 'request'")
    for name in request.__struct_fields__:
        if name not in _SETTINGS and name not in ("id", "input", "type") and getattr(request, name):
            raise ConfigError(f"a row of a batch cannot have `{name}`")
    if request.text is None and not request.history:
        raise ConfigError("`input` is null, and there is no `history` to continue")
    valid_history(request.history or ())
    return {"text": request.text, **{name: getattr(request, name) for name in _SETTINGS}}
