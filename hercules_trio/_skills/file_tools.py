"""The tools that read inside one root folder."""

import os
from collections.abc import Callable, Iterable
from typing import Annotated, Any

from msgspec import Meta

from .._bounds.context import LoopContext
from .._bounds.place import current_place
from .._data.attachment import Attachment
from .._data.errors import ConfigError
from .._data.limits import AgentConfig
from .._run.host import host_of
from .._tool.files import Root
from .._tool.function_tool import DEFAULT_THREADS, ThreadTool
from .._tool.tool import Tool

_ROOM_FOR_NOTE = 100


class _FileTool(ThreadTool[..., Any]):
    def __init__(self, function: Callable[..., Any], root: str | os.PathLike[str]) -> None:
        super().__init__(function, max_threads=DEFAULT_THREADS, repeatable=True)
        self._root = root

    def runs_as(self) -> str:
        return f"a file tool in {os.path.realpath(self._root)}"


def file_tools(
    root: str | os.PathLike[str] | None = None, *, allow: Iterable[str] = ()
) -> tuple[Tool, Tool]:
    """`read_file` and `list_files`, held inside `root`: by default the working folder.

    `read_file` refuses well-known secret files, such as `.env` and private keys, unless one of the
    globs in `allow` names them.
    """
    if isinstance(allow, str):
        raise ConfigError("allow must be a list of globs, not one string")
    allowed = list(allow)
    fixed = None if root is None else Root(root, allowed)

    def read_file(
        ctx: LoopContext, path: str, offset: Annotated[int, Meta(ge=0)] = 0
    ) -> str | Attachment:
        """Read a text file. It can also show a picture or a PDF."""
        # A thread that its step has left behind is in no run any more.
        host = host_of(current_place())
        limit = (host.setup.config if host else AgentConfig()).max_tool_output_chars
        room = max(limit - _ROOM_FOR_NOTE, limit // 2, 1)
        return (fixed or Root(".", allowed)).read(path, offset, room)

    def list_files(path: str = ".") -> str:
        """List the files in a folder."""
        return (fixed or Root(".")).list(path)

    folder = "." if root is None else os.path.abspath(root)
    return _FileTool(read_file, folder), _FileTool(list_files, folder)
