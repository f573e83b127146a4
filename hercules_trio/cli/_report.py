"""Reports the result of `run` or `resume`, and says how to continue a stored run.

`report` prints and saves the result, and chooses the exit status. `advise` prints commands that the
user can paste to approve, answer, resume or cancel the run. Other commands use parts of both.
"""

import argparse
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec

from .._run.result import setting_behind
from .._store.postgres_url import is_postgres
from .._types.limits import settings_of
from .._types.messages import is_request
from .._types.result import PendingCall, Result, first_to_run_out
from .._util.errors import ConfigError
from .._util.files import check_is_other_file, save
from .._util.secrets import MASK, redact
from .._util.text import counted, one_line
from ..config._store import without_password
from ._approval import as_lines, escaped_json, is_question, reason_for, script_lines
from ._console import Output, Status, say, say_in_full
from ._flags import LIMIT_FLAGS, flag_for, options_from, with_flags
from ._saved_flags import url_has_secret

_MOST_CHANGES = 200
_STATUS = {
    "model_error": Status.FAILED,
    "store_error": Status.FAILED,
    "paused": Status.PAUSED,
    "blocked": Status.BLOCKED,
    "timeout": Status.TIMEOUT,
    "cancelled": Status.INTERRUPTED,
    "queued": Status.INTERRUPTED,
}
# A suggested `resume` repeats these flags, so that it finds the same store, agent and output file
# even if the run has no saved flags.
_REPEATED_FLAGS = (
    *("config", "store", "api", "model", "base_url", "api_key_env", "tool_calls"),
    *("tool", "mcp_config", "root", "workspace", "no_config", "no_sandbox", "instructions", "save"),
)


def report(
    result: Result[Any], arguments: argparse.Namespace, output: Output, *, is_typed: bool
) -> int:
    """Save and print a result, and return the exit status. `is_typed` means it has a schema."""
    encoded = msgspec.json.encode(result)
    try:
        if arguments.save:
            save(Path(arguments.save), encoded + b"\n")
    finally:
        if arguments.json:
            output.json(encoded)
        elif not is_typed and result.stop_reason != "queued":
            # If both streams go to a terminal, the detail below would repeat the answer.
            if not (result.detail and output.is_terminal and os.isatty(2)):
                output.text(result.answer)
        elif result.stop_reason == "answered":
            output.json(msgspec.json.encode(result.output))
        elif not result.detail:
            # Standard output must hold JSON that matches the schema, or nothing.
            say_in_full(result.answer)
        if result.detail:
            say_in_full(result.detail)
    where = ", in a new run" if result.run_id else ""
    note_trouble(result, lambda flags: f"{flags} allows more{where}")
    if result.abandoned:
        say(f"note: still running, and ended at exit: {', '.join(result.abandoned)}")
    is_accepted = result.stop_reason == "answered" and not arguments.strict
    return Status.ANSWERED if is_accepted else status_of(result)


def report_detached(result: Result[Any], arguments: argparse.Namespace, output: Output) -> int:
    if arguments.json:
        output.json(msgspec.json.encode(result))
    else:
        output.text(result.run_id or "")
    return Status.ANSWERED


def status_of(result: Result[Any]) -> Status:
    """Return 0 only for a complete result. An answer forced by a limit may cover half the work."""
    return Status.ANSWERED if result.complete else _STATUS.get(result.stop_reason, Status.LIMIT)


def note_trouble(result: Result[Any], remedy: Callable[[str], str]) -> None:
    """Say why a result is incomplete, if it is.

    `remedy` is given the flags of the limits that ran out, and returns what to do about them.
    """
    if result.error:
        say(f"error: {with_flags(result.error.message)}")
    elif limits := {r: setting for r in result.exhausted if (setting := setting_behind(r))}:
        flags = " or ".join(LIMIT_FLAGS[setting][0] for setting in limits.values())
        say(f"note: ran out of {', '.join(limits)}; {remedy(flags)}")
    elif result.stop_reason == "max_output_tokens":
        say("note: the answer was cut off; max_output_tokens in [model] allows more")
    elif step := first_to_run_out(result.steps):
        say(f"note: the run in {one_line(step.name)} ran out of {', '.join(step.exhausted)}")
    elif result.stop_reason == "answered" and result.messages and is_request(result.messages[-1]):
        say("note: a message came too late for the model to read it")
    elif result.stop_reason == "answered" and not result.complete:
        say("note: the server cut the prompt, so the model did not read all of it")


def note_changes(changes: Mapping[str, str]) -> None:
    """List the files of a workspace that have changed. Of very many, list the shallowest."""
    say(f"{counted(len(changes), 'file')} changed{':' if changes else '.'}")
    for path in sorted(sorted(changes, key=lambda path: path.count("/"))[:_MOST_CHANGES]):
        say_in_full(f"  {changes[path]:<7}  {path if path.isprintable() else escaped_json(path)}")
    if len(changes) > _MOST_CHANGES:
        say_in_full(f"  and {len(changes) - _MOST_CHANGES:,} more")


def note_ignored_limits(earlier: Result[Any], arguments: argparse.Namespace) -> None:
    given = settings_of(options_from(arguments))
    if flags := [LIMIT_FLAGS[n][0] for n in given if given[n] != getattr(earlier.limits, n)]:
        say(f"note: a stored run keeps the limits that it began with, despite {', '.join(flags)}")


def check_report_flags(arguments: argparse.Namespace) -> None:
    """Check the output files before the run starts, so that a bad path costs no model call."""
    if arguments.detach and arguments.save is not None:
        raise ConfigError("--detach leaves no result for --save: give that to `resume --wait`")
    if arguments.events == "-":
        raise ConfigError("--events takes a file, such as /dev/stderr; the answer has the output")
    for path in (arguments.save, arguments.events):
        if path is not None:
            _check_writable(Path(path))
    if arguments.events is not None:
        # The command may change to the folder of a stored run before it opens the file.
        arguments.events = os.path.abspath(arguments.events)
        for what, other in (
            ("the result", arguments.save),
            ("the history", vars(arguments).get("history")),
        ):
            if other is not None:
                check_is_other_file(arguments.events, other, what)


def _check_writable(path: Path) -> None:
    if path.is_dir() or not os.access(
        path if os.path.lexists(path) else path.absolute().parent, os.W_OK
    ):
        raise ConfigError(f"cannot save to {path}: it is not a file in a writable folder")


def advise(
    result: Result[Any],
    arguments: argparse.Namespace,
    *,
    was_signalled: bool,
    in_fleet: bool = False,
) -> None:
    """If a stored run is unfinished, print the commands that continue it."""
    if result.run_id is not None:
        _say_advice(_advice(result, result.run_id, arguments, was_signalled, in_fleet), arguments)


def advise_on_busy_conversation(
    run_id: str, paused: Result[Any] | None, arguments: argparse.Namespace
) -> None:
    """Say what to do about the turn that is in the way. `paused` is its result, if it is paused."""
    if paused is not None:
        lines = list(_advice(paused, run_id, arguments, was_signalled=False, in_fleet=False))
    else:
        lines = [
            "To follow that turn until it stops, or to send it your message:",
            _store_command("watch", run_id, arguments),
            _store_command("send", run_id, arguments, "TEXT"),
        ]
    lines += ["To cancel that turn:", _store_command("cancel", run_id, arguments)]
    _say_advice(lines, arguments)


def _say_advice(advice: Iterable[str], arguments: argparse.Namespace) -> None:
    lines, url = list(advice), getattr(arguments, "store", None) or ""
    if len(lines) > 1 and is_postgres(url) and redact(url) != url:
        lines.append("The store's password is left out: add it, or set PGPASSWORD.")
    for line in lines:
        say_in_full(line)


def _advice(
    result: Result[Any],
    run_id: str,
    arguments: argparse.Namespace,
    was_signalled: bool,
    in_fleet: bool,
) -> Iterator[str]:
    def resume(*flags: str) -> str:
        words = [*flags, *_repeated_flags(arguments, _REPEATED_FLAGS)]
        if (stream := getattr(arguments, "stream", None)) is not None:
            words.append("--stream" if stream else "--no-stream")
        if not getattr(arguments, "strict", True):
            words.append("--no-strict")
        if getattr(arguments, "workspace", None) is not None:
            limits = settings_of(options_from(arguments))
            words += (f"{LIMIT_FLAGS[name][0]}={value}" for name, value in limits.items())
        return _command_for_run("resume", [run_id], words)

    reason = result.stop_reason
    if reason == "paused":
        # Name the calls instead of using `all`, so that a command which is pasted later cannot
        # approve a call that was never shown.
        for kind, awaited, how, flag, suffix in (
            ("approval", "a decision on", "approve or deny", "--approve", ""),
            ("input", "an answer to", "answer in place of TEXT, or deny", "--answer", "=TEXT"),
        ):
            if calls := [call for call in result.pending if call.kind == kind]:
                yield f"The run {run_id!r} waits for {awaited} {counted(len(calls), 'call')}:"
                for script, made in groupby(calls, lambda call: call.script):
                    if script:
                        yield "  From this script:"
                        yield from (f"  │ {line}" for line in script_lines(script))
                    for call in made:
                        yield from _described(call)
                yield f"To {how}, from this folder:"
                yield resume(*(word for call in calls for word in (flag, call.id + suffix)))
                yield resume(*(word for call in calls for word in ("--deny", call.id)))
    elif reason == "queued":
        yield f"The run {run_id!r} goes on. To wait for it again, or to cancel it:"
        yield resume("--wait") if in_fleet else _store_command("watch", run_id, arguments)
        yield _store_command("cancel", run_id, arguments)
    elif reason == "cancelled" and not was_signalled:
        yield f"The run {run_id!r} was cancelled, and cannot go on."
    elif reason == "store_error":
        # The run or a decision may be missing from the store. Giving either again is harmless.
        yield f"The run {run_id!r} may not have been saved whole. Once the store works,"
        if getattr(arguments, "run_id", None) is None and not getattr(arguments, "all", False):
            yield "run this command anew, or go on with the run if `runs` lists it:"
            yield resume()
        else:
            yield "run this same command again to go on."
    elif reason == "account_exhausted":
        yield f"The run {run_id!r} is interrupted, as an account has too little left. To see it:"
        yield _command("accounts", *_repeated_flags(arguments, ("config", "store")))
        yield "Raise its cap in [accounts.NAME], or wait for a new period. Then, from here:"
        yield resume()
    elif reason in ("cancelled", "model_error"):
        yield f"The run {run_id!r} is interrupted. To go on, from this folder:"
        yield resume()


def _described(call: PendingCall) -> Iterator[str]:
    """Describe a pending call. The approver must see all arguments, even invisible characters."""
    yield f"  {call.id}  {call.name} {escaped_json(call.arguments)}"
    # This repeats the arguments, in the form that is easier to read.
    lines = as_lines(call.name, call.arguments) or []
    yield from (f"  │ {line}" for line in lines if len(lines) > 1)
    if not is_question(call) and (reason := reason_for(call)):
        yield f"  {'':{len(call.id)}}  because: {reason}"


def _repeated_flags(arguments: argparse.Namespace, names: tuple[str, ...]) -> Iterator[str]:
    """Repeat the flags in `names` as they were given, but without any secrets."""
    for name in names:
        flag, given = flag_for(name), getattr(arguments, name, None)
        for value in given if isinstance(given, list) else [given]:
            if name == "base_url" and value and url_has_secret(value):
                # The user has to fill this in. `resume` refuses the mask before deciding anything.
                yield from [flag, MASK]
            elif isinstance(value, bool):
                yield from [flag] * value
            elif value is not None:
                value = without_password(value) if name == "store" else value
                yield from [f"{flag}={value}"] if value.startswith("-") else [flag, value]


def _store_command(command: str, run_id: str, arguments: argparse.Namespace, *more: str) -> str:
    flags = _repeated_flags(arguments, ("config", "store"))
    return _command_for_run(command, [run_id, *more], flags)


def _command_for_run(command: str, operands: list[str], flags: Iterable[str]) -> str:
    """`operands` starts with the run's id, which may look like a flag."""
    is_like_a_flag = operands[0].startswith("-")
    return _command(
        command, *((*flags, "--", *operands) if is_like_a_flag else (*operands, *flags))
    )


def _command(*words: str) -> str:
    return "  " + " ".join(map(_quoted, [*_program(), *words]))


def _program() -> list[str]:
    """Return the shortest command by which a shell will find this program."""
    path, *rest = sys.argv[:1]
    if os.path.basename(path) == "__main__.py":
        path, rest = sys.executable, ["-m", "hercules_trio"]
    name = os.path.basename(path)
    return [name if shutil.which(name) == path else path, *rest]


def _quoted(word: str) -> str:
    """Quote a word for a POSIX shell, on one line and without raw control characters."""
    if (word := redact(word)).isprintable():
        return shlex.quote(word)
    escaped = (
        char
        if char.isprintable() and char not in "\\'!"
        else "".join(f"\\{byte:03o}" for byte in os.fsencode(char))
        for char in word
    )
    return f"$'{''.join(escaped)}'"
