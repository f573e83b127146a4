"""The built-in tools: a calculator, file tools, a shell, scripts, delegation, MCP servers and more.

Pass any of them to `Agent(tools=[...])`. `read_file` and `list_files` are confined to the working
folder, and `file_tools` makes a pair for another folder. A `Workspace` has a sandboxed shell and
tools that change files.
"""

from typing import TYPE_CHECKING

from .._file_tools import file_tools
from .._process.command import CommandResult
from .._tool.tool import ExternalTool
from ._ask_user import ask_user
from ._calculator import calculator
from ._delegate import delegate
from ._mcp import MCPServer
from ._read_output import read_output
from ._script.tool import run_script
from ._shell import run_command, shell, shell_tool

if TYPE_CHECKING:
    from ._workspace.workspace import Workspace
else:

    def __getattr__(name: str) -> object:
        """Import the workspace on first use, so that other programs start faster."""
        if name != "Workspace":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ._workspace.workspace import Workspace

        return Workspace


read_file, list_files = file_tools()

__all__ = [
    "CommandResult",
    "ExternalTool",
    "MCPServer",
    "Workspace",
    "ask_user",
    "calculator",
    "delegate",
    "file_tools",
    "list_files",
    "read_file",
    "read_output",
    "run_command",
    "run_script",
    "shell",
    "shell_tool",
]
