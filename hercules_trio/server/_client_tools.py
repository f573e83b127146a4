"""Tools that the client runs: a `tool_call` line out, and a `tool_result` line back."""

import itertools
from collections.abc import Callable, Container
from typing import Any

import msgspec
import trio

from .._bounds.context import LoopContext
from .._bounds.place import current_place
from .._data.errors import ToolError
from .._tool.tool import SchemaTool
from ..events import Event, Listener, StepStarted
from ._encode import encode
from ._protocol import Id, ToolCallLine, ToolCancelLine, ToolDeclaration, ToolResult

_NO_MORE_INPUT = "the client has closed its input, so this tool cannot answer"


class _Awaited:
    def __init__(self) -> None:
        self.settled = trio.Event()
        self.result: ToolResult | None = None


class ClientTool(SchemaTool):
    client: "ClientTools"
    request_id: Id

    def runs_as(self) -> str:
        return "a tool of the client"

    async def invoke(self, bound: dict[str, Any], ctx: LoopContext) -> Any:
        return await self.client.call(self.request_id, self.name, bound, ctx)


class ClientTools:
    """A session's declared tools and awaited calls.

    Call ids are the session's own. A model's repeat across nested runs, and across requests that
    reuse an id, where a late result would answer the wrong call.

    Args:
        on_stranded: Hears of a request whose call can get no result, since the input has ended.
            Unless it interrupts that request, the call fails.
    """

    def __init__(self, send: Callable[[bytes], None], on_stranded: Callable[[Id], None]) -> None:
        self._send = send
        self._on_stranded = on_stranded
        self._numbers = itertools.count(1)
        self._awaited: dict[tuple[Id, str], _Awaited] = {}
        self._input_ended = False

    async def declare(self, request_id: Id, declaration: ToolDeclaration) -> ClientTool:
        """The tool for one request. Raises `ConfigError`, and can be cancelled."""
        # A request may bring hundreds, and a large schema takes milliseconds to check.
        await trio.lowlevel.checkpoint()
        tool = _make(declaration)
        tool.client, tool.request_id = self, request_id
        return tool

    def lookout(self, request_id: Id, names: Container[str]) -> Listener:
        """A listener that reports a stranded call while a stored run can still withdraw it.

        Once `call` is reached, the store has the call as started, and its approval as used.
        """

        def hear(event: Event) -> None:
            is_call = (
                isinstance(event, StepStarted) and event.kind == "tool" and event.name in names
            )
            if is_call and self._input_ended:
                self._on_stranded(request_id)

        return hear

    async def call(
        self, request_id: Id, name: str, arguments: dict[str, Any], ctx: LoopContext
    ) -> Any:
        """Ask the client, and wait. Cancellation sends `tool_cancel`."""
        if self._input_ended:
            self._on_stranded(request_id)
            await trio.lowlevel.checkpoint_if_cancelled()
            raise ToolError(_NO_MORE_INPUT)
        call_id = f"client_{next(self._numbers)}"
        place = current_place()
        line = ToolCallLine(
            request_id,
            call_id,
            name,
            arguments,
            ctx.remaining_seconds,
            step=place.step if place else None,
            idempotency_key=ctx.idempotency_key,
        )
        self._send(encode(line))
        awaited = self._awaited[request_id, call_id] = _Awaited()
        try:
            await awaited.settled.wait()
        finally:
            del self._awaited[request_id, call_id]
            if awaited.result is None:
                self._send(encode(ToolCancelLine(request_id, call_id)))
        if awaited.result is None:
            raise ToolError(f"{_NO_MORE_INPUT}; its outcome is unknown")
        output = "" if awaited.result.output is None else awaited.result.output
        if awaited.result.is_error:
            text = output if isinstance(output, str) else msgspec.json.encode(output).decode()
            raise ToolError(text or f"{name} failed")
        if attachments := awaited.result.attachments:
            return [output, *attachments]
        return output

    def deliver(self, result: ToolResult) -> None:
        """A result that is late, repeated or for no call is ignored."""
        awaited = self._awaited.get((result.id, result.call_id))
        if awaited and not awaited.settled.is_set():
            awaited.result = result
            awaited.settled.set()

    def end_input(self) -> None:
        """No result can come now, so no call should wait for its deadline."""
        self._input_ended = True
        stranded = {key[0] for key, awaited in self._awaited.items() if awaited.result is None}
        # First, so that an interruption reaches a call before the failure does.
        for request_id in stranded:
            self._on_stranded(request_id)
        for awaited in self._awaited.values():
            awaited.settled.set()


def _make(declaration: ToolDeclaration) -> ClientTool:
    return ClientTool(
        declaration.name,
        declaration.description or "",
        declaration.parameters or {"type": "object", "properties": {}},
        timeout_seconds=declaration.timeout_seconds,
        needs_approval=bool(declaration.needs_approval),
        repeatable=bool(declaration.repeatable),
    )
