"""Lets git read a repository's history, without the credentials that its configuration may have.

This never runs git, because a stranger's repository can make git run any command.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..._util.files import read_text
from .rules import real

_MAX_BYTES = 2**20
# Git needs only these sections to read a repository. CI jobs keep their tokens in `http`.
_KEPT_SECTIONS = ("core", "extensions", "index", "remote", "branch", "submodule", "user")
_SECTION = re.compile(r"\s*\[\s*([\w-]+)[^\]]*]")
_SETTING = re.compile(r"\s*([\w-]+)\s*=\s*(.*[^\\\s])\s*")
_MAY_BE_SECRET = re.compile("command|askpass|proxy|token|password|secret|key", re.IGNORECASE)
_CREDENTIALS_IN_URL = re.compile(r"(?<=://)[^/]*@|\?.*")


def folder_elsewhere(root: Path) -> Path | None:
    """The repository of a worktree or a submodule, whose `.git` is only a file that names it.

    Anybody can write such a file, so the repository has to name this folder in turn, or else lie
    in a repository around it.
    """
    with suppress(OSError, ValueError):
        own = real(root / _read(root / ".git").removeprefix("gitdir:").strip())
        if any(own.is_relative_to(it / ".git" / "modules") for it in root.parents):
            return own
        if (
            own.parent.name == "worktrees"
            and real(own / _read(own / "gitdir").strip()) == root / ".git"
        ):
            return own.parent.parent
    return None


def configurations(repository: Path) -> Iterator[Path]:
    """The configuration files of a `.git` folder, with those of its submodules and worktrees."""
    for pattern in ("config", "config.*", "worktrees/*/config.*"):
        yield from filter(Path.is_file, repository.glob(pattern))
    for module in repository.glob("modules/*"):
        folders = [module]
        while folders:
            if ((folder := folders.pop()) / "HEAD").exists():
                yield from configurations(folder)
            elif folder.is_dir() and not folder.is_symlink():
                folders += folder.iterdir()


def without_credentials(path: Path) -> str:
    """Keep only the settings that are on a line of their own, in a harmless section."""
    lines, is_kept, is_continued = list[str](), False, False
    with suppress(OSError, ValueError):
        for line in _read(path).split("\n"):
            was_continued, is_continued = is_continued, line.endswith("\\")
            if was_continued:
                continue
            if section := _SECTION.match(line):
                is_kept = section[1].lower() in _KEPT_SECTIONS
                lines += [_CREDENTIALS_IN_URL.sub("", section[0])] if is_kept else ()
            elif (setting := _SETTING.fullmatch(line)) and is_kept:
                value = _CREDENTIALS_IN_URL.sub("", setting[2])
                lines += () if _MAY_BE_SECRET.search(setting[1]) else [f"\t{setting[1]} = {value}"]
    return "\n".join([*lines, ""])


def _read(path: Path) -> str:
    if not path.is_file():
        raise FileNotFoundError(path)
    return read_text(path, _MAX_BYTES)
