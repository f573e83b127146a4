"""Reads, writes and edits files for a workspace's model, under the same rules as its commands.

These run in this process, outside the sandbox, and a command may be changing the folder meanwhile.
So a path is first resolved and checked, and is then opened one part at a time without following any
link. What is opened is therefore what was checked.

A file is replaced by renaming a new one over it. A crash leaves the old text or the new, and a
hard link to a file outside is never written through.
"""

import codecs
import os
import re
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ..._file_tools import (
    MAX_FILE_BYTES,
    as_tool_errors,
    check_is_text,
    listing_of,
    media_in,
    open_below,
    read_regular,
)
from ..._run.context import is_called_by_a_script
from ..._types.attachment import Attachment
from ..._types.errors import ToolError
from ..._util.secrets import MASK, redact
from ..._util.text import counted, encoding_of
from .rules import Mount, Rules, is_within
from .toolchains import NOT_OF_THE_SYSTEM

_LINE_END, _ANY_END = re.compile(r"\r?\n"), re.compile(r"\r\n|\n|\r")
_UNDECODED = re.compile("[\udc80-\udcff]")
# How many matches or similar lines an error names, and how many lines are searched for those.
_MOST_NAMED, _MOST_COMPARED = 10, 20_000

# Two requests must not both edit the text that a file had before either of them.
_changing = threading.Lock()


class _Text(NamedTuple):
    """A file's text, with all that is needed to write its other bytes back unchanged."""

    text: str
    codec: str = "utf-8"
    mark: str = ""

    @classmethod
    def of(cls, data: bytes, path: str) -> "_Text":
        """Bytes of a code page, which is never guessed, pass through as lone surrogates."""
        check_is_text(data, path)
        codec = encoding_of(data).removesuffix("-sig")
        if codec in ("utf-16", "utf-32"):
            codec += "-le" if data.startswith(codecs.BOM_UTF16_LE) else "-be"
        text = data.decode(codec, "surrogateescape")
        return cls(text.removeprefix("\ufeff"), codec, "\ufeff" * text.startswith("\ufeff"))

    def ends(self) -> re.Pattern[str]:
        """A carriage return alone ends a line only in a file that has no line feed."""
        return _ANY_END if "\r" in self.text and "\n" not in self.text else _LINE_END

    def usual_end(self) -> str:
        return max(("\n", "\r\n", "\r"), key=self.ends().findall(self.text).count)

    def with_plain_ends(self, text: str) -> str:
        return self.ends().sub("\n", text)

    def encoded(self, text: str) -> bytes:
        return (self.mark + text).encode(self.codec, "surrogateescape")


def read(rules: Rules, path: str, line: int, lines: int | None, room: int) -> str | Attachment:
    """Return whole lines from `line` on, in up to `room` characters, or list a folder."""
    with as_tool_errors(path):
        found, mount = _checked(rules, path)
        descriptor = open_below(mount.source, found)
        try:
            if stat.S_ISDIR(os.fstat(descriptor).st_mode):
                return listing_of(descriptor)
            data = read_regular(descriptor, path)
        finally:
            os.close(descriptor)
        if media := media_in(data, path):
            return media
        file = _Text.of(data, path)
    text = file.with_plain_ends(file.text)
    note = ""
    if _UNDECODED.search(text):
        text = text.encode(errors="surrogateescape").decode(errors="backslashreplace")
        note = "\n[This file is not UTF-8, so some of its bytes are shown as in \\xe9.]"
    every = text.removesuffix("\n").split("\n") if text else []
    if line > max(1, len(every)):
        raise ToolError(f"{path} has only {counted(len(every), 'line')}")
    if is_called_by_a_script():
        # A script would take a note for a part of the file, and might write it back.
        if note:
            raise ToolError(f"{path} is not UTF-8 text, so a script cannot read it")
        wanted = every[line - 1 :][:lines]
        return "\n".join(wanted) + "\n" * bool(text.endswith("\n") and wanted)
    shown, used = list[str](), 0
    for item in islice(every, line - 1, None if lines is None else line - 1 + lines):
        if (used := used + len(item) + 1) > room:
            if not shown:
                shown.append(f"{item[:room]} [this line goes on: read it with a command]")
            break
        shown.append(item)
    last = line + len(shown) - 1
    if len(shown) == len(every):
        return "\n".join(shown) + "\n" * text.endswith("\n") + note if text else "[empty]"
    more = f"; read on with line={last + 1}" if last < len(every) else ""
    return "\n".join([*shown, f"[lines {line} to {last} of {len(every)}{more}]"]) + note


def write(rules: Rules, path: str, text: str) -> str:
    """A file that exists keeps its encoding and its line ends, if it is text."""
    with _replacing(rules, path, may_create=True) as file:
        before = _Text("")
        if file.data:
            with suppress(ToolError, UnicodeError):
                before = _Text.of(file.data, path)
        if before.text:
            _check_fits(before, text, path)
            if _UNDECODED.search(before.text) and re.search(r"\\x[89a-f][0-9a-f]", text):
                raise ToolError(f"{path} is not UTF-8, so change it with edit_file or a command")
            if (end := before.usual_end()) != "\n":
                text = _LINE_END.sub(end, text)
        file.replace(before.encoded(text))
    return f"{'Created' if file.status is None else 'Replaced'} {path}."


def edit(rules: Rules, path: str, old: str, new: str) -> str:
    """A line end in `old` matches any kind, and `new` gets the kind that is found there."""
    if not old:
        raise ToolError("old is empty: give the text to replace, or use write_file")
    with _replacing(rules, path, may_create=False) as file:
        before = _Text.of(file.data, path)
        _check_fits(before, new, path)
        plain, old = before.with_plain_ends(before.text), before.with_plain_ends(old)
        starts = list(islice(_matches(plain, old), _MOST_NAMED + 1))
        numbers = [plain.count("\n", 0, it) + 1 for it in starts]
        if not starts:
            raise ToolError(f"old is not in {path}, so nothing was changed. {_nearest(plain, old)}")
        if len(starts) > 1:
            times = len(starts) if len(starts) <= _MOST_NAMED else f"over {_MOST_NAMED}"
            raise ToolError(
                f"old is in {path} {times} times, at the lines "
                f"{', '.join(map(str, numbers[:_MOST_NAMED]))}, so nothing was changed. "
                "Give more of the text around it"
            )
        start, end = (_position_in(before.text, it) for it in (starts[0], starts[0] + len(old)))
        if start and _UNDECODED.match(before.text, start - 1) and old[0] >= "0":
            # In Shift JIS, for one, the second byte of a character may look like ASCII.
            raise ToolError(f"old may begin in the middle of a character of {path}: begin it later")
        if (new := _with_ends_of(before, start, end, new)) == before.text[start:end]:
            raise ToolError("new is the same as old, apart from line ends, which are always kept")
        file.replace(before.encoded(before.text[:start] + new + before.text[end:]))
    return f"Edited {path} at line {numbers[0]}."


def _with_ends_of(file: _Text, start: int, end: int, new: str) -> str:
    """A line that stays keeps its own end, and a new line gets that of the first one replaced."""
    ends, old = file.ends(), file.text[start:end]
    first = found[0] if (found := ends.search(file.text, start)) else file.usual_end()
    kept = dict(zip(ends.split(old), ends.findall(old), strict=False))
    *lines, last = ends.split(new)
    return "".join(line + kept.get(line, first) for line in lines) + last


def _matches(text: str, wanted: str) -> Iterator[int]:
    """Matches that overlap count, since either could be the one that was meant."""
    start = -1
    while (start := text.find(wanted, start + 1)) >= 0:
        yield start


def _position_in(text: str, position: int) -> int:
    """Convert a position in the text with plain line ends to one in the text as it is."""
    for found in re.finditer("\r\n", text):
        if found.start() >= position:
            break
        position += 1
    return position


def _nearest(text: str, old: str) -> str:
    """Quote the lines that start most like `old`, so that the model can see how they differ."""
    lines, wanted = text.split("\n"), old.strip().split("\n")
    stripped = [line.strip()[:200] for line in lines[:_MOST_COMPARED]]
    first = [wanted[0].strip()[:200]]
    if first[0] not in stripped and not (first := get_close_matches(first[0], stripped, n=1)):
        return "No line is like its first."
    starts = [at for at, line in enumerate(stripped) if line == first[0]][:1000]
    at = max(
        starts,
        key=lambda it: sum(
            a.strip() == b.strip() for a, b in zip(lines[it : it + 50], wanted, strict=False)
        ),
    )
    quoted = "\n".join(line[:500] for line in lines[at : at + min(len(wanted), 30)])
    quoted = quoted.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return f"The nearest text is at line {at + 1}:\n{quoted}"


def _check_fits(before: _Text, added: str, path: str) -> None:
    if _UNDECODED.search(before.text) and not added.isascii():
        raise ToolError(f"{path} is not UTF-8, and its encoding is unknown, so add only ASCII")
    if MASK in added and redact(before.text) != before.text:
        raise ToolError(f"{path} has a secret that you see as {MASK}: edit the text around that")


def _checked(rules: Rules, path: str) -> tuple[Path, Mount]:
    found = Path(os.path.realpath(rules.on_host(path)))
    mount = rules.mount_of(found)
    if mount is None or (mount.target == Path("/usr") and is_within(found, NOT_OF_THE_SYSTEM)):
        raise ToolError(
            f"{path} is outside the workspace. The user can add a folder with `read` or `write` in "
            "[workspace]"
        )
    # Either a link or its target may have the secret name.
    if rules.is_secret(found) or rules.is_secret(Path(os.path.normpath(rules.on_host(path)))):
        raise ToolError(
            f"{path} may hold secrets, so it is hidden. The user can allow a file with files_allow "
            "in [agent]"
        )
    return found, mount


class _File(NamedTuple):
    """A file that is about to be replaced. If it does not exist, its `status` is `None`."""

    folder: int
    name: str
    data: bytes
    status: os.stat_result | None

    def replace(self, data: bytes) -> None:
        if len(data) > MAX_FILE_BYTES:
            raise ToolError(f"the file would be larger than {MAX_FILE_BYTES >> 20} MiB")
        folder, status, draft = self.folder, self.status, f".hercules-{os.urandom(8).hex()}.tmp"
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        descriptor = os.open(draft, flags, 0o600 if status else 0o666, dir_fd=folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
                file.flush()
                if status is not None:
                    with suppress(PermissionError):
                        os.fchown(descriptor, status.st_uid, status.st_gid)
                    # As when any program writes to it, a file loses its set-user-id bits.
                    os.fchmod(descriptor, status.st_mode & 0o777)
                os.fsync(descriptor)
            os.rename(draft, self.name, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException:
            with suppress(OSError):
                os.unlink(draft, dir_fd=folder)
            raise


@contextmanager
def _replacing(rules: Rules, path: str, *, may_create: bool) -> Iterator[_File]:
    with as_tool_errors(path), _changing:
        found, mount = _checked(rules, path)
        if not mount.is_writable:
            raise ToolError(
                f"{path} is read-only. The user can add a folder with `write` in [workspace]"
            )
        if rules.is_protected(found, mount):
            raise ToolError(
                f"{path} is read-only: it belongs to git or to the agent itself, or it is among "
                "files that have hard links outside"
            )
        if found != Path(os.path.normpath(rules.on_host(path))):
            # An approver or a policy must see the name of the file that will change.
            raise ToolError(f"{path} leads to {found} through a link: give that path to change it")
        if found == mount.source or path.endswith("/"):
            raise ToolError(f"{path} is a folder")
        folder = open_below(mount.source, found.parent, makes_folders=may_create)
        try:
            yield _File(folder, found.name, *_current(folder, found.name, path, may_create))
        finally:
            os.close(folder)


def _current(
    folder: int, name: str, path: str, may_be_missing: bool
) -> tuple[bytes, os.stat_result | None]:
    try:
        descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    except FileNotFoundError:
        if may_be_missing:
            return b"", None
        raise
    try:
        data, status = read_regular(descriptor, path), os.fstat(descriptor)
    finally:
        os.close(descriptor)
    if not status.st_mode & stat.S_IWUSR:
        raise ToolError(f"{path} is marked as read-only")
    return data, status
