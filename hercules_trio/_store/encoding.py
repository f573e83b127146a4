"""The stored format of records and attachments. `writer.py` writes it, and `saved.py` reads it.

A run's records are stored in batches. A batch is lines of JSON, with a CRC-32 of the whole. Each
line has the number of a run within the request, which is 0 for the outermost, and one record. The
record is an array of its class's name and then its fields in order:

    [0,["Restarted",1.25,60.0]]

Released stores have this format, so the names of record classes and the order of their fields are
fixed. A record may gain a last field that has a default. Any other change needs a new entry in
`MIGRATIONS`, in both `sqlite_file.py` and `postgres_connection.py`, and a new sample for
`tests/store/test_store_format.py`, which resumes a store of each version.

The data of attachments is not in the lines. Each attachment is replaced by a reference with its
SHA-256. The data is saved in the same transaction as the batch, once for the whole store. The
system text and the tools that a model is sent are saved in the same way, as JSON (`PromptSaved`).
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from .._run.records import MessageArrived, Record, RunBegan, WorkEnded
from .._run.state import Request
from .._types.attachment import Attachment, SizesByDigest, restored_attachment
from .._types.limits import StopReason
from .._types.messages import last_request
from .._types.result import PendingCall, Usage
from .._util.secrets import MASK, redact, redact_reversibly, unredact
from .._util.text import one_line

# The `place` of an attachment that belongs to the record itself, and not to a message of history.
_OWN = -1
# This is well beyond what `one_line` reads.
_MASKED_PROMPT_CHARS = 8192
# Listings show half of this, so that a key which only the reader knows is whole when it is masked.
_SAVED_PROMPT_CHARS = 400

_encode = msgspec.json.Encoder().encode

# Each turn of a conversation reads all its attachments again. Reusing those that are still in
# memory lets the results of all the turns share one copy of the data.
_in_memory = WeakValueDictionary[tuple[str, str, str], Attachment]()
# Caches the extents that had to be measured because an older release did not store them.
_measured_extents = SizesByDigest()


class Summary(Struct, frozen=True):
    """What a listing shows of a run. It is stored in the run's row."""

    agent: str
    usage: Usage
    pending: list[PendingCall]
    # The start of the request's text. It is `None` in older stores.
    prompt: str | None = None
    exhausted: tuple[StopReason, ...] = ()


class _Reference(NamedTuple):
    # The index of the attachment's message in the request's history, or `_OWN`.
    place: int
    digest: str
    media_type: str
    name: str
    # `Attachment.extent`, which is stored because counting a PDF's pages is slow. Older stores do
    # not have it.
    extent: int | None = None


_HasFiles = RunBegan | WorkEnded | MessageArrived


class WithFiles(Struct, frozen=True, tag=True, array_like=True):
    """Stored in place of a record that has attachments. They are removed from `record`."""

    record: _HasFiles
    references: list[_Reference]


_StoredEntry = tuple[int, RunBegan | Record | WithFiles]

# Decodes one line. It is not strict, because a user's own model may count its tokens in floats.
ENTRY_DECODER = msgspec.json.Decoder[_StoredEntry](_StoredEntry, strict=False)


def start_of_prompt(request: Request) -> str:
    """The `Summary.prompt` of a request. Keys are masked first, since half a key would not be."""
    text = last_request(request.history) if request.text is None else request.text
    return one_line(redact(text[:_MASKED_PROMPT_CHARS]), _SAVED_PROMPT_CHARS)


def as_stored(value: Any, salt: str | None = None) -> bytes:
    """Encode one line of JSON, with API keys masked. A `salt` makes the masks reversible."""
    text = _encode(value).decode()
    return (redact(text) if salt is None else redact_reversibly(text, salt)).encode()


def from_stored(data: bytes, salt: str) -> bytes:
    """Replace reversible masks with their API keys, where this process knows those keys."""
    return unredact(data.decode(), salt).encode() if MASK.encode() in data else data


def split_attachments(
    record: RunBegan | Record,
) -> tuple[RunBegan | Record | WithFiles, dict[str, bytes]]:
    """Return what to store for a record, and the data of its attachments by digest."""
    if not isinstance(record, _HasFiles) or not (found := list(_attachments_in(record))):
        return record, {}
    references = [
        _Reference(index, item.digest, item.media_type, item.name, item.extent)
        for index, item in found
    ]
    bare = _with_attachments(record, {index: () for index, _ in found})
    return WithFiles(bare, references), {item.digest: item.data for _, item in found}


def join_attachments(stored: WithFiles, read: Callable[[str], bytes]) -> _HasFiles:
    """Undo `split_attachments`. `read` returns the data that has a given digest."""
    found: dict[int, tuple[Attachment, ...]] = {}
    for reference in stored.references:
        item = _attachment(reference, read(reference.digest))
        found[reference.place] = (*found.get(reference.place, ()), item)
    return _with_attachments(stored.record, found)


def _attachment(reference: _Reference, data: bytes) -> Attachment:
    _, digest, media_type, name, extent = reference
    if (item := _in_memory.get(key := (digest, media_type, name))) is not None:
        return item
    if extent is None and (extent := _measured_extents.get(digest)) is None:
        extent = _measured_extents[digest] = Attachment(data, media_type, name).extent
    item = _in_memory[key] = restored_attachment(
        data, media_type, name, digest=digest, extent=extent
    )
    return item


def _attachments_in(record: _HasFiles) -> Iterator[tuple[int, Attachment]]:
    """Yield each attachment with its `_Reference.place`."""
    if not isinstance(record, RunBegan):
        yield from ((_OWN, item) for item in record.attachments)
        return
    yield from ((_OWN, item) for item in record.request.attachments)
    for index, message in enumerate(record.request.history):
        yield from ((index, item) for item in message.attachments)


def _with_attachments(
    record: _HasFiles, attachments: dict[int, tuple[Attachment, ...]]
) -> _HasFiles:
    """Copy a record, replacing the attachments at each `_Reference.place`."""
    own = attachments.get(_OWN, ())
    if not isinstance(record, RunBegan):
        return replace(record, attachments=own)
    history = [
        replace(message, attachments=attachments[index]) if index in attachments else message
        for index, message in enumerate(record.request.history)
    ]
    return replace(record, request=replace(record.request, attachments=own, history=history))
