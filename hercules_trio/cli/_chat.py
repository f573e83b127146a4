"""The `chat` command: reads messages and slash commands, and runs each message as a turn.

Input comes from a line editor (`_chat_editor.py`) or a pipe, and output goes to a live display
(`_chat_view.py`) or to plain text. `_chat_turns.py` runs and stores the turns.
"""

import argparse
import os
import re
import shlex
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Protocol

import trio

from .._agent.arguments import MAX_TEXT_CHARS
from .._agent.resumable import check_saved_limits
from .._store.store import Store
from .._types.attachment import Attachment, checked_attachments, label_of
from .._types.errors import RunInUse
from .._types.limits import limits_of
from .._types.messages import is_request, last_request
from .._types.result import Result
from .._util.errors import ConfigError, suggest
from .._util.text import counted, one_line
from ..config._build import build_agent
from ..config._store import build_store, is_store_missing
from ..events import Event, Listener, StepStarted
from ..server._codec import InputLine
from ..server._stdio import Inbox, take_input
from ._approval import is_question
from ._chat_turns import Past, Turns, View, can_continue, note_pending, read_past
from ._console import Output, Status, log_to_stderr, say, say_in_full, title_of
from ._driver import Driver
from ._flags import configuration_from
from ._imports import preload_mcp, restore_import_path
from ._report import advise, status_of
from ._saved_flags import notes_to_save, restore_flags
from ._saved_results import Conversation
from ._signals import ignoring_ctrl_c, unless_stopped
from ._stores import existing_store
from ._terminal import can_ask, can_draw, without_display

# This does not match a message that starts with a path, such as /etc/hosts.
_COMMAND = re.compile(r"(/[A-Za-z?]+)(?:[ \t]+(.*))?")
_COMMANDS = {
    "/continue": "go on after a stop",
    "/attach": "FILE goes with the next turn",
    "/detach": "drop the attached files",
    "/tools": "list the tools",
    "/new": "start a new conversation",
    "/help": "show this",
    "/exit": "leave",
}
_KEYS = {
    "Alt-Enter": "a new line",
    "Up, Ctrl-R": "what you typed before",
    "Tab": "complete a command or file",
    "Ctrl-C": "stop the turn",
    "Ctrl-D": "leave",
}


def main(arguments: argparse.Namespace) -> int:
    log_to_stderr(verbose=arguments.verbose)
    if arguments.drop_skill and not arguments.follows:
        raise ConfigError("--drop-skill goes with --continue, whose skill it drops")
    output, configuration = Output(), configuration_from(arguments)
    store, follows, past = build_store(configuration), arguments.follows, Past()
    if isinstance(follows, str) or (follows and arguments.store):
        store = existing_store(configuration)
    if not is_store_missing(configuration) and (follows or can_ask()):
        past = trio.run(read_past, store, configuration.tables.agent.name, follows)
    if follows and past.notes is None:
        say("note: there is no conversation to continue, so this is a new one")
    if past.saved is not None:
        limits = limits_of(configuration.tables.agent)
        check_saved_limits(past.saved, limits, store.url, arguments.workspace)
    if past.is_branch:
        say(f"note: {follows} has later turns, and this begins a branch without them")
    if past.last and past.last.pending and not can_ask():
        _note_waiting(past.last)
    with restore_flags(arguments, past.notes, may_act=True) as restored:
        return _chat(restored, store, past, output)


def _note_waiting(turn: Result[Any]) -> None:
    if question := next(filter(is_question, turn.pending), None):
        say(f"note: the next line answers the question: {question.reason}")
    else:
        what = "approval" if any(it.kind == "approval" for it in turn.pending) else "an answer"
        say(f"note: {turn.run_id} waits for {what}, and a new message cancels it")


def _chat(arguments: argparse.Namespace, store: Store, past: Past, output: Output) -> int:
    configuration = configuration_from(arguments)
    preload_mcp(configuration)
    restore_import_path(configuration)
    agent = build_agent(configuration, store=store)
    driver = Driver(agent, arguments, output)
    skills = driver.inspection.skills
    if past.last and arguments.skill is None and not arguments.drop_skill:
        conversation = Conversation.of_run(past.last, past.notes or {})
        arguments.skill = conversation.skill_in_force("", skills)
    driver.inspection.notes = notes_to_save(arguments) | {"skill": arguments.skill}
    # Reject an unknown skill now, because the model can be slow to start.
    skills.choose(arguments.skill, "")
    return driver.drive(_ChatLoop(driver, output, past).run)


class _ChatLoop:
    """The read loop. At a terminal it reports an error and carries on, but for a pipe it stops."""

    def __init__(self, driver: Driver, output: Output, past: Past) -> None:
        self._driver = driver
        self._is_interactive = can_ask()
        self._source = _source(past, is_interactive=self._is_interactive)
        self._view = _view(output, is_plain=driver.arguments.no_progress)
        self._turns = Turns(driver, self._view, past, is_interactive=self._is_interactive)
        self._attached: tuple[Attachment, ...] = ()

    async def run(self) -> int:
        """Converse until the input ends, and return the exit status."""
        driver, status = self._driver, Status.ANSWERED
        # The turn whose question the next line of a pipe has to answer.
        asking = None
        # A Ctrl-C that comes just after its turn has ended must not end the conversation.
        with ignoring_ctrl_c() if self._is_interactive else nullcontext():
            self._greet()
            while (line := await unless_stopped(self._source.read, driver.interrupted)) is not None:
                if line.strip().lower() in ("/exit", "/quit"):
                    break
                try:
                    turn = await self._handle_line(line)
                except (ConfigError, RunInUse) as error:
                    # In a script, the following lines depend on this one, so stop here.
                    if not self._is_interactive:
                        raise
                    say(f"error: {error}")
                    turn = None
                if self._is_interactive:
                    say_in_full("")
                elif turn and not all(map(is_question, turn.pending)):
                    advise(turn, driver.arguments, was_signalled=False)
                    say("Then pipe the remaining turns to `chat --continue`.")
                    return status or Status.PAUSED
                elif turn:
                    asking = turn if turn.pending else None
                    status = status if asking else status or status_of(turn)
        if asking:
            advise(asking, driver.arguments, was_signalled=False)
            status = status or Status.PAUSED
        return Status.INTERRUPTED if driver.is_interrupted else status

    def _greet(self) -> None:
        if self._is_interactive:
            model = self._driver.inspection.models[0].name
            self._view.aside(f"{one_line(model)}\n/help lists commands, Ctrl-D leaves.")
        if (last := self._turns.last) and self._is_interactive:
            turns = counted(sum(map(is_request, last.messages)), "turn")
            self._view.aside(f"Going on after {turns}. The last:")
            self._view.aside(f"> {one_line(last_request(last.messages))}")
            self._turns.show_answer(last)
            if any(call.kind == "input" for call in last.pending):
                note_pending(last.pending)
            elif can_continue(last):
                say("note: /continue goes on with that turn")

    async def _handle_line(self, line: str) -> Result[Any] | None:
        """Handle a message or a slash command. Return the result if that ran a turn."""
        if not line.strip():
            return None
        if not (found := _COMMAND.fullmatch(line.rstrip())):
            return await self._send(line.strip("\n"))
        self._source.remember(line)
        command, rest = found[1].lower(), found[2] or ""
        if command not in _COMMANDS and command != "/?":
            hint = suggest(command, _COMMANDS)
            raise ConfigError(
                f"there is no command {command}{hint} (to send it, put a space first)"
            )
        if rest and command != "/attach":
            raise ConfigError(f"{command} takes nothing after it")
        match command:
            case "/continue":
                if (continued := await self._turns.continue_last()) is None:
                    say("note: no turn was stopped, so there is nothing to continue")
                return continued
            case "/attach":
                self._attach(rest)
            case "/detach":
                self._attached = ()
            case "/new":
                self._turns.start_new()
                self._attached = ()
                self._view.aside("A new conversation.")
            case "/tools":
                setup = self._driver.inspection.preview()
                allowed = self._turns.allowed_tools
                usable = (n for n in setup.tools if allowed is None or n in allowed)
                names = [n + " (needs approval)" * (n in setup.gated) for n in usable]
                say_in_full("\n".join(names) or "There are no tools.")
            case _:
                rows = _COMMANDS | _KEYS if self._is_interactive else _COMMANDS
                say_in_full("\n".join(f"{name:<11}{meaning}" for name, meaning in rows.items()))
        return None

    async def _send(self, text: str) -> Result[Any]:
        """Send a message, or the answer to an open question. An answer can have no attachments."""
        if self._turns.question:
            return await self._turns.answer(text)
        # The editor's history must not show again what a hook is there to remove.
        is_hooked = self._driver.inspection.preview().has_hook("on_input")
        if not is_hooked:
            self._source.remember(text)
        turn = await self._turns.ask(text, self._attached)
        if is_hooked and turn.stop_reason != "blocked":
            self._source.remember(last_request(turn.messages))
        self._attached = ()
        return turn

    def _attach(self, given: str) -> None:
        if not given:
            raise ConfigError("name a file, as in /attach notes.txt")
        added = [_read_attachment(os.path.expanduser(path)) for path in _paths(given)]
        self._attached = checked_attachments([*self._attached, *added])
        self._view.aside(f"With the next turn: {', '.join(map(label_of, self._attached))}")


def _read_attachment(path: str) -> Attachment:
    # Reading a pipe or a device could block the conversation for ever.
    if os.path.exists(path) and not os.path.isfile(path):
        raise ConfigError(f"cannot attach {path}: it is not a regular file")
    return Attachment.from_path(path)


def _paths(given: str) -> list[str]:
    """Parse one literal path, or several as a terminal quotes them when files are dropped on it."""
    with suppress(ValueError):
        words = shlex.split(given)
        is_split_right = len(words) == 1 or all(map(_exists, words))
        if is_split_right and not _exists(given):
            return words
    return [given]


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))


class _Source(Protocol):
    async def read(self) -> str | None: ...

    def remember(self, line: str) -> None: ...


def _source(past: Past, *, is_interactive: bool) -> _Source:
    if is_interactive:
        from ._chat_editor import Editor

        return Editor(past.typed, _COMMANDS)
    return _PipeReader()


class _PipeReader:
    """Reads each line as a message. It takes over standard input, so that no tool can read it."""

    def __init__(self) -> None:
        self._inbox = Inbox(take_input(), MAX_TEXT_CHARS)
        self._unread: deque[InputLine] = deque()

    async def read(self) -> str | None:
        """Return the next line that is not blank, or `None` at the end of the input."""
        if not self._unread:
            self._unread += await self._inbox.receive()
        if not self._unread:
            return None
        line = self._unread.popleft()
        if line.too_long:
            raise ConfigError(f"line {line.number} is longer than {MAX_TEXT_CHARS >> 20} MiB")
        try:
            if b"\0" not in line.data:
                return line.data.decode()
        except UnicodeDecodeError:
            pass
        raise ConfigError(f"line {line.number} of the input is not UTF-8 text")

    def remember(self, line: str) -> None:
        """Do nothing, because a pipe has no history."""


def _view(output: Output, *, is_plain: bool) -> View:
    if is_plain or not (output.is_terminal and can_draw()):
        return _PlainView(output)
    from ._chat_view import TerminalView

    return TerminalView(sys.stderr)


class _PlainView:
    """A `View` that writes answers to standard output, and all other text to standard error."""

    def __init__(self, output: Output) -> None:
        self._output = output

    @contextmanager
    def showing(self) -> Iterator[Listener | None]:
        with without_display():
            yield _log_tool_call

    def answer(self, text: str, detail: str) -> None:
        self._output.text(text)
        if detail:
            say_in_full(detail)

    def aside(self, text: str) -> None:
        say_in_full(text)


def _log_tool_call(event: Event) -> None:
    if isinstance(event, StepStarted) and event.kind == "tool":
        say(title_of(event))
