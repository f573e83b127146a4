"""Finds the folders that programs need in order to run, and the variables that they need.

Mounting the whole file system read-only would leave every secret readable, and every Unix socket
open to connections. So commands see only a list: the system's programs, the harmless part of /etc,
and the installations that the folders on `PATH` belong to. Of an installation they see only the
folders that hold code, because its settings and credentials often lie beside those.
"""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from .rules import Mount, holds_a_home, is_within, passes_through, real

_SYSTEM = "/usr /bin /sbin /lib /lib32 /lib64 /libx32 /nix/store /gnu/store".split()  # noqa: SIM905
# Containers keep applications and their settings in these.
NOT_OF_THE_SYSTEM = (Path("/usr/src"), Path("/usr/local/src"), Path("/usr/local/etc"))
_IN_ETC = """
    alternatives ld.so.cache ld.so.conf ld.so.conf.d passwd group nsswitch.conf hosts resolv.conf
    services protocols localtime timezone os-release mime.types fonts terminfo ssl/certs
    ssl/cert.pem ssl/openssl.cnf ca-certificates pki/ca-trust pki/tls/certs crypto-policies
    python3* java* maven/m2.conf maven/logging perl R
""".split()  # noqa: SIM905

# The folders beside `bin` that hold code.
_CODE = "bin lib lib64 libexec include share pyvenv.cfg"
# If an installation has the file or folder on the left, it also needs those on the right.
_MORE = {
    # pyenv, rbenv, nodenv and asdf.
    "shims": "shims versions version installs plugins pyenv.d rbenv.d nodenv.d",
    "go.env": "go.env VERSION src pkg",
    "jmods": "jmods conf release",
    "conda-meta": "conda-meta ssl *-conda-*",
}
_PASSED = re.compile(r"LANG|LANGUAGE|LC_\w+|TZ|USER|LOGNAME|CI|VIRTUAL_ENV|CONDA_PREFIX|JAVA_HOME")
_VERSIONS = re.compile("(PY|RB|NOD)ENV_(ROOT|VERSION)|RUSTUP_TOOLCHAIN|GOROOT")
_MOST_PROGRAMS = 5000


def search_path(root: Path) -> list[Path]:
    """The folders on `PATH`, after the project's virtual environment if none is active."""
    entries = os.environ.get("PATH", os.defpath).split(os.pathsep)
    folders = [Path(os.path.normpath(it)) for it in entries if os.path.isabs(it)]
    own = [
        root / name / "bin" for name in (".venv", "venv") if (root / name / "pyvenv.cfg").exists()
    ]
    is_active = any(is_within(it, [root]) for it in folders)
    return list(dict.fromkeys(folders if is_active else [*own[:1], *folders]))


def environment(path: Sequence[Path]) -> dict[str, str]:
    """The variables of a command. Those that name places are set for a home folder of its own."""
    found = {k: v for k, v in os.environ.items() if _PASSED.fullmatch(k) or _VERSIONS.fullmatch(k)}
    if path and "VIRTUAL_ENV" in found and Path(found["VIRTUAL_ENV"], "bin") != path[0]:
        del found["VIRTUAL_ENV"]
    return found | {
        "PATH": os.pathsep.join(map(str, path)),
        "TERM": "dumb",
        "RUSTUP_HOME": str(_rustup_home()),
        "PYTHONUSERBASE": os.path.expanduser("~/.local"),
        # Python would take cached bytecode for current after an edit in the same second.
        "PYTHONDONTWRITEBYTECODE": "1",
        # A command that times out would otherwise lose what it had printed.
        "PYTHONUNBUFFERED": "1",
    }


def copy_settings(etc: Path) -> None:
    """Copy the harmless part of /etc. One mount is much faster than one for each of these."""
    for path in (found for name in _IN_ETC for found in Path("/etc").glob(name)):
        copy = etc / path.relative_to("/etc")
        copy.parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):
            if path.is_dir():
                shutil.copytree(
                    path, copy, symlinks=True, ignore=shutil.ignore_patterns("*.password")
                )
            elif real(path).is_relative_to("/usr"):
                # Programs find the name of the time zone in the link `localtime`.
                copy.symlink_to(real(path))
            else:
                shutil.copy(path, copy)


def program_mounts(path: Sequence[Path], writable: Sequence[Path]) -> list[Mount]:
    """What to mount read-only. Each mount is at the path that programs use, and at its real one."""
    wanted = set(map(Path, _SYSTEM))
    for folder in path:
        is_ours = not passes_through(folder, writable)
        wanted.update(_needed_by(folder, writable) if is_ours else _interpreter_of(folder))
    found = {
        it: real(it) for it in wanted if os.path.exists(it) and not passes_through(it, writable)
    }
    found = {it: source for it, source in found.items() if not holds_a_home(source)}
    mounts: dict[Path, Mount] = {}
    # A folder comes before what is inside it, which then needs no mount of its own.
    for at, source in [*sorted((it, it) for it in found.values()), *sorted(found.items())]:
        if not is_within(at, [*writable, *mounts]):
            mounts[at] = Mount(source, at)
    return list(mounts.values())


def _needed_by(folder: Path, writable: Sequence[Path]) -> Iterator[Path]:
    yield from _installation(folder)
    # Programs are often links into their installations, as with pipx and a virtual environment.
    elsewhere: dict[Path, None] = {}
    with suppress(OSError), os.scandir(folder) as entries:
        for entry, _ in zip(entries, range(_MOST_PROGRAMS), strict=False):
            if entry.is_symlink() and os.access(entry, os.X_OK) and entry.is_file():
                hops = dict.fromkeys(_hops(Path(entry.path)))
                is_of_the_system = all(str(it).startswith(("/usr/", "/etc/")) for it in hops)
                if not (is_of_the_system or passes_through(Path(entry.path), writable)):
                    elsewhere |= hops
    yield from (it for it in elsewhere if it.parent.name != "bin")
    for other in {it.parent for it in elsewhere if it.parent.name == "bin"} - {folder}:
        yield from _installation(other)
        yield from _interpreter_of(other)
    if (folder / "rustup").exists():
        yield _rustup_home()


def _installation(folder: Path) -> Iterator[Path]:
    """A folder of programs, and what they need of the folder that it is in."""
    prefix, names = folder.parent, _CODE.split()
    if prefix == Path(os.path.expanduser("~/.local")):
        # Its `share` has the data of the user's applications, such as keyrings.
        names = ["lib"]
    elif folder.name not in ("bin", "sbin", "shims") or holds_a_home(real(prefix)):
        names = []
    else:
        for sign, more in _MORE.items():
            names += more.split() if (prefix / sign).exists() else ()
    yield from (found for name in names for found in prefix.glob(name))
    yield folder


def _interpreter_of(folder: Path) -> Iterator[Path]:
    """The Python that a virtual environment was made from.

    The environment may be a stranger's, so a place that it names must really be such a Python.
    """
    for program in _hops(folder / "python"):
        prefix = real(program.parent.parent)
        if program.parent.name == "bin" and any(prefix.glob("lib/py*/os.py")):
            yield from (it for it in _installation(program.parent) if is_within(real(it), [prefix]))


def _hops(link: Path) -> Iterator[Path]:
    """Each path on the way from a link to the file that it leads to."""
    for _ in range(10):
        if not os.path.islink(link):
            return
        link = Path(os.path.normpath(link.parent / os.readlink(link)))
        yield link


def _rustup_home() -> Path:
    return Path(os.environ.get("RUSTUP_HOME") or os.path.expanduser("~/.rustup"))
