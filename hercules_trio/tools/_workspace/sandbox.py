"""Runs a command under bubblewrap, with only what the `Rules` allow.

Each command gets new namespaces, no capabilities, and an empty read-only file system into which the
allowed paths are mounted. Bubblewrap runs under our supervisor like any other command. When it
ends, the kernel kills everything in its process namespace.

A path inside a writable folder is guarded by mounting something over it. That has two gaps, which
this module closes. The folder around such a path could be renamed, so each folder on the way is
made a mount point too, which cannot be renamed. And nothing can be mounted where nothing exists, so
an empty folder stands in for a path that must not be created.
"""

import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path

from ..._util.errors import ConfigError
from .rules import TMP, Rules, is_within, real
from .toolchains import NOT_OF_THE_SYSTEM

WAY_ROUND = "--no-sandbox, or sandbox = false in [workspace], runs commands without it"
# This is a comment in most formats, so that a program which loads a hidden file carries on.
HIDDEN_TEXT = "# The sandbox hides this file. The user can allow it with files_allow in [agent].\n"

_ISOLATION = "--unshare-all --die-with-parent --new-session --cap-drop ALL".split()  # noqa: SIM905
_NO_NETWORK = re.compile(
    "Network is unreachable|Temporary failure in name resolution|Could not resolve|EAI_AGAIN"
    "|ENETUNREACH|ENOTFOUND|Name or service not known|Connection refused|ECONNREFUSED"
    "|Failed to connect|no such host|dial tcp"
)
_NOT_WRITABLE = re.compile("Read-only file system|EROFS|Device or resource busy|EBUSY")
_MISSING = re.compile("No such file|ENOENT|cannot access|not found")
_PATH = re.compile(r"(?<![\w./:-])(?:/|\.\./)[\w./+@-]+")
_VARIABLE = re.compile(r"""\$\{?([A-Z_][A-Z0-9_]*)|['"]([A-Z][A-Z0-9_]{2,})['"]""")


def find_bubblewrap(writable: Sequence[Path]) -> str:
    """It must not be a program that the repository has brought, or that the model can replace."""
    if sys.platform != "linux":
        raise ConfigError(f"a workspace's sandbox needs Linux, and this is not: {WAY_ROUND}")
    for folder in os.get_exec_path():
        found = shutil.which("bwrap", path=folder) if os.path.isabs(folder) else None
        if found and not (is_within(real(found), writable) or is_within(real(folder), writable)):
            return str(real(found))
    raise ConfigError(
        "a workspace's sandbox needs bubblewrap: install it with `apt install bubblewrap` or "
        f"`dnf install bubblewrap`. Otherwise {WAY_ROUND}"
    )


def failure_to_start(output: str) -> ConfigError:
    return ConfigError(
        f"the workspace's sandbox cannot start ({output.strip()[:300]}). Bubblewrap needs user "
        "namespaces: on Ubuntu 24.04 and later, allow them with `sysctl "
        "kernel.apparmor_restrict_unprivileged_userns=0`, and in Docker, with `--security-opt "
        "seccomp=unconfined --security-opt apparmor=unconfined --security-opt "
        f"systempaths=unconfined`. Otherwise {WAY_ROUND}"
    )


@contextmanager
def confining(
    program: str, rules: Rules, hidden_file: Path, *, network: bool
) -> Iterator[list[str]]:
    """Yield the words to put before a command, which must end within the block."""
    with ExitStack() as stack:
        for path in rules.protected:
            if is_within(path, rules.writable) and real(path) == path:
                stack.enter_context(_standing_in(path))
        words = [program, *_ISOLATION, *(["--share-net"] if network else ())]
        yield [
            *words,
            *map(str, _file_system(rules, hidden_file)),
            "--chdir",
            str(rules.root),
            "--",
        ]


def _file_system(rules: Rules, hidden_file: Path) -> Iterator[str | Path]:
    mounts = rules.mounts()
    targets = [it.target for it in mounts]
    yield from ("--proc", "/proc", "--dev", "/dev", "--bind", rules.temporary, TMP)
    # The folders that lead to a mount under /tmp must not be ones that a command can replace.
    blank = {Path(*it.parts[:3]) for it in targets if it.is_relative_to(TMP)}.difference(targets)
    for folder in blank:
        yield from ("--tmpfs", folder)
    for source, target, is_writable in mounts:
        # A link, as from /bin to /usr/bin, takes less time than a mount.
        if source != target and source.is_relative_to("/usr") and len(target.parts) == 2:
            yield from ("--symlink", source, target)
        else:
            yield from ("--bind" if is_writable else "--ro-bind-try", source, target)
        for folder in NOT_OF_THE_SYSTEM if target == Path("/usr") else ():
            if folder.is_dir() and not folder.is_symlink() and folder not in targets:
                blank.add(folder)
                yield from ("--tmpfs", folder)

    # If a path has gone, or leads elsewhere by now, bubblewrap would create it or follow it.
    def present(paths: Iterable[Path]) -> list[Path]:
        return sorted(
            it for it in paths if is_within(it, targets) and it.exists() and real(it) == it
        )

    hidden = present(rules.hidden)
    hidden = [it for it in hidden if not is_within(it.parent, hidden)]
    protected = [it for it in present(rules.protected) if is_within(it, rules.writable)]
    protected = [it for it in protected if not is_within(it.parent, protected)]
    on_the_way = {it for path in (*protected, *hidden, *rules.writable) for it in path.parents}
    for folder in sorted(on_the_way.difference(rules.writable)):
        if is_within(folder, rules.writable) and not is_within(folder, protected):
            yield from ("--bind", folder, folder)
    for path in protected:
        yield from ("--ro-bind", path, path)
    for path in present(rules.replaced):
        yield from ("--ro-bind", rules.replaced[path], path)
    for path in hidden:
        if path.is_dir():
            blank.add(path)
        yield from ("--tmpfs", path) if path.is_dir() else ("--ro-bind", hidden_file, path)
    # Otherwise a write outside would seem to succeed, and then be lost.
    for folder in (*blank, Path("/")):
        yield from ("--remount-ro", folder)


@contextmanager
def _standing_in(path: Path) -> Iterator[None]:
    """Keep an empty folder at a path that has nothing. Git ignores such a folder.

    Removing it would also remove the mount in any other sandbox. So every user holds a shared lock
    on it, and only the last removes it. One that a crash has left is removed in the same way.
    """
    import fcntl

    while True:
        try:
            with suppress(FileExistsError):
                path.mkdir(0o700)
            folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except FileNotFoundError:
            if path.parent.is_dir():
                continue
            folder = None
        except OSError:
            # It is a file, or else no command could create it either.
            folder = None
        if folder is None:
            yield
            return
        try:
            # Whoever has the exclusive lock holds it only for the time of one `rmdir`.
            with suppress(OSError):
                fcntl.flock(folder, fcntl.LOCK_SH)
            if os.fstat(folder).st_nlink and path.exists():
                yield
                return
        finally:
            with suppress(OSError):
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.path.samestat(os.fstat(folder), path.lstat()):
                    path.rmdir()
            os.close(folder)


def explain(
    command: str, output: str, rules: Rules, *, network: bool, withheld: set[str]
) -> Iterator[str]:
    """Guess from a command's errors what the sandbox has stopped, and name the setting for each.

    Nothing tells us for certain, because a program sees only an ordinary error.
    """
    output = output[:20_000] + output[-20_000:] if len(output) > 40_000 else output
    if _NOT_WRITABLE.search(output) or re.search(
        r"(hercules\.toml|\.git)\W+Is a directory", output
    ):
        yield (
            "The sandbox lets commands change only the workspace and /tmp, and never .git, secret "
            "files or the agent's own files. The user can add a folder with `write` in [workspace]."
        )
    if not network and _NO_NETWORK.search(output):
        yield (
            "The sandbox has no network, and a command reaches only the servers that it has "
            "started itself. The user can allow more with `network = true` in [workspace]."
        )
    lines = filter(_MISSING.search, output.splitlines())
    missing = islice((path for line in lines for path in _PATH.findall(line)), 20)
    if any(rules.mount_of(rules.on_host(it)) is None for it in missing):
        yield (
            "The sandbox shows only the workspace and the installed programs. The user can add a "
            "folder with `read` in [workspace], or `write` to change it."
        )
    named = {first or second for first, second in _VARIABLE.findall(f"{command}\n{output}")}
    if names := sorted(named & withheld):
        yield (
            f"The workspace does not pass on {', '.join(names[:5])}. The user can list a "
            "variable in `pass_env` in [workspace]."
        )
