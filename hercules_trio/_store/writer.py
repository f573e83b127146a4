"""Connects a running request to the store: saves its records, and reserves in its accounts.

The journal passes every record to `StoreWriter.keep`, which encodes it and adds it to the buffer of
the run's `Lease`. Waiting for the disk after each record would be slow, so a request waits at only
two points:

- Before a step starts, such as a model call or a tool call (`save`). After a crash, the store then
  shows every step that may have had an effect. A step that is stopped during this wait is
  withdrawn, at no charge.
- When the request ends (`finish`). The last record is saved before it is applied, so that the
  result and the events agree on whether there was a `store_error`.

Other records are saved with the next of those commits, or at once if the request may now wait for a
long time (`save_soon`). A request with three rounds of one tool call thus takes eight commits: four
model calls, three tool calls and the end. Only those are flushed to disk. Claiming an id that the
caller chose, and each reservation in accounts, take a commit that is flushed with the next of them.

If a save fails before the end, the request's scope is cancelled, as it is when the agent closes.
"""

import hashlib
import math
from collections.abc import Sized
from functools import partial

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from .._context.tokens import encode_json
from .._limits.budget import ConcurrencySlot
from .._limits.room import Allocation
from .._limits.scope import Scope
from .._run.context import NoRoom, Stop
from .._run.events import TextStream
from .._run.records import (
    CallApproved,
    CallDecided,
    CallPaused,
    Entry,
    ModelReplied,
    Record,
    RunBegan,
    RunEnded,
    ScriptRoundBegan,
)
from .._run.reservation import shortfall
from .._run.result import is_complete
from .._run.state import Ending, TreeState, pending_calls
from .._types.account import Account, Spent
from .._types.errors import StoreError
from .._types.limits import StopReason
from .._util.secrets import redact
from .accounts import AccountQueue
from .database import Damaged, HoldId, Progress, StoredStatus, sort_cost
from .encoding import ENTRY_DECODER, Summary, as_stored, split_attachments, start_of_prompt
from .inbox import decoded
from .lease import Lease
from .saved import read_file
from .session import StoreSession
from .thread import NO_ANSWER

# These records contain the arguments of tool calls. A resumed call must run with its real
# arguments, so API keys in them are masked reversibly. Other records lose the keys for good.
_WITH_ARGUMENTS = ModelReplied | ScriptRoundBegan | CallPaused | CallApproved | CallDecided


class StoreWriter:
    """The `RunWriter` of a request that has a store. That protocol documents the methods.

    Args:
        tree: The request's live state, from which the summary in its row is made.
        key: The request's random key, which is `Row.key`.
        refers_to_history: Whether the request's history is already stored, as the runs that it
            continues. The history is then left out of its first record.
        is_in_fleet: Whether a worker should take over if this process dies or stops.
    """

    def __init__(
        self,
        lease: Lease,
        session: StoreSession,
        tree: TreeState,
        *,
        key: str,
        refers_to_history: bool = False,
        is_in_fleet: bool = False,
    ) -> None:
        self.run_id = lease.claim.run_id
        self._lease, self._session, self._tree, self._key = lease, session, tree, key
        self.inbox: Sized = lease.inbox
        self._text: TextStream | None = None
        self._refers_to_history = refers_to_history
        # Every batch before the last is saved with this status, so a crash leaves the row correct.
        self._status_if_cut_off: StoredStatus = "queued" if is_in_fleet else "interrupted"
        # Set if a record could not be encoded or decoded. No later record may then be saved,
        # because each one depends on all those before it.
        self._encoding_error: str | None = None
        self._prompt: str | None = None
        # The digests that `keep_file` has returned. Many nested runs may have the same prompt.
        self._kept_files: set[str] = set()

    def key(self) -> str:
        return self._key

    def failure(self) -> str | None:
        return self._lease.failure or (NO_ANSWER if self._lease.is_stalled() else None)

    def watch(self, scope: Scope) -> None:
        def stop() -> None:
            # The flag makes the cancellation final. Without it, the run can be resumed.
            if self._lease.is_cancelled:
                scope.flag()
            scope.cancel(scope.now())

        self._lease.set_callbacks(
            stop, lambda: self._progress(self._status_if_cut_off), self._draft
        )

    def show(self, text: TextStream) -> None:
        # Watchers look for more text at intervals, but a reader should not wait for the first.
        self._text, text.on_first_piece = text, self._lease.wake_watchers

    def hold_in(self, accounts: tuple[Account, ...], slot: ConcurrencySlot) -> "StoredHold":
        return StoredHold(self._session.account_queue, self._lease, accounts, slot)

    def keep(self, entry: Entry) -> None:
        if self._encoding_error is not None:
            return
        number, record = entry
        if self._refers_to_history and number == 0 and isinstance(record, RunBegan):
            record = replace(record, request=replace(record.request, history=[]))
        stored, files = split_attachments(record)
        try:
            has_arguments = isinstance(record, _WITH_ARGUMENTS)
            line = as_stored((number, stored), self._key if has_arguments else None)
            # A record that could not be read back must fail now, while the caller can be told.
            ENTRY_DECODER.decode(line)
        except (msgspec.MsgspecError, TypeError, ValueError, RecursionError) as error:
            cause = redact(str(error))
            self._encoding_error = f"the run holds a value that cannot be saved: {cause}"
            self._lease.fail(self._encoding_error)
        else:
            if files:
                self._lease.add_files(files)
            self._lease.add(line)

    def keep_file(self, value: object) -> str:
        # A tool's schema may hold any object as a default, and that must not stop the request.
        data = redact(encode_json(value).decode()).encode()
        if (digest := hashlib.sha256(data).hexdigest()) not in self._kept_files:
            self._kept_files.add(digest)
            self._lease.add_files({digest: data})
        return digest

    async def read_text(self, digest: str) -> str:
        read = partial(read_file, run_id=self.run_id, digest=digest)
        return msgspec.json.decode(await self._session.transact(read, writes=False), type=str)

    def save_soon(self) -> None:
        self._lease.save_soon()

    async def save(self) -> bool:
        return await self._lease.save()

    def is_saving(self) -> bool:
        return self._lease.is_saving()

    def take_inbox(self) -> list[tuple[int, Record]]:
        items = list(self._lease.inbox)
        self._lease.inbox.clear()
        try:
            return list(decoded(self.run_id, items))
        except Damaged as error:
            # Nothing more may be saved, or the run's count of the items would be wrong.
            self._encoding_error = str(error)
            self._lease.fail(self._encoding_error)
            return []

    async def finish(self, ended: RunEnded, *, by: float, unless_unread: bool) -> str | None:
        self.keep((0, ended))
        progress = self._progress(self._status_after(ended.ending), ended.ending)
        failure = await self._lease.release(progress, by=by, unless_unread=unless_unread)
        return self._encoding_error or failure

    async def release_as_queued(self) -> str | None:
        """Save all the records and release the run for a worker. Returns the failure, if any."""
        progress = None if self._encoding_error else self._progress("queued")
        return await self._lease.release(progress, by=math.inf) or self._encoding_error

    def _status_after(self, ending: Ending) -> StoredStatus:
        if self._encoding_error is not None:
            # The ending has not been saved, so the run is left as it would be after a crash.
            return self._status_if_cut_off
        if ending.is_final:
            return "finished"
        if ending.reason == "paused":
            return "paused"
        if ending.reason in ("model_error", "account_exhausted"):
            # Even in a fleet, this waits for `resume`. Another worker would stop in the same way.
            return "interrupted"
        return self._status_if_cut_off

    def _draft(self) -> tuple[int, str] | None:
        stream = self._text
        if stream is None or stream.step not in self._tree.open_steps:
            return None
        return (stream.step, text) if (text := stream.draft()) else None

    def _progress(self, status: StoredStatus, ending: Ending | None = None) -> Progress:
        tree, root = self._tree, self._tree.runs[0]
        pending = pending_calls(root, tree) if tree.approvals and status != "finished" else []
        if self._prompt is None:
            self._prompt = start_of_prompt(root.request)
        usage, exhausted = root.usage(), ending.exhausted if ending else ()
        summary = Summary(root.request.agent, usage, pending, self._prompt, exhausted)
        reason: StopReason = ending.reason if ending else "cancelled"
        return Progress(
            status,
            as_stored(summary, self._key),
            tree.time,
            "queued" if status == "queued" else reason,
            sort_cost(usage.cost_usd),
            is_partial=reason == "answered" and not is_complete(root, ending),
        )


class StoredHold(Struct, eq=False):
    """The `AccountHold` of one model call. It turns a refusal or a store failure into a `Stop`."""

    _account_queue: AccountQueue
    _lease: Lease
    _accounts: tuple[Account, ...]
    _slot: ConcurrencySlot
    # Set whenever something may have been reserved, and so has to be settled.
    _id: HoldId | None = None

    async def reserve(self, wanted: Allocation) -> tuple[Allocation, str | None]:
        # A hold counts as live only if its run has a row.
        self._lease.claim_with_next_write()
        self._id = hold = self._account_queue.new_hold(self._lease.claim)
        try:
            outcome = await self._account_queue.reserve(
                hold, self._accounts, wanted, self._slot, on_wait=self._lease.save_soon
            )
        except BaseException as error:
            # The store may have hung. The lease can tell only if it has a batch in flight, and
            # would otherwise wait for the store once more, past the deadline.
            self._lease.save_soon()
            if not isinstance(error, StoreError):
                raise
            self._lease.fail(str(error))
            raise Stop("cancelled") from None
        if outcome.granted is None:
            self._id = None
            assert outcome.account is not None and outcome.left is not None
            lack = shortfall(wanted, outcome.left)
            cause = f"the account {outcome.account!r} has too little left: {lack}"
            raise NoRoom("account_exhausted", outcome.left, cause)
        return outcome.granted, outcome.account

    def settle(self, amount: Spent, output_tokens: int | None) -> None:
        if self._id is not None:
            self._account_queue.settle(self._id, self._accounts, amount, output_tokens)
        self._slot.free()
