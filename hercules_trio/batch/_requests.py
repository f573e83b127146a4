"""Reads a line that is a whole request: one of `serve`, or one of OpenAI's Batch API."""

from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from .._data.errors import ConfigError
from .._data.history import valid_history
from .._data.messages import SystemMessage, UserMessage, system_texts
from .._data.openai_history import from_openai_format
from .._data.text import one_line
from .._model.model import ModelEntry
from ..server._decode import Refusal, decode
from ..server._framing import Line
from ..server._protocol import Request
from ._row import ID_COLUMNS, Row
from ._template import find_column

# A batch has one model, so a line that sets one of these must agree with that model's settings.
_OF_THE_MODEL = frozenset(
    """model temperature top_p seed stop max_tokens max_completion_tokens max_output_tokens
    frequency_penalty presence_penalty logit_bias reasoning reasoning_effort verbosity
    service_tier""".split()  # noqa: SIM905
)
_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
# These change neither the answer nor its price.
_OF_NO_EFFECT = frozenset(
    ("store", "metadata", "user", "stream", "prompt_cache_key", "safety_identifier")
)
_SETTINGS = frozenset(Request.__struct_fields__).intersection(Row.__struct_fields__) - {"id"}


class _Schema(Struct):
    schema: dict[str, Any]


class _Format(Struct):
    """Chat Completions nests the schema, and Responses does not."""

    type: str
    json_schema: _Schema | None = None
    schema: dict[str, Any] | None = None


class _ChatBody(Struct):
    messages: list[dict[str, Any]]
    response_format: _Format | None = None


class _Text(Struct, forbid_unknown_fields=True):
    format: _Format | None = None
    verbosity: str | None = None


class _ResponsesBody(Struct):
    input: str | list[dict[str, Any]]
    instructions: str | None = None
    text: _Text = field(default_factory=_Text)


class _OpenAILine(Struct, forbid_unknown_fields=True):
    body: dict[str, Any]
    method: str = "POST"
    url: str = "/v1/chat/completions"


def read_request(members: dict[str, Raw]) -> dict[str, Any]:
    """The fields of a `Row`. Whatever else a line asks for is refused by name."""
    keys = {key: find_column(key, members) for key in ("input", *ID_COLUMNS)}
    text = {} if keys["input"] is None else {"input": members[keys["input"]]}
    members = {key: value for key, value in members.items() if key not in keys.values()} | text
    if "body" not in members or bytes(members["body"])[:1] != b"{":
        return _from_serve(members)
    try:
        return _from_openai(msgspec.json.decode(msgspec.json.encode(members), type=_OpenAILine))
    except msgspec.DecodeError as error:
        raise ConfigError(one_line(str(error).replace("`$.", "`"))) from None


def unmet_setting(row: Row, entry: ModelEntry) -> str | None:
    """Says so if the row asks for another model, or other settings, than the batch has."""
    own = dict(getattr(entry.model, "request_fields", {}))
    own |= {"model": entry.name} | dict.fromkeys(_CAPS, entry.max_output_tokens)
    for name, value in (row.model_settings or {}).items():
        if value != own.get(name):
            asked, has = (one_line(repr(it), 80) for it in (value, own.get(name)))
            where = "max_output_tokens" if name in _CAPS else f"{name} in extra_body"
            where = {"model": "name", "temperature": "temperature"}.get(name, where)
            return (
                f"`body.{name}` is {asked}, and the batch's model has {has}; "
                f"set {where} in [model] to the same, or remove it from the line"
            )
    return None


def _from_openai(line: _OpenAILine) -> dict[str, Any]:
    body: _ChatBody | _ResponsesBody
    settings = {name: line.body.get(name) for name in sorted(_OF_THE_MODEL)}
    if line.url.rstrip("/").endswith("/chat/completions"):
        body = msgspec.convert(line.body, _ChatBody)
        items, instructions, wanted = body.messages, None, body.response_format
    elif line.url.rstrip("/").endswith("/responses"):
        body = msgspec.convert(line.body, _ResponsesBody)
        text, instructions, wanted = body.input, body.instructions, body.text.format
        items = [{"role": "user", "content": text}] if isinstance(text, str) else text
        settings["text"] = body.text.verbosity and {"verbosity": body.text.verbosity}
    else:
        urls = "/v1/chat/completions or /v1/responses"
        raise ConfigError(f"`url` must be {urls}, not {line.url[:80]!r}")
    given = {name for name, value in line.body.items() if value not in (None, False, [])}
    given -= {*body.__struct_fields__, *(["n"] if line.body.get("n") == 1 else [])}
    if refused := given - _OF_THE_MODEL - _OF_NO_EFFECT:
        raise ConfigError(f"a row of a batch cannot have `body.{one_line(min(refused), 80)}`")
    messages = from_openai_format(items)
    system = [*([instructions] if instructions else []), *system_texts(messages)]
    if not (history := [it for it in messages if type(it) is not SystemMessage]):
        raise ConfigError("the line has no message of the user")
    request = history.pop() if isinstance(history[-1], UserMessage) else None
    return {
        "text": request and request.content,
        "attachments": list(request.attachments) or None if request else None,
        "history": valid_history(history) or None,
        "instructions": "\n\n".join(system) or None,
        "output_schema": _schema_of(wanted),
        "model_settings": {name: it for name, it in settings.items() if it is not None} or None,
    }


def _schema_of(wanted: _Format | None) -> dict[str, Any] | None:
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return {"type": "object"}
    if (schema := wanted.json_schema.schema if wanted.json_schema else wanted.schema) is None:
        raise ConfigError("the format of the answer has no `json_schema` or `schema`")
    return schema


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
