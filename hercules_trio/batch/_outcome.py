"""What came of a row: as much of its result as the output needs."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from .._data.limits import StopReason
from .._data.result import NO_USAGE, PendingCall, Result, Usage
from .._data.typed.forms import plain
from .._durable.lease_keeper import as_stored
from ._report import INCOMPLETE, REFUSED

_NULL = Raw(b"null")


class Outcome(Struct, frozen=True):
    """`output` is JSON. A row with no `stop_reason` cannot be run, and `answer` says why."""

    answer: str
    stop_reason: StopReason | None = None
    output: Raw = _NULL
    usage: Usage = NO_USAGE
    pending: list[PendingCall] = []
    complete: bool = False
    detail: str = ""
    exhausted: list[StopReason] = []

    @classmethod
    def of(cls, result: Result[Any]) -> "Outcome":
        # Paths and the like have no JSON form of their own.
        output = Raw(msgspec.json.encode(plain(result.output), enc_hook=str))
        copied = {name: getattr(result, name) for name in cls.__struct_fields__}
        copied["output"] = output
        return cls(**copied)

    def counts_as(self) -> str:
        """Its key in `BatchReport.counts`."""
        if self.stop_reason == "answered" and not self.complete:
            return INCOMPLETE
        return self.stop_reason or REFUSED

    def encoded(self) -> bytes:
        """Keys are masked as in the store, so that every attempt writes the same record."""
        return as_stored(self)


# A model of the user's own may count its tokens in floats.
decode_outcome = msgspec.json.Decoder(Outcome, strict=False).decode
