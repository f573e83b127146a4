"""Finds the tools and the policy that a configuration names."""

import importlib
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import tools as built_in
from .._agent.agent import Agent
from .._data.errors import ConfigError, suggest
from .._doors.door import Door
from .._tool.tool import Tool, Toolset
from ._file import Configuration
from ._mcp_servers import build_mcp_servers


def build_tools(configuration: Configuration) -> list[Tool | Toolset | Callable[..., Any]]:
    agent = configuration.tables.agent
    root = configuration.locate(agent.root)
    makers: dict[str, Callable[[], Tool]] = {
        "calculator": lambda: built_in.calculator,
        "read_file": lambda: built_in.file_tools(root, allow=agent.files_allow)[0],
        "list_files": lambda: built_in.file_tools(root)[1],
        "delegate": lambda: built_in.delegate,
        "shell": lambda: built_in.shell_tool(cwd=root, pass_env=agent.shell_pass_env),
    }
    tools: list[Any] = []
    for name in dict.fromkeys(name.strip() for name in agent.tools):
        if name in makers:
            tools.append(makers[name]())
            continue
        if ":" not in name:
            raise ConfigError(
                f"unknown tool {name[:80]!r}{suggest(name, makers)} (your own is module:attribute)"
            )
        found = import_object(name, configuration.folder)
        for item in found if isinstance(found, list | tuple) else (found,):
            if not (isinstance(item, Tool | Toolset | Agent | Door) or callable(item)):
                raise ConfigError(f"{name} is a {type(item).__name__}, not a tool or a function")
            tools.append(item.as_tool() if isinstance(item, Agent | Door) else item)
    return tools + build_mcp_servers(configuration)


def import_object(reference: str, folder: Path) -> Any:
    """The object that `module:attribute` names, looking in `folder` first."""
    module_name, _, attribute = reference.partition(":")
    module_name = module_name.removesuffix(".py").removeprefix("./").replace("/", ".")
    if not module_name or not attribute:
        raise ConfigError(f"{reference!r} must have the form module:attribute")
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        found: Any = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename).is_relative_to(folder)]
        own = [frame for frame in own if frame.name == "<module>"]
        where = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
        cause = f"{type(error).__name__}: {error}{where}"
        raise ConfigError(f"cannot import {reference} from {folder}: {cause}") from None
    own_file = folder / f"{module_name}.py"
    if own_file.is_file() and not own_file.samefile(getattr(found, "__file__", None) or folder):
        raise ConfigError(f"{reference}: another module is named {module_name}; rename {own_file}")
    for name in attribute.split("."):
        if not hasattr(found, name):
            public = (other for other in dir(found) if not other.startswith("_"))
            raise ConfigError(f"{reference}: there is no {name!r}{suggest(name, public)}")
        found = getattr(found, name)
    return found
