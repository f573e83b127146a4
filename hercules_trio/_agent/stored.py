"""A request that has a store: which run it is, and whether that is new or goes on."""

import os
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from .._data.attachment import Attachment
from .._data.errors import ConfigError, StoreError
from .._data.messages import Message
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
    """An id that two requests share would give one caller the other's answer and transcript."""
    if what := _difference(saved, order, after):
        raise ConfigError(
            f"the run {saved.row.run_id!r} is of another request, with {what}: "
            "give this one its own id"
        )


def _difference(saved: Saved, order: Order, after: Result[Any] | str | None) -> str | None:
    row, request = saved.row, saved.request()
    if _as_saved(request.text) != _as_saved(order.text):
        return "another text"
    if request.attachments != order.attachments:
        return "other attachments"
    if _as_saved(request.instructions or None) != _as_saved(order.instructions or None):
        return "other instructions"
    if _as_saved(request.output_schema) != _as_saved(order.output and order.output.schema):
        return "another schema for its answer"
    # A result that was not of this store left no reference to compare with.
    if isinstance(after, str) or (after is not None and row.after is not None):
        if row.after != id_of(after):
            return "another history"
    elif list(map(_message_as_saved, request.history)) != list(
        map(_message_as_saved, order.history)
    ):
        return "another history"
    # A request that names no skill may have taken one over from the run before it.
    is_inherited = order.skill is None and after is not None
    has_lost_its_skill = not order.skill and request.is_skill_forced and not is_inherited
    if has_lost_its_skill or (order.skill and order.skill != request.skill):
        return "another skill"
    return None


def _as_saved(value: Any) -> str:
    """A store holds its texts with keys masked."""
    return redact(msgspec.json.encode(value, order="sorted").decode())


def _message_as_saved(message: Message) -> tuple[str, tuple[Attachment, ...]]:
    bare = replace(message, attachments=()) if message.attachments else message
    return _as_saved(bare), tuple(message.attachments)
