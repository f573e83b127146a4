"""Tells whether a call is about the run that the store has under its id.

An id that a caller chooses may be reused by mistake, and an id may be used again after its run was
deleted. Going by the id alone would then give one user another's answer and transcript.
"""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from .._history import valid_history
from .._run.state import Request
from .._store.saved import SavedRun
from .._types.attachment import Attachment
from .._types.messages import Message, UserMessage, without_marks
from .._types.result import Result
from .._util.errors import ConfigError
from .._util.secrets import redact
from .arguments import Arguments


def id_of(after: Result[Any] | str | None) -> str | None:
    return after.run_id if isinstance(after, Result) else after


def are_from_same_run(given: Result[Any], stored: Result[Any]) -> bool:
    """Whether two results with the same run id really belong to the same run.

    An id may have been used again, after pruning or in another store. Either result may be from a
    later point in the run, so only the part that both have is compared.
    """
    if any(one.start != other.start for one, other in zip(given.steps, stored.steps, strict=False)):
        return False
    # In a conversation the two share all but their last few messages, which makes this quick. It
    # raises if the caller has put something like a NumPy array into a call's arguments.
    with suppress(Exception):
        if given.messages == stored.messages:
            return True
    asked, saved = (
        [redact(message.content) for message in messages if isinstance(message, UserMessage)]
        for messages in (valid_history(given.messages or ()), stored.messages)
    )
    return all(one == other for one, other in zip(asked, saved, strict=False))


def check_is_same_request(
    saved: SavedRun, arguments: Arguments, *, but_for_text: bool = False
) -> None:
    """`but_for_text` leaves out what the hooks may yet change."""
    if but_for_text and arguments.check_history:
        request, has_history = saved.request(), bool(arguments.history)
        history = request.history if has_history else arguments.history
        arguments = replace(arguments, instructions=request.instructions, history=history)
    what = None if but_for_text else _difference_in_text(saved.request(), arguments)
    if what := what or _difference(saved, arguments):
        raise ConfigError(
            f"the run {saved.row.run_id!r} is of another request, with {what}: "
            "give this one its own id"
        )


def _difference_in_text(request: Request, arguments: Arguments) -> str | None:
    is_one_blocked = (request.blocked is None) != (arguments.blocked is None)
    if is_one_blocked or _as_saved(request.text) != _as_saved(arguments.text):
        return "another text"
    return "other attachments" if request.attachments != arguments.attachments else None


def _difference(saved: SavedRun, arguments: Arguments) -> str | None:
    """Describe how the call differs from the saved request, or return `None` if it does not."""
    row, request, after = saved.row, saved.request(), arguments.after
    if _as_saved(request.instructions or None) != _as_saved(arguments.instructions or None):
        return "other instructions"
    if _as_saved(request.output_schema) != _as_saved(arguments.output and arguments.output.schema):
        return "another schema for its answer"
    if request.allowed_tools != arguments.allowed_tools:
        return "other allowed tools"
    if request.max_output_tokens != arguments.max_output_tokens:
        return "another max_output_tokens"
    if request.conversation != arguments.conversation:
        return "another conversation"
    # A run that continues another also has the metadata that it inherited.
    own, given = request.metadata or {}, arguments.metadata or {}
    is_later_turn = row.after is not None or row.conversation is not None
    if not (given.items() <= own.items() if is_later_turn else given == own):
        return "other metadata"
    if not _has_same_history(saved, arguments):
        return "another history"
    # A request that names no skill may have inherited one from the run before it.
    is_inherited = arguments.skill is None and (after is not None or is_later_turn)
    has_lost_its_skill = not arguments.skill and request.is_skill_forced and not is_inherited
    if has_lost_its_skill or (arguments.skill and arguments.skill != request.skill):
        return "another skill"
    return None


def _has_same_history(saved: SavedRun, arguments: Arguments) -> bool:
    row, after = saved.row, arguments.after
    if isinstance(after, str) or (after is not None and row.after is not None):
        return row.after == id_of(after)
    # The history of a conversation's turn is whatever came before it.
    if row.conversation is not None and after is None and not arguments.history:
        return True
    # If `after` was a result from another store, the run has no reference to it.
    stored, given = saved.request().history, arguments.history
    return list(map(_message_as_saved, stored)) == list(map(_message_as_saved, given))


def _as_saved(value: Any) -> str:
    """The value as a store would have it, with API keys masked, for comparing."""
    return redact(msgspec.json.encode(value, order="sorted").decode())


def _message_as_saved(message: Message) -> tuple[str, tuple[Attachment, ...]]:
    bare = replace(message, attachments=()) if message.attachments else message
    return _as_saved(without_marks(bare)), tuple(message.attachments)
