"""The SQL of accounts, for PostgreSQL."""

import hashlib
from typing import Any

from .._data.account import Spent
from .database import Holder, HoldId, Known, Page, Row, Totals
from .postgres_link import Link

_ACCOUNTS = "SELECT name, max_cost_usd, max_total_tokens, period, usual FROM hercules_accounts"
_PAGE = "account = %s AND period = %s"
_HOLDERS = f"""
    SELECT DISTINCT ON (owner)
        count(*) OVER its, (sum(tokens) OVER its)::bigint, sum(cost) OVER its,
        {", ".join(f"run.{name}" for name in Row._fields)}
    FROM hercules_holds JOIN hercules_runs AS run USING (run_id, owner, claim) WHERE {_PAGE}
    WINDOW its AS (PARTITION BY owner) ORDER BY owner, seen_at DESC
"""
_HOLD = """
    WITH hold AS (
        INSERT INTO hercules_holds
            (run_id, owner, claim, number, name, account, period, tokens, cost)
        VALUES (%s, %s, %s, %s, %s, %s, %s, %s, %s) RETURNING account, period, tokens, cost
    )
    INSERT INTO hercules_spending AS page (account, period, held_tokens, held_cost) TABLE hold
    ON CONFLICT (account, period) DO UPDATE SET
        held_tokens = page.held_tokens + excluded.held_tokens,
        held_cost = page.held_cost + excluded.held_cost
"""
# The last hold takes with it whatever the rounding of floats has left behind.
_SETTLE = """
    WITH hold AS (DELETE FROM hercules_holds WHERE owner = %s AND number = %s RETURNING *)
    UPDATE hercules_spending AS page SET tokens = page.tokens + %s, cost = page.cost + %s,
        held_tokens = held_tokens - hold.tokens,
        held_cost = CASE held_tokens WHEN hold.tokens THEN 0 ELSE held_cost - hold.cost END
    FROM hold WHERE (page.account, page.period) = (hold.account, hold.period) RETURNING hold.name
"""


class PostgresBooks:
    def __init__(self, link: Link) -> None:
        self._link = link

    def known(self, name: str) -> Known | None:
        found = self._run(f"{_ACCOUNTS} WHERE account = %s", _key(name))
        return Known.of(found[0]) if found else None

    def all_known(self) -> list[Known]:
        return [Known.of(found) for found in self._run(f"{_ACCOUNTS} ORDER BY name")]

    def note(self, known: Known) -> None:
        self._run(
            "INSERT INTO hercules_accounts VALUES (%s, %s, %s, %s, %s, %s)"
            " ON CONFLICT (account) DO UPDATE SET period = excluded.period, usual = excluded.usual,"
            " max_cost_usd = excluded.max_cost_usd, max_total_tokens = excluded.max_total_tokens",
            _key(known.account.name),
            *known.columns(),
        )

    def totals(self, page: Page) -> Totals:
        query = f"SELECT tokens, cost, held_tokens, held_cost FROM hercules_spending WHERE {_PAGE}"
        [found] = self._run(query, _key(page.account), page.period) or [(0, 0.0, 0, 0.0)]
        return Totals(Spent(*found[:2]), Spent(*found[2:]))

    def holders(self, page: Page) -> list[Holder]:
        found = self._run(_HOLDERS, _key(page.account), page.period)
        return [
            Holder(Row(*run), calls, Spent(tokens, cost)) for calls, tokens, cost, *run in found
        ]

    def hold(self, hold: HoldId, page: Page, amount: Spent) -> None:
        where = page.account, _key(page.account), page.period
        values = *hold.claim, hold.number, *where, amount.total_tokens, amount.cost_usd
        self._run(_HOLD, *values)

    def settle(self, hold: HoldId, amount: Spent) -> list[str]:
        values = hold.claim.owner, hold.number, amount.total_tokens, amount.cost_usd
        return [name for (name,) in self._run(_SETTLE, *values)]

    def _run(self, query: str, *values: object) -> list[tuple[Any, ...]]:
        self._link.lock_what_is_shared()
        return self._link.run(query, values)


def _key(name: str) -> bytes:
    return hashlib.sha256(name.encode()).digest()
