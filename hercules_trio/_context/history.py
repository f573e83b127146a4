"""`History`: the messages that a run begins with, indexed so that the run need not read them all.

A model is shown only the end of a long conversation. But a run also has questions about the whole
of it, such as which call ids are taken, and answering those by reading every message would make
each turn slower than the last. A `History` has the answers. It is made by adding messages to an
earlier one, which reads only the new messages.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence

from .._types.messages import AssistantMessage, Message, SystemMessage
from .._util.secrets import redact
from .tokens import encode_json


class History(list[Message]):
    """The messages of `earlier`, and then those in `added`.

    It must not be changed, because runs share it. It is a list only so that it can be stored as the
    history of a `Request`.
    """

    __slots__ = ("_checksums", "call_ids", "system_texts", "with_attachments")

    def __init__(self, added: Sequence[Message] = (), earlier: History | None = None) -> None:
        call_ids, system_texts, with_attachments = [], [], []
        for index, message in enumerate(added, len(earlier or ())):
            if isinstance(message, AssistantMessage):
                for call in message.tool_calls:
                    call_ids.append(call.id)
            elif type(message) is SystemMessage:
                system_texts.append(message.content)
            if message.attachments:
                with_attachments.append(index)
        self.call_ids: frozenset[str] = frozenset(call_ids)
        self.system_texts: tuple[str, ...] = tuple(system_texts)
        # The indexes of the messages that have attachments.
        self.with_attachments: tuple[int, ...] = tuple(with_attachments)
        # Four bytes for each message so far: the checksum of the messages up to and including it.
        # Only a run with a context window needs checksums, so they are worked out on demand.
        self._checksums = b""
        if earlier:
            self.extend(earlier.copy())
            self.call_ids = earlier.call_ids | self.call_ids if call_ids else earlier.call_ids
            self.system_texts = earlier.system_texts + self.system_texts
            self.with_attachments = earlier.with_attachments + self.with_attachments
            self._checksums = earlier._checksums
        self.extend(added)

    def checksum(self, messages: Sequence[Message], stop: int) -> int:
        """A checksum of `messages` up to the index `stop`. They must begin with this history."""
        own, known = min(stop, len(self)), len(self._checksums) // 4
        if known < own:
            checksum, more = int.from_bytes(self._checksums[-4:]), bytearray()
            for message in self[known:own]:
                checksum = _checksum_with(message, checksum)
                more += checksum.to_bytes(4)
            self._checksums += more
        checksum = int.from_bytes(self._checksums[4 * own - 4 : 4 * own]) if own > 0 else 0
        for message in messages[own:stop]:
            checksum = _checksum_with(message, checksum)
        return checksum


NO_HISTORY = History()


def indexed(messages: Sequence[Message]) -> History:
    """Return `messages` as a `History`. That costs nothing if they already are one."""
    if type(messages) is History:
        return messages
    return History(messages) if messages else NO_HISTORY


def _checksum_with(message: Message, checksum: int) -> int:
    calls = message.tool_calls if isinstance(message, AssistantMessage) else ()
    files = [item.digest for item in message.attachments]
    text = encode_json((message.role, message.content, calls, files)).decode()
    # A stored transcript has its secrets masked, and must give the same checksum.
    return zlib.crc32(redact(text).encode(), checksum)
