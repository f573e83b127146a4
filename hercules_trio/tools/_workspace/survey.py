"""Walks a workspace's folders, to find what has to be guarded and to tell what has changed."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from ..._file_tools import is_secret_file
from ..._util.errors import ConfigError
from .rules import RESERVED_NAMES

MAX_ENTRIES = 1_000_000
# Each of these takes a mount, and each mount slows every command.
MAX_GUARDED = 500

# Tools fill these for themselves. Nobody wants to hear of them, and they hold no secrets.
_CACHES = {"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis"}
# Installed packages have public certificates and test keys, which they need.
_PACKAGES = {"node_modules", "site-packages", "dist-packages"}

Change = Literal["added", "changed", "deleted"]
# For each path, whatever of its status changes when it is written.
Snapshot = dict[str, tuple[int, ...]]


class GuardedPaths(NamedTuple):
    secrets: list[Path]
    # Whatever has one of `RESERVED_NAMES`.
    reserved: list[Path]
    # The folders that we may not look into. A command could give itself the right to.
    closed: list[Path]


def find_guarded(folder: Path, allow: Sequence[str]) -> GuardedPaths:
    """Find the secret files and the reserved names."""
    found, start = GuardedPaths([], [], []), len(f"{folder}".rstrip("/"))

    def enters(entry: os.DirEntry[str]) -> bool:
        return entry.name not in _PACKAGES and entry.name not in RESERVED_NAMES

    if folder.is_dir() and not os.access(folder, os.R_OK | os.X_OK):
        raise ConfigError(f"you may not list the folder {folder}")
    for entry in _walk(folder, enters):
        if _is_folder(entry) and not os.access(entry, os.R_OK | os.X_OK):
            found.closed.append(Path(entry.path))
        if entry.name in RESERVED_NAMES:
            found.reserved.append(Path(entry.path))
        elif is_secret_file(entry.path[start:], allow) and not _is_folder(entry):
            found.secrets.append(Path(entry.path))
    if sum(map(len, found)) > MAX_GUARDED:
        raise ConfigError(
            f"{folder} has more than {MAX_GUARDED} secret files and repositories, such as "
            f"{max(found, key=len)[-1]}: name the harmless files in files_allow"
        )
    return found


def snapshot(root: Path) -> Snapshot:
    """A repository that has been made in a subfolder is noted as one entry."""
    found, start = Snapshot(), len(f"{root}/")
    for entry in _walk(root, lambda entry: entry.name not in RESERVED_NAMES):
        path = entry.path[start:]
        if not _is_folder(entry):
            with suppress(OSError):
                it = entry.stat(follow_symlinks=False)
                # A command can set the time of modification back, but not the time of change.
                found[path] = it.st_ino, it.st_size, it.st_mode, it.st_ctime_ns
        elif entry.name in RESERVED_NAMES and "/" in path:
            found[path] = ()
    return found


def changes(before: Snapshot, after: Snapshot) -> dict[str, Change]:
    return {
        path: "added" if path not in before else "deleted" if path not in after else "changed"
        for path in sorted({path for path, _ in before.items() ^ after.items()})
    }


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return entry.is_dir(follow_symlinks=False)


def _walk(root: Path, enters: Callable[[os.DirEntry[str]], bool]) -> Iterator[os.DirEntry[str]]:
    """Follow no link. A folder that we cannot list is yielded, but has no entries."""
    folders, count = [str(root)], 0
    while folders:
        with suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                if (count := count + 1) > MAX_ENTRIES:
                    raise ConfigError(
                        f"{root} has more than {MAX_ENTRIES:,} files: name a subfolder"
                    )
                if entry.name not in _CACHES:
                    yield entry
                    if _is_folder(entry) and enters(entry):
                        folders.append(entry.path)
