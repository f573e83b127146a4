"""The ids of a batch's runs, by which any later attempt finds them again.

An id is `batch-FILE-EDITION-ROW`. FILE and ROW are digests, and EDITION counts restarts.
"""

import hashlib
import os
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from .._data.secrets import redact
from .._store.database import Database
from ._row import Row

_encode = msgspec.json.Encoder(order="sorted").encode


class Names(NamedTuple):
    # That of the account which holds the batch's total.
    account: str
    # How the ids of all editions begin.
    prefix: str
    edition: int
    # Whether the store has any run of this edition, and whether it has one of any.
    has_begun: bool
    is_known: bool

    def run_id(self, digest: str, occurrence: int) -> str:
        """`occurrence` is a row's number, from 1, among those with the same digest."""
        return f"{self.prefix}{self.edition}-{digest}-{occurrence}"


def find_names(database: Database, out: Path, *, restart: bool) -> Names:
    """The latest run tells the edition, so a restart takes effect whole, with its first run."""
    prefix = f"batch-{_digest(os.fsencode(out))[:16]}-"
    account = redact(f"batch:{out}")
    account = account if account.isprintable() else ascii(account)
    latest = database.latest(prefix)
    number = latest.run_id.removeprefix(prefix).partition("-")[0] if latest else ""
    if not number.isdecimal():
        return Names(account, prefix, 1, has_begun=False, is_known=False)
    return Names(account, prefix, int(number) + restart, has_begun=not restart, is_known=True)


def digest_of(row: Row, schema: dict[str, Any] | None) -> str:
    """Stands for all that the row asks. `schema` is that of the whole batch's answers."""
    asked = {
        "id": str(row.id) if row.has_own_id else None,
        "text": row.text,
        "attachments": row.attachments or None,
        "history": row.history,
        "instructions": row.instructions,
        "skill": row.skill,
        "options": row.options,
        "schema": schema if row.output_schema is None else row.output_schema,
    }
    # What is not given is left out, so that a new setting changes the id of no old row.
    return _digest(_encode({name: it for name, it in asked.items() if it is not None}))[:24]


def successor_of(run_id: str) -> str:
    """For a row that needs another run: `…-1`, then `…-1.2`, then `…-1.3`."""
    first, _, number = run_id.partition(".")
    return f"{first}.{int(number or 1) + 1}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
