"""Lets git read a repository's history, without the credentials that its configuration may have.

This never runs git, because a stranger's repository can make git run any command.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ..._util.files import read_text
from .rules import is_within, real

_MAX_BYTES = 2**20
# Git needs only these sections to read a repository. CI jobs keep their tokens in `http`.
_KEPT_SECTIONS = ("core", "extensions", "index", "remote", "branch", "submodule", "user")
_SECTION = re.compile(r"\s*\[\s*([\w-]+)[^\]]*]")
_SETTING = re.compile(r"\s*([\w-]+)\s*=\s*(.*[^\\\s])\s*")
_MAY_BE_SECRET = re.compile("command|askpass|proxy|token|password|secret|key", re.IGNORECASE)
_CREDENTIALS_IN_URL = re.compile(r"(?<=://)[^/]*@|\?.*")
# The owner of a checkout need not be the user who runs the job, so every folder is `safe`.
_OUR_SETTINGS = """
[safe]
    directory = *
[core]
    attributesFile = /etc/gitattributes
    excludesFile = ~/.gitignore
[filter "hidden"]
    clean = git cat-file blob :%f
"""


def folders_of(entry: Path, writable: Sequence[Path]) -> list[Path]:
    """The folders that a `.git` stands for. A worktree's or a submodule's is a file that names one.

    Anybody can write such a file. So a repository outside has to name this folder in turn, or else
    lie in a repository around it.
    """
    if entry.is_dir():
        return [entry]
    with suppress(OSError, ValueError):
        named = entry.parent / _read(entry).removeprefix("gitdir:").strip()
        if is_within(own := real(named), writable):
            return [own, *[own.parent.parent] * _is_worktree(own, entry)]
        if any(own.is_relative_to(it / ".git" / "modules") for it in entry.parents[1:]):
            return [own]
        if _is_worktree(own, entry) and not is_within(entry, [own.parent.parent]):
            return [own.parent.parent]
    return []


def _is_worktree(own: Path, entry: Path) -> bool:
    is_placed = own.parent.name == "worktrees" and (own.parent.parent / "objects").is_dir()
    return is_placed and real(own / _read(own / "gitdir").strip()) == entry


def configurations(repository: Path) -> Iterator[Path]:
    """The configuration files of a `.git` folder, with those of its submodules and worktrees."""
    for folder, below, names in os.walk(repository):
        yield from (Path(folder, it) for it in names if it.partition(".")[0] == "config")
        if folder == str(repository) or "HEAD" in names:
            below[:] = {"modules", "worktrees"}.intersection(below)


def prepare_home(home: Path) -> None:
    """Give commands those of the user's settings that decide what git takes for a change."""
    own = real(Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git"))
    paths = Path("/etc/gitconfig"), own / "config", real("~/.gitconfig")
    settings = "".join(map(without_credentials, paths))
    ignore_file = [own / "ignore", *re.findall(r"(?i)\texcludesfile = (.*)", settings)][-1]
    # `git clean` would fail on the folders that stand in for these.
    ignored = "/hercules.toml/\n.hercules/\nsitecustomize*/\nusercustomize*/\n"
    with suppress(OSError, ValueError):
        ignored += _read(real(ignore_file))
    (home / ".gitignore").write_text(ignored, "utf-8")
    (home / ".gitconfig").write_text(settings + _OUR_SETTINGS, "utf-8")


def attributes_hiding(paths: Iterable[Path]) -> str:
    """Make git take these files for unchanged and binary, so that no diff has their text."""
    return "".join(f"{_quoted(f'/{it}')} -diff filter=hidden\n" for it in paths)


def _quoted(path: str) -> str:
    """A pattern in git's attributes that matches just this path."""
    pattern = "".join(f"\\{char}" if char in "\\*?[" else char for char in path)
    return '"{}"'.format(pattern.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n"))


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
