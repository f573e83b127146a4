"""The tools that read inside one root folder."""

import os
from typing import Annotated

from msgspec import Meta

from .._bounds.context import LoopContext
from .._bounds.place import current_place
from .._data.attachment import Attachment
from .._data.limits import AgentConfig
from .._run.host import host_of
from .._tool.decorator import tool
from .._tool.files import Root
from .._tool.tool import Tool

_ROOM_FOR_NOTE = 100


def file_tools(root: str | os.PathLike[str] | None = None) -> tuple[Tool, Tool]:
    """`read_file` and `list_files`, held inside `root`: by default the working folder."""
    fixed = None if root is None else Root(root)

    @tool(repeatable=True)
    def read_file(
        ctx: LoopContext, path: str, offset: Annotated[int, Meta(ge=0)] = 0
    ) -> str | Attachment:
        """Read a text file. It can also show a picture or a PDF."""
        # A thread that its step has left behind is in no run any more.
        host = host_of(current_place())
        limit = (host.setup.config if host else AgentConfig()).max_tool_output_chars
        return (fixed or Root(".")).read(path, offset, max(limit - _ROOM_FOR_NOTE, limit // 2, 1))

    @tool(repeatable=True)
    def list_files(path: str = ".") -> str:
        """List the files in a folder."""
        return (fixed or Root(".")).list(path)

    return read_file, list_files
