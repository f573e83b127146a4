"""`read_file` and `list_files`, which can read only inside one root folder.

The model chooses the paths, so `_Root` keeps every path inside the folder, even through symbolic
links, and refuses files that are known to hold secrets. `hercules_trio.tools` exports the tools.
They are defined here, in a lower layer, because `_skills.py` also uses them for a skill's files.
A workspace has file tools of its own, which share the functions at the end.
"""

import os
import re
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import translate
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from ._limits.context import LoopContext, current_context
from ._run.context import is_called_by_a_script, run_of
from ._tool.function import DEFAULT_THREADS, ThreadTool
from ._tool.tool import Tool
from ._types.attachment import MAX_ATTACHMENT_BYTES, MEDIA_TYPES, Attachment, attachment_of
from ._types.errors import ToolError
from ._types.limits import AgentConfig
from ._util.errors import ConfigError
from ._util.files import is_text, media_type_of
from ._util.text import bad_line, counted, decode_file

MAX_FILE_BYTES = 16 * 2**20
MAX_ENTRIES = 1000
# How many entries of a folder are read, of which the first `MAX_ENTRIES` by name are shown.
_MAX_SCANNED = 100_000
# A shorter file cannot be a picture or a PDF, even if it starts with the signature of one.
_MIN_MEDIA_BYTES = 24
# The part of a tool's output limit that is kept free for the note that gives the next offset.
_NOTE_CHARS = 100
_HAS_DIR_FD = os.open in os.supports_dir_fd and hasattr(os, "O_NOFOLLOW")

# Globs for well-known secret files and for the default store, in lower case. See `_matcher`.
_SECRETS = """
    .env .env[-._~]* *.env .envs/* .envrc .flaskenv .dev.vars .secrets .secrets/* secrets/*
    secrets.toml secrets.json secret.yaml secret.yml token.json serviceaccount*.json *.tfvars
    mcp.json .mcp.json mcp_config.json claude_desktop_config.json .claude.json
    secrets.yaml secrets.yml credentials credentials.json credentials.toml .credentials.json
    client_secret*.json service-account*.json service_account*.json *.tfstate *.tfstate.backup
    .netrc _netrc .pgpass .my.cnf .npmrc .pypirc .htpasswd .vault-token .s3cfg .boto
    .git-credentials .git/config id_rsa* id_dsa* id_ecdsa* id_ed25519* *.pem *.key *.p12 *.pfx
    *.ppk *.jks *.keystore *.kdbx .ssh/* .aws/* .azure/* .gnupg/* .config/gcloud/* .kube/config
    kubeconfig .docker/config.json .config/gh/hosts.yml huggingface/token .hercules/runs.db*
"""
_SECRET_FILES = tuple(_SECRETS.split())
# Exceptions to that list, such as `.env.example` and `id_rsa.pub`.
_PUBLIC_FILES = ("*.example", "*.sample", "*.template", "*.dist", "*.pub", "*example.env")


def file_tools(
    root: str | os.PathLike[str] | None = None, *, allow: Iterable[str] = ()
) -> tuple[Tool, Tool]:
    """Return a `read_file` and a `list_files` tool that are confined to the folder `root`.

    By default, the root is the working folder at the time of each call. `read_file` refuses
    well-known secret files, such as `.env` and private keys, unless they match a glob in `allow`.
    """
    return file_reader(root, checked_globs(allow)), _file_lister(root)


def checked_globs(allow: Iterable[str]) -> list[str]:
    if isinstance(allow, str):
        raise ConfigError("allow must be a list of globs, not one string")
    return [pattern.removeprefix("./").removeprefix("**/") for pattern in allow]


def room_for_text() -> int:
    """How much a tool can return, with a note after it, and not have it cut for the model."""
    if is_called_by_a_script():
        # A script is refused a result that is too long, so it never takes a part for the whole.
        return sys.maxsize
    # There is no run if this thread has been abandoned and its step has ended.
    run = run_of(current_context())
    limit = (run.setup.config if run else AgentConfig()).max_tool_output_chars
    return max(limit - _NOTE_CHARS, limit // 2, 1)


def file_reader(root: str | os.PathLike[str] | None, allowed: Sequence[str] = ()) -> Tool:
    """Return the `read_file` tool alone, which is all that a skill's folder needs."""
    fixed_root = None if root is None else _Root(root, allowed)

    def read_file(
        ctx: LoopContext, path: str, offset: Annotated[int, Meta(ge=0)] = 0
    ) -> str | Attachment:
        """Read a text file. It can also show a picture or a PDF."""
        return (fixed_root or _Root(".", allowed)).read(path, offset, room_for_text())

    return _FileTool(read_file, root)


def _file_lister(root: str | os.PathLike[str] | None) -> Tool:
    fixed_root = None if root is None else _Root(root)

    def list_files(path: str = ".") -> str:
        """List the files in a folder."""
        return (fixed_root or _Root(".")).list(path)

    return _FileTool(list_files, root)


class _FileTool(ThreadTool[..., Any]):
    def __init__(self, function: Callable[..., Any], root: str | os.PathLike[str] | None) -> None:
        super().__init__(function, max_threads=DEFAULT_THREADS, repeatable=True)
        self._root = "." if root is None else os.path.abspath(root)

    def runs_as(self) -> str:
        return f"a file tool in {os.path.realpath(self._root)}"


class _Root:
    """A folder that paths cannot escape. A symbolic link is followed only if it leads inside.

    `allow` has globs for the secret files that may be read anyway.
    """

    def __init__(self, folder: str | os.PathLike[str], allow: Sequence[str] = ()) -> None:
        self._allow = allow
        self._folder = Path(os.path.realpath(folder))
        if not self._folder.is_dir():
            raise ConfigError(f"{folder} is not a folder")

    def read(self, path: str, offset: int, limit: int) -> str | Attachment:
        """Return a picture or PDF, or up to `limit` characters of text, noting if there is more."""
        with as_tool_errors(path):
            real = self._resolve(path)
            # Check both names, because either a link or its target may have the secret name.
            if self._is_secret(real) or self._is_secret(self._folder / os.path.normpath(path)):
                raise ToolError(
                    f"{path} may hold secrets, so it is not read; the user can allow it with "
                    "files_allow in [agent], or file_tools(allow=...)"
                )
            descriptor = open_below(self._folder, real)
            try:
                data = read_regular(descriptor, path)
            finally:
                os.close(descriptor)
        if media := media_in(data, path):
            return media
        check_is_text(data, path)
        try:
            text = decode_file(data)
        except UnicodeDecodeError as error:
            raise ToolError(
                f"{path}: {bad_line(error)}, and its encoding is not guessed; "
                "save the file as UTF-8, as with iconv -f cp1252 -t utf-8"
            ) from None
        end = offset + limit
        if end >= len(text):
            return text[offset:]
        note = f"[cut at {end} of {len(text)} characters; read on with offset={end}]"
        return f"{text[offset:end]}\n{note}"

    def list(self, path: str) -> str:
        """Return the sorted names in a folder, with a slash after each subfolder."""
        with as_tool_errors(path):
            real = self._resolve(path)
            if not _HAS_DIR_FD:
                return listing_of(real)
            descriptor = open_below(self._folder, real)
            try:
                return listing_of(descriptor)
            finally:
                os.close(descriptor)

    def _is_secret(self, path: Path) -> bool:
        inside = f"/{os.path.relpath(path, self._folder)}".replace(os.sep, "/")
        return is_secret_file(path.as_posix()) and not _matcher(tuple(self._allow))(inside)

    def _resolve(self, path: str) -> Path:
        real = Path(os.path.realpath(self._folder / path))
        if not real.is_relative_to(self._folder):
            raise ToolError(f"{path} is outside the folder that this tool may read")
        return real


def open_below(folder: Path, real: Path, *, makes_folders: bool = False) -> int:
    """Open a real path that has been checked to be in `folder`, and return its descriptor.

    Part of the path could be replaced with a link after the check. To rule that out, each component
    is opened relative to its parent, without following links.
    """
    if not _HAS_DIR_FD:
        return os.open(real, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    # Without O_NONBLOCK, opening a named pipe would wait for a writer.
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
    descriptor = os.open(folder, flags)
    for part in real.relative_to(folder).parts:
        parent = descriptor
        try:
            if makes_folders:
                with suppress(FileExistsError):
                    os.mkdir(part, dir_fd=parent)
            descriptor = os.open(part, flags, dir_fd=parent)
        finally:
            os.close(parent)
    return descriptor


def read_regular(descriptor: int, path: str) -> bytes:
    """Read an ordinary file, up to a little more than any tool accepts."""
    mode = os.fstat(descriptor).st_mode
    if not stat.S_ISREG(mode):
        raise ToolError(f"{path} is {'a folder' if stat.S_ISDIR(mode) else 'no file'}")
    with open(descriptor, "rb", closefd=False) as file:
        return file.read(MAX_ATTACHMENT_BYTES + 1)


def media_in(data: bytes, path: str) -> Attachment | None:
    may_be_media = len(data) >= _MIN_MEDIA_BYTES and media_type_of(data) in MEDIA_TYPES
    return found if may_be_media and (found := attachment_of(data, path)).is_media else None


def check_is_text(data: bytes, path: str) -> None:
    if len(data) > MAX_FILE_BYTES:
        raise ToolError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB")
    if not is_text(data):
        kind = media_type_of(data) or "binary data of an unknown type"
        raise ToolError(f"{path} is not a text file: it holds {kind}")


def listing_of(folder: int | Path) -> str:
    """The sorted names in a folder, with a slash after each subfolder."""
    with os.scandir(folder) as entries:
        names = sorted(
            entry.name + "/" * entry.is_dir(follow_symlinks=False)
            for entry in islice(entries, _MAX_SCANNED)
        )
    if len(names) > MAX_ENTRIES:
        names[MAX_ENTRIES:] = [f"[and {counted(len(names) - MAX_ENTRIES, 'more name')}]"]
    return "\n".join(names) or "(empty folder)"


def is_secret_file(path: str, allow: Sequence[str] = ()) -> bool:
    """Whether a path, which starts with a slash, is that of a well-known kind of secret file."""
    lowered = path.lower()
    if not _matcher(_SECRET_FILES)(lowered) or _matcher(_PUBLIC_FILES)(lowered):
        return False
    return not _matcher(tuple(allow))(path)


@lru_cache(32)
def _matcher(patterns: tuple[str, ...]) -> Callable[[str], bool]:
    """Match globs against a file's name, or against the end of its path if they have a slash."""
    names = re.compile("|".join(translate(it) for it in patterns if "/" not in it) or "(?!)")
    ends = re.compile("|".join(translate(f"/{it}") for it in patterns if "/" in it) or "(?!)")
    return lambda path: bool(names.match(path, path.rfind("/") + 1) or ends.search(path))


@contextmanager
def as_tool_errors(path: str) -> Iterator[None]:
    """Turn errors into `ToolError`s that show the model's `path`, and never the root's location."""
    try:
        yield
    except OSError as error:
        raise ToolError(f"{path[:200]}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ToolError(f"{path[:200]}: {bad_line(error)}") from None
    except ValueError:
        raise ToolError(f"{path[:200]!r} is not a valid path") from None
