"""`handle` and `resume` for an agent that has a store.

Several processes may share a store, and only one may work on a run at a time. A request therefore
goes through four steps.

1. **Read.** Load the run's records, if the store has any, and replay them to rebuild its state.
   This raises `RunInUse` if the run has a live owner.
2. **Check.** Compare the call with the run: the agent, the request, the decisions and the tools.
   Call `deps_from` and `on_input`. Nothing has been written yet, so a call that is refused leaves
   the run as it was.
3. **Claim.** Become the run's owner, in a transaction that succeeds only if the run is still as it
   was read. If another process has changed it, go back to step 1.
4. **Run.** Give the ordinary loop a journal that saves its records under that claim.

This is how an approval survives a restart. The paused run's `CallPaused` record is in the store, so
step 1 finds the call pending, with the values that the person was shown. Step 2 turns the person's
decision into a `CallDecided` record, and step 4 commits it. The run is still at the stage `act`, so
the loop goes back to the same round, skips the calls that are settled, and takes the approved call
through `_run/approval.py`. The decision is on disk before the tool starts, because every step waits
for all earlier records to be saved.

A store that fails does not raise `StoreError` here. The request ends with a `store_error` result.
`_fleet/` uses the same steps to queue a run and to work on one.
"""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Generic, TypeVar

import trio
from msgspec import Struct
from msgspec.structs import replace

from .._limits.scope import NEVER, RunScope
from .._output import OutputFormat
from .._run.context import Setup
from .._run.journal import Journal, new_key
from .._run.records import MessageArrived, Restarted
from .._run.recovery import close_lost_steps
from .._run.relocation import relocation
from .._run.state import Decided, RunState, TreeState
from .._store import ownership
from .._store.accounts import look_up
from .._store.conversations import Previous, load_after, load_latest, sandbox_of
from .._store.database import Database, Row
from .._store.decisions import (
    check_against_earlier,
    check_none_is_too_late,
    decision_records,
    undecided,
)
from .._store.lease import Lease
from .._store.saved import SavedRun, load
from .._store.session import StoreSession
from .._store.writer import StoreWriter
from .._types.errors import RunInUse, StoreError
from .._types.labels import check_run_id, inherited_metadata
from .._types.result import Result
from .._util.errors import ConfigError
from .._util.pacing import paced
from .arguments import Arguments, check_can_continue
from .identity import are_from_same_run, check_is_same_request, id_of
from .inputs import (
    Callbacks,
    StoppedEarly,
    check_has_hooks,
    has_text_for_hooks,
    prepared,
    without_input,
)
from .resumable import (
    check_has_deps_and_tools,
    check_same_agent,
    check_saved_limits,
    has_plain_shell,
    key_is_missing,
    sandbox_is_missing,
)
from .runtime import AgentRuntime

T = TypeVar("T")
# What the last step returns: a `Result`, or for the client of a fleet, the run that it has queued.
LaunchedT = TypeVar("LaunchedT")
RequestT = TypeVar("RequestT", bound="StoredRequest[Any]")
# Is called just before a run that has been claimed enters the loop.
OnStart = Callable[[Journal], None]


async def handle_stored(
    runtime: AgentRuntime, arguments: Arguments, on_start: OnStart | None = None
) -> Result[Any]:
    """Implement `Agent.handle`. If the store already has `run_id`, that run is resumed."""
    run_id = new_run_id() if arguments.run_id is None else arguments.run_id
    async with open_request(runtime, arguments, run_id, LocalRequest) as stored:
        stored.on_start = on_start
        return await begin_or_resume(stored, is_fresh=arguments.run_id is None)


async def resume_stored(
    runtime: AgentRuntime,
    arguments: Arguments,
    run_id: str,
    decisions: Mapping[str, Decided],
    on_start: OnStart | None = None,
) -> Result[Any]:
    """Implement `Agent.resume`. `decisions` are for pending calls, by their ids."""
    async with open_request(runtime, arguments, run_id, LocalRequest) as stored:
        stored.on_start = on_start
        return await resume_with_decisions(stored, decisions)


@asynccontextmanager
async def open_request(
    runtime: AgentRuntime, arguments: Arguments, run_id: str, kind: Callable[..., RequestT]
) -> AsyncIterator[RequestT]:
    """Make a `StoredRequest` of this `kind`. Any claim that it makes is released on exit."""
    check_run_id(run_id)
    assert runtime.session is not None
    session = runtime.session()
    # This raises for a mistake in the arguments, before anything in the store has changed.
    setup = runtime.setup_for(arguments)
    with runtime.placeholder_scope(arguments, setup) as placeholder:
        async with session.lease(run_id) as lease:
            yield kind(runtime, session, arguments, setup, lease, placeholder=placeholder)


async def begin_or_resume(
    stored: StoredRequest[LaunchedT], *, is_fresh: bool = False
) -> Result[Any] | LaunchedT:
    """Begin a new run, or resume the run that the store has for the same id and request.

    `is_fresh` means that the id has only just been generated, so there is no need to look for it.
    """
    if (earlier_id := id_of(stored.arguments.after)) is not None:
        check_run_id(earlier_id)
    elif stored.arguments.after is not None:
        stored.take_history_from_result()
    follows_nothing = earlier_id is None and stored.arguments.conversation is None
    try:
        await stored.check_accounts()
        # `begin_unless_saved` claims the run straight after reading. A fleet's client cannot use
        # it, because it must connect to Temporal before it claims anything.
        if is_quick := follows_nothing and not stored.is_in_fleet:
            stored.arguments, stored.setup = await stored.prepare(stored.arguments, stored.setup)
            if is_fresh:
                return await stored.begin_with_fresh_id()
        while True:
            if is_quick:
                outcome = await stored.begin_unless_saved()
            elif not is_fresh and (saved := await stored.load_saved_run()):
                outcome = await stored.repeat(saved)
            else:
                outcome = await stored.begin()
            if outcome is not None:
                return outcome
    except StoreError as error:
        return await stored.result_of_failure(error)
    except StoppedEarly as stop:
        return await stored.result_of_early_stop(stop)


async def resume_with_decisions(
    stored: StoredRequest[LaunchedT], decisions: Mapping[str, Decided]
) -> Result[Any] | LaunchedT:
    """Read the run and resume it. Read it again if it changes before it can be claimed."""
    try:
        while True:
            await stored.check_accounts()
            if (saved := await stored.load_saved_run()) is None:
                raise ownership.unknown_run(stored.lease.claim.run_id)
            if (outcome := await stored.resume(saved, decisions)) is not None:
                return outcome
    except StoreError as error:
        return await stored.result_of_failure(error)


class StoredRequest(Struct, Generic[LaunchedT], eq=False):
    """One call of `handle` or `resume`, from before it owns its run until it releases the run.

    `begin` and `resume` do the checking, claiming and running. They return `None` if the claim
    fails because the store has changed since it was read. A subclass supplies the last step,
    `_launch`.
    """

    runtime: AgentRuntime
    session: StoreSession
    arguments: Arguments
    # The setup that the arguments alone give. A run that is resumed, or that follows another, gets
    # a new setup once it has been read.
    setup: Setup
    lease: Lease
    # Stands in for the run's scope until the run starts. Waiting for the store thereby counts
    # against the timeout, and ends if the request is cancelled or the agent closes.
    placeholder: RunScope
    # Whether the caller is a client or a worker of a fleet. Only those may read a run that is
    # queued.
    is_in_fleet: bool = False
    on_start: OnStart | None = None

    async def load_saved_run(self) -> SavedRun | None:
        """Read this request's run and rebuild its state, or return `None` if there is none."""
        return await self._ask(self._load, writes=False, by=self.placeholder.deadline)

    def take_history_from_result(self) -> None:
        """If `after` is a `Result`, check its messages and make them the request's history."""
        if isinstance(self.arguments.after, Result):
            self.arguments.take_history_from_result()
            self.setup = self.runtime.setup_for(self.arguments)

    async def check_accounts(self) -> None:
        """Raise `ConfigError` if the store counts one of the accounts by a different period."""
        accounts = self.setup.accounts
        if accounts and not self.session.account_queue.are_periods_known(accounts):
            check = partial(look_up, accounts=accounts)
            await self._ask(check, writes=False, by=self.placeholder.deadline)

    async def result_of_failure(self, error: StoreError) -> Result[Any]:
        """Make a `store_error` result, by starting a run that stops at once and saves nothing."""
        self.lease.fail(str(error))
        self.take_history_from_result()
        arguments = self.arguments
        if arguments.began_at is None and has_text_for_hooks(arguments, self.setup):
            arguments = without_input(arguments, "the store failed before it could be checked")
        return await self._run(arguments, self.setup, self._new_journal(key=""), None)

    async def result_of_early_stop(self, stop: StoppedEarly) -> Result[Any]:
        """Do the same for a request that was stopped before it had anything fit to be stored."""
        self.take_history_from_result()
        arguments = replace(
            without_input(self.arguments, str(stop)), began_at=self.placeholder.start
        )
        return await self._run(arguments, self.setup, Journal(origin=self.placeholder.start), None)

    async def prepare(self, arguments: Arguments, setup: Setup) -> tuple[Arguments, Setup]:
        """Call `deps_from` and `on_input`, if the agent has them and they have not been called."""
        is_needed = has_text_for_hooks(arguments, setup) or (
            self.runtime.deps_from and not self.is_in_fleet
        )
        if not is_needed or arguments.began_at is not None:
            return arguments, setup
        run_id, given = self.lease.claim.run_id, arguments
        arguments = await prepared(self.runtime, arguments, setup, self.placeholder, run_id)
        # The text may have triggered a skill, and the instructions are part of the setup.
        is_same = arguments.text == given.text and not given.check_history
        return arguments, setup if is_same else self.runtime.setup_for(arguments)

    async def begin_with_fresh_id(self) -> Result[Any] | LaunchedT:
        """Begin a run under an id that no other process can know.

        Nobody can contest the claim, so it is written with the first records, which saves a commit.
        """
        claim, key = self.lease.claim, new_key()
        metadata, labels = self.arguments.metadata, self.arguments.labels

        def create(database: Database) -> None:
            database.create(claim, key, None, None, metadata)
            ownership.add_labels(database, claim, labels)

        self.lease.claim_with_first_batch(create)
        return await self._launch_new(self.arguments, self.setup, self._new_journal(key))

    async def begin_unless_saved(self) -> Result[Any] | LaunchedT | None:
        """Begin a run under the caller's id, or `repeat` the run that has that id.

        The store's thread goes straight on from the read to the claim. They are still two
        transactions, so that a saved result can be read while the store is locked against writes.
        """
        claim, key = self.lease.claim, new_key()
        create = partial(
            ownership.create,
            claim=claim,
            key=key,
            after=None,
            metadata=self.arguments.metadata,
            labels=self.arguments.labels,
        )
        self.lease.expect_claim()
        try:
            found: SavedRun | bool | None = await self._ask(
                self._load,
                writes=False,
                otherwise=create,
                flush=False,
                by=self.placeholder.deadline,
            )
        except RunInUse:
            self.lease.expect_no_claim()
            raise
        if found is True:
            self.lease.hold()
            return await self._launch_new(self.arguments, self.setup, self._new_journal(key))
        self.lease.expect_no_claim()
        return await self.repeat(found) if found else None

    async def repeat(self, saved: SavedRun) -> Result[Any] | LaunchedT | None:
        """Resume the run that the store has under the id that was given to `handle`."""
        self.take_history_from_result()
        # The store has the text as `on_input` left it, and the hook may need inherited metadata.
        given, metadata = self.arguments, saved.request().metadata
        if has_text_for_hooks(given, self.setup):
            check_is_same_request(saved, given, but_for_text=True)
            checked, _ = await self.prepare(replace(given, metadata=metadata), self.setup)
            self.arguments = replace(checked, metadata=given.metadata)
        check_is_same_request(saved, self.arguments)
        workspace = (self.runtime.notes or {}).get("workspace")
        check_saved_limits(saved, self.setup.limits, self.setup.store or "", workspace)
        return await self.resume(saved, {})

    async def begin(self) -> Result[Any] | LaunchedT | None:
        """Claim and launch a new run, with the history of the run before it, if there is one.

        The new run refers to the previous run and does not copy its messages. If the previous run
        is unfinished, the transaction that claims the new run also cancels it.
        """
        in_conversation = await self._load_latest()
        if previous := in_conversation or await self._load_after():
            arguments = self._following(previous)
            setup = self.runtime.setup_for(arguments)
            await self._check_keeps_sandbox(previous.latest.row.run_id, setup)
        else:
            # A `Result` carries its own messages, so it serves as history even if it came from
            # another store.
            self.take_history_from_result()
            arguments, setup = self.arguments, self.setup
        if arguments.text is None and arguments.conversation is not None:
            check_can_continue(arguments.history)
        arguments, setup = await self.prepare(arguments, setup)

        key, after = new_key(), previous.run.row if previous and previous.run else None
        create = partial(
            ownership.create,
            claim=self.lease.claim,
            key=key,
            after=after,
            metadata=arguments.metadata,
            labels=arguments.labels,
            conversation=arguments.conversation,
            latest=in_conversation.latest.row if in_conversation else None,
        )
        if not await self._claim(create, seen=None, by=self.placeholder.deadline):
            return None
        journal = self._new_journal(key, refers_to_history=after is not None)
        return await self._launch_new(arguments, setup, journal)

    async def _check_keeps_sandbox(self, earlier_id: str, setup: Setup) -> None:
        if has_plain_shell(self.runtime.toolsets, setup):
            known = self.session.runs_without_sandbox
            read = partial(sandbox_of, run_id=earlier_id, known_without=known)
            if workspace := await self._ask(read, writes=False, by=self.placeholder.deadline):
                raise sandbox_is_missing(earlier_id, workspace)

    def _following(self, previous: Previous) -> Arguments:
        """The arguments, with all that the new run takes over from `previous`."""
        latest, earlier = previous.latest, previous.result
        if latest.row.stored_status != "finished":
            check_same_agent(latest.row.run_id, latest.request(), self.runtime.name)
        metadata = inherited_metadata(
            latest.request().metadata or {}, self.arguments.metadata or {}
        )
        arguments = replace(
            self.arguments,
            history=previous.history,
            is_history_stored=True,
            metadata=metadata or None,
        )
        if earlier is None:
            return arguments
        return self.runtime.following(replace(arguments, last_view=earlier.view), earlier)

    async def resume(
        self, saved: SavedRun, decisions: Mapping[str, Decided]
    ) -> Result[Any] | LaunchedT | None:
        """Check, claim and launch a run that has been read, and apply `decisions` to it.

        If the run has finished, or is paused and has no new decision, its saved result is returned
        and it is not claimed.
        """
        tree, arguments = saved.tree, self.arguments
        root = tree.runs[0]

        # Check. `decided` gets a `CallDecided` record for each call that is decided or has expired.
        check_same_agent(saved.row.run_id, saved.request(), self.runtime.name)
        check_against_earlier(decisions, tree, saved.row.key)
        if saved.row.stored_status == "finished":
            check_none_is_too_late(decisions, tree)
            return saved.result(await saved_output(root, arguments.output))
        decided = await decision_records(
            decisions,
            tree,
            saved.row.key,
            by=arguments.decided_by,
            pause_timeout_seconds=self.setup.config.pause_timeout_seconds,
            tool_at=partial(self.runtime.tool_at, extra=arguments.tools),
        )
        if arguments.message is not None and undecided(decisions, tree):
            decided.append((0, arguments.message))
        # A call whose `cancel_scope` is already cancelled claims the run in any case, to finish it.
        is_cancelled = self.placeholder.is_cancelled_on_purpose()
        has_news = decided or any(type(record) is not MessageArrived for _, record in saved.unread)
        if saved.row.stored_status == "paused" and not has_news and not is_cancelled:
            return saved.result()
        # A run that is about to stop calls nothing, and so needs nothing.
        if not is_cancelled and root.blocked is None:
            self._check_can_resume(saved, decisions)
            arguments = await self._with_deps(saved)
        arguments = _without_accounts_of_sub_agents(arguments, tree)
        setup = self.runtime.setup_for(arguments, root)

        # Claim. `origin` sets the clock back by the running time that the run has already used.
        take = partial(
            ownership.take, claim=self.lease.claim, seen=saved.row, labels=arguments.labels
        )
        origin = self.placeholder.start - saved.time()
        try:
            by = origin + setup.limits.timeout_seconds
            if not await self._claim(take, seen=saved.row, by=by):
                return None
        except StoreError as error:
            # Carry on without the decisions. The run stops at once, and its result shows its
            # earlier work.
            self.lease.fail(str(error))
            decided = []

        # Run. First record the inbox, which loading has already applied, and then the restart, the
        # steps that a crash left open, and the decisions.
        journal = Journal(tree, writer := self._writer(tree, saved.row.key), origin)
        for item in saved.unread:
            writer.keep(item)
        journal.relocation = relocation(saved.request().notes, self.runtime.notes)
        # For a queued run, the client that queued it has already recorded any restart.
        if not tree.is_queued:
            journal.commit(root, Restarted(saved.time(), saved.waited, arguments.user_data))
        for number, record in close_lost_steps(tree) + decided:
            journal.commit(tree.runs[number], record)
        if self.lease.failure is not None:
            return await self._run(arguments, setup, journal, root)
        return await self._launch(arguments, setup, journal, root)

    def _check_can_resume(self, saved: SavedRun, decisions: Mapping[str, Decided]) -> None:
        """Require what a store cannot hold: `deps`, hooks, a request's own tools, and API keys.

        Without them an approved call would fail, and its approval would be used up.
        """
        run_id = saved.row.run_id
        check_has_hooks(run_id, saved.request(), self.setup)
        check_has_deps_and_tools(self.runtime, self.arguments, run_id, saved.request())
        if name := saved.tool_that_lacks_a_key(decisions):
            raise key_is_missing(run_id, name)

    async def _with_deps(self, saved: SavedRun) -> Arguments:
        """Call `deps_from` before the run is claimed, so that a failure uses up no approval."""
        if self.runtime.deps_from is None or self.arguments.began_at is not None:
            return self.arguments
        metadata, deps = saved.request().metadata or {}, self.arguments.deps
        callbacks = Callbacks(self.runtime, self.placeholder, metadata, saved.row.run_id, deps)
        # The placeholder has a whole timeout, but the run has only what it has not used. Once that
        # is over the run stops at once, and needs no deps.
        seconds_left = saved.request().limits.timeout_seconds - saved.time()
        with trio.move_on_at(self.placeholder.start + seconds_left):
            await callbacks.load_deps()
        return replace(self.arguments, deps=callbacks.deps)

    async def _launch_new(
        self, arguments: Arguments, setup: Setup, journal: Journal
    ) -> Result[Any] | LaunchedT:
        """A blocked request has no work to hand over, and its caller should know at once."""
        if arguments.blocked is not None:
            return await self._run(arguments, setup, journal, None)
        return await self._launch(arguments, setup, journal, None)

    async def _launch(
        self, arguments: Arguments, setup: Setup, journal: Journal, earlier: RunState | None
    ) -> LaunchedT:
        """Start the run that has been claimed. `earlier` is its state, if it is being resumed."""
        raise NotImplementedError

    async def _load_latest(self) -> Previous | None:
        """Read the conversation's latest turn, if the request has a conversation with turns."""
        arguments = self.arguments
        if arguments.conversation is None:
            return None
        read = partial(
            load_latest,
            conversation=arguments.conversation,
            transcripts=self.session.transcripts,
            metadata=arguments.metadata or {},
            pause_timeout_seconds=self.setup.config.pause_timeout_seconds,
        )
        previous = await self._ask(read, writes=False, by=self.placeholder.deadline)
        if previous and (arguments.history or arguments.after is not None):
            raise ConfigError(
                f"the conversation {arguments.conversation!r} has a history already, and only its "
                "first turn can be given `history` or `after`"
            )
        return previous

    async def _load_after(self) -> Previous | None:
        """Read the run that the request comes `after`, if this store has it."""
        after = self.arguments.after
        if (run_id := id_of(after)) is None:
            return None
        read = partial(load_after, run_id=run_id, transcripts=self.session.transcripts)
        previous = await self._ask(read, writes=False, by=self.placeholder.deadline)
        if isinstance(after, Result) and previous and previous.result:
            return previous if are_from_same_run(after, previous.result) else None
        if previous is None and isinstance(after, str):
            raise ownership.unknown_run(after)
        return previous

    def _load(self, database: Database) -> SavedRun | None:
        run_id, transcripts = self.lease.claim.run_id, self.session.transcripts
        return load(database, run_id, even_queued=self.is_in_fleet, transcripts=transcripts)

    async def _claim(
        self, work: Callable[[Database], bool], *, seen: Row | None, by: float
    ) -> bool:
        """Run the claiming transaction `work`. `seen` is the run's row, unless the run is new."""
        # The transaction may commit after we have stopped waiting, and must be released even then.
        self.lease.expect_claim()
        # A claim is flushed with the run's next records, and nothing starts before those are saved.
        if is_granted := await self._ask(work, writes=True, flush=False, by=by):
            self.lease.hold(seen)
        return is_granted

    def _new_journal(self, key: str, *, refers_to_history: bool = False) -> Journal:
        writer = self._writer(tree := TreeState(), key, refers_to_history=refers_to_history)
        return Journal(tree, writer, self.placeholder.start)

    def _writer(self, tree: TreeState, key: str, *, refers_to_history: bool = False) -> StoreWriter:
        return StoreWriter(
            self.lease,
            self.session,
            tree,
            key=key,
            refers_to_history=refers_to_history,
            is_in_fleet=self.is_in_fleet,
        )

    async def _run(
        self,
        arguments: Arguments,
        setup: Setup,
        journal: Journal,
        earlier: RunState | None,
        on_start: OnStart | None = None,
    ) -> Result[Any]:
        """Run the loop in this process."""
        run = self.runtime.start(arguments, setup, journal, earlier)
        # The request may have been interrupted while it was waiting for the store.
        if self.placeholder.stopped_at != NEVER:
            run.context.scope.cancel(self.placeholder.stopped_at)
        if on_start is not None:
            on_start(journal)
        return await self.runtime.execute(run, arguments.on_event)

    async def _ask(self, work: Callable[[Database], T], *, by: float, **options: Any) -> T:
        """Run a transaction, and wait for it until the moment `by` or until the request stops.

        `options` are those of `StoreSession.transact`.
        """

        def is_stopped() -> bool:
            return (
                self.placeholder.is_cancelled_on_purpose() or self.placeholder.stopped_at != NEVER
            )

        return await self.session.transact(work, by=by, is_stopped=is_stopped, **options)


class LocalRequest(StoredRequest[Result[Any]]):
    """A stored request that runs in this process, and is not handed to a fleet."""

    async def _launch(
        self, arguments: Arguments, setup: Setup, journal: Journal, earlier: RunState | None
    ) -> Result[Any]:
        return await self._run(arguments, setup, journal, earlier, self.on_start)


def new_run_id() -> str:
    return os.urandom(8).hex()


async def saved_output(root: RunState, output: OutputFormat | None) -> Any:
    """Parse a finished run's answer as `output`. A store has only the text of a typed answer."""
    ending = root.ending
    if output is None or ending is None or ending.reason != "answered":
        return None
    try:
        return await paced(partial(output.read, is_accepted=True), ending.answer)
    except ValueError as error:
        raise ConfigError(f"the run's saved answer is not of that output_type: {error}") from None


def _without_accounts_of_sub_agents(arguments: Arguments, tree: TreeState) -> Arguments:
    """Keep an account that only sub-agents had from spreading to the whole request.

    `resume(accounts=...)` may name such an account in order to raise its cap. It then stays in
    `lifted`, which reaches the sub-agent, but is not charged for the outer run's calls.
    """
    outermost, *below = ({account.name for account in run.request.accounts} for run in tree.runs)
    only_lifted = (set().union(*below) - outermost) & {account.name for account in arguments.lifted}
    return replace(
        arguments, accounts=tuple(a for a in arguments.accounts if a.name not in only_lifted)
    )
