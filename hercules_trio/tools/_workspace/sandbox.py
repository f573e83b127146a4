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
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from errno import EROFS
from itertools import count
from pathlib import Path

from ..._util.errors import ConfigError
from .rules import TMP, Rules, is_within, real
from .toolchains import NOT_OF_THE_SYSTEM

WAY_ROUND = "--no-sandbox, or sandbox = false in [workspace], runs commands without it"
# This is a comment in most formats, so that a program which loads a hidden file carries on.
HIDDEN_TEXT = "# The sandbox hides this file. The user can allow it with files_allow in [agent].\n"

_ISOLATION = "--unshare-all --die-with-parent --new-session --cap-drop ALL".split()  # noqa: SIM905
# This unusual mode tells a folder that stands in for a path from any other.
_STAND_IN_MODE = 0o1700
_LOCK_SECONDS = 0.05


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
            is_seen = is_within(path, rules.writable) and rules.hidden.isdisjoint(path.parents)
            if is_seen and real(path) == path:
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
        seen = (
            it for it in paths if is_within(it, targets) and rules.hidden.isdisjoint(it.parents)
        )
        return sorted(it for it in seen if _exists(it) and real(it) == it)

    hidden = present(rules.hidden)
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


def _exists(path: Path) -> bool:
    """This raises if a command has taken away our rights, since it could also give them back."""
    try:
        path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


@contextmanager
def _standing_in(path: Path) -> Iterator[None]:
    """Keep an empty folder at a path that has nothing. Git ignores such a folder.

    Removing it would also remove the mount in any other sandbox. So every user holds a shared lock
    on it, and only the last removes it. One that a crash has left is removed in the same way.
    """
    import fcntl

    # We hold the exclusive lock only for one `rmdir`, but a command could hold it for ever.
    end = time.monotonic() + _LOCK_SECONDS
    for attempt in count():
        if attempt > 2 and time.monotonic() > end:
            raise OSError(f"another command has locked {path}")
        try:
            with suppress(FileExistsError):
                path.mkdir(_STAND_IN_MODE)
            folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError as error:
            if isinstance(error, FileNotFoundError) and path.parent.is_dir():
                continue
            # It is a file, or its folder has gone. Anything else could be undone by a command.
            if not (_exists(path) or isinstance(error, FileNotFoundError) or error.errno == EROFS):
                raise
            yield
            return
        with ExitStack() as stack:
            stack.callback(os.close, folder)
            if os.fstat(folder).st_mode & 0o1777 == _STAND_IN_MODE:
                try:
                    fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                except OSError:
                    pass  # Some network file systems have no locks.
                if not os.fstat(folder).st_nlink:
                    continue
                stack.callback(_remove_if_unused, path, folder)
            yield
            return


def _remove_if_unused(path: Path, folder: int) -> None:
    import fcntl

    with suppress(OSError):
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(folder), path.lstat()):
            path.rmdir()
