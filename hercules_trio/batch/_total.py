"""The cap on a whole batch, which is an account named after its output."""

from functools import partial

from .._data.account import Account
from .._data.log import logger
from .._store.database import Database, Known
from .._store.session import Session


async def accounts_for(
    session: Session, name: str, total_cost_usd: float | None, *, uncounted_usd: float
) -> tuple[Account, ...]:
    """`uncounted_usd` is what the rows cost in attempts that had no total yet."""
    if total_cost_usd is not None:
        return (Account(name, max_cost_usd=max(0.0, total_cost_usd - uncounted_usd)),)
    # A run can drop no account, and a forgotten flag must not lift a cap on spending.
    known = await session.ask(partial(_known, name), writes=False)
    if known is None or known.account.max_cost_usd is None:
        return ()
    total = known.account.max_cost_usd + uncounted_usd
    logger.warning("the batch keeps its total of $%g, until --total-cost-usd gives another", total)
    return (known.account,)


def _known(name: str, database: Database) -> Known | None:
    return database.books.known(name)
