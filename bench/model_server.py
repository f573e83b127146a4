"""An OpenAI-compatible model on loopback, in a process of its own, for benchmarks.

The last user message decides the reply, streamed or not:

    hang ...        nothing, until the client hangs up
    sleep S ...     the message itself, after S seconds
    calls N ...     N rounds of the first tool on offer, and then the message itself
    anything else   the message itself

It parses just enough HTTP, on asyncio's callbacks, to cost far less than the client that is being
measured. `python -m bench.model_server` prints its base URL, and serves until its input ends.
"""

import asyncio
import contextlib
import re
import resource
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import msgspec

_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_USAGE = {"prompt_tokens": 10, "completion_tokens": 5}
_SAMPLES: dict[str, Any] = {"boolean": True, "array": [], "object": {}}
_encode = msgspec.json.encode


class ModelServer(NamedTuple):
    url: str
    pid: int


@contextlib.contextmanager
def model_server() -> Iterator[ModelServer]:
    """Run the server for the length of the block."""
    command = [sys.executable, str(Path(__file__).resolve())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        if not (url := process.stdout.readline().decode().strip()):
            raise RuntimeError("the model server did not start")
        yield ModelServer(url, process.pid)


class _Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._received = bytearray()

    def data_received(self, data: bytes) -> None:
        self._received += data
        if (start := self._received.find(b"\r\n\r\n") + 4) < 4:
            return
        length = _LENGTH.search(self._received, 0, start)
        end = start + (int(length[1]) if length else 0)
        if len(self._received) >= end:
            body = msgspec.json.decode(self._received[start:end])
            del self._received[:end]
            self._answer(body)

    def _answer(self, body: dict[str, Any]) -> None:
        messages = body["messages"]
        asked = max(index for index, item in enumerate(messages) if item["role"] == "user")
        text: str = messages[asked]["content"]
        order, _, rest = text.partition(" ")
        amount = rest.partition(" ")[0]
        rounds = sum(item["role"] == "assistant" for item in messages[asked:])
        message: dict[str, Any] = {"role": "assistant", "content": text}
        if order == "calls" and rounds < int(amount) and body.get("tool_choice") != "none":
            message |= {"content": None, "tool_calls": [_call(body["tools"][0], rounds)]}
        response = _response(message, stream=body.get("stream", False))
        if order == "sleep":
            asyncio.get_running_loop().call_later(float(amount), self._send, response)
        elif order != "hang":
            self._send(response)

    def _send(self, response: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(response)


def _call(tool: dict[str, Any], number: int) -> dict[str, Any]:
    """Arguments of the right types that differ by the round, so that no call is a repeat."""
    schema = tool["function"]["parameters"]
    samples = _SAMPLES | {"integer": number, "number": number}
    arguments = {
        name: samples.get(str(schema["properties"][name].get("type")), str(number))
        for name in schema.get("required", ())
    }
    function = {"name": tool["function"]["name"], "arguments": _encode(arguments).decode()}
    return {"index": 0, "id": f"call_{number}", "type": "function", "function": function}


def _response(message: dict[str, Any], *, stream: bool) -> bytes:
    finish = "tool_calls" if "tool_calls" in message else "stop"
    if stream:
        chunks = (
            {"choices": [{"index": 0, "delta": message, "finish_reason": None}]},
            {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]},
            {"choices": [], "usage": _USAGE},
        )
        body = b"".join(b"data: %b\n\n" % data for data in (*map(_encode, chunks), b"[DONE]"))
    else:
        choice = {"index": 0, "message": message, "finish_reason": finish}
        body = _encode({"id": "1", "model": "bench", "choices": [choice], "usage": _USAGE})
    kind = b"text/event-stream" if stream else b"application/json"
    head = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n"
    return head % (kind, len(body)) + body


async def _serve() -> None:
    loop = asyncio.get_running_loop()
    server = await loop.create_server(_Connection, "127.0.0.1", 0, backlog=4096)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", flush=True)
    ended = asyncio.Event()

    def wait_for_the_end() -> None:
        sys.stdin.buffer.read()
        loop.call_soon_threadsafe(ended.set)

    threading.Thread(target=wait_for_the_end, daemon=True).start()
    await ended.wait()
    server.close()


if __name__ == "__main__":
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (10240 if hard < 0 else hard, hard))
    asyncio.run(_serve())
