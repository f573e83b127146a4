"""A scripted OpenAI-compatible model server on loopback, for the benchmarks that use HTTP.

The last user message chooses the reply, which is streamed if the request asks for that:

    hang ...        never reply
    endless ...     stream one piece every millisecond, for ever
    sleep S ...     echo the message after S seconds
    essay S N ...   after S seconds, write N one-token words, or as many as the output limit allows
    calls N ...     call the first tool once in each of N turns, then echo the message
    trip N K ...    like `calls N`, but hang once, at the first request after K turns
    speak N D S ... like `calls N`, but answer in D deltas, which are written S seconds apart
    fan N ...       call the first tool N times in one turn, then echo the message
    use TEXT        call the first tool with TEXT as its first argument, then echo the message
    stall TEXT      make the same call, then never reply
    anything else   echo the message

The server bills every reply that it starts, whether or not the client waits for it. It runs in its
own process and parses minimal HTTP in asyncio callbacks, so that it costs far less than the client
being measured. `python -m bench.model_server` prints its URL and serves until its input ends.
"""

import asyncio
import contextlib
import http.client
import itertools
import re
import resource
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple, cast
from urllib.parse import urlsplit

import msgspec

from .roster import ROOT
from .worker.work import spoken_deltas

_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_USAGE = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
# The fields that OpenAI puts in every completion and in every chunk of a stream, beside the id.
_ENVELOPE = {
    "created": 1_800_000_000,
    "model": "bench",
    "service_tier": "default",
    "system_fingerprint": "fp_0123456789",
}
_CHUNKED = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
_SAMPLES: dict[str, Any] = {"boolean": True, "array": [], "object": {}}
_encode = msgspec.json.encode
_BYTES_A_TOKEN = 4
_bill = Counter[str]()
_results = Counter[str]()
_tripped: set[str] = set()
_last_messages: list[dict[str, Any]] = []
_write_times: dict[str, list[float]] = {}
# The reports that are reset when they are read.
_TAKEN: dict[str, dict[str, Any]] = {
    "bill": _bill,
    "results": _results,
    "write times": _write_times,
}
_ids = (f"chatcmpl-{number:029}" for number in itertools.count())


class ModelServer(NamedTuple):
    url: str
    pid: int

    def take_bill(self) -> Counter[str]:
        """Return and reset the counts of `calls`, `prompt_tokens`, `completion_tokens` and
        `tripped`.
        """
        return Counter(self._ask("bill"))

    def take_write_times(self) -> dict[str, list[float]]:
        """Return and forget, for each `speak` prompt, the `time.monotonic` of each delta."""
        return dict(self._ask("write times"))

    def take_results(self) -> Counter[str]:
        """Return and reset the count of each tool result that `calls` and `speak` were sent."""
        return Counter(self._ask("results"))

    def last_messages(self) -> list[dict[str, Any]]:
        return list(self._ask("messages"))

    def last_observations(self) -> list[str]:
        """The tool results in the latest request."""
        return [str(item["content"]) for item in self.last_messages() if item["role"] == "tool"]

    def _ask(self, report: str) -> Any:
        with contextlib.closing(http.client.HTTPConnection(urlsplit(self.url).netloc)) as client:
            client.request("POST", "/report", _encode({"report": report}))
            return msgspec.json.decode(client.getresponse().read())


@contextlib.contextmanager
def model_server() -> Iterator[ModelServer]:
    """Run the server for the length of the block."""
    command, pipe = [sys.executable, "-m", __name__], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=ROOT) as process:
        assert process.stdout is not None
        if not (url := process.stdout.readline().decode().strip()):
            raise RuntimeError("the model server did not start")
        yield ModelServer(url, process.pid)


class _Reply(NamedTuple):
    message: dict[str, Any]
    finish: str
    usage: dict[str, int]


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
        if body.get("report") == "messages":
            return self._send(_ok(b"application/json", _encode(_last_messages)))
        if (report := _TAKEN.get(body.get("report", ""))) is not None:
            self._send(_ok(b"application/json", _encode(dict(report))))
            return report.clear()
        _last_messages[:] = body["messages"]
        text, rounds = _question(body)
        order, _, rest = text.partition(" ")
        if order in ("calls", "speak") and rounds:
            # hercules-trio adds a paragraph that says what is left of the limits.
            _results[str(body["messages"][-1]["content"]).partition("\n")[0]] += 1
        if order == "hang" or (order == "stall" and rounds):
            return
        if order == "trip" and rounds == int(rest.split()[1]) and text not in _tripped:
            _tripped.add(text)
            return _bill.update(tripped=1)
        if order == "endless":
            self._send(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")
            return self._stream_forever()
        reply = _essay(body, text) if order == "essay" else _reply(_message(body, text, rounds))
        _bill.update(reply.usage, calls=1)
        if order == "speak" and body.get("stream") and reply.finish == "stop":
            return self._speak(text, reply)
        response = _response(reply, stream=body.get("stream", False))
        if order in ("sleep", "essay"):
            asyncio.get_running_loop().call_later(float(rest.split()[0]), self._send, response)
        else:
            self._send(response)

    def _speak(self, text: str, reply: _Reply) -> None:
        """Stream the answer as OpenAI does, with one write for each delta."""
        count, gap = text.split()[2:4]
        loop, identifier = asyncio.get_running_loop(), next(_ids)
        start, deltas = loop.time(), spoken_deltas(int(count))
        times = _write_times[text] = []

        def write_next() -> None:
            if self._transport.is_closing():
                return
            if len(times) == len(deltas):
                return self._send(_http_chunk(_ending(identifier, reply)) + _http_chunk(b""))
            data = _http_chunk(_delta(identifier, {"content": deltas[len(times)]}))
            times.append(time.monotonic())
            self._transport.write(data)
            loop.call_at(start + (len(times) + 1) * float(gap), write_next)

        opening = {"role": "assistant", "content": "", "refusal": None}
        self._send(_CHUNKED + _http_chunk(_delta(identifier, opening)))
        loop.call_at(start + float(gap), write_next)

    def _stream_forever(self) -> None:
        if not self._transport.is_closing():
            self._transport.write(b'data: {"choices": [{"delta": {"content": "and on "}}]}\n\n')
            asyncio.get_running_loop().call_later(0.001, self._stream_forever)

    def _send(self, response: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(response)


def _answers_by_tool(body: dict[str, Any]) -> bool:
    """Detect smolagents, which answers through a tool and sends tool results as user messages."""
    return any(tool["function"]["name"] == "final_answer" for tool in body.get("tools") or ())


def _question(body: dict[str, Any]) -> tuple[str, int]:
    """What the user asked, and how many turns the model has had since."""
    messages = body["messages"]
    users = [index for index, item in enumerate(messages) if item["role"] == "user"]
    asked = users[0 if _answers_by_tool(body) else -1]
    content = messages[asked]["content"]
    text = content if isinstance(content, str) else content[0]["text"].removeprefix("New task:\n")
    return text, sum(item["role"] == "assistant" for item in messages[asked:])


def _message(body: dict[str, Any], text: str, rounds: int) -> dict[str, Any]:
    order, _, rest = text.partition(" ")
    calls: list[tuple[str, dict[str, Any]]] = []
    if body.get("tools") and body.get("tool_choice") != "none":
        first = body["tools"][0]["function"]
        if order in ("calls", "trip", "speak") and rounds < int(rest.split()[0]):
            calls = [_sample_call(first, rounds)]
        elif order == "fan" and not rounds:
            calls = [_sample_call(first, number) for number in range(int(rest.split()[0]))]
        elif order in ("use", "stall") and not rounds:
            calls = [_call_with(first, rest)]
        elif _answers_by_tool(body):
            calls = [("final_answer", {"answer": text})]
    if not calls:
        if order == "speak":
            text = "".join(spoken_deltas(int(rest.split()[1])))
        return {"role": "assistant", "content": text}
    asked = [
        {
            "index": index,
            "id": f"call_{rounds}_{index}",
            "type": "function",
            "function": {"name": name, "arguments": _encode(arguments).decode()},
        }
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": None, "tool_calls": asked}


def _call_with(function: dict[str, Any], text: str) -> tuple[str, dict[str, Any]]:
    # This tool of pydantic-ai-harness also needs the name of the agent to delegate to.
    if function["name"] == "delegate_task":
        return function["name"], {"agent_name": "self", "task": text}
    return function["name"], {next(iter(function["parameters"]["properties"])): text}


def _sample_call(function: dict[str, Any], number: int) -> tuple[str, dict[str, Any]]:
    """Build arguments of the right types from `number`, so that no two calls are identical."""
    schema = function["parameters"]
    samples = _SAMPLES | {"integer": number, "number": number}
    return function["name"], {
        name: samples.get(str(schema["properties"][name].get("type")), str(number))
        for name in schema.get("required", ())
    }


def _reply(message: dict[str, Any]) -> _Reply:
    return _Reply(message, "tool_calls" if "tool_calls" in message else "stop", _USAGE)


def _essay(body: dict[str, Any], text: str) -> _Reply:
    wanted = int(text.split()[2])
    words = min(wanted, body.get("max_completion_tokens") or body.get("max_tokens") or wanted)
    read = len(text) // _BYTES_A_TOKEN
    usage = {"prompt_tokens": read, "completion_tokens": words, "total_tokens": read + words}
    message = {"role": "assistant", "content": " ".join(["word"] * words)}
    return _Reply(message, "stop" if words == wanted else "length", usage)


def _response(reply: _Reply, *, stream: bool) -> bytes:
    identifier = next(_ids)
    if stream:
        body = _delta(identifier, reply.message) + _ending(identifier, reply)
        return _ok(b"text/event-stream", body)
    choice = {"index": 0, "message": reply.message, "finish_reason": reply.finish}
    fields = {"id": identifier, "object": "chat.completion", **_ENVELOPE}
    return _ok(b"application/json", _encode(fields | {"choices": [choice], "usage": reply.usage}))


def _event(identifier: str, choices: list[Any], usage: dict[str, int] | None = None) -> bytes:
    fields = {"id": identifier, "object": "chat.completion.chunk", **_ENVELOPE}
    # OpenAI pads each chunk with `obfuscation`, to hide the length of its text.
    fields |= {"choices": choices, "usage": usage, "obfuscation": "Zq3xT"}
    return b"data: %b\n\n" % _encode(fields)


def _delta(identifier: str, delta: dict[str, Any], finish: str | None = None) -> bytes:
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
    return _event(identifier, [choice])


def _ending(identifier: str, reply: _Reply) -> bytes:
    finish, usage = _delta(identifier, {}, reply.finish), _event(identifier, [], reply.usage)
    return finish + usage + b"data: [DONE]\n\n"


def _http_chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def _ok(kind: bytes, body: bytes) -> bytes:
    head = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n"
    return head % (kind, len(body)) + body


def allow_many_sockets() -> None:
    """Raise the limit on open files, for this process and those that it starts."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (10240 if hard < 0 else hard, hard))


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
    allow_many_sockets()
    asyncio.run(_serve())
