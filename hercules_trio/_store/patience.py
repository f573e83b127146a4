"""How long to wait for a store, and when to take it for hung."""

import math
from collections.abc import Callable

import trio

from .database import PATIENCE_SECONDS
from .lane import Lane

# A healthy store answers within this, so it is waited for even by a request that has been stopped.
MOMENT_SECONDS = 0.5
# The database's own complaint says more than silence does, so it gets time to arrive.
SILENCE_SECONDS = PATIENCE_SECONDS + 1

SILENT = "the store did not answer in time: it may be locked, or its disk or server may hang"


def is_stalled(lane: Lane) -> bool:
    return lane.silent_for() > MOMENT_SECONDS / 2


async def wait_for(
    done: trio.Event,
    lane: Lane,
    *,
    by: float = math.inf,
    is_stopped: Callable[[], bool] = lambda: False,
) -> None:
    """Return once `done` is set or `by` has come, or if the store has hung or `is_stopped`.

    That is polled, because the cancel scope that a caller gives to `handle` can be entered only
    once, and the run needs it.
    """
    since, pause = trio.current_time(), MOMENT_SECONDS
    while True:
        with trio.move_on_at(min(by, trio.current_time() + pause)):
            await done.wait()
        now = trio.current_time()
        if done.is_set() or now >= by or is_stopped():
            return
        if min(now - since, lane.silent_for()) > SILENCE_SECONDS:
            return
        # Thousands who polled a store that is only busy would starve its thread.
        pause = MOMENT_SECONDS / 2 if is_stalled(lane) else MOMENT_SECONDS * 4
