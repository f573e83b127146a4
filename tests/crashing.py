"""A store in memory that can lose everything after a moment, as a crash would."""

from unittest.mock import patch

import trio

from hercules_trio._store.sqlite import SQLite


async def crash_after(seconds, request):
    """Await `request()`, and from `seconds` on let none of its records be saved."""
    async with trio.open_nursery() as nursery:
        nursery.start_soon(request)
        await trio.sleep(seconds)
        lost = patch.object(SQLite, "append", lambda *arguments: None)
        lost.start()
        nursery.cancel_scope.cancel()
    lost.stop()


async def interrupt_after(seconds, request):
    with trio.move_on_after(seconds) as scope:
        await request()
    assert scope.cancelled_caught
