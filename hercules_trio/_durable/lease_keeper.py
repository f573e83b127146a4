"""Saves a request's records under its lease."""

import math
from typing import Any

import msgspec
from msgspec.structs import replace

from .._bounds.scope import Scope
from .._bounds.slot import Slot
from .._data.account import Account
from .._data.result import PendingCall, Usage
from .._data.secrets import MASK, redact, redact_reversibly, unredact
from .._run.pending import pending_in
from .._run.records import Entry, Record
from .._run.records.of_approval import CallDecided, CallPaused
from .._run.records.of_models import ModelReplied
from .._run.records.of_runs import RunBegan, RunEnded
from .._run.records.of_work import CallApproved
from .._run.state import TreeState
from .._store.database import Progress, Rest
from .._store.lease import Lease
from .._store.patience import SILENT
from .._store.teller import Teller
from .account_hold import StoredHold
from .files import WithFiles, filed

_Stored = tuple[int, RunBegan | Record | WithFiles]
_WITH_ARGUMENTS = ModelReplied | CallPaused | CallApproved | CallDecided

_encode = msgspec.json.Encoder().encode
# A model of the user's own may count its tokens in floats.
ENTRIES = msgspec.json.Decoder[_Stored](_Stored, strict=False)


class Summary(msgspec.Struct, frozen=True):
    """What a listing shows of a run."""

    agent: str
    usage: Usage
    pending: list[PendingCall]


def as_stored(value: Any, salt: str | None = None) -> bytes:
    """JSON on one line, with no API key in it. With a `salt`, `from_stored` can put those back."""
    text = _encode(value).decode()
    return (redact(text) if salt is None else redact_reversibly(text, salt)).encode()


def from_stored(data: bytes, salt: str) -> bytes:
    return unredact(data.decode(), salt).encode() if MASK.encode() in data else data


class LeaseKeeper:
    """The `Keeper` of a request that has a store.

    Args:
        refers_to_history: Whether the store has the request's history, as the runs before it.
        is_the_fleets: Whether a worker must take the run up if its owner dies or stops.
    """

    def __init__(
        self,
        lease: Lease,
        teller: Teller,
        tree: TreeState,
        *,
        key: str,
        refers_to_history: bool = False,
        is_the_fleets: bool = False,
    ) -> None:
        self.run_id = lease.claim.run_id
        self._lease, self._teller, self._tree, self._key = lease, teller, tree, key
        self._refers_to_history = refers_to_history
        self._if_cut_off: Rest = "queued" if is_the_fleets else "interrupted"
        # Why a record could not be encoded. None after it may be saved, since each builds on all.
        self._gap: str | None = None

    def key(self) -> str:
        return self._key

    def failure(self) -> str | None:
        return self._lease.failure or (SILENT if self._lease.is_stalled() else None)

    def watch(self, scope: Scope) -> None:
        def stop() -> None:
            if self._lease.is_cancelled:
                scope.flag()
            scope.cancel(scope.now())

        self._lease.report_to(stop, lambda: self._progress(self._if_cut_off))

    def hold_in(self, accounts: tuple[Account, ...], slot: Slot) -> StoredHold:
        return StoredHold(self._teller, self._lease, accounts, slot)

    def keep(self, entry: Entry) -> None:
        if self._gap is not None:
            return
        number, record = entry
        if self._refers_to_history and number == 0 and isinstance(record, RunBegan):
            record = replace(record, request=replace(record.request, history=[]))
        stored, files = filed(record)
        try:
            has_arguments = isinstance(record, _WITH_ARGUMENTS)
            line = as_stored((number, stored), self._key if has_arguments else None)
            # A record that could not be read back must fail now, while the caller can be told.
            ENTRIES.decode(line)
        except (msgspec.MsgspecError, TypeError, ValueError, RecursionError) as error:
            self._gap = f"the run holds a value that cannot be saved: {redact(str(error))}"
            self._lease.fail(self._gap)
        else:
            if files:
                self._lease.add_files(files)
            self._lease.add(line)

    def save_soon(self) -> None:
        self._lease.save_soon()

    async def save(self) -> bool:
        return await self._lease.save()

    async def finish(self, ended: RunEnded, *, by: float) -> str | None:
        self.keep((0, ended))
        rest = self._if_cut_off
        if self._gap is None and ended.ending.is_final:
            rest = "finished"
        elif self._gap is None and ended.ending.reason == "paused":
            rest = "paused"
        elif self._gap is None and ended.ending.reason in ("model_error", "account_exhausted"):
            rest = "interrupted"
        failure = await self._lease.release(self._progress(rest), by=by)
        return self._gap or failure

    async def leave_queued(self) -> str | None:
        """Save all the records and let go of the run, for a worker. Gives the failure, if any."""
        progress = None if self._gap else self._progress("queued")
        return await self._lease.release(progress, by=math.inf) or self._gap

    def _progress(self, rest: Rest) -> Progress:
        tree, root = self._tree, self._tree.runs[0]
        pending = pending_in(root, tree) if rest == "paused" else []
        summary = Summary(root.request.agent, root.usage(), pending)
        return Progress(rest, as_stored(summary, self._key), tree.time)
