"""Builds a configuration's MCP servers.

Servers come from `[mcp.NAME]` tables, and from the JSON files of other clients such as Claude
Desktop, Cursor and VS Code (`mcp_config`). `ServersFile` converts an entry in such a file to an
`MCPTable`. It ignores keys that only other clients know, but accepts many spellings of the keys
that restrict tools, because ignoring one of those would let a forbidden tool run.
"""

import io
import json
import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from .._tool.tool import MAX_NAME_CHARS, sanitized_name
from .._util.errors import ConfigError, install_advice, suggest
from .._util.files import read_text
from .._util.log import logger
from .._util.web import NO_SSE
from ..tools import MCPServer
from ._file import MAX_BYTES, Configuration, MCPTable, advice_on
from ._variables import expand_command, expand_headers, expand_variables, expand_word

_Value = str | bool | int | float

_HTTP = ("http", "streamablehttp", "streamable", "remote")
_STDIO = ("stdio", "local")
# What other clients call the same settings.
_KEY_ALIASES = {
    "serverUrl": "url",
    "httpUrl": "url",
    "transport": "type",
    "transportType": "type",
}
# The keys that restrict tools, in any likely spelling.
_EXCLUDES = re.compile("(?:excluded?|disabled?|blocked)[-_ ]?tools", re.IGNORECASE)
_INCLUDES = re.compile("(?:included?|enabled?)?[-_ ]?tools", re.IGNORECASE)
_APPROVALS = re.compile("(?:needs?|requires?)[-_ ]?approval", re.IGNORECASE)
# People write comments in plain JSON as keys that start like this.
_COMMENT_KEYS = ("//", "_comment", "$comment")
_SERVER_LIST_KEYS = ("mcpServers", "servers")

# The last two patterns also match strings, so that they skip over whatever a string contains.
_STRING = r'("(?:[^"\\\n]|\\.)*+"?)'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*+|/\*(?:.*?\*/|(.*))", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*+[\]}}])")


def build_mcp_servers(configuration: Configuration) -> list[MCPServer]:
    return [_build(name, table, configuration) for name, table in _merged_tables(configuration)]


def _merged_tables(configuration: Configuration) -> Iterator[tuple[str, MCPTable]]:
    """Yield the name and the settings of each enabled server, with variables expanded.

    A table that has a command or a url replaces a JSON file's server of the same name. A table
    that has neither adds its settings to that server.
    """
    tables = dict(configuration.tables.mcp)
    from_files: dict[str, MCPTable] = {}
    if paths := configuration.mcp_files():
        files = [ServersFile(path, Path.cwd()) for path in paths]
        # If two files have a server of the same name, the later file wins.
        file_of = {name: file for file in files for name in file.names}
        tables = {_server_name(name): table for name, table in tables.items()}
        for name, table in tables.items():
            if not _defines_a_server(table) and name not in file_of:
                raise ConfigError(
                    f"[mcp.{name}] has no command or url, and {' or '.join(map(str, paths))} has "
                    f"no server of that name{suggest(name, file_of)}"
                )
        tables = dict.fromkeys(file_of, MCPTable()) | tables
        for name, table in tables.items():
            if not (_defines_a_server(table) or table.disabled):
                from_files[name] = file_of[name].merge(name, table)
    for name, table in tables.items():
        if (base := from_files.get(name, table)).disabled:
            continue
        own = _expand_table(name, table, configuration.folder)
        merged = replace(
            base,
            command=own.command or base.command,
            url=base.url if own.url is None else own.url,
            env=base.env | own.env,
            cwd=base.cwd if own.cwd is None else own.cwd,
            headers=base.headers | own.headers,
        )
        yield name, merged


def _expand_table(name: str, table: MCPTable, folder: Path) -> MCPTable:
    try:
        return replace(
            table,
            command=table.command and expand_command(table.command, folder, expands_script=False),
            url=table.url and expand_variables(table.url, folder, is_sent=True).strip(),
            env={key: expand_word(value, folder) for key, value in table.env.items()},
            cwd=table.cwd and expand_variables(table.cwd, folder),
            headers=expand_headers(table.headers, folder),
        )
    except ConfigError as error:
        raise ConfigError(f"[mcp.{name}]: {error}") from None


def _defines_a_server(table: MCPTable) -> bool:
    return table.command is not None or table.url is not None


def _build(name: str, table: MCPTable, configuration: Configuration) -> MCPServer:
    def variable(variable_name: str) -> str:
        if variable_name not in os.environ:
            raise ConfigError(f"[mcp.{name}] needs the environment variable {variable_name}")
        return os.environ[variable_name]

    headers = dict(table.headers)
    if table.api_key_env:
        headers["Authorization"] = f"Bearer {variable(table.api_key_env).strip()}"
    has_folder = table.command is not None or table.cwd is not None
    return MCPServer(
        name,
        table.command,
        url=table.url,
        env={**{key: variable(key) for key in table.pass_env}, **table.env},
        cwd=configuration.locate(table.cwd or ".") if has_folder else None,
        headers=headers,
        startup_timeout_seconds=table.startup_timeout_seconds,
        timeout_seconds=table.timeout_seconds,
        tools=table.tools,
        exclude_tools=table.exclude_tools,
        needs_approval=table.needs_approval,
    )


class _Entry(Struct, frozen=True):
    """A server in a JSON file. Unknown keys are ignored."""

    type: str | None = None
    command: str | tuple[str, ...] | None = None
    args: tuple[_Value, ...] = ()
    env: dict[str, _Value | None] = {}
    env_file: str | None = field(default=None, name="envFile")
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, _Value] = {}


class ServersFile:
    """Another client's JSON file of MCP servers.

    A server is validated only when `merge` is called for it. A disabled server is skipped before
    its other keys or its variables are checked, so disabling it is a way round any error.
    """

    def __init__(self, path: Path, working_folder: Path) -> None:
        self.path = path
        self._workspace = _project_of(path) or working_folder
        self._entries: dict[str, Any] = {}
        for given, entry in _servers_in(read_jsonc(path, _object_without_duplicates), path).items():
            name = _server_name(given)
            # Different names can become equal when they are cleaned.
            while name in self._entries:
                name = f"{name[: MAX_NAME_CHARS - 5]}_{len(self._entries)}"
            if not given.startswith(_COMMENT_KEYS):
                self._entries[name] = entry
        self.names = list(self._entries)
        if not self.names:
            logger.warning("%s lists no MCP servers", path)

    def merge(self, name: str, table: MCPTable) -> MCPTable:
        """Return `table` with the server's command or url, env, cwd, headers and restrictions."""
        try:
            return self._merge(self._entries[name], table)
        except (ConfigError, msgspec.ValidationError) as error:
            problem = str(error).replace("`$.", "`")
            raise ConfigError(
                f'{self.path}: server {name}: {problem}. To do without it, give it "disabled": true'
            ) from None

    def _merge(self, given: Any, table: MCPTable) -> MCPTable:
        if not isinstance(given, dict):
            raise ConfigError('it must be an object, like {"command": "npx", "args": ["…"]}')
        if _as_bool(given.get("disabled"), False) or not _as_bool(given.get("enabled"), True):
            return MCPTable(disabled=True)
        known = {_KEY_ALIASES.get(k, str(k)): v for k, v in given.items() if v not in (None, "")}
        entry = msgspec.convert(known, _Entry)
        table = _with_restrictions(known, table)
        if _is_http(entry):
            headers = {name: _as_text(value) for name, value in entry.headers.items()}
            return replace(
                table,
                url=expand_variables(entry.url or "", self._workspace, is_sent=True).strip(),
                headers=expand_headers(headers, self._workspace),
            )
        env = {
            name: expand_word(_as_text(value), self._workspace)
            for name, value in entry.env.items()
            if value is not None
        }
        folder = self._path(entry.cwd or ".")
        return replace(
            table,
            command=self._command(entry, folder),
            env=self._env_file(entry) | env,
            cwd=str(folder),
        )

    def _command(self, entry: _Entry, folder: Path) -> tuple[str, ...]:
        given = entry.command or ""
        words = [given.strip()] if isinstance(given, str) else list(given)
        if isinstance(given, str) and not entry.args and " " in words[0]:
            # Cursor allows a whole command line here, but a program's path may also have a space.
            whole = os.path.expanduser(expand_variables(words[0], self._workspace))
            if not (shutil.which(whole) or os.path.isfile(folder / whole)):
                words = _split_command(words[0])
        # Editors expand a shell's script like any other argument, and their files rely on that.
        command = [*words, *map(_as_text, entry.args)]
        return expand_command(command, self._workspace, expands_script=True)

    def _env_file(self, entry: _Entry) -> dict[str, str]:
        if entry.env_file is None:
            return {}
        try:
            from dotenv import dotenv_values
        except ImportError:
            raise ConfigError(f"envFile needs the extra `mcp`: {install_advice('mcp')}") from None
        text = read_text(self._path(entry.env_file), MAX_BYTES)
        values = dotenv_values(stream=io.StringIO(text), interpolate=False)
        return {name: value for name, value in values.items() if value is not None}

    def _path(self, given: str) -> Path:
        return self._workspace / os.path.expanduser(expand_variables(given, self._workspace))


def _as_text(value: _Value) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _server_name(given: str) -> str:
    """Replace the characters that providers reject in a tool's name with `_`, and truncate."""
    return sanitized_name(given.strip())[-MAX_NAME_CHARS:]


def _project_of(path: Path) -> Path | None:
    """Return the project folder that holds the file, or `None` for a user-wide settings file."""
    folder, home = Path(os.path.abspath(path)).parent, os.path.expanduser("~")
    is_in_editors_folder = folder.name in (".vscode", ".cursor")
    project = folder.parent if is_in_editors_folder else folder
    if not project.is_relative_to(home):
        return project
    first, *_ = project.relative_to(home).parts or [""]
    is_among_settings = first.startswith(".") or first in ("Library", "AppData")
    return None if not first or (is_among_settings and not is_in_editors_folder) else project


def _object_without_duplicates(members: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, but reject a duplicate server or a duplicate setting of a server.

    The later value would otherwise win silently. Other duplicates in the file are not our concern.
    """
    table: dict[str, Any] = {}
    is_server = _is_server(dict(members))
    for key, value in members:
        earlier = table.get(key, value)
        matters = is_server or key in _SERVER_LIST_KEYS or _is_server(earlier) or _is_server(value)
        if earlier != value and matters and not key.startswith(_COMMENT_KEYS):
            raise ValueError(f"{key[:80]!r} is given twice")
        table[key] = value
    return table


def _is_server(value: object) -> bool:
    return isinstance(value, dict) and any(
        _KEY_ALIASES.get(key, key) in ("command", "url") for key in value
    )


def _servers_in(document: Any, path: Path) -> dict[str, Any]:
    top = document if isinstance(document, dict) else {}
    # VS Code's settings.json has them one level down.
    inner = top["mcp"] if isinstance(top.get("mcp"), dict) else {}
    tables = [table[key] for table in (top, inner) for key in _SERVER_LIST_KEYS if key in table]
    if not tables or not all(isinstance(table, dict) for table in tables):
        raise ConfigError(
            f'{path}: it needs "mcpServers" or "servers", an object with each server under its name'
        )
    try:
        return _object_without_duplicates([member for table in tables for member in table.items()])
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None


def _as_bool(value: object, default: bool) -> bool:
    return default if value is None else msgspec.convert(value, bool, strict=False)


def _is_http(entry: _Entry) -> bool:
    kind = re.sub("[-_ ]", "", (entry.type or "").lower())
    if kind == "sse":
        raise ConfigError(NO_SSE)
    if kind and kind not in _HTTP + _STDIO:
        raise ConfigError(
            f"the transport {entry.type!r:.40} is not supported, only stdio and streamable HTTP"
        )
    is_http = kind in _HTTP if kind else not entry.command
    if not (entry.url if is_http else entry.command):
        wanted = ('"url"' if is_http else '"command"') if kind else '"command" or a "url"'
        raise ConfigError(f"it needs a {wanted}")
    return is_http


def _with_restrictions(given: dict[str, Any], table: MCPTable) -> MCPTable:
    """Add a server's exclusions and approvals to `table`. The table's own `tools` list wins."""
    excluded, gated = table.exclude_tools, table.needs_approval
    lists = {_tool_names(key, value) for key, value in given.items() if _INCLUDES.fullmatch(key)}
    if len(lists) > 1:
        raise ConfigError("it has two different lists of the tools to use")
    if lists and table.tools is None:
        table = replace(table, tools=lists.pop())
    for key, value in given.items():
        if _EXCLUDES.fullmatch(key):
            excluded += _tool_names(key, value)
        elif _APPROVALS.fullmatch(key) and value is not False:
            gated = value is True or gated is True or (*(gated or ()), *_tool_names(key, value))
    return replace(table, exclude_tools=excluded, needs_approval=gated)


def _tool_names(key: str, value: object) -> tuple[str, ...]:
    if not (isinstance(value, list) and all(isinstance(name, str) for name in value)):
        raise ConfigError(
            f"{key} must be a list of names{', or true' * bool(_APPROVALS.match(key))}"
        )
    return tuple(value)


def _split_command(line: str) -> list[str]:
    try:
        return shlex.split(line, posix=os.name == "posix")
    except ValueError as error:
        raise ConfigError(f"its command cannot be split into words: {error}") from None


def read_jsonc(path: Path, make_object: Callable[[list[tuple[str, Any]]], Any]) -> Any:
    """Read JSON that may have comments and trailing commas, as editors' settings do.

    `make_object` gets the members of each object, and may raise `ValueError`.
    """
    text = read_text(path, MAX_BYTES)
    # A JSON5 parser would accept "C:\Program Files\node" and silently drop its backslashes. The
    # comments and commas are therefore blanked out, which also keeps errors' line numbers right.
    plain = _TRAILING_COMMA.sub(_blank_out, _COMMENT.sub(_blank_out, text))
    if not plain.strip():
        raise ConfigError(f"{path}: the file is empty")
    try:
        return json.loads(plain, object_pairs_hook=make_object)
    except json.JSONDecodeError as error:
        advice = advice_on(plain.split("\n")[error.lineno - 1], "write each backslash twice")
        problem = "a comment is not closed" if plain.startswith("/*", error.pos) else error.msg
        where = f"line {error.lineno}, column {error.colno}"
        raise ConfigError(f"{path}: {where}: {problem.removesuffix(' at')}{advice}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: {error}") from None


def _blank_out(found: re.Match[str]) -> str:
    """Replace a match with spaces. Keep strings, and unclosed comments, which must fail."""
    return found[0] if found.lastindex else re.sub("[^\n]", " ", found[0])
