"""Stops a request between two steps, so that another process can resume it with nothing lost.

Nobody knows whether a call that was cut off had its effect. A request that is *draining* therefore
starts no more steps, and is cancelled only once those in flight have ended. A call that is in
flight keeps all that it needs in order to finish, including the calls and requests that it makes.
The call of a sub-agent or a script is no such call, because it can be resumed from its records.
"""

from typing import NoReturn

import trio

from .context import RunContext

# Steps end in many places, so a draining request is checked at this interval and not at each.
POLL_SECONDS = 0.01


def stop_if_idle(run: RunContext) -> bool:
    """Have the request of `run` drain. If it has no call in flight, cancel it and return `True`."""
    while run.outer is not None:
        run = run.outer
    run.journal.is_draining = True
    if is_idle := run.journal.resumable_steps.issuperset(run.journal.tree.open_steps):
        run.scope.cancel(run.scope.now())
    return is_idle


async def wait_until_stopped(run: RunContext) -> NoReturn:
    """A draining run calls this in place of starting a step."""
    while True:
        stop_if_idle(run)
        await trio.sleep(POLL_SECONDS)
