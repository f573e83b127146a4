"""How far a batch has got."""

from msgspec import Struct

from .._data.limits import StopReason

# What a row counts as if it could not be read, or its request was refused before it began.
REFUSED = "error"
# What it counts as if the model answered only because a limit had run out.
INCOMPLETE = "incomplete"


class BatchReport(Struct, frozen=True, kw_only=True):
    """A batch as it stands, with the rows that earlier attempts finished.

    Args:
        counts: The rows by their stop reason, under `"incomplete"` if they were answered after
            a limit ran out, or under `"error"` if they cannot be run.
        exhausted: The limits that some row ran out of.
        not_started: The rows that have no run yet, and so are in none of `counts`.
        left: The rows that this attempt has yet to start or resume, or is running.
        cost_usd: What the rows' runs have cost, or `None` if no price is known.
        paused: The run ids of the first few paused rows. Only the last report has them.
        stopped_by: Why the batch stopped starting rows, if it did: `cancelled`,
            `account_exhausted`, `model_error` or `store_error`.
        error: The cause of that stop, in words.
    """

    rows: int
    counts: dict[str, int]
    not_started: int
    left: int
    cost_usd: float | None
    total_tokens: int
    exhausted: tuple[StopReason, ...] = ()
    paused: tuple[str, ...] = ()
    stopped_by: StopReason | None = None
    error: str | None = None
