"""Reads an MCP server's list of tools, through all its pages."""

from mcp import Client, types
from mcp.shared.exceptions import ConnectionClosedError, MCPError

from .._data.errors import ConfigError

MAX_TOOLS = 10_000
_MAX_PAGES = 10_000


async def list_all_tools(client: Client) -> list[types.Tool]:
    tools: list[types.Tool] = []
    cursor = None
    seen: set[str] = set()
    while len(seen) < _MAX_PAGES:
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            if error.code == types.METHOD_NOT_FOUND and client.server_capabilities.tools is None:
                return []  # A server of prompts or resources only.
            if cursor == "" and not isinstance(error, ConnectionClosedError):
                return tools
            raise
        # An empty cursor is a cursor like any other. Yet some servers mean the end by it, and when
        # they are given it, they refuse it or start again.
        if cursor == "" and {t.name for t in page.tools} <= {t.name for t in tools} and page.tools:
            return tools
        tools += page.tools
        if len(tools) > MAX_TOOLS:
            raise ConfigError(f"it lists more than {MAX_TOOLS} tools")
        cursor = page.next_cursor
        if cursor is None or (cursor == "" and cursor in seen):
            return tools
        if cursor in seen:
            raise ConfigError("its list of tools repeats a page without end")
        seen.add(cursor)
    raise ConfigError(f"its list of tools has more than {_MAX_PAGES} pages")
