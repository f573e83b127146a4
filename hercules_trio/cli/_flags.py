"""Defines the flags that several commands share, and applies them to the configuration.

A flag wins over the same setting in `hercules.toml`. The commands call `configuration_from` to get
the merged configuration, and then build their agent or store from that alone.
"""

import argparse
import os
import re
from pathlib import Path
from typing import Any, get_args

import msgspec
from msgspec.structs import replace

from .._schema.json_schema import MAX_SCHEMA_BYTES, checker_for
from .._types.labels import checked_metadata
from .._types.limits import (
    CONFIG_NAMES,
    AgentConfig,
    BoundedExecutionOptions,
    check_limit,
    settings_of,
)
from .._util.errors import ConfigError
from .._util.files import check_is_other_file, read_text
from .._util.web import split_http_url
from ..config._build import api_of, default_url
from ..config._file import (
    API,
    DEFAULT_NAME,
    ConfigFile,
    Configuration,
    PrimaryModelTable,
    StoreTable,
    WorkspaceTable,
    has_configuration,
    read_configuration,
)
from ..config._store import resolve_store_url, store_url
from ..models._settings import remember_credentials
from ..models._text_tools import ToolCalls

# For each field of `BoundedExecutionOptions`: its flag, its type and what it limits.
LIMIT_FLAGS: dict[str, tuple[str, type, str]] = {
    "timeout_seconds": ("--timeout", float, "seconds for everything"),
    "max_iterations": ("--max-iterations", int, "rounds of tool calls"),
    "max_tool_calls": ("--max-tool-calls", int, "tool calls, nested ones included"),
    "max_recursion_depth": ("--max-recursion-depth", int, "levels of nesting"),
    "max_total_tokens": ("--max-total-tokens", int, "input and output tokens"),
    "max_cost_usd": ("--max-cost-usd", float, "US dollars, at listed prices or those in [model]"),
    "max_repeated_calls": ("--max-repeated-calls", int, "identical rounds in a row"),
    "wrap_up_seconds": ("--wrap-up-seconds", float, "seconds kept for a last answer"),
}

# The limits of a real job, which a workspace has unless the configuration or a flag sets them.
_WORKSPACE_LIMITS = {
    "max_tool_iterations": 100,
    "max_tool_calls": 500,
    "max_wall_clock_timeout_seconds": 1800.0,
}

# The library's messages name these settings by their keys, though each also has a flag.
_KEY_WITH_A_FLAG = re.compile(r"\b(?:allowed_tools|api_key_env|base_url|context_tokens)\b")


def flag_for(name: str) -> str:
    """Return the flag that argparse stores under `name`. Limits are in `LIMIT_FLAGS` instead."""
    return f"--{name.replace('_', '-')}"


def with_flags(message: str, given: argparse.Namespace | None = None) -> str:
    """Add to an error's message the flags of the settings that it names.

    With `given`, only flags that were used are added. A mistake in a key that no flag has set is in
    a file, perhaps in a table that the flag does not reach.
    """
    keys = dict.fromkeys(_KEY_WITH_A_FLAG.findall(message))
    flags = [flag_for(it) for it in keys if given is None or getattr(given, it, None) is not None]
    return f"{message} (see {', '.join(flags)})" if flags else message


def add_store_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", metavar="FILE", help="default: hercules.toml, if the working folder has one")
    add("--no-config", action="store_true", help="read no hercules.toml")
    add("--store", metavar="URL", help="a file or postgresql://… (default: .hercules/runs.db)")


def add_agent_flags(parser: argparse.ArgumentParser, *, shows_limits: bool = True) -> None:
    """Add the flags of a command that builds an agent. Hidden limit flags are still accepted."""
    add_store_flags(parser)
    add = parser.add_argument
    add("-v", "--verbose", action="store_true", help="log more, and tracebacks of tools")

    add = parser.add_argument_group("limits (zero means zero, never unlimited)").add_argument
    for name, (flag, kind, meaning) in LIMIT_FLAGS.items():
        default = getattr(AgentConfig(), CONFIG_NAMES.get(name, name))
        shown = "none" if default is None else f"{default:g}"
        text = f"{meaning} (default: {shown})" if shows_limits else argparse.SUPPRESS
        add(flag, dest=name, type=kind, metavar="N", help=text)

    add_model_flags(parser)

    add = parser.add_argument_group("tools").add_argument
    add(
        "--tool",
        action="append",
        default=[],
        metavar="NAME",
        help="add calculator, read_file, list_files, delegate, ask_user, shell, read_output, "
        "run_script or module:attribute",
    )
    add(
        "--mcp-config",
        action="append",
        default=[],
        type=os.path.expanduser,
        metavar="FILE",
        help="add the MCP servers of another client's JSON file",
    )
    add("--root", metavar="FOLDER", help="where the file tools and the shell work")
    add(
        "--workspace",
        metavar="FOLDER",
        help="let it run sandboxed commands and edit files there, for up to 100 rounds, 500 calls "
        "and 30 minutes",
    )
    add("--no-sandbox", action="store_true", help="run a workspace's commands with all your rights")
    add("--instructions", metavar="TEXT", help="the system text")


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add(
        "--api",
        choices=get_args(API),
        help="default: openai with a base URL, else local, a tiny model for trying things out",
    )
    add("--model", metavar="NAME", help="its name; for local, a GGUF file or a hub repository")
    add("--base-url", metavar="URL", help="up to and including /v1")
    add("--api-key-env", metavar="VARIABLE", help="the environment variable that holds the key")
    add("--stream", action=argparse.BooleanOptionalAction, help="stream replies (the default)")
    add("--context-tokens", type=int, metavar="N", help="its window; longer work is compacted")
    add("--tool-calls", choices=get_args(ToolCalls), help="text is for models with no tool calls")


def options_from(arguments: argparse.Namespace) -> BoundedExecutionOptions:
    """Validate and return the limits that were given as flags."""
    given = {name: value for name in LIMIT_FLAGS if (value := getattr(arguments, name)) is not None}
    for name, value in given.items():
        check_limit(name, value, shown_as=LIMIT_FLAGS[name][0])
    return BoundedExecutionOptions(**given)


def pairs_from(flag: str, given: list[str], form: str = "KEY=VALUE") -> dict[str, str]:
    """Parse a repeated flag such as `--metadata`. Values are private, so no error quotes one."""
    pairs: dict[str, str] = {}
    for word in given:
        key, sign, value = word.partition("=")
        if not (key and sign):
            raise ConfigError(f"{flag} takes {form}")
        if pairs.setdefault(key, value) != value:
            raise ConfigError(f"{flag} gives two values for {key[:80]!r}")
    return pairs


def metadata_from(flag: str, given: list[str]) -> dict[str, str] | None:
    """Validate and return the pairs of `--metadata` or `--where`, if there are any."""
    return checked_metadata(pairs_from(flag, given), flag) or None


def allowed_tools_from(arguments: argparse.Namespace) -> frozenset[str] | None:
    """Return the names in `--allowed-tools`, or `None` if every tool is allowed."""
    if arguments.allowed_tools is None:
        return None
    return frozenset(" ".join(arguments.allowed_tools).replace(",", " ").split())


def store_configuration_from(arguments: argparse.Namespace) -> Configuration:
    """Read the configuration file, and apply only `--store` to it."""
    configuration = _read_unless_untrusted(arguments)
    given = getattr(arguments, "workspace", None)
    if writable := [*configuration.writable_folders(), *([Path(given).resolve()] if given else ())]:
        from ..tools._workspace.rules import check_no_links

        named = (getattr(arguments, name, None) for name in ("save", "events", "input"))
        outputs = getattr(arguments, "out", ())
        own = tuple(os.path.abspath(it) for it in (*named, *outputs) if it and it != "-")
        if outputs:
            from ..batch._output_file import draft_of

            own += tuple(str(draft_of(Path(it).absolute())) for it in outputs if it)
        # These may be opened before the workspace is.
        check_no_links([*own, configuration.folder / ".hercules"], writable)
        configuration = configuration._replace(own_files=own)
    if arguments.store is None:
        return configuration
    store = StoreTable(url=resolve_store_url(arguments.store, Path.cwd()))
    return configuration._replace(tables=replace(configuration.tables, store=store))


def _read_unless_untrusted(arguments: argparse.Namespace) -> Configuration:
    """A workspace may be a stranger's repository, and a configuration can run code."""
    if arguments.no_config:
        if arguments.config is not None:
            raise ConfigError("give either --config or --no-config")
        return Configuration(ConfigFile(), Path.cwd())
    given = getattr(arguments, "workspace", None)
    if given is not None and arguments.config is None:
        root = Path(os.path.realpath(given))
        top = next((it for it in (root, *root.parents) if _is_repository(it)), root)
        for folder in (Path.cwd(), root):
            if folder.is_relative_to(top) and has_configuration(folder):
                path = os.path.relpath(folder / DEFAULT_NAME)
                raise ConfigError(
                    f"{path} came with the workspace, and a configuration can run code outside the "
                    f"sandbox: if you trust it, pass --config {path}, or else --no-config"
                )
    return read_configuration(arguments.config)


def _is_repository(folder: Path) -> bool:
    return os.path.isfile(folder / ".git") or os.path.exists(folder / ".git" / "HEAD")


def _workspace_from(
    configuration: Configuration, arguments: argparse.Namespace
) -> WorkspaceTable | None:
    table = configuration.tables.workspace
    if arguments.workspace is not None:
        if not os.path.isdir(arguments.workspace):
            raise ConfigError(f"--workspace {arguments.workspace} is not a folder")
        table = replace(table or WorkspaceTable(), root=os.path.abspath(arguments.workspace))
    if table is None and arguments.no_sandbox:
        raise ConfigError("--no-sandbox goes with --workspace, or [workspace] in the configuration")
    if table is not None and arguments.root is not None:
        raise ConfigError("a workspace has its own root: use --workspace in place of --root")
    return replace(table, sandbox=False) if table and arguments.no_sandbox else table


def configuration_from(arguments: argparse.Namespace) -> Configuration:
    """Read the configuration file, and apply all of the agent's flags to it."""
    configuration = store_configuration_from(arguments)
    agent = configuration.tables.agent
    limits = settings_of(options_from(arguments))
    if arguments.root is not None and not os.path.isdir(arguments.root):
        raise ConfigError(f"--root {arguments.root} is not a folder")
    if workspace := _workspace_from(configuration, arguments):
        unset = _WORKSPACE_LIMITS.keys() - configuration.agent_keys
        agent = replace(agent, **{name: _WORKSPACE_LIMITS[name] for name in unset})
    agent = replace(
        agent,
        tools=(*agent.tools, *arguments.tool),
        root=agent.root if arguments.root is None else os.path.abspath(arguments.root),
        instructions=agent.instructions
        if arguments.instructions is None
        else arguments.instructions,
        **{CONFIG_NAMES.get(name, name): value for name, value in limits.items()},
    )
    model = model_from(configuration.tables.model, arguments)
    return configuration._replace(
        tables=replace(configuration.tables, agent=agent, model=model, workspace=workspace),
        more_mcp_files=tuple(map(os.path.abspath, arguments.mcp_config)),
    )


def model_from(model: PrimaryModelTable, arguments: argparse.Namespace) -> PrimaryModelTable:
    """Apply the model flags to `[model]`, dropping settings that belong to a replaced model."""
    # Register the file's secrets for masking, even if the flags are about to replace them.
    remember_credentials(model.base_url or "", model.api_key_env, model.headers or {})
    was_local = api_of(model) == "local"
    is_local = arguments.api == "local" if arguments.api else was_local and not arguments.base_url
    # Prices that are written in the file apply only to the model that the file names.
    is_another_model = model.name and (
        is_local != was_local or arguments.model not in (None, model.name)
    )
    prices = None if is_another_model and model.prices != "auto" else model.prices
    if is_local != was_local:
        model = PrimaryModelTable(fallbacks=model.fallbacks)
    elif not is_local:
        api = api_of(model)
        wanted = _origin(arguments.api or api, arguments.base_url or model.base_url)
        if wanted != _origin(api, model.base_url):
            # The file's credentials must not be sent to another server, and what the file says
            # about billing does not apply there.
            model = replace(
                model,
                api_key_env=None,
                api_key_command=None,
                headers=None,
                stops_on_disconnect=None,
            )
    model, name = replace(model, prices=prices), arguments.model
    if arguments.api_key_env is not None:
        model = replace(model, api_key_command=None)
    flags = {
        "api": arguments.api,
        "name": os.path.abspath(name) if is_local and name and os.path.isfile(name) else name,
        "base_url": arguments.base_url,
        "api_key_env": arguments.api_key_env,
        "stream": arguments.stream,
        "tool_calls": arguments.tool_calls,
        "context_tokens": arguments.context_tokens,
    }
    return replace(model, **{key: value for key, value in flags.items() if value is not None})


def _origin(api: str, base_url: str | None) -> tuple[object, ...]:
    """Identify a server by scheme, host and port. Another port may belong to another user."""
    if (parts := split_http_url((base_url or default_url(api)).strip())) is None:
        return (base_url,)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def has_fleet(configuration: Configuration, arguments: argparse.Namespace) -> bool:
    """Whether a fleet is configured. Raise `ConfigError` if a flag needs one and there is none."""
    if configuration.tables.temporal is not None:
        if getattr(arguments, "events", None) is not None:
            raise ConfigError("a fleet's events are in its workers: use `watch ID --json` for them")
        return True
    for name in ("detach", "wait"):
        if getattr(arguments, name, False):
            raise ConfigError(f"--{name} needs a fleet: add [temporal] to the configuration")
    return False


def check_overwrites_no_input(
    out: str | None, arguments: argparse.Namespace, configuration: Configuration
) -> None:
    """Raise `ConfigError` if the output file `out` is also a file that the command reads."""
    if not out:
        return
    given = vars(arguments)
    for what, path in (
        ("the store", store_url(configuration)),
        ("the configuration", arguments.config or DEFAULT_NAME),
        ("the schema", given.get("schema")),
        *(("the MCP file", path) for path in configuration.mcp_files()),
        *(("an attachment", path) for path in given.get("attach", ())),
    ):
        if path:
            check_is_other_file(out, path, what)


def read_schema(path: Path) -> dict[str, Any]:
    """Read and validate the file of `--schema`."""
    try:
        schema = msgspec.json.decode(read_text(path, MAX_SCHEMA_BYTES), type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise ConfigError(f"{path} is not a JSON Schema: {error}") from None
    checker_for(schema, str(path), is_whole=True)
    return schema
