"""Decides whether a configuration needs a store, and works out the store's URL.

`build_agent` and the commands call this on every start, so only `build_store` imports `Store`.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from .._store.postgres_url import conceal, is_postgres
from .._tool.function import returns_wait
from .._tool.tool import SubAgentTool, Tool, Toolset
from .._util.errors import ConfigError
from ._file import Configuration

if TYPE_CHECKING:
    from .._store.store import Store

DEFAULT_STORE = Path(".hercules", "runs.db")


def needs_store(configuration: Configuration, tools: Iterable[object]) -> bool:
    """Whether a store is configured, or is implied by accounts or by tools that can pause.

    A policy does not imply a store. Most policies never pause, and their users have not asked for
    prompts to be saved.
    """
    tables = configuration.tables
    is_configured = tables.store or tables.accounts or tables.agent.needs_approval
    return bool(is_configured) or any(map(_may_pause, tools))


def _may_pause(tool: object) -> bool:
    """Whether a tool needs approval or returns `Wait`, or is a sub-agent with a tool that does."""
    if isinstance(tool, SubAgentTool) and (agent := tool.sub_agent()) and agent.may_need_approval():
        return True
    if isinstance(tool, Tool):
        return tool.needs_approval or tool.waits
    return tool.needs_approval if isinstance(tool, Toolset) else returns_wait(tool)


def build_store(configuration: Configuration) -> "Store":
    """Build the configured or default store. Nothing is created on disk until it is opened."""
    from .._store.store import Store
    from ._default_store import DefaultStore

    url = store_url(configuration)
    return DefaultStore(Path(url)) if url == str(default_store_path(configuration)) else Store(url)


def store_url(configuration: Configuration) -> str:
    """Return the path or URL of the configured store, or else of the default store."""
    if (table := configuration.tables.store) is None:
        return str(default_store_path(configuration))
    url = _url_from_environment(table.url_env or "") if table.url is None else table.url
    if is_postgres(url):
        # This registers the password, so that it is masked wherever it appears.
        conceal(url, table.url_env)
    return resolve_store_url(url, configuration.folder)


def without_password(url: str) -> str:
    return conceal(url) if is_postgres(url) else url


def is_store_missing(configuration: Configuration) -> bool:
    """Whether the store is a file that does not exist, which opening it would create."""
    url = store_url(configuration)
    return os.path.isabs(url) and not os.path.exists(url)


def default_store_path(configuration: Configuration) -> Path:
    return configuration.folder / DEFAULT_STORE


def resolve_store_url(url: str, folder: Path) -> str:
    """Resolve a path against `folder`. Anything else is returned as is, for `Store` to validate."""
    is_path = url.strip() and url != ":memory:" and "://" not in url and not is_postgres(url)
    return str(folder / os.path.expanduser(url)) if is_path else url


def _url_from_environment(name: str) -> str:
    # An invalid name is not quoted, because it may be the URL itself, with a password in it.
    if not re.fullmatch(r"\w{1,200}", name):
        raise ConfigError("url_env in [store] must be the name of an environment variable")
    if not (value := os.environ.get(name, "").strip()):
        raise ConfigError(f"[store] needs the environment variable {name}")
    return value
