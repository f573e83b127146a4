"""Builds the agent that a `Configuration` describes, with its models, tools, store and fleet.

Programs call `load_agent`. The commands call `build_agent`, after applying their flags. Nothing is
opened here, but the modules that hold the user's tools, policy and hooks are imported.
"""

import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from msgspec.structs import asdict

from .. import tools as built_in
from .._agent.agent import Agent, inspect_agent
from .._model import Model, ModelReply, ModelRequest
from .._portal.agent import BridgedAgent, core_of
from .._run.relocation import notes_of_configuration
from .._tool.tool import Hooks, Tool, Toolset
from .._types.limits import AgentConfig, BoundedExecutionOptions
from .._util.errors import ConfigError, suggest
from ..models import AnthropicModel, LocalModel, OpenAIModel, OpenAIResponsesModel
from ..models._settings import KeyCommand, key_from
from ..tools import MCPServer
from ._file import Configuration, ModelTable, TemporalTable, read_configuration
from ._mcp import build_mcp_servers
from ._skills import load_skills
from ._store import build_store, needs_store
from ._variables import expand_headers

if TYPE_CHECKING:
    from .. import aio, sync
    from .._fleet.fleet import Fleet
    from .._store.store import Store

_MODEL_CLASSES: dict[str, Any] = {
    "local": LocalModel,
    "openai": OpenAIModel,
    "responses": OpenAIResponsesModel,
    "anthropic": AnthropicModel,
}


@overload
def load_agent(path: str | os.PathLike[str] | None = None) -> Agent[Any]: ...


@overload
def load_agent(
    path: str | os.PathLike[str] | None = None, *, into: "type[aio.Agent[Any]]"
) -> "aio.Agent[Any]": ...


@overload
def load_agent(
    path: str | os.PathLike[str] | None = None, *, into: "type[sync.Agent[Any]]"
) -> "sync.Agent[Any]": ...


def load_agent(
    path: str | os.PathLike[str] | None = None, *, into: Callable[..., Any] = Agent
) -> Any:
    """Build an agent from a configuration file. The agent is not opened.

    This imports the modules that the file names for its tools, policy, hooks and `deps_from`.

    Args:
        path: The file to read. The default is `hercules.toml` in the working folder, or the default
            settings if there is no such file.
        into: The class of the agent: `Agent`, `aio.Agent` or `sync.Agent`.

    Raises:
        ConfigError: The file cannot be read, or is invalid.
    """
    return build_agent(read_configuration(path), joins_fleet=True, into=into)


def build_agent(
    configuration: Configuration,
    ceiling: BoundedExecutionOptions | None = None,
    *,
    store: "Store | None" = None,
    spare_store: "Store | None" = None,
    starts_model: bool = True,
    joins_fleet: bool = False,
    into: Callable[..., Agent[Any]] = Agent,
) -> Agent[Any]:
    """Build the agent that `configuration` describes.

    Args:
        store: Used in place of the configuration's store.
        spare_store: Used if the configuration neither names a store nor needs one.
        starts_model: If false, a local model starts at its first call, and not with the agent.
        joins_fleet: If false, `[temporal]` is ignored and the agent runs its requests itself.
        into: The class to build. `load_agent` may pass `aio.Agent` or `sync.Agent`, which take the
            same arguments, and its overloads give the result the right type.
    """
    table, model = configuration.tables.agent, configuration.tables.model
    policy = _import_function("the policy", table.policy, configuration)
    deps_from = _import_function("deps_from", table.deps_from, configuration)
    hooks = _import_hooks(table.hooks, configuration)
    models = [build_model(each, configuration) for each in (model, *model.fallbacks)]
    first_model, *fallbacks = models if starts_model else map(on_demand, models)
    tools = _build_tools(configuration)
    temporal = configuration.tables.temporal if joins_fleet else None
    if store is None:
        is_needed = temporal is not None or needs_store(configuration, tools)
        store = build_store(configuration) if is_needed else spare_store
    agent = into(
        first_model,
        tools,
        config=AgentConfig(
            **{name: getattr(table, name) for name in AgentConfig.__struct_fields__}
        ),
        instructions=table.instructions,
        skills=[s for folder in table.skills for s in load_skills(configuration.locate(folder))],
        policy=policy,
        fallbacks=fallbacks,
        ceiling=ceiling,
        name=table.name,
        store=store,
        needs_approval=table.needs_approval,
        accounts=configuration.tables.named_accounts(),
        fleet=None if temporal is None else _build_fleet(temporal),
        deps_from=deps_from,
        hooks=hooks,
    )
    # Stored runs record the file's path, so that `resume` can build the same agent again.
    if isinstance(agent, Agent | BridgedAgent):
        inspect_agent(core_of(agent)).notes = notes_of_configuration(configuration.path)
    return agent


def build_model(table: ModelTable, configuration: Configuration) -> Model:
    """Build a model. Each key that the table sets becomes the argument of the same name."""
    api = api_of(table)
    settings = {
        name: value
        for name in ModelTable.__struct_fields__
        if (value := getattr(table, name)) is not None and name != "api"
    }
    if api == "local":
        # A local model always streams. The answer is the same either way, so the key is ignored.
        settings.pop("stream", None)
        if table.name and (path := configuration.locate(table.name)).is_file():
            settings["name"] = str(path)
    elif not table.name:
        raise ConfigError(f'api = "{api}" needs the model\'s name: name in [model], or --model')
    if table.ca_file:
        settings["ca_file"] = str(configuration.locate(table.ca_file))
    if api != "local" and settings.pop("api_key_command", None) is not None:
        if table.api_key_env:
            raise ConfigError(
                f"the model {table.name} takes api_key_env or api_key_command, not both"
            )
        folder = os.path.abspath(configuration.folder)
        settings["api_key"] = KeyCommand(table.api_key_command or "", folder)
    for name in settings.keys() - inspect.signature(_MODEL_CLASSES[api]).parameters.keys():
        raise ConfigError(f'{name} does not apply to api = "{api}"')
    if table.headers:
        try:
            settings["headers"] = expand_headers(table.headers, configuration.folder)
        except ConfigError as error:
            raise ConfigError(f"the model {table.name}: {error}") from None
    model: Model = _MODEL_CLASSES[api](**settings)
    return model


def api_of(table: ModelTable) -> str:
    """Return the table's `api`, which defaults to "openai" with a `base_url`, or else "local"."""
    return table.api or ("openai" if table.base_url else "local")


def default_url(api: str) -> str:
    url: str = _MODEL_CLASSES[api].default_url
    return url


class _OnDemandModel(AsyncExitStack):
    """A local model that starts at its first call, and stops when its agent closes."""

    def __init__(self, model: LocalModel) -> None:
        super().__init__()
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    async def complete(self, request: ModelRequest, /) -> ModelReply:
        await self.enter_async_context(self._model)
        return await self._model.complete(request)

    async def count_tokens(self, request: ModelRequest, /) -> int | None:
        await self.enter_async_context(self._model)
        return await self._model.count_tokens(request)


def on_demand(model: Model) -> Model:
    """Delay the start of a local model until its first call.

    Use this only for a model that is unlikely to be called, since starting it then counts against
    the request's timeout.
    """
    return _OnDemandModel(model) if isinstance(model, LocalModel) else model


def _build_tools(configuration: Configuration) -> list[Tool | Toolset | Callable[..., Any]]:
    agent = configuration.tables.agent
    root = configuration.locate(agent.root)
    makers: dict[str, Callable[[], Tool]] = {
        "calculator": lambda: built_in.calculator,
        "read_file": lambda: built_in.file_tools(root, allow=agent.files_allow)[0],
        "list_files": lambda: built_in.file_tools(root)[1],
        "delegate": lambda: built_in.delegate,
        "ask_user": lambda: built_in.ask_user,
        "read_output": lambda: built_in.read_output,
        "run_script": lambda: built_in.run_script,
        "shell": lambda: built_in.shell_tool(cwd=root, pass_env=agent.shell_pass_env),
    }
    tools: list[Any] = []
    for name in dict.fromkeys(name.strip() for name in agent.tools):
        if configuration.tables.workspace and name in (
            "shell",
            "read_file",
            "list_files",
            "read_output",
        ):
            # The workspace has these. A second shell would be a way round its sandbox.
            continue
        if name in makers:
            tools.append(makers[name]())
            continue
        if name in ("write_file", "edit_file"):
            raise ConfigError(
                f"{name} comes with a workspace, and is not named as a tool: give --workspace "
                "FOLDER, or [workspace] in the configuration"
            )
        if ":" not in name:
            raise ConfigError(
                f"unknown tool {name[:80]!r}{suggest(name, makers)} (your own is module:attribute)"
            )
        found = import_object(name, configuration)
        for item in found if isinstance(found, list | tuple) else (found,):
            if not (isinstance(item, Tool | Toolset | Agent | BridgedAgent) or callable(item)):
                raise ConfigError(f"{name} is a {type(item).__name__}, not a tool or a function")
            tools.append(item.as_tool() if isinstance(item, Agent | BridgedAgent) else item)
    servers = build_mcp_servers(configuration)
    return [*tools, *_build_workspace(configuration, servers), *servers]


def _build_workspace(configuration: Configuration, servers: list[MCPServer]) -> list[Toolset]:
    agent, table = configuration.tables.agent, configuration.tables.workspace
    if table is None:
        return []
    own = [*configuration.mcp_files(), *map(configuration.locate, agent.skills)]
    own += [configuration.path.absolute()] if configuration.path else []
    # The scripts that start an MCP server, or that print a key, run outside the sandbox.
    models = configuration.tables.model, *configuration.tables.model.fallbacks
    commands = (it.api_key_command or () for it in models)
    words = (word for it in commands for word in (it.split() if isinstance(it, str) else it))
    named = [configuration.locate(word.strip("'\"")) for word in words]
    started = {it.name: it.command_and_folder() for it in servers}
    named += (Path(folder, word) for command, folder in started.values() for word in command)
    own += map(_installation_of, filter(os.path.isfile, named))
    own += map(Path, configuration.own_files)
    for name, (command, folder) in started.items():
        is_in = Path(folder).resolve().is_relative_to
        is_open = any(map(is_in, configuration.writable_folders()))
        if command and is_open and not any(is_in(it.resolve()) for it in own):
            # Python, npx and uv all look for code or settings in the working folder.
            raise ConfigError(
                f"the MCP server {name} would start in the workspace, and could run the model's "
                "files outside the sandbox: set its cwd to another folder"
            )
    settings = {name: value for name, value in asdict(table).items() if value is not None}
    settings["root"] = configuration.locate(table.root)
    for name in ("read", "write"):
        settings[name] = list(map(configuration.locate, settings[name]))
    settings["pass_env"] += agent.shell_pass_env
    return [built_in.Workspace(**settings, allow=agent.files_allow, protect=own)]


def _installation_of(program: Path) -> Path:
    """The virtual environment or the `node_modules` that has a program, or else the program.

    A Python script imports from its own folder, so that is returned for one.
    """
    around = (
        it for it in program.parents if it.name == "node_modules" or (it / "pyvenv.cfg").exists()
    )
    return next(around, program.parent if program.suffix == ".py" else program)


def _import_function(what: str, reference: str | None, configuration: Configuration) -> Any:
    if not reference:
        return None
    if not callable(found := import_object(reference, configuration)):
        raise ConfigError(f"{what} {reference} is not a function")
    return found


def _import_hooks(reference: str | None, configuration: Configuration) -> Hooks | None:
    if not reference:
        return None
    if not isinstance(found := import_object(reference, configuration), Hooks):
        raise ConfigError(
            f"hooks: {reference} is a {type(found).__name__}, and must be a Hooks, "
            "such as Hooks(on_input=function)"
        )
    return found


def import_object(reference: str, configuration: Configuration) -> Any:
    """Import the object that `module:attribute` names, looking in the file's folder."""
    folder, writable = configuration.folder, configuration.writable_folders()
    module_name, _, attribute = reference.partition(":")
    module_name = module_name.removesuffix(".py").removeprefix("./").replace("/", ".")
    if not module_name or not attribute:
        raise ConfigError(f"{reference!r} must have the form module:attribute")
    if str(folder) not in sys.path and not any(map(folder.resolve().is_relative_to, writable)):
        sys.path.insert(0, str(folder))
    found: Any
    try:
        if writable:
            from ..tools._workspace.imports import import_named

            found = import_named(module_name, folder.resolve(), writable)
        else:
            found = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        # No traceback is shown, so the message names the line of the user's module that failed.
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename).is_relative_to(folder)]
        own = [frame for frame in own if frame.name == "<module>"]
        where = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
        cause = f"{type(error).__name__}: {error}{where}"
        raise ConfigError(f"cannot import {reference} from {folder}: {cause}") from None
    # A module that is already imported, such as `json`, hides a user's file of the same name.
    own_file = folder / f"{module_name}.py"
    if own_file.is_file() and not own_file.samefile(getattr(found, "__file__", None) or folder):
        raise ConfigError(f"{reference}: another module is named {module_name}; rename {own_file}")
    for name in attribute.split("."):
        if not hasattr(found, name):
            public = (other for other in dir(found) if not other.startswith("_"))
            raise ConfigError(f"{reference}: there is no {name!r}{suggest(name, public)}")
        found = getattr(found, name)
    return found


def _build_fleet(table: TemporalTable) -> "Fleet":
    from .._fleet.fleet import Fleet

    given = {name: value for name, value in asdict(table).items() if value is not None}
    try:
        key = key_from(None, given.pop("api_key_env", None))
        return Fleet(**given, api_key=key)
    except ConfigError as error:
        raise ConfigError(f"[temporal]: {error}") from None
