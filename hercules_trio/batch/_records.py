"""Writes a batch's output as JSON lines."""

from collections.abc import Iterable
from typing import Any, TextIO

import msgspec

from .._data.secrets import redact
from ._outcome import Outcome
from ._row import Source

_encode = msgspec.json.Encoder().encode
# JSON allows these raw, but terminals obey some of them and line readers split at others.
_ESCAPES = {
    code: f"\\u{code:04x}"
    for code in (*range(0x7F, 0xA0), *range(0x2028, 0x202F), *range(0x2066, 0x206A))
}


def write_records(file: TextIO, rows: Iterable[tuple[Source, str, Outcome]]) -> None:
    for source, run_id, outcome in rows:
        file.write(_encode(_record(source, run_id, outcome)).decode().translate(_ESCAPES) + "\n")


def _record(source: Source, run_id: str, outcome: Outcome) -> dict[str, Any]:
    row_id = redact(source.id) if isinstance(source.id, str) else source.id
    if outcome.stop_reason is None:
        return {"id": row_id, "line": source.line, "error": outcome.answer}
    record = {
        "id": row_id,
        "run_id": run_id,
        "answer": outcome.answer,
        "stop_reason": outcome.stop_reason,
        "complete": outcome.complete,
        "output": outcome.output,
        "usage": outcome.usage,
    }
    record |= {"detail": outcome.detail} if outcome.detail else {}
    return record | {"pending": outcome.pending} if outcome.pending else record
