"""A run's inbox: how any process gets a message or an answer to a run that it does not own.

Only the owner may add records to a run. Anyone may add to its inbox until the run has finished.
Each item is an encoded record, and stays for as long as the run does. The run's state counts how
many of them it has applied (`TreeState.inbox_read`), so every item takes effect exactly once:

- The owner learns of new items from each save and each heartbeat, and commits them like its own
  records. A crash before they are saved leaves them unread, for the next owner.
- The transaction that would pause or finish the run first checks for unread items. If the run could
  still act on them, it carries on (`Lease.release`).
- Loading a run applies whatever is still unread. A message is therefore in the transcript even if
  the run timed out or was cancelled before it could be read.
"""

import zlib
from collections.abc import Iterable

import msgspec

from .._run.records import Blocked, CallAnswered, MessageArrived
from .._util.errors import ConfigError
from .database import Batch, Database, Row
from .encoding import as_stored
from .ownership import damaged, status_of

MAX_ITEMS = 1000

# A record, with the number of the run within the request that it is for.
Item = tuple[int, MessageArrived | Blocked | CallAnswered]

_decode = msgspec.json.Decoder[Item](Item).decode


def add(database: Database, seen: Row, items: Iterable[Item], *, only_in_use: bool) -> bool:
    """Add items to a run's inbox, and return `False` if it has finished or gone.

    With `only_in_use`, also do that unless the run is running or queued.
    """
    row, encoded = database.row(seen.run_id), list(map(as_stored, items))
    if row is None or row.number != seen.number or row.stored_status == "finished":
        return False
    if only_in_use and status_of(database, row) not in ("running", "queued"):
        return False
    if row.inbox + len(encoded) > MAX_ITEMS:
        raise ConfigError(f"a run can be sent at most {MAX_ITEMS} messages and early answers")
    for position, data in enumerate(encoded, start=row.inbox):
        database.add_to_inbox(row, Batch(position, data, zlib.crc32(data)))
    return True


def read_all(database: Database, row: Row) -> list[Item]:
    """Every item that has been sent to a run, whether or not the run has read it."""
    found = database.inbox(row.run_id, 0) if row.inbox else []
    if [item.position for item in found] != list(range(row.inbox)):
        raise damaged(row.run_id, "some of what was sent to it is missing")
    return decoded(row.run_id, found)


def decoded(run_id: str, items: Iterable[Batch]) -> list[Item]:
    found = []
    for item in items:
        if not isinstance(item.data, bytes) or zlib.crc32(item.data) != item.checksum:
            raise damaged(run_id, "something that was sent to it fails its checksum")
        try:
            found.append(_decode(item.data))
        except (msgspec.DecodeError, RecursionError) as error:
            raise damaged(run_id, error) from None
    return found
