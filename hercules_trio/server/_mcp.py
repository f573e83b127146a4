"""`serve --mcp`, which offers the agent as the only tool of an MCP server.

The official SDK implements the protocol, and reads and writes through the inbox and the outbox.
Each call of the tool is one request to the agent.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from importlib.metadata import version
from typing import Any

import msgspec
import trio
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server

from .._agent.agent import Agent
from .._run.events import combine_listeners
from .._types.errors import ToolError
from .._types.result import PendingCall, Result
from .._util.errors import ConfigError, suggest
from .._util.secrets import redact
from .._util.text import one_line
from .._util.trio_helpers import open_plain_nursery
from ..config._file import ServeTable
from ..events import Event, Listener, StepStarted
from ._codec import as_line, leading_id, too_long_message
from ._service import NEVER_STARTED, QUEUE_BYTES, QUEUE_LENGTH, Service, describe_failure
from ._stdio import Inbox, Outbox

# Many clients abandon a call after a time with no progress notification.
HEARTBEAT_SECONDS = 3.0
_MAX_UNSENT_STEPS = 64
# The fields of `Result` in a reply. A client shows the whole reply to its own model, so the
# transcript and the steps are left out.
_REPORTED_FIELDS = (
    "answer",
    "stop_reason",
    "complete",
    "exhausted",
    "usage",
    "elapsed_seconds",
    "run_id",
    "pending",
)
# How long shutdown waits for the last responses. The SDK sends a response some time after the
# handler returns, and gives no signal when it has.
_RESPONSE_SECONDS = 0.05


class MCPService(Service):
    def __init__(
        self,
        agent: Agent[Any],
        settings: ServeTable,
        inbox: Inbox,
        outbox: Outbox,
        listener: Listener | None = None,
    ) -> None:
        super().__init__(agent, settings, inbox, outbox, listener)
        # This supplies the name, description and parameters. The tool itself is never invoked.
        self._tool = agent.as_tool(description=settings.description)
        self._slots = trio.CapacityLimiter(settings.max_in_flight)
        self._calls = self._queued_chars = 0
        self._input_ended = False

    def on_signal(self) -> None:
        self.stop()
        # An MCP client closes the input, sends SIGTERM if the server lingers, and soon afterwards
        # kills it. Draining any longer would leave no time to end the tools' processes.
        if self._input_ended:
            self.stop_now()

    async def run(self) -> None:
        server: Server[Any] = Server(
            "hercules-trio",
            version=version("hercules-trio"),
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
        )
        # The SDK's own reader has no limit on the length of a line, and cannot be cancelled.
        source: Any = self._lines()
        sink: Any = _Sink(self.outbox)
        try:
            async with stdio_server(source, sink) as (incoming, outgoing):
                await server.run(incoming, outgoing, server.create_initialization_options())
        finally:
            await source.aclose()

    async def _lines(self) -> AsyncIterator[str]:
        while lines := await self.inbox.receive():
            for line in lines:
                await self.changes.wait_until(self._has_room)
                if not line.too_long:
                    yield line.data.decode(errors="replace")
                    continue
                problem = too_long_message(self.inbox.max_line_bytes)
                error = {"code": types.INVALID_REQUEST, "message": problem}
                reply = {"jsonrpc": "2.0", "id": leading_id(line.data), "error": error}
                self.outbox.send(as_line(msgspec.json.encode(reply)))
        # In MCP the end of the input means "shut down". The SDK drops the running calls once this
        # iterator ends, so they are stopped and answered first.
        self._input_ended = True
        self.stop()
        await self.changes.wait_until(lambda: not self._calls)
        await trio.sleep(_RESPONSE_SECONDS)

    def _has_room(self) -> bool:
        waiting = self._calls - self._slots.borrowed_tokens
        has_room = waiting < QUEUE_LENGTH and self._queued_chars < QUEUE_BYTES
        return has_room and self.outbox.has_room()

    async def _list_tools(
        self, context: ServerRequestContext[Any], params: types.PaginatedRequestParams | None
    ) -> types.ListToolsResult:
        spec = self._tool.spec()
        tool = types.Tool(
            name=spec.name, description=spec.description, input_schema=spec.parameters
        )
        return types.ListToolsResult(tools=[tool])

    async def _call_tool(
        self, context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        """The SDK cancels this when the client cancels the call."""
        if params.name != self._tool.name:
            hint = suggest(params.name, [self._tool.name])
            raise MCPError(types.INVALID_PARAMS, f"no tool is named {params.name[:80]!r}{hint}")
        self._calls += 1
        try:
            self._tool.bind(arguments := params.arguments or {})
            result = await self._with_progress(str(arguments["task"]), context)
        except (ConfigError, ToolError) as error:
            return _reply(one_line(redact(str(error)), 1000), failed=True)
        except BaseException as error:
            return _reply(describe_failure(error), failed=True)
        finally:
            self._calls -= 1
            self.changes.notify()
        reported = msgspec.to_builtins({name: getattr(result, name) for name in _REPORTED_FIELDS})
        text = _pause_notice(result) if result.pending else result.detail or result.answer
        return _reply(text, reported, failed=result.stop_reason != "answered")

    async def _with_progress(self, task: str, context: ServerRequestContext[Any]) -> Result[Any]:
        progress = Progress(lambda done, text: context.session.report_progress(done, None, text))
        scope = trio.CancelScope()

        async def report() -> None:
            try:
                await progress.report()
            finally:
                # The SDK delivers a client's cancel by cancelling this task. If that reached the
                # request, it would leave a stored run resumable. The request is therefore shielded,
                # and is cancelled through its `cancel_scope`, which finishes the run permanently.
                if not self.is_drained:
                    scope.cancel()

        async with open_plain_nursery() as nursery:
            nursery.start_soon(report)
            with closing(progress):
                async with self._slot(task):
                    with trio.CancelScope(shield=True):
                        result = await self.agent.handle(
                            task,
                            on_event=combine_listeners(progress, self.listener),
                            cancel_scope=scope,
                        )
        return result

    @asynccontextmanager
    async def _slot(self, task: str) -> AsyncIterator[None]:
        """Wait until the agent is open, and hold one of the `max_in_flight` slots."""
        self._queued_chars += len(task)
        try:
            await self.changes.wait_until(lambda: self.is_open or self.stopped)
            await self._slots.acquire()
        finally:
            self._queued_chars -= len(task)
        try:
            if self.stopped:
                raise ConfigError(self.failure or NEVER_STARTED)
            yield
        finally:
            self._slots.release()


class Progress:
    """A listener that sends a notification as each step starts, unless the client is far behind.

    Heartbeats are sent between steps. MCP requires each progress value to exceed the last, so the
    heartbeats after step 2 have the values 2.5, 2.67, 2.75 and so on.
    """

    def __init__(self, send: Callable[[float, str], Awaitable[None]]) -> None:
        self._send = send
        self._steps, self._unsent = trio.open_memory_channel[StepStarted](_MAX_UNSENT_STEPS)

    def __call__(self, event: Event) -> None:
        backlog = self._steps.statistics().current_buffer_used
        if isinstance(event, StepStarted) and backlog < _MAX_UNSENT_STEPS:
            self._steps.send_nowait(event)

    def close(self) -> None:
        self._steps.close()

    async def report(self) -> None:
        """Send notifications until `close` has been called and every queued step is sent."""
        number, heartbeats, activity = 0, 0, "waiting to start"
        while True:
            with trio.move_on_after(HEARTBEAT_SECONDS) as silence:
                try:
                    step = await self._unsent.receive()
                except trio.EndOfChannel:
                    return
                number, heartbeats, activity = number + 1, 0, f"{step.kind} {step.name}"
            heartbeats += silence.cancelled_caught
            await self._send(number + heartbeats / (heartbeats + 1), activity)


class _Sink:
    """The two methods of a file that the SDK needs to write its lines."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox

    async def write(self, line: str) -> None:
        self._outbox.send(as_line(line.removesuffix("\n").encode()))

    async def flush(self) -> None:
        await self._outbox.changes.wait_until(self._outbox.has_room)


def _pause_notice(result: Result[Any]) -> str:
    """Describe a paused run in text, since some clients show their model nothing else.

    The text deliberately does not say how to approve the calls, as that is for a person to do.
    """
    lines = [result.detail, f"\nThe run {result.run_id} is saved."]
    for kind, heading in (
        ("approval", "These calls wait for a person's decision:"),
        ("input", "These calls have run, and wait for an answer:"),
    ):
        if calls := [_describe(call) for call in result.pending if call.kind == kind]:
            lines += (heading, *calls)
    lines.append(
        "That cannot be given here. Do not send the task again: it would start another run."
    )
    return "\n".join(lines)


def _describe(call: PendingCall) -> str:
    arguments = one_line(msgspec.json.encode(call.arguments).decode(), 1000)
    reason = f" ({one_line(call.reason, 1000)})" if call.kind == "input" else ""
    return f"- {call.id}: {call.name} {arguments}{reason}"


def _reply(text: str, reported: object = None, *, failed: bool) -> types.CallToolResult:
    content = types.TextContent(type="text", text=text)
    structured: dict[str, Any] = {} if reported is None else {"structured_content": reported}
    return types.CallToolResult(content=[content], is_error=failed, **structured)
