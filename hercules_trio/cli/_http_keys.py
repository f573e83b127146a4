"""Reads the keys of `[http.keys]` from the environment, for `serve --http` and for `check`."""

import hashlib
import importlib.util

from .._agent.runtime import AgentInspection
from .._util.errors import ConfigError, install_advice
from .._util.secrets import redact
from ..config._file import HTTPTable
from ..models._settings import key_from
from ._console import say

NEEDS_THE_EXTRA = f"needs the extra `http`: {install_advice('http')}"


def has_http_extra() -> bool:
    return all(
        map(importlib.util.find_spec, ("anyio", "jinja2", "starlette", "uvicorn", "httptools"))
    )


def digest_of_key(key: str) -> bytes:
    """Keys are looked up by their digests, so the time of a comparison says nothing about them."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


def keys_by_name(table: HTTPTable) -> dict[str, str]:
    names: dict[str, str] = {}
    for name, given in table.keys.items():
        where = f"[http.keys.{name[:80]}]"
        try:
            key = key_from(None, given.key_env) or ""
        except ConfigError as error:
            raise ConfigError(f"{where}: {str(error).replace('api_key_env', 'key_env')}") from None
        if (other := names.setdefault(key, name)) != name:
            raise ConfigError(f"{where} has the same key as [http.keys.{other[:80]}]")
        if redact(key) == key:
            say(
                f"warning: the key of {where} is easy to guess, and too plain to be masked: "
                "make one with `openssl rand -hex 24`"
            )
    return {name: key for key, name in names.items()}


def require_prices_for_caps(table: HTTPTable, inspection: AgentInspection) -> None:
    if any(key.max_cost_usd is not None for key in table.keys.values()):
        inspection.require_prices()
