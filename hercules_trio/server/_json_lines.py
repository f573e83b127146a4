"""The JSON lines server, which reads lines, queues requests and answers each exactly once.

One task reads the input, and either acts on a line at once or queues it. A second task sends the
queued errors and starts the queued requests. Each running request has its own task, and ends with
one `result` or `error` line. A client that stops reading fills the outbox, which stops the second
task. The queue then fills, which stops the first, so memory stays bounded.

The lines that only act on the store do not queue behind requests. See `_operations.py`.
"""

from collections import OrderedDict, deque
from typing import Any

import trio

from .._agent.agent import Agent
from .._util.errors import ConfigError
from ..config._file import ServeTable
from ..events import Listener
from ._client_tools import ClientTools
from ._codec import InputLine, Refusal, decode, encode_error
from ._operations import Operations
from ._protocol import Cancel, ClientLine, Id, Request, Resume, ToolResult
from ._request import OpenRequest, failure_line
from ._service import QUEUE_BYTES, QUEUE_LENGTH, Service
from ._stdio import Inbox, Outbox

# Trio checks deadlines only between passes of its scheduler, so each pass must stay short. The
# server handles at most `_LINES_PER_PASS` lines in a pass, and uses a thread to decode a line that
# is longer than `_MAX_INLINE_BYTES`.
_LINES_PER_PASS = 256
_MAX_INLINE_BYTES = 2**16


class JsonLinesService(Service):
    def __init__(
        self,
        agent: Agent[Any],
        settings: ServeTable,
        inbox: Inbox,
        outbox: Outbox,
        listener: Listener | None = None,
    ) -> None:
        super().__init__(agent, settings, inbox, outbox, listener)
        self._client_tools = ClientTools(outbox.send, self._interrupt_if_stored)
        # Every request that has had no `result` or `error` yet, and those that wait to start.
        self._requests: dict[Id, OpenRequest] = {}
        self._queue: OrderedDict[Id, OpenRequest] = OrderedDict()
        # Error lines, and requests that were cancelled in the queue. These wait only for room in
        # the outbox, and count towards the queue's limits until they are sent.
        self._replies: deque[bytes | OpenRequest] = deque()
        self._operations = Operations(self, self._can_begin_work)
        self._queued_bytes = 0
        self._running = 0
        self._input_ended = False
        self._decoding = trio.CapacityLimiter(1)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._read, nursery)
            await self._dispatch(nursery)

    def stop(self, failure: str | None = None) -> None:
        super().stop(failure)
        for request in self._requests.values():
            if not (request.cancels_a_stored_run and self.is_open):
                self._prevent_start(request)

    def stop_now(self) -> None:
        super().stop_now()
        self._operations.stop()

    # The reading task.

    async def _read(self, nursery: trio.Nursery) -> None:
        while lines := await self.inbox.receive():
            for count, line in enumerate(lines, 1):
                await self.changes.wait_until(self._queue_has_room)
                self._accept(line, await self._decode(line), nursery)
                self.changes.notify()
                if count % _LINES_PER_PASS == 0:
                    await trio.lowlevel.checkpoint()
            # Lines can be large, so they are freed before the wait for more input.
            del lines, line
        self._input_ended = True
        self._client_tools.end_input()
        self.changes.notify()

    def _queue_has_room(self) -> bool:
        waiting = len(self._queue) + len(self._replies) + self._operations.queued
        size = self._queued_bytes + self._operations.queued_bytes
        return waiting < QUEUE_LENGTH and size < QUEUE_BYTES

    def _is_in_use(self, request_id: Id | None) -> bool:
        return request_id in self._requests or request_id in self._operations

    async def _decode(self, line: InputLine) -> ClientLine | Refusal:
        limit = self.inbox.max_line_bytes
        if len(line.data) <= _MAX_INLINE_BYTES:
            return decode(line, limit)
        return await trio.to_thread.run_sync(decode, line, limit, limiter=self._decoding)

    def _accept(
        self, line: InputLine, message: ClientLine | Refusal, nursery: trio.Nursery
    ) -> None:
        if isinstance(message, Cancel):
            self._cancel(message.id)
            self._operations.cancel(message.id)
        elif isinstance(message, ToolResult):
            self._client_tools.deliver(message)
        elif isinstance(message, Refusal):
            self._refuse(line, message)
        elif self._is_in_use(message.id):
            self._refuse(line, Refusal("duplicate_id", "the id is still in use", message.id))
        elif not isinstance(message, Request | Resume):
            self._operations.start(line, message, nursery)
        else:
            request = OpenRequest(self, message.id, line, has_run_id=message.run_id is not None)
            if message.run_id is not None:
                request.on_begun = self._operations.hold_back(message.run_id)
            self._requests[message.id] = self._queue[message.id] = request
            self._queued_bytes += len(line.data)
            if self.stopped:
                self._prevent_start(request)

    def _refuse(self, line: InputLine, refusal: Refusal) -> None:
        if self._is_in_use(refusal.id):
            # The client would take an error with this id for the end of the earlier request.
            message = f"id {refusal.id!r:.200}: {refusal.message}"
            refusal = Refusal(refusal.code, message)
        self._replies.append(error := encode_error(line.number, refusal))
        self._queued_bytes += len(error)

    def _cancel(self, request_id: Id) -> None:
        if (request := self._requests.get(request_id)) is None:
            return
        request.cancel_scope.cancel()
        if not request.cancels_a_stored_run:
            self._prevent_start(request)
        elif request_id in self._queue:
            self._queue.move_to_end(request_id, last=False)

    def _prevent_start(self, request: OpenRequest) -> None:
        """Answer a request as cancelled, unless it has already reached the agent."""
        request.preparing.cancel()
        if self._queue.pop(request.id, None):
            self._replies.append(request)

    def _interrupt_if_stored(self, request_id: Id) -> None:
        """Interrupt a stored run whose client tools cannot answer, so that it can resume later."""
        if self.inspection.store is not None and (request := self._requests.get(request_id)):
            self.inspection.interrupt(only=request.cancel_scope)

    # The dispatching task.

    async def _dispatch(self, nursery: trio.Nursery) -> None:
        while True:
            await self.changes.wait_until(
                lambda: self._can_reply() or self._can_start() or self._is_done()
            )
            if self._is_done():
                return
            for _ in range(_LINES_PER_PASS):
                if not self._can_reply():
                    break
                if isinstance(reply := self._replies[0], OpenRequest):
                    size = len(reply.line.data)
                    await self._answer(reply)
                else:
                    size = len(reply)
                    self.outbox.send(reply)
                self._replies.popleft()
                self._queued_bytes -= size
            # Only one request starts in each pass. Requests that started together would also take
            # every later step together, which makes long passes.
            if self._can_start():
                _, request = self._queue.popitem(last=False)
                self._queued_bytes -= len(request.line.data)
                self._running += 1
                nursery.start_soon(self._run_request, request)
            self.changes.notify()
            await trio.lowlevel.checkpoint()

    def _can_reply(self) -> bool:
        return bool(self._replies) and self.outbox.has_room()

    def _can_begin_work(self) -> bool:
        # Queued replies go first. Otherwise the error for a bad line could follow the result of a
        # later request with the same id.
        return self.is_open and not self._replies and self.outbox.has_room()

    def _can_start(self) -> bool:
        if not self._queue or not self._can_begin_work():
            return False
        has_free_slot = self._running < self.settings.max_in_flight
        return has_free_slot or next(iter(self._queue.values())).cancels_a_stored_run

    def _is_done(self) -> bool:
        return self._input_ended and not self._queue and not self._replies

    async def _run_request(self, request: OpenRequest) -> None:
        await self._answer(request)
        # A run in the background keeps its slot, and keeps the server up after the input has ended.
        await request.wait_for_background_run()
        self._running -= 1
        self.changes.notify()

    async def _answer(self, request: OpenRequest) -> None:
        """Run a request and send its `result` or `error`."""
        number = request.line.number
        try:
            message = await self._decode(request.line)
            assert isinstance(message, Request | Resume)
            request.line = InputLine(number, b"")
            if self.failure:
                raise ConfigError(self.failure)
            last = await request.answer(message, self._client_tools)
        except BaseException as error:
            last = failure_line(number, request.id, error)
        # There is no checkpoint between these, so the id is free as soon as the client has a reply.
        del self._requests[request.id]
        self.outbox.send(last)
        request.on_begun()
