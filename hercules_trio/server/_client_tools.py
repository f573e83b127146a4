"""Tools that the client of the JSON lines server runs.

A request declares these tools. To the agent each is an ordinary tool, which sends a `tool_call`
line and waits for the matching `tool_result` line.

Once the input has ended, no result can arrive. A stored run that needs one is then interrupted, and
keeps the approvals of calls that have not started. Without a store the call fails, and an open call
gets a `tool_cancel`.
"""

import itertools
from collections.abc import Callable, Container
from typing import Any

import msgspec
import trio

from .._limits.context import LoopContext, current_context
from .._run.context import is_called_by_a_script
from .._tool.tool import SchemaTool
from .._types.errors import ToolError
from ..events import Event, Listener, StepStarted
from ._codec import encode
from ._protocol import Id, ToolCallLine, ToolCancelLine, ToolDeclaration, ToolResult

_NO_MORE_INPUT = "the client has closed its input, so this tool cannot answer"


class ClientTools:
    """Makes the tools that requests declare, and matches their calls with the client's results.

    The server numbers the calls itself. A model's call ids repeat across nested runs, and across
    requests that reuse an id, so a late result could answer the wrong call.

    Args:
        send: Sends a line to the client.
        on_unanswerable: Called with the id of a request that needs a result after the input has
            ended. Unless this interrupts the request, the call fails.
    """

    def __init__(
        self, send: Callable[[bytes], None], on_unanswerable: Callable[[Id], None]
    ) -> None:
        self._send = send
        self._on_unanswerable = on_unanswerable
        self._numbers = itertools.count(1)
        self._open_calls: dict[tuple[Id, str], _OpenCall] = {}
        self._input_ended = False

    async def declare(self, request_id: Id, declaration: ToolDeclaration) -> "ClientTool":
        """Make a tool for one request. Raises `ConfigError` for an invalid declaration."""
        # A request may declare hundreds of tools, and a large schema takes milliseconds to check.
        await trio.lowlevel.checkpoint()
        tool = ClientTool(
            declaration.name,
            declaration.description or "",
            declaration.parameters or {"type": "object", "properties": {}},
            timeout_seconds=declaration.timeout_seconds,
            needs_approval=bool(declaration.needs_approval),
            repeatable=bool(declaration.repeatable),
        )
        tool.client, tool.request_id = self, request_id
        return tool

    def watch_for_unanswerable(self, request_id: Id, names: Container[str]) -> Listener:
        """Return a listener that reports an unanswerable call just before it starts.

        By the time `call` runs, the store has the call as started and its approval as used. A run
        that is interrupted from this listener can still withdraw the call.
        """

        def on_event(event: Event) -> None:
            is_call = (
                isinstance(event, StepStarted) and event.kind == "tool" and event.name in names
            )
            if is_call and self._input_ended:
                self._on_unanswerable(request_id)

        return on_event

    async def call(
        self, request_id: Id, name: str, arguments: dict[str, Any], ctx: LoopContext
    ) -> Any:
        """Send a `tool_call` and wait for its result. Cancellation sends `tool_cancel`."""
        if self._input_ended:
            self._on_unanswerable(request_id)
            await trio.lowlevel.checkpoint_if_cancelled()
            raise ToolError(_NO_MORE_INPUT)
        call_id = f"client_{next(self._numbers)}"
        context = current_context()
        line = ToolCallLine(
            request_id,
            call_id,
            name,
            arguments,
            ctx.remaining_seconds,
            step=context.step if context else None,
            idempotency_key=ctx.idempotency_key,
        )
        self._send(encode(line))
        call = self._open_calls[request_id, call_id] = _OpenCall()
        try:
            await call.done.wait()
        finally:
            del self._open_calls[request_id, call_id]
            if call.result is None:
                self._send(encode(ToolCancelLine(request_id, call_id)))
        if call.result is None:
            raise ToolError(f"{_NO_MORE_INPUT}; its outcome is unknown")
        output = call.result.output
        if output is None and (call.result.is_error or not is_called_by_a_script()):
            output = ""
        if call.result.is_error:
            text = output if isinstance(output, str) else msgspec.json.encode(output).decode()
            raise ToolError(text or f"{name} failed")
        if attachments := call.result.attachments:
            return [output, *attachments]
        return output

    def deliver(self, result: ToolResult) -> None:
        """Pass a result to its call. Late, duplicate and unmatched results are ignored."""
        call = self._open_calls.get((result.id, result.call_id))
        if call and not call.done.is_set():
            call.result = result
            call.done.set()

    def end_input(self) -> None:
        """End the open calls now, since they could only wait for their deadlines."""
        self._input_ended = True
        # Requests are interrupted first, so that their calls are cancelled before they can fail.
        for request_id in {key[0] for key, call in self._open_calls.items() if call.result is None}:
            self._on_unanswerable(request_id)
        for call in self._open_calls.values():
            call.done.set()


class ClientTool(SchemaTool):
    """A tool of one request. `ClientTools.declare` sets the two attributes."""

    client: ClientTools
    request_id: Id

    def runs_as(self) -> str:
        return "a tool of the client"

    async def invoke(self, bound: dict[str, Any], ctx: LoopContext) -> Any:
        return await self.client.call(self.request_id, self.name, bound, ctx)


class _OpenCall:
    def __init__(self) -> None:
        self.done = trio.Event()
        self.result: ToolResult | None = None
