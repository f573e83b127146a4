"""Progress notifications for one call under `serve --mcp`."""

from collections.abc import Awaitable, Callable

import trio

from ..events import Event, StepStarted

# Many clients give up on a call after a time without progress.
HEARTBEAT_SECONDS = 3.0
_BACKLOG = 64


class Progress:
    """One notification for each step that starts, unless the client is far behind.

    In between there are heartbeats. The protocol wants each number higher than the last, so they
    creep from the step's number towards the next.
    """

    def __init__(self, send: Callable[[float, str], Awaitable[None]]) -> None:
        self._send = send
        self._steps, self._unsent = trio.open_memory_channel[StepStarted](_BACKLOG)

    def __call__(self, event: Event) -> None:
        backlog = self._steps.statistics().current_buffer_used
        if isinstance(event, StepStarted) and backlog < _BACKLOG:
            self._steps.send_nowait(event)

    def close(self) -> None:
        self._steps.close()

    async def report(self) -> None:
        """Returns when it is closed and all is sent."""
        number, beats, doing = 0, 0, "waiting to start"
        while True:
            with trio.move_on_after(HEARTBEAT_SECONDS) as silence:
                try:
                    step = await self._unsent.receive()
                except trio.EndOfChannel:
                    return
                number, beats, doing = number + 1, 0, f"{step.kind} {step.name}"
            beats += silence.cancelled_caught
            await self._send(number + beats / (beats + 1), doing)
