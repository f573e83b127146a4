"""Says what a workspace's tools may do with each path. Every path here has its links resolved."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, field

from ..._file_tools import is_secret_file
from ..._util.errors import ConfigError

# Whoever can write one of these can have code run outside the sandbox: as a git hook, as a tool of
# the next command, or through the flags that are saved with a run.
RESERVED_NAMES = (".git", "hercules.toml", ".hercules")
TMP = Path("/tmp")
_MOST_LINKS = 40


class Mount(NamedTuple):
    """A file or a folder of this machine, and the path at which commands see it."""

    source: Path
    target: Path
    is_writable: bool = False


class Rules(Struct, kw_only=True):
    root: Path
    # The root, and the other folders that may be changed.
    writable: list[Path]
    # The folders that the user has named to be read.
    readable: list[Path]
    # The system's folders, and what programs need.
    programs: list[Mount]
    # The folder that commands see as /tmp.
    temporary: Path
    # The home folder of commands, by the path that they use.
    home: Path
    # Globs for the secret files that may be used anyway.
    allow: Sequence[str]
    # These are read-only or hidden, even inside a folder that may be changed.
    protected: set[Path] = field(default_factory=set)
    hidden: set[Path] = field(default_factory=set)
    # Git's configuration files, each with its copy that has no credentials.
    replaced: dict[Path, Path] = field(default_factory=dict)

    def mounts(self) -> list[Mount]:
        """All that can be seen. A mount comes before those inside it, which override it."""
        # What is inside a writable folder is there already, and its links could be redirected.
        readable = [*self.programs, *(Mount(it, it) for it in self.readable)]
        found = [it for it in readable if not is_within(it.target, self.writable)]
        found += (Mount(it, it, is_writable=True) for it in self.writable)
        return sorted(dict.fromkeys(found), key=lambda it: len(it.target.parts))

    def on_host(self, path: str) -> Path:
        """Where a path of a command's is on this machine. Its links have not been followed."""
        wanted = self.home / path[2:] if path.partition("/")[0] == "~" else self.root / path
        plain = Path(os.path.normpath(wanted))
        is_shared = (it.target.parts[:3] == plain.parts[:3] for it in self.mounts())
        if plain.is_relative_to(TMP) and not any(is_shared):
            return self.temporary / plain.relative_to(TMP)
        return wanted

    def mount_of(self, real: Path) -> Mount | None:
        """The innermost mount that has a real path."""
        mounts = [*self.mounts(), Mount(self.temporary, TMP, is_writable=True)]
        having = (it for it in mounts if real.is_relative_to(it.source))
        return max(having, key=lambda it: len(it.source.parts), default=None)

    def is_secret(self, path: Path) -> bool:
        """Only the part of a path inside its folder counts, so a root may be named `secrets`."""
        if is_within(path, self.hidden) or path in self.replaced:
            return True
        folders = (it for it in (*self.writable, *self.readable) if path.is_relative_to(it))
        folder = next(folders, None)
        return folder is not None and is_secret_file(f"/{path.relative_to(folder)}", self.allow)

    def is_protected(self, real: Path, mount: Mount) -> bool:
        names = real.relative_to(mount.source).parts if mount.source != self.temporary else ()
        return is_within(real, self.protected) or any(it.lower() in RESERVED_NAMES for it in names)


def is_within(path: Path, folders: Iterable[Path]) -> bool:
    text = f"{path}/"
    return any(text.startswith(f"{folder}".rstrip("/") + "/") for folder in folders)


def real(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def passes_through(path: Path, folders: Sequence[Path]) -> bool:
    """Whether any step on the way to a path, with its links followed, is in one of the folders.

    Whoever may write there decides where such a path leads.
    """
    at, parts, links = Path("/"), list(reversed(path.parts[1:])), 0
    while parts and links < _MOST_LINKS:
        at = at.parent if (part := parts.pop()) == ".." else at / part
        if is_within(at, folders):
            return True
        if os.path.islink(at):
            at, target, links = at.parent, Path(os.readlink(at)), links + 1
            at = Path("/") if target.is_absolute() else at
            parts += reversed(target.parts[target.is_absolute() :])
    return bool(parts)


def check_no_links(paths: Iterable[str | os.PathLike[str]], writable: Sequence[Path]) -> None:
    """Nothing can be mounted over a link, so a command could make it lead anywhere."""
    for path in (Path(os.path.abspath(it)) for it in paths):
        inside = path.glob("*") if path.name == ".hercules" else ()
        for part in (path, *path.parents, *inside):
            if part.is_symlink() and is_within(real(part.parent), writable):
                raise ConfigError(
                    f"{part} is a link inside the workspace, and so cannot be kept read-only: "
                    "put the file or folder itself there, or remove the link"
                )


def holds_a_home(folder: Path) -> bool:
    """Whether showing a folder would show the user's home, or anybody's, as a whole."""
    return is_within(real("~"), [folder]) or Path("/home") in (folder, folder.parent)
