"""Finds and reads `hercules.toml`."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import msgspec
import tomli

from .._data.errors import ConfigError
from .._data.user_files import read_text
from ._keys import check_keys
from ._sections import ConfigFile

DEFAULT_NAME = "hercules.toml"
MAX_BYTES = 2**20


class Configuration(NamedTuple):
    tables: ConfigFile
    # Where paths and tool modules are found from.
    folder: Path
    path: Path | None = None
    # The keys that the file sets under [agent].
    agent_keys: frozenset[str] = frozenset()
    # Other clients' files of MCP servers that flags add.
    more_mcp_files: tuple[str, ...] = ()

    def mcp_files(self) -> list[Path]:
        own = self.tables.agent.mcp_config
        return [self.locate(it) for it in (*([] if own is None else [own]), *self.more_mcp_files)]

    def locate(self, path: str) -> Path:
        return self.folder / os.path.expanduser(path)


def read_configuration(given: str | os.PathLike[str] | None = None) -> Configuration:
    """The file given, else `hercules.toml` in the working folder, else the defaults."""
    path = Path(DEFAULT_NAME if given is None else given)
    if given is None and not os.path.lexists(path):
        return Configuration(ConfigFile(), Path.cwd())
    text = read_text(path, MAX_BYTES)
    try:
        document = tomli.loads(text)
        check_keys(document)
        tables = msgspec.convert(document, ConfigFile)
    except tomli.TOMLDecodeError as error:
        line = text.split("\n")[error.lineno - 1]
        raise ConfigError(f"{path}: line {error.lineno}: {error.msg}{advice_on(line)}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: {str(error).replace('`$.', '`')}") from None
    return Configuration(tables, path.absolute().parent, path, frozenset(document.get("agent", ())))


def advice_on(line: str, backslashes: str = "put a path with backslashes in single quotes") -> str:
    """The line itself is never shown, since it may hold a key."""
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return "; use straight quotes"
    if re.search("[\u00a0\u200b\u3000]", line):
        return "; the line has a special space character"
    if "\\" in line:
        return f"; {backslashes}"
    return ""
