"""Cancels a run at rest because its request was withdrawn, in a way that can be told later."""

import zlib

from .._run.records import Entry
from .._run.records.of_runs import RunEnded
from .._run.restart import closing_of_lost_steps
from .._run.state import Ending
from .._store.database import Batch, Claim, Database, Progress
from .._store.owner import new_owner
from .lease_keeper import as_stored
from .saved import Saved, load

# Stores hold this sentence, and are read by it, so it must never change.
_ANSWER = "Stopped because its row was edited or removed, or its batch was restarted."


def withdraw(database: Database, run_id: str) -> None:
    """One transaction's work. Raises `RunInUse` if the run has a live owner."""
    saved = load(database, run_id, even_queued=True)
    if saved is None or saved.row.rest == "finished":
        return
    saved.tree.time = time = saved.time()
    ended = RunEnded(Ending(time, "cancelled", _ANSWER, (), is_final=True, is_summary=True))
    entries: list[Entry] = [*closing_of_lost_steps(saved.tree), (0, ended)]
    data = b"\n".join(map(as_stored, entries))
    claim = Claim(run_id, new_owner(), 1)
    database.take(claim)
    database.append(
        claim,
        [Batch(saved.row.batches, data, zlib.crc32(data))],
        Progress("finished", saved.row.summary, time),
    )
    database.release(claim)


def was_withdrawn(saved: Saved) -> bool:
    ending = saved.tree.runs[0].ending
    return ending is not None and (ending.reason, ending.answer) == ("cancelled", _ANSWER)
