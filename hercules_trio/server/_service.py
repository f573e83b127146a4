"""The life cycle that the JSON lines server and the MCP server share.

`Service` opens the agent, keeps the output flowing and shuts down. A subclass implements `run`,
which reads requests from the inbox and sends replies to the outbox.

A shutdown has two stages. `stop` refuses new requests and drains the agent. The input stays open
meanwhile, because a call in flight may need a result from the client. `stop_now` follows once the
calls have finished or `drain_seconds` have passed, and cuts off whatever is left.
"""

import gc
from abc import ABC, abstractmethod
from typing import Any

import trio

from .._agent.agent import Agent, inspect_agent
from .._types.limits import LARGEST
from .._util.errors import ConfigError, leaves
from .._util.log import logger
from ..config._file import ServeTable
from ..events import Listener
from ._stdio import Inbox, Outbox

# A server stops reading its input while this many requests, or this many bytes, are queued.
QUEUE_LENGTH = 10_000
QUEUE_BYTES = 64 * 2**20

NEVER_STARTED = "The request was cancelled before it started."


class Service(ABC):
    """A server for one client. `listener` gets the events of every request."""

    # Whether the agent is open.
    is_open = False
    # Whether `stop` has been called, and whether `stop_now` has.
    stopped = False
    is_drained = False
    # Why the agent did not open.
    failure: str | None = None

    def __init__(
        self,
        agent: Agent[Any],
        settings: ServeTable,
        inbox: Inbox,
        outbox: Outbox,
        listener: Listener | None = None,
    ) -> None:
        self.agent = agent
        self.inspection = inspect_agent(agent)
        self.settings = settings
        self.inbox = inbox
        self.outbox = outbox
        self.listener = listener
        # Most waits here also depend on room in the outbox, so the service uses the same notifier.
        self.changes = outbox.changes
        self._opening = trio.CancelScope()

    async def serve(self) -> None:
        """Serve until the input ends or `stop` is called, then close the agent and flush.

        Raises `ConfigError` if the agent does not open, or the output cannot be written.
        """
        async with trio.open_nursery() as background:
            background.start_soon(self.outbox.write_until_closed, self.stop)
            background.start_soon(self._drain_when_stopped)
            background.start_soon(self._limit_shutdown_time)
            error = await self._run_with_agent()
            await self.outbox.drain()
            background.cancel_scope.cancel()
        if error := error or self.outbox.failure:
            raise error

    @abstractmethod
    async def run(self) -> None:
        """Speak the protocol until the input has ended and every request is answered."""

    def stop(self, failure: str | None = None) -> None:
        """Begin to shut down. Requests end as cancelled, or with the error `failure`.

        The client has not cancelled the running requests, so stored runs are left resumable.
        """
        self.stopped = True
        self.failure = self.failure or failure
        self._opening.cancel()
        self.changes.notify()

    def on_signal(self) -> None:
        self.stop()

    def stop_now(self) -> None:
        """Cut off the calls in flight, and stop reading. This comes after `stop`."""
        self.is_drained = True
        self.inspection.interrupt()
        self.inbox.close()
        self.changes.notify()

    async def _drain_when_stopped(self) -> None:
        await self.changes.wait_until(lambda: self.stopped)
        # At its own deadline, `drain` would log a warning for each request. The client learns more
        # from the results, so the deadline is applied here.
        with trio.move_on_after(self.settings.drain_seconds):
            if self.is_open:
                await self.agent.drain(LARGEST)
        self.stop_now()

    async def _run_with_agent(self) -> ConfigError | None:
        """Open the agent alongside `run`, and return the error if it fails to open.

        Opening takes minutes if a model has to be downloaded, so input is read in the meantime.
        """
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.run)
                try:
                    with self._opening:
                        await self.agent.__aenter__()
                        self.is_open = True
                except Exception as error:
                    if not isinstance(cause := leaves(error)[0], ConfigError):
                        raise
                    self.stop(str(cause))
                    return cause
                # Objects from start-up are never freed, so later collections need not scan them.
                gc.freeze()
                self.changes.notify()
        finally:
            if self.is_open:
                self.is_open = False
                await self.agent.__aexit__(None, None, None)
        return None

    async def _limit_shutdown_time(self) -> None:
        """Keep a client that reads nothing from holding up a server that was told to stop."""
        await self.changes.wait_until(lambda: self.stopped)
        await self.outbox.discard_when_stalled()


def describe_failure(error: BaseException) -> str:
    """Log an unexpected exception from one request, and return a message for the client.

    An exception that is or contains `trio.Cancelled` is raised again.
    """
    found = leaves(error)
    if any(isinstance(leaf, trio.Cancelled) for leaf in found):
        raise error
    logger.error("a request failed", exc_info=error)
    return f"the request failed with {type(found[0]).__name__}; standard error has more"
