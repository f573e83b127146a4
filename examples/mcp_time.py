"""Calls a tool of an MCP server. Needs `pip install ".[mcp]" mcp-server-time`."""

import trio

from hercules_trio import Agent
from hercules_trio.testing import ScriptedModel, call
from hercules_trio.tools import MCPServer


async def main() -> None:
    model = ScriptedModel(
        [
            call("get_current_time", timezone="Asia/Tokyo"),
            lambda request: f"The server says: {request.messages[-1].content}",
        ]
    )
    async with Agent(model, tools=[MCPServer("time", command=["mcp-server-time"])]) as agent:
        result = await agent.handle("What time is it in Tokyo?")
    print(result.answer)


if __name__ == "__main__":
    trio.run(main)
