"""Loads a stored run, and rebuilds its state by applying its records in order.

A running request changes its state only by applying those same records, so the rebuilt state is
what the run had at its last saved record. That includes its pending calls and the decisions on
them. `_agent/stored.py` resumes from the state, and `SavedRun.result` turns it into a `Result`.

Each public function that takes a `Database` runs inside one transaction, in the store's thread.
"""

import hashlib
import zlib
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from .._context.history import History
from .._run.records import Entry, Record, RunBegan, RunEnded, WorkEnded, fold
from .._run.recovery import close_lost_steps
from .._run.result import QUEUED_ANSWER, STOPPED_BECAUSE, result_of, stop_detail
from .._run.state import CallState, Decided, Ending, Request, TreeState, open_calls
from .._types.messages import Message
from .._types.result import Result
from .._util.secrets import MASK, has_reversible_mask, registry_version
from . import inbox
from .database import Batch, Claim, Database, Progress, Row
from .encoding import ENTRY_DECODER, WithFiles, as_stored, from_stored, join_attachments
from .ownership import damaged, find, new_owner
from .thread import HEARTBEAT_SECONDS
from .transcripts import Transcript, TranscriptCache

_WITHDRAWN = "Stopped because its row was edited or removed, or its batch was restarted."


class SavedRun(NamedTuple):
    """A run as it was loaded: its row, and the state of the request with its nested runs."""

    row: Row
    tree: TreeState
    # Seconds since the run was last running.
    waited: float
    # The items of its inbox that its records lack. `tree` has had them applied.
    unread: Sequence[inbox.Item] = ()

    def time(self) -> float:
        """The running time that the run has used."""
        return _running_time(self.row, self.tree)

    def request(self) -> Request:
        return self.tree.runs[0].request

    def _open_calls(self) -> list[CallState]:
        return [run.call(slot) for run, slot, _ in open_calls(self.tree.runs[0], self.tree)]

    def tools_approved(self, also: Container[str]) -> set[str]:
        """The tools of the approved calls that have not started yet.

        `also` has the ids of pending calls that are about to be approved.
        """
        if self.row.stored_status == "finished":
            return set()
        return {
            call.request.name
            for call in self._open_calls()
            if call.approval and not call.starts
            if call.is_approved_by_a_person() or call.approval.id in also
        }

    def tool_that_lacks_a_key(self, decisions: Mapping[str, Decided]) -> str | None:
        """Name a tool that would be called with a mask in place of an API key, if there is one.

        Loading restores the keys that this process knows, so a remaining mask is an unknown key.
        """
        for call in self._open_calls():
            decided = decisions.get(call.approval.id) if call.approval else None
            may_run = decided == Decided("approved") if call.stage == "pending" else True
            if may_run:
                arguments = msgspec.json.encode((call.request.arguments, call.values))
                if has_reversible_mask(arguments.decode()):
                    return call.request.name
        return None

    def result(self, output: Any = None) -> Result[Any]:
        """The result so far. This may add an ending to `tree`, so do not resume from it after."""
        if self.row.stored_status == "queued":
            return queued_result(self.tree, self.row.run_id)
        _add_missing_ending(self.row, self.tree)
        root, run_id = self.tree.runs[0], self.row.run_id
        return result_of(root, self.tree, run_id=run_id, output=output, abandoned=[])


def load(
    database: Database,
    run_id: str,
    *,
    even_queued: bool = False,
    transcripts: TranscriptCache | None = None,
) -> SavedRun | None:
    """Load a run, if the store has it.

    Raises `RunInUse` if the run has a live owner, or if it is queued and `even_queued` is false.
    Only requests pass `transcripts`, so that merely looking at runs pushes none out of the cache.
    """
    row = find(database, run_id, even_queued=even_queued)
    return _read(database, row, transcripts).saved if row else None


def load_to_continue(
    database: Database, run_id: str, transcripts: TranscriptCache
) -> tuple[SavedRun, History] | None:
    """Like `load`, but also return the history of a request that comes `after` the run.

    This may add an ending to the run's state, so do not resume from it.
    """
    if (row := find(database, run_id)) is None:
        return None
    secrets_version = registry_version()
    saved, earlier, has_masks = _read(database, row, transcripts)
    added = _ended_transcript(row, saved.tree, start=len(earlier.history) if earlier else 0)
    transcript = transcripts.add(
        row, earlier, added, has_masks=has_masks, secrets_version=secrets_version
    )
    return saved, transcript.history


def peek(
    database: Database, run_id: str, transcripts: TranscriptCache | None = None
) -> SavedRun | None:
    """Load as much of a run as has been saved, even if it is in use."""
    row = database.row(run_id)
    return _read(database, row, transcripts).saved if row and row.batches else None


def result_if_queued(database: Database, run_id: str) -> Result[Any] | None:
    """The result so far of a run that is waiting for a fleet's worker, or running on one."""
    row = database.row(run_id)
    return _read(database, row).saved.result() if row and row.stored_status == "queued" else None


def queued_result(tree: TreeState, run_id: str) -> Result[Any]:
    """A result with the stop reason `queued`, for a run that goes on without its caller."""
    ending = Ending(tree.time, "queued", QUEUED_ANSWER, (), is_final=False)
    root = replace(tree.runs[0], ending=ending)
    return result_of(root, tree, run_id=run_id, output=None, abandoned=[])


def withdraw(database: Database, run_id: str) -> None:
    """Cancel a run that `batch` no longer wants. Raises `RunInUse` if it has a live owner.

    Unlike `ownership.cancel`, this saves an ending, so that `was_withdrawn` can later tell such a
    run from one that a user cancelled.
    """
    saved = load(database, run_id, even_queued=True)
    if saved is None or saved.row.stored_status == "finished":
        return
    saved.tree.time = time = saved.time()
    ended = RunEnded(
        Ending(time, "cancelled", _WITHDRAWN, (), is_final=True, is_summary=True, is_withdrawn=True)
    )
    entries: list[Entry] = [*saved.unread, *close_lost_steps(saved.tree), (0, ended)]
    data = b"\n".join(map(as_stored, entries))
    claim = Claim(run_id, new_owner(), 1)
    database.take(claim)
    database.append(
        claim,
        [Batch(saved.row.batches, data, zlib.crc32(data))],
        Progress("finished", saved.row.summary, time, "cancelled", saved.row.cost_usd),
    )
    database.release(claim)


def was_withdrawn(saved: SavedRun) -> bool:
    ending = saved.tree.runs[0].ending
    return ending is not None and ending.is_withdrawn


class _RawRun(NamedTuple):
    row: Row
    # The run's encoded records, one on each line.
    data: bytes
    inbox: list[inbox.Item]

    def has_masks(self) -> bool:
        return MASK.encode() in self.data


class _LoadedRun(NamedTuple):
    saved: SavedRun
    # The transcript of the run that it continues, if it continues one and there is a cache.
    earlier: Transcript | None
    has_masks: bool


def _read(database: Database, row: Row, transcripts: TranscriptCache | None = None) -> _LoadedRun:
    own = _read_records(database, row)
    history, earlier = _read_history(database, row, transcripts)
    tree, unread = _replay(own, history, cache(partial(read_file, database, row.run_id)))
    ran_after_last_record = _running_time(row, tree) - tree.time
    waited = database.now() - row.updated_at - ran_after_last_record
    return _LoadedRun(SavedRun(row, tree, max(0.0, waited), unread), earlier, own.has_masks())


def _read_history(
    database: Database, row: Row, transcripts: TranscriptCache | None
) -> tuple[list[Message], Transcript | None]:
    """A run that continues another has no history of its own, so replay the earlier runs.

    Return the history, and its transcript if there is a cache.
    """
    secrets_version = registry_version()
    known, unknown = _read_earlier_runs(database, row, transcripts)
    read_once = cache(partial(read_file, database, row.run_id))
    # Replaying a run needs only the last message of its history. Passing only that keeps the work
    # linear in the length of the conversation.
    last = known.history[-1:] if known else []
    added: list[Message] = []
    for raw in unknown:
        added += _ended_transcript(raw.row, _replay(raw, last, read_once)[0], start=len(last))
        last = added[-1:] or last
    if transcripts is not None and unknown:
        has_masks = any(raw.has_masks() for raw in unknown)
        known = transcripts.add(
            unknown[-1].row, known, added, has_masks=has_masks, secrets_version=secrets_version
        )
    return known.history if known else added, known


def _read_earlier_runs(
    database: Database, row: Row, transcripts: TranscriptCache | None
) -> tuple[Transcript | None, list[_RawRun]]:
    """Read and verify the runs that a run continues, and return them oldest first.

    This stops at a run whose transcript is in the cache, and returns that transcript as well.
    """
    found: list[_RawRun] = []
    later, known = row, None
    while later.after is not None:
        earlier = database.row(later.after)
        # An earlier run has a lower number. Any other row is a different run with the same id.
        if earlier is None or earlier.number >= later.number:
            raise damaged(row.run_id, "a run that it goes on from is missing")
        if transcripts is not None and (known := transcripts.get(earlier)):
            break
        found.append(_read_records(database, later := earlier))
    return known, found[::-1]


def read_entries(
    database: Database, row: Row, transcripts: TranscriptCache, *, start: int
) -> list[Entry]:
    """A run's records from the batch `start` on. The first record has the run's history."""
    data = _verified_data(database, row, start)
    entries = _decode(row, data, partial(read_file, database, row.run_id))
    if start:
        return entries
    history = _read_history(database, row, transcripts)[0] if row.after else []
    return _with_history(row, entries, history)


def read_request(database: Database, row: Row) -> Request:
    """A run's request as it began, without the history of any runs that it continues."""
    data = _verified_data(database, row._replace(batches=1), 0).partition(b"\n")[0]
    entries = _decode(row, data, partial(read_file, database, row.run_id))
    return fold(_with_history(row, entries, [])).runs[0].request


def entries_in(batch: Batch, row: Row) -> list[Entry]:
    """The records of a batch that this process has just saved."""
    return _decode(row, batch.data, dict(batch.files).__getitem__)


def _read_records(database: Database, row: Row) -> _RawRun:
    return _RawRun(row, _verified_data(database, row, 0), inbox.read_all(database, row))


def _verified_data(database: Database, row: Row, start: int) -> bytes:
    batches = database.batches(row, start, row.batches)
    if not batches or [batch.position for batch in batches] != list(range(start, row.batches)):
        raise damaged(row.run_id, "some of its records are missing")
    for batch in batches:
        if not isinstance(batch.data, bytes) or zlib.crc32(batch.data) != batch.checksum:
            raise damaged(row.run_id, "its records fail their checksum")
    return b"\n".join([batch.data for batch in batches])


def _ended_transcript(row: Row, tree: TreeState, *, start: int) -> list[Message]:
    """The run's messages from the index `start`, as its result has them."""
    _add_missing_ending(row, tree)
    root = tree.runs[0]
    return root.messages[start:] + root.closing_messages()


def read_file(database: Database, run_id: str, digest: str) -> bytes:
    data = database.file(digest)
    if not isinstance(data, bytes) or hashlib.sha256(data).hexdigest() != digest:
        raise damaged(run_id, "an attachment or a prompt is missing or fails its checksum")
    return data


def _replay(
    raw: _RawRun, history: list[Message], read: Callable[[str], bytes]
) -> tuple[TreeState, list[inbox.Item]]:
    """Apply a run's records and then its unread inbox, and return that too.

    `history` is used if the run continues another.
    """
    entries = _with_history(raw.row, _decode(raw.row, raw.data, read), history)
    with checking_fit(raw.row):
        tree = fold(entries)
        unread = raw.inbox[tree.inbox_read :]
        return fold(unread, onto=tree), unread


@contextmanager
def checking_fit(row: Row) -> Iterator[None]:
    """Report the run as damaged if applying its records fails in this block."""
    try:
        yield
    except (LookupError, AssertionError):
        raise damaged(row.run_id, "its records do not fit together") from None


def _with_history(row: Row, entries: list[Entry], history: list[Message]) -> list[Entry]:
    """Check a run's first record, and put `history` into it if the run continues another."""
    if not entries or not isinstance(first := entries[0][1], RunBegan):
        raise damaged(row.run_id, "its first record is missing")
    if row.after is not None:
        entries[0] = 0, replace(first, request=replace(first.request, history=history))
    return entries


def _decode(row: Row, data: bytes, read: Callable[[str], bytes]) -> list[Entry]:
    try:
        lines = ENTRY_DECODER.decode_lines(from_stored(data, row.key))
        entries: list[Any] = lines
        for index, (number, stored) in enumerate(lines):
            if type(stored) in (WithFiles, WorkEnded, RunEnded):
                entries[index] = number, _as_record(stored, read)
    except (msgspec.DecodeError, RecursionError) as error:
        raise damaged(row.run_id, error) from None
    return entries


def _as_record(
    stored: RunBegan | Record | WithFiles, read: Callable[[str], bytes]
) -> RunBegan | Record:
    """Restore a record's attachments, and any fields that an older release did not store."""
    if isinstance(stored, WithFiles):
        return join_attachments(stored, read)
    # Older records lack these flags, and only their text shows what the flags would have been.
    if isinstance(stored, WorkEnded) and stored.outcome == "timeout" and not stored.has_timed_out:
        return replace(stored, has_timed_out=stored.output.startswith("error: "))
    if not isinstance(stored, RunEnded):
        return stored
    ending = stored.ending
    if ending.is_summary is None:
        is_summary = ending.reason != "answered" and ending.answer.startswith(STOPPED_BECAUSE)
        ending = replace(ending, is_summary=is_summary)
    if (ending.reason, ending.answer) == ("cancelled", _WITHDRAWN):
        ending = replace(ending, is_withdrawn=True)
    return replace(stored, ending=ending)


def _running_time(row: Row, tree: TreeState) -> float:
    """The running time that the run has used, which is an estimate if it crashed.

    A crash is charged up to the heartbeat that would have come next. Otherwise a run that always
    crashes at once would use no time, and would never reach its timeout.
    """
    if tree.runs[0].ending is not None or tree.is_queued:
        return tree.time
    seen = max(tree.time, row.seconds)
    return max(seen, min(seen + HEARTBEAT_SECONDS, tree.runs[0].request.limits.timeout_seconds))


def _add_missing_ending(row: Row, tree: TreeState) -> None:
    for entry in missing_ending(row, tree):
        fold([entry], onto=tree)


def missing_ending(row: Row, tree: TreeState) -> Iterator[Entry]:
    """The records that end a run which crashed, or was cancelled while it had no owner.

    No process saved an ending for such a run, and these exist in memory only. Apply each before
    taking the next.
    """
    root, is_finished = tree.runs[0], row.stored_status == "finished"
    if root.ending is not None and (root.ending.is_final or not is_finished):
        return
    tree.time = _running_time(row, tree)
    yield from close_lost_steps(tree)
    answer = stop_detail(root, "cancelled", {}, is_own_limit=True)
    ending = Ending(
        tree.time, "cancelled", answer, root.exhausted, is_final=is_finished, is_summary=True
    )
    yield 0, RunEnded(ending)
