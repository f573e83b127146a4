"""Saves a run's flags and working folder with it, so that `resume` builds the same agent.

An approved `rm data.txt` would otherwise run in whichever folder the approver is in, and a
forgotten `--base-url` would send the run to the local model.

The values are kept in the request's `notes`, so their keys are a stored format. This module returns
to the original folder before the agent is built. If a run is resumed somewhere else anyway,
`_run/relocation.py` notices that from the `folder` and `config` keys, and approval is asked again.
"""

import argparse
import os
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any

from .._run.relocation import PROGRAM_FOLDER
from .._run.state import Request
from .._types.limits import settings_of
from .._util.errors import ConfigError
from .._util.secrets import MASK, redact
from .._util.text import encodable
from .._util.web import SECRET_NAME
from ..config._build import api_of
from ..config._file import DEFAULT_NAME, Configuration, has_configuration
from ..config._store import default_store_path, resolve_store_url, store_url
from ._console import say
from ._flags import flag_for, options_from, store_configuration_from

_MODEL_FLAGS = ("api", "model", "base_url", "api_key_env", "tool_calls", "stream", "context_tokens")
_OTHER_FLAGS = ("config", "root", "instructions", "workspace")
# These are saved only if they are set.
_SWITCHES = ("no_config", "no_sandbox")


def notes_to_save(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the notes to store with each run that this command starts."""
    given = _with_absolute_paths(arguments)
    names = (*_MODEL_FLAGS, *_OTHER_FLAGS, "tool", "mcp_config")
    flags = {name: given[name] for name in names if given[name] not in (None, [])}
    flags |= {name: True for name in _SWITCHES if given[name]}
    if url_has_secret(flags.get("base_url", "")):
        flags["base_url"] = MASK
    notes = flags | {"folder": os.getcwd(), "limits": settings_of(options_from(arguments))}
    # A path that is not valid Unicode cannot be stored. Leave it out, so that the run can start.
    return {name: value for name, value in notes.items() if _is_unicode(value)}


@contextmanager
def restore_flags(
    arguments: argparse.Namespace, notes: dict[str, Any] | None, *, may_act: bool
) -> Iterator[argparse.Namespace]:
    """Change to the run's folder, and yield `arguments` with the saved flags filled in.

    A flag that is given now wins over the saved one. `may_act` means that the run is not finished,
    so its tools may still be called and it must not be resumed in another project.
    """
    notes = dict(notes or {})
    if arguments.workspace is not None and notes:
        if may_act:
            _check_needs_no_saved_flags(notes, arguments)
        # A stranger's repository may come with a store, whose saved flags would load any code.
        notes = {}
    flags, folder = _with_absolute_paths(arguments), _folder_of(notes)
    if may_act and folder is not None:
        _check_same_project(arguments, notes, folder)
    if arguments.api is not None and arguments.api != notes.get("api", arguments.api):
        notes = {name: value for name, value in notes.items() if name not in _MODEL_FLAGS}
    elif arguments.base_url not in (None, notes.get("base_url")) and notes.get("base_url") != MASK:
        # The saved key belongs to the server that `--base-url` has just replaced.
        notes.pop("api_key_env", None)
    for name in (*_MODEL_FLAGS, *_OTHER_FLAGS):
        if flags[name] is None:
            flags[name] = notes.get(name)
    if notes.get("no_sandbox") and not flags["no_sandbox"]:
        flags["no_sandbox"] = True
        say("note: the run began with --no-sandbox, so its commands have no sandbox")
    flags["no_config"] |= bool(notes.get("no_config")) and arguments.config is None
    if arguments.no_config:
        flags["config"] = None
    for name, value in notes.get("limits", {}).items():
        if flags[name] is None:
            flags[name] = value
    flags["tool"] = list(dict.fromkeys([*notes.get("tool", ()), *arguments.tool]))
    # If a saved file is missing and `--mcp-config` is given, assume that the file has moved.
    earlier = [it for it in mcp_files_in(notes) if os.path.exists(it) or not arguments.mcp_config]
    flags["mcp_config"] = [*earlier, *flags["mcp_config"]]
    if flags["base_url"] == MASK:
        raise ConfigError("the run's --base-url held a secret, so it was not saved: give it again")
    if folder is None or not os.path.isdir(folder) or os.path.samefile(folder, "."):
        yield argparse.Namespace(**flags)
        return
    if may_act:
        say(f"note: it goes on in {folder}, where it began")
    if getattr(arguments, "save", None):
        # The caller reports with the original arguments, so this path has to survive the `chdir`.
        arguments.save = flags["save"]
    with chdir(folder):
        yield argparse.Namespace(**flags)


def _check_needs_no_saved_flags(notes: dict[str, Any], arguments: argparse.Namespace) -> None:
    """With `--workspace`, only the flags that are given count."""
    began_in = notes.get("workspace", arguments.workspace)
    if os.path.realpath(began_in) != os.path.realpath(arguments.workspace):
        raise ConfigError(f"the run began with another --workspace, {began_in}")
    if notes.get("config") and not (arguments.config or arguments.no_config):
        raise ConfigError(
            f"the run began with --config {notes['config']}, whose policy and hooks would be left "
            "out: if you trust that file, give it again, or else --no-config"
        )


def _folder_of(notes: dict[str, Any]) -> str | None:
    """Return the folder to resume in, if one was saved.

    If a program built the agent in code, its folder counts only if it has a configuration file.
    """
    program_folder = notes.get(PROGRAM_FOLDER)
    is_configured = program_folder and has_configuration(Path(program_folder))
    found: str | None = program_folder if is_configured else notes.get("folder")
    return found


def _check_same_project(arguments: argparse.Namespace, notes: dict[str, Any], folder: str) -> None:
    """Refuse to run one project's calls with another project's tools. They may share a store."""
    own, given = notes.get("config") or os.path.join(folder, DEFAULT_NAME), arguments.config
    if os.path.isfile(own):
        beside = (os.path.dirname(os.path.realpath(path)) for path in (own, given or own))
        if len(set(beside)) > 1:
            raise ConfigError(
                f"the run began with {own}, and {given} is another folder's: leave out --config"
            )
    elif not (os.path.isdir(folder) or given or arguments.root):
        here = store_configuration_from(arguments)
        # If the run is in this folder's default store, then the project was moved here. In a fleet,
        # the tools run on the workers, so the local folder does not matter.
        if not (here.tables.temporal or store_url(here) == str(default_store_path(here))):
            raise ConfigError(
                f"the run began in {folder}, which is not here: to go on with it in another "
                "place, name that with --config or --root"
            )


def note_flags_the_fleet_ignores(
    arguments: argparse.Namespace, notes: dict[str, Any] | None
) -> None:
    """Point out changed flags. A worker checks only the flags that the run was started with."""
    saved = (notes or {}) | {"mcp_config": mcp_files_in(notes or {})}
    for name, value in notes_to_save(arguments).items():
        if name not in ("config", "folder", "limits") and value != saved.get(name):
            flag = flag_for(name)
            say(f"note: {flag} does not reach the fleet: the run gets its worker's model and tools")


def check_same_flags(configuration: Configuration, whose: str, request: Request) -> None:
    """Refuse a run that was started with flags for a model or tools that this command lacks."""
    agent, model = configuration.tables.agent, configuration.tables.model
    asked, workspace = request.notes or {}, configuration.tables.workspace
    own = {
        "api": api_of(model),
        "model": model.name,
        "base_url": model.base_url,
        "instructions": agent.instructions,
        "root": os.path.abspath(configuration.locate(agent.root)),
        "workspace": workspace and os.path.abspath(configuration.locate(workspace.root)),
    }
    differing = [name for name, value in own.items() if asked.get(name, value) not in (value, MASK)]
    differing += ["tool"] if set(asked.get("tool", ())) - set(agent.tools) else []
    own_files = map(os.path.abspath, configuration.mcp_files())
    differing += ["mcp_config"] if set(mcp_files_in(asked)).difference(own_files) else []
    if differing:
        flag = flag_for(differing[0])
        raise ConfigError(f"{whose} has another agent: the run was begun with another {flag}")


def check_saved_flags(own: dict[str, Any], request: Request) -> None:
    """Refuse a run for which `resume` would build another agent than the one that has `own` notes.

    More tools do no harm. Any other flag matters whichever of the two has it.
    """
    saved = request.notes or {}
    compared = ("api", "model", "base_url", "root", "instructions", "workspace", *_SWITCHES)
    differing = [name for name in compared if saved.get(name) != own.get(name)]
    differing += ["tool"] if set(saved.get("tool", ())).difference(own.get("tool", ())) else []
    differing += ["mcp_config"] if set(mcp_files_in(saved)).difference(mcp_files_in(own)) else []
    if differing:
        raise ConfigError(f"the run and the server do not have the same {flag_for(differing[0])}")


def mcp_files_in(notes: dict[str, Any]) -> list[str]:
    """Return the saved `--mcp-config` files. Older stores have one path instead of a list."""
    found = notes.get("mcp_config", [])
    return [found] if isinstance(found, str) else list(found)


def url_has_secret(url: str) -> bool:
    return "@" in url or bool(SECRET_NAME.search(url.partition("?")[2])) or redact(url) != url


def _with_absolute_paths(arguments: argparse.Namespace) -> dict[str, Any]:
    flags = vars(arguments).copy()
    flags["mcp_config"] = list(map(os.path.abspath, arguments.mcp_config))
    for name in ("config", "root", "workspace", "save", "model"):
        if flags.get(name) and (name != "model" or os.path.isfile(flags[name])):
            flags[name] = os.path.abspath(flags[name])
    if arguments.store:
        flags["store"] = resolve_store_url(arguments.store, Path.cwd())
    return flags


def _is_unicode(value: object) -> bool:
    texts = value if isinstance(value, list) else [value]
    return all(encodable(text) == text for text in texts if isinstance(text, str))
