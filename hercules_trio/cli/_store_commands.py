"""The `runs`, `cancel`, `delete` and `accounts` commands.

They need only the store. None of them builds an agent, imports a tool or creates a store.
"""

import argparse
import re
import time
from collections.abc import Sequence
from contextlib import aclosing
from datetime import datetime
from functools import partial
from typing import Any

import msgspec
import trio
from msgspec import Struct
from msgspec.structs import asdict

from .._store.store import RunInfo, Store, StoreInspection
from .._types.account import Account, Period, check_period
from .._types.limits import LARGEST, check_amount
from .._types.result import PendingCall, total_tokens
from .._util.errors import ConfigError
from .._util.text import counted, one_line, printable
from ._console import Output, say
from ._flags import flag_for, metadata_from, store_configuration_from
from ._stores import existing_store, pages_of, store_to_list

_RUN_HEADINGS = (
    *("RUN", "STATUS", "AGENT", "UPDATED", "CALLS", "TOKENS"),
    *("STOP", "CONVERSATION", "PENDING"),
)
_ACCOUNT_HEADINGS = ("ACCOUNT", "PERIOD", "SPENT USD", "CAP USD", "SPENT TOKENS", "CAP TOKENS")
_WIDEST_AGENT = 40
# This is wide enough for the run id of a batch's row.
_WIDEST_RUN_COLUMN = 64
_WIDEST_ACCOUNT_COLUMN = 40
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 24 * 3600}


def runs(arguments: argparse.Namespace) -> int:
    filters = {
        "status": arguments.status,
        "conversation": arguments.conversation,
        "where": metadata_from("--where", arguments.where),
        "stop_reason": arguments.stop_reason,
        "since": None if arguments.since is None else _unix_time(arguments.since),
    }
    if arguments.prune is not None:
        check_amount("--prune", arguments.prune)
        if given := [flag_for(name) for name, value in filters.items() if value is not None]:
            raise ConfigError(
                f"--prune takes no {given[0]}: it removes finished runs only, by their age alone"
            )
    output, configuration = Output(), store_configuration_from(arguments)
    store = store_to_list(configuration, must_exist=arguments.store is not None)
    if arguments.prune is None:
        trio.run(_list_runs, store, filters, arguments, output)
        return 0
    removed = trio.run(store.prune, min(arguments.prune * 24 * 3600, LARGEST))
    if arguments.json:
        output.json(msgspec.json.encode({"removed": removed}))
    else:
        output.text(f"Removed {counted(removed, 'finished run')}.")
    return 0


def _unix_time(since: str) -> float:
    """Parse `--since`, which is an age or an ISO 8601 date. A date without a zone is local."""
    if age := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([smhd])", since):
        return max(0.0, time.time() - float(age[1]) * _SECONDS_IN[age[2]])
    try:
        return max(0.0, datetime.fromisoformat(since).timestamp())
    except (ValueError, OverflowError, OSError):
        raise ConfigError(
            "--since takes a date such as 2026-03-01 or 2026-03-01T09:30, or an age such as 30m, "
            "12h or 7d"
        ) from None


async def _list_runs(
    store: Store, filters: dict[str, Any], arguments: argparse.Namespace, output: Output
) -> None:
    widths: list[int] = []
    async with store, aclosing(pages_of(store, **filters)) as pages:
        async for page in pages:
            if arguments.json:
                for run in page:
                    output.json(msgspec.json.encode(run))
                continue
            rows = [_run_cells(run) for run in page]
            # Pages are printed as they arrive, so the first page decides the widths.
            if not widths:
                rows.insert(0, _RUN_HEADINGS)
                widths = _column_widths(rows, _WIDEST_RUN_COLUMN)
            output.text(_table(rows, widths))


def _run_cells(run: RunInfo) -> tuple[str, ...]:
    return (
        printable(run.run_id),
        run.status,
        one_line(run.agent, _WIDEST_AGENT),
        time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(run.updated_at)),
        str(run.usage.tool_calls),
        str(total_tokens(run.usage)),
        run.stop_reason or "-",
        printable(run.conversation or "-"),
        one_line(", ".join(map(_pending_cell, run.pending))),
    )


def _pending_cell(call: PendingCall) -> str:
    return f"{call.id} {call.name}{' (needs an answer)' if call.kind == 'input' else ''}"


def delete(arguments: argparse.Namespace) -> int:
    run_id, conversation = arguments.run_id, arguments.conversation
    where = metadata_from("--where", arguments.where)
    if (run_id is None) == (conversation is None and where is None):
        raise ConfigError("give either the id of a run, or --conversation or --where")
    output, store = Output(), existing_store(store_configuration_from(arguments))
    deleted = trio.run(partial(store.delete, run_id, conversation=conversation, where=where))
    if arguments.json:
        output.json(msgspec.json.encode({"deleted": deleted}))
    else:
        output.text(f"Deleted {counted(deleted, 'run')}.")
    return 0


def cancel(arguments: argparse.Namespace) -> int:
    output, run_id = Output(), arguments.run_id
    status = trio.run(existing_store(store_configuration_from(arguments)).cancel, run_id)
    if status == "finished":
        output.text(f"The run {run_id!r} had already finished.")
    else:
        output.text(f"Cancelled the run {run_id!r}, which was {status}.")
    return 0


class _AccountLine(Struct, frozen=True, kw_only=True):
    """An account's caps and spending. `accounts --json` prints these fields."""

    name: str
    max_cost_usd: float | None
    max_total_tokens: int | None
    period: Period | None
    cost_usd: float
    total_tokens: int


def accounts(arguments: argparse.Namespace) -> int:
    output, configuration = Output(), store_configuration_from(arguments)
    store = store_to_list(configuration, must_exist=arguments.store is not None)
    lines = trio.run(_read_accounts, store, configuration.tables.named_accounts())
    if arguments.json:
        for line in lines:
            output.json(msgspec.json.encode(line))
    elif lines:
        rows = [_ACCOUNT_HEADINGS, *map(_account_cells, lines)]
        output.text(_table(rows, _column_widths(rows, _WIDEST_ACCOUNT_COLUMN)))
    else:
        say("note: there are no accounts; [accounts.NAME] in the configuration makes one")
    return 0


async def _read_accounts(store: Store, configured: list[Account]) -> list[_AccountLine]:
    """List the accounts that the store has seen and the configured ones, whose caps win."""
    async with store:
        known = {account.name: account for account in await StoreInspection(store).accounts()}
        for account in configured:
            try:
                check_period(account, known.get(account.name))
                known[account.name] = account
            except ConfigError as error:
                say(f"warning: {error}")
        return [await _account_line(store, known[name]) for name in sorted(known)]


async def _account_line(store: Store, account: Account) -> _AccountLine:
    spent = await store.spent(account)
    return _AccountLine(**asdict(account), cost_usd=spent.cost_usd, total_tokens=spent.total_tokens)


def _account_cells(line: _AccountLine) -> tuple[str, ...]:
    return (
        printable(line.name),
        line.period or "for ever",
        f"{line.cost_usd:.6f}",
        "none" if line.max_cost_usd is None else f"{line.max_cost_usd:.15g}",
        str(line.total_tokens),
        "none" if line.max_total_tokens is None else str(line.max_total_tokens),
    )


def _column_widths(rows: Sequence[Sequence[str]], widest: int) -> list[int]:
    """A cell that is longer than `widest` shifts its own row, instead of widening every row."""
    return [min(widest, max(map(len, column))) for column in zip(*rows, strict=True)]


def _table(rows: Sequence[Sequence[str]], widths: list[int]) -> str:
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
