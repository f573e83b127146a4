"""Keeps the transcripts of recent conversations, so that a turn reads only the runs that are new.

A run refers to the run that it continues, and does not copy its messages. Its history is therefore
the replay of every earlier run, which takes longer with each turn. `saved.py` reads those runs from
the latest back, and stops at the first whose transcript is in the `TranscriptCache`.

The cache holds only what has been read from the store, and never what a request had in memory. A
transcript is used only if reading the runs again would give the same:

- The run's row, which is read each time, must be unchanged. That covers whatever another process
  may have done, and an id that has been used again. The earlier runs need no such check, because
  continuing a run finishes it for good, and it cannot be removed while a later run needs it.
- Results share their messages with the transcript. Messages are frozen, but a caller can change the
  dicts in them, so each dict must still hold the very objects that it was read with. Equality would
  not do, because `1 == True`, and because it would run the `__eq__` of whatever a caller put there.
- Reading restores the known API keys in the arguments of calls, and masks them in attached text. A
  transcript with masks or attached text is thus valid only while the process knows the same keys.

Each `StoreSession` has one cache, and only its transactions touch it, so it needs no lock.
"""

import sys
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import chain
from operator import is_
from typing import Any

from msgspec import Struct

from .._context.history import NO_HISTORY, History
from .._context.tokens import size_of
from .._history import valid_history
from .._types.messages import AssistantMessage, Message
from .._util.secrets import registry_version
from .database import Database, Row

# The cache drops the least recently used transcripts to stay within both of these.
MAX_BYTES = 64 * 2**20
MAX_TRANSCRIPTS = 2000

# Estimates of the memory that Python needs for a message and for a dict, apart from their text.
_MESSAGE_BYTES, _DICT_BYTES = 200, 600
# This follows the view of each dict or list, so that a change in its length is noticed.
_END = (object(),)


class Transcript(Struct, frozen=True, kw_only=True):
    """A conversation up to the end of one run, as valid history for the next."""

    # The run's row, as it was when the run was read.
    row: Row
    history: History
    # The `Row.number` of the transcript that this one was made from, if any.
    made_from: int | None
    # Live views of the dicts and lists in the messages, and all that they held when they were read.
    views: list[Iterable[object]]
    contents: list[object]
    # The `registry_version` from before it was read, if the known API keys matter to it.
    secrets_version: int | None
    # An estimate of its memory, in bytes.
    size: int


class TranscriptCache:
    def __init__(self) -> None:
        # By `Row.number`, with the next to be dropped first.
        self._transcripts: OrderedDict[int, Transcript] = OrderedDict()
        self._size = 0

    def get(self, row: Row) -> Transcript | None:
        """The transcript up to the end of this run, if the cache has it and it is still right."""
        if (found := self._transcripts.get(row.number)) is None:
            return None
        is_right = (
            _is_unchanged(found.row, row)
            and found.secrets_version in (None, registry_version())
            and all(map(is_, chain.from_iterable(found.views), found.contents))
        )
        if not is_right:
            self._drop(row.number)
            return None
        self._transcripts.move_to_end(row.number)
        return found

    def add(
        self,
        row: Row,
        earlier: Transcript | None,
        added: Sequence[Message],
        *,
        has_masks: bool,
        secrets_version: int,
    ) -> Transcript:
        """Make the transcript of the run in `row`, keep it if there is room, and return it.

        Args:
            added: The messages that follow `earlier`. Nobody else may have seen them yet.
            has_masks: Whether their records had masks in place of API keys.
            secrets_version: The `registry_version` from before those records were decoded.
        """
        before = earlier.history if earlier else NO_HISTORY
        added = valid_history(added, start=len(before))
        dicts: list[dict[str, Any]] = []
        size, has_secrets = _MESSAGE_BYTES * len(added), has_masks
        for message in added:
            size += sys.getsizeof(message.content)
            if isinstance(message, AssistantMessage):
                for call in message.tool_calls:
                    dicts.append(call.arguments)
                if message.provider_state is not None:
                    dicts.append(message.provider_state)
            for item in message.attachments:
                size += len(item.data)
                # `valid_history` masks the keys in an attached text.
                has_secrets |= not item.is_media
        views = _views_of(dicts)
        contents = list(chain.from_iterable(views))
        size += _DICT_BYTES * len(dicts) + 2 * size_of(dicts)
        if earlier:
            views, contents = earlier.views + views, earlier.contents + contents
            size += earlier.size
            has_secrets |= earlier.secrets_version is not None
        transcript = Transcript(
            row=row,
            history=History(added, before),
            made_from=earlier.row.number if earlier else None,
            views=views,
            contents=contents,
            secrets_version=secrets_version if has_secrets else None,
            size=size,
        )
        self._keep(transcript)
        return transcript

    def forget_removed(self, database: Database) -> None:
        """Drop the transcripts of runs that the store no longer has, so that their text is gone."""
        for number, transcript in list(self._transcripts.items()):
            row = database.row(transcript.row.run_id)
            if row is None or row.number != number:
                self._drop(number)

    def _keep(self, transcript: Transcript) -> None:
        # A conversation needs only its latest transcript. The one before it is useful to a caller
        # who retries the last turn, so it stays but is the first to go. Any older one is dropped.
        if (number := transcript.made_from) is not None and number in self._transcripts:
            self._drop(self._transcripts[number].made_from)
            self._transcripts.move_to_end(number, last=False)
        self._drop(transcript.row.number)
        if transcript.size <= MAX_BYTES:
            self._transcripts[transcript.row.number] = transcript
            self._size += transcript.size
        while self._size > MAX_BYTES or len(self._transcripts) > MAX_TRANSCRIPTS:
            self._drop(next(iter(self._transcripts)))

    def _drop(self, number: int | None) -> None:
        if number is not None and (dropped := self._transcripts.pop(number, None)):
            self._size -= dropped.size


def _views_of(values: Iterable[object]) -> list[Iterable[object]]:
    """Iterables that give the present contents of each dict and list in `values`, at any depth."""
    views: list[Iterable[object]] = []
    unseen = list(values)
    while unseen:
        if isinstance(value := unseen.pop(), dict):
            views += value, value.values(), _END
            unseen += value.values()
        elif isinstance(value, list):
            views += value, _END
            unseen += value
    return views


def _is_unchanged(before: Row, now: Row) -> bool:
    """Whether two rows have the same request, with the same records and the same ending."""
    return (
        before.key == now.key
        and before.batches == now.batches
        and before.inbox == now.inbox
        and before.stored_status == now.stored_status
        and before.updated_at == now.updated_at
    )
