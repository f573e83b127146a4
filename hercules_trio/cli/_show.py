"""The `show` command: prints a saved result or a stored run, and never continues it.

By default it draws the timeline of `_timeline.py`. Its flags print the result as JSON, the
conversation, or what one model call was sent.
"""

import argparse
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import trio
from msgspec.structs import replace

from .._history import MAX_SAVED_BYTES, check_version
from .._store.store import Store, StoreInspection
from .._types.details import PausedCall, Prompt
from .._types.errors import StoreError
from .._types.limits import check_count, check_limit
from .._types.messages import (
    NOT_RUN,
    AssistantMessage,
    Message,
    ToolMessage,
    UserMessage,
    with_notes_marked,
)
from .._types.result import Result
from .._util.errors import ConfigError
from .._util.files import check_is_other_file, read_text
from .._util.secrets import redact
from .._util.text import one_line, printable
from ._approval import escaped_json
from ._console import Output, say
from ._flags import check_overwrites_no_input, store_configuration_from
from ._stores import existing_store
from ._timeline import MOST_STEPS, ShownRun, StepText, drawn, write_svg

_NOT_SAVED = "(not saved by the release that stored this run)"


def main(arguments: argparse.Namespace) -> int:
    if arguments.request is not None:
        check_count("--request", arguments.request, least=1)
    source: str = arguments.source if arguments.run_id is None else arguments.run_id
    is_file = arguments.run_id is None and os.path.exists(source) and not os.path.isdir(source)
    if is_file and arguments.request is not None:
        raise ConfigError("--request needs a stored run, since a result does not have its prompts")
    if is_file:
        if arguments.svg:
            check_is_other_file(arguments.svg, source, "the result")
        found: ShownRun | Prompt = _read_file(Path(source))
    else:
        found = _read_stored(source, arguments)

    output = Output()
    if isinstance(found, ShownRun) and arguments.svg:
        write_svg(found, arguments.svg)
    if arguments.json:
        whole = found if isinstance(found, Prompt) else found.result
        value = found.transcript if isinstance(found, ShownRun) and arguments.transcript else whole
        output.json(redact(msgspec.json.encode(value).decode()).encode())
    elif isinstance(found, Prompt):
        output.text("\n".join(_prompt_lines(found)))
    elif arguments.transcript:
        output.text("\n".join(_message_lines(found.transcript)))
    else:
        output.write(drawn(found, is_terminal=output.is_terminal))
    return 0


def _read_stored(run_id: str, arguments: argparse.Namespace) -> ShownRun | Prompt:
    configuration = store_configuration_from(arguments)
    check_overwrites_no_input(arguments.svg, arguments, configuration)
    is_found = False

    async def read(store: Store) -> ShownRun | Prompt:
        nonlocal is_found
        async with store:
            is_found = bool(await store.info(run_id))
            if arguments.request is not None:
                return await store.prompt(run_id, arguments.request)
            return await _read_run(store, run_id)

    try:
        return trio.run(read, existing_store(configuration))
    except ConfigError as error:
        if is_found or arguments.run_id is not None or isinstance(error, StoreError):
            raise
        raise ConfigError(f"{one_line(run_id)}: No such file, and {error}") from None


async def _read_run(store: Store, run_id: str) -> ShownRun:
    result = await StoreInspection(store).result_so_far(run_id)
    details = await store.details(run_id, steps=slice(MOST_STEPS))
    if details.info.status == "interrupted":
        say("note: this run was interrupted, and `resume` goes on with it")
    texts = {it.step.id: StepText(it.arguments, it.output) for it in details.steps}
    is_cut_off = (details.info.status, result.stop_reason) == ("interrupted", "cancelled")
    decisions = list(map(_described, details.decisions))
    return ShownRun(result, details.messages, texts, decisions, is_cut_off)


def _described(paused: PausedCall) -> str:
    call = f"{paused.call.name} {escaped_json(paused.call.arguments)}"
    who = f" by {paused.decided_by}" if paused.decided_by else ""
    changed = "" if paused.corrected is None else f", as {escaped_json(paused.corrected)}"
    said = f": {paused.text}" if paused.text else ""
    return f"{(paused.verdict or 'undecided').capitalize()}{who}: {call}{changed}{said}"


def _read_file(path: Path) -> ShownRun:
    result = read_result(path)
    return ShownRun(result, result.messages, _texts_in(result), [])


def read_result(path: Path) -> Result[Any]:
    text = read_text(path, MAX_SAVED_BYTES)
    try:
        check_version(text)
        result: Result[Any] = msgspec.json.decode(text, type=Result)
        check_limit("timeout_seconds", result.limits.timeout_seconds)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise ConfigError(f"{path}: not a saved result: {error}") from None
    return replace(result, messages=with_notes_marked(map(_with_status, result.messages)))


def _with_status(message: Message) -> Message:
    """Fill in `ToolMessage.status` for an older file, which marks a skipped call by its text."""
    is_unmarked = isinstance(message, ToolMessage) and message.is_error and not message.status
    is_not_run = is_unmarked and message.content.startswith(NOT_RUN)
    return replace(message, status="not_run") if is_not_run else message


def _texts_in(result: Result[Any]) -> dict[int, StepText]:
    """A result has only its own transcript, and so has nothing on the calls of nested runs."""
    replies = (it for it in result.messages if isinstance(it, AssistantMessage))
    calls = {call.id: call.arguments for reply in replies for call in reply.tool_calls}
    outputs = {it.call_id: it.content for it in result.messages if isinstance(it, ToolMessage)}
    return {
        step.id: StepText(calls.get(step.call_id), outputs.get(step.call_id, ""))
        for step in result.steps
        if step.call_id is not None and step.parent == result.steps[0].parent
    }


def _prompt_lines(prompt: Prompt) -> Iterator[str]:
    yield from _section(f"model {one_line(prompt.model)}", [])
    yield from _section("system", [_NOT_SAVED if prompt.system is None else prompt.system])
    tools = [_NOT_SAVED] if prompt.tools is None else list(map(escaped_json, prompt.tools))
    if tools:
        yield from _section("tools" if prompt.tools_enabled else "tools, switched off", tools)
    if prompt.messages is None:
        yield from _section("messages", [_NOT_SAVED])
    yield from _message_lines(prompt.messages or ())


def _message_lines(messages: Iterable[Message]) -> Iterator[str]:
    for message in messages:
        heading, parts = message.role, [message.content]
        if isinstance(message, ToolMessage):
            failure = ", an error" if message.is_error else ""
            heading = f"tool {one_line(message.name)} ({one_line(message.call_id)}){failure}"
            parts = [message.text]
        elif isinstance(message, AssistantMessage):
            parts += (
                f"calls {one_line(call.name)} ({one_line(call.id)}) {escaped_json(call.arguments)}"
                for call in message.tool_calls
            )
        elif isinstance(message, UserMessage) and message.is_note:
            heading = "user, a note from the runtime"
        parts += (
            f"attached: {item.name or 'a file'} ({item.media_type}, {len(item.data):,} bytes)"
            for item in message.attachments
        )
        yield from _section(heading, parts)


def _section(heading: str, texts: list[str]) -> Iterator[str]:
    """Text is indented under its heading, so that none of it can pass for another message."""
    yield f"{heading}{':' if texts else ''}"
    for text in texts:
        yield from (f"  {line}" for line in printable(redact(text)).splitlines())
    yield ""
