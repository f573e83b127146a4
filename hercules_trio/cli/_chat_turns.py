"""The turns of a `chat` conversation, and how they are stored.

A chat is a conversation of the library, so `run --conversation` and programs can add turns to it
too. The library puts a turn after the latest, whatever that is, but a chat must not send a message
until its user has seen the turns before it. `Turns` therefore looks for new turns first, and
`_turn_id` settles a race between two chats. `read_past` finds where a conversation left off.
"""

import hashlib
import os
import re
import signal
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, aclosing, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

import trio

from .._run.events import combine_listeners
from .._store.conversations import is_refused
from .._store.saved import SavedRun
from .._store.store import Store
from .._tool.tool import Answer, Decision
from .._types.attachment import Attachment
from .._types.details import RunInfo
from .._types.errors import RunInUse, StoreError
from .._types.labels import inherited_metadata
from .._types.messages import is_request, last_request
from .._types.result import PendingCall, Result, total_tokens
from .._util.errors import ConfigError
from .._util.secrets import redact
from .._util.text import counted, one_line
from ..events import Listener
from ._approval import is_question, local_user
from ._console import say
from ._driver import Driver
from ._flags import allowed_tools_from, metadata_from, options_from
from ._report import note_trouble
from ._signals import on_interrupt
from ._stores import pages_of, read_run
from ._terminal import KEYBOARD, discard_typeahead

_TURN_ID = re.compile(r"chat-[0-9a-f]{16}")
# The transcript does not show that a turn was stopped, so without these instructions the model
# would see a request that is still to be done.
_STOPPED_INSTRUCTIONS = (
    "The user stopped their previous request. Go on with it only if their last message asks."
)

_Start = Callable[..., Awaitable[Result[Any]]]


class View(Protocol):
    """Shows a conversation. `_chat.py` has a plain view, and `_chat_view.py` a live one."""

    def showing(self) -> AbstractContextManager[Listener | None]:
        """Yield a listener that shows a turn while it runs."""

    def answer(self, text: str, detail: str) -> None:
        """Show the `answer` and `detail` of a turn's result."""

    def aside(self, text: str) -> None:
        """Show text that is not part of an answer."""


class Past(NamedTuple):
    """What the store has of an earlier conversation. A new conversation uses only `typed`."""

    # The user's earlier messages, for the line editor's history.
    typed: Sequence[str] = ()
    # The turn whose transcript the next turn continues.
    last: Result[Any] | None = None
    # The flags, metadata and allowed tools that were saved with the turn.
    notes: dict[str, Any] | None = None
    metadata: dict[str, str] | None = None
    allowed_tools: frozenset[str] | None = None
    # The conversation to add to, and the id of its latest turn if it has one yet.
    conversation: str | None = None
    latest_id: str | None = None
    # Whether another turn already follows `last`, so that continuing starts a branch.
    is_branch: bool = False
    # The run that was read, which the chat may resume.
    saved: SavedRun | None = None


class Turns:
    """Runs the turns of one conversation. With `is_interactive`, Ctrl-C stops only the turn."""

    def __init__(self, driver: Driver, view: View, past: Past, *, is_interactive: bool) -> None:
        assert driver.inspection.store is not None
        self._driver = driver
        self._store = driver.inspection.store
        arguments = driver.arguments
        allowed = allowed_tools_from(arguments)
        self.allowed_tools = past.allowed_tools if allowed is None else allowed
        # The command has already chosen the skill. "" stops a turn from inheriting one.
        self._handle = partial(
            driver.agent.handle,
            options=options_from(arguments),
            skill=arguments.skill or "",
            allowed_tools=self.allowed_tools,
            # Passing on the earlier metadata keeps it for the same user after `/new`.
            metadata=inherited_metadata(
                past.metadata or {}, metadata_from("--metadata", arguments.metadata) or {}
            ),
        )
        self._view = view
        self._is_interactive = is_interactive
        self.last = past.last
        # A conversation is named after its first turn.
        self._conversation = past.conversation or _turn_id(None)
        # This differs from the id of `last` after a refused turn.
        self._latest_id = past.latest_id
        # Sends the last message again, if its turn stopped before it was known to be stored.
        self._retry: Callable[[], Awaitable[Result[Any]]] | None = None
        # The cost of each turn since the command began, by its run's id.
        self._costs: dict[str | None, float] = {}

    @property
    def question(self) -> PendingCall | None:
        """The call of `ask_user` that the user's next line answers, if there is one."""
        return next(filter(is_question, self.last.pending), None) if self.last else None

    def start_new(self) -> None:
        self.last = self._latest_id = self._retry = None
        self._conversation = _turn_id(None)

    async def answer(self, text: str) -> Result[Any]:
        """Answer `question`, and go on with its turn."""
        asking, question = self.last, self.question
        assert asking and asking.run_id and question
        await self._catch_up()
        if self.last and question not in self.last.pending:
            self.show_answer(self.last)
            raise RunInUse("that question is no longer open, so the answer was not sent")
        decisions = {question.id: Answer(text)}
        return await self._run_turn(
            partial(self._driver.agent.resume, asking.run_id, decisions, decided_by=local_user())
        )

    async def ask(self, text: str | None, attachments: Sequence[Attachment] = ()) -> Result[Any]:
        """Run a new turn. This cancels the previous turn if that is still paused."""
        latest = await self._catch_up()
        was_stopped = self.last and self.last.stop_reason in ("cancelled", "paused")
        if latest and latest.status == "paused" and latest.agent == redact(self._driver.agent.name):
            with suppress(StoreError):
                await self._store.cancel(latest.run_id)
        run_id = self._next_id()
        start = partial(
            self._handle,
            text,
            conversation=self._conversation,
            after=None if self._latest_id else self.last,
            instructions=_STOPPED_INSTRUCTIONS if text and was_stopped else None,
            attachments=attachments,
            run_id=run_id,
        )
        self._retry = None
        try:
            turn = await self._run_turn(start)
        except ConfigError:
            # Another chat may have taken the id since the check.
            await self._catch_up()
            raise
        if self._latest_id != run_id:
            self._retry = partial(self.ask, text, attachments)
        return turn

    async def continue_last(self) -> Result[Any] | None:
        """Ask again about a paused turn's calls, or continue a stopped turn with a fresh budget.

        Return `None` if there is nothing to continue.
        """
        if self._retry:
            await self._catch_up()
        if self._retry:
            return await self._retry()
        if self.last and self.last.pending:
            return await self._run_turn(partial(self._driver.agent.resume, self.last.run_id or ""))
        return await self.ask(None) if self.last and can_continue(self.last) else None

    def _next_id(self) -> str:
        return _turn_id(self._latest_id) if self._latest_id else self._conversation

    async def _catch_up(self) -> RunInfo | None:
        """Bring `last` up to date with the store, and return the conversation's latest run.

        If others have added turns, show those and raise `RunInUse`.
        """
        # If the store is failing, the turn itself will report that.
        with suppress(StoreError):
            known, later = await _runs_from(self._store, self._conversation, self._latest_id)
            if known is None and (self._latest_id or await self._has_lost_its_origin()):
                # Going on from memory would put the erased text back into the store.
                self.start_new()
                raise ConfigError(
                    "the last turn has been deleted, so the message was not sent; "
                    "send it again to begin a new conversation"
                )
            if self.last and self.last.pending:
                # Someone may have decided or answered the call in another process.
                self.last = await self._store.result(self.last.run_id or "")
            if self._retry and later and later[0].run_id == self._next_id():
                known = later.pop(0)
                self._advance(await self._store.result(known.run_id))
            for turn in [await self._store.result(run.run_id) for run in later]:
                self._advance(turn)
                if turn.stop_reason != "blocked":
                    self._view.aside(f"> {one_line(last_request(turn.messages))}")
                self._view.aside(self.question.reason if self.question else turn.answer)
            if later:
                who = "chat" if all(_TURN_ID.fullmatch(it.run_id) for it in later) else "program"
                raise RunInUse(
                    f"another {who} has added {counted(len(later), 'turn')} to this conversation, "
                    "so the message was not sent; send it again to go on after that"
                )
            return known
        return None

    async def _has_lost_its_origin(self) -> bool:
        """Whether the run that the first turn is to continue is no longer in the store."""
        return self.last is not None and not await _has_run(self._store, self.last.run_id or "")

    def _advance(self, turn: Result[Any]) -> None:
        """Make `turn` the one that the next turn follows."""
        is_new = not (self.last and self.last.run_id == turn.run_id)
        if is_new:
            self._latest_id, self._retry = turn.run_id, None
        if not is_refused(turn):
            self.last = turn

    async def _run_turn(self, start: _Start) -> Result[Any]:
        """Run a turn to its end, prompting for approvals on the way, and show the result."""
        driver, stopped, scopes = self._driver, trio.Event(), list[trio.CancelScope]()

        def stop() -> None:
            stopped.set()
            for scope in scopes:
                scope.cancel()

        async def run_until_pause(start: _Start) -> Result[Any]:
            scopes.append(trio.CancelScope())
            if stopped.is_set():
                stop()
            with self._view.showing() as shown:
                turn = await start(
                    on_event=combine_listeners(shown, driver.tracing), cancel_scope=scopes[-1]
                )
            # The store may not have such a turn. If it does, `_catch_up` will find it.
            if turn.run_id is not None and turn.stop_reason != "store_error":
                self._advance(turn)
            return turn

        async def resume(paused: Result[Any], decisions: dict[str, Decision]) -> Result[Any]:
            return await run_until_pause(
                partial(
                    driver.agent.resume, paused.run_id or "", decisions, decided_by=local_user()
                )
            )

        # The user may have edited files since the last turn, and those changes are not the model's.
        await driver.note_changes(is_quiet=True)
        with on_interrupt(stop, [signal.SIGINT]) if self._is_interactive else nullcontext():
            turn = await run_until_pause(start)
            turn = await driver.approvals.ask_and_resume(
                turn, resume, stopped, driver.interrupted, asks_questions=False
            )
            if turn.pending and stopped.is_set():
                turn = self.last = await self._cancel(turn)
        if self._is_interactive:
            KEYBOARD.restore_modes()
        self._show_result(turn)
        await driver.note_changes(even_none=False)
        return turn

    async def _cancel(self, paused: Result[Any]) -> Result[Any]:
        assert paused.run_id
        with suppress(StoreError):
            await self._store.cancel(paused.run_id)
            return await self._store.result(paused.run_id)
        return paused

    def show_answer(self, turn: Result[Any]) -> None:
        """Show how a turn ended. If it has a question for the user, that is what the agent said."""
        if question := next(filter(is_question, turn.pending), None):
            self._view.answer(question.reason, "")
            if self._is_interactive:
                discard_typeahead()
        else:
            self._view.answer(turn.answer, turn.detail)

    def _show_result(self, turn: Result[Any]) -> None:
        self.show_answer(turn)
        note_trouble(turn, lambda flags: f"/continue goes on, and {flags} allows more")
        if turn.abandoned:
            say(f"note: could not be stopped, and may still run: {', '.join(turn.abandoned)}")
        if is_refused(turn):
            say("note: that message and its attachments are left out of the conversation")
        elif turn.stop_reason == "account_exhausted":
            say("note: an account has too little left; `hercules-trio accounts` shows which")
        elif turn.pending and self._is_interactive:
            note_pending(turn.pending)
        elif (
            turn.stop_reason not in ("answered", "blocked")
            and (turn.error or not turn.exhausted)
            and self._is_interactive
        ):
            say("note: /continue goes on")
        self._view.aside(self._spending(turn))

    def _spending(self, turn: Result[Any]) -> str:
        usage = turn.usage
        parts = [f"{turn.elapsed_seconds:.1f} s", f"{total_tokens(usage):,} tokens"]
        if usage.tool_calls:
            parts.append(counted(usage.tool_calls, "tool call"))
        if usage.cost_usd is not None:
            self._costs[turn.run_id] = usage.cost_usd
            so_far = f", ${sum(self._costs.values()):.4f} so far" if len(self._costs) > 1 else ""
            parts.append(f"${usage.cost_usd:.4f}{so_far}")
        return " · ".join(parts)


def can_continue(turn: Result[Any]) -> bool:
    """Whether `/continue` has anything to do. What a hook has blocked is kept nowhere."""
    return not turn.complete and turn.stop_reason != "blocked"


def note_pending(pending: Sequence[PendingCall]) -> None:
    """Tell the user at a terminal what their next line will do to a paused turn."""
    if any(map(is_question, pending)):
        say("note: your next line answers that question")
    elif any(call.kind == "approval" for call in pending):
        say("note: /continue asks again, and a new message drops the call")
    else:
        for call in pending:
            say(f"note: {call.name} ({call.id}) waits for an answer: {one_line(call.reason)}")
        say("note: /continue goes on once it has come, and a new message drops the call")


async def read_past(store: Store, agent: str, follows: str | bool | None) -> Past:
    """Read an earlier conversation. `follows` is a run id, `True` for the latest, or `None`."""
    async with store:
        if follows:
            if isinstance(follows, str):
                return await _past_at(store, follows)
            run_id = await _last_turn(store, agent)
            return Past() if run_id is None else await _past_at(store, run_id, to_the_end=True)
        # A new conversation only wants the editor's history, and can do without it if the last
        # conversation is far back in the list, in use or damaged.
        with suppress(ConfigError, RunInUse):
            if run_id := await _last_turn(store, agent, only_recent=True):
                return Past((await _past_at(store, run_id)).typed)
    return Past()


async def _last_turn(store: Store, agent: str, *, only_recent: bool = False) -> str | None:
    """Return the id of the agent's latest turn. `only_recent` looks at one page of runs only."""
    async with aclosing(pages_of(store, None)) as pages:
        async for page in pages:
            for run in page:
                if run.agent == agent and _TURN_ID.fullmatch(run.run_id):
                    return run.run_id
            if only_recent:
                break
    return None


async def _past_at(store: Store, run_id: str, *, to_the_end: bool = False) -> Past:
    """Read a run, to go on from it. `to_the_end` goes on from its conversation's latest turn."""
    saved = await read_run(store, run_id)
    # These stay the chat's own, even if a program has added turns with others.
    request, conversation = saved.request(), saved.row.conversation
    latest_id = run_id
    if conversation is not None:
        for latest in await store.runs(conversation=conversation, limit=1):
            latest_id = latest.run_id
    if to_the_end and latest_id != run_id:
        saved, run_id = await read_run(store, latest_id), latest_id
    turn = saved.result()
    typed = [message.content for message in turn.messages if is_request(message)]
    last: Result[Any] | None = turn
    if is_refused(turn):
        last = await store.result(saved.row.after) if saved.row.after else None
    past = Past(typed, last, request.notes or {}, saved.request().metadata, request.allowed_tools)
    past = past._replace(saved=saved)
    if latest_id != run_id or await _has_run(store, _turn_id(run_id)):
        return past._replace(is_branch=True)
    if conversation is None:
        return past._replace(conversation=_turn_id(run_id))
    return past._replace(conversation=conversation, latest_id=run_id)


def _turn_id(after: str | None) -> str:
    """Return the id of the turn that follows the run `after`, or a random id for a first turn.

    Two chats that continue from the same turn therefore ask for the same id, and the store gives it
    to only one of them. The other's message would otherwise follow a turn that its user never saw.
    """
    digest = hashlib.sha256(os.urandom(16) if after is None else after.encode()).hexdigest()
    return f"chat-{digest[:16]}"


async def _runs_from(
    store: Store, conversation: str, run_id: str | None
) -> tuple[RunInfo | None, list[RunInfo]]:
    """Return the conversation's run with that id, if any, and those after it, oldest first."""
    later: list[RunInfo] = []
    async with aclosing(pages_of(store, None, conversation=conversation, limit=2)) as pages:
        async for page in pages:
            for run in page:
                if run.run_id == run_id:
                    return run, later[::-1]
                later.append(run)
    return None, later[::-1]


async def _has_run(store: Store, run_id: str) -> bool:
    try:
        await store.info(run_id)
    except StoreError:
        raise
    except ConfigError:
        return False
    return True
