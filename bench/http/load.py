"""Sends requests to a server over real sockets, and checks every answer and tool call.

The load shares the machine with the server. So while a reply arrives, a client only keeps its bytes
and notes the time. They are parsed after the measurement.
"""

import asyncio
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import msgspec

from ..model_server import ModelServer
from ..roster import BenchmarkError
from ..worker.work import HTTP_CALLS, cpu_seconds, spoken_deltas
from .protocols import Messages, Protocol
from .servers import CLIENT_KEY, Server

_WARM_UP = 3
_LONGEST_SECONDS = 180
# A server may go on working after its reply, as when it saves the run. That counts too.
_SETTLING_SECONDS = 0.02

# The pieces of a reply's body or of its text, each with the `time.monotonic` of its arrival.
Body = list[tuple[float, bytes]]
Text = list[tuple[float, str]]


class Burst(NamedTuple):
    cpu_ms: float
    seconds: float
    # For each prompt, when the client got each piece of text, and how many characters that had.
    arrivals: dict[str, list[tuple[float, int]]]

    def open_at_once(self) -> int:
        """How many streams were between their first and last text when the first one ended."""
        first_end = min(pieces[-1][0] for pieces in self.arrivals.values())
        return sum(pieces[0][0] <= first_end for pieces in self.arrivals.values())


class _Connection(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def post(self, path: str, kind: str, body: bytes) -> Body:
        head = (
            f"POST {path} HTTP/1.1\r\nhost: 127.0.0.1\r\nauthorization: Bearer {CLIENT_KEY}\r\n"
            f"content-type: {kind}\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        self.writer.write(head.encode() + body)
        reader, pieces = self.reader, Body()
        reply = (await reader.readuntil(b"\r\n\r\n")).lower()
        if length := reply.partition(b"content-length:")[2].split()[:1]:
            data = await reader.readexactly(int(length[0]))
            pieces.append((time.monotonic(), data))
        else:
            while size := int(await reader.readuntil(b"\r\n"), 16):
                data = await reader.readexactly(size + 2)
                pieces.append((time.monotonic(), data[:-2]))
            await reader.readexactly(2)
        if (status := int(reply.split()[1])) != 200:
            raise BenchmarkError(
                f"{path} gave {status}: {b''.join(it for _, it in pieces)[:500]!r}"
            )
        return pieces


class Load(NamedTuple):
    """The clients of one protocol of one server."""

    server: Server
    protocol: Protocol
    model: ModelServer

    async def streams(self, at_once: int, deltas: int, gap: float) -> Burst:
        """Stream many answers at once. `cpu_ms` is the server's CPU for each of them."""

        async def burst(calls: int, deltas: int) -> Burst:
            # The model server files the times of its writes under the prompt, so each is unique.
            prompts = [f"speak {calls} {deltas} {gap} {uuid.uuid4().hex}" for _ in connections]
            began, cpu = time.monotonic(), cpu_seconds(self.server.pid)
            bodies = await asyncio.gather(
                *(
                    self._ask(connection, [], prompt, stream=True)
                    for connection, prompt in zip(connections, prompts, strict=True)
                )
            )
            cpu_ms, seconds = await self._cpu_ms_since(cpu) / at_once, time.monotonic() - began
            expected, arrivals = "".join(spoken_deltas(deltas)), {}
            for prompt, body in zip(prompts, bodies, strict=True):
                text = checked_text(self.protocol, body, expected, stream=True)
                arrivals[prompt] = [(when, len(piece)) for when, piece in text]
            check_calls(self.model.take_results(), at_once, calls)
            return Burst(cpu_ms, seconds, arrivals)

        async with self._connected(at_once) as connections:
            # A server that has been running has its imports done and its connections open.
            await burst(calls=1, deltas=3)
            return await burst(HTTP_CALLS, deltas)

    async def turns(self, count: int, calls: int, history: Messages) -> float:
        """The CPU milliseconds for each of `count` requests, which are made one at a time."""
        stream = self.protocol.whole is None

        async def batch(count: int) -> float:
            prompts = [f"calls {calls} {uuid.uuid4().hex}" for _ in range(count)]
            cpu = cpu_seconds(self.server.pid)
            bodies = [await self._ask(connection, history, it, stream=stream) for it in prompts]
            cpu_ms = await self._cpu_ms_since(cpu) / count
            for prompt, body in zip(prompts, bodies, strict=True):
                checked_text(self.protocol, body, prompt, stream=stream)
            check_calls(self.model.take_results(), count, calls)
            check_history(self.model.last_messages(), history)
            return cpu_ms

        async with self._connected(1) as [connection]:
            await batch(min(count, _WARM_UP))
            return await batch(count)

    async def _ask(
        self, connection: _Connection, history: Messages, prompt: str, *, stream: bool
    ) -> Body:
        messages = [*history, {"role": "user", "content": prompt}]
        return await connection.post(self.protocol.path, *self.protocol.encode(messages, stream))

    async def _cpu_ms_since(self, start: float) -> float:
        await asyncio.sleep(_SETTLING_SECONDS)
        return (cpu_seconds(self.server.pid) - start) * 1000

    @asynccontextmanager
    async def _connected(self, count: int) -> AsyncIterator[list[_Connection]]:
        connections: list[_Connection] = []
        try:
            async with asyncio.timeout(_LONGEST_SECONDS):
                for _ in range(count):
                    opened = await asyncio.open_connection("127.0.0.1", self.server.port)
                    connections.append(_Connection(*opened))
                yield connections
        except (EOFError, OSError) as error:
            raise BenchmarkError(f"{self.protocol.path} gave no whole reply: {error!r}") from None
        finally:
            for connection in connections:
                connection.writer.close()


def _events(body: Body) -> Iterator[tuple[float, dict[str, Any]]]:
    """The data of each server-sent event, with the time at which its last byte arrived."""
    rest = b""
    for when, data in body:
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                yield when, msgspec.json.decode(line.removeprefix(b"data: "))


def checked_text(protocol: Protocol, body: Body, expected: str, *, stream: bool) -> Text:
    """The pieces of an answer. They must add up to `expected`, in a run that has succeeded."""
    if stream:
        events = list(_events(body))
        if not any(protocol.is_success(event) for _, event in events):
            raise BenchmarkError(f"a stream of {protocol.path} ended with {events[-1:]}")
        text = [(when, piece) for when, event in events if (piece := protocol.delta(event))]
    else:
        assert protocol.whole is not None
        reply = msgspec.json.decode(b"".join(data for _, data in body))
        text = [(body[-1][0], protocol.whole(reply))]
    if (answer := "".join(piece for _, piece in text)) != expected:
        raise BenchmarkError(f"the answer of {protocol.path} was {answer!r}, not {expected!r}")
    return text


def check_calls(results: Counter[str], requests: int, calls: int) -> None:
    """Check that the model was sent the right result of each call of each request, once."""
    if results != {str(2 * turn): requests for turn in range(calls)}:
        raise BenchmarkError(f"{requests} requests of {calls} calls gave the results {results}")


def check_history(sent: list[dict[str, Any]], history: Messages) -> None:
    """A server that left out some of the history would have done less work."""
    contents = [it["content"] for it in sent if it["role"] in ("user", "assistant")]
    if contents[: len(history)] != [it["content"] for it in history]:
        raise BenchmarkError("the model was not sent the whole history")
