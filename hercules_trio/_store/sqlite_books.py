"""The SQL of accounts, for SQLite."""

from .._data.account import Spent
from .database import Holder, HoldId, Known, Page, Row, Totals
from .sqlite_file import Connection

_ACCOUNTS = "SELECT name, max_cost_usd, max_total_tokens, period, usual FROM accounts"
_PAGE = "account = ? AND period = ?"
_HOLD = "owner = ? AND number = ?"
_RUN = ", ".join(f"runs.{name}" for name in Row._fields)


class SQLiteBooks:
    def __init__(self, connection: Connection) -> None:
        self._run = connection.execute

    def known(self, name: str) -> Known | None:
        return next(iter(self._known(f"{_ACCOUNTS} WHERE name = ?", name)), None)

    def all_known(self) -> list[Known]:
        return self._known(f"{_ACCOUNTS} ORDER BY name")

    def note(self, known: Known) -> None:
        self._run("INSERT OR REPLACE INTO accounts VALUES (?, ?, ?, ?, ?)", known.columns())

    def totals(self, page: Page) -> Totals:
        query = f"SELECT tokens, cost, held_tokens, held_cost FROM spending WHERE {_PAGE}"
        found = self._run(query, page).fetchone() or (0, 0.0, 0, 0.0)
        return Totals(Spent(*found[:2]), Spent(*found[2:]))

    def holders(self, page: Page) -> list[Holder]:
        # Beside `max`, SQLite takes the other columns from the row that has the maximum.
        found = self._run(
            f"SELECT count(*), sum(tokens), sum(cost), max(seen_at), {_RUN}"
            f" FROM holds JOIN runs USING (run_id, owner, claim) WHERE {_PAGE} GROUP BY owner",
            page,
        )
        return [
            Holder(Row(*run), calls, Spent(tokens, cost)) for calls, tokens, cost, _, *run in found
        ]

    def hold(self, hold: HoldId, page: Page, amount: Spent) -> None:
        values = (*page, amount.total_tokens, amount.cost_usd)
        self._run(
            "INSERT INTO holds (run_id, owner, claim, number, account, period, tokens, cost)"
            " VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (*hold.claim, hold.number, *values),
        )
        self._run(
            "INSERT INTO spending (account, period, held_tokens, held_cost) VALUES (?, ?, ?, ?)"
            " ON CONFLICT (account, period) DO UPDATE SET"
            " held_tokens = held_tokens + excluded.held_tokens,"
            " held_cost = held_cost + excluded.held_cost",
            values,
        )

    def settle(self, hold: HoldId, amount: Spent) -> list[str]:
        key = hold.claim.owner, hold.number
        query = f"SELECT tokens, cost, account, period FROM holds WHERE {_HOLD}"
        found = self._run(query, key).fetchall()
        self._run(f"DELETE FROM holds WHERE {_HOLD}", key)
        for tokens, cost, *page in found:
            # The last hold takes with it whatever the rounding of floats has left behind.
            self._run(
                "UPDATE spending SET tokens = tokens + ?, cost = cost + ?,"
                " held_tokens = held_tokens - ?,"
                f" held_cost = CASE held_tokens WHEN ? THEN 0 ELSE held_cost - ? END WHERE {_PAGE}",
                (amount.total_tokens, amount.cost_usd, tokens, tokens, cost, *page),
            )
        return [account for _, _, account, _ in found]

    def _known(self, query: str, *values: str) -> list[Known]:
        return [Known.of(found) for found in self._run(query, values)]
