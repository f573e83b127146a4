"""`Workspace`: the tools with which an agent works in one folder, and the life of its sandbox."""

import os
import tempfile
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import trio
from msgspec import Meta

from ..._file_tools import checked_globs, room_for_text
from ..._limits.context import current_context
from ..._process.tree import require_posix
from ..._run.context import run_of
from ..._tool.function import DEFAULT_THREADS, ThreadTool
from ..._tool.tool import Toolset
from ..._types.attachment import Attachment
from ..._types.errors import ToolError
from ..._types.limits import check_amount
from ..._util.errors import ConfigError
from ..._util.log import logger
from ..._util.secrets import redact, without_secrets
from ..._util.text import one_line
from .._read_output import read_output
from .._shell import COMMAND_SECONDS, Launch, ShellTool, checked_names
from . import files, imports, sandbox, survey, toolchains
from .rules import RESERVED_NAMES, TMP, Rules, check_no_links, holds_a_home, is_within, real
from .session import OpenWorkspace, remove_folder

_Path = str | os.PathLike[str]

MAX_AGENTS_CHARS = 64_000
_REMOVAL_SECONDS = 20
_PROXIES = ("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


class Workspace(Toolset):
    """A folder in which the model can run commands and edit files, without reaching beyond it.

    It gives the model `shell`, `read_file`, `write_file`, `edit_file` and `read_output`, and the
    text of the folder's `AGENTS.md`. Opening it raises `ConfigError` if no sandbox can start. It
    also takes the writable folders off `sys.path`, so import your own modules from them first.

    Args:
        root: The folder.
        network: Whether commands may use this machine's network.
        read: More folders or files to see.
        write: More folders to change.
        pass_env: The names of more variables to give to commands.
        command_timeout_seconds: How long a command may take, unless the model asks for more.
        sandbox: `False` lets commands do all that you can. The file tools keep to the rules.
        allow: Globs for secret files that need not be hidden.
        protect: More paths to keep read-only. The code that this process has imported always is.
    """

    name = "workspace"

    def __init__(
        self,
        root: _Path = ".",
        *,
        network: bool = False,
        read: Iterable[_Path] = (),
        write: Iterable[_Path] = (),
        pass_env: Iterable[str] = (),
        command_timeout_seconds: float = COMMAND_SECONDS,
        sandbox: bool = True,
        allow: Iterable[str] = (),
        protect: Sequence[_Path] = (),
    ) -> None:
        require_posix("A workspace")
        if not (isinstance(network, bool) and isinstance(sandbox, bool)):
            raise ConfigError("a workspace's network and sandbox must be true or false")
        check_amount("command_timeout_seconds", command_timeout_seconds, above_zero=True)
        self.root = _checked_paths("root", [root])[0]
        self._writable = list(dict.fromkeys([self.root, *_checked_paths("write", write)]))
        for folder in self._writable:
            if not folder.is_dir():
                raise ConfigError(f"the workspace's {folder} is not a folder")
            if holds_a_home(folder) or folder == TMP:
                raise ConfigError(
                    f"{folder} holds too much to be a workspace: name a project's folder"
                )
        self._readable = _checked_paths("read", read)
        self._protected = _checked_paths("protect", protect, must_exist=False)
        # The commands look for a configuration and a store in the working folder.
        self._places = {self.root, *(it for it in [real(".")] if is_within(it, self._writable))}
        self._reserved = {place / name for place in self._places for name in RESERVED_NAMES}
        check_no_links([*protect, *self._reserved], self._writable)
        for folder in set(self._protected).intersection(self._writable):
            raise ConfigError(
                f"{folder} cannot be both changed and kept read-only: move the agent's skills, and "
                "the scripts of its MCP servers, into folders of their own"
            )
        self._pass_env, self._allow = checked_names(pass_env), checked_globs(allow)
        self._network, self.has_sandbox = network, sandbox
        self._session: OpenWorkspace | None = None
        self._seen: survey.Snapshot | None = None
        self._hidden: set[Path] = set()

        async def launch(command: str) -> Launch:
            return (await self._surveyed()).launch(command)

        shell = ShellTool(launch, partial(self._described, "a command"), command_timeout_seconds)
        self.tools = [shell, *self._file_tools(), read_output]

    def __repr__(self) -> str:
        return f"Workspace({str(self.root)!r})"

    def changes(self) -> dict[str, survey.Change]:
        """The files in the root that are `added`, `changed` or `deleted`, by their relative paths.

        It compares with the last call, or else with when the workspace opened, and so includes what
        others have changed meanwhile. It blocks while it walks the folder.
        """
        if self._seen is None:
            return {}
        before, self._seen = self._seen, survey.snapshot(self.root)
        # No tool can have changed these, though the store and a file of events do change.
        hidden = self._session.rules.hidden if self._session else self._hidden
        hidden = hidden.union(self._protected)
        found = survey.changes(before, self._seen).items()
        return {
            path: it for path, it in found if not self.has_sandbox or self.root / path not in hidden
        }

    def describe(self) -> str:
        """One sentence on what commands can do."""
        if not self.has_sandbox:
            return "Commands run without a sandbox."
        extra = "".join(f", {folder}" for folder in self._writable[1:])
        network = "can use the network" if self._network else "have no network"
        return (
            f"Commands run in a sandbox: they can change only that folder{extra} and their own "
            f"/tmp, and {network}. A .git is read-only, so git cannot add, commit or stash."
        )

    def _described(self, what: str) -> str:
        """For `Tool.runs_as`. An approval is asked again if a resumed call could reach further."""
        if not self.has_sandbox:
            return f"{what} in the workspace {self.root}, without a sandbox"
        more = [f"reading {it}" for it in self._readable] + [
            f"writing {it}" for it in self._writable[1:]
        ]
        return ", ".join(
            [f"{what} in the workspace {self.root}", *more, *["with a network"] * self._network]
        )

    def _file_tools(self) -> Iterator["_FileTool"]:
        def rules() -> Rules:
            assert self._session is not None
            return self._session.rules

        def read_file(
            path: str,
            line: Annotated[int, Meta(ge=1)] = 1,
            lines: Annotated[int, Meta(ge=1)] | None = None,
        ) -> str | Attachment:
            """Read a text file from a line on, show a picture or a PDF, or list a folder."""
            return files.read(rules(), path, line, lines, room_for_text())

        def write_file(path: str, text: str) -> str:
            """Create a file, with any folders that it needs, or replace all of its text."""
            return files.write(rules(), path, text)

        def edit_file(path: str, old: str, new: str) -> str:
            """Replace `old` with `new` in a file. `old` must be in the file exactly once."""
            return files.edit(rules(), path, old, new)

        for function in (read_file, write_file, edit_file):
            yield _FileTool(function, self._surveyed, self._described("a file tool"))

    async def _surveyed(self) -> OpenWorkspace:
        """Survey the folder at each request's first call, since others may have added secrets."""
        session, run = self._session, run_of(current_context())
        if session is None:
            raise ToolError("the workspace is not open: use its agent inside `async with`")
        key, store = (run.journal.key(), run.setup.store) if run else ("", None)
        async with session.surveying:
            if key not in session.surveyed_for:
                try:
                    await trio.to_thread.run_sync(session.survey, store, abandon_on_cancel=True)
                except ConfigError as error:
                    raise ToolError(str(error)) from None
                session.surveyed_for.append(key)
        return session

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[None]:
        program = sandbox.find_bubblewrap(self._writable) if self.has_sandbox else None
        folder = real(tempfile.mkdtemp(prefix="hercules-workspace-"))
        try:
            if is_within(folder, self._writable):
                raise ConfigError("TMPDIR is inside the workspace: set it to a folder outside")
            session = await trio.to_thread.run_sync(
                self._prepare, program, folder, abandon_on_cancel=True
            )
            if program is not None:
                await session.check_sandbox()
            self._session = session
            yield
        finally:
            if self._session is not None:
                self._hidden = self._session.rules.hidden
                self._session.remove_journals()
            self._session = None
            with trio.move_on_after(_REMOVAL_SECONDS, shield=True):
                await trio.to_thread.run_sync(remove_folder, folder, abandon_on_cancel=True)

    def _prepare(self, program: str | None, folder: Path) -> OpenWorkspace:
        path, own_code = toolchains.search_path(self.root), imports.own_code(self._writable)
        imports.forget_folders(self._writable, own_code)
        start_up = imports.start_up_files(self._writable, own_code)
        check_no_links(start_up, self._writable)
        rules = Rules(
            root=self.root,
            writable=self._writable,
            readable=self._readable,
            programs=toolchains.program_mounts(path, self._writable),
            # Commands without a sandbox see the machine's own /tmp, and so must the file tools.
            temporary=folder / "tmp" if program else real(TMP),
            home=TMP / ".home" if program else real("~"),
            allow=self._allow,
            protected={*own_code, *start_up, *self._protected, *self._reserved},
            hidden={place / ".hercules" for place in self._places},
        )
        environment = toolchains.environment(path) | {"HOME": str(rules.home)}
        if self._network or program is None:
            environment |= without_secrets({k: v for k, v in os.environ.items() if k in _PROXIES})
        if program is not None:
            environment["TMPDIR"] = str(TMP)
        environment |= {name: os.environ[name] for name in self._pass_env if name in os.environ}
        session = OpenWorkspace(rules, folder, environment, program, network=self._network)
        session.survey(None)
        self._seen = survey.snapshot(self.root)
        told = (
            f"You work in the folder {self.root}, and paths are relative to it. {self.describe()}"
        )
        inside = (it for it in session.rules.hidden if is_within(it, [self.root]))
        secrets = filter(os.path.isfile, inside)
        if names := sorted(str(it.relative_to(self.root)) for it in secrets):
            told += (
                " These may hold secrets, so they are hidden, and `git status` may list them as "
                f"modified: {one_line(', '.join(names), 1000)}."
            )
        self.instructions = "\n\n".join([told, *_agents_file(session.rules)])
        return session


class _FileTool(ThreadTool[..., Any]):
    """It is sequential, so that it takes its turn among the commands of one reply."""

    def __init__(self, function: Callable[..., Any], survey: Callable[[], Any], where: str) -> None:
        is_reading = function.__name__ == "read_file"
        super().__init__(
            function, max_threads=DEFAULT_THREADS, sequential=True, repeatable=is_reading
        )
        self._survey, self._where = survey, where

    def runs_as(self) -> str:
        return self._where

    async def invoke(self, bound: dict[str, Any], ctx: Any) -> Any:
        await self._survey()
        return await super().invoke(bound, ctx)


def _checked_paths(name: str, given: Iterable[_Path], *, must_exist: bool = True) -> list[Path]:
    if isinstance(given, str | os.PathLike):
        raise ConfigError(f"a workspace's {name} must be a list of paths, not one path")
    paths = []
    for path in given:
        if not (isinstance(path, str | os.PathLike) and os.fspath(path)) or "\0" in os.fspath(path):
            raise ConfigError(f"a workspace's {name} needs a path, not {path!r:.80}")
        if must_exist and not real(path).exists():
            raise ConfigError(f"the workspace's {name} {os.fspath(path)[:200]} does not exist")
        paths.append(real(path))
    return paths


def _agents_file(rules: Rules) -> Iterator[str]:
    """It is read as the model would read it, since a stranger's may be a link to anything."""
    if not os.path.lexists(rules.root / "AGENTS.md"):
        return
    try:
        text = files.read(rules, "AGENTS.md", 1, None, MAX_AGENTS_CHARS)
    except ToolError as error:
        logger.warning("the model is not given AGENTS.md: %s", error)
        return
    if isinstance(text, str):
        yield f"The folder's AGENTS.md says:\n\n{redact(text)}"
