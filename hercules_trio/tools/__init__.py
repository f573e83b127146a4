"""The built-in tools: a calculator, file tools, a shell, delegation, questions and MCP servers.

Pass any of them to `Agent(tools=[...])`. `read_file` and `list_files` are confined to the working
folder, and `file_tools` makes a pair for another folder.
"""

from .._file_tools import file_tools
from .._process.command import CommandResult
from .._tool.tool import ExternalTool
from ._ask_user import ask_user
from ._calculator import calculator
from ._delegate import delegate
from ._mcp import MCPServer
from ._shell import run_command, shell, shell_tool

read_file, list_files = file_tools()

__all__ = [
    "CommandResult",
    "ExternalTool",
    "MCPServer",
    "ask_user",
    "calculator",
    "delegate",
    "file_tools",
    "list_files",
    "read_file",
    "run_command",
    "shell",
    "shell_tool",
]
