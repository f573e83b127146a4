"""Keeps commands from changing a file through a hard link that is in the workspace already.

Mounts guard names, and a hard link is a second name for the same file. A command cannot make one
from one mount to another, but uv, pnpm and `cp -l` make thousands, and a mount for each would slow
every command. So a folder of linked packages becomes read-only as a whole. Any other linked file is
replaced with a copy of itself, which commands can then change as usual.
"""

import os
import shutil
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial
from itertools import accumulate
from pathlib import Path

from ..._file_tools import MAX_FILE_BYTES, open_below
from ..._util.errors import ConfigError
from .rules import is_within
from .survey import MAX_GUARDED

# Only installers write to these. Tools keep their caches in the rest of `node_modules`.
_INSTALLED = ("site-packages", "dist-packages", ".pnpm")
_MOST_COPIED_BYTES = 2**30


def separate(
    linked: Mapping[str, os.stat_result], writable: Sequence[Path], guarded: Iterable[Path]
) -> set[Path]:
    """Copy the files that have a name which commands may not change, or return what to protect.

    `linked` has each file of the writable folders that has several names. `guarded` is what is
    read-only or hidden there already.
    """
    prefixes = tuple(f"{it}/" for it in guarded)
    exposed = {path: it for path, it in linked.items() if not f"{path}/".startswith(prefixes)}
    names = Counter((it.st_dev, it.st_ino) for it in exposed.values())
    installation_of = cache(partial(_installation_of, writable))
    protected, loose = set[Path](), list[tuple[int, str]]()
    for path, status in exposed.items():
        if names[status.st_dev, status.st_ino] < status.st_nlink:
            if folder := installation_of(os.path.dirname(path)):
                protected.add(folder)
            else:
                loose.append((status.st_size, path))
    loose.sort()
    totals = accumulate(size for size, _ in loose)
    large = {
        path
        for (size, path), total in zip(loose, totals, strict=True)
        if size > MAX_FILE_BYTES or total > _MOST_COPIED_BYTES
    }
    protected.update(map(Path, large))
    for _, path in loose:
        if path not in large and len(protected) <= MAX_GUARDED:
            top = min(it for it in writable if path.startswith(f"{it}/"))
            try:
                _replace_with_copy(top, Path(path), exposed[path])
            except OSError:
                protected.add(Path(path))
    if len(protected) > MAX_GUARDED:
        raise ConfigError(
            f"more than {MAX_GUARDED} files, such as {min(protected)}, are hard links to files "
            "outside the workspace: replace them with copies, or move them to a folder in `read`"
        )
    return protected


def _installation_of(writable: Sequence[Path], folder: str) -> Path | None:
    """The outermost folder of installed packages that has this one. Conda links all its files."""
    around = (*reversed(Path(folder).parents), Path(folder))
    inside = (it for it in around if is_within(it, writable) and it not in writable)
    return next((it for it in inside if it.name in _INSTALLED or _is_conda(it)), None)


def _is_conda(folder: Path) -> bool:
    return os.path.isfile(folder / "conda-meta" / "history")


def _replace_with_copy(top: Path, path: Path, status: os.stat_result) -> None:
    """Keep the owner, mode and times. Follow no link, since a command may be running meanwhile."""
    draft = f".hercules-{os.urandom(8).hex()}.tmp"
    with ExitStack() as stack:
        stack.callback(os.close, folder := open_below(top, path.parent))
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        stack.callback(os.close, old := os.open(path.name, flags, dir_fd=folder))
        if not os.path.samestat(os.fstat(old), status):
            raise OSError(f"{path} has been replaced")
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        stack.callback(os.close, new := os.open(draft, flags, 0o600, dir_fd=folder))
        try:
            os.fchown(new, status.st_uid, status.st_gid)
            shutil.copy2(f"/proc/self/fd/{old}", f"/proc/self/fd/{new}")
            os.rename(draft, path.name, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException:
            with suppress(OSError):
                os.unlink(draft, dir_fd=folder)
            raise
