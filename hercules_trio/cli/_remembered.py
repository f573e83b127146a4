"""Saves the flags that describe the agent with a run, so that `resume` builds the same one.

A forgotten `--root` would otherwise run an approved command in another folder, and a forgotten
`--base-url` would hand the run to the local model.
"""

import argparse
import os
from typing import Any

from .._data.errors import ConfigError
from .._data.secrets import MASK, redact
from .._data.text import encodable
from .._data.web import SECRET_NAME
from ..config._file import DEFAULT_NAME
from ._console import say

_MODEL_FLAGS = ("api", "model", "base_url", "api_key_env", "tool_calls", "stream", "context_tokens")
_OTHER_FLAGS = ("config", "mcp_config", "root", "instructions")


def holds_a_secret(url: str) -> bool:
    return "@" in url or bool(SECRET_NAME.search(url.partition("?")[2])) or redact(url) != url


def to_remember(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(arguments, name) for name in (*_MODEL_FLAGS, *_OTHER_FLAGS, "tool")}
    flags = {name: value for name, value in given.items() if value not in (None, [])}
    for name in ("config", "mcp_config", "root", "model"):
        if name in flags and (name != "model" or os.path.isfile(flags[name])):
            flags[name] = os.path.abspath(flags[name])
    if holds_a_secret(flags.get("base_url", "")):
        flags["base_url"] = MASK
    notes = flags | {"folder": arguments.began_in or os.getcwd()}
    # A name that is no Unicode cannot be saved, and the run must not fail for it.
    return {name: value for name, value in notes.items() if _is_unicode(value)}


def with_remembered(
    arguments: argparse.Namespace, notes: dict[str, Any] | None
) -> argparse.Namespace:
    """A copy of `arguments`, in which each flag that was not given is as the run had it."""
    notes, flags = dict(notes or {}), dict(vars(arguments))
    if arguments.api is not None and arguments.api != notes.get("api", arguments.api):
        notes = {name: value for name, value in notes.items() if name not in _MODEL_FLAGS}
    elif arguments.base_url not in (None, notes.get("base_url")) and notes.get("base_url") != MASK:
        # The key was for the other server.
        notes.pop("api_key_env", None)
    for name in (*_MODEL_FLAGS, *_OTHER_FLAGS):
        if flags[name] is None:
            flags[name] = notes.get(name)
    flags["began_in"] = notes.get("folder")
    flags["tool"] = list(dict.fromkeys([*notes.get("tool", ()), *arguments.tool]))
    if flags["base_url"] == MASK:
        raise ConfigError("the run's --base-url held a secret, so it was not saved: give it again")
    if (folder := notes.get("folder")) and not (flags["config"] or os.path.exists(DEFAULT_NAME)):
        # The run's working folder gave it its configuration, or else the root of its tools.
        if os.path.exists(path := os.path.join(folder, DEFAULT_NAME)):
            flags["config"] = path
        elif flags["root"] is None and os.path.isdir(folder):
            flags["root"] = folder
    return argparse.Namespace(**flags)


def note_ignored_by_the_fleet(arguments: argparse.Namespace, notes: dict[str, Any] | None) -> None:
    """A worker is held to the flags that a run began with, and never hears of later ones."""
    for name, value in to_remember(arguments).items():
        if name not in ("config", "folder") and value != (notes or {}).get(name):
            flag = f"--{name.replace('_', '-')}"
            say(f"note: {flag} does not reach the fleet: the run gets its worker's model and tools")


def _is_unicode(value: object) -> bool:
    texts = value if isinstance(value, list) else [value]
    return all(encodable(text) == text for text in texts if isinstance(text, str))
