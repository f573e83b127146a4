"""Walks a workspace's folders, to find what has to be guarded and to tell what has changed."""

import os
import re
from collections.abc import Container, Iterator, Sequence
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
_IN_CACHE = re.compile("|".join(re.escape(f"/{it}/") for it in _CACHES))
_IN_PACKAGES = re.compile("/(?:node_modules|site-packages|dist-packages)(/.*)", re.DOTALL)
_CODE = re.compile(r"\.(py[ic]?|so|[cm]?[jt]sx?|map)$|/(package\.json|py\.typed)$")
_KEY_OF_A_TEST = re.compile(r"/(tests?|fixtures)/.*\.(pem|key|p12|pfx)$")
_MAX_CERTIFICATE_BYTES = 2**21

Change = Literal["added", "changed", "deleted"]
# For each path, whatever of its status changes when it is written.
Snapshot = dict[str, tuple[int, ...]]


class GuardedPaths(NamedTuple):
    secrets: list[Path]
    # Whatever has one of `RESERVED_NAMES`.
    reserved: list[Path]
    # The folders that we may not look into. A command could give itself the right to.
    closed: list[Path]
    # The files that have more than one name, if those were looked for.
    linked: dict[str, os.stat_result]


def find_guarded(folder: Path, allow: Sequence[str], *, finds_links: bool) -> GuardedPaths:
    """Find the secret files and the reserved names, and with `finds_links` the hard links."""
    found, start = GuardedPaths([], [], [], {}), len(f"{folder}".rstrip("/"))
    if folder.is_dir() and not os.access(folder, os.R_OK | os.X_OK):
        raise ConfigError(f"you may not list the folder {folder}")
    for entry in _walk(folder):
        if _is_folder(entry) and not os.access(entry, os.R_OK | os.X_OK):
            found.closed.append(Path(entry.path))
        path, inside = entry.path, entry.path[start:]
        if entry.name in RESERVED_NAMES:
            found.reserved.append(Path(path))
        elif is_secret_file(inside, allow) and not (
            _is_folder(entry) or _is_harmless(path, inside)
        ):
            found.secrets.append(Path(path))
        if finds_links and entry.is_file(follow_symlinks=False):
            with suppress(OSError):
                if (status := entry.stat(follow_symlinks=False)).st_nlink > 1:
                    found.linked[path] = status
    guarded = found.secrets, found.reserved, found.closed
    if sum(map(len, guarded)) > MAX_GUARDED:
        raise ConfigError(
            f"{folder} has more than {MAX_GUARDED} secret files and repositories, such as "
            f"{max(guarded, key=len)[-1]}: name the harmless files in files_allow"
        )
    return found


def _is_harmless(path: str, inside: str) -> bool:
    """Whether a file with a secret's name is a cache, or is of a kind that packages publish.

    Packages have code in folders named `secrets`, keys for their tests, and certificates.
    """
    if _IN_CACHE.search(inside):
        return True
    if (package := _IN_PACKAGES.search(inside)) is None:
        return False
    is_code = _CODE.search(inside) and not is_secret_file(f"/{os.path.basename(path)}")
    return bool(is_code or _KEY_OF_A_TEST.search(package[1])) or _is_certificate(path)


def _is_certificate(path: str) -> bool:
    if not (path.endswith(".pem") and os.path.isfile(path)):
        return False
    with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as file:
        data = file.read(_MAX_CERTIFICATE_BYTES) or b""
        return len(data) < _MAX_CERTIFICATE_BYTES and not re.search(b"PRIVATE KEY|\\0", data)
    return False


def snapshot(root: Path) -> Snapshot:
    """A repository that has been made in a subfolder is noted as one entry."""
    found, start = Snapshot(), len(f"{root}/")
    for entry in _walk(root, skipped=_CACHES):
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


def _walk(root: Path, skipped: Container[str] = ()) -> Iterator[os.DirEntry[str]]:
    """Follow no link. A folder that is reserved, or that we cannot list, has no entries."""
    folders, count = [str(root)], 0
    while folders:
        with suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                if (count := count + 1) > MAX_ENTRIES:
                    raise ConfigError(
                        f"{root} has more than {MAX_ENTRIES:,} files: name a subfolder"
                    )
                if entry.name not in skipped:
                    yield entry
                    if _is_folder(entry) and entry.name not in RESERVED_NAMES:
                        folders.append(entry.path)
