"""`Journal`: the only way to change a request's state.

Committing a record does three things: it applies the record to the state (`records.py`), queues it
for the store if the request has one, and sends the resulting events to listeners (`events.py`).

Committing never awaits. A cancellation therefore cannot come between those three, and clean-up code
can commit without a shield. Saving happens in the background. The loop waits for it only before a
step starts (`save_step_start`) and when the request ends.

The store is behind the `RunWriter` protocol, so a request without one imports none of its code.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sized
from typing import Protocol

import trio

from .._limits.budget import ConcurrencySlot
from .._limits.room import Allocation
from .._limits.scope import Scope
from .._types.account import Account, Spent
from .._types.errors import ToolError
from ..events import Listener
from .events import EventEmitter, TextStream, each_listener
from .records import Entry, Record, RunBegan, RunEnded, RunResumed, StepWithdrawn
from .relocation import Relocation
from .state import RunState, TreeState

# The `run` field of an event. It is unique among all the runs in the process.
_event_ids = itertools.count(1)


class Journal:
    """The state and the clock of one request, which all its nested runs share.

    Args:
        tree: The state that earlier records have built, if the request is being resumed.
        writer: Saves the records, if the request has a store.
        origin: The moment on Trio's clock that counts as zero running time. The default is now. For
            a resumed request it is earlier, by the time that the request has already used.
    """

    __slots__ = (
        "_earlier_runs",
        "_emitters",
        "_event_ids",
        "_key",
        "_now",
        "_origin",
        "is_draining",
        "outputs",
        "relocation",
        "resumable_steps",
        "tree",
        "writer",
    )

    def __init__(
        self,
        tree: TreeState | None = None,
        writer: RunWriter | None = None,
        origin: float | None = None,
    ) -> None:
        self.tree = tree or TreeState()
        self.writer = writer
        # For a resumed request, how its folders differ from those that it began in.
        self.relocation: Relocation | None = None
        # The long results of a request that has no store. See `outputs.py`.
        self.outputs: dict[str, str] = {}
        # These two are for `draining.py`. The steps are sub-agents and scripts that can be resumed.
        self.is_draining = False
        self.resumable_steps: set[int] = set()
        self._key = writer.key() if writer else ""
        # The nested runs from before a restart that no call of `handle` has continued yet.
        self._earlier_runs = self.tree.runs[1:]
        self._now = trio.lowlevel.current_clock().current_time
        self._origin = self._now() if origin is None else origin
        # The keys of these two are the numbers of runs. A run without listeners has no emitter.
        self._event_ids: dict[int, int] = {}
        self._emitters: dict[int, EventEmitter] = {}

    def time(self) -> float:
        """The request's running time now, in seconds."""
        return self._now() - self._origin

    def time_of(self, moment: float) -> float:
        """Convert a moment on Trio's clock to running time."""
        return moment - self._origin

    def moment_of(self, time: float) -> float:
        """Convert running time to a moment on Trio's clock."""
        return self._origin + time

    def emitter_of(self, run: RunState) -> EventEmitter | None:
        """The emitter of a run's events, or `None` if the run has no listeners."""
        return self._emitters.get(run.number)

    def key(self) -> str:
        """A random string that identifies this request. A store keeps it across restarts."""
        self._key = self._key or new_key()
        return self._key

    def take_earlier_run(self, step: int | None, agent: str, text: str | None) -> RunState | None:
        """Find the run that a nested call of `handle` should continue, or return `None`.

        After a restart, an unfinished sub-agent is called again in its old `step`. Its `handle`
        then has to continue the run that it had begun. Each earlier run is returned only once.
        """
        earlier = [run for run in self._earlier_runs if run.step == step]
        if not earlier:
            return None
        same_agent = [run for run in earlier if run.request.agent == agent]
        if not same_agent:
            # Starting a new run would repeat the calls that the earlier run has already made.
            raise ToolError("this task was begun by another agent, and cannot go on")
        # The text need not match, because a subclass of `Agent` may add something different to it
        # each time.
        found = next((run for run in same_agent if run.request.text == text), same_agent[0])
        self._earlier_runs = [run for run in self._earlier_runs if run is not found]
        return found

    def offer_earlier_runs(self) -> None:
        """Let sub-agents continue their runs, in a request that goes on without a restart."""
        self._earlier_runs = [it for it in self.tree.runs[1:] if it.step in self.resumable_steps]

    def read_inbox(self) -> None:
        """Commit what has been sent to the request. Call this only while no step is running."""
        assert self.writer is not None
        for number, record in self.writer.take_inbox():
            self.commit(self.tree.runs[number], record)

    def begin(self, record: RunBegan, listener: Listener | None) -> RunState:
        """Commit a run's first record. `listener` also gets the events of its nested runs."""
        run = record.begin(self.tree)
        if self.writer is not None:
            self.writer.keep((run.number, record))
        if emitter := self._make_emitter(run, listener, len(record.request.history)):
            emitter.on_record(record)
        return run

    def resume(self, run: RunState, record: RunResumed, listener: Listener | None) -> None:
        """Like `begin`, for a run whose state was rebuilt from earlier records."""
        self._make_emitter(run, listener, len(run.messages))
        self.commit(run, record)

    def commit(self, run: RunState, record: Record) -> None:
        """Apply `record` to the state, queue it for the store, and emit its events."""
        record.apply(run, self.tree)
        if self.writer is not None:
            self.writer.keep((run.number, record))
        if self._emitters and (emitter := self._emitters.get(run.number)):
            emitter.on_record(record)

    def save_soon(self) -> None:
        """Start saving in the background. Call this before anything that may take long."""
        if self.writer is not None:
            self.writer.save_soon()

    async def save_step_start(
        self, run: RunState, step: int, may_start: Callable[[], bool]
    ) -> bool:
        """Wait until the record that opened `step` is on disk, and return whether to go ahead.

        The step is withdrawn if saving fails, if this is cancelled, or if `may_start` is false by
        then.
        """
        assert self.writer is not None
        may_go_ahead = False
        try:
            is_saved = await self.writer.save()
            await trio.lowlevel.checkpoint_if_cancelled()
            may_go_ahead = is_saved and may_start()
        finally:
            if not may_go_ahead:
                self.commit(run, StepWithdrawn(self.time(), step))
        return may_go_ahead

    def _make_emitter(
        self, run: RunState, listener: Listener | None, known_messages: int
    ) -> EventEmitter | None:
        """Give a run an emitter, if it has a listener or an enclosing run has."""
        outer = run.enclosing[0] if run.enclosing else None
        outer_emitter = self.emitter_of(outer) if outer else None
        if listener is None and outer_emitter is None:
            return None
        listeners = outer_emitter.listeners if outer_emitter else ()
        listeners += tuple(it for it in each_listener(listener) if it not in listeners)
        emitter = self._emitters[run.number] = EventEmitter(
            listeners=listeners,
            failed=outer_emitter.failed if outer_emitter else [],
            run=run,
            tree=self.tree,
            outer_run_id=self._event_id(outer) if outer else None,
            run_id=self._event_id(run),
            stored_run_id=self.writer.run_id if self.writer else None,
            now=self._now,
            origin=self._origin,
            known_messages=known_messages,
        )
        return emitter

    def _event_id(self, run: RunState) -> int:
        if run.number not in self._event_ids:
            self._event_ids[run.number] = next(_event_ids)
        return self._event_ids[run.number]


class RunWriter(Protocol):
    """Saves the records of one request. `StoreWriter` in `_store/writer.py` implements it."""

    run_id: str
    # What has been sent to the request and not yet taken. It is always the same object.
    inbox: Sized

    def key(self) -> str:
        """The request's random key, which stays the same when the request is resumed."""

    def failure(self) -> str | None:
        """What is wrong with the store, if it has failed or is stalling."""

    def watch(self, scope: Scope) -> None:
        """Cancel `scope` if saving fails, or if someone cancels the run in the store."""

    def show(self, text: TextStream) -> None:
        """Let watchers see the text that the outermost run's model is about to write."""

    def hold_in(self, accounts: tuple[Account, ...], slot: ConcurrencySlot) -> AccountHold:
        """Prepare a model call's reservation. It keeps `slot` while it has anything reserved."""

    def keep(self, entry: Entry) -> None:
        """Queue an entry. The next `save_soon`, `save` or `finish` writes it."""

    def keep_file(self, value: object) -> str:
        """Queue a value as a JSON file, and return the digest for the next entry to refer to."""

    async def read_text(self, digest: str) -> str:
        """Read back a string that `keep_file` was given, once a step has started since."""

    def save_soon(self) -> None:
        """Start writing the queued entries, and do not wait."""

    async def save(self) -> bool:
        """Wait until all the entries so far are on disk. Return `False` if that failed."""

    def is_saving(self) -> bool:
        """Whether some entries are on their way to the disk."""

    def take_inbox(self) -> list[tuple[int, Record]]:
        """Empty `inbox`, and return its records. Each save brings whatever was sent before it."""

    async def finish(self, ended: RunEnded, *, by: float, unless_unread: bool) -> str | None:
        """Save the request's last record and release the run. Return the failure, if any.

        It waits for the store until the moment `by`, and briefly even if that has passed or the
        task is cancelled. Later entries are ignored.

        With `unless_unread`, it raises `UnreadInbox` and changes nothing if anything has been sent
        that the request has not taken. That needs `is_saving` to be false.
        """


class UnreadInbox(Exception):
    """A request cannot end yet, because a message or an answer has just been sent to it."""


class AccountHold(Protocol):
    """One model call's reservation in all of its accounts."""

    async def reserve(self, wanted: Allocation, /) -> tuple[Allocation, str | None]:
        """Reserve room. Return what was granted, and the account that lowered it, if one did.

        It waits if calls in flight have reserved the room that is needed. It raises `Stop` if the
        call can never fit, or if the store has failed.
        """

    def settle(self, amount: Spent, output_tokens: int | None) -> None:
        """Replace the reservation with `amount`. This is saved before any later record."""


def new_key() -> str:
    return os.urandom(16).hex()
