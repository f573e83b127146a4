"""The `shell` tool, and `run_command` for use inside custom tools.

Both limit a command's time and output, and end every process that it starts (`_process/`). This
module adds the environment, from which secrets are removed, and the limits of the current request.
Neither is a security sandbox: a command can do anything that the agent's user can do.
`_workspace/` puts the same tool inside one.
"""

import math
import os
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from .._limits.context import LoopContext, current_context
from .._limits.scope import DEADLINE_VARIABLE
from .._process.command import CommandResult, run_supervised
from .._process.tree import Folder, check_environment, describe_exit, require_posix
from .._run.context import is_called_by_a_script, run_of
from .._run.outputs import MAX_KEPT_CHARS, MAX_SCRIPT_RESULT_CHARS, keeps_outputs
from .._tool.function import Signature
from .._tool.tool import Owner, Tool
from .._types.errors import ToolError
from .._types.limits import AgentConfig, check_amount, check_count
from .._util.errors import ConfigError
from .._util.secrets import without_secrets

MAX_COMMAND_BYTES = 128_000  # Linux takes no argument longer than 128 KiB.
COMMAND_SECONDS = 120.0
_DEFAULTS = AgentConfig()
# The part of a tool's output limit that is kept free for the truncation note and the exit status.
_NOTE_CHARS = 200


async def run_command(
    command: str | Sequence[str],
    *,
    cwd: Folder | None = None,
    env: Mapping[str, str] | None = None,
    pass_env: Iterable[str] = (),
    timeout_seconds: float | None = None,
    max_output_bytes: int = 1_000_000,
    merge_stderr: bool = False,
) -> CommandResult:
    """Run a command with no input, and then end every process that it started.

    This is not a sandbox. It raises `OSError` if the command cannot be started, but does not raise
    for a non-zero exit status. Cancellation ends the command and all its descendants, and waits for
    that within the request's grace period.

    Args:
        command: A list of a program and its arguments, or a string to run in the shell.
        cwd: The folder in which the command starts.
        env: Variables to add. The command also inherits this process's variables, except for those
            that hold secrets.
        pass_env: Names of variables to pass on even though they hold secrets.
        timeout_seconds: Stop the command after this long, and return its output so far with
            `timed_out` set.
        max_output_bytes: How much of each stream to keep. The middle of longer output is dropped.
        merge_stderr: Put standard error into `stdout`, in the order in which it was written.
    """
    if timeout_seconds is not None:
        check_amount("timeout_seconds", timeout_seconds, above_zero=True)
    check_count("max_output_bytes", max_output_bytes, least=1)
    run = prepare(command, _inherited(env or {}, pass_env), timeout_seconds)
    return await run(cwd=cwd, max_output_bytes=max_output_bytes, merge_stderr=merge_stderr)


def shell_tool(
    *,
    cwd: Folder | None = None,
    env: Mapping[str, str] | None = None,
    pass_env: Iterable[str] = (),
    timeout_seconds: float | None = None,
) -> Tool:
    """Make a `shell` tool with its own settings, which mean the same as for `run_command`.

    The tool is not a security sandbox. A command gets 120 s, or as long as the model asks for, but
    never more than `timeout_seconds`. After that the model reads an error with the output so far.
    """
    if cwd is not None and not os.path.isdir(cwd):
        raise ConfigError(f"the shell's cwd is not a folder: {os.fspath(cwd)}")
    if timeout_seconds is not None:
        check_amount("timeout_seconds of tool shell", timeout_seconds, above_zero=True)
    check_environment(env or {}, "the shell")
    folder = None if cwd is None else os.path.abspath(cwd)
    added, passed = dict(env or {}), checked_names(pass_env)

    async def launch(command: str) -> Launch:
        return Launch(_inherited(added, passed), folder)

    def where() -> str:
        return f"a command in {os.path.realpath(folder or '.')}"

    return ShellTool(launch, where, timeout_seconds or COMMAND_SECONDS, most=timeout_seconds)


class Launch(NamedTuple):
    """How to start one command."""

    env: dict[str, str]
    cwd: Folder | None
    # Gives the words to put before the command, for as long as it runs.
    wrapper: Callable[[], AbstractContextManager[list[str]]] = lambda: nullcontext([])
    # Is given the command's output, and returns notes to add to it.
    explain: Callable[[str], list[str]] | None = None


class ShellTool(Tool):
    """The `shell` of `shell_tool` and of a workspace, which differ only in `launch`.

    A command gets `seconds`, unless the model asks for another time, which may be up to `most`.
    """

    def __init__(
        self,
        launch: Callable[[str], Awaitable[Launch]],
        runs_as: Callable[[], str],
        seconds: float,
        *,
        most: float | None = None,
    ) -> None:
        self._signature = Signature(_shell_signature, "shell")
        parameters = self._signature.parameters
        parameters["properties"]["timeout_seconds"]["description"] = f"The default is {seconds:g}."
        # `Tool` is not given the timeout, because the command's own timeout keeps the output so
        # far.
        super().__init__("shell", self._signature.description, parameters, sequential=True)
        self._launch, self._runs_as, self._seconds, self._most = launch, runs_as, seconds, most

    def attach(self, owner: Owner) -> Tool:
        require_posix("The shell tool")
        return self

    def bind(self, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            bound = self._signature.bind(arguments)
            _checked_command(bound["command"])
        except ValueError as error:
            raise ToolError(f"bad arguments: {error}") from None
        return {name: value for name, value in bound.items() if value is not None}

    def runs_as(self) -> str:
        return self._runs_as()

    def result_schema(self) -> dict[str, Any]:
        return {"type": "string", "$comment": "Its last line is like [exit status 0]"}

    async def invoke(self, bound: dict[str, Any], ctx: LoopContext) -> str:
        seconds = min(bound.get("timeout_seconds", self._seconds), self._most or math.inf)
        context = current_context()
        run = run_of(context)
        room = (run.setup.config if run else _DEFAULTS).max_tool_output_chars - _NOTE_CHARS
        if is_called_by_a_script():
            # An output that is cut at this many bytes is too long for a script, and is refused.
            room = 4 * MAX_SCRIPT_RESULT_CHARS + _NOTE_CHARS
        elif run is not None and keeps_outputs(run):
            room = max(room, MAX_KEPT_CHARS)

        def keep_output(output: str) -> None:
            # The model reads `findings` as part of the observation of an interrupted call.
            if context is not None and output.strip():
                context.findings = f"It had printed:\n{output}"

        launch = await self._launch(bound["command"])
        try:
            with launch.wrapper() as words:
                argv = [*words, _shell_program(), "-c", bound["command"]]
                result = await prepare(argv, launch.env, seconds)(
                    cwd=launch.cwd,
                    max_output_bytes=max(room, _NOTE_CHARS),
                    merge_stderr=True,
                    on_cancel=keep_output,
                )
        except OSError as error:
            raise ToolError(f"the command could not be started: {error}") from None
        output = result.stdout
        notes = launch.explain(output) if launch.explain else ()
        if output and not output.endswith("\n"):
            output += "\n"
        output += "".join(f"[{note}]\n" for note in notes)
        if result.timed_out:
            raise ToolError(f"{output}[the command timed out after {seconds:g} s]")
        if result.exit_status < 0:
            return f"{output}[the command {describe_exit(result.exit_status)}]"
        return f"{output}[exit status {result.exit_status}]"


# This is never called. The tool takes its parameters and its description from it.
def _shell_signature(
    command: str, timeout_seconds: Annotated[float, Meta(gt=0, le=10**9)] | None = None
) -> None:
    """Run a command in a new shell, with no input. Background jobs end when the command does."""


def _inherited(env: Mapping[str, str], pass_env: Iterable[str]) -> dict[str, str]:
    passed = {name: os.environ[name] for name in checked_names(pass_env) if name in os.environ}
    return {**without_secrets(os.environ), **passed, **env}


def prepare(
    command: str | Sequence[str], env: Mapping[str, str], timeout_seconds: float | None
) -> Callable[..., Awaitable[CommandResult]]:
    """Return `run_supervised` bound to the command, its environment and its time limits."""
    environment = dict(env)
    scope = context.scope if (context := current_context()) else None
    if scope is not None:
        # If the command runs another agent, these make it obey this request's deadline and depth.
        environment |= scope.child_environment()
        if timeout_seconds is not None and timeout_seconds < scope.remaining_seconds():
            environment[DEADLINE_VARIABLE] = f"{time.time() + timeout_seconds:.6f}"
    return partial(
        run_supervised,
        [_shell_program(), "-c", _checked_command(command)]
        if isinstance(command, str)
        else command,
        env=environment,
        timeout_seconds=timeout_seconds,
        grace_seconds=scope.stop.grace_seconds if scope else _DEFAULTS.grace_seconds,
        grace_deadline=scope.grace_deadline if scope else None,
    )


def checked_names(pass_env: Iterable[str]) -> list[str]:
    if isinstance(pass_env, str):
        raise ConfigError("pass_env must be a list of variable names, not one string")
    return list(pass_env)


def _checked_command(command: str) -> str:
    if "\0" in command:
        raise ValueError("the command contains a NUL character")
    if len(command.encode(errors="replace")) > MAX_COMMAND_BYTES:
        raise ValueError(f"the command is longer than {MAX_COMMAND_BYTES} bytes")
    return command


def _shell_program() -> str:
    """Prefer Bash, because models write commands in its syntax."""
    return "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"


shell = shell_tool()
