"""Finds what the next turn of a conversation continues.

A conversation is only a name that its runs share. Each refers to the run before it, as with
`after`. It cannot fork, because `ownership.create` adds a run only if the conversation's latest run
is still the one that was read here.
"""

import time
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from .._context.history import History, indexed
from .._run.state import waiting_calls
from .._types.errors import RunInUse
from .._types.labels import inherited_metadata
from .._types.messages import is_request
from .._types.result import Result
from .database import Database, Row, RunFilter, metadata_in
from .ownership import damaged, latest_in, run_in_use
from .saved import SavedRun, load_to_continue, read_request
from .transcripts import TranscriptCache

_LEFT_OUT = "[A file was left out, because the model refused it.]"
_REFUSALS = ("bad_request", "refused", "context_overflow")


class Previous(NamedTuple):
    """What comes before a new run."""

    # The stored run whose transcript is `history`, and its result. Without one, the new run stores
    # its history itself.
    run: SavedRun | None
    result: Result[Any] | None
    history: History
    # The run that the new one finishes and inherits from. It is `run` unless that `is_refused`.
    latest: SavedRun


def load_after(database: Database, run_id: str, transcripts: TranscriptCache) -> Previous | None:
    if (found := load_to_continue(database, run_id, transcripts)) is None:
        return None
    saved, history = found
    return Previous(saved, saved.result(), history, saved)


def load_latest(
    database: Database,
    conversation: str,
    transcripts: TranscriptCache,
    *,
    metadata: Mapping[str, str],
    pause_timeout_seconds: float,
) -> Previous | None:
    """Return `None` for a new conversation. Raises `RunInUse` unless its latest turn is over."""
    row, _ = latest_in(database, conversation)
    if row is None:
        return None
    # This comes first, so that one user learns nothing about the runs of another.
    inherited_metadata(metadata_in(row), metadata)
    previous = load_after(database, row.run_id, transcripts)
    if previous is None:
        # The turn had saved nothing when this transaction began, and its owner has just gone.
        raise run_in_use(row.run_id, "running")
    assert previous.result is not None
    latest = previous.latest
    if row.stored_status == "paused" and not _has_expired(latest, pause_timeout_seconds):
        raise RunInUse(
            f"the run {row.run_id!r} of this conversation is paused: resume it, or cancel it",
            row.run_id,
            "paused",
        )
    history = latest.request().history
    own = previous.result.messages[len(history) :]
    sent = own[1:] if latest.request().text is not None and all(map(is_request, own)) else []
    if not is_refused(previous.result, len(sent)):
        return previous
    if not all(map(is_request, own)):
        # The files came with a `resume`. The turn has done work by then, which must not be lost.
        kept = replace(own[-1], attachments=(), content=own[-1].content or _LEFT_OUT)
        return Previous(None, None, indexed([*history, *own[:-1], kept]), latest)
    if row.after is None:
        return Previous(None, None, indexed([*history, *sent]), latest)
    before = _before(database, row, transcripts)._replace(latest=latest)
    # The sent messages stay, and no stored run has them without the turn that is left out.
    return before._replace(run=None, history=indexed([*history, *sent])) if sent else before


def sandbox_of(database: Database, run_id: str, known_without: deque[str]) -> str | None:
    """The `--workspace` that a run had, or else the nearest run before it, if that had a sandbox.

    `known_without` has the keys of runs for which there is none. It saves each turn from reading
    the whole conversation again.
    """
    row = first = database.row(run_id)
    while row is not None and row.batches and row.key not in known_without:
        notes = read_request(database, row).notes or {}
        if "workspace" in notes:
            return None if notes.get("no_sandbox") else str(notes["workspace"])
        row = _row_before(database, row)
    if first is not None and first.batches and first is not row:
        known_without.append(first.key)
    return None


def _row_before(database: Database, row: Row) -> Row | None:
    if row.after is not None:
        earlier = database.row(row.after)
        return earlier if earlier and earlier.number < row.number else None
    if row.conversation is None:
        return None
    # The turn after one that `is_refused` may have its own copy of the history.
    matching = RunFilter(conversation=row.conversation)
    return next(
        iter(database.rows(None, owned=False, before=row, limit=1, matching=matching)), None
    )


def is_refused(turn: Result[Any], sent: int = 0) -> bool:
    """Whether the model rejected this turn's message, and that message has attachments.

    Such a turn is left out of the conversation, because every later turn would send the attachments
    again and fail too. The runtime withholds an earlier message only if a content filter refuses
    it, and not after a bad request or an overflow. A 404 is about the model, not the message.

    `sent` is how many messages from `Agent.send` follow the turn's own.
    """
    if not (turn.error and turn.error.kind in _REFUSALS and turn.error.status != 404):
        return False
    message = turn.messages[-1 - sent]
    return is_request(message) and bool(message.attachments)


def _before(database: Database, row: Row, transcripts: TranscriptCache) -> Previous:
    if row.after is None or (previous := load_after(database, row.after, transcripts)) is None:
        raise damaged(row.run_id, "a run that it goes on from is missing")
    return previous


def _has_expired(saved: SavedRun, pause_timeout_seconds: float) -> bool:
    cutoff = time.time() - min(pause_timeout_seconds, saved.request().pause_timeout_seconds)
    waiting = list(waiting_calls(saved.tree.runs[0], saved.tree))
    return bool(waiting) and all(it.approval.asked_at < cutoff for it in waiting)
