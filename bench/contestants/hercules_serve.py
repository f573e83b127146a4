"""The adapter for `hercules-trio serve`, which runs in a child process and is driven over pipes.

The CPU that counts is the server's. The tool runs in the server too, so its calls are checked from
the transcript in each result.
"""

import asyncio
import functools
import itertools
import json
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from ..worker.loops import ASYNCIO
from ..worker.service import Client, OnText
from ..worker.spending import INPUT_PRICE, OUTPUT_PRICE
from ..worker.work import HTTP_CALLS, call_log, cpu_seconds, require
from .hercules import config_for
from .hercules_service import ACCOUNT, API_KEY, Service, open_service

LOOP = ASYNCIO


def agent_configuration(url: str) -> str:
    """The text of a `hercules.toml`. Its last table is `[model]`."""
    limits = config_for(HTTP_CALLS)
    return f"""
        [agent]
        tools = ["bench.contestants.hercules:add"]
        max_tool_iterations = {limits.max_tool_iterations}
        max_tool_calls = {limits.max_tool_calls}
        [model]
        name = "bench"
        base_url = "{url}"
        headers = {{ authorization = "Bearer {API_KEY}" }}
    """


def _configuration(service: Service) -> str:
    text = agent_configuration(service.url)
    if service.store_path:
        text += f"""
            prices = {{ input = {INPUT_PRICE}, output = {OUTPUT_PRICE} }}
            [store]
            url = "{service.store_path.name}"
            [accounts.{ACCOUNT.name}]
            max_cost_usd = {ACCOUNT.max_cost_usd}
        """
    return text


@asynccontextmanager
async def over_http(url: str, stored: bool = False) -> AsyncIterator[Client]:
    ids = itertools.count()
    waiting: dict[int, tuple[asyncio.Future[dict[str, Any]], OnText | None]] = {}

    async def ask(prompt: str, on_text: OnText | None = None) -> str:
        number, ended = next(ids), asyncio.get_running_loop().create_future()
        waiting[number] = ended, on_text
        line = {"id": number, "input": prompt, "events": on_text is not None}
        server.stdin.write(json.dumps(line).encode() + b"\n")
        result = await ended
        require(result.get("complete"), f"serve replied {result}")
        call_log.sums += [int(it["content"]) for it in result["messages"] if it["role"] == "tool"]
        service.tokens.append(result["usage"]["input_tokens"] + result["usage"]["output_tokens"])
        return result["answer"]

    async def read() -> None:
        async for data in server.stdout:
            line = json.loads(data)
            if line["type"] != "event":
                waiting.pop(line["id"])[0].set_result(line)
            elif line["event"]["type"] == "text_delta":
                waiting[line["id"]][1](line["event"]["text"])
        require(not waiting, "serve ended before it had answered")

    with open_service(url, stored) as service:
        (service.folder / "hercules.toml").write_text(_configuration(service))
        command, pipe = [sys.executable, "-m", "hercules_trio", "serve"], asyncio.subprocess.PIPE
        server = await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, cwd=service.folder
        )
        async with asyncio.TaskGroup() as group:
            group.create_task(read())
            try:
                yield Client(ask, ask, functools.partial(cpu_seconds, server.pid))
            finally:
                server.stdin.close()
        require(await server.wait() == 0, f"serve exited with status {server.returncode}")
