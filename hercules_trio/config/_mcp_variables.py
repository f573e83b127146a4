"""Fills in the `${…}` of an `mcpServers` file."""

import os
import re
from pathlib import Path

from .._data.errors import ConfigError
from .._data.secrets import remember
from .._data.web import is_secret_setting

_REFERENCE = re.compile(r"\$\{((?:[^{}]|\{[^{}]*+\})*+)\}")
_VARIABLE = re.compile(r"(?:env:)?(\w+)(?::-(.*))?", re.ASCII | re.DOTALL)


def expanded(text: str, workspace: Path) -> str:
    """What a variable holds is never expanded again."""
    editors = {
        "workspaceFolder": str(workspace),
        "workspaceRoot": str(workspace),
        "workspaceFolderBasename": workspace.name,
        "userHome": os.path.expanduser("~"),
        "pathSeparator": os.sep,
        "/": os.sep,
    }
    return _REFERENCE.sub(
        lambda found: editors.get(found[1]) or _from_environment(found[1], workspace), text
    )


def _from_environment(reference: str, workspace: Path) -> str:
    if not (found := _VARIABLE.fullmatch(reference)):
        raise ConfigError(
            f"only its editor can fill in ${{{reference[:80]}}}; "
            "write ${env:NAME} there, and set that environment variable"
        )
    name, default = found.groups()
    value = os.environ.get(name)
    if not value and default is not None:
        return expanded(default, workspace)
    if value is None:
        raise ConfigError(f"the environment variable {name} is not set")
    if is_secret_setting(name, value):
        remember(value)
    return value
