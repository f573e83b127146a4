"""The `run` command: answers one prompt.

It checks the prompt, attachments and flags before it builds the agent, so that a mistake is
reported before a model starts. With the `--run-id` of an existing run, it continues that run.
A run without a store must not import one, so the store's modules are imported inside functions.
"""

import argparse
import os
import stat
import sys
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._agent.agent import inspect_agent
from .._agent.arguments import MAX_TEXT_CHARS
from .._agent.runtime import AgentInspection
from .._types.attachment import MAX_ATTACHMENT_BYTES, Attachment, attachment_of, checked_attachments
from .._types.errors import RunInUse
from .._types.labels import check_conversation
from .._util.errors import ConfigError
from .._util.secrets import redact
from .._util.text import ENCODING_ADVICE, bad_line, check_encoding, decode_file, encodable
from ..config._build import build_agent
from ..config._file import Configuration
from ..config._store import build_store
from ._console import Output, Status, log_to_stderr, say
from ._driver import Driver, may_call_model
from ._events_file import events_file
from ._flags import (
    allowed_tools_from,
    check_overwrites_no_input,
    configuration_from,
    has_fleet,
    metadata_from,
    options_from,
    read_schema,
)
from ._imports import preload_mcp, restore_import_path
from ._report import advise_on_busy_conversation, check_report_flags
from ._saved_flags import note_flags_the_fleet_ignores, notes_to_save, restore_flags
from ._saved_results import Conversation, read_conversation, sole_writer
from ._terminal import can_ask

if TYPE_CHECKING:
    from .._store.saved import SavedRun
    from .._store.store import Store


def main(arguments: argparse.Namespace) -> int:
    log_to_stderr(verbose=arguments.verbose)
    text, run_id = _prompt_from(arguments), arguments.run_id
    attachments = _attachments_from(arguments)
    schema = None if arguments.schema is None else read_schema(Path(arguments.schema))
    check_report_flags(arguments)
    metadata = metadata_from("--metadata", arguments.metadata)
    if arguments.conversation is not None:
        check_conversation(arguments.conversation)
    elif arguments.drop_skill and arguments.history is None:
        raise ConfigError(
            "--drop-skill goes with --history or --conversation, whose skill it drops"
        )
    with sole_writer(arguments.history, arguments.save), ExitStack() as stack:
        conversation = Conversation()
        if arguments.history is not None:
            conversation = read_conversation(Path(arguments.history))
        output, configuration = Output(), configuration_from(arguments)
        for out in (arguments.save, arguments.events):
            check_overwrites_no_input(out, arguments, configuration)
        store = earlier = None
        # For an unfinished stored run, `flags` also has the flags that the run was started with.
        flags = arguments
        in_fleet = has_fleet(configuration, arguments)
        if run_id is not None or arguments.conversation is not None:
            store = build_store(configuration)
        if run_id is not None:
            from ._stores import find_run

            if saved := find_run(configuration, run_id, even_in_use=in_fleet):
                earlier, schema = saved.result(), _schema_of(saved, schema)
                notes = saved.request().notes or {}
                _check_has_same_instructions(run_id, notes, arguments)
                if in_fleet:
                    note_flags_the_fleet_ignores(arguments, notes)
                elif saved.row.stored_status != "finished":
                    flags = stack.enter_context(restore_flags(arguments, notes, may_act=True))
                    configuration = configuration_from(flags)
        spare = _store_for_pausing(configuration)
        preload_mcp(configuration)
        restore_import_path(configuration)
        agent = build_agent(
            configuration,
            store=store,
            spare_store=spare,
            starts_model=not in_fleet and may_call_model(earlier),
            joins_fleet=in_fleet,
        )
        inspection, skill = inspect_agent(agent), arguments.skill
        if skill is None and not arguments.drop_skill:
            skill = conversation.skill_in_force(text, inspection.skills)
        # Reject an unknown skill now, because the model can be slow to start.
        inspection.skills.choose(skill, "")
        if conversation.run_id is not None and earlier is None:
            _check_history_keeps_sandbox(conversation.run_id, inspection, configuration, arguments)
        inspection.notes = notes_to_save(flags) | {"skill": skill}
        start = partial(
            agent.handle,
            text,
            options_from(arguments),
            attachments=attachments,
            # An empty name keeps the turn from inheriting its conversation's skill.
            skill="" if skill is None and arguments.drop_skill else skill,
            run_id=run_id,
            conversation=arguments.conversation,
            metadata=metadata,
            allowed_tools=allowed_tools_from(arguments),
            output_type=schema,
            wait=not arguments.detach,
            **conversation.as_arguments(),
        )
        driver = Driver(agent, arguments, output, saves_runs=inspection.store is not spare)
        events = events_file(arguments.events, appends=earlier is not None)
        driver.events = stack.enter_context(events)
        request = partial(driver.request, start, earlier, schema=schema)
        status = driver.drive(partial(_explaining_a_busy_conversation, request, driver))
    _note_unread_input(arguments)
    return status


async def _explaining_a_busy_conversation(
    request: Callable[[], Awaitable[int]], driver: Driver
) -> int:
    """Make the request. If an unfinished turn is in its way, say what can be done about that."""
    arguments, store = driver.arguments, driver.inspection.store
    try:
        return await request()
    except RunInUse as error:
        if not (arguments.conversation and store and error.run_id) or driver.has_begun:
            raise
        run_id, status = error.run_id, error.status
    say(
        f"error: the conversation {arguments.conversation!r} is in use, "
        f"as its turn {run_id!r} is {status}; the prompt was not sent"
    )
    try:
        paused = await store.result(run_id) if status == "paused" else None
    except RunInUse:
        paused = None
    advise_on_busy_conversation(run_id, paused, arguments)
    return Status.IN_USE


def _schema_of(saved: "SavedRun", given: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return the stored run's schema, after checking that `--schema` does not contradict it."""
    schema = saved.request().output_schema
    if given not in (None, schema):
        raise ConfigError(
            f"the run {saved.row.run_id!r} did not begin with that --schema: "
            "give this one its own id"
        )
    return schema


def _check_has_same_instructions(
    run_id: str, notes: dict[str, Any], arguments: argparse.Namespace
) -> None:
    """Refuse to reuse a run id with different `--instructions`.

    The agent compares only a request's own instructions, and this flag sets the agent's.
    """
    given = arguments.instructions and redact(arguments.instructions)
    if given != notes.get("instructions"):
        raise ConfigError(
            f"the run {run_id!r} is of another request, with other --instructions: "
            "give this one its own id"
        )


def _check_history_keeps_sandbox(
    run_id: str,
    inspection: AgentInspection,
    configuration: Configuration,
    arguments: argparse.Namespace,
) -> None:
    """The agent is given only the messages of `--history`, and cannot tell whose they are."""
    from .._agent.resumable import has_plain_shell
    from ._stores import check_keeps_sandbox

    allowed = allowed_tools_from(arguments)
    is_allowed = allowed is None or "shell" in allowed
    if is_allowed and has_plain_shell(inspection.toolsets, inspection.preview()):
        check_keeps_sandbox(configuration, run_id)


def _store_for_pausing(configuration: Configuration) -> "Store | None":
    """Return an in-memory store if a policy could prompt the user. A run needs a store to pause."""
    if not (configuration.tables.agent.policy and can_ask()):
        return None
    from .._store.store import Store

    return Store(":memory:")


def _prompt_from(arguments: argparse.Namespace) -> str | None:
    """Return the prompt, or `None` if a history or a conversation is continued without one."""
    text: str | None = arguments.prompt
    if [text, *arguments.attach].count("-") > 1:
        raise ConfigError("standard input can be read only once: give - once")
    if arguments.encoding is not None:
        check_encoding(arguments.encoding)
        if text != "-" and not arguments.attach:
            raise ConfigError("--encoding goes with --attach, or with the prompt -")
    if text == "-":
        data = _standard_input(MAX_TEXT_CHARS)
        if len(data) > MAX_TEXT_CHARS:
            raise ConfigError(f"the prompt is larger than {MAX_TEXT_CHARS >> 20} MiB")
        try:
            text = decode_file(data, arguments.encoding)
        except UnicodeError as error:
            raise ConfigError(
                f"the prompt on standard input: {bad_line(error)}; {ENCODING_ADVICE}"
            ) from None
    elif text is not None and encodable(text) != text:
        raise ConfigError("the prompt is not UTF-8: pipe it to `run -`, and give --encoding")
    if text is None and (arguments.attach or not (arguments.history or arguments.conversation)):
        raise ConfigError('give a prompt, as in: hercules-trio run "What is 17 * 23?"')
    if text is not None and not text.strip():
        raise ConfigError("the prompt is empty")
    return text


def _attachments_from(arguments: argparse.Namespace) -> tuple[Attachment, ...]:
    return checked_attachments(
        attachment_of(_standard_input(MAX_ATTACHMENT_BYTES), "standard input", arguments.encoding)
        if path == "-"
        else Attachment.from_path(path, encoding=arguments.encoding)
        for path in arguments.attach
    )


def _standard_input(most: int) -> bytes:
    """Read up to `most` + 1 bytes, so that the caller can tell when the input is too long."""
    return sys.stdin.buffer.read(most + 1) if sys.stdin else b""


def _note_unread_input(arguments: argparse.Namespace) -> None:
    """Point out ignored piped input. Call this last, to give a slow writer time to write."""
    if "-" not in (arguments.prompt, *arguments.attach) and _has_input_waiting():
        say("note: the piped input was not read; add --attach - to send it with the prompt")


def _has_input_waiting() -> bool:
    """Whether standard input has data. Many programs give a child a pipe that stays empty."""
    try:
        status = os.fstat(0)
        if stat.S_ISREG(status.st_mode):
            return status.st_size > os.lseek(0, 0, os.SEEK_CUR)
        if sys.platform == "win32" or stat.S_ISCHR(status.st_mode):
            return status.st_size > 0
        import fcntl
        import termios

        return any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    except OSError:
        return False
