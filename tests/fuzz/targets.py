"""Each parser: how to call it, what it may raise, and what its inputs look like."""

import json
import tempfile
import zlib
from collections.abc import Callable
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

from mcp import types

from hercules_trio import ConfigError, ModelError, Skill, ToolError, load_history
from hercules_trio._context import trimming as choice
from hercules_trio._context.overflow import stated_in
from hercules_trio._context.summary import next_part
from hercules_trio._context.tokens import TokenEstimator, Window
from hercules_trio._model import ModelReply, ModelRequest, ToolSpec
from hercules_trio._output import json_candidates
from hercules_trio._repair.calls import ToolNames, apply_repair, plan_repair
from hercules_trio._repair.json_calls import call_with
from hercules_trio._repair.text_calls import calls_in_text
from hercules_trio._skills import Router
from hercules_trio._store.database import Batch, Row
from hercules_trio._store.inbox import MAX_ITEMS
from hercules_trio._store.postgres_url import conceal, is_postgres
from hercules_trio._store.saved import peek
from hercules_trio._types.attachment import attachment_of
from hercules_trio._types.view import View
from hercules_trio.batch._cell_text import text_of
from hercules_trio.batch._input import Input as BatchInput
from hercules_trio.batch._rows import Template
from hercules_trio.cli._markdown import split_finished, tokens_of
from hercules_trio.config import load_skills
from hercules_trio.config._mcp import read_jsonc
from hercules_trio.config._variables import expand_variables
from hercules_trio.http import _ag_ui, _chat, _responses
from hercules_trio.http._access import Refusal
from hercules_trio.http._stored import Response
from hercules_trio.http._turn import digest_of, read_json
from hercules_trio.models._anthropic import AnthropicReader
from hercules_trio.models._failures import failure_from_body
from hercules_trio.models._openai_chat import OpenAIReader
from hercules_trio.models._openai_responses import ResponsesReader
from hercules_trio.models._reader import VisibleText
from hercules_trio.models._rules import features_blamed, smaller_cap
from hercules_trio.models._schemas import for_providers
from hercules_trio.models._text_tools import ReplyReader
from hercules_trio.server._codec import LineSplitter, decode
from hercules_trio.tools._mcp_content import observation_of
from hercules_trio.tools._mcp_stdio import MessageReader
from tests.fuzz import samples
from tests.support.workbooks import edited


class Target(NamedTuple):
    # Takes a text and the size of its chunks, and returns the parsed result.
    parse: Callable[[str, int], Any]
    samples: tuple[str, ...]
    # The exceptions that the parser is documented to raise.
    errors: tuple[type[Exception], ...] = ()
    # Multiplies the time allowed per byte, since some parsers use a library in pure Python.
    slowness: int = 1
    # The parser refuses or skips longer texts, which would hide how its time grows.
    most_chars: int = 2**22

    def read(self, text: str, chunk: int) -> Any:
        """Return the parsed result, or the exception if it is a documented one."""
        try:
            return self.parse(text, chunk)
        except self.errors as error:
            return error


def _chunks(whole, size):
    return (whole[start : start + size] for start in range(0, len(whole), size))


@contextmanager
def _file(name, text):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_bytes(text.encode())
        yield path


def _json_or_none(text):
    """Decode the input of a target that takes data rather than text."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _reply(kind, text, chunk):
    reader = kind("here", len)
    for piece in _chunks(text.encode(), chunk):
        reader.feed(piece)
    return reader.finish({})


def _thinking(text, chunk):
    visible = VisibleText(len)
    for piece in _chunks(text, chunk):
        visible.add(piece)
    return visible.finish()


def _error_body(text, chunk):
    error = failure_from_body(400, text.encode(), {"retry-after": text[:200]})
    said = error.message
    return error.kind, said, stated_in(said), smaller_cap(said, 4096), features_blamed(said, ())


def _text_protocol(text, chunk):
    tools = (ToolSpec("ship", "", samples.SCHEMA),)
    reader = ReplyReader(ModelRequest("", (), tools, True, None, None, 0, 0.0, len, {}))
    for piece in _chunks(text, chunk):
        reader.add(piece)
    return reader.read(ModelReply(text))


def _repaired(name, arguments, schema):
    tools = {"ship": SimpleNamespace(parameters=schema, bind=len)}
    return apply_repair(
        plan_repair(call_with("id", name, arguments), tools, ToolNames(tools)), tools
    )


def _repair(text, chunk):
    name, _, arguments = text.partition("\n")
    return _repaired(name, arguments, samples.SCHEMA)


def _schema(text, chunk):
    if isinstance(schema := _json_or_none(text), dict) and text.count("\\ud") == 0:
        return bytes(for_providers(schema)), _repaired("ship", samples.ARGUMENTS, schema)


def _compaction(text, chunk):
    messages = load_history(text)
    transcript = choice.SizedTranscript.of(
        messages, 0 if messages else None, Window(2000), TokenEstimator(50), 0
    )
    view = choice.trimmed(transcript, View())
    return view, next_part(transcript, View(), view.start)


def _skill(text, chunk):
    with _file("SKILL.md", text) as path:
        [skill] = load_skills(path.parent)
        return skill.description, skill.triggers, skill.allowed_tools, skill.options


_router = Router([Skill("a", triggers=["good morning", "café", "天气"], answer="Hello")])


def _jsonc(text, chunk):
    with _file("mcp.json", text) as path:
        return read_jsonc(path, dict)


_ROW = Row(
    1,
    "run",
    "key",
    None,
    "finished",
    0.0,
    0.0,
    b"",
    1,
    0.0,
    None,
    0,
    0.0,
    None,
    b"",
    None,
    0,
    0,
    0,
    -1.0,
    False,
)


def _stored_run(records, inbox):
    def as_stored(texts):
        encoded = (text.encode() for text in texts)
        return [Batch(position, data, zlib.crc32(data)) for position, data in enumerate(encoded)]

    row = _ROW._replace(inbox=len(inbox))
    database = SimpleNamespace(
        row=lambda _: row,
        batches=lambda *_: as_stored([records]),
        inbox=lambda *_: as_stored(inbox),
        now=float,
    )
    return peek(database, "run").result()


def _records(text, chunk):
    return _stored_run(text, [])


def _inbox(text, chunk):
    """Each line is an item. The run was cut off in a tool call, which an item can answer."""
    records = samples.RECORDS[0].partition('[0,["WorkEnded"')[0]
    return _stored_run(records, text.split("\n")[:MAX_ITEMS])


def _batch(name, prompt, text, chunk):
    with _file(name, text) as path, BatchInput(path, prompt=prompt, encoding="utf-8") as rows:
        return list(rows)


def _template(text, chunk):
    template = Template(text)
    return template.render(dict.fromkeys(template.names, "value"))


def _served(text, chunk):
    splitter, limit = LineSplitter(2**24), 2**24
    pieces = (*_chunks(text.encode(), chunk), b"")
    return [decode(line, limit) for piece in pieces for line in splitter.feed(piece)]


def _mcp_lines(text, chunk):
    reader = MessageReader()
    return [message for piece in _chunks(text.encode(), chunk) for message in reader.feed(piece)]


def _mcp_content(text, chunk):
    try:
        result = types.CallToolResult.model_validate_json(text)
    except ValueError:
        return None
    return observation_of(result)


def _database_url(text, chunk):
    # A password would stay among the secrets of the process, and slow every other target.
    with patch("hercules_trio._store.postgres_url.remember"):
        return is_postgres(text), conceal(text)


def _openai_body(read, text, chunk):
    given = read_json(text.encode())
    return _begun(*read(given, "agent")), digest_of(given)


def _ag_ui_body(text, chunk):
    request = _ag_ui.Request(read_json(text.encode()), len(text), secret="")
    return _begun(request.first_turn(), request.renderer)


def _begun(turn, renderer):
    """A renderer reads the body too, and gives parts of it back as its reply begins."""
    renderer.begin(Response(run_id="resp_f", note=None, created_at=0.0))
    return turn


def _sheet(text, chunk):
    """The text is a sheet's XML, in a workbook that is otherwise sound."""
    data = edited(samples.WORKBOOK, "sheet1.xml", lambda _: text.encode(errors="replace"))
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(data)
        with BatchInput(file.name, prompt="{text}") as rows:
            return list(rows)


def _number_format(text, chunk):
    for number in (0, -1234.5, 46085.5, 1e300):
        with suppress(ValueError, OverflowError):
            text_of(number, text)
    return text_of(1, text)


def _whole(parse):
    return lambda text, chunk: parse(text)


TARGETS = {
    "chat_reply": Target(partial(_reply, OpenAIReader), samples.CHAT, (ModelError,)),
    "messages_reply": Target(partial(_reply, AnthropicReader), samples.MESSAGES, (ModelError,)),
    "responses_reply": Target(partial(_reply, ResponsesReader), samples.RESPONSES, (ModelError,)),
    "thinking": Target(_thinking, samples.THINKING),
    "error_body": Target(_error_body, samples.ERRORS),
    "calls_in_text": Target(
        _whole(partial(calls_in_text, tools=["ship"], repair=True)), samples.CALLS, most_chars=2**19
    ),
    "text_protocol": Target(_text_protocol, samples.ACTIONS),
    "repair": Target(_repair, samples.TO_REPAIR),
    "typed_answer": Target(
        _whole(lambda text: list(json_candidates(text, True))), samples.ANSWERS, most_chars=2**19
    ),
    "schema": Target(_schema, samples.SCHEMAS, most_chars=2**20),
    "history": Target(_whole(load_history), samples.HISTORIES, (ConfigError,), slowness=4),
    "compaction": Target(_compaction, samples.HISTORIES, (ConfigError,), slowness=4),
    "skill": Target(_skill, samples.SKILLS, (ConfigError,), slowness=30, most_chars=56_000),
    "routing": Target(_whole(_router.route), samples.REQUESTS, most_chars=20_000),
    "jsonc": Target(_jsonc, samples.JSONC, (ConfigError,), most_chars=2**19),
    "variables": Target(
        _whole(partial(expand_variables, workspace=Path("here"))), samples.VARIABLES, (ConfigError,)
    ),
    "records": Target(_records, samples.RECORDS, (ConfigError,)),
    "inbox": Target(_inbox, samples.INBOXES, (ConfigError,)),
    "batch_csv": Target(
        partial(_batch, "rows.csv", "{text}"), samples.TABLES, (ConfigError,), slowness=20
    ),
    "batch_lines": Target(
        partial(_batch, "rows.jsonl", None), samples.SERVED, (ConfigError,), slowness=20
    ),
    "batch_sheet": Target(_sheet, samples.SHEETS, (ConfigError,), slowness=20),
    "number_format": Target(_number_format, samples.NUMBER_FORMATS),
    "template": Target(_template, samples.TEMPLATES, (ConfigError,), most_chars=2**18),
    "serve": Target(_served, samples.SERVED, slowness=5),
    "responses_body": Target(
        partial(_openai_body, _responses.read), samples.RESPONSES_BODIES, (Refusal,), slowness=4
    ),
    "chat_body": Target(
        partial(_openai_body, _chat.read), samples.CHAT_BODIES, (Refusal,), slowness=4
    ),
    "ag_ui_body": Target(_ag_ui_body, samples.AG_UI_BODIES, (Refusal,), slowness=4),
    "mcp_lines": Target(_mcp_lines, samples.MCP_LINES, slowness=2),
    "mcp_content": Target(_mcp_content, samples.MCP_RESULTS, (ToolError,), slowness=2),
    "attachment": Target(
        _whole(lambda text: attachment_of(text.encode("latin-1", "replace"), "file").extent),
        samples.FILES,
        (ConfigError,),
        slowness=20,
    ),
    "database_url": Target(_database_url, samples.URLS, (ConfigError,), most_chars=9000),
    "markdown": Target(
        _whole(lambda text: (tokens_of(text), split_finished(text))),
        samples.MARKDOWN,
        slowness=50,
        most_chars=90_000,
    ),
}
