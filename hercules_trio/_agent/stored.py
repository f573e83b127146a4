"""A request that has a store: which run it is, and whether that is new or goes on."""

import os
from collections.abc import Mapping
from typing import Any

from .._data.errors import ConfigError, StoreError
from .._data.result import Result
from .._data.secrets import redact
from .._durable.decisions import read_decisions
from .._durable.saved import Saved
from .._durable.store import check_run_id
from .._run.state import Decided
from .._store import rules
from .._store.session import Session
from .._tool.policy import Decision
from .runner import Order, Runner
from .visit import G, LocalVisit, Visit, id_of, open_visit


async def handle_stored(
    runner: Runner,
    session: Session,
    order: Order,
    *,
    run_id: str | None,
    after: Result[Any] | str | None,
) -> Result[Any]:
    is_fresh = run_id is None
    async with open_visit(
        runner, session, order, run_id=new_run_id() if run_id is None else run_id, kind=LocalVisit
    ) as visit:
        return await begin_or_go_on(visit, after=after, is_fresh=is_fresh)


async def resume_stored(
    runner: Runner,
    session: Session,
    order: Order,
    *,
    run_id: str,
    decisions: Mapping[str, Decision] | None,
) -> Result[Any]:
    decided = read_decisions(decisions)
    async with open_visit(runner, session, order, run_id=run_id, kind=LocalVisit) as visit:
        return await go_on_with(visit, decided)


def new_run_id() -> str:
    return os.urandom(8).hex()


async def begin_or_go_on(
    visit: Visit[G], *, after: Result[Any] | str | None, is_fresh: bool = False
) -> Result[Any] | G:
    """`is_fresh` says that the run's id has only just been made, so that no store can have it."""
    if (earlier_id := id_of(after)) is not None:
        check_run_id(earlier_id)
    try:
        await visit.check_accounts()
        if is_fresh and earlier_id is None:
            return await visit.begin_uncontested()
        while True:
            if (own := None if is_fresh else await visit.load_own()) is not None:
                _check_is_same_request(own, visit.order, after)
                outcome = await visit.go_on(own, {})
            else:
                outcome = await visit.begin(after)
            if outcome is not None:
                return outcome
    except StoreError as error:
        return await visit.result_of_failure(error)


async def go_on_with(visit: Visit[G], decisions: Mapping[str, Decided]) -> Result[Any] | G:
    try:
        while True:
            await visit.check_accounts()
            if (saved := await visit.load_own()) is None:
                raise rules.unknown(visit.lease.claim.run_id)
            if (outcome := await visit.go_on(saved, decisions)) is not None:
                return outcome
    except StoreError as error:
        return await visit.result_of_failure(error)


def _check_is_same_request(saved: Saved, order: Order, after: Result[Any] | str | None) -> None:
    row, request = saved.row, saved.request()
    # A result that was not of this store left no reference to compare with.
    is_comparable = isinstance(after, str) or (after is not None and row.after is not None)
    if (
        request.text != (order.text and redact(order.text))
        or request.attachments != order.attachments
        or (is_comparable and row.after != id_of(after))
    ):
        raise ConfigError(f"the run {row.run_id!r} is of another request: give this one its own id")
