"""The contract of `Books`, which every kind of database must meet."""

import pytest
from test_database import add, connect, database, shared  # noqa: F401

from hercules_trio._data.account import Account, Spent
from hercules_trio._store.database import Claim, HoldId, Known, Page, Totals

# ruff: noqa: F811

TODAY, TOMORROW, OTHER = Page("a", "today"), Page("a", "tomorrow"), Page("b", "")
CLAIM = Claim("run", "first", 1)
ONE, TWO = HoldId(CLAIM, 1), HoldId(CLAIM, 2)
NOTHING = Totals(Spent(), Spent())


def test_an_account_is_known_as_it_was_last_noted(database):
    books = database.books
    odd = Known(Account("z'; --", max_total_tokens=10**15), None)
    daily = Known(Account("a", max_cost_usd=0.1, period="day"), 12.5)
    for known in (odd, Known(Account("a", max_total_tokens=1, period="day"), None), daily):
        books.note(known)
    assert (books.known("a"), books.known("A"), books.all_known()) == (daily, None, [daily, odd])


def test_a_hold_is_settled_once_on_each_of_its_pages(database):
    books = database.books
    books.hold(ONE, TODAY, Spent(100, 1.0))
    books.hold(ONE, OTHER, Spent(100, 1.0))
    books.hold(TWO, TODAY, Spent(50, 0.5))
    assert books.totals(TODAY) == Totals(Spent(), Spent(150, 1.5))
    assert sorted(books.settle(ONE, Spent(7, 0.25))) == ["a", "b"]
    assert books.settle(ONE, Spent(7, 0.25)) == []
    assert books.totals(TODAY) == Totals(Spent(7, 0.25), Spent(50, 0.5))
    assert books.totals(OTHER) == Totals(Spent(7, 0.25), Spent())
    assert books.totals(TOMORROW) == NOTHING


def test_rounding_leaves_nothing_held(database):
    database.books.hold(ONE, TODAY, Spent(1, 0.1))
    database.books.hold(TWO, TODAY, Spent(1, 0.2))
    database.books.settle(ONE, Spent())
    database.books.settle(TWO, Spent())
    assert database.books.totals(TODAY) == NOTHING


def test_holders_are_owners_who_still_have_their_runs(database):
    books = database.books
    for number, run_id in enumerate(["kept", "also kept", "released", "taken"]):
        add(database, run_id, is_owned=True)
        books.hold(HoldId(Claim(run_id, "first", 1), number), TODAY, Spent(10**number, 1.0))
    database.release(Claim("released", "first", 1))
    database.take(Claim("taken", "second", 1))
    [(run, calls, held)] = books.holders(TODAY)
    assert (run.owner, calls, held, books.holders(TOMORROW)) == ("first", 2, Spent(11, 2.0), [])
    assert run == database.row(run.run_id)
    assert books.totals(TODAY).held == Spent(1111, 4.0)


def test_a_transaction_that_fails_holds_nothing(connect):
    database = connect()
    with pytest.raises(KeyError), database.transaction(writes=True):
        database.books.hold(ONE, TODAY, Spent(1, 1.0))
        raise KeyError
    with database.transaction(writes=False):
        assert database.books.totals(TODAY) == NOTHING


@shared
def test_another_connection_sees_a_hold(connect):
    one, other = connect(), connect()
    with one.transaction(writes=True):
        one.books.hold(ONE, TODAY, Spent(1, 1.0))
    with other.transaction(writes=False):
        assert other.books.totals(TODAY).held == Spent(1, 1.0)
