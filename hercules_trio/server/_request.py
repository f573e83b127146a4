"""Turns a `request` or `resume` line into a call of the agent, and the result back into a line.

`JsonLinesService` decides when each request starts, and reports the errors that are raised here.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import trio
from msgspec.structs import replace

from .._history import valid_history
from .._run.events import combine_listeners
from .._tool.tool import Answer, Decision, Deny, Tool
from .._types.account import with_lowest_caps
from .._types.errors import RunInUse
from .._types.limits import capped, limits_of, overridden
from .._types.messages import UserMessage, version_for, with_notes_marked
from .._types.result import NO_USAGE, Result
from .._util.errors import ConfigError
from ..events import Event, RunStarted
from ._client_tools import ClientTools
from ._codec import InputLine, Refusal, encode, encode_error, encode_result
from ._protocol import DetailedDecision, EventLine, Id, Request, ResultHead, Resume
from ._service import NEVER_STARTED, Service, describe_failure
from ._stdio import EVENT_BACKLOG_BYTES


class OpenRequest:
    """A request that is queued or running.

    While it is queued, it holds only its undecoded line, whose size the queue's limit can count.
    """

    __slots__ = (
        "_arrived_at",
        "_background_run_id",
        "_dropped_events",
        "_has_run_id",
        "_service",
        "cancel_scope",
        "id",
        "line",
        "on_begun",
        "preparing",
    )

    def __init__(
        self, service: Service, request_id: Id, line: InputLine, *, has_run_id: bool
    ) -> None:
        self.id = request_id
        self.line = line
        # Cancelling this keeps the request from reaching the agent, and has no effect afterwards.
        self.preparing = trio.CancelScope()
        # This is passed to the agent. Cancelling it finishes a stored run permanently.
        self.cancel_scope = trio.CancelScope()
        # Called once the store can be asked about the run, and again after the last line is sent.
        self.on_begun: Callable[[], None] = _do_nothing
        self._service = service
        self._has_run_id = has_run_id
        self._arrived_at = trio.current_time()
        self._dropped_events = 0
        self._background_run_id: str | None = None

    @property
    def cancels_a_stored_run(self) -> bool:
        """Whether the client has cancelled a request that names a run.

        Such a request must still go to the agent, which finishes the run in the store. Otherwise
        the effect of a `cancel` would depend on whether the request had left the queue.
        """
        return self._has_run_id and self.cancel_scope.cancel_called

    async def answer(self, request: Request | Resume, client_tools: ClientTools) -> bytes:
        """Return the `result` line. Raises `ConfigError` or `RunInUse` if it cannot start."""
        if self._service.inspection.store is None:
            _check_needs_no_store(request)
        tools = []
        if not self.preparing.cancel_called and request.tools:
            with self.preparing:
                tools = [await client_tools.declare(self.id, tool) for tool in request.tools]
        queued_seconds = trio.current_time() - self._arrived_at
        if self.preparing.cancel_called:
            result = _never_started(request, self._service)
        else:
            result = await self._call_agent(request, tools, client_tools)
        return encode_result(ResultHead(self.id, queued_seconds, self._dropped_events), result)

    async def wait_for_background_run(self) -> None:
        """Wait for the run, if `answer` has left it going in this process."""
        if self._background_run_id is not None and not self._service.is_drained:
            # The run may have been deleted, or the store may have failed. Either one stops it.
            with suppress(ConfigError):
                await self._service.agent.wait_for(self._background_run_id)

    async def _call_agent(
        self, request: Request | Resume, tools: Sequence[Tool], client_tools: ClientTools
    ) -> Result[Any]:
        agent, inspection = self._service.agent, self._service.inspection
        watcher = None
        if wait := request.wait is not False:
            self.on_begun()
        if tools and inspection.store is not None:
            # A sub-agent may have a tool of its own under one of these names.
            names = {tool.name for tool in tools} - inspection.tool_names()
            watcher = client_tools.watch_for_unanswerable(self.id, names)
        listener = combine_listeners(
            self._send_event if request.events else None,
            None if wait else self._note_background_run,
            self._service.listener,
            watcher,
        )
        # `resume` lets an account replace another of the same name. Joining the client's accounts
        # with the configured ones first keeps the client from raising a configured cap.
        accounts = with_lowest_caps(inspection.accounts, request.accounts or ())
        if isinstance(request, Resume):
            # A finished run, or a paused run with no new decision, just returns its saved result.
            # No events are sent for it.
            return await agent.resume(
                request.run_id,
                {call: _decision(given) for call, given in (request.decisions or {}).items()},
                on_event=listener,
                cancel_scope=self.cancel_scope,
                tools=tools,
                output_type=request.output_schema,
                accounts=accounts,
                wait=wait,
            )
        return await agent.handle(
            request.text,
            request.options,
            history=with_notes_marked(request.history or ()),
            skill=request.skill,
            instructions=request.instructions,
            on_event=listener,
            cancel_scope=self.cancel_scope,
            tools=tools,
            run_id=request.run_id,
            after=request.after,
            attachments=request.attachments or (),
            accounts=accounts,
            output_type=request.output_schema,
            conversation=request.conversation,
            metadata=request.metadata,
            allowed_tools=request.allowed_tools,
            wait=wait,
        )

    def _note_background_run(self, event: Event) -> None:
        # A `queued` result does not show that the run is here, since an answer to a run that
        # another process has gets one too.
        if isinstance(event, RunStarted):
            self._background_run_id = event.run_id

    def _send_event(self, event: Event) -> None:
        outbox = self._service.outbox
        # Once an event is dropped, so are all later events, so that streamed text has no gaps.
        if self._dropped_events or outbox.backlog >= EVENT_BACKLOG_BYTES:
            self._dropped_events += 1
        else:
            outbox.send(encode(EventLine(self.id, event)))


def failure_line(number: int, request_id: Id, error: BaseException) -> bytes:
    """The `error` line for what the agent or the store has raised. A cancellation is raised."""
    if isinstance(error, ConfigError):
        return encode_error(number, Refusal("cannot_start", str(error), request_id))
    if isinstance(error, RunInUse):
        return encode_error(number, Refusal("run_in_use", str(error), request_id), error)
    return encode_error(number, Refusal("internal", describe_failure(error), request_id))


def needs_a_store(what: str) -> ConfigError:
    """The agent would refuse such a line too, but its advice is for Python programmers."""
    return ConfigError(
        f"{what} needs a store: start the server with --store runs.db, "
        "or set `url` under [store] in its configuration"
    )


def _do_nothing() -> None:
    pass


def _check_needs_no_store(request: Request | Resume) -> None:
    if isinstance(request, Resume):
        what = "`resume`"
    elif request.run_id is not None or request.after is not None:
        what = "`after`" if request.run_id is None else "`run_id`"
    elif request.conversation is not None:
        what = "`conversation`"
    elif request.wait is False:
        what = '`"wait": false`'
    elif request.accounts:
        what = "`accounts`"
    elif any(tool.needs_approval for tool in request.tools or ()):
        what = "`needs_approval`"
    else:
        return
    raise needs_a_store(what)


def _decision(given: bool | DetailedDecision) -> Decision:
    if isinstance(given, bool):
        return given
    if given.arguments is not None:
        return given.arguments
    return Answer(given.answer) if given.deny is None else Deny(given.deny)


def _never_started(request: Request | Resume, service: Service) -> Result[Any]:
    """Build the result of a request that was cancelled before it reached the agent.

    `Agent.handle` cannot be used for this, since the agent may not be open. The result has no
    `run_id`, which shows the client that nothing in the store has changed.
    """
    messages, options = [], None
    if isinstance(request, Request):
        messages, options = valid_history(request.history or ()), request.options
        if request.text is not None:
            messages.append(UserMessage(request.text, tuple(request.attachments or ())))
    limits = overridden(limits_of(service.agent.config), options)
    return Result(
        answer=NEVER_STARTED,
        stop_reason="cancelled",
        exhausted=[],
        complete=False,
        output=None,
        error=None,
        skill=None,
        usage=replace(NO_USAGE, cost_usd=0.0 if service.inspection.is_priced() else None),
        limits=capped(limits, service.settings.ceiling),
        elapsed_seconds=0.0,
        steps=[],
        messages=messages,
        abandoned=[],
        version=version_for(messages),
    )
