"""Reads a batch's input from JSON lines.

With a template, each line is an object whose keys are columns. Without one, each line is a whole
request, in the format of either `serve` or OpenAI's Batch API. A request that asks for something
that a batch cannot do becomes a `BadRow`, so that no setting is silently ignored.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from .._history import from_openai_format, valid_history
from .._model import ModelEntry
from .._types.attachment import label_of
from .._types.messages import SystemMessage, UserMessage, system_texts
from .._util.errors import ConfigError
from .._util.json_shape import exceeded_limit
from .._util.text import one_line
from ..server._codec import InputLine, Refusal, decode, json_problem, leading_id, repair_surrogates
from ..server._protocol import Request
from ._rows import (
    ID_COLUMNS,
    BadRow,
    InputFile,
    Row,
    Template,
    checked_id,
    decode_members,
    find_column,
    json_text,
    missing_column,
    typed_json,
)

# Keys of an OpenAI body. A batch has one model, so a line that sets them must agree with it.
_MODEL_SETTINGS = frozenset(
    """model temperature top_p seed stop max_tokens max_completion_tokens max_output_tokens
    frequency_penalty presence_penalty logit_bias reasoning reasoning_effort verbosity
    service_tier""".split()  # noqa: SIM905
)
_OUTPUT_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
# Keys of an OpenAI body that change neither the answer nor its price.
_IGNORED_SETTINGS = frozenset(
    ("store", "metadata", "user", "stream", "prompt_cache_key", "safety_identifier")
)
# The optional fields of a `serve` request that a row may have.
_REQUEST_FIELDS = frozenset(Request.__struct_fields__).intersection(Row.__struct_fields__) - {"id"}
_BASE64 = re.compile(r"(?<=;base64,)[\w+/=\\]++")


class JsonRows:
    """The rows of a file with an object on each line. Each row has its own set of columns."""

    columns: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def __init__(self, file: InputFile, template: Template | None, labels: Collection[str]) -> None:
        """`labels` name the keys with expected answers, which a whole request may have too."""
        self._file = file
        self._template = template
        self._labels = labels

    def __iter__(self) -> Iterator[Row | BadRow]:
        filled = ((line, text) for line, text in enumerate(self._file.lines(), 1) if text.strip())
        for number, (line, text) in enumerate(filled, 1):
            yield self._row(text.strip().encode(), number, line)

    def _row(self, data: bytes, number: int, line: int) -> Row | BadRow:
        source: dict[str, Any] = {"id": number, "line": line}
        try:
            members = _decode_object(data)
            columns = source["columns"] = {key: json_text(value) for key, value in members.items()}
            source["typed"] = {key: it for key in members if (it := typed_json(members[key]))}
            source |= _id_fields(_find_id(members, columns))
            fields = self._fields(members, columns)
            # The columns are copied to a CSV output, whose cells are too small for a file's data.
            if "model_settings" in fields:
                columns["body"] = _BASE64.sub("…", columns["body"])
            elif attachments := fields.get("attachments"):
                columns["attachments"] = "; ".join(map(label_of, attachments))
            return Row(**source, **fields)
        except ConfigError as error:
            if "columns" not in source:
                source |= _id_fields(leading_id(data))
            return BadRow(**source, error=str(error))

    def _fields(self, members: dict[str, Raw], columns: dict[str, str]) -> dict[str, Any]:
        if self._template is None:
            labels = {find_column(name, members) for name in self._labels} - {"input"}
            return _read_request({key: it for key, it in members.items() if key not in labels})
        values = {}
        for name in self._template.names:
            if (column := find_column(name, columns)) is None:
                raise missing_column(name, columns)
            values[name] = columns[column]
        return {"text": self._template.render(values)}


def _id_fields(row_id: int | str | None) -> dict[str, Any]:
    return {} if row_id is None else {"id": row_id, "has_own_id": True}


def _decode_object(data: bytes) -> dict[str, Raw]:
    if problem := exceeded_limit(data):
        raise ConfigError(f"the line {problem}")
    try:
        return decode_members(repair_surrogates(data))
    except msgspec.ValidationError:
        raise ConfigError('a line is an object, like {"id": 1, "input": "Hi"}') from None
    except msgspec.DecodeError as error:
        raise ConfigError(f"the line is not one JSON value: {json_problem(error)}") from None


def _find_id(members: dict[str, Raw], columns: dict[str, str]) -> int | str | None:
    """Return the row's own id, if it has one. Only a JSON integer becomes an `int`."""
    for name in ID_COLUMNS:
        column = find_column(name, columns)
        if column is None or not (text := columns[column]).strip():
            continue
        checked_id(text)
        return int(text) if bytes(members[column]).removeprefix(b"-").isdigit() else text
    return None


def _read_request(members: dict[str, Raw]) -> dict[str, Any]:
    """Convert a whole request to the fields of a `Row`."""
    # These keys are matched loosely, like columns. The id is dropped, since it has been read.
    keys = {key: find_column(key, members) for key in ("input", *ID_COLUMNS)}
    text = {} if keys["input"] is None else {"input": members[keys["input"]]}
    members = {key: value for key, value in members.items() if key not in keys.values()} | text
    if "body" not in members or bytes(members["body"])[:1] != b"{":
        return _from_serve(members)
    try:
        return _from_openai(msgspec.json.decode(msgspec.json.encode(members), type=_OpenAILine))
    except msgspec.DecodeError as error:
        raise ConfigError(one_line(str(error).replace("`$.", "`"))) from None


def _from_serve(members: dict[str, Raw]) -> dict[str, Any]:
    # `serve` requires an id and a row does not, so a placeholder is added.
    request = decode(InputLine(0, msgspec.json.encode({**members, "id": 0})), 0)
    if isinstance(request, Refusal):
        hint = "" if "input" in members else "; for other columns, give a template with --prompt"
        raise ConfigError(one_line(request.message) + hint)
    if not isinstance(request, Request):
        raise ConfigError("the `type` of a row can only be 'request'")
    for name in request.__struct_fields__:
        value = getattr(request, name)
        # An empty list allows no tool at all, and `wait` is true unless it is given as false.
        is_set = {"allowed_tools": value is not None, "wait": value is False}.get(name, value)
        if name not in _REQUEST_FIELDS and name not in ("id", "input", "type") and is_set:
            raise ConfigError(f"a row of a batch cannot have `{name}`")
    if request.text is None and not request.history:
        raise ConfigError("`input` is null, and there is no `history` to continue")
    valid_history(request.history or ())
    return {"text": request.text, **{name: getattr(request, name) for name in _REQUEST_FIELDS}}


class _Schema(Struct):
    schema: dict[str, Any]


class _Format(Struct):
    """The format of an answer. Chat Completions nests the schema, and Responses does not."""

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


def _from_openai(line: _OpenAILine) -> dict[str, Any]:
    body: _ChatBody | _ResponsesBody
    settings = {name: line.body.get(name) for name in sorted(_MODEL_SETTINGS)}
    if line.url.rstrip("/").endswith("/chat/completions"):
        body = msgspec.convert(line.body, _ChatBody)
        items, instructions, answer_format = body.messages, None, body.response_format
    elif line.url.rstrip("/").endswith("/responses"):
        body = msgspec.convert(line.body, _ResponsesBody)
        text, instructions, answer_format = body.input, body.instructions, body.text.format
        items = [{"role": "user", "content": text}] if isinstance(text, str) else text
        settings["text"] = body.text.verbosity and {"verbosity": body.text.verbosity}
    else:
        urls = "/v1/chat/completions or /v1/responses"
        raise ConfigError(f"`url` must be {urls}, not {line.url[:80]!r}")
    given = {name for name, value in line.body.items() if value not in (None, False, [])}
    given -= {*body.__struct_fields__, *(["n"] if line.body.get("n") == 1 else [])}
    if refused := given - _MODEL_SETTINGS - _IGNORED_SETTINGS:
        raise ConfigError(f"a row of a batch cannot have `body.{one_line(min(refused), 80)}`")
    messages = from_openai_format(items)
    system = [*([instructions] if instructions else []), *system_texts(messages)]
    if not (history := [item for item in messages if type(item) is not SystemMessage]):
        raise ConfigError("the line has no message of the user")
    request = history.pop() if isinstance(history[-1], UserMessage) else None
    settings = {name: value for name, value in settings.items() if value is not None}
    return {
        "text": request and request.content,
        "attachments": list(request.attachments) or None if request else None,
        "history": valid_history(history) or None,
        "instructions": "\n\n".join(system) or None,
        "output_schema": _schema_of(answer_format),
        "model_settings": settings or None,
    }


def _schema_of(answer_format: _Format | None) -> dict[str, Any] | None:
    if answer_format is None or answer_format.type == "text":
        return None
    if answer_format.type == "json_object":
        return {"type": "object"}
    if (
        schema := answer_format.json_schema.schema
        if answer_format.json_schema
        else answer_format.schema
    ) is None:
        raise ConfigError("the format of the answer has no `json_schema` or `schema`")
    return schema


def model_mismatch(row: Row, entry: ModelEntry) -> str | None:
    """Return an error message if the row names a model or setting that `entry` does not have."""
    own = dict(getattr(entry.model, "request_fields", {}))
    own |= {"model": entry.name} | dict.fromkeys(_OUTPUT_CAPS, entry.max_output_tokens)
    for name, value in (row.model_settings or {}).items():
        if value != own.get(name):
            asked, has = (one_line(repr(side), 80) for side in (value, own.get(name)))
            where = "max_output_tokens" if name in _OUTPUT_CAPS else f"{name} in extra_body"
            where = {"model": "name", "temperature": "temperature"}.get(name, where)
            return (
                f"`body.{name}` is {asked}, and the batch's model has {has}; "
                f"set {where} in [model] to the same, or remove it from the line"
            )
    return None
