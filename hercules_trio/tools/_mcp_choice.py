"""Chooses among a server's tools, by names and globs."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from .._data.errors import ConfigError, suggest


class Choice:
    """One setting's names and globs. `owner` is the server and the setting, for errors."""

    def __init__(self, patterns: Sequence[str], owner: str) -> None:
        if not isinstance(patterns, list | tuple) or not all(isinstance(p, str) for p in patterns):
            raise ConfigError(f'{owner} must be a list of names or globs, as ["git_log", "read_*"]')
        self._patterns = tuple(patterns)
        self._owner = owner

    def among(self, names: Mapping[str, str]) -> set[str]:
        """The keys that match. `names` has the name that the model sees under the server's own.

        Raises `ConfigError` for a pattern that matches nothing, since a slip would otherwise
        leave a dangerous tool in, or a needed one out.
        """
        chosen = set()
        for pattern in self._patterns:
            found = {
                own
                for own, seen in names.items()
                if pattern == own or fnmatchcase(own, pattern) or fnmatchcase(seen, pattern)
            }
            if not found and pattern != "*":
                hint = suggest(pattern, names)
                raise ConfigError(f"{self._owner}: no tool matches {pattern[:80]!r}{hint}")
            chosen |= found
        return chosen
