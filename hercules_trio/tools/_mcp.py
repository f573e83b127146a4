"""`MCPServer`: the tools of a Model Context Protocol server, as a `Toolset`.

This module checks the settings, selects the tools, and masks the secrets in the server's command or
URL. The rest of the client is in these modules:

- `_mcp_client.py` connects and reconnects, over `_mcp_stdio.py` or `_mcp_http.py`.
- `_mcp_listing.py` reads the list of tools.
- `_mcp_content.py` converts the results of calls.

They import the MCP SDK, which is optional and slow to load, so they are imported only when a server
is opened.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, urlsplit

from .._limits.context import LoopContext
from .._process.tree import Folder, check_environment
from .._run.context import is_called_by_a_script
from .._tool.tool import TOOL_NAME, Owner, SchemaTool, Tool, Toolset
from .._types.errors import ToolError
from .._types.limits import AgentConfig, check_amount
from .._util.errors import ConfigError, install_advice, suggest
from .._util.log import logger
from .._util.pacing import paced
from .._util.secrets import MASK, redact, remember
from .._util.text import cut, encodable, one_line
from .._util.web import HEADER_NAME, is_secret_setting, split_http_url

if TYPE_CHECKING:
    import mcp.types

    from ._mcp_client import ReconnectingClient, Transport
    from ._mcp_listing import ListedTool


MAX_INSTRUCTION_CHARS = 20_000

# The name of a flag or variable whose value is a secret. This is stricter than `SECRET_NAME` in
# `_util/web.py`, which would also match `--auth-mode` and `--token-file`.
_SECRET_WORD = r"[\w.-]*(?:key|token|secret|password|passwd|pwd|authorization|(?<![a-z])pat)"
_SECRET_FLAG = re.compile(f"--?{_SECRET_WORD}", re.IGNORECASE)
_SECRET_ASSIGNMENT = re.compile(
    rf"""(?<![\w.-]){_SECRET_WORD}"?\s*[=:]\s*"?(?:(?:Bearer|Basic|Token)\s+)?([^\s&;"]+)""",
    re.IGNORECASE,
)
_URL_PASSWORD = re.compile(r"://[^\s:/@]*:([^\s/]+)@")


class MCPServer(Toolset):
    """An MCP server, to list among an agent's tools. Give either `command` or `url`.

    The agent connects when it opens, and reconnects on the next call if the server dies. Cancelling
    a call sends the server a cancellation notice, and leaves the server running.

    Args:
        name: Identifies the server in errors. It also becomes the prefix of any tool whose name
            clashes with another.
        command: The program and arguments of a stdio server.
        url: The address of a streamable HTTP server.
        env: Variables to add for `command`. Variables that hold secrets are not inherited.
        cwd: The folder in which `command` starts.
        headers: Headers to send with each request to `url`.
        startup_timeout_seconds: The time limit for starting, connecting and listing the tools.
        timeout_seconds: The time limit of each call. When it passes, the model reads an error.
        tools: Names or globs of the only tools to use. A pattern that matches nothing is an error.
        exclude_tools: Names or globs of tools to leave out. Each must match something too.
        needs_approval: `True`, or names or globs of the tools whose calls need approval.
    """

    def __init__(
        self,
        name: str,
        command: Sequence[str] | None = None,
        *,
        url: str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: Folder | None = None,
        headers: Mapping[str, str] | None = None,
        startup_timeout_seconds: float = 30.0,
        timeout_seconds: float | None = None,
        tools: Sequence[str] | None = None,
        exclude_tools: Sequence[str] = (),
        needs_approval: bool | Sequence[str] = False,
    ) -> None:
        if not isinstance(name, str) or not TOOL_NAME.fullmatch(name):
            raise ConfigError(
                f"the MCP server name {name!r:.80} must be 1 to 64 ASCII letters, digits, _ or -"
            )
        owner = f"MCP server {name}"
        if (command is None) == (url is None):
            raise ConfigError(f"{owner} needs either a command or a url")
        if url is None and headers:
            raise ConfigError(f"{owner}: headers go with a url, not with a command")
        if url is not None and (env or cwd is not None):
            raise ConfigError(f"{owner}: env and cwd go with a command, not with a url")
        if url is not None and split_http_url(url) is None:
            raise ConfigError(f"{owner}: url must be an http:// or https:// address")
        check_amount(f"{owner}: startup_timeout_seconds", startup_timeout_seconds, above_zero=True)
        if timeout_seconds is not None:
            check_amount(f"{owner}: timeout_seconds", timeout_seconds, above_zero=True)
        self.name = name
        self.needs_approval = bool(needs_approval)
        if isinstance(needs_approval, bool):
            needs_approval = ["*"] if needs_approval else []
        self._included = _ToolPatterns(["*"] if tools is None else tools, f"{owner}: tools")
        self._excluded = _ToolPatterns(exclude_tools, f"{owner}: exclude_tools")
        self._gated = _ToolPatterns(needs_approval, f"{owner}: needs_approval")
        self._command = [] if command is None else _checked_command(command, owner)
        self._url = url
        self._env, self._headers = dict(env or {}), dict(headers or {})
        self._cwd = None if cwd is None else os.path.abspath(cwd)
        self._startup_timeout, self._timeout = startup_timeout_seconds, timeout_seconds
        self._grace = AgentConfig().grace_seconds
        self._client: ReconnectingClient | None = None
        check_environment(self._env, owner)
        _check_headers(self._headers, owner)
        _remember_secrets([*self._env.items(), *self._headers.items()])
        self._location = _masked_command(self._command) if url is None else _masked_url(url)

    def __repr__(self) -> str:
        return f"<{self._label}>"

    def command_and_folder(self) -> tuple[list[str], str]:
        """How the server is started. The command is empty if it has a URL."""
        return self._command, self._cwd or os.getcwd()

    def attach(self, owner: Owner) -> None:
        """Also take the agent's grace period, which limits how long a stdio server has to exit."""
        super().attach(owner)
        self._grace = owner.config.grace_seconds

    @property
    def _label(self) -> str:
        """Names the server in errors and logs. Stored approvals hold it too, through `runs_as`."""
        return f"MCP server {self.name} ({one_line(redact(self._location), 500)})"

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[None]:
        try:
            from ._mcp_client import open_client
        except ImportError as error:
            raise ConfigError(
                f"MCP server {self.name} needs the extra `mcp`: {install_advice('mcp')} ({error})"
            ) from None
        async with open_client(self._label, self._make_transport, self._startup_timeout) as client:
            self.tools = self._make_tools(client.tools)
            self.instructions = self._format_instructions(client.instructions.strip())
            self._client = client
            try:
                yield
            finally:
                self._client = None

    def _make_transport(self) -> Transport:
        if self._url is not None:
            from ._mcp_http import HTTPTransport

            return HTTPTransport(self._url, self._headers)
        from ._mcp_stdio import StdioTransport

        return StdioTransport(self._command, self._env, self._cwd, self._grace)

    def _make_tools(self, listed: list[ListedTool]) -> list[Tool]:
        """Make a `Tool` for each selected entry, and skip the unusable ones with a warning.

        A skipped tool may still be named in this server's settings. The agent never sees it, so it
        cannot be named in the agent's `needs_approval`.
        """
        from ._mcp_listing import MalformedTool, acceptable_names

        # A malformed tool stays in this table, so that a setting which names it is not reported as
        # a typo. If two entries have the same name, a well-formed one is preferred.
        by_name: dict[str, ListedTool] = {}
        for number, entry in enumerate(listed, 1):
            if not isinstance(entry, MalformedTool):
                by_name[entry.name] = entry
            elif entry.name is not None:
                by_name.setdefault(entry.name, entry)
            else:
                self._warn_skipped(f"number {number}", entry.cause)
        names = acceptable_names(by_name)
        chosen = self._included.matching(names) - self._excluded.matching(names)
        gated = self._gated.matching(names)
        tools: list[Tool] = []
        for remote in filter(chosen.__contains__, names):
            if isinstance(entry := by_name[remote], MalformedTool):
                self._warn_skipped(remote, entry.cause)
                continue
            try:
                tool = _MCPTool(names[remote], entry, self._label, self._call, self._timeout)
            except ConfigError as error:
                # Either every call of this tool would fail, or a provider would reject every
                # request that included it.
                self._warn_skipped(remote, str(error))
                continue
            tool.needs_approval = remote in gated
            tools.append(tool)
        return tools

    def _warn_skipped(self, tool: str, cause: str) -> None:
        tool, cause = one_line(redact(tool), 128), one_line(redact(cause), 500)
        logger.warning("MCP server %s: the tool %s is left out: %s", self.name, tool, cause)

    def _format_instructions(self, instructions: str) -> str:
        if not (instructions and self.tools):
            return ""
        text = cut(encodable(redact(instructions)), MAX_INSTRUCTION_CHARS)
        return f"The MCP server {self.name} says this about its tools:\n{text}"

    async def _call(self, remote_name: str, arguments: dict[str, Any]) -> mcp.types.CallToolResult:
        if self._client is None:
            raise ToolError(f"MCP server {self.name} is not open")
        return await self._client.call(remote_name, arguments)


class _MCPTool(SchemaTool):
    """One of a server's tools. The model may know it by a different name than the server does."""

    def __init__(
        self,
        name: str,
        entry: mcp.types.Tool,
        server_label: str,
        call: Callable[[str, dict[str, Any]], Awaitable[mcp.types.CallToolResult]],
        timeout_seconds: float | None,
    ) -> None:
        if entry.execution and entry.execution.task_support == "required":
            raise ConfigError(f"{name} can run only as a task, which is not supported")
        parameters = {"type": "object", "properties": {}, **entry.input_schema}
        description = entry.description or entry.title or ""
        is_read_only = bool(entry.annotations and entry.annotations.read_only_hint)
        super().__init__(
            name, description, parameters, timeout_seconds=timeout_seconds, repeatable=is_read_only
        )
        self._server_label = server_label
        self._call = call
        self._remote_name = entry.name
        # The protocol wants an object, so servers put any other value under the one key `result`.
        members = (entry.output_schema or {}).get("properties")
        self._is_wrapped = isinstance(members, dict) and list(members) == ["result"]
        self._output_schema = entry.output_schema

    def result_schema(self) -> dict[str, Any]:
        schema = self._output_schema or {"type": "string"}
        return schema | {"$ref": "#/properties/result"} if self._is_wrapped else schema

    def runs_as(self) -> str:
        return f"a tool of the {self._server_label}"

    async def invoke(self, bound: dict[str, Any], ctx: LoopContext) -> object:
        from ._mcp_content import observation_of

        result = await self._call(self._remote_name, bound)
        value = result.structured_content
        if (
            value is None
            or result.is_error
            or not (self._output_schema and is_called_by_a_script())
        ):
            return await paced(observation_of, result)
        return value.get("result") if self._is_wrapped and isinstance(value, dict) else value


class _ToolPatterns:
    """The names and globs in one setting. `owner` names the server and the setting in errors."""

    def __init__(self, patterns: Sequence[str], owner: str) -> None:
        if not isinstance(patterns, list | tuple) or not all(isinstance(p, str) for p in patterns):
            raise ConfigError(f'{owner} must be a list of names or globs, as ["git_log", "read_*"]')
        self._patterns = tuple(patterns)
        self._owner = owner

    def matching(self, names: Mapping[str, str]) -> set[str]:
        """Return the server's names of the tools that match any pattern.

        `names` maps each tool's name on the server to the name that the model sees, and a pattern
        may match either. A pattern that matches nothing raises `ConfigError`, because a typo would
        otherwise leave a dangerous tool in, or a needed tool out.
        """
        chosen = set()
        for pattern in self._patterns:
            found = {
                remote
                for remote, local in names.items()
                if pattern == remote or fnmatchcase(remote, pattern) or fnmatchcase(local, pattern)
            }
            if not found and pattern != "*":
                hint = suggest(pattern, names)
                raise ConfigError(f"{self._owner}: no tool matches {pattern[:80]!r}{hint}")
            chosen |= found
        return chosen


def _checked_command(command: Sequence[str], owner: str) -> list[str]:
    if (
        not isinstance(command, list | tuple)
        or not command
        or not command[0]
        or not all(isinstance(part, str | os.PathLike) for part in command)
    ):
        raise ConfigError(f'{owner}: command must be a list of strings, as ["program", "--flag"]')
    return [os.fspath(part) for part in command]


def _check_headers(headers: dict[str, str], owner: str) -> None:
    """Raise `ConfigError` for an invalid header, and strip each value in place."""
    for name, value in headers.items():
        if not isinstance(name, str) or not HEADER_NAME.fullmatch(name):
            raise ConfigError(f"{owner}: a header's name has a character that HTTP does not allow")
        if not (isinstance(value, str) and value.isascii() and value.isprintable()):
            raise ConfigError(f"{owner}: header {name} must be one line of ASCII text")
        headers[name] = value.strip()


# Errors and logs quote a server's settings, so the secrets in them have to be found and masked.


def _remember_secrets(settings: Iterable[tuple[str, str]]) -> None:
    """Register the secrets in variables or headers, so that `redact` masks them from now on."""
    for name, value in settings:
        if isinstance(value, str) and is_secret_setting(name, value):
            remember(value.rpartition(" ")[2])  # Without a scheme such as "Bearer".
        elif isinstance(value, str) and (login := _URL_PASSWORD.search(value)):
            remember(login[1])


def _masked_url(url: str) -> str:
    """Return the URL without its login and query, and register any secrets that they hold."""
    parts = urlsplit(url)
    _remember_secrets([("password", parts.password or ""), *parse_qsl(parts.query)])
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _masked_command(command: Sequence[str]) -> str:
    """Return the command as one line, with its secrets masked, and register those secrets.

    Many servers take a key as `--api-key KEY`, as `TOKEN=KEY`, or as the password in a URL.
    """
    words = []
    for before, word in zip(["", *command], command, strict=False):
        passwords = _URL_PASSWORD.findall(word)
        secrets = [*_SECRET_ASSIGNMENT.findall(word), *passwords]
        if _SECRET_FLAG.fullmatch(before) and word and not word.startswith("-"):
            secrets = [word]
        for secret in secrets:
            if not os.path.exists(secret):
                word = word.replace(secret, MASK)
                # A registered value is masked everywhere, even in answers. Real keys have digits,
                # so this leaves out values such as the one in `--sort-key customer_name`.
                if re.search(r"\d", secret) or secret in passwords:
                    remember(secret)
        # Quoting can change how a secret is spelt, so known secrets are masked before it.
        words.append(redact(word))
    return shlex.join(words)
