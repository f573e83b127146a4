"""The contract of `AccountTables`, which every kind of database must meet."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hercules_trio._store.database import AccountPeriod, Claim, HoldId, KnownAccount, Totals
from hercules_trio._types.account import Account, Spent
from tests.support.databases import add, shared

TODAY, TOMORROW, OTHER = (
    AccountPeriod("a", "today"),
    AccountPeriod("a", "tomorrow"),
    AccountPeriod("b", ""),
)
CLAIM = Claim("run", "first", 1)
ONE, TWO = HoldId(CLAIM, 1), HoldId(CLAIM, 2)
NOTHING = Totals(Spent(), Spent())


def test_an_account_is_known_as_it_was_last_noted(database):
    tables = database.account_tables
    odd = KnownAccount(Account("z'; --", max_total_tokens=10**15), None)
    daily = KnownAccount(Account("a", max_cost_usd=0.1, period="day"), 12.5)
    for known in (odd, KnownAccount(Account("a", max_total_tokens=1, period="day"), None), daily):
        tables.save(known)
    assert (tables.known("a"), tables.known("A"), tables.all_known(after="", limit=9)) == (
        daily,
        None,
        [daily, odd],
    )


def test_a_hold_is_settled_once_on_each_of_its_pages(database):
    tables = database.account_tables
    tables.hold(ONE, TODAY, Spent(100, 1.0))
    tables.hold(ONE, OTHER, Spent(100, 1.0))
    tables.hold(TWO, TODAY, Spent(50, 0.5))
    assert tables.totals(TODAY) == Totals(Spent(), Spent(150, 1.5))
    assert sorted(tables.settle(ONE, Spent(7, 0.25))) == ["a", "b"]
    assert tables.settle(ONE, Spent(7, 0.25)) == []
    assert tables.totals(TODAY) == Totals(Spent(7, 0.25), Spent(50, 0.5))
    assert tables.totals(OTHER) == Totals(Spent(7, 0.25), Spent())
    assert tables.totals(TOMORROW) == NOTHING


def test_the_longest_name_and_tokens_in_floats(database):
    chance = random.Random(1)
    name = "".join(chr(chance.randrange(0x4E00, 0x9FA5)) for _ in range(5000))
    known, period = KnownAccount(Account(name, max_cost_usd=1), 3), AccountPeriod(name, "")
    database.account_tables.save(known)
    database.account_tables.hold(ONE, period, Spent(10**15, 1))
    assert database.account_tables.settle(ONE, Spent(7.0, 0)) == [name]
    assert (
        database.account_tables.known(name),
        database.account_tables.totals(period).settled,
    ) == (
        known,
        Spent(7),
    )


@shared
def test_accounts_that_a_writer_has_looked_up_are_its_own_in_any_order(connect):
    def count(database, names):
        for _ in range(5):
            with database.transaction(writes=True):
                for name in names:
                    known = database.account_tables.known(name) or KnownAccount(
                        Account(name, max_cost_usd=1), 0
                    )
                    time.sleep(0.002)
                    database.account_tables.save(known._replace(usual=known.usual + 1))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(count, [database := connect(), connect()], ["ab", "ba"]))
    with database.transaction(writes=False):
        assert [known.usual for known in database.account_tables.all_known(after="", limit=9)] == [
            10,
            10,
        ]


def test_rounding_leaves_nothing_held(database):
    database.account_tables.hold(ONE, TODAY, Spent(1, 0.1))
    database.account_tables.hold(TWO, TODAY, Spent(1, 0.2))
    database.account_tables.settle(ONE, Spent())
    database.account_tables.settle(TWO, Spent())
    assert database.account_tables.totals(TODAY) == NOTHING


def test_holders_are_owners_who_still_have_their_runs(database):
    tables = database.account_tables
    for number, run_id in enumerate(["kept", "also kept", "released", "taken"]):
        add(database, run_id, is_owned=True)
        tables.hold(HoldId(Claim(run_id, "first", 1), number), TODAY, Spent(10**number, 1.0))
    database.release(Claim("released", "first", 1))
    database.take(Claim("taken", "second", 1))
    [(run, calls, held)] = tables.holders(TODAY)
    assert (run.owner, calls, held, tables.holders(TOMORROW)) == (
        "first",
        2,
        Spent(11, 2.0),
        [],
    )
    assert run == database.row(run.run_id)
    assert tables.totals(TODAY).held == Spent(1111, 4.0)


def test_a_transaction_that_fails_holds_nothing(connect):
    database = connect()
    with pytest.raises(KeyError), database.transaction(writes=True):
        database.account_tables.hold(ONE, TODAY, Spent(1, 1.0))
        raise KeyError
    with database.transaction(writes=False):
        assert database.account_tables.totals(TODAY) == NOTHING


@shared
def test_another_connection_sees_a_hold(connect):
    one, other = connect(), connect()
    with one.transaction(writes=True):
        one.account_tables.hold(ONE, TODAY, Spent(1, 1.0))
    with other.transaction(writes=False):
        assert other.account_tables.totals(TODAY).held == Spent(1, 1.0)
