"""Answers the JSON lines that act on stored runs: sending, watching, listing, deleting and so on.

Each of these operations is one method of the agent or its store. They cannot queue behind requests,
because a message for a running request would then wait for that very request to end. So each gets a
task at once, and they have limits of their own.

A client may write a request and a `watch` of its run together, or several messages for one run. An
operation therefore waits for the earlier lines that name the same `run_id`.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, cast

import trio
from msgspec import Struct, field

from .._util.errors import ConfigError
from ._codec import InputLine, Refusal, encode, encode_error, encode_result
from ._protocol import (
    CancelRun,
    Delete,
    DeletedLine,
    EventLine,
    Id,
    ListRuns,
    Operation,
    ResultHead,
    RunCancelledLine,
    RunsLine,
    Send,
    SentLine,
    WaitFor,
    Watch,
    WatchEndedLine,
)
from ._request import failure_line, needs_a_store
from ._service import Service

if TYPE_CHECKING:
    from .._types.details import RunStatus

# How many `watch` and `wait_for` may be open. They can last for hours, so any more are refused.
MAX_WATCHES = 10_000
# How many of the other operations run at once. The rest count towards the limits of the queue.
_MAX_RUNNING = 32


class _OpenOperation(Struct, eq=False):
    message: Operation
    line_number: int
    size: int
    # This is set once the earlier lines for the same run have had their effect.
    turn: trio.Event = field(default_factory=trio.Event)
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    has_begun: bool = False


class Operations:
    """The operations that have not been answered yet.

    Args:
        service: Has the agent and the outbox.
        can_begin: Whether the agent is open, and the outbox can take more.
    """

    def __init__(self, service: Service, can_begin: Callable[[], bool]) -> None:
        # The number of operations that have not begun, and the size of their lines.
        self.queued = self.queued_bytes = 0
        self._service, self._can_begin = service, can_begin
        self._open: dict[Id, _OpenOperation] = {}
        # For each run, the turns of the lines that name it and have yet to take effect, in order.
        self._turns: dict[str, OrderedDict[trio.Event, None]] = {}
        self._slots = trio.CapacityLimiter(_MAX_RUNNING)
        self._watches = 0

    def __contains__(self, operation_id: object) -> bool:
        return operation_id in self._open

    def start(self, line: InputLine, message: Operation, nursery: trio.Nursery) -> None:
        operation = self._open[message.id] = _OpenOperation(message, line.number, len(line.data))
        self.queued += 1
        self.queued_bytes += operation.size
        end_turn = self._join_turns(getattr(message, "run_id", None), operation.turn)
        if self._service.is_drained:
            operation.scope.cancel()
        nursery.start_soon(self._answer, operation, end_turn)

    def hold_back(self, run_id: str) -> Callable[[], None]:
        """Make later operations on a run wait, until the function that this returns is called."""
        return self._join_turns(run_id, trio.Event())

    def cancel(self, operation_id: Id) -> None:
        """One that may be changing the store is left to finish, so that its outcome is known."""
        it = self._open.get(operation_id)
        if it and (not it.has_begun or isinstance(it.message, Watch | WaitFor)):
            it.scope.cancel()

    def stop(self) -> None:
        """Interrupting the agent ends each `wait_for` with a result, so those are left alone."""
        for it in self._open.values():
            if not it.has_begun or isinstance(it.message, Watch):
                it.scope.cancel()

    def _join_turns(self, run_id: str | None, turn: trio.Event) -> Callable[[], None]:
        if run_id not in self._turns:
            turn.set()
        if run_id is not None:
            self._turns.setdefault(run_id, OrderedDict())[turn] = None
        return partial(self._end_turn, run_id, turn)

    def _end_turn(self, run_id: str | None, turn: trio.Event) -> None:
        if run_id is None or turn not in (turns := self._turns.get(run_id, OrderedDict())):
            return
        del turns[turn]
        if turns:
            next(iter(turns)).set()
        else:
            del self._turns[run_id]

    async def _answer(self, operation: _OpenOperation, end_turn: Callable[[], None]) -> None:
        message, number, last = operation.message, operation.line_number, None
        try:
            with operation.scope:
                last = await self._run(operation, end_turn)
        except BaseException as error:
            last = failure_line(number, message.id, error)
        if last is None:
            failure = self._service.failure
            refusal = Refusal("cannot_start", failure, message.id) if failure else None
            cancelled = Refusal("cancelled", "it was cancelled, and changed nothing", message.id)
            last = encode_error(number, refusal or cancelled)
        if not operation.has_begun:
            self._leave_queue(operation)
        end_turn()
        del self._open[message.id]
        self._service.outbox.send(last)

    def _leave_queue(self, operation: _OpenOperation) -> None:
        operation.has_begun = True
        self.queued -= 1
        self.queued_bytes -= operation.size
        self._service.changes.notify()

    async def _run(self, operation: _OpenOperation, end_turn: Callable[[], None]) -> bytes:
        message, arrived_at = operation.message, trio.current_time()
        await operation.turn.wait()
        async with self._slots:
            await self._service.changes.wait_until(self._can_begin)
            await trio.lowlevel.checkpoint_if_cancelled()
            self._leave_queue(operation)
            if self._service.inspection.store is None:
                raise needs_a_store(f"`{message.__struct_config__.tag}`")
            if not isinstance(message, Watch | WaitFor):
                return encode(await self._act(message))
        end_turn()
        if self._watches >= MAX_WATCHES:
            raise ConfigError(f"{MAX_WATCHES} of `watch` and `wait_for` are open: cancel some")
        self._watches += 1
        try:
            if isinstance(message, Watch):
                return await self._watch(message)
            head = ResultHead(message.id, trio.current_time() - arrived_at, dropped_events=0)
            agent = self._service.agent
            return encode_result(
                head, await agent.wait_for(message.run_id, output_type=message.output_schema)
            )
        finally:
            self._watches -= 1

    async def _act(self, message: Send | CancelRun | ListRuns | Delete) -> Struct:
        agent, store = self._service.agent, self._service.inspection.store
        assert store is not None
        if isinstance(message, Send):
            return SentLine(message.id, await agent.send(message.run_id, message.input))
        if isinstance(message, CancelRun):
            return RunCancelledLine(message.id, await store.cancel(message.run_id))
        if isinstance(message, Delete):
            count = await store.delete(
                message.run_id, conversation=message.conversation, where=message.where
            )
            return DeletedLine(message.id, count)
        page = store.runs if message.limit is None else partial(store.runs, limit=message.limit)
        runs = await page(
            cast("RunStatus | None", message.status),
            before=None if message.before is None else await store.info(message.before),
            where=message.where,
            conversation=message.conversation,
            stop_reason=message.stop_reason,
            since=message.since,
        )
        return RunsLine(message.id, runs)

    async def _watch(self, message: Watch) -> bytes:
        """The store keeps the events, so a slow client makes this wait, and loses none."""
        outbox, seq = self._service.outbox, message.after or 0
        async with self._service.agent.watch(message.run_id, seq) as events:
            async for event in events:
                await outbox.changes.wait_until(outbox.has_room)
                outbox.send(encode(EventLine(message.id, event)))
                seq = event.seq
        return encode(WatchEndedLine(message.id, seq))
