"""The line editor of `chat`, with history, completion and multi-line input.

It is a module of its own so that prompt_toolkit and asyncio are imported only for a terminal.
"""

import asyncio
import sys
from collections.abc import Iterable, Iterator, Sequence

import trio
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from ._console import say

_POLL_SECONDS = 0.1


class Editor:
    def __init__(self, history: Sequence[str], commands: Iterable[str]) -> None:
        keys = KeyBindings()

        @keys.add("escape", "enter")
        def new_line(event: KeyPressEvent) -> None:
            event.current_buffer.insert_text("\n")

        self._history = _History(history)
        self._session = PromptSession[str](
            [("bold", "> ")],
            prompt_continuation="  ",
            history=self._history,
            completer=_CommandCompleter(commands),
            complete_while_typing=False,
            complete_style=CompleteStyle.READLINE_LIKE,
            key_bindings=keys,
            enable_suspend=True,
            interrupt_exception=_Cleared,
            output=create_output(sys.stderr),
        )

    async def read(self) -> str | None:
        """Return the next message, or `None` for Ctrl-D. Cancellation restores the terminal."""
        while True:
            try:
                # prompt_toolkit runs on asyncio, and Trio must keep serving MCP servers meanwhile.
                return await trio.to_thread.run_sync(self._prompt)
            except _Cleared:
                if not self._session.default_buffer.text:
                    say("Ctrl-D leaves.")
            except (EOFError, OSError):
                return None

    def remember(self, line: str) -> None:
        """Add a line to the history. Nothing that is typed gets there by itself."""
        if line.strip() and self._history.get_strings()[-1:] != [line]:
            InMemoryHistory.append_string(self._history, line)

    def _prompt(self) -> str:
        app = self._session.app

        def watch() -> None:
            app.create_background_task(self._leave_if_cancelled())

        return self._session.prompt(handle_sigint=False, set_exception_handler=False, pre_run=watch)

    async def _leave_if_cancelled(self) -> None:
        """Poll for Trio's cancellation, which cannot interrupt the prompt's thread directly."""
        while not self._session.app.is_done:
            try:
                trio.from_thread.check_cancelled()
            except trio.Cancelled:
                self._session.app.exit(exception=EOFError())
            await asyncio.sleep(_POLL_SECONDS)


class _History(InMemoryHistory):
    """Ignores the lines that the prompt accepts, because those have yet to pass the hooks."""

    def append_string(self, string: str) -> None:
        pass


class _Cleared(Exception):
    """Raised for Ctrl-C at the prompt, which only clears the line."""


class _CommandCompleter(Completer):
    """Completes the names of commands, and paths after `/attach`."""

    def __init__(self, commands: Iterable[str]) -> None:
        self._commands = list(commands)
        self._paths = PathCompleter(expanduser=True)

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        typed = document.text_before_cursor
        command, space, rest = typed.partition(" ")
        if command == "/attach" and space:
            yield from self._paths.get_completions(Document(rest.lstrip()), event)
        elif typed.startswith("/"):
            for name in self._commands:
                if name.startswith(typed):
                    yield Completion(name, -len(typed))
