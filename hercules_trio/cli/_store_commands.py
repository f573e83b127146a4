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

from .._store.store import Store
from .._types.account import Account
from .._types.details import AccountInfo, RunInfo
from .._types.limits import LARGEST, check_amount
from .._types.result import PendingCall, total_tokens
from .._util.errors import ConfigError
from .._util.text import counted, one_line, printable
from ._console import Output, log_to_stderr, say
from ._flags import flag_for, metadata_from, store_configuration_from
from ._stores import existing_store, pages_of, store_to_list

_RUN_HEADINGS = (
    *("RUN", "STATUS", "AGENT", "UPDATED", "CALLS", "TOKENS"),
    *("USD", "STOP", "CONVERSATION", "PROMPT", "PENDING"),
)
_ACCOUNT_HEADINGS = ("ACCOUNT", "PERIOD", "SPENT USD", "CAP USD", "SPENT TOKENS", "CAP TOKENS")
_WIDEST_AGENT = _WIDEST_PROMPT = 40
# This is wide enough for the run id of a batch's row.
_WIDEST_RUN_COLUMN = 64
_WIDEST_ACCOUNT_COLUMN = 40
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 24 * 3600}


def runs(arguments: argparse.Namespace) -> int:
    filters = {"status": arguments.status, **filters_from(arguments), "sort": arguments.sort}
    if arguments.prune is not None:
        check_amount("--prune", arguments.prune)
        if given := [flag_for(name) for name, value in filters.items() if value is not None]:
            raise ConfigError(
                f"--prune takes no {given[0]}: it removes finished runs only, by their age alone"
            )
    output, configuration = Output(), store_configuration_from(arguments)
    store = store_to_list(configuration, must_exist=arguments.store is not None)
    if arguments.prune is None:
        trio.run(_list_runs, store, filters | {"sort": arguments.sort or "time"}, arguments, output)
        return 0
    removed = trio.run(store.prune, min(arguments.prune * 24 * 3600, LARGEST))
    if arguments.json:
        output.json(msgspec.json.encode({"removed": removed}))
    else:
        output.text(f"Removed {counted(removed, 'finished run')}.")
    return 0


def filters_from(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the filters of `runs` or `replay` that were given, as arguments for `Store.runs`."""
    filters = {
        "conversation": arguments.conversation,
        "where": metadata_from("--where", arguments.where),
        "stop_reason": arguments.stop_reason,
        "since": _unix_time("--since", arguments.since),
        "until": _unix_time("--until", arguments.until),
        "incomplete": arguments.incomplete or None,
    }
    return {name: value for name, value in filters.items() if value is not None}


def _unix_time(flag: str, given: str | None) -> float | None:
    """Parse an age or an ISO 8601 date. A date without a zone is local."""
    if given is None:
        return None
    if age := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([smhd])", given):
        return max(0.0, time.time() - float(age[1]) * _SECONDS_IN[age[2]])
    try:
        return max(0.0, datetime.fromisoformat(given).timestamp())
    except (ValueError, OverflowError, OSError):
        raise ConfigError(
            f"{flag} takes a date such as 2026-03-01 or 2026-03-01T09:30, or an age such as 30m, "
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
    if not (widths or arguments.json) and arguments.stop_reason:
        say("note: no run stopped so; --incomplete also lists the answers that a limit forced")


def _run_cells(run: RunInfo) -> tuple[str, ...]:
    return (
        printable(run.run_id),
        run.status,
        one_line(run.agent, _WIDEST_AGENT),
        time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(run.updated_at)),
        str(run.usage.tool_calls),
        str(total_tokens(run.usage)),
        "-" if run.usage.cost_usd is None else f"{run.usage.cost_usd:.6f}",
        _stop_cell(run),
        printable(run.conversation or "-"),
        one_line(run.prompt, _WIDEST_PROMPT) or "-",
        one_line(", ".join(map(_pending_cell, run.pending))),
    )


def _stop_cell(run: RunInfo) -> str:
    """An answer that a limit has forced must not look like any other."""
    if run.stop_reason == "answered" and not run.complete:
        return f"answered,{next(iter(run.exhausted), 'incomplete')}"
    return run.stop_reason or "-"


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


def accounts(arguments: argparse.Namespace) -> int:
    log_to_stderr(verbose=False)
    output, configuration = Output(), store_configuration_from(arguments)
    store = store_to_list(configuration, must_exist=arguments.store is not None)
    lines = trio.run(_read_accounts, store, configuration.tables.all_accounts())
    if arguments.json:
        for line in lines:
            output.json(msgspec.json.encode(line))
    elif lines:
        rows = [_ACCOUNT_HEADINGS, *map(_account_cells, lines)]
        output.text(_table(rows, _column_widths(rows, _WIDEST_ACCOUNT_COLUMN)))
    else:
        say("note: there are no accounts; [accounts.NAME] in the configuration makes one")
    return 0


async def _read_accounts(store: Store, configured: list[Account]) -> list[AccountInfo]:
    async with store:
        found = page = await store.accounts(configured)
        while page and (page := await store.accounts(configured, after=page[-1].name)):
            found += page
    return found


def _account_cells(line: AccountInfo) -> tuple[str, ...]:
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
