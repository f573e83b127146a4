"""How any part of the loop ends its run."""

from .._data.limits import StopReason


class Stop(Exception):
    """Ends the loop with a reason other than an answer. `answer` is one that was cut off."""

    def __init__(self, reason: StopReason, answer: str = "", *, account: str | None = None) -> None:
        self.reason: StopReason = reason
        self.answer = answer
        # For `account_exhausted`, the one that had no room, if this run's own call met it.
        self.account = account
