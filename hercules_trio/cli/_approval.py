"""Asks the person at the terminal to approve the calls of a paused run, or answer its questions.

The run is paused in its store meanwhile, so its clock is stopped and the person can leave the
question for later. The model writes the arguments, so they are shown in full, and in a way that
lets nothing in them be hidden or imitate the prompt.

A call that has returned `Wait` is put to the person only if it is a call of `ask_user`. Any other
waits for someone else, such as a webhook, and stays pending.
"""

import getpass
import json
import re
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import trio

from .._tool.tool import Answer, Decision, Deny
from .._types.messages import RUN_SCRIPT
from .._types.result import PendingCall, Result, diff_of_edit
from .._util.secrets import redact
from .._util.text import one_line, printable
from ._console import prompt, say, say_in_full
from ._signals import unless_stopped
from ._terminal import can_ask, discard_typeahead, read_answer, reset_terminal, terminal_size

# Resumes a paused run with some decisions, and returns its next result.
Resume = Callable[[Result[Any], dict[str, Decision]], Awaitable[Result[Any]]]

# "n" or "no", optionally followed by a reason.
_REFUSAL = re.compile(r"no?(?:[\s,:;.]+(.*))?", re.IGNORECASE | re.DOTALL)
# The screen rows that a prompt needs besides those for the arguments.
_OTHER_ROWS = 7
# `str.isprintable` accepts these characters, but they show as nothing or as a space.
_INVISIBLE = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    "\U000e0000-\U000e0fff]"
)
# Matches JSON text up to and including an escaped line end.
_LINE = re.compile(r"(?:[^\\]++|\\[^n])*+(?:\\n\"?)?")
_GUTTER = "│ "
# For some built-in tools, the argument that is shown line by line, and the sign before each line.
_LAID_OUT = {"shell": ("command", "$ "), "write_file": ("text", "+"), RUN_SCRIPT: ("code", "> ")}


def local_user() -> str | None:
    """The login name of whoever runs the command, to be saved with their decisions."""
    try:
        return getpass.getuser().strip() or None
    except (OSError, KeyError):
        # A container may run under an id that has no name.
        return None


def is_question(call: PendingCall) -> bool:
    """Whether the call waits for the user's answer to the question in its `reason`."""
    return call.kind == "input" and call.name == "ask_user"


def is_for_the_user(call: PendingCall) -> bool:
    return call.kind == "approval" or is_question(call)


class Approvals:
    """Prompts for decisions. `tool_names` returns the names of the agent's tools."""

    def __init__(self, tool_names: Callable[[], Collection[str]]) -> None:
        self._tool_names = tool_names
        # The tools for which the person has answered "always".
        self._always: set[str] = set()

    async def ask_and_resume(
        self, result: Result[Any], resume: Resume, *stops: trio.Event, asks_questions: bool = True
    ) -> Result[Any]:
        """Prompt and resume for as long as the run keeps pausing, and return its last result.

        The run stays paused if there is no terminal, on Ctrl-D, or once any of `stops` is set.
        `chat` turns `asks_questions` off, because it takes the user's next line as the answer.
        """
        while can_ask():
            pending = [
                call
                for call in result.pending
                if call.kind == "approval" or (asks_questions and is_question(call))
            ]
            if not (pending and self._can_run(pending)):
                break
            decisions = await unless_stopped(partial(self._decide, pending), *stops)
            if decisions is None or len(decisions) < len(pending):
                say_in_full("")
                return await resume(result, decisions) if decisions else result
            result = await resume(result, decisions)
        return result

    def _can_run(self, pending: Sequence[PendingCall]) -> bool:
        """Whether the agent has all the tools. If not, an approved call could only fail."""
        names = {call.name for call in pending if call.kind == "approval"}
        missing = names.difference(self._tool_names())
        if missing:
            say(f"note: this agent has no tool {min(missing)!r}, so it does not ask")
        return not missing

    async def _decide(self, pending: Sequence[PendingCall]) -> dict[str, Decision]:
        """Ask about each call in turn. Ctrl-D leaves the remaining calls undecided."""
        decisions: dict[str, Decision] = {}
        for number, call in enumerate(pending, 1):
            position = f" ({number} of {len(pending)})" if len(pending) > 1 else ""
            decision: Decision | None = True
            if is_question(call):
                decision = await _ask_question(call, position)
            elif call.name not in self._always:
                decision = await self._ask(call, position)
            if decision is None:
                break
            decisions[call.id] = decision
        return decisions

    async def _ask(self, call: PendingCall, position: str) -> Decision | None:
        columns, height = terminal_size()
        rows = _argument_rows(call, columns, height - _OTHER_ROWS)
        asker = "A sub-agent's call of " if call.depth else ""
        lines = ["", f"{asker}{call.name} needs approval{position}:", *rows]
        # The script comes first, so that a long one cannot push the arguments off the screen.
        if script := script_lines(call.script):
            lines[:0] = ["", "This script has made the call below:", *_wrapped(script, columns)]
        if len(rows) > height - _OTHER_ROWS:
            lines.append(f"These are {len(rows):,} rows. Scroll up to read them all.")
        # A tool's child process can write to the terminal directly, and may have left it in a mode
        # that would hide the arguments.
        reset_terminal()
        say_in_full("\n".join(lines))
        while True:
            discard_typeahead()
            prompt(f"y: yes, n [reason]: no, a: always\nApprove {call.name}? ")
            if (answer := await read_answer()) is None:
                return None
            if answer.lower() in ("a", "always"):
                self._always.add(call.name)
            if answer.lower() in ("y", "yes", "a", "always"):
                return True
            if refusal := _REFUSAL.fullmatch(answer):
                return Deny(redact(refusal[1])) if refusal[1] else False


async def _ask_question(call: PendingCall, position: str) -> Answer | None:
    """Each row of the question starts with a bar, so that it cannot pass for our own prompt."""
    lines = printable(redact(call.reason)).expandtabs(4).splitlines()
    asker = "A sub-agent" if call.depth else "The agent"
    rows = _wrapped(lines, terminal_size().columns)
    reset_terminal()
    say_in_full("\n".join(["", f"{asker} asks{position}:", *rows]))
    discard_typeahead()
    answer: str | None = ""
    while answer == "":
        prompt("Answer: ")
        answer = await read_answer()
    return None if answer is None else Answer(answer)


def escaped_json(value: object) -> str:
    """Return `value` as one line of JSON, with every invisible character escaped."""
    return _visible(redact(json.dumps(value, ensure_ascii=False, default=str)))


def as_lines(tool: str, arguments: dict[str, Any]) -> list[str] | None:
    """Lay out an edit as a diff, and a command, a script or a file as lines. Else return `None`.

    Each line of the model's text has a sign before it, so that none can pass for an argument.
    """
    others, (field, sign) = dict(arguments), _LAID_OUT.get(tool, (None, ""))
    if (lines := diff_of_edit(tool, arguments)) is not None:
        del others["old"], others["new"]
    elif field is not None and isinstance(arguments.get(field), str):
        lines = [sign + line for line in others.pop(field).removesuffix("\n").split("\n")]
        lines += ["(this replaces all of the file, if it exists)"] * (tool == "write_file")
    else:
        return None
    heading = [f"{escaped_json(name)}: {escaped_json(value)}" for name, value in others.items()]
    return heading + [_visible(redact(line)) for line in lines]


def script_lines(script: str | None) -> list[str]:
    """The lines of the script that made a pending call, if one did."""
    return (as_lines(RUN_SCRIPT, {"code": script}) or []) if script else []


def _visible(text: str) -> str:
    return "".join(
        char if char.isprintable() and not _INVISIBLE.match(char) else json.dumps(char)[1:-1]
        for char in text
    )


def reason_for(call: PendingCall) -> str | None:
    """Return why the call paused, or `None` if its tool simply always needs approval."""
    return None if call.reason == f"{call.name} needs approval" else one_line(call.reason, 2000)


def _argument_rows(call: PendingCall, columns: int, room: int) -> list[str]:
    """Lay out a call's arguments. Each row starts with a bar, so none can imitate the prompt.

    The lines of a multi-line string get their own rows only if everything then fits in `room` rows.
    Otherwise a long series of line ends could push the important part off the screen.
    """
    lines = [
        f"{escaped_json(name)}: {escaped_json(value)}" for name, value in call.arguments.items()
    ]
    split_lines = as_lines(call.name, call.arguments) or [
        part for line in lines for part in _LINE.findall(line) if part
    ]
    for form in (lines, split_lines) if (reason := reason_for(call)) else ():
        form.insert(0, f"because {escaped_json(reason)}")
    rows = list(_wrapped(split_lines or ["no arguments"], columns))
    # A diff is the only readable form of an edit, however long it is.
    is_readable = len(rows) <= max(room, 1) or call.diff() is not None
    return rows if is_readable else list(_wrapped(lines, columns))


def _wrapped(lines: list[str], columns: int) -> Iterator[str]:
    """Wrap lines at any character, because wrapping between words would hide spaces."""
    from rich.cells import get_character_cell_size

    for line in lines:
        row, used = _GUTTER, len(_GUTTER)
        for char in line:
            # Terminals disagree about which characters are wide, so leave one column spare.
            if used + (width := get_character_cell_size(char)) >= columns:
                yield row
                row, used = _GUTTER + "  ", len(_GUTTER) + 2
            row, used = row + char, used + width
        yield row
