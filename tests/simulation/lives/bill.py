"""The provider's own bill for each model call, and what an account must make of it."""

import math
import time
from calendar import timegm
from typing import NamedTuple

import trio

from hercules_trio import Prices

PRICES = Prices(input=1000, output=2000)
# How many fields of a date name each period.
_FIELDS = {None: 0, "month": 2, "day": 3, "hour": 4}


class Amount(NamedTuple):
    tokens: float = 0
    cost: float = 0

    @staticmethod
    def of(read, written):
        return Amount(read + written, (read * PRICES.input + written * PRICES.output) / 1e6)

    def __add__(self, other):
        return Amount(self.tokens + other.tokens, self.cost + other.cost)

    def fits(self, account, margin):
        """A cost that is a cap to within the rounding of floats is left to `margin`."""
        tokens, cost = account.max_total_tokens, account.max_cost_usd
        return (tokens is None or self.tokens <= tokens) and (
            cost is None or self.cost <= cost + margin
        )


class Calendar:
    """The date that accounts go by. It can jump, so that no test waits a month for a turn."""

    def __init__(self):
        self._ahead = timegm((2031, 11, 29, 21, 0, 0))
        # A past moment for the store to take for now, so that it tells of that period.
        self.pinned = None

    def now(self):
        return self.pinned or trio.current_time() + self._ahead

    def turn_in(self, seconds, period):
        year, month, day, hour = time.gmtime(self.now() + max(0, seconds))[:4]
        following = {
            "hour": (year, month, day, hour + 1),
            "day": (year, month, day + 1, 0),
            "month": (year + month // 12, month % 12 + 1, 1, 0),
        }
        self._ahead = timegm((*following[period], 0, 0)) - seconds - trio.current_time()


def period_of(account, date):
    return time.gmtime(date)[: _FIELDS[account.period]]


class Entry:
    """One model call, from when it asks for room in its `accounts`."""

    def __init__(self, life, accounts, bound, wanted):
        self.life, self.accounts, self.bound, self.wanted = life, accounts, bound, wanted
        self.asked_at, self.asked_until = trio.current_time(), math.inf
        # The output cap that cut off the call before it, if this is that call tried again.
        # Failures may have come in between, and then a fallback that needs less.
        self.cut_at = self.may_be_cut_at = 0
        # The account that it was last told to wait for, and since when.
        self.waits_for, self.waits_since = None, math.inf
        # These are set when it is given room. Until then it counts for nothing.
        self.date = self.cap = None
        # What may explain a cap of less than it wanted: the accounts with no more, or rivals.
        self.short, self.may_be_a_share = [], False
        # What the provider charges, and whether it has told the runtime.
        self.billed, self.is_learnt = Amount(), True
        self.settled_at = None

    def reserved(self):
        return Amount.of(self.bound, self.cap)

    def freed_at(self):
        """When it ceased to be worth waiting for."""
        return self.life.ended_at if self.settled_at is None else self.settled_at

    def is_live(self):
        return self.freed_at() == math.inf

    def charged(self):
        is_known = self.settled_at is not None and self.is_learnt
        return self.billed if is_known else self.reserved()


class Bill:
    def __init__(self):
        self.calendar = Calendar()
        # Every call by its hold in the store, and those that were given room, in that order.
        self.entries, self.granted = {}, []

    def page(self, account, date):
        """The calls that reserved in the account, in the period of that date."""
        period = period_of(account, date)
        return [
            entry
            for entry in self.granted
            if account.name in entry.accounts and period_of(account, entry.date) == period
        ]

    def spent(self, account, date):
        page = self.page(account, date)
        return sum((entry.charged() for entry in page if not entry.is_live()), Amount())

    def held(self, account, date):
        page = self.page(account, date)
        return sum((entry.reserved() for entry in page if entry.is_live()), Amount())
