"""Defines the tables of `hercules.toml`, and reads the file into a `Configuration`.

The fields of the structs are the file's keys, which `docs/command-line.md` documents. msgspec
validates the values. The keys are checked first, so that the error for a misspelt or misplaced key
can suggest what was meant.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import msgspec
import tomli
from msgspec import Struct, field
from msgspec.structs import asdict

from .._types.account import Account, Period
from .._types.labels import checked_metadata
from .._types.limits import (
    CONFIG_NAMES,
    AgentConfig,
    BoundedExecutionOptions,
    CompactionMode,
    check_amount,
    check_count,
)
from .._types.prices import Prices
from .._util.errors import ConfigError, suggest
from .._util.files import read_text
from ..models._codec import PromptCache
from ..models._settings import remember_credentials
from ..models._text_tools import ToolCalls

DEFAULT_NAME = "hercules.toml"
MAX_BYTES = 2**20

API = Literal["local", "openai", "responses", "anthropic"]

# Groups of names that mean the same thing, here or in other programs, but are spelt too differently
# for a fuzzy match. They are used only for hints.
_SYNONYMS = (
    *CONFIG_NAMES.items(),
    ("timeout", "max_wall_clock_timeout_seconds", "timeout_seconds", "stall_timeout_seconds"),
    ("max_steps", "max_turns", "iterations", "max_tool_iterations", "max_iterations"),
    ("max_depth", "depth", "max_recursion_depth"),
    ("max_tokens", "max_output_tokens", "max_total_tokens"),
    ("system", "system_prompt", "prompt", "instructions"),
    ("api_key", "key", "token", "api_key_env", "key_env"),
    ("cors", "allow_origins", "allowed_origins", "origins"),
    ("token_command", "key_command", "api_key_helper", "api_key_command"),
    ("cache", "cache_ttl", "ttl", "caching", "prompt_cache"),
    ("url", "endpoint", "api_base", "base_url"),
    ("path", "file", "database", "db", "dsn", "url"),
    ("approval", "approve", "require_approval", "requires_approval", "needs_approval"),
    ("deps", "dependencies", "deps_from"),
    ("on_input", "on_observation", "on_reply", "guardrails", "hooks"),
    ("provider", "api"),
    ("host", "server", "target", "url", "endpoint", "address"),
    ("queue", "taskqueue", "task_queue"),
    ("fleet", "temporal"),
    ("args", "command"),
    ("include_tools", "includetools", "allowed_tools", "tools"),
    ("excludetools", "disabled_tools", "exclude_tools"),
    ("mcp_servers", "mcpservers", "mcp"),
    ("limits", "ceiling", "agent"),
    ("budget", "budgets", "cap", "limit", "accounts", "max_cost_usd"),
    ("per", "every", "reset", "interval", "window", "period"),
)
_CHOICES = {
    "api": get_args(API),
    "tool_calls": get_args(ToolCalls),
    "prompt_cache": get_args(PromptCache),
    "period": get_args(Period),
    "compaction": get_args(CompactionMode),
}


class _Table(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The base of the tables, in which an unknown key is an error."""


class AgentTable(AgentConfig, frozen=True, kw_only=True):
    """`[agent]`, which also takes every field of `AgentConfig`."""

    name: str = "agent"
    instructions: str = ""
    tools: tuple[str, ...] = ("calculator",)
    skills: tuple[str, ...] = ()
    policy: str | None = None
    deps_from: str | None = None
    hooks: str | None = None
    needs_approval: tuple[str, ...] = ()
    root: str = "."
    shell_pass_env: tuple[str, ...] = ()
    files_allow: tuple[str, ...] = ()
    mcp_config: str | None = None


class ModelTable(_Table, frozen=True, kw_only=True):
    """The keys of `[model]` and `[[model.fallbacks]]`. `None` means the model's own default."""

    api: API | None = None
    name: str | None = None
    tool_calls: ToolCalls | None = None
    prices: Prices | Literal["auto"] | None = None
    temperature: float | None = None
    max_output_tokens: int | None = None
    context_tokens: int | None = None

    base_url: str | None = None
    api_key_env: str | None = None
    api_key_command: str | tuple[str, ...] | None = None
    api_key_header: str | None = None
    stream: bool | None = None
    headers: dict[str, str] | None = None
    extra_body: dict[str, Any] | None = None
    max_retries: int | None = None
    stall_timeout_seconds: float | None = None
    max_concurrency: int | None = None
    max_reply_bytes: int | None = None
    proxy: str | None = None
    ca_file: str | None = None
    prompt_cache: PromptCache | None = None
    stops_on_disconnect: bool | None = None

    threads: int | None = None


class PrimaryModelTable(ModelTable, frozen=True, kw_only=True):
    """`[model]`."""

    fallbacks: tuple[ModelTable, ...] = ()


class MCPTable(_Table, frozen=True, kw_only=True):
    """`[mcp.NAME]`."""

    command: tuple[str, ...] | None = None
    url: str | None = None
    env: dict[str, str] = {}
    pass_env: tuple[str, ...] = ()
    cwd: str | None = None
    headers: dict[str, str] = {}
    api_key_env: str | None = None
    startup_timeout_seconds: float = 30.0
    timeout_seconds: float | None = None
    tools: tuple[str, ...] | None = None
    exclude_tools: tuple[str, ...] = ()
    needs_approval: bool | tuple[str, ...] = False
    disabled: bool = False


class ServeTable(_Table, frozen=True, kw_only=True):
    """`[serve]`."""

    max_in_flight: int = 1024
    max_line_bytes: int = 16 * 2**20
    drain_seconds: float = 5.0
    ceiling: BoundedExecutionOptions | None = None
    # The description of the tool that `serve --mcp` offers.
    description: str | None = None

    def __post_init__(self) -> None:
        check_count("max_in_flight", self.max_in_flight, least=1)
        check_count("max_line_bytes", self.max_line_bytes, least=1)
        check_amount("drain_seconds", self.drain_seconds)


class StoreTable(_Table, frozen=True, kw_only=True):
    """`[store]`."""

    url: str | None = None
    url_env: str | None = None

    def __post_init__(self) -> None:
        if (self.url is None) == (self.url_env is None):
            raise ValueError("[store] takes either url or url_env")


class TemporalTable(_Table, frozen=True, kw_only=True):
    """`[temporal]`. `None` means the default of `Fleet`."""

    address: str | None = None
    namespace: str | None = None
    task_queue: str | None = None
    api_key_env: str | None = None
    tls: bool | None = None


class AccountTable(_Table, frozen=True, kw_only=True):
    """`[accounts.NAME]`."""

    max_cost_usd: float | None = None
    max_total_tokens: int | None = None
    period: Period | None = None

    def named(self, name: str) -> Account:
        try:
            return Account(name, **asdict(self))
        except ConfigError as error:
            raise ConfigError(f"[accounts.{name[:80]}]: {error}") from None


class KeyTable(AccountTable, frozen=True, kw_only=True):
    """`[http.keys.NAME]`. With a cap, it is also an account."""

    key_env: str
    approves: bool = False
    operator: bool = False
    metadata: dict[str, str] = {}

    def accounts(self, name: str) -> list[Account]:
        caps = {field: getattr(self, field) for field in AccountTable.__struct_fields__}
        try:
            return [Account(f"key:{name}", **caps)] if set(caps.values()) != {None} else []
        except ConfigError as error:
            raise ConfigError(f"[http.keys.{name[:80]}]: {error}") from None


class HTTPTable(_Table, frozen=True, kw_only=True):
    """`[http]`. `None` means the default of `http.app`."""

    origins: tuple[str, ...] = ()
    show_tools: bool = False
    max_body_bytes: int | None = None
    max_streams: int | None = None
    keys: dict[str, KeyTable] = {}

    def __post_init__(self) -> None:
        for name in ("max_body_bytes", "max_streams"):
            if (value := getattr(self, name)) is not None:
                check_count(name, value, least=1)
        for name, key in self.keys.items():
            if not name.strip():
                raise ConfigError("a key needs a name: write [http.keys.NAME]")
            key.accounts(name)
            checked_metadata(key.metadata)


class WorkspaceTable(_Table, frozen=True, kw_only=True):
    """`[workspace]`, whose keys are the arguments of `tools.Workspace`."""

    root: str = "."
    network: bool = False
    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    pass_env: tuple[str, ...] = ()
    command_timeout_seconds: float | None = None
    sandbox: bool = True


class ConfigFile(_Table, frozen=True, kw_only=True):
    """The whole file."""

    agent: AgentTable = field(default_factory=AgentTable)
    model: PrimaryModelTable = field(default_factory=PrimaryModelTable)
    mcp: dict[str, MCPTable] = {}
    serve: ServeTable = field(default_factory=ServeTable)
    http: HTTPTable = field(default_factory=HTTPTable)
    store: StoreTable | None = None
    accounts: dict[str, AccountTable] = {}
    temporal: TemporalTable | None = None
    workspace: WorkspaceTable | None = None

    def __post_init__(self) -> None:
        # A bad account is a mistake in the file, even for a command that charges none.
        self.named_accounts()

    def named_accounts(self) -> list[Account]:
        return [table.named(name) for name, table in self.accounts.items()]

    def all_accounts(self) -> list[Account]:
        """`named_accounts`, and those of the HTTP keys that have caps."""
        of_keys = (it for name, key in self.http.keys.items() for it in key.accounts(name))
        return [*self.named_accounts(), *of_keys]


class Configuration(NamedTuple):
    """The settings of a file, and where the file is. `path` is `None` if there is no file."""

    tables: ConfigFile
    # Relative paths and tool modules are resolved from this folder.
    folder: Path
    path: Path | None = None
    # The keys that the file sets under [agent].
    agent_keys: frozenset[str] = frozenset()
    # JSON files of MCP servers that were named on the command line, in addition to `mcp_config`.
    more_mcp_files: tuple[str, ...] = ()
    # The files that the command itself reads or writes, which a workspace must not change.
    own_files: tuple[str, ...] = ()

    def mcp_files(self) -> list[Path]:
        own = self.tables.agent.mcp_config
        return [self.locate(path) for path in (own, *self.more_mcp_files) if path is not None]

    def writable_folders(self) -> list[Path]:
        """The real paths of the folders that a workspace lets the model change."""
        table = self.tables.workspace
        named = () if table is None else (table.root, *table.write)
        return [Path(os.path.realpath(self.locate(it))) for it in named]

    def locate(self, path: str) -> Path:
        """Resolve a path that was written in the file."""
        return self.folder / os.path.expanduser(path)


def has_configuration(folder: Path) -> bool:
    """While a workspace's command runs, an empty folder of that name keeps it from making one."""
    path = folder / DEFAULT_NAME
    with suppress(OSError):
        return bool(os.listdir(path))
    return os.path.lexists(path)


def read_configuration(given: str | os.PathLike[str] | None = None) -> Configuration:
    """Read `given`, or else `hercules.toml` in the working folder, or else use the defaults."""
    path = Path(DEFAULT_NAME if given is None else given)
    if given is None and not has_configuration(Path.cwd()):
        return Configuration(ConfigFile(), Path.cwd())
    text = read_text(path, MAX_BYTES)
    try:
        document = tomli.loads(text)
        _check_keys(document)
        tables = msgspec.convert(document, ConfigFile)
    except tomli.TOMLDecodeError as error:
        line = text.split("\n")[error.lineno - 1]
        raise ConfigError(f"{path}: line {error.lineno}: {error.msg}{advice_on(line)}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: {str(error).replace('`$.', '`')}") from None
    # Only `serve --http` needs these keys, but every command must keep them from its tools.
    for key in tables.http.keys.values():
        remember_credentials("", key.key_env, {})
    return Configuration(tables, path.absolute().parent, path, frozenset(document.get("agent", ())))


def advice_on(line: str, backslashes: str = "put a path with backslashes in single quotes") -> str:
    """Suggest why a line has a syntax error. The line is never quoted, since it may hold a key."""
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return "; use straight quotes"
    if re.search("[\u00a0\u200b\u3000]", line):
        return "; the line has a special space character"
    if "\\" in line:
        return f"; {backslashes}"
    return ""


# The tables that are searched for a key that was put in the wrong table.
_TABLES: dict[str, type[Struct]] = {
    "[agent]": AgentTable,
    "[model]": PrimaryModelTable,
    "[serve]": ServeTable,
    "[model] prices": Prices,
    "[mcp.NAME]": MCPTable,
    "[store]": StoreTable,
    "[accounts.NAME]": AccountTable,
    "[temporal]": TemporalTable,
    "[workspace]": WorkspaceTable,
    "[http]": HTTPTable,
    "[http.keys.NAME]": KeyTable,
}


def _check_keys(document: dict[str, Any]) -> None:
    for where, table, kind in _walk_tables(document):
        for key, value in table.items() if isinstance(table, dict) else ():
            if key not in kind.__struct_fields__:
                raise ConfigError(f"unknown key {key[:80]!r} {where}{_hint(key, kind)}")
            if (choices := _CHOICES.get(key)) and value not in choices:
                raise ConfigError(f"{key} {where} must be one of {', '.join(map(repr, choices))}")
            if key == "prices" and value != "auto" and not isinstance(value, dict):
                raise ConfigError(
                    f'prices {where} must be "auto", or US dollars per million tokens, '
                    "such as { input = 1.0, output = 5.0 }"
                )


def _walk_tables(document: dict[str, Any]) -> Iterator[tuple[str, Any, type[Struct]]]:
    """Yield each table's location in words, its content and its struct.

    Nothing has been validated yet, so the content may be missing or may not be a table.
    """

    def get(table: Any, key: str) -> Any:
        return table.get(key) if isinstance(table, dict) else None

    model, serve, servers = get(document, "model"), get(document, "serve"), get(document, "mcp")
    yield "at the top level", document, ConfigFile
    yield "in [agent]", get(document, "agent"), AgentTable
    yield "in [model]", model, PrimaryModelTable
    yield "in prices", get(model, "prices"), Prices
    fallbacks = get(model, "fallbacks")
    if isinstance(fallbacks, dict):
        raise ConfigError("write [[model.fallbacks]], with two brackets on each side")
    for fallback in fallbacks if isinstance(fallbacks, list) else ():
        yield "in [[model.fallbacks]]", fallback, ModelTable
        yield "in prices", get(fallback, "prices"), Prices
    for name, server in servers.items() if isinstance(servers, dict) else ():
        if not isinstance(server, dict):
            raise ConfigError(f"{name} belongs in a table of its server's own, [mcp.NAME]")
        yield f"in [mcp.{name}]", server, MCPTable
    for name, key, kind in (
        ("store", "url", StoreTable),
        ("temporal", "address", TemporalTable),
        ("workspace", "root", WorkspaceTable),
    ):
        if isinstance(table := get(document, name), str):
            raise ConfigError(f"{name} is a table: write [{name}], and {key} = … on the next line")
        yield f"in [{name}]", table, kind
    yield from _walk_accounts(document.get("accounts", {}))
    yield "in [http]", get(document, "http"), HTTPTable
    keys = get(get(document, "http"), "keys") or {}
    if not (isinstance(keys, dict) and all(isinstance(key, dict) for key in keys.values())):
        raise ConfigError(
            "each key is a table with its name in the heading: write [http.keys.NAME], "
            'and key_env = "VARIABLE" on the next line'
        )
    for name, key in keys.items():
        _check_no_dot("http.keys", name, key, KeyTable)
        if not key:
            raise ConfigError(f'[http.keys.{name[:80]}] needs key_env = "VARIABLE"')
        yield f"in [http.keys.{name}]", key, KeyTable
    yield "in [serve]", serve, ServeTable
    yield "in [serve.ceiling]", get(serve, "ceiling"), BoundedExecutionOptions


def _walk_accounts(accounts: Any) -> Iterator[tuple[str, Any, type[Struct]]]:
    if not (isinstance(accounts, dict) and all(isinstance(a, dict) for a in accounts.values())):
        raise ConfigError(
            "each account is a table with its name in the heading: write [accounts.NAME], "
            "and max_cost_usd = … on the next line"
        )
    for name, account in accounts.items():
        _check_no_dot("accounts", name, account, AccountTable)
        yield f"in [accounts.{name}]", account, AccountTable


def _check_no_dot(heading: str, name: str, table: dict[str, Any], kind: type[Struct]) -> None:
    for key, value in table.items():
        if isinstance(value, dict) and key not in kind.__struct_fields__:
            raise ConfigError(f'a name with a dot needs quotes: [{heading}."{name}.{key}"]')


def _hint(key: str, kind: type[Struct]) -> str:
    """Suggest what an unknown key in a table of type `kind` was meant to be."""
    key = key[:200].strip().lower().replace("-", "_").replace(" ", "_")
    if key == "model" and issubclass(kind, ModelTable):
        return "; did you mean 'name'?"
    if meant := meant_key(key, kind):
        return f"; did you mean {meant!r}?"
    if key in ConfigFile.__struct_fields__:
        return f"; it is a table of its own, [{key}]"
    if kind is ServeTable and (meant := meant_key(key, BoundedExecutionOptions)):
        return f"; did you mean {meant!r} in [serve.ceiling]?"
    # An exact name or a synonym in another table is a better guess than a similar spelling.
    for near in (False, True):
        if near and (close := get_close_matches(key, kind.__struct_fields__, n=1, cutoff=0.75)):
            return f"; did you mean {close[0]!r}?"
        for where, other in _TABLES.items():
            close = get_close_matches(key, other.__struct_fields__, n=1, cutoff=0.8) if near else []
            if meant := close[0] if close else meant_key(key, other):
                return f"; did you mean {meant!r} in {where}?"
    return suggest(key, kind.__struct_fields__)


def meant_key(key: str, kind: type[Struct]) -> str | None:
    """Return the field of `kind` that is `key` or a synonym of `key`."""
    fields = kind.__struct_fields__
    if key in fields:
        return key
    same = (name for group in _SYNONYMS if key in group for name in group)
    return next((name for name in same if name in fields), None)
