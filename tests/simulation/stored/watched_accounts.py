"""Wraps the store's account functions, to report each reservation to `check_accounts.py`.

A simulated model sees only the calls that start. To check waiting, refusal and settlement as well,
`disk.simulated_store` patches in the `STAND_INS` of this module. They also make the store take its
date from the simulated calendar.
"""

from datetime import datetime
from types import SimpleNamespace

from hercules_trio._store.accounts import AccountQueue, reserve, settle
from tests.simulation.stored import check_accounts
from tests.simulation.stored.world import TASK, WORLD


class WatchedAccountQueue(AccountQueue):
    async def reserve(self, hold, accounts, allocation, slot, *, on_wait):
        world = WORLD.get()
        entry = check_accounts.asks(world, TASK.get(), hold, allocation)
        try:
            return await super().reserve(hold, accounts, allocation, slot, on_wait=on_wait)
        finally:
            check_accounts.stops_asking(world, entry)


def _reserve(database, hold, **details):
    world, outcome = WORLD.get(), reserve(database, hold, **details)
    entry = world.bill.entries[hold]
    if outcome.granted is not None:
        check_accounts.is_granted(world, entry, outcome.granted.output_tokens)
    elif outcome.is_worth_waiting:
        check_accounts.must_wait(world, entry, outcome.account)
    else:
        check_accounts.is_refused(world, entry, outcome.account)
    return outcome


def _settle(database, hold, **details):
    world = WORLD.get()
    settle(database, hold, **details)
    check_accounts.is_settled(world, world.bill.entries[hold])


def is_settlement(job):
    return getattr(job.work, "func", None) is _settle


def _date(_, zone):
    return datetime.fromtimestamp(WORLD.get().bill.calendar.now(), zone)


STAND_INS = {
    "_store.session.AccountQueue": WatchedAccountQueue,
    "_store.accounts.reserve": _reserve,
    "_store.accounts.settle": _settle,
    "_store.accounts.POLL_SECONDS": check_accounts.POLL_SECONDS,
    "_store.accounts.datetime": SimpleNamespace(fromtimestamp=_date),
}
